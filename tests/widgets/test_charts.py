import numpy as np
import pytest

from qwidget.widgets.charts.figure import shortened
from qwidget.widgets.charts.trend import TrendChart
from qwidget.widgets.charts.worst import SiteBar, WorstSitesChart
from qwidget.widgets.lifetime import close_all


def trend_of(values):
    chart = TrendChart(print)
    ops = [f"op{number}" for number in range(len(values))]
    chart.show(ops, values, np.full(len(values), np.nan), ops[:2], stale=False)
    close_all([chart.figure])
    return chart.figure.marks


@pytest.mark.parametrize("values", [[], [0.0], [np.inf, np.inf], [np.nan, -np.inf, 3, 1e38], np.float16([1, 2])])
def test_a_trend_sends_nothing_that_blanks_a_chart(values):
    _, line, dots, _ = trend_of(values)
    assert line.y.dtype == np.float64
    assert not np.isinf(line.y).any()
    assert np.isfinite(dots.y).all()
    assert -np.inf < line.scales["y"].min < line.scales["y"].max < np.inf


def test_a_long_trend_is_thinned_and_keeps_its_spikes():
    values = np.ones(5000)
    values[[1234, 4321]] = 9, -9
    line = trend_of(values)[1]
    assert len(line.y) <= 400
    assert (line.x[line.y.argmax()], line.x[line.y.argmin()]) == (1234, 4321)


def test_bars_are_split_by_cause_and_an_infinite_one_does_not_flatten_the_rest():
    chart = WorstSitesChart(print)
    sizes = [(np.inf, np.nan), (4.0, 0.25), (2.0, 0.0)]
    chart.show([SiteBar((f"op{size}", "output"), size, share, "", True) for size, share in sizes], ())
    close_all([chart.figure])
    assert chart.figure.marks[0].y.T[:3].tolist() == [[0, 0, 1], [0.25, 0.75, 0], [0, 0.5, 0]]


def test_a_shortened_name_keeps_the_number_of_its_block():
    assert shortened("bert.encoder.layer.11.attention.output.LayerNorm", 22) == "…11…output.LayerNorm"
    assert shortened("bert.encoder.layer.11.add", 22) == "…encoder.layer.11.add"
