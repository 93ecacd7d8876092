"""Transfers that no collective library runs: a weight store's stream, and copies to and from other memory.

A store broadcasts to the GPUs, and switches reduce on the way back. They copy and sum, so each link of the
tree carries the stream once, however many GPUs lie below it.
"""

import copy

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.columns import Routed
from flowmodel.collectives.communication import Communication
from flowmodel.collectives.network import CollectiveNetwork
from flowmodel.collectives.pattern import Choice
from flowmodel.collectives.solution import Solution, SolvedPhase
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.collectives.timing import LibraryCosts
from flowmodel.errors import InputError, UnreachableError
from flowmodel.fabric import HOST, SCALE_OUT, SCALE_UP, Fabric, RouteRequest
from flowmodel.fabric.arrays import CPU

_CHOICE, _COPY = Choice("stream", "simple", 1), Choice("copy", "simple", 1)
_ONLY_LINKS = LibraryCosts(link_share=1.0)


class _Plain(Communication):
    """A transfer with no choice to make, which takes the latency and the time of its links, and no more."""

    def _use(self, choice: Choice, solution: Solution) -> None:
        chosen = np.zeros(len(solution.queue_s), np.int64)
        self._solved = SolvedChoice(chosen, lambda *_: choice, _ONLY_LINKS, solution, self._solver)

    def solved(self, size: float) -> SolvedChoice:
        return self._solved


class Stream(_Plain):
    """For each byte of size, `down` bytes reach every GPU while `up` bytes leave it. Both are at most 1."""

    def __init__(self, gpus: Ints, down: float, up: float, network: CollectiveNetwork) -> None:
        fabric, self._solver = network.fabric, network._solver
        links, depth = _tree(fabric, gpus)
        carried = np.zeros((len(network.capacity), 1))
        carried[links], carried[links ^ 1] = down, up
        each = np.where(fabric.timed[links], fabric.latency[links], network.technology.latency).max()
        latency = np.array([0.0 if network.ideal else depth * each])
        routed = Routed(
            sparse.csc_array(carried),
            np.ones(1),
            np.zeros(1, np.int64),
            latency,
            np.array([0 * latency, latency]),
            np.full(1, np.inf),
        )
        offer, busy = network.transport.shape(routed.matrix, latency, routed.weight), np.zeros((3, 3, 1))
        loads = offer.matrix.tocoo()
        busy[SCALE_OUT, SCALE_OUT] = max((loads.data / network.capacity[loads.row]).max(), 1 / offer.limit[0])
        phase = SolvedPhase(routed, offer, np.ones(1), busy[SCALE_OUT, SCALE_OUT])
        self._use(_CHOICE, Solution((phase,), busy, np.tile(latency, (3, 1)), np.zeros(1)))

    def apart(self, parts: int) -> Communication:
        return self


class Copies(_Plain):
    """For each byte of size, every GPU's copy engines send `out` bytes and fetch `back` bytes.

    The other end is its host's memory, or spread evenly over the `pool` GPUs of its scale-up domain. Each GPU
    counts as a group.
    """

    def __init__(
        self, gpus: Ints, pool: Ints | None, out: float, back: float, network: CollectiveNetwork
    ) -> None:
        fabric, self._solver, count = network.fabric, network._solver, len(gpus)
        column: Ints
        if pool is None:
            self._way, column, (other, rate) = HOST, np.arange(count), hosts_of(fabric, gpus)
        else:
            self._way, (column, other) = SCALE_UP, _pool_of(fabric, gpus, pool)
            rate = np.full(count, np.inf)
        ends, share = np.array([gpus[column], other]), np.outer([out, back], 1 / np.bincount(column)[column])
        matrix = network.router.inside(self._way, RouteRequest(ends, ends[::-1], share, column), count).matrix
        matrix.eliminate_zeros()
        latency = np.zeros(count), np.zeros((2, count))
        self._routed = Routed(matrix, np.ones(count), np.arange(count), *latency, np.full(count, np.inf))
        offer = network.transport.shape(matrix, np.zeros(count), np.ones(count))
        self._offer = offer._replace(limit=np.minimum(offer.limit, rate / (out + back)))
        self._use(_COPY, self._solution(1))

    def _solution(self, parts: int) -> Solution:
        offer, busy = self._offer, np.zeros((3, 3, len(self._routed.group)))
        per_byte, zeros = busy[self._way, self._way], np.zeros(busy.shape[2])
        for own in np.split(self._routed.group, parts):
            per_byte[own] = self._solver.transport.completion_times(
                offer.matrix[:, own], np.ones(len(own)), None, offer.weight[own], offer.limit[own]
            )
        return Solution(
            (SolvedPhase(self._routed, offer, zeros + 1, per_byte),), busy, np.zeros((3, len(zeros))), zeros
        )

    def apart(self, parts: int) -> Communication:
        other = copy.copy(self)
        other._use(_COPY, self._solution(parts))
        return other


def hosts_of(fabric: Fabric, gpus: Ints) -> tuple[Ints, Floats]:
    """Return each GPU's nearest CPU, and its share of that CPU's memory rate among these GPUs."""
    cpus = [np.arange(parts.first, parts.first + parts.size) for parts in fabric.parts if parts.kind == CPU]
    live, vertices = np.flatnonzero((fabric.network == HOST) & (fabric.capacity > 0)), len(fabric.part)
    graph = sparse.csr_array(
        (np.ones(len(live)), (fabric.tail[live], fabric.head[live])), (vertices, vertices)
    )
    nearest = np.full(vertices, -1)
    if cpus:
        nearest = dijkstra(graph, True, np.concatenate(cpus), return_predecessors=True, min_only=True)[2]
    if (nearest[gpus] < 0).any():
        raise InputError(
            f"job.offload needs a host, but this fabric links gpu{gpus[nearest[gpus].argmin()]} to no CPU. "
            "Remove it, or use a fabric of whole servers.",
            "job.offload",
        )
    cpu, rates = nearest[gpus], np.array([node.host_memory_rate for node in fabric.node_types])
    return cpu, rates[fabric.gpu_type[gpus]] / np.bincount(cpu)[cpu]


def _pool_of(fabric: Fabric, gpus: Ints, pool: Ints) -> tuple[Ints, Ints]:
    """Every pair of one of the GPUs, by its place among them, and a GPU of the pool in the same domain."""

    def members(some: Ints) -> sparse.csr_array:
        entries = np.ones(len(some)), (np.arange(len(some)), fabric.gpu_domain[some])
        return sparse.csr_array(entries, (len(some), int(fabric.gpu_domain.max()) + 1))

    pairs = (members(gpus) @ members(pool).T).tocoo()
    return pairs.row.astype(np.int64), pool[pairs.col]


def _tree(fabric: Fabric, gpus: Ints) -> tuple[Ints, int]:
    """The links that lead from the store toward these GPUs, and the most that one path has."""
    live, vertices = np.flatnonzero((fabric.network == SCALE_OUT) & (fabric.capacity > 0)), len(fabric.part)
    tail, head = fabric.tail[live], fabric.head[live]
    graph = sparse.csr_array((np.ones(len(live)), (tail, head)), (vertices, vertices))
    assert fabric.geometry.weight_store is not None
    depths, parents = dijkstra(graph, True, [fabric.geometry.weight_store], return_predecessors=True)
    depth, parent = depths[0], parents[0]
    level, used = fabric.gpu_nics[gpus, 0], np.zeros(vertices, bool)
    if not np.isfinite(depth[level]).all():
        lost = gpus[~np.isfinite(depth[level])][0]
        raise UnreachableError(f"No path leads from the weight store to gpu{lost}. Leave it out.", "faults")
    deepest = int(depth[level].max())
    for _ in range(deepest):
        used[level] = True
        level = np.unique(parent[level[parent[level] >= 0]])
    return live[used[head] & (parent[head] == tail)], deepest
