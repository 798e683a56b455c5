"""What the sentence under the headline puts first."""

import html
import re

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


def test_an_unsuited_backend_does_not_wait_for_the_search_and_gives_its_call(show, monkeypatch):
    def failing(*_):
        raise qwidget.QwidgetError("no search")

    monkeypatch.setattr("qwidget.cures.advice.rules.survey", failing)
    torch.manual_seed(0)
    variables = {"qwidget": qwidget, "model": Encoder().eval(), "data": torch.randn(4, 8, 32)}
    screen = show(qwidget.analyze(variables["model"], variables["data"]))
    screen.click("qw-notice", "Dismiss")
    exec(html.unescape(re.search('data-copy="([^"]*)"', screen.markup("qw-cause"))[1]), variables)
    text, other = screen.text("qw-cause"), variables["analysis"]
    assert "does not suit this model. Analyse it under the onnxruntime_dynamic backend" in text
    assert f"at {other.error().SQNR.min():.1f} dB" in text


def test_a_wider_range_is_offered_whichever_site_is_selected(analysis, show, monkeypatch):
    monkeypatch.setattr("qwidget.widgets.panels.advice.advice", lambda *_: (yield) or [])
    screen = show(analysis, output_names="boxes", selected="stem.0")
    assert screen.text("qw-cause").endswith("box_head.mul. More bits will not help.Try a wider range")


def test_a_float_model_s_overflow_is_not_blamed_on_a_site(show):
    torch.manual_seed(0)
    screen = show(qwidget.analyze(overflowing(), torch.randn(16, 32).half(), backend="weight_only"))
    assert screen.text("qw-cause").startswith("The main cause is NaN or infinity at 1. Load the model in bfloat16")
    assert "∞" not in screen.text("qw-headline")
