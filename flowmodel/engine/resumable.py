"""The engine that can be stopped, changed and resumed."""

import numpy as np
from numpy.typing import ArrayLike

from flowmodel.arrays import Floats, Ints, spans
from flowmodel.engine.inputs import (
    MAX_ENTRIES,
    RANGES,
    Matrix,
    ValidRange,
    checked_matrix,
    numbers_below,
    optional,
    vector,
)
from flowmodel.engine.slices import run_until
from flowmodel.engine.storage import with_room
from flowmodel.errors import InputError
from flowmodel.kernels.columns import UNSEEN, InputColumns, add_flows, make_room
from flowmodel.kernels.events import withdraw
from flowmodel.kernels.sharing import ACTIVE, POOLED, EngineState, Indices, allocate, empty_sharing

ANY_SIZE = ValidRange(0.0, np.inf, "a number of bytes, zero or more (inf to run until removed)")


class Engine:
    """Columns that share links max-min fairly as time passes, from time zero.

    Columns are numbered from 0 in the order added, and a number is never used again. A column whose
    link or limit is zero stalls until that changes. Changes cost nothing to solve until time moves or
    rates are read, so make all those of one moment together. One engine serves one thread at a time.

    >>> engine = Engine(capacity=[10])
    >>> short, long = engine.add([[1, 1]], size=[10, 30])
    >>> engine.advance(), engine.now
    (array([0]), 2.0)
    >>> engine.set_capacity([0], 5)
    >>> engine.advance(), engine.now
    (array([1]), 6.0)
    """

    def __init__(self, capacity: ArrayLike) -> None:
        self._capacity = vector("capacity", capacity, np.size(capacity), "link").copy()
        self._seen = np.zeros(len(self._capacity), np.int32)
        self._sharing = empty_sharing(0, 0, 0)

    @property
    def now(self) -> float:
        return float(self._sharing.counters["now"][0])

    @property
    def rows(self) -> int:
        """The number of links."""
        return len(self._capacity)

    @property
    def state(self) -> EngineState:
        """The arrays that kernels advance. Adding columns may replace them."""
        return self._sharing

    def add(
        self,
        incidence: Matrix,
        size: ArrayLike,
        start: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        limit: ArrayLike | None = None,
    ) -> Ints:
        """Add columns, as for `completion_times`, and return their numbers. They start now by default."""
        first, row, share, rows, count = checked_matrix(incidence)
        if rows != len(self._capacity):
            raise InputError(
                f"incidence has {rows} rows, but needs {len(self._capacity)}: one for each link."
            )
        now = self.now
        from_now = ValidRange(
            now, RANGES["start"].most, f"a finite time in seconds, no earlier than now ({now})"
        )
        terms = (
            vector("size", size, count, "flow", ANY_SIZE),
            np.full(count, now) if start is None else vector("start", start, count, "flow", from_now),
            optional("weight", weight, count, 1.0),
            optional("limit", limit, count, np.inf),
        )
        return self._add(InputColumns(first, row, share, *terms), np.arange(count, dtype=np.int32), len(row))

    def _add(self, columns: InputColumns, chosen: Indices, entries: int) -> Ints:
        """Add the chosen columns, which are not checked. They have so many entries."""
        sharing, counters = self._sharing, self._sharing.counters[0]
        flows, links = int(counters["flows"]), min(entries, len(self._capacity) - int(counters["links"]))
        if flows or entries > MAX_ENTRIES:
            for kind, more in (("flows", len(chosen)), ("entries", entries), ("links", links)):
                sharing = with_room(sharing, kind, more)
        else:
            sharing = sharing._replace(
                **allocate(flows=len(chosen), entries=entries, links=links, slots=entries)
            )
        self._sharing, first_entry = sharing, int(counters["entries"])
        add_flows(sharing, columns, chosen, self._capacity, self._seen)
        while not make_room(self._sharing, first_entry):
            self._sharing = with_room(self._sharing, "slots", len(self._sharing.members) + entries)
        return np.arange(flows, flows + len(chosen))

    def await_together(self, columns: Ints) -> None:
        """Let `advance` go on until the last of these finishes. They come straight from one `add`."""
        terms = self._sharing.terms
        terms["batch"][columns], terms["unfinished"][columns[0]] = columns[0], len(columns)

    def advance(self, until: float = np.inf) -> Ints:
        """Go to the next completion, or to `until` if that is sooner. Returns the columns that finished.

        If `until` is infinite and nothing can finish, it returns none, and time stays at the last start.
        """
        return self._go(until, stop_when_done=True)

    def run(self, until: float = np.inf) -> Ints:
        """Go through every completion up to `until`. Returns the columns in the order that they finished."""
        return self._go(until, stop_when_done=False)

    def remove(self, columns: ArrayLike) -> None:
        """End columns without finishing them. `remaining` still tells what they had left."""
        withdraw(self._sharing, self._columns(columns), True)

    def set_capacity(self, links: ArrayLike, capacity: ArrayLike) -> None:
        rows = numbers_below("links", links, len(self._capacity))
        self._capacity[rows] = vector("capacity", capacity, len(rows), "link given")
        rows = rows[self._seen[rows] != UNSEEN]
        sharing, used = self._sharing, self._seen[rows] - 1
        state = sharing.links[used]
        listed = sharing.members["flow"][spans(state["first"], state["count"])]
        pooled = sharing.pool_nodes["number"][spans(state["first"], state["pooled"])]
        withdraw(sharing, np.concatenate((listed, pooled)).astype(np.int32), False)
        sharing.links["capacity"][used] = sharing.links["spare"][used] = self._capacity[rows]

    def set_weight(self, columns: ArrayLike, weight: ArrayLike) -> None:
        chosen, sharing = self._columns(columns), self._sharing
        weights = vector("weight", weight, len(chosen), "column given")
        withdraw(sharing, chosen, False)
        former = sharing.terms["weight"][chosen]
        sharing.terms["weight"][chosen] = weights
        factor = sharing.terms["weight"][chosen] / former  # read back, in case a column is named twice
        first = sharing.flows["first"][chosen]
        count = sharing.flows["last"][chosen] - first
        sharing.entries["demand"][spans(first, count)] *= np.repeat(factor, count)
        sharing.progress["left"][chosen] /= factor
        sharing.progress["total"][chosen] /= factor

    def set_limit(self, columns: ArrayLike, limit: ArrayLike) -> None:
        chosen = self._columns(columns)
        limits = vector("limit", limit, len(chosen), "column given")
        withdraw(self._sharing, chosen, False)
        self._sharing.terms["limit"][chosen] = limits

    def rates(self, columns: ArrayLike) -> Floats:
        """Bytes per second at this moment; zero for a column that has not started or has ended."""
        chosen, sharing = self._columns(columns), self._sharing
        run_until(sharing, self.now)
        flows = sharing.flows[chosen]
        level = np.where(np.isinf(flows["ceiling"]), np.inf, flows["level"])
        level[flows["phase"] != ACTIVE] = 0.0
        pooled = flows["phase"] == POOLED
        level[pooled] = sharing.links["level"][sharing.terms["hub"][chosen[pooled]]]
        rates: Floats = level * sharing.terms["weight"][chosen]
        return rates

    def remaining(self, columns: ArrayLike) -> Floats:
        """The bytes that each column has yet to send."""
        chosen, sharing = self._columns(columns), self._sharing
        progress, phase = sharing.progress[chosen], sharing.flows["phase"][chosen]
        left = progress["left"] - np.where(
            phase == ACTIVE, progress["pace"] * (self.now - progress["since"]), 0
        )
        hubs = sharing.terms["hub"][chosen[phase == POOLED]]
        pools = sharing.pools[hubs]
        left[phase == POOLED] -= pools["clock"] + sharing.links["level"][hubs] * (self.now - pools["since"])
        remaining: Floats = np.maximum(left, 0.0) * sharing.terms["weight"][chosen]
        return remaining

    def finish_times(self, columns: ArrayLike) -> Floats:
        """When each column finished; inf for one that has not."""
        times: Floats = self._sharing.terms["finish"][self._columns(columns)]
        return times

    def _columns(self, columns: ArrayLike) -> Indices:
        return numbers_below("columns", columns, int(self._sharing.counters["flows"][0]))

    def _go(self, until: float, stop_when_done: bool) -> Ints:
        if not until >= self.now:
            raise InputError(f"until is {until}. It must be a time no earlier than now ({self.now}).")
        run_until(self._sharing, float(until), stop_when_done)
        return self.take_finished()

    def take_finished(self) -> Ints:
        """Return the columns that have finished and that no call has returned yet."""
        sharing = self._sharing
        done = sharing.done[: sharing.counters["done"][0]].astype(np.int64)
        sharing.counters["done"] = sharing.counters["batches"] = 0
        return done
