"""Several clients on one simulator, against times worked by hand. One link carries 10 bytes a second."""

import math
import random
from functools import partial

import numpy as np
import pytest
from scipy.sparse import csc_array
from training import toys

from flowmodel.kernels.schedule import TP
from flowmodel.simulation import programs
from flowmodel.simulation.active import ColumnWatch, carried_over
from flowmodel.simulation.simulator import Simulator
from flowmodel.simulation.transfer import Transfer, columns_transfer, link_bits, link_numbers
from flowmodel.training import parse_job
from flowmodel.training.evaluators.executor import StepExecutor
from flowmodel.training.evaluators.transfers import stage_transfers
from flowmodel.training.step import StepModel

pytestmark = pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")

CAPACITY = np.array([10.0, 10.0])


def flow(size, link=0):
    return columns_transfer(csc_array(np.eye(2)[:, [link]]), CAPACITY, size)


def ends(simulator, *sends):
    found = {}
    for name, (start_s, load, keys) in enumerate(sends):

        def send(name=name, load=load, keys=keys):
            simulator.send(load, lambda: found.setdefault(name, simulator.now), **keys)

        simulator.at(start_s, send)
    simulator.run()
    return [found.get(name, math.inf) for name in range(len(sends))]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ((1, flow(10, link=1), {}), [3, 2]),
        ((1, flow(10), {}), [4, 3]),
        ((1, flow(10), {"weight": 4}), [4, 2.25]),
        ((1, flow(10), {"priority": 1}), [4, 2]),
        ((1, flow(math.inf), {}), [5, math.inf]),
    ],
)
def test_a_second_flow(second, expected):
    assert ends(Simulator(CAPACITY), (0, flow(30), {}), second) == pytest.approx(expected, rel=1e-5)


def test_a_transfer_can_be_weighted_and_cancelled():
    simulator, ended = Simulator(CAPACITY), []
    endless = simulator.send(flow(math.inf))
    active = simulator.send(flow(100), lambda: ended.append(simulator.now))
    simulator.run(until=2)
    simulator.set_weight(active, 4)
    simulator.run(until=7)
    assert simulator.progress(active) == pytest.approx(0.5)
    simulator.cancel(endless)
    simulator.run()
    assert ended == pytest.approx([12])


def test_groups_keep_their_share_when_new_routes_have_other_columns():
    """Group 0 has 1 s of its 4 left, and group 1 all. The new phases take 2 and 2 s, and 1 and 3 s."""

    def transfer(*phases):
        made = [flow(1).phases[0]._replace(alone_s=np.array(s), group=np.array(g)) for s, g in phases]
        return Transfer(0.0, tuple(made))

    old, new = transfer(([4.0, 2, 3], [0, 0, 1])), transfer(([2.0, 1], [0, 1]), ([2.0, 3], [0, 1]))
    assert np.array(carried_over([np.array([0.25, 0, 1])], old, new)).tolist() == [[0, 1], [0.5, 1]]


def test_links_as_bits():
    assert link_numbers(link_bits(np.array([70, 3, 8])) & link_bits(np.array([8, 70, 900]))).tolist() == [
        8,
        70,
    ]


def executor(simulator, model, job, gpus=None, **keys):
    plan = model.plan(job, gpus)
    return StepExecutor(
        simulator, plan.graph, plan.paces[0], stage_transfers(plan.graph, model.network), **keys
    )


HALF_BUSY = {"phases": [{"op": "all_gather", "size": "400MB"}, {"compute": "30ms"}]}  # 30 ms each


@pytest.mark.parametrize(("shift_s", "step_s"), [(0, 0.09), (0.03, 0.06)])
def test_two_jobs_slow_each_other_only_in_phase(shift_s, step_s):
    model = StepModel(toys.star(4))
    simulator = Simulator(model.network)
    first, second = (executor(simulator, model, parse_job(HALF_BUSY)) for _ in range(2))
    first.repeat(4)
    simulator.at(shift_s, lambda: second.repeat(4))
    simulator.run()
    assert [each.time_s for each in first.timings + second.timings] == pytest.approx([step_s] * 8)


def test_a_gate_holds_back_each_step():
    model = StepModel(toys.star(4))
    simulator = Simulator(model.network)
    job = executor(simulator, model, parse_job(HALF_BUSY))
    job.repeat(3, gate=lambda go: simulator.after(1.0, go))
    simulator.run()
    assert job.starts_s == pytest.approx([1, 2.06, 3.12])


def test_traffic_goes_on_with_what_it_has_left():
    down, slow = {"nic": 0, "at_s": 0.01, "until_s": 0.05}, {"nic": 1, "at_s": 0.05, "rate": "5GB/s"}
    step = StepModel(toys.with_faults(toys.star(4), down, slow)).time(parse_job(HALF_BUSY))
    # A third is sent, nothing moves until 50 ms, and the rest takes 40 ms at half the rate.
    assert step.timing.time_s == pytest.approx(0.05 + 0.04 + 0.03)


def test_a_gpu_that_is_slow_for_a_while():
    fault = {"gpu": 1, "speed": 0.25, "at_s": 0.04, "until_s": 0.06}
    step = StepModel(toys.with_faults(toys.star(4), fault)).time(parse_job(HALF_BUSY))
    assert step.timing.time_s == pytest.approx(0.06 + 0.015)


def test_a_higher_class_of_traffic_goes_first():
    phases = [
        {"op": "all_gather", "size": "400MB", "background": True},
        {"op": "all_gather", "size": "40MB", "dimension": "tp"},
        {"compute": "1s"},
    ]
    step = StepModel(toys.star(4)).time(parse_job({"phases": phases, "priority": {"tp": 1}}))
    assert step.timing.time_s == pytest.approx(1.003, rel=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_parked_transfers_take_as_long_as_those_sent_from_python(seed):
    pick = random.Random(seed)
    layouts = [
        {"tp": pick.choice([2, 4]), "pp": pick.choice([1, 2]), "zero_stage": pick.choice([0, 1])}
        for _ in range(2)
    ]
    slow = {"gpu": 0, "speed": 0.6, "at_s": pick.uniform(0.05, 0.2)}
    model = StepModel(toys.with_faults(toys.cluster(4, 2, 4), slow))

    def play(metered):  # a meter must see each transfer, until they are many
        simulator = Simulator(model.network, metered=metered)
        simulator._may_park = False
        executors = [
            executor(simulator, model, toys.job(**keys), np.arange(first, 32, 2))
            for first, keys in enumerate(layouts)
        ]
        for each in executors:
            each.repeat(3)
        simulator.run()
        return np.concatenate([timing.spent for each in executors for timing in each.timings])

    assert play(False) == pytest.approx(play(True), rel=1e-6, abs=1e-9)


def test_a_flow_that_starts_as_another_ends_does_not_wait_for_the_next_timer():
    simulator, late = Simulator(CAPACITY), ColumnWatch(lambda *_: None, start=np.array([1.0]))
    assert not simulator.programs.stalled  # from now on, the compiled loop moves the clock
    assert ends(simulator, (0, flow(10), {}), (0, flow(10), {"watch": late}), (5, flow(10), {})) == [1, 2, 6]


@pytest.mark.parametrize(("seed", "count"), [*((seed, 3) for seed in range(6)), (6, 40), (7, 150)])
def test_lone_transfers_and_replayed_passes_change_no_time(seed, count):
    """Uneven columns run alone until the other job or plain traffic comes, with the same bytes left."""
    rng, capacity = np.random.default_rng(seed), np.full(12, 1e9)
    model = StepModel(toys.cluster(2, 1, 2))
    plans = [model.plan(toys.job(tp=2, pp=2, global_batch=24), np.arange(first, 16, 2)) for first in (0, 1)]

    def uneven():
        paths = csc_array(np.eye(12)[:, rng.integers(0, 12, (2, count))].sum(axis=1))
        return columns_transfer(paths, capacity, rng.uniform(3e5, 12e6, count) / count**0.5, delay_s=1e-5)

    tables = [
        [
            [Transfer(1e-4) if each.pattern.stream == TP else uneven() for _ in range(2)]
            for each in plan.graph.exchanges
        ]
        for plan in plans
    ]
    others = [(rng.uniform(0, 0.05), uneven()) for _ in range(4)]

    def play(plainly):  # a traced pass is not replayed
        simulator, found = Simulator(capacity), []
        simulator._parks = simulator._may_park = not plainly
        jobs = [
            StepExecutor(simulator, plan.graph, plan.paces[0], table, traced=plainly)
            for plan, table in zip(plans, tables, strict=True)
        ]
        for each in jobs:
            each.repeat(2)
        for start_s, other in others:
            simulator.at(start_s, partial(simulator.send, other, lambda: found.append(simulator.now)))
        simulator.run()
        return np.concatenate([found, *(timing.spent.ravel() for each in jobs for timing in each.timings)])

    assert play(False) == pytest.approx(play(True), rel=1e-6, abs=1e-12)


def test_jobs_whose_events_coincide_take_as_long_as_from_python():
    """All times are whole seconds, so transfers often start just as others end."""
    model = StepModel(toys.star(4))
    phases = ([{"op": "all_gather", "size": "1MB"}, {"compute": seconds}] for seconds in (1, 2, 40))
    plans = [model.plan(parse_job({"phases": each}), np.arange(2)) for each in phases]

    def play(seed, plainly):
        rng, simulator = np.random.default_rng(seed), Simulator(CAPACITY)
        simulator._parks = simulator._may_park = not plainly
        jobs = []
        for plan in (plans[at] for at in rng.integers(3, size=3)):
            paths, sizes = csc_array(np.eye(2)[:, rng.integers(2, size=2)]), 10 * rng.integers(1, 4, 2)
            transfer = columns_transfer(paths, CAPACITY, sizes, delay_s=float(rng.integers(2)))
            jobs.append(StepExecutor(simulator, plan.graph, plan.paces[0], [[transfer]], traced=plainly))
            jobs[-1].steps(int(rng.choice([2, 12])))
        simulator.run()
        return [end_s for each in jobs for end_s in each.ends_s]

    for seed in range(30):
        assert play(seed, False) == pytest.approx(play(seed, True), rel=1e-7), seed


@pytest.mark.parametrize("seed", range(6))
def test_parking_between_faults_changes_no_time_and_no_byte(seed, monkeypatch):
    pick = random.Random(seed)
    times = sorted(pick.uniform(0.0, 0.3) for _ in range(4))
    faults = [
        {"nic": 1, "at_s": times[0], "until_s": times[2]},
        {"nic": 8, "rate": "2Gb/s", "at_s": times[1], "until_s": times[3]},
    ]
    model = StepModel(toys.with_faults(toys.cluster(4, 2, 4), *faults))
    jobs = [toys.job(tp=2, pp=pick.choice([1, 2]), zero_stage=pick.choice([1, 3])) for _ in range(2)]

    def play(worth_parking):
        monkeypatch.setattr(programs, "WORTH_PARKING", worth_parking)
        simulator = Simulator(model.network, metered=True)
        executors = [executor(simulator, model, job, np.arange(at, 32, 2)) for at, job in enumerate(jobs)]
        for each in executors:
            each.steps(3)
        loads = list(simulator.load_over_time(np.array([0.0, 0.07, 0.2])))
        simulator.run()
        return executors[0].ends_s + executors[1].ends_s, np.concatenate([*loads, simulator.link_bytes()])

    (ends_s, carried), (plain_ends_s, plain_carried) = play(0), play(math.inf)
    assert ends_s == pytest.approx(plain_ends_s, rel=1e-7)
    np.testing.assert_allclose(carried, plain_carried, rtol=1e-5, atol=10)


def test_steps_beside_a_neighbours_outage_are_skipped_and_their_bytes_counted(monkeypatch):
    """A gather of 4 MB puts 2 MB on a NIC, in 0.2 ms. The other job waits 100 s for its NIC."""
    model, sent = StepModel(toys.with_faults(toys.star(4), {"nic": 3, "at_s": 1e-4, "until_s": 100})), []
    job = parse_job({"phases": [{"op": "all_gather", "size": "4MB"}, {"compute": "0.8ms"}]})
    simulator = Simulator(model.network, metered=True)
    monkeypatch.setattr(simulator, "send", lambda *terms: sent.append(Simulator.send(simulator, *terms)))
    fast, stalled = (executor(simulator, model, job, np.array(gpus)) for gpus in ([0, 1], [2, 3]))
    fast.steps()
    stalled.steps(1, simulator.stop)
    simulator.run()
    assert len(fast.ends_s) == pytest.approx(100_000, abs=1)
    assert simulator.link_bytes().max() == pytest.approx(100_001 * 2e6, rel=2e-5)
    assert len(sent) < 100


@pytest.mark.parametrize("seed", range(4))
def test_skipping_steps_that_repeat_changes_nothing(seed):
    pick, model = random.Random(seed), StepModel(toys.star(4))
    fast = {"phases": [{"compute": f"{pick.uniform(1, 2)}ms"}, {"op": "all_gather", "size": "4MB"}]}
    slow = {"phases": [{"compute": f"{pick.uniform(50, 90)}ms"}, {"op": "all_gather", "size": "90MB"}]}

    def play(traced):  # steps whose tasks are recorded are never skipped
        simulator = Simulator(model.network)
        jobs = [executor(simulator, model, parse_job(keys), traced=traced) for keys in (fast, slow)]
        jobs[0].steps()
        jobs[1].steps(3, simulator.stop)
        simulator.run()
        return jobs[0].ends_s + jobs[1].ends_s

    assert len(ends_s := play(False)) > 70
    assert ends_s == pytest.approx(play(True), rel=1e-9)
