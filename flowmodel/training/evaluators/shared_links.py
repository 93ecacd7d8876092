"""The links that a step's patterns share, whatever their sizes and the compute between them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.kernels.threads import map_if
from flowmodel.simulation.pruning import column_max, sharing_rows, summed_loads, used_by_several

ENTRIES_WORTH_THREADS = 500_000
_LINKS_A_RUN = 2**17
BlockKey = tuple[int, int]  # a stream, and the identity of a matrix


class ExchangeKind(NamedTuple):
    """Exchanges that differ only in size. Their groups are split evenly over the first `stages`."""

    stream: int
    stages: int
    solved: SolvedChoice


class BytePhase(NamedTuple):
    """A phase's columns, with their progress for a byte of the exchange's size."""

    stream: int
    matrix: sparse.csc_array
    stage: Ints
    size: Floats
    weight: Floats
    limit: Floats

    @property
    def block(self) -> BlockKey:
        """Equal for phases that have the same columns on the same stream."""
        return self.stream, id(self.matrix)


class Footprints(NamedTuple):
    """Sets of links, each of which one stream of one stage uses for an exchange."""

    number: Ints  # (kinds, stages)
    stream: Ints
    stage: Ints
    shared: Bools  # whether two have a link in common

    @classmethod
    def of(cls, kinds: Sequence[Sequence[BytePhase]], stages: int, rows: int) -> "Footprints":
        """Kinds whose phases have the same columns share their footprints."""
        blocks = [{phase.block: phase for phase in phases} for phases in kinds]
        sets = {frozenset(own): own.values() for own in blocks}
        place = {key: index * stages for index, key in enumerate(sets)}
        grouped = [(each.matrix, place[key] + each.stage) for key, own in sets.items() for each in own]
        return cls(
            np.array([place[frozenset(own)] for own in blocks], np.int64)[:, None] + np.arange(stages),
            np.array([min(key, default=(0,))[0] for key in sets], np.int64).repeat(stages),
            np.arange(len(sets) * stages) % stages,
            sharing_rows(grouped, len(sets) * stages, rows),
        )


class SharedLinks:
    """Which kinds of exchange can meet, from their streams, stages and links alone.

    The exchanges of one stream and stage follow one another, as do those of a stage's `blocking` streams. Any
    others that share a link are taken to meet. In `phases`, a stage's sends may be one column, which changes
    nothing that is found here.
    """

    def __init__(self, kinds: Sequence[ExchangeKind], stages: int, blocking: Bools, capacity: Floats) -> None:
        self.kinds, self.stages, self.capacity, self._blocking = kinds, stages, capacity, blocking
        self.phases = [_byte_phases(kind, summed=True) for kind in kinds]
        self.blocks = {phase.block: phase for phases in self.phases for phase in phases}
        self.entries = sum(int(block.matrix.nnz) for block in self.blocks.values())

    def columns(self, kind: int) -> list[BytePhase]:
        """Return a kind's phases with every column apart."""
        return _byte_phases(self.kinds[kind], summed=False)

    @cached_property
    def footprints(self) -> Footprints:
        """Those that never run at the same time are not `shared`."""
        found = Footprints.of(self.phases, self.stages, len(self.capacity))
        lane = np.where(self._blocking[found.stream], -1, found.stream) * self.stages + found.stage
        return found._replace(shared=found.shared & (lane[:, None] != lane))

    @cached_property
    def meets(self) -> Bools:
        """(kinds, stages): whether each can meet another communication."""
        meets: Bools = np.take(self.footprints.shared.any(axis=1), self.footprints.number)
        return meets

    @cached_property
    def entries_a_stage(self) -> Floats:
        """Of each kind's matrices."""
        entries = [sum(phase.entries for phase in kind.solved.solution.stages) for kind in self.kinds]
        return np.divide(entries, [kind.stages for kind in self.kinds])

    @cached_property
    def alone_s(self) -> Floats:
        """(kinds, stages): a byte's seconds in the engine alone. A stage's groups change phase together."""
        seconds = np.zeros((len(self.kinds), self.stages))
        for row, (_, stages, solved) in zip(seconds, self.kinds, strict=True):
            if solved.solution.stages:
                busy = np.array([phase.busy for phase in solved.solution.stages])
                busy *= solved.in_engine / np.maximum(busy.sum(axis=0), 1e-300)
                row[:stages] = busy.reshape(len(busy), stages, -1).max(axis=2).sum(axis=0)
        return seconds

    @cached_property
    def worst_s(self) -> Floats:
        """Upper bounds on those beside any rivals, under max-min sharing in one class of traffic."""
        meeting = np.flatnonzero(self.meets.any(axis=1)).tolist()
        slowness = self._slowness({phase.block for kind in meeting for phase in self.phases[kind]})
        seconds = np.zeros((len(self.kinds), self.stages))
        for kind in meeting:
            for phase in self.phases[kind]:
                each = phase.size * np.maximum(slowness[phase.block] / phase.weight, 1 / phase.limit)
                longest = np.zeros(self.stages)
                np.maximum.at(longest, phase.stage, each)
                seconds[kind] += longest
        return seconds

    def busiest_link_s(self, sent: Floats) -> float:
        """Return the seconds for which a link is full at most, if each kind's stages send so many bytes."""
        sizes = {key: np.zeros(len(block.stage)) for key, block in self.blocks.items()}
        for phases, own in zip(self.phases, sent, strict=True):
            for phase in phases:
                sizes[phase.block] += phase.size * own[phase.stage]
        terms = ((block.matrix, sizes[key]) for key, block in self.blocks.items())
        carried = summed_loads(terms, len(self.capacity))
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.fmax.reduce(np.divide(carried, self.capacity, out=carried)))

    def _slowness(self, wanted: set[BlockKey]) -> dict[BlockKey, Floats]:
        """Return the most seconds that each column of those blocks takes for a byte over its weight.

        No column gets less than its share of its fullest link when every rival is on that link.
        """
        rows, large = len(self.capacity), self.entries > ENTRIES_WORTH_THREADS
        staged = [(block.matrix, block.stage) for block in self.blocks.values() if self.stages > 1]
        several, streams = used_by_several(staged, rows), list(dict.fromkeys(key[0] for key in self.blocks))

        def most_weight(stream: int) -> Floats:
            """That the stream has on each link at one time."""
            loads = (block.matrix @ block.weight for block in self.blocks.values() if block.stream == stream)
            most: Floats = next(loads)
            for load in loads:
                np.add(most, load, out=load, where=several)
                np.maximum(most, load, out=most)
                del load
            return most

        by_stream = dict(zip(streams, map_if(large, most_weight, streams), strict=True))

        def add_rivals(run: slice) -> None:
            """Put the seconds of a byte beside every rival in place of each stream's own weight."""
            own = {stream: each[run].copy() for stream, each in by_stream.items()}
            for stream in {stream for stream, _ in wanted}:
                total = by_stream[stream][run]
                for rival in streams:
                    if rival != stream:
                        in_turn = self._blocking[stream] and self._blocking[rival]
                        np.add(total, own[rival], out=total, where=several[run] if in_turn else True)
                with np.errstate(divide="ignore", invalid="ignore"):
                    total /= self.capacity[run]

        map_if(large, add_rivals, (slice(low, low + _LINKS_A_RUN) for low in range(0, rows, _LINKS_A_RUN)))
        found = map_if(large, lambda key: column_max(self.blocks[key].matrix, by_stream[key[0]]), wanted)
        return dict(zip(wanted, found, strict=True))


def _byte_phases(kind: ExchangeKind, summed: bool) -> list[BytePhase]:
    """With `summed`, sends that are kept as each stage's sum stay so, if a stage's are all alike."""
    stream, stages, solved = kind
    found = []
    for phase, (size, limit) in zip(solved.solution.stages, solved.columns, strict=True):
        kept = phase.summed
        if summed and kept and kept.sums.shape[1] == stages:
            sizes, weights, least = (
                kept.by_part(size),
                kept.by_part(phase.offer.weight),
                np.full(stages, np.inf),
            )
            if sizes is not None and weights is not None:
                np.minimum.at(least, kept.part, limit)
                found.append(BytePhase(stream, kept.sums, np.arange(stages), sizes, weights, least))
                continue
        routed, offer, *_ = phase.whole()
        stage = routed.group * stages // len(solved.chosen)
        found.append(BytePhase(stream, offer.matrix, stage, size, offer.weight, limit))
    return found
