"""The `jobs` workload: several jobs that iterate on one fabric."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives import CollectiveNetwork
from flowmodel.errors import warn
from flowmodel.fabric import Fabric
from flowmodel.fabric.nodelists import format_nodes
from flowmodel.multijob.aggregation import aggregator_capacity
from flowmodel.multijob.contention import LinkUse, Record, contend, timeline
from flowmodel.multijob.footprints import Footprint, Meetings
from flowmodel.multijob.tenants import Tenancy, Tenant, seated
from flowmodel.outcome import TASK_WORK, Columns, Outcome, Scalar, columns_of
from flowmodel.training import Job, Step
from flowmodel.training.parallel.dims import resolve
from flowmodel.training.planner.keys import layout_columns
from flowmodel.training.step import StepModel, revised
from flowmodel.training.workload import laid_out, memory_summary, step_events, step_link_bytes, throughput

_SHOWN = "name", "gpus", "time_s", "p99_time_s", "alone_s", "slowdown", "shared_links", "goodput"


class JobsRun(NamedTuple):
    """Several jobs after they have run together: their traffic, where it meets, and each one's steps."""

    jobs: Sequence[Footprint]
    meetings: Meetings
    records: Sequence[Record]
    fits: Sequence[bool]
    link_use: LinkUse | None

    def mean_steps(self) -> list[Step]:
        """Return each job's step with its mean time among the others."""
        times = (float(record.time_s.mean()) for record in self.records)
        return [
            replace(job.step, timing=job.step.timing._replace(time_s=time_s))
            for job, time_s in zip(self.jobs, times, strict=True)
        ]


def run_jobs(tenancy: Tenancy, network: CollectiveNetwork, overrides: Iterable[str] = ()) -> Outcome:
    """Place several jobs on the fabric, and time their steps as they contend for its links."""
    steps = lay_out(tenancy.tenants, StepModel(network), overrides)
    return jobs_outcome(tenancy, network, contended_run(tenancy, network, steps))


def contended_run(tenancy: Tenancy, network: CollectiveNetwork, steps: Sequence[Step]) -> JobsRun:
    """Run the jobs' laid-out steps together."""
    tenants, sharing = tenancy.tenants, tenancy.sharing
    aggregators = aggregator_capacity(network, sharing.aggregation_rate)
    jobs, fits = [], []
    for tenant, step in zip(tenants, steps, strict=True):
        with tenant.speaking():
            jobs.append(Footprint.of(tenant, step, network, aggregators))
            fits.append(_fits(step, network.seed))
    meetings = Meetings(jobs, network, aggregators)
    records, link_use = contend(jobs, meetings, sharing)
    _warn_of_idle_settings(tenancy, jobs, meetings, network, records)
    return JobsRun(jobs, meetings, records, fits, link_use)


def jobs_outcome(tenancy: Tenancy, network: CollectiveNetwork, run: JobsRun) -> Outcome:
    """Return the summary and tables of jobs that have run together."""
    tenants, sharing, fabric = tenancy.tenants, tenancy.sharing, network.fabric
    jobs, meetings, records, fits, use = run
    steps = [job.step for job in jobs]
    time_s = np.array([record.time_s.mean() for record in records])
    slowdown = time_s / [record.alone_s for record in records]
    summary: dict[str, Scalar] = {
        "time_s": time_s.max(),
        "mean_slowdown": slowdown.mean(),
        "max_slowdown": slowdown.max(),
        "most_slowed_job": tenants[slowdown.round(9).argmax()].name,
        "jobs": len(jobs),
        "gpus": sum(len(step.gpus) for step in steps),
        "shared_links": int((meetings.users[: len(fabric.capacity)] > 1).sum()),
        "fits": all(fits),
        "approximate": any(each.cost().solved.approximate for step in steps for each in step.graph.exchanges),
    }
    entry = np.array([tenant.entry for tenant in tenants])
    for index, name in enumerate(tenancy.names):
        summary[f"job_{name}_step_s"] = time_s[entry == index].mean()
    return Outcome(
        f"{len(jobs):,} job{'s' * (len(jobs) > 1)} on {summary['gpus']:,} of {fabric.gpus:,} GPUs",
        summary,
        (lambda: use.payload * time_s.max())
        if use
        else partial(_link_bytes, steps, time_s.max() / time_s, network),
        headline=("mean_slowdown", "max_slowdown"),
        tables={
            "jobs": partial(_jobs_table, run, fabric),
            "steps": partial(_steps_table, tenants, records, sharing.warmup_steps),
            "shared_links": partial(_shared_table, jobs, meetings, network),
            "timeline": partial(timeline, jobs, meetings, sharing),
        },
        printed=("jobs",),
        shown={"jobs": _SHOWN},
        line_rate=use.line_rate if use else None,
        events=(sharing.warmup_steps + sharing.steps)
        * sum(step_events(step) + 8 * TASK_WORK for step in steps),
    )


def lay_out(
    tenants: Sequence[Tenant], model: StepModel, overrides: Iterable[str], contended: bool = False
) -> list[Step]:
    """Time each job alone on its own GPUs. A search for a layout holds the keys that `overrides` set.

    Unless they must be `contended`, the quick evaluator will do, since they are then run together.
    """
    dotted = list(overrides)

    def step_on(tenant: Tenant, free: Ints) -> Step:
        job, prefix = tenant.job, f"{tenant.key}."
        if isinstance(job, Job) and job.layout is not None:
            held = [key.removeprefix(prefix) for key in dotted if key.startswith(prefix)]
            return laid_out(model, job, held, model.offered(job, free, tenant.gpus)[: tenant.gpus])
        if isinstance(job, Job) and tenant.gpus:
            job = revised(job, {"dp": resolve(job, tenant.gpus).dims.dp})
        return model.evaluate(
            model.plan(job, model.placed(job, free)), job.evaluator_used if contended else "quick"
        )

    return seated(tenants, model.network.fabric, model.network.seed, step_on)


def _fits(step: Step, seed: int) -> bool:
    if (transformer := step.transformer) is None:
        return True
    for note in transformer.compute.notes:
        warn(note)
    return bool(memory_summary(transformer, seed)["fits"])


def _warn_of_idle_settings(
    tenancy: Tenancy,
    jobs: Sequence[Footprint],
    meetings: Meetings,
    network: CollectiveNetwork,
    records: Sequence[Record],
) -> None:
    sharing = tenancy.sharing
    if sharing.aggregation_rate and not meetings.users[len(network.capacity) :].any():
        warn(
            "sharing.aggregation_rate has no effect: no job reduces in switches. Try algorithms: {dp: sharp}."
        )
    if sharing.interleave == "cassini" and meetings.users.max() > 1 and not any(r.shift_s for r in records):
        warn("CASSINI shifts no job: their steps are too unlike to keep time, or no shift would help.")
    end_s = max(record.start_s[-1] + record.time_s[-1] for record in records)
    if network.varies and network.epochs[0].end_s >= end_s:
        warn(f"The jobs end after {end_s:.3g} s, before any timed fault comes or goes. Raise sharing.steps.")


def _link_bytes(steps: Sequence[Step], repeats: Floats, network: CollectiveNetwork) -> Floats:
    total = np.zeros(len(network.capacity))
    for step, count in zip(steps, repeats.tolist(), strict=True):
        total += count * step_link_bytes(step, network)
    return total


def _jobs_table(run: JobsRun, fabric: Fabric) -> Columns:
    jobs, meetings = run.jobs, run.meetings
    rows: list[dict[str, Scalar]] = []
    for index, (job, record) in enumerate(zip(jobs, run.records, strict=True)):
        time_s, keys = float(record.time_s.mean()), job.tenant.job
        rows.append(
            {
                "name": job.tenant.name,
                "gpus": len(job.step.gpus),
                "time_s": time_s,
                "p99_time_s": float(np.percentile(record.time_s, 99)),
                "worst_time_s": record.time_s.max(),
                "alone_s": record.alone_s,
                "slowdown": time_s / record.alone_s,
                "shared_links": int((meetings.shared_rows(index) < len(fabric.capacity)).sum()),
                "shares_with": ", ".join(jobs[other].tenant.name for other in meetings.others(index)),
                "nodes": format_nodes(fabric.gpu_node[job.step.gpus], fabric),
                "steps": len(record.time_s),
                "shift_s": record.shift_s,
                "fits": run.fits[index],
            }
        )
        rows[-1] |= throughput(keys, job.step, time_s)
        if job.step.transformer and isinstance(keys, Job) and keys.layout:
            rows[-1] |= layout_columns(job.step.transformer.job)
    return columns_of(rows)


def _steps_table(tenants: Sequence[Tenant], records: Sequence[Record], first: int) -> Columns:
    counts = [len(record.time_s) for record in records]
    return {
        "name": np.repeat(np.array([tenant.name for tenant in tenants], object), counts),
        "step": np.concatenate([first + np.arange(count) for count in counts]),
        "start_s": np.concatenate([record.start_s for record in records]),
        "time_s": np.concatenate([record.time_s for record in records]),
    }


def _shared_table(jobs: Sequence[Footprint], meetings: Meetings, network: CollectiveNetwork) -> Columns:
    """A row for each job on each link that it shares, and on each switch in which it and others reduce."""
    fabric, links = network.fabric, len(network.capacity)
    rows, sizes = [meetings.shared_rows(index) for index in range(len(jobs))], []
    for job, own in zip(jobs, rows, strict=True):
        size = np.zeros(len(meetings.users))
        size[:links] = step_link_bytes(job.step, network)
        if len(size) > links:
            size[links:] = sum(count * each.row_bytes(len(size))[links:] for each, count in job.sent())
        sizes.append(size[own])
    row, vertices = np.concatenate(rows), np.arange(len(fabric.kind))
    tier = np.concatenate([fabric.tier, np.full(len(vertices), -1)])[row]
    return {
        "name": np.repeat(np.array([job.tenant.name for job in jobs], object), list(map(len, rows))),
        "src": fabric.names(np.concatenate([fabric.tail, vertices])[row]),
        "dst": fabric.names(np.concatenate([fabric.head, vertices])[row]),
        "tier": np.array([*fabric.tier_names, "aggregation"], object)[tier],
        "jobs": meetings.users[row],
        "step_bytes": np.concatenate(sizes),
    }
