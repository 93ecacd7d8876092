"""Failures, power caps, slack and a shared store count the contention that the job's evaluator does."""

import pytest
from operations.plain import STORE
from operations.test_shared import beside_a_write

import flowmodel as fm
from flowmodel.training.evaluators import auto

pytestmark = pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")

NODE = {"gpu": "h100-sxm", "gpus": 1, "nics": 1, "nic_rate": "10GB/s"}
GATHER = {"op": "all_gather", "size": "200MB"}  # 10 ms alone on two GPUs
BOTH = [GATHER | {"background": True}, GATHER | {"dimension": "tp"}]
IDEAL = {"node": NODE, "network": {"ideal": True, "routing": "spray"}, "seed": 0}
PAIR = IDEAL | {"fabric": {"kind": "clos", "nodes": 2}}


@pytest.mark.parametrize(("evaluator", "gathers_s"), [("auto", 0.02), ("quick", 0.01)])
def test_the_table_of_caps_has_the_jobs_contention(evaluator, gathers_s):
    result = fm.run(
        PAIR | {"job": {"phases": [*BOTH, {"compute": "10ms"}], "evaluator": evaluator}, "power": {}}
    )
    assert result.power_caps["time_s"].iloc[0] == pytest.approx(gathers_s + 0.01, rel=1e-3)


@pytest.mark.parametrize(("evaluator", "added_s"), [("auto", 0.02), ("quick", 0.01)])
def test_a_lost_uplink_slows_both_gathers(evaluator, added_s):
    """Each leaf has two uplinks, of half a NIC's rate."""
    fabric = {
        "kind": "clos",
        "nodes": 4,
        "nodes_per_leaf": 2,
        "rails": False,
        "uplink_rate": "5GB/s",
        "oversubscription": 2,
    }
    job = {"phases": BOTH, "evaluator": evaluator, "placement": [0, 2]}
    sections = {"reliability": {}, "storage": STORE, "checkpoint": {"size": "1GB"}}
    result = fm.run(IDEAL | {"fabric": fabric, "job": job, **sections})
    slowdowns = result.failures.set_index("part")["slowdown_s"]
    assert slowdowns["leaf_spine cable"] == pytest.approx(added_s, rel=1e-3)


def test_slack_is_planned_on_the_contended_sends():
    model = {"layers": 8, "hidden": 1024, "heads": 8, "ffn_hidden": 4096, "vocab": 8192}
    job = {"model": model, "seq_len": 2048, "global_batch": 16, "pp": 4, "zero_stage": 3, "virtual_stages": 2}
    scenario = IDEAL | {"fabric": {"kind": "clos", "nodes": 8}, "power": {"slack": "perseus"}}
    scenario["node"] = NODE | {"nic_rate": "1GB/s"}
    full, quick = (
        fm.run(scenario | {"job": job | {"evaluator": name}}).stages["stretched_s"]
        for name in ("full", "quick")
    )
    assert list(full) != pytest.approx(list(quick), rel=0.01)


@pytest.mark.parametrize(("write_rate", "joined"), [("20MB/s", True), ("100GB/s", False)])
@pytest.mark.parametrize("seed", range(2))
def test_a_write_is_taken_in_lockstep_only_if_it_delays_little(seed, write_rate, joined, monkeypatch):
    model = {"layers": 8, "hidden": 2048, "heads": 8, "ffn_hidden": 8192, "vocab": 8192}
    job = {"model": model, "seq_len": 4096, "global_batch": 16, "pp": 2, "zero_stage": 2, "overlap_dp": True}
    scenario = {
        "node": NODE | {"nic_rate": "50GB/s"},
        "fabric": {"kind": "clos", "nodes": 8, "nodes_per_leaf": 4},
        "storage": STORE | {"network": "training", "write_rate": write_rate, "copy_rate": "100GB/s"},
        "checkpoint": {"mode": "async"},
        "seed": seed,
    }
    monkeypatch.setattr(auto, "COSTLY_ENTRIES", 0)
    default, full = (
        fm.run(scenario | {"job": job | {"evaluator": name}}).summary for name in ("auto", "full")
    )
    assert default["checkpoint_write_s"] == pytest.approx(full["checkpoint_write_s"], rel=0.01)
    lost_s, true_s = default["checkpoint_contention_s"], full["checkpoint_contention_s"]
    assert true_s > 0
    assert lost_s == pytest.approx(true_s, rel=0.2)
    assert (lost_s != pytest.approx(true_s, rel=1e-7)) == joined


def test_a_neighbours_write_is_one_more_rival():
    """Two sends of 1 GB get two thirds of the uplink."""
    send = {"op": "send_recv", "size": "1GB"}
    found = beside_a_write([send | {"background": True}, send | {"dimension": "tp"}])
    assert (found["time_s"][0], found["step_beside_write_s"][0]) == pytest.approx((2.0, 3.0))
