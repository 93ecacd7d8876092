"""The `job` workload: one training step."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives import CollectiveNetwork
from flowmodel.errors import warn
from flowmodel.memo import Memo
from flowmodel.outcome import Columns, Outcome, Scalar
from flowmodel.spec import parse
from flowmodel.training import AnyJob, Job, Step, report
from flowmodel.training.bottleneck import StepVerdict, lost_to_network_s, step_verdict
from flowmodel.training.evaluators.full import metered_step, step_spans
from flowmodel.training.launchable import launch_summary
from flowmodel.training.model.activations import logits_bytes
from flowmodel.training.model.memory import Memory
from flowmodel.training.parallel.diloco import convergence_note, warn_of_islands_on_several_sites
from flowmodel.training.peak_memory import fullest_gpu, stage_memories
from flowmodel.training.planner.keys import ALIGN, all_keys, layout_columns, only_layout, with_keys
from flowmodel.training.search_space import SEARCHED, SearchSpace
from flowmodel.training.step import StepModel
from flowmodel.training.transformer import Transformer
from flowmodel.units import format_size

_untimed: Memo[dict[str, Scalar]] = Memo(1024)  # a run's draws and a sweep's networks share these


def run_job(
    job: AnyJob, network: CollectiveNetwork, overrides: Iterable[str] = (), named: bool = True
) -> Outcome:
    """Time one step of a job. A search for its layout holds the keys that the dotted `overrides` set.

    Unless the outcome is `named`, its bottlenecks are left for later.
    """
    model = StepModel(network)
    step = laid_out(model, job, overridden(overrides))
    if named:
        return job_outcome(model, job, step)
    outcome = job_outcome(model, job, step, StepVerdict("", "", lost_to_network_s(step, network)))
    return replace(outcome, names=lambda: _bottlenecks(step_verdict(model, step)))


def overridden(dotted: Iterable[str]) -> list[str]:
    """Return the job's keys among a scenario's dotted overrides."""
    return [key.removeprefix("job.") for key in dotted if key.startswith("job.")]


def search_space(job: Job, held: Container[str], bounds: Mapping[str, object] | None = None) -> SearchSpace:
    """Return the layouts to search: the job's own bounds, with `held` keys fixed and `bounds` on top."""
    keys = all_keys(job)
    fixed = {name: [keys[name]] for name in job.model_fields_set & set(SEARCHED) if name in held}
    fixed |= {"align": [keys[ALIGN]]} if ALIGN in held else {}
    return parse(
        SearchSpace, {**(job.layout or SearchSpace()).given(), **fixed, **(bounds or {})}, "job.layout"
    )


def laid_out(model: StepModel, job: AnyJob, held: Container[str], gpus: Ints | None = None) -> Step:
    """Time the job's step in the layout that it gives, or with `layout`, in the best that fits."""
    if isinstance(job, Job) and job.layout is not None:
        from flowmodel.training.planner.search import LayoutSearch

        if keys := only_layout(space := search_space(job, held)):
            return model.time(with_keys(job, keys), gpus)
        return LayoutSearch(model, job, space, gpus).best(1)[0].step
    return model.time(job, gpus)


def job_outcome(model: StepModel, job: AnyJob, step: Step, verdict: StepVerdict | None = None) -> Outcome:
    """Return the summary and tables of a timed step. Its `verdict` is worked out unless it is given."""
    network, chosen = model.network, {}
    time_s, transformer, fabric = step.timing.time_s, step.transformer, network.fabric
    parts = report.breakdown(step)
    summary: dict[str, Scalar] = dict(means := report.mean_breakdown(step))
    summary |= throughput(job, step, time_s)
    if not network.ideal:
        summary |= report.time_range(step, model.constants, means)._asdict()
    stages: dict[str, Floats | Sequence[int]] = {"stage": range(step.graph.stages), **parts}
    if transformer is None:
        title = f"A step of listed phases on {len(step.gpus):,} GPUs"
        summary["gpus"] = len(step.gpus)
    else:
        title = _title(transformer)
        if isinstance(job, Job) and job.layout is not None:
            chosen = layout_columns(transformer.job)
        seed = network.seed if transformer.job.model.experts else 0
        named = "framework" in transformer.job.model_fields_set  # equal jobs may differ in this, and so warn
        key = transformer.key, seed, named
        summary |= chosen | _untimed.get(key, lambda: _untimed_summary(transformer, seed))
        warn_of_islands_on_several_sites(transformer.layout, fabric, step.gpus)
    summary |= (verdict or step_verdict(model, step))._asdict()
    solved = [exchange.cost().solved for exchange in step.graph.exchanges]
    summary["approximate"] = any(each.approximate for each in solved)
    if solved and not network.ideal:
        summary["channel_buffer_bytes"] = max(each.channel_buffer for each in solved)
    sent, carried = report.sent_bytes(step), report.StepTraffic(step, network)
    by_tier = dict.fromkeys(sent, np.zeros(len(fabric.tier_names))) | carried.on_tiers()
    summary |= {f"{name}_bytes": size for name, size in sent.items()}
    tier_keys = [f"tier_{tier.replace('-', '_').replace(' ', '_')}_bytes" for tier in fabric.tier_names]
    summary |= dict(zip(tier_keys, np.sum(list(by_tier.values()), axis=0).tolist(), strict=True))
    traffic: Columns = {"tier": fabric.tier_names, **{f"{name}_bytes": row for name, row in by_tier.items()}}
    again = step.graph, step.pace, network
    return Outcome(
        title,
        summary,
        carried.on_links,
        parts=tuple(parts),
        headline=[key for key in ("tokens_per_s", "mfu", "samples_per_s", *chosen) if key in summary],
        tables={
            "stages": lambda: stages | (_stage_columns(transformer, network.seed) if transformer else {}),
            "traffic": lambda: traffic,
            "timeline": lambda: report.timeline(step_spans(*again, step.simulated)),
        },
        link_bytes_in=lambda edges: metered_step(*again, step.contended).load_over_time(edges),
        events=step_events(step),
    )


def _bottlenecks(verdict: StepVerdict) -> dict[str, Scalar]:
    return {"bottleneck": verdict.bottleneck, "network_bottleneck": verdict.network_bottleneck}


def step_events(step: Step) -> int:
    """Return the work of timing a step, as an `Outcome` counts it. Eight exchanges cost about a flow.

    Where they are routed anew as they meet, they cost that for each GPU.
    """
    each = len(step.gpus) if step.timing.rerouted else 1
    return each * int(step.graph.exchange_counts().sum()) // 8 if step.simulated else 0


def throughput(job: AnyJob, step: Step, time_s: float) -> dict[str, float]:
    """Return the job's throughput columns, if each of its steps takes `time_s`."""
    if step.transformer:
        return report.throughput(step.transformer, time_s)
    return {"samples_per_s": job.global_batch / time_s} if job.global_batch and time_s else {}


def step_link_bytes(step: Step, network: CollectiveNetwork) -> Floats:
    """Return the bytes that one step puts on each link."""
    return report.StepTraffic(step, network).on_links()


def _title(transformer: Transformer) -> str:
    job, dims = transformer.job, transformer.layout.dims
    sizes = [
        f"{name} {getattr(dims, name)}" for name in ("tp", "cp", "pp", "dp", "ep") if getattr(dims, name) > 1
    ]
    gpus = "GPUs of several types" if transformer.mix else f"x {transformer.compute.gpu.name}"
    return ", ".join([f"A step of {job.model.name} on {dims.gpus:,} {gpus}", *sizes])


def _untimed_summary(transformer: Transformer, seed: int) -> dict[str, Scalar]:
    """The columns and the warnings that need no network."""
    layout = transformer.layout
    summary: dict[str, Scalar] = {
        "gpus": layout.dims.gpus,
        "dp": layout.dims.dp,
        "micro_batches": layout.micro_batches,
        **memory_summary(transformer, seed),
        **launch_summary(transformer.job, layout.dims.dp),
    }
    for note in transformer.compute.notes:
        warn(note)
    if caveat := convergence_note(transformer.job):
        summary["convergence"] = "not modelled"
        warn(caveat)
    return summary


def memory_summary(transformer: Transformer, seed: int) -> dict[str, Scalar]:
    """Return the memory columns of the job's fullest GPU, and warn if it does not fit."""
    stage, memory, gpu, usable, *_ = fullest = fullest_gpu(transformer, seed)
    if place := fullest.overflowing:
        needed, room = (
            format_size(getattr(each, place)) for each in (fullest.offloaded, transformer.offload_room)
        )
        warn(
            f"The job does not fit in memory: a GPU offloads {needed} to the {place}, which has {room} for "
            "each. It is timed as if it did. Try offloading less."
        )
    elif not fullest.fits:
        warn(
            f"The job does not fit in memory: a GPU of stage {stage} needs {format_size(memory.total)}, and "
            f"{gpu.name} has {format_size(usable)} that a job can use. It is timed as if it did. "
            f"Try {_savings(transformer, memory)}, or let `flowmodel.plan` find a layout that fits."
        )
    return {
        "fits": fullest.fits,
        "memory_bytes": memory.total,
        "allocated_bytes": fullest.allocated(transformer.compute.constants),
        **{f"memory_{name}_bytes": size for name, size in memory._asdict().items()},
        **{f"offloaded_{place}_bytes": size for place, size in fullest.offloaded._asdict().items() if size},
        "gpu_measured": transformer.compute.measured,
    }


def _savings(transformer: Transformer, memory: Memory) -> str:
    """The ways to save memory that the job has not taken yet."""
    job = transformer.job
    sharding = {"a higher zero_stage": job.zero_stage < 3 and transformer.layout.dims.replicas(False) > 1}
    if memory.activations <= memory.total / 2:
        ways = sharding | {"more tp or pp": True}
    else:
        ways = {
            "recompute: full": job.recompute != "full",
            "sequence_parallel": job.tp > 1 and not job.sequence_parallel,
            "a smaller micro_batch": job.micro_batch > 1,
            **sharding,
            "more tp or cp": True,
        }
    ways = {"a loss_chunk": logits_bytes(transformer.compute) > memory.total / 4} | ways
    return ", ".join(way for way, is_open in ways.items() if is_open)


def _stage_columns(transformer: Transformer, seed: int) -> dict[str, Floats | Sequence[int]]:
    sizes, layers = np.array(stage_memories(transformer, seed)), transformer.layout.chunk_layers
    return {
        "layers": [sum(layers[chunk] for chunk in held) for held in transformer.job.stage_chunks],
        "memory_bytes": sizes.sum(axis=1),
        **{f"memory_{name}_bytes": column for name, column in zip(Memory._fields, sizes.T, strict=True)},
    }
