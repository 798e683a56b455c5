"""Models under torchao's `QATConfig`. The oracle is the model's own forward pass."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype import mx_formats
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import qat
from torchao.quantization.qat import IntxFakeQuantizeConfig as Intx
from torchao.quantization.qat.fake_quantizer import IntxFakeQuantizer
from torchao.quantization.quant_primitives import ZeroPointDomain
from torchao.quantization.quantize_.common import KernelPreference

import qwidget

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.randn(4, 5, 128, generator=torch.Generator().manual_seed(0))
TOKENS = Intx(torch.int8, "per_token", is_symmetric=False)
GROUPS = Intx(torch.int4, group_size=32)
TINYGEMM = Intx(
    torch.uint4,
    group_size=32,
    is_symmetric=False,
    zero_point_precision=torch.float32,
    zero_point_domain=ZeroPointDomain.FLOAT,
)


def prepared(dtype=torch.float32, **config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 16)).to(dtype)
    ao.quantize_(model, qat.QATConfig(**config, step="prepare"))
    return model.requires_grad_(False)


def in_float(model, x):
    return nn.functional.linear(model[1](nn.functional.linear(x, model[0].weight, model[0].bias)), *last(model))


def last(model):
    return model[2].weight, model[2].bias


def sqnr(exact, rough):
    return 20 * torch.log10(exact.double().norm() / (exact.double() - rough.double()).norm()).item()


# For each: the dtype and granularity of the input's site, if there is one, and of the weight's.
CONFIGS = {
    "groups": ({"weight_config": GROUPS}, ["qint4 group"]),
    "channels": ({"weight_config": Intx(torch.int8, "per_channel")}, ["qint8 channel"]),
    "3 bits": ({"weight_config": Intx(torch.int3, group_size=64, scale_precision=torch.float16)}, ["qint3 group"]),
    "asymmetric": ({"weight_config": Intx(torch.int4, group_size=32, is_symmetric=False)}, ["qint4 group"]),
    "tinygemm": ({"weight_config": TINYGEMM}, ["quint4 group"]),
    "8da4w": ({"activation_config": TOKENS, "weight_config": GROUPS}, ["qint8 token", "qint4 group"]),
    "int4 weights": ({"base_config": ao.Int4WeightOnlyConfig(group_size=64)}, ["quint4 group"]),
    "intx": ({"base_config": ao.Int8DynamicActivationIntxWeightConfig()}, ["qint8 token", "qint8 group"]),
    "float8": ({"base_config": ao.Float8DynamicActivationFloat8WeightConfig()}, ["fp8 tensor", "fp8 tensor"]),
    "float8 and int4": ({"base_config": ao.Float8DynamicActivationInt4WeightConfig()}, ["fp8 token", "qint4 group"]),
    "mx": (
        {"base_config": mx_formats.MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED)},
        ["mxfp8 group", "mxfp8 group"],
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_simulation_is_the_models_own_forward_pass(name, dtype):
    config, schemes = CONFIGS[name]
    model, x = prepared(dtype, **config), X.to(dtype)
    analysis = qwidget.analyze(model, x)
    sites, stubs = analysis.sites(), ["input", "weight"][-len(schemes) :]
    assert list(sites.op_name + " " + sites.fake_stub_type) == [f"{op} {stub}" for op in "02" for stub in stubs]
    assert list(sites["dtype"] + " " + sites.granularity) == schemes * 2
    assert torch.equal(analysis.quantized_model()(x), model(x))
    assert analysis.error().SQNR.iloc[0] == pytest.approx(sqnr(in_float(model, x), model(x)), abs=0.01)
    for site, quantizer in analysis._history.plan.setting.quantizers.items():
        tensor = model[int(site.name)].weight if site.is_weight else x
        if site.own_quantizer and dtype == torch.float32:
            codes, scale, zero_point = quantizer.encode(tensor)
            values = (codes.view(*scale.shape, -1) - zero_point[..., None]) * scale[..., None]
            assert torch.allclose(values.view(tensor.shape), quantizer(tensor), atol=1e-6)


def test_nvfp4_layers_are_simulated_without_their_kernel():
    model = prepared(base_config=mx_formats.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False))

    def nvfp4(x):
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max() / (448 * 6)).dequantize(x.dtype)

    x = X[0]
    hidden = model[1](nn.functional.linear(nvfp4(x), nvfp4(model[0].weight), model[0].bias))
    analysis = qwidget.analyze(model, x)
    assert list(analysis.sites()["dtype"]) == ["nvfp4"] * 4
    expected = nn.functional.linear(nvfp4(hidden), nvfp4(model[2].weight), model[2].bias)
    assert torch.equal(analysis.quantized_model()(x), expected)


def test_an_embedding_has_its_site():
    model, ids = nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 8)), torch.arange(20).view(4, 5)
    ao.quantize_(model, qat.QATConfig(weight_config=TINYGEMM), lambda module, _: isinstance(module, nn.Embedding))
    analysis = qwidget.analyze(model, ids)
    assert list(analysis.sites().op_name) == ["0"]
    assert list(analysis.coverage().op_name) == ["1"]
    assert torch.equal(analysis.quantized_model()(ids), model(ids))


def test_learned_ranges_are_kept_and_their_clipping_is_told_from_rounding():
    learning = Intx(
        torch.int4, group_size=32, is_dynamic=False, range_learning=True, zero_point_precision=torch.float32
    )
    model = prepared(weight_config=learning)
    with pytest.raises(qwidget.QwidgetError, match="initialize_fake_quantizers"):
        qwidget.analyze(model, X)
    qat.initialize_fake_quantizers(model, (X,))
    scale = model[2].weight_fake_quantizer.scale.data.mul_(0.5)
    analysis = qwidget.analyze(model, X)
    assert torch.equal(analysis.quantized_model()(X), model(X))
    assert np.array_equal(analysis.sites().scale[1], scale.numpy())
    steps, clipping = scale.repeat_interleave(32, 1), copy.deepcopy(model)
    clipping[2].weight.clamp_(-8 * steps, 7 * steps)
    rounding = copy.deepcopy(model)
    rounding[2].weight.div_(steps).round_().mul_(steps)
    row = analysis.sensitivity(variants=["clip", "round"], method="exact").set_index("op_name").loc["2"]
    assert row.clip_SQNR == pytest.approx(sqnr(in_float(model, X), in_float(clipping, X)), abs=0.01)
    assert row.round_SQNR == pytest.approx(sqnr(in_float(model, X), in_float(rounding, X)), abs=0.01)


def test_a_disabled_quantizer_starts_in_float_and_a_flip_turns_it_on():
    model = prepared(activation_config=TOKENS, weight_config=TINYGEMM)
    on = model(X)
    model[0].activation_fake_quantizer.enabled = model[0].weight_fake_quantizer.enabled = False
    analysis = qwidget.analyze(model, X)
    assert list(analysis.sites()["dtype"]) == ["fp32", "fp32", "qint8", "quint4"]
    assert torch.equal(analysis.quantized_model()(X), model(X))
    analysis.set_dtype("0", "qint8", "input")
    analysis.set_dtype("0", "quint4", "weight")
    assert torch.equal(analysis.quantized_model()(X), on)
    assert not model[0].weight_fake_quantizer.enabled


def test_edits_give_the_model_that_was_prepared_with_them():
    analysis = qwidget.analyze(prepared(activation_config=TOKENS, weight_config=GROUPS), X)
    analysis.configure("*", stub="weight", dtype="qint8", group_size=16)
    other = prepared(activation_config=TOKENS, weight_config=Intx(torch.int8, group_size=16))
    assert torch.equal(analysis.quantized_model()(X), other(X))


def test_it_is_swept_saved_and_resumed(tmp_path):
    model = prepared(activation_config=TOKENS, weight_config=TINYGEMM)
    x = X.flatten(0, 1)
    analysis = qwidget.analyze(model, x)
    exact = analysis.sensitivity(method="exact")
    estimate = qwidget.analyze(model, x).sensitivity(method="estimate")
    assert sorted(estimate.current_SQNR) == pytest.approx(sorted(exact.current_SQNR), abs=1.5)
    error = analysis.error()
    analysis.save(tmp_path / "qat.qwidget")
    for loaded in (qwidget.load(tmp_path / "qat.qwidget"), qwidget.load(tmp_path / "qat.qwidget", model, x)):
        assert loaded.error().equals(error)
        assert loaded.sensitivity(method="exact").equals(exact)
        assert np.array_equal(loaded.sites().zero_point[1], analysis.sites().zero_point[1])
    quantizer = analysis._study.layout.sites[0].own_quantizer
    assert torch.equal(pickle.loads(pickle.dumps(quantizer))(X), quantizer(X))


def test_onnx_refuses_torchaos_arithmetic_and_takes_the_cure_that_it_names(tmp_path):
    analysis = qwidget.analyze(prepared(weight_config=TINYGEMM), X)
    with pytest.raises(qwidget.QwidgetError, match=r"the weight of 0.*observer='minmax'"):
        analysis.export_onnx(tmp_path / "qat.onnx")
    analysis.configure("*", stub="weight", observer="minmax")
    analysis.export_onnx(tmp_path / "qat.onnx")
    assert (tmp_path / "qat.onnx").exists()


def test_advice_and_tune_work_on_it():
    analysis = qwidget.analyze(prepared(activation_config=TOKENS, weight_config=TINYGEMM), X)
    assert len(analysis.advice())
    analysis.tune({"SQNR": 30}, dtypes=["quint8"])
    assert analysis.error().SQNR.iloc[0] >= 30


def test_tinynns_report_takes_it():
    model = prepared(activation_config=TOKENS, weight_config=TINYGEMM)
    activations, weights = qwidget.compat.layer_error_analysis(model, X, metric="sqnr")
    layer = model[0]
    assert dict(activations)["0"] == pytest.approx(sqnr(X, layer.activation_fake_quantizer(X)), abs=0.01)
    assert dict(weights)["0"] == pytest.approx(sqnr(layer.weight, layer.weight_fake_quantizer(layer.weight)), abs=0.01)


class Flooring(IntxFakeQuantizer):
    def forward(self, x):
        return (x * 64).floor() / 64


@pytest.mark.parametrize("why", ["float8_e5m2", "forward pass of its own"])
def test_a_quantizer_without_a_dtype_of_ours_stays_on_and_is_reported(why):
    model = prepared(activation_config=qat.Float8FakeQuantizeConfig(torch.float8_e5m2), weight_config=GROUPS)
    if why != "float8_e5m2":
        model[0].activation_fake_quantizer = Flooring(TOKENS)
    analysis = qwidget.analyze(model, X)
    assert torch.equal(analysis.quantized_model()(X), model(X))
    assert why in analysis.coverage().set_index("op_name").reason["0.activation_fake_quantizer"]
    assert "leaves out 2 of the model's quantizers" in analysis.summary()
