"""NVFP4: blocks of 16 share an e4m3 scale, and one float32 scale for the tensor brings those into e4m3's range."""

from torch import Tensor

from qwidget.numerics.elements import E2M1, E4M3, BlockFormat, DType

_LARGEST_SCALE, _SMALLEST_SCALE = 448.0, 2.0**E4M3.least_exponent
_SMALLEST_TENSOR_SCALE = 1e-36  # every reciprocal stays finite


def _scales(peak: Tensor, dtype: DType, tensor_peak: float) -> tuple[Tensor, Tensor]:
    tensor_scale = (peak.new_full((), tensor_peak) / (_LARGEST_SCALE * dtype.qmax)).clamp_min(_SMALLEST_TENSOR_SCALE)
    stored = E4M3((peak / dtype.qmax / tensor_scale).clamp_(_SMALLEST_SCALE, _LARGEST_SCALE))
    return tensor_scale * stored, 1 / tensor_scale / stored


NVFP4 = DType("nvfp4", 4, -6, 6, round_=E2M1, top_step=2, block=BlockFormat(16, 8, _scales, has_tensor_scale=True))
