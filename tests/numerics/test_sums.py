"""The float32 sums against the textbook formulas in float64."""

import math

import pytest
import torch

from qwidget.numerics import metrics
from qwidget.numerics.divergence import divergences
from qwidget.numerics.sums import compare


def logits(noise, spread=3.0, dtype=torch.float32, shape=(6, 30_001)):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator) * spread
    return x.to(dtype), (x + noise * torch.randn(shape, generator=generator)).to(dtype)


def textbook_kl(x, y):
    log_p, log_q = x.double().log_softmax(-1), y.double().log_softmax(-1)
    return torch.where(log_p.exp() == 0, 0, log_p.exp() * (log_p - log_q)).sum(-1)


@pytest.mark.parametrize("spread", [0.1, 3, 12])
@pytest.mark.parametrize("noise", [1e-3, 0.03, 1, 8, 100])
def test_kl_of_each_row(noise, spread):
    x, y = logits(noise, spread)
    torch.testing.assert_close(divergences(x, y), textbook_kl(x, y), rtol=1e-5, atol=1e-14)
    assert compare(x, y, kl=True).divergence == pytest.approx(float(textbook_kl(x, y).sum()), rel=1e-5, abs=0)


def test_a_kl_too_small_for_the_textbook_is_half_the_variance_of_the_change():
    x, y = logits(1e-6)
    p, d = x.double().softmax(-1), y.double() - x.double()
    variance = (p * (d - (p * d).sum(-1, keepdim=True)) ** 2).sum(-1)
    torch.testing.assert_close(divergences(x, y), variance / 2, rtol=1e-5, atol=0)


def test_kl_with_infinities_keeps_the_shape_of_the_positions():
    x, y = logits(0.01)
    x[:, 5] = y[:, 5] = -math.inf
    y[1, 6], y[2, 6], x[3, 6] = -math.inf, math.nan, -math.inf
    x[4, 0] = math.nan
    y[4] = x[4]
    expected = textbook_kl(x, y)
    expected[2], expected[4] = math.inf, 0
    assert expected[1] == math.inf
    torch.testing.assert_close(divergences(x.view(2, 3, -1), y.view(2, 3, -1)), expected.view(2, 3), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("noise", "scale", "gain", "dtype"),
    [
        (1e-4, 1, 1, torch.float32),
        (0.1, 1, 1, torch.bfloat16),
        (0.1, 1e-25, 1, torch.float32),
        (0.1, 1e25, 1, torch.float32),
        (3, 1, 1e-6, torch.float32),
    ],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_elementwise_metrics(noise, scale, gain, dtype, is_masked):
    x, y = logits(noise, dtype=dtype)
    x, y = x * scale, y * scale * gain
    a, b = x[:, 1:].double(), y[:, 1:].double()
    if is_masked:
        x[:, 0] = y[:, 0] = -math.inf
    sums = compare(x, y) if is_masked else compare(x[:, 1:], y[:, 1:])
    expected = {
        metrics.L1: (a - b).abs().mean(),
        metrics.ATOL: (a - b).abs().max(),
        metrics.NSR: (a - b).square().sum() / a.square().sum(),
    }
    for metric, value in expected.items():
        assert metric.of(sums) == pytest.approx(float(value), rel=1e-6, abs=0)
    distance = float((a / a.norm() - b / b.norm()).square().sum() / 2)
    assert 1 - metrics.COSINE.of(sums) == pytest.approx(distance, rel=1e-4, abs=0)


def test_an_infinity_on_one_side_is_an_infinite_error():
    x, y = logits(0.1)
    y[0, 0] = math.inf
    assert metrics.L1.of(compare(x, y)) == metrics.ATOL.of(compare(x, y)) == math.inf
