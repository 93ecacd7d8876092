"""Walk a training step's task graph, giving each communication a fixed duration.

Each pipeline stage runs routines of tasks in order, as a GPU runs kernels. COMPUTE occupies the GPU. START
queues an exchange on a stream and returns at once. WAIT blocks until all but the stream's latest few
exchanges have ended. A routine that finds and leaves every stream idle takes the same time whenever it
runs, so it is walked once and replayed, unless the spans of its exchanges are wanted.
"""

from typing import NamedTuple

from flowmodel.kernels.dtypes import F64, I32, I64
from flowmodel.kernels.jit import kernel, subroutine
from flowmodel.kernels.reference import by_reference

COMPUTE, START, WAIT = 0, 1, 2
# Time spent waiting for a stream is booked on the part with the same number.
HOST, TP, CP, EP, DP, OFFLOAD, PP, SYNC = 0, 1, 2, 3, 4, 5, 6, 7
BUBBLE, OPTIMIZER, SLOWDOWN = 8, 9, 10
STREAMS, PARTS = 8, 11
WALKED, DEADLOCK, OVERLAP = range(3)  # why `walk` returns


@by_reference
class Program(NamedTuple):
    """Routine r is the tasks `code[bounds[r]:bounds[r + 1]]`."""

    code: I32
    bounds: I64
    op: I64  # per task
    lane: I64  # per task: the part that COMPUTE is booked on, else the stream
    operand: I64  # per task: START's exchange (-1 for a plain timer), or how many WAIT leaves running
    seconds: F64  # per task: of COMPUTE, or of a timer
    duration: F64  # (exchanges, stages)
    pace: F64  # per stage: seconds taken per second of compute
    slowdown: F64  # per stream: the share of compute speed lost while it is busy
    watched: I64  # (exchanges, stages) the list in which its spans are noted, or -1
    rivals: I64  # (pairs, 2) lists whose spans must not overlap. With none, nothing is watched


@by_reference
class Passes(NamedTuple):
    """(stages, passes) arrays in running order, and what the stages send each other."""

    source: I32  # the pass whose send it waits for, as stage * passes + turn, or -1
    send: I32  # which of the `sends` follows it, or -1
    variant: I32
    routine: I64  # (stages, variants)
    sends: I64  # the exchanges to the next stage and to the previous
    flight_s: F64  # (2, stages) for which a send is still on its way after its sender is free
    sends_overlap: bool


@by_reference
class State(NamedTuple):
    """Per stage. All start at zero but `arrival` and `took`, which start at -1, and `noted`."""

    now: F64
    spent: F64  # (stages, PARTS)
    idle_at: F64  # (stages, STREAMS)
    started: I64  # (stages, STREAMS)
    ends: F64  # (stages, STREAMS, a power of 2) a ring of the latest exchanges' ends
    cursor: I64
    arrival: F64  # (stages, passes) when a pass's send ends
    took: F64  # (stages, routines) the time of a routine that can be replayed
    split: F64  # (stages, routines, PARTS) the parts of that time
    replays: I64  # (stages, routines) not yet booked in `spent`
    noted: I64  # (lists, 2) the first place of each in `spans`, and its next
    spans: F64  # (places, start or end)


@subroutine
def _compute(program: Program, state: State, stage: int, seconds: float, part: int) -> None:
    left = seconds * program.pace[stage]
    state.spent[stage, part] += left
    while left > 0.0:
        now, lost, until = state.now[stage], 0.0, 0.0
        for stream in range(STREAMS):
            if state.idle_at[stage, stream] > now and program.slowdown[stream] > lost:
                lost, until = program.slowdown[stream], state.idle_at[stage, stream]
        span = left / (1.0 - lost)
        if lost > 0.0 and now + span > until:
            span = until - now
            left -= span * (1.0 - lost)
            state.now[stage] = until
        else:
            left = 0.0
            state.now[stage] = now + span
        state.spent[stage, SLOWDOWN] += span * lost


@subroutine
def _wait(state: State, stage: int, until: float, part: int) -> None:
    if until > state.now[stage]:
        state.spent[stage, part] += until - state.now[stage]
        state.now[stage] = until


@subroutine
def _quiet(state: State, stage: int) -> bool:
    """Whether no stream is busy but PP and SYNC, which neither slow a pass nor are left busy by one."""
    busy = False
    for stream in range(PP):
        busy |= state.idle_at[stage, stream] > state.now[stage]
    return not busy


@subroutine
def _occupy(program: Program, state: State, stage: int, stream: int, exchange: int) -> bool:
    """Queue an exchange on a stream. Returns whether its span was noted."""
    start = max(state.now[stage], state.idle_at[stage, stream])
    state.idle_at[stage, stream] = end = start + program.duration[exchange, stage]
    own = program.watched[exchange, stage] if len(program.rivals) else -1
    if own >= 0:
        place = state.noted[own, 1]
        state.spans[place, 0], state.spans[place, 1], state.noted[own, 1] = start, end, place + 1
    return bool(own >= 0)


@subroutine
def _run(program: Program, state: State, stage: int, routine: int) -> bool:
    """Run one routine on one stage. Returns whether any span was noted."""
    ring, noted = state.ends.shape[2] - 1, False
    for place in range(program.bounds[routine], program.bounds[routine + 1]):
        task = program.code[place]
        lane, operand = program.lane[task], program.operand[task]
        if program.op[task] == COMPUTE:
            _compute(program, state, stage, program.seconds[task], lane)
        elif program.op[task] == START:
            if operand < 0:
                start = max(state.now[stage], state.idle_at[stage, lane])
                state.idle_at[stage, lane] = start + program.seconds[task]
            else:
                noted |= _occupy(program, state, stage, lane, operand)
            state.ends[stage, lane, state.started[stage, lane] & ring] = state.idle_at[stage, lane]
            state.started[stage, lane] += 1
        elif state.started[stage, lane] > operand:
            awaited = (state.started[stage, lane] - 1 - operand) & ring
            _wait(state, stage, state.ends[stage, lane, awaited], lane)
    return noted


@subroutine
def _run_or_replay(program: Program, state: State, stage: int, routine: int) -> None:
    quiet, known = _quiet(state, stage), state.took[stage, routine] >= 0.0
    if quiet and known:
        state.now[stage] += state.took[stage, routine]
        state.replays[stage, routine] += 1
        return
    began = state.now[stage]
    if not known:
        for part in range(PARTS):
            state.split[stage, routine, part] = -state.spent[stage, part]
    if not _run(program, state, stage, routine) and quiet and _quiet(state, stage):
        state.took[stage, routine] = state.now[stage] - began
        for part in range(PARTS):
            state.split[stage, routine, part] += state.spent[stage, part]


@subroutine
def _advance(program: Program, passes: Passes, state: State, stage: int) -> int:
    """Run a stage's passes until one lacks its input, and count them."""
    turns, first = passes.variant.shape[1], state.cursor[stage]
    while state.cursor[stage] < turns:
        turn = state.cursor[stage]
        source, send = passes.source[stage, turn], passes.send[stage, turn]
        if source >= 0:
            sender = source // turns
            sent = source - sender * turns
            arrival = state.arrival[sender, sent]
            if arrival < 0.0:
                break
            row = passes.send[sender, sent]
            _wait(state, stage, arrival - program.duration[passes.sends[row], sender], BUBBLE)
            _wait(state, stage, arrival + passes.flight_s[row, sender], PP)
        _run_or_replay(program, state, stage, passes.routine[stage, passes.variant[stage, turn]])
        if send >= 0:
            _occupy(program, state, stage, PP, passes.sends[send])
            state.arrival[stage, turn] = arrival = state.idle_at[stage, PP]
            if not passes.sends_overlap:
                _wait(state, stage, arrival, PP)
        state.cursor[stage] += 1
    return int(state.cursor[stage] - first)


@subroutine
def _overlap(program: Program, state: State) -> bool:
    """Whether any rivals' spans overlap so far. A list's spans lie in order of time."""
    noted, spans = state.noted, state.spans
    for pair in range(len(program.rivals)):
        one, other = program.rivals[pair, 0], program.rivals[pair, 1]
        a, b = noted[one, 0], noted[other, 0]
        while a < noted[one, 1] and b < noted[other, 1]:
            if spans[a, 1] <= spans[b, 0]:
                a += 1
            elif spans[b, 1] <= spans[a, 0]:
                b += 1
            else:
                return True
    return False


@kernel
def walk(program: Program, passes: Passes, state: State, opening: I64, closing: I64, parts: I64) -> int:
    """Run a whole step, unless its passes wait for each other for ever, or rivals are found to overlap.

    Each stage runs its `opening` routine, its passes, and then one routine from each row of `closing`.
    After a row the stages wait for each other, which is booked on that row's entry of `parts`.
    """
    stages, left, sweeps = len(state.now), passes.variant.size, 0
    for stage in range(stages):
        _run(program, state, stage, opening[stage])
    while left:
        before = left
        for stage in range(stages):
            left -= _advance(program, passes, state, stage)
        if left == before:
            return DEADLOCK
        sweeps += 1
        if sweeps & (sweeps - 1) == 0 and _overlap(program, state):
            return OVERLAP
    for row in range(len(closing)):
        latest = 0.0
        for stage in range(stages):
            _run(program, state, stage, closing[row, stage])
            latest = max(latest, state.now[stage])
        for stage in range(stages):
            _wait(state, stage, latest, parts[row])
    return OVERLAP if _overlap(program, state) else WALKED
