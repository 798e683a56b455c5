"""ONNX's ops as torch calls, in a file for each family. Importing a family adds it to the table."""

from qwidget.model.onnx.ops import attention, elementwise, fused, indexing, layers, pooling, recurrent, shapes
from qwidget.model.onnx.ops.table import TABLE

__all__ = ["TABLE", "attention", "elementwise", "fused", "indexing", "layers", "pooling", "recurrent", "shapes"]
