"""A simulated trial of the search for slow parts, and the time that 2,048 logs take.

The trial's measurements come from the whole model with the faults in its fabric, under other constants and
other hashes than the diagnosis has, and with 3% of noise.
"""

import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import flowmodel as fm
from benchmarks.measure import Row, timed
from flowmodel.collectives import CollectiveNetwork
from flowmodel.constants import Constants
from flowmodel.diagnosis.expectation import ClusterTest, Expectation, seconds_of
from flowmodel.diagnosis.parts import FabricParts
from flowmodel.diagnosis.proposals import covering_tests
from flowmodel.diagnosis.search import explain
from flowmodel.fabric import SCALE_OUT, Fabric
from flowmodel.faults.section import parse_faults
from flowmodel.runner import Runner

TITLE = "Diagnosis"
ORDER = 75
NOISE = 0.03
KINDS = ("gpu", "nic", "host", "cable", "switch")
_CHANGED = (
    "nccl.efficiency",
    "network.verbs.efficiency",
    "nccl.channel_rate",
    "nccl.launch_s",
    "nccl.step_s",
)


def cluster(nodes: int, routing: str) -> fm.Scenario:
    fabric = {"kind": "rail_optimized", "nodes": nodes}
    return fm.load({"node": "dgx-h100", "fabric": fabric, "network": {"routing": routing}, "seed": 0})


def other_constants(rng: np.random.Generator) -> Constants:
    shipped = Constants.shipped()
    return shipped.replace({name: shipped[name] * rng.uniform(0.88, 1.0) for name in _CHANGED})


def trial(routing: str, cases: int = 100) -> Counter[str]:
    """Count the cases in which every fault that shows is named, and the healthy ones with a suspect."""
    rng, network = np.random.default_rng(1), Runner().network(cluster(128, routing))
    fabric, count = network.fabric, Counter[str]()
    tests = [test for own in covering_tests(fabric).values() for test in own]
    model, parts = Expectation(network, tests), FabricParts(fabric, {})
    expected = np.array(model.seconds)[:, -1]
    kinds = np.array([parts.name(part)[1] for part in range(len(parts.kind))])
    outer = fabric.network[parts.links.indices[parts.links.indptr[:-1]]] == SCALE_OUT
    kinds[(kinds == "cable") & ~outer] = ""  # those between switches

    def measured(hidden: Sequence[int], seed: int, constants: Constants) -> np.ndarray:
        faults = parse_faults([parts.fault(part, 0.5) for part in hidden])
        return seconds_of(CollectiveNetwork(fabric, network.spec, seed, constants, faults), tests)

    def named(seconds: np.ndarray) -> list[set[int]]:
        found = explain(model, parts, np.log(seconds / expected) + rng.normal(0, NOISE, len(tests)))
        return [{each.part, *(part for part, _ in each.alike)} for each in found.located]

    for case in range(cases):
        seed, constants = 1000 + case, other_constants(rng)
        healthy = seconds_of(network.reseeded(seed).with_constants(constants), tests)
        count["false alarms"] += bool(named(healthy))
        hidden = [int(rng.choice(np.flatnonzero(kinds == rng.choice(KINDS)))) for _ in range(1 + case % 2)]
        seconds = measured(hidden, seed, constants)
        first = set().union(*named(seconds)[: len(hidden)])
        missed = [part for part in hidden if part not in first]
        without = [
            measured(rest, seed, constants)
            if (rest := [each for each in hidden if each != part])
            else healthy
            for part in missed
        ]
        count["all named"] += not missed
        count["all that show named"] += all((seconds / each).max() < 1 + 3 * NOISE for each in without)
        count.update(f"missed {kinds[part]}" for part in missed)
    return count


def write_logs(folder: Path, fabric: Fabric, tests: Sequence[ClusterTest], seconds: np.ndarray) -> None:
    """Write what nccl-tests would print for each test."""
    for number, (test, took) in enumerate(zip(tests, seconds, strict=True)):
        size, places = test.sizes[-1], [divmod(gpu, fabric.node.gpus) for gpu in test.groups[0]]
        figures = f"{took * 1e6:.1f} {size / took / 1e9:.2f} {size / took / 1e9:.2f} 0"
        lines = [
            f"# Collective test starting: {test.op}_perf",
            *(
                f"# Rank {rank} Group 0 Pid 1 on {fabric.hosts[node]} device {device} [0x1b] NVIDIA H100"
                for rank, (node, device) in enumerate(places)
            ),
            "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong",
            f"{size:.0f} {size / 4 / len(places):.0f} float none -1 {figures} {figures}",
            "# Out of bounds values : 0 OK\n",
        ]
        (folder / f"{number}.log").write_text("\n".join(lines))


def many_logs(routing: str) -> Row:
    """Time the diagnosis of 2,048 pairs of hosts, each in a file, of which one host has a slow NIC."""
    scenario, rng = cluster(2048, routing), np.random.default_rng(2)
    sick = Runner().network(
        fm.load(scenario, {"seed": 7, "faults": [{"nic": "node777.nic3", "rate": "200Gb/s"}]})
    )
    order = rng.permutation(2048)
    pairs = np.column_stack([order, np.roll(order, 1)])[:, :, None] * 8 + np.arange(8)
    tests = [ClusterTest("all_gather", [pair.ravel().tolist()]) for pair in pairs]
    seconds = seconds_of(sick, tests) * rng.lognormal(0, NOISE, len(tests))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        write_logs(Path(folder), sick.fabric, tests, seconds)
        took, found = timed(partial(fm.diagnose, scenario, folder), 1, time.process_time)
    return Row(f"2,048 pairwise logs on 16,384 GPUs, {routing}", took, most=30, note=found.headline)


def rows() -> Iterator[Row]:
    for routing in ("spray", "adaptive", "ecmp"):
        count = trial(routing)
        missed = ", ".join(f"{kind} {count[f'missed {kind}']}" for kind in KINDS if count[f"missed {kind}"])
        case = f"Of 100 sick clusters, {routing}: every fault named"
        yield Row(case, count["all named"], "", note=missed and f"missed: {missed}")
        yield Row("The same, but for faults that slow no test", count["all that show named"], "", least=95)
        yield Row(f"Of 100 healthy clusters, {routing}: any suspect", count["false alarms"], "", most=2)
    yield from map(many_logs, ("adaptive", "ecmp"))
