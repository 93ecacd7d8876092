"""The peak memory of a laid-out job: on each pipeline stage, and on the GPU that is fullest.

`model/memory.py` counts the bytes of one GPU. This module says what each stage holds under the schedule.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from flowmodel.constants import Constants
from flowmodel.fabric.gpu import Gpu
from flowmodel.training.model.memory import Memory, stage_memory
from flowmodel.training.model.shape import LayerKind
from flowmodel.training.parallel.diloco import outer_state_bytes
from flowmodel.training.parallel.experts import busiest_gpu_tokens, dispatch_buffer_bytes
from flowmodel.training.parallel.offload import Offloaded, after_offload, kept_activations
from flowmodel.training.parallel.outline import cut
from flowmodel.training.parallel.schedules import (
    StageChunks,
    chunks_deferred,
    chunks_held,
    folded_activations,
)
from flowmodel.training.transformer import Transformer

_Holding = tuple[tuple[LayerKind, ...], bool, bool]  # a stage's layers, and whether it has each end


class Fullest(NamedTuple):
    """The GPU whose memory is nearest to full, or furthest over."""

    stage: int
    memory: Memory
    gpu: Gpu
    usable: float  # bytes that the GPU's driver leaves to the job
    offloaded: Offloaded = Offloaded()  # the most that any GPU keeps elsewhere
    overflowing: str | None = None  # the place that has no room for that

    def allocated(self, constants: Constants) -> float:
        """Return the bytes of live tensors, which PyTorch reports as `max_memory_allocated`."""
        return self.memory.total - self.memory.slack - constants["memory.runtime_bytes"]

    @property
    def share(self) -> float:
        return self.memory.total / self.usable

    @property
    def fits(self) -> bool:
        return self.memory.total <= self.usable and self.overflowing is None


def usable_memory(gpu: Gpu, constants: Constants) -> float:
    """Return the bytes that a GPU's driver leaves. A job's workspace counts the context and NCCL."""
    return float(gpu.memory * constants["memory.usable_share"])


def stage_memories(transformer: Transformer, seed: int) -> list[Memory]:
    """Return the memory of each pipeline stage's fullest GPU."""
    return [memory for memory, _ in _memories(transformer, seed, range(transformer.job.pp))]


def fullest_gpu(transformer: Transformer, seed: int) -> Fullest:
    """Return the GPU whose memory is nearest to full. `seed` draws the load of the experts."""
    job, gpus = transformer.job, transformer.stage_gpus
    any_stage = transformer.mix or job.pipeline_schedule.fold
    stages = range(job.pp) if any_stage else _holdings(*_shape(transformer))[1]
    memories, elsewhere = zip(*_memories(transformer, seed, stages), strict=True)
    most = Offloaded(*map(max, zip(*elsewhere, strict=True)))
    places = zip(Offloaded._fields, most, transformer.offload_room, strict=True)
    overflowing = next((place for place, size, room in places if size > room), None)
    constants = transformer.compute.constants
    found = (
        Fullest(stage, memory, gpus[stage], usable_memory(gpus[stage], constants), most, overflowing)
        for stage, memory in zip(stages, memories, strict=True)
    )
    return max(found, key=attrgetter("share"))


def peak_memory(transformer: Transformer, seed: int) -> float:
    """Return the bytes that the job's fullest GPU holds at the peak of a step."""
    return fullest_gpu(transformer, seed).memory.total


def _shape(
    transformer: Transformer,
) -> tuple[tuple[LayerKind, ...], tuple[int, ...], StageChunks, tuple[int, ...]]:
    job, layout = transformer.job, transformer.layout
    held = chunks_held(job.schedule_name, job.pp, job.virtual_stages, layout.micro_batches, job.extra_warm_up)
    return job.layer_kinds, layout.chunk_layers, job.stage_chunks, held


@lru_cache(maxsize=1024)
def _holdings(
    kinds: tuple[LayerKind, ...],
    chunk_layers: tuple[int, ...],
    stage_chunks: StageChunks,
    held: tuple[int, ...],
) -> tuple[list[tuple[_Holding, int]], list[int]]:
    """What each stage has, with the most chunks' activations that it holds; and which may be the fullest."""
    chunks, pp = cut(kinds, chunk_layers), len(held)
    layers = [tuple(chain.from_iterable(chunks[chunk] for chunk in own)) for own in stage_chunks]
    most: dict[tuple[LayerKind, ...], int] = {}
    heaviest = []
    for stage in range(pp):
        if held[stage] > most.get(layers[stage], -1) or stage == pp - 1:
            most[layers[stage]] = held[stage]
            heaviest.append(stage)
    ends = [(own[0] == 0, own[-1] == len(chunks) - 1) for own in stage_chunks]
    return [((layers[stage], *ends[stage]), held[stage]) for stage in range(pp)], heaviest


def _memories(transformer: Transformer, seed: int, stages: Iterable[int]) -> list[tuple[Memory, Offloaded]]:
    """What each of these stages keeps on a GPU, and what it keeps elsewhere."""
    job, layout, compute = transformer.job, transformer.layout, transformer.compute
    tokens = busiest_gpu_tokens(job, compute, seed) if job.model.experts else None
    shards, holdings = (layout.dense_shards, layout.expert_shards), _holdings(*_shape(transformer))[0]
    buffers, fold, found = dispatch_buffer_bytes(job, compute), job.pipeline_schedule.fold, []
    for stage in stages:
        holding, held = holdings[stage]
        in_flight = _folded_in_flight(transformer, fold, stage, seed) if fold else held / job.virtual_stages
        memory = stage_memory(compute, *holding, in_flight, *shards, tokens, job.pp > 1, job.virtual_stages)
        if buffers or job.diloco:
            outer = outer_state_bytes(job, layout, compute.stage_parameters(*holding))
            memory = memory._replace(optimizer=memory.optimizer + outer, workspace=memory.workspace + buffers)
        if transformer.streamed:
            memory = memory._replace(weights=0.0, gradients=0.0, optimizer=0.0)
        elsewhere = Offloaded()
        if job.offload:
            shard = layout.shard_of(compute.stage_parameters(*holding))
            memory, elsewhere = after_offload(
                job, memory, shard, _activations_in_use(transformer, stage, seed)
            )
        found.append((memory.with_slack(compute.constants, in_flight), elsewhere))
    return found


def _activations_in_use(transformer: Transformer, stage: int, seed: int) -> float:
    """The most activations that offloading leaves on a stage's GPU.

    One layer's are in use while another's travel. Those that came back for a backward pass stay until its
    weight gradients are done, if the schedule defers those.
    """
    job, layout, compute = transformer.job, transformer.layout, transformer.compute
    chunks = cut(job.layer_kinds, layout.chunk_layers)
    own = [chunks[each] for each in job.stage_chunks[stage]]
    layer = max((kept_activations(job, compute, (kind,), seed) for kind in set(chain(*own))), default=0.0)
    chunk = max(kept_activations(job, compute, kinds, seed) for kinds in own)
    return max(
        2 * layer,
        chunk * chunks_deferred(job.schedule_name, job.pp, job.virtual_stages, layout.micro_batches, stage),
    )


def _folded_in_flight(transformer: Transformer, fold: str, stage: int, seed: int) -> float:
    """The peak of a stage's activations, over those of one micro-batch in both of its chunks."""
    job, layout = transformer.job, transformer.layout
    chunks = cut(job.layer_kinds, layout.chunk_layers)
    sizes = [
        kept_activations(job, transformer.compute, chunks[each], seed) for each in job.stage_chunks[stage]
    ]
    return float(
        (folded_activations(fold, job.pp, stage, layout.micro_batches) @ sizes).max() / (sum(sizes) or 1)
    )
