"""From a scenario to its result."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from flowmodel.draws.seeds import drawn_outcome
from flowmodel.errors import InputError, collected_warnings, warn
from flowmodel.fabric.arrays import LINKS_WORTH_THREADS
from flowmodel.kernels.threads import begun
from flowmodel.networks import NetworkCache, with_circuits_chosen
from flowmodel.result import Result
from flowmodel.scenario import Scenario, Source, load
from flowmodel.scenario.scenario import NO_WORKLOAD
from flowmodel.text.progress import progress_if_slow

if TYPE_CHECKING:
    from flowmodel.cost_model.model import CostModel


def run(scenario: Source) -> Result:
    """Run a scenario's workload, ignoring any sweep.

    Args:
        scenario: a path, a mapping or a `Scenario`.

    Returns:
        The `Result`.
    """
    result = Runner().run(load(scenario))
    for message in result.warnings:
        warn(message)
    return result


class Runner(NetworkCache):
    """Runs scenarios in turn, and keeps the last fabric and its solved patterns while they still serve."""

    def run(self, scenario: Scenario) -> Result:
        """Run a scenario. Its warnings are left in the result, and are not issued."""
        bar = progress_if_slow("Runs", scenario.seeds if scenario.seeds > 1 else None)
        with scenario.settings.reading(), collected_warnings() as warnings, bar as advance:
            if scenario.workload is None:  # before a fabric is built for nothing
                raise InputError(NO_WORKLOAD)
            scenario = with_circuits_chosen(scenario)
            lottery = self.lottery(scenario)
            bought, technology = self.fabric(scenario), lottery.first.technology.name  # whatever the faults
            bill = begun(
                partial(bought.bill, scenario.prices, technology), len(bought.tail) > LINKS_WORTH_THREADS
            )
            outcome, network = drawn_outcome(replace(scenario, cost_model=_cost_model), lottery, advance)
            outcome = outcome.named()
            outcome = replace(outcome, summary={**outcome.summary, **bill().totals()})
        return Result(scenario, network, outcome, warnings)


def _cost_model(scenario: Scenario, seed: int) -> "CostModel":
    from flowmodel.cost_model.model import CostModel  # which needs the training layer

    return CostModel(replace(scenario, seed=seed, seeds=1, expected=False))
