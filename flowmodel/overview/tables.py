"""A result's tables as they are shown, with names that tell their figures from those of the summary."""

from collections.abc import Iterator

from flowmodel.outcome import Columns
from flowmodel.overview import Shown
from flowmodel.overview.sentences import uses_a_part
from flowmodel.text.labels import heading, label
from flowmodel.units import format_rate

MAX_ROWS = 40
_HEADINGS = {"traffic": "Bytes on each tier's links in a step, by kind of parallelism"}


def first_rows(result: Shown, name: str, most: int = MAX_ROWS) -> tuple[str, Columns]:
    """Return a heading for one of the workload's tables, and the table's first rows."""
    columns = result.outcome.tables[name]()
    columns = {key: columns[key] for key in result.outcome.shown.get(name, columns) if key in columns}
    if name == "traffic":
        columns = {key.replace("_bytes", "_on_links_bytes"): column for key, column in columns.items()}
    elif name == "power":
        columns = {**columns, "part": [power_part(result, part) for part in columns["part"]]}
    rows = len(next(iter(columns.values()), ()))
    more = f" (the first {most:,} of {rows:,})" if rows > most else ""
    return _HEADINGS.get(name, heading(name)) + more, {key: column[:most] for key, column in columns.items()}


def power_part(result: Shown, part: str) -> str:
    """Name a row of the power table. One job bears only its GPUs' share of the network."""
    shared = part == "network" and uses_a_part(result.summary) and "jobs" not in result.summary
    return "the job's share of the network" if shared else label(part)


def link_tables(result: Shown, busiest: int) -> Iterator[tuple[str, Columns]]:
    """Yield the load of each tier and the busiest links under their headings, if any link is used."""
    links = result.busiest_links(busiest)
    if len(links["src"]):
        yield (
            "Load by tier",
            {{"bytes": "on_links_bytes"}.get(key, key): each for key, each in result.tiers().items()},
        )
        yield "Busiest links", links


def bill_for_people(columns: Columns) -> Columns:
    """Return the columns of a bill of materials as parts are ordered: in words, with rates in bits."""
    worded = {
        "item": lambda item: item.replace("_", " "),
        "rate_bytes_per_s": lambda rate: format_rate(rate, bits=True) if rate and rate > 0 else None,
    }
    return {key: list(map(worded[key], each)) if key in worded else each for key, each in columns.items()}
