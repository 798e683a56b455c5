"""What ONNX can hold is written as it was simulated, and the rest is refused by site."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from tests import zoo
from tests.export.running import op_types, run, sqnr, stored

pytestmark = pytest.mark.filterwarnings("error:qwidget")


@pytest.fixture(scope="module")
def shared():
    def forward(m, x):
        rows = m.up(m.conv(x).relu()).flatten(2)
        return m.last(m.first(rows).tanh().mean(1))

    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(4, 6, 3), "up": nn.ConvTranspose2d(6, 3, 3), "first": nn.Linear(36, 40)}
    x = zoo.images(16)
    return qwidget.analyze(zoo.Wired(forward, **layers, last=nn.Linear(40, 24)), x), x


@pytest.fixture
def layers(shared):
    shared[0].reset()
    return shared


@pytest.mark.parametrize(
    ("dtype", "kind"), [("qint3", "INT4"), ("quint4", "UINT4"), ("qint7", "INT8"), ("quint12", "UINT16")]
)
def test_a_width_is_stored_in_the_next_type_and_still_clips(layers, path, dtype, kind):
    analysis, x = layers
    analysis.set_dtype("*", "fp32")
    analysis.set_dtype("first", dtype)
    analysis.configure("first", range=0.05)
    analysis.export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    assert stored(path, "first/weight/codes").data_type == getattr(onnx.TensorProto, kind)
    assert sqnr(analysis.quantized_model()(x), run(path, x=x)["0"]) > 55


@pytest.mark.parametrize(("dtype", "symmetric"), [("qint4", True), ("quint4", False), ("qint8", True)])
def test_groups_with_a_short_last_one_on_convs_and_linear_layers(layers, path, dtype, symmetric):
    analysis, x = layers
    analysis.set_dtype("*", "fp32")
    analysis.configure(["conv", "up", "first", "last"], stub="weight", dtype=dtype, group_size=16, symmetric=symmetric)
    analysis.export_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "DequantizeLinear"]
    assert [each.i for node in nodes for each in node.attribute if each.name == "block_size"] == [16] * 4
    assert sorted(stored(path, "first/weight/scale").dims) == [3, 40]
    assert sqnr(analysis.quantized_model()(x), run(path, x=x)["0"]) > 90


def test_a_dynamic_range_follows_the_data(layers, path):
    analysis, x = layers
    analysis.set_dtype("*", "fp32")
    analysis.configure("conv", stub="output", dtype="quint8", symmetric=False, dynamic="tensor")
    analysis.export_onnx(path)
    assert op_types(path).count("DynamicQuantizeLinear") == 1
    assert sqnr(analysis.quantized_model()(9 * x), run(path, x=9 * x)["0"]) > 70


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"stub": "weight", "dtype": "nf4"}, "the weight of first: .*nf4.*qint4 with group_size=64"),
        ({"stub": "output", "dtype": "mxfp8"}, "the output of first: .*mxfp8.*qint8 or fp8"),
        ({"dynamic": "token"}, "the output of first: .*per token.*dynamic='tensor'"),
        ({"dynamic": "tensor"}, "the output of first: .*qint8.*quint8"),
    ],
)
def test_the_rest_is_refused_by_site_with_what_would_fit(layers, path, choices, words):
    analysis, _ = layers
    analysis.configure("first", **choices)
    path.write_text("old")
    for call in (lambda: analysis.export_onnx(path), analysis.benchmark):
        with pytest.raises(qwidget.QwidgetError, match=words):
            call()
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_conv_with_a_zero_point_per_channel_still_runs(layers, path):
    analysis, x = layers
    analysis.configure("conv", stub="weight", symmetric=False)
    analysis.export_onnx(path)
    assert sqnr(analysis.quantized_model()(x), run(path, x=x)["0"]) > 35


def test_bfloat16_steps_in_a_float32_model(path):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = F.gelu(m.a(x))
        return m.b(y.to(torch.bfloat16) + x.bfloat16().erf()).float()

    model, x = zoo.Wired(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 6).bfloat16()), zoo.rows(64)
    analysis = qwidget.analyze(model, x)
    analysis.export_onnx(path)
    assert sqnr(model(x), run(path, x=x)["0"]) == pytest.approx(analysis.error().SQNR["0"], abs=1.5)


def test_weights_that_the_model_makes_from_arrays(path):
    arrays = np.random.default_rng(0).normal(size=(2, 6, 6)).astype(np.float32)

    def forward(m, x):
        for array in arrays:
            x = F.linear(x, torch.from_numpy(array))
        return x

    analysis = qwidget.analyze(zoo.Wired(forward), x := zoo.rows(16))
    analysis.export_onnx(path)
    assert sqnr(analysis.quantized_model()(x), run(path, optimized=False, x=x)["0"]) > 45
