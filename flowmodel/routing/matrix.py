"""Building the sparse matrix of links by columns from the entries that routing produces."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from flowmodel.arrays import Floats, Ints, taken
from flowmodel.kernels.assemble import (
    AssembledColumns,
    EntryRuns,
    merge_repeats,
    merge_runs,
    sort_into_columns,
)
from flowmodel.kernels.dtypes import I64
from flowmodel.kernels.scratch import borrowed_zeros
from flowmodel.kernels.threads import ordered_map
from flowmodel.kernels.traffic import MatrixEntries
from flowmodel.routing.batches import MAX_ENTRIES, cuts, within_limit
from flowmodel.routing.hashing import scramble, sums_by
from flowmodel.routing.scheme import HashedPaths

_ENTRIES_A_BLOCK = 1 << 23


def assemble(parts: list[MatrixEntries], links: int, columns: int) -> sparse.csc_array:
    """Return the links-by-columns matrix, with repeats summed, zeros dropped and rows in no order."""
    parts = [MatrixEntries(*map(np.ascontiguousarray, part)) for part in parts if len(part.link)]
    total = within_limit(sum(len(part.link) for part in parts))
    counting = _room(columns, 0)
    for part in parts:
        sort_into_columns(part, counting.start[1:], counting)
    matrix = _room(columns, total)
    cursor = np.cumsum(counting.start, out=matrix.start).copy()
    for part in parts:
        sort_into_columns(part, cursor, matrix)
    with borrowed_zeros(links) as sums:
        kept = merge_repeats(matrix, sums)
    return _trimmed(matrix, kept, links)


def hashed_matrices(
    fixed: sparse.csc_array, column: Ints, paths: HashedPaths
) -> Callable[[I64], tuple[sparse.csc_array, Floats]]:
    """Return a function from flows' keys to `fixed` with their paths added, and to their latencies.

    Flows are walked a block of columns at a time. Each one's links are written where its `column` will lie,
    and merged while they are still in the cache, so nothing is sorted for a draw.
    """
    (links, columns), own = fixed.shape, _arrays(fixed)
    order = np.argsort(column, kind="stable")
    length, slot = paths.length[order], np.empty(len(order), np.int64)
    first = np.concatenate([[0], np.cumsum(np.bincount(column, minlength=columns))])
    before = np.concatenate([[0], np.cumsum(length)])
    room = before[first] + own.start  # where each column would begin if nothing were merged
    total = within_limit(int(room[-1]))
    blocks = cuts(np.diff(room), _ENTRIES_A_BLOCK)
    start, by_turn = before[:-1] + own.start[1:][column[order]], np.empty_like(order)
    for low, high in blocks:
        flows = slice(first[low], first[high])
        start[flows] -= room[low]
        by_turn[flows] = order[flows][np.argsort(paths.turn[order[flows]], kind="stable")]
    slot[order], runs = start, EntryRuns(first, start, length, paths.value[order])
    most = max(room[high] - room[low] for low, high in blocks)

    def draw(key: I64) -> tuple[sparse.csc_array, Floats]:
        latency = np.empty(len(key))
        walk, spare = paths.walker(key, slot, latency), list[AssembledColumns]()

        def merged(block: tuple[int, int]) -> AssembledColumns:
            try:
                out = spare.pop()
            except IndexError:
                out = _room(0, most)
            low, high = block
            out = out._replace(start=np.zeros(high - low + 1, np.int32))
            walk(by_turn[first[low] : first[high]], out.link)
            with borrowed_zeros(links) as sums:
                merge_runs(own._replace(start=own.start[low:]), runs._replace(first=first[low:]), out, sums)
            return out

        if len(blocks) == 1:
            matrix = merged(blocks[0])
        else:
            matrix = _room(columns, total)
            for (low, high), out in zip(blocks, ordered_map(merged, blocks), strict=True):
                begin, kept = matrix.start[low], out.start[-1]
                matrix.start[low : high + 1] = begin + out.start
                matrix.link[begin : begin + kept] = out.link[:kept]
                matrix.value[begin : begin + kept] = out.value[:kept]
                spare.append(out)
        return _trimmed(matrix, matrix.start[-1], links), latency

    return draw


def stacked(blocks: Iterator[sparse.csc_array], room: Callable[[sparse.csc_array], int]) -> sparse.csc_array:
    """Return the blocks side by side, holding one at a time. `room` guesses their entries from the first."""
    block: sparse.csc_array | None = next(blocks)
    assert block is not None
    links, matrix, starts, used = block.shape[0], _room(0, min(room(block), MAX_ENTRIES)), [], 0
    while block is not None:
        end = within_limit(used + block.nnz)
        if end > len(matrix.link):
            larger = _room(0, min(2 * end, MAX_ENTRIES))
            larger.link[:used], larger.value[:used] = matrix.link[:used], matrix.value[:used]
            matrix = larger
        matrix.link[used:end], matrix.value[used:end] = block.indices, block.data
        starts.append(block.indptr[:-1] + used)
        block, used = next(blocks, None), end
    return _trimmed(matrix._replace(start=np.concatenate([*starts, [used]], dtype=np.int32)), used, links)


def _arrays(matrix: sparse.csc_array) -> AssembledColumns:
    start, link = (index.astype(np.int32, copy=False) for index in (matrix.indptr, matrix.indices))
    return AssembledColumns(start, link, matrix.data)


def _room(columns: int, entries: int) -> AssembledColumns:
    return AssembledColumns(np.zeros(columns + 1, np.int32), np.empty(entries, np.int32), np.empty(entries))


def _trimmed(matrix: AssembledColumns, kept: int, links: int) -> sparse.csc_array:
    """The arrays give back their spare room in place. Nothing else refers to their memory."""
    matrix.link.resize(kept, refcheck=False)
    matrix.value.resize(kept, refcheck=False)
    return sparse.csc_array((matrix.value, matrix.link, matrix.start), shape=(links, len(matrix.start) - 1))


def without_twins(parts: list[MatrixEntries], kind: NDArray[np.uint64], columns: int) -> MatrixEntries:
    """Return the entries of just one link from each set of links with one `kind` and equal rows."""
    matrix = assemble(parts, len(kind), columns).tocoo()
    cells = scramble(scramble(matrix.col) + matrix.data.view(np.uint64))
    first = np.unique(sums_by(matrix.row, cells, len(kind)) + kind, return_index=True)[1]
    entries = MatrixEntries(matrix.row.astype(np.int32), matrix.col.astype(np.int32), matrix.data)
    return taken(entries, np.isin(matrix.row, first))
