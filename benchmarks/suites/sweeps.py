"""Large sweeps of Llama 3 70B on 1,024 GPUs, through the command line and on two workers."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import EXAMPLES, Row

TITLE = "Sweeps"
DESIGNS = {
    "fabric.oversubscription": [1, 2, 4, 8],
    "node.nic_rate": {"from": "100Gb/s", "to": "1600Gb/s", "factor": 2},
    "network.routing": ["ecmp", "spray"],
    "job.pp": [1, 2, 4, 8, 16],
}


def _sweep(lengths: int, *settings: str) -> tuple[float, int]:
    """The seconds, and the most memory that the processes held together, for 200 points a length."""
    grid = {**DESIGNS, "job.seq_len": {"from": 1024, "to": 1024 + 256 * (lengths - 1), "step": 256}}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "results.csv")
        command = [sys.executable, "-m", "flowmodel", "sweep", EXAMPLES / "llama70b-study.yaml", "--out", out]
        command += ["--workers", "2", "--set", f"sweep={json.dumps({'grid': grid})}"]
        command += [f"--set={each}" for each in settings]
        began, peak = time.perf_counter(), 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
                time.sleep(0.2)
        if process.returncode or len(out.read_text().splitlines()) != 1 + 200 * lengths:
            raise RuntimeError(f"the sweep failed with status {process.returncode}")
        return time.perf_counter() - began, peak


def rows() -> Iterator[Row]:
    small, (seconds, large) = _sweep(5)[1], _sweep(50)
    yield Row("10,000 points by default: 40 networks, 5 layouts, 50 lengths", seconds, most=25)
    yield Row("Its peak memory, with both workers", large, "B")
    yield Row("The same over that of 1,000 points", large / small, "x", most=1.25)
    quick = _sweep(50, "seed=0", "job.evaluator=quick")[0]
    yield Row("Those 10,000 points on one draw, without contention", quick, most=25)
