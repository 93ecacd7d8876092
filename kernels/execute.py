"""The simulator's inner loop: pipeline stages run their tasks in order of time, beside the engine.

`schedule.py` defines what the tasks mean. A stage's program is a list of items, each a run of tasks. A stream
keeps no queue: it counts its exchanges, and finds the next by reading on through its stage's program.
Whatever happens next is put on a timer for the present moment, so one turn of the loop logs little.

A pass that has run from rest to rest on timers alone is *replayed* as one timer.
"""

import numpy as np

from flowmodel.kernels.events import SIMULTANEOUS, run_events
from flowmodel.kernels.heap import remove
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.lanes import call_in, collect, end_exchange, enter_engine, launch
from flowmodel.kernels.programs import (
    AT_BARRIER,
    COMPUTING,
    IDLE,
    JOB,
    OWN,
    RECEIVING,
    REPLAYING,
    RUNNING,
    SPAN,
    STEP,
    TIMERS,
    Programs,
    log,
    set_timer,
    wake,
)
from flowmodel.kernels.schedule import BUBBLE, COMPUTE, PARTS, PP, SLOWDOWN, START, STREAMS
from flowmodel.kernels.sharing import NONE, EngineState, Indices

MAX_SKIPPED = 2.0**20  # steps at a time
CLEARLY = 1 + 2 * SIMULTANEOUS  # an event later by this factor is not at the same moment
REACHED, CALLS_BACK, PAUSED = range(3)  # why `execute` returns


@subroutine(inline=True)
def _compute(p: Programs, index: int, seconds: float) -> None:
    stage, lost = p.stages[index], 0.0
    for lane in range(index * STREAMS, (index + 1) * STREAMS):
        if p.lanes[lane].queued:
            lost = max(lost, p.lanes[lane].slowdown)
    stage.state, stage.lost, stage.speed = COMPUTING, lost, (1.0 - lost) / stage.pace
    stage.due = p.clock[0].now + seconds * stage.pace / (1.0 - lost)
    set_timer(p, index * TIMERS + OWN, stage.due)


@subroutine(inline=True)
def _joined_seconds(p: Programs, index: int) -> float:
    """Take a stage on to the last of the compute tasks that can run as one, and return their seconds."""
    stage = p.stages[index]
    task, last = p.code[stage.place], 0 if p.jobs[stage.job].traced else p.items[stage.current].last
    seconds: float = task.seconds
    for place in range(stage.place + 1, last):
        if p.code[place].op != COMPUTE or p.code[place].lane != task.lane:
            break
        stage.place, seconds = place, seconds + p.code[place].seconds
    return seconds


@subroutine(inline=True)
def _book(p: Programs, index: int, part: int, until: float) -> None:
    stage = p.stages[index]
    p.spent[index, part] += until - stage.since
    stage.since = until


@subroutine
def _enter(p: Programs, index: int, item: int) -> None:
    """Bring a stage to an item, or to the end of its step."""
    stage = p.stages[index]
    if item < stage.last:
        stage.state, stage.current, stage.place = RECEIVING, item, p.items[item].first
        wake(p, index)
        return
    stage.state, job = IDLE, p.jobs[stage.job]
    job.running -= 1
    if not job.running:
        set_timer(p, job.first * TIMERS + JOB, p.clock[0].now)


@subroutine
def _is_quiet(p: Programs, index: int) -> bool:
    """Whether a stage has booked all its time, and has nothing under way that could touch a pass."""
    quiet = p.stages[index].since == p.clock[0].now
    for stream in range(STREAMS):
        lane = p.lanes[index * STREAMS + stream]
        quiet &= (lane.queued == 0) | ((stream == PP) & (lane.slowdown == 0.0))
    return bool(quiet)


@subroutine(inline=True)
def _replay(p: Programs, index: int, until: float) -> bool:
    """At the start of an item, replay it or else begin to note what it takes. Paces hold up to `until`."""
    stage, now = p.stages[index], p.clock[0].now
    number, stage.rested = p.items[stage.current].replay, -1.0
    if number == NONE or not _is_quiet(p, index):
        return False
    replay = p.replays[number]
    if replay.pace != stage.pace:
        stage.rested, replay.pace = now, 0.0
        for part in range(PARTS):
            p.replay_spent[number, part] = p.spent[index, part]
        return False
    if now + replay.seconds > until:
        return False
    for part in range(PARTS):
        p.spent[index, part] += p.replay_spent[number, part]
    stage.state, stage.place = REPLAYING, p.items[stage.current].last
    stage.due = stage.since = now + replay.seconds
    return True


@subroutine(inline=True)
def _end_item(p: Programs, index: int) -> None:
    stage = p.stages[index]
    if stage.rested >= 0.0 and _is_quiet(p, index):
        number = p.items[stage.current].replay
        p.replays[number].seconds, p.replays[number].pace = stage.since - stage.rested, stage.pace
        for each in range(PARTS):
            p.replay_spent[number, each] = p.spent[index, each] - p.replay_spent[number, each]
    part, job = p.items[stage.current].barrier, p.jobs[stage.job]
    if part == NONE:
        _enter(p, index, stage.current + 1)
        return
    stage.state = AT_BARRIER
    job.at_barrier += 1
    if job.at_barrier == job.last - job.first:
        job.at_barrier = 0
        for other in range(job.first, job.last):
            _book(p, other, part, p.clock[0].now)
            _enter(p, other, p.stages[other].current + 1)


@subroutine(inline=True)
def _resume(p: Programs, index: int, until: float) -> None:
    """Run a stage's tasks until one takes time. Whatever it was waiting for, it checks again."""
    stage, now = p.stages[index], p.clock[0].now
    if stage.state in (IDLE, AT_BARRIER):
        return
    item = p.items[stage.current]
    if stage.state == COMPUTING:
        _book(p, index, SLOWDOWN, stage.since + (now - stage.since) * stage.lost)
        _book(p, index, p.code[stage.place].lane, now)
        if now < stage.due:
            _compute(p, index, (stage.due - now) * stage.speed)
            return
        if p.jobs[stage.job].traced:
            log(p, SPAN, index, stage.current, stage.place, stage.began)
        stage.place += 1
    elif stage.state == RECEIVING and item.needs != NONE:
        source = p.items[item.needs]
        if source.sent < 0.0:
            return
        if now < source.arrives:
            set_timer(p, index * TIMERS + OWN, source.arrives)
            return
        _book(p, index, BUBBLE, max(source.sent, stage.since))
        _book(p, index, PP, now)
        source.sent = -1.0
    if (stage.state == RECEIVING and _replay(p, index, until)) or (
        stage.state == REPLAYING and now < stage.due
    ):
        set_timer(p, index * TIMERS + OWN, stage.due)
        return
    stage.state = RUNNING
    while stage.place < item.last:
        task = p.code[stage.place]
        if task.op == COMPUTE:
            stage.began = now
            _compute(p, index, _joined_seconds(p, index))
            return
        lane = p.lanes[index * STREAMS + task.lane]
        if task.lane == PP:
            stage.rested = -1.0
        if task.op == START:
            lane.queued += 1
            if lane.queued == 1:
                lane.current, lane.place = stage.current, stage.place
                launch(p, index, task.lane)
        elif lane.queued > task.operand:
            return
        else:
            _book(p, index, task.lane, now)
        stage.place += 1
    _end_item(p, index)


@subroutine
def _at_rest(p: Programs, s: EngineState, number: int) -> bool:
    """Whether the job sends nothing, and any flows in the engine are stalled or endless."""
    job, busy = p.jobs[number], p.clock[0].entering + (s.counters[0].agenda > 0 and s.agenda[0].key < np.inf)
    for lane in range(job.first * STREAMS, job.last * STREAMS):
        busy += p.lanes[lane].queued
    return bool(busy == 0)


@subroutine(inline=True)
def _skip_repeats(p: Programs, s: EngineState, number: int, until: float) -> None:
    """A step that ran undisturbed from rest to rest repeats until something else happens: skip those."""
    job, clock = p.jobs[number], p.clock[0]
    if job.turns != clock.turns or job.traced or clock.now == job.began or not _at_rest(p, s, number):
        return
    began, period = clock.now, clock.now - job.began
    free = min(p.timers[0].key if clock.timers else np.inf, until) - began
    count = int(min(free / period - 1, job.steps - 1, MAX_SKIPPED))
    if count > 0:
        job.steps -= count
        job.skipped += count
        clock.now = s.counters[0].now = began + count * period
        log(p, STEP, job.first, NONE, count, began)


@subroutine(inline=True)
def _turn_step(p: Programs, s: EngineState, number: int, until: float) -> None:
    """End a job's step, if one is under way, and begin the next, if any is left."""
    job, clock = p.jobs[number], p.clock[0]
    if job.stepping:
        log(p, STEP, job.first, NONE, 1, job.began)
        job.steps -= 1
        if job.steps < 1:
            job.stepping, clock.calls_back = False, True
            return
        _skip_repeats(p, s, number, until)
    job.stepping, job.running, job.began = True, job.last - job.first, clock.now
    job.turns = clock.turns if _at_rest(p, s, number) else NONE
    for index in range(job.first, job.last):
        p.stages[index].since = clock.now
        for part in range(PARTS):
            p.spent[index, part] = 0.0
        _enter(p, index, p.stages[index].first)


@kernel
def execute(p: Programs, s: EngineState, woken: Indices, until: float, work: int) -> int:
    """Set the `woken` timers for now, and run until a time, or until Python has something to do.

    It returns PAUSED after so much work, to let Python see signals, and when the log is nearly full. If the
    clock already `calls_back`, it only brings the engine up to date.
    """
    clock, counters = p.clock[0], s.counters[0]
    clock.logged, last_work = 0, counters.work + work
    clock.turns += 1
    for at in range(len(woken)):
        set_timer(p, woken[at], clock.now)
    for number in range(len(p.lanes) if clock.crowded and clock.lone else 0):
        call_in(p, number)
    while not clock.calls_back or clock.entering or counters.now < clock.now:
        if counters.work >= last_work or clock.logged + 2 * TIMERS > len(p.log):
            return PAUSED
        if clock.entering and not clock.rewinds:
            enter_engine(p, s)
            continue
        due = p.timers[0].key if clock.timers else np.inf
        stop = clock.now if clock.calls_back or clock.rewinds else min(due, until)
        # A flow that has just started joins the agenda only when its change has been applied.
        pending = counters.changed or counters.urgent or counters.queued or clock.rewinds
        if not pending and stop * CLEARLY < (s.agenda[0].key if counters.agenda else np.inf):
            clock.now = counters.now = stop
        elif stop > counters.now or clock.rewinds:
            rewinds = clock.rewinds  # and so all that is pending must first be done at its own time
            whole = run_events(s, stop, not rewinds, last_work - counters.work)
            clock.now = max(clock.now, counters.now)
            if not whole:
                return PAUSED
            ended = counters.batches
            collect(p, s)
            if rewinds:
                enter_engine(p, s)
            if ended or rewinds:
                continue
        if clock.calls_back:
            continue
        if due > until or due == np.inf:
            return REACHED
        counters.work += 4
        stage, which = divmod(int(p.timers[0].number), TIMERS)
        remove(p.timers, p.timer_place, clock.timers, 0)
        clock.timers -= 1
        clock.turns += 1
        p.jobs[p.stages[stage].job].turns += 1
        if which == JOB:
            _turn_step(p, s, p.stages[stage].job, until)
        elif which == OWN or end_exchange(p, stage, which):
            _resume(p, stage, until)
    return CALLS_BACK
