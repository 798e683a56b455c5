"""What an output is taken for: a vocabulary's logits, other scores, or no answer at all."""

import math

import pytest
import torch
from torch import nn

import qwidget

IDS = torch.randint(40, (4, 8), generator=torch.Generator().manual_seed(0))


class Reader(nn.Module):
    def __init__(self, width, then):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places, self.kinds = nn.Embedding(40, 16), nn.Embedding(24, 16), nn.Embedding(2, 16)
        self.out, self.then = nn.Linear(16, width), then

    def forward(self, ids):
        return self.then(self.out(self.tokens(ids) + self.places(torch.arange(8)) + self.kinds(ids[:, :1] % 2)))


@pytest.mark.parametrize(
    ("width", "then", "is_vocabulary"),
    [
        (40, lambda y: y, True),
        (40, lambda y: (y.mean(1), y), True),
        (40, lambda y: {"next": y[:, -1]}, True),
        (40, lambda y: (y / 30).tanh().mul(30).log_softmax(-1), True),
        (40, lambda y: y.softmax(-1), False),
        (24, lambda y: {"logits": y}, False),
        (2, lambda y: {"logits": y}, False),
        (10, lambda y: {"logits": y[:, 0]}, False),
    ],
)
def test_kl_is_the_objective_for_a_vocabulary_s_logits_alone(width, then, is_vocabulary):
    table = qwidget.analyze(Reader(width, then), IDS).error()
    assert ("KL" in table) == is_vocabulary
    assert not is_vocabulary or table.KL.notna().sum() == 1


def test_sqnr_is_the_way_back_and_a_saved_analysis_keeps_it(tmp_path):
    model = Reader(40, lambda y: y)
    qwidget.analyze(model, IDS, objective="SQNR").save(tmp_path / "a")
    assert "KL" not in qwidget.load(tmp_path / "a", model, IDS).error()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * math.nan,
        lambda y: y - math.inf,
        lambda y: y + torch.tensor([0, 0, math.inf, 0])[:, None, None],
    ],
)
def test_a_float_model_that_is_not_finite_has_no_number_anywhere(tmp_path, spoil):
    analysis = qwidget.analyze(Reader(40, spoil), IDS, backend="weight_only")
    assert analysis.error()[["SQNR", "L1", "COSINE"]].isna().all(axis=None)
    for method in ("estimate", "exact"):
        assert analysis.sensitivity(variants=[], method=method).current_SQNR.isna().all()
    assert analysis.advice().cause.tolist() == ["non_finite"]
    assert not analysis.tune({"SQNR": 0}).met
    with pytest.raises(qwidget.QwidgetError, match="already NaN or infinite"):
        analysis.repair()
    analysis.save(tmp_path / "a")
    for each in (analysis, qwidget.load(tmp_path / "a")):
        assert "no number, since the float model gives NaN or infinity" in each.summary()


def test_banned_tokens_are_no_fault():
    model = Reader(40, lambda y: y.masked_fill(torch.arange(40) > 5, -math.inf))
    analysis = qwidget.analyze(model, IDS, backend="weight_only")
    assert 0 < analysis.error().KL.iloc[0] < 0.01
    assert "NaN" not in analysis.summary()
