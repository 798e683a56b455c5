"""Turning TF32 off on CUDA, whose rounding would hide any error below about -60 dB.

Torch's flags for it are global, and from 2.9 there are two sets. Reading an old one raises unless the two agree,
and `torch.export` reads one. So the old setters are used, which set both.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qwidget.model.turns import pause

_cudnn: Any = torch.backends.cudnn
_matmul: Any = torch.backends.cuda.matmul
_mkldnn: Any = torch.backends.mkldnn
_HAS_NEW_FLAGS = hasattr(_cudnn, "conv")
_CUDNN_OPS = [_cudnn.conv, _cudnn.rnn] if _HAS_NEW_FLAGS else []
_MATMUL_OPS = [_matmul, _mkldnn.matmul] if _HAS_NEW_FLAGS else []


class _Holders:
    """The first thread in turns the flags off, and the last one out restores them."""

    lock = threading.Lock()
    count = 0
    restores = contextlib.ExitStack()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """If that means a change, a background thread waits for a pause in the user's code, which would see it too."""
    with _Holders.lock:
        is_off_anyway = not (_Holders.count or _cudnn_uses_it() or _matmul_uses_it())
    if is_off_anyway:
        yield
        return
    with pause():
        try:
            with _Holders.lock:
                _Holders.count += 1
                if _cudnn_uses_it():
                    set_cudnn = functools.partial(setattr, _cudnn, "allow_tf32")
                    _switch(set_cudnn, _read(lambda: _cudnn.allow_tf32, True), False, _CUDNN_OPS)
                if _matmul_uses_it():
                    before = _read(torch.get_float32_matmul_precision, "highest")
                    _switch(torch.set_float32_matmul_precision, before, "highest", _MATMUL_OPS)
            yield
        finally:
            with _Holders.lock:
                _Holders.count -= 1
                if not _Holders.count:
                    _Holders.restores.close()


def _cudnn_uses_it() -> bool:
    return any(op.fp32_precision == "tf32" for op in _CUDNN_OPS) if _HAS_NEW_FLAGS else bool(_cudnn.allow_tf32)


def _matmul_uses_it() -> bool:
    return bool(_matmul.fp32_precision == "tf32" if _HAS_NEW_FLAGS else _matmul.allow_tf32)


def _read(old_flag: Callable[[], Any], default: Any) -> Any:
    try:
        return old_flag()
    except RuntimeError:  # the user has set the new flags, so the old one is as torch began
        return default


def _switch(set_old_flag: Callable[[Any], None], before: Any, off: Any, ops: list[Any]) -> None:
    precisions = [op.fp32_precision for op in ops]

    @_Holders.restores.callback
    def restore() -> None:
        set_old_flag(before)
        for op, precision in zip(ops, precisions, strict=True):
            op.fp32_precision = "none"  # which follows the flag above it, if that is where the value came from
            if op.fp32_precision != precision:
                op.fp32_precision = precision

    set_old_flag(off)
    for op in ops:
        if op.fp32_precision == "tf32":
            op.fp32_precision = "ieee"
