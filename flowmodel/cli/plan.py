"""`flowmodel plan` searches for a job's fastest parallel layout."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import click

from flowmodel.cli.options import check_outputs, echo_json, scenario_options
from flowmodel.errors import InputError

if TYPE_CHECKING:
    from flowmodel.planning import Ranking
    from flowmodel.scenario import Scenario

_SETTINGS = ("memory_margin", "tie", "tolerance")
_SHORT = {
    "recompute_modules": "modules",
    "recompute_share": "share",
    "layers_per_stage": "layers",
    "placement.align": "align",
}
_SHORT_MEANINGS = {
    "modules": "The parts of a layer that are recomputed.",
    "share": "The share of the layers that are recomputed.",
    "layers": "The fewest and the most layers in a stage, or in a virtual stage.",
    "align": "Each run of this many ranks is kept inside one rack, leaf or pod.",
}


def _bounds(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    from flowmodel.text import parse_value

    bounds: dict[str, Any] = {}
    for pair in pairs:
        key, _, text = (part.strip() for part in pair.partition("="))
        if not key or not text:
            raise InputError(f"--only {pair} is not KEY=VALUES. Write, for example, tp=8, tp=4,8 or pp=2..16")
        low, dots, high = text.partition("..")
        if key in _SETTINGS:
            bounds[key] = parse_value(text, f"--only {pair}")
        elif dots:
            bounds[key] = {end: value for end, value in (("min", low), ("max", high)) if value}
        else:
            bounds[key] = parse_value(text if text[0] in "[{" else f"[{text}]", f"--only {pair}")
    return bounds


@click.command(
    short_help="Search for the fastest layouts of a job.",
)
@click.argument("file")
@click.option(
    "--only",
    "bounds",
    metavar="KEY=VALUES",
    multiple=True,
    callback=_bounds,
    help="Fix or bound a searched key, as in tp=8, tp=4,8 or pp=2..16. May be repeated.",
)
@click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, help="How many layouts to list."
)
@click.option("--budget", metavar="TIME", help="Stop after this long, as in 30s, with the best found so far.")
@click.option("--out", metavar="BEST.yaml", help="Write the winner as a whole scenario.")
@scenario_options
def plan(
    file: str,
    bounds: dict[str, Any],
    top: int,
    budget: str | None,
    out: str | None,
    overrides: dict[str, Any],
    as_json: bool,
    force: bool,
) -> None:
    """List the best layouts of FILE's job, and say why the first wins.

    Searches the parallel sizes, the micro-batch, the schedule, the split of layers, sharding, recomputation,
    the order of the ranks and their alignment to racks. A key that is given with --set is held at that value.
    Each layout fits in memory with a margin, and the job's framework can launch it. Ctrl-C ends the search
    with the best found so far.
    """
    from flowmodel.planning import layout_overrides, plan_scenario
    from flowmodel.scenario import load
    from flowmodel.scenario.writing import scenario_text
    from flowmodel.text import write_text
    from flowmodel.training.workload import overridden

    scenario = load(file, overrides)
    check_outputs({out: (".yaml", ".yml")}, force, [file])
    if out:
        scenario_text(scenario)  # what cannot be written is refused before the search
    ranking = plan_scenario(scenario, bounds, top, overridden(overrides), budget, interruptible=True)
    chosen = layout_overrides(scenario, ranking.winner)
    if out:
        write_text(out, scenario_text(_with_layout(scenario, chosen)))
    if as_json:
        echo_json({"layouts": ranking.rows, "overrides": chosen, "complete": ranking.complete})
        return
    if "layout" not in scenario.settings.data["job"]:
        del chosen["job.layout"]
    _show(ranking, [out] if out else [file, *_as_options(overrides | chosen)])


def _with_layout(scenario: Scenario, chosen: dict[str, Any]) -> Scenario:
    from flowmodel.errors import collected_warnings
    from flowmodel.scenario import load

    with collected_warnings():  # they were given when the scenario was first read
        own = scenario.settings.data["job"]
        keys = {key: value for key, value in chosen.items() if key != "job.layout" or "layout" in own}
        # None takes away a key that the job has, and a launch would then give its own. A second writes null.
        twice = "shard_group" in own and chosen.get("job.shard_group", 1) is None
        return load(load(scenario, keys), {"job.shard_group": None} if twice else None)


def _as_options(overrides: dict[str, Any]) -> list[str]:
    from flowmodel.scenario.settings import as_text

    typed = {key: as_text(value).replace(", ", ",") for key, value in overrides.items()}
    typed |= {
        key: text.replace('"', "")
        for key, text in typed.items()
        if key in ("job.order", "job.recompute_modules")
    }
    return [word for key, text in typed.items() for word in ("--set", f"{key}={text}")]


def _show(ranking: Ranking, run_arguments: list[str]) -> None:
    from flowmodel.cli.display import Page

    rows, page = ranking.rows, Page()
    idle = [key for key in ("cp", "ep", "virtual_stages") if all(row[key] == 1 for row in rows)]
    keys = {
        _SHORT.get(key, key): [_cell(row, key) for row in rows] for key in ranking.keys if key not in idle
    }
    several = len({row["gpus"] for row in rows}) > 1
    contended = all(row["full_time_s"] == row["time_s"] for row in rows)
    figures = ["gpus"] * several + ["time_s"] + ["full_time_s"] * (not contended) + ["mfu", "memory_bytes"]
    page.heading("The best layouts that fit" + f", on {rows[0]['gpus']:,} GPUs" * (not several))
    page.table(keys | {key: [row.get(key) for row in rows] for key in figures}, verbatim=list(keys))
    for name in (name for name in keys if name in _SHORT_MEANINGS):
        page.paragraph(f"{name}: {_SHORT_MEANINGS[name]}", "  ", "dim")
    if any("-" in column for column in keys.values()):
        page.paragraph("A dash means that the key has its default, or no effect.", "  ", "dim")
    page.heading("Why the first wins")
    for reason in ranking.reasons:
        page.line(f"  {reason}")
    page.heading("To run it")
    page.line(f"  flowmodel run {shlex.join(run_arguments)}")


def _cell(row: dict[str, Any], key: str) -> object:
    """A key's value in a few characters. One that is as usual, or has no effect, is a dash."""
    from flowmodel.training.planner.keys import USUAL

    value = row[key]
    if key in USUAL and value == USUAL[key] and (key, row["recompute"]) != ("recompute_modules", "selective"):
        return "-"
    if isinstance(value, tuple):
        return f"{min(value)} to {max(value)}" if key == "layers_per_stage" else ",".join(map(str, value))
    return f"{value:.2g}" if isinstance(value, float) else value
