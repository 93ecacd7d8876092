"""What a notebook shows. `make notebooks` runs real ones."""

import json
import sys
from pathlib import Path

import pytest

import flowmodel as fm

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def test_objects_show_themselves_with_users_text_escaped(phases):
    result = fm.run(phases)
    assert ">20 ms<" in result._repr_html_()
    assert "<th>GPUs</th><td>2</td>" in result.fabric._repr_html_()
    assert "name: &lt;b&gt;$x_1$" in result.scenario._repr_html_()
    assert "&lt;Fabric: 2 " in fm.load({"fabric": result.fabric})._repr_html_()


def test_tables_become_readable(phases, swept):
    table = fm.readable(fm.compare(phases, fm.load(phases, {"node.nic_rate": "200Gb/s"})))
    assert table.loc["time"].tolist() == ["20 ms", "30 ms", "+10 ms", "+50.0%"]
    assert "compute" not in table.index
    assert fm.readable(swept).loc[0, ["node.nic_rate", "time", "total"]].tolist() == [
        "400Gb/s",
        "60 ms",
        "3 GB",
    ]


def shown(widget):
    """The HTML of a panel that a reader can see."""
    if widget.layout.display == "none" or widget.layout.visibility == "hidden":
        return ""
    own = widget.value if type(widget).__name__ == "HTML" else ""
    return own + "".join(map(shown, getattr(widget, "children", ())))


@pytest.fixture
def panel(two_flows, without_pictures):
    pytest.importorskip("ipywidgets")
    return fm.explore(two_flows, {"node.nic_rate": ["200Gb/s", "50GB/s"], "fabric.nodes": [2, 4]})


def test_a_slider_runs_the_scenario_again(panel, two_flows):
    rate, nodes = panel.children[:2]
    assert (rate.label, nodes.label) == ("50GB/s", "4")  # as the scenario has them
    rate.label = "200Gb/s"
    assert panel.result.summary["time_s"] == pytest.approx(0.12)
    assert "With node.nic_rate = 200Gb/s, fabric.nodes = 4. The time is +100.0%" in shown(panel)
    nodes.label = "2"
    assert panel.result is None
    assert "cannot be run" in shown(panel)
    assert "120 ms" not in shown(panel)
    with pytest.raises(fm.InputError, match="nodez is not a known key"):
        fm.explore(two_flows, {"fabric.nodez": [1]})


@pytest.mark.parametrize(
    ("fault", "said"),
    [(KeyboardInterrupt(), "Interrupted"), (ZeroDivisionError("x"), "ZeroDivisionError: x")],
)
def test_old_figures_never_stand_under_new_settings(panel, monkeypatch, fault, said):
    meanwhile = []

    def failing(*_):
        meanwhile.append((shown(panel), panel.result))
        raise fault

    assert "60 ms" in shown(panel)
    with monkeypatch.context() as patch:
        patch.setattr("flowmodel.runner.Runner.run", failing)
        panel.children[0].label = "200Gb/s"
    ((busy, result),) = meanwhile
    assert "Running with node.nic_rate = 200Gb/s" in busy
    assert said in shown(panel)
    assert "60 ms" not in busy + shown(panel)
    assert result is panel.result is None
    next(each for each in panel.children if type(each).__name__ == "Button").click()
    assert "120 ms" in shown(panel)


def test_the_explorer_offers_a_scenarios_cases(panel, two_flows):
    cases = {"slow": {"node.nic_rate": "100Gb/s"}, "usual": {"node.nic_rate": "50GB/s"}}
    both = fm.explore(two_flows | {"sweep": {"cases": cases}})
    assert (both.children[0].options, both.children[0].value) == (("slow", "usual"), "usual")
    both.children[0].value = "slow"
    assert both.result.summary["time_s"] == pytest.approx(0.24)
    one = fm.explore(two_flows | {"sweep": {"cases": {"slow": cases["slow"]}}}, {"fabric.nodes": [4, 8]})
    assert one.children[1].options == ("(as written)", "slow")
    assert one.result.summary["time_s"] == pytest.approx(0.06)


def test_a_slider_starts_at_the_value_of_a_preset(panel, two_flows):
    other = fm.explore(two_flows | {"node": "dgx-h100"}, {"node.nic_rate": ["200Gb/s", "400Gb/s"]})
    assert other.children[0].label == "400Gb/s"


def test_a_results_fabric_shows_the_routing_that_was_used(two_flows):
    fabric = fm.run(fm.load(two_flows, {"network.routing": "spray"})).fabric
    assert "<th>routing</th><td>spray</td>" in fabric._repr_html_()
    assert fabric.describe()["routing"] == "spray"
    assert set(fabric.incidence([0], [2]).data) == {0.5, 1}  # over both spines
    again = fm.run({"fabric": fabric, "flows": two_flows["flows"]})
    assert again.summary["routing"] == again.fabric.routing == fm.run(two_flows).summary["routing"] != "spray"


def test_without_ipywidgets_the_explorer_says_how_to_get_it(two_flows, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(fm.InputError, match=r"pip install 'flowmodel\[notebook\]'"):
        fm.explore(two_flows, {"seed": [0, 1]})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_saved_notebooks_are_small_and_clean(path):
    outputs = [
        output for cell in json.loads(path.read_bytes())["cells"] for output in cell.get("outputs", ())
    ]
    assert outputs
    assert not [each for each in outputs if each["output_type"] == "error" or each.get("name") == "stderr"]
    assert path.stat().st_size < 400_000


def test_a_readable_bill_has_its_rates_in_bits():
    bill = fm.readable(fm.topologies.clos(node="dgx-h100", nodes=2, radix=64).bill_of_materials())
    assert set(bill["rate"]) == {"400 Gb/s"}
    assert not any("_" in item for item in bill["item"])
