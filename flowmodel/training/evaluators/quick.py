"""The quick evaluator: each communication takes the time that it takes alone on the fabric."""

from collections.abc import Sequence

import numpy as np

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.errors import FlowmodelError
from flowmodel.kernels import schedule as walker
from flowmodel.training.task_graph import TaskGraph, Tasks, TaskTable, Timing

_UNWATCHED, _NO_LISTS = np.zeros((0, 0), np.int64), np.zeros(0, np.int64)


def evaluate_quickly(graph: TaskGraph, pace: Floats, duration: Floats) -> Timing:
    """`pace` is each stage's seconds per second of compute, and `duration` is `graph.durations()`."""
    state = _walk(graph, pace, duration)
    spent = state.spent + (state.replays[:, None] @ state.split)[:, 0]
    return Timing(float(state.now[0]) + graph.reconfiguration_s, spent)


def any_overlap(graph: TaskGraph, pace: Floats, duration: Floats, watched: Ints, rivals: Bools) -> bool:
    """Tell whether, in that step, exchanges of two sets that are `rivals` are ever under way at once.

    `watched` gives the set of each exchange on each stage, or -1. A set has one stream and stage.
    """
    count = np.bincount(watched.ravel() + 1, graph.exchange_counts().ravel(), len(rivals) + 1)[1:]
    last = np.cumsum(count, dtype=np.int64)
    first = last - count.astype(np.int64)
    spans = _walk(graph, pace, duration, watched, first.copy(), int(last[-1])).spans
    one, other = np.divmod(np.flatnonzero(rivals), len(rivals))
    return walker.overlap(spans, first, last, one[one < other], other[one < other])


def _walk(
    graph: TaskGraph,
    pace: Floats,
    duration: Floats,
    watched: Ints = _UNWATCHED,
    noted: Ints = _NO_LISTS,
    spans: int = 0,
) -> walker.State:
    order, table, sends = graph.order, graph.table, np.array(graph.sends, np.int64)
    if not graph.sends and graph.stages > 1:  # the kernel checks no index, and these passes send in no time
        duration, sends = np.vstack([duration, np.zeros(graph.stages)]), np.full(2, len(duration))
    program = walker.Program(graph.code, graph.bounds, *table[:4], duration, pace, graph.slowdown, watched)
    passes = walker.Passes(
        order.source, order.send, order.variant, graph.routine, sends, graph.flight_s, graph.sends_overlap
    )
    state = _start(graph.stages, len(graph.bounds) - 1, table.depth, order.variant.shape[1], noted, spans)
    if not walker.walk(program, passes, state, graph.opening, graph.closing, np.array(graph.closing_parts)):
        raise FlowmodelError("The pipeline schedule deadlocks: its stages wait for each other.")
    return state


def routine_seconds(
    tasks: Tasks, routines: Sequence[int], duration: Floats, pace: float, slowdown: Floats
) -> Floats:
    """The time of each routine by itself: each is walked as the opening of a stage that has no passes."""
    count, table, (code, bounds) = len(routines), TaskTable.of(tasks.tasks), tasks.code()
    by_stage = np.repeat(duration[:, None], count, axis=1)
    program = walker.Program(code, bounds, *table[:4], by_stage, np.full(count, pace), slowdown, _UNWATCHED)
    none, no_rows = np.zeros((count, 0), np.int32), np.zeros((0, count), np.int64)
    passes = walker.Passes(none, none, none, no_rows, _NO_LISTS, np.zeros((2, count)), False)
    state = _start(count, 0, table.depth, 0, _NO_LISTS, 0)
    walker.walk(program, passes, state, np.array(routines), no_rows, np.zeros(0, np.int64))
    return state.now


def _start(stages: int, routines: int, depth: int, passes: int, noted: Ints, spans: int) -> walker.State:
    return walker.State(
        now=np.zeros(stages),
        spent=np.zeros((stages, walker.PARTS)),
        idle_at=np.zeros((stages, walker.STREAMS)),
        started=np.zeros((stages, walker.STREAMS), np.int64),
        ends=np.zeros((stages, walker.STREAMS, depth)),
        cursor=np.zeros(stages, np.int64),
        arrival=np.full((stages, passes), -1.0),
        took=np.full((stages, routines), -1.0),
        split=np.zeros((stages, routines, walker.PARTS)),
        replays=np.zeros((stages, routines), np.int64),
        noted=noted,
        spans=np.empty((spans, 2)),
    )
