"""A job's steps beside its own storage traffic, with all of it in one simulator."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.errors import InputError
from flowmodel.faults.epochs import Epoch
from flowmodel.operations.io_contention import IoContention
from flowmodel.simulation.active import ActiveTransfer, Callback
from flowmodel.simulation.lockstep import as_one_column
from flowmodel.simulation.simulator import Simulator
from flowmodel.simulation.symmetry import reduce_by_symmetry
from flowmodel.simulation.transfer import Transfer
from flowmodel.storage.rows import StoreRows
from flowmodel.storage.timing import mean_seconds
from flowmodel.training.evaluators import auto
from flowmodel.training.evaluators.executor import StepExecutor
from flowmodel.training.evaluators.full import is_reducible
from flowmodel.training.evaluators.transfers import (
    StageTransfers,
    engine_entries,
    links_of,
    stage_transfers,
    timers_where_private,
)
from flowmodel.training.step import Step

SAMPLED_STEPS = 3  # beside a write. The rest of it goes on at their pace, if no fault comes or goes in it
SCALED_STEPS = 8  # to which that rest is scaled down and run instead, if its files do not keep pace together
_TOGETHER = 0.01  # of the rest, by which its time at the files' mean rates may differ
MAX_STEPS = 10_000  # beside a write that faults do come or go in
BRIEF = 1e-3  # of a step: a shorter fault is left out of those samples, which would repeat it


class Reading(NamedTuple):
    """A batch is read for every step: beside the one before, unless `prefetch` is 0."""

    transfer: Transfer
    prefetch: int
    alone_s: float  # the mean time of a read beside no other traffic
    span_s: float  # from time 0 to the end of the steps that this is the mean of


class StepDelay(NamedTuple):
    """The seconds that reading its data adds to each step."""

    slowed_s: float  # by traffic on the job's own links
    stalled_s: float  # waiting for a batch


class BackgroundWrite(NamedTuple):
    """The time of a write beside the job's steps, and the seconds that the job loses in it."""

    write_s: float
    lost_s: float


class Interference:
    """Times a job's steps and its storage traffic beside each other. `starts_s` is when its steps begin.

    A store off the job's fabric never meets its traffic, and a step is then only a timer. On the fabric, the
    job's evaluator decides: the quick one runs each communication once, and the others every task.
    The time of a step `among_others` is its mean beside them, and the delays that it has alone are added.
    """

    def __init__(
        self, step: Step, rows: StoreRows, starts_s: Sequence[float] = (0.0,), among_others: bool = False
    ) -> None:
        self._step, self._rows, self._starts_s = step, rows, starts_s
        self._fully = rows.on_fabric and step.contended and not among_others
        self._steadily = rows.on_fabric and not self._fully  # storage traffic is taken to be continuous
        self._slowdown = IoContention(step, rows).slowdown

    def reading(self, transfer: Transfer, prefetch: int) -> Reading:
        alone_s = mean_seconds(self._rows, transfer, self._starts_s)
        return Reading(transfer, prefetch, alone_s, self._starts_s[-1] + self._step.timing.time_s)

    def beside_reads(self, reading: Reading) -> StepDelay:
        if not (self._steadily and reading.prefetch):
            return self._among_reads(reading)
        slowed_s, speed = self._slowdown(reading.transfer, reading.span_s)
        read_s = reading.alone_s / speed
        slowed_s *= min(read_s / (self._alone_s + slowed_s), 1.0)
        return StepDelay(slowed_s, max(read_s - self._alone_s - slowed_s, 0.0))

    def beside_write(self, write: Transfer, reading: Reading | None, low_priority: bool) -> BackgroundWrite:
        if found := self._in_lockstep(write, reading, low_priority):
            return found
        if reading or self._fully:
            found = self._during(write, reading, low_priority)
        else:
            found = BackgroundWrite(mean_seconds(self._rows, write), 0.0)
        if not self._steadily:
            return found
        slowed_s, speed = self._slowdown(write, found.write_s, low_priority)
        write_s = found.write_s / speed
        return BackgroundWrite(write_s, found.lost_s + write_s * slowed_s / (self._alone_s + slowed_s))

    def _in_lockstep(
        self, write: Transfer, reading: Reading | None, low_priority: bool
    ) -> BackgroundWrite | None:
        """Time a write beside costly steps with the columns of each joined, if that finds little delay."""
        step, rows = self._step, self._rows
        if not (self._fully and step.evaluator == "auto" and is_reducible(rows.network)) or rows.varies:
            return None
        storage = [write, *([reading.transfer] if reading else [])]
        transfers = stage_transfers(step.graph, rows.network, lockstep=True)
        transfers = timers_where_private(
            step.graph, transfers, rows.network, links_of([storage], rows.network)
        )
        if engine_entries(step.graph, transfers) <= auto.COSTLY_ENTRIES:
            return None
        joined = [[as_one_column(each, rows.capacity)] for each in storage]
        streams = [*(each.pattern.stream for each in step.graph.exchanges), *storage]
        small, capacity = reduce_by_symmetry(transfers + joined, streams, rows.capacity)
        other = _OnOwnLinks(step, rows, small[: len(transfers)], capacity)
        own = [each for (each,) in small[len(transfers) :]]
        found = other._during(own[0], reading and reading._replace(transfer=own[1]), low_priority)
        pairs = [(other._alone_s, step.timing.time_s), (found.write_s, write.alone_s)]
        pairs += [(one.alone_s, true.alone_s) for one, true in zip(own, storage, strict=True)]
        close = all(abs(seconds - usual_s) <= auto.TOLERANCE * usual_s for seconds, usual_s in pairs)
        if not close or found.lost_s > auto.TOLERANCE * found.write_s:
            return None
        return found._replace(write_s=write.alone_s + found.write_s - own[0].alone_s)

    def _simulator(self, epochs: Sequence[Epoch] | None = None) -> Simulator:
        return self._rows.simulator(epochs)

    @cached_property
    def _alone_s(self) -> float:
        """The step is run again here, unless it was simulated as it is beside storage traffic."""
        timing, plain = self._step.timing, self._rows.network.transport.plain
        if not self._fully or (self._step.simulated and plain and not timing.in_lockstep):
            return timing.time_s
        return float(self._stepper(self._simulator(), None)()[0])

    @cached_property
    def _transfers(self) -> StageTransfers:
        return stage_transfers(self._step.graph, self._rows.network)

    @cached_property
    def _long_epochs(self) -> list[Epoch]:
        """The epochs that are not brief. Those that only a brief one divides count as one."""
        found: list[Epoch] = []
        for epoch in self._rows.network.epochs if self._rows.varies else ():
            if epoch.end_s - epoch.start_s < BRIEF * self._alone_s:
                continue
            if found and _same_state(found[-1], epoch):
                found[-1] = found[-1]._replace(end_s=epoch.end_s)
            else:
                found.append(epoch)
        return found

    def _among_reads(self, reading: Reading) -> StepDelay:
        if not self._fully:
            stalled_s = max(reading.alone_s - self._alone_s, 0.0) if reading.prefetch else reading.alone_s
            return StepDelay(0.0, stalled_s)
        step_s, stalled_s = self._stepper(self._simulator(), reading)().tolist()
        # A step that waits for its batch may thereby miss a fault which it would have met.
        return StepDelay(
            max(step_s - self._alone_s, 0.0), max(stalled_s + min(step_s - self._alone_s, 0.0), 0.0)
        )

    def _during(self, write: Transfer, reading: Reading | None, low_priority: bool) -> BackgroundWrite:
        simulator, ends_s = self._simulator(self._long_epochs), list[float]()
        step = self._stepper(simulator, reading, int(low_priority), write)
        active = simulator.send(write, lambda: ends_s.append(simulator.now))
        steps: list[Floats] = []
        first, progress, epoch = 0, 0.0, simulator.epoch  # as the sampled steps began
        later_steps, repeats = list[Floats](), 0.0  # and how often they fit in the rest of the write
        outlasted = None  # an epoch that the write is known to outlast
        while not ends_s:
            if len(steps) == MAX_STEPS:
                raise InputError(
                    f"A checkpoint's write lasts over {MAX_STEPS:,} steps, and faults come or go during it. "
                    "Set checkpoint.mode to blocking, or let those faults last throughout.",
                    "checkpoint.mode",
                )
            steps.append(step())
            if simulator.epoch is not epoch:
                first, progress, epoch = len(steps), simulator.progress(active, exactly=True), simulator.epoch
            elif not ends_s and len(steps) - first >= SAMPLED_STEPS and not (epoch and epoch is outlasted):
                done, until_s = simulator.progress(active, exactly=True), epoch.end_s if epoch else math.inf
                sampled, left = steps[first:], (1 - done) / max(done - progress, 1e-12)
                rest_s = left * float(np.sum(sampled))
                apart = abs(done - simulator.progress(active)) > _TOGETHER * min(done - progress, 1 - done)
                if (apart or (epoch and len(epoch.blocked))) and simulator.now + rest_s <= until_s:
                    share = SCALED_STEPS / max(left * len(sampled), SCALED_STEPS)
                    sampled, took_s, whole = self._scaled_rest(
                        simulator, active, share, reading, low_priority
                    )
                    left, outlasted = 1 / (share * whole), epoch
                    rest_s = left * took_s + active.transfer.delay_s
                if simulator.now + rest_s <= until_s:
                    later_steps, repeats, ends_s = sampled, left, [simulator.now + rest_s]
        usual = self._among_reads(reading) if reading else StepDelay(0.0, 0.0)
        without, later = self._without_write(reading, usual, len(steps), epoch)
        added = np.sum(steps, axis=0) - without + repeats * sum(each - later for each in later_steps)
        slowed_s, stalled_s = added.tolist()
        # A loader that keeps up has all its batches ready when the write begins.
        ahead_s = (reading.prefetch - 1) * self._alone_s if reading and not usual.stalled_s else 0.0
        lost_s = slowed_s + max(stalled_s - ahead_s, min(stalled_s, 0.0))
        return BackgroundWrite(ends_s[0], lost_s if lost_s > 1e-9 * ends_s[0] else 0.0)

    def _scaled_rest(
        self, running: Simulator, write: ActiveTransfer, share: float, reading: Reading | None, low: bool
    ) -> tuple[list[Floats], float, float]:
        """Run a share of what each file has left, by itself and in the present epoch.

        Return the steps, the seconds, and how much of its slowest file was written: all, unless it starves.
        """
        rest, epoch, ends_s = running.rest(write, share), running.epoch, list[float]()
        simulator, steps = self._simulator([epoch] if epoch else ()), list[Floats]()
        step = self._stepper(simulator, reading, int(low), rest)
        active = simulator.send(rest, lambda: ends_s.append(simulator.now))
        while not ends_s and len(steps) < 4 * SCALED_STEPS:
            steps.append(step())
        if ends_s:
            return steps, ends_s[0], 1.0
        return steps, simulator.now, max(1 - float(simulator.left(active).max()), 1e-12)

    def _without_write(
        self, reading: Reading | None, usual: StepDelay, steps: int, epoch: Epoch | None
    ) -> tuple[Floats, Floats]:
        """Return the seconds and the stall of so many steps that end in an epoch, and of one more in it.

        Without the write, the steps may end before that epoch. They then run on into it, to meet the same
        faults, and the further steps are taken off at its pace.
        """
        if epoch is None:
            one = np.array([self._alone_s + usual.slowed_s, usual.stalled_s])
            return steps * one, one
        one = self._stepper(self._rows.simulator([epoch._replace(blocked=epoch.blocked[:0])]), reading)()
        simulator, found = self._rows.simulator(self._long_epochs), list[Floats]()
        step = self._stepper(simulator, reading)
        while len(found) < steps or simulator.now < epoch.start_s:
            found.append(step())
        return np.sum(found, axis=0) - (len(found) - steps) * one, one

    def _stepper(
        self, simulator: Simulator, reading: Reading | None, priority: int = 0, write: Transfer | None = None
    ) -> Callable[[], Floats]:
        """Return a function that runs one more step with its read, and gives its seconds and its stall."""
        start: Callable[[Callback], object]
        if self._fully:
            graph, pace, network = self._step.graph, self._step.pace, self._rows.network
            shared = links_of([[each for each in (write, reading and reading.transfer) if each]], network)
            transfers = timers_where_private(graph, self._transfers, network, shared)
            start = StepExecutor(simulator, graph, pace, transfers, priority=priority).step
        else:
            start = partial(simulator.after, self._alone_s)
        ends_s: dict[str, float] = {}

        def end(name: str) -> None:
            ends_s[name] = simulator.now
            simulator.stop()

        def wait_for(name: str) -> None:
            while name not in ends_s:
                simulator.run()

        def step() -> Floats:
            ends_s.clear()
            due_s = simulator.now
            if reading:
                simulator.send(reading.transfer, partial(end, "read"), priority=priority)
                if not reading.prefetch:
                    wait_for("read")
            began_s = simulator.now
            start(partial(end, "step"))
            wait_for("step")
            if reading:
                wait_for("read")
            return np.array([ends_s["step"] - began_s, began_s - due_s + simulator.now - ends_s["step"]])

        return step


class _OnOwnLinks(Interference):
    """The same, for transfers that have been cut down to a few links, which no fault changes."""

    def __init__(self, step: Step, rows: StoreRows, transfers: StageTransfers, capacity: Floats) -> None:
        super().__init__(step, rows)
        self._transfers, self._capacity = transfers, capacity
        self._alone_s = float(self._stepper(self._simulator(), None)()[0])

    def _simulator(self, epochs: Sequence[Epoch] | None = None) -> Simulator:
        return Simulator(self._capacity)


def _same_state(one: Epoch, other: Epoch) -> bool:
    same_links = np.array_equal(one.fabric.capacity, other.fabric.capacity) and np.array_equal(
        one.blocked, other.blocked
    )
    return same_links and [*map(id, one.stragglers)] == [*map(id, other.stragglers)]
