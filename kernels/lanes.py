"""The exchanges of the simulator's inner loop. A *lane* is one stream of one stage, and runs them in turn.

An exchange is a timer, or columns that are parked in the engine and start again each time, or is left to
Python. Parked columns that meet no others are *lone*: only a timer, set to their time alone. If a rival
comes, the engine's clock is wound back and they start after all, when they should have. That disturbs no
other flow, since none has been on their links.
"""

import numpy as np

from flowmodel.kernels.heap import remove, sift_up
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.programs import (
    COMPUTING,
    HOSTED,
    RECEIVING,
    RUNNING,
    SEND,
    SPAN,
    TIMERS,
    Programs,
    log,
    set_timer,
    timer_of,
    wake,
)
from flowmodel.kernels.schedule import START, STREAMS
from flowmodel.kernels.sharing import NONE, PARKED, WAITING, EngineState


@subroutine
def call_in(p: Programs, number: int) -> bool:
    """Have a lane's phase in the engine. Returns False if it was lone and is over anyway."""
    lane, clock = p.lanes[number], p.clock[0]
    if not lane.lone:
        return True
    if lane.due <= clock.now and lane.phase == p.sendings[lane.sending].last:
        lane.lone, lane.footprint = False, NONE
        clock.lone -= 1
        return False
    if lane.due <= clock.now and not clock.crowded:
        return False
    remove(p.timers, p.timer_place, clock.timers, p.timer_place[timer_of(number)])
    lane.lone, p.entering[clock.entering] = False, number
    clock.timers -= 1
    clock.lone -= 1
    clock.entering += 1
    clock.rewinds |= lane.since < clock.now
    return True


@subroutine
def _next_phase(p: Programs, number: int) -> None:
    """Start a lane's next phase or, after the last, its delay."""
    lane, clock = p.lanes[number], p.clock[0]
    sending = p.sendings[lane.sending]
    if lane.phase == sending.last:
        lane.footprint = NONE
        set_timer(p, timer_of(number), clock.now + sending.delay)
        return
    phase = p.phases[lane.phase]
    lane.phase += 1
    phase.starts += 1
    lane.footprint, lane.since, met = phase.footprint, clock.now, clock.crowded or phase.seconds == np.inf
    for at in range(p.footprints[phase.footprint].first, p.footprints[phase.footprint].last):
        rival = p.footprints[p.rivals[at]].lane
        if p.lanes[rival].footprint == p.rivals[at]:
            met |= call_in(p, rival)
            clock.turns += p.stages[rival // STREAMS].job != p.stages[number // STREAMS].job
    if met:
        p.entering[clock.entering] = number
        clock.entering += 1
    else:
        lane.lone, lane.due = True, clock.now + phase.seconds
        clock.lone += 1
        set_timer(p, timer_of(number), lane.due + (sending.delay if lane.phase == sending.last else 0.0))


@subroutine(inline=True)
def enter_engine(p: Programs, s: EngineState) -> None:
    clock, counters = p.clock[0], s.counters[0]
    for at in range(clock.entering):
        lane = p.lanes[p.entering[at]]
        phase = p.phases[lane.phase - 1]
        first, last = phase.first, phase.last
        lane.running = s.terms[first].unfinished = last - first
        for f in range(first, last):
            flow, progress, terms = s.flows[f], s.progress[f], s.terms[f]
            own = p.terms[phase.terms + f - first]
            progress.total, terms.limit = own.size * phase.scale / terms.weight, own.limit
            flow.phase, flow.follows = WAITING, f > first
            progress.pace, progress.since, progress.left = 0.0, lane.since, progress.total
            terms.start, terms.batch = lane.since, first
        sift_up(s.agenda, s.agenda_place, counters.agenda, lane.since, first)
        counters.agenda += 1
        counters.now = min(counters.now, lane.since)
    clock.sending += clock.entering
    clock.entering, clock.rewinds = 0, False


@subroutine
def launch(p: Programs, index: int, stream: int) -> None:
    number, stage, clock = index * STREAMS + stream, p.stages[index], p.clock[0]
    lane = p.lanes[number]
    task, lane.began = p.code[lane.place], clock.now
    if task.operand < 0:
        lane.sending = NONE
        set_timer(p, index * TIMERS + stream, clock.now + task.seconds)
        return
    lane.sending = stage.sendings + task.operand
    sending = p.sendings[lane.sending]
    if sending.delay == HOSTED or sending.first < sending.last:
        stage.rested = -1.0
    if sending.delay == HOSTED:
        log(p, SEND, index, lane.current, lane.place, clock.now)
        clock.calls_back = True
    else:
        lane.phase = sending.first
        _next_phase(p, number)


@subroutine(inline=True)
def end_exchange(p: Programs, index: int, stream: int) -> bool:
    """At a lane's timer, go on to its next phase or exchange. Returns whether its stage must look again."""
    lane, stage = p.lanes[index * STREAMS + stream], p.stages[index]
    if lane.lone:
        lane.lone, lane.footprint = False, NONE
        p.clock[0].lone -= 1
        if lane.phase < p.sendings[lane.sending].last:
            _next_phase(p, index * STREAMS + stream)
            return False
    item = p.items[lane.current]
    if lane.sending != NONE:
        sending = p.sendings[lane.sending]
        sending.added += p.clock[0].now - lane.began
        sending.runs += 1
        if p.jobs[stage.job].traced:
            log(p, SPAN, index, lane.current, lane.place, lane.began)
    if item.receiver != NONE:
        item.sent, item.arrives = lane.began, p.clock[0].now + item.flight
        if p.stages[item.receiver].state == RECEIVING:
            wake(p, item.receiver)
    lane.queued -= 1
    wakes = stage.state == RUNNING or (stage.state == COMPUTING and lane.slowdown > 0.0 and not lane.queued)
    while lane.queued:
        lane.place += 1
        while lane.place >= p.items[lane.current].last:
            lane.current = lane.current + 1 if lane.current + 1 < stage.last else stage.first
            lane.place = p.items[lane.current].first
        if p.code[lane.place].op == START and p.code[lane.place].lane == stream:
            launch(p, index, stream)
            break
    return bool(wakes)


@subroutine(inline=True)
def collect(p: Programs, s: EngineState) -> None:
    """Count off the programs' flows that have finished. Any others stay in the engine's list, for Python."""
    counters, clock, others = s.counters[0], p.clock[0], 0
    for at in range(counters.done):
        f = s.done[at]
        if not s.flows[f].stays:
            s.done[others] = f
            others += 1
            continue
        lane = p.lanes[p.owner[f]]
        lane.running -= 1
        if not lane.running:
            clock.sending -= 1
            counters.batches -= 1
            _next_phase(p, p.owner[f])
    counters.done = others
    clock.calls_back |= counters.batches > 0


@kernel
def park(s: EngineState, first: int) -> None:
    """Hold back the flows from `first` on, which have just been added, until `execute` starts them."""
    counters = s.counters[0]
    for f in range(first, counters.flows):
        s.flows[f].phase, s.flows[f].follows, s.flows[f].stays = PARKED, False, True
        if s.agenda_place[f] != NONE:
            remove(s.agenda, s.agenda_place, counters.agenda, s.agenda_place[f])
            counters.agenda -= 1
