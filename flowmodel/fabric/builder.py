"""Building a fabric's arrays, a batch of vertices or cables at a time. Generators and importers share it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from flowmodel.arrays import Bools, Ints
from flowmodel.errors import InputError
from flowmodel.fabric.arrays import GPU, LINKS_WORTH_THREADS, NIC, SCALE_OUT, SWITCH, FabricArrays, Parts
from flowmodel.fabric.cost.ports import check_ports
from flowmodel.fabric.geometry import Geometry
from flowmodel.fabric.inventory import BY_REACH, Chassis, Inventory
from flowmodel.fabric.node import Node
from flowmodel.kernels.threads import map_if

MAX_GPUS = 2**21
MAX_CABLES = 25_000_000  # those inside nodes too
_TAIL, _HEAD, _RATE, _LATENCY, _MEDIUM, _LENGTH, _NETWORK, _TIER = range(8)  # the fields of a batch of cables
_DTYPES = np.int32, np.int32, float, float, np.int8, np.float32, np.int8, np.int8


class FabricBuilder:
    """Collects a fabric's vertices and cables. It starts as bare GPUs, and `add_servers` fills the nodes."""

    def __init__(self, node: Node, nodes: int) -> None:
        if nodes * node.gpus > MAX_GPUS:
            raise InputError(
                f"The fabric has {nodes * node.gpus:,} GPUs, past the limit of {MAX_GPUS:,}. Use fewer.",
                "fabric",
            )
        self.node, self.nodes = node, nodes
        self._parts: list[Parts] = []
        self._tiers: dict[str, int] = {}
        self._cables: list[tuple[np.ndarray, ...]] = []  # each field broadcast, which takes no memory
        self._forwarding: list[Ints] = []
        self._chassis: list[Chassis] = []
        self._count = 0
        # These go to the fabric's Inventory, which says what they mean.
        self.nodes_per_rack: int | None = None
        self.circuit_switches = self.circuit_ports = 0
        self.implied_nics = False
        self.cuts: list[Bools] = []
        self.assured_rate = 0.0
        self.hosts: Sequence[str] = ()  # the nodes' names, in place of node0, node1 and so on
        self.gpus = self.add("gpu", GPU, nodes * node.gpus).reshape(nodes, node.gpus)
        self.nics = self.gpus  # a row for each node: where the scale-out network attaches
        self.gpu_switch = np.full(self.gpus.size, -1)
        self.gpu_memory = np.full(self.gpus.size, -1)

    def add(self, label: str, kind: int, count: int, per_node: int = 0, names: Sequence[str] = ()) -> Ints:
        """Add vertices of one kind, named label0, label1 and so on, and return their numbers."""
        self.reserve(count)
        first = self._parts[-1].first + self._parts[-1].size if self._parts else 0
        self._parts.append(Parts(label, kind, first, count, per_node, tuple(names)))
        return np.arange(first, first + count, dtype=np.int32)

    def switches(self, label: str, count: int, names: Sequence[str] = ()) -> Ints:
        """Add `count` scale-out switches, and return their vertices.

        They are called by `label` and a number, as in `leaf0`, unless `names` gives their names.
        """
        return self.add(label, SWITCH, count, names=names)

    def equip(self, switches: Ints, ports: int, port_rate: float, slices: int = 1) -> None:
        """Give these switches a model. All its ports are paid for, and no more can be cabled."""
        self._chassis.append(Chassis(switches.ravel(), ports, port_rate, slices))

    def forward(self, vertices: Ints) -> None:
        """Let the GPUs or NICs at these `vertices` carry others' scale-out traffic, as on a torus."""
        self._forwarding.append(vertices)

    def reserve(self, cables: int) -> None:
        """Refuse a design that is too large, before anything is allocated for it."""
        if self._count + cables > MAX_CABLES:
            raise InputError(
                f"The fabric needs more than {MAX_CABLES:,} cables, which is the limit. Make it smaller.",
                "fabric",
            )

    def connect(
        self,
        tier: str,
        a: ArrayLike,
        b: ArrayLike,
        rate: ArrayLike,
        latency: ArrayLike | None = None,
        network: int = SCALE_OUT,
        medium: ArrayLike = BY_REACH,
        length: ArrayLike = np.nan,
    ) -> None:
        """Add a full-duplex cable for each element of the arrays, which are broadcast together.

        Args:
            tier: what results call these cables.
            a, b: the vertices at their ends.
            rate: their bytes per second in each direction.
            latency: their seconds. None or NaN leaves it to the network technology.
            network: the network that they belong to, by default the scale-out one.
            medium: what they are made of, by default copper or optics according to their length. Scale-up and
                host links are part of the server, and are priced only with a medium.
            length: their metres. NaN leaves it to the layout of the racks.
        """
        # These are copies, since the caller may go on to change its arrays.
        ends = np.array(a, np.int32), np.array(b, np.int32)
        physical = np.array(medium, np.int8), np.array(length, np.float32)
        terms = np.array(rate, float), np.array(np.nan if latency is None else latency, float)
        arrays = np.broadcast_arrays(*ends, *terms, *physical, network)
        if arrays[0].size:
            self.reserve(arrays[0].size)
            self._count += arrays[0].size
            number = self._tiers.setdefault(tier, len(self._tiers))
            self._cables.append((*arrays, np.broadcast_to(number, arrays[0].shape)))

    def _gathered(self, field: int) -> np.ndarray:
        """One field of all the links, or of the cables. A second link has its cable's head as its tail."""
        ways = 1 if field in (_MEDIUM, _LENGTH) else 2
        values, start = np.empty((self._count, ways), _DTYPES[field]), 0
        for batch in self._cables:
            for way in range(ways):
                given = batch[_HEAD if way and field == _TAIL else field]
                values[start : start + given.size].reshape(*given.shape, ways)[..., way] = given
            start += given.size
        return values.ravel()

    def arrays(self) -> FabricArrays:
        """Return the finished arrays, after checking that every switch has ports for its cables."""
        tail, capacity, medium, length, network, tier = map_if(
            2 * self._count > LINKS_WORTH_THREADS,
            self._gathered,
            (_TAIL, _RATE, _MEDIUM, _LENGTH, _NETWORK, _TIER),
        )
        forwards = np.repeat(
            [parts.kind > NIC for parts in self._parts], [parts.size for parts in self._parts]
        )
        for vertices in self._forwarding:
            forwards[vertices] = True
        timed, seconds = np.zeros(2 * self._count, bool), np.zeros(2 * self._count)
        if not all(np.isnan(batch[3]).all() for batch in self._cables):  # else zeros, which take no memory
            timed = ~np.isnan(given := self._gathered(_LATENCY))
            seconds = np.where(timed, given, 0.0)
        inventory = Inventory(
            rate=capacity[::2],
            medium=medium,
            length=length,
            chassis=tuple(self._chassis),
            nodes_per_rack=self.nodes_per_rack,
            circuit_switches=self.circuit_switches,
            circuit_ports=self.circuit_ports,
            implied_nics=self.implied_nics,
            cuts=tuple(self.cuts),
            assured_rate=self.assured_rate,
        )
        arrays = FabricArrays(
            node=self.node,
            own_routing=None,
            flows_per_pair=1,
            sharp=False,
            scheduled=False,
            inventory=inventory,
            geometry=Geometry(),
            parts=tuple(self._parts),
            tier_names=tuple(self._tiers),
            tail=tail,
            capacity=capacity,
            latency=seconds,
            timed=timed,
            network=network,
            tier=tier,
            forwards=forwards,
            gpu_switch=self.gpu_switch,
            gpu_memory=self.gpu_memory,
            node_nics=self.nics,
            given_hosts=tuple(self.hosts),
        )
        check_ports(arrays)
        return arrays
