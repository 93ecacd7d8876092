"""Sends whose matrix is too large to keep, such as a pipeline's on a million GPUs.

A step seldom needs more of them than their time alone and the load of each stage. So only those are kept,
and the sends are routed again for whoever needs each one's links. That changes no answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.kernels.threads import ordered_map
from flowmodel.routing.batches import within_limit

MAX_KEPT_SENDS = 2**16


@dataclass(frozen=True, eq=False)
class SendSum:
    """A matrix with a column for each send, kept as a sum for each part that has the links to itself."""

    sums: sparse.csc_array  # links x parts
    part: Ints  # per column
    blocks: Sequence[tuple[Callable[[], sparse.csc_array], int]]  # of columns: their routing and entries

    @property
    def entries(self) -> int:
        """Those of the whole matrix."""
        return sum(entries for _, entries in self.blocks)

    @cached_property
    def matrix(self) -> sparse.csc_array:
        """The whole matrix."""
        starts = np.cumsum([0, *(entries for _, entries in self.blocks)])
        link, value = np.empty(within_limit(self.entries), np.int32), np.empty(self.entries)

        def fill(index: int) -> Ints:
            block, own = self.blocks[index][0](), slice(*starts[index : index + 2])
            link[own], value[own] = block.indices, block.data
            return np.asarray(block.indptr[1:] + own.start)

        first = np.concatenate([[0], *ordered_map(fill, range(len(self.blocks)))], dtype=np.int32)
        return sparse.csc_array((value, link, first), (self.sums.shape[0], len(first) - 1))

    def by_part(self, values: Floats) -> Floats | None:
        """Return the value that all the columns of each part have, to rounding, or None if some differ."""
        shared = np.zeros(self.sums.shape[1])
        shared[self.part] = values
        return shared if np.allclose(shared[self.part], values, rtol=1e-12, atol=0) else None

    def __matmul__(self, progress: Floats) -> Floats:
        shared = self.by_part(progress)
        return np.asarray(self.matrix @ progress if shared is None else self.sums @ shared)
