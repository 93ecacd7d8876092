"""Offload: state that a GPU keeps in its host's memory, or in idle GPUs, and the copies that this takes.

| Offloaded   | Leaves the GPU                         | Comes back                             |
|---|---|---|
| activations | beside a layer's forward pass          | beside its backward pass               |
| parameters  | from a pool: once, after the update    | beside each pass that gathers them     |
| optimizer   | host: gradients, as they are reduced   | host: weights, after the CPUs' update  |
|             | pool: its state, beside the update     | pool: its state, beside the update     |

A block's pass ends when its compute and its copies have. The copies are flows, on links that others use too.
"""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Ints
from flowmodel.collectives.calls import CopyCall
from flowmodel.collectives.stream import hosts_of
from flowmodel.errors import InputError
from flowmodel.fabric import Fabric
from flowmodel.kernels.schedule import OFFLOAD, OPTIMIZER
from flowmodel.training.job import Job
from flowmodel.training.model.compute import Compute, Parameters
from flowmodel.training.model.memory import Memory, stage_memory
from flowmodel.training.model.shape import LayerKind
from flowmodel.training.parallel.blocks import Block, Blocks
from flowmodel.training.parallel.dims import ParallelPlan
from flowmodel.training.parallel.experts import busiest_gpu_tokens
from flowmodel.training.parallel.groups import Patterns
from flowmodel.training.parallel.keys import Offload, Place
from flowmodel.training.parallel.schedules import PassKind
from flowmodel.training.task_graph import CommPattern, Routine, Tasks, chain

_Moved = Counter[Place]  # bytes, by the place at their other end


class Offloaded(NamedTuple):
    """Bytes for each of a job's GPUs, in the two places."""

    host: float = 0.0
    pool: float = 0.0


def offload_room(job: Job, fabric: Fabric, gpus: Ints) -> Offloaded:
    """Return the bytes that each of the job's GPUs may keep elsewhere, or refuse if a place is missing."""
    keys = job.offload
    if keys is None:
        return Offloaded()
    places, host, pool = (keys.optimizer_place, keys.activations), 0.0, 0.0
    if "host" in places:
        hosts_of(fabric, gpus)
        host = (
            np.inf
            if keys.host_memory is None
            else keys.host_memory / np.bincount(fabric.gpu_node[gpus]).max()
        )
    if "pool" in places:
        idle, domain = _idle_gpus(fabric, gpus), fabric.gpu_domain
        sizes = np.array([node.gpu.memory for node in fabric.node_types])[fabric.gpu_type[idle]]
        room = np.bincount(domain[idle], sizes, domain.max() + 1)[domain[gpus]]
        if not room.all():
            raise InputError(
                f"job.offload needs a pool, but gpu{gpus[room.argmin()]} has no idle GPU in its scale-up "
                "domain. Leave some of every domain out of job.placement, or offload to the host.",
                "job.offload",
            )
        pool = (room / np.bincount(domain[gpus])[domain[gpus]]).min()
    return Offloaded(float(host), float(pool))


def _idle_gpus(fabric: Fabric, gpus: Ints) -> Ints:
    idle = np.setdiff1d(np.arange(fabric.gpus), gpus)
    return idle[np.isin(fabric.gpu_domain[idle], fabric.gpu_domain[gpus])]


def after_offload(job: Job, memory: Memory, shard: float, in_use: float) -> tuple[Memory, Offloaded]:
    """Divide a GPU's memory into what stays and what goes. `in_use` is the activations that must stay.

    Only its own `shard` of the parameters goes: whole weights and gradients that a pipeline holds do not.
    """
    keys = job.offload
    if keys is None:
        return memory, Offloaded()
    gone: dict[str, tuple[Place, float]] = {}
    if keys.optimizer_place:
        gone["optimizer"] = keys.optimizer_place, memory.optimizer
    if keys.optimizer_place == "host" and job.zero_stage >= 2:  # they add up on the host
        gone["gradients"] = "host", min(memory.gradients, shard * job.state_bytes.gradients)
    if keys.parameters:
        gone["weights"] = keys.parameters, min(memory.weights, shard * job.state_bytes.weights)
    if keys.activations:
        gone["activations"] = keys.activations, keys.share * max(memory.activations - in_use, 0.0)
    left = memory._replace(**{name: getattr(memory, name) - size for name, (_, size) in gone.items()})
    return left, Offloaded(
        *(sum(size for at, size in gone.values() if at == place) for place in ("host", "pool"))
    )


def kept_activations(job: Job, compute: Compute, kinds: tuple[LayerKind, ...], seed: int) -> float:
    """Return the bytes that those layers keep for one micro-batch's backward pass."""
    tokens = busiest_gpu_tokens(job, compute, seed) if job.model.experts else None
    return stage_memory(compute, kinds, False, False, 1, 1, 1, tokens).activations


class Offloading:
    """Weaves the copies into a model's blocks and into the optimizer's update."""

    def __init__(
        self,
        job: Job,
        keys: Offload,
        layout: ParallelPlan,
        compute: Compute,
        patterns: Patterns,
        tasks: Tasks,
    ) -> None:
        self.job, self.keys, self.layout, self.compute = job, keys, layout, compute
        self.patterns, self.tasks = patterns, tasks
        self._gpus = layout.dims.groups(patterns.gpus).reshape(job.pp, -1)
        self._pattern = cache(self._new_pattern)
        # Without overlap_dp, the gradients are reduced after the passes, and so leave after them.
        self._drains_in_passes = keys.optimizer_place == "host" and (job.overlap_dp or job.zero_stage >= 2)
        self._gathers_twice = job.framework.sharding_rule(job.zero_stage, job.pp > 1).gathers == 2

    def blocks(self, blocks: Blocks, reducing: PassKind) -> Blocks:
        """Return the blocks with their copies. Gradients are complete after a `reducing` pass."""
        job, keys, seed = self.job, self.keys, self.patterns.network.seed
        layers = {
            kind: self._block(
                block, keys.share * kept_activations(job, self.compute, (kind,), seed), reducing
            )
            for kind, block in blocks.layers.items()
        }
        embedding, head = (self._block(block, 0.0, reducing) for block in (blocks.embedding, blocks.head))
        return Blocks(blocks.tasks, embedding, head, layers)

    def _block(self, block: Block, activations: float, reducing: PassKind) -> Block:
        keys, shard = self.keys, self.layout.shard_of(block.parameters)
        saved, weights = (
            _moved(keys.activations, activations),
            _moved(keys.parameters, shard * self.job.weight_bytes),
        )
        again = weights if self._gathers_twice else _Moved()
        out, back = [saved, _Moved(), _Moved()], [weights, again + saved, _Moved()]
        paired = block.paired and self._block(block.paired, activations, reducing)

        def written() -> Block:
            forward, backward, deferred = map(self._beside, out, back, block.routines)
            return Block((forward, backward, deferred), block.parameters)

        plain = written()
        if not self._drains_in_passes:
            return replace(plain, paired=paired)
        out[reducing] = _moved("host", shard * self.job.grad_bytes)
        return replace(plain, paired=paired, draining=written())

    def update(self, parameters: Parameters, on_gpu: Routine, fixed_s: float) -> Routine:
        """Return the update of those parameters, which is `on_gpu` unless the CPUs run it.

        `fixed_s` is what the GPU spends even then.
        """
        job, tasks, shard = self.job, self.tasks, self.layout.shard_of(parameters)
        weights, state = shard * job.weight_bytes, shard * job.optimizer_bytes
        if self.keys.optimizer_place == "pool":
            leaving = state + weights * bool(self.keys.parameters)
            return self._beside(_moved("pool", leaving), _moved("pool", state), on_gpu)
        if self.keys.optimizer_place is None:
            return on_gpu
        gradients = shard * job.grad_bytes
        # The host's memory bounds the update: it reads gradients and state, and writes state and weights.
        _, rate = hosts_of(self.patterns.network.fabric, self.patterns.gpus)
        on_host = tasks.timer("cpu_optimizer", (gradients + 2 * state + weights) / rate.min(), OFFLOAD)
        return (
            self._beside(_moved("host", gradients * (not self._drains_in_passes)), _Moved(), chain())
            + tasks.compute("optimizer", fixed_s, OPTIMIZER)
            + on_host
            + tasks.wait(OFFLOAD)
            + self._beside(_Moved(), _moved("host", weights * (not self.keys.parameters)), chain())
        )

    def _beside(self, out: _Moved, back: _Moved, work: Routine) -> Routine:
        started = chain()
        for place, size in (out | back).items():
            started += self.tasks.start(self._pattern(place, out[place] / size, back[place] / size), size)
        return started + work + self.tasks.wait(OFFLOAD) if started else work

    def _new_pattern(self, place: Place, out: float, back: float) -> CommPattern:
        """Its size is the larger of the two ways."""
        network, gpus = self.patterns.network, self._gpus[:, self.patterns.kept]
        pool = _idle_gpus(network.fabric, self.patterns.gpus) if place == "pool" else None
        sent = np.full(len(gpus), gpus.shape[1] * (out + back))
        return CommPattern(
            f"{place}_copy", OFFLOAD, network, CopyCall(gpus.ravel(), pool, out, back), len(gpus), sent
        )


def _moved(place: Place | None, size: float) -> _Moved:
    return Counter({place: size} if place and size else {})
