"""A transformer as it is laid out on its GPUs, which its memory and its task graph both start from."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from flowmodel.fabric.gpu import Gpu
from flowmodel.training.job import Job
from flowmodel.training.model.compute import Compute
from flowmodel.training.model.mixed import GpuMix
from flowmodel.training.parallel.dims import ParallelPlan
from flowmodel.training.parallel.offload import Offloaded


@dataclass(frozen=True)
class Transformer:
    """What a step of a transformer has beyond its graph."""

    job: Job
    layout: ParallelPlan
    compute: Compute
    streamed: bool = False  # its weights stay in the fabric's store
    mix: GpuMix | None = None  # if its GPUs are of several types
    offload_room: Offloaded = field(default_factory=Offloaded)  # the most that each GPU may keep elsewhere

    @cached_property
    def key(self) -> Hashable:
        """All that its memory and its tasks depend on, as the key of a cache."""
        return (
            self.job,
            self.layout,
            self.compute,
            self.streamed,
            self.mix and self.mix.smallest,
            self.offload_room,
        )

    @property
    def stage_gpus(self) -> tuple[Gpu, ...]:
        """For each stage, its GPU with the least memory."""
        return self.mix.smallest if self.mix else (self.compute.gpu,) * self.job.pp
