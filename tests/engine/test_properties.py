import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from naive import rational, sharing
from naive.problems import SHAPES, crowded, fractional, paths, tied
from scipy import sparse

from flowmodel.engine import Engine, completion_times, max_min_rates, slices, solve, steady

SEEDS = range(int(os.environ.get("FLOWMODEL_TEST_SEEDS", "15")))
CASES = sorted((Path(__file__).parent / "simgrid").glob("*.json"))


def assert_max_min(matrix, capacity, weight, limit, rate):
    """No link is overloaded, and each flow is at its limit or has the top level on some full link."""
    bounded = np.isfinite(capacity)
    matrix, capacity = matrix[bounded], capacity[bounded]
    load, level = matrix @ np.nan_to_num(rate), np.where(matrix > 0, rate / weight, 0)
    assert np.all(load <= capacity * (1 + 1e-11))
    assert np.all((rate >= 0) & (rate <= limit))
    full = (load >= capacity * (1 - 1e-11))[:, None]
    on_top = (matrix > 0) & (level >= level.max(1, keepdims=True) * (1 - 1e-11))
    assert np.all((full & on_top).any(0) | (rate >= limit * (1 - 1e-11)))


def assert_same_times(finish, expected, start):
    assert np.all(np.abs(finish - expected) <= 1e-9 * (expected - start) + 1e-14 * expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_rates_carry_the_max_min_certificate(shape):
    for seed in range(10 * len(SEEDS)):
        p = shape(np.random.default_rng(seed))
        rate = max_min_rates(sparse.csc_array(p.matrix), p.capacity, p.weight, p.limit)
        assert_max_min(p.matrix, p.capacity, p.weight, p.limit, rate)


@pytest.mark.parametrize("shape", SHAPES)
def test_completion_times_match_the_naive_twin(shape):
    for seed in SEEDS:
        p = shape(np.random.default_rng(seed))
        assert_same_times(completion_times(*p), sharing.completion_times(*p), p.start)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("even", [True, False])
def test_flows_that_start_together_match_the_naive_twin(shape, even):
    for seed in SEEDS:
        p = shape(np.random.default_rng(seed))
        p = p._replace(start=np.zeros(len(p.size)), size=7 * p.weight if even else p.size)
        assert_same_times(completion_times(*p), sharing.completion_times(*p), p.start)
        if even:  # which needs no events
            assert solve.steady_times(sparse.csc_array(p.matrix), *p[1:3], p.weight, p.limit) is not None


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("headroom", [0.5, 1.0, 1.4])
def test_rates_from_the_fullest_links_match_the_naive_twin(shape, headroom, monkeypatch):
    monkeypatch.setattr(steady, "_WORTH_GUESSING", 0)
    monkeypatch.setattr(steady, "_HEADROOM", headroom)  # a poor guess must cost only time
    for seed in range(4 * len(SEEDS)):
        p = shape(np.random.default_rng(seed))
        own = np.flatnonzero(p.matrix[np.isfinite(p.capacity)].any(axis=0))[: 3 if seed % 2 else None]
        matrix, weight, limit = p.matrix[:, own], p.weight[own], p.limit[own]
        fullest = np.zeros(len(p.capacity), int), np.zeros((len(own), 1))
        ends = solve.steady_times(
            sparse.csc_array(matrix), p.capacity, 8 * weight, weight, limit, None, fullest
        )
        np.testing.assert_allclose(
            ends, 8 * weight / sharing.rates(matrix, p.capacity, weight, limit), rtol=1e-9
        )


@pytest.mark.parametrize("tied", [False, True])
def test_flows_on_very_many_links_match_the_naive_twin(tied):
    """They are lifted only part of the way at first."""
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        matrix = (rng.random((400, 24)) < np.where(np.arange(24) < 4, 0.7, 0.05)) * 1.0
        capacity, size, weight, start = (
            rng.integers(1, 4, count) * 1.0 if tied else rng.uniform(1, 4, count)
            for count in (400, 24, 24, 24)
        )
        size[:4] *= 4
        engine, limit = Engine(capacity), np.full(24, np.inf)
        columns = engine.add(matrix, size, start, weight)
        engine.run()
        expected = sharing.completion_times(matrix, capacity, size, start, weight, limit)
        assert_same_times(engine.finish_times(columns), expected, start)


@pytest.mark.parametrize("shape", SHAPES)
def test_runs_of_columns_that_share_no_link_are_solved_apart(shape, monkeypatch):
    counts, runs = [], steady._runs
    monkeypatch.setattr(steady, "_ENTRIES_A_RUN", 1)
    monkeypatch.setattr(steady, "_MANY_COLUMNS", 1)
    monkeypatch.setattr(steady, "_runs", lambda *args: counts.append(len(cut := runs(*args))) or cut)
    for seed in SEEDS:
        problems = [shape(np.random.default_rng([seed, each])) for each in range(3)]
        matrix = sparse.block_diag([p.matrix for p in problems], "csc").toarray()
        terms = [
            np.concatenate([getattr(p, name) for p in problems]) for name in ("capacity", "weight", "limit")
        ]
        assert_max_min(matrix, *terms, max_min_rates(matrix, *terms))
    assert min(counts) >= 2


def test_rates_are_exact_beside_weights_twelve_orders_apart():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        matrix, capacity = paths(rng, 5, 8, 3), rng.uniform(1, 9, 5)
        weight = rng.uniform(1, 2, 8) * 2.0 ** rng.choice([0, 40], 8)
        rates = max_min_rates(matrix, capacity, weight)
        assert_max_min(matrix, capacity, weight, np.full(8, np.inf), rates)


def test_rounding_stays_small_over_nine_orders_of_magnitude():
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        matrix, capacity = paths(rng, 5, 8, 3), 10 ** rng.uniform(0, 9, 5)
        size, weight = 10 ** rng.uniform(0, 9, (2, 8))
        expected = rational.completion_times(matrix, capacity, size, weight)
        np.testing.assert_allclose(completion_times(matrix, capacity, size, weight=weight), expected, 1e-12)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_completion_times_match_simgrid(path):
    case = json.loads(path.read_text())
    first = np.cumsum([0, *map(len, case["paths"])])
    shape = len(case["capacity"]), len(case["paths"])
    matrix = sparse.csc_array((np.ones(first[-1]), np.concatenate(case["paths"]), first), shape)
    finish = completion_times(matrix, case["capacity"], case["size"], case["start"])
    assert_same_times(finish, np.array(case["finish"]), np.array(case["start"]))


def change_both(rng, engine, twin, p):
    """Make one random change to the engine and to its twin."""
    flows = len(twin.left)
    some = rng.integers(0, flows, rng.choice([0, 1, 2, 4, flows // 4]))
    match rng.integers(6):
        case 0:
            new = rng.integers(0, len(p.size), rng.integers(0, 30))
            size = np.where(rng.random(len(new)) < 0.05, np.inf, p.size[new])
            terms = p.matrix[:, new], size, twin.now + p.start[new] / 5, p.weight[new], p.limit[new]
            assert list(engine.add(*terms)) == list(range(flows, flows + len(new)))
            twin.add(*terms)
        case 1:
            engine.remove(some)
            twin.open[some] = False
        case 2:
            links = rng.integers(0, len(p.capacity), 2)
            factor = rng.choice([0, 1e-4, 0.3, 1, 1, 2, 2, np.inf])
            twin.capacity[links] = np.minimum(p.capacity[links], 50) * factor
            engine.set_capacity(links, twin.capacity[links])
        case 3:
            twin.weight[some] = rng.uniform(0.5, 3)
            engine.set_weight(some, twin.weight[some])
        case 4:
            twin.limit[some] = rng.choice([0, 0.03, 0.4, np.inf])
            engine.set_limit(some, twin.limit[some])


@pytest.mark.parametrize("shape", [tied, fractional, crowded])
def test_engine_operations_match_the_naive_twin(shape):
    for seed in SEEDS[::2]:
        rng = np.random.default_rng(seed)
        p = shape(rng)
        engine, twin, reported = Engine(p.capacity), sharing.Simulation(p.capacity), []
        engine.add(p.matrix, *p[2:])
        twin.add(p.matrix, *p[2:])
        for _ in range(30):
            for _ in range(rng.integers(3)):
                change_both(rng, engine, twin, p)
            until, everything = twin.now + rng.exponential(2), np.arange(len(twin.left))
            while rng.random() < 0.5:
                done = engine.advance(until)
                assert np.all(engine.finish_times(done) == engine.now) if len(done) else engine.now == until
                reported += list(done)
            reported += list(engine.run(until))
            twin.run(until)
            assert engine.now == until
            np.testing.assert_allclose(engine.finish_times(everything), twin.finish, rtol=1e-9)
            np.testing.assert_allclose(engine.remaining(everything), twin.left, rtol=1e-9, atol=1e-10)
            np.testing.assert_allclose(engine.rates(everything), twin.rates(), rtol=1e-9, atol=1e-12)
        assert sorted(reported) == list(np.flatnonzero(np.isfinite(twin.finish)))
        assert np.all(np.diff(engine.finish_times(reported)) >= 0)


def test_crowded_problems_do_pool_flows():
    p = crowded(np.random.default_rng(0))
    engine, most = Engine(p.capacity), 0
    engine.add(p.matrix, *p[2:])
    while len(engine.advance()):
        state = engine._sharing
        most = max(most, state.links["pooled"][: state.counters["links"][0]].sum())
    assert most >= 16


def test_pausing_for_signals_changes_nothing(monkeypatch):
    problems = [shape(np.random.default_rng(1)) for shape in SHAPES]
    unbroken = [completion_times(*p) for p in problems]
    monkeypatch.setattr(slices, "SLICE_WORK", 1)
    for p, expected in zip(problems, unbroken, strict=True):
        assert_same_times(completion_times(*p), expected, p.start)


def test_independent_parts_give_one_answer_on_any_number_of_threads(monkeypatch):
    rng = np.random.default_rng(0)
    problems = [shape(rng) for shape in SHAPES * 3]
    expected = np.concatenate([sharing.completion_times(*p) for p in problems])
    order = rng.permutation(len(expected))
    matrix = sparse.block_diag([p.matrix for p in problems], "csc")[:, order]
    capacity, *terms = (np.concatenate(arrays) for arrays in list(zip(*problems, strict=True))[1:])
    terms = [values[order] for values in terms]
    monkeypatch.setattr(solve, "PART_ENTRIES", 100)
    answers = []
    for threads in "125":
        monkeypatch.setenv("FLOWMODEL_THREADS", threads)
        answers.append(completion_times(matrix, capacity, *terms))
        assert np.array_equal(answers[-1], answers[0])
    assert_same_times(answers[0], expected[order], terms[1])
    rate = max_min_rates(matrix, capacity, *terms[2:])
    assert_max_min(matrix.toarray(), capacity, *terms[2:], rate)


def test_the_same_holds_with_the_jit_off():
    """As Python, the kernels also have their bounds checked."""
    chosen = "naive_twin or rounding"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    settings = {"NUMBA_DISABLE_JIT": "1", "FLOWMODEL_TEST_SEEDS": "1"}
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
