"""Each link's list of the active flows that cross it. Parked flows stay on it until they are most of it."""

from flowmodel.kernels.jit import prefetch, subroutine
from flowmodel.kernels.sharing import NONE, PARKED, EngineState


@subroutine(inline=True)
def enlist(s: EngineState, f: int, e: int) -> None:
    entry = s.entries[e]
    link = s.links[entry.link]
    entry.slot = link.first + link.count
    link.count += 1
    member = s.members[entry.slot]
    member.demand, member.flow, member.entry = entry.demand, f, e


@subroutine(inline=True)
def delist(s: EngineState, e: int) -> None:
    """The link's last member takes the freed slot."""
    entry = s.entries[e]
    link = s.links[entry.link]
    link.count -= 1
    last, freed = s.members[link.first + link.count], s.members[entry.slot]
    freed.demand, freed.flow, freed.entry = last.demand, last.flow, last.entry
    s.entries[last.entry].slot = entry.slot
    entry.slot = NONE


@subroutine(inline=True)
def leave(s: EngineState, f: int) -> None:
    """Take a flow off the lists of all its links."""
    for e in range(s.flows[f].first, s.flows[f].last):
        if s.entries[e].slot != NONE:
            delist(s, e)


@subroutine
def drop_parked(s: EngineState, at: int) -> None:
    """Take the parked flows off a link's list."""
    link = s.links[at]
    for i in range(link.count, 0, -1):  # downwards, since the last member moves into a freed slot
        member = s.members[link.first + i - 1]
        if s.flows[member.flow].phase == PARKED:
            delist(s, member.entry)


@subroutine(inline=True)
def note_change(s: EngineState, f: int) -> None:
    """List a flow whose finish time must be worked out again when the repair ends."""
    flow, counters = s.flows[f], s.counters[0]
    if not flow.changed:
        flow.changed = True
        prefetch(s.progress, f)
        s.changed[counters.changed] = f
        counters.changed += 1
