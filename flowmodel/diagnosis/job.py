"""Diagnoses a training job from its log and its ranks' traces, against the model and against a good run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.calibration.measured_job import COMPUTE_PARTS, check_same_job, stages_of, timed_collectives
from flowmodel.calibration.observations import SICK
from flowmodel.collectives import CollectiveNetwork
from flowmodel.diagnosis.result import Diagnosis, Entry
from flowmodel.errors import InputError, collected_warnings
from flowmodel.formats.measured.files import MeasuredFiles
from flowmodel.formats.measured.kineto import RankTrace
from flowmodel.formats.measured.training_logs import TrainingLog
from flowmodel.planning import plan_scenario
from flowmodel.result import Result
from flowmodel.training import AnyJob, Step, report
from flowmodel.training.planner.keys import describe_layout
from flowmodel.training.step import StepModel
from flowmodel.units import format_size, format_time

PARTS = ("compute", "communication", "loader", "idle")
_CAUSES = ("slow_compute", "slow_communication", "stalled_loader", "idle_gpu")
_ADVICE = (
    "Check the GPUs' clocks and power limits, and that the job's kernels are those of the scenario.",
    "Run nccl-tests on the job's hosts, if you have not: `flowmodel.diagnose` without files lists them.",
    "The GPU waits for the data loader. Give it more workers, or faster storage.",
    "The GPU waits for its host. Look for synchronization, logging or garbage collection in the step.",
)
_RANGE = 0.15  # of the predicted time of a step's part
_NOTABLE = 0.05  # of a step
_WASTEFUL = 0.2  # of a step spent waiting, from which other layouts are searched


@dataclass(frozen=True)
class MeasuredRun:
    """One run of a job: its log, the traces of some of its ranks, or both."""

    log: TrainingLog | None
    traces: Sequence[RankTrace]

    @cached_property
    def parts(self) -> Floats:
        """The seconds of each of `PARTS` in a step, with a row for each trace."""
        parts = np.array([list(trace.parts().values()) for trace in self.traces]).reshape(-1, len(PARTS))
        if self.log:  # the profiler slows the host, so idling that the log's steps lack is the profiler's own
            parts[:, 3] -= (parts.sum(axis=1) - self.log.steady.mean()).clip(0, parts[:, 3])
        return parts

    @property
    def step_s(self) -> float:
        return self.log.step_s if self.log else float(self.parts.sum(axis=1).mean())

    @property
    def settings(self) -> dict[str, int]:
        gpus = self.traces[0].world_size if self.traces else None
        return ({"gpus": gpus} if gpus else {}) | (self.log.settings if self.log else {})


def runs_in(files: MeasuredFiles) -> list[MeasuredRun]:
    """Return the runs in some files, fastest first. A second log or trace of a rank is another run."""
    traced: list[dict[int, RankTrace]] = []
    for trace in files.traces:
        if all(trace.rank in ranks for ranks in traced):
            traced.append({})
        next(ranks for ranks in traced if trace.rank not in ranks)[trace.rank] = trace
    count = max(len(traced), len(files.logs))
    uneven = any(ranks.keys() != traced[0].keys() for ranks in traced)
    if count > 2 or uneven or 0 < min(len(traced), len(files.logs)) < count:
        raise InputError(
            "These files are of several runs, and it is unclear which belong together. Give one run's "
            "log and one trace for each rank, and those of a good run with `good=`.",
            place=(files.logs or files.traces)[-1].path,
        )
    runs = [
        MeasuredRun(files.logs[at] if files.logs else None, list(traced[at].values()) if traced else [])
        for at in range(count)
    ]
    return sorted(runs, key=lambda run: run.step_s)


def diagnose_job(
    found: Diagnosis,
    result: Result,
    network: CollectiveNetwork,
    runs: tuple[MeasuredRun | None, MeasuredRun],
    hosts: dict[int, str],
) -> None:
    """Add a run's parts and causes to a diagnosis. `runs` are any good one, and the one in question."""
    (good, run), job, summary = runs, result.scenario.workload, result.summary
    assert isinstance(job, AnyJob)
    with result.scenario.settings.reading(), collected_warnings():
        step = StepModel(network).time(job)
    try:
        check_same_job(job, len(step.gpus), [run.log] if run.log else [], run.traces)
    except InputError:
        if good is None or run.traces or not run.log:
            raise
        # The scenario may be that of the good run, and a setting the very thing that changed.
        check_same_job(job, len(step.gpus), [good.log or run.log], [])
    whole = summary["time_s"]
    found.parts.append(_row("step", run.step_s, whole, summary["time_low_s"], summary["time_high_s"]))
    if run.traces:
        _judge_parts(found, run, step, _predicted(step, result, run), network, hosts)
    explained = any(each.cause in (*_CAUSES, "late_rank") for each in found.findings)
    if found.parts[0].verdict != "within" and not (run.step_s > whole and explained):
        ratio = (
            f"A step takes {format_time(run.step_s)}, which is {run.step_s / whole:.2f} times the prediction."
        )
        if run.step_s < whole:
            found.note("faster_than_predicted", f"{ratio} Check the scenario, or calibrate it to this run.")
        else:
            hint = (
                "No part stands out."
                if run.traces
                else "A profiler trace of a few ranks would say which part."
            )
            found.note("slow_step", f"{ratio} {hint}")
    if run.traces and (compute := found.parts[1]).verdict == "fast" and found.parts[0].verdict != "fast":
        found.note(
            "faster_than_predicted",
            f"Compute takes {format_time(compute.measured_s)}, against {format_time(compute.predicted_s)} "
            "predicted. Check that the scenario is of the traced job, or the other parts are misjudged too.",
        )
    if run.log:
        _judge_log(found, run.log, summary.get("memory_bytes"))
    _judge_layout(found, result, step)
    if good:
        _compare(found, good, run)


def _row(part: str, measured: float, predicted: float, low: float, high: float) -> Entry:
    verdict = "slow" if measured > high else "fast" if measured < low else "within"
    return Entry(
        part=part, measured_s=measured, predicted_s=predicted, low_s=low, high_s=high, verdict=verdict
    )


def _predicted(step: Step, result: Result, run: MeasuredRun) -> Floats:
    """The model's `PARTS` for each traced rank. A trace shows the pipeline's bubble as waiting for a send."""
    parts, stall = report.breakdown(step), result.summary.get("data_stall_s", 0.0)
    compute = np.sum([parts[name] for name in COMPUTE_PARTS], axis=0)[stages_of(step, run.traces)]
    waiting = np.maximum(result.summary["time_s"] - compute - stall, 0.0)
    return np.column_stack(np.broadcast_arrays(compute, waiting, stall, 0.0))


def _judge_parts(
    found: Diagnosis,
    run: MeasuredRun,
    step: Step,
    predicted: Floats,
    network: CollectiveNetwork,
    hosts: dict[int, str],
) -> None:
    slack = _NOTABLE * predicted[0].sum()
    for at, part in enumerate(PARTS):
        measured, middle = float(run.parts[:, at].mean()), float(predicted[:, at].mean())
        margin = max(_RANGE * middle, slack)
        found.parts.append(_row(part, measured, middle, max(middle - margin, 0.0), middle + margin))
    for each in sorted(timed_collectives(run.traces, step.gpus), key=lambda each: -each.seconds * each.calls):
        expected = network.collective(each.op, each.groups, float(each.size)).time_s
        sizes = Entry(op=each.op, gpus=each.groups.shape[1], size_bytes=each.size, calls=each.calls)
        found.collectives.append(
            Entry(sizes, measured_s=each.seconds, fastest_s=each.fastest_s, predicted_s=expected)
        )
    late = _late_ranks(found, run, step, predicted, hosts)
    # The others wait for a late rank, so only its own waits say anything of the network.
    typical = np.median(np.delete(run.parts - predicted, late, axis=0), axis=0)
    typical[1] = (run.parts - predicted)[late, 1].min() if late else typical[1]
    for at, part in enumerate(PARTS):
        expected = float(predicted[:, at].mean())
        # Collectives that take longer also take more of the GPU from the kernels beside them.
        crowded = part == "compute" and typical[1] > max(_RANGE * predicted[:, 1].mean(), slack)
        if typical[at] <= max(_RANGE * expected * (1 + crowded), slack):
            continue
        text = f"In a step, {part} takes {format_time(typical[at])} more than the "
        text += f"{format_time(expected)} predicted."
        best, due = (
            sum(row[key] * row.calls for row in found.collectives) for key in ("fastest_s", "predicted_s")
        )
        usual = sum(row.measured_s * row.calls for row in found.collectives)
        if part == "communication" and best * SICK < due and usual - best > typical[at] / 2:
            text += " At their fastest the collectives run as predicted, so they wait for an untraced rank."
            found.note("late_rank", f"{text} Give the traces of more ranks.")
        else:
            doubt = " Waiting for a rank that is not traced would look the same." * (
                len(run.traces) < len(step.gpus)
            )
            found.note(_CAUSES[at], f"{text}{doubt * (part == 'communication')} {_ADVICE[at]}")


def _late_ranks(
    found: Diagnosis, run: MeasuredRun, step: Step, predicted: Floats, hosts: dict[int, str]
) -> list[int]:
    """Name the ranks whose own work takes longer than their peers', and return their rows."""
    own, fabric, late = [0, 2, 3], found.fabric, []
    # Stages compute different amounts, so each rank's compute is scaled to the mean prediction.
    work = run.parts.copy()
    work[:, 0] *= (predicted[:, 0].mean() + 1e-12) / (predicted[:, 0] + 1e-12)
    stages, total = stages_of(step, run.traces), work[:, own].sum(axis=1)
    for at in np.argsort(-total).tolist():
        peers = np.flatnonzero(stages == stages[at])
        margin = _NOTABLE if len(peers) > 1 else _RANGE
        peers = peers if len(peers) > 1 else np.arange(len(total))
        usual = work[peers[np.argsort(total[peers])[(len(peers) - 1) // 2]]]
        extra = (work[at] - usual)[own]
        if extra.sum() <= margin * run.parts[at].sum():
            continue
        late.append(at)
        rank, part = run.traces[at].rank, own[extra.argmax()]
        gpu = int(step.gpus[rank])
        node, device = divmod(gpu, fabric.node.gpus)
        host = hosts.get(node, fabric.hosts[node])
        text = f"Rank {rank} on {host} is {format_time(extra.sum())} late in each step, "
        text += f"mostly in {PARTS[part]} time."
        found.note("late_rank", f"{text} The others wait for it. {_ADVICE[part]}")
        speed = max(
            round(float(usual[0] / work[at, 0] if part == 0 else usual[own].sum() / total[at]), 2), 0.01
        )
        name = host if part else f"{host}.gpu{device}"
        found.suspect_links[name] = np.flatnonzero(fabric.tail == gpu)
        case = Entry(
            name=name, kind="host" if part else "gpu", speed=speed, evidence=text, logs=[run.traces[at].path]
        )
        fault = None if part else {"gpu": gpu, "speed": speed}
        found.suspects.append(
            Entry(case, rank=rank, alike=[], next_test=None, fault=fault, cost_s=None, cost_share=None)
        )
    return late


def _judge_log(found: Diagnosis, log: TrainingLog, predicted_bytes: float | None) -> None:
    for row in found.parts:
        row.update(measured_bytes=None, predicted_bytes=None)
    if log.memory and predicted_bytes:
        name = "allocated" if "allocated" in log.memory else "reserved"
        sizes = {"measured_bytes": log.memory[name], "predicted_bytes": predicted_bytes}
        found.parts.append(Entry(dict.fromkeys(found.parts[0]), part=f"memory {name}", **sizes))
    if (lost := log.steady.mean() - log.step_s) > _NOTABLE * log.step_s:
        found.note(
            "stalls",
            f"Some iterations stall, the longest for {format_time(log.steady.max())}, which adds "
            f"{format_time(lost)} to the mean step. Look at checkpoints, evaluation and the data loader.",
        )


def _judge_layout(found: Diagnosis, result: Result, step: Step) -> None:
    whole = result.summary["time_s"]
    if (
        step.transformer is None
        or sum(result.summary[name] for name in COMPUTE_PARTS) > (1 - _WASTEFUL) * whole
    ):
        return
    try:
        with collected_warnings():
            ranking = plan_scenario(result.scenario, {}, 1)
    except InputError:  # no layout fits, or the job is of a kind that is not searched
        return
    if (best := ranking.rows[0])["time_s"] < (1 - 2 * _NOTABLE) * step.timing.time_s:
        keys = describe_layout(ranking.winner)
        found.note(
            "poor_layout",
            f"Even as predicted, this layout takes {format_time(step.timing.time_s)} a step. "
            f"With {keys} it would take {format_time(best['time_s'])}. `flowmodel.plan` lists others.",
        )


def _compare(found: Diagnosis, good: MeasuredRun, bad: MeasuredRun) -> None:
    times = {"step": (good.step_s, bad.step_s)}
    if good.traces and bad.traces:
        medians = (np.median(run.parts, axis=0).tolist() for run in (good, bad))
        times |= dict(zip(PARTS, zip(*medians, strict=True), strict=True))
    found.changes += (Entry(part=part, good_s=a, bad_s=b, change_s=b - a) for part, (a, b) in times.items())
    text = f"A step went from {format_time(good.step_s)} to {format_time(bad.step_s)}."
    for row in found.changes[1:]:
        if row.change_s > _NOTABLE * good.step_s:
            text += f" Its {row.part} time grew by {format_time(row.change_s)}."
    if differing := [key for key, value in good.settings.items() if bad.settings.get(key, value) != value]:
        keys = ", ".join(f"{key} from {good.settings[key]:,} to {bad.settings[key]:,}" for key in differing)
        text += f" The settings changed: {keys}."
    for name, before in good.log.memory.items() if good.log and bad.log else ():
        if bad.log and abs((after := bad.log.memory.get(name, before)) - before) > _NOTABLE * before:
            text += f" The memory {name} went from {format_size(before)} to {format_size(after)}."
    found.findings.insert(0, Entry(cause="change", text=text))
