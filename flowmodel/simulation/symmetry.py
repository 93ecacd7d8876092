"""Solve symmetric transfers once, in a simulator that has no other traffic. The result does not change.

Links that can hold no column back are dropped. Then columns and links that nothing tells apart are found
by colour refinement: such columns have equal rates at every moment, so one stands for them all.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.simulation.pruning import (
    column_range,
    fastest_rates,
    joined,
    on_binding_links,
    on_rows,
    side_by_side,
)
from flowmodel.simulation.transfer import Transfer, TransferPhase

_MAX_ROUNDS = 64  # a difference travels one link a round. Where it goes on for longer, little is alike
_MARKS_AT_ONCE = 2**15  # which stay in the cache
_WORTHWHILE = 0.9  # kinds for each column, at most


def reduce_by_symmetry(
    transfers: list[list[Transfer]], streams: Sequence[Hashable], capacity: Floats
) -> tuple[list[list[Transfer]], Floats]:
    """Return smaller transfers that take the same times, and the capacities of the links that they use.

    Each row has a stream, and an entry for each stage. The transfers of one stream and stage never overlap.
    Each transfer keeps the bits of its real `links`, which say whom it meets.
    """
    owned = [
        (phase, (stream, stage))
        for stream, row in zip(streams, transfers, strict=True)
        for stage, transfer in enumerate(row)
        for phase in transfer.phases
    ]
    if not owned:
        return transfers, capacity
    phases = [phase for phase, _ in owned]
    whole = side_by_side([phase.matrix for phase in phases], len(capacity))
    owner = np.repeat(np.arange(len(phases)), [len(phase.size) for phase in phases])
    size, weight, limit, alone_s = (
        np.concatenate([getattr(phase, name) for phase in phases])
        for name in ("size", "weight", "limit", "alone_s")
    )
    limit = np.minimum(limit, fastest_rates(whole, capacity))
    demand = queue_demand([(whole, owner, limit, [queue for _, queue in owned])], len(capacity))
    small, links = on_binding_links([whole], demand, capacity)
    small, columns, rows = merge_alike(small, capacity[links], marks_of(owner, size, weight, limit))
    edges = np.searchsorted(owner[columns], np.arange(len(phases) + 1)).tolist()

    def shrink(phase: TransferPhase, start: int, end: int) -> TransferPhase:
        own = columns[start:end]
        return TransferPhase(
            column_range(small, start, end),
            size[own],
            weight[own],
            limit[own],
            alone_s[own],
            phase.longest_s,
            own,
        )

    shrunk = map(shrink, phases, edges[:-1], edges[1:])
    return [
        [replace(transfer, phases=tuple(next(shrunk) for _ in transfer.phases)) for transfer in row]
        for row in transfers
    ], capacity[links[rows]]


def queue_demand(
    lots: Iterable[tuple[sparse.csc_array, Ints, Floats, Sequence[Hashable]]], rows: int
) -> Floats:
    """Return the rate on each link if each queue ran its heaviest phase at full speed.

    A lot is a matrix, each column's phase and its limit, and each phase's queue.
    """
    loads: dict[Hashable, list[tuple[Ints, Floats]]] = {}
    for matrix, phase, limit, queues in lots:
        load = joined(matrix, phase, len(queues), limit)
        for queue, start, end in zip(queues, load.indptr, load.indptr[1:], strict=False):
            loads.setdefault(queue, []).append(
                (load.indices[start:end].astype(np.intp), load.data[start:end])
            )
    demand, most = np.zeros((2, rows))
    for own in loads.values():
        for links, rates in own:
            more = np.maximum(rates - most[links], 0.0)
            demand[links] += more
            most[links] += more
        for links, _ in own:
            most[links] = 0.0
    return np.asarray(demand)


def merge_alike(
    matrix: sparse.csc_array, capacity: Floats, marks: Ints
) -> tuple[sparse.csc_array, Ints, Ints]:
    """Return the matrix with one of each kind of column and link, and which those are.

    Columns keep their order, and those with different `marks` are never alike.
    """
    if (kinds := _alike(matrix, marks, marks_of(capacity))) is None:
        return matrix, np.arange(len(marks)), np.arange(len(capacity))
    columns = np.sort(np.unique(kinds[0], return_index=True)[1])
    number, rows = np.argsort(kinds[0][columns])[kinds[0]], np.unique(kinds[1], return_index=True)[1]
    return joined(on_rows([matrix], rows), number, len(columns), np.ones(len(number))), columns, rows


def marks_of(*traits: Ints | Floats) -> Ints:
    """Return 64 well-mixed bits for each thing, which are equal where all its traits are."""
    marks = np.zeros(len(traits[0]), np.uint64)
    for start, trait in product(range(0, len(marks), _MARKS_AT_ONCE), traits):
        some = marks[start : start + _MARKS_AT_ONCE]
        some += trait[start : start + _MARKS_AT_ONCE].view(np.uint64)
        some += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64
            some ^= some >> np.uint64(shift)
            some *= np.uint64(factor)
    return marks.view(np.int64)


def _alike(matrix: sparse.csc_array, columns: Ints, links: Ints) -> tuple[Ints, Ints] | None:
    """Split the kinds until all of a kind have the same shares of the same kinds of neighbour.

    Neighbours are compared by a sum of their marks, which wraps round. Returns the columns' kinds from 0
    and the links' marks, or None if little is alike.
    """
    marks = sparse.csc_array((marks_of(matrix.data), matrix.indices, matrix.indptr), shape=matrix.shape)
    marks.data |= 1
    known = len(np.unique(columns))
    for _ in range(_MAX_ROUNDS):
        if known > _WORTHWHILE * len(columns):
            break
        links = marks_of(links, np.asarray(marks @ columns))
        columns = marks_of(columns, np.asarray(marks.T @ links))
        kinds, kind = np.unique(columns, return_inverse=True)
        if len(kinds) == known:
            return kind, links
        known = len(kinds)
    return None
