"""Calibration takes short cuts on a list of batches, and must see what it would see in a stream of them."""

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from qwidget.numerics.statistics import Reading


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        h = self.fc(x)
        return h.relu() + h if len(x) == 3 else h.relu()


@pytest.mark.parametrize("sizes", [(8, 8), (8, 3)])
def test_a_later_path_that_unfuses_an_op_gets_the_range_of_all_batches(sizes):
    torch.manual_seed(0)
    model, calibration = Branching(), [torch.randn(sizes[0], 4) * 10, torch.randn(sizes[1], 4)]
    listed, streamed = (
        qwidget.analyze(model, torch.ones(8, 4), calibration=c) for c in (calibration, iter(calibration))
    )
    columns = ["op_name", "fused", "scale"]
    assert (
        listed.sites()
        .query("fake_stub_type == 'output'")[columns]
        .equals(streamed.sites().query("fake_stub_type == 'output'")[columns])
    )
    assert any(listed.sites().fused) == (3 not in sizes)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_large_tensor_is_read_in_parts(axis):
    x = torch.randn(7, 50, 900, generator=torch.Generator().manual_seed(0))
    found, rows = Reading(x, axis).statistics(), x.movedim(axis, 0).flatten(1)
    np.testing.assert_equal(found.channel_range, (rows.amin(1).numpy(), rows.amax(1).numpy()))
    np.testing.assert_equal((found.bins, found.counts), np.unique(x.numpy().view(np.uint32) >> 16, return_counts=True))
