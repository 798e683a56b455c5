"""What accelerators lack or run out of, acted out on the CPU."""

import weakref
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qwidget
from qwidget.numerics.metrics import compare


class Failing(TorchFunctionMode):
    def __init__(self, function, error):
        super().__init__()
        self.function, self.error = function, error

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.function:
            raise self.error
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("MPS backend out of memory (MPS allocated: 8 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    ],
)
@pytest.mark.parametrize(("method", "is_checked"), [("estimate", False), ("exact", False), ("exact", True)])
def test_running_out_of_memory_is_raised_and_leaves_no_mark(error, method, is_checked):
    torch.manual_seed(0)
    analysis = qwidget.analyze(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 4))
    if is_checked:
        analysis.coverage()
    function = torch.autograd.grad if method == "estimate" else nn.functional.linear
    with Failing(function, error), pytest.raises(qwidget.QwidgetError, match=r"ran out of memory.*memory_limit"):
        analysis.sensitivity(method=method)
    table = analysis.sensitivity(variants=[], method=method)
    assert set(table.exact) == {method == "exact"}
    assert table.current_L1.notna().all()
    assert analysis.coverage().empty


class Exhausted(TorchDispatchMode):
    """Every matrix product fails, in a frame that holds a tensor."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.mm):
            held = torch.ones(4)
            self.held = weakref.ref(held)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")
        return func(*args, **(kwargs or {}))


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(8, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda analysis, _: analysis.error(),
        lambda analysis, _: analysis.compare_per_layer(),
        lambda analysis, _: analysis.worst_inputs(),
        lambda analysis, _: analysis.advice(),
        lambda analysis, _: analysis.repair(),
        lambda analysis, _: analysis.tune({"SQNR": 60}),
        lambda analysis, path: analysis.save(path / "a"),
        lambda analysis, path: analysis.to_html(path / "a.html"),
    ],
)
def test_every_call_says_what_to_change_and_frees_what_it_held(call, tmp_path):
    analysis, untouched = (qwidget.analyze(*small()) for _ in range(2))
    analysis.coverage()
    with (
        Exhausted() as mode,
        pytest.raises(qwidget.QwidgetError, match=r"allocate 2.00 GiB\).*smaller batches") as kept,
    ):
        call(analysis, tmp_path)
    assert kept.value.__traceback__ is not None
    assert mode.held() is None
    assert not list(tmp_path.iterdir())
    assert analysis.error().equals(untouched.error())
    assert analysis.summary() == untouched.summary()


def test_analyze_does_not_blame_the_batch():
    with pytest.raises(qwidget.QwidgetError, match=r"^qwidget ran out of memory"):
        qwidget.analyze(*small(), forward=lambda model, x: model(x) + torch.empty(1 << 58))


def test_the_dashboard_says_so_too_and_the_caches_shrink():
    analysis = qwidget.analyze(*small())
    analysis.coverage()
    cache = analysis._study.simulator.cache
    held = cache.size
    with Exhausted():
        dashboard = analysis.widget(background=False)
    assert "ran out of memory" in str(dashboard._session.failure[1])
    assert cache.limit <= held
    dashboard.close()


@pytest.mark.parametrize(("total", "is_copied"), [(10_000, True), (1000, False)])
def test_a_model_that_takes_much_of_the_device_is_not_copied(total, is_copied, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total, available=total))
    model, x = small()
    for choice, expected in ((None, is_copied), (True, True)):
        frozen = qwidget.analyze(model, x, copy_weights=choice)._study.simulator.float_model.frozen(model[0].weight)
        assert (frozen.data_ptr() != model[0].weight.data_ptr()) == expected


class Recurrent(nn.Module):
    def __init__(self, layer, is_packed):
        super().__init__()
        self.rnn, self.is_packed = layer(4, 3, num_layers=2, dropout=0.5, batch_first=True), is_packed

    def forward(self, x):
        if self.is_packed:
            return self.rnn(pack_padded_sequence(x, [5] * len(x), batch_first=True))[0].data.view(5, len(x), 3)[-1]
        return self.rnn(x)[0][:, -1]


class LikeCudnn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.lstm, torch.gru, torch.rnn_tanh) and torch.is_grad_enabled():
            train = args[6 if isinstance(args[3], bool) else 7]
            if not train:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("layer", "is_packed"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_recurrent_layers_are_estimated_where_eval_mode_has_no_backward(layer, is_packed):
    torch.manual_seed(0)
    analysis = qwidget.analyze(Recurrent(layer, is_packed), torch.randn(16, 5, 4))
    with LikeCudnn():
        estimate = analysis.sensitivity("input", variants=[], method="estimate")
    assert not estimate.exact.any()
    np.testing.assert_allclose(estimate.current_L1, analysis.sensitivity("input", variants=[]).current_L1, rtol=0.05)


class OnMps(torch.Tensor):
    is_mps, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.cpu:
            with torch._C.DisableTorchFunctionSubclass():
                return result.as_subclass(torch.Tensor)
        if func.__name__ != "__get__" and isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        return result


def test_sums_need_no_float64_on_mps():
    x, y = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    assert compare(x.as_subclass(OnMps), y.as_subclass(OnMps), kl=True) == compare(x, y, kl=True)
