"""A checkpoint's size: how many bytes of weights and optimizer state each GPU holds, writes and reads."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.errors import InputError, warn
from flowmodel.operations.checkpoint.section import Checkpoint
from flowmodel.training.parallel.diloco import OUTER_STATE_BYTES
from flowmodel.training.parallel.outline import cut
from flowmodel.training.step import Step
from flowmodel.training.transformer import Transformer


class StatePart(NamedTuple):
    """A row of `ranks` has the replicas of a part of the model. ZeRO divides it among `shards` of them."""

    ranks: Ints  # (parts, replicas)
    size: Floats  # bytes of each part
    shards: int
    holders: int = 1  # of the rows that have the same state: each saves its share, and needs the whole


def saved_state(spec: Checkpoint, step: Step) -> list[StatePart]:
    """Return the parts of a job's checkpoint: from its model, or else `spec.size` in equal shards."""
    transformer = step.transformer
    if transformer is not None and not transformer.streamed:
        return _model_state(transformer, spec.contents != "optimizer", spec.contents != "weights", spec.size)
    if spec.size is None:
        raise InputError(
            "checkpoint.size is missing, and this job has no model on its GPUs to work it out from. Add it. "
            "Among jobs, give this one its own `checkpoint: {size: ...}`.",
            "checkpoint.size",
        )
    for name in {"contents", "writers", "restore"} & spec.model_fields_set:
        warn(
            f"checkpoint.{name} is not used: without a model, each GPU has an equal part of checkpoint.size."
        )
    return [StatePart(np.arange(len(step.gpus))[None], np.array([spec.size]), len(step.gpus))]


def _model_state(
    transformer: Transformer, weights: bool, optimizer: bool, total: float | None
) -> list[StatePart]:
    """The parts add up to a model for each of DiLoCo's islands and their outer state, or to `total`.

    So a tied embedding is saved once, as is a chunk that two of DualPipe's stages hold.
    """
    job, layout = transformer.job, transformer.layout
    dims, chunks = layout.dims, cut(job.layer_kinds, layout.chunk_layers)
    stages = [
        transformer.compute.stage_parameters(
            tuple(chain.from_iterable(chunks[chunk] for chunk in own)), own[0] == 0, own[-1] == job.chunks - 1
        )
        for own in job.stage_chunks
    ]
    ranks, (dense, expert) = np.arange(dims.gpus), np.array(stages).T
    kinds = [(dims.groups(ranks, "dp", "cp"), dense, layout.dense_shards)]
    if job.model.experts:
        kinds.append((dims.expert_groups(ranks, "dp"), expert, layout.expert_shards))
    contents = [
        (job.element_bytes * weights, 3),
        (job.optimizer_bytes * optimizer, 1),
    ]  # sharded from that stage
    outer = OUTER_STATE_BYTES * optimizer if job.diloco and job.diloco.momentum else 0
    holders, found = sum(map(len, job.stage_chunks)) // job.chunks, []
    for groups, parameters, shards in kinds:
        rows, counts = groups.reshape(-1, groups.shape[2]), np.repeat(parameters, groups.shape[1])
        found += [
            StatePart(rows, counts * each, shards if job.zero_stage >= stage else 1, holders)
            for each, stage in contents
            if each
        ]
        if outer:
            found.append(
                StatePart(rows, counts * outer / dims.islands, rows.shape[1], holders * dims.islands)
            )
    total = total or job.model.parameters * (dims.islands * sum(each for each, _ in contents) + outer)
    scale = total / sum(part.size.sum() for part in found)
    return [part._replace(size=part.size * scale) for part in found]


def divided(state: Sequence[StatePart], ranks: int, among_all: bool) -> Floats:
    """Each rank's bytes, if every byte is handled once: by all its replicas, or by the first to hold it."""
    size = np.zeros(ranks)
    for part in state:
        some = part.ranks if among_all else part.ranks[:, : part.shards]
        size[some] += part.size[:, None] / some.shape[1]
    return size


def held(state: Sequence[StatePart], ranks: int) -> Floats:
    """The bytes that each rank needs."""
    size = np.zeros(ranks)
    for part in state:
        size[part.ranks] += part.size[:, None] * part.holders / part.shards
    return size


def copies(part: StatePart) -> tuple[Ints, Floats]:
    """The groups of ranks that hold the very same bytes, and how many each does."""
    groups = part.ranks.reshape(len(part.ranks), -1, part.shards).swapaxes(1, 2)
    return groups.reshape(-1, groups.shape[2]), np.repeat(part.size * part.holders / part.shards, part.shards)
