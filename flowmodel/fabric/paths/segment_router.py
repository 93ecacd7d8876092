"""Routing each segment of a transfer through its network, and adding up the links and latencies."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowmodel.arrays import Floats, Ints, spans, taken
from flowmodel.fabric.arrays import SCALE_OUT, FabricArrays
from flowmodel.fabric.paths.routes import FlatRequest
from flowmodel.fabric.paths.segments import Segment, are_near, distant_segments, nearby_segments, same_rail
from flowmodel.kernels.dtypes import I64
from flowmodel.kernels.traffic import MatrixEntries, VertexFlows
from flowmodel.routing.hashing import keys
from flowmodel.routing.schemes.weighted import WEIGHTED
from flowmodel.routing.subnet import RoutingPolicy

_SENDER, _RECEIVER, _CHANNEL, _LANE = range(4)  # what a key is drawn for


class RoutedFlows(NamedTuple):
    """The matrix entries of some flows, with each flow's latency and the outermost network it uses."""

    entries: list[MatrixEntries]
    latency: Floats  # per flow
    network: Ints


class PartialRoutes(NamedTuple):
    """Transfers that are routed but for their way through the scale-out core, which alone needs a seed.

    A transfer is cut into parts, one for each lane. The arrays are for the parts that cross the core.
    """

    fixed: RoutedFlows
    parts: VertexFlows  # between NICs, with the channel as the key
    gpus: tuple[Ints, Ints]
    lane: Ints
    transfer: Ints
    latency: Floats  # so far
    policy: RoutingPolicy

    def total_latency(self, in_core: Floats) -> Floats:
        """Return each transfer's latency, given that of its parts in the core."""
        latency = self.fixed.latency.copy()
        np.maximum.at(latency, self.transfer, self.latency + in_core)
        return latency


class SegmentRouter:
    """Routes segments: by `policy` in the scale-out network, and spread by capacity inside nodes.

    A flow's key for hashing is the sum of one for its sender, receiver, channel and lane. A lane is the
    part of a transfer that goes through one of a GPU's several NICs.
    """

    def __init__(
        self, arrays: FabricArrays, policy: RoutingPolicy, seed: int, by_sender: bool = True
    ) -> None:
        self.arrays, self.policy, self._seed, self._by_sender = arrays, policy, seed, by_sender
        self.lanes = arrays.gpu_nics.shape[1]

    def sender_key(self, gpus: Ints) -> Ints:
        return keys(gpus, self._seed, _SENDER)

    def receiver_key(self, gpus: Ints, channel: Ints, lane: Ints) -> Ints:
        """Return the rest of a flow's key, beside its sender's."""
        channels = keys(np.arange(channel.max(initial=0) + 1), self._seed, _CHANNEL)
        lanes = keys(np.arange(self.lanes), self._seed, _LANE)
        return keys(gpus, self._seed, _RECEIVER) + channels[channel] + lanes[lane]

    def spread_over(self, connections: int) -> "SegmentRouter":
        """Return this router for transfers of so many connections, which a GPU's NICs divide among them."""
        each = connections // self.lanes
        if each <= 1:
            return self
        other = copy.copy(self)
        other.policy = self.policy._replace(flows_per_pair=self.policy.flows_per_pair * each)
        return other

    @cached_property
    def stand_in(self) -> Ints | None:
        """For each link, the one that has its entries. None if every link has its own."""
        bundled = self.policy.scheme.bundled
        return self.arrays.subnet(SCALE_OUT).stand_ins(len(self.arrays.tail)) if bundled else None

    def between_gpus(self, flat: FlatRequest, pxn: bool = False) -> RoutedFlows:
        return self.finish(self.begin(flat, pxn))

    def begin(self, flat: FlatRequest, pxn: bool) -> PartialRoutes:
        """Route all that needs no seed, which is everything outside the scale-out network's core."""
        arrays, (flows, nics) = self.arrays, flat[:2]
        near, policy = (
            are_near(arrays, flows.src, flows.dst),
            self.policy._replace(size=flat.size, start=flat.start),
        )
        close, far = np.flatnonzero(near & (flows.src != flows.dst)), np.flatnonzero(~near)
        routed = self.along(flows, nearby_segments(arrays, close, flows.src[close], flows.dst[close]))
        if not len(far):
            return PartialRoutes(routed, taken(flows, far), (far, far), far, far, np.zeros(0), policy)
        routed.network[far] = SCALE_OUT
        transfer, lane, parts, (out, into) = self._in_lanes(flows, nics, far)
        into = np.where(into < 0, arrays.gpu_nics[parts.dst, lane], into)
        own = same_rail(arrays, parts.src, into) if pxn else arrays.gpu_nics[parts.src, lane]
        ends = np.where(out < 0, own, out), into
        between_nics, *segments = distant_segments(arrays, np.arange(len(lane)), (parts.src, parts.dst), ends)
        entries, latency, _ = self.along(parts, segments)
        which, some = _on_segment(parts, between_nics)
        stubs, crossing = arrays.subnet(SCALE_OUT).to_gates(some, policy)
        latency[which] += stubs.latency
        np.maximum.at(routed.latency, transfer, latency)
        fixed = routed._replace(entries=routed.entries + entries + stubs.entries)
        part = crossing if isinstance(which, slice) else which[crossing]
        gpus = parts.src[part], parts.dst[part]
        return PartialRoutes(
            fixed, taken(some, crossing), gpus, lane[part], transfer[part], latency[part], policy
        )

    def begin_at_gates(self, flat: FlatRequest) -> PartialRoutes:
        """As `begin`, with no entries or latency, for transfers that go by their GPUs' one NIC each."""
        flows, subnet = flat.flows, self.arrays.subnet(SCALE_OUT)
        nic = self.arrays.gpu_nics[:, 0].astype(np.int32, copy=False)
        between_nics, count = flows._replace(src=nic.take(flows.src), dst=nic.take(flows.dst)), len(flows.src)
        crossing = subnet.crossing(between_nics)
        fixed, some = (
            RoutedFlows([], np.zeros(count), np.full(count, SCALE_OUT, np.int8)),
            _all_or(crossing, count),
        )
        gpus, lane = (flows.src[some], flows.dst[some]), np.zeros(len(crossing), np.int64)
        return PartialRoutes(
            fixed, taken(between_nics, some), gpus, lane, crossing, np.zeros(len(lane)), self.policy
        )

    def _in_lanes(
        self, flows: VertexFlows, nics: tuple[Ints, Ints], far: Ints
    ) -> tuple[Ints, Ints, VertexFlows, tuple[Ints, Ints]]:
        """Cut far transfers into parts. Returns their transfers and lanes, the parts, and their NICs."""
        if self.lanes == 1:
            some = _all_or(far, len(flows.src))
            return far, np.zeros(len(far), np.int64), taken(flows, some), (nics[0][some], nics[1][some])
        lanes = np.where((nics[0][far] < 0) | (nics[1][far] < 0), self.lanes, 1)
        which, lane = np.repeat(far, lanes), spans(np.zeros_like(lanes), lanes)
        parts = taken(flows, which)
        return (
            which,
            lane,
            parts._replace(share=parts.share / np.repeat(lanes, lanes)),
            (nics[0][which], nics[1][which]),
        )

    def keys_of(self, partial: PartialRoutes) -> I64:
        """Return the keys by which this router's seed hashes the parts that cross the core."""
        key = self.receiver_key(partial.gpus[1], partial.parts.key, partial.lane)
        return np.asarray(key + self.sender_key(partial.gpus[0]) if self._by_sender else key, np.int64)

    def finish(self, partial: PartialRoutes) -> RoutedFlows:
        """Complete the routes by taking them through the scale-out network's core."""
        fixed, policy = partial.fixed, partial.policy
        if not len(partial.lane):
            return fixed
        parts = partial.parts if policy.scheme.bundled else partial.parts._replace(key=self.keys_of(partial))
        paths = policy.scheme.route(*self.arrays.subnet(SCALE_OUT).in_core(parts, policy))
        return RoutedFlows(fixed.entries + paths.entries, partial.total_latency(paths.latency), fixed.network)

    def along(self, flows: VertexFlows, segments: Iterable[Segment]) -> RoutedFlows:
        """Route the segments, each with the share, column and key of the flow that it belongs to."""
        entries: list[MatrixEntries] = []
        latency, network = np.zeros(len(flows.src)), np.zeros(len(flows.src), np.int8)
        for segment in segments:
            if not len(segment.which):
                continue
            which, some = _on_segment(flows, segment)
            if len(some.src):
                paths = self.arrays.subnet(segment.network).route(
                    some, _policy_in(segment.network, self.policy)
                )
                entries += (
                    map(self._on_stand_ins, paths.entries) if segment.network is None else paths.entries
                )
                latency[which] += paths.latency
                network[which] = np.maximum(
                    network[which], SCALE_OUT if segment.network is None else segment.network
                )
        return RoutedFlows(entries, latency, network)

    def _on_stand_ins(self, entries: MatrixEntries) -> MatrixEntries:
        """A sprayed detour loads a bundle's links equally too, so its stand-in's entries say it all."""
        if self.stand_in is None:
            return entries
        kept = self.stand_in[entries.link] == entries.link
        return taken(entries, kept)


def _all_or(which: Ints, count: int) -> Ints | slice:
    """A slice, which copies nothing, in place of a rising list that names every item."""
    return slice(None) if len(which) == count else which


def _on_segment(flows: VertexFlows, segment: Segment) -> tuple[Ints | slice, VertexFlows]:
    """The flows that move on a segment: their numbers, and themselves with its ends."""
    moving = segment.src != segment.dst
    listed, src, dst = segment[1:] if moving.all() else (array[moving] for array in segment[1:])
    which = _all_or(listed, len(flows.src))
    ends = src.astype(np.int32, copy=False), dst.astype(np.int32, copy=False)
    return which, VertexFlows(*ends, flows.share[which], flows.column[which], flows.key[which])


def _policy_in(network: int | None, policy: RoutingPolicy) -> RoutingPolicy:
    """A detour through several networks is spread by capacity, as traffic inside nodes is."""
    return policy if network == SCALE_OUT else policy._replace(scheme=WEIGHTED._replace(bundled=False))
