"""Models that keep state between calls."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import qwidget
from tests.zoo import Wired


def rebinds(m, x):
    m.h = m.cell(x) + 0.9 * m.h
    return m.h


def writes_in_place(m, x):
    m.h.mul_(0.9).add_(m.cell(x))
    return m.h


def augments(m, x):
    m.h *= 0.9
    m.h[:] += m.cell(x)
    return m.h * 1


def starts_from_none(m, x):
    m.h = m.cell(x) + 0.9 * (torch.zeros(1, 4) if m.h is None else m.h)
    return m.h


def appends(m, x):
    m.h.append(m.cell(x))
    return torch.stack(list(m.h)).sum(0)


def writes_into_a_list(m, x):
    return m.h[0].mul_(0.9).add_(m.cell(x)) * 1


def has_a_helper(m, x):
    m.h.layers["last"] = m.cell(x) + 0.9 * m.h.layers["last"]
    return m.h.layers["last"]


def assigns_data(m, x):
    m.h.data = m.cell(x) + 0.9 * m.h
    return m.h * 1


def resizes(m, x):
    m.h.resize_(len(m.h) + 1, 4)[-1:] = m.cell(x)
    return m.h.sum(0, keepdim=True)


def counts_in_an_array(m, x):
    m.h[0] += 1
    return m.cell(x) * float(m.h[0])


def counts(m, x):
    m.h += 1
    return m.cell(x) * m.h


def multiplies_by_its_state(m, x):
    y = m.cell(x)
    read, m.h = y @ m.h, 0.5 * m.h + y.T @ y
    return y + read


FORMS = {
    rebinds: lambda: torch.zeros(1, 4),
    writes_in_place: lambda: torch.zeros(1, 4),
    augments: lambda: torch.zeros(1, 4),
    starts_from_none: lambda: None,
    appends: lambda: collections.deque(maxlen=3),
    writes_into_a_list: lambda: [torch.zeros(1, 4)],
    has_a_helper: lambda: types.SimpleNamespace(layers={"last": torch.zeros(1, 4)}),
    assigns_data: lambda: torch.zeros(1, 4),
    resizes: lambda: torch.zeros(1, 4),
    counts_in_an_array: lambda: np.zeros(1),
    counts: lambda: 0,
    multiplies_by_its_state: lambda: torch.zeros(4, 4),
}
FRAMES = list(torch.randn(6, 1, 4, generator=torch.Generator().manual_seed(0)))


def build(form):
    torch.manual_seed(0)
    model, state = Wired(form, cell=nn.Linear(4, 4)).requires_grad_(False), FORMS[form]()
    if isinstance(state, torch.Tensor):
        model.register_buffer("h", state)
    else:
        model.h = state
    return model


def stream(model, frames=FRAMES):
    return torch.cat([model(frame).clone() for frame in frames])


def rounded(model):
    weight = model.cell.weight
    scale = weight.abs().amax(1) / 127.5
    weight.copy_(torch.fake_quantize_per_channel_affine(weight, scale, torch.zeros(4, dtype=torch.int32), 0, -128, 127))
    return model


@pytest.mark.parametrize("form", FORMS)
def test_the_error_is_that_of_the_stream(form):
    model, expected = build(form), stream(build(form))
    analysis = qwidget.analyze(model, FRAMES, backend="weight_only")
    by_hand = stream(rounded(build(form)))
    assert list(analysis.sites().op_name) == ["cell"]
    assert analysis.error().L1["0"] == pytest.approx((by_hand - expected).abs().mean().item(), rel=1e-4)
    assert analysis.sensitivity(method="auto").current_L1[0] == pytest.approx(analysis.error().L1["0"])
    assert "keeps state between calls, in h." in analysis.summary()
    assert torch.equal(stream(analysis.quantized_model()), by_hand)
    assert torch.equal(stream(model), expected)


@pytest.mark.parametrize("form", FORMS)
def test_quantized_activations_stay_in_the_state(form):
    analysis = qwidget.analyze(build(form), FRAMES, calibration=FRAMES[::-1] + FRAMES)
    errors = (stream(analysis.quantized_model()) - stream(build(form))).abs()
    assert analysis.error().L1["0"] == pytest.approx(errors.mean().item(), rel=1e-4)
    assert analysis.compare_per_layer(batch=4).L1.iloc[-1] == pytest.approx(errors[4].mean().item(), rel=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_each_copy_of_the_quantized_model_has_a_state_of_its_own(form):
    analysis = qwidget.analyze(build(form), FRAMES[:1], backend="weight_only")
    assert "first call only" in analysis.summary()
    expected, first = stream(rounded(build(form))), analysis.quantized_model()
    stream(first, FRAMES[:2])
    assert first.h is not None
    second = copy.deepcopy(first)
    assert torch.equal(stream(first, FRAMES[2:]), expected[2:])
    assert torch.equal(stream(second, FRAMES[2:]), expected[2:])
    assert torch.equal(stream(analysis.quantized_model()), expected)


@pytest.mark.parametrize(
    ("form", "reset"),
    [
        (writes_in_place, lambda m: m.h.zero_()),
        (rebinds, lambda m: m.h.zero_()),
        (assigns_data, lambda m: m.h.zero_()),
        (rebinds, lambda m: setattr(m, "h", torch.zeros(1, 4))),
        (starts_from_none, lambda m: setattr(m, "h", None)),
        (appends, lambda m: m.h.clear()),
        (writes_into_a_list, lambda m: m.h[0].zero_()),
    ],
)
def test_the_state_can_be_reset_as_the_models_can(form, reset):
    quantized = qwidget.analyze(build(form), FRAMES).quantized_model()
    first = stream(quantized)
    for _ in range(2):
        reset(quantized)
        assert torch.equal(stream(quantized), first)


def test_what_a_model_only_stores_is_no_state():
    def run(m, x):
        if m.weight is None:
            m.weight = m.cell.weight.tril()
        m.calls, m.features["last"] = m.calls + 1, nn.functional.linear(x, m.weight)
        return m.features

    analysis = qwidget.analyze(Wired(run, cell=nn.Linear(4, 4), weight=None, calls=0, features={}), FRAMES)
    assert "state" not in analysis.summary()
    assert analysis.coverage().empty
    quantized = analysis.quantized_model()
    assert torch.equal(quantized(FRAMES[0])["last"], quantized(FRAMES[0])["last"])
    assert quantized.calls == 2


def test_a_forward_that_resets_the_state_makes_the_batches_independent():
    analysis = qwidget.analyze(build(appends), FRAMES, forward=lambda m, x: m.h.clear() or m(x))
    assert "state" not in analysis.summary()


def test_a_stream_starts_afresh_where_the_state_does_not_fit():
    batches = [torch.randn(size, 4) for size in (3, 3, 2, 2)]
    analysis = qwidget.analyze(build(starts_from_none), batches, backend="weight_only")
    assert "rejects batch 2 in the state" in analysis.summary()
    exact, found = (
        torch.cat([stream(prepare(build(starts_from_none)), part) for part in (batches[:2], batches[2:])])
        for prepare in (lambda model: model, rounded)
    )
    assert analysis.error().L1["0"] == pytest.approx((exact - found).abs().mean().item(), rel=1e-4)


def test_a_baseline_keeps_its_own_state():
    analysis = qwidget.analyze(build(rebinds), FRAMES, baseline=build(rebinds))
    plain = qwidget.analyze(build(rebinds), FRAMES)
    assert analysis.error().equals(plain.error())
    assert analysis.compare_per_layer().L1.iloc[-1] == plain.compare_per_layer().L1.iloc[-1]


def test_a_state_that_is_passed_in_is_updated_where_it_is():
    class Step(nn.Linear):
        def forward(self, x, total, state):
            state["h"], state["calls"] = super().forward(x) + 0.9 * state["h"], state["calls"] + 1
            return total.add_(state["h"]) * state["gain"]

    def start():
        return torch.ones(1, 4), {"h": torch.ones(1, 4), "calls": 0, "gain": torch.tensor(2.0)}

    def run(model):
        total, state = start()
        gain, outputs = state["gain"], [model(frame, total, state=state) for frame in FRAMES]
        assert state["gain"] is gain
        return outputs, total, state

    model = Step(4, 4).requires_grad_(False)
    analysis = qwidget.analyze(model, (FRAMES[0], *start()))
    analysis.set_dtype("*", "fp32")
    torch.testing.assert_close(run(analysis.quantized_model()), run(model), rtol=0, atol=0)


def test_an_onnx_file_cannot_hold_state_and_is_refused(tmp_path):
    with pytest.raises(qwidget.QwidgetError, match="keeps state between calls"):
        qwidget.analyze(build(rebinds), FRAMES).export_onnx(tmp_path / "step.onnx")
