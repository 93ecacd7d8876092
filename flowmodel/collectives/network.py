"""The object through which runs and training steps plan collectives on a network."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from flowmodel.arrays import Floats
from flowmodel.collectives.algorithms import ALGORITHMS, algorithm_for, candidates, phases_of
from flowmodel.collectives.communication import Communication, PricedPattern
from flowmodel.collectives.cost import Cost
from flowmodel.collectives.method import PROTOCOLS, Method
from flowmodel.collectives.nccl.library import Library
from flowmodel.collectives.nccl.tuning import Tuner
from flowmodel.collectives.ops import OPS
from flowmodel.collectives.pattern import CollectivePattern, Option
from flowmodel.collectives.phases import Phase, sends
from flowmodel.collectives.plan import Plan
from flowmodel.collectives.siblings import Batches, Groups, batches, check_gpus, whole_numbers
from flowmodel.collectives.solver import Solver
from flowmodel.collectives.uneven import check_matrix, uneven_plans
from flowmodel.constants import Constants
from flowmodel.errors import InputError
from flowmodel.fabric import Fabric
from flowmodel.faults.section import Faults
from flowmodel.memo import Memo, fingerprint
from flowmodel.simulation.network import Network
from flowmodel.transport import NetworkSpec

T = TypeVar("T")

_KEPT_ENTRIES = 40_000_000
_AUTO = Method()
_ONE_SEND = sends(0, 1, 1.0)


def _weight(entry: tuple[object, int]) -> int:
    return entry[1]


class CollectiveNetwork(Network):
    """A network with a collective library on it. Every pattern of communication is solved once.

    A `plan_` method gives a communication to time at any size, and the others time it at one.
    """

    origin: "CollectiveNetwork | None"  # the network from which this one differs only in its seed

    def __init__(
        self,
        fabric: Fabric,
        spec: NetworkSpec | None = None,
        seed: int = 0,
        constants: Constants | None = None,
        faults: Faults | None = None,
    ) -> None:
        self.constants = Constants.shipped() if constants is None else constants
        super().__init__(fabric, spec, seed, faults, constants)

    def _build(self, fabric: Fabric) -> None:
        super()._build(fabric)
        self._solver, self._lean = Solver(self), False
        self._tuners = {node: Tuner(node, self.technology, self.ideal) for node in fabric.node_types}
        self._patterns: Memo[CollectivePattern] = Memo(_KEPT_ENTRIES, CollectivePattern.weight)
        self._use(self.constants)

    def _use(self, constants: Constants) -> None:
        self.constants, self.origin = constants, None
        self._libraries = {
            node: Library(node, self.technology, tuner, constants, self.socket_rate)
            for node, tuner in self._tuners.items()
        }
        self._priced: Memo[tuple[PricedPattern, int]] = Memo(_KEPT_ENTRIES, _weight)  # shared by all seeds
        self._forget()

    def _forget(self) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._timed: Memo[tuple[Communication, int]] = Memo(_KEPT_ENTRIES, _weight)

    def with_constants(self, constants: Constants) -> Self:
        """Return the same network, and the same solved patterns, under other constants."""
        return self._copy(lambda other: other._use(constants))

    def reseeded(self, seed: int, lean: bool = False) -> Self:
        """A `lean` network times a communication alone sooner, but not its bytes or its traffic."""
        other = self._copy(lambda other: other._reseed(seed, lean))
        other.origin = self.origin or self
        return other

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what a caller keeps with this network under a key, which `make` makes the first time."""
        found: T = self._kept[key] if key in self._kept else self._kept.setdefault(key, make())
        return found

    def release(self) -> None:
        """Drop what callers have kept. It refers back to the network, which would otherwise be freed late."""
        for each in self.variants():
            each._kept = {}

    def _reseed(self, seed: int, lean: bool = False) -> None:
        super()._reseed(seed)
        self._solver, self._lean = self._solver.reseeded(self, lean), lean
        self._forget()

    @property
    def solves(self) -> int:
        """How often the engine has been run."""
        return self._solver.solves

    def collective(self, op: str, groups: Groups, size: ArrayLike, method: Method = _AUTO) -> Cost:
        return self.plan_collective(op, groups, method).cost(size)

    def sends(self, src: ArrayLike, dst: ArrayLike, size: ArrayLike) -> Cost:
        return self.plan_sends(src, dst).cost(size)

    def all_to_all(self, groups: Groups, sizes: ArrayLike, method: Method = _AUTO) -> Cost:
        """`sizes[i, j]` bytes go from rank i to rank j, in every group or, with a first axis, in each."""
        matrix = _matrix(batches(groups), sizes)
        largest = float(matrix.max(initial=0.0)) or 1.0
        return self.plan_all_to_all(groups, matrix / largest, method).cost(largest)

    def plan_collective(self, op: str, groups: Groups, method: Method = _AUTO) -> Communication:
        """`groups` lists each group's GPUs by rank. They run at once, and may overlap."""
        OPS.get(op, "collective.op")
        if method.algorithm != "auto":
            algorithm_for(method.algorithm, op)
        sized = batches(groups)

        def plans() -> Iterable[list[Plan]]:
            for kind in self._solver.hardware.siblings(sized, method.channels, method.servers):
                names = candidates(op, kind.group) if method.algorithm == "auto" else [method.algorithm]
                yield [
                    Plan(op, name, ALGORITHMS.get(name).kernel, phases_of(name, op, kind.group), kind)
                    for name in names
                ]

        return self._plan(op, sized, method, plans)

    def plan_sends(self, src: ArrayLike, dst: ArrayLike, method: Method = _AUTO) -> Communication:
        """Transfers from GPU to GPU, all at once. Each counts as a group, and is relayed as by PXN."""
        ends = whole_numbers(src, "src").ravel(), whole_numbers(dst, "dst").ravel()
        if len(ends[0]) != len(ends[1]):
            raise InputError(
                f"src has {len(ends[0])} GPUs and dst has {len(ends[1])}. Give each send both ends."
            )
        pairs = np.column_stack(ends)

        def plans() -> Iterable[list[Plan]]:
            check_gpus(pairs.reshape(-1, 1), self.fabric.gpus, "A send")
            moving = np.flatnonzero(ends[0] != ends[1])
            for kind in self._solver.hardware.siblings([(moving, pairs[moving])], None, 1):
                relays = kind.group.linked and kind.group.islands > 1 and self.fabric.node.gpus > 1
                phases = (Phase((_ONE_SEND,), pxn=relays),)
                yield [Plan("send_recv", "pxn" if relays else "direct", "p2p", phases, kind)]

        return self._plan("sends", batches(pairs), method, plans)

    def plan_all_to_all(self, groups: Groups, shares: ArrayLike, method: Method = _AUTO) -> Communication:
        """An uneven all-to-all: for each byte of size, `shares[i, j]` go from rank i to rank j."""
        sized = batches(groups)
        matrix = _matrix(sized, shares)

        def plans() -> Iterable[list[Plan]]:
            kinds = list(self._solver.hardware.siblings(sized, method.channels, 1))
            return ([plan] for plan in uneven_plans(kinds, matrix, method.algorithm) if plan.phases)

        return self._plan(fingerprint(matrix), sized, method, plans)

    def _plan(
        self, name: Hashable, sized: Batches, method: Method, plans: Callable[[], Iterable[list[Plan]]]
    ) -> Communication:
        key = name, method, *(fingerprint(*batch) for batch in sized)

        def lay_out(tuner: Tuner) -> CollectivePattern:
            offers = [_options(tuner, offer, method) for offer in plans()]
            groups = sum(len(numbers) for numbers, _ in sized)
            # NCCL's tables describe neither a direct fabric nor the best that a named algorithm can do.
            spans = any(offer[0].plan.siblings.group.islands > 1 for offer in offers)
            timed = method.algorithm != "auto" or (spans and self._solver.hardware.direct)
            return CollectivePattern(tuner, groups, offers, method.exact, timed)

        def price() -> tuple[PricedPattern, int]:
            # Among nodes of several types, the library is taken to behave as on the slowest.
            node = self.fabric.node
            if self.fabric.other_nodes and sized:
                gpus = np.concatenate([gpus.ravel() for _, gpus in sized])
                check_gpus(gpus[:, None], self.fabric.gpus)
                node = self.fabric.slowest_node(gpus)
            pattern = self._patterns.get(key, lambda: lay_out(self._tuners[node]))
            return PricedPattern(pattern, self._libraries[node], method), pattern.weight()

        def time() -> tuple[Communication, int]:
            priced, weight = self._priced.get((key, self._lean), price)
            return Communication(priced, self._solver), weight

        return self._timed.get(key, time)[0]


def _options(tuner: Tuner, plans: list[Plan], method: Method) -> list[Option]:
    plans = [replace(plan, connections=tuner.connections(plan)) for plan in plans]
    options = [Option(plan, name) for plan in plans for name in tuner.protocols(plan, method.protocol)]
    options = [
        option
        for option in options
        if method.ll128 or option.protocol != "ll128" or method.protocol != "auto"
    ]
    if not options:
        key = "collective.protocol"
        able = " or ".join(name for name in PROTOCOLS if tuner.protocols(plans[0], name))
        raise InputError(
            f"{key} {method.protocol} is not one that {plans[0].algorithm} has. Use {able}.", key
        )
    return options


def _matrix(sized: Batches, sizes: ArrayLike) -> Floats:
    if len(sized) > 1:
        raise InputError("A matrix of sizes needs groups with equal numbers of ranks.", "collective.matrix")
    return check_matrix(sizes, *sized[0][1].shape) if sized else np.zeros((1, 0, 0))
