import math

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

from qwidget.numerics import metrics
from qwidget.numerics.metrics import compare, evaluate, parse_metric, pool


def measure(name, x, y):
    return evaluate(parse_metric(name), torch.tensor(x), torch.tensor(y))


@pytest.mark.parametrize("classes", [400, 512])
def test_metrics_match_numpy(classes):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(300, classes)).astype(np.float32)
    y = x + generator.normal(size=x.shape).astype(np.float32) * 0.1
    a, b = x.astype(float), y.astype(float)
    expected = {
        "L1": np.abs(a - b).mean(),
        "ATOL": np.abs(a - b).max(),
        "MSE": ((a - b) ** 2).mean(),
        "COSINE": (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b),
        "NSR": ((a - b) ** 2).sum() / (a**2).sum(),
        "SQNR": 10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()),
        "KL": entropy(softmax(a, 1), softmax(b, 1), axis=1).mean(),
        "top1_agreement": (a.argmax(1) == b.argmax(1)).mean(),
    }
    assert {name: measure(name, x, y) for name in expected} == pytest.approx(expected, rel=1e-6)


def test_pooling_is_one_tensor():
    x, y = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    assert pool([compare(x[:8], y[:8]), compare(x[8:], y[8:])]) == pytest.approx(compare(x, y))


def test_equal_and_zero_tensors():
    assert [measure(name, [0.0], [0.0]) for name in ("COSINE", "SQNR", "L1")] == [1, math.inf, 0]
    assert [measure(name, [0.0], [1.0]) for name in ("COSINE", "SQNR")] == [0, -math.inf]
    assert [measure(name, [1.0], [0.0]) for name in ("COSINE", "SQNR")] == [0, 0]


def test_shared_infinities_are_skipped_and_new_ones_are_the_worst():
    x = [1.0, -math.inf, math.nan]
    assert measure("L1", x, [1.5, -math.inf, math.nan]) == 0.5
    assert measure("SQNR", x, [math.nan, -math.inf, math.nan]) == -math.inf
    assert measure("KL", [0.0, -math.inf], [1.0, -math.inf]) == 0


def test_tensors_of_different_shapes_have_no_number():
    assert all(math.isnan(measure(name, [1.0], [1.0, 1.0])) for name in metrics.METRICS if name != "task_metric")
