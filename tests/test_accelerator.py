"""The code for accelerators: its arithmetic on any machine, and the whole of it where there is a GPU."""

import numpy as np
import pytest
import torch

import qwidget
from qwidget.graph.environment import measuring
from qwidget.numerics.dtypes import QINT8
from qwidget.numerics.grid import Grid
from qwidget.numerics.metrics import compare_on_device
from qwidget.numerics.statistics import Reading
from tests import zoo


class Elsewhere(torch.Tensor):
    """A CPU tensor that claims not to be one, and fails if anything waits for its value."""

    is_cpu = False

    def __bool__(self):
        raise AssertionError("this would wait for the device")

    item = __float__ = __int__ = __bool__


@pytest.fixture
def x():
    x = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    x[0, :2] = torch.tensor([torch.nan, -torch.inf])
    return x


def test_quantizing_and_comparing_never_wait(x):
    grid = Grid.from_range(QINT8, -np.ones(4), np.arange(4), symmetric=False, axis=0)
    there = x.as_subclass(Elsewhere)
    found = compare_on_device(there, grid(there), top1=True, kl=True)
    torch.testing.assert_close(found.as_subclass(torch.Tensor), compare_on_device(x, grid(x), top1=True, kl=True))


def test_calibration_never_waits(x):
    there, here = Reading(x.as_subclass(Elsewhere), -1).statistics(), Reading(x, -1).statistics()
    np.testing.assert_equal(vars(there), vars(here))


def test_tf32_is_off_while_measuring():
    def is_on():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    with measuring(torch.device("cuda")):
        with measuring(torch.device("cuda")):
            assert not is_on()
        assert not is_on()
    assert is_on()


def test_a_missing_device_is_refused():
    with pytest.raises(qwidget.QwidgetError, match="cannot be used"):
        qwidget.analyze(*zoo.build("in_place"), device="cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", ["convolutions", "lstm", "self_attention"])
@pytest.mark.parametrize("method", ["exact", "estimate"])
def test_a_gpu_agrees_with_the_cpu(case, method):
    model, data = zoo.build(case)
    tables = [qwidget.analyze(model, data, device=d).sensitivity(variants=[], method=method) for d in ("cpu", "cuda")]
    both = tables[0].merge(tables[1], on=["output", "op_name", "fake_stub_type"])
    np.testing.assert_allclose(both.current_L1_x, both.current_L1_y, rtol=0.3, atol=1e-6)
    assert all(parameter.is_cpu for parameter in model.parameters())
