"""Compressed columns from loose entries, in linear time. scipy would also sort each column's rows."""

from typing import NamedTuple

import numpy as np

from flowmodel.kernels.dtypes import F64, I32, I64
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.reference import by_reference
from flowmodel.kernels.traffic import MatrixEntries


@by_reference
class AssembledColumns(NamedTuple):
    """A matrix of links by columns in compressed form. Column c has entries start[c] to start[c + 1]."""

    start: I32
    link: I32
    value: F64


@kernel
def sort_into_columns(entries: MatrixEntries, cursor: I32, out: AssembledColumns) -> None:
    """Copy each entry to the place in `out` that its column's `cursor` names, and advance it.

    If `out` has no room at all, that only counts each column's entries.
    """
    for k in range(len(entries.link)):
        column = np.uint32(entries.column[k])
        at = cursor[column]
        cursor[column] += 1
        if len(out.link):
            out.link[at], out.value[at] = entries.link[k], entries.value[k]


@by_reference
class EntryRuns(NamedTuple):
    """Runs of entries that have one value each, by column. Column c has runs first[c] to first[c + 1]."""

    first: I64
    start: I64  # per run: where its links are
    length: I64
    value: F64


@subroutine(inline=True)
def _add(matrix: AssembledColumns, after: I32, begin: int, kept: int, link: int, value: float) -> int:
    """Add an entry to the column that has `begin` to `kept` so far, and return its new end."""
    row = np.uint32(link)  # unsigned, to spare the test for a negative index
    fresh = after[row] <= begin  # hard to predict, so nothing branches on it
    at = kept if fresh else after[row] - 1
    earlier = matrix.value[at]
    matrix.link[at], matrix.value[at], after[row] = link, value + (0.0 if fresh else earlier), at + 1
    return kept + int(fresh)


@kernel
def merge_repeats(matrix: AssembledColumns, after: I32) -> int:
    """Sum each column's entries for one link and drop zeros, in place. Returns how many are left.

    `after` starts as zeros, and keeps the position after each link's latest entry.
    """
    kept = read = 0
    for column in range(len(matrix.start) - 1):
        begin = kept
        while read < matrix.start[column + 1]:
            if matrix.value[read] != 0:
                kept = _add(matrix, after, begin, kept, matrix.link[read], matrix.value[read])
            read += 1
        matrix.start[column + 1] = kept
    return kept


@kernel
def merge_runs(fixed: AssembledColumns, runs: EntryRuns, matrix: AssembledColumns, sums: F64) -> None:
    """Make `matrix` the sum of `fixed`, which has neither repeats nor zeros, and the runs.

    The runs' links are in `matrix` already, and each column's begin after room for its fixed entries.
    `sums` has a zero for each link, and is left so.
    """
    link, kept = matrix.link, 0
    for column in range(len(matrix.start) - 1):
        begin = kept
        for read in range(np.uint32(fixed.start[column]), np.uint32(fixed.start[column + 1])):
            link[np.uint32(kept)] = row = np.uint32(fixed.link[read])
            sums[row] = fixed.value[read]
            kept += 1
        for run in range(runs.first[column], runs.first[column + 1]):
            value, start = runs.value[run], runs.start[run]
            for read in range(np.uint32(start), np.uint32(start + runs.length[run] * (value > 0.0))):
                link[np.uint32(kept)] = row = np.uint32(link[read])
                before = sums[row]
                sums[row] = before + value
                kept += before == 0.0
        for at in range(np.uint32(begin), np.uint32(kept)):
            row = np.uint32(link[at])
            matrix.value[at], sums[row] = sums[row], 0.0
        matrix.start[column + 1] = kept
