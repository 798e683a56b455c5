"""Running an exported file with ONNX Runtime's own interface, apart from the package's."""

import importlib.util
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization

from qwidget.extras import require_extra


def run(path, *, precise=False, optimized=True, **inputs):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(precise)))
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.from_numpy(x) for output, x in zip(session.get_outputs(), results, strict=True)}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quiet_openvino():
    """Imported as the package imports it, without its telemetry."""
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs OpenVINO")
    require_extra("openvino")
    return importlib.import_module("openvino")


def export_and_listen(analysis, path, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        analysis.export_onnx(path, **options)
    return " ".join(str(each.message) for each in caught if "qwidget" in str(each.message))


def kernels(path):
    """How often each kernel runs, under the default options."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        onnxruntime.InferenceSession(str(path), options)
        return Counter(op_types(options.optimized_model_filepath))


def float_products(path):
    found = kernels(path)
    return sum(found[name] for name in ("Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"))


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def stored(path, name):
    return next(each for each in onnx.load(path).graph.initializer if each.name == name)


def sqnr(x, y):
    assert x.shape == y.shape
    return float(10 * torch.log10(x.detach().double().square().sum() / (x.detach() - y).double().square().sum()))
