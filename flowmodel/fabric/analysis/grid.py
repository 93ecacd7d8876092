"""Recognizes a ring, mesh, torus or fully connected fabric from its cables, however its nodes are numbered.

Each of those is a product of lines, rings and cliques. Two cables of a vertex lie along one dimension if
they are in a triangle or in no square. A vertex's place along a dimension is then the nearest vertex on
the line through vertex 0.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, depth_first_order, dijkstra

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.fabric.arrays import NIC, SCALE_OUT, FabricArrays

_MAX_DIMENSIONS = 32


class Dimensions(NamedTuple):
    """For each dimension of a grid: a node's bytes/s along it, and whether every pair on a line is cabled."""

    rate: Floats
    complete: Bools


def is_switchless(fabric: FabricArrays) -> bool:
    """Tell whether the scale-out network has cables, and all of them join a node to a node."""
    if fabric.network[-1:].tolist() == [SCALE_OUT] and fabric.kind[fabric.tail[-1]] > NIC:
        return False  # as the last cable of a switched fabric mostly shows
    ends = fabric.tail[fabric.network == SCALE_OUT]
    return bool(len(ends) and (fabric.kind[ends] <= NIC).all())


def grid_places(fabric: FabricArrays) -> Ints | None:
    """Return each node's place on the grid that a switchless fabric's cables form, if they form one.

    The nodes of a scale-up domain share a place.
    """
    home, node = fabric.gpu_home[:: fabric.node.gpus], _node_of(fabric)
    links = np.flatnonzero(fabric.network == SCALE_OUT)
    a, b = home[node[fabric.tail[links]]], home[node[fabric.head[links]]]
    places = _factor(a[a != b], b[a != b], int(home.max()) + 1)
    return None if places is None else places[home]


def dimensions_of(fabric: FabricArrays, places: Ints) -> Dimensions:
    """Describe each dimension of the grid on which the nodes have these places. A line may be a switch."""
    node = _node_of(fabric)
    links = np.flatnonzero((fabric.network == SCALE_OUT) & (node[fabric.tail] >= 0))
    own, head = node[fabric.tail[links]], fabric.head[links]
    rate, complete = np.zeros(places.shape[1]), np.zeros(places.shape[1], bool)
    for axis, place in enumerate(places.T):
        low = np.where(node >= 0, place[node], place.max())
        high = np.where(node >= 0, place[node], 0)
        np.minimum.at(low, head, place[own])
        np.maximum.at(high, head, place[own])
        along = np.where(node[head] >= 0, place[node[head]] != place[own], low[head] != high[head])
        rate[axis] = fabric.capacity[links[along]].sum() / len(places)
        cabled = along & (node[head] >= 0)
        side = int(place.max()) + 1
        pairs = np.unique(place[own[cabled]] * side + place[node[head[cabled]]])
        complete[axis] = side > 3 and len(pairs) == side * (side - 1)
    return Dimensions(rate, complete)


def _node_of(fabric: FabricArrays) -> Ints:
    """For each vertex that is a NIC, its node. Otherwise -1."""
    node = np.full(len(fabric.kind), -1)
    node[fabric.node_nics] = np.arange(len(fabric.node_nics))[:, None]
    return node


def _factor(a: Ints, b: Ints, count: int) -> Ints | None:
    """(vertices, dimensions): the places on a grid whose cables run from `a` to `b`, listed both ways."""
    graph = sparse.csr_array((np.ones(len(a), bool), (a, b)), (count, count)).astype(float)
    if count < 2 or connected_components(graph)[0] > 1:
        return None
    near = graph.indices[: graph.indptr[1]]
    rows = graph[near]
    dimensions, dimension = connected_components(
        (rows[:, near].toarray() > 0) | ((rows @ rows.T).toarray() == 1)
    )
    if dimensions > _MAX_DIMENSIONS:
        return None
    hops, places = dijkstra(graph, indices=[0], unweighted=True)[0], []
    for axis in range(dimensions):
        others = near[dimension != axis]
        aside = dijkstra(graph, indices=others, unweighted=True, min_only=True) if len(others) else hops
        line = np.flatnonzero(aside >= hops)
        within = graph[line][:, line]
        line = line[
            depth_first_order(within, int(np.diff(within.indptr).argmin()), return_predecessors=False)
        ]
        place = np.zeros(count, np.int64)
        place[line] = np.arange(len(line))
        places.append(place[dijkstra(graph, True, line, True, True, min_only=True)[2]])
        degree = np.diff(within.indptr)
        if degree.max() > 2 and degree.min() < len(line) - 1:
            return None  # neither a line, a ring nor a clique
    found = np.column_stack(places)
    filled = np.prod(found.max(axis=0) + 1.0) == count == len(np.unique(found, axis=0))
    return found if filled and ((found[a] != found[b]).sum(axis=1) == 1).all() else None
