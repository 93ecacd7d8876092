"""A scenario's workload under its one seed, under as many as `seeds` asks for, or in expectation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flowmodel.collectives import CollectiveNetwork
from flowmodel.draws.expected import expected_outcome, reading_of
from flowmodel.draws.lottery import Lottery, in_turn
from flowmodel.errors import InputError, collected_warnings, warn
from flowmodel.fabric import Fabric
from flowmodel.kernels.threads import stop_if_abandoned
from flowmodel.outcome import Outcome
from flowmodel.scenario import Scenario
from flowmodel.scenario.demand import fitted_design
from flowmodel.scenario.fabric_section import built
from flowmodel.text.progress import Advance


def drawn_outcome(
    scenario: Scenario, lottery: Lottery, advance: Advance
) -> tuple[Outcome, CollectiveNetwork]:
    """Run a scenario's workload, and return its outcome and the network that its tables come from.

    `advance` is called after each draw.
    """
    if scenario.seeds > 1:
        return _over_seeds(scenario, lottery, advance)
    if not scenario.expected:
        return scenario.run_on(lottery.first), lottery.first
    if scenario.workload_kind.has_jobs:
        from flowmodel.draws.steps import with_choices_made  # which needs the training layer

        scenario = with_choices_made(scenario, lottery)

    def counted(network: CollectiveNetwork) -> Outcome:
        outcome = scenario.run_on(network)
        advance()
        return outcome

    sample = lottery.sample(counted, reading_of, refit=_refit(scenario))
    return expected_outcome(sample), sample.typical.network


def _refit(scenario: Scenario) -> Callable[[int], Fabric | None] | None:
    """A fabric that is fitted to random traffic, or to a random placement, changes with the seed."""
    first = fitted_design(scenario)

    def refit(seed: int) -> Fabric | None:
        design = fitted_design(replace(scenario, seed=seed))
        return None if design == first else built(design)

    return None if first is scenario.design else refit


def _over_seeds(scenario: Scenario, lottery: Lottery, advance: Advance) -> tuple[Outcome, CollectiveNetwork]:
    """The median seed's outcome and network, with the spread of all times."""
    seeds, refit = range(scenario.seed, scenario.seed + scenario.seeds), _refit(scenario)

    def run_with(seed: int) -> tuple[Outcome, CollectiveNetwork]:
        try:
            own = lottery.network(seed, refit(seed) if refit else None)
            outcome = scenario.run_on(own)
            if own is not lottery.first:
                own.release()
            return outcome, own
        except InputError as error:
            if seed == scenario.seed:
                raise
            raise type(error)(f"With seed {seed}: {error.message}", error.key, error.place) from None

    unchanging = not (refit or scenario.faults.random or lottery.first.varies)
    quickly = scenario.workload_kind.time_by_seed(scenario.workload, lottery.first) if unchanging else None

    def time_with(seed: int) -> float:
        stop_if_abandoned()
        with collected_warnings():  # only the median run's warnings are given
            time_s = quickly(seed) if quickly else float(run_with(seed)[0].summary["time_s"] or 0.0)
        advance()
        return time_s

    times = np.fromiter(in_turn(time_with, seeds, alone=2), float)  # the first prepares what the others use
    median_seed = seeds[np.argsort(times, kind="stable")[(len(times) - 1) // 2]]
    if times.min() == times.max():
        warn(f"All {len(seeds):,} seeds give the same time.")
    outcome, median = run_with(median_seed)
    spread = {
        "seeds": len(seeds),
        "best_time_s": times.min(),
        "mean_time_s": times.mean(),
        "median_time_s": outcome.summary["time_s"],
        "p99_time_s": np.percentile(times, 99),
        "worst_time_s": times.max(),
        "median_seed": median_seed,
        "worst_seed": seeds[times.argmax()],
    }
    return replace(
        outcome,
        title=f"{outcome.title}: the median of {len(seeds):,} seeds",
        summary={**outcome.summary, **spread},
        headline=(*outcome.headline, "mean_time_s", "p99_time_s", "worst_time_s"),
        tables={**outcome.tables, "seeds": lambda: {"seed": np.array(seeds), "time_s": times}},
    ), median
