"""Pictures of the answer to a design question."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flowmodel.designs.result import DesignResult
from flowmodel.designs.verdict import percent, usd
from flowmodel.errors import InputError
from flowmodel.plot import figures
from flowmodel.plot.bars import bar_axes, finish_bars
from flowmodel.plot.figures import axes, in_units, legend, title

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_FAR = 4.0  # times the choice's slowdown. If the front reaches further, the axis of slowdown is logarithmic
_LABEL = 0.3  # of the longest bar, that a label may take
_COSTS = {
    "network_cost_usd": ("network", figures.BLUE),
    "energy_usd": ("its energy", figures.GREEN),
    "gpu_time_lost_usd": ("GPU time lost", figures.ORANGE),
}


def _checked(result: object, picture: str) -> DesignResult:
    if not isinstance(result, DesignResult):
        raise InputError(f"plot.{picture} draws what `flowmodel.design` returns, not {result!r:.60}.")
    return result


def design_front(result: DesignResult, ax: Axes | None = None) -> Axes:
    """Draw the designs' slowdown against their cost, with the front, the choice and the question's limits.

    Args:
        result: what `flowmodel.design` returns.
        ax: the axes to draw on.

    Returns:
        The axes. The letters are those of the rows of `result.front`.
    """
    rows, goal = _checked(result, "design_front").rows, result.goal
    ax, entries = axes(ax, 4.4), dict[str, "Artist"]()
    x, y = ([row[key] for row in rows["front"]] for key in ("network_cost_usd", "slower_by_share"))
    right = max(1.35 * x[-1], 1.1 * (goal.budget.usd or 0.0) if x[-1] * 3 > (goal.budget.usd or 0.0) else 0.0)
    (entries["the front"],) = ax.step(
        [*x, right], [*y, y[-1]], where="post", color=figures.BLUE, linewidth=1.2
    )
    for name, key, marker, size, strength in (
        ("planned, and beaten", "slower_by_share", "o", 5, 0.55),
        ("pruned, at its bound", "least_slower_by_share", "^", 4, 0.35),
    ):
        others = [row for row in rows["designs"] if row[key] is not None and row["network_cost_usd"] <= right]
        others = [row for row in others if row["design"] not in {each["design"] for each in rows["front"]}]
        if others:
            points = np.array([(row["network_cost_usd"], row[key]) for row in others]).T
            (entries[name],) = ax.plot(
                *points, marker, ms=size, color=figures.ink(strength), mew=0, zorder=1.5
            )
    for row in sorted(rows["front"], key=lambda row: row["chosen"]):
        at, colour = (
            (row["network_cost_usd"], row["slower_by_share"]),
            figures.VERMILION if row["chosen"] else figures.BLUE,
        )
        (mark,) = ax.plot(*at, "o", color=colour, markersize=12, zorder=3 + 2 * row["chosen"], clip_on=False)
        ax.text(
            *at,
            row["mark"],
            color="white",
            ha="center",
            va="center_baseline",
            fontsize=8,
            zorder=4 + 2 * row["chosen"],
        )
    entries["the choice" if result.feasible else "the closest"] = mark
    limit: dict[str, Any] = {"color": figures.ink(0.7), "linewidth": 1}
    if goal.slowdown is not None:
        entries["accepted slowdown"] = ax.axhline(goal.slowdown, linestyle="--", **limit)
    if goal.budget.usd is not None and goal.budget.usd <= right:
        entries["budget"] = ax.axvline(goal.budget.usd, linestyle=":", **limit)
    near, top = (
        max(result.choice["slower_by_share"], goal.slowdown or 0.0, 0.01),
        max(*y, goal.slowdown or 0.0, 0.01),
    )
    stretched = top > _FAR * near
    if stretched:
        ax.set_yscale("symlog", linthresh=near)
        ticks = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
        ax.set_yticks([0, *(tick for tick in ticks if near / 3 <= tick <= 1.5 * top)])
    ax.set(
        xlim=(x[0] - 0.06 * (right - x[0]), right),
        ylim=(min(0.0, *y) - 0.06 * near, top * (1.5 if stretched else 1.25)),
    )
    in_units(ax.xaxis, "network_cost_usd")
    in_units(ax.yaxis, "slower_by_share", "Slower than an ideal network by")
    legend(ax, entries)
    dearer = sum(row["network_cost_usd"] > right for row in rows["designs"])
    note = (
        "The letters are those of the front's table. A design under the front gains too little to be timed. "
        + f"Above {percent(near)} the scale is logarithmic. " * stretched
    )
    title(
        ax,
        "Slowdown of the mix against network cost",
        note + f"{dearer:,} dearer designs lie to the right." * bool(dearer),
    )
    return ax


def design_costs(result: DesignResult, ax: Axes | None = None) -> Axes:
    """Draw, for each design on the front, its price beside its energy and the GPU time that it loses.

    Args:
        result: what `flowmodel.design` returns.
        ax: the axes to draw on.

    Returns:
        The axes.
    """
    front, economics = _checked(result, "design_costs").rows["front"], result.question.keys.economics
    names = [
        f"{row['mark']}: {percent(row['slower_by_share'])} slower" + ", chosen" * row["chosen"]
        for row in front
    ]
    ax, ends, entries = bar_axes(ax, names), np.zeros(len(front)), dict[str, "Artist"]()
    for key, (name, colour) in _COSTS.items():
        amounts = np.maximum([row[key] for row in front], 0.0)
        entries[name] = ax.barh(range(len(front)), amounts, 0.72, left=ends, color=colour)[0]
        ends = ends + amounts
    finish_bars(ax, "total_usd", ends.tolist(), [usd(row["total_usd"]) for row in front])
    legend(ax, entries)
    prices = f"${economics.usd_per_gpu_hour:g} a GPU-hour and ${economics.usd_per_kwh:g} a kWh"
    note = f"Over {economics.years:g} year{'s' * (economics.years != 1)}, at {prices}."
    title(ax, "The network's cost beside the GPU time that it loses", note)
    return ax


def design_risks(result: DesignResult, ax: Axes | None = None) -> Axes:
    """Draw the chosen design's slowdown under stress, and at the ends of the model's range of error.

    Args:
        result: what `flowmodel.design` returns.
        ax: the axes to draw on.

    Returns:
        The axes.
    """
    rows, limit = _checked(result, "design_risks").rows, result.goal.slowdown
    groups = {
        "as planned": ([("as planned", result.choice["slower_by_share"])], figures.BLUE),
        "under stress": (
            [
                (row["condition"], row["slower_by_share"])
                for row in rows["stress"]
                if "slower_by_share" in row
            ],
            figures.ORANGE,
        ),
        "if the model errs": (
            [(row["case"], row["slower_by_share"]) for row in rows["doubts"] if row["doubt"] == "model"],
            figures.PURPLE,
        ),
    }
    bars = [(name, share, group, colour) for group, (own, colour) in groups.items() for name, share in own]
    ax, entries = bar_axes(ax, [bar[0] for bar in bars]), dict[str, "Artist"]()
    for place, (_, share, group, colour) in enumerate(bars):
        entries[group] = ax.barh(place, max(share, 0.0), 0.72, color=colour)[0]
    ends = np.maximum([bar[1] for bar in bars], 0.0)
    if limit is not None:  # a label must not stand on the line
        ends[(ends < limit) & (limit - ends < _LABEL * max(ends.max(), limit))] = limit
    finish_bars(ax, "slower_by_share", ends.tolist(), [percent(bar[1]) for bar in bars])
    if limit is not None:
        entries["accepted slowdown"] = ax.axvline(
            limit, linestyle="--", color=figures.ink(0.45), linewidth=1, zorder=0.5
        )
        ax.set_xlim(right=max(ax.get_xlim()[1] * ends.any(), 1.3 * limit) or 1)
    in_units(ax.xaxis, "slower_by_share", "Slower than an ideal network by")
    legend(ax, entries)
    title(ax, "What could slow the choice down", "Each job keeps the layout that it was planned with.")
    return ax
