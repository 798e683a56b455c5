"""The Repair button, and the inspector's choices of repairs."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import qwidget

BETWEEN, WEIGHT = ("first", "output"), ("last", "weight")


def analysed():
    """One channel between the two layers is far larger than the rest, and the second layer makes up for it."""
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(first=nn.Linear(8, 8), last=nn.Linear(8, 4)))
    with torch.no_grad():
        model.first.weight[0] *= 50
        model.last.weight[:, 0] /= 50
    return qwidget.analyze(model, torch.randn(64, 8), calibration=torch.randn(256, 8))


def test_the_button_repairs_as_python_does_in_one_undo_step(show):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis)
    screen.click("qw-repair", "Repair")
    screen.dashboard.wait()
    first = fresh.repair().steps.iloc[0]
    assert analysis.recipe == fresh.recipe
    assert f"rescale: +{first.after - first.before:.1f} dB" in screen.text("qw-repair-report")
    assert "rescale" in screen.table().repairs[WEIGHT]
    analysis.undo()
    screen.dashboard.wait()
    assert (analysis.recipe.edits, screen.text("qw-repair-report")) == ((), "")


def test_a_rescale_leaves_no_old_row_or_histogram(show):
    analysis, fresh = analysed(), analysed()
    screen = show(analysis, selected=BETWEEN)
    before = screen.part("qw-range").state.site["edges"][-1]
    screen.dashboard.selected = WEIGHT
    screen.choose("rescale", 0.5)
    screen.choose("gptq", True)
    screen.dashboard.selected = BETWEEN
    screen.dashboard.wait()
    fresh.configure("last", rescale=0.5, rounding="gptq")
    expected = fresh.sensitivity().set_index(["op_name", "fake_stub_type"]).current_SQNR
    np.testing.assert_allclose(screen.table().current, expected[screen.table().index])
    shown = screen.part("qw-range").state.site
    assert shown["edges"][-1] < before / 10
    assert np.abs(shown["edges"]).max() == pytest.approx(shown["grid"]["high"], rel=0.5)
