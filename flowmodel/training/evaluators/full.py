"""The full evaluator: the task graph runs in the simulator, where communications that overlap contend."""

import numpy as np

from flowmodel.collectives import CollectiveNetwork
from flowmodel.simulation.parking import ParkedTransfers
from flowmodel.simulation.rerouting import may_reroute, needs_rerouting, scale_out_links
from flowmodel.simulation.simulator import Simulator
from flowmodel.training.evaluators.executor import StepExecutor
from flowmodel.training.evaluators.reduced import reduced_transfers
from flowmodel.training.evaluators.rivalry import Rivalry
from flowmodel.training.evaluators.transfers import (
    StageTransfers,
    sent_transfers,
    stage_transfers,
    timers,
    timers_where_private,
    uncontended_transfers,
)
from flowmodel.training.slowdown import ComputeSlowdown
from flowmodel.training.task_graph import Span, TaskGraph, Timing


def is_reducible(network: CollectiveNetwork) -> bool:
    """Tell whether the network is only its capacities to a simulator, so that links may be left out."""
    return network.transport.spec.sharing == "connection" and not network.links_vary


def may_move(rivalry: Rivalry) -> bool:
    """Tell whether load-aware routing may move the step's communications as they come and go."""
    sendings = float(np.sum(rivalry.counts * rivalry.meets))
    return sendings > 0 and may_reroute(rivalry.network, sendings)


def evaluate_fully(
    graph: TaskGraph, pace: ComputeSlowdown, network: CollectiveNetwork, rivalry: Rivalry | None = None
) -> Timing:
    """Time a step that has the network to itself. Its `rivalry` is worked out unless it is given."""
    rivalry = rivalry or Rivalry(graph, network)
    executor = _executor(graph, pace, network, rivalry)
    return executor.run_step()._replace(rerouted=executor.simulator.reroutes, worst_s=rivalry.worst_s)


def step_spans(
    graph: TaskGraph, pace: ComputeSlowdown, network: CollectiveNetwork, simulated: bool
) -> list[Span]:
    """Return every task of a step as it runs: under the full evaluator if `simulated`, else the quick."""
    if simulated:
        executor = _executor(graph, pace, network, Rivalry(graph, network), traced=True)
    else:
        executor = StepExecutor(Simulator(network), graph, pace, timers(graph.durations()), traced=True)
    executor.run_step()
    return executor.spans()


def metered_step(
    graph: TaskGraph, pace: ComputeSlowdown, network: CollectiveNetwork, contended: bool
) -> Simulator:
    """Return a simulator in which that step has just begun, and which counts its bytes on each link."""
    reroutes = contended and _rerouted(graph, network, Rivalry(graph, network)) is not None
    simulator = Simulator(network, metered=True, reroutes=reroutes)
    transfers = stage_transfers(graph, network) if contended else uncontended_transfers(graph)
    StepExecutor(simulator, graph, pace, transfers).step()
    return simulator


def _rerouted(graph: TaskGraph, network: CollectiveNetwork, rivalry: Rivalry) -> StageTransfers | None:
    """Return the step's transfers if load-aware routing moves them when they meet."""
    if not may_move(rivalry):
        return None
    transfers = timers_where_private(
        graph, stage_transfers(graph, network), network, scale_out_links(network)
    )
    return transfers if needs_rerouting(network, sent_transfers(graph, transfers)) else None


def _executor(
    graph: TaskGraph,
    pace: ComputeSlowdown,
    network: CollectiveNetwork,
    rivalry: Rivalry,
    traced: bool = False,
) -> StepExecutor:
    transfers: StageTransfers | ParkedTransfers | None
    epochs = network.epochs if network.varies else ()
    if (transfers := _rerouted(graph, network, rivalry)) is not None:
        simulator = Simulator(network, reroutes=True)
    elif is_reducible(network) and rivalry.meets.any():
        transfers = reduced_transfers(rivalry)
        simulator = Simulator(transfers.capacity, epochs=epochs)
    elif is_reducible(network):
        transfers, simulator = timers(rivalry.alone_s), Simulator(np.zeros(0), epochs=epochs)
    else:
        transfers = timers_where_private(graph, stage_transfers(graph, network), network)
        simulator = Simulator(network)
    return StepExecutor(simulator, graph, pace, transfers, traced=traced)
