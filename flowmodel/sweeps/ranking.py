"""A sweep's points in order of time, with their ties, and what the terminal and the report say of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.overview.sentences import days_of, uses_a_part
from flowmodel.sweeps.defaults import CHOSEN
from flowmodel.text.labels import column_name, label, listed, readable, typed
from flowmodel.uncertainty import too_close

Row = Mapping[str, Any]  # without the columns that it has no value for
TIE = 0.001  # times this near each other tie
NEARLY = 0.02  # the slowdown that a cheaper network may bring
MAX_NAMED = 4
COST = "network_cost_usd"
# What may rank points otherwise than their time does: 1 where less is better, and -1 where more is.
_MERITS = {
    "tokens_per_s": -1,
    "samples_per_s": -1,
    "busbw_bytes_per_s": -1,
    "calendar_days": 1,
    "goodput": -1,  # where there are no days to tell the same
    "energy_mwh": 1,
}
_FIGURES = ("time_s", "fits", COST, *_MERITS)


class SweepRanking:
    """The points that ran and fit in memory, the fastest first, and of those that tie the cheapest first.

    `rows` gives the table's rows, in the same order at each call, and only a few figures of each are kept.
    Places count from 0 in the ranking. Points that tie share a rank, which counts from 1.
    """

    def __init__(self, rows: Callable[[], Iterable[Row]], columns: Sequence[str]) -> None:
        self._rows, self._columns = rows, list(columns)
        self.swept = self._columns[: self._columns.index("time_s")]
        self._first: dict[str, Any] = {}
        self._varying: set[str] = set()
        self._sometimes_empty: set[str] = set()  # among the columns of settings
        self._settings = {key for key in self._columns[len(self.swept) :] if "." in key}
        self.on_a_part = 0  # the points whose jobs leave some of the priced cluster unused
        table = np.fromiter(chain.from_iterable(map(self._read, rows())), float).reshape(-1, len(_FIGURES))
        ran = np.flatnonzero(~np.isnan(table[:, 0]))
        fitting = ran[table[ran, 1] != 0]
        self.unfit, self.none_fits = len(ran) - len(fitting), not len(fitting)
        kept = ran if self.none_fits else fitting
        kept = kept[np.argsort(table[kept, 0], kind="stable")]
        self.ranks = _ranks(table[kept, 0])
        cost, goodput = (np.nan_to_num(table[kept, _FIGURES.index(key)]) for key in (COST, "goodput"))
        self.positions: Ints = kept[np.lexsort((-goodput, cost, self.ranks))]  # in the table
        self._figures: dict[str, Floats] = dict(zip(_FIGURES, table[self.positions].T, strict=True))
        self.best_s = float(self._figures["time_s"].min(initial=np.inf))
        self._fastest = int((self.ranks == 1).sum())

    def _read(self, row: Row) -> Iterator[float]:
        if "time_s" in row:
            self.on_a_part += uses_a_part(row)
            self._sometimes_empty |= self._settings.difference(row)
            for key, value in row.items():
                if self._first.setdefault(key, value) != value:
                    self._varying.add(key)
        return (float(row.get(key, np.nan)) for key in _FIGURES)

    def __len__(self) -> int:
        return len(self.positions)

    def rows_at(self, places: Iterable[int]) -> list[Row]:
        """Return the rows at some places, each with its `rank` and how much slower it is than the fastest."""
        wanted = {int(self.positions[place]): place for place in places}
        found = {at: row for at, row in enumerate(self._rows()) if at in wanted}
        return [{**found[at], **self._standing(place)} for at, place in wanted.items()]

    def _standing(self, place: int) -> Row:
        rank = int(self.ranks[place])
        shared = (self.ranks[max(place - 1, 0) : place + 2] == rank).sum() > 1
        slower = self._figures["time_s"][place] / self.best_s - 1 if self.best_s else None
        return {"rank": f"{rank:,}" + " (tie)" * bool(shared), "slower_by_share": slower}

    @property
    def differing(self) -> list[str]:
        """The columns of the settings that differ between the points, and that the sweep does not vary."""
        varying = self._varying | self._sometimes_empty.intersection(self._first)
        later = [key for key in self._columns[len(self.swept) :] if key in varying]
        chosen = [key for key, setting in CHOSEN.items() if key in later and setting not in self.swept]
        alike = "gpus" in chosen and not self.on_a_part
        return [key for key in chosen if key != "cluster_gpus" or not alike] + [
            key for key in later if "." in key
        ]

    @property
    def merits(self) -> list[str]:
        """The figures in which another point beats the fastest, as when the points do different work."""
        known = [key for key in _MERITS if not np.isnan(self._figures[key]).all()]
        known = [key for key in known if key != "goodput" or "calendar_days" not in known]
        usual = {key: self._figures[key][self._yardstick(key)] for key in known}
        return [
            key
            for key, each in usual.items()
            if (_MERITS[key] * (each - self._figures[key]) > 2 * TIE * each).any()
        ]

    def _yardstick(self, key: str) -> int:
        """What the best in that figure is set against: the fastest or, if all tie, the worst."""
        return 0 if self._fastest < len(self) else int(np.nanargmax(self._figures[key] * _MERITS[key]))

    def answer(self) -> list[str]:
        """Return paragraphs on the fastest points, the cheapest near them, and the best by other figures."""
        times, costs = self._figures["time_s"], self._figures[COST]
        near = np.flatnonzero(times <= self.best_s * (1 + NEARLY))
        cheap, slowest = int(near[np.nan_to_num(costs[near], nan=np.inf).argmin()]), int(times.argmax())
        others = {
            key: (int(np.nanargmin(self._figures[key] * _MERITS[key])), self._yardstick(key))
            for key in self.merits
        }
        places = sorted({*range(min(MAX_NAMED, len(self))), cheap, slowest, *chain(*others.values())})
        rows = dict(zip(places, self.rows_at(places), strict=True))
        paragraphs = [self._on_the_fastest(rows, slowest)]
        if "train_days" in rows[0]:
            whose = f"For {self.name(rows[0])}, the" if len(self) > 1 else "The"
            paragraphs.append(f"{whose} whole training run takes {days_of(rows[0])}.")
        if COST in self._varying and self._fastest < len(self):
            paragraphs.append(self._on_the_cheapest(rows[0], rows[cheap]))
        paragraphs += [
            f"By {label(key)}, the best is {self.name(rows[top])}: {readable(key, rows[top][key])}, "
            f"against {readable(key, rows[other][key])} for {self.name(rows[other])}."
            for key, (top, other) in others.items()
        ]
        return paragraphs

    def _on_the_fastest(self, rows: Mapping[int, Row], slowest: int) -> str:
        tied, time = self._fastest, readable("time_s", self.best_s)
        if len(self) == 1:
            return f"It takes {time}."
        if tied == 1:
            text = f"The fastest is {self.name(rows[0])}, at {time}."
        else:
            everyone = "Both points tie" if tied == 2 else f"All {tied:,} points tie"
            who = everyone if tied == len(self) else f"{tied:,} points tie for the fastest"
            text = f"{who}, within {TIE:.1%} of {time}"
            if tied <= MAX_NAMED and tied < len(self):
                names = [self.name(rows[place]) for place in range(tied)]
                text += ": " + ("; ".join(names) if " = " in names[0] else listed(names))
            text += "."
            if np.ptp(self._figures[COST][:tied]) > 0:
                cost = readable(COST, rows[0][COST])
                text += f" Of these, {self.name(rows[0])} has the cheapest network, at {cost}."
        if tied < len(self):
            last = rows[slowest]
            text += f" The slowest is {self.name(last)}, at {readable('time_s', last['time_s'])}."
        return text

    def _on_the_cheapest(self, best: Row, cheap: Row) -> str:
        within = f"within {NEARLY:.0%} of the fastest time, {readable('time_s', self.best_s)},"
        if not cheap.get(COST, np.inf) < best.get(COST, 0):
            return f"No point {within} has a cheaper network than {self.name(best)}."
        return (
            f"The cheapest network {within} is that of {self.name(cheap)}. It takes "
            f"{readable('time_s', cheap['time_s'])}, and costs {readable(COST, cheap[COST])} "
            f"in place of {readable(COST, best[COST])}."
        )

    def caveats(self, leaders: Sequence[Row]) -> Iterator[str]:
        """Yield what could mislead a reader of the ranking. `leaders` are the rows that are shown first."""
        close = [row for row in leaders[self._fastest :] if too_close(leaders[0], row)]
        if ranks := list(dict.fromkeys(row["rank"].split()[0] for row in close)):
            yield (
                f"The lead over rank{'s' * (len(ranks) > 1)} {listed(ranks)} is too small to trust: "
                "in real runs, either may be the faster."
            )
        if self.differing:
            yield (
                f"The points also differ in {listed(map(column_name, self.differing))}. Part of a difference "
                "in time may come from that."
            )
        if self.on_a_part:
            yield (
                f"At {self.on_a_part:,} of the points, part of the cluster is unused. The network's cost and "
                "power are still those of the whole cluster."
            )

    def name(self, row: Row) -> str:
        """Return a point's name in a sentence: its case, and its values of the swept keys that vary."""
        keys = [key for key in self.swept if key in self._varying or (key not in row and key in self._first)]
        values = listed(f"{key} = {typed(row.get(key))}" for key in keys if key != "case")
        case = f"\N{LEFT DOUBLE QUOTATION MARK}{row.get('case')}\N{RIGHT DOUBLE QUOTATION MARK}"
        return " with ".join(filter(None, [case if "case" in keys else "the point", values]))


def _ranks(times: Floats) -> Ints:
    """The rank of each of some rising times. The first of a tie sets how far the tie reaches."""
    ranks, first = np.empty(len(times), int), 0
    while first < len(times):
        end = int(np.searchsorted(times, times[first] * (1 + TIE), "right"))
        ranks[first:end], first = first + 1, end
    return ranks
