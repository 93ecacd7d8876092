"""A communication once its groups have chosen their options: all that is the same for every size."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.pattern import Choice
from flowmodel.collectives.solution import Solution
from flowmodel.collectives.solver import Solver
from flowmodel.collectives.timing import LibraryCosts, TimeModel, link_seconds, time_model, undominated
from flowmodel.memo import Memo

T = TypeVar("T")

_KEPT = 64
_GROUPS_AT_ONCE = 2**16


class ByteColumns(NamedTuple):
    """A phase's columns in the engine: their progress for a byte of their group's size, and their limits."""

    size: Floats
    limit: Floats


@dataclass(frozen=True, eq=False)
class SolvedChoice:
    """The option that each group has `chosen`, what the library adds to it, and what the network does to it.

    Sizes that choose alike share one. So do seeds, unless it is `seeded`. Its arrays have an entry a group.
    """

    chosen: Ints
    choice: Callable[[int, float], Choice]  # names an option at a size
    terms: LibraryCosts
    solution: Solution
    solver: Solver
    _slowest: dict[int, tuple[list[tuple[TimeModel, ...]], list[int]]] = field(
        default_factory=dict, init=False
    )

    @cached_property
    def seeded(self) -> bool:
        """Whether another seed could give another solution."""
        stages = self.solution.stages
        return self.solver.transport.seeded or any(each.routed.seeded or each.reroutable for each in stages)

    @cached_property
    def model(self) -> TimeModel:
        solution = self.solution
        return time_model(self.terms, solution.busy, solution.link_latency, solution.queue_s)

    @cached_property
    def on_links(self) -> Floats:
        """Seconds for each byte of the steady transfer, if the GPUs had no ceiling of their own."""
        return link_seconds(self.terms, self.solution.busy)[0]

    @cached_property
    def ceiling(self) -> Floats:
        """The same if the links had none."""
        return np.broadcast_to(self.terms.kernel_cost, len(self.chosen))

    @cached_property
    def approximate(self) -> bool:
        return any(self.choice(option, 0.0).approximate for option in np.unique(self.chosen))

    @cached_property
    def channel_buffer(self) -> float:
        """The bytes that a channel is taken to keep in flight."""
        return self.solver.channel_buffer(self.solution)

    @cached_property
    def in_engine(self) -> Floats:
        """The seconds that a byte of size takes there alone."""
        return np.maximum(self._wire * self._busy, self.ceiling)

    @cached_property
    def columns(self) -> tuple[ByteColumns, ...]:
        """Those of each of the solution's phases."""
        found = []
        for phase in self.solution.stages:
            group = phase.routed.group
            size, least_s = phase.size * self._wire[group], (self.ceiling * phase.busy / self._busy)[group]
            # GPUs that cannot fill their links leave the rest to other traffic.
            ceiling = np.divide(size, least_s, out=np.full(len(size), np.inf), where=size * least_s > 0)
            found.append(ByteColumns(size, np.minimum(phase.offer.limit, ceiling)))
        return tuple(found)

    def slowest(self, size: float, parts: int) -> list[float]:
        """Return the seconds of the slowest group in each of so many equal runs, without any array."""
        if parts not in self._slowest:
            groups, each = len(self.chosen) // parts, list[tuple[TimeModel, ...]]()
            at_once = max(1, min(parts, _GROUPS_AT_ONCE // max(groups, 1)))
            for first in range(0, parts, at_once):
                count = min(at_once, parts - first)
                table = np.empty((len(self.model), count * groups))
                for row, values in zip(table, self.model, strict=True):
                    row[:] = (
                        values[first * groups : (first + count) * groups] if np.size(values) > 1 else values
                    )
                each += [
                    tuple(undominated(part.T)) for part in table.reshape(len(table), count, -1).swapaxes(0, 1)
                ]
            distinct = {models: place for place, models in enumerate(dict.fromkeys(each))}
            self._slowest[parts] = list(distinct), [distinct[models] for models in each]
        kinds, which = self._slowest[parts]
        seconds = [max([model.seconds(size, max, min) for model in kind], default=0.0) for kind in kinds]
        return [seconds[place] for place in which]

    def kept(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return something that depends only on this choice and the key. The latest few are kept."""
        found: T = self._kept.get(key, find)
        return found

    @cached_property
    def _kept(self) -> Memo[Any]:
        return Memo(_KEPT)

    @cached_property
    def _busy(self) -> Floats:
        return np.maximum(sum(phase.busy for phase in self.solution.stages), 1e-300)

    @cached_property
    def _wire(self) -> Floats:
        """What the library loses on a link is time for which it holds that link, and so counts as bytes."""
        return np.asarray(np.maximum(self.terms.inflation, self.on_links / self._busy))
