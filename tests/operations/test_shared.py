"""Storage, failures and power among several jobs, and on GPUs of several types."""

import math

import pytest
from operations.plain import SCENARIO, STORE, result
from operations.test_energy import FREE, POWER
from pytest import approx
from training import toys

import flowmodel as fm

QUIET = SCENARIO["job"] | {"gpus": 2}
SAVE = {"size": "12GB", "interval_steps": 97}
NODES_ALONE = {"cable_failures_per_day": 0, "switch_failures_per_day": 0, "node_failures_per_day": 1}


def shared(*jobs, **sections):
    named = [{"name": name, **job} for name, job in zip("ab", jobs, strict=False)]
    return result({"job": None}, jobs=named, **sections)


def test_a_lone_job_has_the_figures_of_a_single_one():
    job = {"model": toys.MODEL, "seq_len": 1024, "global_batch": 16, "train_tokens": 1e9}
    sections = {"storage": STORE, "dataset": {"sample_size": "1GB"}, "reliability": {}, "power": {"other": 0}}
    single, among = result(job=job, **sections).summary, shared(job, **sections)
    row = among.jobs.iloc[0]
    for key in ("time_s", "data_stall_s", "goodput", "calendar_days", "energy_mwh", "checkpoint_interval_s"):
        assert row[key] == approx(single[key]), key
    assert among.jobs["slowdown"][0] == approx(1)
    assert among.summary["mean_power_w"] == approx(single["mean_power_w"])


def test_writes_queue_at_the_store():
    """Each takes 3 u seconds, where u = 1 + 3 u / (97 + 3 u) counts the store's users."""
    found, users = shared(QUIET, QUIET, storage=STORE, checkpoint=SAVE), (math.sqrt(91**2 + 12 * 97) - 91) / 6
    assert list(found.jobs["checkpoint_stall_s"]) == approx([3 * users] * 2, rel=1e-5)
    assert found.summary["goodput"] == approx(97 / (97 + 3 * users), rel=1e-5)
    assert found.summary["checkpoint_together_s"] == approx(6)


def test_local_disks_are_each_job_s_own():
    found = shared(QUIET, QUIET, storage=STORE | {"network": "local", "servers": None}, checkpoint=SAVE)
    assert [*found.jobs["checkpoint_stall_s"], found.summary["checkpoint_together_s"]] == approx([6] * 3)


def test_two_jobs_starve_on_a_store_that_feeds_either():
    """Each needs 6 GB a second, of the store's 8."""
    found = shared(QUIET, QUIET, storage=STORE, dataset={"sample_size": "6MB"})
    assert (list(found.jobs["time_s"]), list(found.jobs["alone_s"])) == (approx([1.5] * 2), approx([1] * 2))
    assert list(found.jobs["data_stall_s"]) == approx([0.5] * 2)


def beside_a_write(phases, **checkpoint):
    """Node 3 writes up the one uplink of 1 GB/s, by which node 2 runs the phases with node 0."""
    fabric = {"kind": "clos", "nodes": 4, "nodes_per_leaf": 2, "oversubscription": 20, "uplink_rate": "1GB/s"}
    return shared(
        {"phases": phases, "placement": [0, 2]},
        {"phases": [{"compute": "1s"}], "placement": [3]},
        fabric=fabric,
        storage=STORE | {"network": "training", "servers": 1, "write_rate": "100GB/s"},
        checkpoint={"size": "1GB", "interval_steps": 100, "mode": "async", **checkpoint},
    ).jobs


@pytest.mark.parametrize(("low_priority", "beside_s"), [(False, 2.0), (True, 1.0)])
def test_a_checkpoint_slows_the_neighbour_on_its_links(low_priority, beside_s):
    found = beside_a_write([{"op": "send_recv", "size": "1GB"}], low_priority=low_priority)
    assert found["step_beside_write_s"][0] == approx(beside_s)
    assert found["neighbours_share"][0] == approx(0.01 * (1 - 1 / beside_s), rel=0.03)
    assert found["neighbours_share"][1] == 0


def test_each_job_fails_by_its_own_nodes():
    found = shared(
        QUIET | {"gpus": 1}, QUIET | {"gpus": 3}, reliability=NODES_ALONE, checkpoint={"size": "1GB"}
    )
    assert list(found.jobs["mttf_s"]) == approx([86400, 28800])
    assert found.summary["goodput"] == approx(found.jobs["goodput"] @ [0.25, 0.75])
    assert found.summary["monthly_interruptions"] == approx(30 * 4, rel=0.03)
    with pytest.raises(fm.FlowmodelError, match="Job a: The job fails faster"):
        shared(QUIET, reliability={"node_failures_per_day": 1e5}, checkpoint={"size": "1GB"})


def test_the_cluster_s_power_counts_idle_gpus_and_other_once():
    one = QUIET | {"gpus": 1}
    summary = shared(one, one, prices=FREE, power=POWER | {"other": 100}).summary
    watts = (2 * 400 + 2 * 100 + 4 * 250 + 100) * 1.5
    assert [summary[key] for key in ("peak_power_w", "monthly_energy_mwh")] == approx([watts, watts * 720e-6])


def test_a_cap_slows_each_job():
    assert shared(QUIET, QUIET, power=POWER | {"gpu_cap": 100 + 300 * 0.8**3}).summary["time_s"] == approx(
        1.25
    )


@pytest.mark.parametrize(("nodes", "watts"), [([0, 1], 2 * 400), ([2, 3], 2 * 700), ([1, 2], 400 + 700)])
def test_each_gpu_draws_by_its_own_type(nodes, watts):
    types = [{"nodes": [2, 3], "gpu": "h100-sxm"}]
    parts = result({"job.placement": nodes}, node_types=types, power={}).power.set_index("part")
    assert (parts["peak_w"]["gpus"], parts["mean_w"]["gpus"]) == approx((watts, watts))
    assert parts["peak_w"]["hosts"] == approx(0.4 * watts)


def test_a_cap_over_several_types_is_refused():
    with pytest.raises(fm.FlowmodelError, match="a100-80gb-sxm and h100-sxm"):
        result(node_types=[{"nodes": [3], "gpu": "h100-sxm"}], power={"gpu_cap": 300})


def test_a_job_s_own_keys_replace_the_section_s():
    own = QUIET | {"checkpoint": {"size": "4GB", "interval": "1min"}, "dataset": {"sample_size": "2kB"}}
    found = shared(own, QUIET, storage=STORE, checkpoint=SAVE, dataset={"sample_size": "1kB"}).jobs
    assert list(found["checkpoint_bytes"]) == [4e9, 12e9]
    assert list(found["checkpoint_interval_steps"]) == [60, 97]
    assert list(found["data_needed_bytes_per_s"]) == approx([2e6, 1e6])


@pytest.mark.parametrize(
    ("own", "sections", "message"),
    [
        ({"checkpoint": {"size": 8}}, {}, "jobs.0.checkpoint changes the section"),
        ({"checkpoint": "async"}, {"checkpoint": SAVE}, "jobs.0.checkpoint must be a mapping"),
        ({"checkpoint": {"sise": 8}}, {"checkpoint": SAVE}, "jobs.0.checkpoint.sise"),
        ({"dataset": {"size": 8, "cache": "quiver"}}, {"dataset": {}}, "jobs.0.dataset.cache needs"),
    ],
)
def test_bad_keys_of_a_job_are_named(own, sections, message):
    with pytest.raises(fm.FlowmodelError, match=message):
        shared(QUIET | own, **sections)
