"""The simulator: timers and transfers in time, on links that transfers share and that faults change.

Most transfers meet no other on any link. Such a transfer is only a timer, set to its time alone. When
another arrives on one of its links, or a fault comes or goes, what is left of it moves into the engine.

Jobs' steps run in compiled code (`programs.py`), on the same clock and the same engine. Their transfers stay
parked in the engine between starts, unless the transport or load-aware routing needs Python to send each one.
Faults and a meter need that too, but only at times, so then transfers are parked once a while has passed.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.engine import completion_times
from flowmodel.errors import FlowmodelError
from flowmodel.faults.epochs import Epoch
from flowmodel.simulation.active import ActiveTransfer, Callback, ColumnWatch, Left, carried_over
from flowmodel.simulation.alone import LoneProgress, phase_alone
from flowmodel.simulation.meter import LinkMeter
from flowmodel.simulation.network import Network
from flowmodel.simulation.programs import ProgramRunner
from flowmodel.simulation.rerouting import joint_moves
from flowmodel.simulation.transfer import Transfer, columns_transfer, link_bits, padded
from flowmodel.transport.priority import PriorityEngine, ranked

HIGHEST_PRIORITY = 7


class Simulator:
    """Calls back when timers and transfers end, and is alone in applying faults that come and go.

    `links` is a network, or plain capacities. `extra_capacity` adds rows below a network's links, such as a
    store's, and all rows are then shared by plain max-min. `epochs` replace the network's own: with none,
    only its lasting faults hold. If `metered`, `link_bytes` tells what the links have carried. If it
    `reroutes`, the network's load-aware scheme sees all the transfers that are under way.
    """

    def __init__(
        self,
        links: Network | Floats,
        extra_capacity: Floats | None = None,
        *,
        epochs: Sequence[Epoch] | None = None,
        metered: bool = False,
        reroutes: bool = False,
    ) -> None:
        self.now = 0.0
        self._lasting = self.network = links if isinstance(links, Network) else None
        self.epoch: Epoch | None = None
        self._extra = extra_capacity
        capacity = links.capacity if isinstance(links, Network) else links
        self._capacity, self._blocked = self._rows(capacity), 0  # a bit for each link that is dead for now
        self._engine, self._meter = self._new_engine(), LinkMeter(len(capacity)) if metered else None
        self._timers: list[tuple[float, int, Callback]] = []
        self._ticket = itertools.count()
        self._active: dict[ActiveTransfer, None] = {}  # with columns still to send
        self._firsts: list[int] = []  # the first column of each phase that has entered the engine
        self._in_engine: dict[int, ActiveTransfer] = {}  # by that column
        self._listeners: list[Callback] = []
        self._alone = LoneProgress()
        self._runner: ProgramRunner | None = None
        self.reroutes = reroutes
        self._stopped = self._rerouting = False
        if epochs is None:
            epochs = self.network.epochs if self.network and self.network.varies else ()
        lasting = self._lasting
        moves = lasting and any(each.fabric is not lasting.fabric or len(each.blocked) for each in epochs)
        self._paced = type(self._engine) is not PriorityEngine  # its rates are set from Python
        self._may_park = not (reroutes or self._paced)
        self._unparks = bool(moves or metered)
        self._parks = self._may_park and not self._unparks
        if epochs:
            self._enter(epochs, 0)

    @property
    def programs(self) -> ProgramRunner:
        """The runner of the jobs' steps in this simulator."""
        if self._runner is None:
            self._runner = ProgramRunner()
            if self._parks:
                self._park()
        return self._runner

    def at(self, time_s: float, then: Callback) -> None:
        """Set a timer for a time, or for now if that has passed."""
        heapq.heappush(self._timers, (max(time_s, self.now), next(self._ticket), then))

    def after(self, seconds: float, then: Callback) -> float:
        """Set a timer, and return when it is due."""
        due = self.now + seconds
        heapq.heappush(self._timers, (due, next(self._ticket), then))
        return due

    def on_epoch(self, then: Callback) -> None:
        """Call back as each later epoch begins, before the transfers under way take its routes."""
        self._listeners.append(then)

    def send(
        self,
        transfer: Transfer,
        then: Callback = lambda: None,
        weight: float = 1.0,
        priority: int = 0,
        watch: ColumnWatch | None = None,
    ) -> ActiveTransfer:
        """Start a transfer. `weight` multiplies its share of a link, and a higher `priority` goes first."""
        transfer = transfer.on(self.network)
        active = ActiveTransfer(transfer, then, weight, min(priority, HIGHEST_PRIORITY), self.now, watch)
        if transfer.phases:
            shares = self._meet(active) or watch is not None or transfer.alone_s == math.inf
            if shares:
                self._launch(active, 0)
                return active
        self.after(transfer.alone_s, partial(self._land, active, 0))
        return active

    def run(self, until: float = math.inf) -> None:
        """Go on until that time, or `stop`, or until only endless transfers are left."""
        self._stopped = False
        while (self._timers or self._in_engine or self._runner) and not self._stopped:
            if self._advance(min(self._timers[0][0], until) if self._timers else until):
                continue
            if self._timers and self._timers[0][0] <= until:
                self.now, _, then = heapq.heappop(self._timers)
                then()
            elif until < math.inf:
                self.now = until
                return
            elif (self._runner and self._runner.stalled) or any(
                active.transfer.alone_s < math.inf for active in self._in_engine.values()
            ):
                raise FlowmodelError("A communication can never end: its links have no capacity left for it.")
            else:
                return

    def stop(self) -> None:
        """Make `run` return after the present callback. It can be called again."""
        self._stopped = True

    def link_bytes(self, label: str | None = None) -> Floats:
        """Return the payload that each link has carried so far, of all transfers or of those with a label."""
        assert self._meter is not None
        self._unpark()
        for active in self._active:
            self._meter.count(active, self._left(active))
        return self._meter.total(label)

    def load_over_time(self, edges: Floats) -> Iterator[Floats]:
        """Run on, and yield the payload on each link between each of these rising times and the next."""
        before = self.link_bytes()
        for edge in edges[1:].tolist():
            self.run(edge)
            carried = self.link_bytes()
            yield carried - before
            before = carried

    def progress(self, active: ActiveTransfer, exactly: bool = False) -> float:
        """Return the share of its time alone that a transfer has behind it.

        Each column is taken to keep its mean rate alone. `exactly` allows for those that speed up as others
        end, at the cost of a solve.
        """
        transfer = active.transfer
        if active.ended or transfer.alone_s in (0, math.inf):
            return float(active.ended)
        if active.columns is None:
            return min((self.now - active.began) / transfer.alone_s, 1.0)
        through_s = sum(each.longest_s for each in transfer.phases[: active.phase + 1])
        left, phase = self._left_in_engine(active), transfer.phases[active.phase]
        left_s = left * phase.alone_s
        if exactly:
            matrix = padded(phase.matrix, len(self._capacity))
            left_s = completion_times(
                matrix, self._capacity, left * phase.size, None, phase.weight, phase.limit
            )
        return float(through_s - left_s.max()) / transfer.alone_s

    def left(self, active: ActiveTransfer) -> Floats:
        """Return the share that each column of a transfer's present phase has yet to send."""
        return self._left(active)[active.phase]

    def rest(self, active: ActiveTransfer, share: float) -> Transfer:
        """Return a share of what is left of that phase, as a transfer of its own on the present routes."""
        phase = active.transfer.phases[active.phase]
        matrix, size = padded(phase.matrix, len(self._capacity)), share * self.left(active) * phase.size
        return columns_transfer(matrix, self._capacity, size, phase.weight, phase.limit)

    def rates(self, active: ActiveTransfer) -> Floats:
        """Return the present bytes/s of each running column of a transfer that is in the engine."""
        return np.zeros(0) if active.columns is None else self._engine.rates(active.columns)

    def remaining(self, active: ActiveTransfer) -> Floats:
        """Return the bytes that each of those columns has yet to send."""
        return np.zeros(0) if active.columns is None else self._engine.remaining(active.columns)

    def cancel(self, active: ActiveTransfer) -> None:
        """Take a transfer off the fabric. Its callback is never called."""
        active.timer += 1
        self._active.pop(active, None)
        if active.columns is not None:
            self._engine.remove(active.columns)
            del self._in_engine[int(active.columns[0])]
            active.columns = None

    def set_weight(self, active: ActiveTransfer, weight: float) -> None:
        """Change the share of a link that a transfer gets from now on."""
        active.weight = weight
        if active.columns is not None:
            weights = active.transfer.phases[active.phase].weight * weight
            weights = weights if active.places is None else weights[active.places]
            self._engine.set_weight(active.columns, np.asarray(ranked(weights, active.priority)))

    def _advance(self, due: float) -> bool:
        """Move the engine and the programs on towards a time. False if they had nothing to tell before it."""
        runner = self._runner
        if runner and self._may_park and not self._parks and runner.worth_parking:
            self._park()
        if self._in_engine and (runner is None or self._paced):
            stop = due if runner is None else min(due, runner.next_s(self.now))
            if stop > self.now and len(ended := self._engine.advance(stop)):
                self.now = self._engine.now
                self._columns_ended(ended)
                return True
        else:
            stop = due
        if runner is None:
            return False
        engine = self._idle_engine if self._paced else self._engine
        parkable = self._parkable if self._parks else None
        self.now, calls = runner.advance(engine, self.send, parkable, bool(self._in_engine), self.now, stop)
        if self._in_engine and len(ended := engine.take_finished()):
            self._columns_ended(ended)
            calls = calls or []
        for then in calls or ():
            then()
        return calls is not None or stop < due

    def _park(self) -> None:
        """Parked transfers see only the rivals that are in the engine."""
        self._parks = True
        for active in list(self._active):
            if active.columns is None and active.transfer.links:
                self._contend(active)

    def _parkable(self, transfer: Transfer) -> Transfer | None:
        if not self._unparks:
            return transfer
        transfer = transfer.if_routable(self.network)
        return transfer if transfer.links and not transfer.links & self._blocked else None

    def _unpark(self) -> None:
        """Make the parked transfers that are under way ordinary ones, and count the bytes of the others."""
        if not (self._runner and self._parks):
            return
        found, self._parks = self._runner.unpark(self._engine), False
        for transfer, whole, left, (then, weight, priority) in found:
            if self._meter:
                self._meter.count_whole(transfer, whole)
            if left is not None:
                active = ActiveTransfer(transfer, then, weight, priority, self.now, left=left)
                self._active[active] = None
                self._launch(active, 0)

    @cached_property
    def _idle_engine(self) -> PriorityEngine:
        return PriorityEngine(np.ones(1))

    def _rows(self, capacity: Floats) -> Floats:
        return capacity if self._extra is None else np.concatenate([capacity, self._extra])

    def _new_engine(self) -> PriorityEngine:
        plain = self.network is None or self._extra is not None
        return PriorityEngine(self._capacity) if plain else self.network.transport.engine()  # type: ignore[union-attr]

    def _enter(self, epochs: Sequence[Epoch], index: int) -> None:
        """Begin an epoch: each transfer under way takes its routes, with the bytes that it has left."""
        epoch, before = epochs[index], self.epoch
        if index + 1 < len(epochs):
            self.at(epochs[index + 1].start_s, partial(self._enter, epochs, index + 1))
        self.epoch, moved = epoch, []
        if self._lasting and not (before and _same_links(before, epoch)):
            self._unpark()
            moved = [each for each in self._active if self._is_sending(each)]
            for active in moved:
                self._withdraw(active)
            self.network = network = self._lasting.during(epoch)
            blocked = network.router.stand_ins(epoch.blocked)
            self._capacity, self._blocked = self._rows(network.capacity), link_bits(blocked)
            self._engine, self._firsts = self._new_engine(), []
            self._engine.set_capacity(blocked, 0.0)
        for then in self._listeners:
            then()
        for active in moved:
            old, active.transfer = active.transfer, active.transfer.on(self.network)
            active.left = active.metered = carried_over(active.left or [], old, active.transfer)
            self._meet(active)
            self._launch(active, 0)

    def _reroute(self) -> None:
        """Move the transfers under way onto the routes that they take beside each other."""
        assert self.network is not None
        for active, transfer in joint_moves(self.network, list(self._in_engine.values())):
            self._withdraw(active)
            active.transfer, self._active[active] = transfer, None
            self._launch(active, 0)
        self._rerouting = False

    def _is_sending(self, active: ActiveTransfer) -> bool:
        return active.columns is not None or self._phase_alone(active)[0] < len(active.transfer.phases)

    def _withdraw(self, active: ActiveTransfer) -> None:
        left = self._left(active)
        if active.watch is not None and not active.watch.promptly:
            self._report(active, active.columns)
        if self._meter:
            self._meter.count(active, left)
        active.left = left
        self.cancel(active)

    def _left(self, active: ActiveTransfer) -> Left:
        """Return the share of each column that a transfer has yet to send."""
        phases = active.transfer.phases
        if active.columns is not None:
            index, current = active.phase, self._left_in_engine(active)
        else:
            index, elapsed = self._phase_alone(active)
            current = self._left_alone(active, index, elapsed) if index < len(phases) else np.zeros(0)
        later = active.left or [np.ones(len(phase.size)) for phase in phases]
        return [current if at == index else each * (at > index) for at, each in enumerate(later)]

    def _left_alone(self, active: ActiveTransfer, index: int, elapsed: float) -> Floats:
        return self._alone.left(active.transfer, index, elapsed, self._new_engine)

    def _left_in_engine(self, active: ActiveTransfer) -> Floats:
        assert active.columns is not None
        size, places = active.transfer.phases[active.phase].size, active.places
        left, own = np.zeros(len(size)), size if places is None else size[places]
        finite = (own > 0) & (own < math.inf)
        share = np.divide(self._engine.remaining(active.columns), own, out=np.ones(len(own)), where=finite)
        running = np.isinf(self._engine.finish_times(active.columns))
        left[slice(None) if places is None else places] = np.maximum(share, 1e-300) * running
        return left

    def _phase_alone(self, active: ActiveTransfer) -> tuple[int, float]:
        return phase_alone(active.transfer, self.now - active.began)

    def _meet(self, active: ActiveTransfer) -> bool:
        """Put those that a new transfer meets in the engine, and tell whether it must go there too."""
        transfer = active.transfer
        unseen_rivals = self.reroutes or (self._parks and self._runner)
        shares = bool(transfer.links if unseen_rivals else self._blocked & transfer.links)
        if active.watch is None or len(self._active) > len(self._in_engine):
            for rival in [other for other in self._active if transfer.meets(other.transfer)]:
                shares |= rival.columns is not None or self._contend(rival)
        self._active[active] = None
        return shares

    def _contend(self, active: ActiveTransfer) -> bool:
        """Move what is left of a timer's transfer into the engine. False if only its delay is left."""
        index, elapsed = self._phase_alone(active)
        if index < len(active.transfer.phases):
            self._launch(active, index, self._left_alone(active, index, elapsed) if elapsed else None)
        return active.columns is not None

    def _launch(self, active: ActiveTransfer, index: int, left: Floats | None = None) -> None:
        """Put a phase in the engine, or the next with anything left. After the last comes the delay."""
        phases, watch, places = active.transfer.phases, active.watch, None
        active.timer += 1
        if self.reroutes and not self._rerouting:
            self._rerouting = True
            self.at(self.now, self._reroute)
        while active.left and index < len(phases) and not active.left[index].any():
            index += 1
        if index == len(phases):
            self._finish(active)
            return
        phase = phases[index]
        matrix, size, weight, limit = phase.matrix, phase.size, phase.weight * active.weight, phase.limit
        start = None if watch is None or watch.start is None else np.maximum(watch.start, self.now)
        priority = active.priority or None if watch is None or watch.priority is None else watch.priority
        if active.left:
            left = active.left[index]
        if left is not None:
            size = size * left
        if active.left and left is not None and not left.all():
            places = np.flatnonzero(left)
            matrix, size, weight, limit = matrix[:, places], size[places], weight[places], limit[places]
            start = None if start is None else start[places]
            priority = priority[places] if isinstance(priority, np.ndarray) else priority
        if self._runner:
            self._runner.make_way(self._engine)
        if self._engine.now < self.now and not self._in_engine:
            self._engine.run(self.now)
        active.columns = columns = self._engine.add(
            padded(matrix, len(self._capacity)), size, start, weight, limit, priority
        )
        if watch is None or not watch.promptly:
            self._engine.await_together(columns)
        active.phase, active.places, active.running = index, places, len(columns)
        self._firsts.append(int(columns[0]))
        self._in_engine[self._firsts[-1]] = active

    def _columns_ended(self, columns: Ints) -> None:
        ended, at = sorted(columns.tolist()), 0
        while at < len(ended):
            first = self._firsts[bisect.bisect(self._firsts, ended[at]) - 1]
            active = self._in_engine[first]
            assert active.columns is not None
            since, at = at, bisect.bisect_left(ended, first + len(active.columns), at)
            active.running -= at - since
            if active.watch is not None and (active.watch.promptly or not active.running):
                self._report(active, np.array(ended[since:at]) if active.watch.promptly else active.columns)
            if not active.running:
                del self._in_engine[first]
                active.columns = None
                self._launch(active, active.phase + 1)

    def _report(self, active: ActiveTransfer, columns: Ints | None) -> None:
        assert active.watch is not None and active.columns is not None and columns is not None
        times = self._engine.finish_times(columns)
        ended = np.isfinite(times)
        places = columns[ended] - active.columns[0]
        active.watch.ended(active, places if active.places is None else active.places[places], times[ended])

    def _finish(self, active: ActiveTransfer) -> None:
        self._retire(active)
        due = self.after(active.transfer.delay_s, partial(self._land, active, active.timer))
        active.began = due - active.transfer.alone_s

    def _retire(self, active: ActiveTransfer) -> None:
        if self._active.pop(active, True) is None and self._meter:
            self._meter.count(active)

    def _land(self, active: ActiveTransfer, timer: int) -> None:
        if timer == active.timer:
            self._retire(active)
            active.ended = True
            active.then()


def _same_links(one: Epoch, other: Epoch) -> bool:
    return one.fabric is other.fabric and one.blocked is other.blocked
