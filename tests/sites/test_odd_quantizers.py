"""Quantizers of unusual kinds and in unusual places. The oracle is always the model's own forward pass."""

import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import qwidget
from tests.sites.prepared_models import calibrated, frozen, l1, quantizers_off

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = list(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)))
SIGNED = {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}


class Placed(nn.Module):
    def __init__(self, body, make=tq.FakeQuantize):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.first, self.second = make(), tq.FakeQuantize(quant_min=0, quant_max=15)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def branching(m, x):
    return m.first(m.a(x)) if x.sum() > (DATA[0].sum() + DATA[1].sum()) / 2 else m.second(m.b(x))


PLACES = {
    "one reader is quantized": (lambda m, x: m.a(m.first(x)) + m.b(x), [("a", "input")]),
    "two of three readers are": (lambda m, x: m.a(y := m.first(x)) + m.b(y) + x, [("quantize", "output")]),
    "twice in a row": (lambda m, x: m.b(m.second(m.first(m.a(x)))), [("a", "output"), ("b", "input")]),
    "both operands": (lambda m, x: m.first(x) * m.second(x), [("mul.0", "input"), ("mul.1", "input")]),
    "one quantizer, two tensors": (lambda m, x: m.first(m.b(m.first(m.a(x)))), [("a", "output"), ("b", "output")]),
    "written in place after": (lambda m, x: m.first(y := m.a(x)).add_(1) + y, [("add", "input")]),
    "a transposed weight": (lambda m, x: x @ m.first(m.weight).t(), [("matmul", "weight")]),
    "a constant": (lambda m, x: x + m.first(m.weight[0]), [("add", "weight")]),
    "a weight used twice": (
        lambda m, x: F.linear(F.linear(x, w := m.first(m.weight)), w),
        [("linear", "weight"), ("linear(1)", "weight")],
    ),
    "branches": (branching, [("a", "output"), ("b", "output")]),
}


def assert_is_own_forward(analysis, model):
    own = torch.cat([frozen(model)(x) for x in DATA])
    assert torch.equal(torch.cat([analysis.quantized_model()(x) for x in DATA]), own)
    return own


@pytest.mark.parametrize("name", PLACES)
def test_a_quantizer_anywhere_is_a_site(name):
    body, expected = PLACES[name]
    model = calibrated(Placed(body), DATA)
    analysis = qwidget.analyze(model, DATA)
    sites = analysis.sites()
    assert sorted(zip(sites.op_name, sites.fake_stub_type, strict=True)) == expected
    own = assert_is_own_forward(analysis, model)
    plain = torch.cat([quantizers_off(model)(x) for x in DATA])
    assert analysis.error().L1["0"] == pytest.approx(l1(plain, own), rel=1e-9)
    estimate, exact = (analysis.sensitivity(variants=[], method=method) for method in ("estimate", "exact"))
    assert sorted(estimate.current_SQNR) == pytest.approx(sorted(exact.current_SQNR), abs=1)


def learnable():
    return _LearnableFakeQuantize(tq.MovingAverageMinMaxObserver, quant_min=0, quant_max=255)


KINDS = {
    "int4": (lambda: tq.FakeQuantize(quant_min=-8, quant_max=7, **SIGNED), "qint4"),
    "-127..127": (lambda: tq.FakeQuantize(quant_min=-127, quant_max=127, **SIGNED), "qint8"),
    "int16": (lambda: tq.FakeQuantize(quant_min=-32768, quant_max=32767, dtype=torch.int16), "qint16"),
    "uint16": (lambda: tq.FakeQuantize(quant_min=0, quant_max=65535, dtype=torch.qint32), "qint16"),
    "per channel": (
        lambda: tq.FakeQuantize(tq.MovingAveragePerChannelMinMaxObserver, ch_axis=1, qscheme=torch.per_channel_affine),
        "quint8",
    ),
    "histogram": (tq.default_histogram_fake_quant, "quint8"),
    "learnable": (learnable, "quint8"),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_grid_is_read(name):
    make, dtype = KINDS[name]
    model = calibrated(Placed(lambda m, x: m.first(m.a(x)), make), DATA)
    if name == "learnable":
        model.first.enable_param_learning().scale.data *= 0.7
    analysis = qwidget.analyze(model, DATA)
    assert list(analysis.sites()["dtype"]) == [dtype]
    assert_is_own_forward(analysis, model)


class Flooring(tq.FakeQuantize):
    def forward(self, x):
        super().forward(x)
        return (x / self.scale).floor() * self.scale


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (Flooring, "does not round as"),
        (tq.default_embedding_fake_quant.with_args(ch_axis=1), "not whole numbers"),
        (lambda: tq.FakeQuantize(quant_min=-(2**20), quant_max=2**20, dtype=torch.qint32), "more than 16 bits"),
    ],
)
def test_a_quantizer_that_cannot_be_simulated_stays_on_and_is_reported(make, why):
    model = calibrated(Placed(lambda m, x: m.second(m.b(m.first(m.a(x)))), make), DATA)
    analysis = qwidget.analyze(model, DATA)
    assert_is_own_forward(analysis, model)
    assert list(analysis.sites().op_name) == ["b"]
    assert why in analysis.coverage().set_index("op_name").reason["first"]
    assert "leaves out 1 of the model's quantizers" in analysis.summary()


def test_a_dynamic_quantizer_keeps_picking_its_range():
    model = Placed(lambda m, x: m.a(m.first(x)), tq.default_dynamic_fake_quant).requires_grad_(False)
    analysis = qwidget.analyze(model, DATA)
    assert "for each batch" in analysis.coverage().set_index("op_name").reason["first"]
    assert torch.equal(analysis.quantized_model()(9 * DATA[0]), model(9 * DATA[0]))


def test_a_layer_without_a_qconfig_stays_float_and_is_listed():
    model = tq.QuantWrapper(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))).eval()
    model.qconfig, model.module[1].qconfig = tq.default_qconfig, None
    analysis = qwidget.analyze(calibrated(tq.prepare(model), DATA), DATA)
    assert list(analysis.sites().op_name) == ["input.X", "module.0", "module.0"]
    assert list(analysis.coverage().op_name) == ["module.1"]


def test_a_layer_that_qat_does_not_swap_keeps_its_float_weight_until_flipped():
    model = tq.QuantWrapper(nn.ConvTranspose1d(6, 2, 1))
    model.qconfig = tq.get_default_qat_qconfig("qnnpack")
    model = calibrated(tq.prepare_qat(model), DATA)
    analysis = qwidget.analyze(model, DATA)
    assert list(analysis.sites()["dtype"]) == ["quint8", "fp32", "quint8"]
    assert_is_own_forward(analysis, model)
    analysis.set_dtype("module", "qint8", "weight")
    assert analysis.sites().scale[1] == pytest.approx(model.module.weight.abs().max().item() / 127.5, rel=0.01)


def test_an_observer_among_fake_quantizers_starts_off():
    model = calibrated(Placed(lambda m, x: m.second(m.b(m.first(m.a(x)))), tq.MinMaxObserver), DATA)
    analysis = qwidget.analyze(model, DATA)
    assert list(analysis.sites().dtype) == ["fp32", "quint8"]
    assert torch.equal(analysis.quantized_model()(DATA[0]), frozen(model)(DATA[0]))
    analysis.set_dtype("a", "quint8")
    assert analysis.sites().scale[0] == model.first.calculate_qparams()[0].item()
