"""Draws the README's picture."""

from pathlib import Path

import matplotlib.pyplot as plt

import flowmodel as fm

DOCS = Path(__file__).parent

study = fm.load(DOCS.parent / "examples" / "llama70b-study.yaml", {"job.pp": 4, "job.global_batch": 256})
racks = fm.load(
    study, {"fabric.rails": False, "fabric.nodes_per_leaf": 4, "fabric.oversubscription": 4, "seed": 0}
)
result = fm.run(racks)
table = fm.sweep(racks, {"fabric.oversubscription": [1, 2, 4, 8], "network.routing": ["ecmp", "spray"]})

figure = plt.figure(figsize=(14, 6.6), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=(1, 1.1), wspace=0.04)
top, bottom = right.subplots(2, gridspec_kw={"hspace": 0.08})
fm.plot.fabric(result, left.subplots())
fm.plot.timeline(result, top)
fm.plot.lines(table, ax=bottom)
figure.savefig(DOCS / "overview.png", dpi=100)
