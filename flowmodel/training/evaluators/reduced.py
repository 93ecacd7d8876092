"""The transfers of a job that has the fabric to itself, cut down to what can affect their times."""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import chain

import numpy as np
from scipy import sparse

from flowmodel.arrays import Bools, Floats, Ints, spans
from flowmodel.engine.steady import steady_rates
from flowmodel.kernels import programs as records
from flowmodel.kernels.columns import InputColumns
from flowmodel.kernels.schedule import STREAMS
from flowmodel.kernels.sharing import INDEX, Records
from flowmodel.kernels.threads import map_if
from flowmodel.simulation.apart import times_apart
from flowmodel.simulation.lockstep import Sums, in_lockstep
from flowmodel.simulation.parking import ParkedTransfers, flow_terms, footprint_tables
from flowmodel.simulation.pruning import (
    column_range,
    fastest_rates,
    on_binding_links,
    sharing_rows,
    summed_loads,
)
from flowmodel.simulation.symmetry import marks_of, merge_alike, queue_demand
from flowmodel.training.evaluators.rivalry import Rivalry
from flowmodel.training.evaluators.shared_links import ENTRIES_WORTH_THREADS, BlockKey, BytePhase, SharedLinks

MIN_COLUMNS_FOR_SYMMETRY = 2000
_FEW_ENTRIES = 200_000  # of a phase, whose stages are then solved in as few calls as can be
Use = tuple[int, bool]  # a kind of exchange, and whether each stage's columns become one


def reduced_transfers(
    rivalry: Rivalry, lockstep: Collection[int] = (), timers: Sequence[int] = ()
) -> ParkedTransfers:
    """Return the step's transfers under max-min sharing, on only the links that may hold them back.

    Some must be able to meet. The others are timers, as are the exchanges in `timers`. In the `lockstep`
    exchanges, each stage's columns become one.
    """
    meeting, meets = np.flatnonzero(rivalry.meets.any(axis=1)).tolist(), rivalry.meets.copy()
    own = [(int(rivalry.kind[number]), number in lockstep) for number in meeting]
    uses, use = tuple(sorted(set(own))), np.zeros(len(meets), np.int64)
    use[meeting], meets[list(timers)] = list(map(uses.index, own)), False
    key = rivalry.links.kinds, rivalry.graph.stages, uses
    columns = rivalry.kept(key, partial(_ReducedColumns, rivalry.links, uses))
    return columns.transfers(use, meets, rivalry.sizes, rivalry.alone_s)


class _ReducedColumns:
    """The columns of some kinds of exchange in one matrix, with their terms for a byte of size.

    A *piece* is one stage's part of a phase. Pieces lie in order of use, stage and phase. Those that have the
    same columns share their flows in the engine.
    """

    def __init__(self, links: SharedLinks, uses: Sequence[Use]) -> None:
        stages, sums = links.stages, Sums()
        kinds = [
            [_in_lockstep(each, stages, sums) for each in links.phases[kind]]
            if joins
            else links.columns(kind)
            for kind, joins in uses
        ]
        blocks: dict[BlockKey, list[BytePhase]] = {}
        for phase in chain.from_iterable(kinds):
            blocks.setdefault(phase.block, []).append(phase)
        self._matrix, self._capacity, kept, fastest = _cut_down([*blocks.values()], stages, links.capacity)
        self.entries = links.entries + int(self._matrix.nnz)
        leaders = [phases[0] for phases in blocks.values()]
        first = np.cumsum([0, *(len(each.stage) for each in leaders)])
        footprint = np.concatenate([index * stages + each.stage for index, each in enumerate(leaders)])[kept]
        self._weight = np.concatenate([each.weight for each in leaders])[kept]
        lane = (np.array([[each.stream] for each in leaders]) + STREAMS * np.arange(stages)).ravel()
        shared = sharing_rows([(self._matrix, footprint)], len(lane), len(self._capacity))
        self._lane = lane[footprint].astype(INDEX)
        self._footprints, self._rivals = footprint_tables(lane, *np.nonzero(shared))
        edges, place = np.searchsorted(kept, first).tolist(), {key: at for at, key in enumerate(blocks)}
        most, flows = max(map(len, kinds)), []
        for use, phases in enumerate(kinds):
            for turn, phase in enumerate(phases):
                block = place[phase.block]
                start, end = edges[block : block + 2]
                own, among = kept[start:end] - first[block], slice(block * stages, (block + 1) * stages)
                stage, size = phase.stage[own], phase.size[own]
                limit = np.minimum(phase.limit[own], fastest[start:end])
                ends_s = self._alone(start, end, stage, shared[among, among], size, limit)
                flows.append(
                    ((use * stages + stage) * most + turn, np.arange(start, end), size, limit, ends_s)
                )
        piece, *terms = map(np.concatenate, zip(*flows, strict=True))
        order = np.argsort(piece, kind="stable")
        column, size, limit, ends_s = (each[order] for each in terms)
        self._order, self._terms = np.argsort(footprint, kind="stable").astype(INDEX), flow_terms(size, limit)
        number, begins, count = np.unique(piece[order], return_index=True, return_counts=True)
        pieces = np.zeros(len(number), records.PHASE)
        pieces["terms"], pieces["footprint"] = begins, footprint[column[begins]]
        pieces["first"] = np.searchsorted(footprint[self._order], pieces["footprint"])
        pieces["last"] = pieces["first"] + count
        pieces["seconds"] = np.maximum.reduceat(np.where(size > 0, ends_s, -1.0), begins)
        linked = np.maximum.reduceat(np.diff(self._matrix.indptr)[column], begins) > 0
        self._index(pieces, number // most, linked, (len(uses), stages))

    def _index(self, pieces: Records, sender: Ints, linked: Bools, shape: tuple[int, int]) -> None:
        """Keep the pieces that send something, and find those of each use and stage."""

        def total(values: Floats | Bools) -> Floats:
            return np.bincount(sender, values * sends, shape[0] * shape[1]).astype(float).reshape(shape)

        sends, footprints = pieces["seconds"] >= 0, self._footprints[pieces["footprint"]]
        count, self._pieces = total(sends).astype(np.int64), pieces[sends]
        self._first = (np.cumsum(count) - count.ravel()).reshape(shape)
        self._count = count * (total(footprints["last"] > footprints["first"]) > 0)  # or else it is a timer
        self._alone_s = total(pieces["seconds"]) * (total(linked) > 0)

    def _alone(self, start: int, end: int, stage: Ints, shared: Bools, size: Floats, limit: Floats) -> Floats:
        """Return when each of a block's columns ends, if its stage has the links to itself."""
        matrix, weight = self._matrix, self._weight[start:end]
        if np.bincount(stage).max(initial=0) <= 1:
            return size / limit
        first = matrix.indptr[start : end + 1]
        part = _colours(shared)[stage] if first[-1] - first[0] <= _FEW_ENTRIES else stage
        columns = InputColumns(first, matrix.indices, matrix.data, size, np.zeros(len(size)), weight, limit)
        if (rates := steady_rates(columns, self._capacity, part)) is None:
            return times_apart(column_range(matrix, start, end), stage, self._capacity, size, weight, limit)
        return np.divide(size, rates, out=np.zeros(len(size)), where=size > 0)

    def transfers(self, use: Ints, meets: Bools, sizes: Floats, alone_s: Floats) -> ParkedTransfers:
        """Return the exchanges with those uses and sizes. They are timers wherever they do not meet."""
        count, in_engine_s = self._count[use] * meets, sizes[:, None] * self._alone_s[use] * meets
        last = np.cumsum(count).reshape(count.shape)
        sendings = np.zeros(count.shape[::-1], records.SENDING)
        sendings["first"], sendings["last"] = (last - count).T, last.T
        sendings["delay"] = (np.maximum(alone_s, in_engine_s) - in_engine_s * (count > 0)).T
        phases = self._pieces.take(spans(self._first[use].ravel(), count.ravel()))
        phases["scale"] = sizes.repeat(count.sum(axis=1))
        phases["seconds"] *= phases["scale"]
        columns = self._matrix, self._capacity, self._weight, self._lane, self._order
        return ParkedTransfers(
            *columns, sendings.ravel(), phases, self._terms, self._footprints, self._rivals
        )


def _cut_down(
    blocks: list[list[BytePhase]], stages: int, capacity: Floats
) -> tuple[sparse.csc_array, Floats, Ints, Floats]:
    """Return the blocks side by side, their links' capacities, the columns kept, and their top rates.

    If there are many, one column stands for all that are alike.
    """
    matrices = [phases[0].matrix for phases in blocks]

    def top_rates(phases: list[BytePhase]) -> Floats:
        limit = reduce(np.maximum, (phase.limit for phase in phases))
        return np.minimum(fastest_rates(phases[0].matrix, capacity), limit)

    fastest = map_if(sum(each.nnz for each in matrices) > ENTRIES_WORTH_THREADS, top_rates, blocks)
    rates = np.concatenate(fastest)
    if len(rates) < MIN_COLUMNS_FOR_SYMMETRY:  # a looser bound, but a quicker one
        terms = zip(matrices, fastest, strict=True)
        small, links = on_binding_links(matrices, summed_loads(terms, len(capacity)), capacity)
        return small, capacity[links], np.arange(len(rates)), rates
    lots = (
        (first.matrix, first.stage, own, [(first.stream, each) for each in range(stages)])
        for (first, *_), own in zip(blocks, fastest, strict=True)
    )
    small, links = on_binding_links(matrices, queue_demand(lots, len(capacity)), capacity)
    marks = [
        marks_of(np.int64(index * stages) + phases[0].stage, *chain(*(phase[3:] for phase in phases)))
        for index, phases in enumerate(blocks)
    ]
    small, kept, rows = merge_alike(small, capacity[links], np.concatenate(marks))
    capacity = capacity[links[rows]]
    # A column that stands for several shares its links with them, even when it is alone.
    return small, capacity, kept, np.minimum(rates[kept], fastest_rates(small, capacity))


def _colours(shared: Bools) -> Ints:
    """Return a small number for each stage, which differs from those of all that it shares a link with."""
    colours: list[int] = []
    for row in shared.tolist():
        taken = {colour for colour, shares in zip(colours, row, strict=False) if shares}
        colours.append(min(set(range(len(taken) + 1)) - taken))
    return np.array(colours)


def _in_lockstep(phase: BytePhase, stages: int, sums: Sums) -> BytePhase:
    matrix, size, weight, limit = in_lockstep(phase, phase.stage, stages, sums)
    return BytePhase(phase.stream, matrix, np.arange(stages), size, weight, limit)
