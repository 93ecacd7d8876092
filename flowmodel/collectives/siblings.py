"""Sort concurrent groups of GPUs into kinds that lie alike on the hardware."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.group import Group
from flowmodel.collectives.nccl.mesh import MAX_GPUS, mesh_cycles
from flowmodel.errors import InputError
from flowmodel.fabric import SCALE_OUT, SCALE_UP, Fabric
from flowmodel.fabric.analysis.grid import Dimensions, dimensions_of, grid_places, is_switchless
from flowmodel.fabric.arrays import NIC
from flowmodel.fabric.geometry import Geometry
from flowmodel.memo import Memo, fingerprint

Groups = Ints | Sequence[Sequence[int]] | Sequence[Ints]
Batches = list[tuple[Ints, Ints]]  # for each group size: the groups' numbers, and their GPUs by rank
_MAX_SHAPELESS_NODES = (
    1024  # on a larger direct fabric that is no grid, trying all-to-all sends takes too long
)


@dataclass(frozen=True, eq=False)
class Siblings:
    """Groups that lie alike. `numbers` are their places among all groups, `gpus` their GPUs by rank.

    The rates are what a rank can tell by itself: its bytes/s to its island and through its port.
    """

    group: Group
    numbers: Ints
    gpus: Ints
    local_rate: float
    port_rate: float


def whole_numbers(values: Any, key: str) -> Ints:
    """Return GPU numbers as an array of integers, and refuse anything else under the name `key`."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{key} must hold whole GPU numbers, not {array.ravel()[:3].tolist()}.", key)
    return array.astype(np.int64, copy=False)


def batches(groups: Groups, key: str = "groups") -> Batches:
    """Sort groups of any sizes into one array for each size."""
    if isinstance(groups, np.ndarray) and groups.ndim == 2:
        return [(np.arange(len(groups)), whole_numbers(groups, key))] if len(groups) else []
    try:
        sizes = np.array([len(group) for group in groups], np.int64)
    except TypeError:
        raise InputError(f"{key} must be a list of lists of GPUs, such as [[0, 1], [2, 3]].", key) from None
    numbers = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
    return [(some, whole_numbers([groups[i] for i in some.tolist()], key)) for some in numbers]


def check_gpus(gpus: Ints, count: int, key: str = "groups") -> None:
    """Refuse a GPU that the fabric lacks, or one that stands twice in a row."""
    outside = gpus[(gpus < 0) | (gpus >= count)]
    if outside.size:
        raise InputError(f"{key} names GPU {outside[0]}, but the GPUs are 0 to {count - 1}.", key)
    ordered = np.sort(gpus, axis=1) if gpus.shape[1] > 2 else gpus
    twice = ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]]
    if twice.size:
        raise InputError(f"{key} has GPU {twice[0]} twice in one group. Give each rank its own GPU.", key)


class Hardware:
    """What a collective library finds out about a fabric's nodes."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        fabric.prepare_subnets()
        self.domain_size = np.bincount(fabric.gpu_domain)
        damaged = 0 in (fabric.node.switch_links or ())  # a GPU that is off the switch is an island
        self.linked = damaged or bool(self.domain_size.max() >= np.bincount(fabric.gpu_node).max())
        self.switched = damaged or (self.linked and bool((fabric.gpu_switch >= 0).all()))
        self._can_reduce = np.array([node.scale_up_reduction for node in fabric.node_types])
        self.reduces = self.switched and not damaged and bool(self._can_reduce.any())
        # NVLS works under one switch, and a domain of two tiers has several.
        self._tiered = self.reduces and len(np.unique(fabric.gpu_switch)) > len(self.domain_size)
        self.island = fabric.gpu_domain if self.linked else fabric.gpu_node
        self.meshed = not self.switched and 1 < self.domain_size.max() <= MAX_GPUS
        self._sorted: Memo[list[Siblings]] = Memo(8)  # a job runs several ops on each family of groups

    @cached_property
    def direct(self) -> bool:
        """Whether nodes are cabled to each other or carry others' traffic, which NCCL does not expect."""
        fabric = self.fabric
        return bool(self._shape[0].algorithms or fabric.forwards[fabric.kind <= NIC].any())

    @cached_property
    def _shape(self) -> tuple[Geometry, Dimensions | None]:
        """The fabric's geometry. A direct fabric that names no algorithms gets those that suit its cables."""
        fabric, geometry = self.fabric.healthy, self.fabric.geometry
        if geometry.algorithms or (geometry.frames is None and not is_switchless(fabric)):
            return geometry, None
        places = grid_places(fabric) if geometry.frames is None else geometry.frames[0]
        if places is None:
            few = len(fabric.node_nics) <= _MAX_SHAPELESS_NODES
            return replace(geometry, algorithms=("ring", "tree", "direct") if few else ()), None
        dimensions = dimensions_of(fabric, places)
        lone = np.count_nonzero(dimensions.rate) <= 1
        if lone and not is_switchless(fabric):
            return geometry, None  # one switch, which is what NCCL is made for
        algorithms = ("per_dimension", "direct") if lone and dimensions.complete.any() else ("per_dimension",)
        frames = places[None] if geometry.frames is None else geometry.frames
        return replace(geometry, algorithms=algorithms, frames=frames), dimensions

    def siblings(self, groups: Batches, channels: int | None, servers: int) -> Iterator[Siblings]:
        """Sort the groups of two ranks or more into kinds that lie alike on the hardware."""
        key = channels, servers, *(fingerprint(*batch) for batch in groups)
        return iter(self._sorted.get(key, lambda: list(self._siblings(groups, channels, servers))))

    def _siblings(self, groups: Batches, channels: int | None, servers: int) -> Iterator[Siblings]:
        for numbers, gpus in groups:
            check_gpus(gpus, self.fabric.gpus)
            if len(gpus) and gpus.shape[1] > 1:
                for rows in self._alike(gpus):
                    group = self._group(gpus[rows[0]], channels, servers)
                    yield Siblings(group, numbers[rows], gpus[rows], *self._rates(gpus[rows[0]], group))

    def _alike(self, gpus: Ints) -> list[Ints]:
        if len(gpus) == 1:
            return [np.zeros(1, np.int64)]
        island, port = self.island[gpus], self._port(gpus)
        traits = self._shape[0].signatures(self.fabric.gpu_node[gpus])
        if not all(map(_shifted, (gpus, island, port))):
            if gpus.shape[1] == 2:  # sends, of which there may be a million
                apart, turned = island[:, :1] != island[:, 1:], gpus[:, :1] > gpus[:, 1:]
                traits += [apart, port[:, :1] != port[:, 1:], turned & ~apart]
            else:
                island = first_alike(island)
                traits += [island, first_alike(port), np.argsort(island * self.fabric.gpus + gpus, axis=1)]
        if self.fabric.other_nodes:
            traits.append(self.fabric.gpu_type[gpus])
        if self._tiered:
            traits.append(first_alike(self.fabric.gpu_switch[gpus]))
        if self.meshed:
            traits.append(gpus - np.unique(self.island, return_index=True)[1][self.island[gpus]])
        traits = [each for each in traits if (each != each[0]).any()]
        return equal_rows(np.hstack(traits)) if traits else [np.arange(len(gpus))]

    def _port(self, gpus: Ints) -> Ints:
        nics = self.fabric.gpu_nics
        return nics[gpus, 0] if nics.shape[1] else gpus

    def _group(self, gpus: Ints, channels: int | None, servers: int) -> Group:
        island = np.unique(first_alike(self.island[gpus][None])[0], return_inverse=True)[1]
        order = np.lexsort((gpus, island))
        # Number the ports in GPU order, from 0 in each island.
        both = island[order] * len(gpus) + first_alike(self._port(gpus[order])[None])[0]
        running = np.unique(both, return_inverse=True)[1]
        port = np.empty_like(order)
        port[order] = running - running[np.searchsorted(island[order], island[order])]
        return Group(
            island,
            port,
            self._cycles(gpus, order, np.bincount(island)) if self.meshed else order[None],
            linked=self.linked,
            switched=self.switched,
            nvls=self.reduces
            and bool(self._can_reduce[self.fabric.gpu_type[gpus]].all())
            and len(np.unique(self.fabric.gpu_switch[gpus])) == island.max() + 1,
            sharp=self.fabric.sharp,
            channels=channels,
            servers=servers,
            sites=self._shape[0].of_group(self.fabric.gpu_node[gpus]),
            dimensions=self._shape[1],
        )

    def _cycles(self, gpus: Ints, order: Ints, counts: Ints) -> Ints:
        """Search each different island once; one with fewer rings than another repeats its own."""
        starts, found = np.cumsum(counts) - counts, []
        for count in np.unique(counts):
            places = starts[counts == count][:, None] + np.arange(count)
            rates = self._pair_rates(gpus[order[places]])
            for rows in equal_rows(rates.reshape(len(places), -1)):
                found.append((places[rows], mesh_cycles(rates[rows[0]])))
        cycles = np.empty((max(len(rings) for _, rings in found), len(order)), np.int64)
        for places, rings in found:
            repeated = rings[np.arange(len(cycles)) % len(rings)]
            cycles[:, places] = order[places[:, repeated]].swapaxes(0, 1)
        return cycles

    def _pair_rates(self, gpus: Ints) -> Floats:
        """(rows, n, n) scale-up rates among each row's GPUs."""
        a, b = np.broadcast_arrays(gpus[:, :, None], gpus[:, None, :])
        return np.where(a == b, 0.0, self.fabric.scale_up_rates(a.ravel(), b.ravel()).reshape(a.shape))

    def _rates(self, gpus: Ints, group: Group) -> tuple[float, float]:
        local = self.fabric.subnet(SCALE_UP).egress(gpus, self.fabric.capacity).max()
        if self.meshed:
            fullest = gpus[group.island == group.counts.argmax()]
            local = self._pair_rates(fullest[None])[0].sum(axis=1).min() or local
        if not self.linked or not local:
            local = self.fabric.node.gpu.pcie_rate
        port = (
            self.fabric.subnet(SCALE_OUT)
            .egress(self.fabric.gpu_nics[gpus], self.fabric.capacity)
            .sum(axis=1)
            .max()
        )
        return float(local), float(port or local)


def equal_rows(table: Ints | Floats) -> list[Ints]:
    """Return the row numbers of each set of a table's equal rows."""
    if (table == table[0]).all():
        return [np.arange(len(table))]
    rows = np.ascontiguousarray(table).view(f"V{table.itemsize * table.shape[1]}").ravel()
    kind = np.unique(rows, return_inverse=True)[1]
    return list(np.split(np.argsort(kind, kind="stable"), np.cumsum(np.bincount(kind))[:-1]))


def _shifted(values: Ints) -> bool:
    """Whether each row is the first plus a constant, as under a packed placement."""
    return bool((values - values[:, :1] == values[0] - values[0, 0]).all())


def first_alike(values: Ints) -> Ints:
    """Return, for each entry, the first column of its row that holds the same value."""
    order = np.argsort(values, axis=1, kind="stable")
    ordered = np.take_along_axis(values, order, axis=1)
    fresh = np.ones(values.shape, bool)
    fresh[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    run = np.maximum.accumulate(np.where(fresh, np.arange(values.shape[1]), 0), axis=1)
    first = np.empty_like(order)
    np.put_along_axis(first, order, np.take_along_axis(order, run, axis=1), axis=1)
    return first
