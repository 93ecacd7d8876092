"""What one GPU of a job computes: times, parameters and the sizes of the tensors that it exchanges."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from flowmodel.constants import Constants
from flowmodel.fabric.gpu import Gpu
from flowmodel.training.model import muon
from flowmodel.training.model.device import Device, Host, peak_tflops
from flowmodel.training.model.layer import (
    LayerCost,
    collectives_issued,
    context_mode,
    embedding_cost,
    head_cost,
    layer_cost,
    local_kv_heads,
    local_tokens,
)
from flowmodel.training.model.operators import Operators, PassSeconds
from flowmodel.training.model.options import ComputeOptions, PassTimes
from flowmodel.training.model.shape import LayerKind

__all__ = ["Compute", "ContextExchange", "LayerCost", "Parameters", "PassSeconds"]

# The GPUs of the published runs that the constants are fitted to, and the A800 and H800, which are
# the A100 and H100 with slower NVLink.
MEASURED_GPUS = (
    "v100-sxm",
    "mi250x-die",
    "tpu-v5e",
    "tpu-v5p",
    "a100-40gb-sxm",
    "a100-80gb-sxm",
    "a800-sxm",
    "h100-sxm",
    "h800-sxm",
    "h100-96gb-500w",
    "h200-sxm",
    "b200",
    "gb200",
)


class Parameters(NamedTuple):
    """Parameters on one GPU before ZeRO sharding. Those of routed experts have their own replica groups."""

    dense: float
    expert: float


class ContextExchange(NamedTuple):
    """What a layer's mixer exchanges with the other context ranks, in bytes that one GPU holds.

    A `ring` passes keys and values round beside attention, and a `gather` passes them round before it. An
    `all_to_all` trades tokens for heads on the way in, and back on the way out.
    """

    mode: str
    inward: float
    outward: float = 0.0


class Compute:
    """The compute times, parameters and tensor sizes of one micro-batch of `job` on one `gpu`."""

    def __init__(self, job: ComputeOptions, gpu: Gpu, constants: Constants) -> None:
        self.job, self.gpu, self.constants = job, gpu, constants
        device = Device.of(gpu, constants, job.framework.tuned, job.precision)
        self._operators = Operators(job, device, constants)
        self._layers: dict[tuple[LayerKind, tuple[float, ...]], LayerCost] = {}
        self._parameters: dict[LayerKind, Parameters] = {}
        model, element = job.model, job.element_bytes
        self.peak_flops = 1e12 * peak_tflops(gpu, job.precision)
        self.tokens = local_tokens(job)
        self.activation_bytes = element * self.tokens * model.hidden
        self.kv_bytes = element * self.tokens * local_kv_heads(job) * (model.head_dim + model.value_dim)
        self.qkv_bytes = self.kv_bytes + element * self.tokens * model.heads / job.tp * model.head_dim
        self.context_bytes = element * self.tokens * model.heads / job.tp * model.value_dim
        self.expert_token_bytes = element * model.expert_hidden
        copies = self.tokens / job.tp * model.top_k * job.ep * job.expert_tp
        self.even_expert_tokens = copies / model.experts if model.experts else 0.0

    def context_exchange(self, kind: LayerKind) -> ContextExchange:
        """Return what one micro-batch's pass through a layer exchanges under context parallelism."""
        job, model = self.job, self.job.model
        mode, per_column = context_mode(job, kind), job.element_bytes * self.tokens
        if shape := model.recurrence(kind):  # context ranks that share a key head each get a copy
            copies = 2 * shape.key_dim * max(job.cp - shape.key_heads / job.tp, 0)
            widths = shape.projected / job.tp + copies, shape.values / job.tp
            return ContextExchange(mode, per_column * widths[0], per_column * widths[1])
        if indexer := model.indexer(kind):
            latent = model.latent
            keys = per_column * (latent.kv_rank + latent.rope_dim) if latent else self.kv_bytes
            return ContextExchange(mode, keys + per_column * indexer.head_dim)
        if mode == "all_to_all":
            return ContextExchange(mode, self.qkv_bytes, self.context_bytes)
        return ContextExchange(mode, self.kv_bytes)

    def local_expert_tokens(self, expert_tokens: Sequence[float] | None) -> tuple[float, ...]:
        """Tokens for each expert of one GPU; None stands for even routing."""
        if expert_tokens is None:
            return (self.even_expert_tokens,) * (self.job.model.experts // self.job.ep)
        return tuple(expert_tokens)

    def layer(self, kind: LayerKind, expert_tokens: Sequence[float] | None = None) -> LayerCost:
        """Return one layer's times. `expert_tokens` has the tokens of each local expert, if uneven."""
        key = kind, self.local_expert_tokens(expert_tokens) if kind.experts else ()
        if key not in self._layers:
            self._layers[key] = self._layer(*key)
        return self._layers[key]

    def _layer(self, kind: LayerKind, expert_tokens: tuple[float, ...]) -> LayerCost:
        job = self.job
        cost = layer_cost(self._operators, kind, expert_tokens)
        measured = job.layer_times and (job.layer_times.expert if kind.experts else job.layer_times.dense)
        if measured:
            alike = [other for other in job.model.layer_kinds if other.experts == kind.experts] or [kind]
            mean = sum(map(self._as_measured._kernels, alike), PassSeconds()) * (1 / len(alike))
            return LayerCost(*map(_rescaling(measured, mean), cost))
        return cost if job.framework.graphs else self._with_host(cost, kind, expert_tokens)

    def _kernels(self, kind: LayerKind) -> PassSeconds:
        """A layer's time under even routing, without any wait for the host."""
        return layer_cost(self._operators, kind, self.local_expert_tokens(None) if kind.experts else ()).total

    def _with_host(self, cost: LayerCost, kind: LayerKind, expert_tokens: tuple[float, ...]) -> LayerCost:
        job, constants = self.job, self.constants

        def seconds(name: str) -> float:
            return constants[f"host.{name}_s"] / constants["compute.speed"]

        wrapping = seconds("engine_kernel") if "cast" in job.framework.fused else 0.0  # Transformer Engine's
        host_time = Host(seconds("kernel") + wrapping, seconds("further_kernel"))
        issue = layer_cost(Operators(job, host_time, constants), kind, expert_tokens)
        host = issue.total + collectives_issued(job, kind) * seconds("collective")
        if not kind.experts:
            return cost._replace(host=host)
        # The host needs the token counts to issue the experts, so it loses its lead and the GPU drains.
        again = job.reruns_feed_forward(kind)
        looped = job.framework.grouped_experts and not job.framework.compiled  # inside the library's call
        each = seconds("per_expert") * len(expert_tokens) if looped else 0.0
        stall = seconds("expert_sync") + max(each + issue.experts.forward - cost.experts.forward, 0.0)
        return cost._replace(
            router=cost.router + PassSeconds(stall).recomputed(again),
            host=host + PassSeconds(each, each, each).recomputed(again),
        )

    @cached_property
    def _as_measured(self) -> "Compute":
        """The estimate for the shape at which the job's `layer_times` were measured."""
        times = self.job.layer_times
        shape = {
            name: getattr(times, name) for name in ("seq_len", "micro_batch", "tp") if getattr(times, name)
        }
        return Compute(self.job.model_copy(update={**shape, "layer_times": None}), self.gpu, self.constants)

    @cached_property
    def embedding(self) -> PassSeconds:
        return embedding_cost(self._operators)

    @cached_property
    def head(self) -> PassSeconds:
        """The output head, with the multi-token-prediction layers, each of which runs it again."""
        job, model = self.job, self.job.model
        head = head_cost(self._operators)
        if model.mtp_layers:
            merge = self._operators.linear([self.tokens], 2 * model.hidden, model.hidden / job.tp, job.fp8)
            head += (self.embedding + merge + self.layer(model.mtp_kind).total + head) * model.mtp_layers
        if job.layer_times and job.layer_times.head:
            return _rescaling(job.layer_times.head, self._as_measured.head)(head)
        return head

    def whole_model(self, expert_tokens: Sequence[float] | None = None) -> PassSeconds:
        """Return the compute of one micro-batch through the embedding, every layer and the head."""
        seconds = self.embedding + self.head
        for kind, count in Counter(self.job.layer_kinds).items():
            seconds += self.layer(kind, expert_tokens).total * count
        return seconds

    def layer_parameters(self, kind: LayerKind) -> Parameters:
        """Return the parameters of one layer that one GPU holds, before ZeRO shards them."""
        if kind not in self._parameters:
            self._parameters[kind] = self._layer_parameters(kind)
        return self._parameters[kind]

    def _layer_parameters(self, kind: LayerKind) -> Parameters:
        job, model = self.job, self.job.model
        dense = model.split_parameters(kind) / job.tp + model.replicated_parameters(kind)
        copied = kind.attends * (local_kv_heads(job) - model.kv_heads / job.tp)
        dense += copied * 2 * model.head_dim * model.hidden
        return Parameters(
            dense, kind.experts * model.experts * model.expert_parameters / job.ep / job.expert_tp
        )

    @property
    def _table_parameters(self) -> float:
        return self.job.model.vocab * self.job.model.hidden / self.job.tp

    @cached_property
    def embedding_parameters(self) -> float:
        return self._table_parameters + self.job.model.input_parameters

    @cached_property
    def head_parameters(self) -> float:
        return self._table_parameters + self.job.model.output_parameters

    def stage_parameters(self, kinds: Sequence[LayerKind], first: bool, last: bool) -> Parameters:
        """Return the parameters of a rank with those layers, the embedding if `first`, the head if `last`."""
        model = self.job.model
        dense, expert = first * self.embedding_parameters + last * self.head_parameters, 0.0
        if first and last and model.tied_embeddings:
            dense -= self._table_parameters
        counts = Counter(kinds)
        if last and model.mtp_layers:
            counts[model.mtp_kind] += model.mtp_layers
            dense += model.mtp_layers * 2 * model.hidden**2 / self.job.tp
        for kind, count in counts.items():
            layer = self.layer_parameters(kind)
            dense, expert = dense + count * layer.dense, expert + count * layer.expert
        return Parameters(dense, expert)

    def optimizer_s(self, updated: float, held: float, experts: float = 0.0) -> float:
        """The update of `updated` parameters, the clearing of `held` gradients, and a step's fixed cost.

        `experts` is how many of the updated parameters belong to routed experts.
        """
        job = self.job
        update = 2 * job.optimizer_bytes * (1 if "optimizer" in job.framework.fused else 3)
        clipping = job.grad_bytes + 4 * 4  # to fp32; then read for the norm, scaled, and read for the update
        unscaling = 8 if job.precision == "fp16" else 0  # loss scaling checks and rescales every gradient
        copy = 0 if job.precision == "fp32" else 4 + job.weight_bytes
        moved = updated * (update + clipping + unscaling + copy) + held * job.grad_bytes
        fixed_s = self.constants["host.step_s"] / self.constants["compute.speed"]
        seconds = self._operators.resource.stream(moved) + fixed_s
        if job.optimizer == "muon":
            dense_s, expert_s = self._muon_s
            seconds += (updated - experts) * dense_s + experts * expert_s
        return seconds

    @cached_property
    def _muon_s(self) -> tuple[float, float]:
        """Seconds for each dense and each expert parameter. Every tensor rank works on the whole matrix."""
        job, model, resource = self.job, self.job.model, self._operators.resource
        dense_s = sum(
            count * muon.orthogonalizing_s(resource, muon.dense_matrices(model, kind))
            for kind, count in Counter(model.layer_kinds + (model.mtp_kind,) * model.mtp_layers).items()
        )
        expert = muon.mlp_matrices(model, model.expert_hidden, model.expert_ffn_hidden)
        return (
            dense_s / self.stage_parameters(model.layer_kinds, True, True).dense,
            muon.orthogonalizing_s(resource, expert) * job.expert_tp / (model.expert_parameters or 1),
        )

    def pause_s(self, gpus: int) -> float:
        """A step's mean wait for ranks whose host pauses, as for garbage collection. One holds up all."""
        return float(self.constants["host.pause_s"] * (1 - (1 - self.constants["host.pause_chance"]) ** gpus))

    @cached_property
    def measured(self) -> bool:
        """Whether published runs on this very chip stand behind the constants."""
        name, untimed = self.gpu.name, {"memory", "power_w"}  # neither bears on a kernel's time
        return name in MEASURED_GPUS and all(
            value == getattr(self.gpu, key) for key, value in _shipped_gpu(name) if key not in untimed
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about the estimate."""
        if self.measured or self.job.layer_times or self.constants["compute.speed"] != 1:
            return ()
        name = f"{self.gpu.name} as changed here" if self.gpu.name in MEASURED_GPUS else self.gpu.name
        if f"{self.gpu.name}-die" in MEASURED_GPUS:
            return (
                f"No measured training runs stand behind the GPU {name}, which is a package of two dies. "
                f"Programs see each die as a GPU, so for a real job use the node {self.gpu.name}-dies.",
            )
        return (
            f"No measured training runs stand behind the GPU {name}: its compute times come from its data "
            "sheet. Give job.layer_times, or calibrate on a measured step.",
        )


@cache
def _shipped_gpu(name: str) -> Gpu:
    return Gpu.of(name)


def _rescaling(measured: PassTimes, estimate: PassSeconds) -> Callable[[PassSeconds], PassSeconds]:
    forward = measured.forward / estimate.forward
    backward = measured.backward / (estimate.input_grad + estimate.weight_grad)
    return lambda part: PassSeconds(
        part.forward * forward,
        part.input_grad * backward,
        part.weight_grad * backward,
        part.recompute * forward,
    )
