"""The event loop: flows start and finish, and between such moments every rate is constant.

Progress is brought up to date only when a flow's rate changes. A flow that slows keeps its old key on the
agenda, which is then too early, and is put right if it ever comes to the top.
"""

import numpy as np

from flowmodel.kernels.heap import remove, sift_down, sift_up
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.maxmin import attach, begin_repair, detach, repair
from flowmodel.kernels.members import leave
from flowmodel.kernels.pools import gather, pooled_due
from flowmodel.kernels.sharing import ACTIVE, ENDED, NONE, PARKED, POOLED, WAITING, EngineState, Indices

SIMULTANEOUS = 2.0**-42  # a flow this near its end, as a share of both its age and its size, ends now


@subroutine(inline=True)
def _due(s: EngineState, f: int) -> float:
    """When a flow on the agenda next starts or finishes, if its rate stays as it is."""
    phase, progress = s.flows[f].phase, s.progress[f]
    if phase == ACTIVE:
        return float(progress.since + (progress.left / progress.pace if progress.left > 0.0 else 0.0))
    if phase == POOLED:
        return pooled_due(s, f)
    return float(progress.since) if phase == WAITING else -np.inf


@subroutine(inline=True)
def _is_now(s: EngineState, f: int, due: float) -> bool:
    now, progress = s.counters[0].now, s.progress[f]
    if due <= now:
        return True
    if due - now > SIMULTANEOUS * now or s.flows[f].phase == WAITING:
        return False
    return bool(due - now <= SIMULTANEOUS * min(now - s.terms[f].start, progress.total / s.flows[f].level))


@subroutine(inline=True)
def _catch_up(s: EngineState, f: int) -> None:
    progress, now = s.progress[f], s.counters[0].now
    progress.left = max(progress.left - progress.pace * (now - progress.since), 0.0)
    progress.since = now


@subroutine(inline=True)
def _schedule(s: EngineState, f: int, due: float) -> None:
    counters, at = s.counters[0], int(s.agenda_place[f])
    if at == NONE:
        at = counters.agenda
        counters.agenda += 1
    elif s.agenda[at].key <= due:
        return
    sift_up(s.agenda, s.agenda_place, at, due, f)


@subroutine(inline=True)
def _apply_changes(s: EngineState) -> None:
    """After a repair, let the new levels take effect."""
    counters = s.counters[0]
    for at in range(counters.changed):
        f = s.changed[at]
        flow, progress = s.flows[f], s.progress[f]
        flow.changed = False
        if flow.phase == ACTIVE:
            _catch_up(s, f)
            progress.pace = flow.level
            _schedule(s, f, _due(s, f))
    counters.changed = 0
    if counters.crowded != NONE:
        gather(s, counters.crowded)
        counters.crowded = NONE


@subroutine(inline=True)
def _take_event(s: EngineState, f: int) -> None:
    """Start or finish the flow at the top of the agenda, or drop it if it was withdrawn."""
    counters, flow, progress = s.counters[0], s.flows[f], s.progress[f]
    counters.work += 16
    begin_repair(s)
    finished = flow.phase in (ACTIVE, POOLED)
    successor = f + 1 < counters.flows and s.flows[f + 1].follows
    if successor:
        s.flows[f + 1].follows = False
        s.agenda_place[f] = NONE
        sift_down(s.agenda, s.agenda_place, counters.agenda, 0, s.progress[f + 1].since, f + 1)
    else:
        remove(s.agenda, s.agenda_place, counters.agenda, 0)
        counters.agenda -= 1
    if flow.phase == WAITING:
        flow.phase = ACTIVE
        attach(s, f)
        finished = progress.left == 0.0 or (flow.ceiling == np.inf and progress.left < np.inf)
    if finished:
        detach(s, f)
        flow.phase = PARKED if flow.stays else ENDED
        progress.left, s.terms[f].finish = 0.0, counters.now
        s.done[counters.done] = f
        counters.done += 1
        batch = s.terms[s.terms[f].batch]
        batch.unfinished -= 1
        counters.batches += batch.unfinished == 0


@subroutine(inline=True)
def _earliest(s: EngineState) -> float:
    """The time of the next event, whose flow is then at the top of the agenda."""
    counters = s.counters[0]
    while counters.agenda:
        top = s.agenda[0]
        f = int(top.number)
        due = _due(s, f)
        if due <= top.key:
            return due
        counters.work += 8
        sift_down(s.agenda, s.agenda_place, counters.agenda, 0, due, f)
    return np.inf


@subroutine
def run_events(s: EngineState, until: float, stop_when_done: bool, work: int) -> bool:
    """Run until a time, or until a batch has finished, or until nothing more can happen.

    Returns False if it only paused, after so much work, to let Python see signals. Call it again.
    """
    counters = s.counters[0]
    max_work = counters.work + work
    while counters.work < max_work:
        due = _earliest(s)
        if due < np.inf and _is_now(s, s.agenda[0].number, due):
            _take_event(s, s.agenda[0].number)
        elif stop_when_done and counters.batches:
            return True
        elif counters.changed or counters.urgent or counters.queued:
            if repair(s, max_work):
                _apply_changes(s)
        elif counters.now >= until or min(due, until) == np.inf:
            return True
        else:
            counters.now = min(due, until)
    return False


@kernel
def advance(s: EngineState, until: float, stop_when_done: bool, work: int) -> bool:
    """`run_events`, for Python."""
    return run_events(s, until, stop_when_done, work)


@kernel
def withdraw(s: EngineState, flows: Indices, for_good: bool) -> None:
    """Take flows off their links, to end them or else to start them again now on new terms."""
    begin_repair(s)
    for i in range(len(flows)):
        f = int(flows[i])
        flow = s.flows[f]
        if flow.phase in (ACTIVE, POOLED):
            detach(s, f)
            _catch_up(s, f)
            flow.phase, s.progress[f].pace = WAITING, 0.0
            _schedule(s, f, s.counters[0].now)
        if for_good:
            leave(s, f)
            flow.phase, flow.stays = ENDED, False
