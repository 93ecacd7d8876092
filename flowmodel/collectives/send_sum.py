"""Sends whose matrix is too large to keep, such as a pipeline's on a million GPUs.

A step seldom needs more of them than their time alone and the load of each stage. So only those are kept,
and the sends are routed again for whoever needs each one's links. That changes no answer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.routing.matrix import stacked

_ROUNDING = 1 - 1e-12


@dataclass(frozen=True, eq=False)
class SendSum:
    """A matrix with a column for each send, kept as a sum for each part that has the links to itself."""

    sums: sparse.csc_array  # links x parts
    part: Ints  # per column
    entries: int  # of the whole matrix
    blocks: Callable[[], Iterator[sparse.csc_array]]  # routes its columns again, some at a time

    @cached_property
    def matrix(self) -> sparse.csc_array:
        """The whole matrix."""
        return stacked(self.blocks(), lambda _: self.entries)

    def by_part(self, values: Floats) -> Floats | None:
        """Return the value that all the columns of each part have, to rounding, or None if some differ."""
        shared = np.zeros(self.sums.shape[1])
        shared[self.part] = values
        even = values.min() >= values.max() * _ROUNDING or np.allclose(
            shared[self.part], values, 1 - _ROUNDING, 0
        )
        return shared if even else None

    def __matmul__(self, progress: Floats) -> Floats:
        shared = self.by_part(progress)
        return np.asarray(self.matrix @ progress if shared is None else self.sums @ shared)
