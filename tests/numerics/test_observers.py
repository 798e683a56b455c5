import numpy as np
import pytest
import torch

from qwidget import QwidgetError
from qwidget.numerics.dtypes import QINT8
from qwidget.numerics.grid import Grid
from qwidget.numerics.observers import parse_observer
from qwidget.numerics.statistics import Reading


def statistics(x):
    return Reading(x, None).statistics()


@pytest.fixture
def heavy_tails():
    torch.manual_seed(0)
    return torch.distributions.StudentT(3.0).sample((200_000,))


def test_statistics_do_not_depend_on_batching(heavy_tails):
    whole, merged = statistics(heavy_tails), statistics(heavy_tails[:7]).merge(statistics(heavy_tails[7:]))
    assert (whole.range, whole.bins.tolist(), whole.counts.tolist()) == (
        merged.range,
        merged.bins.tolist(),
        merged.counts.tolist(),
    )
    assert len(whole.bins) < 5000


def test_ranges_come_from_finite_values():
    found = Reading(torch.tensor([[1.0, -torch.inf], [torch.nan, -2.0]]), -1).statistics()
    assert (found.range, found.non_finite) == ((-2, 1), 2)
    assert np.array(found.channel_range).tolist() == [[1, -2], [1, -2]]


@pytest.mark.parametrize("percentile", [99.0, 99.99])
def test_percentiles_match_numpy_in_both_tails(heavy_tails, percentile):
    x = heavy_tails - 2
    observer = parse_observer(("percentile", percentile))
    tail = (100 - percentile) / 2
    affine = observer.choose(statistics(x), symmetric=False, bits=8)
    assert affine == pytest.approx(np.percentile(x, [tail, 100 - tail]), rel=0.03)
    low, _ = observer.choose(statistics(x), symmetric=True, bits=8)
    assert -low == pytest.approx(np.percentile(x.abs(), percentile), rel=0.01)


def test_a_huge_mask_does_not_blur_the_histogram():
    x = torch.cat([torch.linspace(-3, 3, 9999), torch.tensor([-3e38])])
    assert statistics(x).quantile(0.75) == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("symmetric", [True, False])
def test_mse_is_as_good_as_a_search_on_the_data(symmetric):
    torch.manual_seed(0)
    x = torch.distributions.Laplace(0.5, 1.0).sample((100_000,))

    def error(low, high):
        return (Grid.from_range(QINT8, low, high, symmetric=symmetric)(x) - x).square().mean()

    best = min(error(x.min() * a, x.max() * b) for a in np.linspace(0.5, 1, 8) for b in np.linspace(0.5, 1, 8))
    assert error(*parse_observer("mse").choose(statistics(x), symmetric=symmetric, bits=8)) <= best * 1.02


def test_entropy_cuts_outliers_and_keeps_the_bulk():
    torch.manual_seed(0)
    x = torch.cat([torch.randn(200_000), torch.tensor([40.0, -50.0])])
    low, high = parse_observer("entropy").choose(statistics(x), symmetric=True, bits=8)
    assert 3 < high == -low < 10
    assert parse_observer("entropy").choose(statistics(torch.rand(50_000)), symmetric=False, bits=8)[1] > 0.97


@pytest.mark.parametrize("name", ["percentile", "mse", "entropy"])
@pytest.mark.parametrize("values", [[0.0] * 9, [3.0] * 9, [], [0.0] * 99_999 + [2.0], [-1.0, 1.0], [-5.0, -4.0]])
def test_degenerate_tensors_keep_their_values(name, values):
    x = torch.tensor(values)
    low, high = parse_observer(name).choose(statistics(x), symmetric=True, bits=8)
    assert max(-low, high) == pytest.approx(max(map(abs, values), default=0), rel=0.02)


@pytest.mark.parametrize("spec", ["median", ("percentile", 0.99), ("percentile", "high"), ("mse", 3)])
def test_a_bad_observer_is_refused(spec):
    with pytest.raises(QwidgetError, match=r"observer|percentile"):
        parse_observer(spec)
