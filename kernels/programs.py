"""The records in which the simulator keeps jobs' programs and their progress, and its timers and log."""

from typing import NamedTuple

from flowmodel.kernels.dtypes import F64
from flowmodel.kernels.heap import sift_down, sift_up
from flowmodel.kernels.jit import subroutine
from flowmodel.kernels.reference import by_reference
from flowmodel.kernels.schedule import STREAMS
from flowmodel.kernels.sharing import NONE, Indices, Records, record

IDLE, RECEIVING, RUNNING, COMPUTING, AT_BARRIER, REPLAYING = range(6)  # what a stage is doing
SEND, STEP, SPAN = range(3)  # the kinds of entry in the log
OWN, JOB, TIMERS = STREAMS, STREAMS + 1, STREAMS + 2  # a stage has a timer for each stream, and two more
HOSTED = -1.0  # in place of a delay: Python sends the transfer, and says when it has ended

TASK = record(seconds="f8", op="i4", lane="i4", operand="i4")
ITEM = record(
    first="i8",  # its tasks are code[first:last]
    last="i8",
    needs="i4",  # the item whose send it awaits, or NONE
    receiver="i4",  # the stage that awaits its send, or NONE
    barrier="i4",  # the part on which the wait for all other stages is booked afterwards, or NONE
    replay="i4",  # its stage's record of such a pass, or NONE
    sent="f8",  # when its send began, once that has ended and until it is taken; else negative
    flight="f8",  # for which its send is still on its way after it has ended,
    arrives="f8",  # and so when it can be taken
)
STAGE = record(
    pace="f8",
    since="f8",  # when its time was last booked
    began="f8",  # when the present compute task began,
    due="f8",  # when it will end,
    speed="f8",  # its progress in a second,
    lost="f8",  # and the share of the stage's speed that streams take
    rested="f8",  # when its present item began, if that may yet be replayed; else negative
    place="i8",  # in `code`
    current="i4",  # item
    first="i4",  # its items are first..last-1
    last="i4",
    sendings="i4",  # its first, for exchange 0
    job="i4",
    state="i4",
)
LANE = record(
    slowdown="f8",
    began="f8",  # this and the rest are of the exchange under way
    since="f8",  # when its present phase began,
    due="f8",  # and when that ends if it stays lone
    place="i8",
    current="i4",  # item
    queued="i4",  # exchanges, with that one
    sending="i4",  # or NONE for a plain timer
    phase="i4",
    running="i4",  # columns
    footprint="i4",  # of its present phase, or NONE
    lone="?",  # in its last phase, a lone lane's timer covers the delay too
)
SENDING = record(
    delay="f8",  # after its phases, first..last-1
    added="f8",  # the seconds of all its runs that were not replayed,
    runs="i8",  # and their number
    first="i4",
    last="i4",
)
PHASE = record(
    seconds="f8",  # alone
    scale="f8",  # of its flows' sizes
    starts="i8",  # so far, but for those of skipped steps
    first="i4",  # its flows in the engine are first..last-1
    last="i4",
    terms="i4",  # those of its first flow, which the others' follow
    footprint="i4",
)
TERMS = record(size="f8", limit="f8")  # of a flow in one phase. Phases of one lane may share their flows
FOOTPRINT = record(lane="i4", first="i4", last="i4")  # links of one lane, which rivals[first:last] share
REPLAY = record(seconds="f8", pace="f8")  # no pace until it is known
JOBS = record(
    steps="f8",  # that are left until it calls back; may be inf
    began="f8",  # its present step
    skipped="i8",  # steps
    turns="i8",  # the clock's turns if nothing but its own tasks has happened since then, from rest
    first="i4",  # its stages are first..last-1
    last="i4",
    running="i4",
    at_barrier="i4",
    stepping="?",
    traced="?",
)
# For STEP, `place` steps of equal length lie between the start and the end.
LOG = record(start="f8", end="f8", place="i8", kind="i4", stage="i4", current="i4")
CLOCK = record(
    now="f8",
    **dict.fromkeys(("turns", "timers", "logged", "sending", "lone", "entering"), "i8"),
    rewinds="?",  # whether a lane that is entering the engine began its phase before now
    crowded="?",  # whether the engine has other flows than the programs', so that none may be lone
    calls_back="?",
)


@by_reference
class Programs(NamedTuple):
    """The programs of any number of jobs, and how far each stage has got."""

    clock: Records
    jobs: Records
    stages: Records
    lanes: Records  # STREAMS for each stage
    items: Records
    code: Records
    sendings: Records  # for each stage, one for each exchange
    phases: Records
    terms: Records
    footprints: Records
    rivals: Indices  # footprints
    replays: Records
    spent: F64  # (stages, parts), in the present step
    replay_spent: F64  # (replays, parts)
    entering: Indices  # lanes whose phases are yet to start in the engine
    owner: Indices  # for each of the engine's first flows, its lane or NONE
    timers: Records  # a heap
    timer_place: Indices
    log: Records


@subroutine
def set_timer(p: Programs, number: int, time: float) -> None:
    clock, at = p.clock[0], int(p.timer_place[number])
    if at != NONE and time > p.timers[at].key:
        sift_down(p.timers, p.timer_place, clock.timers, at, time, number)
        return
    if at == NONE:
        at = clock.timers
        clock.timers += 1
    sift_up(p.timers, p.timer_place, at, time, number)


@subroutine(inline=True)
def wake(p: Programs, stage: int) -> None:
    set_timer(p, stage * TIMERS + OWN, p.clock[0].now)


@subroutine(inline=True)
def log(p: Programs, kind: int, stage: int, item: int, place: int, start: float) -> None:
    clock = p.clock[0]
    entry = p.log[clock.logged]
    entry.kind, entry.stage, entry.current, entry.place = kind, stage, item, place
    entry.start, entry.end = start, clock.now
    clock.logged += 1


@subroutine(inline=True)
def timer_of(lane: int) -> int:
    return lane // STREAMS * TIMERS + lane % STREAMS
