"""Running an ONNX model on OpenVINO's CPU device."""

from collections.abc import Callable, Mapping

import numpy as np
import openvino
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.onnx.external import loadable
from qwidget.export.onnx.kernels import ChosenKernel, by_op, tagged
from qwidget.export.onnx.lowered import Lowered
from qwidget.export.onnx.runtime import arrays_for, input_types
from qwidget.sites.layout import Layout, Op


def load(lowered: Lowered, threads: int) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    compiled, types = _compile(lowered, threads), input_types(lowered.model)
    taken = {name: port for port in compiled.inputs for name in port.names if name in types}
    names = [value.name for value in lowered.model.graph.output]

    def run(feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        arrays = arrays_for(types, feed)
        try:
            results = compiled({port: arrays[name] for name, port in taken.items()}).to_tuple()
        except RuntimeError as error:
            raise _rejected(error) from error
        return {name: torch.from_numpy(np.asarray(x)) for name, x in zip(names, results, strict=True)}

    return run


def kernels(lowered: Lowered, layout: Layout) -> dict[Op, ChosenKernel]:
    found = []
    for node in _compile(tagged(lowered, layout), 1).get_runtime_model().get_ordered_ops():
        kind, precision, names = (
            node.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision", "originalLayersNames")
        )
        if kind not in ("Input", "Const", "Output"):
            found.append((ChosenKernel(kind, precision in ("u8", "i8")), f"{node.friendly_name} {names}"))
    return by_op(layout, found)


def float_precision() -> str:
    """It is bf16 on a CPU that has instructions for that, and f16 on ARM."""
    return openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def _compile(lowered: Lowered, threads: int) -> openvino.CompiledModel:
    core = openvino.Core()
    with loadable(lowered) as model:
        try:
            return core.compile_model(core.read_model(model), "CPU", {"INFERENCE_NUM_THREADS": threads})
        except Exception as error:
            raise _rejected(error) from error


def _rejected(error: Exception) -> QwidgetError:
    return QwidgetError(
        f"OpenVINO cannot run the exported graph: {str(error).strip()[-600:]}\n"
        "The onnxruntime backend gives a file that it takes; or benchmark with runtime='onnxruntime'."
    )
