"""Each picture shows the figures that it was given."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from small_runs import MEASURED

import flowmodel as fm
from flowmodel.plot.figures import new_figure
from flowmodel.plot.rows import arrange


def texts(artists):
    return [each.get_text().replace(r"\$", "$").strip() for each in artists]


@pytest.mark.parametrize("name", fm.plot.__all__)
def test_a_picture_returns_its_axes_and_refuses_other_things(name, subjects):
    draw, ax = getattr(fm.plot, name), new_figure(8, 4).add_subplot()
    assert draw(subjects[name], ax=ax) is ax
    with pytest.raises(fm.InputError, match=name):
        draw("study.yaml")


def test_links_are_coloured_by_load(two_flows):
    ax = fm.plot.fabric(fm.run(two_flows))
    assert texts(ax.get_yticklabels()) == ["4 GPUs", "2 leaf switches", "2 spine switches"]
    # Of eight NIC links, one is full, one a third and one two thirds.
    assert "NIC\nmean 25.0%, peak 100.0%" in texts(ax.texts)
    busiest = ax.collections[0].get_segments()[-1]
    assert_allclose(busiest[[0, -1]], [[1 / 8, 0], [1 / 4, 1]])  # from GPU 0 to the first leaf


def test_a_large_fabric_is_grouped_and_its_rails_stay_apart():
    fabric = fm.topologies.rail_only(gpus=4096)
    rows, _ = arrange(fabric, 16)
    assert [(row.members, row.per_box) for row in rows] == [(512, 32), (512, 32), (128, 8), (64, 4)]
    spine_lines = [line for line in fm.plot.fabric(fabric).collections[0].get_segments() if line[-1, 1] == 2]
    assert len(spine_lines) == 8 * 2 * 2


def test_a_breakdown_has_the_parts(phases):
    result = fm.run(phases)
    ax = fm.plot.breakdown(result)
    assert set(texts(ax.get_yticklabels())) == {"compute", "data parallel"}
    assert_allclose([bar.get_width() for bar in ax.patches], [0.01, 0.01])
    stacked = fm.plot.breakdown({"a": result, "b": fm.run(fm.load(phases, {"node.nic_rate": "100Gb/s"}))})
    assert_allclose([bar.get_x() + bar.get_width() for bar in stacked.patches[-2:]], [0.02, 0.05])


def test_a_timeline_has_a_box_for_each_pass(pipeline):
    ax = fm.plot.timeline(pipeline)
    assert texts(ax.get_yticklabels()) == ["stage 0", "stage 1"]
    assert sorted(len(boxes.get_paths()) for boxes in ax.collections)[-4:] == [4] * 4  # micro-batches


def test_a_strip_shows_when_a_stream_is_busy(phases):
    strength = fm.plot.timeline(fm.run(phases)).images[0].get_array()[0, :, 3]
    assert_allclose(strength, np.repeat([0, 1], len(strength) // 2), atol=1e-3)


def test_every_brief_exchange_leaves_a_mark(phases):
    """Thirty all-reduces of 20 us, each after a second of compute."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    listed = [{"op": "all_reduce", "size": "1MB"}, {"compute": "1s"}]
    result = fm.run(phases | {"job": {"phases": [{"compute": "1s"}, *30 * listed]}})
    ax = fm.plot.timeline(result)
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3]
    row = pixels[round(ax.transData.transform((0, 0.78))[1]), round(ax.bbox.x0) + 3 : round(ax.bbox.x1) - 3]
    marked = (row < 255).any(axis=1)
    assert (marked[1:] & ~marked[:-1]).sum() == 30


@pytest.mark.parametrize("kind", [np.asarray, sparse.coo_array])
def test_a_large_demand_is_summed_by_blocks(kind):
    matrix = np.random.default_rng(0).random((300, 300))
    cells = fm.plot.demand(kind(matrix)).images[0].get_array()
    assert_allclose(cells, matrix.reshape(75, 4, 75, 4).sum(axis=(1, 3)))


def test_measured_times_become_bus_bandwidth(curve):
    predicted, measured = fm.plot.bus_bandwidth(
        curve, measured={"size_bytes": [1e9], "measured_s": [0.025]}
    ).lines
    assert_allclose(predicted.get_ydata(), 50e9)
    assert_allclose(measured.get_xydata(), [[1e9, 40e9]])


def test_a_distribution_steps_at_each_flow(two_flows):
    (line,) = fm.plot.completion_times(fm.run(two_flows)).lines
    assert_allclose(line.get_xydata(), [[0.04, 0], [0.04, 0.5], [0.06, 1]])


def test_lines_run_in_the_order_of_the_quantity(swept):
    ax = fm.plot.lines(swept)
    assert texts(ax.get_xticklabels()) == ["200Gb/s", "400Gb/s", "1Tb/s"]
    assert texts(ax.get_legend().get_texts()) == list(swept["case"].unique())
    assert_allclose([line.get_ydata() for line in ax.lines], [[0.12, 0.06, 0.024], [0.08, 0.04, 0.016]])
    assert_allclose(fm.plot.lines(swept, by=[]).lines[0].get_ydata(), [0.1, 0.05, 0.02])


def test_a_heat_map_leaves_out_what_failed_or_does_not_fit(swept):
    table = swept.assign(fits=[True] * 5 + [False], time_s=swept["time_s"].mask(swept.index == 0))
    ax = fm.plot.heatmap(table)
    assert_allclose(ax.images[0].get_array().filled(np.nan), [[0.12, np.nan, 0.024], [np.nan, 0.04, 0.016]])
    assert "1 that failed and 1 that do not fit" in " ".join(texts(ax.texts))


def test_a_front_joins_the_unbeaten():
    table = pd.DataFrame({"case": list("abcd"), "time_s": [3, 2, 2.5, 1], "network_cost_usd": [1, 2, 3, 4]})
    assert_allclose(fm.plot.pareto(table).lines[1].get_xydata(), [[1, 3], [2, 2], [4, 1]])
    with pytest.raises(fm.InputError, match="Did you mean time_s"):
        fm.plot.pareto(table, ["times", "network_cost_usd"])


def test_measured_times_are_recovered_from_errors():
    dots = [each.get_offsets()[0] for each in fm.plot.accuracy(MEASURED).collections[1:]]
    assert_allclose(dots, [[1, 1.1], [5, 4]])


def test_a_log_adds_its_measurements(curve, write):
    log = """# Collective test starting: all_reduce_perf
# size count type redop root time algbw busbw #wrong time algbw busbw #wrong
 1000000000 250000000 float sum -1 25000 40.00 40.00 0 25000 40.00 40.00 0
# Out of bounds values : 0 OK
"""
    assert_allclose(fm.plot.bus_bandwidth(curve, measured=write(log)).lines[1].get_xydata(), [[1e9, 40e9]])


def test_a_day_and_the_power_are_split_into_their_parts(whole_run, pipeline):
    day, power = fm.plot.calendar(whole_run), fm.plot.energy(whole_run)
    assert texts(day.get_yticklabels()) == ["useful work", "checkpoints"]
    assert_allclose([bar.get_width() for bar in day.patches], [18, 6], rtol=1e-3)
    drawn = dict(zip(texts(power.get_yticklabels()), [bar.get_width() for bar in power.patches], strict=True))
    assert_allclose([drawn["GPUs"], drawn["hosts"]], [500, 200], rtol=1e-3)
    assert "cooling" not in drawn
    for draw, remedy in ((fm.plot.calendar, "reliability"), (fm.plot.energy, "power")):
        with pytest.raises(fm.InputError, match=remedy):
            draw(pipeline)


def test_ticks_keep_the_digits_of_small_shares(two_flows):
    ax = fm.plot.completion_times(fm.run(two_flows))
    assert [ax.yaxis.get_major_formatter()(share) for share in (0.0025, 0.5)] == ["0.25%", "50%"]
