"""The commands, as a new user meets them."""

import json
import re
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import flowmodel as fm


def test_the_starter_runs_and_sweeps(cli):
    cli("init", "study.yaml")
    assert "The file exists" in cli("init", "study.yaml", status=2).stderr
    shown = cli("run", "study.yaml").stdout
    assert all(
        word in shown for word in ("Where the time goes", "tokens/s", "MFU", "Busiest links", "leaf_spine")
    )
    held = ("--set", "network.routing=spray", "--set", "node.nic_rate=400Gb/s")
    result = cli("sweep", "study.yaml", "--out", "results.csv", *held, "--pareto", "network_cost_usd")
    assert "3/3" in result.stderr and "Wrote 3 rows" in result.stdout
    assert pd.read_csv("results.csv")["pareto"].tolist() == [False, False, True]


def test_json_is_the_summary_alone(cli, examples):
    result = cli("run", examples / "ring.yaml", "--set", "collective.size=200MB", "--json")
    assert json.loads(result.stdout)["time_s"] == pytest.approx(7e-3)


def test_list_has_every_kind_of_name(cli):
    names = json.loads(cli("list", "--json").stdout)
    assert all(names[kind] for kind in ("fabrics", "nodes", "models", "algorithms", "routing", "transports"))
    assert "dgx-h100" in cli("list").stdout


def test_users_text_is_shown_as_typed(cli, examples):
    assert (
        "[bold]:a:"
        in cli("sweep", examples / "ring.yaml", "--set", "sweep={cases: {'[bold]:a:': {}}}").stdout
    )


def test_a_wrong_pareto_column_costs_no_rows(cli, examples):
    sweep = ("sweep", examples / "ring.yaml", "--set", "sweep.grid.seed=[1, 2]", "--out", "results.csv")
    assert "Did you mean time_s?" in cli(*sweep, "--pareto", "time", status=2).stderr
    assert "2 were there already" in cli(*sweep, "--pareto", "time_s", "--resume").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run rng.yaml", "There is no such file. Did you mean ring.yaml?"),
        ("run ring.yaml --set seed", "is not KEY=VALUE"),
        ("run ring.yaml --set collective=null", "There is nothing to run"),
        ("sweep ring.yaml", "There is no sweep"),
        ("sweep ring.yaml --set sweep.grid.collective.gpus=[98,99] --out results.csv", "Every point failed"),
        ("sweep ring.yaml --set sweep.grid.seed=[1] --out results.xlsx", "ends in .csv, .parquet or .jsonl"),
        ("sweep ring.yaml --set sweep.grid.seed=[1] --out no/results.csv", "There is no folder"),
        ("sweep ring.yaml --set sweep.grid.seed=[1] --resume", "--out"),
        ("validate ring.yaml", "is a scenario"),
        ("validate --plot errors.doc", "ends in .png"),
        ("calibrate ring.yaml", "nothing to calibrate to"),
        ("calibrate ring.yaml --step 1s --out ring.yaml --force", "also an input"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_file(cli, examples, write, arguments, message):
    write((examples / "ring.yaml").read_text(), "ring.yaml")
    result = cli(*arguments.split(), status=2)
    assert message in result.stderr and not result.stdout
    assert [path.name for path in Path().iterdir()] == ["ring.yaml"]


def test_every_public_name_exists():
    assert all(getattr(module, name) for module in (fm, fm.extend, fm.plot) for name in module.__all__)


def test_every_package_is_installed(examples):
    root = examples.parent
    folders = (
        path.parent.relative_to(root)
        for top in ("flowmodel", "kernels", "topologies")
        for path in (root / top).rglob("__init__.py")
    )
    found = {
        re.sub(r"^(flowmodel\.?)?", "flowmodel.", ".".join(folder.parts)).rstrip(".") for folder in folders
    }
    assert found == set(
        tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    )


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [("run", "--trace", "a.json"), ("sweep", "--report", "a.html"), ("faults", "--out", "a.csv")],
)
def test_files_are_written_although_the_output_is_closed_early(
    cli, examples, monkeypatch, command, option, name
):
    def closed(*_):
        raise SystemExit(1)  # as click does when a pipe breaks

    monkeypatch.setattr("flowmodel.cli.display.Page.__init__", closed)
    cli(command, examples / "ring.yaml", option, name, "--set", "sweep={grid: {seed: [0, 1]}}", status=1)
    assert Path(name).stat().st_size > 0


def test_the_commands_that_init_suggests_run_in_a_used_folder(cli, write, few_draws):
    write("rows of an earlier study\n", "results.csv")
    suggested = [line.split()[1:] for line in cli("init", "second.yaml").stdout.splitlines()[1:]]
    assert [command[0] for command in suggested] == ["run", "sweep"]
    for command in suggested:
        cli(*command, "--set", "network.routing=spray", "--set", "node.nic_rate=400Gb/s")
    assert Path("results.csv").read_text() == "rows of an earlier study\n"


def test_compare_says_what_it_compares_and_leaves_out_the_count_of_draws(cli, examples):
    path, hashed = examples / "sibling-rings.yaml", {"network.routing": "ecmp", "seeds": 3}
    changes = [f"--with={key}={value}" for key, value in hashed.items()]
    shown = " ".join(cli("compare", path, *changes).stdout.split())
    assert ", and b is the same with network.routing=ecmp and seeds=3." in shown
    assert "worst time" in shown and "worst seed" not in shown
    names = fm.readable(fm.compare(path, fm.load(path, hashed))).index
    assert "worst time" in names and "worst seed" not in names
