"""The summary and tables of a queue that has run."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.outcome import Columns, Outcome, Scalar
from flowmodel.scheduling.jobs import QueuedJob
from flowmodel.scheduling.simulator import HISTORY_COLUMNS, INSTANT_S, QueueSimulator

HOUR_S = 3600.0
SHORT_S = 10.0  # a job's slowdown is relative to at least this, so that the briefest do not swamp the mean
_HEADLINE = (
    "mean_wait_s",
    "mean_completion_s",
    "gpu_utilization",
    "gpu_utilization_while_arriving",
    "deadlines_met_share",
)
_LOSSES = ("queueing", "placement", "contention", "restart")
_SHOWN = ("name", "gpus", "submit_s", "wait_s", "completion_s", "slowdown", "preemptions")


def queue_outcome(
    queue: QueueSimulator, jobs: Sequence[QueuedJob], counts: Mapping[str, Scalar], placement: str
) -> Outcome:
    """Return the outcome of a finished run. `jobs` are in the file's order, and `counts` join the summary."""
    history = dict(zip(HISTORY_COLUMNS, np.reshape(queue.history, (-1, len(HISTORY_COLUMNS))).T, strict=True))
    table, first_s = _jobs_table(jobs), queue.jobs[0].submit_s
    done = ~np.isnan(table["finish_s"])
    ran = {name: column[done] if done.any() else np.zeros(1) for name, column in table.items()}
    time_s = float(max(ran["finish_s"].max(), queue.jobs[-1].submit_s)) - first_s
    spans = np.diff(np.clip(history["time_s"], first_s, first_s + time_s), append=first_s + time_s)
    last_s = queue.jobs[-1].submit_s
    open_spans = np.diff(np.clip(history["time_s"], first_s, last_s), append=last_s)
    capacity, slowdown = queue.cluster.gpus * time_s or 1.0, np.maximum(ran["slowdown"], 1e-9)
    summary: dict[str, Scalar] = {
        "time_s": time_s,
        "mean_wait_s": ran["wait_s"].mean(),
        "p99_wait_s": np.percentile(ran["wait_s"], 99),
        "mean_completion_s": ran["completion_s"].mean(),
        "median_completion_s": np.median(ran["completion_s"]),
        "p99_completion_s": np.percentile(ran["completion_s"], 99),
        "mean_slowdown": ran["slowdown"].mean(),
        "max_slowdown": ran["slowdown"].max(),
        "fairness": slowdown.sum() ** 2 / (len(slowdown) * (slowdown**2).sum()),
        "gpu_utilization": ran["gpu_hours"].sum() * HOUR_S / capacity,
        "fragmentation_share": history["stranded_gpus"] @ spans / capacity,
        "gpu_hours": ran["gpu_hours"].sum(),
        **{f"{name}_gpu_hours": ran[f"{name}_gpu_hours"].sum() for name in _LOSSES},
        "preemptions": int(ran["preemptions"].sum()),
        "finished_jobs": int(done.sum()),
        "declined_jobs": int((~done).sum()),
        "gpus": queue.cluster.gpus,
        "policy": queue.spec.policy,
        "placement": placement,
        **counts,
    }
    if last_s > first_s:
        held_s = history["busy_gpus"] @ open_spans
        summary["gpu_utilization_while_arriving"] = held_s / (queue.cluster.gpus * (last_s - first_s))
    if (due := np.isfinite(deadline_s := np.array([job.deadline_s for job in jobs]))).any():
        table["deadline_met"] = done & (np.nan_to_num(table["finish_s"]) <= deadline_s + INSTANT_S)
        summary["deadlines_met_share"] = table["deadline_met"][due].mean()
    link_bytes = queue.neighbours.link_bytes
    return Outcome(
        f"{len(jobs):,} job{'s' * (len(jobs) > 1)} on {queue.cluster.gpus:,} GPUs "
        f"under the policy {queue.spec.policy}",
        summary,
        lambda: link_bytes,
        headline=[key for key in _HEADLINE if key in summary],
        tables={
            "jobs": lambda: {
                "name": [job.name for job in jobs],
                **table,
                "user": [job.user for job in jobs],
                "model": [job.model for job in jobs],
            },
            "users": lambda: _users_table(
                [job.user for job, ended in zip(jobs, done, strict=True) if ended], ran
            ),
            "history": lambda: {name: column.round(9) + 0.0 for name, column in history.items()},
        },
        printed=("jobs",),
        shown={"jobs": _SHOWN},
        events=len(spans) * (1000 if "contention" in counts else 100),
    )


def _jobs_table(jobs: Sequence[QueuedJob]) -> dict[str, Floats]:
    def column(name: str) -> Floats:
        return np.array(list(map(attrgetter(name), jobs)))

    size, submit_s, finish_s, run_s = map(column, ("size", "submit_s", "finish_s", "run_s"))
    duration_s, completion_s = column("duration_s"), finish_s - submit_s
    wait_s = np.maximum(completion_s - run_s, 0.0).round(6)
    return {
        "submit_s": submit_s,
        "start_s": column("start_s"),
        "finish_s": finish_s,
        "gpus": size if (size % 1).any() else size.astype(int),
        "duration_s": duration_s,
        "wait_s": wait_s,
        "run_s": run_s,
        "restart_s": column("restart_s"),
        "completion_s": completion_s,
        "slowdown": np.maximum(completion_s, SHORT_S) / np.maximum(duration_s, SHORT_S),
        "preemptions": column("preemptions"),
        "gpu_hours": column("gpu_s") / HOUR_S,
        "queueing_gpu_hours": size * wait_s / HOUR_S,
        **{f"{name}_gpu_hours": column(f"{name}_gpu_s") / HOUR_S for name in _LOSSES[1:]},
    }


def _users_table(users: Sequence[str], ran: Mapping[str, Floats]) -> Columns:
    names, user, counts = np.unique(np.array(users, str), return_inverse=True, return_counts=True)
    keys = ("gpu_hours", "wait_s", "completion_s", "slowdown")
    sums = {key: np.bincount(user, ran[key][: len(user)]) for key in keys}
    means = {f"mean_{key}": sums[key] / counts for key in keys[1:]}
    return {"user": names.tolist(), "jobs": counts, "gpu_hours": sums["gpu_hours"], **means}
