"""Columns that are joined into one, which moves at the pace of its fullest link.

That is an approximation, since the joined column is held up wherever any of its parts is.
"""

from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from flowmodel.arrays import Floats, Ints
from flowmodel.simulation.pruning import joined
from flowmodel.simulation.transfer import Transfer, columns_transfer

Sums = dict[tuple[int, bytes], sparse.csc_array]  # joined matrices, by the original's identity and the shares


class Columns(Protocol):
    @property
    def matrix(self) -> sparse.csc_array: ...
    @property
    def size(self) -> Floats: ...
    @property
    def weight(self) -> Floats: ...
    @property
    def limit(self) -> Floats: ...


class Joined(NamedTuple):
    matrix: sparse.csc_array
    size: Floats
    weight: Floats
    limit: Floats


def in_lockstep(columns: Columns, part: Ints, parts: int, sums: Sums) -> Joined:
    """Return one column for each of so many parts. `sums` keeps the matrices that have been made."""
    if np.array_equal(part, np.arange(parts)) and columns.size.all():
        return Joined(columns.matrix, columns.size, columns.weight, columns.limit)
    size, least_s = np.zeros((2, parts))
    np.maximum.at(size, part, columns.size)
    np.maximum.at(least_s, part, columns.size / columns.limit)
    share = columns.size / np.maximum(size[part], 1e-300)
    if (key := (id(columns.matrix), share.astype(np.float32).tobytes())) not in sums:
        sums[key] = joined(columns.matrix, part, parts, share)
    weight = np.bincount(part, columns.weight, parts) / np.maximum(np.bincount(part, share, parts), 1e-300)
    limit = np.divide(size, least_s, out=np.full(parts, np.inf), where=least_s > 0)
    return Joined(sums[key], size, np.where(size > 0, weight, 1.0), limit)


def as_one_column(transfer: Transfer, capacity: Floats) -> Transfer:
    """Return a transfer of plain columns with all of them in lockstep."""
    if not transfer.phases:
        return transfer
    (phase,) = transfer.phases
    matrix, size, weight, limit = in_lockstep(phase, np.zeros(len(phase.size), np.int64), 1, {})
    return columns_transfer(matrix, capacity, size, weight, limit, transfer.delay_s)
