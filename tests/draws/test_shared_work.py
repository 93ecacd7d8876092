"""What runs share (outlines, plans, solved choices, parts of verdicts) changes no answer and no warning."""

import gc
import random
import weakref

import pytest

import flowmodel as fm
from flowmodel.draws import stopping
from flowmodel.memo import Memo
from flowmodel.runner import Runner
from flowmodel.training import task_graph, workload

DENSE = {"layers": 8, "hidden": 1024, "heads": 8, "ffn_hidden": 4096, "vocab": 8192, "tied_embeddings": True}
BASE = {
    "node": "dgx-h100",
    "fabric": {"kind": "clos", "nodes": 8, "nodes_per_leaf": 2, "rails": False, "oversubscription": 2},
    "network": {"routing": "ecmp"},
    "job": {"model": DENSE, "seq_len": 2048, "global_batch": 128, "tp": 4, "pp": 2, "zero_stage": 1},
}
KINDS = {
    "dense": {},
    "experts": {"job.model": DENSE | {"experts": 16, "top_k": 2}, "job.ep": 8, "job.expert_skew": 1.5},
    "offload": {"job.offload": {"optimizer": "host", "activations": "host"}, "job.schedule": "dualpipe_v"},
    "diloco": {"job.diloco": {"islands": 2, "every": 4, "overlap_steps": 1}, "job.optimizer": "muon"},
    "placed": {"job.placement": "random", "job.dp": 4, "job.cp": 2},
}
CHANGES = {
    "job.seq_len": [512, 2048, 65536],
    "job.micro_batch": [1, 2],
    "job.recompute": ["none", "selective", "full"],
    "job.overlap_tp": [False, True],
    "job.overlap_dp": [False, True],
    "job.sequence_parallel": [False, True],
    "job.zero_stage": [1, 2, 3],
    "job.bucket_size": ["1MB", "100MB"],
    "job.precision": ["bf16", "fp8"],
    "node.nic_rate": ["25Gb/s", "400Gb/s"],
}


@pytest.fixture(autouse=True)
def three_draws(monkeypatch):
    monkeypatch.setattr(stopping, "MAX_DRAWS", 3)


def alone(scenario, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(task_graph, "_structures", Memo(64))
        patch.setattr(workload, "_untimed", Memo(64))
        return Runner().run(scenario)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_after_others_is_the_run_alone(kind, monkeypatch):
    runner, keys, draw = Runner(), dict(KINDS[kind]), random.Random(kind)
    for key in draw.sample(list(CHANGES), len(CHANGES)):
        for value in draw.sample(CHANGES[key], 2):
            keys[key] = value
            shared = runner.run(scenario := fm.load(BASE, keys))
        fresh = alone(scenario, monkeypatch)
        assert shared.summary == fresh.summary
        assert shared.warnings == fresh.warnings


@pytest.mark.parametrize("order", [(None, "megatron"), ("megatron", None)])
def test_only_a_job_that_names_its_framework_is_warned_of_it(order, monkeypatch):
    monkeypatch.setattr(workload, "_untimed", Memo(64))
    for framework in order:
        keys = {"seed": 0, "job.schedule": "zero_bubble"} | (
            {"job.framework": framework} if framework else {}
        )
        warnings = Runner().run(fm.load(BASE, keys)).warnings
        assert any("cannot launch" in each for each in warnings) == bool(framework)


@pytest.mark.parametrize("kind", KINDS)
def test_each_draw_is_the_run_under_its_seed(kind, monkeypatch):
    keys = KINDS[kind] | {"node.nic_rate": "25Gb/s"}
    seeds = Runner().run(fm.load(BASE, keys)).seeds
    each = [
        alone(fm.load(BASE, keys | {"seed": seed}), monkeypatch).summary["time_s"] for seed in seeds["seed"]
    ]
    assert len(set(each)) > 1
    assert seeds["time_s"].tolist() == each


def test_a_network_that_a_runner_has_left_is_freed_without_the_collector():
    runner, quick = Runner(), {"job.evaluator": "quick"}
    gc.disable()
    try:
        runner.run(scenario := fm.load(BASE, quick))
        network = weakref.ref(runner.network(scenario))
        runner.run(fm.load(BASE, quick | {"network.routing": "spray"}))
        assert network() is None
    finally:
        gc.enable()
