"""How time and memory grow with the fabric, under each routing scheme that takes a Clos of any size."""

import resource
import tracemalloc
from collections.abc import Iterator

import numpy as np

from benchmarks.measure import Row
from benchmarks.table import figure
from flowmodel.collectives import CollectiveNetwork
from flowmodel.topologies import clos
from flowmodel.transport import NetworkSpec

TITLE = "Building, routing and solving a send from every GPU"
ORDER = 16
SIZES = 1_024, 10_240, 102_400, 1_024_000  # GPUs
SCHEMES = (
    *("ecmp", "wcmp", "polarized", "destination", "pinned", "flowlet", "disjoint", "ethereal"),
    *("spray", "weighted", "adaptive", "k_shortest"),
)
UNDER_A_MILLION = ("ethereal", "k_shortest")  # whose many paths a flow would take about 7 GB there


def _shift(gpus: int, routing: str) -> float:
    """Every GPU sends to its peer two pods on, as a pipeline's stages do. The least fabric has small pods."""
    leaves = min(64, gpus // 128)
    fabric = clos(
        nodes=gpus // 8, nodes_per_leaf=32, rails=True, leaves_per_pod=leaves, core_oversubscription=2
    )
    network, src = CollectiveNetwork(fabric, NetworkSpec(routing=routing)), np.arange(gpus)
    return network.plan_sends(src, (src + min(4096, gpus // 2)) % gpus).time(1e8)


def _used(gpus: int, routing: str) -> tuple[float, float, int]:
    """The CPU seconds, those of them outside the operating system, and the most bytes held.

    numpy reports its arrays to tracemalloc, which leaves out the interpreter's own memory.
    """
    tracemalloc.start()
    try:
        before = resource.getrusage(resource.RUSAGE_SELF)
        _shift(gpus, routing)
        after = resource.getrusage(resource.RUSAGE_SELF)
        own, system = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
        return own + system, own, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def rows() -> Iterator[Row]:
    growths = []
    for routing in SCHEMES:
        _shift(SIZES[1], routing)  # loads the kernels
        sizes = SIZES[:-1] if routing in UNDER_A_MILLION else SIZES
        tries = {gpus: 1 if gpus == SIZES[-1] else 3 for gpus in sizes}
        measured = np.array(
            [min(_used(gpus, routing) for _ in range(count)) for gpus, count in tries.items()]
        )
        slower, own, larger = (measured[1:] / np.maximum(measured[:-1], 1e-3)).max(axis=0)
        growths.append(larger)
        note = f"{figure(measured[-1, 0], 's')}, {figure(measured[-1, 2], 'B')} for {sizes[-1]:,}"
        note += f"; user time {figure(own, 'x')}"
        yield Row(f"CPU time for ten times the GPUs, {routing}", slower, "x", most=12, note=note)
    yield Row("Memory for ten times the GPUs, the worst of these", max(growths), "x", most=12)
