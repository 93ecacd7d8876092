"""The search's pieces of work: one job, planned or timed on one fabric. They run as a sweep's points do.

A trial is known by a digest of all that its answer rests on. Prices, weights and limits are no part of that,
so the saved trials of one question also serve another that differs in those.
"""

import hashlib
import json
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from flowmodel.designs.crowding import Crowd, crowded_s, step_parts
from flowmodel.designs.question import Overrides, Question
from flowmodel.errors import FlowmodelError, InputError, collected_warnings
from flowmodel.planning import best_layout
from flowmodel.runner import Runner
from flowmodel.scenario.loading import check
from flowmodel.scenario.points import Sweep
from flowmodel.scenario.settings import Settings
from flowmodel.sweeps.answers import BETWEEN_WARNINGS, OUT_OF_MEMORY, WORKER_DIED, Answer
from flowmodel.sweeps.dispatch import dispatch
from flowmodel.sweeps.encodings import JsonLines, Row
from flowmodel.sweeps.journal import Journal, saved_rows, sole_writer
from flowmodel.sweeps.payload import pack
from flowmodel.sweeps.pools import Pool
from flowmodel.sweeps.provenance import record_of
from flowmodel.version import __version__

ONE_POINT = Sweep([(None, {})], {}, {}, {})
_COLUMNS = ("case", "point", "flowmodel_version", "cells")  # `case` is the trial's digest
_worker = threading.local()


class DesignTrial(NamedTuple):
    """A scenario to `time`, to `run` for its whole summary, or to `plan`, starting from the `incumbents`.

    In a `crowd`, its `time_s` is that of the crowd, and `alone_s` that of the scenario as it is. A trial of
    `stress` needs only the former.
    """

    action: Literal["time", "run", "plan", "stress"]
    settings: Settings
    incumbents: tuple[Overrides, ...] = ()
    tolerance: float = 0.0
    crowd: Crowd | None = None

    @classmethod
    def of(cls, question: Question, *overrides: Overrides) -> "DesignTrial":
        """Return the timing of the question's scenario with these overrides, less its prices."""
        return cls("time", question.scenario_of(*overrides, {"prices": None}))

    @property
    def digest(self) -> str:
        scenario = record_of(self.settings, ONE_POINT)["scenario_id"]
        text = json.dumps(
            [self.action, scenario, self.incumbents, self.tolerance, self.crowd], sort_keys=True
        )
        return f"t{hashlib.sha256(text.encode()).hexdigest()[:24]}"


class SearchRunner(Runner):
    """One search's runner. Sent to a worker, it stands for that worker's own, which keeps its network."""

    def __init__(self, search: str) -> None:
        super().__init__()
        self.search = search

    def __reduce__(self) -> tuple[Any, ...]:
        return _workers_runner, (self.search,)


def _workers_runner(search: str) -> SearchRunner:
    runner: SearchRunner | None = getattr(_worker, "runner", None)
    if runner is None or runner.search != search:
        runner = _worker.runner = SearchRunner(search)
    return runner


class TrialAnswerer:
    """Answers trials by number. The cells are a summary or a plan's row and `layout`, or an `error`."""

    def __init__(self, trials: Sequence[DesignTrial], runner: SearchRunner) -> None:
        self._trials, self._runner = trials, runner

    def answer(self, index: int) -> Answer:
        trial = self._trials[index]
        with collected_warnings() as warnings:
            try:
                cells = self._cells(trial, warnings)
            except InputError as error:
                return Answer(index, {"error": error.message, "key": error.key})
            except MemoryError:
                return Answer(index, {"error": OUT_OF_MEMORY})
        cells["warnings"] = BETWEEN_WARNINGS.join(dict.fromkeys(warnings))
        return Answer(index, json.loads(json.dumps(cells)))  # as it would be read back

    def _cells(self, trial: DesignTrial, warnings: list[str]) -> dict[str, Any]:
        scenario, crowd = check(trial.settings), trial.crowd
        if crowd and crowd.matters and trial.action == "stress":
            return {"time_s": crowded_s(self._runner, trial.settings, crowd)}
        if trial.action == "plan":
            best = best_layout(
                scenario, incumbents=trial.incumbents, tolerance=trial.tolerance, networks=self._runner
            )
            assert best is not None  # there is no cutoff
            cells = {**best.row, "time_s": best.time_s, "layout": best.overrides}
        elif trial.action == "run":
            result = self._runner.run(scenario)
            cells = dict(result.summary)
            warnings += result.warnings
        else:
            cells = step_parts(self._runner, scenario)
        if crowd and crowd.matters:
            laid_out = trial.settings.override(cells.get("layout"))
            cells |= {"alone_s": cells["time_s"], "time_s": crowded_s(self._runner, laid_out, crowd)}
        return cells


class DesignTrials:
    """Runs each trial once, here or on a pool, and saves its answer at once if there is a journal."""

    def __init__(
        self,
        question: Question,
        opener: Callable[[], Pool | None],
        journal: Journal | None,
        earlier: dict[str, Row],
    ) -> None:
        self._question, self._opener, self._journal = question, opener, journal
        self._answers, self._runner, self._opened = earlier, SearchRunner(uuid.uuid4().hex), False
        self._pool: Pool | None = None
        self.advance: Callable[[], None] = lambda: None
        self.computed = 0

    @property
    def saved(self) -> int:
        return len(self._answers) if self._journal else 0

    def answers(self, needed: Sequence[DesignTrial], likely: Iterable[DesignTrial] = ()) -> list[Row]:
        """Return the answers to the `needed` trials. Workers that they leave idle start on the `likely` ones.

        The caller sees only what it asked for, so no answer depends on the number of workers.
        """
        digests = [trial.digest for trial in needed]
        todo = {key: trial for key, trial in zip(digests, needed, strict=True) if key not in self._answers}
        if todo and not self._opened:
            self._pool, self._opened = self._opener(), True
        if todo and self._pool is not None:
            ahead = ((trial.digest, trial) for trial in likely)
            fresh = (pair for pair in ahead if pair[0] not in self._answers and pair[0] not in todo)
            todo |= dict(islice(fresh, max(self._pool.lanes() - len(todo), 0)))
        if todo:
            self._compute(todo)
        return [self._answers[key] for key in digests]

    def _compute(self, todo: Mapping[str, DesignTrial]) -> None:
        digests, trials, pool = list(todo), list(todo.values()), self._pool
        answerer = TrialAnswerer(trials, self._runner)
        if pool is None:
            answers = (answerer.answer(index) for index in range(len(trials)))
        else:
            payload = pack(self._question.settings, ONE_POINT, not pool.shares_files, answerer)
            answers = dispatch(pool, payload, np.arange(len(trials)))
        with closing(answers):
            for index, cells, _ in answers:
                # The design may be the best, so it must not be taken for one that cannot run.
                if cells.get("error") in (OUT_OF_MEMORY, WORKER_DIED):
                    raise FlowmodelError(
                        "A design's trial ran out of memory. Use fewer workers, or a larger machine."
                    )
                self._save(digests[index], cells)
                self._answers[digests[index]] = cells
                self.computed += 1
                self.advance()

    def _save(self, digest: str, cells: Row) -> None:
        if self._journal is not None:
            self._journal.extend(1)
            row = _row(digest, len(self._answers), cells)
            if self._journal.started:
                self._journal.append(row)
            else:
                self._journal.rewrite(_COLUMNS, [row])

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        if self._journal is not None:
            self._journal.close()


def _row(digest: str, point: int, cells: Row) -> dict[str, Any]:
    return dict(zip(_COLUMNS, (digest, point, __version__, cells), strict=True))


@contextmanager
def trials_of(
    question: Question, opener: Callable[[], Pool | None], path: Path | None, resume: bool
) -> Iterator[DesignTrials]:
    """Give the trials of a search, which are saved to `path`. To `resume` is to take up those that it has."""
    with ExitStack() as stack:
        journal, rows = None, {}
        if path is not None:
            stack.enter_context(sole_writer(path))
            for row in saved_rows(path, JsonLines()) if resume and path.is_file() else ():
                if not (isinstance(row.get("case"), str) and isinstance(row.get("cells"), dict)):
                    raise InputError(
                        "These are not the trials of a design. Choose another name.", place=str(path)
                    )
                if row.get("flowmodel_version") == __version__:
                    rows[row["case"]] = row["cells"]
            journal = Journal(path, JsonLines(), len(rows))
            if rows:
                journal.rewrite(
                    _COLUMNS, (_row(key, point, cells) for point, (key, cells) in enumerate(rows.items()))
                )
        yield stack.enter_context(closing(DesignTrials(question, opener, journal, rows)))
