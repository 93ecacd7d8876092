"""The shortest paths toward one destination, found as far as traffic needs them.

A vertex's next hops are listed on the first visit, and no table of them is ever stored. But for the last hop,
a list serves every destination that shares a row of distances, so callers take destinations by their `turn`.
"""

from typing import NamedTuple

import numpy as np

from flowmodel.kernels.distance import FAR, Adjacency, nearest_neighbour
from flowmodel.kernels.dtypes import F64, I32, I64
from flowmodel.kernels.jit import subroutine
from flowmodel.kernels.reference import by_reference

# The entries of NextHops.state. ARCS counts the next hops of the vertices explored in this pass.
TARGET, ROW_STAMP, PASS_STAMP, VISITED, ARCS, HINT = range(6)


@by_reference
class NextHops(NamedTuple):
    """One thread's scratch. The next hops of vertex v are arcs[graph.first[v] : end[v]]."""

    state: I64
    listed_at: I64  # the ROW_STAMP for which a vertex's next hops were listed, or 0
    end: I32
    arcs: I32
    visited_at: I64  # the PASS_STAMP at which it was last explored
    order: I32  # the vertices explored in this pass, each after all those downstream of it
    stack: I32
    cursor: I32
    amount: F64  # traffic waiting at a vertex
    delay: F64  # latency of its slowest shortest path, inf if it has none


def new_search(graph: Adjacency) -> NextHops:
    """Allocate the scratch arrays with which one thread finds next hops in `graph`."""
    vertices = len(graph.slot)
    return NextHops(
        state=np.array([-1, 0, 0, 0, 0, 0], np.int64),
        listed_at=np.zeros(vertices, np.int64),
        end=np.empty(vertices, np.int32),
        arcs=np.empty(len(graph.head), np.int32),
        visited_at=np.zeros(vertices, np.int64),
        order=np.empty(vertices, np.int32),
        stack=np.empty(vertices, np.int32),
        cursor=np.empty(vertices, np.int32),
        amount=np.empty(vertices),
        delay=np.empty(vertices),
    )


@subroutine(inline=True)
def aim(graph: Adjacency, search: NextHops, target: int) -> None:
    """Begin a pass toward `target`."""
    state = search.state
    if state[TARGET] != target:
        _list_last_hops(graph, search, target)
    state[PASS_STAMP] += 1
    state[VISITED] = state[ARCS] = 0


@subroutine
def _list_last_hops(graph: Adjacency, search: NextHops, target: int) -> None:
    """Forget the lists that held for the former target alone, and make those of this one's neighbours."""
    former, stamp = search.state[TARGET], graph.row[target] + 1
    if former >= 0:
        search.listed_at[former] = 0
        for arc in range(graph.first[former], graph.first[former + 1]):
            search.listed_at[graph.head[arc]] = 0
    search.state[TARGET], search.state[ROW_STAMP] = target, stamp
    previous = -1
    for arc in range(graph.first[target], graph.first[target + 1]):  # parallel ones stand together
        vertex = graph.head[arc]
        at = search.end[vertex] if vertex == previous else graph.first[vertex]
        search.arcs[at], search.end[vertex], search.listed_at[vertex] = graph.back[arc], at + 1, stamp
        previous = vertex
    search.end[target], search.listed_at[target] = graph.first[target], stamp


@subroutine(inline=True)
def list_hops(graph: Adjacency, search: NextHops, vertex: int) -> None:
    if search.listed_at[vertex] != search.state[ROW_STAMP]:
        _list_hops(graph, search, vertex)


@subroutine
def _list_hops(graph: Adjacency, search: NextHops, vertex: int) -> None:
    begin = graph.first[vertex]
    count = arcs_toward(graph, search.state, vertex, search.state[TARGET], search.arcs[begin:])
    search.end[vertex], search.listed_at[vertex] = begin + count, search.state[ROW_STAMP]


@subroutine
def arcs_toward(graph: Adjacency, state: I64, vertex: int, target: int, arcs: I32) -> int:
    """Write the next hops of a vertex that is no neighbour of the target to `arcs`, and count them."""
    if graph.island[vertex] != graph.island[target]:
        return 0
    row, slot, count = graph.row[target], graph.slot[vertex], 0
    wanted = int(graph.distance[row + slot]) - 1 if slot >= 0 else nearest_neighbour(graph, vertex, row)
    if wanted >= FAR - 1:
        return 0
    arc, end = int(graph.first[vertex]), int(graph.split[vertex])
    distance, last = graph.distance[row:], len(graph.slot)
    if wanted == 0:  # a core switch has an arc to every pod, and a pod's spines are numbered together
        arc = _first_arc_to(graph, state, arc, end, graph.head[graph.first[target]])
        last = graph.head[graph.split[target] - 1]
    while arc < end and graph.head[arc] <= last:
        arcs[count] = arc
        count += distance[graph.slot[graph.head[arc]]] == wanted
        arc += 1
    return count


@subroutine(inline=True)
def _first_arc_to(graph: Adjacency, state: I64, begin: int, end: int, vertex: int) -> int:
    """Of these arcs, which are in order of their heads, the first that leads to the vertex or a later one.

    The switches of a tier are cabled alike, so the place where it was last found is tried first.
    """
    low, high = min(begin + state[HINT], end - 1), end
    if graph.head[low] >= vertex and (low == begin or graph.head[low - 1] < vertex):
        return low
    low = begin
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if graph.head[middle] < vertex else (low, middle)
    state[HINT] = low - begin
    return low


@subroutine(inline=True)
def explore(graph: Adjacency, search: NextHops, source: int) -> None:
    """Add all that lies between `source` and the target to this pass, with its delay and no traffic yet."""
    if search.visited_at[source] != search.state[PASS_STAMP]:
        _explore(graph, search, source)


@subroutine
def _explore(graph: Adjacency, search: NextHops, source: int) -> None:
    stamp = search.state[PASS_STAMP]
    search.stack[0], depth = source, 1
    while depth:
        vertex = search.stack[depth - 1]
        if search.visited_at[vertex] != stamp:
            search.visited_at[vertex] = stamp
            list_hops(graph, search, vertex)
            search.cursor[vertex] = graph.first[vertex]
            search.amount[vertex] = 0.0
            search.state[ARCS] += search.end[vertex] - graph.first[vertex]
            stuck = graph.first[vertex] == search.end[vertex] and vertex != search.state[TARGET]
            search.delay[vertex] = np.inf if stuck else 0.0
        at, end, delay = search.cursor[vertex], search.end[vertex], search.delay[vertex]
        while at < end and search.visited_at[graph.head[search.arcs[at]]] == stamp:
            arc = search.arcs[at]
            delay = max(delay, graph.latency[arc] + search.delay[graph.head[arc]])
            at += 1
        search.cursor[vertex], search.delay[vertex] = at, delay
        if at < end:
            search.stack[depth] = graph.head[search.arcs[at]]
            depth += 1
        else:
            search.order[search.state[VISITED]] = vertex
            search.state[VISITED] += 1
            depth -= 1
