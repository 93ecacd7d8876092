"""Whole scenarios at up to 1,048,576 GPUs."""

import os
from collections.abc import Iterator
from unittest import mock

from benchmarks.measure import Row
from benchmarks.scenarios import ZERO_1, Case, collective, seconds_and_peak, step
from benchmarks.table import figure
from flowmodel.engine import solve

TITLE = "Scenarios, from file to answer"
ORDER = 15
ONE_DRAW = {"seed": 1}
FULL = {"job.evaluator": "full"}
CABLES_DOWN = {"faults": [{"links": 0.01}]}
RACKS = {"fabric.rails": False, "fabric.nodes_per_leaf": 4}
HASHED_ALL_TO_ALL = collective("tapered-all-to-all", 16384, "ecmp")
LLAMA_16K = Case("llama405b-16k", ZERO_1)
EXPERTS_16K = Case(
    "llama405b-131k",
    {"fabric.nodes": 2048, "network.flows_per_pair": 1, "job.model": "deepseek-v3", "job.seq_len": 4096}
    | {"job.global_batch": 32768, "job.tp": 1, "job.ep": 64, "job.virtual_stages": 1, "job.zero_stage": 1}
    | {"job.sequence_parallel": False, "job.expert_skew": 2},
)
MILLION = {"job.virtual_stages": 8}
CASES = {
    "Ring all-reduce, 1,024 GPUs, ecmp": (collective("ring", 1024, "ecmp"), 0.02),
    "All-to-all, 1,024 GPUs, ecmp": (collective("tapered-all-to-all", 1024, "ecmp"), 0.03),
    "All-to-all, 16,384 GPUs, spray": (collective("tapered-all-to-all", 16384, "spray"), 1),
    "All-to-all, 16,384 GPUs, ecmp (268 million flows)": (HASHED_ALL_TO_ALL, 1),
    "All-to-all, 16,384 GPUs, wcmp": (collective("tapered-all-to-all", 16384, "wcmp"), 2),
    "Llama 3 70B step, 1,024 GPUs, ecmp": (Case("llama70b-study", ONE_DRAW), 0.03),
    "Llama 3 70B step, 1,024 GPUs, mean over draws": (Case("llama70b-study", RACKS), 0.3),
    "Llama 3 405B step, 16,384 GPUs, ecmp": (LLAMA_16K.changed(ONE_DRAW), 0.3),
    "Llama 3 405B step, 16,384 GPUs, mean over draws": (LLAMA_16K, 1.5),
    "Llama 3 405B step, 16,384 GPUs, full evaluator": (LLAMA_16K.changed(ONE_DRAW | FULL), 1),
    "DeepSeek-V3 step, 16,384 GPUs, uneven experts": (EXPERTS_16K, 1),
    "Llama 3 405B step, 131,072 GPUs, ecmp": (step(2**17), 1.5),
    "Llama 3 405B step, 131,072 GPUs, spray": (step(2**17, "spray"), 1.5),
    "Llama 3 405B step, 131,072 GPUs, full evaluator": (step(2**17).changed(FULL), 8),
    "That step with 1% of cables down, spray": (step(2**17, "spray").changed(CABLES_DOWN), 10),
    "That step with 1% of cables down, adaptive": (step(2**17, "adaptive").changed(CABLES_DOWN), 15),
    "Llama 3 405B step, 1,048,576 GPUs, ecmp": (step(2**20).changed(MILLION), 15),
    "Llama 3 405B step, 1,048,576 GPUs, spray": (step(2**20, "spray").changed(MILLION), 10),
}
GROWTH = {
    "four times the layers": ("llama70b-study", {"job.model.layers": 320}),
    "eight times the micro-batches": ("llama70b-study", {"job.global_batch": 4096}),
    "1,000 times the message": ("ring", {"collective.size": "100GB"}),
}


def _on_threads(threads: int) -> float:
    with mock.patch.dict(os.environ, FLOWMODEL_THREADS=str(threads)):
        return seconds_and_peak(HASHED_ALL_TO_ALL)[0]


def _solves(case: Case) -> int:
    with mock.patch.object(solve, "steady_rates", wraps=solve.steady_rates) as once_a_solve:
        case.run()
    return once_a_solve.call_count


def rows() -> Iterator[Row]:
    peaks = []
    for name, (case, budget) in CASES.items():
        seconds, peak = seconds_and_peak(case)
        peaks.append(peak)
        yield Row(name, seconds, most=budget, note=figure(peak, "B"))
    yield Row("Most memory among these", max(peaks), "B", most=4e9)
    yield Row(
        "The 268 million flows, speed-up on two threads", _on_threads(1) / _on_threads(2), "x", least=1.6
    )
    for name, (example, overrides) in GROWTH.items():
        before = _solves(Case(example, {}))
        yield Row(f"Network solves with {name}", _solves(Case(example, overrides)), "", most=before)
