"""Time one training step of a job on a network."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.chance import noted_draws
from flowmodel.collectives import CollectiveNetwork
from flowmodel.constants import Constants
from flowmodel.errors import collected_warnings, warn
from flowmodel.fabric.gpu import Gpu
from flowmodel.kernels import schedule as walker
from flowmodel.memo import Memo
from flowmodel.placement.ranks import JobRanks
from flowmodel.placement.section import allowed_gpus, follows_traffic, ordered_gpus
from flowmodel.spec import parse
from flowmodel.training.common_keys import Evaluator
from flowmodel.training.evaluators.auto import with_contention
from flowmodel.training.evaluators.full import evaluate_fully
from flowmodel.training.evaluators.quick import evaluate_quickly
from flowmodel.training.job import Job
from flowmodel.training.model.compute import Compute
from flowmodel.training.model.mixed import GpuMix, mix_of
from flowmodel.training.model.options import ComputeOptions
from flowmodel.training.parallel.balance import balanced
from flowmodel.training.parallel.dims import ParallelDims, resolve
from flowmodel.training.parallel.groups import Patterns
from flowmodel.training.parallel.offload import offload_room
from flowmodel.training.parallel.pipeline import transformer_graph
from flowmodel.training.parallel.streaming import streaming_graph, streams
from flowmodel.training.peak_memory import fullest_gpu
from flowmodel.training.phases import PhasedJob, phased_graph, phased_ranks
from flowmodel.training.slowdown import ComputeSlowdown, independent_pipelines, pipeline_paces, slowest_of
from flowmodel.training.task_graph import TaskGraph, Timing
from flowmodel.training.transformer import Transformer

AnyJob = Job | PhasedJob
J = TypeVar("J", Job, PhasedJob)

_KEPT_RANKS = 400_000  # of the grids whose patterns are kept
_KEPT_SHAPES = 8192
_shape = operator.attrgetter(*ComputeOptions.model_fields)


def parse_job(mapping: object, key: str = "job") -> AnyJob:
    """A scenario's job: one that lists its `phases`, or else a transformer."""
    if isinstance(mapping, Job | PhasedJob):
        return mapping
    if isinstance(mapping, Mapping) and "phases" in mapping:
        return parse(PhasedJob, mapping, key)
    return parse(Job, mapping, key)


def revised(job: J, changes: Mapping[str, Any]) -> J:
    """The job with some keys replaced, and checked again. None gives a key its default."""
    given = job.model_fields_set | ({"framework"} if isinstance(job, Job) else set())  # its default is slow
    keys = {name: getattr(job, name) for name in given} | dict(changes)
    return parse(type(job), {name: value for name, value in keys.items() if value is not None}, "job")


def gpus_wanted(job: AnyJob) -> int | None:
    """None if the job fills whatever it is offered."""
    if isinstance(job, PhasedJob):
        return job.gpus
    return job.dp and job.tp * job.cp * job.pp * job.dp


@dataclass(frozen=True)
class StepPlan:
    """A step that is laid out but not timed. `paces` are those of the pipelines that may be the slowest."""

    gpus: Ints
    graph: TaskGraph
    paces: Sequence[ComputeSlowdown]
    transformer: Transformer | None


@dataclass(frozen=True)
class Step:
    """A timed step, in its slowest pipeline. It is `simulated` unless the compiled walk gave its timing."""

    gpus: Ints
    graph: TaskGraph
    pace: ComputeSlowdown
    timing: Timing
    transformer: Transformer | None
    evaluator: Evaluator
    simulated: bool
    other_paces: Sequence[ComputeSlowdown] = ()  # of pipelines that may be the slowest in a later step

    @property
    def repeated_pace(self) -> ComputeSlowdown:
        """The slowdown over many steps: in each epoch, each stage's in its slowest pipeline."""
        return self.pace.worst_with(self.other_paces)

    @property
    def contended(self) -> bool:
        """Whether its time allows for communications that share links."""
        return self.evaluator != "quick"


def step_time(job: AnyJob, network: CollectiveNetwork, constants: Constants | None = None) -> float:
    """Seconds a step. `constants` replace the network's own for all but communication."""
    return time_step(job, network, constants).timing.time_s


def time_step(job: AnyJob, network: CollectiveNetwork, constants: Constants | None = None) -> Step:
    return StepModel(network, constants).time(job)


_computes: Memo[Compute] = Memo(_KEPT_SHAPES, lambda _: 1)


def compute_of(job: Job, gpu: Gpu, constants: Constants) -> Compute:
    """Jobs that compute alike share one, whatever their network: a sweep's points mostly do."""
    return _computes.get((_shape(job), gpu, constants), lambda: Compute(job, gpu, constants))


def _ranks(patterns: Patterns) -> int:
    return len(patterns.gpus) // (1 if patterns.kept.stop is None else 16) + 256


class _SeedlessPlan(NamedTuple):
    job: AnyJob
    inputs: tuple[bytes | None, Constants]  # the GPUs that it was given, and its constants
    plan: StepPlan
    warnings: list[str]


class _LatestPlan:
    found: _SeedlessPlan | None = None


def _is_planned_by_times(job: AnyJob, gpus: Ints | None) -> bool:
    """Whether laying the job out may time some traffic, which a hash can change."""
    return bool(isinstance(job, Job) and job.diloco) or (gpus is None and follows_traffic(job.placement))


class StepModel:
    """A network on which many jobs are timed. What they share is kept with the network, within bounds.

    `gpus`, wherever it is given, lists the GPUs by rank in place of the job's own placement.
    `times_only` says that few steps' bytes on links will be asked for, which spares solves inside nodes.
    """

    def __init__(
        self,
        network: CollectiveNetwork,
        constants: Constants | None = None,
        times_only: bool = False,
    ) -> None:
        self._times_only = times_only
        self.network = network
        self.constants = network.constants if constants is None else constants
        self.slowdown = _slowdown(network, self.constants)
        self._patterns = network.kept((Patterns, times_only), lambda: Memo(_KEPT_RANKS, _ranks))

    def with_constants(self, constants: Constants) -> "StepModel":
        """Return a model with other constants for all but communication, on the same network."""
        return StepModel(self.network, constants, self._times_only)

    def time(self, job: AnyJob, gpus: Ints | None = None) -> Step:
        return self.evaluate(self.plan(job, gpus), job.evaluator_used)

    def offered(self, job: AnyJob, free: Ints | None = None, count: int | None = None) -> Ints:
        """The GPUs that the job may take, in an order that does not depend on its layout."""
        fabric, seed = self.network.fabric, self.network.seed
        free = allowed_gpus(job.placement, fabric, seed) if free is None else free
        count = min(count or gpus_wanted(job) or len(free), len(free))
        return ordered_gpus(job.placement, fabric, free, seed, JobRanks(count))

    def placed(self, job: AnyJob, free: Ints | None = None) -> Ints:
        """Return the GPUs in rank order, by a placement that may look at the job's traffic and time it."""
        fabric, seed = self.network.fabric, self.network.seed
        free = allowed_gpus(job.placement, fabric, seed) if free is None else free
        if job.placement.kind == "packed":
            return ordered_gpus(job.placement, fabric, free, seed, JobRanks(len(free)))
        count = (
            len(phased_ranks(job, free)) if isinstance(job, PhasedJob) else resolve(job, len(free)).dims.gpus
        )

        def step_time(gpus: Ints) -> float:
            return self.time(job, gpus).timing.time_s

        ranks = JobRanks(count, lambda: self.plan(job, free).graph.calls(), step_time, free[:count])
        return ordered_gpus(job.placement, fabric, free, seed, ranks)

    def compute(self, job: Job, gpus: Ints) -> Compute:
        """Return the job's compute model on the slowest type among those GPUs."""
        return compute_of(job, self.network.fabric.slowest_node(gpus).gpu, self.constants)

    def mix(self, job: Job, stages: Ints) -> GpuMix | None:
        return mix_of(self.network.fabric, stages, lambda gpu: compute_of(job, gpu, self.constants))

    def healthy_pace(self, gpus: int) -> float:
        return 1.0 if self.network.spec.ideal else slowest_of(gpus, self.constants["step.speed_spread"])

    def transformer(self, job: Job, offered: Ints) -> Transformer:
        fabric, layout = self.network.fabric, resolve(job, len(offered))
        gpus = offered[: layout.dims.gpus]
        mix = self.mix(job, layout.dims.groups(gpus)) if fabric.other_nodes else None
        compute, seed = self.compute(job, gpus), self.network.seed
        even = Transformer(job, layout, compute, streams(job, fabric), mix, offload_room(job, fabric, gpus))
        if (quickest := balanced(layout, job, compute, seed)) == layout:
            return even
        found = replace(even, layout=quickest)  # unless that alone would run a stage out of memory
        return found if fullest_gpu(found, seed).fits or not fullest_gpu(even, seed).fits else even

    def plan(
        self, job: AnyJob, gpus: Ints | None = None, vet: Callable[[Transformer], None] | None = None
    ) -> StepPlan:
        """Lay a step out. `vet` may refuse a transformer before its graph is written.

        Another draw of a network takes over the first one's latest plan, unless that depends on the seed.
        """
        network, given = self.network, None if gpus is None else gpus.tobytes()
        latest = (network.origin or network).kept((StepPlan, self._times_only), _LatestPlan)
        found = latest.found
        if network.origin and found and found.job is job and found.inputs == (given, self.constants):
            plan, warnings = replace(found.plan, graph=found.plan.graph.on(network)), found.warnings
        else:
            with collected_warnings() as warnings, noted_draws(passed_on=True) as drawn:
                plan = self._plan(job, gpus, vet)
            if not (network.origin or drawn or _is_planned_by_times(job, gpus)):
                latest.found = _SeedlessPlan(job, (given, self.constants), plan, warnings)
        for message in warnings:
            warn(message)
        return plan

    def _plan(self, job: AnyJob, gpus: Ints | None, vet: Callable[[Transformer], None] | None) -> StepPlan:
        gpus = self.placed(job) if gpus is None else gpus
        if isinstance(job, PhasedJob):
            gpus = phased_ranks(job, gpus)
            graph = phased_graph(job, self.network, gpus, self.slowdown)
            return StepPlan(gpus, graph, pipeline_paces(self.network, gpus[None, None]), None)
        transformer = self.transformer(job, gpus)
        if vet:
            vet(transformer)
        return self.plan_of(transformer, gpus)

    def plan_of(self, transformer: Transformer, gpus: Ints, sampled: bool = False) -> StepPlan:
        """A `sampled` plan has only some of the traffic, and gives a lower bound: see `Patterns`."""
        gpus = gpus[: transformer.layout.dims.gpus]
        return StepPlan(
            gpus, self.graph(transformer, gpus, sampled), self._paces(transformer, gpus), transformer
        )

    def _paces(self, transformer: Transformer, gpus: Ints) -> list[ComputeSlowdown]:
        job, layout = transformer.job, transformer.layout
        healthy = self.healthy_pace(len(gpus))
        if self.network.stragglers or self.network.varies or transformer.mix:
            pipelines, speeds = (
                gpus[independent_pipelines(job, layout)],
                transformer.mix and transformer.mix.speeds,
            )
            return pipeline_paces(self.network, pipelines, healthy, speeds)
        return [ComputeSlowdown(np.full(job.pp, healthy))]

    def patterns(self, job: Job, dims: ParallelDims, gpus: Ints, sampled: bool = False) -> Patterns:
        key = dims, job.algorithms, sampled, gpus.tobytes()
        return self._patterns.get(
            key, lambda: Patterns(self.network, dims, gpus, job.algorithms, sampled, self._times_only)
        )

    def graph(self, transformer: Transformer, gpus: Ints, sampled: bool = False) -> TaskGraph:
        job = transformer.job
        patterns = self.patterns(job, transformer.layout.dims, gpus, sampled)
        parts = job, transformer.layout, transformer.compute, patterns, self.slowdown
        if transformer.streamed:
            return streaming_graph(*parts)
        if job.diloco is None:
            return transformer_graph(*parts)
        if not job.diloco.overlap_steps:
            return transformer_graph(*parts, inner_s=0.0)
        inner = StepPlan(gpus, transformer_graph(*parts), self._paces(transformer, gpus), transformer)
        return transformer_graph(*parts, inner_s=self.evaluate(inner, job.evaluator_used).timing.time_s)

    def evaluate(self, plan: StepPlan, evaluator: Evaluator = "auto", bounds: bool = True) -> Step:
        """Time a planned step. Faults that come and go need the full evaluator, asked for or not.

        `with_contention` tells what `bounds` are.
        """
        graph, paces, network = plan.graph, plan.paces, self.network
        evaluator, quick = "full" if network.varies else evaluator, None
        if not paces[0].epochs and (evaluator != "full" or len(paces) > 1):
            duration = graph.durations()
            timings = [evaluate_quickly(graph, pace.stages, duration) for pace in paces]
            paces, quick = [paces[_slowest(timings)]], timings[_slowest(timings)]
        if evaluator == "full" or quick is None:
            timings = [evaluate_fully(graph, pace, network) for pace in paces]
        else:
            timings = [
                quick if evaluator == "quick" else with_contention(graph, paces[0], network, quick, bounds)
            ]
        pace, timing = paces[_slowest(timings)], timings[_slowest(timings)]
        others = [each for each in paces if each is not pace]
        return Step(plan.gpus, graph, pace, timing, plan.transformer, evaluator, timing is not quick, others)


def _slowest(timings: Sequence[Timing]) -> int:
    return max(range(len(timings)), key=lambda index: timings[index].time_s)


def _slowdown(network: CollectiveNetwork, constants: Constants) -> Floats:
    """Per stream, the share of compute speed lost while it is busy. Pipeline sends take next to none."""
    slowdown = np.zeros(walker.STREAMS)
    if not network.spec.ideal:
        slowdown[[walker.CP, walker.EP, walker.DP]] = constants["step.overlap_slowdown"]
        slowdown[walker.TP] = constants["step.tp_overlap_slowdown"]
    return slowdown
