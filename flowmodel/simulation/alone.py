"""How far a transfer has got that has met no other, and so is only a timer."""

from collections.abc import Callable
from functools import partial

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.engine import Engine
from flowmodel.memo import Memo
from flowmodel.simulation.transfer import Transfer, padded

_KEPT_SHARES = 10_000_000


def phase_alone(transfer: Transfer, elapsed: float) -> tuple[int, float]:
    """Return the phase that a transfer has reached after so many seconds alone, and its seconds in that."""
    for index, phase in enumerate(transfer.phases):
        if elapsed < phase.longest_s:
            return index, elapsed
        elapsed -= phase.longest_s
    return len(transfer.phases), elapsed


class LoneProgress:
    """The share of each column that is left after some time in a phase that has met nothing.

    Rates change only when a column ends, so the shares at those times are found once and interpolated.
    """

    def __init__(self) -> None:
        self._curves = Memo[Floats](_KEPT_SHARES, len)

    def left(
        self, transfer: Transfer, index: int, elapsed: float, new_engine: Callable[[], Engine]
    ) -> Floats:
        """Return those shares, so many seconds into the transfer's phase of that index."""
        phase = transfer.phases[index]
        times = self._curves.get((transfer, index), lambda: np.unique([0.0, *phase.alone_s.tolist()]))
        after = int(np.searchsorted(times, elapsed, side="right"))
        if times[1] >= phase.longest_s * (1 - 1e-9):
            return np.where(phase.alone_s > 0, max(1 - elapsed / phase.longest_s, 0.0), 0.0)

        def left_at(time_s: float) -> Floats:
            engine = new_engine()
            columns = engine.add(
                padded(phase.matrix, engine.rows), phase.size, None, phase.weight, phase.limit
            )
            engine.run(time_s)
            return engine.remaining(columns) / np.maximum(phase.size, 1e-300) * (phase.alone_s > time_s)

        first, last = times[after - 1 : after + 1].tolist()
        one, two = (
            self._curves.get((transfer, index, each), partial(left_at, each)) for each in (first, last)
        )
        return one + (two - one) * float((elapsed - first) / (last - first))
