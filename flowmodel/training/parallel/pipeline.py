"""Assemble a transformer's task graph: fill the outline of its step with its blocks and its updates."""

from functools import partial

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.kernels.schedule import BUBBLE, OPTIMIZER, PP, SYNC
from flowmodel.training.job import Job
from flowmodel.training.model.compute import Compute, Parameters
from flowmodel.training.parallel.blocks import blocks_of
from flowmodel.training.parallel.diloco import averaging
from flowmodel.training.parallel.dims import ParallelPlan
from flowmodel.training.parallel.groups import Patterns
from flowmodel.training.parallel.offload import Offloading
from flowmodel.training.parallel.outline import outline_of
from flowmodel.training.parallel.schedules import PassKind, order_of
from flowmodel.training.task_graph import Routine, TaskGraph, Tasks, chain

_MUON_BYTES = 2  # of an element: Muon orthogonalizes in bf16


def transformer_graph(
    job: Job,
    layout: ParallelPlan,
    compute: Compute,
    patterns: Patterns,
    slowdown: Floats,
    inner_s: float | None = None,
) -> TaskGraph:
    """Build the task graph of one training step of a transformer.

    Under DiLoCo it is an island's own step. Given the `inner_s` that this takes, it is the mean step.
    """
    order = order_of(job.schedule_name, job.pp, job.virtual_stages, layout.micro_batches, job.extra_warm_up)
    blocks = blocks_of(job, compute, patterns, order.splits_backward, layout.micro_batches)
    tasks, regather = blocks.tasks.copy(), chain()
    offloading = Offloading(job, job.offload, layout, compute, patterns, tasks) if job.offload else None
    if offloading:
        reducing = PassKind.WEIGHT_GRAD if order.splits_backward else PassKind.BACKWARD
        blocks = offloading.blocks(blocks, reducing)
    if job.pp > 1 and job.scatter_gather and not job.sequence_parallel:
        regather = tasks.blocking(patterns.tensor.all_gather, compute.activation_bytes)
    outline = outline_of(job, layout, patterns, blocks, order.splits_backward)
    update = partial(_update, job, layout, compute, patterns, tasks, offloading)
    routines = outline.filled(tasks, blocks, regather, update)
    number = np.array(list(map(tasks.number, routines)))
    ends, parts = number[outline.ends], [BUBBLE, PP, OPTIMIZER]
    sends: tuple[int, ...] = ()
    if job.pp > 1:
        size = compute.activation_bytes / (job.tp if job.sequence_parallel or job.scatter_gather else 1)
        sends = tuple(tasks.exchange(pattern, size) for pattern in patterns.pipeline(job.virtual_stages > 1))
        if job.model.tied_embeddings and not job.pipeline_schedule.fold:
            table = job.model.vocab * job.model.hidden / job.tp
            table /= layout.dense_shards if job.zero_stage >= 2 else 1
            ends[2, 0] = tasks.number(tasks.blocking(patterns.tied_embeddings, table * job.grad_bytes))
    if inner_s is not None:
        beside, after = zip(
            *averaging(job, layout, patterns, tasks, outline.parameters, inner_s), strict=True
        )
        openings = zip(beside, outline.ends[0], strict=True)
        ends[0] = [tasks.number(first + routines[opening]) for first, opening in openings]
        ends, parts = np.vstack([ends, list(map(tasks.number, after))]), [*parts, SYNC]
    return TaskGraph(
        tuple(tasks.tasks),
        tuple(tasks.exchanges),
        *tasks.code(),
        order=order,
        routine=number[outline.passes],
        opening=ends[0],
        closing=ends[1:],
        closing_parts=tuple(parts),
        sends=sends,
        sends_overlap=job.sends_overlap,
        slowdown=slowdown,
        priority=job.priority.by_stream,
        reconfiguration_s=patterns.network.fabric.geometry.reconfiguration_s,
    )


def _update(
    job: Job,
    layout: ParallelPlan,
    compute: Compute,
    patterns: Patterns,
    tasks: Tasks,
    offloading: Offloading | None,
    parameters: Parameters,
) -> Routine:
    """The optimizer's routine on a stage with those parameters."""
    shard = layout.shard_of(parameters)
    held = shard if job.zero_stage >= 2 else sum(parameters)
    pause_s = 0.0 if patterns.network.spec.ideal else compute.pause_s(layout.dims.gpus)
    seconds = compute.optimizer_s(shard, held, parameters.expert / layout.expert_shards) + pause_s
    update = tasks.compute("optimizer", seconds, OPTIMIZER)
    if offloading:
        update = offloading.update(parameters, update, compute.optimizer_s(0, held) + pause_s)
    if job.optimizer != "muon":
        return update
    # Each matrix goes from its ZeRO shards to one owner, who gathers the other tensor ranks' parts.
    families = [(False, parameters.dense, layout.dense_shards, patterns.tensor, job.tp)]
    if job.model.experts:
        families.append(
            (True, parameters.expert, layout.expert_shards, patterns.expert_tensor, job.expert_tp)
        )
    for experts, count, shards, tensor, parts in families:
        size = count / shards * _MUON_BYTES
        moving = tasks.blocking(patterns.among_shards(experts, shards), size)
        update = moving + tasks.blocking(tensor.all_gather, size * parts) + update + moving
    return update
