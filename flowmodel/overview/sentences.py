"""A result's answer in sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from flowmodel.overview import Shown
from flowmodel.text.glossary import REMEDIES
from flowmodel.text.labels import listed, readable, span, tier_name


def whole_run_range(summary: Mapping[str, Any], key: str) -> str:
    """Return the range of a figure that grows with the run: the step's, at the same goodput and power."""
    if not summary.get("time_high_s"):
        return ""
    ends = (summary[key] * summary[end] / summary["time_s"] for end in ("time_low_s", "time_high_s"))
    return span(key, *(float(f"{end:.3g}") for end in ends))


def remedy(resource: str) -> str:
    """Return what more of a bottleneck's resource means, in words."""
    tiers = (
        f"{tier_name(name)}{' (NVLink or its like)' * (name == 'scale_up')}" for name in resource.split(" + ")
    )
    return REMEDIES.get(resource, f"faster {listed(tiers)} links")


def answer(result: Shown) -> Iterator[str]:
    """Yield the paragraphs with which a report begins, the largest stakes first."""
    summary = result.summary
    if "history" in result.outcome.tables:
        yield " ".join(_of_a_queue(summary))
        return
    if "train_days" in summary:
        yield " ".join(_of_the_whole_run(summary))
    yield " ".join(_of_the_time(result))


def caveats(result: Shown) -> Iterator[str]:
    """Yield what a reader could take amiss: figures that are of the whole cluster, beside a job on a part."""
    summary = result.summary
    if not uses_a_part(summary):
        return
    used, gpus = _used_gpus(summary), summary["cluster_gpus"]
    subject = "jobs use" if "jobs" in summary else "job uses" if "gpus" in summary else "workload uses"
    text = (
        f"The {subject} {used:,} of the cluster's {gpus:,} GPUs. "
        f"The network's cost and power are those of the whole cluster. The share of {used:,} GPUs is "
        + listed(readable(key, summary[key] * used / gpus) for key in ("network_cost_usd", "network_power_w"))
    )
    counted = "mean_power_w" in summary and "jobs" not in summary
    yield text + (", and the job's power and energy count only that share." if counted else ".")


def uses_a_part(summary: Mapping[str, Any]) -> bool:
    """Tell whether a summary's workload leaves some of the priced cluster's GPUs unused."""
    return bool(0 < _used_gpus(summary) < summary.get("cluster_gpus", 0))


def _used_gpus(summary: Mapping[str, Any]) -> int:
    """Those of the jobs, a trace or a collective. Plain flows do not say, and give 0."""
    return int(summary.get("gpus") or summary.get("ranks", 0) * summary.get("groups", 1))


def ranged(summary: Mapping[str, Any], key: str) -> str:
    """Return a figure of the whole run for a sentence, with its range if it has one."""
    spread = whole_run_range(summary, key)
    return readable(key, summary[key]) + " days" * key.endswith("_days") + f" ({spread})" * bool(spread)


def days_of(summary: Mapping[str, Any]) -> str:
    """Return the length of a whole training run, for a sentence."""
    days = ranged(summary, "calendar_days" if "calendar_days" in summary else "train_days")
    return days if "mttf_s" in summary else f"{days}, if nothing fails"


def _of_the_whole_run(summary: Mapping[str, Any]) -> Iterator[str]:
    yield f"The whole training run takes {days_of(summary)}."
    if "energy_mwh" not in summary:
        yield "To see its cost and energy, give the scenario a power section."
        return
    if "gpu_cost_usd" in summary:
        yield f"Its GPU time costs {ranged(summary, 'gpu_cost_usd')}."
    yield f"Its electricity costs {ranged(summary, 'energy_cost_usd')}, for {ranged(summary, 'energy_mwh')}."
    if "gpu_cost_usd" not in summary:
        hours = readable("gpu_hours", summary["gpu_hours"])
        yield f"Its {hours} GPU-hours are not priced, since the scenario has no power.usd_per_gpu_hour."


def _of_the_time(result: Shown) -> Iterator[str]:
    summary = result.summary
    time_s, lost_s = summary["time_s"], summary.get("lost_to_network_s")
    subject = "The longest step" if "jobs" in summary else "One step" if "bubble_s" in summary else ""
    subject = subject or ("The largest size" if "curve" in result.outcome.printed else "It")
    yield f"{subject} takes {readable('time_s', time_s)}."
    if "most_slowed_job" in summary and (slowed := summary["max_slowdown"] - 1) > 0.0005:
        tied = sum(each - 1 > slowed - 0.0005 for each in result.outcome.tables["jobs"]()["slowdown"]) - 1
        ties = f" That ties with {tied:,} other job{'s' * (tied > 1)}." * (tied > 0)
        yield f"Sharing the fabric slows {summary['most_slowed_job']} most, by {slowed:.1%}.{ties}"
    if summary.get("fits") is False:
        yield "It does not fit in the GPUs' memory, so it cannot run as it is laid out."
    if result.outcome.parts and lost_s is not None and time_s:
        saved = f"{readable('time_s', lost_s)} of that, or {lost_s / time_s:.1%}"
        yield f"An infinitely fast network would save {saved}."
    most, on_network = summary.get("bottleneck", "none"), summary.get("network_bottleneck", "none")
    if most == "bubble":
        yield f"The pipeline's stages wait for each other for {summary['bubble_s'] / time_s:.0%} of the step."
    if most != "none":
        yield f"What would help most is {remedy(most)}."
    if on_network not in (most, "none"):
        yield f"In the network, it is {remedy(on_network)}."


def _of_a_queue(summary: Mapping[str, Any]) -> Iterator[str]:
    keys = ("finished_jobs", "time_s", "gpu_utilization", "mean_wait_s", "mean_completion_s")
    jobs, whole, used, wait, completion = (readable(key, summary[key]) for key in keys)
    finished = f"{jobs} job{'s' * (summary['finished_jobs'] != 1)}"
    yield f"Under the policy {summary['policy']}, the queue finishes {finished} in {whole}."
    yield f"Jobs hold the GPUs for {used} of that time."
    yield f"On average a job waits {wait}, and ends {completion} after it is submitted."
    causes = ("queueing", "placement", "contention", "restart")
    if lost := [
        f"{readable(key, summary[key])} to {cause}"
        for cause in causes
        if summary[key := f"{cause}_gpu_hours"] > 0
    ]:
        yield f"The GPU-hours lost are {listed(lost)}."
