"""A diagnosis as pictures: its suspects on the fabric, and a step's measured parts beside the predicted."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowmodel.diagnosis.result import Diagnosis
from flowmodel.errors import InputError
from flowmodel.plot.figures import BLUE, GREY, VERMILION, axes, ink, literal, title
from flowmodel.plot.rows import arrange
from flowmodel.plot.topology import fabric as draw_fabric
from flowmodel.plot.topology import height

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED = 8


def suspects(found: Diagnosis, ax: Axes | None = None, *, boxes: int = 16) -> Axes:
    """Draw the fabric, and mark each suspect of a diagnosis on the box or the line that holds it.

    Args:
        found: what `flowmodel.diagnose` returns.
        ax: the Axes to draw on. By default, those of a new figure.
        boxes: the most boxes in a row.
    """
    if not isinstance(found, Diagnosis):
        raise InputError(f"plot.suspects draws what flowmodel.diagnose returns, not {found!r:.60}.")
    fabric = found.fabric
    ax = draw_fabric(fabric, ax, boxes=boxes)
    for lines in ax.collections:
        lines.set_alpha(0.25)
    rows, box = arrange(fabric, boxes)
    places = np.array([(x, height(row)) for row in rows for x in row.x])
    for order, each in enumerate(found.suspects):
        links = found.suspect_links[each.name]
        ends = box[fabric.tail[links]]
        if not len(ends := ends[ends >= 0]):
            continue
        # A switch is at one end of all its links, and a host's parts are in the row of nodes.
        in_host = ends[places[ends, 1] == 0]
        own = np.bincount(in_host if each.kind != "switch" and len(in_host) else ends).argmax()
        x, y = places[ends].mean(axis=0) if each.kind == "cable" else places[own]
        ax.plot(x, y, "X", color=VERMILION, markersize=13, markeredgecolor=ink(0), zorder=5)
        if order < _NAMED:
            ax.annotate(
                literal(f"{each.name}, {each.speed:.0%}", 40),
                (x, y),
                (10 if x < 0.5 else -10, 10 + 13 * (order % 3)),
                textcoords="offset points",
                ha="left" if x < 0.5 else "right",
                color=VERMILION,
                bbox={"facecolor": ink(0), "edgecolor": "none", "pad": 1.5},
            )
    return ax


def measured_parts(found: Diagnosis, ax: Axes | None = None) -> Axes:
    """Draw each part of a diagnosed job's step, measured beside predicted, with the model's range.

    Args:
        found: the diagnosis of a training log or of traces.
        ax: the Axes to draw on. By default, those of a new figure.
    """
    rows = [row for row in found.parts if row.measured_s is not None] if isinstance(found, Diagnosis) else []
    if not rows:
        raise InputError("plot.measured_parts draws the diagnosis of a training log or of traces.")
    ax, y = axes(ax, 1.8 + 0.5 * len(rows)), -np.arange(len(rows))
    measured, predicted, low, high = np.array(
        [[row[key] for row in rows] for key in ("measured_s", "predicted_s", "low_s", "high_s")]
    )
    ax.barh(y + 0.2, measured, 0.36, color=[VERMILION if row.verdict == "slow" else BLUE for row in rows])
    ax.barh(y - 0.2, predicted, 0.36, color=GREY, xerr=[predicted - low, high - predicted], ecolor=ink())
    ax.set_yticks(y, [row.part for row in rows])
    ax.set_xlabel("Seconds in a step")
    title(
        ax,
        "A step, measured and predicted",
        "Grey is the model, with its range. What was measured is blue, or orange if it is above that range.",
    )
    return ax
