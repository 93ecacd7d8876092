"""The traffic of a layout, judged from a small sample of its groups or from cuts, and shared among layouts.

Inside a layer the sample is the first few groups. Among replicas it is the first stage.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.calls import CollectiveCall, SendsCall, UnevenCall
from flowmodel.fabric import SCALE_UP
from flowmodel.kernels.schedule import DP, PP, SYNC
from flowmodel.memo import Memo
from flowmodel.training.job import AXES, Job
from flowmodel.training.parallel.dims import ParallelDims
from flowmodel.training.parallel.groups import Patterns
from flowmodel.training.planner.candidates import changed
from flowmodel.training.planner.cuts import Cuts
from flowmodel.training.planner.probes import Probes
from flowmodel.training.planner.seating import Runs, Seating
from flowmodel.training.step import StepModel
from flowmodel.training.task_graph import CommPattern, Exchange, TaskGraph

_KEPT_RANKS = 2_000_000


class Samples:
    """Times exchanges for a search.

    If `strict`, a time holds as a lower bound under any order of the ranks. Otherwise the first groups are
    taken to be typical. If `rewired`, each layout gets circuits of its own, of which nothing is known yet.
    """

    def __init__(self, model: StepModel, seating: Seating, job: Job, strict: bool, rewired: bool) -> None:
        self._model, self._seating, self._strict, self._rewired = model, seating, strict, rewired
        self._network, fabric = model.network, model.network.fabric
        self._patterns: Memo[Patterns] = Memo(_KEPT_RANKS, lambda patterns: len(patterns.gpus) + 256)
        self._experts: dict[Hashable, Patterns] = {}
        self._cuts = functools.cache(lambda gpu, local: Cuts(self._network, gpu, local))
        self._first_stage = functools.lru_cache(maxsize=512)(self._stage_patterns)
        self._per_byte = functools.lru_cache(maxsize=16384)(self._cut)
        self._is_local = functools.lru_cache(maxsize=16384)(self._inside_one_domain)
        scale_up = fabric.network == SCALE_UP
        whole = (fabric.capacity[scale_up] == fabric.healthy.capacity[scale_up]).all()
        self._domains_alike = not fabric.other_nodes and bool(whole and (fabric.gpu_switch >= 0).all())
        self._domain: int = self._cuts(0, True).sizes[1]
        front = seating.gpus((), max(seating.limit, 1))
        cuts = self._cuts(int(front[0]), rewired)
        self.probes = Probes(self._network, job.algorithms.dp, cuts, front[: 0 if rewired else None])
        self._send_costs = functools.lru_cache(maxsize=4096)(self._sending)
        self._replica_cost = functools.lru_cache(maxsize=16384)(self._probed)

    def inner(self, job: Job, runs: Runs | None) -> Patterns:
        """Return the patterns of the first groups under an alignment. With None, of the closest GPUs."""
        group = math.lcm(job.tp * job.cp, job.ep * job.expert_tp)
        if runs is None or self._strict:
            return self._of(job, np.arange(group))
        count = min(self._seating.limit, self._seating.supply(runs))
        return self._of(job, self._spanned(job, self._seating.gpus(runs, count), runs))

    def _spanned(self, job: Job, gpus: Ints, runs: Runs) -> Ints:
        """The first group's GPUs, and those of the next ones until one has straddled two racks."""
        group, rack = math.lcm(job.tp * job.cp, job.ep * job.expert_tp), min((*runs, self._domain))
        copies = 1 if rack % group == 0 or group % rack == 0 else rack // group + 1
        return gpus[: group * min(copies, len(gpus) // group)]

    def _of(self, job: Job, gpus: Ints) -> Patterns:
        dims = ParallelDims.of(job, len(gpus) // (job.tp * job.cp), 1)._replace(axes=AXES, islands=1)

        def make() -> Patterns:
            """Tensor and context groups are those of fewer GPUs, and expert groups those of any tp and cp."""
            patterns = Patterns(self._network, dims, gpus, job.algorithms, False, False)
            if dims.ep > 1 and dims.tp * dims.cp > 1:
                dense = changed(job, ep=1, etp=1)
                if len(few := self._spanned(dense, gpus, ())) < len(gpus):
                    shared = self._of(dense, few)
                    patterns.tensor, patterns.context_ring = shared.tensor, shared.context_ring
                    patterns.context_all_to_all = shared.context_all_to_all
            earlier = self._experts.setdefault((dims.ep, dims.etp, gpus.tobytes()), patterns)
            patterns.routings = earlier.routings
            return patterns

        return self._patterns.get((dims, gpus.tobytes()), make)

    def inner_seconds(self, exchange: Exchange, solved: bool) -> float:
        """Return the time of an exchange among `inner` patterns: `solved` where that is sound, or by cuts."""
        pattern, size = exchange
        trusted = not (self._strict or self._rewired) or (self._domains_alike and self._is_local(pattern))
        if solved and trusted:
            return float(pattern.least_seconds(size).max())
        return 0.0 if self._network.fabric.other_nodes else size * self._per_byte(pattern, True)

    def _cut(self, pattern: CommPattern | None, local: bool) -> float:
        if pattern is None or not len(gpus := _members(pattern)):
            return 0.0
        cuts: Cuts = self._cuts(int(gpus.flat[0]), local or self._rewired)
        return cuts.per_byte(pattern.call)

    def _inside_one_domain(self, pattern: CommPattern) -> bool:
        domain = self._network.fabric.gpu_domain[_members(pattern)]
        return bool((domain == domain[:, :1]).all())

    def _stage_patterns(self, dims: ParallelDims, runs: Runs, algorithms: Any) -> Patterns:
        """Those of the first stage of the first island, as if it were a job of its own."""
        ranks = dims.groups(self._seating.gpus(runs, dims.gpus), "tp", "cp", "dp")[0, 0]
        axes = (*(axis for axis in dims.axes if axis != "pp"), "pp")
        alone = dims._replace(pp=1, dp=dims.dp // dims.islands, islands=1, axes=axes)
        return self._patterns.get(
            (alone, ranks.tobytes()), lambda: Patterns(self._network, alone, ranks, algorithms, False, False)
        )

    def replica_costs(self, job: Job, dims: ParallelDims, runs: Runs, shards: list[int]) -> Floats:
        """Return the first stage's least seconds a byte: (dense or expert, within or across shard groups)."""
        stage, costs = self._first_stage(dims, runs, job.algorithms), np.zeros((2, 2))
        for experts in range(1 + bool(job.model.experts)):
            replicas = stage.replicas(bool(experts), shards[experts])
            costs[experts] = (
                self._per_byte(replicas.within.all_gather, False),
                self._per_byte(replicas.across, False),
            )
        return costs

    def patterns(self, job: Job, dims: ParallelDims) -> Patterns:
        """Return patterns from which a layout's task graph can be written, for `durations` to time."""
        runs = job.placement.align
        stage = self._first_stage(dims, runs, job.algorithms)
        by_replica = stage.dims.groups(stage.gpus, "tp", "cp").ravel()
        sample = self._of(job, self._spanned(job, by_replica, runs))
        whole = self._model.patterns(job, dims, self._seating.gpus(runs, dims.gpus))
        return sample.combined(stage, whole)

    def durations(self, graph: TaskGraph, dims: ParallelDims, runs: Runs, solved: bool) -> Floats:
        """Return `graph.durations()` for such a graph. Unless `solved`, sends and replicas are estimated."""
        seconds = np.zeros((len(graph.exchanges), graph.stages))
        for row, exchange in zip(seconds, graph.exchanges, strict=True):
            pattern, size = exchange
            if pattern.stream not in (DP, PP, SYNC):
                row[:] = self.inner_seconds(exchange, True)
            elif solved:
                row[:] = pattern.least_seconds(size)
            elif pattern.stream == PP:
                row[:] = size * self.send_costs(dims, runs) * (pattern.stages == dims.pp)
            else:
                per_byte, latency_s = self._replica_cost(pattern)
                row[:] = size * per_byte + latency_s
        return seconds

    def _probed(self, pattern: CommPattern) -> tuple[float, float]:
        per_byte, latency_s, call = 0.0, 0.0, pattern.call
        if isinstance(call, CollectiveCall) and call.op != "all_to_all":
            home = self._network.fabric.gpu_home[np.asarray(call.groups)[0]]
            stride = max(self.probes.domain // int((home == home[0]).sum()), 1)
            op = "all_reduce" if call.op == "all_reduce" else "all_gather"
            per_byte, latency_s = self.probes.cost(op, len(home), stride) if np.ptp(home) else (0.0, 0.0)
        return max(per_byte, self._per_byte(pattern, False)), latency_s

    def send_costs(self, dims: ParallelDims, runs: Runs) -> Floats:
        """Return each stage's likely seconds for a byte that all its GPUs send to the next."""
        return self._send_costs(dims._replace(ep=1, etp=1), runs)

    def _sending(self, dims: ParallelDims, runs: Runs) -> Floats:
        ranks = dims.groups(self._seating.gpus(runs, dims.gpus))[..., 0]
        cuts: Cuts = self._cuts(int(ranks[0, 0]), self._rewired)
        costs, home = cuts.of_senders(ranks[:-1], ranks[1:]), self._network.fabric.gpu_home[ranks[:, 0]]
        # Only the first GPU's neighbourhoods are known, and later stages are taken to be like the first.
        costs = np.maximum(np.maximum(costs, costs[0]), (np.diff(home) != 0) * cuts.costs[1] * cuts.sizes[1])
        return np.append(costs, costs[0])


def _members(pattern: CommPattern) -> Ints:
    """The GPUs of each group that exchanges over the fabric."""
    call = pattern.call
    if isinstance(call, SendsCall):
        return np.column_stack([call.src, call.dst])
    return np.asarray(call.groups) if isinstance(call, CollectiveCall | UnevenCall) else np.zeros((0, 1), int)
