"""Repeated groups, joined columns and redraws, each against the same network without that shortcut."""

import numpy as np
import pytest

import flowmodel as fm
from flowmodel.collectives import CollectiveNetwork, large, repeats, steps, uneven
from flowmodel.collectives.method import Method
from flowmodel.collectives.send_sum import SendSum
from flowmodel.fabric.paths import joining
from flowmodel.faults.section import parse_faults
from flowmodel.simulation import pruning
from flowmodel.topologies import clos
from flowmodel.training.evaluators import auto
from flowmodel.transport import NetworkSpec

pytestmark = pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")
NEVER = 2**60
PODS = {"node": {"gpu": "h100-sxm", "gpus": 1}, "nodes": 64, "nodes_per_leaf": 4, "leaves_per_pod": 4}


def network_on(fabric, routing="ecmp", faults=(), seed=1):
    faults = parse_faults(list(faults))
    return CollectiveNetwork(fabric, NetworkSpec(routing=routing), seed, faults=faults)


def assert_same_columns(found, expected):
    np.testing.assert_allclose(found.seconds, expected.seconds, rtol=1e-9)
    for own, other in zip(found.traffic().phases, expected.traffic().phases, strict=True):
        np.testing.assert_allclose(own.matrix.toarray(), other.matrix.toarray(), rtol=1e-12)
        for field in ("size", "weight", "limit", "group"):
            np.testing.assert_allclose(getattr(own, field), getattr(other, field), rtol=1e-9)


@pytest.mark.parametrize("kind", ["even", "uneven", "stepped"])
@pytest.mark.parametrize(
    ("groups", "faults", "sizes", "copied"),
    [
        (np.arange(96).reshape(6, 16), [], 1e8, True),
        (np.arange(96).reshape(6, 16)[::-1], [{"nic": "gpu3", "rate": "100Gb/s"}], 1e8, True),
        (np.arange(96).reshape(6, 16), [], 1e8 * np.arange(1, 7), True),
        (np.arange(96).reshape(6, 8, 2).swapaxes(1, 2).reshape(12, 8), [], 1e8, True),  # they share nodes
        (np.tile(np.arange(16), (4, 1)), [], 1e8, True),  # and links
        (np.arange(96).reshape(4, 24), [], 1e8, False),  # some cross the spines
        (np.arange(96).reshape(6, 16), [{"nic": "gpu3"}], 1e8, False),
    ],
)
def test_copied_groups_have_the_columns_of_routed_ones(groups, faults, sizes, copied, kind, monkeypatch):
    fabric, ranks = clos(nodes=12, nodes_per_leaf=4, rails=True), groups.shape[1]
    shares, calls = np.random.default_rng(0).random((ranks, ranks)), []
    monkeypatch.setattr(uneven, "MAX_EXACT_PAIRS", 0 if kind == "stepped" else NEVER)
    copy = repeats.Repeats.copied
    monkeypatch.setattr(
        repeats.Repeats, "copied", lambda *args, **keys: calls.append(1) or copy(*args, **keys)
    )

    def cost(least):
        monkeypatch.setattr(repeats, "MIN_TRANSFERS", least)
        network = network_on(fabric, faults=faults)
        if kind == "even":
            return network.collective("all_to_all", groups, sizes)
        return network.plan_all_to_all(groups, shares).cost(sizes)

    assert_same_columns(cost(0), cost(NEVER))
    assert bool(calls) == copied


@pytest.mark.parametrize("routing", ["spray", "adaptive"])
@pytest.mark.parametrize("seed", range(4))
def test_joined_sends_take_the_same_times_and_links(seed, routing, monkeypatch):
    fabric, src = clos(**PODS, core_oversubscription=2), np.append(np.arange(64), 5)
    dst, faults = np.append((src[:-1] + 16) % 64, 42), [{"links": 0.05}, {"nic": "gpu9", "rate": "50Gb/s"}]
    sizes = 1e8 * np.random.default_rng(seed).integers(1, 2 + seed % 2, len(src))

    def cost(most):
        monkeypatch.setattr(joining, "MAX_UNJOINED_ENTRIES", most)
        return (
            network_on(fabric, routing, faults, seed)
            .plan_sends(src, dst)
            .apart(1 + 4 * (seed > 1))
            .cost(sizes)
        )

    joined, apart = cost(0), cost(NEVER)
    np.testing.assert_allclose(joined.seconds, apart.seconds, rtol=1e-9)
    np.testing.assert_allclose(joined.link_bytes(), apart.link_bytes(), rtol=1e-9)
    assert joined.traffic().phases[0].matrix.nnz < 0.8 * apart.traffic().phases[0].matrix.nnz


def test_joined_sends_give_a_contended_step_the_same_time(monkeypatch):
    job = {"model": "llama3-8b", "seq_len": 1024, "global_batch": 64, "pp": 4, "evaluator": "full"}
    scenario = {
        "version": 1,
        "node": PODS["node"],
        "fabric": {"kind": "clos", "core_oversubscription": 4}
        | {k: v for k, v in PODS.items() if k != "node"},
        "network": {"routing": "spray"},
        "faults": [{"links": 0.05}],
        "seed": 1,
        "job": job | {"virtual_stages": 2, "overlap_dp": True, "order": ["tp", "cp", "dp", "pp"]},
    }
    apart, leaders, find = fm.run(scenario).summary["time_s"], [], joining._first_alike
    monkeypatch.setattr(joining, "_first_alike", lambda *args: leaders.append(find(*args)) or leaders[-1])
    monkeypatch.setattr(joining, "MAX_UNJOINED_ENTRIES", 0)
    assert fm.run(scenario).summary["time_s"] == pytest.approx(apart, rel=1e-9)
    assert any(4 * len(set(each)) == len(each) for each in leaders)


def test_a_redraw_solves_only_what_the_seed_changes():
    fabric, nodes = clos(nodes=8, nodes_per_leaf=1, rails=False), np.arange(64).reshape(8, 8)

    def costs(network):
        return [network.collective("all_gather", groups, 1e9) for groups in (nodes, nodes.T)]

    first = network_on(fabric)
    costs(first)
    redrawn, fresh = first.reseeded(2), network_on(fabric, seed=2)
    for found, expected in zip(costs(redrawn), costs(fresh), strict=True):
        assert_same_columns(found, expected)
    assert (redrawn.solves, fresh.solves) == (1, 2)


@pytest.mark.parametrize("routing", ["ecmp", "spray", "flowlet"])
@pytest.mark.parametrize(
    ("algorithm", "groups", "faults"),
    [
        ("pat", np.arange(96).reshape(12, 8).T, []),
        ("pat", np.arange(96).reshape(12, 8).T, [{"links": 0.03}, {"nic": "gpu9", "rate": "50Gb/s"}]),
        ("pat", np.tile(np.arange(96).reshape(12, 8).T[:2], (2, 1)), []),  # groups share their NICs
        ("pat", np.arange(96).reshape(12, 8).T, [{"nic": "gpu9"}]),  # some transfers are relayed
        ("halving_doubling", [range(64), range(64, 96)], []),
    ],
)
def test_summed_phases_take_the_same_time_and_links(algorithm, groups, faults, routing, monkeypatch):
    monkeypatch.setattr(steps, "TRANSFERS_A_PIECE", 1)
    fabric = clos(nodes=12, nodes_per_leaf=4, rails=True, leaves_per_pod=8, core_oversubscription=2)

    def cost():
        plan = network_on(fabric, routing, faults).plan_collective("all_reduce", groups, Method(algorithm))
        return plan.apart(1 if faults else 2).cost(1e9 * np.arange(1, len(groups) + 1))

    kept = cost()
    monkeypatch.setattr(large, "MAX_KEPT_TRANSFERS", 0)
    with pytest.warns(fm.FlowmodelWarning, match="mean load"):
        summed = cost()
    np.testing.assert_allclose(summed.seconds, kept.seconds, rtol=1e-9)
    np.testing.assert_allclose(summed.link_bytes(), kept.link_bytes(), rtol=1e-9)
    assert (len(summed.traffic().phases), summed.solved.channel_buffer) == (1, kept.solved.channel_buffer)


@pytest.mark.parametrize("routing", ["ecmp", "wcmp", "spray"])
@pytest.mark.parametrize("transfers", [1, 30])
def test_summed_sends_keep_their_times_and_give_their_columns_again(routing, transfers, monkeypatch):
    fabric = clos(nodes=12, nodes_per_leaf=4, rails=True, leaves_per_pod=8, core_oversubscription=2)
    rng = np.random.default_rng(transfers)
    src = rng.permutation(96)
    dst, uneven_repeats = (src + rng.integers(1, 96, 96)) % 96, rng.random(96)

    def cost():
        return network_on(fabric, routing).plan_sends(src, dst).apart(6).cost(1e8)

    kept = cost()
    monkeypatch.setattr(large, "MAX_KEPT_SENDS", 0)
    monkeypatch.setattr(steps, "TRANSFERS_A_PIECE", transfers)
    summed = cost()
    np.testing.assert_allclose(summed.seconds, kept.seconds, rtol=1e-9)
    by_part = np.arange(96) // 16.0
    np.testing.assert_allclose(summed.link_bytes(by_part), kept.link_bytes(by_part), rtol=1e-9)
    assert "matrix" not in vars(summed.solved.solution.stages[0].summed)
    np.testing.assert_allclose(summed.link_bytes(uneven_repeats), kept.link_bytes(uneven_repeats), rtol=1e-9)
    assert summed.solved.channel_buffer == kept.solved.channel_buffer
    (own,), (other,) = summed.traffic().phases, kept.traffic().phases
    for field in ("matrix", "size", "weight", "limit"):
        found, expected = (getattr(each, field).T[np.argsort(each.group)] for each in (own, other))
        np.testing.assert_allclose(*(each.toarray() if each.ndim > 1 else each for each in (found, expected)))


@pytest.mark.parametrize(("evaluator", "costly"), [("auto", 0), ("auto", NEVER), ("full", NEVER)])
def test_summed_sends_give_a_contended_step_the_same_time(evaluator, costly, monkeypatch):
    job = {"model": "llama3-8b", "seq_len": 1024, "global_batch": 64, "pp": 4, "virtual_stages": 2}
    scenario = {
        "version": 1,
        "node": PODS["node"],
        "fabric": {"kind": "clos", "core_oversubscription": 4}
        | {k: v for k, v in PODS.items() if k != "node"},
        "network": {"routing": "ecmp"},
        "seed": 1,
        "job": job | {"evaluator": evaluator, "overlap_dp": True, "order": ["tp", "cp", "dp", "pp"]},
    }
    monkeypatch.setattr(auto, "COSTLY_ENTRIES", costly)
    kept, made = fm.run(scenario).summary, []
    monkeypatch.setattr(large, "MAX_KEPT_SENDS", 0)
    monkeypatch.setattr(steps, "TRANSFERS_A_PIECE", 1)
    monkeypatch.setattr(pruning, "_LINKS_AT_ONCE", 50)
    monkeypatch.setattr(large, "SendSum", lambda *args: made.append(SendSum(*args)) or made[-1])
    for key, value in fm.run(scenario).summary.items():
        assert value == (pytest.approx(kept[key], rel=1e-9) if isinstance(value, float) else kept[key])
    assert made
