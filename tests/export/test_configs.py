"""Each tool is run with the config, and what it makes is compared with the analysis."""

import copy
import json

import onnx
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import qwidget
from tests import zoo
from tests.export import graphs
from tests.export.running import Reader, float_products, run, sqnr

pytestmark = pytest.mark.filterwarnings("error:qwidget")


def network(dtype=torch.float32):
    def forward(m, x):
        return m.head(m.down(m.up(m.table(x)).relu()))

    torch.manual_seed(0)
    layers = {"up": nn.Linear(32, 64), "down": nn.Linear(64, 32), "head": nn.Linear(32, 48), "unused": nn.Linear(8, 8)}
    return zoo.Wired(forward, table=nn.Embedding(9, 32), **layers).to(dtype), zoo.tokens(16)


@pytest.fixture
def torchao(monkeypatch):
    module = pytest.importorskip("torchao.quantization")
    monkeypatch.setattr(module.utils, "recommended_inductor_config_setter", lambda: None)  # it changes torch's flags
    return module


@pytest.mark.parametrize(
    ("backend", "edits"),
    [
        ("w4a16", {"up": {"dtype": "qint8"}, "down": {"dtype": "qint3", "group_size": 16, "symmetric": False}}),
        ("w4a16", {"table": {"dtype": "qint4"}, "down": {"dtype": "fp8", "group_size": False}}),
        ("w8a8", {"up": {"stub": "weight", "per_channel": False}}),
        (
            "w8a8",
            {"up": {"stub": "input", "range": 1.0}, "down": {"stub": "input", "symmetric": False, "dynamic": False}},
        ),
        (
            qwidget.Backend.preset(
                "w8a8", symmetric=False, weights="qint4", group_size=16, weight_dtypes=None, granularities=None
            ),
            {},
        ),
    ],
)
def test_torchao_leaves_the_same_layers_in_float_and_has_the_predicted_error(torchao, backend, edits):
    model, x = network()
    analysis = qwidget.analyze(model, x, backend=backend, objective="SQNR")
    analysis.set_dtype("head", "fp32")
    for name, choices in edits.items():
        analysis.configure(name, **{"stub": "weight"} | choices)
    theirs = copy.deepcopy(model)
    torchao.quantize_(theirs, analysis.config_for("torchao"), filter_fn=None)
    quantized = {name for name, module in theirs.named_children() if type(module.weight) is not nn.Parameter}
    assert quantized == set(analysis.sites().query("fake_stub_type == 'weight' and dtype != 'fp32'").op_name)
    assert sqnr(model(x), theirs(x)) == pytest.approx(analysis.error().SQNR["0"], abs=0.5)


def test_torchao_gets_fp8_per_token_only_for_a_bfloat16_model(torchao):
    config = qwidget.analyze(*network(torch.bfloat16), backend="fp8_dynamic").config_for("torchao").fqn_to_config["up"]
    assert config == torchao.Float8DynamicActivationFloat8WeightConfig(granularity=torchao.PerRow())
    with pytest.raises(qwidget.QwidgetError, match=r"the input of up.*needs a bfloat16 model"):
        qwidget.analyze(*network(), backend="fp8_dynamic").config_for("torchao")


def test_llmcompressors_groups_are_plain_data_that_its_library_reads(tmp_path):
    formats = pytest.importorskip("compressed_tensors.quantization")
    model, x = network()
    analysis = qwidget.analyze(model, x, backend="w8a8")
    analysis.set_dtype("head", "fp32")
    analysis.configure("down", stub="input", dynamic=False)
    analysis.save(tmp_path / "saved")
    keywords = json.loads(json.dumps(qwidget.load(tmp_path / "saved").config_for("llm-compressor")))
    assert keywords["ignore"] == ["table", "head"]
    formats.apply_quantization_config(model, formats.QuantizationConfig(**keywords))
    found = {name: each.quantization_scheme for name, each in model.named_children() if hasattr(each, "weight_scale")}
    inputs = {name: (each.input_activations.strategy, each.input_activations.dynamic) for name, each in found.items()}
    assert inputs == {"up": ("token", True), "down": ("tensor", False)}
    assert {(each.weights.num_bits, each.weights.strategy) for each in found.values()} == {(8, "channel")}


@pytest.mark.parametrize("tool", ["torchao", "llmcompressor"])
@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"dtype": "nf4"}, "has no nf4"),
        ({"rounding": "gptq"}, "a repair changes the weights"),
        ({"observer": "mse"}, "its own range"),
        ({"group_size": 24}, "divide"),
    ],
)
def test_what_a_tool_cannot_be_told_is_refused_by_site(torchao, tool, choices, words):
    analysis = qwidget.analyze(*network(), backend="w4a16")
    analysis.configure("down", stub="weight", **choices)
    with pytest.raises(qwidget.QwidgetError, match=f"cannot be told the weight of down: .*{words}"):
        analysis.config_for(tool)


def test_a_tool_must_suit_the_model(torchao):
    in_torch, in_onnx = qwidget.analyze(*network()), qwidget.analyze(graphs.encoder(), graphs.ids())
    for analysis, tool, words in (
        (in_torch, "tensorrt", "Unknown tool"),
        (in_torch, "onnxruntime", "this is a torch model"),
        (in_torch, "torchao", "the output of table.*only weights and inputs"),
        (in_onnx, "torchao", "this is an ONNX model"),
    ):
        with pytest.raises(qwidget.QwidgetError, match=words):
            analysis.config_for(tool)
    with pytest.raises(qwidget.QwidgetError, match=r"the weight of stem: a batch norm.*quant_pre_process"):
        qwidget.analyze(graphs.convolutional(), graphs.images(), backend="onnxruntime").config_for("onnxruntime")


def assert_as_analysed(analysis, original, path, name, data, decibels):
    """The float weights of their file, and its error with no option set."""
    floats = {each.name for each in onnx.load(path).graph.initializer if each.data_type == onnx.TensorProto.FLOAT}
    in_float = {
        node.name.removesuffix("_MatMul")
        for node in onnx.load(path).graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in floats
    }
    layers = {node.name for node in onnx.load(original).graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    assert layers - in_float == set(analysis.sites().query("fake_stub_type == 'weight' and dtype != 'fp32'").op_name)
    runs = ([next(iter(run(file, **{name: torch.tensor(x)}).values())) for x in data] for file in (original, path))
    assert sqnr(*map(torch.cat, runs)) == pytest.approx(analysis.error().SQNR.iloc[0], abs=decibels)


@pytest.mark.parametrize(
    ("opset", "backend", "edits"),
    [
        (13, "onnxruntime", {}),
        (12, "onnxruntime", {"inner": {"range": 1.0}, "stem": {"stub": "weight", "dtype": "fp32"}}),
        (17, "onnxruntime", {"inner": {"dtype": "fp32"}, "hidden": {"stub": "output", "dtype": "fp32"}}),
        (13, "symmetric", {"inner": {"stub": "weight", "dtype": "qint4"}, "last": {"dtype": "qint16"}}),
    ],
)
def test_quantize_static_leaves_the_same_layers_in_float_and_has_the_predicted_error(opset, backend, edits, path):
    onnx.save(graphs.residual(opset), original := path.with_name("float.onnx"))
    analysis = qwidget.analyze(original, data := graphs.images(4), backend=backend)
    for name, choices in edits.items():
        analysis.configure(name, **choices)
    if "stem" in edits:
        with pytest.warns(UserWarning, match=r"also leaves the output of input\.x in float"):
            analysis.config_for("onnxruntime")
        analysis.set_dtype("input.x", "fp32")
    quantization.quantize_static(original, path, Reader({"x": x} for x in data), **analysis.config_for("onnxruntime"))
    assert_as_analysed(analysis, original, path, "x", data, 0.5)
    assert edits or float_products(path) == 0


@pytest.mark.parametrize("dtype", ["qint7", "qint8"])
def test_quantize_dynamic_does_too(dtype, path):
    """It picks its own scales, so the layers are wide enough for two roundings to have the same error."""
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        [hidden] a = Gemm <transB = 1> (x, w1, b) [tanh] c = Tanh (a) [head] y = MatMul (c, w2)
    }"""
    onnx.save(graphs.model_of(text, 13, w1=(64, 64), b=(64,), w2=(64, 64)), original := path.with_name("float.onnx"))
    analysis = qwidget.analyze(original, data := [torch.randn(64, 64).numpy()], backend="onnxruntime_dynamic")
    analysis.set_dtype(["hidden", "head"], dtype, "weight")
    for spared in ("hidden", "head"):
        analysis.set_dtype(spared, "fp32")
        quantization.quantize_dynamic(original, path, **analysis.config_for("onnxruntime"))
        assert_as_analysed(analysis, original, path, "x", data, 0.5)
        analysis.undo()
    analysis.set_dtype("head", "fp32", "input")
    with pytest.raises(qwidget.QwidgetError, match="the weight of head: it quantizes both factors"):
        analysis.config_for("onnxruntime")


def test_a_quantizer_between_float_tensors_is_still_told(path):
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        [hidden] a = MatMul (x, w1) [tanh] b = Tanh (a) [sine] c = Sin (b) [cosine] y = Cos (c)
    }"""
    onnx.save(graphs.model_of(text, 13, w1=(64, 64)), original := path.with_name("float.onnx"))
    analysis = qwidget.analyze(original, data := [torch.randn(64, 64).numpy()])
    analysis.set_dtype(["tanh", "cosine"], "fp32")
    analysis.configure("sine", range=8.0)
    quantization.quantize_static(original, path, Reader({"x": x} for x in data), **analysis.config_for("onnxruntime"))
    assert_as_analysed(analysis, original, path, "x", data, 0.5)
