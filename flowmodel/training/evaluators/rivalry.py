"""Which of a step's communications can meet on a link, and the most that this can cost each of them."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from flowmodel.arrays import Bools, Floats
from flowmodel.collectives import CollectiveNetwork
from flowmodel.fabric import SCALE_UP
from flowmodel.kernels import schedule as walker
from flowmodel.memo import Memo
from flowmodel.simulation.pruning import column_max
from flowmodel.training.evaluators.quick import any_overlap
from flowmodel.training.evaluators.shared_links import ExchangeKind, SharedLinks
from flowmodel.training.task_graph import TaskGraph

MAX_SPANS = 2_000_000  # of exchanges that can meet, for their times to be compared
_KEPT_ENTRIES = 4_000_000  # of a network's matrices
_ROUNDING = 1 + 1e-9


class _Weighed(Protocol):
    entries: int


T = TypeVar("T", bound=_Weighed)


def _entries(kept: _Weighed) -> int:
    return 5000 + kept.entries


def blocking_streams(graph: TaskGraph) -> Bools:
    """Return, for each stream, whether a stage always waits for its exchanges before doing anything else."""

    def find() -> Bools:
        table, blocking = graph.table, np.ones(walker.STREAMS, bool)
        op, lane = table.op[graph.code], table.lane[graph.code]
        holds = (op == walker.START) | ((op == walker.WAIT) & (table.operand[graph.code] == 0))
        followed = np.append(holds[1:] & (lane[1:] == lane[:-1]), False)
        followed[graph.bounds[1:] - 1] = False
        blocking[lane[(op == walker.START) & ~followed[: len(op)]]] = False
        blocking[walker.PP] &= not (graph.sends and graph.sends_overlap)
        return blocking

    return graph.structure.kept("blocking", find)


class Rivalry:
    """The meetings that one step's communications can have.

    `kind` gives each exchange's place in the `links`, and `sizes` its bytes. Those that needed no look have
    no bytes. `meets` tells, by exchange and stage, whether each can meet another communication.
    """

    def __init__(self, graph: TaskGraph, network: CollectiveNetwork) -> None:
        self.graph, self.network, self.counts = graph, network, graph.exchange_counts()
        self._shared = network.kept(Rivalry, lambda: Memo[Any](_KEPT_ENTRIES, _entries))
        self._blocking, self._kinds = blocking_streams(graph), dict[int, ExchangeKind]()
        self.sizes, self.kind = np.zeros(len(self.counts)), np.zeros(len(self.counts), np.int64)
        started = self.counts.max(axis=1).tolist()
        sent = [number for number, (_, size) in enumerate(graph.exchanges) if started[number] and size]
        sent = sent if graph.stages > 1 or self._overlap(sent) else []
        inside = [number for number in sent if graph.exchanges[number].pattern.typical]
        self._look_at(number for number in sent if number not in inside)
        if inside and (self._overlap(inside) or any(map(self._uses_scale_up, self.links.kinds))):
            self._look_at(inside)
        self.meets: Bools = (self.counts > 0) & (self.sizes > 0)[:, None]
        if self._kinds:
            self.meets &= self.links.meets[self.kind]

    def kept(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return what depends only on the key and the network, for other steps too unless it is large."""
        found: T = (self._own if self.links.entries > _KEPT_ENTRIES else self._shared).get(key, find)
        return found

    @cached_property
    def alone_s(self) -> Floats:
        """The graph's durations."""
        return self.graph.durations()

    @cached_property
    def worst_s(self) -> Floats:
        """Upper bounds on the durations, under max-min sharing in one class of traffic."""
        if not self.meets.any():
            return self.alone_s
        delay_s = np.maximum(self.alone_s - self._scaled(self.links.alone_s), 0.0)
        return np.maximum(self.alone_s, self.meets * (delay_s + self._scaled(self.links.worst_s)))

    @cached_property
    def busiest_link_s(self) -> float:
        """The seconds for which a step keeps its busiest link full."""
        sent = np.zeros((len(self.links.kinds), self.graph.stages))
        np.add.at(sent, self.kind, self.sizes[:, None] * self.counts)
        return self.links.busiest_link_s(sent)

    def work(self) -> Floats:
        """Return, for each exchange, the entries that simulating its meetings would put in the engine."""
        return np.asarray((self.counts * self.meets).sum(axis=1) * self.links.entries_a_stage[self.kind])

    def keep_apart(self, pace: Floats) -> bool:
        """Tell whether no two that can meet are ever under way at once, if each takes its time alone.

        Then none is ever held up, and so each does take that time.
        """
        starts, footprints = self.counts * self.meets, self.links.footprints
        out_of_step = self._scaled(self.links.alone_s) > self.alone_s * _ROUNDING
        if starts.sum() > MAX_SPANS or (self.meets & out_of_step).any():
            return False
        watched = np.where(self.meets, footprints.number[self.kind], -1)
        return not any_overlap(self.graph, pace, self.alone_s, watched, footprints.shared)

    @cached_property
    def _own(self) -> Memo[Any]:
        return Memo(1)

    def _scaled(self, a_byte: Floats) -> Floats:
        scaled: Floats = self.sizes[:, None] * a_byte[self.kind]
        return scaled

    def _overlap(self, exchanges: list[int]) -> bool:
        streams = {self.graph.exchanges[number].pattern.stream for number in exchanges}
        return len(streams) > 1 and not all(self._blocking[stream] for stream in streams)

    def _uses_scale_up(self, kind: ExchangeKind) -> bool:
        def find() -> bool:
            scale_up = (self.network.fabric.network == SCALE_UP).astype(float)
            phases = self.links.phases[self.links.kinds.index(kind)]
            return any(column_max(phase.matrix, scale_up, 1.0).any() for phase in phases)

        return kind.solved.kept("uses scale-up", find)

    def _look_at(self, exchanges: Iterable[int]) -> None:
        for number in exchanges:
            exchange = self.graph.exchanges[number]
            cost, pattern = exchange.cost(), exchange.pattern
            self._kinds[number] = ExchangeKind(pattern.stream, pattern.stages, cost.solved)
            self.sizes[number] = exchange.size * cost.share
        kinds = tuple(sorted(dict.fromkeys(self._kinds.values()), key=lambda kind: kind.stream))
        for number, kind in self._kinds.items():
            self.kind[number] = kinds.index(kind)
        stages, blocking = self.graph.stages, self._blocking
        find = partial(SharedLinks, kinds, stages, blocking, self.network.capacity)
        key = kinds, stages, *(bool(blocking[kind.stream]) for kind in kinds)
        self.links: SharedLinks = self._shared.get(key, find)
