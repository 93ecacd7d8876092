"""The scenario's `reliability` section: which failures stop a job, and which only slow it down."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.collectives import CollectiveNetwork
from flowmodel.collectives.cost import summed_link_bytes
from flowmodel.errors import InputError, collected_warnings
from flowmodel.fabric import SCALE_OUT, Fabric
from flowmodel.fabric.arrays import SWITCH
from flowmodel.faults.damage import damaged
from flowmodel.faults.links import LinkFault, cables_at
from flowmodel.outcome import Addition, Columns
from flowmodel.registry import Table
from flowmodel.spec import Duration, Number, Spec, from_preset, parse, shipped
from flowmodel.training.slowdown import ComputeSlowdown
from flowmodel.training.step import Step, StepModel, StepPlan
from flowmodel.training.workload import step_link_bytes

FAILURE_RATES: Table[dict[str, Any]] = Table("set of failure rates", shipped("failure_rates.toml"))
DAY_S = 86400.0
# Llama 3 (arXiv:2407.21783) stopped 384 times in 54 days on 16,384 GPUs, not counting switches and cables.
GPU_FAILURES_PER_DAY = 384 / 54 / 16384
_UNNOTICED = 5e-4  # of a step

PerDay = Annotated[Number, Field(ge=0, le=1e6)]


class Reliability(Spec):
    """How often parts fail, and how long recovery takes. See docs/long-runs.md for the sources."""

    node_failures_per_day: PerDay | None = None
    """How often one node fails. By default 0.00347 for a node of 8 GPUs, and in proportion for others."""
    cable_failures_per_day: PerDay = 0.00057 / 30
    """How often one cable fails."""
    switch_failures_per_day: PerDay = 0.00051 / 30
    """How often one switch fails."""
    detection: Duration = 120.0
    """The time to notice a crash."""
    restart: Duration = 480.0
    """The time to start again, without the restore."""
    repair: Duration = DAY_S
    """How long a failed part stays down, if the job survives its failure."""

    @classmethod
    def of(cls, value: object) -> "Reliability":
        return parse(cls, from_preset(value, FAILURE_RATES, "reliability"), "reliability")


class Hazard(NamedTuple):
    """Parts that fail alike. If the job survives, each step takes `slowed_s` longer until the repair."""

    part: str
    quantity: int
    failures_per_day: float  # of all together
    fatal: bool
    slowed_s: float = 0.0


class JobFailures(NamedTuple):
    """The failures that one job meets."""

    spec: Reliability
    hazards: Sequence[Hazard]

    @property
    def mttf_s(self) -> float:
        """The mean time between the job's crashes."""
        per_day = sum(hazard.failures_per_day for hazard in self.hazards if hazard.fatal)
        return DAY_S / per_day if per_day > 1e-30 else math.inf

    def mean_speed(self, step_s: float) -> float:
        """Return the share of its full speed that the job keeps. The worst part under repair sets it."""
        speed, none_worse = 0.0, 1.0
        for hazard in sorted(self.hazards, key=lambda hazard: -hazard.slowed_s):
            if hazard.slowed_s:
                down = -math.expm1(-hazard.failures_per_day * self.spec.repair / DAY_S)
                speed += none_worse * down * step_s / (step_s + hazard.slowed_s)
                none_worse *= 1 - down
        return speed + none_worse

    def columns(self) -> Addition:
        table: Columns = {
            "part": [hazard.part for hazard in self.hazards],
            "quantity": [hazard.quantity for hazard in self.hazards],
            "failures_per_day": [hazard.failures_per_day for hazard in self.hazards],
            "effect": ["crash" if hazard.fatal else "slowdown" for hazard in self.hazards],
            "slowdown_s": [math.nan if hazard.fatal else hazard.slowed_s for hazard in self.hazards],
        }
        mttf_s = self.mttf_s if self.mttf_s < math.inf else None
        return Addition({"mttf_s": mttf_s}, ["mttf_s"], {"failures": lambda: table}, ["failures"])


def job_failures(spec: Reliability, step: Step, network: CollectiveNetwork) -> JobFailures:
    """Return the failures of a job's nodes, and of the scale-out cables and switches that it uses."""
    fabric = network.fabric
    nodes, each = len(np.unique(fabric.gpu_node[step.gpus])), spec.node_failures_per_day
    each = GPU_FAILURES_PER_DAY * fabric.node.gpus if each is None else each
    found = [Hazard("node", nodes, nodes * each, True)]
    kinds = list(_part_kinds(spec, fabric, step_link_bytes(step, network)))

    @cache
    def with_all() -> float:
        lasting = (
            CollectiveNetwork(fabric, network.spec, network.seed, network.constants)
            if network.varies
            else network
        )
        return _step_s(step, lasting)

    slowed_without = partial(_slowed_without, step, network, with_all)
    harmless = _harmless([cables for *_, cables in kinds if cables is not None], step, slowed_without)
    for part, count, rate, cables in kinds:
        slowed_s = None if cables is None else 0.0 if harmless else slowed_without(cables)
        found.append(Hazard(part, count, count * rate, slowed_s is None, slowed_s or 0.0))
    return JobFailures(spec, found)


def _part_kinds(
    spec: Reliability, fabric: Fabric, link_bytes: Floats
) -> Iterator[tuple[str, int, float, Ints | None]]:
    """Each kind of part, its number and rate, and a typical one's cables: None if a NIC depends on it."""
    live = (fabric.network == SCALE_OUT) & (fabric.capacity > 0)
    carried = np.repeat(link_bytes.reshape(-1, 2).sum(axis=1), 2) * live
    vertices = len(fabric.kind)
    from_nic = np.flatnonzero(live & (fabric.kind[fabric.tail] != SWITCH))
    nic, peer = fabric.tail[from_nic].astype(np.int64), fabric.head[from_nic]
    used = carried[from_nic] > 0
    if spec.cable_failures_per_day:
        only = np.zeros(len(carried) // 2, bool)
        only[from_nic[np.bincount(nic, minlength=vertices)[nic] == 1] // 2] = True
        for tier, count, typical in _groups(fabric.tier[::2], only, carried[::2]):
            cables = None if typical is None else np.array([typical])
            yield f"{fabric.tier_names[tier]} cable", count, spec.cable_failures_per_day, cables
    if spec.switch_failures_per_day:
        peers = np.bincount(np.unique(nic * vertices + peer) // vertices, minlength=vertices)
        only = np.zeros(vertices, bool)
        only[peer[used & (peers[nic] == 1)]] = True
        through = np.bincount(fabric.tail, carried, vertices) * (fabric.kind == SWITCH)
        for part, count, typical in _groups(fabric.part, only, through):
            cables = None if typical is None else cables_at(fabric, typical, SCALE_OUT)
            yield fabric.parts[part].label, count, spec.switch_failures_per_day, cables


def _groups(label: Ints, vital: Bools, load: Floats) -> Iterator[tuple[int, int, int | None]]:
    """The loaded parts by label: how many are vital, and how many are not, with the one of median load."""
    for each in np.unique(label[load > 0]).tolist():
        members = np.flatnonzero((label == each) & (load > 0))
        spare = members[~vital[members]]
        if len(spare) < len(members):
            yield each, len(members) - len(spare), None
        if len(spare):
            yield each, len(spare), int(spare[np.argsort(load[spare], kind="stable")[len(spare) // 2]])


def _harmless(failures: Sequence[Ints], step: Step, slowed_without: Callable[[Ints], float | None]) -> bool:
    """Whether the job hardly notices all of them at once, which spares routing around each."""
    if len(failures) < 3:
        return False
    slowed_s = slowed_without(np.unique(np.concatenate(failures)))
    return slowed_s is not None and slowed_s < _UNNOTICED * step.timing.time_s


def _slowed_without(
    step: Step, network: CollectiveNetwork, with_all: Callable[[], float], cables: Ints
) -> float | None:
    """The seconds that a step gains when its traffic is routed around the cables. None if it cannot be."""
    fabric, graph = network.fabric, step.graph
    broken = damaged(fabric, [LinkFault("reliability", "a failure", cables, 0.0, 0.0, math.inf)])
    nics = fabric.gpu_nics[step.gpus].ravel()
    before, after = (each.subnet(SCALE_OUT).island[nics] for each in (fabric, broken))
    if len(np.unique(after)) > len(np.unique(before)):
        return None
    counts = graph.exchange_counts().sum(axis=1)
    costs = [each.cost() for each, sent in zip(graph.exchanges, counts, strict=True) if sent]
    runs = [(cost.solved, cost.payload) for cost in costs]
    if not runs or not summed_link_bytes(runs).reshape(-1, 2)[cables].any():
        return 0.0
    try:
        with collected_warnings():
            without = _step_s(step, CollectiveNetwork(broken, network.spec, network.seed, network.constants))
    except InputError:  # the routing scheme has no way around
        return None
    return max(without - with_all(), 0.0)


def _step_s(step: Step, network: CollectiveNetwork) -> float:
    """The step's time by its own evaluator, on a network with no faults that come and go."""
    if all(each.pattern.network is network for each in step.graph.exchanges):
        graph = step.graph
    else:
        graph = step.graph.on(network if step.contended else network.reseeded(network.seed, lean=True))
    plan = StepPlan(step.gpus, graph, [ComputeSlowdown(step.pace.stages)], step.transformer)
    return StepModel(network).evaluate(plan, step.evaluator, bounds=False).timing.time_s
