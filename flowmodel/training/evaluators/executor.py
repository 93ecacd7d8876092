"""Run a task graph in a simulator, step after step. Any number of jobs may share the simulator."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from flowmodel.arrays import Ints
from flowmodel.errors import FlowmodelError, InputError
from flowmodel.kernels import programs as records
from flowmodel.kernels import schedule as walker
from flowmodel.kernels.sharing import NONE, Records, copied
from flowmodel.simulation.active import Callback
from flowmodel.simulation.parking import ParkedTransfers
from flowmodel.simulation.programs import StepProgram
from flowmodel.simulation.simulator import HIGHEST_PRIORITY, Simulator
from flowmodel.simulation.transfer import Transfer
from flowmodel.training.slowdown import ComputeSlowdown
from flowmodel.training.task_graph import Span, Task, TaskGraph, Timing

MAX_TASKS = 1_000_000_000
MAX_TRACED_TASKS = 50_000_000


class StepExecutor:
    """One job in a simulator. `transfers[exchange][stage]` is what a stage puts on the fabric.

    `ends_s` gains the end of each step. `starts_s` and `timings` gain an entry for each call of `step`.
    """

    def __init__(
        self,
        simulator: Simulator,
        graph: TaskGraph,
        pace: ComputeSlowdown,
        transfers: list[list[Transfer]] | ParkedTransfers,
        weight: float = 1.0,
        priority: int = 0,
        traced: bool = False,
    ) -> None:
        _check_size(graph, MAX_TRACED_TASKS if traced else MAX_TASKS)
        self.simulator, self._graph = simulator, graph
        self._numbers, code, items = graph.structure.kept("program", partial(_program, graph))
        code, items = copied(code), copied(items)
        code["seconds"][: len(graph.code)] = graph.table.seconds[graph.code]
        if graph.flight_s.any():
            row = np.maximum(graph.order.send, 0)
            items["flight"][:, 2 : 2 + 2 * row.shape[1] : 2] = np.take_along_axis(graph.flight_s.T, row, 1)
        self._program = program = StepProgram(
            code,
            items,
            transfers,
            graph.exchange_counts(),
            [exchange.pattern.stream for exchange in graph.exchanges],
            [min(priority + own, HIGHEST_PRIORITY) for own in graph.priority],
            graph.slowdown,
            weight,
            [] if traced else None,
        )
        self.starts_s, self.timings, self.ends_s = list[float](), list[Timing](), program.ends_s
        self._runner = runner = simulator.programs
        runner.add(program, pace.during(simulator.epoch))
        if pace.epochs:
            simulator.on_epoch(lambda: runner.set_paces(program, pace.during(simulator.epoch)))

    def step(self, then: Callback = lambda: None) -> None:
        """Start one step now, and call `then` when it has ended."""
        self.starts_s.append(self.simulator.now)
        self.steps(1, partial(self._step_ended, then))

    def steps(self, count: float = math.inf, then: Callback = lambda: None) -> None:
        """Start so many steps now, of which only the ends are kept, and call `then` after the last."""
        if not (setup_s := self._graph.reconfiguration_s):
            self._runner.start(self._program, count, then)
            return
        rest = partial(self.steps, count - 1, then) if count > 1 else then  # each first sets its circuits
        self.simulator.after(setup_s, partial(self._runner.start, self._program, 1, rest))

    def repeat(self, steps: float = math.inf, gate: Callable[[Callback], object] = lambda go: go()) -> None:
        """Run steps one after another. Before each, `gate` is given the function that lets it start."""
        if steps >= 1:
            gate(partial(self.step, partial(self.repeat, steps - 1, gate)))

    def run_step(self) -> Timing:
        """Run the simulator for one more step of this job, beside whatever else is in it."""
        self.step(self.simulator.stop)
        self.simulator.run()
        if len(self.timings) < len(self.starts_s):
            raise FlowmodelError("The pipeline schedule deadlocks: its stages wait for each other.")
        return self.timings[-1]

    def spans(self) -> list[Span]:
        """Return every task that has ended so far, if the executor is `traced`."""
        order, log = (
            self._graph.order,
            np.concatenate([np.zeros(0, records.LOG), *(self._program.spans or ())]),
        )
        turn = (log["current"] - 1) // 2
        turn[turn >= order.phase.shape[1]] = -1
        labels = (
            np.pad(table, ((0, 0), (0, 1)), constant_values=-1)[log["stage"], turn].tolist()
            for table in (order.phase, order.chunk, order.micro_batch)
        )
        known = _tasks(self._graph)
        tasks = map(known.__getitem__, self._numbers[log["place"]].tolist())
        spans = list(
            map(Span, log["stage"].tolist(), tasks, *labels, log["start"].tolist(), log["end"].tolist())
        )
        # Timers leave no log. The CPUs' update is one, and starts when the GPU's part of the update ends.
        on_cpus = [
            task.op == walker.START and task.lane == walker.OFFLOAD and task.operand < 0 for task in known
        ]
        following = self._numbers.take(log["place"] + 1, mode="wrap")
        for row in np.flatnonzero(np.array(on_cpus)[following]).tolist():
            before, task = spans[row], known[following[row]]
            spans.append(before._replace(task=task, start_s=before.end_s, end_s=before.end_s + task.seconds))
        return spans

    def _step_ended(self, then: Callback) -> None:
        time_s, program = self.simulator.now - self.starts_s[-1], self._program
        self.timings.append(Timing(time_s, self._runner.spent(program), mean_s=self._runner.mean_s(program)))
        then()


def _tasks(graph: TaskGraph) -> list[Task]:
    """Return the graph's tasks, and after them each send and its wait."""
    tasks = list(graph.tasks)
    for exchange in graph.sends:
        tasks.append(Task(walker.START, walker.PP, exchange, 0.0, graph.exchanges[exchange].pattern.name))
        tasks.append(Task(walker.WAIT, walker.PP, 0, 0.0, "wait"))
    return tasks


def _program(graph: TaskGraph) -> tuple[Ints, Records, Records]:
    """Return the code by its tasks' numbers and as records, and the items. None of them has its times."""
    tasks = _tasks(graph)
    numbers = np.concatenate([graph.code, np.arange(len(graph.tasks), len(tasks))])
    table = np.array([(0.0, task.op, task.lane, task.operand) for task in tasks], records.TASK)
    return numbers, table.take(numbers), _items(graph)


def _items(graph: TaskGraph) -> Records:
    """Return each stage's opening, then each of its passes and the send after it, then its closing rows."""
    order, passes = graph.order, graph.order.phase.shape[1]
    items = np.zeros((graph.stages, 1 + 2 * passes + len(graph.closing)), records.ITEM)
    items["needs"] = items["receiver"] = items["barrier"] = items["replay"] = NONE
    items["sent"] = -1.0
    work, sends, closing = (
        items[:, 1 : 1 + 2 * passes : 2],
        items[:, 2 : 2 + 2 * passes : 2],
        items[:, 1 + 2 * passes :],
    )
    routines = graph.opening, np.take_along_axis(graph.routine, order.variant, axis=1), graph.closing.T
    for own, routine in zip((items[:, 0], work, closing), routines, strict=True):
        own["first"], own["last"] = graph.bounds[routine], graph.bounds[routine + 1]
    work["replay"] = order.variant + graph.routine.shape[1] * np.arange(graph.stages)[:, None]
    closing["barrier"] = graph.closing_parts
    sends["first"] = len(graph.code) + 2 * np.maximum(order.send, 0)
    sends["last"] = sends["first"] + (order.send >= 0) * (1 if graph.sends_overlap else 2)
    stage, turn = np.nonzero(order.source >= 0)
    sender, sent_in = np.divmod(order.source[stage, turn], max(passes, 1))
    work["needs"][stage, turn] = sender * items.shape[1] + 2 + 2 * sent_in
    sends["receiver"][sender, sent_in] = stage
    return items


def count_tasks(graph: TaskGraph) -> int:
    """Return how many tasks all the stages run in a step."""

    def count() -> int:
        passes = np.take_along_axis(graph.routine, graph.order.variant, axis=1)
        return int(np.diff(graph.bounds)[np.column_stack([graph.opening, passes, graph.closing.T])].sum())

    return graph.structure.kept("tasks", count)


def _check_size(graph: TaskGraph, most: int) -> None:
    if (tasks := count_tasks(graph)) > most:
        raise InputError(
            f"The step has {tasks:,} tasks, and at most {most:,} can be run one by one. "
            "Use the quick evaluator, or fewer micro-batches.",
            "job.evaluator",
        )
