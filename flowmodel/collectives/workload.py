"""The `collective` workload: one operation, in one group of GPUs or several."""

from collections.abc import Callable

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives import OPS, CollectiveNetwork, CollectiveSpec, Communication, Cost
from flowmodel.collectives.siblings import Groups
from flowmodel.collectives.solver import REDUCTIONS
from flowmodel.collectives.transfers import CollectiveRun
from flowmodel.collectives.uneven import check_matrix
from flowmodel.fabric import SCALE_OUT, Fabric
from flowmodel.outcome import Columns, Outcome
from flowmodel.simulation.bottleneck import transfer_bottleneck
from flowmodel.uncertainty import TimeRange, collective_range
from flowmodel.units import format_size

_PAIRS_A_FLOW = 1024  # the pairs of an all-to-all that cost a draw as much as one flow does
_CHOSEN = ("algorithm", "protocol", "channels")

# The architectures and the hosts' network software of the sweeps that the constants are fitted to.
_MEASURED = ("ampere", "hopper", "blackwell", "cdna3", "verbs", "efa", "cxi", "tcpx")
_MEASURED_ALGORITHMS = ("ring", "tree", "direct", "pxn", "nvls_tree", "none")


def time_range(
    network: CollectiveNetwork, gpus: Ints, op: str, algorithm: str, time_s: float, size: float
) -> TimeRange:
    """Return the range that holds four of five real runs of a collective among those GPUs."""
    fabric, node = network.fabric, network.fabric.node
    spans = bool(np.ptp(fabric.gpu_domain[gpus]))
    measured = (
        node.gpu.architecture in _MEASURED
        and (not spans or network.technology.stack in _MEASURED)
        and (node.scale_up != "none" or node.gpus == 1)
        and (algorithm in _MEASURED_ALGORITHMS or (algorithm == "nvls" and op == "all_reduce" and not spans))
    )
    return collective_range(time_s, size, spans, measured, network.constants)


def _planner(
    spec: CollectiveSpec, fabric: Fabric
) -> tuple[Groups, Floats, Callable[[CollectiveNetwork], Communication]]:
    """The groups, the sizes, and what lays them out on a network."""
    groups = spec.members(fabric.gpus, fabric.node.gpus)
    if spec.matrix is None:
        sizes = np.atleast_1d(np.array(spec.size, float))
        return groups, sizes, lambda on: on.plan_collective(spec.op, groups, spec.method)
    matrix = check_matrix(spec.matrix, 1, len(groups[0]))
    sizes = matrix.sum(axis=2).max(axis=1)  # as for an even one: all that a rank sends
    return groups, sizes, lambda on: on.plan_all_to_all(groups, matrix / (sizes[0] or 1.0), spec.method)


def time_by_seed(spec: CollectiveSpec, network: CollectiveNetwork) -> Callable[[int], float]:
    """Return a quick function from a seed to `time_s`, for a network that does not vary."""
    _, sizes, plan = _planner(spec, network.fabric)
    size, setup = float(sizes.max()), network.fabric.geometry.reconfiguration_s
    return lambda seed: plan(network.reseeded(seed, lean=True)).cost(size).time_s + setup


def run_collective(spec: CollectiveSpec, network: CollectiveNetwork) -> Outcome:
    """Time a collective. With a list of sizes, the summary is for the largest, and `curve` has them all."""
    groups, sizes, plan = _planner(spec, network.fabric)

    size, setup = float(sizes.max()), network.fabric.geometry.reconfiguration_s

    def simulated(size: float, metered: bool = False) -> CollectiveRun:
        return CollectiveRun(lambda on: plan(on).cost(size), network, setup, metered)

    run = simulated(size, metered=True) if network.varies else None
    group_s = run.group_seconds() if run else plan(network).cost(size).seconds
    slowest = np.asarray(groups[int(group_s.argmax())])
    ranks, time = len(slowest), float(group_s.max()) + setup
    usual = network.during(network.prevailing(time))
    cost, factor = plan(usual).cost(size), OPS.get(spec.op)(ranks)
    kept = _delivered_share(spec.op, cost, usual)

    def curve() -> Columns:
        found = plan(usual).curve(sizes)
        seconds, choices = found.seconds + setup, found.choices
        if network.varies:
            seconds = np.array([simulated(each).group_seconds().max() for each in sizes.tolist()]) + setup
        algbw = np.divide(kept * sizes, seconds, out=np.zeros(len(sizes)), where=seconds > 0)
        ranges = [
            time_range(network, slowest, spec.op, choice.algorithm, *point)
            for choice, *point in zip(choices, seconds.tolist(), sizes.tolist(), strict=True)
        ]
        return {
            "size_bytes": sizes,
            "time_s": seconds,
            **({} if network.ideal else dict(zip(TimeRange._fields, np.array(ranges).T, strict=True))),
            "algbw_bytes_per_s": algbw,
            "busbw_bytes_per_s": algbw * factor,
            **{name: [getattr(each, name) for each in choices] for name in _CHOSEN},
        }

    algbw = kept * size / time if time else 0.0
    spread = time_range(network, slowest, spec.op, cost.choice.algorithm, time, size)
    summary = {
        "time_s": time,
        "algbw_bytes_per_s": algbw,
        "busbw_bytes_per_s": algbw * factor,
        **({} if network.ideal else spread._asdict()),
        "op": spec.op,
        "size_bytes": size,
        "ranks": ranks,
        "groups": len(groups),
        **{name: getattr(cost.choice, name) for name in _CHOSEN},
        "connections": cost.choice.connections,
        **({} if network.ideal else {"channel_buffer_bytes": cost.solved.channel_buffer}),
        "approximate": cost.solved.approximate,
        **_verdict(cost, usual, time),
        **({"reconfiguration_s": setup} if setup else {}),
    }
    who = f"{ranks:,} GPUs" if len(groups) == 1 else f"{len(groups):,} groups at once"
    return Outcome(
        f"{spec.op} of {format_size(size)} on {who}",
        summary,
        run.simulator.link_bytes if run else cost.link_bytes,
        headline=("busbw_bytes_per_s", "algorithm"),
        tables={
            "curve": curve,
            "groups": lambda: {"ranks": list(map(len, groups)), "time_s": group_s + setup},
        },
        printed=("curve",) if len(sizes) > 1 else (),
        link_bytes_in=lambda edges: simulated(size, metered=True).simulator.load_over_time(edges),
        events=len(groups) * ranks**2 // _PAIRS_A_FLOW if spec.op == "all_to_all" else 0,
    )


def _delivered_share(op: str, cost: Cost, network: CollectiveNetwork) -> float:
    """Return the share of a collective's bytes that arrive. Only those count as its bandwidth."""
    bound = network.transport.spec.loss_bound * (op in REDUCTIONS)
    return 1 - bound if bound and cost.link_bytes()[network.fabric.network == SCALE_OUT].any() else 1.0


def _verdict(cost: Cost, network: CollectiveNetwork, time_s: float) -> dict[str, float | str]:
    """The summary's keys for a collective, all of whose time is lost to the network."""
    steady_s = min(float(cost.streaming[cost.seconds.argmax()]), cost.time_s) if cost.time_s else 0.0
    bottleneck = transfer_bottleneck(network, cost.link_bytes(), steady_s, cost.time_s - steady_s)
    if steady_s > cost.time_s / 2:
        bottleneck = cost.library_limit or bottleneck
    return {"bottleneck": bottleneck, "lost_to_network_s": time_s}
