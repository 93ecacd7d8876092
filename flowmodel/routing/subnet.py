"""One network of a fabric, ready to route on.

Most vertices are stubs: a NIC or a GPU with a single cable. Their first and last hops need no search, so
they are taken with array operations, and schemes see only the core between the stubs' gates.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Bools, Floats, Ints, taken
from flowmodel.kernels.distance import FAR, Adjacency
from flowmodel.kernels.traffic import MatrixEntries, VertexFlows
from flowmodel.routing.bundles import bundle
from flowmodel.routing.graph import Cabling, build_graph, hops_of, islands, places_within
from flowmodel.routing.scheme import Context, Paths, Scheme


class RoutingPolicy(NamedTuple):
    """How one network is routed: the scheme, and what it needs to know of the fabric and the traffic."""

    scheme: Scheme
    flows_per_pair: int
    latency: Callable[[Ints], Floats]  # of links of the fabric
    names: Callable[[Ints], list[str]]
    coordinates: Ints | None = None  # per vertex of the fabric
    salt: Ints | None = None  # likewise, in place of each one's own
    size: Floats | None = None  # per column
    start: Floats | None = None


class Subnet:
    """One network of a fabric, which routes flows. It uses the fabric's numbers for vertices and links.

    Only cables for whose links `latency` gives the same can be bundled.
    """

    def __init__(self, cabling: Cabling, latency: Callable[[Ints], Floats]) -> None:
        a, b, link, rate, forwards, endpoint = cabling
        degree = np.bincount(a, minlength=len(forwards))
        degree += np.bincount(b, minlength=len(forwards))
        lone, cabled = (degree == 1) & ~forwards, degree > 0
        stub_a, stub_b = lone.take(a) & forwards.take(b), lone.take(b) & forwards.take(a)
        stubs, gates = (np.concatenate([x[stub_a], y[stub_b]], dtype=np.intp) for x, y in ((a, b), (b, a)))
        self.stub_link = np.full(len(forwards), -1, np.int32)  # from a stub to its gate
        self.stub_link[stubs] = np.concatenate([link[stub_a], link[stub_b] ^ 1])
        self.vertices = np.flatnonzero(cabled & (self.stub_link < 0))  # of the core
        self.gate = np.full(len(forwards), -1, np.int32)  # where a vertex enters the core, or -1
        self.gate[self.vertices] = np.arange(len(self.vertices))
        self.gate[stubs] = self.gate[gates]
        gated = np.zeros(len(self.vertices), bool)
        gated[self.gate[endpoint & cabled]] = True
        kept = np.flatnonzero(~(stub_a | stub_b))
        self.core = Cabling(
            self.gate[a[kept]], self.gate[b[kept]], link[kept], rate[kept], forwards[self.vertices], gated
        )
        self._latency = latency
        self._timed: dict[bool, tuple[object, Adjacency]] = {}  # bundled or not, under the latest latencies

    @cached_property
    def island(self) -> Ints:
        """The connected component of each vertex of the fabric, or -1 outside this network."""
        return np.append(islands(self.core.a, self.core.b, len(self.vertices)), np.int32(-1)).take(self.gate)

    @cached_property
    def graph(self) -> Adjacency:
        return build_graph(self.core, self.vertices)

    @cached_property
    def _bundled(self) -> tuple[Adjacency, Ints]:
        merged, multiples, stand_in = bundle(self.core, self._latency(self.core.link))
        return build_graph(merged, self.vertices, multiples), stand_in

    @cached_property
    def _core_egress(self) -> Floats:
        """The rate of each core vertex's cables in the core, and a last 0 for vertices outside."""
        core, count = self.core, len(self.vertices) + 1
        return np.asarray(
            np.bincount(core.a, core.rate, count) + np.bincount(core.b, core.rate, count), float
        )

    def egress(self, ends: Ints, capacity: Floats) -> Floats:
        """Return the rate that leaves each of these GPUs or NICs, given each link's capacity."""
        link = self.stub_link[ends]
        return np.where(link >= 0, capacity[link], self._core_egress[self.gate[ends]])

    def ports(self) -> tuple[Ints, Ints]:
        """For each terminal of the fabric, its place on its first switch, and among all, switch by switch."""
        switch = np.where(self.stub_link >= 0, self.gate, len(self.vertices))
        a, b = self.core.a, self.core.b
        for near, far in ((a, b), (b, a)):
            terminal = ~self.core.forwards[near]
            np.minimum.at(switch, self.vertices[near[terminal]], far[terminal])
        return places_within(switch), np.argsort(np.argsort(switch, kind="stable"))

    @cached_property
    def bundled_links(self) -> tuple[Ints, Ints]:
        """The links of the core, and for each the one that has its bundle's entries."""
        members, stand_in = (
            np.column_stack([link, link ^ 1]).ravel() for link in (self.core.link, self._bundled[1])
        )
        return members, stand_in

    def stand_ins(self, links: int) -> Ints:
        """For each of the fabric's links, the one that has its bundle's entries."""
        stand_in = np.arange(links, dtype=np.int32)
        stand_in[self.bundled_links[0]] = self.bundled_links[1]
        return stand_in

    def context(self, policy: RoutingPolicy) -> Context:
        bundled = policy.scheme.bundled
        timing, graph = self._timed.get(bundled) or (None, self._bundled[0] if bundled else self.graph)
        if timing is not policy.latency:
            graph = graph._replace(latency=policy.latency(graph.link))
            self._timed[bundled] = policy.latency, graph
        if policy.salt is not None:
            graph = graph._replace(salt=policy.salt[self.vertices].astype(np.int64))
        return Context(
            graph=graph,
            flows_per_pair=policy.flows_per_pair,
            vertices=self.vertices,
            coordinates=None if policy.coordinates is None else policy.coordinates[self.vertices],
            ports=self.ports,
            names=policy.names,
            size=policy.size,
            start=policy.start,
        )

    def hops(self, src: Ints, dst: Ints) -> Ints:
        """The fewest hops between the gates of vertices of this network; FAR or more if no path."""
        return hops_of(self.graph, self.gate[src], self.gate[dst])

    def joins(self, src: Ints, dst: Ints) -> Bools:
        """Whether this network has a path for each pair."""
        island = self.island.take(src)
        joined: Bools = (island >= 0) & (island == self.island.take(dst))
        if joined.any() and not self.core.forwards.all():  # an island may hang together by its terminals
            joined[joined] = self.hops(src[joined], dst[joined]) < FAR
        return joined

    def route(self, flows: VertexFlows, policy: RoutingPolicy) -> Paths:
        """Route flows between distinct vertices that this network joins."""
        (entries, latency), crossing = self.to_gates(flows, policy)
        if len(crossing):
            paths = policy.scheme.route(*self.in_core(taken(flows, crossing), policy))
            entries += paths.entries
            latency[crossing] += paths.latency
        return Paths(entries, latency)

    def to_gates(self, flows: VertexFlows, policy: RoutingPolicy) -> tuple[Paths, Ints]:
        """Return the flows' hops between stubs and their gates, and the flows that also cross the core."""
        entries, latency = [], np.zeros(len(flows.src))
        for direction, end in enumerate((flows.src, flows.dst)):
            link = self.stub_link.take(end)
            stub = slice(None) if link.min(initial=0) >= 0 else np.flatnonzero(link >= 0)
            link = link[stub]
            latency[stub] += policy.latency(link)
            link ^= direction
            entries.append(MatrixEntries(link, flows.column[stub], flows.share[stub]))
        return Paths(entries, latency), self.crossing(flows)

    def crossing(self, flows: VertexFlows) -> Ints:
        """Return the flows whose ends have different gates."""
        return np.flatnonzero(self.gate.take(flows.src) != self.gate.take(flows.dst))

    def in_core(self, flows: VertexFlows, policy: RoutingPolicy) -> tuple[Context, VertexFlows]:
        """Return what a scheme is given for flows that cross the core."""
        context = self.context(policy)._replace(sender=flows.src, receiver=flows.dst)
        return context, flows._replace(src=self.gate.take(flows.src), dst=self.gate.take(flows.dst))
