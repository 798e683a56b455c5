"""A model whose tensors are not all where the analysis runs."""

import pytest
import torch
from torch import nn

import qwidget


def test_code_that_makes_a_tensor_on_another_device_is_told_so():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.ones(4, device="meta")  # as a CPU tensor is under device="cuda"

    with pytest.raises(qwidget.QwidgetError, match=r"(?s)the code in 0 makes .* another device.*device=") as caught:
        qwidget.analyze(nn.Sequential(Shifted(4, 4)), torch.randn(2, 4), device="cpu")
    assert "Mend the batch" not in str(caught.value)


def test_an_offloaded_model_is_refused_as_one():
    model = pytest.importorskip("accelerate").cpu_offload(nn.Sequential(nn.Linear(4, 4)), torch.device("cpu"))
    with pytest.raises(qwidget.QwidgetError, match=r"weights of 0 \(Linear\) are offloaded.*device_map"):
        qwidget.analyze(model, torch.randn(2, 4))
