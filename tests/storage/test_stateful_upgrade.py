"""Version 1 measured each batch of a stateful model from its first state. The sample was saved by that release."""

from pathlib import Path

import pytest
import torch
from torch import nn

import qwidget

SAMPLE = Path(__file__).parents[1] / "samples" / "analysis-v1-stateful.qwidget"
BATCHES = list((torch.arange(48.0) * 7 % 13 / 8 - 0.75).view(3, 4, 4))


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4, bias=False)
        self.mix.weight.data = (torch.arange(16.0) * 5 % 11 / 8 - 0.5).view(4, 4)
        self.register_buffer("last", torch.zeros(4, 4))

    def forward(self, x):
        y = self.mix(x) + self.last
        self.last.copy_(y / 2)
        return y


def test_it_opens_with_its_results():
    opened = qwidget.load(SAMPLE)
    assert opened.error().SQNR.item() == pytest.approx(45.41, abs=0.01)
    assert len(opened.sensitivity()) == len(opened.sites())


def test_resuming_names_the_state_and_its_recipe_carries_over():
    with pytest.raises(qwidget.QwidgetError, match="keeps state between calls"):
        qwidget.load(SAMPLE, Echo().eval(), BATCHES)
    afresh = qwidget.analyze(Echo().eval(), BATCHES, recipe=qwidget.load(SAMPLE).recipe)
    assert set(afresh.sites().query("op_name == 'mix'").dtype) == {"qint16"}
