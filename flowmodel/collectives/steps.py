"""The phases of a pattern as the solver takes them: of all its groups at once, or of a piece of them."""

import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives.columns import Routed, SiblingPhase
from flowmodel.transport import ShapedTraffic

TRANSFERS_A_PIECE = 2**13  # at least, so that Python's share of the work stays small


class Piece(NamedTuple):
    """The groups from `low` up to `high`, which are so many whole parts that each have the links alone."""

    low: int
    high: int
    parts: int


def pieces(groups: int, parts: int, transfers: int) -> list[Piece]:
    """Cut the groups of a phase between its parts, which are equal runs of them."""
    each = parts if groups % parts else -(-TRANSFERS_A_PIECE * parts // transfers)
    bounds = pairwise([*range(0, parts, each), parts])
    return [Piece(low * groups // parts, high * groups // parts, high - low) for low, high in bounds]


class PatternStep(NamedTuple):
    """One phase of all the plans that run. `names` tell their groups, and `load` has each group's size."""

    parts: list[SiblingPhase]
    names: list[bytes]
    stepped: bool
    load: Floats

    def sizes(self) -> tuple[Floats, Floats]:
        """Return each group's progress for a byte of its size, and its progress over the largest."""
        scale = np.zeros(len(self.load))
        for part in self.parts:
            scale[part.numbers] = part.phase.scale
        amount = scale * self.load
        return scale, amount / (amount.max() or 1.0)

    def within(self, piece: Piece) -> "PatternStep":
        """Return the step of a piece's groups alone, which it numbers from 0."""
        parts, names = [], []
        for part, name in zip(self.parts, self.names, strict=True):
            rows = slice(*np.searchsorted(part.numbers, piece[:2]))  # which rise
            if rows.start < rows.stop:
                parts.append(part._replace(numbers=part.numbers[rows] - piece.low, gpus=part.gpus[rows]))
                names.append(name)
        return PatternStep(parts, names, self.stepped, self.load[piece.low : piece.high])


class Totals:
    """What a pattern's phases add up to for each group: the arrays of a `Solution`, and its latencies."""

    def __init__(self, phases: int, groups: int) -> None:
        self.busy, self.mean = np.zeros((3 if phases > 1 else 1, 3, groups)), np.zeros((2, groups))
        self.worst, self.queue, self._hops = (np.zeros(groups) for _ in range(3))

    def within(self, piece: Piece) -> "Totals":
        """Return a view of a piece's groups."""
        view = copy.copy(self)
        vars(view).update({name: array[..., piece.low : piece.high] for name, array in vars(self).items()})
        return view

    def add(self, step: PatternStep, each: Floats, routed: Routed, offer: ShapedTraffic) -> None:
        """Add a phase in which each network is busy for so many seconds a byte."""
        mean, steps = self.mean, np.zeros(len(self.worst))
        self.busy += (
            (each.argmax(axis=0) == np.arange(3)[:, None])[:, None] * each if len(self.busy) > 1 else each
        )
        for part in step.parts:
            steps[part.numbers] = part.phase.remote_steps or 1
        steps *= routed.mean_latency[1] > 0  # only some phases may cross a long link, so weigh them
        self._hops += steps
        mean[0] = np.maximum(mean[0], routed.mean_latency[0])
        mean[1] += (routed.mean_latency[1] - mean[1]) * steps / np.maximum(self._hops, 1e-300)
        np.maximum.at(self.worst, routed.group, routed.latency)
        np.maximum.at(self.queue, routed.group, offer.delay_s)
