"""Exports need optional packages, so their modules load on first use."""

import importlib

from qwidget.errors import QwidgetError

_ONNX = ("onnx", "onnx_ir", "onnxruntime", "onnxscript")
_PACKAGES = {"onnx": _ONNX, "openvino": ("openvino", *_ONNX), "pretrained": ("transformers", "compressed_tensors")}


def require_extra(extra: str) -> None:
    for package in _PACKAGES[extra]:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise QwidgetError(
                f"This needs {package}, which cannot be imported ({error}). Run: pip install 'qwidget[{extra}]'"
            ) from error
