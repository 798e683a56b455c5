"""Number formats, as data."""

from dataclasses import dataclass

import torch

from qwidget.errors import unknown


@dataclass(frozen=True)
class DType:
    """A format that a site can take. `qmin` and `qmax` are its ends before scaling."""

    name: str
    bits: int
    qmin: float
    qmax: float
    cast: torch.dtype | None = None  # None for an integer grid
    scaled: bool = True

    @property
    def is_integer(self) -> bool:
        return self.cast is None


def _plain_float(name: str, dtype: torch.dtype) -> DType:
    info = torch.finfo(dtype)
    return DType(name, info.bits, info.min, info.max, dtype, scaled=False)


QINT4 = DType("qint4", 4, -8, 7)
QINT8 = DType("qint8", 8, -128, 127)
QUINT8 = DType("quint8", 8, 0, 255)
QINT16 = DType("qint16", 16, -32768, 32767)
FP8 = DType("fp8", 8, -448, 448, torch.float8_e4m3fn)
FP16 = _plain_float("fp16", torch.float16)
BF16 = _plain_float("bf16", torch.bfloat16)
FP32 = _plain_float("fp32", torch.float32)

DTYPES = {dtype.name: dtype for dtype in (QINT4, QINT8, QUINT8, QINT16, FP8, FP16, BF16, FP32)}

_SPELLINGS = {
    **DTYPES,
    "int4": QINT4,
    "int8": QINT8,
    "uint8": QUINT8,
    "int16": QINT16,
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
        raise unknown("dtype", spelling, DTYPES)
    return dtype
