"""Route and solve each pattern of traffic once. Nothing here depends on a fitted constant or on a size."""

import copy
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.alone import seconds_per_byte
from flowmodel.collectives.columns import Routed, SiblingPhase, in_lockstep, prepare, transfer_count
from flowmodel.collectives.nccl.tuning import BUFFER_BYTES, SEND_IN_FLIGHT
from flowmodel.collectives.pattern import CollectivePattern
from flowmodel.collectives.phase_sum import MAX_KEPT_TRANSFERS, PhaseRouter, PhaseSum
from flowmodel.collectives.plan import Plan
from flowmodel.collectives.repeats import NodeCables, Repeats, node_cables, worth_comparing
from flowmodel.collectives.send_sum import MAX_KEPT_SENDS, SendSum
from flowmodel.collectives.siblings import Hardware
from flowmodel.collectives.steps import Piece, Step, Totals, pieces
from flowmodel.errors import collected_warnings, warn
from flowmodel.fabric import SCALE_OUT, Router
from flowmodel.kernels.threads import ordered_map, stop_if_abandoned
from flowmodel.memo import Memo
from flowmodel.routing.scheme import Scheme
from flowmodel.simulation.bottleneck import TIED
from flowmodel.simulation.network import Network
from flowmodel.simulation.pruning import fastest_rates, joined, side_by_side, used_by_several
from flowmodel.simulation.transfer import Reroutable
from flowmodel.transport import ShapedTraffic

_KEPT_ENTRIES = 30_000_000  # of routed matrices, at 12 bytes each
_KEPT_ENTRIES_A_GPU = 200  # if that is more, so that one step's patterns fit
_ENTRIES_A_TRANSFER = 30  # as which a phase counts that is prepared for other seeds
_FEW_TRANSFERS = 2**17  # a phase with more is kept prepared only once a second seed has asked for it
_PROBES = 16  # groups that are routed ahead of a phase's pieces
_NARROW = 32  # entries of a sprayed send, past which it may have to be joined with others
_KEPT_RUNS = 4  # of one routed phase
_NO_MATRIX = sparse.csc_array((0, 0))
_SUMMED = (
    "A collective's {} phases are too large to keep. Its own time is exact, but beside other traffic it "
    "runs as their mean load."
)
REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")  # sums, from which a transport may drop a part


class SolvedPhase(NamedTuple):
    """One phase of all groups. `size` is each column's progress for a byte of its group's size."""

    routed: Routed
    offer: ShapedTraffic  # its columns as the transport gives them to the engine
    size: Floats
    busy: Floats  # per group: seconds for each byte on the wire
    reroutable: Reroutable | None = None  # with the payload for a byte of size
    summed: SendSum | None = None  # which then has the matrix, in place of `routed` and `offer`

    @property
    def payload(self) -> sparse.csc_array | SendSum:
        """What each column carries on each link, to be multiplied by their progress."""
        return self.summed or self.routed.matrix

    @property
    def entries(self) -> int:
        """Those of the engine's whole matrix."""
        return self.summed.entries if self.summed else int(self.offer.matrix.nnz)

    def whole(self) -> "SolvedPhase":
        """Return the phase with its matrices, even if it must be routed again for them."""
        if self.summed is None:
            return self
        matrix = self.summed.matrix
        routed, offer = replace(self.routed, matrix=matrix), self.offer._replace(matrix=matrix)
        return self._replace(routed=routed, offer=offer, summed=None)


@dataclass(frozen=True, eq=False)
class Solution:
    """What the network does to a pattern's groups while all of them run their chosen plans."""

    stages: tuple[SolvedPhase, ...]
    # (networks, networks, groups): seconds per byte on the wire. Phases follow one another, while a phase's
    # networks work at once. So busy[a, b] sums what network b does in the phases that network a holds up.
    # A lone phase needs no such division, and has one row.
    busy: Floats
    # (3, groups): seconds on links of the chain of messages that NCCL counts, of the longest links that its
    # last byte must cross once it is sent, and of the longest way that any byte takes.
    link_latency: Floats
    queue_s: Floats  # per group: the transport's delay, if the transfer lasts as long
    buffer: list[float] = field(default_factory=list)  # its `channel_buffer`, once that has been asked for

    def entries(self) -> int:
        kept = (stage.summed.sums if stage.summed else stage.routed.matrix for stage in self.stages)
        return 1000 + self.busy.size + sum(matrix.nnz for matrix in kept)


class SolvedSizes(NamedTuple):
    """Each group's option and the arrays of its `Solution`, with a last axis for the sizes of a curve."""

    chosen: Ints
    busy: Floats
    link_latency: Floats
    queue_s: Floats


def fingerprint(*arrays: Ints | Floats) -> bytes:
    """Return a digest of the arrays' shapes and contents, to serve as the key of a cache."""
    digest = hashlib.sha1(usedforsecurity=False)
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype.str}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _channels(plan: Plan) -> tuple[int, float]:
    return plan.connections, SEND_IN_FLIGHT if plan.by_sends else 1.0


def _link_latency(plan: Plan, mean: Floats, worst: Floats) -> Floats:
    """A `Solution`'s rows, from the groups' mean latency inside nodes and between them, and their worst."""
    local, remote = plan.steps
    # The longest link is crossed at least once, and by an all-reduce there and back.
    longest = worst * (min(remote or local, 2) if plan.op == "all_reduce" else 1)
    way = (local + remote - plan.crossings) * mean[0] + plan.crossings * mean[1]
    return np.array([np.maximum(remote * mean[1], longest * bool(remote)), longest, way])


def _steps(plans: list[Plan], members: list[tuple[Ints, Ints]], load: Floats) -> Iterator[Step]:
    names = [fingerprint(*pair) for pair in members]
    for index in range(max((len(plan.phases) for plan in plans), default=0)):
        running = [i for i, plan in enumerate(plans) if index < len(plan.phases)]
        parts = [SiblingPhase(plans[i].phases[index], *members[i], *_channels(plans[i])) for i in running]
        yield Step(parts, [names[i] for i in running], any(plans[i].approximate for i in running), load)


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


def _together(
    cuts: list[Piece],
    routed: Sequence[Routed],
    offers: Sequence[ShapedTraffic],
    matrix: sparse.csc_array,
    mean_latency: Floats,
) -> tuple[Routed, ShapedTraffic]:
    """The columns of all pieces as one phase with that matrix, under a transport that shapes nothing."""
    weight, latency, in_flight = (
        np.concatenate([getattr(each, name) for each in routed])
        for name in ("weight", "latency", "in_flight")
    )
    group = np.concatenate([each.group + piece.low for each, piece in zip(routed, cuts, strict=True)])
    limit, seeded = np.concatenate([each.limit for each in offers]), any(each.seeded for each in routed)
    return (
        Routed(matrix, weight, group, latency, mean_latency, in_flight, seeded),
        ShapedTraffic(matrix, weight, limit, np.zeros(len(limit))),
    )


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
        self._phase_router = PhaseRouter(self.router, self.capacity)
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
        if self._sums(steps):
            stage, needed = self._summed(steps, totals, apart)
            stages, buffer = [stage], [needed]
        elif all(plan.op == "send_recv" for plan in plans) and self._sums_sends(steps, apart):
            stage, needed = self._summed_sends(steps[0], totals, apart)
            stages, buffer = [stage], [needed]
        else:
            stages = [self._stage(step, totals, tolerant, apart) for step in steps]
        latency = np.zeros((3, len(load)))
        for plan, (numbers, _) in zip(plans, members, strict=True):
            latency[:, numbers] = _link_latency(plan, totals.mean[:, numbers], totals.worst[numbers])
        return Solution(tuple(stages), totals.busy, latency, totals.queue, buffer)

    def _stage(self, step: Step, totals: Totals, tolerant: bool, apart: int) -> SolvedPhase:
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

    def _sums(self, steps: list[Step]) -> bool:
        """Whether the phases are kept only as their sum."""
        if len(steps) < 3 or not self._may_join or any(step.stepped for step in steps):
            return False
        return sum(transfer_count(step.parts) for step in steps) > MAX_KEPT_TRANSFERS

    def _summed(self, steps: list[Step], totals: Totals, apart: int) -> tuple[SolvedPhase, float]:
        """Run every phase, and return their sum and the channel buffer that they need."""
        seconds, router = np.zeros(len(steps[0].load)), self._phase_router

        def run(piece: Piece) -> tuple[Routed, ShapedTraffic, float]:
            groups, own_totals, buffer = piece.high - piece.low, totals.within(piece), float(BUFFER_BYTES)
            total, own_s = PhaseSum(len(self.capacity), groups), seconds[piece.low : piece.high]
            for step in (step.within(piece) for step in steps):
                stop_if_abandoned()
                if step.parts:
                    ends = router.ends(step.parts, step.names, groups)
                    routed = router.route(step.parts, ends, groups)
                    total.add(routed, ends, step.sizes()[0])
                    own_s += self._run_once(step, routed, own_totals, piece.parts)[1]
                    buffer = max(buffer, self._needed_buffer(routed))
            return *total.columns(own_s, own_totals.mean), buffer

        cuts, (routed, offers, buffers) = self._in_pieces(run, steps[0], apart)
        self.solves += len(steps)
        warn(_SUMMED.format(len(steps)))
        matrix = side_by_side([each.matrix for each in routed])
        together = _together(cuts, routed, offers, matrix, totals.mean)
        return SolvedPhase(*together, np.ones(len(seconds)), seconds), max(buffers)

    def _sums_sends(self, steps: list[Step], apart: int) -> bool:
        """Whether sends are kept only as a sum for each part."""
        if len(steps) != 1 or apart == 1 or (groups := len(steps[0].load)) <= MAX_KEPT_SENDS:
            return False
        if not (self._may_join and self._routes_apart) or steps[0].stepped or groups % apart:
            return False
        if sum(len(part.numbers) for part in steps[0].parts) < groups:  # so a piece could be empty
            return False
        return not self.router.scheme.bundled or self._probe(steps[0], _PROBES).max() <= _NARROW

    def _summed_sends(self, step: Step, totals: Totals, apart: int) -> tuple[SolvedPhase, float]:
        """Run the sends, and return their sums and the channel buffer that they need."""
        seconds, router = np.zeros(len(step.load)), self.router

        def route(piece: Piece) -> Routed:
            return prepare(router, step.within(piece).parts, piece.high - piece.low, False)(router)

        def run(piece: Piece) -> tuple[Routed, ShapedTraffic, float, sparse.csc_array, int]:
            routed = route(piece)
            offer, busy = self._run_once(step.within(piece), routed, totals.within(piece), piece.parts)
            seconds[piece.low : piece.high], part = busy, routed.group * piece.parts // len(busy)
            sums = joined(routed.matrix, part, piece.parts, np.ones(len(part))).copy()  # without spare room
            light = replace(routed, matrix=_NO_MATRIX), offer._replace(matrix=_NO_MATRIX)
            return *light, self._needed_buffer(routed), sums, routed.matrix.nnz

        def matrix(piece: Piece) -> sparse.csc_array:
            return route(piece).matrix

        cuts, (found, offers, buffers, sums, entries) = self._in_pieces(run, step, apart)
        self.solves += 1
        routed, offer = _together(cuts, found, offers, _NO_MATRIX, totals.mean)
        blocks = [(partial(matrix, piece), count) for piece, count in zip(cuts, entries, strict=True)]
        summed = SendSum(side_by_side(sums), routed.group * apart // len(seconds), blocks)
        return SolvedPhase(routed, offer, step.sizes()[0][routed.group], seconds, None, summed), max(buffers)

    @property
    def _routes_apart(self) -> bool:
        """Whether a transfer's routes are known to be the same whatever is routed with it."""
        scheme = self.router.scheme
        return bool(scheme.hashed or scheme.bundled) and not scheme.load_aware

    def _probe(self, step: Step, groups: int) -> Ints:
        """Route a few of the step's groups, and return the entries of their columns."""
        rows = [slice(None, None, -(-len(part.gpus) // groups)) for part in step.parts]
        few = [
            part._replace(numbers=np.zeros_like(part.numbers[own]), gpus=part.gpus[own])
            for part, own in zip(step.parts, rows, strict=True)
        ]
        return np.diff(prepare(self.router, few, 1, False)(self.router).matrix.indptr)

    def _in_pieces(
        self, run: Callable[[Piece], tuple[Any, ...]], step: Step, apart: int
    ) -> tuple[list[Piece], Iterator[tuple[Any, ...]]]:
        """Run on threads, in pieces whose arrays fit the cache. Returns those, and their results by field."""
        groups = len(step.load)
        cuts = pieces(groups, apart, transfer_count(step.parts) if self._routes_apart else 1)
        if len(cuts) > 1:
            self._probe(step, 1)  # builds the fabric's graphs, which each thread would do for itself

        def quietly(piece: Piece) -> tuple[tuple[Any, ...], list[str]]:
            with collected_warnings() as warnings:
                return run(piece), warnings

        found, warnings = zip(*ordered_map(quietly, cuts), strict=True)
        for message in dict.fromkeys(chain(*warnings)):
            warn(message)
        return cuts, zip(*found, strict=True)

    def _run_once(
        self, step: Step, routed: Routed, totals: Totals, apart: int
    ) -> tuple[ShapedTraffic, Floats]:
        """Add a phase that is not kept to the totals. Returns its offer, and each group's seconds a byte."""
        offer, (scale, amount) = self._shaped(routed, None, False, False).offer, step.sizes()
        each = scale * seconds_per_byte(routed, offer, amount, apart, self.transport, self._network, False)
        totals.add(step, each, routed, offer)
        return offer, each.max(axis=0)

    def channel_buffer(self, solution: Solution) -> float:
        """Return a channel's buffer in bytes: the user's, or NCCL's doubled until it limits nothing."""
        if self._buffer is not None:
            return self._buffer
        if not solution.buffer:
            needed = (self._needed_buffer(stage.routed) for stage in solution.stages)
            solution.buffer.append(max(needed, default=float(BUFFER_BYTES)))
        return solution.buffer[0]

    def _needed_buffer(self, routed: Routed) -> float:
        """A column's first link bounds its rate, and mostly shows that NCCL's own buffer will do."""
        matrix, moving = routed.matrix, np.flatnonzero(np.diff(routed.matrix.indptr))
        first, seconds = matrix.indptr[moving], 2 * routed.latency[moving] / routed.in_flight[moving]
        if (seconds * self.capacity[matrix.indices[first]] <= BUFFER_BYTES * matrix.data[first]).all():
            return float(BUFFER_BYTES)
        needed = max((seconds * fastest_rates(matrix, self.capacity)[moving]).max(), BUFFER_BYTES)
        return float(2 ** np.ceil(np.log2(needed)))

    def waits_for_buffer(self, solution: Solution, group: int) -> bool:
        """Tell whether a group spends most of its time in phases whose rate the channels' buffer sets."""
        waiting = 0.0
        for routed, _, size, busy, *_ in solution.stages if self._buffer else ():
            seconds = (size / self._window(routed))[routed.group == group].max(initial=0.0)
            waiting += busy[group] * (seconds >= TIED * busy[group])
        return bool(2 * waiting > sum(stage.busy[group] for stage in solution.stages))

    def _window(self, routed: Routed) -> Floats:
        """Each column's most rate. A slot of a buffer is free again only when its receiver has said so."""
        with np.errstate(divide="ignore"):
            return (self._buffer or np.inf) * routed.in_flight / (2 * routed.latency)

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
        offer = offer._replace(limit=np.minimum(offer.limit, self._window(routed)))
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
