"""The code for accelerators: its arithmetic on any machine, and the whole of it where there is a GPU."""

import contextlib

import numpy as np
import pytest
import torch

import qwidget
from qwidget.model import turns
from qwidget.model.environment import measuring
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


def test_calibration_never_waits(x):
    there, here = Reading(x.as_subclass(Elsewhere), -1).statistics(), Reading(x, -1).statistics()
    np.testing.assert_equal(vars(there), vars(here))


CUDA = torch.device("cuda")


def flags():
    backends = torch.backends
    ops = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    return [op.fp32_precision for op in ops]


@pytest.fixture
def restored_flags():
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("needs the flags of torch 2.9")
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.usefixtures("restored_flags")
@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_off_while_measuring_and_the_old_flags_can_be_read(choose):
    choose()
    before = flags()
    with measuring(CUDA):
        with measuring(CUDA):
            assert "tf32" not in flags()
        assert "tf32" not in flags()
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
    assert flags() == before


@pytest.mark.usefixtures("restored_flags")
def test_torch_can_export_while_measuring():
    with measuring(CUDA):
        torch.export.export(torch.nn.Tanh(), (torch.ones(2),))
        assert "tf32" not in flags()
    assert torch.backends.mkldnn.enabled
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.usefixtures("restored_flags")
def test_a_background_thread_asks_once_before_it_changes_the_flags():
    asked = []

    def ask():
        asked.append(torch.backends.cudnn.allow_tf32)
        return contextlib.nullcontext()

    for allowed in (True, False):
        torch.backends.cudnn.allow_tf32 = allowed
        with turns.asking(ask), measuring(CUDA), measuring(CUDA):
            pass
    assert asked == [True]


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
