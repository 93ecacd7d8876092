"""What `plan` promises of its winners, its list, its limits and its command."""

import itertools
import json
import shlex
import shutil

import pytest
from planner_cases import MODEL, RACKS, just_fitting, scenario

import flowmodel as fm
from flowmodel.planning import best_layout
from flowmodel.training.planner.trials import Trials

pytestmark = pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")

NARROW = {"cp": 1, "micro_batch": 1, "recompute": "none", "zero_stage": 1, "virtual_stages": 1}
ONLY = [word for key, value in NARROW.items() for word in ("--only", f"{key}={value}")]


def run_row(source, table, row=0):
    keys = {f"job.{key}": table.to_dict("records")[row][key] for key in table.attrs["keys"]}
    return fm.run(fm.load(source, keys)).summary


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed", "fsdp"])
def test_listed_layouts_are_legal_differ_and_run_as_planned(framework):
    source = scenario(framework=framework, global_batch=8)
    table = fm.plan(source, top=3, cp=1, micro_batch=1)
    assert not table.duplicated([key for key in ("tp", "pp", "schedule") if key in table]).any()
    for row, time_s in enumerate(table["time_s"]):
        summary = run_row(source, table, row)
        assert (summary["time_s"], summary["launchable"]) == (time_s, True)
        assert summary["memory_bytes"] < 0.95 * 5e9


def test_auto_runs_the_winner_and_names_it():
    source = scenario("80GB", global_batch=2, layout=NARROW | {"tp": 4}) | RACKS
    best, auto = fm.plan(source, top=1).to_dict("records")[0], fm.run(source).summary
    assert (auto["time_s"], auto["pp"], auto["placement.align"]) == (best["time_s"], best["pp"], "[4]")
    assert "leaves 4 of the 12 GPUs idle" in best["why"]


def test_what_is_asked_for_by_name_is_searched_though_it_cannot_be_launched():
    with pytest.warns(fm.FlowmodelWarning, match="cannot launch the winner, which has schedule zero_bubble"):
        assert fm.plan(scenario("80GB"), top=1, pp=2, schedule="zero_bubble", **NARROW)["schedule"][0]
    with pytest.warns(fm.FlowmodelWarning, match="can launch no layout"):
        assert len(fm.plan(scenario("80GB"), pp=3, tp=1, dp=1, **NARROW | {"virtual_stages": 2})) == 1


def test_the_margin_of_memory():
    source, bounds = just_fitting(scenario(), dp=4), NARROW | {"tp": 1, "pp": 1}
    assert len(fm.plan(source, **bounds)) == 1
    with pytest.raises(fm.InputError, match="less than the margin of 7%"):
        fm.plan(source, memory_margin=0.07, **bounds)


def test_a_near_tie_goes_to_the_simpler_layout():
    source = scenario("800GB", global_batch=1024, model={**MODEL, "ffn_hidden": 2**20, "vocab": 128})
    bounds = {key: value for key, value in NARROW.items() if key != "virtual_stages"}
    bounds |= {"tp": 1, "pp": 2, "dp": 1, "top": 1, "layers_per_stage": "even"}
    fastest, simplest = (fm.plan(source, tie=tie, **bounds).to_dict("records")[0] for tie in (0, 0.01))
    assert (fastest["virtual_stages"], simplest["virtual_stages"]) == (2, 1)
    assert fastest["time_s"] < simplest["time_s"] < 1.01 * fastest["time_s"]


def test_a_registered_placement_places_each_layout(register):
    def by_traffic(fabric, free, rng, job):
        return free.reshape(2, -1).T.ravel() if job.traffic else free

    register("placement", "by_traffic", by_traffic)
    source = scenario("80GB", placement="by_traffic")
    table = fm.plan(source, top=2, **NARROW)
    assert table["time_s"].tolist() == [run_row(source, table, row)["time_s"] for row in range(2)]


def test_layouts_that_cannot_run_do_not_end_the_search():
    source = scenario("80GB") | {"faults": [{"nic": 7}, {"nic": 6}]}
    with pytest.warns(fm.FlowmodelWarning, match="left out"):
        assert fm.plan(source, top=1, gpus=[4, 8], **NARROW)["gpus"].tolist() == [4]
    with pytest.raises(fm.InputError, match="no path"):
        fm.plan(source, gpus=8, **NARROW)


def test_bounds_are_kept():
    found = fm.plan(
        scenario("80GB", layout={"cp": 1}), tp=[2, 4], pp={"min": 2}, zero_stage=1, recompute="full"
    )
    assert set(found["tp"]) <= {2, 4}
    assert (found["pp"].min(), set(found["cp"]), set(found["zero_stage"])) == (2, {1}, {1})


def test_a_swept_key_is_held_and_dp_limits_the_gpus():
    table = fm.sweep(scenario("80GB", layout=NARROW), grid={"job.pp": [2, 4]})
    assert table["pp"].tolist() == [2, 4]
    assert fm.plan(scenario("80GB", tp=2, dp=2), top=3, **NARROW)["gpus"].max() == 4


def test_if_nothing_fits_the_closest_is_named():
    source, fixed = scenario("1GB"), {"cp": 1, "micro_batch": 1, "virtual_stages": 1, "recompute": "full"}
    cost = fm.CostModel(source)
    least = min(
        cost.step({"tp": tp, "pp": pp, "zero_stage": stage, **fixed}).summary["memory_bytes"]
        for tp, pp, stage in itertools.product((1, 2, 4), (1, 2, 4), (1, 3))
        if 2 <= tp * pp <= 8
    )
    with pytest.raises(fm.InputError, match=f"The closest is .* needs {least / 1e9:.4g} GB"):
        fm.plan(source, **fixed)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"tp": 3}, "has a value of tp that divides the model's .* heads"),
        ({"cp": 3}, "has a value of cp that divides seq_len"),
        ({"layers_per_stage": [50, 51]}, "adds up to the model's"),
        ({"gpus": 7}, "uses 7 GPUs"),
        ({"tpp": 2}, "Did you mean tp"),
        ({"pp": {"min": 4, "max": 2}}, "Swap them"),
        ({"recompute": "ful"}, "'full'"),
        ({"order": ["tp", "tp"]}, "twice"),
        ({"align": [[4, 6]]}, "multiple of the shorter"),
        ({"layers_per_stage": "uneven"}, "Give balanced, even"),
        ({"tp": []}, "has no values"),
        ({"top": 0}, "1 or more"),
        ({"budget_s": "soon"}, "budget_s"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(fm.InputError, match=message):
        fm.plan(scenario(), **bounds)


def test_a_listed_split_needs_its_stages():
    source = scenario("80GB")
    layers = fm.load(source).workload.model.layers
    table = fm.plan(source, top=1, layers_per_stage=[1, layers - 1])
    assert (table["pp"][0], table["layers_per_stage"][0]) == (2, (1, layers - 1))


def test_a_search_that_is_stopped_gives_its_best_so_far(monkeypatch):
    source = scenario("80GB")
    with pytest.warns(fm.FlowmodelWarning, match="stopped early"):
        table = fm.plan(source, budget_s=0)
    assert (len(table), table.attrs["complete"]) == (1, False)
    assert run_row(source, table)["time_s"] == table["time_s"][0]

    weigh, calls = Trials.fitting, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return weigh(*arguments)

    monkeypatch.setattr(Trials, "fitting", interrupted)
    assert not fm.plan(source).attrs["complete"]
    calls = itertools.count()
    with pytest.raises(KeyboardInterrupt):  # a run has no answer to give
        fm.run(fm.load(source, {"job.layout": "auto"}))


def test_the_best_layout_as_overrides_with_a_cutoff_and_an_incumbent():
    source = fm.load(
        scenario("80GB", global_batch=2, layout=NARROW | {"tp": 4}, placement=[0, 1, 2, 3, 4, 5]) | RACKS
    )
    best = best_layout(source)
    assert fm.run(fm.load(source, json.loads(json.dumps(best.overrides)))).summary["time_s"] == best.time_s
    assert best_layout(source, cutoff_s=0.99 * best.time_s) is None
    assert best_layout(source, incumbents=[best.overrides], budget_s=0)[:2] == best[:2]


def test_the_command_prints_the_run_that_it_planned(cli, write):
    path = write(json.dumps(scenario("80GB", order=["pp", "tp"], shard_group=2, zero_stage=1)), "job.json")
    arguments = ["plan", path, *ONLY, "--only", "pp=2..", "--set", "job.tp=2"]
    rows = json.loads(cli(*arguments, "--json", "--top", "4").stdout)["layouts"]
    assert [(row["tp"], row["pp"] >= 2) for row in rows] == [(2, True)] * 3
    command = shlex.split(cli(*arguments).stdout.splitlines()[-1])
    assert json.loads(cli(*command[1:], "--json").stdout)["time_s"] == rows[0]["time_s"]


def test_the_command_explains_its_short_headings(cli, write):
    path = write(json.dumps(scenario("80GB")), "job.json")
    only = ("cp=1", "tp=2", "pp=1", "micro_batch=1", "recompute=full", "recompute_share=0.5")
    shown = cli("plan", path, "--top", 1, *(f"--only={each}" for each in only)).stdout
    assert "share: The share of the layers that are recomputed." in shown
    assert "modules:" not in shown


def test_out_is_a_scenario_that_runs_anywhere_and_replaces_nothing(cli, write, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": MODEL["layers"], "hidden_size": 2048}
    config |= {"num_attention_heads": 4, "intermediate_size": 8192, "vocab_size": 8192}
    write(json.dumps(config), "study/model/config.json")
    source = scenario("80GB", model="model", layout="auto") | {"sweep": {"grid": {"job.layout.tp": [1, 2]}}}
    arguments = [
        "plan",
        write(json.dumps(source), "study/job.json"),
        *ONLY,
        "--set",
        "job.framework.graphs=true",
    ]
    planned = json.loads(cli(*arguments, "--out", "best.yaml", "--json").stdout)["layouts"][0]
    moved = shutil.copy(tmp_path / "best.yaml", write("", "elsewhere/best.yaml"))
    assert fm.load(moved).workload.layout is None
    assert fm.run(moved).summary["time_s"] == planned["time_s"]
    assert "--force" in cli(*arguments, "--out", "best.yaml", status=2).stderr
    cli(*arguments, "--out", "best.yaml", "--force")
    assert "also an input" in cli("plan", "best.yaml", "--out", "best.yaml", "--force", status=2).stderr
