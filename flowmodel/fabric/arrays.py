"""A fabric as plain arrays of vertices and links, which is what routing, faults and pricing work on."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.fabric.geometry import Geometry
from flowmodel.fabric.inventory import Inventory
from flowmodel.fabric.node import Node
from flowmodel.kernels.threads import ordered_map
from flowmodel.routing.graph import Cabling, islands
from flowmodel.routing.subnet import Subnet
from flowmodel.spec import shipped

SCALE_UP, HOST, SCALE_OUT = range(3)
NETWORK_NAMES = ("scale_up", "host", "scale_out")
GPU, NIC, SWITCH, SCALE_UP_SWITCH, PCIE_SWITCH, CPU, MEMORY = range(7)
KIND_NAMES = ("gpu", "nic", "switch", "scale_up_switch", "pcie_switch", "cpu", "memory")
LINKS_WORTH_THREADS = 2**17
_TECHNOLOGIES = shipped("technologies.toml")


class Parts(NamedTuple):
    """Consecutive vertices of one kind, named `leaf3`, or `node2.nic3` if each node has `per_node`."""

    label: str
    kind: int
    first: int
    size: int
    per_node: int = 0
    given_names: Sequence[str] = ()

    def name(self, index: int, hosts: Sequence[str] = ()) -> str:
        if self.given_names:
            return self.given_names[index]
        if self.per_node:
            node, place = divmod(index, self.per_node)
            return f"{hosts[node] if hosts else f'node{node}'}.{self.label}{place}"
        return f"{self.label}{index}"


class Damage(NamedTuple):
    """What faults did to a fabric: the fabric before them, and the cables that each one took down."""

    healthy: "FabricArrays"
    causes: tuple[tuple[str, str, Ints], ...]  # of the cables that are down: a fault's key, label and cables


class Origin(NamedTuple):
    """The file that a fabric was read from."""

    facts: Mapping[str, int | str]  # its format and its own counts, whatever became of the things counted
    counts_cables: bool = True  # otherwise it says only what is joined, and the scenario says by how much


@dataclass(frozen=True, eq=False, repr=False)
class FabricArrays:
    """A fabric's vertices and directed links. The GPUs come first, and `link ^ 1` is a link's reverse."""

    node: Node
    own_routing: str | None  # the scheme that the fabric was designed for; None leaves it to the technology
    flows_per_pair: int  # and the connections that its hosts open for each pair
    sharp: bool  # its scale-out switches can reduce
    scheduled: bool  # they send only what the egress port has asked for, and restore the order
    inventory: Inventory
    geometry: Geometry
    parts: tuple[Parts, ...]
    tier_names: tuple[str, ...]
    # Per link.
    tail: Ints
    capacity: Floats  # bytes per second; 0 if the cable is down
    latency: Floats  # seconds; 0 where `timed` is false
    timed: Bools  # whether the link has a latency of its own
    network: Ints
    tier: Ints
    # Per vertex.
    forwards: Bools  # whether it carries others' traffic within the scale-out network
    # Per GPU, and per node.
    gpu_switch: Ints  # its scale-up switch, or -1
    gpu_memory: Ints  # the host memory that its PCIe traffic passes through, or -1 with GPUDirect
    node_nics: Ints  # a row of vertices; a GPU that is cabled straight to the network is its own NIC
    node_sockets: Ints | None = None  # under TCP, a row: the vertices that it sends and receives through
    damage: Damage | None = None
    given_hosts: tuple[str, ...] = ()  # the nodes' names, if a file gave any
    origin: Origin | None = None
    other_nodes: tuple[tuple[Node, Ints], ...] = ()  # in a mixed cluster: each further type, and its nodes

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # routes and solved patterns are cached on them

    @property
    def gpus(self) -> int:
        return self.parts[0].size

    @cached_property
    def routing(self) -> str:
        """The scheme that the fabric was designed for, or else that of its node's technology."""
        return self.own_routing or _TECHNOLOGIES.get(self.node.technology, {}).get("routing", "ecmp")

    def as_routed(self, routing: str) -> Self:
        """Return the fabric with the `routing` that a run used. Other runs still go by its design."""
        if routing == self.routing:
            return self
        other = copy.copy(self)
        vars(other)["routing"] = routing
        return other

    @property
    def healthy(self) -> Self:
        """The fabric as it was built, before any fault."""
        return self if self.damage is None else cast(Self, self.damage.healthy)

    @cached_property
    def hosts(self) -> tuple[str, ...]:
        """The name of each node, in the order of the GPUs: a file's own, or else node0, node1 and so on."""
        return self.given_hosts or tuple(f"node{node}" for node in range(len(self.node_nics)))

    @cached_property
    def head(self) -> Ints:
        return self.tail.reshape(-1, 2)[:, ::-1].ravel()

    @cached_property
    def tier_runs(self) -> Ints:
        """The first link of each run of links that are in one tier."""
        return np.flatnonzero(np.append(len(self.tier) > 0, self.tier[1:] != self.tier[:-1]))

    @cached_property
    def part(self) -> Ints:
        """For each vertex, its index in `parts`."""
        return np.repeat(np.arange(len(self.parts), dtype=np.int32), [parts.size for parts in self.parts])

    @cached_property
    def kind(self) -> Ints:
        return np.array([parts.kind for parts in self.parts], np.int8).repeat(
            [parts.size for parts in self.parts]
        )

    @cached_property
    def gpu_node(self) -> Ints:
        """For each GPU, the number of its node."""
        return np.arange(self.gpus) // self.node.gpus

    @property
    def node_types(self) -> tuple[Node, ...]:
        return self.node, *(node for node, _ in self.other_nodes)

    @cached_property
    def gpu_type(self) -> Ints:
        """For each GPU, its node's place in `node_types`."""
        of_node = np.zeros(len(self.node_nics), np.int64)
        for index, (_, nodes) in enumerate(self.other_nodes):
            of_node[nodes] = index + 1
        return of_node[self.gpu_node]

    def slowest_node(self, gpus: Ints) -> Node:
        """Return the type of node with the least compute, among those that hold these GPUs."""
        if not self.other_nodes or not gpus.size:
            return self.node
        present: list[Node] = [self.node_types[index] for index in np.unique(self.gpu_type[gpus])]
        return min(present, key=lambda node: (node.gpu.tflops, node.gpu.memory_rate, node.gpu.memory))

    @cached_property
    def gpu_nics(self) -> Ints:
        """For each GPU, a row with the vertices of its own NICs."""
        return self.node_nics[:, self.node.own_nics].reshape(self.gpus, -1)

    @cached_property
    def nic_position(self) -> Ints:
        """For each vertex that is a NIC, its place in its node, which is its rail. Otherwise -1."""
        position = np.full(len(self.part), -1, np.int32)
        position[self.node_nics] = np.arange(self.node_nics.shape[1])
        return position

    @cached_property
    def nic_owner(self) -> Ints:
        """For each vertex that is a NIC, the first GPU that sends through it. Otherwise -1."""
        owner = np.full(len(self.part), self.gpus, np.int32)
        np.minimum.at(owner, self.gpu_nics, np.arange(self.gpus, dtype=np.int32)[:, None])
        return np.where(owner < self.gpus, owner, -1)

    @cached_property
    def gpu_domain(self) -> Ints:
        """For each GPU, its island of the scale-up network, numbered from 0 in the order of the GPUs."""
        island = self.subnet(SCALE_UP).island[: self.gpus]
        return _in_order(np.where(island < 0, -1 - np.arange(self.gpus), island))

    @cached_property
    def gpu_home(self) -> Ints:
        """Like `gpu_domain`, for the GPUs that reach each other without the scale-out network."""
        return _in_order(islands(self.gpu_domain, self.gpus + self.gpu_node, 2 * self.gpus)[self.gpu_domain])

    def staging(self, gpus: Ints, outward: bool) -> Ints:
        """Return the vertex through which each GPU's traffic passes to or from a NIC, or -1 if none."""
        if self.node_sockets is None:
            return self.gpu_memory[gpus]
        found: Ints = self.node_sockets[self.gpu_node[gpus], int(not outward)]
        return found

    def names(self, vertices: ArrayLike) -> list[str]:
        """Return the vertices' names, such as `leaf3` or `node2.nic0`."""
        distinct, which = np.unique(np.asarray(vertices, np.int64), return_inverse=True)
        owners = (self.parts[index] for index in self.part[distinct].tolist())
        found = [
            parts.name(vertex - parts.first, self.given_hosts)
            for parts, vertex in zip(owners, distinct.tolist(), strict=True)
        ]
        names: list[str] = np.array(found, object)[which.ravel()].tolist()
        return names

    @cached_property
    def _subnets(self) -> dict[int | None, Subnet]:
        return {}

    def prepare_subnets(self) -> None:
        """Make a large fabric's three networks ready at once, on threads. A small one's can wait."""
        if len(self.tail) > LINKS_WORTH_THREADS:
            _ = self._subnets, self.healthy._subnets  # or each thread might make its own
            list(ordered_map(self.subnet, (HOST, SCALE_OUT, SCALE_UP)))

    def subnet(self, network: int | None) -> Subnet:
        """Return one network, ready for routing. None gives all as one, in which every vertex forwards."""
        if network not in self._subnets and self.damage is not None:
            changed = self.network[self.capacity != self.healthy.capacity]
            if network is not None and network not in changed:
                self._subnets[network] = self.healthy.subnet(network)
        if network not in self._subnets:
            live = self.capacity[::2] > 0
            cable = np.flatnonzero(live if network is None else live & (self.network[::2] == network))
            ends = self.kind <= NIC
            if network is None:
                forwards, endpoint = np.ones(len(ends), bool), self.kind == GPU
            else:
                forwards = self.forwards if network == SCALE_OUT else ~ends
                endpoint = ends if network == SCALE_OUT else np.ones(len(ends), bool)
            a, b, rate = self.tail[::2][cable], self.tail[1::2][cable], self.capacity[::2][cable]
            cabling = Cabling(a, b, 2 * cable.astype(np.int32), rate, forwards, endpoint)
            self._subnets[network] = Subnet(cabling, partial(_own_latency, self.timed, self.latency))
        return self._subnets[network]


def _own_latency(timed: Bools, latency: Floats, links: Ints) -> Floats:
    return np.where(timed[links], latency[links], -1.0)


def _in_order(labels: Ints) -> Ints:
    """The same grouping, numbered by first appearance."""
    _, first, which = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[which]
