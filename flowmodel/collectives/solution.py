"""What the solver finds for a pattern: its phases as columns, and each group's seconds for a byte."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.columns import Routed
from flowmodel.collectives.send_sum import SendSum
from flowmodel.simulation.transfer import Reroutable
from flowmodel.transport import ShapedTraffic


class SolvedPhase(NamedTuple):
    """One phase of all groups. `size` is each column's progress for a byte of its group's size."""

    routed: Routed
    offer: ShapedTraffic  # its columns as the transport gives them to the engine
    size: Floats
    busy: Floats  # per group: seconds for each byte on the wire
    reroutable: Reroutable | None = None  # with the payload for a byte of size
    summed: SendSum | None = None  # which then has the matrix, in place of `routed` and `offer`

    @property
    def payload(self) -> sparse.csc_array | SendSum:
        """What each column carries on each link, to be multiplied by their progress."""
        return self.summed or self.routed.matrix

    @property
    def entries(self) -> int:
        """Those of the engine's whole matrix."""
        return self.summed.entries if self.summed else int(self.offer.matrix.nnz)

    def whole(self) -> "SolvedPhase":
        """Return the phase with its matrices, even if it must be routed again for them."""
        return self if self.summed is None else self.with_matrix(self.summed.matrix)

    def with_matrix(self, matrix: sparse.csc_array) -> "SolvedPhase":
        """Return the phase with that matrix, and with arrays that kernels can take."""
        weight, limit, delay_s = map(np.array, self.offer[1:])
        routed = replace(self.routed, matrix=matrix, weight=weight)
        return SolvedPhase(
            routed, ShapedTraffic(matrix, weight, limit, delay_s), np.array(self.size), self.busy
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """What the network does to a pattern's groups while all of them run their chosen plans."""

    stages: tuple[SolvedPhase, ...]
    # (networks, networks, groups): seconds per byte on the wire. Phases follow one another, while a phase's
    # networks work at once. So busy[a, b] sums what network b does in the phases that network a holds up.
    # A lone phase needs no such division, and has one row.
    busy: Floats
    # (3, groups): seconds on links of the chain of messages that NCCL counts, of the longest links that its
    # last byte must cross once it is sent, and of the longest way that any byte takes.
    link_latency: Floats
    queue_s: Floats  # per group: the transport's delay, if the transfer lasts as long
    buffer: list[float] = field(default_factory=list)  # its `channel_buffer`, once that has been asked for

    def entries(self) -> int:
        kept = (stage.summed.sums if stage.summed else stage.routed.matrix for stage in self.stages)
        return 1000 + self.busy.size + sum(matrix.nnz for matrix in kept)


class SolvedSizes(NamedTuple):
    """Each group's option and the arrays of its `Solution`, with a last axis for the sizes of a curve."""

    chosen: Ints
    busy: Floats
    link_latency: Floats
    queue_s: Floats
