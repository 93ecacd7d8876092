"""The transfers that each pipeline stage puts on the fabric."""

from collections.abc import Callable
from functools import cache, partial
from itertools import chain, product

import numpy as np

from flowmodel.arrays import Floats
from flowmodel.collectives import CollectiveNetwork, CollectiveTraffic, Cost
from flowmodel.collectives.calls import UnevenCall
from flowmodel.collectives.cost import PhaseColumns
from flowmodel.collectives.transfers import part_transfers
from flowmodel.simulation.lockstep import Sums, in_lockstep
from flowmodel.simulation.network import Network
from flowmodel.simulation.transfer import Transfer, link_bits, uncontended_transfer
from flowmodel.training.evaluators.rivalry import blocking_streams
from flowmodel.training.task_graph import DIMENSIONS, Exchange, TaskGraph

StageTransfers = list[list[Transfer]]  # by exchange and stage
_LABELS = {stream: name for name, stream in DIMENSIONS.items()}


def stage_transfers(
    graph: TaskGraph,
    network: CollectiveNetwork,
    traffic_of: Callable[[CollectiveNetwork, Cost], CollectiveTraffic] = lambda _, cost: cost.traffic(),
    extra_capacity: Floats | None = None,
    lockstep: bool = False,
) -> StageTransfers:
    """Return the transfer of each exchange on each stage that starts it, labelled with its dimension.

    `traffic_of` may add rows to the matrices, which have `extra_capacity`. In `lockstep`, each stage has one
    column in each phase of the `even_exchanges`, and no bytes can be metered.
    """
    joins, sums = even_exchanges(graph) if lockstep else [], Sums()

    @cache
    def routed(number: int, on: CollectiveNetwork) -> list[Transfer]:
        pattern, size = graph.exchanges[number]
        cost, label = pattern.on(on).cost(size), _LABELS[pattern.stream]
        traffic = traffic_of(on, cost)
        if number in joins:
            traffic = _in_lockstep(traffic, pattern.stages, sums)
        if extra_capacity is None:
            alone_s = pattern.by_stage(cost.seconds)
            return part_transfers(traffic, pattern.stages, on.transport, alone_s, label)
        capacity = np.concatenate([on.capacity, extra_capacity])
        return part_transfers(traffic, pattern.stages, capacity, None, label)

    def route(number: int, stage: int, on: CollectiveNetwork) -> Transfer:
        return routed(number, on)[stage]

    return [
        [
            Transfer.following(partial(route, number, stage), network) if count else Transfer(0.0)
            for stage, count in enumerate(counts)
        ]
        for number, counts in enumerate(graph.exchange_counts().tolist())
    ]


def even_exchanges(graph: TaskGraph) -> list[int]:
    """Return the exchanges whose pairs send alike, and which may therefore be taken in lockstep."""
    return [at for at, each in enumerate(graph.exchanges) if not isinstance(each.pattern.call, UnevenCall)]


def _in_lockstep(traffic: CollectiveTraffic, stages: int, sums: Sums) -> CollectiveTraffic:
    groups, each = len(traffic.delay_s) // stages, np.arange(stages)
    phases = (
        PhaseColumns(*in_lockstep(phase, phase.group // groups, stages, sums), each, phase.link_bytes)
        for phase in traffic.phases
    )
    return CollectiveTraffic(traffic.delay_s.reshape(stages, -1).max(axis=1), tuple(phases))


def timers(seconds: Floats) -> StageTransfers:
    """Return transfers that use no link, and take those seconds by exchange and stage."""
    timer = cache(Transfer)
    return [[timer(each) for each in row] for row in seconds.tolist()]


def timers_where_private(
    graph: TaskGraph, transfers: StageTransfers, lasting: Network, shared: int = 0
) -> StageTransfers:
    """Put a timer in place of each transfer that has the same links and time whatever else is under way.

    `shared` has a bit for each link that other traffic than the job's own may use.
    """
    private, blocking = [[True] * len(row) for row in transfers], blocking_streams(graph)
    for epoch in lasting.epochs if lasting.links_vary else lasting.epochs[:1]:
        network = lasting.during(epoch)
        table = [[each.if_routable(network) for each in row] for row in transfers]
        lanes: dict[tuple[int, int], int] = {}  # the links of exchanges that follow one another
        for exchange, row in zip(graph.exchanges, table, strict=True):
            for stage, each in enumerate(row):
                lane = -1 if blocking[exchange.pattern.stream] else exchange.pattern.stream, stage
                lanes[lane] = lanes.get(lane, 0) | each.links
        seen, contested = 0, shared | link_bits(network.router.stand_ins(epoch.blocked))
        for links in lanes.values():
            seen, contested = seen | links, contested | (seen & links)
        for flags, row, usual in zip(private, table, transfers, strict=True):
            for stage, each in enumerate(row):
                same = each.alone_s == usual[stage].alone_s and each.links == usual[stage].links
                flags[stage] &= same and not each.links & contested
    return [
        [Transfer(each.alone_s) if alone else each for each, alone in zip(row, flags, strict=True)]
        for row, flags in zip(transfers, private, strict=True)
    ]


def sent_transfers(
    graph: TaskGraph, transfers: StageTransfers, steps: float = 1
) -> list[tuple[Transfer, float]]:
    """Return each transfer, and how often so many steps send it."""
    return list(
        zip(chain.from_iterable(transfers), (steps * graph.exchange_counts()).ravel().tolist(), strict=True)
    )


def engine_entries(graph: TaskGraph, transfers: StageTransfers) -> float:
    """Return the entries of the exchanges that a step starts, with every column apart, but for timers."""
    total = 0.0
    for exchange, row, counts in zip(graph.exchanges, transfers, graph.exchange_counts(), strict=True):
        if starts := counts @ [bool(each.phases) for each in row]:
            entries = sum(phase.entries for phase in exchange.cost().solved.solution.stages)
            total += starts * entries / exchange.pattern.stages
    return total


def links_of(transfers: StageTransfers, network: Network) -> int:
    """Return a bit for each link that any of the transfers uses, in any epoch."""
    links = 0
    for variant, transfer in product(network.variants(), chain.from_iterable(transfers)):
        links |= transfer.if_routable(variant).links
    return links


def uncontended_transfers(graph: TaskGraph) -> StageTransfers:
    """Return the same as the quick evaluator has them: each takes its time alone, whatever else runs."""

    def link_bytes(exchange: Exchange, stage: int, share: Floats) -> Floats:
        cost, stages = exchange.cost(), exchange.pattern.stages
        return cost.link_bytes(np.repeat(share * (np.arange(stages) == stage), len(cost.seconds) // stages))

    return [
        [uncontended_transfer(each, partial(link_bytes, exchange, stage)) for stage, each in enumerate(row)]
        for exchange, row in zip(graph.exchanges, graph.durations().tolist(), strict=True)
    ]
