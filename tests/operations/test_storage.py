import pytest
from operations.plain import STORE, result, saved
from pytest import approx
from training import toys

import flowmodel as fm
from flowmodel.operations import interference
from flowmodel.storage.store import STORES

FAST = {"read_rate": "1000GB/s", "write_rate": "1000GB/s"}
TOY = {"model": toys.MODEL, "seq_len": toys.SEQ, "global_batch": 16}


@pytest.mark.parametrize(
    ("store", "seconds", "bottleneck"),
    [
        ({}, 12 / 4, "disks"),
        ({"servers": 8, "stripe_count": 1}, 3 / 1, "disks"),  # four files find four servers
        ({"servers": 8, "stripe_count": 2}, 12 / 8, "disks"),
        ({"servers": 3, "stripe_count": 1}, 6 / 1, "disks"),  # one server has two files
        ({"replicas": 3}, 36 / 4, "disks"),
        ({"erasure": [3, 1]}, 16 / 4, "disks"),
        ({"server_nic_rate": "0.5GB/s"}, 12 / 2, "server_nic"),
        ({"operations_per_s": 100}, 12_000 / 400, "operations"),
        ({"opens_per_s": 0.5}, 4 / 0.5, "opens"),
        ({"total_rate": "1GB/s"}, 12, "total_rate"),
        (FAST | {"client_rate": "1GB/s", "replicas": 3, "write_path": "client"}, 9, "client_nic"),
        (FAST | {"client_rate": "1GB/s", "replicas": 3, "write_path": "primary"}, 3, "client_nic"),
        (FAST | {"client_rate": "1GB/s", "oversubscription": 4}, 12, "front_end"),
        (FAST, 3 / 31.5, "gpu_pcie"),
        (FAST | {"gpudirect": False, "copy_rate": "2GB/s"}, 3 / 2, "host_copy"),
        (FAST | {"network": "training"}, 3 / 10, "fabric"),
        (FAST | {"network": "training", "replicas": 3}, 9 / 10, "fabric"),
        (FAST | {"network": "training", "replicas": 3, "write_path": "chain"}, 3 / 10, "fabric"),
    ],
)
def test_a_write_takes_the_time_of_its_tightest_limit(store, seconds, bottleneck):
    found = saved(store)
    assert (found["checkpoint_stall_s"], found["checkpoint_bottleneck"]) == (approx(seconds), bottleneck)


@pytest.mark.parametrize("path", ["client", "primary", "chain"])
def test_triple_replication_moves_three_times_the_bytes(path):
    one, three = saved(), saved({"replicas": 3, "write_path": path})
    for key in ("checkpoint_disk_bytes", "checkpoint_network_bytes"):
        assert (one[key], three[key]) == (approx(12e9), approx(36e9))
    assert three["restore_s"] == approx(12 / 8)  # one copy is read


def test_a_primary_sends_every_copy_and_a_chain_one():
    store = FAST | {"servers": 12, "stripe_count": 1, "replicas": 3, "server_nic_rate": "1GB/s"}
    times = [saved(store | {"write_path": path})["checkpoint_write_s"] for path in ("primary", "chain")]
    assert times == approx([6, 3])


def test_requests_in_flight_hide_latency():
    store = FAST | {"latency": "100ms", "requests_in_flight": 10}
    assert saved(store, {"network.ideal": False})["checkpoint_write_s"] == approx(3000 / 10 * 0.1 + 0.1)


def test_hashing_loads_some_server_more():
    assert 3 < saved({"allocation": "hashed", "stripe_size": "100MB"})["checkpoint_write_s"] < 4.5


def test_local_copies_cross_the_front_end():
    local = {"network": "local", "servers": None}
    store = {key: value for key, value in (STORE | local).items() if value}
    one, two = (
        result(storage=store | {"replicas": copies}, checkpoint={"size": "12GB"}).summary for copies in (1, 2)
    )
    assert (one["checkpoint_write_s"], one["checkpoint_network_bytes"]) == (approx(3), 0)
    assert (two["checkpoint_write_s"], two["checkpoint_network_bytes"]) == (approx(6), approx(12e9))


def test_every_store_runs_and_no_two_agree():
    ideal = {"network.ideal": False}
    found = [result(ideal, storage=name, checkpoint={"size": "12GB"}).summary for name in STORES]
    assert len({each["checkpoint_write_s"] for each in found}) == len(STORES)


@pytest.mark.parametrize(
    ("job", "checkpoint", "size", "slowest_writer"),
    [
        ({}, {}, 14, 14 / 4),
        ({}, {"contents": "weights"}, 2, 2 / 4),
        ({}, {"contents": "optimizer"}, 12, 12 / 4),
        ({"optimizer": "sgd"}, {}, 6, 6 / 4),
        ({}, {"writers": "owners"}, 14, 14),
        ({"zero_stage": 1}, {"writers": "owners"}, 14, 2 + 12 / 4),
        ({"zero_stage": 1, "shard_group": 2}, {"writers": "owners"}, 14, 2 + 12 / 2),
        ({"zero_stage": 3}, {"writers": "owners"}, 14, 14 / 4),
        ({"tp": 2}, {"writers": "owners"}, 14, 14 / 2),
    ],
)
def test_size_and_writers_follow_from_the_model_and_its_sharding(job, checkpoint, size, slowest_writer):
    store = STORE | FAST | {"client_rate": "1GB/s"}
    found = result(job=TOY | job, storage=store, checkpoint=checkpoint).summary
    assert found["checkpoint_bytes"] == approx(size * toys.PARAMETERS)
    assert found["checkpoint_write_s"] == approx(slowest_writer * toys.PARAMETERS / 1e9)


def test_experts_are_saved_once():
    job = TOY | {"model": toys.EXPERTS}
    whole, spread = (result(job=job | {"ep": ep}, checkpoint=True).summary for ep in (1, 2))
    experts = 8 * 15 * 2 * toys.HIDDEN * toys.FFN + 8 * 16 * toys.HIDDEN  # 15 more, and the router
    assert whole["checkpoint_bytes"] == approx(spread["checkpoint_bytes"]) == 14 * (toys.PARAMETERS + experts)


def test_one_reader_and_a_broadcast_spare_the_store():
    size, store = 14 * toys.PARAMETERS, STORE | {"total_rate": "1GB/s"}
    each, one = (
        result(job=TOY, storage=store, checkpoint={"restore": how}).summary["restore_s"]
        for how in ("all", "broadcast")
    )
    assert (each, one) == approx((4 * size / 1e9, size / 1e9 + size / 10e9))


def test_increments_shorten_the_write_and_lengthen_the_restore():
    found = saved(incremental=0.1, full_every=5)
    assert (found["checkpoint_write_s"], found["restore_s"]) == approx((3 * 1.4 / 5, 1.5 * 1.2))


def test_an_asynchronous_checkpoint_stalls_only_for_the_copy():
    found = saved(mode="async")
    assert (found["checkpoint_stall_s"], found["checkpoint_write_s"]) == approx((3 / 31.5, 3))
    assert found["checkpoint_contention_s"] == 0


def test_a_write_that_outlasts_the_interval_holds_up_the_next():
    found = saved(mode="async", interval="2s")
    assert found["goodput"] == approx(2 / (3 + 3 / 31.5))


def test_a_long_write_of_unequal_files_is_held_up_only_by_the_store():
    """The large files speed up once the small ones have ended, long after the steps that are sampled."""
    job = TOY | {"pp": 4, "evaluator": "full"}
    store = {"network": "training", "total_rate": "10MB/s"}
    found = result({"job": job}, storage=STORE | store, checkpoint={"mode": "async"}).summary
    assert found["checkpoint_write_s"] > 100 * found["time_s"]
    assert found["checkpoint_write_s"] == approx(found["checkpoint_bytes"] / 10e6, rel=1e-3)


def test_a_long_write_waits_for_a_dead_host_though_the_store_stays_full():
    """The host has sent 0.5 s at 25 MB/s of its 3 GB. From 200 s it sends the rest alone, at 100 MB/s."""
    store = {"network": "training", "total_rate": "100MB/s"}
    faults = [{"host": "node1", "at_s": 0.5, "until_s": 200}]
    found = saved(store, {"faults": faults}, mode="async")
    assert found["checkpoint_write_s"] == approx(200 + (3000 - 12.5) / 100, rel=1e-4)


def test_a_long_write_whose_files_the_job_holds_up_unevenly_is_as_if_every_step_were_run(monkeypatch):
    """At first the store is full whatever the job does. Later only the files that it starves are left."""
    scenario = {
        "seed": 57,
        "node": {"gpu": "h100-sxm", "gpus": 2, "nic_rate": "25Gb/s"},
        "fabric": {"kind": "clos", "nodes": 8, "nodes_per_leaf": 2, "rails": False, "oversubscription": 4},
        "job": {"phases": [{"op": "all_reduce", "size": "20MB"}, {"compute": "10ms"}]},
        "storage": {"preset": "lustre", "network": "training", "total_rate": "2GB/s"},
        "checkpoint": {"mode": "async", "low_priority": True, "size": "4GB"},
    }
    write_s = fm.run(scenario).summary["checkpoint_write_s"]
    monkeypatch.setattr(interference, "SAMPLED_STEPS", 1000)
    true_s = fm.run(scenario).summary["checkpoint_write_s"]
    assert true_s > 1.5 * 4 / 2
    assert write_s == approx(true_s, rel=0.05)


@pytest.mark.parametrize("evaluator", ["quick", "full"])
def test_an_asynchronous_write_shares_the_nic_with_the_job(evaluator):
    """The job sends all the time. Each has half of the NIC, so 3 GB take 0.6 s, and the job loses 0.3."""
    job = {"phases": [{"op": "send_recv", "size": "10GB"}], "evaluator": evaluator}
    store = FAST | {"network": "training", "copy_rate": "100GB/s"}
    found = saved(store, {"job": job}, mode="async")
    assert (found["checkpoint_write_s"], found["checkpoint_contention_s"]) == approx((0.6, 0.3))
    job["phases"].append({"compute": "1s"})
    yielding = saved(store, {"job": job}, mode="async", low_priority=True)
    assert yielding["checkpoint_contention_s"] == approx(0, abs=1e-6)
    assert yielding["checkpoint_write_s"] > 0.59


@pytest.mark.parametrize("kind", ["rail_only", "dual_tor", "dragonfly"])
def test_servers_attach_to_any_fabric(kind):
    cluster = {"fabric": {"kind": kind, "gpus": 64}, "job": {"phases": [{"compute": "1s"}]}}
    store = {"preset": "ceph", "network": "training", "servers": 4}
    found = fm.run(cluster | {"storage": store, "checkpoint": {"size": "138GB"}}).summary
    assert found["checkpoint_write_s"] == approx(3 * 138 / (4 * 13.8), rel=0.05)


def test_on_a_torus_a_server_has_only_the_links_of_its_gpu():
    fabric = fm.topologies.torus(gpus=64)
    store = STORE | FAST | {"network": "training", "servers": 1}
    found = result(node=None, fabric=fabric, storage=store, checkpoint={"size": "64GB"}).summary
    inward = fabric.capacity[fabric.head == 0].sum()
    assert 64e9 / inward <= found["checkpoint_write_s"] < 6 * 64e9 / inward


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"storage": "luster"}, "Did you mean lustre"),
        ({"storage": {"preset": "ceph", "servers": 2}}, "cannot hold the 3 pieces"),
        ({"storage": {"replicas": 2, "erasure": [4, 2]}}, "Keep one"),
        ({"storage": {"erasure": [4]}}, "data and parity"),
        ({"storage": {"preset": "tectonic", "network": "local"}}, "does not apply"),
        ({"storage": {"preset": "local-nvme", "replicas": 5}}, "needs as many nodes"),
        ({"storage": {"write_rate": 5}}, "has no unit"),
        ({"checkpoint": True}, "checkpoint.size is missing"),
        ({"checkpoint": {"mode": "incremental"}}, "goes with either mode"),
        ({"checkpoint": {"interval": 0}}, "checkpoint.interval"),
        ({"checkpoint": False, "reliability": True}, "reliability needs it"),
        ({"job": None, "collective": {"op": "all_reduce", "size": 8}}, "applies to a job or jobs"),
    ],
)
def test_refusals(sections, message):
    with pytest.raises(fm.FlowmodelError, match=message):
        result(**{"checkpoint": {"size": "12GB"}, **sections})


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"storage": {"preset": "local-nvme", "servers": 2}}, "storage.servers"),
        ({"storage": {"network": "training", "client_rate": "1GB/s"}}, "storage.client_rate"),
        ({"checkpoint": {"size": 8, "low_priority": True}}, "checkpoint.low_priority"),
        ({"dataset": {"sample_size": 8, "size": "1TB"}}, "dataset.size"),
    ],
)
def test_a_key_without_effect_is_warned_of(sections, key):
    with pytest.warns(fm.FlowmodelWarning, match=key):
        result(**{"checkpoint": {"size": "12GB"}, **sections})


@pytest.mark.parametrize("routing", ["ecmp", "spray"])
def test_half_of_each_file_crosses_a_tapered_leaf(routing):
    fabric = {"kind": "clos", "nodes": 4, "nodes_per_leaf": 2, "oversubscription": 20, "uplink_rate": "1GB/s"}
    found = saved(
        FAST | {"network": "training", "servers": 2}, {"fabric": fabric, "network.routing": routing}
    )
    assert (found["checkpoint_write_s"], found["restore_s"]) == approx((3, 3))


def test_protection_that_adds_servers_says_so():
    store = {key: value for key, value in STORE.items() if key != "servers"} | {"replicas": 3}
    found = result(storage=store, checkpoint={"size": "12GB"})
    assert found.summary["storage_servers"] == 3
    assert any("grows from 1 to 3 servers" in warning for warning in found.warnings)


def test_each_node_copies_over_its_own_pcie():
    """An H100's is faster than an A100's, so the snapshot waits for the A100s that the job has."""
    types = {"node_types": [{"nodes": [2, 3], "gpu": "h100-sxm"}]}
    stalls = [
        saved(changes=types | {"job.placement": nodes}, mode="async")["checkpoint_stall_s"]
        for nodes in ([0, 1], [1, 2], [2, 3])
    ]
    assert stalls[0] == stalls[1] > stalls[2]
