"""Max-min rates of flows that start together, by progressive filling, and whether those rates ever change.

All levels rise together. The link that fills at the lowest level holds its flows there, and the rest rise
on. Holding a flow can only raise the level at which its other links fill, and most links never do. So each
round queues only the links that would fill below a *horizon*, under levels that are put right at their turn.

The rates stay max-min fair until a flow ends before one that is held by a link that both cross. With equal
sizes and weights that never happens: the fastest flows end first, and they hold nobody back.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowmodel.kernels.columns import FITS, InputColumns
from flowmodel.kernels.dtypes import F64
from flowmodel.kernels.events import SIMULTANEOUS
from flowmodel.kernels.heap import remove, sift_down, sift_up
from flowmodel.kernels.jit import kernel, prefetch, subroutine
from flowmodel.kernels.maxmin import TIE
from flowmodel.kernels.reference import by_reference
from flowmodel.kernels.sharing import NONE, Indices, Records, record

STEADY, UNSTEADY, PAUSED = range(3)  # why `fill` returns
RISING = -1.0  # in place of a level
UNKNOWN = -1.0  # or of a rate
WORN = 2.0**-8  # a running sum that has fallen to this share of itself has lost too many digits
PAGE = 128  # rows
SAMPLE = 8  # links, of which the lowest sets the horizon

FLOW = record(level="f8", ceiling="f8", total="f8", first="u4", last="u4")  # of its entries
ENTRY = record(demand="f8", link="u4", flow="u4")
LINK = record(
    spare="f8",  # that the held flows leave
    demand="f8",  # of the rising flows
    worn="f8",  # the demand below which both are summed afresh
    rising="i4",
    first="u4",  # of its members, which end where those of the next link begin
)
COUNTERS = record(sweep="f8", horizon="f8", open="i8", queued="i8", samples="i8")


@by_reference
class Filling(NamedTuple):
    """Flows on the links that can fill."""

    counters: Records
    flows: Records
    entries: Records
    links: Records  # and one more, for the end of the members
    rows: Indices  # of the links
    members: Indices  # entries, by link
    open: Indices  # the links that may still fill
    queue: Records
    queue_place: Indices


@by_reference
class Loads(NamedTuple):
    """Scratch that is all zeros between kernels."""

    load: F64  # per row
    touched: NDArray[np.bool_]  # per PAGE of rows: whether any may have a load


@subroutine(inline=True)
def _add_column(c: InputColumns, j: int, amount: float, on: Loads) -> None:
    row, share, load, touched = c.row, c.share, on.load, on.touched
    for e in range(np.uint32(c.first[j]), np.uint32(c.first[j + 1])):
        at = np.uint32(row[e])
        load[at] += share[e] * amount
        touched[at // PAGE] = True


@kernel
def find_overloads(
    c: InputColumns, chosen: Indices, capacity: F64, rates: F64, at_most: F64, on: Loads, rows: Indices
) -> int:
    """List and count the rows that are overloaded if each chosen column has its rate, but `at_most` so much.

    A rate that is UNKNOWN is first made the column's rate when alone.
    """
    for j in chosen:
        if rates[j] == UNKNOWN:
            rate = c.limit[j]
            for e in range(np.uint32(c.first[j]), np.uint32(c.first[j + 1])):
                most = capacity[np.uint32(c.row[e])] / abs(c.share[e])
                rate = most if most < rate else rate  # and not if it is 0/0
            rates[j] = rate
        if c.size[j] > 0.0 and rates[j] < np.inf:
            _add_column(c, j, min(rates[j], at_most[j]), on)
    count, load = 0, on.load
    for page in range(len(on.touched)):
        if on.touched[page]:
            on.touched[page] = False
            for row in range(np.uint32(page * PAGE), np.uint32(min(page * PAGE + PAGE, len(load)))):
                rows[np.uint32(count)] = row
                count += load[row] > capacity[row] * FITS
                load[row] = 0.0
    return count


@kernel
def enlist(s: Filling, c: InputColumns, chosen: Indices, capacity: F64, rates: F64, zeros: F64) -> None:
    """Make flows of the chosen columns, and links of the rows that overflow. `zeros` has one for each row."""
    for at in range(len(s.rows)):
        link = s.links[at]
        link.spare, link.demand, link.rising = capacity[s.rows[at]], 0.0, 0
        zeros[s.rows[at]], s.open[at] = at + 1, at
    used, number, share, entries = 0, s.members, c.share, s.entries
    for f in range(len(chosen)):
        flow, j = s.flows[f], chosen[f]
        weight, first, last = c.weight[j], np.uint32(c.first[j]), np.uint32(c.first[j + 1])
        flow.level, flow.ceiling, flow.total, flow.first = RISING, rates[j] / weight, c.size[j] / weight, used
        if c.size[j] > 0.0 and rates[j] > 0.0:
            # Two loops, since a store whose place waits for a distant load holds up the loads after it.
            for e in range(first, last):
                number[e - first] = int(zeros[np.uint32(c.row[e])]) * (share[e] * weight > 0.0)
            for e in range(first, last):
                entry, own = entries[np.uint32(used)], number[e - first]
                entry.demand, entry.link, entry.flow = share[e] * weight, own - (own > 0), f
                used += own > 0
        flow.last = used
    for at in range(len(s.rows)):
        zeros[s.rows[at]] = 0.0
    for e in range(used):
        entry = s.entries[e]
        link = s.links[entry.link]
        link.demand += entry.demand
        link.rising += 1
    end = 0
    for at in range(len(s.rows)):
        link = s.links[at]
        end += link.rising
        link.first, link.worn = end, link.demand * WORN
    s.links[len(s.rows)].first, s.counters[0].open = end, len(s.rows)
    for e in range(used):
        link = s.links[s.entries[e].link]
        link.first -= 1
        s.members[link.first] = e


@subroutine(inline=True)
def _hold(s: Filling, f: int, level: float) -> int:
    """Fix a flow's level, and return the work done."""
    flow = s.flows[f]
    flow.level = level
    for e in range(flow.first, flow.last):
        entry = s.entries[e]
        link = s.links[entry.link]
        link.spare -= entry.demand * level
        link.demand -= entry.demand
        link.rising -= 1
    return int(np.int64(flow.last) - np.int64(flow.first))


@subroutine
def _sum_afresh(s: Filling, at: int, capacity: F64) -> None:
    link, held, demand = s.links[at], 0.0, 0.0
    for slot in range(link.first, s.links[at + 1].first):
        entry = s.entries[s.members[slot]]
        level = s.flows[entry.flow].level
        if level == RISING:
            demand += entry.demand
        else:
            held += entry.demand * level
    link.spare, link.demand, link.worn = capacity[s.rows[at]] - held, demand, demand * WORN


@subroutine(inline=True)
def _level(s: Filling, at: int, capacity: F64) -> float:
    """The level at which a link fills if its rising flows all get there."""
    link = s.links[at]
    if link.demand < link.worn:
        _sum_afresh(s, at, capacity)
    return float(link.spare / link.demand)


@subroutine(inline=True)
def _hold_members(s: Filling, at: int, level: float) -> int:
    """Hold the link's flows that stop short of the level or, if none does, all of them at it.

    Returns the work done, or NONE if the link would cease to be full while it holds a flow.
    """
    first, last = s.links[at].first, s.links[at + 1].first
    work, short, earliest, latest = int(np.int64(last) - np.int64(first)), False, np.inf, 0.0
    for slot in range(first, last):
        prefetch(s.entries, s.members[slot])
    for slot in range(first, last):
        f = s.entries[np.uint32(s.members[slot])].flow
        flow = s.flows[f]
        if flow.level != RISING:
            earliest = min(earliest, flow.total / flow.level)
        elif flow.ceiling <= level:
            work, short = work + _hold(s, f, flow.ceiling), True
        else:
            earliest, latest = min(earliest, flow.total / level), max(latest, flow.total / level)
    if short:
        return work
    if earliest * (1.0 + SIMULTANEOUS) < latest:
        return NONE
    for slot in range(first, last):
        f = s.entries[np.uint32(s.members[slot])].flow
        if s.flows[f].level == RISING:
            work += _hold(s, f, level)
    return work


@subroutine(inline=True)
def _begin_round(s: Filling, capacity: F64) -> None:
    counters, kept = s.counters[0], 0
    for place in range(counters.open):
        s.open[kept] = at = s.open[place]
        kept += s.links[np.uint32(at)].rising > 0
    counters.open, horizon = kept, np.inf
    for _ in range(SAMPLE if kept else 0):
        counters.samples += 1
        horizon = min(horizon, _level(s, s.open[counters.samples * 2654435761 % kept], capacity))
    counters.horizon = horizon = max(horizon, counters.sweep) * TIE
    for place in range(kept):
        level = _level(s, s.open[place], capacity)
        if level <= horizon:
            sift_up(s.queue, s.queue_place, counters.queued, level, s.open[place])
            counters.queued += 1


@kernel
def fill(s: Filling, c: InputColumns, chosen: Indices, capacity: F64, rates: F64, work: int) -> int:
    """Lower the chosen columns' rates to fair ones, unless those are UNSTEADY, which endless ones never are.

    It returns PAUSED after so much work, to let Python see signals. Call it again.
    """
    counters = s.counters[0]
    while counters.open:
        if work < 0:
            return PAUSED
        if not counters.queued:
            work -= counters.open
            _begin_round(s, capacity)
            continue
        at = int(np.int64(s.queue[0].number))
        level = max(_level(s, at, capacity), counters.sweep) if s.links[at].rising else np.nan
        if not level <= counters.horizon:
            remove(s.queue, s.queue_place, counters.queued, 0)
            counters.queued -= 1
        elif level > s.queue[0].key * TIE and level > counters.sweep:
            sift_down(s.queue, s.queue_place, counters.queued, 0, level, at)
        else:
            counters.sweep, done = level, _hold_members(s, at, level)
            if done == NONE:
                return UNSTEADY
            work -= done
    for f in range(len(chosen)):
        j, flow = chosen[f], s.flows[f]
        if RISING < flow.level < flow.ceiling:
            rates[j] = min(flow.level * c.weight[j], rates[j])
    return STEADY


@kernel
def find_fullest(
    c: InputColumns,
    chosen: Indices,
    capacity: F64,
    on: Loads,
    kind: NDArray[np.int8],
    seconds: F64,
    rates: F64,
) -> None:
    """Raise `seconds[column, kind]` to the chosen columns' time on its fullest link of that kind.

    `rates` gets their rates when alone.
    """
    for j in chosen:
        _add_column(c, j, c.size[j], on)
    load, share, rows = on.load, c.share, c.row
    for j in chosen:
        rate, own, fullest = c.limit[j], 0, seconds[j, 0]  # entries of one kind come in runs
        for e in range(np.uint32(c.first[j]), np.uint32(c.first[j + 1])):
            row = np.uint32(rows[e])
            if kind[row] != own:
                seconds[j, own], own = fullest, kind[row]
                fullest = seconds[j, own]
            busy, most = load[row] / capacity[row], capacity[row] / abs(share[e])
            rate, fullest = most if most < rate else rate, busy if busy > fullest else fullest
        seconds[j, own] = fullest
        rates[j] = rate
    _clear(on)


@kernel
def find_reach(c: InputColumns, chosen: Indices, on: Loads, reach: Indices) -> None:
    """For each place in `chosen`, find how far back one must go for the last user of each of its rows."""
    row, latest, touched = c.row, on.load, on.touched
    for place in range(len(chosen)):
        j, own, earliest = chosen[place], float(place - len(chosen)), 0.0  # below the zeros of unused rows
        for e in range(np.uint32(c.first[j]), np.uint32(c.first[j + 1])):
            at = np.uint32(row[e])
            earliest = latest[at] if latest[at] < earliest else earliest
            latest[at], touched[at // PAGE] = own, True
        reach[place] = int(min(earliest, own)) + len(chosen)
    _clear(on)


@subroutine
def _clear(on: Loads) -> None:
    load = on.load
    for page in range(len(on.touched)):
        if on.touched[page]:
            on.touched[page] = False
            for row in range(np.uint32(page * PAGE), np.uint32(min(page * PAGE + PAGE, len(load)))):
                load[row] = 0.0
