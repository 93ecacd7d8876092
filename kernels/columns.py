"""Turns the columns of a link-incidence matrix into flows that are ready to start."""

from typing import NamedTuple

import numpy as np

from flowmodel.kernels.dtypes import F64
from flowmodel.kernels.heap import sift_up
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.reference import by_reference
from flowmodel.kernels.sharing import NONE, WAITING, EngineState, Indices

UNSEEN, IGNORED = 0, -1  # in `seen`, which otherwise holds one more than each row's number as a link
FITS = 1.0 + 2.0**-50


@by_reference
class InputColumns(NamedTuple):
    """A matrix by columns, whose entries may be unsorted, repeated or zero, and each column's terms."""

    first: Indices
    row: Indices
    share: F64
    size: F64
    start: F64
    weight: F64
    limit: F64


@kernel
def find_contention(
    c: InputColumns, capacity: F64, alone: F64, load: F64, seen: Indices, contended: Indices
) -> int:
    """Find each column's rate when alone, and ignore the rows that could carry all of theirs at that rate.

    `load` and `seen` start as zeros. `contended` gets each column's count of entries on the other rows,
    and the number of those rows is returned.
    """
    rows = 0
    for j in range(len(alone)):
        rate = c.limit[j]
        for e in range(c.first[j], c.first[j + 1]):
            if c.share[e] > 0.0:
                rate = min(rate, capacity[np.uint32(c.row[e])] / c.share[e])
        alone[j] = rate
        for e in range(c.first[j], c.first[j + 1]):
            if c.share[e] > 0.0:
                row = np.uint32(c.row[e])
                before, most = load[row], capacity[row] * FITS
                load[row] = after = before + c.share[e] * rate
                seen[row] = UNSEEN if after > most else IGNORED
                rows += (after > most) & (before <= most)
    for j in range(len(alone)):
        count = 0
        for e in range(c.first[j], c.first[j + 1]):
            count += (c.share[e] > 0.0) & (seen[np.uint32(c.row[e])] == UNSEEN)
        contended[j] = count
    return rows


@subroutine(inline=True)
def _root(parent: Indices, j: int) -> int:
    while parent[j] != j:
        parent[j] = parent[parent[j]]
        j = int(parent[j])
    return j


@kernel
def find_components(c: InputColumns, seen: Indices, crossing: Indices, component: Indices) -> None:
    """Label each column with the first one to which contended rows join it. `crossing` starts as zeros."""
    for j in range(len(component)):
        component[j] = j
        mine = j
        for e in range(c.first[j], c.first[j + 1]):
            row = np.uint32(c.row[e])
            if c.share[e] > 0.0 and seen[row] != IGNORED:
                if crossing[row]:
                    other = _root(component, int(crossing[row] - 1))
                    component[max(mine, other)] = min(mine, other)
                    mine = min(mine, other)
                crossing[row] = mine + 1
    for j in range(len(component)):
        component[j] = component[component[j]]


@subroutine(inline=True)
def _new_link(s: EngineState, capacity: float) -> None:
    counters = s.counters[0]
    link, room, pool = s.links[counters.links], s.rooms[counters.links], s.pools[counters.links]
    link.capacity = link.spare = capacity
    link.level = link.key = np.inf
    link.held_demand, link.closed, room.latest, room.tried = 0.0, NONE, NONE, NONE
    link.held = link.booked = link.first = link.count = link.pooled = 0
    room.slots = room.wanted = pool.wait = pool.failures = 0
    s.queue_place[counters.links] = NONE
    counters.links += 1


@subroutine(inline=True)
def _add_entries(s: EngineState, c: InputColumns, j: int, capacity: F64, seen: Indices) -> None:
    counters = s.counters[0]
    first = counters.entries
    for e in range(c.first[j], c.first[j + 1]):
        row, demand = np.uint32(c.row[e]), c.share[e] * c.weight[j]
        if seen[row] == IGNORED or demand == 0.0:
            continue
        if seen[row] == UNSEEN:
            _new_link(s, capacity[row])
            seen[row] = counters.links
        entry = s.entries[counters.entries]
        entry.link, entry.demand, entry.slot = seen[row] - 1, demand, NONE
        # The link's latest entry tells a repeat within this column. Entries move, so it is verified.
        room = s.rooms[entry.link]
        if first <= room.latest < counters.entries and s.entries[room.latest].link == entry.link:
            s.entries[room.latest].demand += demand
        else:
            room.latest = counters.entries
            room.wanted += 1
            counters.entries += 1


@kernel
def add_flows(s: EngineState, c: InputColumns, chosen: Indices, capacity: F64, seen: Indices) -> None:
    """Append the chosen columns as waiting flows. Call `make_room` before they start."""
    counters = s.counters[0]
    for i in range(len(chosen)):
        j, f = int(chosen[i]), counters.flows
        counters.flows += 1
        flow, progress, terms = s.flows[f], s.progress[f], s.terms[f]
        flow.first = counters.entries
        _add_entries(s, c, j, capacity, seen)
        flow.last = counters.entries
        flow.level, flow.ceiling, flow.bottleneck = 0.0, 0.0, NONE
        flow.phase, flow.changed, flow.stays = WAITING, False, False
        terms.weight, terms.limit, terms.start, terms.finish = c.weight[j], c.limit[j], c.start[j], np.inf
        terms.batch, terms.unfinished, terms.guess = f, 1, 0.0
        progress.pace, progress.since = 0.0, terms.start
        progress.left = progress.total = c.size[j] / terms.weight
        flow.follows = i > 0 and s.terms[f - 1].start <= terms.start
        s.agenda_place[f] = NONE
        if not flow.follows:
            sift_up(s.agenda, s.agenda_place, counters.agenda, terms.start, f)
            counters.agenda += 1


@kernel
def make_room(s: EngineState, first_entry: int) -> bool:
    """Give the links of new entries a slot for each flow to come. Returns False if the slots ran out."""
    counters = s.counters[0]
    for e in range(first_entry, counters.entries):
        link, room = s.links[s.entries[e].link], s.rooms[s.entries[e].link]
        if room.wanted > room.slots:
            slots, first = max(room.wanted, 2 * room.slots), counters.slots
            if first + slots > len(s.members):
                return False
            for i in range(link.count):
                s.members[first + i] = s.members[link.first + i]
                s.entries[s.members[first + i].entry].slot = first + i
            for i in range(link.pooled):
                s.pool_nodes[first + i] = s.pool_nodes[link.first + i]
            link.first, room.slots = first, slots
            counters.slots += slots
    return True
