"""Equal-cost multipath: each connection keeps one shortest path, picked hop by hop with a salted hash.

Under `wcmp` a next hop is as likely as the capacity that lies behind it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.errors import InputError
from flowmodel.kernels.dtypes import I32, I64
from flowmodel.kernels.ecmp import HashedFlows, Tally, hash_exchange, hash_flows, new_table
from flowmodel.kernels.nexthop import NextHops, new_search
from flowmodel.kernels.scratch import per_thread
from flowmodel.kernels.threads import ordered_map, stop_if_abandoned
from flowmodel.kernels.traffic import AllPairsRuns, MatrixEntries, VertexFlows
from flowmodel.routing.batches import in_tasks, load_runs, within_limit
from flowmodel.routing.graph import hops_of
from flowmodel.routing.scheme import AllPairs, Context, HashedPaths, LinkLoad, Paths, Scheme
from flowmodel.routing.schemes.weighted import steering_for

_HASHED_IN_ONE = 4  # connections that take as long to hash as a flow does to spray
MAX_HASHED_PAIRS = 2**38  # of one all-to-all, times their connections


def _hashed(weighted: bool, context: Context, flows: VertexFlows) -> HashedPaths:
    graph, pairs, (src, dst) = context.graph, context.flows_per_pair, flows[:2]
    length = hops_of(graph, src, dst) * np.int64(pairs)
    within_limit(int(length.sum()))

    def walker(key: I64, slot: I64, latency: Floats) -> Callable[[I64, I32], None]:
        keyed, search = HashedFlows(src, dst, key, slot), per_thread(partial(new_search, graph))
        steering = steering_for(graph) if weighted else lambda: None
        table = per_thread(partial(new_table, graph, pairs))

        def task(link: I32, chosen: I64) -> None:
            stop_if_abandoned()
            hash_flows(graph, search(), steering(), keyed, chosen, table(), latency, link)

        def walk(order: I64, link: I32) -> None:
            for _ in ordered_map(partial(task, link), in_tasks(order, -(-pairs // _HASHED_IN_ONE))):
                pass

        return walk

    return HashedPaths(length, flows.share / pairs, graph.turn[dst], walker)


def _route(weighted: bool, context: Context, flows: VertexFlows) -> Paths:
    length, value, turn, walker = _hashed(weighted, context, flows)
    link, latency = np.empty(length.sum(), np.int32), np.empty(len(length))
    walker(flows.key, np.cumsum(length) - length, latency)(np.argsort(turn, kind="stable"), link)
    return Paths([MatrixEntries(link, np.repeat(flows.column, length), np.repeat(value, length))], latency)


def _exchange(weighted: bool, context: Context, exchange: AllPairs) -> LinkLoad:
    graph, pairs = context.graph, context.flows_per_pair
    senders, receivers, runs = exchange[:3]
    width, steering = (
        runs.end_receiver - runs.first_receiver,
        steering_for(graph) if weighted else lambda: None,
    )
    steps = (runs.end_sender - runs.first_sender) * width * pairs
    if steps.sum() > MAX_HASHED_PAIRS:
        raise InputError(
            f"The all-to-all has {steps.sum():,} connections to hash, and the limit is {MAX_HASHED_PAIRS:,}. "
            "Use smaller groups, or spray, which so many hashes come close to.",
            "network.routing",
        )

    def fill(search: NextHops, some: AllPairsRuns, carried: Floats) -> float:
        tally = Tally(
            taken=np.empty(len(graph.head), np.int64),
            onward=np.empty(len(graph.head), np.int32),
            settled=np.ones(len(graph.slot), np.int32),
            picks=np.empty(width.max(), np.int32),
            at_home=exchange.home_counts(),
        )
        return hash_exchange(graph, search, steering(), (senders, receivers), some, pairs, tally, carried)

    return load_runs(graph, runs, steps, fill)


ECMP, WCMP = (
    Scheme(partial(_route, weighted), partial(_exchange, weighted), hashed=partial(_hashed, weighted))
    for weighted in (False, True)
)
