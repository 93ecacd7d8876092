"""Rates and completion times in one call.

Flows that start together and keep their rates need no events. Otherwise links that can never fill are
dropped, columns left without links are answered directly, and the rest fall into independent parts that are
solved on threads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array

from flowmodel.arrays import Floats, Ints
from flowmodel.engine.inputs import Matrix, checked_matrix, optional, plain, vector
from flowmodel.engine.slices import run_until
from flowmodel.engine.steady import Fullest, steady_rates
from flowmodel.errors import InputError
from flowmodel.kernels.columns import InputColumns, add_flows, find_components, find_contention, make_room
from flowmodel.kernels.sharing import EngineState, Indices, empty_sharing
from flowmodel.kernels.threads import ordered_map

PART_ENTRIES = 50_000  # smaller components are solved together, since a task costs about 0.1 ms


class _Problem(NamedTuple):
    columns: InputColumns  # with each limit lowered to the column's rate when alone
    capacity: Floats
    seen: Indices
    contended: Indices  # for each column, its entries on links that can fill
    links: int  # that can fill


def max_min_rates(
    incidence: Matrix, capacity: ArrayLike, weight: ArrayLike | None = None, limit: ArrayLike | None = None
) -> Floats:
    """Compute the weighted max-min fair rate of each flow.

    A single number can stand for all links or all flows.

    Args:
        incidence: a scipy.sparse or dense matrix, in which `incidence[link, flow]` is the bytes that the link
            carries for each byte of the flow. Entries are finite and not negative, and repeated entries add
            up.
        capacity: each link's bytes per second, from 0 to `inf`.
        weight: each flow's weight, from 1e-100 to 1e100 and by default 1. Flows that share a bottleneck get
            rates in proportion to their weights.
        limit: each flow's highest rate, from 0 to the default `inf`.

    Returns:
        An array with each flow's bytes per second. A flow with no links and no limit has the rate `inf`.

    >>> max_min_rates([[1, 1, 0], [0, 1, 1]], [10, 4])
    array([8., 2., 2.])
    """
    rates = steady_rates(*_checked(incidence, capacity, None, None, weight, limit))
    assert rates is not None
    return rates


def completion_times(
    incidence: Matrix,
    capacity: ArrayLike,
    size: ArrayLike,
    start: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    limit: ArrayLike | None = None,
) -> Floats:
    """Compute when each flow finishes, if rates are max-min fair at every moment.

    A flow of no bytes, or with no links and no limit, finishes as it starts. A flow that could never
    finish, because a capacity or its limit is zero, is an error.

    Args:
        incidence, capacity, weight, limit: as for `max_min_rates`.
        size: each flow's bytes, finite and not negative.
        start: each flow's start in seconds, finite and not negative, in any order. By default 0.

    Returns:
        An array with each flow's finish time in seconds, on the same clock as `start`.

    >>> completion_times([[1, 1]], [10], size=[10, 30])
    array([2., 4.])
    """
    if size is None:
        raise InputError("size is None. Give the bytes of each flow.")
    columns, capacities = _checked(incidence, capacity, size, start, weight, limit)
    together = not len(columns.start) or columns.start.min() == columns.start.max()
    if together and (rates := steady_rates(columns, capacities)) is not None:
        return _ends_at(rates, columns, capacities)
    problem = _pose(columns, capacities)
    finish = _ends_at(problem.columns.limit, columns, capacities)
    for chosen, sharing in _solve(problem):
        finish[chosen] = sharing.terms["finish"]
    _refuse_endless(columns, capacities, finish)
    return finish


def steady_times(
    incidence: csc_array,
    capacity: Floats,
    size: Floats,
    weight: Floats,
    limit: Floats,
    part: Ints | None = None,
    fullest: Fullest | None = None,
) -> Floats | None:
    """Return the `completion_times` of flows that start at zero, or None if that would need events.

    Each `part` of the flows has the links to itself. `steady_rates` tells what `fullest` gets. The matrix
    and the capacities are the model's own, and are not checked: that would cost a pass over every link.
    """
    count, capacity = incidence.shape[1], plain(capacity, np.float64)
    columns = InputColumns(
        plain(incidence.indptr, np.int32),
        plain(incidence.indices, np.int32),
        plain(incidence.data, np.float64),
        vector("size", size, count, "flow"),
        np.zeros(count),
        vector("weight", weight, count, "flow"),
        vector("limit", limit, count, "flow"),
    )
    rates = steady_rates(columns, capacity, part, fullest)
    return None if rates is None else _ends_at(rates, columns, capacity)


def _checked(
    incidence: Matrix,
    capacity: ArrayLike,
    size: ArrayLike | None,
    start: ArrayLike | None,
    weight: ArrayLike | None,
    limit: ArrayLike | None,
) -> tuple[InputColumns, Floats]:
    first, row, share, rows, count = checked_matrix(incidence)
    capacities = vector("capacity", capacity, rows, "link")
    terms = (
        optional("size", size, count, np.inf),
        optional("start", start, count, 0.0),
        optional("weight", weight, count, 1.0),
        optional("limit", limit, count, np.inf),
    )
    return InputColumns(first, row, share, *terms), capacities


def _ends_at(rates: Floats, columns: InputColumns, capacity: Floats) -> Floats:
    with np.errstate(divide="ignore", over="ignore"):
        seconds = np.divide(columns.size, rates, np.zeros(len(rates)), where=columns.size > 0)
        finish: Floats = columns.start + seconds
    _refuse_endless(columns, capacity, finish)
    return finish


def _pose(columns: InputColumns, capacity: Floats) -> _Problem:
    count, rows = len(columns.size), len(capacity)
    alone, seen, contended = np.empty(count), np.zeros(rows, np.int32), np.empty(count, np.int32)
    links = find_contention(columns, capacity, alone, np.zeros(rows), seen, contended)
    return _Problem(columns._replace(limit=alone), capacity, seen, contended, links)


def _parts(problem: _Problem) -> list[Indices]:
    """The contended columns, in sets that share no link. The sets depend on the input alone."""
    chosen = np.flatnonzero(problem.contended).astype(np.int32)
    if problem.contended.sum() < 2 * PART_ENTRIES:
        return [chosen]
    component = np.empty_like(problem.contended)
    find_components(problem.columns, problem.seen, np.zeros(len(problem.seen), np.int32), component)
    entries = np.bincount(component, problem.contended).astype(np.int64)
    part = ((np.cumsum(entries) - entries) // PART_ENTRIES)[component[chosen]]
    if part.min() == part.max():
        return [chosen]
    # With 16 bits it is a radix sort, and 2^31 entries make under 2^16 parts.
    order = np.argsort(part.astype(np.uint16), kind="stable")
    return np.split(chosen[order], np.flatnonzero(np.diff(part[order])) + 1)


def _solve(problem: _Problem) -> Iterator[tuple[Indices, EngineState]]:
    def solve_part(chosen: Indices) -> tuple[Indices, EngineState]:
        start = problem.columns.start[chosen]
        if (start[1:] < start[:-1]).any():
            chosen = chosen[np.argsort(start, kind="stable")]
        entries = int(problem.contended[chosen].sum())
        sharing = empty_sharing(len(chosen), entries, min(entries, problem.links))
        # Parts have no link in common, so threads never write to the same place in `seen`.
        add_flows(sharing, problem.columns, chosen, problem.capacity, problem.seen)
        make_room(sharing, 0)
        run_until(sharing, np.inf)
        return chosen, sharing

    return ordered_map(solve_part, _parts(problem) if problem.links else [])


def _refuse_endless(columns: InputColumns, capacity: Floats, finish: Floats) -> None:
    if not finish.size or finish.max() < np.inf:
        return
    flow = int(np.argmax(finish))
    span = slice(columns.first[flow], columns.first[flow + 1])
    rows = columns.row[span][columns.share[span] > 0]
    dead = rows[capacity[rows] == 0]
    if dead.size:
        cause = f"it crosses link {dead[0]}, whose capacity is 0. Route it another way, or leave it out"
    elif columns.limit[flow] == 0:
        cause = "its limit is 0. Give it a limit above 0 (inf for none), or leave it out"
    else:
        cause = "its time is too large for a float. Check the units of size, capacity and weight"
    raise InputError(f"Flow {flow} never finishes: {cause}.")
