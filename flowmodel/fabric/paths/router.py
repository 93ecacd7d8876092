"""Transfers between GPUs, as columns of the link-incidence matrix."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from flowmodel.arrays import Bools, Floats, Ints
from flowmodel.errors import InputError, warn
from flowmodel.fabric.arrays import SCALE_OUT, FabricArrays
from flowmodel.fabric.paths.all_pairs import all_pairs_load
from flowmodel.fabric.paths.joining import is_too_wide, joined_columns
from flowmodel.fabric.paths.routes import FlatRequest, RouteRequest, Routes, flatten
from flowmodel.fabric.paths.segment_router import RoutedFlows, SegmentRouter
from flowmodel.fabric.paths.segments import Segment
from flowmodel.kernels.traffic import MatrixEntries, VertexFlows
from flowmodel.routing import SCHEMES
from flowmodel.routing.batches import within_limit
from flowmodel.routing.hashing import keys, marks
from flowmodel.routing.matrix import assemble, hashed_matrices, without_twins
from flowmodel.routing.scheme import Scheme
from flowmodel.routing.subnet import RoutingPolicy
from flowmodel.routing.together import has_cycles
from flowmodel.spec import Count, Index, Spec, parse

MAX_FLOWS_PER_PAIR = 1024
Leg = Literal["whole", "ends"] | sparse.csc_array


class _Choices(Spec):
    seed: Index
    flows_per_pair: Count


def _link_latency(usual: Floats, network: Ints, own: tuple[Bools, Floats] | None, links: Ints) -> Floats:
    """It takes arrays, since a fabric keeps it, and would otherwise outlive its last user."""
    latency = usual.take(network.take(links))
    return latency if own is None else np.where(own[0].take(links), own[1].take(links), latency)


class Router:
    """Routes transfers between the GPUs of one fabric, under one routing scheme and seed.

    `latency` gives, for each network, that of the links that have none of their own. If the scheme bundles
    links, only one link of each bundle gets entries. They are that link's true ones, and the others' would
    be the same, so solving against the fabric's capacities is exact.
    """

    def __init__(
        self,
        fabric: FabricArrays,
        routing: str = "ecmp",
        seed: int = 0,
        flows_per_pair: int = 1,
        latency: tuple[float, float, float] = (0.0, 0.0, 0.0),
    ) -> None:
        choices = parse(_Choices, {"seed": seed, "flows_per_pair": flows_per_pair}, "")
        if choices.flows_per_pair > MAX_FLOWS_PER_PAIR:
            raise InputError(
                f"flows_per_pair is {flows_per_pair}, and the limit is {MAX_FLOWS_PER_PAIR}. "
                "For an even spread, use spraying.",
                "network.flows_per_pair",
            )
        own = (fabric.timed, fabric.latency) if fabric.timed.any() else None
        per_link = partial(_link_latency, np.asarray(latency, float), fabric.network, own)
        self.scheme = fabric.geometry.schemes.get(routing) or SCHEMES.get(routing, "network.routing")
        if fabric.scheduled and not self.scheme.scatters:
            warn(f"Routing {routing} has no effect on a scheduled fabric, which always sprays cells.")
            self.scheme = SCHEMES.get("weighted")
        policy = RoutingPolicy(
            self.scheme, choices.flows_per_pair, per_link, fabric.names, fabric.geometry.coordinates
        )
        self.fabric, self._seed = fabric, choices.seed
        self._hashed_trees = False
        self._segments = SegmentRouter(fabric, policy, choices.seed)

    @property
    def seeded(self) -> bool:
        """Whether another seed could change any route that this router has given."""
        return self.scheme.seeded or self._hashed_trees

    def reseeded(self, seed: int) -> "Router":
        """Return a copy of this router that hashes with another seed."""
        router = copy.copy(self)
        router._seed, router._segments = seed, SegmentRouter(self.fabric, self._segments.policy, seed)
        return router

    @cached_property
    def reacts_to_load(self) -> bool:
        """Whether other traffic can change a transfer's routes. Among interchangeable links it cannot."""
        subnet, policy = self.fabric.subnet(SCALE_OUT), self._segments.policy
        return self.scheme.load_aware and has_cycles(subnet.context(policy).graph)

    def under(self, scheme: Scheme) -> "Router":
        """Return a copy of this router with a scheme that wraps its own."""
        router = copy.copy(self)
        router._segments = copy.copy(self._segments)
        router._segments.policy = self._segments.policy._replace(scheme=scheme._replace(hashed=None))
        return router

    def route(self, transfers: RouteRequest, columns: int | None = None, pxn: bool = False) -> Routes:
        """Route transfers between GPUs. With `pxn`, one that names no NIC leaves on the receiver's rail."""
        return self.prepare(transfers, columns, pxn)(self)

    def prepare(
        self,
        transfers: RouteRequest,
        columns: int | None = None,
        pxn: bool = False,
        lean: bool = False,
        connections: int = 1,
        traits: Floats | None = None,
        leg: Leg = "whole",
    ) -> Callable[["Router"], Routes]:
        """Do the part of `route` that needs no seed. Give the result this router, or a reseeded one.

        With `lean`, a link inside a node that has the load of another as fast is left out. That changes no
        rate, as long as these transfers have the fabric to themselves. Each transfer is split over
        `connections`, and each of those over `flows_per_pair` that hash apart. Given each column's `traits`,
        such as its weight and size, columns that are alike in every way may be joined to save memory.

        The `leg` may be only the `ends` that lead to and from the scale-out network's core. If it is a
        matrix, only the core is routed, and added to that. The transfers must then go from their GPU's one
        NIC to the other's.
        """
        fabric, flat = self.fabric, flatten(transfers, self.fabric.gpus)
        segments = self._segments.spread_over(connections)
        fixed, only_ends = (None, leg == "ends") if isinstance(leg, str) else (leg, False)
        begun = segments.begin(flat, pxn) if fixed is None else segments.begin_at_gates(flat)
        count, leader = _column_count(flat.flows, columns), None
        if traits is not None and is_too_wide(fabric, begun):
            begun, leader = joined_columns(fabric, begun, flat.flows.column, traits)
        entries, _, network = begun.fixed
        if lean:
            own = np.where(fabric.network == SCALE_OUT, np.arange(len(fabric.tail)), -1 - fabric.network)
            entries = [without_twins(entries, marks(own, fabric.capacity), count)]
        hashed, crosses = begun.policy.scheme.hashed, len(begun.lane) > 0 and not only_ends
        if crosses and hashed is None:
            if fixed is not None:
                column = np.repeat(np.arange(count, dtype=np.int32), np.diff(fixed.indptr))
                entries = [MatrixEntries(fixed.indices.astype(np.int32, copy=False), column, fixed.data)]
            begun = begun._replace(fixed=begun.fixed._replace(entries=entries))
            return lambda router: self._routes(router._segments.finish(begun), count)._replace(leader=leader)
        matrix = assemble(entries, len(fabric.tail), count) if fixed is None else fixed
        begun = begun._replace(fixed=begun.fixed._replace(entries=[]))
        if hashed is None or not crosses:
            return lambda _: Routes(matrix, begun.fixed.latency, network, seeded=False)
        paths = hashed(*fabric.subnet(SCALE_OUT).in_core(begun.parts, begun.policy))
        draw = hashed_matrices(matrix, begun.parts.column, paths)

        def routes(router: Router) -> Routes:
            drawn, latency = draw(router._segments.keys_of(begun))
            return Routes(drawn, begun.total_latency(latency), network)

        return routes

    def inside(self, network: int, transfers: RouteRequest, columns: int | None = None) -> Routes:
        """Route between vertices of the scale-up or the host network, such as a GPU and its switch."""
        flows = flatten(transfers, len(self.fabric.part))[0]
        if not self.fabric.subnet(network).joins(flows.src, flows.dst).all():
            raise InputError("Transfers inside a node must have both ends on the network that is named.")
        segment = Segment(network, np.arange(len(flows.src)), flows.src, flows.dst)
        return self._routes(self._segments.along(flows, [segment]), _column_count(flows, columns))._replace(
            seeded=False
        )

    def tree(self, transfers: RouteRequest, columns: int | None = None) -> Routes:
        """Reduction in switches: per column, the union of the paths from members to their root, both ways.

        Switches of one tier hash alike here, so that the paths meet as early as they can.
        """
        flows, nics = flatten(transfers, self.fabric.gpus)[:2]
        scheme = SCHEMES.get("spray" if self.scheme.bundled else "ecmp")
        self._hashed_trees = scheme.seeded
        policy = self._segments.policy._replace(scheme=scheme, salt=keys(self.fabric.part), flows_per_pair=1)
        segments = SegmentRouter(
            self.fabric, policy, self._seed, by_sender=False
        )  # every member hashes as the others do
        each = flows._replace(column=np.arange(len(flows.src), dtype=np.int32))
        routed = segments.between_gpus(FlatRequest(each, nics))
        paths, cables = self._routes(routed, len(each.src)).matrix.tocoo(), len(self.fabric.tail) // 2
        cell, which = np.unique(
            flows.column[paths.col].astype(np.int64) * cables + paths.row // 2, return_inverse=True
        )
        value = np.zeros(len(cell))
        np.maximum.at(value, which, paths.data)
        column, link = (cell // cables).astype(np.int32), (cell % cables * 2).astype(np.int32)
        entries = [MatrixEntries(link, column, value), MatrixEntries(link + 1, column, value)]
        return self._routes(routed._replace(entries=entries), _column_count(flows, columns))

    def all_pairs(self, groups: ArrayLike, pxn: bool = False, connections: int = 1) -> Routes:
        """One column with a byte from every GPU to every other in its row of `groups`.

        `latency` has one entry, the worst, for each network in `network`.
        """
        members = np.atleast_2d(np.asarray(groups))
        gpus = flatten(RouteRequest(members, members), self.fabric.gpus)[0].src
        load, worst = all_pairs_load(
            self._segments.spread_over(connections), gpus.reshape(members.shape), pxn
        )
        links, used = np.flatnonzero(load), np.flatnonzero(worst >= 0)
        return Routes(
            sparse.csc_array((load[links], links, [0, len(links)]), shape=(len(load), 1)), worst[used], used
        )

    def link_bytes(self, carried: Floats, in_place: bool = False) -> Floats:
        """Return per-link values from the matrix, copied to the other links of each bundle."""
        if not self._segments.policy.scheme.bundled:
            return carried
        members, stand_in = self.fabric.subnet(SCALE_OUT).bundled_links
        copied = carried if in_place else carried[: len(self.fabric.tail)].copy()
        copied[members] = carried[stand_in]
        return copied

    def stand_ins(self, links: Ints) -> Ints:
        """Return the links that hold the matrix entries for these links' bundles."""
        stand_in = self._segments.stand_in
        return links if stand_in is None else np.unique(stand_in[links])

    def on_every_link(self, matrix: sparse.csc_array) -> sparse.csc_array:
        """Return the matrix with entries for every link of each bundle, and its rows in order."""
        if (stand_in := self._segments.stand_in) is not None:
            within_limit(int(np.bincount(stand_in)[matrix.indices].sum()))
            matrix = matrix.tocsr()[stand_in].tocsc()
        matrix.sort_indices()
        return matrix

    def _routes(self, routed: RoutedFlows, columns: int) -> Routes:
        return Routes(
            assemble(routed.entries, len(self.fabric.tail), columns), routed.latency, routed.network
        )


def _column_count(flows: VertexFlows, columns: int | None) -> int:
    needed = int(flows.column.max(initial=-1)) + 1
    if columns is not None and columns < needed:
        raise InputError(f"A transfer is in column {needed - 1}, but there are {columns} columns.")
    return needed if columns is None else columns
