"""A quantized ONNX file beside its float one. The oracle is that file in ONNX Runtime, with the optimizer off."""

import functools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import qwidget
from qwidget import QwidgetError
from tests.model.onnx import graphs
from tests.model.onnx.graphs import Builder, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:qwidget")

SEVEN_BITS = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}


class Reader:
    def __init__(self, feeds):
        self.get_next = functools.partial(next, iter([feeds]), None)


def static(source, target, feeds, *, fold=True, **options):
    if fold:
        quantization.quant_pre_process(source, source := target.with_name("folded.onnx"), skip_symbolic_shape=True)
    quantization.quantize_static(source, target, Reader(feeds), **options)


def dynamic(source, target, feeds, **options):
    quantization.quantize_dynamic(source, target, **options)


def n_bits(source, target, feeds, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def renamed(source, target, feeds):
    static(source, target, feeds, **SEVEN_BITS)
    model = onnx.load(target)
    names = {value.name: value.name for value in (*model.graph.input, *model.graph.output)} | {"": ""}
    for tensor in model.graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
    for node in model.graph.node:
        node.name = ""
        for listed in (node.input, node.output):
            listed[:] = [names.setdefault(name, f"t{len(names)}") for name in listed]
    del model.graph.value_info[:]
    onnx.save(model, target)


def exported(source, target, feeds, edits=(), **options):
    analysis = qwidget.analyze(source, feeds, **options)
    for name, changes in dict(edits).items():
        analysis.configure(name, **changes)
    analysis.export_onnx(target)


@pytest.fixture
def pair(tmp_path):
    def make(graph, quantize, **options):
        model, feeds = graph()
        onnx.save(model, tmp_path / "float.onnx")
        quantize(tmp_path / "float.onnx", tmp_path / "int8.onnx", feeds, **options)
        return tmp_path / "float.onnx", tmp_path / "int8.onnx", feeds

    return make


def error(analysis):
    return analysis.error()["SQNR"].iloc[0]


CNN, BERT, OPERATORS = graphs.convnet, graphs.transformer, {"quant_format": QuantFormat.QOperator}
NEW_BERT = functools.partial(graphs.transformer, 21)
FILES = {
    "QDQ": (CNN, static, SEVEN_BITS),
    "QDQ with the norm unfolded": (CNN, static, {"fold": False}),
    "QDQ without names": (CNN, renamed, {}),
    "QDQ with pairs on the weights": (CNN, static, {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}}),
    "QDQ with a layer left out": (CNN, static, {"nodes_to_exclude": ["/body/body.0/Conv"]}),
    "QDQ of 16 and 4 bits": (NEW_BERT, static, {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt4}),
    "QDQ transformer": (BERT, static, SEVEN_BITS),
    "QDQ transformer unfolded": (BERT, static, {"fold": False}),
    "QOperator": (CNN, static, SEVEN_BITS | OPERATORS),
    "QOperator transformer": (BERT, static, SEVEN_BITS | OPERATORS | {"fold": False}),
    "dynamic": (BERT, dynamic, {"per_channel": True, "reduce_range": True}),
    "dynamic products": (BERT, dynamic, {"weight_type": QuantType.QUInt8, "extra_options": {"MatMulConstBOnly": False}}),
    "dynamic convs": (CNN, dynamic, {"weight_type": QuantType.QUInt8}),
    "MatMulNBits": (BERT, n_bits, {"is_symmetric": True}),
    "MatMulNBits and a table": (NEW_BERT, n_bits, {"op_types_to_quantize": ("MatMul", "Gather")}),
    "blocks as QDQ": (NEW_BERT, n_bits, {"quant_format": QuantFormat.QDQ}),
    "ours": (CNN, exported, {"backend": "onnxruntime"}),
    "ours in mixed dtypes": (
        CNN,
        exported,
        {"edits": {"/body/body.0/Conv": {"dtype": "qint6"}, "/body/body.1/Conv": {"dtype": "fp16"}}},
    ),
    "ours with corrected biases": (BERT, exported, {"backend": "onnxruntime_dynamic", "edits": {"up": {"correct_bias": True}}}),
    "ours with factors": (BERT, exported, {"backend": "onnxruntime_dynamic", "edits": {"query": {"rescale": 0.5}, "down": {"rescale": 0.5}}}),
}


@pytest.mark.parametrize("name", FILES)
def test_the_simulation_is_their_file(name, pair):
    graph, quantize, options = FILES[name]
    source, theirs, feeds = pair(graph, quantize, **options)
    analysis = qwidget.analyze(source, feeds, quantized=theirs)
    assert "not simulated" not in analysis.summary()
    assert error(analysis) == pytest.approx(sqnr(source, theirs, feeds), abs=0.3)
    assert "bad_codes" not in set(analysis.advice()["cause"])
    analysis.set_dtype("*", "fp32")
    assert error(analysis) > 100
