"""The figures of a timed step: its breakdown, throughput, bytes and timeline."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives import CollectiveNetwork
from flowmodel.collectives.cost import summed_link_bytes
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.constants import Constants
from flowmodel.kernels.schedule import COMPUTE
from flowmodel.simulation.bottleneck import over_tiers
from flowmodel.training.evaluators.full import metered_step
from flowmodel.training.model.shape import Model
from flowmodel.training.parallel.schedules import PassKind
from flowmodel.training.step import Step
from flowmodel.training.task_graph import DIMENSIONS, PARTS, Span
from flowmodel.training.transformer import Transformer
from flowmodel.uncertainty import TimeRange, network_seconds, step_range

_DIMENSION = {stream: name for name, stream in DIMENSIONS.items()}
_flops_per_token = lru_cache(maxsize=1024)(Model.flops_per_token)


def breakdown(step: Step) -> dict[str, Floats]:
    """Return where a step's time goes: for each part, such as `compute_s`, the seconds of each stage."""
    unused = step.graph.unused_dimensions
    parts = {f"{name}_s": step.timing.spent[:, part] for name, part in PARTS.items() if name not in unused}
    if step.graph.reconfiguration_s:
        parts["reconfiguration_s"] = np.full(step.graph.stages, step.graph.reconfiguration_s)
    return parts


def mean_breakdown(step: Step) -> dict[str, float]:
    """Return a step's `time_s`, and the mean of each of its parts over the stages."""
    parts = breakdown(step)
    means = np.array(list(parts.values())).mean(axis=1).tolist()
    return {"time_s": step.timing.time_s, **dict(zip(parts, means, strict=True))}


def network_part(step: Step) -> float:
    """Return the seconds of a step that communication causes."""
    return network_seconds(mean_breakdown(step))


def time_range(step: Step, constants: Constants, means: Mapping[str, float] | None = None) -> TimeRange:
    """Return the range that holds four of five real runs of a step, whose `mean_breakdown` may be given."""
    time_s, transformer = step.timing.time_s, step.transformer
    measured = transformer is None or transformer.compute.measured or bool(transformer.job.layer_times)
    return step_range(time_s, network_seconds(means or mean_breakdown(step)), measured, constants)


def throughput(transformer: Transformer, time_s: float) -> dict[str, float]:
    """Return the tokens a second, the MFU and any days of training, for steps of `time_s`."""
    job, gpus = transformer.job, transformer.layout.dims.gpus
    tokens_per_s = job.global_batch * job.seq_len / time_s
    flops_per_s = tokens_per_s * _flops_per_token(job.model, job.seq_len)
    peak_flops = (transformer.mix or transformer.compute).peak_flops
    figures = {"tokens_per_s": tokens_per_s, "mfu": flops_per_s / (gpus * peak_flops)}
    if job.train_tokens is not None:
        figures["train_days"] = job.train_tokens / tokens_per_s / 86400
    return figures


def sent_bytes(step: Step) -> dict[str, float]:
    """Return, for each dimension, the bytes that all GPUs send in a step."""
    graph, unused = step.graph, step.graph.unused_dimensions
    sent = {name: 0.0 for name in DIMENSIONS if name not in unused}
    for (pattern, size), counts in zip(graph.exchanges, graph.exchange_counts(), strict=True):
        sent[_DIMENSION[pattern.stream]] += size * float(counts[: pattern.stages] @ pattern.sent)
    return sent


class StepTraffic:
    """The bytes that a step puts on links. Where its routes change as it runs, a simulator counts them."""

    def __init__(self, step: Step, network: CollectiveNetwork) -> None:
        self._fabric, self._links, graph = network.fabric, len(network.capacity), step.graph
        self._sent: dict[tuple[str, SolvedChoice], Floats] = {}  # by each group, for each stage
        counts = graph.exchange_counts()
        for number in np.flatnonzero(counts.any(axis=1)).tolist():
            (pattern, size), cost = graph.exchanges[number], graph.exchanges[number].cost()
            key, sent = (_DIMENSION[pattern.stream], cost.solved), counts[number, : pattern.stages]
            self._sent[key] = self._sent.get(key, 0.0) + size * cost.share * sent
        self._metered: dict[str, Floats] | None = None
        if network.links_vary or step.timing.rerouted:
            simulator = metered_step(graph, step.pace, network, contended=True)
            simulator.run()
            self._metered = {name: simulator.link_bytes(name) for name, _ in self._sent}

    def on_links(self) -> Floats:
        """Return the bytes on each link."""
        if self._metered is not None or not self._sent:
            return sum((self._metered or {}).values(), np.zeros(self._links))
        return summed_link_bytes([_by_group(solved, sent) for (_, solved), sent in self._sent.items()])

    def on_tiers(self) -> dict[str, Floats]:
        """Return the bytes on each tier of links, for each dimension that sends any."""
        if self._metered is not None:
            return {name: over_tiers(np.add, self._fabric, each) for name, each in self._metered.items()}
        found: dict[str, Floats] = {}
        for (name, solved), sent in self._sent.items():
            shares = sent / (most := sent.max())
            tiers = solved.kept(("tiers", shares.tobytes()), partial(self._tiers, solved, shares))
            found[name] = found.get(name, 0.0) + most * tiers
        return found

    def _tiers(self, solved: SolvedChoice, sent: Floats) -> Floats:
        return over_tiers(np.add, self._fabric, summed_link_bytes([_by_group(solved, sent)]))


def _by_group(solved: SolvedChoice, by_stage: Floats) -> tuple[SolvedChoice, Floats]:
    return solved, by_stage.repeat(len(solved.chosen) // len(by_stage))


def timeline(spans: Sequence[Span]) -> dict[str, list[Any]]:
    """Return the columns of the timeline table, with a row for each task in order of their start."""
    phases = {-1: "step", **{phase.value: phase.name.lower() for phase in PassKind}}
    spans = sorted(spans, key=lambda span: span.start_s)
    return {
        "stage": [span.stage for span in spans],
        "stream": ["compute" if span.task.op == COMPUTE else _DIMENSION[span.task.lane] for span in spans],
        "task": [span.task.name for span in spans],
        "phase": [phases[span.phase] for span in spans],
        "chunk": [span.chunk for span in spans],
        "micro_batch": [span.micro_batch for span in spans],
        "start_s": [span.start_s for span in spans],
        "end_s": [span.end_s for span in spans],
    }
