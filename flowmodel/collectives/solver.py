"""Route and solve each pattern of traffic once. Nothing here depends on a fitted constant or on a size."""

import copy
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.alone import seconds_per_byte
from flowmodel.collectives.buffers import needed_buffer, window_rates
from flowmodel.collectives.columns import Routed, SiblingPhase, in_lockstep, prepare, transfer_count
from flowmodel.collectives.large import LargeSolver
from flowmodel.collectives.nccl.tuning import BUFFER_BYTES, SEND_IN_FLIGHT
from flowmodel.collectives.pattern import CollectivePattern
from flowmodel.collectives.plan import Plan
from flowmodel.collectives.repeats import NodeCables, Repeats, node_cables, worth_comparing
from flowmodel.collectives.siblings import Hardware
from flowmodel.collectives.solution import Solution, SolvedPhase, SolvedSizes
from flowmodel.collectives.steps import PatternStep, Totals
from flowmodel.fabric import SCALE_OUT, Router
from flowmodel.memo import Memo, fingerprint
from flowmodel.routing.scheme import Scheme
from flowmodel.simulation.bottleneck import TIED
from flowmodel.simulation.network import Network
from flowmodel.simulation.pruning import used_by_several
from flowmodel.simulation.transfer import Reroutable
from flowmodel.transport import ShapedTraffic

_KEPT_ENTRIES = 30_000_000  # of routed matrices, at 12 bytes each
_KEPT_ENTRIES_A_GPU = 200  # if that is more, so that one step's patterns fit
_ENTRIES_A_TRANSFER = 30  # as which a phase counts that is prepared for other seeds
_FEW_TRANSFERS = 2**17  # a phase with more is kept prepared only once a second seed has asked for it
_KEPT_RUNS = 4  # of one routed phase
REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")  # sums, from which a transport may drop a part


def _channels(plan: Plan) -> tuple[int, float]:
    return plan.connections, SEND_IN_FLIGHT if plan.by_sends else 1.0


def _link_latency(plan: Plan, mean: Floats, worst: Floats) -> Floats:
    """A `Solution`'s rows, from the groups' mean latency inside nodes and between them, and their worst."""
    local, remote = plan.steps
    # The longest link is crossed at least once, and by an all-reduce there and back.
    longest = worst * (min(remote or local, 2) if plan.op == "all_reduce" else 1)
    way = (local + remote - plan.crossings) * mean[0] + plan.crossings * mean[1]
    return np.array([np.maximum(remote * mean[1], longest * bool(remote)), longest, way])


def _steps(plans: list[Plan], members: list[tuple[Ints, Ints]], load: Floats) -> Iterator[PatternStep]:
    names = [fingerprint(*pair) for pair in members]
    for index in range(max((len(plan.phases) for plan in plans), default=0)):
        running = [i for i, plan in enumerate(plans) if index < len(plan.phases)]
        parts = [SiblingPhase(plans[i].phases[index], *members[i], *_channels(plans[i])) for i in running]
        yield PatternStep(
            parts, [names[i] for i in running], any(plans[i].approximate for i in running), load
        )


class _Prepared(NamedTuple):
    """A phase that is routed as far as no seed is needed. With `repeats`, only their originals are."""

    route: Callable[[Router], Routed]
    repeats: Repeats | None
    transfers: int

    def entries(self) -> int:
        return 10_000 + _ENTRIES_A_TRANSFER * self.transfers


class _RoutedPhase(NamedTuple):
    """A phase under one seed. With `repeats`, only their originals have columns."""

    routed: Routed
    offer: ShapedTraffic
    repeats: Repeats | None
    runs: Memo[tuple[Floats, Floats, Routed, ShapedTraffic]]

    def entries(self) -> int:
        return 1000 + int(self.routed.matrix.nnz) + 3 * _KEPT_RUNS * len(self.routed.mean_latency[0])


def _cells(curve: SolvedSizes) -> int:
    return curve.busy.size + 1000


class Solver:
    """Solves patterns on one network, and keeps what it finds. `solves` counts the calls of the engine."""

    def __init__(self, network: Network) -> None:
        self.router, self.transport, self.capacity = network.router, network.transport, network.capacity
        self.hardware, self._network = Hardware(network.fabric), network.fabric.network
        self._buffer = None if network.ideal else network.spec.channel_buffer
        self._may_join = network.transport.plain and network.has_one_state
        self._budget = max(_KEPT_ENTRIES, _KEPT_ENTRIES_A_GPU * network.fabric.gpus)
        self._prepared: Memo[_Prepared] = Memo(self._budget, _Prepared.entries)
        self._unseeded: Memo[_RoutedPhase] = Memo(self._budget // 4, _RoutedPhase.entries)
        self._nodes: Memo[NodeCables | None] = Memo(1)
        self._start(reseeded=False)

    def _start(self, reseeded: bool, lean: bool = False) -> None:
        self.solves, self._reseeded, self._lean = 0, reseeded, lean
        self._large = LargeSolver(self.router, self.transport, self._buffer)
        self._solutions: Memo[Solution] = Memo(self._budget, Solution.entries)
        self.curves: Memo[SolvedSizes] = Memo(_KEPT_ENTRIES // 10, _cells)
        self._routed: Memo[_RoutedPhase] = Memo(self._budget, _RoutedPhase.entries)

    def reseeded(self, network: Network, lean: bool) -> "Solver":
        """The same, but for its hashes and draws. All such solvers share the work that needs no seed."""
        other = copy.copy(self)
        other.router, other.transport = network.router, network.transport
        other._start(reseeded=True, lean=lean and self.transport.plain)
        return other

    def solve(
        self, pattern: CollectivePattern, chosen: Ints, relative_size: Floats | float = 1.0, parts: int = 1
    ) -> Solution:
        """Return the solution in which each group runs its chosen option, with sizes in those ratios.

        The groups are routed together, but each of `parts` equal runs of them has the links to itself.
        """
        plan, load = pattern.plans(chosen, relative_size)
        key = pattern, fingerprint(plan, load), parts
        return self._solutions.get(key, partial(self._solve, pattern, plan, load, parts))

    def _solve(self, pattern: CollectivePattern, plan_of: Ints, load: Floats, apart: int) -> Solution:
        """Route and then run each phase in turn. Equal phases, even of other patterns, share both steps."""
        plans, members = [], []
        for option in np.flatnonzero(np.bincount(plan_of + 1)[1:]):
            plan = pattern.options[option].plan
            rows = plan_of[plan.siblings.numbers] == option
            plans.append(plan)
            own = slice(None) if rows.all() else rows
            members.append((plan.siblings.numbers[own], plan.siblings.gpus[own]))
        lossy = bool(self.transport.spec.loss_bound) and not pattern.exact
        tolerant = lossy and all(plan.op in REDUCTIONS for plan in plans)
        steps = list(_steps(plans, members, load))
        totals, buffer = Totals(len(steps), len(load)), []
        sends = all(plan.op == "send_recv" for plan in plans)
        if self._may_join and (large := self._large.solve(steps, sends, totals, apart)):
            stages, buffer = [large[0]], [large[1]]
            self.solves += len(steps)
        else:
            stages = [self._stage(step, totals, tolerant, apart) for step in steps]
        latency = np.zeros((3, len(load)))
        for plan, (numbers, _) in zip(plans, members, strict=True):
            latency[:, numbers] = _link_latency(plan, totals.mean[:, numbers], totals.worst[numbers])
        return Solution(tuple(stages), totals.busy, latency, totals.queue, buffer)

    def _stage(self, step: PatternStep, totals: Totals, tolerant: bool, apart: int) -> SolvedPhase:
        parts, names, stepped, load = step
        (scale, amount), groups = step.sizes(), len(load)
        own = ((name, part.phase.digest, *part[3:]) for name, part in zip(names, parts, strict=True))
        key = groups, tolerant, stepped, *own
        phase = self._phase(key, partial(self._route, parts, groups, tolerant, stepped), amount, apart)
        run = partial(self._run, phase, amount, stepped, apart)
        each, in_company, routed, offer = phase.runs.get((fingerprint(amount), apart), run)
        totals.add(step, scale * each, routed, offer)
        moves = self.router.scheme.load_aware and not stepped and routed.leader is None
        size, route = scale[routed.group], partial(self._reroute, parts, groups, tolerant)
        reroutable = Reroutable(route, repr(key), size) if moves else None
        return SolvedPhase(routed, offer, size, scale * in_company, reroutable)

    def channel_buffer(self, solution: Solution) -> float:
        """Return a channel's buffer in bytes: the user's, or NCCL's doubled until it limits nothing."""
        if self._buffer is not None:
            return self._buffer
        if not solution.buffer:
            needed = (needed_buffer(stage.routed, self.capacity) for stage in solution.stages)
            solution.buffer.append(max(needed, default=float(BUFFER_BYTES)))
        return solution.buffer[0]

    def waits_for_buffer(self, solution: Solution, group: int) -> bool:
        """Tell whether a group spends most of its time in phases whose rate the channels' buffer sets."""
        waiting = 0.0
        for routed, _, size, busy, *_ in solution.stages if self._buffer else ():
            seconds = (size / window_rates(routed, self._buffer))[routed.group == group].max(initial=0.0)
            waiting += busy[group] * (seconds >= TIED * busy[group])
        return bool(2 * waiting > sum(stage.busy[group] for stage in solution.stages))

    def _phase(
        self, key: Hashable, route: Callable[[Hashable, Floats], _RoutedPhase], amount: Floats, parts: int
    ) -> _RoutedPhase:
        """The routed phase. If it joins columns that differ in size or part, it is routed again."""
        phase = self._routed.get(key, partial(route, key, np.zeros(len(amount))))
        if (leader := phase.routed.leader) is None:
            return phase
        kind = np.unique(amount, return_inverse=True)[1] * float(parts) + np.arange(
            len(amount)
        ) * parts // len(amount)
        if np.array_equal(kind[phase.routed.group], kind[phase.routed.group[leader]]):
            return phase
        finer = key, fingerprint(kind)
        return self._routed.get(finer, partial(route, finer, kind))

    def _prepare(self, parts: list[SiblingPhase], groups: int, kind: Floats | None) -> _Prepared:
        router, fabric = self.router, self.hardware.fabric
        comparable = self.transport.plain and not self._lean and worth_comparing(parts)
        nodes = self._nodes.get(None, partial(node_cables, fabric)) if comparable else None
        if nodes and (repeats := Repeats.find(fabric, nodes, parts, groups)):
            originals = replace(prepare(router, repeats.parts, groups, False)(router), seeded=False)
            if repeats.places(fabric, originals) is not None:
                return _Prepared(lambda _: originals, repeats, transfer_count(repeats.parts))
        return _Prepared(prepare(router, parts, groups, self._lean, kind), None, transfer_count(parts))

    def _route(
        self,
        parts: list[SiblingPhase],
        groups: int,
        tolerant: bool,
        stepped: bool,
        key: Hashable,
        kind: Floats,
    ) -> _RoutedPhase:
        begin = partial(
            self._prepare,
            parts,
            groups,
            kind if self._may_join and self.router.scheme.bundled and not stepped else None,
        )
        kept = self._reseeded or (self.router.scheme.seeded and transfer_count(parts) <= _FEW_TRANSFERS)
        route, repeats, _ = self._prepared.get((key, self._lean), begin) if kept else begin()
        routed = route(self.router)
        shaped = partial(self._shaped, routed, repeats, tolerant, stepped)
        if routed.seeded or self.transport.seeded:
            return shaped()
        return self._unseeded.get((key, self._lean), shaped)

    def _shaped(self, routed: Routed, repeats: Repeats | None, tolerant: bool, stepped: bool) -> _RoutedPhase:
        offer = self.transport.shape(routed.matrix, routed.latency, routed.weight, tolerant=tolerant)
        if tolerant:
            routed = replace(routed, matrix=self.transport.delivered(routed.matrix))
        offer = offer._replace(limit=np.minimum(offer.limit, window_rates(routed, self._buffer)))
        if repeats and not stepped:
            (routed, offer), repeats = repeats.copied(self.hardware.fabric, routed, offer), None
        return _RoutedPhase(routed, offer, repeats, Memo(_KEPT_RUNS))

    def _reroute(
        self, parts: list[SiblingPhase], count: int, tolerant: bool, groups: tuple[int, ...], scheme: Scheme
    ) -> tuple[sparse.csc_array, sparse.csc_array]:
        """Route some of a phase's groups under a scheme that sees other traffic too."""
        chosen = ((part, np.isin(part.numbers, groups)) for part in parts)
        own = [
            part._replace(numbers=part.numbers[rows], gpus=part.gpus[rows])
            for part, rows in chosen
            if rows.any()
        ]
        router = self.router.under(scheme)
        routed = prepare(router, own, count, False)(router)
        shaped = self.transport.shape(routed.matrix, routed.latency, routed.weight, tolerant=tolerant)
        return shaped.matrix, routed.matrix

    def _run(
        self, phase: _RoutedPhase, amount: Floats, stepped: bool, parts: int
    ) -> tuple[Floats, Floats, Routed, ShapedTraffic]:
        """Each group's seconds per byte on each network; then those and the columns to run in company."""

        def seconds(routed: Routed, offer: ShapedTraffic, stepped: bool) -> Floats:
            self.solves += 1
            return seconds_per_byte(routed, offer, amount, parts, self.transport, self._network, stepped)

        (routed, offer, repeats, _), fabric = phase, self.hardware.fabric
        if not stepped:
            each = seconds(routed, offer, False)
            return each, each.max(axis=0), routed, offer
        few = in_lockstep(routed, offer, self._network == SCALE_OUT)  # all would be too slow in company
        if repeats:
            few = repeats.copied(fabric, *few, by_group=True)
            meet = used_by_several([(few[0].matrix, few[0].group)], len(self.capacity)).any()
            if meet or not np.array_equal(amount, amount[repeats.original]):
                (routed, offer), repeats = repeats.copied(fabric, routed, offer), None
        each = seconds(routed, offer, True)[:, repeats.original if repeats else slice(None)]
        return each, seconds(*few, False).max(axis=0), *few
