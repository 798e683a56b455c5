"""Optional packages load on first use, and with their telemetry off."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator

from qwidget.errors import QwidgetError

_ONNX = ("onnx", "onnx_ir", "onnxruntime", "onnxscript")
_PACKAGES = {
    "checkpoints": ("safetensors",),
    "onnx": _ONNX,
    "openvino": ("openvino", *_ONNX),
    "pretrained": ("transformers", "compressed_tensors"),
    "torchao": ("torchao",),
}

# ONNX Runtime reads this as it starts, and then makes no uploader and no device identifier (see its Privacy.md).
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def require_extra(extra: str, *, without: str = "") -> None:
    for package in (package for package in _PACKAGES[extra] if package != without):
        try:
            with _hidden("openvino_telemetry"):  # importing OpenVINO sends an event if it finds this package
                module = importlib.import_module(package)
        except ImportError as error:
            raise QwidgetError(
                f"This needs {package}, which cannot be imported ({error}). Run: pip install 'qwidget[{extra}]'"
            ) from error
        if package == "onnxruntime":  # it may have started before qwidget was imported
            module.disable_telemetry_events()


@contextlib.contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Importing it fails, unless it is imported already."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules.get(package) is None:
            sys.modules.pop(package, None)
