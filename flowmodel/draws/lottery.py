"""The one mechanism by which runs, plans and the cost model get an expected answer.

Draw k is the answer under seed k, whatever is asked, so answers that are compared share their luck.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.chance import noted_draws
from flowmodel.collectives import CollectiveNetwork
from flowmodel.draws.stopping import MAX_DRAWS, StoppingRule, most_draws
from flowmodel.errors import InputError, UnreachableError, collected_warnings, warn
from flowmodel.fabric import SCALE_OUT, Fabric
from flowmodel.kernels.threads import ordered_map, stop_if_abandoned
from flowmodel.scenario import Scenario

T = TypeVar("T")

_WORTH_A_THREAD_S = 0.015  # a quicker run is mostly Python, in which threads only get in each other's way
_WATCHED = 8  # the first draws, whose loads on links are compared
_TRIES = 16  # draws that may all be cut in two before that is taken for certain
_KEPT_SOLVES = 2**21  # times the fabric's GPUs
_NOTABLE_ERROR = 0.02


class DrawReading(NamedTuple):
    """What the stopping rule needs to know of one draw."""

    figures: Sequence[float]  # those that must settle, starting with the time
    link_bytes: Callable[[], Floats]
    events: Callable[[], int] = int  # as in an Outcome


class Draw(NamedTuple, Generic[T]):
    """An answer under one seed."""

    seed: int
    network: CollectiveNetwork
    value: T
    warnings: list[str]


@dataclass(frozen=True)
class Sample(Generic[T]):
    """The draws behind an answer, with their times and their weights, which add up to 1."""

    draws: Sequence[Draw[T]]
    times: Floats
    weights: Floats

    @cached_property
    def time_s(self) -> float:
        return self.mean(self.times) if len(self.times) > 1 else float(self.times[0])

    def mean(self, values: Iterable[float]) -> float:
        """Return the expected value of a figure of each draw. It is exact if they all agree."""
        found = values if isinstance(values, np.ndarray) else np.fromiter(values, float)
        return float(found[0] if (found == found[0]).all() else self.weights @ found)

    @cached_property
    def typical(self) -> Draw[T]:
        """The first of the draws whose time is nearest to the mean."""
        if len(self.draws) == 1:
            return self.draws[0]
        return self.draws[int(np.abs(self.times / (self.time_s or 1.0) - 1).round(9).argmin())]

    def stand_ins(self) -> list[tuple[CollectiveNetwork, float]]:
        """Return at most two networks, with weights under which they have the mean time of all."""
        off = self.times - self.time_s
        if not off.min() < 0 < off.max():
            return [(self.typical.network, 1.0)]
        below = int(np.where(off < 0, off, -np.inf).argmax())
        above = int(np.where(off >= 0, off, np.inf).argmin())
        share = float(off[above] / (off[above] - off[below]))
        return [(self.draws[below].network, share), (self.draws[above].network, 1 - share)]


class Lottery:
    """A scenario's network under each seed. It keeps them, with their solved patterns, within a bound."""

    def __init__(self, scenario: Scenario, network: CollectiveNetwork) -> None:
        self.first, self._faults, self.expected = network, scenario.faults, scenario.expected
        self._networks: dict[int, CollectiveNetwork] = {}
        weakref.finalize(self, _release, self._networks, network)

    @property
    def has_luck(self) -> bool:
        """Whether answers are means, and the network itself can differ between draws."""
        seeded = (each.router.seeded or each.transport.seeded for each in self.first.variants())
        return self.expected and (self._faults.random or any(seeded))

    def network(self, seed: int, fabric: Fabric | None = None) -> CollectiveNetwork:
        """Return the network under a seed. `fabric` is one that was fitted to that seed's traffic."""
        first = self.first
        if seed == first.seed:
            return first
        if fabric is None and not self._faults.random:
            return first.reseeded(seed)
        fabric = first.fabric.healthy if fabric is None else fabric
        return CollectiveNetwork(fabric, first.spec, seed, first.constants, self._faults)

    def sample(
        self,
        measure: Callable[[CollectiveNetwork], T],
        read: Callable[[T], DrawReading],
        refit: Callable[[int], Fabric | None] | None = None,
    ) -> Sample[T]:
        """Measure on as many draws as the mean needs, or if the scenario has a seed, on that one.

        The typical draw's warnings are given. `refit` returns the fabric that is fitted to a seed's traffic.
        """
        if sum(each.solves + 1 for each in self._networks.values()) * self.first.fabric.gpus > _KEPT_SOLVES:
            _release(self._networks)

        def draw(seed: int) -> Draw[T] | InputError:
            stop_if_abandoned()
            try:
                with collected_warnings() as warnings:
                    if refit and drawn and (fabric := refit(seed)) is not None:
                        network = self.network(seed, fabric)
                    elif (kept := self._networks.get(seed)) is not None:
                        network = kept
                    else:
                        network = self._networks[seed] = self.network(seed)
                    return Draw(seed, network, measure(network), warnings)
            except InputError as error:
                return error

        seeds, refusals = iter(range(self.first.seed, self.first.seed + MAX_DRAWS)), list[InputError]()
        with noted_draws() as drawn:
            while isinstance(first := draw(next(seeds)), InputError):
                refusals.append(first)
                by_chance = isinstance(first, UnreachableError) and (drawn or self._faults.random)
                if not (self.expected and by_chance) or len(refusals) == _TRIES:
                    raise refusals[0]
        reading = read(first.value)
        if not (self.expected and (drawn or self.has_luck)):
            sample = Sample([first], np.array(reading.figures[:1], float), np.ones(1))
        else:
            reach = _Reach(first.network, reading, bool(drawn), self._faults.random)
            with closing(in_turn(draw, seeds, _WATCHED)) as others:
                sample = _settled(itertools.chain([first], others), read, reach, refusals)
        for message in sample.typical.warnings:
            warn(message)
        return sample


def _release(draws: dict[int, CollectiveNetwork], *others: CollectiveNetwork) -> None:
    for network in (*others, *draws.values()):
        network.release()
    draws.clear()


def in_turn(function: Callable[[int], T], seeds: Iterable[int], alone: int) -> Generator[T, None, None]:
    """Yield the function of each seed. After the first few, threads work ahead if that is worth it."""
    seeds, took = iter(seeds), 0.0
    for seed in itertools.islice(seeds, alone):
        began = time.thread_time()
        found = function(seed)
        took = time.thread_time() - began
        yield found
    yield from (ordered_map if took > _WORTH_A_THREAD_S else map)(function, seeds)


class _Reach:
    """Bounds the share of the time by which a draw that has not been seen could differ.

    A collision adds about as much time as the traffic that it moves takes on a link. So luck reaches as
    far as a link's utilization changes between draws. The first draws may coincide, at a chance that
    falls with each, and a random fault may strike a busy link however often it has missed.
    """

    def __init__(self, network: CollectiveNetwork, first: DrawReading, drawn: bool, faults: bool) -> None:
        fabric, carried = network.fabric, first.link_bytes()
        self._links = np.flatnonzero((fabric.network == SCALE_OUT) & (fabric.healthy.capacity > 0))
        self._possible = fabric.healthy.capacity[self._links] * (first.figures[0] or 1.0)
        self._first = carried[self._links] / self._possible
        chosen = np.ones(len(self._links), bool)
        if not (faults or network.transport.seeded):  # a hash has no choice where a NIC has one cable
            chosen = np.isin(self._links // 2, fabric.subnet(SCALE_OUT).core.link // 2)
        bound = min(2 * float(self._first[chosen].max(initial=0.0)), 1.0)
        gpus = int(np.count_nonzero(np.bincount(fabric.tail[carried > 0])[: fabric.gpus]))
        self.work = gpus + fabric.gpus / 16 + first.events()
        self._fabric, self._moved = fabric.healthy, bound if faults else 0.0
        self._unseen, self._coincidence = 1.0 if drawn else bound, min(max(16 / max(gpus, 1), 1 / 8), 1 / 2)

    def after(self, count: int, network: CollectiveNetwork, reading: DrawReading) -> float:
        """Return the reach once this draw, the `count`-th, has been seen."""
        if 1 < count <= _WATCHED and network.fabric.healthy is self._fabric:
            used = reading.link_bytes()[self._links] / self._possible
            change = abs(used - self._first)
            most = float(change.max(initial=0.0))
            # Each flow that moves changes four links. Where collisions are many, one more adds less.
            collisions = (np.count_nonzero(change > most / 4) / 4) ** 2 / max(len(change), 1)
            self._moved = max(self._moved, min(most, 1.0) / min(max(collisions, 1.0) ** 0.5, 4.0))
        return max(self._moved, self._unseen * self._coincidence ** (count - 1))


def _settled(
    found: Iterable[Draw[T] | InputError],
    read: Callable[[T], DrawReading],
    reach: _Reach,
    refusals: list[InputError],
) -> Sample[T]:
    rule, draws, times = StoppingRule(most_draws(reach.work)), [], []
    for draw in found:
        if isinstance(draw, InputError):
            refusals.append(draw)
            continue
        reading = read(draw.value)
        draws.append(draw)
        times.append(reading.figures[0])
        rule.add(reading.figures, reach.after(len(draws), draw.network, reading))
        if not rule.next_weight:
            break
    if refusals:
        warn(
            f"{len(refusals):,} of {len(refusals) + len(draws):,} draws cannot run, and the answer is the "
            f"mean of the others. The first: {refusals[0].message}"
        )
    if rule.error > _NOTABLE_ERROR:
        warn(
            f"After {len(draws):,} draws, the limit for a run of this size, the mean is still uncertain by "
            f"{rule.error:.0%}. For more draws, set seeds."
        )
    return Sample(draws, np.array(times, float), np.array(rule.weights) / sum(rule.weights))
