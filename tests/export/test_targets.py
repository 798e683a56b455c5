"""The two onnxruntime backends, the benchmark and portable files, held to the real runtimes."""

import sys
import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qwidget
from qwidget.cli import main
from qwidget.export.benchmark import benchmark
from qwidget.jobs import finish
from tests import zoo
from tests.export.running import float_products, kernels, op_types, quiet_openvino, run, sqnr, stored

pytestmark = pytest.mark.filterwarnings("error:qwidget")


class Residual(nn.Module):
    """Convs behind a residual sum, a pad and a split, and a float op before the head."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(4, 16, 3, padding=1), zoo.trained_norm(16)
        self.inner, self.padded = nn.Conv2d(16, 16, 1), nn.Conv2d(8, 16, 3)
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 64)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = F.relu6(self.padded(F.pad((self.inner(x) + x).relu().chunk(2, 1)[0], (1, 1, 1, 1))))
        x = F.adaptive_avg_pool2d(x + x.sigmoid(), 1).flatten(1)
        return self.head(F.gelu(self.hidden(x) * 2)).tanh()


def residual():
    torch.manual_seed(0)
    return Residual().eval(), [zoo.images(16), zoo.images(8)]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 32), nn.LayerNorm(32)
        self.query, self.key, self.mix, self.head = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        x = self.table(x)
        x = self.norm(x + self.mix((self.query(x) @ self.key(x).mT / 6).softmax(-1) @ x))
        return self.head(x[:, 0])


@pytest.fixture(scope="module")
def shared():
    model, data = residual()
    return model, torch.cat(data), qwidget.analyze(model, data, backend="onnxruntime")


@pytest.fixture
def static(shared):
    shared[2].reset()
    return shared


def activation_sites(analysis):
    return set(analysis.sites().query("fake_stub_type != 'weight'").op_name)


def test_sites_stand_only_where_an_integer_kernel_reads_or_writes(static):
    chained = {"add", "sigmoid", "add(1)", "adaptive_avg_pool2d"}
    assert activation_sites(static[2]) == {"input.x", "stem", "inner", "padded", "hidden", "gelu", "head", *chained}
    assert set(static[2].sites().dtype) == {"quint8", "qint7"}
    encoder = qwidget.analyze(Encoder(), zoo.tokens(), backend="onnxruntime")
    assert activation_sites(encoder) == {
        "table",
        "query",
        "key",
        "matmul",
        "softmax",
        "matmul(1)",
        "mix",
        "norm",
        "head",
    }
    assert "table" not in set(encoder.sites().query("fake_stub_type == 'weight'").op_name)


def test_every_layer_runs_on_integers_with_the_predicted_error(static, path):
    model, x, analysis = static
    analysis.export_onnx(path)
    found = kernels(path)
    assert (found["QLinearConv"], found["QGemm"], found["QLinearAdd"], float_products(path)) == (3, 2, 2, 0)
    assert found["QLinearGlobalAveragePool"] == 1
    assert sqnr(model(x), run(path, x=x)["0"]) == pytest.approx(analysis.error().SQNR["0"], abs=0.5)


def test_an_op_in_float_is_as_simulated_and_leaves_the_others_on_integers(static, path):
    _, x, analysis = static
    analysis.set_dtype("inner", "fp32", "weight")
    analysis.set_dtype(["hidden", "head"], "fp32", "output")
    analysis.export_onnx(path)
    assert float_products(path) == 1
    assert sqnr(analysis.quantized_model()(x), run(path, x=x)["0"]) > analysis.error().SQNR["0"] + 6
    column = analysis.compare_per_layer(deployed=True).set_index("op_name").kernel
    assert list(column[["stem", "padded", "add", "head"]]) == [
        *["QLinearConv"] * 2,
        "QLinearAdd",
        "MatMulIntegerToFloat",
    ]
    assert column["inner"] in ("Conv", "FusedConv")
    assert "kernel" not in analysis.compare_per_layer()


def test_the_dynamic_backend_runs_each_linear_layer_on_integers(path):
    model, x = Encoder(), zoo.tokens(32)
    analysis = qwidget.analyze(model, x, backend="onnxruntime_dynamic")
    assert set(analysis.sites().op_name) == {"query", "key", "mix", "head"}
    analysis.export_onnx(path)
    assert float_products(path) == 2  # those of attention
    assert not {"Add", "Sum"} & kernels(path).keys()  # each bias is inside its layer's kernel
    assert sqnr(analysis.quantized_model()(x), run(path, x=x)["0"]) > analysis.error().SQNR["0"] + 15
    analysis.set_dtype("mix", "fp32")
    table = analysis.compare_per_layer(deployed=True).set_index("op_name")
    assert set(table.kernel[["query", "key", "head"]]) <= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    assert table.kernel["mix"] == "MatMul"
    assert table.same_in_intbc_qdiff[["query", "head"]].max() <= 1


def test_the_benchmarks_figures_are_those_of_the_file(static, path):
    model, x, analysis = static
    analysis.set_dtype("stem", "fp32", "weight")
    found = analysis.benchmark()
    analysis.export_onnx(path)
    assert found.quantized_bytes == path.stat().st_size
    assert found.float_bytes > 4 * sum(each.numel() for each in model.parameters())
    assert found.predicted_SQNR == pytest.approx(analysis.error().SQNR["0"])
    assert pytest.approx(sqnr(model(x), run(path, x=x)["0"]), abs=1e-3) == found.SQNR
    stem, others = 36 * 16 * 36, 36 * 16 * (16 + 72) + 16 * 32 + 32 * 64
    assert found.integer_share == pytest.approx(others / (stem + others))
    assert found.speedup == pytest.approx(found.float_ms / found.quantized_ms)
    assert found.speedup_low <= found.speedup <= found.speedup_high
    assert found.speedup_low < found.speedup_high


def test_an_unread_layer_is_no_work_and_a_transposed_conv_is_blamed_on_no_site():
    convs = {"a": nn.Conv2d(4, 4, 1), "b": nn.Conv2d(4, 4, 1), "up": nn.ConvTranspose2d(4, 4, 1)}
    model = zoo.Wired(lambda m, x: m.a(m.up([x, m.b(x)][0])), **convs)
    analysis = qwidget.analyze(model, zoo.images(), backend="onnxruntime", copy_weights=False)
    found = finish(benchmark(analysis._study, analysis._plan, "onnxruntime"))
    assert found.integer_share == 0.5
    assert [(each.op_name, each.reason, each.obstacle) for each in found.fallbacks] == [
        ("up", "the backend leaves it in float", None)
    ]


def test_openvino_agrees_with_the_prediction(static):
    quiet_openvino()
    found = static[2].benchmark("openvino")
    assert pytest.approx(found.predicted_SQNR, abs=2) == found.SQNR
    assert found.integer_share > 0.9


def test_a_benchmark_refuses_bad_arguments_and_names_the_missing_extra(static, monkeypatch):
    analysis = static[2]
    for arguments, words in ((["tensorrt"], "Unknown runtime"), (["onnxruntime", 0], "threads"), ([None], "runtime")):
        with pytest.raises(qwidget.QwidgetError, match=words):
            analysis.benchmark(*arguments)
    for runtime, extra in (("openvino", "openvino"), ("onnxruntime", "onnx")):
        monkeypatch.setitem(sys.modules, runtime, None)
        with pytest.raises(qwidget.QwidgetError, match=rf"pip install 'qwidget\[{extra}\]'"):
            analysis.benchmark(runtime)


def one_layer():
    return zoo.Wired(lambda m, x: m.a(x) @ x.mT, a=nn.Linear(6, 6)), zoo.sequences()


def test_the_report_includes_a_benchmark_when_asked(tmp_path, capsys, monkeypatch):
    page = tmp_path / "report.html"
    command = ["report", f"{__name__}:one_layer", "-o", str(page), "--backend", "onnxruntime_dynamic", "--benchmark"]
    assert main(command) == 0
    section = page.read_text().partition('<section id="deploy">')[2].partition("</section>")[0]
    assert "ONNX Runtime" in section
    assert "<bdi>matmul</bdi>" in section
    page.unlink()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(command) == 2
    assert "qwidget[onnx]" in capsys.readouterr().err
    assert not page.exists()


@pytest.fixture(scope="module")
def shared_encoder():
    torch.manual_seed(0)
    x = zoo.tokens(8)
    return qwidget.analyze(Encoder(), [x, zoo.tokens(3)]), x


@pytest.fixture
def encoder(shared_encoder):
    shared_encoder[0].reset()
    return shared_encoder


def export_portable(analysis, path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        analysis.export_onnx(path, portable=True)
    return [str(each.message) for each in caught if "qwidget" in str(each.message)]


def test_a_portable_file_has_fixed_shapes_and_no_op_but_the_models_and_quantizers(encoder, path):
    analysis, x = encoder
    analysis.set_dtype("*", "fp32")
    assert not export_portable(analysis, path)
    own = set(op_types(path))
    analysis.reset()
    analysis.set_dtype("head", "fp32", "weight")
    analysis.set_dtype("mix", "qint4", "weight")
    analysis.set_dtype("key", "fp8", "output")
    export_portable(analysis, path)
    assert set(op_types(path)) - own == {"QuantizeLinear", "DequantizeLinear"}
    graph = onnx.load(path).graph
    shapes = [[dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in (*graph.input, *graph.output)]
    assert shapes == [[8, 5], [8, 32]]
    assert sqnr(analysis.quantized_model()(x), run(path, optimized=False, x=x)["0"]) > 40


def test_a_portable_file_warns_by_site_of_what_npu_compilers_rule_out(encoder, path):
    analysis, x = encoder
    (said,) = export_portable(analysis, path)
    assert "QNN rules out the factors of matmul, matmul(1):" in said
    assert sqnr(analysis.quantized_model()(x), run(path, optimized=False, x=x)["0"]) > 40
    assert stored(path, "query/weight/codes").data_type == onnx.TensorProto.INT8
    analysis.configure("key", stub="weight", dtype="qint4", group_size=16)
    analysis.configure("query", stub="weight", dtype="qint4", group_size=64)
    analysis.set_dtype("mix", "qint16", "output")
    analysis.configure("softmax", symmetric=False)
    analysis.configure("head", stub="output", dtype="quint8", symmetric=False, dynamic="tensor")
    said = " ".join(export_portable(analysis, path))
    assert "TensorRT rules out the output of mix: it has no int16" in said
    assert "TensorRT rules out the output of softmax: it takes signed codes with a zero point of 0" in said
    assert "TensorRT rules out the output of head" in said
    assert "QNN rules out the output of head" in said
    assert "TensorRT rules out the weight of key: it takes int4 only in blocks of 64 or 128" in said
    assert "query" not in said


def test_a_portable_export_that_fails_leaves_the_old_file(encoder, path):
    analysis, _ = encoder
    path.write_text("old")
    with pytest.raises(UserWarning, match="QNN"):
        analysis.export_onnx(path, portable=True)
    analysis.set_dtype("mix", "qint6", "output")
    with pytest.raises(qwidget.QwidgetError, match=r"the output of mix: .* need a Clip\. What fits is qint8"):
        analysis.export_onnx(path, portable=True)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_float16_model_is_told_why_it_gets_no_integer_kernel(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 24)).half(), torch.randn(16, 8).half()
    qwidget.analyze(model, x, backend="onnxruntime").to_html(tmp_path / "a.html", benchmark="onnxruntime")
    assert "analyse model.float()" in (tmp_path / "a.html").read_text()
