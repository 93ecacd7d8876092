"""What a channel's buffer allows. A slot of it is free again only when its receiver has said so."""

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives.columns import Routed
from flowmodel.collectives.nccl.tuning import BUFFER_BYTES
from flowmodel.simulation.pruning import fastest_rates


def window_rates(routed: Routed, buffer: float | None) -> Floats:
    """Return each column's most rate, with a buffer of so many bytes or else one that limits nothing."""
    with np.errstate(divide="ignore"):
        return (buffer or np.inf) * routed.in_flight / (2 * routed.latency)


def needed_buffer(routed: Routed, capacity: Floats) -> float:
    """Return the bytes of NCCL's buffer, doubled until it limits no column.

    A column's first link bounds its rate, and mostly shows that NCCL's own buffer will do.
    """
    matrix, moving = routed.matrix, np.flatnonzero(np.diff(routed.matrix.indptr))
    first, seconds = matrix.indptr[moving], 2 * routed.latency[moving] / routed.in_flight[moving]
    if (seconds * capacity[matrix.indices[first]] <= BUFFER_BYTES * matrix.data[first]).all():
        return float(BUFFER_BYTES)
    needed = max((seconds * fastest_rates(matrix, capacity)[moving]).max(), BUFFER_BYTES)
    return float(2 ** np.ceil(np.log2(needed)))
