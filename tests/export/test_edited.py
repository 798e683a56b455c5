"""Where the model is an ONNX file, the export edits that graph. Both files are run in ONNX Runtime here."""

import numpy as np
import onnx
import pytest
import torch

import qwidget
from tests.export import graphs
from tests.export.running import export_and_listen, float_products, kernels, op_types, run, sqnr

pytestmark = pytest.mark.filterwarnings("error:qwidget")


def analysed(model, batches, path, **options):
    onnx.save(model, original := path.with_name("float.onnx"))
    return qwidget.analyze(original, batches, **options)


def assert_predicted(analysis, batches, path, decibels=0.5):
    analysis.export_onnx(path)
    onnx.checker.check_model(path)
    name = onnx.load(path).graph.input[0].name
    feeds = [each if isinstance(each, dict) else {name: each} for each in batches]
    feeds = [{name: torch.as_tensor(x) for name, x in each.items()} for each in feeds]
    expected, found = ([run(file, **each) for each in feeds] for file in (path.with_name("float.onnx"), path))
    for output, predicted in analysis.error().SQNR.items():
        x, y = (torch.cat([each[output].flatten() for each in runs]) for runs in (expected, found))
        assert min(sqnr(x, y), 90) == pytest.approx(min(predicted, 90), abs=decibels)


def test_names_axes_and_metadata_stay_and_every_layer_runs_on_integers(path):
    model, data = graphs.convolutional(), graphs.images()
    analysis = analysed(model, data, path, backend="onnxruntime")
    assert_predicted(analysis, data, path)
    found = onnx.load(path)
    assert (found.graph.input, found.graph.output) == (model.graph.input, model.graph.output)
    assert {node.name for node in model.graph.node} - {node.name for node in found.graph.node} <= {"norm", ""}
    assert (found.producer_name, found.doc_string) == ("another exporter", "their words")
    assert {each.key: each.value for each in found.metadata_props}["classes"] == "a,b,c"
    assert found.opset_import[0].version == 13
    assert (float_products(path), kernels(path)["QLinearConv"]) == (0, 3)
    assert run(path, image=torch.randn(3, 4, 9, 7))["features"].shape == (3, 8, 9, 7)
    figures = analysis.benchmark()
    assert (figures.integer_share, figures.quantized_bytes) == (1, path.stat().st_size)
    table = analysis.compare_per_layer(deployed=True).set_index("op_name")
    assert list(table.kernel[["stem", "inner", "head"]]) == ["QLinearConv", "QLinearConv", "QGemm"]
    assert table.same_in_qatbc_qdiff.max() <= 1


def test_what_stays_float_is_the_files_own(path):
    model, data = graphs.convolutional(), graphs.images()
    analysis = analysed(model, data, path)
    analysis.set_dtype("*", "fp32")
    analysis.export_onnx(path)
    assert onnx.load(path).graph.node == [
        onnx.helper.make_node(node.op_type, node.input, node.output, found.name, **attributes(node))
        for node, found in zip(model.graph.node, onnx.load(path).graph.node, strict=True)
    ]
    assert onnx.load(path).opset_import[0].version == 12


def attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize("backend", ["symmetric", "pytorch", "matmul", "weight_only", "onnxruntime_dynamic"])
def test_backends(backend, path):
    for model, data in ((graphs.convolutional(), graphs.images()), (graphs.encoder(), graphs.ids())):
        assert_predicted(analysed(model, data, path, backend=backend), data, path, 1)


def test_repairs_are_folded_in(path):
    data = graphs.images()
    analysis = analysed(graphs.convolutional(), data, path, backend="onnxruntime")
    analysis.configure(["inner", "last"], stub="weight", dtype="qint4", rescale=0.5, rounding="gptq", correct_bias=True)
    assert_predicted(analysis, data, path)
    assert onnx.load(path).opset_import[0].version == 21
    analysis.set_dtype("*", "fp32")
    assert_predicted(analysis, data, path)
    data = graphs.ids()
    analysis = analysed(graphs.encoder(), data, path, backend="onnxruntime_dynamic")
    analysis.configure("up", stub="weight", dtype="qint3", rescale=0.5)
    analysis.configure("down", stub="weight", dtype="qint4", group_size=16, rounding="gptq")
    assert_predicted(analysis, data, path)


def test_a_portable_file_has_the_first_batchs_shapes(path):
    export_and_listen(analysed(graphs.encoder(), graphs.ids(), path), path, portable=True)
    assert [dim.dim_value for dim in onnx.load(path).graph.output[0].type.tensor_type.shape.dim] == [8, 5, 32]
    assert "Sum" not in op_types(path)


def test_a_recurrent_layer_of_two_directions(path):
    text = """g (float[t, n, 6] x) => (float[t, 2, n, 8] y) {
        y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, b)
    }"""
    data = [np.random.default_rng(0).normal(size=(5, 16, 6)).astype(np.float32)]
    analysis = analysed(graphs.model_of(text, w=(2, 32, 6), r=(2, 32, 8), b=(2, 64)), data, path)
    weights = analysis.sites().query("fake_stub_type == 'weight'").op_name
    analysis.set_dtype(weights.iloc[0], "qint4", "weight")
    analysis.set_dtype(weights.iloc[-1], "fp32", "weight")
    assert_predicted(analysis, data, path)


BRANCHES = """g (float[n, 16] x, bool wide) => (float[n, 16] y) {
    [first] a = MatMul (x, w1)
    y = If (wide) <
        then_branch = t () => (float[n, 16] u) {
            [wide] c = MatMul (a, w2) [relu] d = Relu (c) [wider] u = MatMul (d, w3)
        },
        else_branch = e () => (float[n, 16] v) { [narrow] v = MatMul (a, w3) }
    >
}"""


@pytest.mark.parametrize("taken", [[True], [True, False]])
def test_the_branches_of_an_if(path, taken):
    x = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
    model = graphs.model_of(BRANCHES, 13, w1=(16, 16), w2=(16, 16), w3=(16, 16))
    data = [{"x": x, "wide": np.array(each)} for each in taken]
    analysis = analysed(model, data, path, backend="onnxruntime")
    assert_predicted(analysis, data, path)
    assert analysis.benchmark().integer_share == 1
    if len(taken) == 1:
        analysis.configure("wide", stub="weight", rescale=0.5)
        with pytest.raises(qwidget.QwidgetError, match="narrow reads it in a branch that no batch took"):
            analysis.export_onnx(path)


def test_a_site_inside_a_fused_node_starts_in_float_and_is_refused_by_name(path):
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        [product] a = com.microsoft.FusedMatMul <alpha = 0.5> (x, w)
        [noise] b = RandomNormalLike <scale = 1e-6> (a)
        y = Add (a, b)
    }"""
    data = [np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)]
    analysis = analysed(graphs.model_of(text, 13, w=(16, 16)), data, path)
    inside = analysis.sites().query("fake_stub_type == 'weight'").op_name.item()
    assert_predicted(analysis, data, path)
    assert "inside an ONNX node" in analysis.coverage().set_index("op_name").reason[inside]
    analysis.set_dtype(inside, "qint8", "output")
    with pytest.raises(qwidget.QwidgetError, match=r"the output of product.*inside a FusedMatMul node"):
        analysis.export_onnx(path)


def test_a_norm_that_the_runtimes_optimizer_wrote_does_not_keep_the_opset_from_rising(path):
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        a = LayerNormalization <axis = -1> (x, gain)
        y = MatMul (a, w)
    }"""
    data = [np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)]
    model = graphs.model_of(text, 17, gain=(32,), w=(32, 32))
    model.opset_import[0].version = 14
    assert_predicted(analysed(model, data, path, backend="w4a16"), data, path)


def test_a_quantized_output_may_be_a_step_from_the_simulation(path):
    """Among so many values, some lie so near the middle of two codes that the runtime rounds them the other way."""
    model = graphs.model_of("g (float[n, 1024] x) => (float[n, 1024] y) { y = MatMul (x, w) }", 13, w=(1024, 1024))
    data = [np.random.default_rng(0).normal(size=(512, 1024)).astype(np.float32)]
    assert_predicted(analysed(model, data, path), data, path)


def test_a_fused_attention_and_nodes_without_names_are_exported_and_timed(path):
    text = """g (float[n, 8, 16] x) => (float[n, 8, 16] y) {
        a = com.microsoft.Attention <num_heads = 2> (x, packed, bias)
        b = MatMul (a, w)
        c = Relu (b)
        y = MatMul (c, w)
    }"""
    data = [np.random.default_rng(0).normal(size=(16, 8, 16)).astype(np.float32)]
    model = graphs.model_of(text, 13, packed=(16, 48), bias=(48,), w=(16, 16))
    analysis = analysed(model, data, path, backend="onnxruntime")
    assert_predicted(analysis, data, path)
    assert analysis.compare_per_layer(deployed=True).same_in_qatbc_qdiff.max() <= 1
