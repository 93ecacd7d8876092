"""A training step: where its time goes, and when each stage does what."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.errors import InputError
from flowmodel.plot import figures
from flowmodel.plot.bars import BarSegment, bar_axes, finish_bars, ranked_parts
from flowmodel.plot.figures import COLOURS, GREY, LETTER, axes, in_units, inches, ink, legend, literal, title
from flowmodel.plot.inputs import Runs, by_name, one_result, table_of
from flowmodel.plot.points import Points
from flowmodel.result import Result
from flowmodel.text.labels import label, part_name, readable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

MAX_BARS = 20
MAX_TRACKS = 64
TRACK_COLUMNS = ("job", "stage", "rank", "gpu")  # of a timeline: whichever it has say whose a task is
_COLUMNS_AN_INCH = 50  # of the strips of communication. One that is narrower than a pixel may not be drawn
# A number is a shade of `ink`, which depends on the background.
_PARTS: dict[str, str | float] = {
    "compute_s": figures.BLUE,
    "slowdown_s": figures.SKY,
    "tp_s": figures.ORANGE,
    "cp_s": figures.YELLOW,
    "ep_s": figures.PURPLE,
    "pp_s": figures.GREEN,
    "dp_s": figures.VERMILION,
    "offload_s": "#44AA99",
    "sync_s": "#8877DD",
    "bubble_s": 0.27,
    "optimizer_s": 0.67,
    "reconfiguration_s": 1.0,
    "alone_s": figures.BLUE,
    "neighbours_s": figures.VERMILION,
    "communication_s": figures.ORANGE,
    "idle_s": 0.27,
    "data_stall_s": "#AA4499",
    "data_contention_s": figures.OLIVE,
}
_PHASES: dict[str, str | float] = {
    "forward": figures.SKY,
    "backward": figures.BLUE,
    "weight_grad": "#44AA99",
    "step": 0.67,
    "compute": "#6655CC",  # of a job without passes, which may be drawn beside one that has them
}


def _colour(colours: Mapping[str, str | float], key: str, otherwise: str) -> str:
    found = colours.get(key, otherwise)
    return found if isinstance(found, str) else ink(found)


def breakdown(source: Runs | pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw where the time goes: of one result, of several by name, or of the rows of a sweep or a plan.

    Jobs that share a fabric are each split into their time alone and what their neighbours add.

    Args:
        source: a result, a mapping from names to results, or the table of a sweep or a plan.
        ax: the Axes to draw on. By default, those of a new figure.
    """
    if hasattr(source, "iloc"):
        points = Points.of(source, "breakdown")
        rows, note = points.table, ""
        if len(rows) > MAX_BARS:
            note = f"{MAX_BARS} of {len(rows):,} points, picked evenly from the fastest to the slowest. "
            rows = rows.sort_values("time_s").iloc[
                np.linspace(0, len(rows) - 1, MAX_BARS).round().astype(int)
            ]
        named = f"Named by {', '.join(points.keys)}. " * (points.keys not in ([], ["case"]))
        records: list[dict[Any, Any]] = rows.to_dict("records")
        return _stacks(ax, points.names(rows), records, list(_PARTS), note + named + points.note)
    results = by_name(source, "breakdown")
    parts = list(dict.fromkeys(key for each in results.values() for key in each.outcome.parts))
    if list(results) != [""]:
        return _stacks(ax, list(results), [each.summary for each in results.values()], parts, "")
    if "history" in results[""].tables:
        raise InputError("A queue has no step to break down. Use plot.queue.")
    if "jobs" in results[""].tables:
        jobs = results[""].jobs.nlargest(2 * MAX_BARS, "slowdown").sort_index()
        records = jobs.assign(neighbours_s=(jobs["time_s"] - jobs["alone_s"]).clip(0)).to_dict("records")
        note = f"The {len(jobs)} most slowed jobs. " * (len(jobs) < len(results[""].jobs))
        return _stacks(
            ax, list(jobs["name"]), records, ["alone_s", "neighbours_s"], f"{note}Each job's mean step."
        )
    if not parts:
        raise InputError("This result's time has no parts to draw. Run a scenario with a job.")
    return _parts(ax, results[""].summary, parts)


def _parts(ax: Axes | None, summary: Mapping[str, Any], parts: Sequence[str]) -> Axes:
    named = [BarSegment(part_name(key), summary[key], _colour(_PARTS, key, GREY)) for key in parts]
    ax = ranked_parts(ax, named, "time_s", partial(readable, "time_s"))
    title(
        ax,
        f"Where {readable('time_s', summary['time_s'])} goes",
        "Communication counts only while a GPU waits for it."
        + " In the pipeline bubble, a stage waits for the others." * bool(summary.get("bubble_s")),
    )
    return ax


def _stacks(
    ax: Axes | None, names: Sequence[str], rows: Sequence[Mapping[Any, Any]], parts: Sequence[str], note: str
) -> Axes:
    total = np.array([row["time_s"] for row in rows], float)
    shares = {key: np.nan_to_num(np.array([row.get(key, 0.0) for row in rows], float)) for key in parts}
    shares = {key: shares[key] for key in dict.fromkeys([*_PARTS, *parts]) if key in shares}
    shares["other_s"] = total - sum(shares.values())
    shares = {key: share for key, share in shares.items() if (share > 1e-4 * total).any()}
    ax, left = bar_axes(ax, names), np.zeros(len(rows))
    entries: dict[str, Any] = {}
    for key, share in shares.items():
        colour = _colour(_PARTS, key, GREY if len(shares) > 1 else figures.BLUE)
        entries[part_name(key)] = ax.barh(range(len(rows)), share, 0.72, left, color=colour)
        left = left + share
    finish_bars(ax, "time_s", total.tolist(), [readable("time_s", seconds) for seconds in total.tolist()])
    if "other_s" not in shares or len(shares) > 1:
        legend(ax, entries)
    title(ax, "Where the time goes" if ax.get_legend() else "Time", note)
    return ax


def timeline(
    result: Result, ax: Axes | None = None, *, start_s: float = 0.0, end_s: float | None = None
) -> Axes:
    """Draw a row for each pipeline stage: its passes, and under them its communication. Gaps are bubbles.

    Args:
        result: the result of a job, of several jobs or of a trace.
        ax: the Axes to draw on. By default, those of a new figure.
        start_s: the time at which the picture starts.
        end_s: the time at which it ends. By default, the end of the run.
    """
    from matplotlib.patches import Patch

    tasks = table_of(one_result(result, "timeline"), "timeline", "timeline", "a job")
    end_s = max(result.draw_time_s, tasks["end_s"].to_numpy().max(initial=0)) if end_s is None else end_s
    if not start_s < end_s < np.inf:
        raise InputError(
            f"There is no time to draw from {start_s} s to {end_s} s. Give an end after the start."
        )
    owners = [name for name in TRACK_COLUMNS if name in tasks]
    tracks = list(tasks.groupby(owners, sort=True))
    step = -(-len(tracks) // MAX_TRACKS) or 1
    streams = [name for name in tasks["stream"].unique() if name != "compute"]
    colours = {
        name: _colour(_PARTS, f"{name}_s", COLOURS[1 + index % 4]) for index, name in enumerate(streams)
    }
    ax = axes(ax, min(2.0 + 0.36 * len(tracks), 12), grid=False)
    entries: dict[str, Artist] = {}
    for row, (_, own) in enumerate(tracks[::step]):
        entries |= _draw_passes(ax, row, own[own["stream"] == "compute"], (start_s, end_s), len(tracks) <= 16)
    edges = np.linspace(start_s, end_s, round(_COLUMNS_AN_INCH * inches(ax)) + 1)
    _draw_strips(ax, [own for _, own in tracks[::step]], colours, edges)
    entries |= {part_name(f"{name}_s"): Patch(color=colour) for name, colour in colours.items()}
    names = [track_name(owners, key) for key, _ in tracks[::step]]
    ax.set_yticks(
        np.arange(len(names)) + 0.3,
        [literal(name, int(0.4 * inches(ax) / LETTER)) for name in names],
        fontsize=9 if len(names) <= 32 else 8,
    )
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(start_s, end_s), ylim=(max(len(names), 1), -0.1))
    in_units(ax.xaxis, "time_s")
    legend(ax, entries)
    note = "Thin strips are communication, fainter where it is intermittent. " * bool(streams)
    if stalled_s := result.summary.get("data_stall_s"):
        note += f"The step then waits {readable('time_s', stalled_s)} for its data. "
    title(ax, "Timeline", note + f"One row in {step} is drawn." * (step > 1))
    return ax


def track_name(columns: Sequence[str], values: Sequence[object]) -> str:
    """Return the label of a timeline's row, from the columns that tell its tasks apart."""
    pairs = zip(columns, values, strict=True)
    return ", ".join(str(value) if name == "job" else f"{label(name)} {value}" for name, value in pairs)


def passes(tasks: pd.DataFrame) -> pd.DataFrame:
    """Join one track's compute tasks into a row for each pass. `micro_batch` is -1 outside one."""
    if "micro_batch" not in tasks or (tasks["micro_batch"] < 0).all():
        return tasks.assign(phase="compute", micro_batch=-1)
    keys = tasks[["phase", "chunk", "micro_batch"]]
    begins = (keys != keys.shift()).any(axis=1) | (tasks["micro_batch"] < 0)
    first = dict.fromkeys(("phase", "chunk", "micro_batch", "task", "start_s"), "first")
    return tasks.groupby(begins.cumsum()).agg({**first, "end_s": "last"})


def _draw_passes(
    ax: Axes, row: int, tasks: pd.DataFrame, window: tuple[float, float], named: bool
) -> dict[str, Artist]:
    from matplotlib.patches import Patch

    joined, entries = passes(tasks), dict[str, "Artist"]()
    joined = joined[(joined["end_s"] > window[0]) & (joined["start_s"] < window[1])]
    share = (joined["end_s"] - joined["start_s"]) / (window[1] - window[0])
    width = 0.7 * inches(ax)  # without the labels and the legend
    for phase, own in joined.groupby("phase", sort=False):
        colour = _colour(_PHASES, str(phase), figures.BLUE)
        spans = np.column_stack([own["start_s"], own["end_s"] - own["start_s"]])
        edge = 0.5 if share[own.index].median() * width > 0.025 else 0
        ax.broken_barh(
            spans.tolist(),
            (row, 0.6),
            facecolor=colour,
            edgecolor=ink(0),
            linewidth=edge,
            antialiased=bool(edge),
        )
        entries["outside a pass" if phase == "step" else label(str(phase))] = Patch(color=colour)
    # Passes are numbered if most of their phase have the room, or else the few numbers would look special.
    digits, usual = len(str(joined["micro_batch"].max())), share.groupby(joined["phase"]).transform("median")
    roomy = (usual * width > LETTER * max(digits, 1.6)) | (joined["micro_batch"] < 0)
    wide: list[dict[Any, Any]] = joined[roomy & (share * width > 0.1)].to_dict("records") if named else []
    for each in wide:
        text = str(each["micro_batch"] if each["micro_batch"] >= 0 else each["task"])
        start, end = max(each["start_s"], window[0]), min(each["end_s"], window[1])
        if (end - start) / (window[1] - window[0]) * width > 0.95 * LETTER * len(text):
            dark = figures.is_dark(_colour(_PHASES, each["phase"], figures.BLUE))
            style: dict[str, Any] = {"fontsize": 8, "color": "white" if dark else "black"}
            ax.text((start + end) / 2, row + 0.32, literal(text), ha="center", va="center", **style)
    return entries


def _draw_strips(ax: Axes, tracks: Sequence[pd.DataFrame], colours: Mapping[str, str], edges: Floats) -> None:
    """There are far more exchanges than pixels, so each pixel is as strong as its stream is busy."""
    from matplotlib.colors import to_rgb

    for row, tasks in enumerate(tracks if colours else ()):
        image = np.zeros((len(colours), len(edges) - 1, 4))
        for strip, (name, colour) in zip(image, colours.items(), strict=True):
            own = tasks[tasks["stream"] == name]
            busy = _elapsed(own["start_s"].to_numpy(), edges) - _elapsed(own["end_s"].to_numpy(), edges)
            strip[:, :3], strip[:, 3] = to_rgb(colour), np.sqrt((np.diff(busy) / np.diff(edges)).clip(0, 1))
        ax.imshow(
            image,
            extent=(edges[0], edges[-1], row + 0.93, row + 0.62),
            aspect="auto",
            interpolation="nearest",
        )


def _elapsed(moments: Floats, edges: Floats) -> Floats:
    """At each edge, the time since each earlier moment, summed."""
    moments = np.sort(moments)
    earlier = np.searchsorted(moments, edges)
    total: Floats = earlier * edges - np.append(0, moments.cumsum())[earlier]
    return total
