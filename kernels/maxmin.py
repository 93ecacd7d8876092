"""Weighted max-min rates, kept up to date as flows come and go.

An allocation is max-min fair exactly when no link is overloaded, and each flow is at its ceiling or is
*held* by a full link on which no flow has a higher level. An arrival or departure breaks this on a few
links. A *repair* mends them in order of level, as progressive filling would, but visits only links whose
load has changed, and stops spreading where a level comes out as it was.

Each such link is queued under a lower bound on the level at which it next matters, so that all levels
below the lowest key (the *sweep*) are final. At its turn a link finds its water level. If that is above
the flows that it holds, it lifts them at once, on trial: any link that this overloads is queued, and will
cut them back. If some flows are above the water level, the link cuts them and takes hold of them, but only
once the sweep has reached that level. So a flow is cut at most once in a repair, and every repair ends.

Water levels are summed afresh from a link's members. The running `spare` only says where to look.
"""

import numpy as np

from flowmodel.kernels.heap import remove, sift_up
from flowmodel.kernels.jit import prefetch, subroutine
from flowmodel.kernels.members import drop_parked, enlist, leave, note_change
from flowmodel.kernels.pools import CROWD, schedule_leader, unpool, wind_clock
from flowmodel.kernels.sharing import NONE, PARKED, POOLED, EngineState

TIE = 1.0 + 2.0**-45  # levels within this factor differ by rounding alone
ROUNDING = 2.0**-50
MAX_REPAIRS = 2**31  # links record them in 32 bits
WIDE = 200  # entries of a flow
OVERSHOOT = 1.0 + 2.0**-10
FEW = 128  # a link of so few members cannot be overloaded enough to spoil its running `spare`


@subroutine(inline=True)
def _enqueue(s: EngineState, at: int, key: float) -> None:
    link, counters = s.links[at], s.counters[0]
    key = max(key, counters.sweep)
    if key >= link.key:
        return
    place = int(s.queue_place[at])
    if link.key == np.inf:
        prefetch(s.members, link.first)
        if key == counters.sweep:
            s.urgent[counters.urgent] = at
            counters.urgent += 1
        else:
            place = counters.queued
            counters.queued += 1
    link.key = key
    if place != NONE:
        sift_up(s.queue, s.queue_place, place, key, at)


@subroutine(inline=True)
def _let_go(s: EngineState, at: int, demand: float) -> None:
    link = s.links[at]
    link.held -= 1
    link.held_demand = max(link.held_demand * (1.0 - ROUNDING) - demand, 0.0)
    if link.held == 0:
        link.level, link.held_demand = np.inf, 0.0


@subroutine(inline=True)
def _lift(s: EngineState, f: int, level: float, by: int) -> None:
    """Raise a flow's level, and queue the links other than `by` that this overloads."""
    flow = s.flows[f]
    rise = level - flow.level
    flow.level = level
    note_change(s, f)
    s.counters[0].work += flow.last - flow.first
    for e in range(flow.first, flow.last):
        entry = s.entries[e]
        link = s.links[entry.link]
        link.spare -= entry.demand * rise
        if link.spare < 0.0 and entry.link != by:
            # The water level is no lower than if the held flows, or else this one, shed the whole overload.
            top, demand = (link.level, link.held_demand) if link.held else (level, entry.demand)
            _enqueue(s, entry.link, top + link.spare / demand)


@subroutine(inline=True)
def _cut(s: EngineState, f: int, level: float, by: int) -> None:
    """Lower a flow's level and hand it to the link `by`. Queue the other links that hold flows."""
    flow = s.flows[f]
    fall, former = flow.level - level, flow.bottleneck
    flow.level, flow.bottleneck = level, by
    note_change(s, f)
    s.counters[0].work += flow.last - flow.first
    for e in range(flow.first, flow.last):
        entry = s.entries[e]
        link = s.links[entry.link]
        link.spare += entry.demand * fall
        if entry.link != by:
            if entry.link == former:
                _let_go(s, entry.link, entry.demand)
            if link.level < link.key:
                _enqueue(s, entry.link, link.level)


@subroutine(inline=True)
def begin_repair(s: EngineState) -> None:
    counters = s.counters[0]
    counters.sweep = 0.0
    counters.repair += 1
    if counters.repair == MAX_REPAIRS:
        counters.repair = 0
        for at in range(counters.links):
            s.links[at].closed = NONE


@subroutine(inline=True)
def attach(s: EngineState, f: int) -> None:
    """Put a flow on its links, at the lowest level among them, or as it last ended if that is lower.

    Those are only guesses. A link that is given a flow to hold is queued, and so puts its level right.
    """
    flow, terms = s.flows[f], s.terms[f]
    ceiling, level, holder, demand = terms.limit / terms.weight, np.inf, NONE, 0.0
    for e in range(flow.first, flow.last):
        entry = s.entries[e]
        link = s.links[entry.link]
        if entry.slot == NONE:
            enlist(s, f, e)
        ceiling = min(ceiling, link.capacity / entry.demand)
        if link.level < level:
            level, holder, demand = link.level, entry.link, entry.demand
    flow.level, flow.ceiling, flow.bottleneck = 0.0, ceiling, NONE
    if 0.0 < terms.guess * TIE < min(level, ceiling) and not s.links[terms.hub].held:
        level, holder = terms.guess, terms.hub
        s.links[holder].level = level
        _enqueue(s, holder, level)
        for e in range(flow.first, flow.last):
            demand = s.entries[e].demand if s.entries[e].link == holder else demand
    if level < ceiling:
        flow.bottleneck = holder
        s.links[holder].held += 1
        s.links[holder].held_demand += demand
    else:
        level = ceiling if ceiling < np.inf else 0.0  # what nothing bounds takes no part in sharing
    _lift(s, f, level, NONE)


@subroutine(inline=True)
def detach(s: EngineState, f: int) -> None:
    flow = s.flows[f]
    if flow.phase == POOLED:
        unpool(s, f)
    if flow.stays:
        s.terms[f].hub, s.terms[f].guess = flow.bottleneck, flow.level if flow.bottleneck != NONE else 0.0
    else:
        leave(s, f)
    _cut(s, f, 0.0, NONE)


@subroutine(inline=True)
def _water_level(s: EngineState, at: int, floor: float) -> tuple[float, float, float, float, int]:
    """The level, at least `floor`, that fills a link if its own flows take it and the others keep below.

    Newton's method from below; one round is usual. Also returns the load of the flows that stay below,
    the demand of those that take the level, the highest level of a flow that the link does not hold, and
    the most entries of one that it does.
    """
    link = s.links[at]
    pooled = s.pools[at].demand + s.pools[at].rounding if link.pooled else 0.0
    while True:
        below, demand, lowest, highest, widest, parked = 0.0, pooled, np.inf, 0.0, 0, 0
        s.counters[0].work += link.count
        for slot in range(link.first, link.first + link.count):
            member = s.members[slot]
            flow = s.flows[member.flow]
            if flow.bottleneck == at:
                prefetch(s.entries, flow.first)
                demand += member.demand
                widest = max(widest, int(np.int64(flow.last - flow.first)))
            elif flow.level > floor:
                prefetch(s.entries, flow.first)
                demand += member.demand
                lowest, highest = min(lowest, flow.level), max(highest, flow.level)
            else:
                below += member.demand * flow.level
                parked += flow.phase == PARKED
        if 4 * parked > 3 * link.count + 32:
            drop_parked(s, at)
        if demand == 0.0:
            return np.inf, below, demand, highest, widest
        floor = max(floor, (link.capacity - below) / demand)
        if floor <= lowest:
            return floor, below, demand, highest, widest


@subroutine(inline=True)
def _set_level(s: EngineState, at: int, level: float) -> None:
    link = s.links[at]
    if link.pooled:
        wind_clock(s, at)
    link.level = level
    if link.pooled:
        schedule_leader(s, at)
    if link.held - link.pooled >= CROWD:
        pool = s.pools[at]
        pool.wait = min(pool.wait + 1, 2 << pool.failures)
        if pool.wait == 2 << pool.failures:
            s.counters[0].crowded = at


@subroutine(inline=True)
def _lift_held(s: EngineState, at: int, level: float) -> bool:
    """Lift the flows that a link holds. Returns whether any stopped short, at its ceiling."""
    link = s.links[at]
    while link.pooled and level > s.pools[at].ceiling:
        unpool(s, s.pool_nodes[link.first + link.pooled - 1].number)
    _set_level(s, at, level)
    held, demand = int(link.pooled), s.pools[at].demand + s.pools[at].rounding if link.pooled else 0.0
    for slot in range(link.first, link.first + link.count):
        member = s.members[slot]
        flow = s.flows[member.flow]
        if flow.bottleneck == at:
            if flow.ceiling <= level:
                flow.bottleneck = NONE
            else:
                held += 1
                demand += member.demand
            _lift(s, member.flow, min(level, flow.ceiling), at)
    short: bool = held < link.held
    link.held, link.held_demand = held, demand
    if held == 0:
        link.level = np.inf
    return short


@subroutine
def _trial_level(s: EngineState, at: int, level: float) -> float:
    """How far a link should lift its flows towards a level: once in a repair, only just into an overload.

    Lifted all the way, a flow on very many links would overload and queue hundreds of them.
    """
    link, room, counters, most = s.links[at], s.rooms[at], s.counters[0], np.inf
    if room.tried == counters.repair:
        return level
    room.tried = counters.repair
    for slot in range(link.first, link.first + link.count):
        flow = s.flows[s.members[slot].flow]
        for e in range(flow.first, flow.last if flow.bottleneck == at else flow.first):
            entry = s.entries[e]
            other = s.links[entry.link]
            if other.spare < (most - flow.level) * entry.demand and entry.link != at:
                full = flow.level + other.spare / entry.demand
                most = min(most, max(full, other.level) if other.held else full)
    trial: float = max(most, link.level) * OVERSHOOT
    return trial if link.level < trial < level else level


@subroutine(inline=True)
def _cut_to(s: EngineState, at: int, level: float) -> None:
    """Make a link's level final, and take hold of every flow above it."""
    link, counters = s.links[at], s.counters[0]
    counters.sweep, link.closed = max(counters.sweep, level), counters.repair
    _set_level(s, at, level)
    held, demand = int(link.pooled), s.pools[at].demand + s.pools[at].rounding if link.pooled else 0.0
    for slot in range(link.first, link.first + link.count):
        member = s.members[slot]
        flow = s.flows[member.flow]
        if flow.bottleneck == at or flow.level > level * TIE:
            held += 1
            demand += member.demand
            if flow.level > level:
                _cut(s, member.flow, level, at)
    link.held, link.held_demand = held, demand


@subroutine(inline=True)
def _next_link(s: EngineState) -> int:
    counters = s.counters[0]
    if counters.urgent:
        counters.urgent -= 1
        return int(s.urgent[counters.urgent])
    top = s.queue[0]
    at = int(top.number)
    counters.sweep = max(counters.sweep, top.key)
    remove(s.queue, s.queue_place, counters.queued, 0)
    counters.queued -= 1
    return at


@subroutine(inline=True)
def _is_lowest(s: EngineState, level: float) -> bool:
    """Whether no queued link can come before this level."""
    counters = s.counters[0]
    if counters.urgent:
        return bool(level <= counters.sweep * TIE)
    return bool(counters.queued == 0 or level <= s.queue[0].key * TIE)


@subroutine(inline=True)
def _mend(s: EngineState, at: int) -> None:
    link = s.links[at]
    floor, link.key = link.key, np.inf
    if link.held == 0 and link.spare >= 0.0 and (link.count <= FEW or link.booked):
        return
    if link.booked:
        for slot in range(link.first, link.first + link.count):
            if s.flows[s.members[slot].flow].phase == POOLED:
                unpool(s, s.members[slot].flow)
    level, below, demand, highest, widest = _water_level(s, at, floor)
    if demand == 0.0:
        link.spare = link.capacity - below
        return
    closed = link.closed == s.counters[0].repair
    if link.held and level * TIE >= link.level and (closed or level <= link.level * TIE):
        level = link.level
    overloaded = highest > level * TIE or (link.held > 0 and level < link.level)
    if level > link.level:
        trial = _trial_level(s, at, level) if widest > WIDE else level
        if _lift_held(s, at, trial) or overloaded or trial < level:
            _enqueue(s, at, trial)
            return
    elif overloaded:
        if not _is_lowest(s, level):
            _enqueue(s, at, level)
            return
        _cut_to(s, at, level)
    link.spare = link.capacity - below - demand * level


@subroutine(inline=True)
def repair(s: EngineState, max_work: int) -> bool:
    """Mend links until none is queued, or the work is spent. Returns whether the rates are max-min fair."""
    counters = s.counters[0]
    while counters.urgent or counters.queued:
        if counters.work >= max_work:
            return False
        counters.work += 8
        _mend(s, _next_link(s))
    return True
