"""Weights that are not simply a module's, and models that keep state."""

import gc
import signal
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from tests import zoo
from tests.zoo import Wired


def routed(read):
    def run(m, x):
        chosen = x[:, 0, :3].argmax(1)
        out = torch.zeros_like(x)
        for expert in read(chosen.unique()):
            out[chosen == expert] = F.linear(x[chosen == expert], m.w[expert])
        return out

    return run


def batches():
    """Each has its own size, length and expert."""
    torch.manual_seed(0)
    return [torch.randn(n + 1, n + 2, 6) + 9 * torch.eye(6)[n] for n in range(3)]


@pytest.mark.parametrize(
    ("function", "weights"),
    [
        (routed(torch.Tensor.tolist), 3),
        (routed(iter), 3),
        (lambda m, x: m.w[0, : x.shape[1], : x.shape[1]] @ x, 3),
        (lambda m, x: torch.bmm(x, m.w[0].expand(len(x), 6, 6)), 1),
        (lambda m, x: F.linear(x, m.w[0].type_as(x) * x.new_ones(6, 6).tril()), 1),
        (lambda m, x: F.linear(x, m.w[0] + torch.randn_like(m.w[0])), 0),
        (lambda m, x: torch.vmap(lambda row: row @ m.w[0])(x), 0),
    ],
)
def test_each_batch_runs_with_its_own_weight(function, weights):
    data = batches()
    analysis = qwidget.analyze(Wired(function, w=nn.Parameter(torch.randn(3, 6, 6))), data)
    assert (analysis.sites().fake_stub_type == "weight").sum() == weights
    analysis.set_dtype("*", "qint16")
    assert analysis.error().SQNR["0"] > 70


def test_the_quantized_model_warns_of_ops_that_were_never_analysed():
    data = batches()
    analysis = qwidget.analyze(Wired(routed(iter), w=nn.Parameter(torch.randn(3, 6, 6))), data[0])
    with pytest.warns(UserWarning, match="run in float: linear"):
        analysis.quantized_model()(data[1])


def test_a_cache_in_the_model_is_put_back_whole():
    def run(m, x):
        if m.length != x.shape[1]:
            m.length, m.table = x.shape[1], torch.arange(x.shape[1]).cos()[:, None]
        m.past.append(x)
        return x * m.table * len(m.past)

    model = Wired(run, length=None, table=None, past=[])
    assert qwidget.analyze(model, [zoo.sequences(), zoo.sequences()]).error().SQNR["0"] > 30
    assert (model.length, model.table, model.past) == (None, None, [])


def test_an_array_that_forward_converts_is_an_input():
    model, x = Wired(lambda m, x: m.a(x * 2), **zoo.linears()), zoo.rows()
    converted = qwidget.analyze(model, x.numpy(), forward=lambda m, batch: m(torch.tensor(batch)))
    assert converted.error().equals(qwidget.analyze(model, x).error())


def test_coverage_names_what_cannot_have_a_site():
    def run(m, x):
        return torch.fft.irfft(torch.fft.rfft(m.a.weight[x.to_dense().argmax(1)])) + (x * 2).to_dense()

    analysis = qwidget.analyze(Wired(run, **zoo.linears()), zoo.rows().to_sparse())
    assert {"getitem", "fft_rfft", "mul"} <= set(analysis.coverage().op_name)
    assert np.isfinite(analysis.compare_per_layer().L1).all()


def test_calibration_on_no_samples_is_refused():
    with pytest.raises(qwidget.QwidgetError, match="`calibration` is empty"):
        qwidget.analyze(nn.Linear(6, 2), zoo.rows(), calibration=zoo.rows(0))


def test_per_channel_scales_refuse_another_number_of_channels():
    analysis = qwidget.analyze(nn.Tanh(), zoo.rows())
    analysis.configure("tanh", stub="output", per_channel=True)
    with pytest.raises(qwidget.QwidgetError, match="scales for 6 channels"):
        analysis.quantized_model()(torch.randn(4, 7))


def test_batches_are_freed_without_a_garbage_collection():
    seen = []
    model = Wired(lambda m, x: seen.append(weakref.ref(x)) or x * 2)
    gc.disable()
    try:
        qwidget.analyze(model, zoo.rows(), calibration=zoo.rows())
        assert [reference() for reference in seen] == [None, None]
    finally:
        gc.enable()


def test_an_interrupt_while_torch_switches_modes_is_not_lost(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    handler, push = signal.default_int_handler, torch._C._push_on_torch_dispatch_stack

    def interrupted(mode):
        monkeypatch.undo()
        signal.getsignal(signal.SIGINT)(signal.SIGINT, sys._getframe(1))
        push(mode)

    def run(m, x):
        monkeypatch.setattr(torch._C, "_push_on_torch_dispatch_stack", interrupted)
        return x * 2 + 1

    with pytest.raises(KeyboardInterrupt):
        qwidget.analyze(Wired(run), zoo.rows())
    assert signal.getsignal(signal.SIGINT) is handler
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
