"""What the answer says of its choice, and the command around it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowmodel as fm
from flowmodel.designs.crowding import Crowd
from flowmodel.designs.trials import TrialAnswerer
from flowmodel.plot.figures import detached
from flowmodel.spec import shipped

pytestmark = pytest.mark.filterwarnings("ignore::flowmodel.FlowmodelWarning")
COMPUTE_S, RATE = 0.01, 50e9
EXCHANGE = {"name": "<b>=swap", "phases": [{"compute": COMPUTE_S}, {"op": "all_to_all", "size": "24MB"}]}
IDEAL_S = COMPUTE_S + 23e6 / RATE
TAPERED_S = COMPUTE_S + 6 * 18e6 / (2 * RATE)  # a leaf's 6 GPUs each send 18 MB over its 2 uplinks


def question(**changes):
    """24 lone GPUs under switches of 8 ports, with only wire rates, so that times are known by hand."""
    return {
        "node": {"gpu": "h100-sxm", "gpus": 1},
        "gpus": 24,
        "jobs": [EXCHANGE],
        "network": {"ideal": True},
        "catalogue": [
            {"kind": "switch", "name": "S8", "ports": 8, "rate": "400Gb/s", "usd": 7000, "watts": 150},
            {"kind": "nic", "rate": "400Gb/s", "usd": 1000, "watts": 0},
            {"kind": "active", "rate": "400Gb/s", "reach_m": 99, "usd": 500, "watts": 0},
        ],
        "search": {"kind": "clos", "oversubscription": [1, 3], "routing": "weighted"},
        "stress": {"draws": 2, "cables_down": "12.5%", "fragmented": []},
        "slowdown": "8%",
    } | changes


@pytest.fixture(scope="module")
def result():
    return fm.design(question())


def test_the_front_sets_cost_beside_the_gpu_time_that_it_saves(result):
    tapered, full = result.front.to_dict("records")
    assert tapered["chosen"] and tapered["slower_by_share"] == pytest.approx(TAPERED_S / IDEAL_S - 1)
    assert tapered["network_cost_usd"] == 5 * 7000 + 24 * 1000 + (24 + 8) * 500
    assert full["slower_by_share"] == pytest.approx(0, abs=1e-9)
    assert full["extra_cost_usd"] == (10 - 5) * 7000 + (24 - 8) * 500
    assert full["gpu_time_saved_usd"] == pytest.approx(24 * 4 * 365.25 * 24 * 3 * (1 - IDEAL_S / TAPERED_S))
    assert result.bill_of_materials["cost_usd"].sum() == tapered["network_cost_usd"]


def test_a_jobs_loss_is_put_down_to_its_cause(result):
    (job,) = result.jobs.to_dict("records")
    assert (job["time_s"], job["ideal_time_s"]) == pytest.approx((TAPERED_S, IDEAL_S))
    assert (job["nic_share"], job["fabric_share"]) == pytest.approx((0, TAPERED_S / IDEAL_S - 1))
    assert "620 us more exposed" in job["why"] and "leaf-spine links" in job["why"]


def test_a_cable_down_halves_a_leafs_uplinks(result):
    (row,) = result.stress.to_dict("records")
    assert row["slower_by_share"] == pytest.approx((COMPUTE_S + 6 * 18e6 / RATE) / IDEAL_S - 1)


def test_the_choice_does_not_survive_slower_communication(result):
    slower = 1 + shipped("constants/ranges.toml")["range"]["network_slower"]["value"]
    times = [COMPUTE_S + slower * (each - COMPUTE_S) for each in (TAPERED_S, IDEAL_S)]
    row = result.doubts.iloc[0]
    assert row["slower_by_share"] == pytest.approx(times[0] / times[1] - 1)
    assert not row["holds"] and not result.survives and "1:1" in row["best_design"]
    assert fm.design(question(slowdown="20%")).survives
    dearer = result.doubts.set_index("case")["network_cost_usd"]["price of switches +30%"]
    assert dearer == pytest.approx(result.choice["network_cost_usd"] + 0.3 * 5 * 7000)


def test_a_small_job_pays_for_the_copies_that_straddle_leaves():
    """Of six copies on four GPUs, two lie half under each of two leaves. Such a half sends 4 x 6 MB."""
    search = {"kind": "clos", "oversubscription": 3, "routing": "weighted"}
    small = fm.design(question(jobs=[EXCHANGE | {"gpus": 4}], search=search, stress={"cables_down": []}))
    (job,) = small.jobs.to_dict("records")
    assert job["neighbours_share"] == pytest.approx(0, abs=1e-6)  # 2 uplinks carry that within 18 MB's time
    search |= {"oversubscription": 7}
    small = fm.design(question(jobs=[EXCHANGE | {"gpus": 4}], search=search, stress={"cables_down": []}))
    (job,) = small.jobs.to_dict("records")
    assert job["fabric_share"] == pytest.approx(0, abs=1e-9) and job["neighbours_share"] > 0.002
    assert small.stress["slower_by_share"].iloc[-1] > job["slower_by_share"]


def test_fragmenting_moves_whole_domains_and_only_that_share():
    seats = Crowd(2, 40, 4, fragmented=0.25, seed=1).seats(np.arange(40), 80).reshape(20, 4)
    assert sorted(seats.ravel()) == list(range(80)) and (np.diff(seats) == 1).all()
    assert (seats[:, 0] != 4 * np.arange(20)).sum() == 5


def test_a_proposal_competes_and_is_named():
    ring = {"kind": "clos", "radix": 8, "oversubscription": 7, "routing": "weighted"}
    found = fm.design(question(proposals={"quote": ring}))
    assert found.designs.set_index("design")["status"]["quote"] == "on the front"
    assert "Your proposal: quote" in found.verdict
    assert fm.design(question(proposals={"quote": ring}, slowdown="99%")).choice["design"] == "quote"


def test_a_proposal_is_routed_as_its_rivals_are():
    found = fm.design(question(proposals={"quote": {"kind": "clos", "radix": 8}}))
    quote = found.designs.set_index("design").loc["quote"]
    assert quote["routing"] == "weighted" and quote["slower_by_share"] == pytest.approx(0, abs=1e-9)
    assert "with weighted routing" in found.verdict


def test_the_command_writes_scenarios_that_give_its_answer(cli, write, tmp_path):
    write(json.dumps(question()), "q.json")
    answer = json.loads(cli("design", "q.json", "--json", "--scenarios", "chosen", "--out", "all.csv").stdout)
    summary = fm.run(tmp_path / "chosen/b-swap.yaml").summary
    assert summary["time_s"] == pytest.approx(TAPERED_S)
    assert summary["network_cost_usd"] == answer["choice"]["network_cost_usd"]
    assert len((tmp_path / "all.csv").read_text().splitlines()) == 3
    assert "exists" in cli("design", "q.json", "--out", "all.csv", status=2).output
    assert "exists" in cli("design", "q.json", "--scenarios", "chosen", status=2).output
    shown = cli("design", "q.json", "--set", "slowdown=1%", "--set", "budget=80k", status=3).stdout
    assert "The closest is: top-of-rack, 2 tiers of S8, 3:1" in shown and "Bill of materials" in shown


def test_an_interrupted_search_resumes_without_doing_anything_twice(result, tmp_path, monkeypatch):
    done, answer, out = [], TrialAnswerer.answer, tmp_path / "designs.jsonl"

    def counted(self, index):
        if len(done) == 3:
            done.append(None)
            raise KeyboardInterrupt
        done.append(self._trials[index].digest)
        return answer(self, index)

    monkeypatch.setattr(TrialAnswerer, "answer", counted)
    with pytest.raises(KeyboardInterrupt):
        fm.design(question(), out=out)
    with (tmp_path / "designs.jsonl.trials.jsonl").open("a") as journal:
        journal.write('{"case": "cut sho')
    assert fm.design(question(), out=out, resume=True).to_dict() == result.to_dict()
    assert len(done) == len(set(done)) > 5
    count, cheaper = len(done), {"catalogue.0.usd": 100, "jobs.0.weight": 5}
    repriced = fm.design(question(), cheaper, out=out, resume=True)
    assert len(done) == count and repriced.choice["network_cost_usd"] == 5 * 100 + 24 * 1000 + 32 * 500
    assert fm.design(question(), {"jobs.0.repeat": 2}, out=out, resume=True).jobs["time_s"][0] > 0.02


def test_workers_do_not_change_the_answer(result):
    with ThreadPoolExecutor(3) as executor:
        assert fm.design(question(), executor=executor).to_dict() == result.to_dict()


def test_the_report_and_its_plots_show_the_answer(result, tmp_path, monkeypatch):
    with detached():
        bars = fm.plot.design_costs(result).patches
    assert [bar.get_width() for bar in bars[:2]] == result.front["network_cost_usd"].tolist()
    monkeypatch.setattr("flowmodel.reports.page.DPI", 20)
    fm.write_report(result, tmp_path / "design.html")
    page = (tmp_path / "design.html").read_text()
    assert page.count("<img") == 3 and "does not survive" in page
    assert "&lt;b&gt;=swap" in page and "<b>=swap" not in page + result._repr_html_()


def test_a_choice_that_loses_nothing_is_drawn_on_the_scale_of_the_accepted_slowdown():
    idle = fm.design(question(jobs=[{"name": "idle", "phases": [{"compute": "1s"}]}]))
    with detached():
        assert 0.08 < fm.plot.design_risks(idle).get_xlim()[1] < 2 * 0.08


def test_the_report_explains_mfu(monkeypatch):
    from flowmodel.reports.design import design_page

    monkeypatch.setattr("flowmodel.reports.design.picture", lambda _: "")
    layout = {"tp": 1, "cp": 1, "pp": 1, "micro_batch": 1, "recompute": "none", "zero_stage": 1}
    job = {"model": "gpt3-125m", "seq_len": 128, "global_batch": 8, "layout": layout}
    page = design_page(fm.design(question(gpus=8, jobs=[job])))
    assert "<b>MFU</b>: Model FLOPs utilization" in page
