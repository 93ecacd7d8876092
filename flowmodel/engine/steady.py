"""Columns that start together: their rates at the start, which often hold to the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.engine.slices import SLICE_WORK
from flowmodel.kernels import filling
from flowmodel.kernels.columns import InputColumns
from flowmodel.kernels.scratch import borrowed_zeros
from flowmodel.kernels.sharing import INDEX, NODE, Indices
from flowmodel.kernels.threads import map_if, ordered_map, stop_if_abandoned

_WORTH_THREADS = 200_000  # entries
_WORTH_GUESSING = 20_000
_ENTRIES_A_RUN = 200_000
_MANY_COLUMNS = 1000
_HEADROOM = 1.4  # of a guessed rate, over that which the column's fullest link would give every one on it
_SELDOM_MISSED = 5_000_000  # entries, among which a guess is unlikely to miss a link
_TIED = 1 - 1e-13
Fullest = tuple[Ints, Floats]  # each row's kind, and zeros by column and kind


def steady_rates(
    columns: InputColumns, capacity: Floats, part: Ints | None = None, fullest: Fullest | None = None
) -> Floats | None:
    """Return the max-min rates of columns that start together, or None if one changes before its end.

    Each `part` has the links to itself. Columns of infinite size never end, so their rates hold.
    `fullest` gets the seconds for which each column's busiest link of each kind is busy.
    """
    rates, entries = np.full(len(columns.size), filling.UNKNOWN), columns.first[1:] - columns.first[:-1]

    def solve_run(chosen: Indices) -> bool:
        most = int(entries[chosen].sum()) + 1
        with _loads(len(capacity)) as loads:
            return _Part(columns, chosen, capacity, rates, loads, most).solve(fullest)

    def solve(chosen: Indices) -> bool:
        if len(chosen) < _MANY_COLUMNS or entries[chosen].sum() <= 2 * _ENTRIES_A_RUN:
            return solve_run(chosen)
        return all(list(ordered_map(solve_run, _runs(columns, chosen, entries[chosen], len(capacity)))))

    if part is None or not part.any():
        return rates if solve(np.arange(len(rates), dtype=INDEX)) else None
    order = np.argsort(part, kind="stable").astype(INDEX)
    parts = np.split(order, np.flatnonzero(np.diff(part[order])) + 1)
    return rates if all(map_if(len(columns.row) > _WORTH_THREADS, solve, parts)) else None


@contextmanager
def _loads(rows: int) -> Iterator[filling.Loads]:
    with borrowed_zeros(rows) as zeros:
        yield filling.Loads(zeros, np.zeros(rows // filling.PAGE + 1, bool))


def _runs(columns: InputColumns, chosen: Indices, entries: Ints, rows: int) -> list[Indices]:
    """Cut the chosen columns, of so many entries, into runs that share no link and may fit the cache."""
    reach = np.empty(len(chosen), INDEX)
    with _loads(rows) as loads:
        filling.find_reach(columns, chosen, loads, reach)
    free = np.flatnonzero(np.minimum.accumulate(reach[::-1])[::-1] == np.arange(len(reach)))
    run = (np.cumsum(entries) - entries)[free] // _ENTRIES_A_RUN
    return np.split(chosen, free[1:][np.diff(run) > 0])


class _Part(NamedTuple):
    """The `chosen` columns, which have the links to themselves and fewer than `most` entries."""

    columns: InputColumns
    chosen: Indices
    capacity: Floats
    rates: Floats  # of all columns
    loads: filling.Loads
    most: int

    def solve(self, fullest: Fullest | None) -> bool:
        """Find the rates, and tell whether they are steady."""
        columns, chosen, capacity, rates, loads, most = self
        if fullest:
            kind, seconds = np.asarray(fullest[0], np.int8), fullest[1]
            filling.find_fullest(columns, chosen, capacity, loads, kind, seconds, rates)
            if most > _WORTH_GUESSING and self.solve_by_fullest(reduce(np.maximum, seconds[chosen].T)):
                return True
        return self.fill(self.overloaded(rates))

    def overloaded(self, at_most: Floats) -> Indices:
        """Return the rows that cannot carry the columns at their rates, but `at_most` so fast."""
        columns, chosen, capacity, rates, loads, most = self
        rows = np.empty(min(most, len(capacity) + 1), INDEX)
        return rows[: filling.find_overloads(columns, chosen, capacity, rates, at_most, loads, rows)]

    def fill(self, rows: Indices) -> bool:
        """Lower the rates to those that are fair on these rows, and tell whether they are steady."""
        columns, chosen, capacity, rates, loads, most = self
        if not (links := len(rows)):
            return True
        state = filling.Filling(
            np.zeros(1, filling.COUNTERS),
            np.empty(len(chosen), filling.FLOW),
            np.empty(most, filling.ENTRY),
            np.empty(links + 1, filling.LINK),
            rows,
            np.empty(most, INDEX),
            np.empty(links, INDEX),
            np.empty(links, NODE),
            np.empty(links, INDEX),
        )
        filling.enlist(state, columns, chosen, capacity, rates, loads.load)
        while (why := filling.fill(state, columns, chosen, capacity, rates, SLICE_WORK)) == filling.PAUSED:
            stop_if_abandoned()
        return why == filling.STEADY

    def solve_by_fullest(self, busy_s: Floats) -> bool:
        """Try to find the rates from the seconds for which each column's fullest link is busy.

        If sizes follow the weights, every column can have the rate that ends it within those. That is fair if
        each then has its rate when alone, or ends last. Even otherwise few get much more, so that most links
        never fill. Rates that are fair on the other links, and overload none of these, are fair on all.
        """
        chosen, rates = self.chosen, self.rates
        size, alone = self.columns.size[chosen], rates[chosen]
        total = size / self.columns.weight[chosen]
        if not (0 < total.min() == total.max() and alone.min() > 0 and busy_s.min() > 0):
            return False
        assured, last_s = size / busy_s, max(busy_s.max(), (size / alone).max())
        if ((assured >= alone * _TIED) | (busy_s >= last_s * _TIED)).all():
            rates[chosen] = np.where(assured >= alone * _TIED, alone, assured)
            return True
        if self.most > _SELDOM_MISSED:
            return False
        guess = np.empty(len(rates))
        guess[chosen] = _HEADROOM * assured
        rows = self.overloaded(guess)
        steady = self.fill(rows)
        if steady and np.isin(self.overloaded(rates), rows, assume_unique=True).all():
            return True
        rates[chosen] = alone
        return False
