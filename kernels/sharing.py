"""The state that the max-min and event kernels share, as arrays of records.

A flow is a column of the incidence matrix. Its *level* is its rate over its weight, and an entry's
*demand* is the matrix entry times that weight, so that a link carries the sum of demand x level.
Amounts of data are divided by the weight too: a level is the pace at which `left` runs down.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowmodel.kernels.reference import by_reference

Records = NDArray[Any]
Indices = NDArray[np.int32]

CACHE_LINE = 64  # bytes
NONE = -1
WAITING, ACTIVE, POOLED, ENDED, PARKED = range(5)  # the phases of a flow; a parked one can start again


def record(**fields: str) -> np.dtype[Any]:
    """Return the type of a record with those fields, as kernels take it."""
    # np.record gives the fields as attributes when the JIT is off, as numba does when it is on.
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))


def copied(records: Records) -> Records:
    """Return a copy, which is made as bytes, since numpy copies records one field at a time."""
    return np.ndarray(records.shape, records.dtype, records.view(np.uint8).copy())


INDEX = np.dtype(np.int32)
FLOW = record(
    level="f8",  # for a pooled flow, the level that it has booked on its other links
    ceiling="f8",  # the level that it would have alone
    bottleneck="i4",  # the link that holds it, or NONE if it is at its ceiling or pooled
    first="u4",  # its entries are first..last-1
    last="u4",
    phase="i1",
    changed="?",  # whether it is listed in `changed`
    follows="?",  # it joins the agenda only when the flow before it, which starts no later, has started
    stays="?",  # when it finishes it is parked, and its links go on listing it at level 0
)
PROGRESS = record(
    pace="f8",  # the level in force since `since`
    since="f8",
    left="f8",  # at `since`; for a pooled flow, the reading of its pool's clock at which it ends
    total="f8",
)
TERMS = record(
    weight="f8",
    limit="f8",
    start="f8",
    finish="f8",
    guess="f8",  # if it stays, the level at which it last finished, held by its hub; or else 0
    hub="i4",
    batch="i4",  # the first of the flows that are awaited together with it, which may be itself
    unfinished="i4",  # of the batch whose first it is
)
ENTRY = record(demand="f8", link="u4", slot="i4")  # slot: where its link lists it, or NONE
MEMBER = record(demand="f8", flow="u4", entry="u4")
LINK = record(  # one cache line: a repair's time goes mostly on waiting for memory
    spare="f8",
    level="f8",  # of the flows that it holds; inf if it holds none
    key="f8",  # a lower bound on the level at which it next needs attention; inf if it needs none
    held_demand="f8",  # never more than the true sum over the flows that it holds
    capacity="f8",
    held="i4",  # how many flows it holds, pooled ones included
    booked="i4",  # how many of its members are pooled on another link
    first="u4",  # its members are first..first+count-1
    count="u4",
    pooled="i4",
    closed="i4",  # the repair in which its level last became final
)
ROOM = record(
    slots="i4",  # that the link owns in `members` and `pool_nodes`
    wanted="i4",  # one for each of its entries
    latest="i4",  # the entry that was last added for it
    tried="i4",  # the repair in which it last lifted its flows only part of the way
)
POOL = record(
    clock="f8",
    since="f8",
    ceiling="f8",
    demand="f8",
    rounding="f8",
    wait="i4",  # changes of level since the link last tried to pool its flows
    failures="i4",  # such tries in a row that gained little
)
NODE = record(key="f8", number="u4")  # of a flow or a link
COUNTERS = record(
    now="f8",
    sweep="f8",  # in a repair, every level below this is final
    repair="i8",
    work="i8",  # roughly, entries visited
    batches="i8",  # that have finished since the caller last looked
    crowded="i8",  # a link that should try to pool its flows, or NONE
    **dict.fromkeys(
        ("flows", "entries", "links", "slots", "queued", "urgent", "changed", "agenda", "done"), "i8"
    ),
)


@by_reference
class EngineState(NamedTuple):
    """Flows on links. `counters` has one record, which says how much of each array is in use."""

    counters: Records
    flows: Records
    progress: Records
    terms: Records
    agenda: Records  # a heap of flows, by a lower bound on the time of their next start or finish
    agenda_place: Indices
    pool_place: Indices
    changed: Indices  # flows whose level may differ from their pace
    done: Indices  # flows that have finished, in order, since the caller last looked
    entries: Records
    links: Records
    rooms: Records
    pools: Records
    queue: Records  # a heap of links, by key
    queue_place: Indices
    urgent: Indices  # a stack of links whose key is no more than the sweep: they skip the heap
    members: Records
    pool_nodes: Records  # in each link's slots, a heap of its pooled flows


# The arrays of Sharing, by the counter that gives their length.
LAYOUT: dict[str, dict[str, np.dtype[Any]]] = {
    "flows": {"flows": FLOW, "progress": PROGRESS, "terms": TERMS, "agenda": NODE}
    | dict.fromkeys(("agenda_place", "pool_place", "changed", "done"), INDEX),
    "entries": {"entries": ENTRY},
    "links": {"links": LINK, "rooms": ROOM, "pools": POOL, "queue": NODE}
    | dict.fromkeys(("queue_place", "urgent"), INDEX),
    "slots": {"members": MEMBER, "pool_nodes": NODE},
}


def allocate(**lengths: int) -> dict[str, Records]:
    """Empty arrays for some groups of LAYOUT, each starting on a cache line.

    They share one block, since numpy asks for huge pages only for large ones.
    """
    shapes = [(name, dtype, count) for kind, count in lengths.items() for name, dtype in LAYOUT[kind].items()]
    block = np.empty(sum(dtype.itemsize * count + CACHE_LINE for _, dtype, count in shapes), np.uint8)
    arrays, address, offset = {}, block.ctypes.data, 0
    for name, dtype, count in shapes:
        offset += -(address + offset) % CACHE_LINE
        arrays[name] = np.ndarray(count, dtype, block, offset)
        offset += dtype.itemsize * count
    return arrays


def empty_sharing(flows: int, entries: int, links: int) -> EngineState:
    """An idle state at time zero, with room for so many flows, entries and links."""
    counters = np.zeros(1, COUNTERS)
    counters["crowded"] = NONE
    return EngineState(counters, **allocate(flows=flows, entries=entries, links=links, slots=entries))
