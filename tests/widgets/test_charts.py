import numpy as np
import pytest

from qwidget.widgets.charts.figure import shortened
from qwidget.widgets.charts.trend import TrendChart, tick_names
from qwidget.widgets.lifetime import close_all
from qwidget.widgets.panels.worst import bar_lengths


def trend_of(values):
    chart = TrendChart(print)
    ops = [f"op{number}" for number in range(len(values))]
    chart.show(ops, values, np.full(len(values), np.nan), ops[:2], stale=False)
    close_all([chart.figure])
    return chart.figure.marks


@pytest.mark.parametrize("values", [[], [0.0], [np.inf, np.inf], [np.nan, -np.inf, 3, 1e38], np.float16([1, 2])])
def test_a_trend_sends_nothing_that_blanks_a_chart(values):
    _, line, dots, _ = trend_of(values)
    assert not line.visible or line.y.dtype == np.float64
    assert np.isfinite(line.y).all()
    assert np.isfinite(dots.y).all()
    assert -np.inf < line.scales["y"].min < line.scales["y"].max < np.inf


def test_a_long_trend_is_thinned_and_keeps_its_spikes():
    values = np.ones(5000)
    values[[1234, 4321]] = 9, -9
    line = trend_of(values)[1]
    assert len(line.y) <= 400
    assert (line.x[line.y.argmax()], line.x[line.y.argmin()]) == (1234, 4321)


def test_an_infinite_bar_does_not_flatten_the_rest():
    assert bar_lengths(np.array([np.inf, 4.0, 2.0, -1.0])).tolist() == [1, 1, 0.5, 0]


@pytest.mark.parametrize(
    "ops",
    [
        ["block.conv1", "block.conv2", "block.add"],
        [f"bert.encoder.layer.3.{op}" for op in ("attention.output.dense", "intermediate.dense", "output.dense")],
        ["encoder.stages.0.layers.1.conv", "encoder.stages.1.layers.1.conv"],
    ],
)
def test_the_names_along_an_axis_differ(ops):
    assert len(set(tick_names(ops))) == len(ops)


def test_a_brush_goes_once_the_selection_is_another():
    ops, chart, bands = ["a", "b", "c"], TrendChart(print), []
    chart.show(ops, [1, 2, 3], [1, 2, 3], [], stale=False)
    chart.figure.interaction.selected = [-0.1, 1.1]
    for selected in (["a", "b"], ["b"]):
        chart.show(ops, [1, 2, 3], [1, 2, 3], selected, stale=False)
        bands.append(chart.figure.interaction.selected is not None)
    close_all([chart.figure])
    assert bands == [True, False]


def test_a_shortened_name_keeps_the_number_of_its_block():
    assert shortened("bert.encoder.layer.11.attention.output.LayerNorm", 22) == "…11…output.LayerNorm"
    assert shortened("bert.encoder.layer.11.add", 22) == "…encoder.layer.11.add"
