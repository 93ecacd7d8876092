"""The cost model, in CPU time."""

import gc
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import flowmodel as fm
from benchmarks.measure import EXAMPLES, Row, timed

TITLE = "Cost model"
ORDER = 55
STUDY = EXAMPLES / "llama70b-study.yaml"
BATCH, SWAPS = 10_000, 50


def _cpu_s(function: Callable[[], object], repeats: int = 1) -> float:
    gc.collect()  # or one case pays for freeing the cost model of the last
    return timed(function, repeats, time.process_time)[0]


def layouts(count: int) -> list[dict[str, Any]]:
    """Different valid layouts of the study's job on its 1,024 GPUs, in a random order."""
    values = {
        "tp": (1, 2, 4, 8),
        "cp": (1, 2, 4),
        "pp": (1, 2, 4, 8, 16),
        "micro_batch": (1, 2, 4),
        "virtual_stages": (1, 2, 4),
        "zero_stage": (0, 1, 2, 3),
        "recompute": ("none", "selective", "full"),
        "overlap_dp": (False, True),
        "overlap_tp": (False, True),
    }
    valid = [
        keys
        for keys in (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))
        if (keys["pp"] > 1 or keys["virtual_stages"] == 1)
        and keys["tp"] * keys["cp"] * keys["pp"] >= 2 * keys["micro_batch"]
    ]
    return [valid[index] for index in np.random.default_rng(0).permutation(len(valid))[:count]]


def _batch(case: str, overrides: dict[str, Any]) -> Row:
    cost, jobs = fm.CostModel(fm.load(STUDY, overrides)), layouts(BATCH)
    seconds, found = timed(lambda: cost.step_times(jobs), 1, time.process_time)
    note = f"{np.isfinite(found).mean():.0%} fit in memory, and are timed"
    return Row(
        f"A layout in `step_times`, {BATCH:,} on 1,024 GPUs, {case}", seconds / BATCH, most=0.15e-3, note=note
    )


def _swap(case: str, overrides: dict[str, Any]) -> Row:
    cost, random = fm.CostModel(fm.load(STUDY, overrides)), np.random.default_rng(0)
    nodes, placements = random.permutation(128)[:64], []
    for _ in range(SWAPS + 1):
        pair = random.choice(64, 2, replace=False)
        nodes[pair] = nodes[pair[::-1]]
        placements.append((8 * nodes[:, None] + np.arange(8)).ravel())
    cost.step_time(ranks=placements.pop(0))
    seconds = _cpu_s(lambda: [cost.step_time(ranks=ranks) for ranks in placements])
    return Row(f"`step_time` after swapping two nodes of 512 GPUs, {case}", seconds / SWAPS, most=2e-3)


def rows() -> Iterator[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fm.FlowmodelWarning)
        fm.run(fm.load(STUDY, {"fabric.nodes": 64, "job.evaluator": "full"}))  # loads the kernels
    yield _batch("by default", {})
    yield _batch("one draw, no contention", {"seed": 0, "job.evaluator": "quick"})
    yield _swap("by default", {})
    yield _swap("one draw", {"seed": 0})
    cost, sizes = fm.CostModel(STUDY), np.geomspace(1e3, 1e10, 5000).tolist()
    cost.step_time()
    for key, values in {
        "node.gpu.tflops": range(500, 2500, 100),
        "node.nic_rate": [f"{gbps}Gb/s" for gbps in range(80, 880, 40)],
    }.items():
        jobs = [{key: value} for value in values]
        yield Row(
            f"A what-if of `{key}`, and its step", _cpu_s(lambda jobs=jobs: cost.step_times(jobs)) / len(jobs)
        )
    known = _cpu_s(lambda: [cost.collective_time("all_reduce", size, range(64)) for size in sizes], 2)
    yield Row("`collective_time` on a known group, any size", known / len(sizes), most=20e-6)
