"""The default evaluator: the full evaluator's answer, within 1%, by the quickest way that will do.

The quick evaluator gives a lower bound. It is the answer if no two communications that share a link are ever
under way at once in it, or if the step is hardly longer when each meets every rival that it could. Otherwise
the step is simulated.
"""

from collections.abc import Sequence

from flowmodel.collectives import CollectiveNetwork
from flowmodel.simulation.simulator import Simulator
from flowmodel.training.evaluators.executor import StepExecutor
from flowmodel.training.evaluators.full import evaluate_fully, is_reducible, may_move
from flowmodel.training.evaluators.quick import evaluate_quickly
from flowmodel.training.evaluators.reduced import reduced_transfers
from flowmodel.training.evaluators.rivalry import Rivalry
from flowmodel.training.evaluators.transfers import even_exchanges
from flowmodel.training.slowdown import ComputeSlowdown
from flowmodel.training.task_graph import TaskGraph, Timing

TOLERANCE = 0.009  # of a step that is costly to simulate
CLOSE_TOLERANCE = 0.0005  # of any other
LOCKSTEP_DELAY = 0.03  # of a step. On drawn jobs, lockstep misjudges a delay by about a tenth of it at most
COSTLY_ENTRIES = 2_000_000  # that a step puts in the engine


def with_contention(
    graph: TaskGraph, pace: ComputeSlowdown, network: CollectiveNetwork, quick: Timing, bounds: bool = True
) -> Timing:
    """Return the timing of a step whose communications contend. That is `quick` itself if it will do.

    Without `bounds` it is taken only if nothing meets, as is best where two timings are subtracted.
    """
    rivalry = Rivalry(graph, network)
    if not rivalry.meets.any() or (not may_move(rivalry) and rivalry.keep_apart(pace.stages)):
        return quick
    if not any(graph.priority) and network.transport.spec.sharing == "connection":
        work = rivalry.work()
        most_s = quick.time_s * (1 + (TOLERANCE if work.sum() > COSTLY_ENTRIES else CLOSE_TOLERANCE))
        worst = evaluate_quickly(graph, pace.stages, rivalry.worst_s)
        if bounds and worst.time_s <= most_s and rivalry.busiest_link_s <= quick.time_s:
            return quick
        if work.sum() > COSTLY_ENTRIES and is_reducible(network):
            sends = [number for number in graph.sends if work[number] > COSTLY_ENTRIES]
            if timing := _in_lockstep(rivalry, pace, sends, quick):
                return timing._replace(worst_s=rivalry.worst_s, in_lockstep=True)
    return evaluate_fully(graph, pace, network, rivalry)


def _in_lockstep(rivalry: Rivalry, pace: ComputeSlowdown, sends: list[int], quick: Timing) -> Timing | None:
    """Simulate the step with each stage's columns of an exchange as one, held up wherever any of them is.

    That is an answer only if the joined exchanges' meetings add little to the step. It is tried on all the
    exchanges whose pairs send alike, and then on only the pipeline's `sends`.
    """
    graph = rivalry.graph

    def simulate(lockstep: list[int], timers: Sequence[int] = ()) -> Timing:
        transfers = reduced_transfers(rivalry, lockstep, timers)
        return StepExecutor(Simulator(transfers.capacity), graph, pace, transfers).run_step()

    timing = simulate(even_exchanges(graph))
    if rivalry.busiest_link_s <= timing.time_s <= quick.time_s * (1 + LOCKSTEP_DELAY):
        return timing
    if not sends:
        return None
    timing, without = simulate(sends), simulate(sends, timers=sends)
    return timing if abs(timing.time_s - without.time_s) <= LOCKSTEP_DELAY * without.time_s else None
