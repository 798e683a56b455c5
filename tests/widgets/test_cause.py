"""What the sentence under the headline puts first."""

import torch
from torch import nn

import qwidget
from tests.cures.test_advice_defaults import Encoder, overflowing, with_an_outlier_channel


def test_a_free_repair_comes_ahead_of_more_bits(show):
    torch.manual_seed(0)
    model = with_an_outlier_channel(60)
    model[1].weight[:, 3] /= 60
    model = nn.Sequential(model[0], model[1])
    analysis = qwidget.analyze(model, torch.randn(64, 64), calibration=torch.randn(256, 64), backend="w8a8")
    cost, screen = analysis.cost(), show(analysis)
    assert "outliers" in screen.text("qw-cause")
    screen.click("qw-cause", "Apply fix")
    assert [bool(edit.rescale) for edit in analysis.recipe.edits] == [True]
    assert analysis.cost().equals(cost)


def test_an_unsuited_backend_comes_first(show):
    torch.manual_seed(0)
    text = show(qwidget.analyze(Encoder().eval(), torch.randn(4, 8, 32))).text("qw-cause")
    assert "does not suit this model" in text
    assert "onnxruntime_dynamic" in text


def test_a_float_model_s_overflow_is_not_blamed_on_a_site(show):
    torch.manual_seed(0)
    screen = show(qwidget.analyze(overflowing(), torch.randn(16, 32).half(), backend="weight_only"))
    assert screen.text("qw-cause").startswith("The main cause is NaN or infinity at 1. Load the model in bfloat16")
    assert "∞" not in screen.text("qw-headline")
