"""The bottleneck of a training step, and the time that it loses to the network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives import CollectiveNetwork, Cost
from flowmodel.collectives.solution import Solution
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.constants import Constants, definitions
from flowmodel.fabric.gpu import Gpu
from flowmodel.kernels.schedule import OFFLOAD, SYNC
from flowmodel.memo import Memo
from flowmodel.simulation.bottleneck import LATENCY, RELIEF, greatest, steady_savings, tier_fullness
from flowmodel.simulation.simulator import Simulator
from flowmodel.training.evaluators.executor import StepExecutor
from flowmodel.training.evaluators.quick import evaluate_quickly
from flowmodel.training.evaluators.transfers import timers
from flowmodel.training.model.device import with_arithmetic
from flowmodel.training.step import Step, StepModel, compute_of
from flowmodel.training.task_graph import PARTS, TaskGraph
from flowmodel.training.transformer import Transformer

_NOTABLE = 0.02  # of a step. Less contention than this is left out of the verdict
_BISECTIONS = 14
_KEPT_JOBS = 128
_LARGE_BUBBLE = 1 / 3  # of a step
_OF_THE_GPU = ("flops", "hbm", "host", "compute")


def faster_gpus(gpu: Gpu, factor: float) -> dict[str, Gpu]:
    """Return the GPU with so many times its FLOP/s, and with so many times its memory bandwidth."""
    return {
        "flops": with_arithmetic(gpu, factor),
        "hbm": gpu.model_copy(update={"memory_rate": gpu.memory_rate * factor}),
    }


def shortened(constants: Constants, prefixes: tuple[str, ...], factor: float) -> Constants:
    """Return the constants with each time whose name has one of the prefixes divided by the factor."""
    times = [name for name, each in definitions().items() if each.unit == "s" and name.startswith(prefixes)]
    return constants.replace({name: constants[name] / factor for name in times})


class StepVerdict(NamedTuple):
    """What limits a step, what limits its communication, and the seconds that the network costs it."""

    bottleneck: str
    network_bottleneck: str
    lost_to_network_s: float


def step_verdict(step_model: StepModel, step: Step) -> StepVerdict:
    """Name what holds a step up, in the epoch that takes most of it."""
    epoch = step_model.network.prevailing(step.timing.time_s)
    pace, network = step.pace.during(epoch), step_model.network.during(epoch)
    graph = step.graph if network is step_model.network else step.graph.on(network)
    waits = _contention_seconds(step_model.network, step)
    duration = graph.durations() + waits
    base_s = evaluate_quickly(graph, pace, duration).time_s if step.simulated else step.timing.time_s
    on_network = {
        name: base_s - evaluate_quickly(graph, pace, duration - saved).time_s
        for name, saved in _saved_seconds(network, graph, duration, waits)
    }
    if "nic" in on_network and on_network["nic"] < RELIEF * on_network.get("pcie", 0.0):
        del on_network["nic"]  # a faster NIC brings a faster PCIe link, which is then what helps
    gains = dict(on_network)
    # Relieving everything at once saves a known time. Stop when the rest of that cannot beat the best.
    left = base_s * (1 - 1 / RELIEF) - max(on_network.values(), default=0.0)
    for name, time_s in _with_faster_compute(step_model, step, network, pace, duration, waits):
        gains[name] = base_s - time_s
        left -= gains[name]
        if left < max(gains.values()):
            break
    # A faster GPU shortens the bubble too, so by its gain it would win however long it stood idle.
    bubble_s = float(step.timing.spent[:, PARTS["bubble"]].mean()) if graph.stages > 1 else 0.0
    idle = greatest(gains) in _OF_THE_GPU and bubble_s >= _LARGE_BUBBLE * step.timing.time_s
    return StepVerdict(
        "bubble" if idle else greatest(gains),
        greatest({name: gain for name, gain in on_network.items() if gain > 1e-9 * base_s}),
        lost_to_network_s(step, step_model.network),
    )


def lost_to_network_s(step: Step, network: CollectiveNetwork) -> float:
    """Return how much shorter the step would be if communication took no time."""
    return max(step.timing.time_s - _on_instant_network(step, network), 0.0)


def _contention_seconds(network: CollectiveNetwork, step: Step) -> Floats:
    """Return what contention adds to each exchange: the share of its worst case that gives the time."""
    graph, alone_s = step.graph, step.graph.durations()

    def time_s(duration: Floats) -> float:
        return evaluate_quickly(graph, step.pace.stages, duration).time_s

    worst_s = step.timing.worst_s
    if worst_s is None or network.varies or step.timing.time_s < time_s(alone_s) * (1 + _NOTABLE):
        return np.zeros_like(alone_s)
    most, low, high = worst_s - alone_s, 0.0, 1.0
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        low, high = (share, high) if time_s(alone_s + share * most) < step.timing.time_s else (low, share)
    return low * most


def _on_instant_network(step: Step, network: CollectiveNetwork) -> float:
    graph, pace = step.graph, step.pace
    instant = np.zeros((len(graph.exchanges), graph.stages))

    def time_s() -> float:
        fixed = replace(graph, reconfiguration_s=0.0) if graph.reconfiguration_s else graph
        if not pace.epochs:
            return evaluate_quickly(fixed, pace.stages, instant).time_s
        return StepExecutor(Simulator(network), fixed, pace, timers(instant)).run_step().time_s

    if pace.epochs:
        return time_s()
    key = tuple(each.tobytes() for each in (graph.table.seconds, pace.stages, graph.slowdown, graph.flight_s))
    return graph.structure.kept("instant", lambda: Memo[float](_KEPT_JOBS)).get(key, time_s)


def _saved_seconds(
    network: CollectiveNetwork, graph: TaskGraph, duration: Floats, waits: Floats
) -> Iterator[tuple[str, Floats]]:
    """For each resource of the network, what its relief takes off each of the durations."""
    if not len(duration):
        return
    steady, rows, fullness = np.zeros_like(duration), [], dict[Solution, Floats]()
    for row, (pattern, size) in zip(steady, graph.exchanges, strict=True):
        cost = pattern.cost(size)
        solved = cost.solved
        per_byte = solved.kept(("per_byte", pattern.stages), partial(pattern.by_stage, solved.model.per_byte))
        row[: pattern.stages] = size * cost.share * per_byte
        if solved.solution not in fullness:
            fullness[solved.solution] = solved.kept("fullness", partial(_fullness, network, solved))
        rows.append(fullness[solved.solution])
    steady, table = np.minimum(steady + waits, duration), np.array(rows)
    savings = network.kept(steady_savings, lambda: Memo[dict[str, Floats]](_KEPT_JOBS))
    for name, share in savings.get(table.tobytes(), partial(steady_savings, network.fabric, table)).items():
        yield name, steady * share[:, None]
    yield LATENCY, (duration - steady) * (1 - 1 / RELIEF)


def _fullness(network: CollectiveNetwork, solved: SolvedChoice) -> Floats:
    return tier_fullness(network, Cost(solved, 1.0).link_bytes())


def _with_faster_compute(
    step_model: StepModel,
    step: Step,
    network: CollectiveNetwork,
    pace: Floats,
    duration: Floats,
    waits: Floats,
) -> Iterator[tuple[str, float]]:
    """The step's time with each resource of the GPU relieved, the likeliest first."""
    graph, transformer = step.graph, step.transformer
    healthy = step_model.healthy_pace(len(step.gpus)) if transformer else 1.0
    if pace.max() > healthy * (1 + 1e-9):
        yield "slow_gpu", evaluate_quickly(graph, np.maximum(pace / RELIEF, healthy), duration).time_s
        if pace.min() > healthy * RELIEF or pace.max() > healthy * RELIEF**2:
            return  # faster GPUs would help through the slow ones alone
    if transformer and transformer.job.offload:  # the only timers on that stream are the CPUs' updates
        seconds = graph.table.seconds / np.where(graph.table.lane == OFFLOAD, RELIEF, 1.0)
        yield "cpu_optimizer", evaluate_quickly(graph.with_seconds(seconds), pace, duration).time_s
    if transformer is None or transformer.job.layer_times:  # given times do not say what they are spent on
        yield "compute", evaluate_quickly(graph, pace / RELIEF, duration).time_s
        return
    known = graph.structure.kept("faster", lambda: Memo[Floats | None](3 * _KEPT_JOBS))
    for name in ("flops", "hbm", "host"):
        faster = cache(partial(_faster_graph, step_model, step, transformer, name))
        key = name, transformer.key, graph.table.seconds.tobytes()  # a sweep's other networks have these too
        if (alike := known.get(key, partial(_seconds_if_alike, graph, faster))) is not None:
            yield name, evaluate_quickly(graph.with_seconds(alike), pace, duration).time_s
            continue
        alone_s = faster().durations(network)
        slowed_s = alone_s + waits if alone_s.shape == waits.shape else alone_s
        yield name, evaluate_quickly(faster(), pace, slowed_s).time_s


def _faster_graph(step_model: StepModel, step: Step, transformer: Transformer, resource: str) -> TaskGraph:
    gpu, constants = transformer.compute.gpu, step_model.constants
    if resource == "host":
        constants = shortened(constants, ("host.",), RELIEF)
    else:
        gpu = faster_gpus(gpu, RELIEF)[resource]
    return step_model.graph(
        replace(transformer, compute=compute_of(transformer.job, gpu, constants)), step.gpus
    )


def _seconds_if_alike(graph: TaskGraph, other: Callable[[], TaskGraph]) -> Floats | None:
    """The seconds of another graph's tasks, if that is all in which it differs."""
    alike = other().structure is graph.structure and not any(
        each.pattern.stream == SYNC for each in graph.exchanges
    )  # DiLoCo divides its exchanges by the step's time
    return other().table.seconds if alike else None
