"""The table of number formats."""

import torch

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.elements import E4M3, DType
from qwidget.numerics.formats.fp4 import FP4
from qwidget.numerics.formats.mx import MXFP4, MXFP8
from qwidget.numerics.formats.nf4 import NF4
from qwidget.numerics.formats.nvfp4 import NVFP4

WIDTHS = range(2, 17)


def _plain_float(name: str, dtype: torch.dtype) -> DType:
    info = torch.finfo(dtype)
    return DType(name, info.bits, info.min, info.max, dtype, scaled=False)


_INTEGERS = (
    *(DType(f"qint{bits}", bits, -(1 << bits - 1), (1 << bits - 1) - 1) for bits in WIDTHS),
    *(DType(f"quint{bits}", bits, 0, (1 << bits) - 1) for bits in WIDTHS),
)
FP8 = DType("fp8", 8, -448, 448, torch.float8_e4m3fn, round_=E4M3, top_step=32)
FP16 = _plain_float("fp16", torch.float16)
BF16 = _plain_float("bf16", torch.bfloat16)
FP32 = _plain_float("fp32", torch.float32)

DTYPES = {dtype.name: dtype for dtype in (*_INTEGERS, FP8, MXFP8, MXFP4, NVFP4, NF4, FP4, FP16, BF16, FP32)}
QINT4, QINT8, QUINT8, QINT16 = (DTYPES[name] for name in ("qint4", "qint8", "quint8", "qint16"))

CHOICES = ", ".join(
    [
        *(f"{kind}{WIDTHS[0]} to {kind}{WIDTHS[-1]} (such as {kind}8)" for kind in ("qint", "quint")),
        *(name for name, dtype in DTYPES.items() if not dtype.is_integer),
    ]
)
"""Every dtype, for a message."""

_SPELLINGS = {
    **DTYPES,
    **{dtype.name.removeprefix("q"): dtype for dtype in _INTEGERS},
    **dict.fromkeys(("float8", "e4m3", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn"), FP8),
    **dict.fromkeys(("float16", "half", "f16"), FP16),
    "bfloat16": BF16,
    **dict.fromkeys(("float32", "float", "f32"), FP32),
}


def parse_dtype(spelling: object) -> DType:
    """The format that `"int8"`, `"FP16"`, `torch.qint8` and the like stand for."""
    if isinstance(spelling, DType):
        return spelling
    dtype = _SPELLINGS.get(str(spelling).strip().lower().removeprefix("torch."))
    if dtype is None:
        raise QwidgetError(f"{unknown('dtype', spelling, DTYPES)} Choose from: {CHOICES}.")
    return dtype
