import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

import qwidget
from tests import zoo

KEY = ["output", "op_name", "fake_stub_type"]


def deep(outputs):
    torch.manual_seed(0)
    layers = [layer for _ in range(14) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(32, outputs)), [torch.randn(32, 32) for _ in range(3)]


@pytest.mark.parametrize("outputs", [2, 100])
def test_estimates_rank_like_measurements(outputs):
    model, data = deep(outputs)
    analysis = qwidget.analyze(model, data)
    both = analysis.sensitivity(variants="qint8", method="estimate").merge(
        analysis.sensitivity(variants="qint8"), on=KEY
    )
    assert spearmanr(both.qint8_L1_x, both.qint8_L1_y).statistic > 0.95
    assert np.abs(both.qint8_SQNR_x - both.qint8_SQNR_y).max() < 1.5


@pytest.mark.parametrize("observer", ["minmax", ("percentile", 99)])
def test_auto_has_the_exact_top_ten(observer):
    model, data = deep(100)

    def sweep(method):
        return qwidget.analyze(model, data, observer=observer).sensitivity(variants=["clip", "round"], method=method)

    auto = sweep("auto")
    assert auto[:10].equals(sweep("exact")[:10])
    assert not auto.exact.all()


def test_without_gradients_it_measures():
    table = qwidget.analyze(*zoo.build("goes_through_numpy")).sensitivity(method="estimate")
    assert table.exact.all()
    table = qwidget.analyze(*zoo.build("rounds_straight_through")).sensitivity(method="estimate")
    assert set(table.op_name[~table.exact]) == {"round", "div", "b"}
    assert qwidget.demo().sensitivity(metrics="top1_agreement", method="estimate").exact.all()


@pytest.mark.parametrize("case", ["write_to_slice", "reuses_a_module", "lstm", "padded_encoder", "masks_with_infinity"])
def test_gradients_pass_through_awkward_models(case):
    analysis = qwidget.analyze(*zoo.build(case, batches=6))
    both = analysis.sensitivity(variants=[], method="estimate").merge(analysis.sensitivity(variants=[]), on=KEY)
    assert not both.exact_x.any()
    float32_noise = 140  # dB; an LSTM has another kernel when it needs gradients
    np.testing.assert_allclose(*(both[f"current_SQNR_{side}"].clip(upper=float32_noise) for side in "xy"), atol=3)
