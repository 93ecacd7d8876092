"""Who talks to whom: the communication patterns of a layout, on the GPUs where its ranks are."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives import CollectiveNetwork, Method
from flowmodel.collectives.calls import CollectiveCall, SendsCall, UnevenCall
from flowmodel.fabric import SCALE_UP
from flowmodel.memo import Memo
from flowmodel.training.job import Algorithms
from flowmodel.training.parallel.dims import ParallelDims
from flowmodel.training.task_graph import DIMENSIONS, CommPattern

P = ParamSpec("P")
T = TypeVar("T")

_KEPT_BLOCKS, _KEPT_OUTLINES = 32, 64


def collective(
    network: CollectiveNetwork,
    dimension: str,
    op: str,
    groups: Ints,
    algorithm: str,
    key: str,
    in_step: bool = False,
) -> CommPattern | None:
    """Return the pattern of a collective over (stages, groups, members), or None for groups of one.

    Its bytes sent are those of a bandwidth-optimal algorithm. `key` is where the scenario names the
    algorithm.
    """
    stages, count, members = groups.shape
    if members == 1:
        return None
    sent = {"all_reduce": 2 * (members - 1), "send_recv": members}.get(op, members - 1)
    exact = dimension in ("tp", "cp", "ep")  # these sum activations
    method = Method(algorithm=algorithm, exact=exact, in_step=in_step)
    call = CollectiveCall(op, groups.reshape(-1, members), method, key)
    return CommPattern(op, DIMENSIONS[dimension], network, call, stages, np.full(stages, float(count * sent)))


def sends(network: CollectiveNetwork, dimension: str, name: str, src: Ints, dst: Ints) -> CommPattern:
    """Return the pattern of point-to-point transfers. The arrays' first axis is the stage."""
    sent = (src != dst).reshape(len(src), -1).sum(axis=1, dtype=float)
    call = SendsCall(src.ravel(), dst.ravel())
    return CommPattern(name, DIMENSIONS[dimension], network, call, len(src), sent)


def uneven_all_to_all(
    network: CollectiveNetwork, name: str, groups: Ints, shares: Floats, algorithm: str
) -> CommPattern:
    """Return the pattern of an all-to-all among experts whose loads differ.

    `shares[..., i, j]` is what member i sends j per byte of size, for all groups alike or for each.
    """
    stages, count, members = groups.shape
    sent = shares.sum(axis=(-2, -1)) - np.trace(shares, axis1=-2, axis2=-1)
    by_stage = np.broadcast_to(sent, stages * count).reshape(stages, count).sum(axis=1)
    call = UnevenCall(
        groups.reshape(-1, members), shares, Method(algorithm, in_step=True), "job.algorithms.ep"
    )
    return CommPattern(name, DIMENSIONS["ep"], network, call, stages, by_stage)


class Reductions(NamedTuple):
    """The three collectives of one family of groups."""

    all_gather: CommPattern | None
    reduce_scatter: CommPattern | None
    all_reduce: CommPattern | None


class Replicas(NamedTuple):
    """The GPUs that hold the same weights. ZeRO shards them `within` groups, and replicates `across`."""

    shards: int
    within: Reductions
    across: CommPattern | None  # an all-reduce


def _once(method: Callable[Concatenate["Patterns", P], T]) -> Callable[Concatenate["Patterns", P], T]:
    """Keep a method's results with its instance, in no cycle that would keep the network alive."""

    @wraps(method)
    def kept(self: "Patterns", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (key := (method, *args, *kwargs.items())) not in self._made:
            self._made[key] = method(self, *args, **kwargs)
        found: T = self._made[key]
        return found

    return kept


class Patterns:
    """The communication patterns of a layout whose ranks run on `gpus`, each made when first needed.

    If `sampled`, each has only one group of each stage. That is far quicker, and gives a lower bound.
    """

    def __init__(
        self,
        network: CollectiveNetwork,
        dims: ParallelDims,
        gpus: Ints,
        algorithms: Algorithms,
        sampled: bool,
        times_only: bool,
    ) -> None:
        self._times_only = times_only
        self.kept = slice(1 if sampled else None)  # of a stage's groups
        self.network, self.dims, self.gpus, self.algorithms = network, dims, gpus, algorithms
        self._made: dict[Hashable, Any] = {}
        # Layouts with the same groups share what `route_tokens`, `blocks_of` and `outline_of` return.
        self.routings: dict[Hashable, tuple[CommPattern | None, CommPattern | None]] = {}
        self.blocks: Memo[Any] = Memo(_KEPT_BLOCKS)
        self.outlines: Memo[Any] = Memo(_KEPT_OUTLINES)

    def combined(self, stage: "Patterns", whole: "Patterns") -> "Patterns":
        """Return these patterns with a stage's replicas and a whole layout's sends, for a bound."""
        other = copy.copy(self)
        vars(other).update(replicas=stage.replicas, among_shards=stage.among_shards, pipeline=whole.pipeline)
        other.tied_embeddings, other.outlines = None, Memo(_KEPT_OUTLINES)  # which hold the replicas
        return other

    def collective(
        self, dimension: str, op: str, groups: Ints, algorithm: str | None = None
    ) -> CommPattern | None:
        algorithm = algorithm or getattr(getattr(self.algorithms, dimension), op)
        key = f"job.algorithms.{dimension}"
        pattern = collective(self.network, dimension, op, groups[:, self.kept], algorithm, key, in_step=True)
        typical = self._typical(groups) if self._times_only and algorithm == "auto" else None
        if pattern is None or typical is None:
            return pattern
        return replace(pattern, typical=collective(self.network, dimension, op, typical, algorithm, key))

    def _typical(self, groups: Ints) -> Ints | None:
        """The first node's group, if all lie alike inside nodes whose GPUs have equal links to a switch.

        Such groups share no link, so their time is the same wherever a placement puts them.
        """
        size, offsets = self.network.fabric.node.gpus, groups - groups[..., :1]
        inside = (groups[..., 0] // size == groups[..., -1] // size).all() and (
            offsets == offsets[0, 0]
        ).all()
        return offsets[:1, :1] if inside and (np.diff(offsets[0, 0]) > 0).all() and self._even_nodes else None

    @cached_property
    def _even_nodes(self) -> bool:
        fabric = self.network.fabric
        if fabric.node.domain_nodes > 1 or not self.network.transport.plain or (fabric.gpu_switch < 0).any():
            return False
        links = np.flatnonzero(fabric.network == SCALE_UP)
        alike = not np.ptp(fabric.capacity[links]) and not np.ptp(fabric.latency[links])
        return alike and len(links) == 2 * fabric.gpus and bool(fabric.capacity[links[0]])

    def _reductions(self, dimension: str, groups: Ints) -> Reductions:
        return Reductions(*(self.collective(dimension, op, groups) for op in Reductions._fields))

    @cached_property
    def tensor(self) -> Reductions:
        return self._reductions("tp", self.dims.groups(self.gpus, "tp"))

    @cached_property
    def expert_tensor(self) -> Reductions:
        return self._reductions("tp", self.dims.expert_groups(self.gpus, "etp"))

    @cached_property
    def context_ring(self) -> CommPattern:
        groups = self.dims.groups(self.gpus, "cp")[:, self.kept]
        return sends(self.network, "cp", "ring_hop", groups, np.roll(groups, -1, axis=2))

    @cached_property
    def context_all_to_all(self) -> CommPattern | None:
        return self.collective("cp", "all_to_all", self.dims.groups(self.gpus, "cp"))

    @cached_property
    def tied_embeddings(self) -> CommPattern | None:
        """Between the pipeline's ends. The first stage starts it for both."""
        ranks = self.dims.groups(self.gpus)
        return self.collective("pp", "all_reduce", np.concatenate([ranks[:1], ranks[-1:]], axis=2))

    @cached_property
    def mirror(self) -> CommPattern:
        """Sends to the GPU that holds the same chunks under DualPipe, at the pipeline's other end."""
        ranks = self.dims.groups(self.gpus)[:, self.kept]
        return sends(self.network, "dp", "mirror", ranks, ranks[::-1])

    @cached_property
    def between_islands(self) -> CommPattern | None:
        """The all-reduce among the GPUs that stand in the same place of each of DiLoCo's islands."""
        return self.collective("dp", "all_reduce", self.dims.groups(self.gpus, "islands"))

    def unsharded_gather(self, experts: bool, shards: int) -> CommPattern | None:
        """Return the all-gather among the replicas that hold the same one of so many shards."""
        return self.collective("dp", "all_gather", self._shard_groups(experts, shards)[1])

    @_once
    def among_shards(self, experts: bool, shards: int) -> CommPattern | None:
        return self.collective("dp", "all_to_all", self._shard_groups(experts, shards)[0])

    @_once
    def pipeline(self, wraps: bool) -> tuple[CommPattern, CommPattern]:
        """Sends to the next stage and to the previous. Unless the pipeline `wraps`, its ends keep theirs."""
        ranks, stage = self.dims.groups(self.gpus)[:, self.kept], np.arange(self.dims.pp)
        after, before = (np.take(ranks, stage + by, 0, mode="wrap" if wraps else "clip") for by in (1, -1))
        return self._to_stage("send_forward", ranks, after), self._to_stage("send_backward", ranks, before)

    def _to_stage(self, name: str, src: Ints, dst: Ints) -> CommPattern:
        """A socket takes the next message while the last is on its way. An RDMA write awaits its receiver."""
        pattern = sends(self.network, "pp", name, src, dst)
        if self.network.technology.stack != "sockets":
            return pattern
        call = SendsCall(src.ravel(), dst.ravel(), Method(buffered=True))
        return replace(pattern, call=call, delivered=pattern)

    @_once
    def replicas(self, experts: bool, shards: int) -> Replicas:
        within, across = self._shard_groups(experts, shards)
        return Replicas(shards, self._reductions("dp", within), self.collective("dp", "all_reduce", across))

    def _shard_groups(self, experts: bool, shards: int) -> tuple[Ints, Ints]:
        """The groups that divide a weight into so many shards, and those that hold the same shard."""
        dims = self.dims
        groups = dims.expert_groups(self.gpus, "dp") if experts else dims.groups(self.gpus, "cp", "dp")
        split = groups.reshape(dims.pp, groups.shape[1], -1, shards)
        return split.reshape(dims.pp, -1, shards), split.swapaxes(2, 3).reshape(dims.pp, -1, split.shape[2])
