"""Choosing the source of an analysis's sites."""

from qwidget.errors import QwidgetError
from qwidget.model.float_model import FloatModel
from qwidget.model.onnx import is_onnx
from qwidget.numerics.observers import ObserverSpec
from qwidget.sites.backend import BACKENDS, PREPARED, Backend
from qwidget.sites.given.checkpoints.source import CheckpointSource
from qwidget.sites.given.prepared.preparation import Preparation
from qwidget.sites.given.prepared.source import Prepared
from qwidget.sites.given.source import Placed, Source


def source_for(float_model: FloatModel, backend: Backend, observer: ObserverSpec, quantized: object = None) -> Source:
    preparation = Preparation(float_model)
    if quantized is not None:
        if preparation.quantizers:
            raise QwidgetError(
                "With quantized=, the model is the float original. This one holds quantizers of its own."
            )
        if float_model.onnx is not None:
            return _onnx_source(float_model, quantized)
        if type(quantized).__name__ == "ModelProto" or (
            is_onnx(quantized) and str(quantized).lower().endswith(".onnx")
        ):
            raise QwidgetError(
                "A quantized ONNX file goes with the float ONNX file that it was made from, as the model."
            )
        return CheckpointSource(float_model, quantized, backend)
    if preparation.quantizers:
        return Prepared(preparation, overrules=backend not in (BACKENDS["symmetric"], PREPARED) or observer != "minmax")
    if backend == PREPARED:
        raise QwidgetError(
            "The recipe was made for a prepared model, and this one holds no quantizers. "
            'Pass the prepared model, or name a "backend" in the recipe to make the same edits on top of that.'
        )
    return Placed(float_model, backend)


def _onnx_source(float_model: FloatModel, quantized: object) -> Source:
    from qwidget.sites.given.onnx.source import OnnxSource  # it needs the onnx extra

    if not is_onnx(quantized):
        raise QwidgetError(
            f"Beside an ONNX model, quantized= is a path or a ModelProto; got {type(quantized).__name__}."
        )
    return OnnxSource(float_model, quantized)
