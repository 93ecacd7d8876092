"""What a communication costs, and its traffic for the engine."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.collectives.pattern import NOTHING, Choice
from flowmodel.collectives.send_sum import SendSum
from flowmodel.collectives.solution import SolvedPhase
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.simulation.transfer import LinkBytes, Reroutable


class PhaseColumns(NamedTuple):
    """One phase of all groups, as columns for the engine. The arrays have an entry for each column."""

    matrix: sparse.csc_array
    size: Floats
    weight: Floats
    limit: Floats
    group: Ints
    link_bytes: LinkBytes
    reroutable: Reroutable | None = None


class CollectiveTraffic(NamedTuple):
    """Each group runs its columns of one phase after those of the last, and then waits for `delay_s`.

    Alone in the engine, on `Network.capacity`, a group then takes the `seconds` of its Cost. That is
    exact unless several phases are run by groups that share links and fall out of step.
    """

    delay_s: Floats
    phases: tuple[PhaseColumns, ...]


@dataclass(frozen=True, eq=False)
class Cost:
    """A communication at a `size` in bytes, which is one for all groups or one for each.

    With a `share`, it stands for that share of the bytes and of the time, latency included.
    """

    solved: SolvedChoice
    size: Floats | float
    share: float = 1.0

    @cached_property
    def seconds(self) -> Floats:
        """Each group's time while all of them run."""
        seconds: Floats = self.solved.model.seconds(self.size) * self.share
        seconds.flags.writeable = False
        return seconds

    @property
    def streaming(self) -> Floats:
        """That of the steady transfer alone. The rest is latency and ramp."""
        return np.asarray(self.payload * self.solved.model.per_byte)

    @cached_property
    def payload(self) -> Floats:
        """Each group's bytes."""
        return np.full(len(self.solved.chosen), self.size * self.share, float)

    @cached_property
    def time_s(self) -> float:
        return float(self.seconds.max(initial=0.0))

    @cached_property
    def choice(self) -> Choice:
        """That of the slowest group."""
        if not len(self.seconds):
            return NOTHING
        slowest = self.seconds.argmax()
        return self.solved.choice(self.solved.chosen[slowest], self.payload[slowest])

    @property
    def library_limit(self) -> str | None:
        """What sets the slowest group's rate if no link does: its `channels`, or their `channel_buffer`."""
        solved, slowest = self.solved, int(self.seconds.argmax())
        if self.payload[slowest] and solved.ceiling[slowest] > solved.on_links[slowest]:
            return "channels"
        return "channel_buffer" if solved.solver.waits_for_buffer(solved.solution, slowest) else None

    def uses(self, algorithms: Container[str]) -> Bools:
        """For each group, whether it runs one of these."""
        options, which = np.unique(self.solved.chosen, return_inverse=True)
        named = (self.solved.choice(option, 0.0).algorithm for option in options)
        return np.array([name in algorithms for name in named], bool)[which]

    def link_bytes(self, repeats: Floats | float = 1.0) -> Floats:
        """The payload that each link carries if all groups, or each, run that many times."""
        return summed_link_bytes([(self.solved, self.payload * repeats)])

    def bytes_by_group(self) -> sparse.csr_array:
        """The payload of each group on each link. Of a bundle of links, only the stand-in has entries."""
        carried = sparse.csr_array((len(self.solved.solver.capacity), len(self.payload)))
        for routed, _, size, *_ in map(SolvedPhase.whole, self.solved.solution.stages):
            cells = size * self.payload[routed.group], (np.arange(len(size)), routed.group)
            carried += routed.matrix @ sparse.csc_array(cells, shape=(len(size), len(self.payload)))
        return sparse.csr_array(carried)

    def traffic(self) -> CollectiveTraffic:
        """Return the columns that the engine needs to run this beside other traffic, or through faults."""
        solved, phases = self.solved, []
        for phase, (size, limit) in zip(
            map(SolvedPhase.whole, solved.solution.stages), solved.columns, strict=True
        ):
            group, offer = phase.routed.group, phase.offer
            payload, link_bytes = self.payload[group], partial(self._phase_bytes, phase)
            reroutable = phase.reroutable and phase.reroutable._replace(payload=phase.size * payload)
            phases.append(
                PhaseColumns(offer.matrix, size * payload, offer.weight, limit, group, link_bytes, reroutable)
            )
        delay_s = np.maximum(self.seconds - self.payload * solved.in_engine, 0.0)
        return CollectiveTraffic(delay_s, tuple(phases))

    def _phase_bytes(self, phase: SolvedPhase, share: Floats) -> Floats:
        sent = share * phase.size * self.payload[phase.routed.group]
        return self.solved.solver.router.link_bytes(phase.routed.matrix @ sent)


def summed_link_bytes(runs: Sequence[tuple[SolvedChoice, Floats]]) -> Floats:
    """Return each link's payload if each group sends so many bytes, with one product for each matrix."""
    solver, sent = runs[0][0].solver, dict[int, tuple[sparse.csc_array | SendSum, Floats]]()
    for solved, payload in runs:
        for phase in solved.solution.stages:
            before = sent.get(id(phase.payload), (None, 0.0))[1]
            sent[id(phase.payload)] = phase.payload, before + phase.size * payload[phase.routed.group]
    products = (matrix @ size for matrix, size in sent.values())
    return solver.router.link_bytes(
        reduce(iadd, products) if sent else np.zeros(len(solver.capacity)), in_place=True
    )
