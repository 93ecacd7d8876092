"""Which of their switches' and NICs' ports the cables take."""

from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.errors import InputError
from flowmodel.fabric.arrays import NIC, SCALE_OUT, FabricArrays
from flowmodel.fabric.inventory import port_share

_LINKS_AT_ONCE = 2**17
_NIC_PORTS = 2  # the most that a card has. A NIC with more cables splits one port into lanes


class Plugs(NamedTuple):
    """For each of some links, the port at its tail."""

    rate: Floats
    share: Floats  # how much of one it takes


def _port_rates(arrays: FabricArrays) -> Floats:
    """For each vertex: the rate of its ports if it is a switch of a known model, or else 0."""
    port_rate = np.zeros(len(arrays.forwards))
    for chassis in arrays.inventory.chassis:
        port_rate[chassis.vertices] = chassis.port_rate
    return port_rate


def _plugs(rate: Floats, own: Floats) -> Plugs:
    other = np.flatnonzero((rate > 0) & (rate != own))
    share = np.ones(len(rate))
    if len(other):
        split, port = own[other], rate[other]
        alike = split.min() == split.max() and port.min() == port.max()
        share[other] = port_share(split[0], port[0]) if alike else port_share(split, port)
    return Plugs(np.where(rate > 0, rate, own), share)


def plugs(arrays: FabricArrays, links: Ints) -> Plugs:
    """Return the rate of the port at each link's tail, and the share of that port which the link takes."""
    port_rate, tail = _port_rates(arrays), arrays.tail[links]
    if (arrays.kind[tail] == NIC).any():
        cables = np.bincount(arrays.tail[arrays.network == SCALE_OUT], minlength=len(port_rate))
        port_rate[(arrays.kind == NIC) & ~arrays.forwards & (cables > _NIC_PORTS)] = arrays.node.nic_rate
    return _plugs(port_rate[tail], arrays.inventory.rate[links >> 1])


def used_ports(arrays: FabricArrays) -> list[Ints]:
    """Return, for each model of switch in the inventory, the ports in use on each of its switches."""
    port_rate, used = _port_rates(arrays), np.zeros(len(arrays.forwards))
    equipped = port_rate > 0
    for low in range(0, len(arrays.tail), _LINKS_AT_ONCE):
        links = low + np.flatnonzero(equipped.take(arrays.tail[low : low + _LINKS_AT_ONCE]))
        tail = arrays.tail[links]
        np.add.at(used, tail, _plugs(port_rate[tail], arrays.inventory.rate[links >> 1]).share)
    return [np.ceil(used[chassis.vertices]).astype(np.int64) for chassis in arrays.inventory.chassis]


def check_ports(arrays: FabricArrays) -> None:
    """Raise an error if a switch has more cables than ports."""
    for chassis, used in zip(arrays.inventory.chassis, used_ports(arrays), strict=True):
        if used.max(initial=0) > (ports := chassis.ports // chassis.slices):
            name = arrays.names(chassis.vertices[[used.argmax()]])[0]
            raise InputError(
                f"{name} needs {used.max()} ports and has {ports}. Use larger switches or fewer cables.",
                "fabric",
            )
