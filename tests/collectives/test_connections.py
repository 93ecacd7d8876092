"""NCCL's connections, relays and channels for each peer, and what distance does to them."""

import numpy as np
import pytest

import flowmodel as fm
from flowmodel.collectives import CollectiveNetwork, Method, uneven
from flowmodel.engine import completion_times
from flowmodel.engine.stepping import stepped_finish
from flowmodel.topologies import clos
from flowmodel.transport import NetworkSpec

GIB = 2.0**30
HASHED = NetworkSpec(routing="ecmp")


def summary(node, fabric, collective, **network):
    scenario = {"node": node, "fabric": fabric, "network": network, "collective": collective, "seed": 0}
    return fm.run(scenario).summary


def on_clos(node, nodes, **collective):
    return summary(node, {"kind": "clos", "nodes": nodes}, collective)


@pytest.mark.parametrize(("used", "channels", "each"), [(1, 4, 4), (2, 8, 4), (4, 16, 4), (8, 16, 2)])
def test_a_ring_hashes_the_channels_that_it_reports(used, channels, each):
    on = CollectiveNetwork(clos(nodes=8, nodes_per_leaf=2), HASHED)
    groups = np.arange(64).reshape(8, -1, used).swapaxes(0, 1).reshape(-1, 8 * used)
    cost = on.collective("all_gather", groups, GIB, Method("ring"))
    assert (cost.choice.channels, cost.choice.connections) == (channels, each)
    assert cost.time_s == on.collective("all_gather", groups, GIB, Method("ring", channels=channels)).time_s
    uplinks = cost.link_bytes()[on.fabric.tier == on.fabric.tier_names.index("leaf_spine")]
    connections = uplinks / (GIB * (1 - 1 / (8 * used)) / channels)
    np.testing.assert_allclose(connections, connections.round())
    assert connections[connections > 0].min() == pytest.approx(1)


def test_channels_collide_like_as_many_flows():
    """Eight rings leave a leaf by 8 uplinks. Their 32 connections fall on those like balls into bins."""
    on = CollectiveNetwork(clos(nodes=2, nodes_per_leaf=1), NetworkSpec(routing="ecmp", ideal=True))
    groups, method = np.arange(16).reshape(2, 8).T, Method("ring", channels=4)
    times = [on.reseeded(seed).collective("all_gather", groups, 8e9, method).time_s for seed in range(60)]
    fullest = np.random.default_rng(0).multinomial(32, [1 / 8] * 8, (4000, 2)).max(axis=(1, 2)).mean()
    assert np.mean(times) == pytest.approx(fullest * 1e9 / 50e9, rel=0.07)


@pytest.mark.parametrize("algorithm", ["sends", "auto", "pairwise"])
def test_sends_stay_on_the_rails(algorithm):
    on, ranks = CollectiveNetwork(clos(nodes=16, rails=True), HASHED), np.arange(16)
    if algorithm == "sends":
        cost = on.sends(ranks, np.roll(ranks, -1), GIB)
    else:
        cost = on.collective(
            "send_recv" if algorithm == "auto" else "all_to_all", [ranks], GIB, Method(algorithm)
        )
    spine = on.fabric.tier == on.fabric.tier_names.index("leaf_spine")
    assert not cost.link_bytes()[spine].any()
    assert on.collective("send_recv", [ranks], GIB, Method("direct")).link_bytes()[spine].any()


def test_a_spine_does_not_slow_a_context_parallel_ring():
    job = {"model": "llama3-8b", "seq_len": 65536, "global_batch": 16, "cp": 16, "zero_stage": 1}
    with_spine, without = (
        fm.run({"fabric": {"nodes": 16, **fabric}, "node": "dgx-h100", "job": job}).summary["time_s"]
        for fabric in ({"kind": "clos", "rails": True}, {"kind": "rail_only"})
    )
    assert with_spine <= 1.01 * without


@pytest.mark.parametrize(
    ("nodes", "used", "channels", "measured"),
    [
        (2, 1, 4, 43.8),
        (2, 8, 4, 45.9),
        (10, 1, 2, 24.9),
        (10, 2, 2, 25.2),
        (10, 4, 2, 26.2),
        (10, 8, 1, 15.2),
    ],
)
def test_a_send_has_fewer_channels_among_more_peers(nodes, used, channels, measured):
    """The GB/s are those of the xxrjun runs in collective_runs.csv."""
    found = on_clos("dgx-h100", nodes, op="send_recv", size="16GiB", gpus_per_node=used)
    assert found["connections"] == channels
    assert found["busbw_bytes_per_s"] == pytest.approx(measured * 1e9, rel=0.1)
    assert (found["bottleneck"] == "channels") == (channels < 4)


@pytest.mark.parametrize("ranks", [32, 96])
def test_a_nearly_even_all_to_all_takes_the_time_of_an_even_one(ranks, monkeypatch):
    monkeypatch.setattr(uneven, "MAX_EXACT_PAIRS", 2000)
    on = CollectiveNetwork(clos(nodes=12, nodes_per_leaf=2, oversubscription=2), HASHED)
    sizes = np.full((ranks, ranks), GIB / ranks)
    sizes[:, 0] *= 1.0001
    even = on.collective("all_to_all", [np.arange(ranks)], GIB).time_s
    assert on.plan_all_to_all([np.arange(ranks)], sizes / GIB).time(GIB) == pytest.approx(even, rel=2e-3)


@pytest.mark.parametrize("routing", ["spray", "ecmp"])
def test_an_all_to_all_in_steps_of_time_is_near_the_exact_one(routing, monkeypatch):
    draw = np.random.default_rng(1)
    sizes = 1e7 * draw.lognormal(0, 1, (3, 1, 24)) * draw.uniform(0, 2, (3, 24, 24)) * [[[1]], [[0.1]], [[3]]]
    fabric, groups = clos(nodes=9, nodes_per_leaf=2, oversubscription=2), np.arange(72).reshape(3, 24)
    exact = CollectiveNetwork(fabric, NetworkSpec(routing=routing)).all_to_all(groups, sizes)
    monkeypatch.setattr(uneven, "MAX_EXACT_PAIRS", 0)
    stepped = CollectiveNetwork(fabric, NetworkSpec(routing=routing)).all_to_all(groups, sizes)
    assert stepped.solved.approximate and not exact.solved.approximate
    np.testing.assert_allclose(stepped.seconds, exact.seconds, rtol=0.02)
    np.testing.assert_allclose(stepped.link_bytes(), exact.link_bytes())


@pytest.mark.parametrize("seed", range(10))
def test_steps_of_time_follow_the_engine(seed):
    draw = np.random.default_rng(seed)
    fabric = clos(node={"gpu": "h100-sxm", "gpus": 1}, nodes=16, nodes_per_leaf=4, oversubscription=2)
    src = draw.integers(0, 16, 300)
    matrix, group = fabric.incidence(src, (src + draw.integers(1, 16, 300)) % 16, "ecmp"), src % 4
    size, weight = draw.lognormal(18, 1, 300) * (1 + group), draw.uniform(1, 3, 300)
    limit = np.where(draw.random(300) < 0.2, 2e9, np.inf)
    ends = completion_times(matrix, fabric.capacity, size, weight=weight, limit=limit)
    exact = np.array([ends[group == each].max() for each in range(4)])[group]
    np.testing.assert_allclose(
        stepped_finish(matrix, fabric.capacity, size, weight, limit, group), exact, rtol=0.02
    )


FAR = {"kind": "buildings", "gpus": 16, "buildings": 2, "distance_km": 1000, "long_links": 16, "rails": True}
ONE_WAY_S = 1000 * 4.9e-6


@pytest.mark.parametrize("size", [8, GIB, 64 * GIB])
@pytest.mark.parametrize(
    ("op", "algorithm", "share", "crossings"),
    [
        ("all_gather", "ring", 15 / 16, 2),
        ("all_reduce", "ring", 30 / 16, 4),
        ("all_reduce", "tree", 1, 2),
        ("all_reduce", "hierarchical", 1, 2),
        ("broadcast", "ring", 7 / 8, 1),
        ("all_to_all", "pxn", 4, 1),
    ],
)
def test_nothing_beats_light(op, algorithm, share, crossings, size):
    """`share` of the size leaves a node by its eight NICs, and some byte crosses so many times."""
    found = summary("dgx-h100", FAR, {"op": op, "size": size, "algorithm": algorithm}, routing="spray")
    assert found["time_s"] >= max(ONE_WAY_S + share * size / 400e9, crossings * ONE_WAY_S)


@pytest.mark.parametrize(("op", "in_flight"), [("all_gather", 16 * 2**22), ("send_recv", 4 * 2**20)])
def test_the_bytes_in_flight_bound_the_rate(op, in_flight):
    def run(**network):
        return summary("dgx-h100", FAR, {"op": op, "size": "256GiB"}, routing="spray", **network)

    small, suited = run(channel_buffer="4MiB"), run()
    assert 0.85 < small["busbw_bytes_per_s"] / (in_flight / (2 * ONE_WAY_S)) < 1
    assert (small["channel_buffer_bytes"], small["bottleneck"]) == (2**22, "channel_buffer")
    assert suited["busbw_bytes_per_s"] > 50 * small["busbw_bytes_per_s"]
    assert run(channel_buffer=suited["channel_buffer_bytes"])["time_s"] == pytest.approx(suited["time_s"])


def test_one_building_takes_the_buffer_that_nccl_does():
    assert on_clos("dgx-h100", 4, op="all_reduce", size="1GiB")["channel_buffer_bytes"] == 2**22


@pytest.mark.parametrize(("domain", "measured"), [(1, 234.4), (2, 485.7)])
def test_a_tree_between_blackwell_domains(domain, measured):
    """The GB/s are from issue 1801 of NVIDIA/nccl."""
    node = {"preset": "gb200", "domain_nodes": domain}
    found = on_clos(node, 3 * domain, op="all_reduce", size="16GiB", algorithm="tree")
    assert found["busbw_bytes_per_s"] == pytest.approx(measured * 1e9, rel=0.08)


@pytest.mark.parametrize(
    ("gpus", "size", "algorithm"), [(32, "64MiB", "nvls"), (32, "128MiB", "ring"), (36, "8MiB", "ring")]
)
def test_nccl_expects_nvls_to_gather_fastest_among_32_ranks_below_about_90_mb(gpus, size, algorithm):
    """By its tables NVLS takes 25 us and 485 GB/s, and a ring of LL128 14 + 31 x 1.9 us and 660 GB/s."""
    assert on_clos("gb200", 18, op="all_gather", size=size, gpus=gpus)["algorithm"] == algorithm


def test_auto_offers_what_nccl_does_on_grace():
    assert on_clos("gh200", 16, op="all_reduce", size="16MiB")["protocol"] == "ll128"
    for op in ("all_gather", "reduce_scatter"):
        assert on_clos("gb200", 18, op=op, size="8MiB", gpus=32)["algorithm"] == "nvls"
        assert on_clos("dgx-h100", 1, op=op, size="1GiB")["algorithm"] == "ring"


def test_traffic_in_a_node_spreads_by_capacity(write):
    rates = {4: 900, 5: 900, 6: 600, 7: 600}
    cables = "".join(
        f"{gpu} {switch} {rate}Gbps 0.0001ms 0\n" for switch, rate in rates.items() for gpu in range(4)
    )
    fabric = {"kind": "file", "path": str(write(f"8 4 4 0 16 H100\n4 5 6 7\n{cables}", "node.txt"))}
    ring = {"op": "all_reduce", "size": "8GB", "algorithm": "ring"}
    found = fm.run({"fabric": fabric, "network": {"ideal": True}, "collective": ring}).summary
    assert found["busbw_bytes_per_s"] == pytest.approx(3000e9 / 8)


@pytest.mark.filterwarnings("ignore:.*PCIe switch")
@pytest.mark.parametrize(("cell", "measured"), [("NODE", 16), ("PXB", 24.4)])
def test_a_nic_off_the_gpus_switches_has_no_gpudirect(write, cell, measured):
    """16 GB/s is from issue 412 of NVIDIA/nccl, and 24.4 is what 200 Gb/s carry."""
    names = [f"GPU{gpu}" for gpu in range(8)]
    rows = [
        [name, *("X" if name == other else "NV8" for other in names), cell if name < "GPU4" else "SYS"]
        for name in names
    ]
    path = write("\n".join(map("\t".join, [["", *names, "NIC0"], *rows])), "topo.txt")
    node = {"gpu": "a800-sxm", "nic_rate": "200Gb/s", "topology": str(path)}
    found = on_clos(node, 12, op="all_reduce", size="8GiB")
    assert found["busbw_bytes_per_s"] == pytest.approx(measured * 1e9, rel=0.08)


def test_groups_that_share_no_link_take_the_time_of_one(monkeypatch):
    monkeypatch.setattr(uneven, "MAX_EXACT_PAIRS", 2000)
    sizes = 1e7 * np.random.default_rng(2).lognormal(0, 1, (32, 32))
    on = CollectiveNetwork(clos(nodes=20, nodes_per_leaf=2, oversubscription=2), NetworkSpec(routing="spray"))
    one, five = (on.all_to_all(np.arange(32 * count).reshape(count, 32), sizes) for count in (1, 5))
    assert five.solved.approximate and not one.solved.approximate
    assert five.time_s == pytest.approx(one.time_s, rel=0.02)
