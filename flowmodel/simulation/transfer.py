"""Traffic made ready for a `Simulator`: its columns, the links that they use, and its time alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array

from flowmodel.arrays import Floats, Ints
from flowmodel.engine import completion_times
from flowmodel.errors import UnreachableError
from flowmodel.routing.scheme import Scheme
from flowmodel.simulation.network import Network

N = TypeVar("N", bound=Network)
LinkBytes = Callable[[Floats], Floats]  # from a share of each column, to the payload on each real link


class Reroutable(NamedTuple):
    """How a load-aware scheme can route the columns of some groups anew, beside other traffic.

    `route` takes the groups and a scheme, and returns their matrix for the engine and that of their payload.
    """

    route: Callable[[tuple[int, ...], Scheme], tuple[csc_array, csc_array]]
    name: str  # of the whole phase, on its network
    payload: Floats  # per column
    groups: tuple[int, ...] = ()
    moved: bool = False  # whether the columns have left the routes that they take alone

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        """Equal for the same columns, at any size."""
        return self.name, self.groups


class TransferPhase(NamedTuple):
    """Columns that run together. `alone_s` is when each ends if they have the fabric to themselves."""

    matrix: csc_array
    size: Floats
    weight: Floats
    limit: Floats
    alone_s: Floats
    longest_s: float
    group: Ints  # for each column, the part of the traffic that it is, on whatever routes
    link_bytes: LinkBytes | None = None
    reroutable: Reroutable | None = None


@dataclass(frozen=True, eq=False)
class Transfer:
    """Phases in sequence, and then a fixed delay. One transfer may be sent any number of times."""

    alone_s: float
    phases: tuple[TransferPhase, ...] = ()
    delay_s: float = 0.0
    links: int = 0  # a bit for each link that it uses
    label: str = ""  # under which a meter counts its bytes
    reroute: Callable[[Network], Transfer] | None = None
    _meets: dict[Transfer, bool] = field(default_factory=dict, init=False)

    @staticmethod
    def following(route: Callable[[N], Transfer], network: N) -> Transfer:
        """Return `route(network)`, as a transfer that follows faults onto the routes of each epoch."""
        if not network.links_vary:
            return route(network)
        routed: dict[Network, Transfer] = {}

        def reroute(other: Network) -> Transfer:
            if other not in routed:
                routed[other] = replace(route(other), reroute=reroute)  # type: ignore[arg-type]
            return routed[other]

        return reroute(network)

    def on(self, network: Network | None) -> Transfer:
        """Return the same traffic as it is routed on the network of an epoch."""
        return self if self.reroute is None or network is None else self.reroute(network)

    def if_routable(self, network: Network | None) -> Transfer:
        """Return `on(network)` for an epoch that a run may never reach: with no route, it just never ends."""
        try:
            return self.on(network)
        except UnreachableError:
            return Transfer(math.inf)

    def meets(self, other: Transfer) -> bool:
        """Tell whether the two have a link in common."""
        if other not in self._meets:
            self._meets[other] = bool(self.links & other.links)
        return self._meets[other]

    def group_seconds(self, groups: int, left: list[Floats] | None = None) -> Floats:
        """Return each phase's time alone for each of so many groups, or that of the shares that are left."""
        seconds = np.zeros((len(self.phases), groups))
        for index, phase in enumerate(self.phases):
            np.maximum.at(seconds[index], phase.group, phase.alone_s * (left[index] if left else 1.0))
        return seconds

    def row_bytes(self, rows: int) -> Floats:
        """Return the bytes that it puts on each of so many rows of the engine's matrix."""
        total = np.zeros(rows)
        for phase in self.phases:
            total[: phase.matrix.shape[0]] += phase.matrix @ phase.size
        return total


def padded(matrix: csc_array, rows: int) -> csc_array:
    """Return the matrix with empty rows below its own, to make so many."""
    if matrix.shape[0] == rows:
        return matrix
    return csc_array((matrix.data, matrix.indices, matrix.indptr), (rows, matrix.shape[1]))


def link_bits(links: Ints) -> int:
    """Return a set of links as one number, which `&` intersects at once."""
    used = np.zeros(int(links.max(initial=0)) + 1, bool)
    used[links] = True
    return int.from_bytes(np.packbits(used, bitorder="little").tobytes(), "little")


def link_numbers(bits: int) -> Ints:
    """Return the links of a set that `link_bits` made."""
    packed = np.frombuffer(bits.to_bytes(-(-bits.bit_length() // 8), "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little").view(bool))


def columns_transfer(
    matrix: csc_array,
    capacity: Floats,
    size: ArrayLike,
    weight: ArrayLike = 1.0,
    limit: ArrayLike = math.inf,
    delay_s: float = 0.0,
) -> Transfer:
    """Make a transfer of plain columns, as `completion_times` takes. With an infinite size, it never ends."""
    sizes, weights, limits = (np.full(matrix.shape[1], each, float) for each in (size, weight, limit))
    if not sizes.any():
        return Transfer(delay_s)
    if np.isinf(sizes).any():
        alone_s = np.full(len(sizes), math.inf)
    else:
        alone_s = completion_times(matrix, capacity, sizes, weight=weights, limit=limits)
    phase = TransferPhase(
        matrix, sizes, weights, limits, alone_s, float(alone_s.max()), np.arange(len(sizes))
    )
    return Transfer(phase.longest_s + delay_s, (phase,), delay_s, link_bits(matrix.indices))


def uncontended_transfer(seconds: float, link_bytes: LinkBytes) -> Transfer:
    """Make a transfer that takes so long whatever else runs, and sends its bytes at an even pace."""
    one, group = np.ones(1), np.zeros(1, np.int64)
    phase = TransferPhase(csc_array((0, 1)), one, one, one, one * seconds, seconds, group, link_bytes)
    return Transfer(seconds, (phase,))
