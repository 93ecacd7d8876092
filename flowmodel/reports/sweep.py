"""The report of a sweep."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from flowmodel import plot
from flowmodel.overview.figures import COSTS, NO_SUCH_KEY, key_figure, time_name
from flowmodel.plot.points import Points
from flowmodel.reports.assumptions import assumptions, flags_of
from flowmodel.reports.page import Drawing, page, picture, section, tiles
from flowmodel.scenario.ranges import quantity
from flowmodel.sweeps.answers import commonest_messages
from flowmodel.sweeps.pareto import Goals
from flowmodel.sweeps.ranking import COST, Row, SweepRanking
from flowmodel.text import markup
from flowmodel.text.labels import distinct_labels, typed

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 2000
LEADERS = 8  # the points that are checked for a lead too small to trust
_USUAL = ("tokens_per_s", "mfu", "busbw_bytes_per_s", "mean_flow_s", "p99_flow_s")  # of a table from a file
_WHOLE_RUN = ("calendar_days", "train_days", "gpu_cost_usd", "energy_cost_usd", "energy_mwh")


def sweep_page(table: pd.DataFrame, title: str | None = None, goals: Goals | None = None) -> str:
    """Return the HTML report of a sweep. `goals` replace cost and time in its Pareto front."""
    points, about = Points.of(table, "lines"), json.loads(table.attrs.get("sweep", "{}"))
    ranking = SweepRanking(partial(_records, table), list(map(str, table.columns)))
    written, rows = about.get("scenario", {}), ranking.rows_at(range(min(len(ranking), MAX_ROWS)))
    whole = [
        key for key in _WHOLE_RUN if key in table and not (key == "train_days" and "calendar_days" in table)
    ]
    wanted = {"time_s", *about.get("headline", _USUAL), *COSTS, *(goals or ()), *ranking.merits}
    shown = [*whole, *(key for key in table.columns[len(ranking.swept) :] if key in wanted - {*whole})]
    names = distinct_labels(shown) | {"time_s": time_name(table)}
    best = (key_figure(rows[0], key, names[key]) for key in shown if key in rows[0])
    more = f" (the fastest {MAX_ROWS:,} of {len(table):,})" if len(table) > MAX_ROWS else ""
    return page(
        title or _title(len(table), about.get("file")),
        *(markup.tag("p", paragraph, "answer") for paragraph in ranking.answer()),
        markup.warnings([*ranking.caveats(rows[:LEADERS]), *filter(None, [points.note])]),
        markup.warnings(commonest_messages(_records(table.filter(["warnings", "error"])), len(table))),
        section(
            f"The figures of {ranking.name(rows[0])}" if len(ranking) > 1 else "The figures", tiles(best)
        ),
        section(f"Every point{more}", _table(table, ranking, rows, shown)),
        section("Plots", *map(picture, _drawings(table, points, ranking, goals))),
        section("Assumptions", markup.bullets(assumptions(written, list(table.columns), flags_of(rows)))),
        section(
            "Scenario",
            markup.scenario(written) if written else markup.tag("p", "The table did not record it."),
        ),
    )


def _records(table: pd.DataFrame) -> Iterator[Row]:
    names, known = list(map(str, table.columns)), table.notna().to_numpy()
    for values, has in zip(table.itertuples(index=False, name=None), known, strict=False):
        yield {name: value for name, value, present in zip(names, values, has, strict=True) if present}


def _title(points: int, file: str | None) -> str:
    return f"A sweep of {points:,} point{'s' * (points > 1)}" + (f": {file}" if file else "")


def _drawings(
    table: pd.DataFrame, points: Points, ranking: SweepRanking, goals: Goals | None
) -> Iterator[Drawing]:
    if goals is not None and len(goals) == 2 and goals != {COST: 1, "time_s": 1}:
        least, most = ([key for key in goals if goals[key] == sign] for sign in (1, -1))
        yield partial(plot.pareto, table, least, most)
    elif COST in table and points.table[COST].nunique() > 1:  # with cost across, whichever was named first
        yield partial(plot.pareto, table)
    for value in ["time_s"] * (points.table["time_s"].nunique() > 1) + ranking.merits[:2]:
        for key in list(filter(points.is_quantity, points.keys))[:3]:
            yield partial(plot.lines, table, key, value)
        if len(points.keys) > 1:
            yield partial(plot.heatmap, table, value=value)
    yield partial(plot.breakdown, table.sort_values("time_s", kind="stable"))


def _table(table: pd.DataFrame, ranking: SweepRanking, ranked: list[Row], shown: list[str]) -> str:
    """The ranked rows, and after them those that do not fit or that failed."""
    rest = table.iloc[np.setdiff1d(np.arange(len(table)), ranking.positions)]
    others = _records(rest.sort_values("time_s", kind="stable").head(MAX_ROWS - len(ranked)))
    rows = [*ranked, *({**row, "rank": "does not fit" if "time_s" in row else "failed"} for row in others)]
    differing = ranking.differing
    keys = ["rank", *ranking.swept, "time_s", "slower_by_share", *shown, "bottleneck", *differing]
    columns: dict[str, Any] = {
        key: [row.get(key, "" if key in differing and "." in key else None) for row in rows]
        for key in (*keys, "error")
        if any(key in row for row in rows)
    }
    quantities = {
        key: [
            np.nan if key == "case" or typed(each) in ("true", "false") else quantity(each) for each in column
        ]
        for key, column in columns.items()
        if key in ranking.swept or "." in key
    }
    gaps = any(key not in row for key in differing if "." in key for row in ranked)
    return markup.explained_table(columns, quantities) + markup.tag("p", NO_SUCH_KEY, "aside") * gaps
