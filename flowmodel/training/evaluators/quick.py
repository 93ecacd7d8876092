"""The quick evaluator: each communication takes the time that it takes alone on the fabric."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Bools, Floats
from flowmodel.errors import FlowmodelError
from flowmodel.kernels import schedule as walker
from flowmodel.kernels.dtypes import I64
from flowmodel.training.task_graph import TaskGraph, Tasks, TaskTable, Timing


class _Watch(NamedTuple):
    """The members of `kernels.schedule`'s Program and State by which it compares the spans of exchanges."""

    watched: I64
    rivals: I64
    noted: I64
    spans: Floats


_NO_ROWS = np.zeros((0, 2), np.int64)
_UNWATCHED = _Watch(_NO_ROWS, _NO_ROWS, _NO_ROWS, np.zeros((0, 2)))


def evaluate_quickly(graph: TaskGraph, pace: Floats, duration: Floats) -> Timing:
    """`pace` is each stage's seconds per second of compute, and `duration` is `graph.durations()`."""
    _, state = _walk(graph, pace, duration, _UNWATCHED)
    spent = state.spent + (state.replays[:, None] @ state.split)[:, 0]
    return Timing(float(state.now[0]) + graph.reconfiguration_s, spent)


def any_overlap(graph: TaskGraph, pace: Floats, duration: Floats, watched: I64, rivals: Bools) -> bool:
    """Tell whether, in that step, exchanges of two sets that are `rivals` are ever under way at once.

    `watched` gives the set of each exchange on each stage, or -1. A set has one stream and stage.
    """
    count = np.bincount(watched.ravel() + 1, graph.exchange_counts().ravel(), len(rivals) + 1)[1:]
    first, pairs = (np.cumsum(count) - count).astype(np.int64), np.argwhere(np.triu(rivals)).copy()
    watch = _Watch(watched, pairs, first.repeat(2).reshape(-1, 2), np.empty((int(count.sum()), 2)))
    return _walk(graph, pace, duration, watch)[0] == walker.OVERLAP


def _walk(graph: TaskGraph, pace: Floats, duration: Floats, watch: _Watch) -> tuple[int, walker.State]:
    order, table, sends = graph.order, graph.table, np.array(graph.sends, np.int64)
    if not graph.sends and graph.stages > 1:  # the kernel checks no index, and these passes send in no time
        duration, sends = np.vstack([duration, np.zeros(graph.stages)]), np.full(2, len(duration))
        if len(watch.rivals):
            watch = watch._replace(watched=np.vstack([watch.watched, np.full(graph.stages, -1)]))
    program = walker.Program(graph.code, graph.bounds, *table[:4], duration, pace, graph.slowdown, *watch[:2])
    passes = walker.Passes(
        order.source, order.send, order.variant, graph.routine, sends, graph.flight_s, graph.sends_overlap
    )
    state = _start(graph.stages, len(graph.bounds) - 1, table.depth, order.variant.shape[1], watch)
    why = walker.walk(program, passes, state, graph.opening, graph.closing, np.array(graph.closing_parts))
    if why == walker.DEADLOCK:
        raise FlowmodelError("The pipeline schedule deadlocks: its stages wait for each other.")
    return why, state


def routine_seconds(
    tasks: Tasks, routines: Sequence[int], duration: Floats, pace: float, slowdown: Floats
) -> Floats:
    """The time of each routine by itself: each is walked as the opening of a stage that has no passes."""
    count, table, (code, bounds) = len(routines), TaskTable.of(tasks.tasks), tasks.code()
    by_stage = np.repeat(duration[:, None], count, axis=1)
    program = walker.Program(
        code, bounds, *table[:4], by_stage, np.full(count, pace), slowdown, *_UNWATCHED[:2]
    )
    none, no_rows = np.zeros((count, 0), np.int32), np.zeros((0, count), np.int64)
    passes = walker.Passes(none, none, none, no_rows, np.zeros(0, np.int64), np.zeros((2, count)), False)
    state = _start(count, 0, table.depth, 0, _UNWATCHED)
    walker.walk(program, passes, state, np.array(routines), no_rows, np.zeros(0, np.int64))
    return state.now


def _start(stages: int, routines: int, depth: int, passes: int, watch: _Watch) -> walker.State:
    return walker.State(
        now=np.zeros(stages),
        spent=np.zeros((stages, walker.PARTS)),
        idle_at=np.zeros((stages, walker.STREAMS)),
        started=np.zeros((stages, walker.STREAMS), np.int64),
        ends=np.zeros((stages, walker.STREAMS, 1 << (depth - 1).bit_length())),
        cursor=np.zeros(stages, np.int64),
        arrival=np.full((stages, passes), -1.0),
        took=np.full((stages, routines), -1.0),
        split=np.zeros((stages, routines, walker.PARTS)),
        replays=np.zeros((stages, routines), np.int64),
        noted=watch.noted,
        spans=watch.spans,
    )
