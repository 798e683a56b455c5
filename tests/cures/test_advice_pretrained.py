"""Real models get a handful of findings."""

import pytest

import qwidget
from qwidget.demos import pretrained

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]


def test_resnet_is_told_of_its_first_weights_and_its_dead_channels():
    batches = pretrained.photo_batches(3)
    table = qwidget.analyze(pretrained.resnet18(), batches[2:], calibration=batches[:2]).advice()
    assert len(table) <= 5
    assert tuple(table.iloc[0, :3]) == ("layer1.0.conv1", "weight", "outliers")
    assert "bias_overflow" in set(table.cause)


def test_distilberts_outliers_come_as_a_group():
    model, tokenizer = pretrained.distilbert()
    analysis = qwidget.analyze(model, pretrained.review_batches(tokenizer, 1))
    table = analysis.advice()
    group = table.iloc[0]
    assert len(table) <= 5
    assert (group.op_name, group.cause) == ("distilbert.transformer.layer.4.add(1)", "outliers")
    assert "mask each other" in group.message
    analysis.apply(group)
    assert analysis.error().SQNR["logits"] > 20
