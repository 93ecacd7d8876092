"""Time a communication among concurrent groups at any size, in three steps.

1. Choose: the pattern picks each group's algorithm and protocol for the size, as NCCL would (`pattern.py`).
2. Solve: the solver routes the chosen plans together, and finds their seconds per byte (`solver.py`).
3. Time: the library's costs and that solution give each group's seconds (`timing.py`).

A solution depends on neither the size nor a fitted constant, so the solver keeps it for all of them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives.cost import Cost
from flowmodel.collectives.method import Method
from flowmodel.collectives.nccl.library import Library
from flowmodel.collectives.pattern import NOTHING, Choice, CollectivePattern
from flowmodel.collectives.plan import Plan
from flowmodel.collectives.siblings import equal_rows
from flowmodel.collectives.solution import SolvedSizes
from flowmodel.collectives.solved import SolvedChoice
from flowmodel.collectives.solver import Solver
from flowmodel.collectives.timing import IDLE, LibraryCosts, TimeModel, time_model
from flowmodel.errors import InputError, collected_warnings, warn
from flowmodel.memo import Memo, fingerprint

_KEPT_CHOICES = 64
_KEPT_COSTS = 100_000  # groups' worth
_IDLE = np.array(IDLE)[:, None]
MAX_BYTES = 1e30


@dataclass(frozen=True)
class SizeCurve:
    """For each size, the slowest group's time and choice."""

    seconds: Floats
    _choices: Callable[[], tuple[Choice, ...]]

    @property
    def choices(self) -> tuple[Choice, ...]:
        return self._choices()


def _groups(cost: Cost) -> int:
    return len(cost.solved.chosen) + 2000


class PricedPattern:
    """A pattern under one set of constants, with what its communications share whatever their seeds."""

    def __init__(self, pattern: CollectivePattern, library: Library, method: Method) -> None:
        self.pattern, self._library, self._method = pattern, library, method
        self.unseeded: dict[Hashable, tuple[SolvedChoice, list[str]]] = {}  # each with its warnings
        self._table, self._priced = np.repeat(_IDLE, len(pattern.options) + 1, axis=1), {-1}

    def library_costs(self, chosen: Ints) -> LibraryCosts:
        """Only the chosen options are priced, so only their constants are read. One for all gives numbers."""
        used = [each - 1 for each in np.bincount(chosen.ravel() + 1).nonzero()[0].tolist()]
        for option in set(used) - self._priced:
            self._table[:, option] = self._library.terms(*self.pattern.options[option], self._method)
            self._priced.add(option)
        return LibraryCosts(*self._table[:, used[0] if len(used) == 1 else chosen])


class Communication:
    """A priced pattern on one network. Keep it to time many sizes without finding the groups again."""

    def __init__(self, priced: PricedPattern, solver: Solver, parts: int = 1) -> None:
        self._priced, self._pattern, self._solver, self._parts = priced, priced.pattern, solver, parts
        self._library_costs = priced.library_costs
        self._apart: dict[int, Communication] = {}
        self._choices: Memo[SolvedChoice] = Memo(_KEPT_CHOICES)

    def apart(self, parts: int) -> "Communication":
        """Return the same communication with each of so many equal runs of its groups alone on the links."""
        if parts == self._parts:
            return self
        if parts not in self._apart:
            self._apart[parts] = Communication(self._priced, self._solver, parts)
        return self._apart[parts]

    def solved(self, size: float) -> SolvedChoice:
        """Return the groups' choices at one size, solved."""
        if not 0 <= size <= MAX_BYTES:
            _sizes(size)
        timed = len(self._pattern.rivals)
        key = self._choose(np.array([[size]], float)).tobytes() if timed else self._pattern.picks(size)
        return self._choices.get(key, partial(self._shared_or_solved, (key, self._parts), size))

    def _shared_or_solved(self, key: Hashable, size: float) -> SolvedChoice:
        if (entry := self._priced.unseeded.get(key)) is None:
            with collected_warnings() as warnings:
                entry = self._solve(np.array(size, float)), warnings
            if not entry[0].seeded:
                self._priced.unseeded[key] = entry
        for message in entry[1]:
            warn(message)
        return entry[0]

    def _solve(self, sizes: Floats) -> SolvedChoice:
        pattern, chosen = self._pattern, self._choose(sizes.reshape(-1, 1))[:, 0]
        solution = self._solver.solve(pattern, chosen, sizes if sizes.ndim else 1.0, self._parts)
        return SolvedChoice(chosen, pattern.choice, self._library_costs(chosen), solution, self._solver)

    def cost(self, size: ArrayLike) -> Cost:
        """Return each group's time and traffic. `size` is in bytes, for all groups or for each."""
        if isinstance(size, float | int) or not (sizes := _sizes(size)).ndim:
            one = float(size if isinstance(size, float | int) else sizes)
            return Cost(self.solved(one), one)
        if sizes.shape != (groups := self._pattern.groups,):
            raise InputError(f"There are {sizes.size} sizes for {groups} groups. Give one, or one each.")
        return self._uneven.get(fingerprint(sizes), lambda: Cost(self._solve(sizes), sizes))

    @cached_property
    def _uneven(self) -> Memo[Cost]:
        return Memo(_KEPT_COSTS, _groups)

    def planned(self, size: float) -> list[tuple[Plan, Ints, LibraryCosts]]:
        """Return each plan that some of its siblings run at a size, their rows, and the library's costs."""
        chosen, found = self._choose(np.array([[size]]))[:, 0], list[tuple[Plan, Ints, LibraryCosts]]()
        for option in np.unique(chosen[chosen >= 0]):
            plan, terms = self._pattern.options[option].plan, self._library_costs(np.array([option]))
            rows = np.flatnonzero(chosen[plan.siblings.numbers] == option)
            found.append((plan, rows, terms))
        return found

    def if_slower(self, size: float, network: int, factors: Floats) -> Floats:
        """Return each group's seconds, as (groups, factors), if one network takes so many times as long."""
        chosen = self._choose(np.array([[size]]))
        found = self._solver.solve(self._pattern, chosen[:, 0], parts=self._parts)
        busy = np.repeat(found.busy[..., None], len(factors), axis=-1)
        busy[:, network] *= factors
        terms, latency = self._library_costs(chosen), found.link_latency[..., None]
        return np.asarray(time_model(terms, busy, latency, found.queue_s[:, None]).seconds(size))

    def time(self, size: ArrayLike) -> float:
        """Return the seconds of the slowest group."""
        return self.slowest(size)[0] if isinstance(size, float | int) else self.cost(size).time_s

    def slowest(self, size: float, parts: int = 1) -> list[float]:
        """Return the seconds of the slowest group in each of `parts` equal runs of the groups."""
        return self.solved(size).slowest(float(size), parts)

    def curve(self, sizes: ArrayLike) -> SizeCurve:
        """Return the slowest group's time and choice when every group runs each size in turn."""
        pattern, size = self._pattern, _sizes(sizes).reshape(1, -1)
        if not pattern.groups or not size.size:
            return SizeCurve(np.zeros(size.size), lambda: (NOTHING,) * size.size)
        key = pattern, (self._choose(size) if len(pattern.rivals) else size).tobytes(), self._parts
        chosen, *solved = self._solver.curves.get(key, partial(self._solve_sizes, size))
        seconds = time_model(self._library_costs(chosen), *solved).seconds(size)
        slowest = chosen[seconds.argmax(axis=0), np.arange(size.size)]
        return SizeCurve(seconds.max(axis=0), lambda: tuple(map(pattern.choice, slowest, size[0])))

    def _solve_sizes(self, size: Floats) -> SolvedSizes:
        chosen = self._choose(size)
        busy, latency, queue = (np.zeros((*rows, *chosen.shape)) for rows in ((3, 3), (3,), ()))
        for alike in equal_rows(chosen.T):
            solution = self._solver.solve(self._pattern, chosen[:, alike[0]], parts=self._parts)
            busy[: len(solution.busy), ..., alike] = solution.busy[..., None]
            latency[..., alike], queue[:, alike] = solution.link_latency[..., None], solution.queue_s[:, None]
        return SolvedSizes(chosen, busy, latency, queue)

    def _choose(self, size: Floats) -> Ints:
        """Each group's option, as (groups, sizes): NCCL's choice, or the fastest of the pattern's rivals."""
        pattern = self._pattern
        if not len(pattern.rivals):
            return pattern.choose(size)
        models = self._rival_models(size[:, 0]) if len(size) > 1 else self._even_rival_models
        return pattern.fastest(models.seconds(size.T))

    @cached_property
    def _even_rival_models(self) -> TimeModel:
        return self._rival_models(1.0)

    def _rival_models(self, relative_size: Floats | float) -> TimeModel:
        """One model whose fields are (rivals, 1, groups)."""
        models = []
        for rival in self._pattern.rivals:
            found = self._solver.solve(self._pattern, rival, relative_size, self._parts)
            models.append(
                time_model(self._library_costs(rival), found.busy, found.link_latency, found.queue_s)
            )
        table = np.array([np.broadcast_arrays(*model) for model in models])
        return TimeModel(*table.swapaxes(0, 1)[:, :, None])


class PartialCommunication(Communication):
    """A share of another communication's bytes and of its time, latency included."""

    def __init__(self, whole: Communication, share: float) -> None:
        self._whole, self._share = whole, share

    def apart(self, parts: int) -> Communication:
        return PartialCommunication(self._whole.apart(parts), self._share)

    def solved(self, size: float) -> SolvedChoice:
        return self._whole.solved(size)

    def cost(self, size: ArrayLike) -> Cost:
        whole = self._whole.cost(size)
        return replace(whole, share=whole.share * self._share)

    def slowest(self, size: float, parts: int = 1) -> list[float]:
        return [seconds * self._share for seconds in self._whole.slowest(size, parts)]


def _sizes(size: ArrayLike) -> Floats:
    try:
        sizes = np.array(size, float)
    except (TypeError, ValueError):
        raise InputError(f"size must be a number of bytes, not {size!r:.60}.", "collective.size") from None
    wrong = sizes[~((sizes >= 0) & (sizes <= MAX_BYTES))]
    if wrong.size:
        raise InputError(f"size {wrong[0]} must be a number of bytes from 0 to 1e30.", "collective.size")
    return sizes
