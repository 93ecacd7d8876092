"""A result's summary in the order that people read it, each figure with its range and its meaning."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from flowmodel.overview import Shown
from flowmodel.overview.sentences import remedy, whole_run_range
from flowmodel.text.glossary import ANY_PEAK, MEANINGS, TERMS
from flowmodel.text.labels import distinct_labels, readable, span
from flowmodel.text.markup import KeyFigure
from flowmodel.units import format_number

COSTS = ("network_cost_usd", "network_power_w")
DAYS = ("calendar_days", "train_days")
# Which draws were run. A change in one of these says nothing about the runs that are compared.
OF_THE_DRAWS = ("draws", "typical_seed", "typical_time_s", "median_seed", "worst_seed")
_GROWING = ("gpu_cost_usd", "energy_cost_usd", "energy_mwh", "gpu_hours")  # with the length of the run
_OVER_TIME = (
    "goodput",
    "mttf_s",
    "checkpoint_interval_s",
    "checkpoint_stall_s",
    "monthly_energy_mwh",
    "peak_power_w",
    "building_gpus",
)
NO_SUCH_KEY = "Where a cell under a key is empty, that point has no such key, or leaves it unset."
_RANGE = ("time_low_s", "time_high_s")
_FOUR_OF_FIVE = "The range should hold four of five real runs."


class Overview(NamedTuple):
    """A summary in three parts, the most important first."""

    title: str
    groups: dict[str, list[KeyFigure]]  # the answer, under headings
    parts: dict[str, float]  # of the time
    details: dict[str, Any]


def overview(result: Shown) -> Overview:
    """Sort a result's summary into its answer, the parts of its time, and the details."""
    outcome, summary = result.outcome, result.summary
    days = [key for key in DAYS if key in summary][:1]
    lasting = [key for key in (*days, *(_GROWING if days else ()), *_OVER_TIME) if key in summary]
    timed = [
        key for key in ("time_s", *outcome.headline, "bottleneck", "lost_to_network_s") if key in summary
    ]
    keys = {
        "The whole run": lasting if days else [],
        "The answer" if time_name(summary) == "time" else "One step": [
            key for key in timed if key not in lasting
        ],
        "Over time": [] if days else lasting,
        "The network": [key for key in (*COSTS, "routing") if key in summary],
    }
    answered = [key for group in keys.values() for key in group]
    names = distinct_labels(answered) | {"time_s": time_name(summary)}
    groups = {
        heading: [
            _with_peak(result, key, key_figure(summary, key, names[key]))
            for key in group
            if readable(key, summary[key])
        ]
        for heading, group in keys.items()
        if group
    }
    parts = {key: summary[key] for key in outcome.parts if summary[key] > 1e-9 * summary["time_s"]}
    # A total of nothing, such as the bytes of a kind of parallelism that is not in use, says nothing.
    # The bytes of each tier have a table of their own.
    details = {
        key: value
        for key, value in summary.items()
        if key not in (*answered, *outcome.parts, *_RANGE)
        and not key.startswith("tier_")
        and not (value == 0 and key.endswith(("_bytes", "_s")))
    }
    title = outcome.title.replace("A step of ", "Training ", 1) if days else outcome.title
    return Overview(title, groups, parts, details)


def time_name(keys: Container[str]) -> str:
    """Return what `time_s` is the time of, in a summary with these keys."""
    return "step time" if "bubble_s" in keys else "longest step" if "jobs" in keys else "time"


def key_figure(summary: Mapping[str, Any], key: str, name: str) -> KeyFigure:
    """Return one figure of a summary, or of a sweep's row, with its range and its meaning."""
    value, spread, meaning = summary[key], "", MEANINGS.get(key, "")
    if key == "time_s" and summary.get("time_high_s"):
        spread, meaning = span(key, *(summary[end] for end in _RANGE)), _FOUR_OF_FIVE
    elif key == "time_s" and "finished_jobs" in summary:
        meaning = "From the first job's submission to the last job's end."
    elif key in (*DAYS, *_GROWING):
        spread = whole_run_range(summary, key)
        meaning += f" {_FOUR_OF_FIVE}" * bool(spread and key in DAYS)
    elif key == "bottleneck":
        meaning = "Nothing would help." if value == "none" else f"What would help most is {remedy(value)}."
    elif key == "routing":
        meaning = TERMS.get(value, "How traffic takes its paths.")
    elif key == "network_cost_usd" and "cluster_gpus" in summary:
        meaning = (
            f"The NICs, switches, cables and optics for all {summary['cluster_gpus']:,.0f} GPUs. No servers."
        )
    return KeyFigure(name, readable(key, value), spread, meaning)


def _with_peak(result: Shown, key: str, figure: KeyFigure) -> KeyFigure:
    """Name the peak that the MFU was divided by. Over GPUs of several types, it is their mean."""
    if key != "mfu":
        return figure
    job: Any = result.scenario.workload
    summary = result.summary
    flops_per_s = summary["tokens_per_s"] * job.model.flops_per_token(job.seq_len)
    peak = flops_per_s / summary["gpus"] / summary["mfu"]
    named = f"the dense {job.precision} peak of {format_number(peak / 1e12)} TFLOP/s a GPU"
    return figure._replace(meaning=figure.meaning.replace(ANY_PEAK, named))
