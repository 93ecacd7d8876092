"""Patterns that are too large to keep as they are: many large phases, and very many sends.

Their parts, such as a pipeline's stages, each have the links to themselves. So they are routed, run and
summed a piece at a time, on every thread and in arrays that are soon used again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.alone import seconds_per_byte
from flowmodel.collectives.buffers import needed_buffer, window_rates
from flowmodel.collectives.columns import Routed, prepare, transfer_count
from flowmodel.collectives.nccl.tuning import BUFFER_BYTES
from flowmodel.collectives.phase_sum import PhaseRouter, PhaseSum
from flowmodel.collectives.send_sum import SendSum
from flowmodel.collectives.solution import SolvedPhase
from flowmodel.collectives.steps import PatternStep, Piece, Totals, pieces
from flowmodel.errors import collected_warnings, warn
from flowmodel.fabric import Router
from flowmodel.kernels.scratch import release_zeros
from flowmodel.kernels.threads import ordered_map, stop_if_abandoned
from flowmodel.routing.matrix import stacked
from flowmodel.simulation.pruning import joined
from flowmodel.transport import ShapedTraffic, TransportModel

MAX_KEPT_TRANSFERS = 2**22  # in all the phases of a pattern
MAX_KEPT_SENDS = 2**16
_PROBES = 16  # sends that are sprayed to count their entries
_NARROW = 32  # entries of a sprayed send, past which it may have to be joined with others
_NO_MATRIX = sparse.csc_array((0, 0))
_SUMMED = (
    "A collective's {} phases are too large to keep. Its own time is exact, but beside other traffic it "
    "runs as their mean load."
)


class _Columns(NamedTuple):
    """All that is kept of some columns, besides a matrix."""

    group: Ints
    weight: Floats
    latency: Floats
    in_flight: Floats
    size: Floats
    limit: Floats
    seeded: bool
    buffer: float  # that they need
    entries: int

    @classmethod
    def of(cls, routed: Routed, piece: Piece, size: Floats, limit: Floats, buffer: float) -> "_Columns":
        terms = (_compact(each) for each in (routed.weight, routed.latency, routed.in_flight, size, limit))
        weight, latency, in_flight, size, limit = terms
        group, entries = routed.group + piece.low, int(routed.matrix.nnz)
        return cls(group, weight, latency, in_flight, size, limit, routed.seeded, buffer, entries)


def _compact(values: Floats) -> Floats:
    """The same values, in the memory of one if they are all equal."""
    return np.broadcast_to(values[0], values.shape) if values.min() == values.max() else values


def _end_to_end(arrays: Sequence[Floats]) -> Floats:
    if all(each.strides == (0,) and each[0] == arrays[0][0] for each in arrays):
        return np.broadcast_to(arrays[0][0], sum(map(len, arrays)))
    return np.concatenate(arrays)


class LargeSolver:
    """Solves such patterns under one seed, and a transport that shapes nothing."""

    def __init__(self, router: Router, transport: TransportModel, buffer: float | None) -> None:
        self._router, self._transport, self._buffer = router, transport, buffer
        scheme = router.scheme
        # Whether a transfer's routes are known to be the same whatever is routed with it.
        self._divisible = bool(scheme.hashed or scheme.bundled) and not scheme.load_aware

    def solve(
        self, steps: list[PatternStep], sends: bool, totals: Totals, apart: int
    ) -> tuple[SolvedPhase, float] | None:
        """Fill in the totals, and return one phase and the buffer that it needs. None if it is small."""
        if not steps or any(step.stepped for step in steps):
            return None
        if len(steps) > 2 and sum(transfer_count(step.parts) for step in steps) > MAX_KEPT_TRANSFERS:
            warn(_SUMMED.format(len(steps)))
            return self._sum_phases(steps, totals, apart)
        if sends and len(steps) == 1 and self._are_many(steps[0], apart):
            return self._sum_sends(steps[0], totals, apart)
        return None

    def _are_many(self, sends: PatternStep, apart: int) -> bool:
        groups = len(sends.load)
        if groups <= MAX_KEPT_SENDS or apart == 1 or groups % apart or not self._divisible:
            return False
        if sum(len(part.numbers) for part in sends.parts) < groups:  # so that a piece could be empty
            return False
        return not self._router.scheme.bundled or self._probe(sends, _PROBES).max() <= _NARROW

    def _sum_phases(self, steps: list[PatternStep], totals: Totals, apart: int) -> tuple[SolvedPhase, float]:
        seconds, capacity = np.zeros(len(steps[0].load)), self._transport.capacity

        def run(piece: Piece) -> tuple[sparse.csc_array, _Columns]:
            groups, own_totals, buffer = piece.high - piece.low, totals.within(piece), float(BUFFER_BYTES)
            total, own_s = PhaseSum(len(capacity), groups), seconds[piece.low : piece.high]
            router = PhaseRouter(self._router, capacity)
            for step in (step.within(piece) for step in steps):
                stop_if_abandoned()
                if step.parts:
                    ends = router.ends(step.parts, groups)
                    routed = router.route(step.parts, ends, groups)
                    total.add(routed, ends, step.sizes()[0])
                    own_s += self._run(step, routed, own_totals, piece.parts)
                    buffer = max(buffer, needed_buffer(routed, capacity))
            routed, limit = total.columns(own_s, own_totals.mean)
            return routed.matrix, _Columns.of(routed, piece, np.ones(groups), limit, buffer)

        matrix, found = self._in_pieces(run, self._pieces(steps[0], apart))
        return _as_phase(found, totals, seconds).with_matrix(matrix), max(each.buffer for each in found)

    def _sum_sends(self, step: PatternStep, totals: Totals, apart: int) -> tuple[SolvedPhase, float]:
        seconds, cuts, router = np.zeros(len(step.load)), self._pieces(step, apart), self._router

        def route(own: PatternStep) -> Routed:
            return prepare(router, own.parts, len(own.load), False)(router)

        def run(piece: Piece) -> tuple[sparse.csc_array, _Columns]:
            routed = route(own := step.within(piece))
            seconds[piece.low : piece.high] = self._run(own, routed, totals.within(piece), piece.parts)
            part, size = routed.group * piece.parts // len(own.load), own.sizes()[0][routed.group]
            terms = size, window_rates(routed, self._buffer), needed_buffer(routed, self._transport.capacity)
            return joined(routed.matrix, part, piece.parts, np.ones(len(part))), _Columns.of(
                routed, piece, *terms
            )

        def blocks() -> Iterator[sparse.csc_array]:
            return ordered_map(lambda piece: route(step.within(piece)).matrix, cuts)

        sums, found = self._in_pieces(run, cuts)
        phase, entries = _as_phase(found, totals, seconds), sum(each.entries for each in found)
        part = np.floor_divide(phase.routed.group, len(seconds) // apart, dtype=np.int32)
        return phase._replace(summed=SendSum(sums, part, entries, blocks)), max(each.buffer for each in found)

    def _run(self, step: PatternStep, routed: Routed, totals: Totals, apart: int) -> Floats:
        """Add a phase to the totals, and return each group's seconds for a byte of its size."""
        (scale, amount), limit = step.sizes(), window_rates(routed, self._buffer)
        offer, network = (
            ShapedTraffic(routed.matrix, routed.weight, limit, np.zeros(len(limit))),
            self._router.fabric.network,
        )
        each = scale * seconds_per_byte(routed, offer, amount, apart, self._transport, network, False)
        totals.add(step, each, routed, offer)
        return np.asarray(each.max(axis=0))

    def _pieces(self, step: PatternStep, apart: int) -> list[Piece]:
        cuts = pieces(len(step.load), apart, transfer_count(step.parts) if self._divisible else 1)
        if len(cuts) > 1:
            self._probe(step, 1)  # builds the fabric's graphs, which each thread would do for itself
        return cuts

    def _probe(self, step: PatternStep, groups: int) -> Ints:
        """Route about so many groups of each plan, and return the entries of their columns."""
        rows = [slice(None, None, -(-len(part.gpus) // groups)) for part in step.parts]
        few = [
            part._replace(numbers=np.zeros_like(part.numbers[own]), gpus=part.gpus[own])
            for part, own in zip(step.parts, rows, strict=True)
        ]
        return np.diff(prepare(self._router, few, 1, False)(self._router).matrix.indptr)

    @staticmethod
    def _in_pieces(
        run: Callable[[Piece], tuple[sparse.csc_array, _Columns]], cuts: list[Piece]
    ) -> tuple[sparse.csc_array, list[_Columns]]:
        """Return the pieces' matrices side by side, and their columns."""
        found: list[_Columns] = []

        def quietly(piece: Piece) -> tuple[sparse.csc_array, _Columns, list[str]]:
            with collected_warnings() as warnings:
                return *run(piece), warnings

        def matrices() -> Iterator[sparse.csc_array]:
            said: dict[str, None] = {}
            for matrix, columns, warnings in ordered_map(quietly, cuts):
                found.append(columns)
                said |= dict.fromkeys(warnings)
                yield matrix
            for message in said:
                warn(message)

        matrix = stacked(matrices(), lambda first: first.nnz * len(cuts) * 5 // 4)
        release_zeros()
        return matrix, found


def _as_phase(found: Sequence[_Columns], totals: Totals, seconds: Floats) -> SolvedPhase:
    """The pieces' columns as one phase, as yet with no matrix."""
    groups, *terms = list(zip(*found, strict=True))[:6]
    (weight, latency, in_flight, size, limit), seeded = (
        map(_end_to_end, terms),
        any(each.seeded for each in found),
    )
    routed = Routed(_NO_MATRIX, weight, np.concatenate(groups), latency, totals.mean, in_flight, seeded)
    return SolvedPhase(
        routed, ShapedTraffic(_NO_MATRIX, weight, limit, np.broadcast_to(0.0, len(limit))), size, seconds
    )
