"""The outcomes of several draws as one: the mean of their summaries, and the tables of a typical draw."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowmodel.draws.lottery import DrawReading, Sample
from flowmodel.outcome import Addition, Outcome, Scalar

_SETTLING = ("time_s", "checkpoint_write_s", "restore_s", "calendar_days")
_RATES = ("_per_s", "_w", "mfu", "hfu")  # endings of amounts that are divided by the time


def reading_of(outcome: Outcome) -> DrawReading:
    """Return what the stopping rule watches in an outcome."""
    figures = [float(outcome.summary[key] or 0.0) for key in _SETTLING if key in outcome.summary]
    return DrawReading(figures, outcome.link_bytes, lambda: outcome.events)


def expected_outcome(sample: Sample[Outcome]) -> Outcome:
    """Return the typical draw's outcome with the mean summary and the spread, unless all draws agree."""
    typical, times = sample.typical, sample.times
    own = typical.value.summary
    means = mean_figures(sample, [draw.value.summary for draw in sample.draws], own)
    if all(means[key] == value for key, value in own.items()):
        return typical.value
    order = np.argsort(times, kind="stable")
    low, high = times[order][np.searchsorted(sample.weights[order].cumsum(), [0.1, 0.9])]
    spread: dict[str, Scalar] = {
        "draws": len(times),
        "p10_time_s": low,
        "p90_time_s": high,
        "typical_seed": typical.seed,
        "typical_time_s": own["time_s"],
    }
    seeds = {
        "seed": np.array([draw.seed for draw in sample.draws]),
        "time_s": times,
        "weight": sample.weights,
    }
    shown = ("p10_time_s", "p90_time_s") if high > low * 1.001 else ()
    outcome = typical.value.extended(Addition(means | spread, shown, {"seeds": lambda: seeds}))
    return replace(outcome, title=f"{outcome.title}: the mean of {len(times):,} draws")


def mean_figures(
    sample: Sample[Any], rows: Sequence[Mapping[str, Any]], typical: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the mean of each draw's figures. Counts, names and memory are those of the typical draw.

    Parts of a time add up, because all are plain means. A rate is the mean amount over the mean time.
    """
    keys = [key for key, own in typical.items() if isinstance(own, float) and not key.startswith("memory_")]
    table = np.array([list(map(row.get, keys)) for row in rows], float)  # None becomes NaN
    own = np.array([typical[key] for key in keys])
    with np.errstate(invalid="ignore"):
        varies = np.isfinite(table).all(axis=0) & (abs(table - own) > 1e-12 * abs(own)).any(axis=0)
    means = dict(typical)
    for column in np.flatnonzero(varies).tolist():
        if keys[column].endswith(_RATES) and sample.time_s:
            means[keys[column]] = sample.mean(table[:, column] * sample.times) / sample.time_s
        else:
            means[keys[column]] = sample.mean(table[:, column])
    return means
