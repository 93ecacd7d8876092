"""Which resource holds a run up: the one of which 10% more would shorten it most.

Every run is asked, so nothing is solved again. A transfer's steady time is taken to follow its fullest
link, and the rest of its time to be latency. `flowmodel.sensitivities` runs each case in full instead.
"""

from collections.abc import Mapping

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.fabric import Fabric
from flowmodel.simulation.network import Network

RELIEF = 1.1
LATENCY = "latency"
NOTHING = "none"
TIED = 0.98  # tiers this near the fullest must be relieved with it
_LINKS_AT_ONCE = 2**17
_CLEARLY = 1.001  # by which a later resource must beat an earlier, simpler one
_TOGETHER = 1.1  # by which several tiers must beat the best of them alone, to be named together


def link_resources(fabric: Fabric) -> dict[str, list[int]]:
    """The tiers behind each resource. A faster NIC brings its PCIe link along, as `nic_rate` does."""
    tiers = {name: [index] for index, name in enumerate(fabric.tier_names)}
    if "nic" in tiers:
        tiers["nic"] = tiers.pop("nic") + tiers.get("pcie", [])
    return tiers


def over_tiers(combine: np.ufunc, fabric: Fabric, by_link: Floats) -> Floats:
    """Return each tier's sum or maximum of its links' values. A tier's links come in long runs."""
    found, first = np.zeros(len(fabric.tier_names)), fabric.tier_runs
    if len(by_link):
        combine.at(found, fabric.tier[first], combine.reduceat(by_link, first))
    return found


def tier_fullness(network: Network, link_bytes: Floats) -> Floats:
    """Return, for each tier, the busy time of its fullest link over that of the fullest of all."""
    fabric, fullest = network.fabric, np.zeros(len(network.fabric.tier_names))
    for low in range(0, len(link_bytes), _LINKS_AT_ONCE):
        own = slice(low, low + _LINKS_AT_ONCE)
        carried, capacity = link_bytes[own], network.capacity[own]
        if carried.any():
            with np.errstate(divide="ignore", invalid="ignore"):
                busy_s = carried / capacity
            busy_s[capacity == 0] = 0.0
            runs = fabric.tier_runs[slice(*np.searchsorted(fabric.tier_runs, (low + 1, own.stop)))]
            first = np.append(low, runs)
            np.maximum.at(fullest, fabric.tier[first], np.maximum.reduceat(busy_s, first - low))
    return fullest / (fullest.max(initial=0.0) or 1.0)


def steady_savings(fabric: Fabric, fullness: Floats) -> dict[str, Floats]:
    """For each resource, the share of steady time that it saves on each row of `tier_fullness`.

    Tiers that are equally full count also as one resource, such as `nic + leaf_spine`.
    """
    resources = link_resources(fabric)
    singles = list(resources.items())
    for row in np.unique(fullness >= TIED, axis=0):
        tied = set(np.flatnonzero(row).tolist())
        if not any(tied <= set(tiers) for _, tiers in singles):
            names = [name for index, name in enumerate(fabric.tier_names) if index in tied]
            names = [name for name in names if name != "pcie" or "nic" not in names]
            resources[" + ".join(names)] = [tier for name in names for tier in resources[name]]
    savings = {}
    for name, tiers in resources.items():
        relieved = fullness.copy()
        relieved[:, tiers] /= RELIEF
        if (saved := fullness.max(axis=1, initial=0.0) - relieved.max(axis=1, initial=0.0)).any():
            savings[name] = saved
    return savings


def worth_naming(gains: Mapping[str, float]) -> dict[str, float]:
    """Without the sets of tiers of which one alone saves nearly as much: the others are not worth buying."""
    return {
        name: gain
        for name, gain in gains.items()
        if " + " not in name or gain > _TOGETHER * max(gains.get(one, 0.0) for one in name.split(" + "))
    }


def greatest(gains: Mapping[str, float]) -> str:
    """Name the resource whose relief saves most. Of those that tie, the first wins."""
    best, most = NOTHING, 0.0
    for name, gain in worth_naming(gains).items():
        if gain > most * _CLEARLY:
            best, most = name, gain
    return best


def transfer_bottleneck(network: Network, link_bytes: Floats, steady_s: float, latency_s: float) -> str:
    """Name what holds up a transfer that spends so long on its links and so long on latency."""
    savings = steady_savings(network.fabric, tier_fullness(network, link_bytes)[None])
    gains = {name: steady_s * float(saved[0]) for name, saved in savings.items()}
    return greatest(gains | {LATENCY: latency_s * (1 - 1 / RELIEF)})
