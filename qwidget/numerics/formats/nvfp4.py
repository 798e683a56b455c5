"""NVFP4: blocks of 16 share an e4m3 scale, and one float32 scale for the tensor brings those into e4m3's range."""

from torch import Tensor

from qwidget.numerics.elements import E2M1, E4M3, BlockFormat, DType

_LARGEST_SCALE, _SMALLEST_SCALE = 448.0, 2.0**E4M3.least_exponent
_SMALLEST_TENSOR_SCALE = 1e-36  # every reciprocal stays finite


def tensor_scale(peak: Tensor) -> Tensor:
    return (peak / (_LARGEST_SCALE * NVFP4.qmax)).clamp_min(_SMALLEST_TENSOR_SCALE)


def _scales(peak: Tensor, dtype: DType, tensor_peak: float) -> tuple[Tensor, Tensor]:
    whole = tensor_scale(peak.new_full((), tensor_peak))
    stored = E4M3((peak / dtype.qmax / whole).clamp_(_SMALLEST_SCALE, _LARGEST_SCALE))
    return whole * stored, 1 / whole / stored


NVFP4 = DType("nvfp4", 4, -6, 6, round_=E2M1, top_step=2, block=BlockFormat(16, 8, _scales, has_tensor_scale=True))
