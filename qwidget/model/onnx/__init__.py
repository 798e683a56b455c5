"""An ONNX file as the model. Its nodes run as torch calls, so the rest of qwidget treats it like a torch module.

Only `module`, `feeds` and `feed_files` can be imported without the `onnx` extra.
"""

import os
from typing import Any

from qwidget.extras import require_extra

FOREIGN = "onnxruntime"
"""The op type of a node that has no torch form, and so runs in ONNX Runtime."""


def is_onnx(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto"


def as_module(model: Any) -> Any:
    """The module for a path or a `ModelProto`, and anything else as it is."""
    if not is_onnx(model):
        return model
    require_extra("onnx", without="onnxscript")  # which is slow to import, and only serves torch's exporter
    from qwidget.model.onnx.opening import open_float

    return open_float(model)
