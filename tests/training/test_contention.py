"""The default evaluator, against times worked by hand and against the full one."""

import numpy as np
import pytest
from scipy import sparse
from training import toys

import flowmodel as fm
from flowmodel.collectives import CollectiveNetwork, Method
from flowmodel.collectives.transfers import part_transfers
from flowmodel.simulation.apart import times_apart
from flowmodel.simulation.pruning import fastest_rates, on_binding_links, sharing_rows
from flowmodel.simulation.simulator import Simulator
from flowmodel.topologies import clos
from flowmodel.training import parse_job
from flowmodel.training.evaluators import auto
from flowmodel.training.evaluators.executor import StepExecutor
from flowmodel.training.evaluators.quick import evaluate_quickly
from flowmodel.training.evaluators.rivalry import Rivalry
from flowmodel.training.evaluators.transfers import stage_transfers
from flowmodel.training.step import StepModel
from flowmodel.training.workload import run_job

pytestmark = pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")

MODEL = {"layers": 8, "hidden": 1024, "heads": 8, "ffn_hidden": 4096, "vocab": 8192}
EXPERTS = {"model": "qwen3-30b-a3b", "zero_stage": 3, "overlap_ep": True}
OVERLAPPING = {
    "experts beside FSDP": {
        "node": "dgx-h100",
        "fabric": {"kind": "clos", "nodes": 8, "rails": True},
        "job": EXPERTS | {"seq_len": 4096, "global_batch": 128, "ep": 16},
    },
    "a ring of context too": {
        "node": {"preset": "dgx-h100", "nic_rate": "200Gb/s"},
        "fabric": {"kind": "clos", "nodes": 4, "nodes_per_leaf": 2, "oversubscription": 4},
        "job": EXPERTS
        | {"tp": 8, "cp": 4, "ep": 32, "seq_len": 32768, "global_batch": 2, "sequence_parallel": True},
    },
    "tensor groups across nodes": {
        "node": {"gpu": "h100-sxm", "gpus": 1, "nics": 1, "nic_rate": "200Gb/s"},
        "fabric": {"kind": "dragonfly", "nodes": 16},
        "network": {"ideal": True},
        "job": {
            "model": MODEL | {"hidden": 4096},
            "seq_len": 4096,
            "tp": 4,
            "global_batch": 4,
            "zero_stage": 3,
            "placement": "spread",
        },
    },
}
# Nodes 0 and 1 are on one leaf, and 2 and 3 on the other. Each has two uplinks, as fast as a NIC.
TWO_LEAVES = {
    "node": {"gpu": "h100-sxm", "gpus": 1, "nics": 1, "nic_rate": "10GB/s"},
    "fabric": {"kind": "clos", "nodes": 4, "nodes_per_leaf": 2, "rails": False, "radix": 4},
}


def under(scenario, **keys):
    return fm.run(scenario | {"seed": 0, "job": scenario["job"] | keys})


@pytest.mark.parametrize("name", OVERLAPPING)
def test_overlapping_collectives_contend_by_default(name):
    default, full, quick = (
        under(OVERLAPPING[name], **keys) for keys in ({}, {"evaluator": "full"}, {"evaluator": "quick"})
    )
    assert default.summary["time_s"] == pytest.approx(full.summary["time_s"], rel=0.01)
    assert default.summary["time_s"] > 1.05 * quick.summary["time_s"]
    assert default.links["utilization"].max() <= 1


@pytest.mark.parametrize(("background", "time_s"), [(False, 0.036), (True, 0.033)])
def test_a_step_is_simulated_only_if_its_communications_can_meet(background, time_s):
    """The gathers take 30 and 3 ms alone. Together they fill the links for 33 ms, and hide the compute."""
    large = {"op": "all_gather", "size": "400MB", "background": background}
    phases = [large, {"compute": "3ms"}, {"op": "all_gather", "size": "40MB", "dimension": "tp"}]
    step = StepModel(toys.star(4)).time(parse_job({"phases": phases}))
    assert (step.simulated, step.timing.time_s) == (background, pytest.approx(time_s))


def test_links_that_are_full_only_together_are_the_bottleneck():
    """Each gather's 30 ms would hide behind the 40 ms of compute, but together they take 60."""
    gathers = [
        {"op": "all_gather", "size": "400MB", "background": True, "dimension": name} for name in ("dp", "ep")
    ]
    found = run_job(parse_job({"phases": [*gathers, {"compute": "40ms"}]}), toys.star(4)).summary
    assert (found["time_s"], found["bottleneck"]) == (pytest.approx(0.06), found["network_bottleneck"])
    assert found["bottleneck"] != "compute"


def test_meetings_that_cannot_matter_are_not_simulated():
    small = [
        {"op": "all_gather", "size": "40kB", "background": True},
        {"op": "all_gather", "size": "40kB", "dimension": "tp"},
    ]
    assert not StepModel(toys.star(4)).time(parse_job({"phases": [*small, {"compute": "1s"}]})).simulated


def test_stages_that_take_turns_do_not_share_their_links():
    """One micro-batch crosses the same thin uplinks from stage to stage, and never meets itself."""
    job = {"model": MODEL, "seq_len": 1024, "global_batch": 1, "pp": 4, "placement": [0, 2, 1, 3]}
    scenario = TWO_LEAVES | {"network": {"routing": "spray"}, "job": job}
    scenario["fabric"] = scenario["fabric"] | {"oversubscription": 2}
    quick, full = (under(scenario, evaluator=name).summary["time_s"] for name in ("quick", "full"))
    assert quick == pytest.approx(full, rel=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_the_bounds_hold_and_the_shortcuts_stay_within_one_percent(seed, monkeypatch):
    pick = np.random.default_rng(seed).choice
    keys = {"tp": int(pick([1, 2, 8])), "pp": int(pick([2, 4])), "zero_stage": int(pick([0, 1, 3]))}
    job = toys.job(**keys, global_batch=32, order=[["tp", "cp", "dp", "pp"], ["tp", "pp", "dp"]][seed % 2])
    model = StepModel(toys.cluster(4, 2, 2))
    plan = model.plan(job)
    monkeypatch.setattr(auto, "COSTLY_ENTRIES", 0)
    quick, default, full = (model.evaluate(plan, name).timing.time_s for name in ("quick", "auto", "full"))
    worst = Rivalry(plan.graph, model.network).worst_s
    assert (
        quick * (1 - 1e-6)
        <= full
        <= evaluate_quickly(plan.graph, plan.paces[0].stages, worst).time_s * (1 + 1e-6)
    )
    assert default == pytest.approx(full, rel=0.01)


@pytest.mark.parametrize(("pause", "simulated", "time_s"), [("31ms", False, 0.034), ("29ms", True, 0.033)])
def test_a_step_is_simulated_only_if_they_overlap_in_time(pause, simulated, time_s):
    """The first gather takes 30 ms and the second 3. Where they overlap, the links are full for 33 ms."""
    large = {"op": "all_gather", "size": "400MB", "background": True}
    phases = [large, {"compute": pause}, {"op": "all_gather", "size": "40MB", "dimension": "tp"}]
    step = StepModel(toys.star(4)).time(parse_job({"phases": phases}))
    assert (step.simulated, step.timing.time_s) == (simulated, pytest.approx(time_s))


def drawn_job(seed):
    pick = np.random.default_rng(seed).choice
    keys = {"tp": int(pick([1, 2])), "pp": int(pick([2, 2, 4])), "zero_stage": int(pick([0, 0, 1, 3]))}
    times = {name: float(10 ** pick([-4.0, -2.5, -2])) for name in ("forward", "backward")}
    return toys.job(
        **keys,
        overlap_dp=bool(pick([0, 0, 1])),
        global_batch=8 // keys["tp"] // keys["pp"] * int(pick([1, 2, 3, 4])),
        seq_len=int(pick([64, 1024, 4096])),
        order=[["tp", "cp", "dp", "pp"], ["pp", "tp", "dp"]][pick(2)],
        layer_times={"dense": times, "head": toys.INSTANT},
    )


def one_gpu_nodes():
    node = {"preset": "dgx-a100", "gpus": 1, "nics": 1, "gpus_per_pcie_switch": 1}
    return CollectiveNetwork(clos(node=node, nodes=8, nodes_per_leaf=2, oversubscription=2))


def test_steps_whose_exchanges_keep_apart_take_their_quick_time():
    model, verdicts = StepModel(one_gpu_nodes()), []
    for seed in range(40):
        plan = model.plan(drawn_job(seed))
        graph, pace, network = plan.graph, plan.paces[0], model.network
        plain = StepExecutor(Simulator(network), graph, pace, stage_transfers(graph, network)).run_step()
        step = model.evaluate(plan, bounds=False)
        assert step.timing.time_s == pytest.approx(plain.time_s, rel=1e-9)
        assert step.timing.spent == pytest.approx(plain.spent, rel=1e-6, abs=1e-12)
        assert Rivalry(graph, network).meets.any()
        verdicts.append(step.simulated)
    assert 5 <= sum(verdicts) <= 35


def test_a_step_does_not_depend_on_those_before():
    used, jobs = StepModel(one_gpu_nodes()), [drawn_job(seed) for seed in range(24)]
    times = [used.time(job).timing.time_s for job in jobs]
    assert times[16:] == [StepModel(one_gpu_nodes()).time(job).timing.time_s for job in jobs[16:]]


def test_a_group_speeds_up_when_its_sibling_has_gone():
    """Two rings share an uplink, which the library cannot quite fill."""
    network, rings = toys.cluster(4, 2, 16), np.array([[0, 16], [8, 24]])
    cost = network.collective("all_gather", rings, 4e9, Method("ring"))
    alone_s = network.collective("all_gather", rings[:1], 4e9, Method("ring")).time_s
    phase = cost.traffic().phases[0]
    own = phase.group == 0
    ends = fm.completion_times(
        phase.matrix[:, own], network.capacity, phase.size[own], None, phase.weight[own], phase.limit[own]
    )
    assert cost.time_s > 1.5 * alone_s
    assert ends.max() + cost.traffic().delay_s[0] == pytest.approx(alone_s, rel=0.02)
    simulator = Simulator(network)
    for transfer in part_transfers(cost.traffic(), 2, network.transport, np.full(2, alone_s)):
        simulator.send(transfer)
    simulator.run()
    assert simulator.now == pytest.approx(cost.time_s, rel=0.02)


@pytest.mark.parametrize("routing", ["flowlet", "disjoint", "adaptive"])
@pytest.mark.parametrize("seed", range(4))
def test_load_aware_routing_keeps_two_jobs_apart(routing, seed):
    """Each job sends 1 GB each way between the leaves, which takes 0.1 s on an uplink of its own."""
    jobs = [
        {"name": name, "phases": [{"op": "send_recv", "size": "1GB"}], "placement": nodes}
        for name, nodes in (("a", [0, 2]), ("b", [1, 3]))
    ]
    network = {"routing": routing, "ideal": True}
    result = fm.run(TWO_LEAVES | {"network": network, "jobs": jobs, "sharing": {"steps": 2}, "seed": seed})
    assert list(result.jobs["time_s"]) == pytest.approx([0.1, 0.1], rel=0.01)
    assert result.links["utilization"].max() <= 1 + 1e-6


def random_problem(seed):
    rng = np.random.default_rng(seed)
    shares = (rng.random((60, 5)) < 0.4) * rng.integers(1, 4, (60, 5))
    return (
        rng,
        sparse.csc_array(shares.astype(float)),
        rng.choice([4.0, 8.0, 30.0], 60),
        rng.uniform(1, 9, (2, 5)),
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("columns", "links"), [(1, 2**19), (1, 8), (2000, 8), (2000, 2**19)])
def test_dropping_links_that_hold_nothing_back_changes_no_time(seed, columns, links, monkeypatch):
    monkeypatch.setattr("flowmodel.simulation.pruning._MANY_COLUMNS", columns)
    monkeypatch.setattr("flowmodel.simulation.pruning._LINKS_AT_ONCE", links)
    rng, matrix, capacity, (size, weight) = random_problem(seed)
    rates, start = fastest_rates(matrix, capacity), rng.uniform(0, 3, 5)
    small, links = on_binding_links([matrix[:, :2], matrix[:, 2:]], matrix @ rates, capacity)
    assert len(links) < 40
    found = fm.completion_times(small, capacity[links], size, start, weight, rates)
    assert found == pytest.approx(fm.completion_times(matrix, capacity, size, start, weight))


@pytest.mark.parametrize("groups", [3, 64, 150])
def test_groups_that_share_a_row_are_found(groups):
    rng = np.random.default_rng(groups)
    matrices, group = rng.random((2, 300, 100)) < 0.01, rng.integers(groups, size=(2, 100))
    found = sharing_rows(zip(map(sparse.csc_array, matrices * 1.0), group, strict=True), groups, 300)
    uses, others = np.hstack(matrices) @ np.eye(groups)[group.ravel()], ~np.eye(groups, dtype=bool)
    assert np.array_equal(found[others], (uses.T @ uses > 0)[others])


@pytest.mark.parametrize("seed", range(10))
def test_parts_solved_apart_take_their_times_alone(seed):
    rng, matrix, capacity, (size, weight) = random_problem(seed)
    part = rng.integers(3, size=5)
    found = times_apart(matrix, part, capacity, size, weight, np.full(5, np.inf))
    for own in (part == each for each in set(part)):
        assert found[own] == pytest.approx(
            fm.completion_times(matrix[:, own], capacity, size[own], None, weight[own])
        )
