"""`flowmodel sweep` runs every point of a scenario's sweep and saves the table of results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from flowmodel.cli.options import (
    check_outputs,
    force_option,
    protect_named_files,
    saying_what_is_saved,
    scheduler_option,
    set_option,
    workers_option,
)
from flowmodel.errors import InputError, warn

if TYPE_CHECKING:
    from flowmodel.cli.display import Page
    from flowmodel.scenario.points import Sweep
    from flowmodel.sweeps.pareto import Goals
    from flowmodel.sweeps.ranking import Row
    from flowmodel.sweeps.results import Results

BEST = 8
MAX_IN_FULL = 24
MAX_ON_FRONT = 30


@click.command(short_help="Run every point of a scenario's sweep.")
@click.argument("file")
@click.option(
    "--out", metavar="RESULTS.csv", help="Save each row as it finishes, to .csv, .parquet or .jsonl."
)
@click.option("--report", metavar="OUT.html", help="Write a self-contained page with the answer and plots.")
@set_option
@click.option("--resume", is_flag=True, help="Compute only the rows that --out lacks.")
@force_option
@workers_option
@scheduler_option
@click.option(
    "--pareto",
    metavar="COLUMNS",
    help="Show and mark the Pareto front, as in time_s,network_cost_usd. Write max:mfu to maximize.",
)
def sweep(
    file: str,
    out: str | None,
    report: str | None,
    overrides: dict[str, Any],
    resume: bool,
    force: bool,
    workers: int | None,
    scheduler: str | None,
    pareto: str | None,
) -> None:
    """Run every point of the sweep in FILE, and show the fastest.

    A point that fails fills its error cell, and the rest go on.
    """
    from flowmodel.cli.display import Page
    from flowmodel.scenario import settings_of
    from flowmodel.sweeps.answers import commonest_messages
    from flowmodel.sweeps.pools import open_pool
    from flowmodel.sweeps.sweep import fill, own_sweep, results_of

    settings = settings_of(file).override(overrides)
    points, goals = own_sweep(settings), None if pareto is None else _goals(pareto)
    if report is not None:
        from flowmodel.reports.page import is_report

        protect_named_files(settings, points)

        # A resumed sweep brings its report up to date, as it does its rows.
        check_outputs({report: (".html", ".htm")}, force or (resume and is_report(report)), [file])
    with results_of(settings, points, out, resume, force) as results:
        earlier = results.saved
        with saying_what_is_saved(
            results.kept, "No row is saved." + " To keep them, add `out=`." * (not results.lasting)
        ):
            fill(results, settings, points, lambda: open_pool(workers, None, scheduler), progress=True)
            if all("error" in row for row in results.rows()):
                raise InputError(
                    f"{next(results.rows())['error']}\nEvery point failed, so there are no results."
                )
            front = None if goals is None else _front(results, goals)
            results.finish(None if front is None else set(front))
        if report is not None:
            _write_report(results, report, goals)
        page = Page()
        _show_fastest(page, results, points)
        if goals is not None and front is not None:
            _show_front(page, results, points, front, goals)
        kept = f", of which {earlier:,} were there already" if earlier else ""
        page.line()
        page.line(
            f"Wrote {len(points):,} rows to {out}{kept}"
            if out
            else "Add --out RESULTS.csv to save every point."
        )
        for message in commonest_messages(results.rows(), len(points)):
            warn(message)


def _goals(text: str) -> Goals:
    from flowmodel.sweeps.pareto import goals_of

    names = [name.strip() for name in text.split(",") if name.strip()]
    most = [name.removeprefix("max:") for name in names if name.startswith("max:")]
    return goals_of([name.removeprefix("min:") for name in names if not name.startswith("max:")], most)


def _front(results: Results, goals: Goals) -> list[int]:
    from flowmodel.sweeps.pareto import check_goals, front

    try:
        check_goals(goals, results.columns)
        return list(map(int, front(results.rows(), goals)))
    except InputError:
        results.finish()
        raise


def _table(page: Page, rows: Sequence[Row], sweep: Sweep, shown: Sequence[str]) -> None:
    from flowmodel.scenario.settings import as_text
    from flowmodel.text.labels import typed

    keys = [key for key in ("rank", "case") if key in rows[0]] + sweep.keys
    columns: dict[str, Any] = {key: [as_text(row.get(key)) for row in rows] for key in keys}
    for key in shown:
        dotted = "." in key
        columns.setdefault(key, [typed(row.get(key, "")) if dotted else row.get(key) for row in rows])
    page.table(columns, verbatim=[key for key in columns if key in keys or "." in key])


def _show_fastest(page: Page, results: Results, sweep: Sweep) -> None:
    from flowmodel.overview.figures import COSTS, NO_SUCH_KEY
    from flowmodel.sweeps.ranking import SweepRanking

    ranking = SweepRanking(results.rows, results.columns)
    count, whole = len(ranking), len(ranking) <= MAX_IN_FULL
    rows = ranking.rows_at(range(count) if whole else [*range(BEST), count - 1])
    heading = "Points, fastest first" if whole else "The fastest points, and the slowest"
    if ranking.unfit:
        heading += " (these do" if ranking.none_fits else f" (leaving out {ranking.unfit:,} that do"
        heading += " not fit in memory)"
    varying = (key for key in COSTS if len({row.get(key) for row in rows}) > 1)
    shown = [
        "time_s",
        "slower_by_share",
        *(key for key in results.columns if key in results.headline),
        *varying,
    ]
    page.heading(heading)
    _table(page, rows, sweep, shown)
    if differing := [key for key in ranking.differing if key not in shown]:
        page.heading("What else differs between them")
        _table(page, rows, sweep, differing)
        page.meanings(differing)
        if any(key not in row for key in differing if "." in key for row in rows):
            page.paragraph(NO_SUCH_KEY, "  ", "dim")
    page.line()
    for paragraph in (*ranking.answer(), *ranking.caveats(rows)):
        page.paragraph(paragraph)


def _show_front(page: Page, results: Results, sweep: Sweep, front: Sequence[int], goals: Goals) -> None:
    if not front:
        page.heading("The Pareto front is empty: no point both fits in memory and has all those columns")
        return
    first = front[:MAX_ON_FRONT]
    rows = {row["point"]: row for row in results.rows() if row["point"] in first}
    more = f" (the first {len(first)} of {len(front):,})" if len(front) > len(first) else ""
    page.heading(f"Pareto front over {', '.join(goals)}{more}")
    _table(page, [rows[point] for point in first], sweep, list(goals))


def _write_report(results: Results, path: str, goals: Goals | None) -> None:
    from flowmodel.reports.sweep import sweep_page
    from flowmodel.sweeps.reading import as_frame
    from flowmodel.text import write_text

    write_text(path, sweep_page(as_frame(results), goals=goals))
    click.echo(f"Wrote {path}", err=True)
