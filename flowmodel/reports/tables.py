"""Tables in units for people."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flowmodel.errors import InputError
from flowmodel.outcome import Columns
from flowmodel.overview.figures import OF_THE_DRAWS
from flowmodel.overview.tables import bill_for_people
from flowmodel.text import labels

if TYPE_CHECKING:
    import pandas as pd


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Turn a table into text with units: `0.0035` in `time_s` becomes `3.5 ms`.

    Args:
        table: any DataFrame that flowmodel returned, or some of its rows and columns.

    Returns:
        A DataFrame of text, without empty columns, and without the rows of a comparison that did not change.
    """
    import pandas as pd

    if not isinstance(table, pd.DataFrame):
        raise InputError(f"readable takes a DataFrame, not {table!r:.60}.")
    if table.index.name == "key" and {"a", "b", "change", "change_share"} <= set(table.columns):
        return _comparison(table)
    kept: Columns = {
        str(key): column.tolist() for key, column in table.items() if column.notna().any() or table.empty
    }
    if "item" in kept and "rate_bytes_per_s" in kept:
        kept = bill_for_people(kept)
    names = labels.distinct_labels(kept)
    columns = {
        key if "." in key else names[key]: list(map(labels.typed, column))
        if "." in key
        else labels.cells(key, list(column))
        for key, column in kept.items()
    }
    return pd.DataFrame(columns, table.index)


def _comparison(table: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd

    found: dict[Any, dict[Any, Any]] = table.to_dict("index")
    names, rows = labels.distinct_labels(found), {}
    for key, row in found.items():
        a, b = (labels.readable(key, row[side]) for side in "ab")
        if (a != b and key not in OF_THE_DRAWS) or key == "time_s":
            change = labels.readable(key, abs(row["change"]))
            share = "" if pd.isna(row["change_share"]) else f"{row['change_share']:+.1%}"
            name = labels.part_name(key) if row.get("part") else names[key]
            rows[name] = a, b, change and "+-"[row["change"] < 0] + change, share
    return pd.DataFrame(list(rows.values()), list(rows), ["a", "b", "change", "share"])
