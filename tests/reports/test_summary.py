"""The summary explains what has no number, for as long as that holds."""

import pytest
import torch
from torch import nn

import qwidget


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(8, 6), function

    def forward(self, x):
        return self.function(self.fc(x))


def analyze(function):
    torch.manual_seed(0)
    return qwidget.analyze(Then(function), torch.randn(32, 8))


def insists(h):
    assert h.max() > 0.5, "too flat"
    return h


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (insists, ["no number, since the model fails", "AssertionError: too flat"]),
        (lambda h: h * 2 if h.max() > 0.5 else h * 3, ["Fallback"]),
    ],
)
def test_a_note_lasts_as_long_as_its_cause(function, told, tmp_path):
    analysis = analyze(function)
    before, gaps = analysis.summary(), analysis.coverage()
    analysis.configure("fc", range=0.1)
    assert all(words in analysis.summary() for words in told)
    analysis.sensitivity(variants="clip")
    analysis.save(tmp_path / "edited")
    analysis.undo()
    analysis.save(tmp_path / "undone")
    for each in (analysis, qwidget.load(tmp_path / "undone")):
        assert each.summary().partition("Note")[2] == before.partition("Note")[2]
        assert each.coverage().equals(gaps)
    analysis.redo()
    for each in (analysis, qwidget.load(tmp_path / "edited")):
        assert all(words in each.summary() for words in told)


def test_empty_cells_of_a_sweep_are_explained():
    analysis = analyze(insists)
    analysis.configure("fc", range=0.1, dtype="fp32")
    assert "too flat" not in analysis.summary()
    assert analysis.sensitivity(variants="qint8").qint8_L1.isna().any()
    assert "too flat" in analysis.summary().partition("in parts of the sweep")[0]


def test_a_changed_shape_is_named_with_both_shapes():
    analysis = analyze(lambda h: {"kept": h[h > 0.5], "places": (h > 0.5).nonzero(), "all": h})
    analysis.configure("fc", range=0.4)
    text = analysis.summary()
    assert "nan" not in text.replace(",", " ").split()
    assert "output kept: no number, since its shape changes" in text
    assert "output places: no number, since its shape changes" in text
    assert "output all: SQNR" in text
    assert ",) to (0,) on batch 0" in text


@pytest.mark.parametrize(
    ("function", "is_shown"),
    [(lambda h: h, False), (lambda h: {"scores": h}, False), (lambda h: {"logits": h}, True), (nn.Softmax(1), True)],
)
def test_agreement_is_only_shown_for_classes(function, is_shown):
    analysis = analyze(function)
    assert ("top-1" in analysis.summary()) == is_shown
    assert "top1_agreement" in analysis.error()


@pytest.mark.parametrize(("size", "is_told"), [(4, False), (5, True)])
def test_groups_that_no_checkpoint_can_hold_are_told_at_once(size, is_told):
    backend = qwidget.Backend.preset("w4a16", group_size=size)
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(12, 10), nn.Linear(10, 4)), torch.randn(8, 12), backend=backend)
    assert ("do not divide the 12 inputs of 0." in analysis.summary()) == is_told
