"""The routines of the embedding, of a layer and of the head: compute, with tp, cp and ep communication."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from flowmodel.kernels.schedule import EP
from flowmodel.training.job import Job
from flowmodel.training.model.compute import Compute, LayerCost, Parameters, PassSeconds
from flowmodel.training.model.shape import LayerKind
from flowmodel.training.parallel.experts import TokenRouting, route_tokens
from flowmodel.training.parallel.groups import Patterns
from flowmodel.training.task_graph import CommPattern, Routine, Tasks, chain


@dataclass(frozen=True, eq=False)
class Block:
    """A piece of the model. Its routines are indexed by `PassKind`.

    `paired` is the same block beside another pass, if that differs: it does not wait for its tokens.
    `draining` is the same block in a pass that also offloads its gradients.
    """

    routines: tuple[Routine, Routine, Routine]
    parameters: Parameters
    paired: "Block | None" = None
    draining: "Block | None" = None


class Blocks(NamedTuple):
    """A model's blocks. Graphs share them, so each adds its own tasks to a copy of `tasks`."""

    tasks: Tasks
    embedding: Block
    head: Block
    layers: Mapping[LayerKind, Block]


class _Overlaps(NamedTuple):
    splits: bool  # the schedule splits the backward pass, so weight gradients come later
    dispatch: bool  # tokens travel beside the whole of a layer's pass
    pairs: bool  # or beside a pair of passes, where the schedule has one
    tp: bool
    tp_grads: bool
    one_end: bool  # the embedding and the head are on the same stage


def blocks_of(job: Job, compute: Compute, patterns: Patterns, splits: bool, micro_batches: int) -> Blocks:
    """Return the model's blocks. Layouts that differ only in interleaving or schedule share them."""
    folded = job.pipeline_schedule.fold is not None
    overlaps = _Overlaps(
        splits,
        bool(job.overlap_ep) and micro_batches > 1 and not folded,
        folded and job.overlap_ep is not False and job.ep > 1,
        job.overlap_tp,
        job.overlap_tp_grads,
        folded or patterns.dims.pp == 1,
    )
    routing = route_tokens(job, compute, patterns) if job.model.experts else TokenRouting((), None, None)
    key = compute, overlaps, routing  # all that the writer sees, so none can be stale
    found: Blocks = patterns.blocks.get(key, lambda: _BlockWriter(patterns, *key).write())
    return found


class _BlockWriter:
    def __init__(
        self, patterns: Patterns, compute: Compute, overlaps: _Overlaps, routing: TokenRouting
    ) -> None:
        self.job = job = compute.job
        self.compute, self.patterns, self.routing, self.tasks = compute, patterns, routing, Tasks()
        self.overlaps, self.splits, self._paired = overlaps, overlaps.splits, False
        tensor = patterns.tensor
        self._gather = tensor.all_gather if job.sequence_parallel else None
        self._reduce = tensor.reduce_scatter if job.sequence_parallel else tensor.all_reduce
        self._operand_bytes = compute.activation_bytes * job.operand_bytes / job.element_bytes  # cast first

    def write(self) -> Blocks:
        layers = {kind: self.layer(kind) for kind in dict.fromkeys(self.job.layer_kinds)}
        embedding, head = self.embedding(), self.head()
        if self.overlaps.pairs:
            self._paired = True
            layers = {kind: replace(block, paired=self.layer(kind)) for kind, block in layers.items()}
            head = replace(head, paired=self.head())
        return Blocks(self.tasks, embedding, head, layers)

    def embedding(self) -> Block:
        tasks, cost, size = self.tasks, self.compute.embedding, self.compute.activation_bytes
        forward = tasks.compute("embedding", cost.forward) + tasks.blocking(self._reduce, size)
        backward = tasks.blocking(self._gather, size) + tasks.compute("embedding", self._backward_s(cost))
        return self._block(forward, backward, cost, self.compute.stage_parameters((), True, False))

    def head(self) -> Block:
        job, tasks, compute, cost = self.job, self.tasks, self.compute, self.compute.head
        # The loss reduces each token's largest logit, its target's logit and the softmax's sum, in fp32.
        loss = tasks.blocking(self.patterns.tensor.all_reduce, 4 * compute.tokens) * 3
        forward = tasks.blocking(self._gather, compute.activation_bytes)
        forward += tasks.compute("head", cost.forward) + loss
        backward = tasks.compute("recompute", cost.recompute) + self._column_backward("head", cost)
        if job.model.mtp_layers:  # their compute is part of the head's
            kind, nothing = job.model.mtp_kind, LayerCost()
            forward += self._forward(kind, nothing, "forward") * job.model.mtp_layers
            backward += self._backward(kind, nothing) * job.model.mtp_layers
        parameters = compute.stage_parameters((), self.overlaps.one_end, True)
        if self.overlaps.one_end:  # a tied table belongs to the embedding, whose gradient is the later one
            parameters = parameters._replace(dense=parameters.dense - compute.embedding_parameters)
        return self._block(forward, backward, cost, parameters)

    def layer(self, kind: LayerKind) -> Block:
        cost = self.compute.layer(kind, self.routing.busiest if kind.experts else None)
        total, host = cost.total, cost.host
        forward = self.tasks.issued_in(host.forward, self._forward(kind, cost, "forward"))
        backward = self._recompute(kind, cost) + self._backward(kind, cost)
        backward = self.tasks.issued_in(host.recompute + self._backward_s(host), backward)
        return self._block(forward, backward, total, self.compute.layer_parameters(kind), host.weight_grad)

    def _block(
        self,
        forward: Routine,
        backward: Routine,
        total: PassSeconds,
        parameters: Parameters,
        issue_s: float = 0.0,
    ) -> Block:
        """`issue_s` is the host's time for the weight gradients, and goes with them if they are deferred."""
        deferred = self.tasks.compute("weight_grad", total.weight_grad * self.splits)
        deferred = self.tasks.issued_in(issue_s * self.splits, deferred)
        return Block((forward, backward, deferred), parameters)

    def _backward_s(self, cost: PassSeconds) -> float:
        return cost.input_grad if self.splits else cost.input_grad + cost.weight_grad

    def _recompute(self, kind: LayerKind, cost: LayerCost) -> Routine:
        """What a layer runs again. A module that is rerun whole repeats its collectives."""
        job = self.job
        if job.recompute_of(kind) == "full":
            return self._forward(kind, cost, "recompute")
        if not (kind.mlp and job.reruns_mlp(kind)):
            return self.tasks.compute("recompute", cost.total.recompute)
        whole = job.reruns_feed_forward(kind)
        apart = cost._replace(up=PassSeconds(), activation=PassSeconds(), down=PassSeconds())
        if whole:
            apart = LayerCost(cost.attention_norm, cost.qkv, cost.core, cost.projection, cost.mlp_norm)
        before = self.tasks.compute("recompute", apart.total.recompute)
        return self._feed_forward(kind, cost, "recompute", before, kind.experts and whole)

    def _forward(self, kind: LayerKind, cost: LayerCost, field: str) -> Routine:
        """A layer's forward pass, with the times in `field` of each stretch."""

        def seconds(name: str) -> float:
            return float(getattr(getattr(cost, name), field))

        def plain(name: str) -> Routine:
            return self.tasks.compute(name, seconds(name))

        routine = chain()
        if kind.mixes:
            routine += plain("attention_norm") + self._gather_then("qkv", seconds("qkv"))
            routine += self._attention(kind, seconds("core"), backward=False)
            if self.job.model.parallel_mlp:  # the branches share one gather, and are added before one sum
                routine += chain(map(plain, ("projection", "mlp_norm", "up", "activation")))
                return routine + self._then_reduce("down", seconds("down"))
            routine += self._then_reduce("projection", seconds("projection"))
        return self._feed_forward(kind, cost, field, routine + plain("mlp_norm"), kind.experts)

    def _feed_forward(
        self, kind: LayerKind, cost: LayerCost, field: str, before: Routine, routed: bool
    ) -> Routine:
        """`before`, then the dense MLP or the shared experts, then the routed experts if `routed`."""

        def plain(name: str) -> Routine:
            return self.tasks.compute(name, getattr(getattr(cost, name), field))

        if self.job.model.mlp_width(kind):
            before += self._gather_then("up", getattr(cost.up, field)) + plain("activation")
            before += self._then_reduce("down", getattr(cost.down, field))
        if routed:
            return self._with_experts(before + plain("router"), plain("experts"), plain("unpermute"))
        return before

    def _backward(self, kind: LayerKind, cost: LayerCost) -> Routine:
        def plain(name: str) -> Routine:
            return self.tasks.compute(name, self._backward_s(getattr(cost, name)))

        model, routine = self.job.model, chain()
        if model.mlp_width(kind):
            routine += self._row_backward("down", cost.down) + plain("activation")
            routine += plain("up") if model.parallel_mlp else self._column_backward("up", cost.up)
        routine += plain("mlp_norm")
        if kind.mixes:
            routine += (
                plain("projection")
                if model.parallel_mlp
                else self._row_backward("projection", cost.projection)
            )
            routine += self._attention(kind, self._backward_s(cost.core), backward=True)
            routine += self._column_backward("qkv", cost.qkv) + plain("attention_norm")
        if kind.experts:
            routine = self._with_experts(plain("unpermute"), plain("experts"), plain("router") + routine)
        return routine

    def _hidden_share(self, pattern: CommPattern | None) -> float:
        """Under overlap_tp a product is cut into tp pieces, of which all but one run beside the transfer."""
        return 1 - 1 / self.job.tp if self.overlaps.tp and pattern else 0.0

    def _gather_then(self, name: str, seconds: float) -> Routine:
        tasks, hidden = self.tasks, seconds * self._hidden_share(self._gather)
        gathering = tasks.beside(self._gather, self._operand_bytes, tasks.compute(name, hidden))
        return gathering + tasks.compute(name, seconds - hidden)

    def _then_reduce(self, name: str, seconds: float) -> Routine:
        tasks, hidden = self.tasks, seconds * self._hidden_share(self._reduce)
        reducing = tasks.beside(self._reduce, self.compute.activation_bytes, tasks.compute(name, hidden))
        return tasks.compute(name, seconds - hidden) + reducing

    def _row_backward(self, name: str, cost: PassSeconds) -> Routine:
        weights = self.tasks.compute(name, cost.weight_grad * (not self.splits))
        return self._gather_then(name, cost.input_grad) + weights

    def _column_backward(self, name: str, cost: PassSeconds) -> Routine:
        tasks, size = self.tasks, self.compute.activation_bytes
        weights = tasks.compute(name, cost.weight_grad * (not self.splits))
        if self.splits or not self.overlaps.tp_grads:
            return self._then_reduce(name, cost.input_grad) + weights
        # The input was kept in shards, and the weights' gradient needs it whole.
        regathering = tasks.beside(self._gather, self._operand_bytes, tasks.compute(name, cost.input_grad))
        return regathering + tasks.beside(self._reduce, size, weights)

    def _attention(self, kind: LayerKind, seconds: float, backward: bool) -> Routine:
        job, tasks = self.job, self.tasks
        if job.cp == 1:
            return tasks.compute("attention", seconds)
        mode, size, returned = self.compute.context_exchange(kind)
        if mode == "all_to_all":
            inward, outward = (
                tasks.blocking(self.patterns.context_all_to_all, each) for each in (size, returned)
            )
            core = tasks.compute("attention", seconds)
            return outward + core + inward if backward else inward + core + outward
        ring = self.patterns.context_ring
        if mode == "gather":  # the keys come first, and their gradients go home afterwards
            passing, core = tasks.blocking(ring, size) * (job.cp - 1), tasks.compute("attention", seconds)
            return core + passing if backward else passing + core
        piece = tasks.compute("attention", seconds / job.cp)
        hop = tasks.beside(ring, size, piece)
        if not backward:
            return hop * (job.cp - 1) + piece
        # The gradients of keys and values follow them one hop behind, and need a last hop to get home.
        return hop + tasks.beside(ring, 2 * size, piece) * (job.cp - 2) + hop + tasks.blocking(ring, size)

    def _with_experts(self, before: Routine, experts: Routine, after: Routine) -> Routine:
        """Tokens go out to their experts and come back. Gradients take the same way."""
        job, tasks, compute, routing = self.job, self.tasks, self.compute, self.routing
        tensor, token_bytes = self.patterns.expert_tensor, compute.expert_token_bytes
        held = sum(routing.busiest) * token_bytes * (not routing.spans_tensor)
        experts = (
            tasks.blocking(tensor.all_gather, held) + experts + tasks.blocking(tensor.reduce_scatter, held)
        )
        if not job.sequence_parallel:  # each tensor rank routed its own share of the tokens
            after = after + tasks.blocking(self.patterns.tensor.all_gather, compute.activation_bytes)
        posting = tasks.timer("proxy", routing.proxy_s, EP) if routing.proxy_s else chain()
        dispatch = posting + tasks.start(routing.dispatch, routing.dispatch_bytes)
        combine = posting + tasks.start(routing.combine, routing.combine_bytes)
        if self._paired:  # the pair waits once, at its end
            return dispatch + combine + before + experts + after
        if self.overlaps.dispatch:  # the transfers are a neighbouring micro-batch's, so nothing here waits
            return dispatch + combine + before + experts + after + tasks.wait(EP)
        return before + dispatch + tasks.wait(EP) + experts + combine + tasks.wait(EP) + after
