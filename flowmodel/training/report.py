"""The figures of a timed step: its breakdown, throughput, bytes and timeline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives import CollectiveNetwork
from flowmodel.collectives.cost import summed_link_bytes
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.constants import Constants
from flowmodel.kernels.schedule import COMPUTE
from flowmodel.training.evaluators.full import metered_step
from flowmodel.training.parallel.schedules import PassKind
from flowmodel.training.step import Step
from flowmodel.training.task_graph import DIMENSIONS, PARTS, Span
from flowmodel.training.transformer import Transformer
from flowmodel.uncertainty import TimeRange, network_seconds, step_range

_DIMENSION = {stream: name for name, stream in DIMENSIONS.items()}


def breakdown(step: Step) -> dict[str, Floats]:
    """Return where a step's time goes: for each part, such as `compute_s`, the seconds of each stage."""
    unused = step.graph.unused_dimensions
    parts = {f"{name}_s": step.timing.spent[:, part] for name, part in PARTS.items() if name not in unused}
    if step.graph.reconfiguration_s:
        parts["reconfiguration_s"] = np.full(step.graph.stages, step.graph.reconfiguration_s)
    return parts


def network_part(step: Step) -> float:
    """Return the seconds of a step that communication causes."""
    parts = {key: float(part.mean()) for key, part in breakdown(step).items()}
    return network_seconds(parts | {"time_s": step.timing.time_s})


def time_range(step: Step, constants: Constants) -> TimeRange:
    """Return the range that holds four of five real runs of a step."""
    time_s, transformer = step.timing.time_s, step.transformer
    measured = transformer is None or transformer.compute.measured or bool(transformer.job.layer_times)
    return step_range(time_s, network_part(step), measured, constants)


def throughput(transformer: Transformer, time_s: float) -> dict[str, float]:
    """Return the tokens a second, the MFU and any days of training, for steps of `time_s`."""
    job, gpus = transformer.job, transformer.layout.dims.gpus
    tokens_per_s = job.global_batch * job.seq_len / time_s
    flops_per_s = tokens_per_s * job.model.flops_per_token(job.seq_len)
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
        if counts.any():
            sent[_DIMENSION[pattern.stream]] += size * float(counts[: pattern.stages] @ pattern.sent)
    return sent


def link_bytes(step: Step, network: CollectiveNetwork) -> dict[str, Floats]:
    """Return the bytes that a step puts on each link, for each dimension that sends any."""
    graph, runs = step.graph, dict[str, list[tuple[SolvedChoice, Floats]]]()
    for exchange, counts in zip(graph.exchanges, graph.exchange_counts(), strict=True):
        if counts.any():
            cost, stages = exchange.cost(), exchange.pattern.stages
            repeats = np.repeat(counts[:stages], len(cost.payload) // stages)
            runs.setdefault(_DIMENSION[exchange.pattern.stream], []).append(
                (cost.solved, cost.payload * repeats)
            )
    if not (network.links_vary or step.timing.rerouted):
        return {name: summed_link_bytes(own) for name, own in runs.items()}
    simulator = metered_step(graph, step.pace, network, contended=True)
    simulator.run()
    return {name: simulator.link_bytes(name) for name in runs}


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
