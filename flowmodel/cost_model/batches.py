"""A batch of jobs as a planner gives it: a list of mappings, or a table with a row for each."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from flowmodel.cost_model.arguments import Keys, Ranks
from flowmodel.errors import InputError, suggestion
from flowmodel.scenario.loading import SECTIONS
from flowmodel.scenario.workloads import WORKLOAD_SECTIONS
from flowmodel.training import Job, PhasedJob

_CLUSTER_SECTIONS = frozenset(SECTIONS) - {*WORKLOAD_SECTIONS, "sweep", "version", "seeds"}
_JOB_KEYS = frozenset({*Job.model_fields, *PhasedJob.model_fields})
_GROUPS = ("tp", "cp", "pp", "ep", "order")  # rows that agree in these have the same traffic patterns
_BLOCKS = ("seq_len", "micro_batch", "recompute", "zero_stage", "overlap_tp")  # and then the same layers
_FORMS = "jobs must be a list of mappings of job keys, such as [{'tp': 8}, {'tp': 4}], or a DataFrame."


class BatchRow(NamedTuple):
    """One job of a batch: its keys, its GPUs, and the overrides of the cluster that it runs on."""

    job: Keys
    ranks: Ranks | None
    cluster: Keys

    def locality(self) -> str:
        """Return a text by which rows that can share their routed traffic sort together."""
        return repr((self.cluster, *map(self.job.get, _GROUPS + _BLOCKS)))


def batch_rows(jobs: Any, ranks: Ranks | None) -> list[BatchRow]:
    """Return the rows of a batch. A key that no row could have is refused here, before any is timed."""
    if hasattr(jobs, "columns"):
        jobs = _records(jobs)
    if isinstance(jobs, Mapping | str) or not isinstance(jobs, Iterable):
        raise InputError(_FORMS)
    return [_row(index, entry, ranks) for index, entry in enumerate(jobs)]


def _records(table: Any) -> list[Keys]:
    """An empty cell leaves the scenario's value."""
    if (twice := table.columns.duplicated()).any():
        raise InputError(f"jobs has two columns named {table.columns[twice][0]}. Keep one.")
    names = list(table.columns)
    return [
        {name: cell for name, cell, given in zip(names, cells, filled, strict=True) if given}
        for cells, filled in zip(
            table.to_numpy(object).tolist(), table.notna().to_numpy().tolist(), strict=True
        )
    ]


def _row(index: int, entry: object, ranks: Ranks | None) -> BatchRow:
    if not isinstance(entry, Mapping):
        raise InputError(f"jobs[{index}] is {entry!r:.40}. {_FORMS}")
    if _JOB_KEYS.issuperset(entry):
        return BatchRow(entry, ranks, {})
    job, cluster = {}, {}
    for key, value in entry.items():
        name = str(key).removeprefix("job.")
        first = name.partition(".")[0]
        if key == "ranks":
            ranks = ranks if value is None else value
        elif first in _JOB_KEYS and name in job:
            raise InputError(f"jobs[{index}] has both {name} and job.{name}. Keep one.")
        elif first in _JOB_KEYS:
            job[name] = value
        elif first in _CLUSTER_SECTIONS and name == key:
            cluster[name] = value
        else:
            raise InputError(f"jobs[{index}]: {key} is not a key of a job. {suggestion(first, _JOB_KEYS)}")
    return BatchRow(job, ranks, cluster)
