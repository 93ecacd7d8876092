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
def _collect(matrix: AssembledColumns, sums: F64, begin: int, end: int) -> None:
    """Give those entries the sums of their links, and make the sums zeros again."""
    link, value = matrix.link, matrix.value
    for at in range(np.uint32(begin), np.uint32(end)):
        row = np.uint32(link[at])  # unsigned, to spare the test for a negative index
        value[at], sums[row] = sums[row], 0.0


@kernel
def merge_repeats(matrix: AssembledColumns, sums: F64) -> int:
    """Sum each column's entries for one link and drop zeros, in place. Returns how many are left.

    No entry is negative. `sums` has a zero for each link, and is left so.
    """
    link, value, kept, end = matrix.link, matrix.value, 0, 0
    for column in range(len(matrix.start) - 1):
        begin, start, end = kept, end, matrix.start[column + 1]
        for read in range(np.uint32(start), np.uint32(end)):
            row, amount = np.uint32(link[read]), value[read]
            before = sums[row]
            sums[row] = before + amount
            if before == 0.0 and amount != 0.0:
                link[np.uint32(kept)] = row
                kept += 1
        _collect(matrix, sums, begin, kept)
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
        _collect(matrix, sums, begin, kept)
        matrix.start[column + 1] = kept
