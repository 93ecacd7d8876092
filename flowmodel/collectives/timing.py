"""From a solved pattern to seconds, for any size.

    steady = size x (up^q + out^q)^(1/q)              up, out: seconds per byte inside and between islands
    chain  = steps + fill x size / (size + half_size)  messages in a row, as their chunks fill
    time   = launch + (chain^p + steady^p)^(1/p) + sqrt(ramp x size x up) + min(queue, steady)
    Without the queue, that is at least launch + max(longest_link + steady, longest_way).

With p = 1, latency and transfer add. A ring hides one behind the other (p > 1), and a tree must also fill
its pipeline (p < 1). The ramp is the slow approach to the full rate that every measured curve shows. Each
term rises with size, so time never falls. The functions take floats and arrays alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.fabric import HOST, SCALE_OUT, SCALE_UP

P2P_PART_BYTES = 2**24  # a send takes more channels only when each would carry more than this


class LibraryCosts(NamedTuple):
    """What the library adds to one algorithm and protocol. The defaults add nothing."""

    inflation: Any = 1.0  # wire bytes for each byte of payload
    launch: Any = 0.0
    least: Any = 0.0  # seconds that the host takes for the call
    steps: Any = 0.0  # seconds of the longest chain of messages, less their time on links
    link_share: Any = 0.0  # 1 if that time counts
    fill: Any = 0.0
    half_size: Any = 1.0
    scale_up_cost: Any = 1.0  # 1 / efficiency
    host_cost: Any = 1.0
    scale_out_cost: Any = 1.0
    softness: Any = 0.0  # 1 / q; at 0 the slower network alone counts
    kernel_cost: Any = 0.0  # the least seconds per byte that the channels allow
    overlap: Any = 1.0  # p
    ramp: Any = 0.0
    part_share: Any = 0.0  # of the size, that one channel of a send carries
    part_cost: Any = 0.0  # its seconds per byte


IDLE = LibraryCosts(inflation=0.0)


class TimeModel(NamedTuple):
    """A group's time as a function of size."""

    launch: Any
    least: Any
    chain: Any
    fill: Any
    half_size: Any
    per_byte: Any
    overlap: Any
    ramp: Any
    queue: Any
    part_share: Any
    part_cost: Any
    longest_link: Any
    longest_way: Any

    def seconds(
        self, size: Any, larger: Callable[..., Any] = np.maximum, smaller: Callable[..., Any] = np.minimum
    ) -> Any:
        launch, least, chain, fill, half_size, per_byte, p, ramp, queue, part_share, part_cost, link, way = (
            self
        )
        chain = chain + fill * size / (size + half_size)
        steady = size * per_byte
        transfer = (chain**p + steady**p) ** (1 / p) + (size * ramp) ** 0.5
        transfer = larger(transfer, larger(link + steady, way)) + smaller(queue, steady)
        narrow = chain + smaller(size * part_share, P2P_PART_BYTES) * part_cost
        return (size > 0) * larger(launch + larger(transfer, narrow), least)


def link_seconds(terms: LibraryCosts, busy: Floats) -> tuple[Floats, Floats]:
    """Return each group's steady seconds for a byte on all its links, and on the scale-up ones alone."""
    up = busy[:, SCALE_UP] * terms.scale_up_cost * terms.inflation
    out = (
        np.maximum(busy[:, SCALE_OUT] * terms.scale_out_cost, busy[:, HOST] * terms.host_cost)
        * terms.inflation
    )
    slower, faster = np.maximum(up, out), np.minimum(up, out)
    ratio = faster / np.maximum(slower, 1e-300)
    links = slower * (1 + ratio ** (1 / np.maximum(terms.softness, 1e-9))) ** terms.softness
    return links.sum(axis=0), up.sum(axis=0)


def time_model(terms: LibraryCosts, busy: Floats, link_latency: Floats, queue: Floats) -> TimeModel:
    """Combine the library's costs with the arrays of a `Solution` into each group's time by size."""
    links, up = link_seconds(terms, busy)
    return TimeModel(
        terms.launch,
        terms.least,
        terms.steps + terms.link_share * link_latency[0],
        terms.fill,
        terms.half_size,
        np.maximum(links, terms.kernel_cost),
        terms.overlap,
        terms.ramp * up,
        queue,
        terms.part_share,
        terms.part_cost,
        terms.link_share * link_latency[1],
        terms.link_share * link_latency[2],
    )


def undominated(table: Floats) -> list[TimeModel]:
    """Of a table with a time model in each row, return those that can be the slowest at some size."""
    rising = [
        TimeModel._fields.index(name)
        for name in ("chain", "per_byte", "ramp", "queue", "longest_link", "longest_way")
    ]
    kept = []
    while len(table):
        top = table[table[:, rising[1]].argmax()]
        kept.append(TimeModel(*top.tolist()))
        covered = table == top
        covered[:, rising] = table[:, rising] <= top[rising] * (1 + 1e-13)
        table = table[~covered.all(axis=1)]
    return kept
