"""Which schemes ONNX takes, and the type that it stores each in."""

import onnx_ir as ir

from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.dtypes import DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.stored import Stored
from qwidget.sites.layout import Site

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)  # the codes that integer kernels take
# ONNX Runtime fuses their quantizers into kernels that do not exist, and drops a relu or fails on a Clip before one.
ISOLATED = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.FLOAT8E4M3FN)
_FLOATS = {"fp8": ir.DataType.FLOAT8E4M3FN, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def storage(dtype: DType) -> ir.DataType:
    """An integer goes into the next width that QuantizeLinear has."""
    if not dtype.is_integer:
        return _FLOATS[dtype.name]
    return ir.DataType[f"{'INT' if dtype.qmin < 0 else 'UINT'}{_stored_bits(dtype)}"]


def weight_storage(dtype: DType, *, signed: bool) -> ir.DataType:
    """Without VNNI, x86 adds two products of uint8 and int8 in 16 bits, which weights of 8 bits overflow.

    So those are shifted by 128 into uint8, unless they are to stay `signed`. No CPU saturates two uint8 factors.
    """
    stored = storage(dtype)
    return ir.DataType.UINT8 if stored == ir.DataType.INT8 and dtype.bits == 8 and not signed else stored


def stored_codes(dtype: DType) -> tuple[float, float]:
    """The ends of that type, at which QuantizeLinear saturates."""
    if not dtype.is_integer:
        return dtype.qmin, dtype.qmax
    count = 1 << _stored_bits(dtype)
    return (-count // 2, count // 2 - 1) if dtype.qmin < 0 else (0, count - 1)


def is_narrow(grid: Grid) -> bool:
    """Whether it has fewer codes than its stored type, and so needs a Clip."""
    return (grid.qmin, grid.qmax) != stored_codes(grid.dtype)


def _stored_bits(dtype: DType) -> int:
    return next(bits for bits in (4, 8, 16) if bits >= dtype.bits)


def objection(site: Site, quantizer: Quantizer) -> str | None:
    """Why ONNX has no form for this quantizer, though it has one for its scheme."""
    if isinstance(quantizer, Borrowed):
        fit = "observer='minmax'" if site.is_weight else "dynamic=False"
        return (
            f"it runs torchao's own arithmetic. What fits is a plain grid: configure it with {fit}, or another dtype."
        )
    if isinstance(quantizer, Stored) and (quantizer.groups is not None or quantizer.zero_point.is_floating_point()):
        lacks = "its zero points are not whole" if quantizer.groups is None else "its groups are not neighbours"
        return f"{lacks}. What fits is any edit, which quantizes it anew."
    return None
