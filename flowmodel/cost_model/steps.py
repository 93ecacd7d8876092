"""The cost model's training steps, and the background traffic that they and its transfers run beside."""

import copy
import math
from functools import partial

import numpy as np

from flowmodel.arrays import Floats, Ints
from flowmodel.collectives import CollectiveNetwork
from flowmodel.cost_model.arguments import Keys, Ranks, job_with, one_size, plain_keys, rank_gpus
from flowmodel.cost_model.collectives import CollectiveCosts
from flowmodel.draws.expected import reading_of
from flowmodel.draws.lottery import DrawReading, Lottery, Sample
from flowmodel.draws.steps import ExpectedSteps, step_reading
from flowmodel.errors import InputError
from flowmodel.memo import Memo
from flowmodel.multijob.background import Neighbour, step_beside
from flowmodel.multijob.tenants import Sharing, Tenancy, Tenant
from flowmodel.multijob.workload import contended_run
from flowmodel.operations.workload import operated_outcome
from flowmodel.outcome import Outcome
from flowmodel.scenario import Scenario
from flowmodel.training import AnyJob, Job, Step
from flowmodel.training.peak_memory import fullest_gpu
from flowmodel.training.planner.search import NothingFitsError
from flowmodel.training.transformer import Transformer
from flowmodel.training.workload import job_outcome, laid_out

_KEPT_JOBS = 4096


class Steps:
    """Times training steps on the draws of one network, and remembers the times.

    `keys` replace those of the scenario's job, and `others` are the entries of a background.
    """

    def __init__(self, scenario: Scenario, lottery: Lottery, cache_size: int) -> None:
        self.expected = ExpectedSteps(lottery, times_only=True)
        self.step_model, self.transfers = self.expected.model, CollectiveCosts(lottery.first, cache_size)
        self._scenario, self._network, self._cache_size = scenario, lottery.first, cache_size
        self._times: Memo[tuple[float, int]] = Memo(cache_size, _weight)
        self._jobs: Memo[AnyJob] = Memo(min(cache_size, _KEPT_JOBS))
        around = scenario.operations
        self._slowed = bool(around and (around.dataset or (around.power and around.power.gpu_cap)))

    def on(self, network: CollectiveNetwork) -> "Steps":
        """Return the steps and transfers of one draw."""
        if network is self._network:
            return self
        other = copy.copy(self)
        other._network, other.step_model = network, self.expected.model_on(network)
        other.transfers = CollectiveCosts(network, self._cache_size)
        return other

    def job(self, keys: Keys | None, ranks: Ranks | None) -> tuple[AnyJob, Ints | None]:
        gpus = rank_gpus(self._network.fabric, ranks)
        if keys is None and gpus is None:
            return job_with(self._scenario, None, None), None
        read = partial(job_with, self._scenario, keys, gpus)
        plain = plain_keys(keys)
        return (read() if plain is None else self._jobs.get((plain, gpus is None), read)), gpus

    def seconds(self, keys: Keys | None, ranks: Ranks | None, others: list[Keys]) -> float:
        job, gpus = self.job(keys, ranks)

        def solve() -> tuple[float, int]:
            try:
                chosen = self.expected.chosen(job, keys or (), gpus)
                time_s = self.expected.lottery.sample(
                    lambda network: self.on(network)._reading(chosen, keys, gpus, others), lambda each: each
                ).time_s
            except NothingFitsError:
                time_s = math.inf
            return time_s, 0 if gpus is None else len(gpus)

        given = frozenset(keys or ()), frozenset(job.model_fields_set)  # which a search for a layout heeds
        key = job, None if gpus is None else gpus.tobytes(), given
        return (solve() if others else self._times.get(key, solve))[0]

    def outcome(
        self, keys: Keys | None, ranks: Ranks | None, others: list[Keys]
    ) -> tuple[AnyJob, Sample[Outcome]]:
        job, gpus = self.job(keys, ranks)
        chosen = self.expected.chosen(job, keys or (), gpus)

        def measure(network: CollectiveNetwork) -> Outcome:
            own = self.on(network)
            return own._outcome(chosen, laid_out(own.step_model, chosen, keys or (), gpus), others)

        return job, self.expected.lottery.sample(measure, reading_of)

    def together(self, entries: list[Keys]) -> Floats:
        if not entries or any("op" in entry or entry.get("ranks") is None for entry in entries):
            raise InputError("Give a list of jobs, each with its ranks, such as [{'ranks': range(64)}].")
        steps = [each for each in self.neighbours(entries) if isinstance(each, Step)]
        tenants = []
        for index, entry in enumerate(entries):
            job, _ = self.job({key: value for key, value in entry.items() if key != "ranks"}, entry["ranks"])
            tenants.append(Tenant(str(index), index, job, None, 1.0, 0.0, str(index)))
        tenancy = Tenancy(tuple(tenants), tuple(each.name for each in tenants), Sharing())
        return np.array([each.time_s.mean() for each in contended_run(tenancy, self._network, steps).records])

    def neighbours(self, others: list[Keys], taken: Ints | None = None) -> list[Neighbour]:
        found: list[Neighbour] = []
        for index, entry in enumerate(others):
            keys, name = dict(entry), f"background[{index}]"
            ranks, groups = keys.pop("ranks", None), keys.pop("groups", None) if "op" in keys else None
            if ranks is None and groups is None:
                raise InputError(f"{name} needs ranks, such as 'ranks': range(64, 128).")
            if "op" in keys:
                if "size" not in keys or set(keys) - {"op", "size", "algorithm"}:
                    raise InputError(f"{name} is a collective: give op, size and any algorithm.")
                transfer = self.transfers.collective(keys["op"], ranks, groups, keys.get("algorithm", "auto"))
                found.append(transfer.load(one_size(keys["size"])))
                continue
            job, gpus = self.job(keys, ranks)
            found.append(step := laid_out(self.step_model, job, keys, gpus))
            if taken is not None and len(both := np.intersect1d(taken, step.gpus)):
                raise InputError(f"{name} runs on GPU {both[0]}, which another job has. Move one.")
            taken = step.gpus if taken is None else np.concatenate([taken, step.gpus])
        return found

    def _reading(self, job: AnyJob, keys: Keys | None, gpus: Ints | None, others: list[Keys]) -> DrawReading:
        step = self._fitting(job, keys, gpus)
        if self._slowed:
            return reading_of(self._outcome(job, step, others))
        return step_reading((self.step_model, self._beside(step, others)))

    def _fitting(self, job: AnyJob, keys: Keys | None, gpus: Ints | None) -> Step:
        """Memory is weighed first, which is far quicker than timing. The first draw decides what fits."""
        step_model = self.step_model
        if not isinstance(job, Job) or job.layout is not None:
            return laid_out(step_model, job, keys or (), gpus)
        plan = step_model.plan(job, gpus, self._refuse_unfit if step_model is self.expected.model else None)
        return step_model.evaluate(plan, job.evaluator_used)

    def _refuse_unfit(self, transformer: Transformer) -> None:
        if not fullest_gpu(transformer, self._network.seed).fits:
            raise NothingFitsError("The job does not fit in memory.")

    def _beside(self, step: Step, others: list[Keys]) -> Step:
        return step_beside(step, self.neighbours(others, step.gpus), self._network) if others else step

    def _outcome(self, job: AnyJob, step: Step, others: list[Keys]) -> Outcome:
        if others and self._slowed:
            raise InputError(
                "A step with dataset or power.gpu_cap cannot be timed beside a background. "
                "Remove those from the scenario, or the background."
            )
        if others or self._scenario.operations is None:
            return job_outcome(self.step_model, job, self._beside(step, others))
        return operated_outcome(self.step_model, job, step, self._scenario.operations, self._scenario.prices)


def _weight(entry: tuple[float, int]) -> int:
    return 1 + entry[1] // 256
