"""Patterns whose phases are too many and too large to keep, such as PAT's on a million GPUs.

Each phase is routed and run alone as usual, which gives the pattern's time, and is then only added to a sum.
Beside other traffic, the pattern runs as that sum: its mean load, at no more than its own pace.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.columns import Routed, SiblingPhase, prepare
from flowmodel.collectives.phases import Sends
from flowmodel.fabric import SCALE_OUT, Router
from flowmodel.fabric.paths.router import Leg
from flowmodel.kernels.scratch import borrowed_zeros
from flowmodel.memo import Memo
from flowmodel.simulation.pruning import joined, side_by_side

_ENTRIES_ADDED_AT_ONCE = 2**21
_KEPT_ENDS = 2


class PhaseEnds(NamedTuple):
    """The links between the GPUs and the scale-out network's core, which many phases load alike."""

    binding: Routed  # those that can hold a column back when the phase is alone
    rest: sparse.csc_array


class PhaseRouter:
    """Routes the phases of one such pattern. Where it can, it routes only the core anew for each."""

    def __init__(self, router: Router, capacity: Floats) -> None:
        self._router, self._capacity = router, capacity
        self._ends: Memo[PhaseEnds | None] = Memo(_KEPT_ENDS)

    def ends(self, parts: Sequence[SiblingPhase], groups: int) -> PhaseEnds | None:
        """Return the phase's ends, if every transfer goes from NIC to NIC with the same latency in those."""
        loads: list[bytes] = []
        for part in parts:
            phase, ranks = part.phase, part.gpus.shape[1]
            moves = phase.moves[0]
            if phase.moves[1:] or phase.pxn or not phase.lockstep:
                return None
            if not isinstance(moves, Sends) or (moves.via >= 0).any():
                return None
            share = moves.share / phase.scale
            loads.append(part.numbers.tobytes())
            loads += [
                np.bincount(moves.channel * ranks + end, share).tobytes() for end in (moves.src, moves.dst)
            ]
        return self._ends.get(tuple(loads), lambda: self._find_ends(parts, groups))

    def _find_ends(self, parts: Sequence[SiblingPhase], groups: int) -> PhaseEnds | None:
        fabric = self._router.fabric
        subnet = fabric.subnet(SCALE_OUT)
        if fabric.gpu_nics.shape[1] != 1 or not subnet.core.forwards.all():
            return None
        for part in parts:
            nics = fabric.gpu_nics[part.gpus, 0]
            island, homes = subnet.island[nics], np.sort(fabric.gpu_home[part.gpus], axis=1)
            if (island != island[:, :1]).any() or island.min() < 0 or not np.diff(homes, axis=1).all():
                return None
        whole = prepare(self._router, parts, groups, False, leg="ends")(self._router)
        if not np.allclose(whole.latency, whole.mean_latency[1, whole.group], rtol=1e-9, atol=0):
            return None
        binding, rest = self._divided(whole.matrix)
        return PhaseEnds(replace(whole, matrix=binding), rest)

    def _divided(self, matrix: sparse.csc_array) -> list[sparse.csc_array]:
        """The links that columns share and the fullest of each one's own in each network; and the rest."""
        rows, columns = matrix.shape
        column, link = np.repeat(np.arange(columns), np.diff(matrix.indptr)), matrix.indices
        slot, fullness = 3 * column + self._router.fabric.network[link], matrix.data / self._capacity[link]
        fullest, leader = np.zeros(3 * columns), np.full(3 * columns, -1)
        np.maximum.at(fullest, slot, fullness)
        top = np.flatnonzero(fullness == fullest[slot])
        leader[slot[top]] = top
        with borrowed_zeros(rows) as users:
            np.add.at(users, link, 1.0)
            kept, users[link] = users[link] > 1, 0.0
        kept[leader[leader >= 0]] = True
        return [
            sparse.csc_array(
                (matrix.data[own], link[own], np.append(0, own).cumsum(dtype=link.dtype)[matrix.indptr]),
                matrix.shape,
            )
            for own in (kept, ~kept)
        ]

    def route(self, parts: Sequence[SiblingPhase], ends: PhaseEnds | None, groups: int) -> Routed:
        """Return the phase as it runs alone, which is without the `rest` of its ends."""
        leg: Leg = ends.binding.matrix if ends else "whole"
        routed = prepare(self._router, parts, groups, False, leg=leg)(self._router)
        if ends is None:
            return routed
        latency, mean = routed.latency + ends.binding.latency, routed.mean_latency + ends.binding.mean_latency
        return replace(routed, latency=latency, mean_latency=mean)


class PhaseSum:
    """Phases added up, with a column for each group. Its progress is in bytes of the group's size."""

    def __init__(self, links: int, groups: int) -> None:
        # The sum so far, and the matrices that wait to be added, with each column's group and factor.
        self._terms: list[tuple[sparse.csc_array, Ints, Floats]] = [
            (sparse.csc_array((links, groups)), np.arange(groups), np.ones(groups))
        ]
        self._ends: dict[int, tuple[PhaseEnds, Floats]] = {}  # with the bytes that each group sends over them
        # For a byte of size: the bytes of a connection, and the seconds of a channel buffer's round trips.
        self._carried, self._waits, self._latency = np.zeros((3, groups))

    def add(self, routed: Routed, ends: PhaseEnds | None, scale: Floats) -> None:
        """Add a phase whose groups' progress is `scale` for a byte of size, as `PhaseRouter` routed it."""
        self._add(routed.matrix, routed.group, scale)
        if ends:
            self._ends.setdefault(id(ends), (ends, np.zeros(len(scale))))[1][:] += scale
        for total, by_column in (
            (self._carried, 1 / routed.weight),
            (self._waits, routed.latency / routed.in_flight),
        ):
            most = np.zeros(len(scale))
            np.maximum.at(most, routed.group, by_column)
            total += scale * most
        np.maximum.at(self._latency, routed.group, routed.latency)

    def _add(self, matrix: sparse.csc_array, group: Ints, scale: Floats) -> None:
        """Adding copies the sum, so it waits until the other terms are larger."""
        self._terms.append((matrix, group, scale[group]))
        first, *others = (term[0].nnz for term in self._terms)
        if sum(others) > max(2 * first, _ENTRIES_ADDED_AT_ONCE):
            self._sum()

    def _sum(self) -> sparse.csc_array:
        (matrices, group, factor), count = zip(*self._terms, strict=True), len(self._carried)
        matrix = joined(side_by_side(matrices), np.concatenate(group), count, np.concatenate(factor))
        self._terms = [(matrix, np.arange(count), np.ones(count))]
        return matrix

    def columns(self, seconds: Floats, mean_latency: Floats) -> tuple[Routed, Floats]:
        """Return the sum and its limits, for groups that alone take so many seconds for a byte of size."""
        while self._ends:
            ends, scale = self._ends.popitem()[1]
            self._add(ends.rest, ends.binding.group, scale)
        weight, limit, in_flight = (
            np.divide(above, below, out=np.full(len(seconds), idle), where=below > 0)
            for above, below, idle in (
                (1.0, self._carried, 1.0),
                (1.0, seconds, np.inf),
                (self._latency, self._waits, np.inf),
            )
        )
        matrix = self._sum()
        routed = Routed(matrix, weight, np.arange(len(seconds)), self._latency, mean_latency, in_flight)
        return routed, limit
