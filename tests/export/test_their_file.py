"""Beside `quantized=`, the export is that tool's model with the edits."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import qwidget
from tests.export import graphs
from tests.export.running import Reader, export_and_listen, float_products, kernels, run, sqnr

pytestmark = pytest.mark.filterwarnings("error:qwidget")


@pytest.fixture
def files(path):
    return path.with_name("float.onnx"), path.with_name("theirs.onnx"), path


def answer(file, data, **options):
    name = onnx.load(file).graph.input[0].name
    return torch.cat([run(file, **options, **{name: torch.tensor(x)})["y"] for x in data])


def codes_of(file):
    """The bytes of each integer matrix, in either orientation."""
    arrays = [onnx.numpy_helper.to_array(each) for each in onnx.load(file).graph.initializer]
    return [{x.tobytes(), x.T.tobytes()} for x in arrays if x.ndim > 1 and x.itemsize == 1 and x.size > 200]


def assert_theirs(analysis, files, data):
    _, theirs, ours = files
    analysis.export_onnx(ours)
    assert sqnr(answer(theirs, data, optimized=False), answer(ours, data)) > analysis.error().SQNR["y"] + 12


def assert_predicted(analysis, files, data):
    analysis.export_onnx(files[2])
    found = sqnr(answer(files[0], data), answer(files[2], data))
    assert found == pytest.approx(analysis.error().SQNR["y"], abs=0.5)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_unedited_quantizers_stay_theirs(files, form):
    (original, theirs, ours), data = files, graphs.images(4)
    onnx.save(graphs.residual(13), original)
    options = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}
    quantization.quantize_static(original, theirs, Reader({"x": x} for x in data), form, **options)
    analysis = qwidget.analyze(original, data, quantized=theirs)
    assert_theirs(analysis, files, data)
    assert float_products(ours) <= float_products(theirs)
    analysis.set_dtype("head", "fp32", "weight")
    analysis.configure("last", range=2.0)
    assert_predicted(analysis, files, data)
    kept = [any(each & other for other in codes_of(ours)) for each in codes_of(theirs)]
    assert (kept.count(True), kept.count(False)) == (3, 1)
    analysis.set_dtype("head", "fp32")
    keywords = analysis.config_for("onnxruntime")
    quantization.quantize_static(original, ours, Reader({"x": x} for x in data), **keywords)
    assert "head" in keywords["nodes_to_exclude"]
    assert sqnr(answer(original, data), answer(ours, data)) == pytest.approx(analysis.error().SQNR["y"], abs=1)


def test_their_8_bit_weights_keep_their_values_and_no_longer_saturate(files):
    (original, theirs, ours), data = files, graphs.ids(4)
    onnx.save(graphs.encoder(), original)
    quantization.quantize_dynamic(original, theirs)
    analysis = qwidget.analyze(original, data, quantized=theirs)
    assert_predicted(analysis, files, data)
    assert float_products(ours) == 0
    assert [node.name for node in onnx.load(ours).graph.node if node.op_type == "Gather"] == ["table"]
    export_and_listen(analysis, ours, signed_weights=True)
    assert all(any(each & other for other in codes_of(ours)) for each in codes_of(theirs))
    quantization.quantize_dynamic(original, ours, **analysis.config_for("onnxruntime"))
    assert sqnr(answer(original, data), answer(ours, data)) == pytest.approx(analysis.error().SQNR["y"], abs=1.5)


@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_in_blocks_keep_their_kernel(files, symmetric):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (original, theirs, ours), data = files, graphs.ids(4)
    onnx.save(graphs.encoder(), original)
    quantizer = MatMulNBitsQuantizer(onnx.load(original), block_size=32, is_symmetric=symmetric)
    quantizer.process()
    quantizer.model.save_model_to_file(str(theirs))
    analysis = qwidget.analyze(original, data, quantized=theirs)
    assert_theirs(analysis, files, data)
    assert any(each & other for other in codes_of(ours) for each in codes_of(theirs))
    analysis.configure("down", stub="weight", dtype="qint8", group_size=16)
    assert_predicted(analysis, files, data)
    assert kernels(ours)["MatMulNBits"] == 2


def test_factors_that_they_moved_stay(files):
    (original, theirs, ours), data = files, graphs.ids(4)
    onnx.save(model := graphs.encoder(), original)
    factor, tensors = np.geomspace(0.1, 10, 32, dtype=np.float32), {each.name: each for each in model.graph.initializer}
    for name, change in (("positive_gain", 1 / factor), ("w1", factor[:, None])):
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensors[name]) * change, name))
    quantization.quantize_dynamic(model, theirs, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    analysis = qwidget.analyze(original, data, quantized=theirs)
    assert_theirs(analysis, files, data)
    assert float_products(ours) == 0
    analysis.set_dtype("up", "fp32", "input")
    assert_predicted(analysis, files, data)


def test_their_sums_and_products_with_a_number_stay_on_integers(files):
    (original, theirs, ours), data = files, graphs.images(4)
    text = """g (float[n, 4, h, w] x) => (float[n, 8, h, w] y) <float three = {3}, float[1] half = {-0.5}> {
        a = Conv (x, w1) b = Add (a, three) c = Mul (half, b) y = Conv (c, w2)
    }"""
    onnx.save(graphs.model_of(text, 13, w1=(8, 4, 1, 1), w2=(8, 8, 1, 1)), original)
    options = {"reduce_range": True, "activation_type": QuantType.QUInt8}
    quantization.quantize_static(original, theirs, Reader({"x": x} for x in data), **options)
    assert_predicted(qwidget.analyze(original, data, quantized=theirs), files, data)
    assert (kernels(ours)["QLinearAdd"], kernels(ours)["QLinearMul"]) == (1, 1)
