"""The task graph of one step, which both evaluators read.

A pipeline stage stands for all of its GPUs, which run the same tasks. Its work is a sequence of routines:
an opening, one for each pass in the schedule's order, and the closing ones. A routine is stored once,
however many micro-batches and stages run it. kernels/schedule.py defines what the tasks mean.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives import CollectiveNetwork, Communication, Cost
from flowmodel.collectives.calls import CommCall
from flowmodel.kernels import schedule as walker
from flowmodel.kernels.dtypes import I32, I64
from flowmodel.memo import Memo
from flowmodel.training.parallel.schedules import Order

if TYPE_CHECKING:
    Routine: TypeAlias = array[int]
else:
    Routine = array

# Results name these streams only for a job that uses them.
OPTIONAL_DIMENSIONS = {"offload": walker.OFFLOAD, "sync": walker.SYNC}
DIMENSIONS = {"tp": walker.TP, "cp": walker.CP, "ep": walker.EP, "pp": walker.PP, "dp": walker.DP}
DIMENSIONS |= OPTIONAL_DIMENSIONS
PARTS = {
    "compute": walker.HOST,
    **DIMENSIONS,
    "slowdown": walker.SLOWDOWN,
    "bubble": walker.BUBBLE,
    "optimizer": walker.OPTIMIZER,
}
_KEPT_SECONDS = 1024  # of one pattern, over its sizes and stages
_KEPT_COSTS = 8
_KEPT_STRUCTURES, _KEPT_OF_A_STRUCTURE = 64, 16
_SHARED_STRUCTURE = 2**15  # the most passes and tasks of one that is kept for other graphs
_BLANK = -1  # in place of an op

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class CommPattern:
    """A communication of any size among sibling groups, which are split evenly over the first `stages`."""

    name: str
    stream: int
    network: CollectiveNetwork
    call: CommCall  # of all the groups at once; planned only if they ever talk
    stages: int
    sent: Floats  # per stage: bytes that its GPUs send for each byte of size
    typical: "CommPattern | None" = None  # one group that takes as long as each of these, if there is one
    delivered: "CommPattern | None" = (
        None  # the same sends until they arrive, if their senders are free sooner
    )
    _planned: Memo[Communication] = field(default_factory=lambda: Memo(1), init=False)  # with its warnings
    _costs: Memo[Cost] = field(default_factory=lambda: Memo(_KEPT_COSTS), init=False)
    _seconds: Memo[Floats] = field(default_factory=lambda: Memo(_KEPT_SECONDS, len), init=False)

    @property
    def communication(self) -> Communication:
        return self._planned.get(None, self._plan)

    def _plan(self) -> Communication:
        return self.call.plan(self.network).apart(self.stages)

    def moved(self, network: CollectiveNetwork) -> "CommPattern":
        """Return the same groups on another network with the same GPUs."""
        if network is self.network:
            return self
        twins = network.kept(CommPattern, WeakKeyDictionary[CommPattern, CommPattern])
        if (twin := twins.get(self)) is None:
            twin = twins[self] = replace(
                self,
                network=network,
                typical=self.typical if network.origin is self.network else None,
                delivered=self.delivered and self.delivered.moved(network),
            )
        return twin

    def on(self, network: CollectiveNetwork) -> Communication:
        """Return their communication there."""
        return self.moved(network).communication

    def seconds(self, size: float, network: CollectiveNetwork | None = None) -> Floats:
        """Return the time of each stage's slowest group among its others, on an epoch's network."""
        if network is not None and network is not self.network:
            return self.moved(network).seconds(size)
        return self._seconds.get(size, lambda: self._solve(size))

    def cost(self, size: float) -> Cost:
        return self._costs.get(size, lambda: self.communication.cost(size))

    def is_seeded(self, size: float) -> bool:
        """Tell whether another seed could change its routes at a size."""
        return self.typical is None and self.cost(size).solved.seeded

    def least_seconds(self, size: float) -> Floats:
        """Return the same at the best moment, if faults come and go."""
        return reduce(np.minimum, (self.seconds(size, network) for network in self.network.variants()))

    def _solve(self, size: float) -> Floats:
        if self.typical is None:
            return np.array(self.communication.slowest(size, self.stages))
        return self.typical.seconds(size).repeat(self.stages)

    def by_stage(self, seconds: Floats) -> Floats:
        slowest: Floats = seconds.reshape(self.stages, -1).max(axis=1)
        return slowest


class Exchange(NamedTuple):
    """A communication pattern at one size in bytes."""

    pattern: CommPattern
    size: float

    def cost(self) -> Cost:
        return self.pattern.cost(self.size)


class Task(NamedTuple):
    """One instruction of a stage: compute, start an exchange, or wait. See `kernels.schedule.Program`."""

    op: int
    lane: int
    operand: int
    seconds: float
    name: str


class Span(NamedTuple):
    """A task as it ran. Outside the pipeline's passes, `chunk`, `micro_batch` and `phase` are -1."""

    stage: int
    task: Task
    phase: int
    chunk: int
    micro_batch: int
    start_s: float
    end_s: float


class TaskTable(NamedTuple):
    """Tasks by field. `depth` is how many of a stream's latest exchanges a wait may look back over."""

    op: I64
    lane: I64
    operand: I64
    seconds: Floats
    depth: int

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> "TaskTable":
        *fields, seconds, _ = zip(*tasks, strict=True)
        op, lane, operand = (np.fromiter(field, np.int64, len(tasks)) for field in fields)
        depth = 1 + int(operand[op == walker.WAIT].max(initial=0))
        return cls(op, lane, operand, np.fromiter(seconds, float, len(tasks)), depth)


def chain(routines: Iterable[Routine | bytes] = ()) -> Routine:
    """Join routines into one that runs them in turn."""
    return array("i", b"".join(routines))


class Tasks:
    """Collects a graph's tasks. Each method gives a routine, and routines are joined by + and *."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.exchanges: dict[Exchange, int] = {}
        self._routines: dict[bytes, int] = {b"": 0}
        self._kept: dict[tuple[int, int] | tuple[CommPattern, float], Routine] = {}

    def copy(self) -> "Tasks":
        """One that goes on from these tasks, so that their routines hold in it too."""
        other = Tasks()
        other.tasks, other.exchanges = self.tasks.copy(), self.exchanges.copy()
        other._routines, other._kept = self._routines.copy(), self._kept.copy()
        return other

    def _add(self, task: Task) -> Routine:
        self.tasks.append(task)
        return array("i", (len(self.tasks) - 1,))

    def blank(self) -> Routine:
        """A task of an outline, which stands for a routine that is written later."""
        return self._add(Task(_BLANK, 0, 0, 0.0, ""))

    def compute(self, name: str, seconds: float, part: int = walker.HOST) -> Routine:
        return self._add(Task(walker.COMPUTE, part, 0, seconds, name)) if seconds else array("i")

    def exchange(self, pattern: CommPattern, size: float) -> int:
        return self.exchanges.setdefault(Exchange(pattern, size), len(self.exchanges))

    def start(self, pattern: CommPattern | None, size: float) -> Routine:
        """Queue an exchange. Groups of one GPU have no pattern, and exchange nothing."""
        if pattern is None or not size:
            return array("i")
        if (kept := self._kept.get((pattern, size))) is None:
            task = Task(walker.START, pattern.stream, self.exchange(pattern, size), 0.0, pattern.name)
            kept = self._kept[pattern, size] = self._add(task)
        return kept[:]

    def wait(self, stream: int, running: int = 0) -> Routine:
        """Wait for a stream's exchanges, but for the latest `running` of them."""
        if (kept := self._kept.get((stream, running))) is None:
            kept = self._kept[stream, running] = self._add(Task(walker.WAIT, stream, running, 0.0, "wait"))
        return kept[:]

    def beside(self, pattern: CommPattern | None, size: float, work: Routine) -> Routine:
        """An exchange and some work at once, until both have ended."""
        if pattern is None:
            return work
        return self.start(pattern, size) + work + self.wait(pattern.stream)

    def blocking(self, pattern: CommPattern | None, size: float) -> Routine:
        return self.beside(pattern, size, array("i"))

    def issued_in(self, seconds: float, work: Routine) -> Routine:
        """Work that cannot end before the host has spent `seconds` on issuing it."""
        if not seconds:
            return work
        return self.timer("issue", seconds, walker.HOST) + work + self.wait(walker.HOST)

    def timer(self, name: str, seconds: float, stream: int) -> Routine:
        """Keep a stream busy for a time, with work that uses neither the GPU nor a link."""
        return self._add(Task(walker.START, stream, -1, seconds, name))

    def number(self, routine: Routine) -> int:
        """The routine's number in the graph. The empty one is 0."""
        return self._routines.setdefault(routine.tobytes(), len(self._routines))

    def routines(self) -> tuple[tuple[int, ...], ...]:
        """The routines that have numbers, in that order."""
        return tuple(tuple(array("i", each)) for each in self._routines)

    def code(self) -> tuple[I32, I64]:
        """The numbered routines end to end, and their bounds."""
        code = np.frombuffer(b"".join(self._routines), np.intc)
        return code, np.array([0, *accumulate(map(len, self._routines))]) // code.itemsize


class Structure:
    """Keeps what follows from a graph's routines and order, whatever its times, sizes and network."""

    def __init__(self, order: Order) -> None:
        self._order = order  # held, so that its identity lasts
        self._kept: Memo[Any] = Memo(_KEPT_OF_A_STRUCTURE)

    def kept(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return something that depends only on the structure and the key. The latest few are kept."""
        found: T = self._kept.get(key, find)
        return found


_structures: Memo[Structure] = Memo(_KEPT_STRUCTURES)


@dataclass(frozen=True)
class TaskGraph:
    """The tasks of one step, and the order in which each stage runs them.

    Routines appear by number. `sends` are the exchanges to the next stage and to the previous.
    """

    tasks: tuple[Task, ...]
    exchanges: tuple[Exchange, ...]
    code: I32
    bounds: I64
    order: Order
    routine: I64  # (stages, the order's variants)
    opening: I64  # (stages,)
    closing: I64  # (rows, stages); the stages wait for each other after each row
    closing_parts: tuple[int, ...]  # where those waits are booked
    sends: tuple[int, ...]
    sends_overlap: bool
    slowdown: Floats  # per stream
    priority: tuple[int, ...]  # per stream
    reconfiguration_s: float  # of circuit switches, once a step

    @property
    def stages(self) -> int:
        return len(self.opening)

    @cached_property
    def flight_s(self) -> Floats:
        """(2, stages): for how long each of the `sends` is still on its way after it has ended."""
        seconds = np.zeros((2, self.stages))
        for row, number in enumerate(self.sends):
            pattern = self.exchanges[number].pattern
            if pattern.delivered:
                seconds[row] = pattern.delivered.seconds(1.0) - pattern.seconds(1.0)
        return seconds

    @property
    def unused_dimensions(self) -> set[str]:
        """The optional dimensions in which nothing is exchanged."""
        used = {pattern.stream for pattern, _ in self.exchanges}
        return {name for name, stream in OPTIONAL_DIMENSIONS.items() if stream not in used}

    @cached_property
    def table(self) -> TaskTable:
        return TaskTable.of(self.tasks)

    @cached_property
    def structure(self) -> Structure:
        """What stands for this graph's routines and order. Graphs that agree in those mostly share one."""
        if self.order.variant.size + len(self.code) > _SHARED_STRUCTURE:
            return Structure(self.order)
        arrays = self.code, self.bounds, *self.table[:3], self.routine, self.opening, self.closing
        streams = tuple(pattern.stream for pattern, _ in self.exchanges)
        rest = id(self.order), self.closing_parts, self.sends, self.sends_overlap, streams
        return _structures.get((*(each.tobytes() for each in arrays), *rest), lambda: Structure(self.order))

    def durations(self, network: CollectiveNetwork | None = None) -> Floats:
        """(exchanges, stages): the time of each, when that stage's groups have the fabric to themselves."""
        seconds = np.zeros((len(self.exchanges), self.stages))
        for row, (pattern, size) in enumerate(self.exchanges):
            seconds[row, : pattern.stages] = pattern.seconds(size, network)
        return seconds

    def on(self, network: CollectiveNetwork) -> "TaskGraph":
        """Return the same step on another network with the same GPUs.

        If that is only another draw, the exchanges that no seed can change stay as they are.
        """
        origin = None if network.varies else network.origin
        exchanges = (
            each
            if each.pattern.network is origin and not each.pattern.is_seeded(each.size)
            else Exchange(each.pattern.moved(network), each.size)
            for each in self.exchanges
        )
        return self._with(exchanges=tuple(exchanges))

    def with_seconds(self, seconds: Floats) -> "TaskGraph":
        """Return the same step, for the compiled walk alone, with other seconds for its tasks."""
        return self._with(table=self.table._replace(seconds=seconds))

    def _with(self, **changes: object) -> "TaskGraph":
        """A copy that keeps what has been worked out of the tasks."""
        other = replace(self)
        vars(other).update({"table": self.table, "structure": self.structure, **changes})
        return other

    def exchange_counts(self) -> Floats:
        """(exchanges, stages): how often each is started in a step."""
        return self.structure.kept("counts", self._counts)

    def _counts(self) -> Floats:
        order, stage = self.order, np.arange(self.stages)
        runs = np.zeros((len(self.bounds) - 1, self.stages))
        np.add.at(runs, (np.vstack([self.opening, self.closing]), stage), 1)
        variants = [np.bincount(row, minlength=self.routine.shape[1]) for row in order.variant]
        np.add.at(runs, (self.routine, stage[:, None]), variants)
        started = np.where(self.table.op == walker.START, self.table.operand, -1)[self.code]
        routine = np.repeat(np.arange(len(runs)), np.diff(self.bounds))
        starts = np.zeros((len(self.exchanges), len(runs)))
        np.add.at(starts, (started[started >= 0], routine[started >= 0]), 1)
        counts = starts @ runs
        for send, exchange in enumerate(self.sends):
            counts[exchange] += (order.send == send).sum(axis=1)
        counts.flags.writeable = False
        return counts

    def calls(self) -> list[tuple[CommCall, float]]:
        """Each pattern's call, with the bytes that all of its GPUs send in a step."""
        sent: defaultdict[CommPattern, float] = defaultdict(float)
        for (pattern, size), counts in zip(self.exchanges, self.exchange_counts(), strict=True):
            sent[pattern] += size * float(counts[: pattern.stages] @ pattern.sent)
        return [(pattern.call, size) for pattern, size in sent.items()]


class Timing(NamedTuple):
    """What an evaluator finds. Each stage's row of `spent` adds up to `time_s`, less any reconfiguration."""

    time_s: float
    spent: Floats  # (stages, parts)
    rerouted: bool = False  # whether load-aware routing moved its communications as they met
    mean_s: Floats | None = None  # if it was simulated: as `TaskGraph.durations`, their means in the step
    worst_s: Floats | None = None  # and if it contended: upper bounds on them
    in_lockstep: bool = False  # whether it was simulated with each stage's columns joined
