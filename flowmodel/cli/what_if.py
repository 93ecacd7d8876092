"""`flowmodel sensitivities`, `compare` and `rightsize` show how a change to a scenario moves its time."""

from typing import Any

import click

from flowmodel.cli.options import echo_json, json_option, overrides_of, set_option
from flowmodel.errors import InputError


def _share(_context: click.Context, option: click.Parameter, text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        share = float(number) / (100 if "%" in text else 1)
    except ValueError:
        raise InputError(f"{option.opts[0]} {text} is not a share. Write 5% or 0.05.") from None
    if "%" not in text and share >= 1:
        raise InputError(f"{option.opts[0]} {text} could mean {number}% or {share:.0%}. Write it with %.")
    return share


@click.command(short_help="See what more of each resource would save.")
@click.argument("file")
@click.option("--more", default="10%", show_default=True, callback=_share, help="How much more of each.")
@set_option
@json_option
def sensitivities(file: str, more: float, overrides: dict[str, Any], as_json: bool) -> None:
    """Run FILE again with more of each resource: every tier of links, latency, FLOPs, HBM and the host."""
    from flowmodel.cli.display import Page, readable
    from flowmodel.scenario import load
    from flowmodel.studies.what_if import sensitivities

    table, page = sensitivities(load(file, overrides), more), Page()
    if as_json:
        echo_json({"time_s": table.attrs["time_s"], "resources": table.to_dict("records")})
        return
    page.heading(
        f"With {100 * more:g}% more of each resource, from {readable('time_s', table.attrs['time_s'])}"
    )
    table.loc[table["saved_share"].abs() < 1e-9, ["saved_s", "saved_share"]] = 0.0
    page.table({str(key): list(column) for key, column in table.items()})
    page.meanings([], table["resource"])


@click.command(
    short_help="Compare two runs, part by part.",
)
@click.argument("file")
@click.argument("other", required=False)
@click.option(
    "--with",
    "changes",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda _context, _option, pairs: overrides_of(pairs, "--with"),
    help="Override a dotted key in the second run only. May be repeated.",
)
@set_option
@json_option
def compare(
    file: str, other: str | None, changes: dict[str, Any], overrides: dict[str, Any], as_json: bool
) -> None:
    """Compare FILE (a) with OTHER, or with itself under --with (b). --set applies to both."""
    from flowmodel.cli.display import Page, label, readable
    from flowmodel.overview.figures import OF_THE_DRAWS
    from flowmodel.scenario import load
    from flowmodel.scenario.settings import as_text
    from flowmodel.studies.what_if import compare
    from flowmodel.text.labels import listed, part_name

    if other is None and not changes:
        raise InputError("There is nothing to compare with. Give a second file, or --with KEY=VALUE.")
    frame = compare(load(file, overrides), load(other or file, overrides | changes))
    rows = frame.reset_index().to_dict("records")
    rows[0]["too_close"] = frame.attrs["too_close"]
    if as_json:
        echo_json({row.pop("key"): row for row in rows})
        return
    cells = []
    for row in rows:
        key, change, share = row["key"], row["change"], row["change_share"]
        a, b = readable(key, row["a"]), readable(key, row["b"])
        if (a != b and key not in OF_THE_DRAWS) or key == "time_s" or (row["part"] and row["a"]):
            signed = "" if change != change or a == b else "+-"[change < 0] + readable(key, abs(change))
            name = f"  {part_name(key)}" if row["part"] else label(key)
            cells.append((name, a, b, signed, f"{share:+.1%}" if signed and share == share else ""))
    page = Page()
    changed = listed(f"{key}={as_text(value)}" for key, value in changes.items())
    page.paragraph(f"a is {file}, and b is {other or 'the same'}{f' with {changed}' * bool(changed)}.")
    page.heading("The time, its parts, and whatever else differs")
    page.grid(cells, (False, True, True, True, True), ("", "a", "b", "change", ""))
    page.jargon([row["key"] for row in rows if label(row["key"]) in {name for name, *_ in cells}])
    if frame.attrs["too_close"]:
        page.heading("The difference in time is too small to trust: in real runs, either may be the faster.")


@click.command(
    short_help="Find how little of something is enough.",
)
@click.argument("file")
@click.argument("key")
@click.argument("values", nargs=-1, required=True)
@click.option(
    "--slowdown", default="5%", show_default=True, callback=_share, help="The most that is allowed."
)
@click.option(
    "--choose",
    type=click.Choice(["smallest", "largest", "cheapest"]),
    default="smallest",
    show_default=True,
    help="Which of the values within the slowdown.",
)
@click.option(
    "--against",
    type=click.Choice(["scenario", "fastest"]),
    default="scenario",
    show_default=True,
    help="Measure the slowdown from the scenario as it stands, or from the fastest value.",
)
@set_option
@json_option
def rightsize(
    file: str, key: str, values: tuple[str, ...], overrides: dict[str, Any], as_json: bool, **limit: Any
) -> None:
    """Find the smallest, largest or cheapest of VALUES for the dotted KEY that stays within a slowdown.

    VALUES may also be one range, such as '{from: 100Gb/s, to: 800Gb/s, count: 15}'.
    """
    from flowmodel.cli.display import Page, readable
    from flowmodel.scenario import load
    from flowmodel.studies.what_if import COST, rightsize
    from flowmodel.text import parse_value

    listed = [parse_value(value, f"The value {value}") for value in values]
    whole = len(listed) == 1 and isinstance(listed[0], list | dict)
    found, page = rightsize(load(file, overrides), key, listed[0] if whole else listed, **limit), Page()
    if as_json:
        echo_json(
            {"key": key, "value": found.value, "time_s": found.time_s, "slowdown_share": found.slowdown_share}
        )
        return
    page.heading(
        f"{key} = {found.value} is the {limit['choose']} within {limit['slowdown']:.1%} of "
        f"{readable('time_s', found.table.attrs['time_s'])}"
    )
    shown = [name for name in (key, "time_s", "slowdown_share", "within", COST) if name in found.table]
    page.table({name: list(found.table[name]) for name in shown}, verbatim=[key])
