"""A fabric with some cables slowed or down, and what users should know of its routes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.errors import warn
from flowmodel.fabric.arrays import SCALE_OUT, SCALE_UP, Damage
from flowmodel.fabric.fabric import Fabric
from flowmodel.faults.links import LinkFault
from flowmodel.kernels.distance import FAR

_MAX_PAIRS_COMPARED = 1 << 21
_RELAYED = (
    "Traffic is relayed through the other NICs of the node, which a collective library may not do by itself."
)


def capacity_under(fabric: Fabric, faults: Sequence[LinkFault]) -> Floats:
    capacity = fabric.capacity.reshape(-1, 2).copy()
    for fault in faults:
        capacity[fault.cables] = np.minimum(capacity[fault.cables], fault.rate)
    return capacity.ravel()


def damaged(fabric: Fabric, faults: Sequence[LinkFault]) -> Fabric:
    """Return a fabric with the same vertices and links, and the capacities that the faults leave."""
    if not faults or np.array_equal(capacity := capacity_under(fabric, faults), fabric.capacity):
        return fabric
    causes = tuple((fault.key, fault.label, fault.cables) for fault in faults if not fault.rate)
    return dataclasses.replace(fabric, capacity=capacity, damage=Damage(fabric, causes))


def warn_of_detours(fabric: Fabric) -> None:
    """Warn where traffic cannot take the kind of path that the fabric was designed for."""
    if fabric.damage is None or not fabric.damage.causes:
        return
    healthy = fabric.damage.healthy
    if (
        fabric.subnet(SCALE_UP) is not healthy.subnet(SCALE_UP)
        and (fabric.gpu_domain != healthy.gpu_domain).any()
    ):
        warn("The faults split a scale-up domain, so some of its GPUs talk over PCIe or the NICs.")
    nics, before, after = np.unique(fabric.node_nics), healthy.subnet(SCALE_OUT), fabric.subnet(SCALE_OUT)
    if after is before:
        return
    nics = nics[before.island[nics] >= 0]
    # Of each island's pieces, the largest counts as the network, and the rest as cut off from it.
    was, now = before.island[nics], np.where(after.island[nics] < 0, -1 - nics, after.island[nics])
    _, piece, count = np.unique(now, return_inverse=True, return_counts=True)
    rank, largest = count[piece] * len(count) - piece, np.zeros(was.max(initial=0) + 1, np.int64)
    np.maximum.at(largest, was, rank)
    lost = (rank < largest[was]) | (now < 0)
    if lost.any():
        others = f" and {lost.sum() - 1:,} more" if lost.sum() > 1 else ""
        cut = f"The faults cut {fabric.names(nics[lost][:1])[0]}{others} off the network."
        gone = np.isin(fabric.node_nics, nics[lost])
        warn(f"{cut} {_RELAYED}" if (gone.any(axis=1) & ~gone.all(axis=1)).any() else cut)
    nics = nics[~lost]
    rows = [subnet.graph.row[subnet.gate[nics]] for subnet in (before, after)]
    ends = nics[np.unique(np.column_stack(rows), axis=0, return_index=True)[1]]  # the others are as these
    starts = ends[:: 1 + len(ends) ** 2 // _MAX_PAIRS_COMPARED]
    src, dst = np.repeat(starts, len(ends)), np.tile(ends, len(starts))
    hops = after.hops(src, dst)
    if len(longer := np.flatnonzero((hops > before.hops(src, dst)) & (hops < FAR))):
        a, b = fabric.names([src[longer[0]], dst[longer[0]]])
        warn(f"The faults leave no path of the usual length from {a} to {b}, so such traffic takes a detour.")
