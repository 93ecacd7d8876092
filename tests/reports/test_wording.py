"""What reports and the terminal say, to a reader who was not there."""

import html
import json
import re
from collections import defaultdict
from types import SimpleNamespace

import pandas as pd
import pytest

import flowmodel as fm
from flowmodel.reports.assumptions import assumptions
from flowmodel.reports.run import drawings, run_page
from flowmodel.reports.sweep import sweep_page

pytestmark = pytest.mark.usefixtures("without_pictures")

# Eight GPUs of twelve, for some 80 days.
LONG_RUN = {
    "node": {"preset": "dgx-h100", "gpus": 2, "nics": 2},
    "fabric": {"kind": "clos", "nodes": 6, "nodes_per_leaf": 2},
    "network": {"routing": "spray"},
    "job": {
        "model": "gpt3-125m",
        "seq_len": 1024,
        "global_batch": 16,
        "tp": 2,
        "pp": 2,
        "dp": 2,
        "train_tokens": 1e12,
    },
    "storage": "lustre",
    "checkpoint": True,
    "reliability": True,
    "power": {"usd_per_gpu_hour": 2},
}


@pytest.fixture(scope="module")
def long_run():
    return fm.run(LONG_RUN)


def words(page):
    """A page's visible text."""
    body = re.sub(r"<(style|script|title)>.*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


@pytest.fixture(params=["page", "notebook", "terminal"])
def shown(request, long_run, cli, write):
    if request.param == "terminal":
        return " ".join(cli("run", write(json.dumps(LONG_RUN), "run.json")).stdout.split())
    return words(run_page(long_run) if request.param == "page" else long_run._repr_html_())


def test_a_long_run_leads_with_days_cost_and_energy_and_explains_its_terms(shown, long_run):
    summary = long_run.summary
    order = [shown.rindex(name) for name in ("calendar days", "GPU cost", "electricity cost", "step time")]
    assert order == sorted(order)
    low, high = (
        summary["calendar_days"] * summary[f"time_{end}_s"] / summary["time_s"] for end in ("low", "high")
    )
    assert order[0] < shown.rindex(f"{low:.3g} to {high:.3g}") < order[1]
    assert re.search(r"energy [\d.]+ MWh \(?[\d.]+ to [\d.]+ MWh", shown)
    for meaning in (
        "Mean time to failure",
        "The share of the calendar that becomes progress",
        "the dense bf16 peak of 989 TFLOP/s",  # NVIDIA's data sheet
        "no saving for the causal mask",
        "The job uses 8 of the cluster's 12 GPUs",
    ):
        assert meaning in shown
    assert "scale_up" not in shown or "NVLink or its like" in shown


def test_the_first_sentence_of_the_page_has_the_days(long_run):
    first = re.search(r'<p class="answer">(.*?)</p>', run_page(long_run))[1]
    assert re.match(r"The whole training run takes [\d.]+ days \(.+? to .+?\)\. Its GPU time costs \$", first)
    assert "MWh" in first


def test_mfu_names_the_peak_of_its_precision():
    fp8 = fm.run(fm.load(LONG_RUN, {"job.precision": "fp8", "reliability": None, "power": None}))
    assert "the dense fp8 peak of 1,979 TFLOP/s" in words(fp8._repr_html_())


def test_one_name_means_one_figure(long_run):
    page, values = run_page(long_run), defaultdict(set)
    for name, value in re.findall(r"<span>([^<]*)</span><b>([^<]*)</b>", page) + re.findall(
        r"<tr><th>([^<]*)</th><td>([^<]*)</td></tr>", page
    ):
        values[name.lower()].add(value)
    assert {name: found for name, found in values.items() if len(found) > 1 and name != "routing"} == {}
    # Two thirds of the network's power is the job's, and a byte of TP crosses two links.
    network = long_run.power.set_index("part").loc["network", "mean_w"]
    assert network == pytest.approx(long_run.summary["network_power_w"] * 8 / 12)
    assert "the job's share of the network" in words(page)
    assert "<td>network</td>" not in page
    assert long_run.traffic["tp_bytes"].sum() == pytest.approx(2 * long_run.summary["tp_bytes"])
    assert words(page).count("TP on links") == 1
    assert "TP bytes sent" in words(page)


def test_a_job_on_the_whole_cluster_has_no_such_caveat(phases):
    assert "of the cluster's" not in words(run_page(fm.run(phases)))


def test_a_capped_job_is_not_told_to_buy_links(phases):
    assert "help most is a higher power cap" in run_page(fm.run(phases | {"power": {"gpu_cap": "300W"}}))


@pytest.mark.parametrize(("micro_batches", "bottleneck"), [(4, "bubble"), (32, "compute")])
def test_a_step_that_is_mostly_bubble_says_so(two_flows, micro_batches, bottleneck):
    """Four stages idle for 3 of m + 3 slots: 43% of the step with 4 micro-batches, and 9% with 32."""
    times = {"forward": "10ms", "backward": "20ms"}
    job = {
        "model": "gpt3-125m",
        "seq_len": 128,
        "global_batch": micro_batches,
        "pp": 4,
        "layer_times": {"dense": times},
    }
    result = fm.run(fm.load(two_flows, {"flows": None, "job": job}))
    assert result.summary["bubble_s"] / result.summary["time_s"] == pytest.approx(
        3 / (micro_batches + 3), abs=0.02
    )
    assert result.summary["bottleneck"] == bottleneck
    assert ("more micro-batches" in run_page(result)) == (bottleneck == "bubble")


def test_flops_are_not_blamed_for_a_bubble():
    job = {"model": "llama3-8b", "seq_len": 4096, "global_batch": 3, "pp": 4}
    summary = fm.run(
        {
            "node": {"preset": "dgx-h100", "gpus": 4, "nics": 4},
            "fabric": {"kind": "clos", "nodes": 1},
            "job": job,
        }
    ).summary
    assert summary["bubble_s"] > 0.45 * summary["time_s"]
    assert summary["bottleneck"] == "bubble"


def test_ties_are_called_ties_and_the_cheapest_is_set_against_the_fastest():
    table = pd.DataFrame(
        {
            "case": list("abcde"),
            "time_s": [10.0, 10.004, 10.15, 10.3, 20.0],
            "network_cost_usd": [9, 8, 5, 2, 1],
            "tokens_per_s": [1, 1, 1, 1, 3],
        }
    )
    text = (
        words(sweep_page(table))
        .replace("\N{LEFT DOUBLE QUOTATION MARK}", "")
        .replace("\N{RIGHT DOUBLE QUOTATION MARK}", "")
    )
    assert "2 points tie for the fastest, within 0.1% of 10 s: b and a. Of these, b has the cheapest" in text
    assert "The cheapest network within 2% of the fastest time, 10 s, is that of c." in text
    assert "By tokens/s, the best is e: 3, against 1 for b." in text
    assert re.search(r"1 \(tie\) b .* 1 \(tie\) a .* 3 c .* 4 d .* 5 e", text)


def test_points_that_cannot_run_are_marked_and_not_ranked():
    table = pd.DataFrame({"case": list("abc"), "time_s": [1.0, None, 3.0], "fits": [False, None, True]})
    assert re.search(r"1 c 3 s 0.0% does not fit a 1 s failed b", words(sweep_page(table)))


def test_points_that_tie_in_time_are_told_apart_by_goodput():
    table = pd.DataFrame({"storage": ["nfs", "lustre", "ceph"], "time_s": 1.0, "goodput": [0.9, 0.95, 0.8]})
    text = words(sweep_page(table))
    assert "All 3 points tie" in text
    assert "storage = lustre: 95.0%, against 80.0% for the point with storage = ceph" in text


def test_a_sweep_shows_the_defaults_that_differ(cli, write, tmp_path):
    cases = {
        "tree": {"fabric": {"kind": "fat_tree", "gpus": 16}},
        "planes": {"fabric": {"kind": "multi_plane", "gpus": 16, "split_nics": True}},
        "older": {"node": "dgx-a100"},
    }
    scenario = {
        "node": {"preset": "dgx-h100", "technology": "roce"},
        "seed": 0,
        "fabric": {"kind": "fat_tree", "gpus": 16},
        "flows": {"list": [{"src": 0, "dst": 15, "bytes": "1GB"}]},
        "sweep": {"cases": cases, "grid": {"flows.list.0.bytes": ["1GB", "2GB"]}},
    }
    said = cli("sweep", write(json.dumps(scenario), "s.json"), "--out", "s.csv", "--report", "s.html").stdout
    table = fm.read_sweep(tmp_path / "s.csv")
    assert table["node.nic_rate"].tolist() == ["400Gb/s"] * 4 + ["200Gb/s"] * 2
    assert "node.gpus" not in table  # eight in each
    for text in (" ".join(said.split()), words((tmp_path / "s.html").read_text())):
        differing = re.search(r"The points also differ in (.*?)\. Part of", text)[1]
        assert {"routing", "technology", "node.gpu", "node.nic_rate"} <= {*re.split(", | and ", differing)}
        assert re.search(r"planes 1GB ((?!tree|older|planes).)*?spray", text)
    scenario["sweep"] = {"grid": {"network.routing": ["ecmp", "spray"]}}
    assert "also differ" not in cli("sweep", write(json.dumps(scenario), "s.json")).stdout


def test_a_presets_setting_is_shown_beside_a_point_that_leaves_it_open(cli, write, tmp_path):
    plain = {"kind": "clos", "gpus": 24576, "radix": 64}
    cases = {"meta": {"fabric": "meta-roce-24k"}, "plain": {"fabric": plain}}
    flows = {"list": [{"src": 0, "dst": 15, "bytes": "1GB"}]}
    scenario = {"node": "dgx-h100", "fabric": plain, "flows": flows, "seed": 0, "sweep": {"cases": cases}}
    said = cli("sweep", write(json.dumps(scenario), "s.json"), "--out", "s.csv", "--workers", "1").stdout
    assert "fabric.core_oversubscription" in said.partition("The points also differ")[2]
    table = fm.read_sweep(tmp_path / "s.csv")
    assert table["fabric.core_oversubscription"].fillna(0).round().tolist() == [7, 0]  # Meta's taper


def test_a_frameworks_defaults_are_shown():
    job = {"model": "gpt3-125m", "seq_len": 128, "global_batch": 8}
    scenario = {"node": "dgx-h100", "fabric": {"kind": "clos", "nodes": 1}, "job": job}
    table = fm.sweep(scenario, {"job.framework": ["megatron", "torchtitan"]})
    assert (
        table["job.zero_stage"].iloc[1] == 3 != table["job.zero_stage"].iloc[0]
    )  # torchtitan shards by FSDP
    several = scenario | {"job": None, "jobs": [job | {"name": "a"}]}
    assert fm.sweep(several, {"jobs.0.framework": ["megatron", "torchtitan"]})["jobs.0.zero_stage"][1] == 3


def test_the_example_of_fabrics_routes_every_design_alike(examples):
    written = fm.load(examples / "compare-fabrics.yaml").to_dict()
    assert written["network"]["routing"]
    assert all(list(case) == ["fabric"] for case in written["sweep"]["cases"].values())


@pytest.mark.parametrize(("seed", "said"), [({}, False), ({"seed": 0}, True), ({"seed": 3}, True)])
def test_only_a_seed_makes_a_result_one_draw(seed, said):
    assert any("one draw" in text for text in assumptions({"version": 1} | seed, ["time_s"], ())) == said


@pytest.mark.parametrize(("slowest_s", "drawn"), [(1.005, False), (1.2, True)])
def test_draws_are_plotted_only_if_they_differ(slowest_s, drawn):
    summary = {"time_s": 1.0, "draws": 3, "p10_time_s": 1.0, "p90_time_s": slowest_s}
    outcome = SimpleNamespace(parts={}, link_bytes_in=None)
    result = SimpleNamespace(summary=summary, tables=["seeds"], outcome=outcome)
    assert (fm.plot.completion_times in [each.func for each in drawings(result)]) == drawn


def test_the_page_of_a_queue_says_what_its_time_is(tmp_path):
    """Two jobs of 100 s each take two of four GPUs, the second from 100 s."""
    from queue_runs import replay

    text = words(run_page(replay(tmp_path, "submit_s gpus duration_s", [(0, 2, 100), (100, 2, 100)])))
    assert "the queue finishes 2 jobs in 200 s. Jobs hold the GPUs for 50.0% of that time." in text
    assert "200 s From the first job's submission to the last job's end." in text


def test_a_sweep_shows_differing_settings_as_typed_and_explains_a_gap(cli, write, tmp_path):
    """The kind `rail_optimized` has no key `rails`, although it has rails."""
    cases = {
        "racks": {"fabric.oversubscription": 3},
        "planes": {"fabric.kind": "multi_plane"},
        "rails": {"fabric.kind": "rail_optimized"},
    }
    scenario = {
        "node": "dgx-h100",
        "fabric": {"kind": "clos", "nodes": 16, "radix": 32},
        "flows": {"list": [{"src": 0, "dst": 127, "bytes": "1GB"}]},
        "sweep": {"cases": cases},
    }
    said = cli("sweep", write(json.dumps(scenario), "s.json"), "--report", "s.html").stdout
    for text in (" ".join(said.split()), words((tmp_path / "s.html").read_text())):
        assert " 3 false" in text
        assert "that point has no such key" in text
