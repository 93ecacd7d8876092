"""Equal-cost multipath: each vertex picks one next hop by a hash of the flow's key and its own salt.

With a `Steering` it is weighted: a next hop is as likely as its weight. Given None instead, numba compiles
a version of the kernel that has none of that.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowmodel.kernels.distance import Adjacency
from flowmodel.kernels.dtypes import F64, I32, I64
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.nexthop import VISITED, NextHops, aim, arcs_toward, explore
from flowmodel.kernels.reference import by_reference
from flowmodel.kernels.sharing import Records, record
from flowmodel.kernels.spray import drain, gather_run, run_at
from flowmodel.kernels.steer import EVEN, Steering, weigh_for_hashing
from flowmodel.kernels.traffic import AllPairsRuns, Sides

_LOW = 0xFFFFFFFF
_SCALE = 1 << 30
NEXT_QUEUE_PAIR = 0x3C6EF373  # any odd number: queue pairs' keys only have to differ
HOP = record(latency="f8", link="u4", head="u4")
FORK = record(stamp="u4", first="u4", count="u4", salt="u4")  # a vertex's next hops, if the stamp is current
TABLE_STATE = record(stamp="i8", used="i8", target="i8")


@subroutine(inline=True)
def queue_pair_key(key: int, queue_pair: int) -> int:
    return key + queue_pair * NEXT_QUEUE_PAIR


@subroutine(inline=True)
def pick(key: int, choices: int) -> int:
    """A choice from 0 to choices - 1.

    The multipliers and shifts are from Chris Wellons's hash-prospector (public domain). With 32-bit
    values and 31-bit multipliers nothing overflows, and the loop over an exchange's receivers vectorizes.
    """
    key &= _LOW
    key = (key ^ key >> 16) * 0x21F0AAAD & _LOW
    key = (key ^ key >> 15) * 0x735A2D97 & _LOW
    return (key ^ key >> 15) * (choices & _LOW >> 1) >> 32


@subroutine(inline=True)
def _choice(steering: Steering | None, begin: int, choices: int, salted: int) -> int:
    """Which of a vertex's next hops a connection takes. Their weights start at `begin`."""
    choice = pick(salted, choices)
    if steering is not None:  # noqa: SIM102 - numba drops only a branch that tests nothing else
        if steering.part[begin] != EVEN:
            drawn = pick(salted, _SCALE) / _SCALE
            while choice > 0 and drawn < steering.part[begin + choice - 1]:
                choice -= 1
            while choice + 1 < choices and drawn >= steering.part[begin + choice]:
                choice += 1
    return choice


@subroutine(inline=True)
def _next_hop(graph: Adjacency, search: NextHops, steering: Steering | None, vertex: int, key: int) -> int:
    """The place in NextHops.arcs of the hop that a connection takes from a listed vertex."""
    begin = graph.first[vertex]
    at: int = begin + _choice(steering, begin, search.end[vertex] - begin, key + graph.salt[vertex])
    return at


@by_reference
class HashedFlows(NamedTuple):
    """Flows between vertices. Each has room from its `slot` on for a link of each hop and queue pair."""

    src: I32
    dst: I32
    key: I64
    slot: I64


@by_reference
class HopTable(NamedTuple):
    """One thread's copy of the next hops that flows have needed, packed so that it stays in the cache.

    In the graph, the arcs that lead down to one pod lie far apart, and each is spread over several arrays.
    """

    state: Records
    forks: Records  # per vertex
    hops: Records  # with room for every arc twice
    arcs: I32  # scratch
    vertex: NDArray[np.uint32]  # per queue pair of a flow: where it has got to,
    delay: F64  # and after what latency


def new_table(graph: Adjacency, queue_pairs: int) -> HopTable:
    """Allocate the scratch arrays with which one thread hashes flows onto `graph`."""
    state, arcs = np.zeros(1, TABLE_STATE), len(graph.head)
    state["target"] = -1
    lists = np.zeros(len(graph.slot), FORK), np.empty(2 * arcs, HOP), np.empty(arcs, np.int32)
    return HopTable(state, *lists, np.empty(queue_pairs, np.uint32), np.empty(queue_pairs))


@subroutine
def _turn_to(graph: Adjacency, table: HopTable, target: int) -> None:
    """Enter the last hops to a target. The other hops still hold if it shares the former one's row."""
    state, previous = table.state[0], -1
    if state.target < 0 or graph.row[state.target] != graph.row[target] or state.used > len(graph.head):
        state.stamp, state.used = state.stamp + 1, 0
    else:
        for arc in range(graph.split[state.target], graph.first[state.target + 1]):
            table.forks[graph.head[arc]].stamp = 0
    state.target = target
    for arc in range(graph.first[target], graph.first[target + 1]):  # parallel ones stand together
        vertex, back, hop = graph.head[arc], graph.back[arc], table.hops[state.used]
        hop.latency, hop.link, hop.head = graph.latency[back], graph.link[back], target
        fork = table.forks[vertex]
        if vertex != previous:
            fork.stamp, fork.first, fork.count, fork.salt = state.stamp, state.used, 0, graph.salt[vertex]
        fork.count += 1
        state.used, previous = state.used + 1, vertex


@subroutine
def _enter(graph: Adjacency, search: NextHops, table: HopTable, vertex: int) -> None:
    state, fork = table.state[0], table.forks[vertex]
    count = arcs_toward(graph, search.state, vertex, state.target, table.arcs)
    fork.stamp, fork.first, fork.count, fork.salt = state.stamp, state.used, count, graph.salt[vertex]
    for at in range(count):
        hop, arc = table.hops[state.used + at], table.arcs[at]
        hop.latency, hop.link, hop.head = graph.latency[arc], graph.link[arc], graph.head[arc]
    state.used += count


@kernel
def hash_flows(
    graph: Adjacency,
    search: NextHops,
    steering: Steering | None,
    flows: HashedFlows,
    chosen: I64,
    table: HopTable,
    latency: F64,
    link: I32,
) -> None:
    """Write the links of the chosen flows, which are sorted by destination, and fill in their latency.

    A flow's queue pairs take each hop together, so that the processor can overlap their waits for memory.
    """
    forks, hops, vertices, delay, pairs = table.forks, table.hops, table.vertex, table.delay, len(table.delay)
    for k in range(len(chosen)):
        flow = chosen[k]
        target, key, slot = flows.dst[flow], flows.key[flow], flows.slot[flow]
        if k == 0 or target != flows.dst[chosen[k - 1]]:
            _turn_to(graph, table, target)
            if steering is not None:
                aim(graph, search, target)
                for ahead in range(k, len(chosen)):
                    if flows.dst[chosen[ahead]] != target:
                        break
                    explore(graph, search, flows.src[chosen[ahead]])
                weigh_for_hashing(graph, search, steering)
        stamp = table.state[0].stamp
        for pair in range(pairs):
            vertices[pair], delay[pair] = flows.src[flow], 0.0
        while vertices[0] != target:  # shortest paths are equally long
            for pair in range(pairs):
                vertex = vertices[pair]
                fork = forks[vertex]
                if fork.stamp != stamp:
                    _enter(graph, search, table, vertex)
                at = np.int64(fork.first)
                if fork.count > 1:
                    salted = queue_pair_key(key, pair) + fork.salt
                    at += _choice(steering, graph.first[vertex], fork.count, salted)
                hop = hops[at]
                link[np.uint32(slot + pair)], vertices[pair] = hop.link, hop.head
                delay[pair] += hop.latency
            slot += pairs
        worst = 0.0
        for pair in range(pairs):
            worst = max(worst, delay[pair])
        latency[flow] = worst


@by_reference
class Tally(NamedTuple):
    """One thread's scratch for an exchange. The first two go by place in NextHops.arcs."""

    taken: I64  # flows that took this next hop
    onward: I32  # the vertex that it leads to, or -1 if no choice is left from there
    settled: I32  # per vertex: 1 if a single path leads on from it
    picks: I32  # per receiver of a run
    at_home: I32


@kernel
def hash_exchange(
    graph: Adjacency,
    search: NextHops,
    steering: Steering | None,
    sides: Sides,
    runs: AllPairsRuns,
    queue_pairs: int,
    tally: Tally,
    load: F64,
) -> float:
    """Add a byte for every pair to `load`. Returns the worst latency, inf if a pair has no path.

    A flow is followed only while it has a choice. The rest of its way is forced, and taken in bulk.
    """
    senders, receivers = sides
    worst = 0.0
    for k in range(len(runs.first_sender)):
        run = run_at(runs, k)
        worst = max(worst, gather_run(graph, search, sides, run, tally.at_home))
        if worst == np.inf:
            break
        _find_choices(graph, search, tally)
        if steering is not None:  # noqa: SIM102
            if search.state[VISITED]:
                weigh_for_hashing(graph, search, steering)
        keys, homes = receivers.key[run[2] : run[3]], receivers.home[run[2] : run[3]]
        for sender in range(run[0], run[1]):
            source = senders.vertex[sender]
            if not tally.settled[source]:
                for queue_pair in range(queue_pairs):
                    key = queue_pair_key(senders.key[sender], queue_pair)
                    _follow(graph, search, steering, tally, (source, senders.home[sender], key), keys, homes)
        _post_counts(graph, search, tally, queue_pairs, load)
        drain(graph, search, load)
    return worst


@subroutine
def _find_choices(graph: Adjacency, search: NextHops, tally: Tally) -> None:
    for k in range(search.state[VISITED]):
        vertex = search.order[k]
        settled = search.end[vertex] - graph.first[vertex] <= 1
        for at in range(graph.first[vertex], search.end[vertex]):
            head = graph.head[search.arcs[at]]
            tally.taken[at] = 0
            tally.onward[at] = -1 if tally.settled[head] else head
            settled = settled and tally.settled[head] == 1
        tally.settled[vertex] = settled


@subroutine(inline=True)
def _follow(
    graph: Adjacency,
    search: NextHops,
    steering: Steering | None,
    tally: Tally,
    sender: tuple[int, int, int],
    keys: I64,
    homes: I32,
) -> None:
    """Count the choices of one queue pair from a sender to each receiver."""
    source, home, key = sender
    begin, salted = graph.first[source], key + graph.salt[source]
    choices, picks = int(search.end[source] - begin), tally.picks
    for receiver in range(len(keys)):
        picks[receiver] = begin + pick(salted + keys[receiver], choices)
    if steering is not None:  # noqa: SIM102
        if steering.part[begin] != EVEN:
            for receiver in range(len(keys)):
                picks[receiver] = _next_hop(graph, search, steering, source, key + keys[receiver])
    for receiver in range(len(keys)):
        if homes[receiver] != home:
            at = int(picks[receiver])
            tally.taken[at] += 1
            while tally.onward[at] >= 0:
                at = _next_hop(graph, search, steering, tally.onward[at], key + keys[receiver])
                tally.taken[at] += 1


@subroutine
def _post_counts(graph: Adjacency, search: NextHops, tally: Tally, queue_pairs: int, load: F64) -> None:
    """Move the counted flows into `load`, and leave them waiting where their way becomes forced."""
    for k in range(search.state[VISITED]):
        vertex = search.order[k]
        if not tally.settled[vertex]:
            search.amount[vertex] = 0.0
            for at in range(graph.first[vertex], search.end[vertex]):
                arc, carried = search.arcs[at], tally.taken[at] / queue_pairs
                load[arc] += carried
                if tally.onward[at] < 0:
                    search.amount[graph.head[arc]] += carried
