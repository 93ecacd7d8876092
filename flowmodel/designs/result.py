"""The answer to a design question, as tables, sentences and scenarios."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowmodel.designs.goals import Goal
from flowmodel.designs.question import Question
from flowmodel.errors import InputError, suggestion
from flowmodel.outcome import Columns, columns_of
from flowmodel.overview.tables import bill_for_people
from flowmodel.scenario import Scenario
from flowmodel.scenario.loading import check
from flowmodel.scenario.settings import Settings
from flowmodel.scenario.writing import scenario_text
from flowmodel.sweeps.encodings import Row
from flowmodel.text import check_output, markup, write_text
from flowmodel.text.files import AnyPath, protecting_inputs

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = {
    "front": (
        "mark",
        "design",
        "network_cost_usd",
        "network_power_w",
        "slower_by_share",
        "extra_cost_usd",
        "gpu_time_saved_usd",
        "total_usd",
    ),
    "jobs": ("job", "weight_share", "gpus", "layout", "time_s", "ideal_time_s", "slower_by_share", "mfu"),
    "stress": (
        "condition",
        "slower_by_share",
        "worst_slower_by_share",
        "hardest_hit",
        "its_step_longer_by_share",
    ),
    "doubts": ("case", "slower_by_share", "network_cost_usd", "holds", "best_design", "best_cost_usd"),
}
_HEADINGS = {
    "front": "Cost against time",
    "bill_of_materials": "Bill of materials",
    "jobs": "What each job loses",
    "stress": "With cables down and fragmented placement",
    "doubts": "If the model or the prices are wrong",
    "designs": "The search",
}


class AnswerPart(NamedTuple):
    """One part of the answer as people read it. `table` names the rows that it shows."""

    table: str
    heading: str
    columns: Columns
    sentences: Sequence[str]


@dataclass(frozen=True, repr=False, eq=False)
class DesignResult:
    """What `design` found. docs/design.md describes the columns of its tables.

    `choice` is the chosen design's row of `designs`. If the question is not `feasible`, that is the design
    which comes closest. `survives` says whether the choice holds over the model's range of error, and
    `verdict` is the answer in sentences.
    """

    feasible: bool
    survives: bool
    choice: Row
    verdict: str
    warnings: tuple[str, ...]
    question: Question
    rows: Mapping[str, Sequence[Row]]
    sentences: Mapping[str, Sequence[str]]
    planned: Mapping[str, Mapping[str, Settings]]  # by design and by job

    @property
    def goal(self) -> Goal:
        return Goal(self.question.keys)

    @property
    def front(self) -> pd.DataFrame:
        """The designs that are faster than all cheaper ones, with their cost and the GPU time it saves."""
        return self._frame("front")

    @property
    def designs(self) -> pd.DataFrame:
        """Every design that can be wired, cheapest first, with its slowdown or why it has none."""
        return self._frame("designs")

    @property
    def bill_of_materials(self) -> pd.DataFrame:
        """The choice's NICs, switches, cables and transceivers."""
        return self._frame("bill_of_materials")

    @property
    def jobs(self) -> pd.DataFrame:
        """Each job's layout and step on the choice, what it loses, and `why`."""
        return self._frame("jobs")

    @property
    def stress(self) -> pd.DataFrame:
        """The choice's slowdown with cables down, with fragmented placement and under other routing."""
        return self._frame("stress")

    @property
    def doubts(self) -> pd.DataFrame:
        """The choice, and the best design, at each end of the model's range of error and of the prices'."""
        return self._frame("doubts")

    def _frame(self, table: str) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(dict(columns_of(self.rows[table])))

    def scenarios(self, design: str | None = None) -> dict[str, Scenario]:
        """Return a scenario for each job, in its planned layout.

        Args:
            design: the name of any design that was planned. By default, the choice.

        Returns:
            The scenarios by the jobs' names.
        """
        name = self.choice["design"] if design is None else design
        if name not in self.planned:
            raise InputError(f"No planned design is called {name}. {suggestion(name, self.planned, 3)}")
        return {job: check(settings) for job, settings in self.planned[name].items()}

    def write_scenarios(
        self, folder: AnyPath, design: str | None = None, *, force: bool = False
    ) -> list[Path]:
        """Write each job's scenario as a YAML file that is named after the job.

        Args:
            folder: where they go. It is made if it is missing.
            design: the name of any design that was planned. By default, the choice.
            force: whether to replace files that exist.

        Returns:
            The files.
        """
        with protecting_inputs():  # which notes the files that they name
            texts = list(map(scenario_text, self.scenarios(design).values()))
        paths = scenario_paths(self.question, folder, force)
        Path(folder).mkdir(exist_ok=True)
        for text, path in zip(texts, paths, strict=True):
            write_text(path, text)
        return paths

    def to_dict(self) -> dict[str, Any]:
        """Return the whole answer as plain values, as `--json` prints it."""
        return {
            **{name: getattr(self, name) for name in ("feasible", "survives", "verdict")},
            "choice": dict(self.choice),
            **{table: list(map(dict, rows)) for table, rows in self.rows.items()},
            "scenarios": {job: each.to_dict() for job, each in self.scenarios().items()},
            "warnings": list(self.warnings),
        }

    def blocks(self) -> Iterator[AnswerPart]:
        """Yield what there is to show after the verdict."""
        for table, heading in _HEADINGS.items():
            rows = self.rows[table] if table != "designs" else ()
            columns = columns_of(
                [_READABLY.get(table, lambda row, _: row)(row, self.choice["design"]) for row in rows]
            )
            columns = bill_for_people(columns) if table == "bill_of_materials" else columns
            shown = {key: columns[key] for key in _SHOWN.get(table, columns) if key in columns}
            if shown or self.sentences.get(table):
                yield AnswerPart(table, heading, shown, self.sentences.get(table, ()))

    def _repr_html_(self) -> str:
        parts = (
            markup.passage(heading, columns, sentences) for _, heading, columns, sentences in self.blocks()
        )
        return markup.card("Design", markup.tag("p", self.verdict), *parts)

    def __repr__(self) -> str:
        return f"<DesignResult: {'' if self.feasible else 'closest: '}{self.choice['design']}>"


_READABLY: dict[str, Callable[[Row, str], Row]] = {
    "front": lambda row, _: {**row, "design": row["design"] + " (chosen)" * row["chosen"]},
    "doubts": lambda row, name: {
        **row,
        "best_design": {name: "the same", None: "none"}.get(row["best_design"], row["best_design"]),
    },
}


def scenario_paths(question: Question, folder: AnyPath, force: bool) -> list[Path]:
    """Return the file of each job's scenario, after checking that it may be written."""
    stems = [re.sub(r"[^\w.]+", "-", job.name.lower()).strip("-.")[:80] or "job" for job in question.jobs]
    paths = [Path(folder, f"{stem}{f'-{i}' * (stems.count(stem) > 1)}.yaml") for i, stem in enumerate(stems)]
    if Path(folder).is_file():
        raise InputError("This is a file. Give the name of a folder.", place=str(folder))
    for path in paths if Path(folder).is_dir() else [Path(folder)]:
        check_output(path, force)
    return paths
