"""Jobs' programs in a simulator. They run in compiled code, which calls back only when Python is needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.engine import Engine
from flowmodel.engine.slices import SLICE_WORK
from flowmodel.kernels import execute as loop
from flowmodel.kernels import programs as records
from flowmodel.kernels.schedule import PARTS, STREAMS
from flowmodel.kernels.sharing import INDEX, NODE, NONE, Records
from flowmodel.kernels.threads import stop_if_abandoned
from flowmodel.simulation.active import Callback, Left
from flowmodel.simulation.head_start import wait_for_loop
from flowmodel.simulation.parking import Parked, ParkedTransfers, left_to_send, park, park_all
from flowmodel.simulation.transfer import Transfer
from flowmodel.transport.priority import ranked

_LOG_ENTRIES = 4096
WORTH_PARKING = 4  # sendings by Python, for each transfer that would have to be parked
Send = Callable[[Transfer, Callback, float, int], object]
Parkable = Callable[[Transfer], Transfer | None]  # gives it as it is to be parked for now, if it may be
SendTerms = tuple[Callback, float, int]  # of `Send`, after the transfer


@dataclass(eq=False)
class StepProgram:
    """One step of a job, in the records of `kernels/programs.py`, and what has come of running it.

    Every stage has the same number of `items`. `ends_s` gains the end of each step, and `spans`, unless it
    is None, arrays of log entries for the tasks. Items, places and stages count from the program's own first.
    The runner takes the records as its own.
    """

    code: Records
    items: Records  # (stages, items)
    transfers: list[list[Transfer]] | ParkedTransfers  # by exchange and stage
    counts: Floats  # of their starts in a step
    streams: list[int]  # by exchange
    priority: list[int]  # by stream
    slowdown: Floats  # by stream
    weight: float
    spans: list[Records] | None
    ends_s: list[float] = field(default_factory=list)


class Unparked(NamedTuple):
    """A transfer that was parked: how often it was sent whole, and the call that would send it on."""

    transfer: Transfer
    whole: float
    left: Left | None  # if it was under way
    terms: SendTerms


class ProgramRunner:
    """Runs the programs of one simulator."""

    def __init__(self) -> None:
        self._numbers: dict[StepProgram, int] = {}
        self._programs: list[StepProgram] = []  # those that are in the state
        self._first_places: list[int] = []
        self._then: dict[int, Callback] = {}
        self._changes: list[Callback] = []  # to the state, once it has every program
        self._woken: list[int] = []
        self._parked: list[Parked] = []
        self._offered = 0  # programs, whose transfers are parked if they may be
        self._hosted = 0  # sendings by Python, since any were parked
        tables = (
            records.JOBS,
            records.STAGE,
            records.LANE,
            records.ITEM,
            records.TASK,
            records.SENDING,
            records.PHASE,
            records.TERMS,
        )
        self._state = records.Programs(
            np.zeros(1, records.CLOCK),
            *(np.zeros(0, dtype) for dtype in (*tables, records.FOOTPRINT, INDEX, records.REPLAY)),  # type: ignore[call-arg]
            *np.zeros((2, 0, PARTS)),
            *(np.zeros(0, dtype) for dtype in (INDEX, INDEX, NODE, INDEX)),
            np.zeros(_LOG_ENTRIES, records.LOG),
        )

    def add(self, program: StepProgram, paces: Floats) -> None:
        """Take a program, whose stages take `paces` seconds for each second of compute."""
        self._numbers[program] = len(self._numbers)
        self.set_paces(program, paces)

    def set_paces(self, program: StepProgram, paces: Floats) -> None:
        """Change the pace of each stage's compute from now on."""

        def change() -> None:
            stages = self._stages(program)
            changed = stages[self._state.stages["pace"][stages] != paces]
            self._state.stages["pace"][stages] = paces
            self._state.stages["rested"][changed] = -1.0
            self._woken += (changed * records.TIMERS + records.OWN).tolist()

        self._changes.append(change)

    def start(self, program: StepProgram, steps: float, then: Callback) -> None:
        """Run so many steps one after another from now, and call `then` when the last has ended."""

        def change() -> None:
            self._state.jobs["steps"][number] = steps
            self._woken.append(int(self._state.jobs["first"][number]) * records.TIMERS + records.JOB)

        number = self._numbers[program]
        self._then[number] = then
        self._changes.append(change)

    def spent(self, program: StepProgram) -> Floats:
        """Return the seconds that each stage has spent on each part, in its latest step."""
        return self._state.spent[self._stages(program)]

    def mean_s(self, program: StepProgram) -> Floats:
        """Return the mean time so far of each exchange on each stage, or 0 if it has not run."""
        first = self._state.stages["sendings"][self._stages(program)]
        sendings = self._state.sendings[first + np.arange(len(program.streams))[:, None]]
        return np.asarray(sendings["added"] / np.maximum(sendings["runs"], 1))

    @property
    def stalled(self) -> bool:
        """Whether a parked transfer is under way, which means for ever if nothing more can happen."""
        return bool(self._state.clock["sending"][0])

    @property
    def worth_parking(self) -> bool:
        """Whether Python has sent so many transfers that parking them all would have been quicker."""
        return self._hosted >= WORTH_PARKING * (len(self._state.sendings) + 4)

    def next_s(self, now: float) -> float:
        """Return when a program next acts by itself."""
        if self._changes or self._woken:
            return now
        return float(self._state.timers["key"][0]) if self._state.clock["timers"][0] else np.inf

    def advance(
        self, engine: Engine, send: Send, parkable: Parkable | None, crowded: bool, now: float, until: float
    ) -> tuple[float, list[Callback] | None]:
        """Move the programs and the engine on. Return the time, and what must be called then.

        That is None if nothing happens up to `until`. If it is empty, columns have ended in the engine.
        The engine is `crowded` if it has columns that are not the programs'. Transfers are parked in it if
        there is a `parkable`, and the rest go to `send`.
        """
        if len(self._programs) < len(self._numbers):
            self._load(list(self._numbers)[len(self._programs) :])
        if parkable and self._offered < len(self._programs):
            self._park(engine, parkable)
        for change in self._changes:
            change()
        clock, woken, calls = self._state.clock[0], np.array(self._woken, INDEX), list[Callback]()
        clock["now"], clock["crowded"], clock["calls_back"] = now, crowded, False
        self._changes, self._woken = [], []
        wait_for_loop()
        while True:
            why = loop.execute(self._state, engine.state, woken, float(until), SLICE_WORK)
            if logged := clock["logged"]:
                self._read(self._state.log[:logged], send, calls)
            if why != loop.PAUSED:
                return float(clock["now"]), None if why == loop.REACHED else calls
            stop_if_abandoned()
            woken = woken[:0]

    def make_way(self, engine: Engine) -> None:
        """Put every parked transfer that is under way in the engine, since other columns are to join them."""
        clock = self._state.clock[0]
        if clock["lone"]:
            clock["crowded"] = clock["calls_back"] = True
            nothing = np.zeros(0, INDEX)
            while (
                loop.execute(self._state, engine.state, nothing, float(clock["now"]), SLICE_WORK)
                == loop.PAUSED
            ):
                stop_if_abandoned()

    def unpark(self, engine: Engine) -> list[Unparked]:
        """Take all parked transfers out of the engine, and leave them to Python from now on."""
        self.make_way(engine)
        state, found = self._state, []
        for parked in self._parked:
            left, sending = left_to_send(state, engine, parked), state.sendings[parked.sending]
            skipped = state.jobs["skipped"][state.stages["job"][parked.lane // STREAMS]]
            whole = state.phases["starts"][sending["first"]] + skipped * parked.each_step - (left is not None)
            found.append(Unparked(parked.transfer, whole, left, self._terms(*divmod(parked.lane, STREAMS))))
            sending["delay"], sending["last"] = records.HOSTED, sending["first"]
        engine.remove(np.flatnonzero(state.owner != NONE))
        state.lanes["footprint"], state.clock["sending"] = NONE, 0
        self._state = state._replace(phases=state.phases[:0], terms=state.terms[:0], owner=state.owner[:0])
        self._parked, self._offered, self._hosted = [], 0, 0
        return found

    def _park(self, engine: Engine, parkable: Parkable) -> None:
        state, new = self._state, []
        for number, program in list(enumerate(self._programs))[self._offered :]:
            state.jobs["skipped"][number], state.jobs["turns"][number] = 0, NONE
            weights = np.asarray(ranked(program.weight, program.priority))
            if isinstance(program.transfers, ParkedTransfers):
                self._state = park_all(state, engine, program.transfers, weights)
                continue
            exchanges = list(zip(program.transfers, program.streams, program.counts.tolist(), strict=True))
            for own, stage in enumerate(self._stages(program).tolist()):
                first = int(state.stages["sendings"][stage])
                for sending, (row, stream, counts) in enumerate(exchanges, first):
                    if not _is_hosted(row[own]) or (transfer := parkable(row[own])) is None:
                        continue
                    if transfer.links:
                        new.append(
                            Parked(transfer, sending, stage * STREAMS + stream, weights[stream], counts[own])
                        )
                    else:
                        state.sendings["delay"][sending] = transfer.alone_s
        if new:
            self._state = park(state, engine, self._parked, new)
        self._parked, self._offered = self._parked + new, len(self._programs)

    def _terms(self, stage: int, stream: int) -> SendTerms:
        program = self._programs[self._state.stages[stage]["job"]]
        return partial(self._wake, stage * records.TIMERS + stream), program.weight, program.priority[stream]

    def _stages(self, program: StepProgram) -> Ints:
        job = self._state.jobs[self._numbers[program]]
        return np.arange(job["first"], job["last"])

    def _read(self, log: Records, send: Send, calls: list[Callback]) -> None:
        state, traced = self._state, False
        for start, end, place, kind, stage, _ in log.tolist():
            if kind == records.SPAN:
                traced = True
                continue
            number = int(state.stages[stage]["job"])
            program, job = self._programs[number], state.jobs[number]
            if kind == records.STEP:
                program.ends_s += [end] if place == 1 else np.linspace(start, end, place + 1)[1:].tolist()
                if not job["stepping"] and number in self._then:
                    calls.append(self._then.pop(number))
                continue
            _, _, stream, exchange = state.code[place].item()
            assert isinstance(program.transfers, list)
            transfer = program.transfers[exchange][stage - job["first"]]
            calls.append(partial(send, transfer, *self._terms(stage, stream)))
            self._hosted += 1
        if traced:
            self._keep_spans(log[log["kind"] == records.SPAN])

    def _wake(self, timer: int) -> None:
        self._woken.append(timer)

    def _keep_spans(self, log: Records) -> None:
        stages = self._state.stages
        jobs = stages["job"][log["stage"]]
        for number in np.unique(jobs).tolist():
            own, spans = log[jobs == number], self._programs[number].spans
            own["current"] -= stages["first"][own["stage"]]
            own["stage"] -= self._state.jobs["first"][number]
            own["place"] -= self._first_places[number]
            assert spans is not None
            spans.append(own)

    def _load(self, programs: list[StepProgram]) -> None:
        """Append the programs to the state."""
        state = self._state
        names = "jobs", "stages", "lanes", "items", "code", "sendings", "replays"
        tables = {name: [getattr(state, name)] for name in names}
        first = {name: len(table[0]) for name, table in tables.items()}
        for program in programs:
            self._first_places.append(first["code"])
            for name, table in _tables(program, first).items():
                tables[name].append(table)
                first[name] += len(table)
        self._programs += programs
        stages = first["stages"] - len(state.stages)
        tables["spent"] = [state.spent, np.zeros((stages, PARTS))]
        tables["replay_spent"] = [
            state.replay_spent,
            np.zeros((first["replays"] - len(state.replays), PARTS)),
        ]
        tables["entering"] = [state.entering, np.zeros(stages * STREAMS, INDEX)]
        tables["timers"] = [state.timers, np.zeros(stages * records.TIMERS, NODE)]
        tables["timer_place"] = [state.timer_place, np.full(stages * records.TIMERS, NONE, INDEX)]
        self._state = state._replace(**{name: _joined(parts) for name, parts in tables.items()})


def _joined(parts: list[Records]) -> Records:
    if len(parts) == 2 and not len(parts[0]):
        return parts[1]
    return np.concatenate(parts, dtype=parts[0].dtype)


def _tables(program: StepProgram, first: dict[str, int]) -> dict[str, Records]:
    """Return a program's records, to stand after so many of each kind."""
    (count, each), items = program.items.shape, program.items.ravel()
    job, stages, lanes = (
        np.zeros(1, records.JOBS),
        np.zeros(count, records.STAGE),
        np.zeros(count * STREAMS, records.LANE),
    )
    job["first"], job["last"] = first["stages"], first["stages"] + count
    job["traced"] = program.spans is not None
    stages["first"] = first["items"] + each * np.arange(count)
    stages["last"], stages["job"] = stages["first"] + each, first["jobs"]
    stages["sendings"] = first["sendings"] + len(program.streams) * np.arange(count)
    lanes["slowdown"], lanes["footprint"] = np.tile(program.slowdown, count), NONE
    if program.spans is not None:
        items["replay"] = NONE
    replays = np.zeros(items["replay"].max() + 1, records.REPLAY)
    counted = {"first": "code", "last": "code", "needs": "items", "receiver": "stages", "replay": "replays"}
    for name, table in counted.items():
        if first[table]:
            items[name] += first[table] * (items[name] != NONE)
    if isinstance(program.transfers, ParkedTransfers):
        sendings = program.transfers.sendings
    else:
        sendings = np.zeros(count * len(program.streams), records.SENDING)
        by_stage = (row[stage] for stage in range(count) for row in program.transfers)
        sendings["delay"] = [records.HOSTED if _is_hosted(each) else each.alone_s for each in by_stage]
    tables = {"jobs": job, "stages": stages, "lanes": lanes, "items": items, "code": program.code}
    return tables | {"sendings": sendings, "replays": replays}


def _is_hosted(transfer: Transfer) -> bool:
    return bool(transfer.reroute or transfer.phases)
