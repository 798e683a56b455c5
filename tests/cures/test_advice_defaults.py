"""Faults that a user meets with no options: float16, a rare expert, a free repair, and a backend that nobody ships."""

import pytest
import torch
from torch import nn

import qwidget


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x):
        result = torch.zeros_like(x)
        for expert, rows in zip(self.experts, (x[:, 0] < 0.5, x[:, 0] >= 0.5), strict=True):
            if rows.any():
                result[rows] = expert(x[rows])
        return result


@pytest.mark.parametrize("tokens", [1, 3])
def test_an_expert_that_calibration_hardly_reached_is_found_to_clip(tokens):
    pool = torch.randn(600, 32)
    calibration = [pool[pool[:, 0] < 0.5], pool[pool[:, 0] >= 0.5][:tokens]]
    backend = qwidget.Backend.preset("w8a8", dynamic=False)
    analysis = qwidget.analyze(Routed(), torch.randn(300, 32), calibration=calibration, backend=backend)
    row = analysis.advice().iloc[0]
    assert (row.op_name, row.cause) == ("experts.1", "clipping")
    assert f"only {32 * tokens} values" in row.message
    assert row.gain_db > 3


def overflowing(gain=3e4):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)).requires_grad_(
        False
    )
    model[0].weight[0] *= 1e3
    model[1].weight[0, 0] = gain
    return model.half()


def test_advice_names_the_op_that_overflows_float16():
    row = qwidget.analyze(overflowing(), torch.randn(16, 32).half(), backend="weight_only").advice().iloc[0]
    assert (row.op_name, row.cause) == ("1", "non_finite")
    assert "overflows float16" in row.message
    assert "bfloat16" in row.fix


def test_a_division_by_zero_is_not_blamed_on_float16():
    model, x = nn.Linear(8, 8).half(), torch.randn(16, 8).half()
    analysis = qwidget.analyze(model, x, backend="weight_only", forward=lambda model, x: 1 / model(x).relu())
    assert "float16" not in analysis.advice().query("cause == 'non_finite'").message.iloc[0]
