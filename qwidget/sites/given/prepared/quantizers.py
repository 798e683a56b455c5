"""The grid of a fake-quantize module or an observer. Only copies are asked, so the originals never move."""

import copy
import enum
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.dtypes import FP16, FP32, QINT4, QINT8, QINT16, QUINT8, DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.scheme import Scheme

_LIBRARIES = ("torch.ao.", "torchao.")
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_PER_CHANNEL = (torch.per_channel_symmetric, torch.per_channel_affine, torch.per_channel_affine_float_qparams)
_PROBES = 64


class State(enum.Enum):
    ON = enum.auto()
    OFF = enum.auto()  # fake quantization is disabled
    UNCALIBRATED = enum.auto()
    IDLE = enum.auto()  # it stands for no quantization
    UNSUPPORTED = enum.auto()  # an observer whose grid no `Grid` can be
    FOREIGN = enum.auto()  # likewise, but it changes the model's own forward pass


@dataclass(frozen=True, eq=False)
class OwnQuantizer:
    """What one quantizer module of a prepared model does."""

    state: State
    dtype: DType = FP32
    grid: Grid | None = None
    symmetric: bool = False
    why: str = ""  # what makes it unsupported or foreign
    frozen: nn.Module | None = None  # a copy of a foreign one, to run in its place
    scheme: Scheme | None = None  # this and the next: of one from torchao's `QATConfig`, which has no grid
    borrowed: Borrowed | None = None


class _Unsupported(Exception):
    pass


def derives_from(module: object, *names: str) -> bool:
    """Whether `module` is an instance of a class of torch.ao or torchao with one of these names."""
    return any(cls.__name__ in names and cls.__module__.startswith(_LIBRARIES) for cls in type(module).__mro__)


def is_fake_quantizer(module: object) -> bool:
    return derives_from(module, "FakeQuantizeBase")


def is_quantizer(module: object) -> bool:
    return is_fake_quantizer(module) or derives_from(module, "ObserverBase", "AffineQuantizedObserverBase")


def read(module: nn.Module) -> OwnQuantizer:
    twin = copy.deepcopy(module).cpu()
    with warnings.catch_warnings(action="ignore"):
        return _read_fake_quantizer(twin) if is_fake_quantizer(twin) else _read_observer(twin)


def read_for_weight(qconfig: Any, weight: Tensor) -> OwnQuantizer:
    """The grid that `convert` would give a weight that has no quantizer of its own yet."""
    with warnings.catch_warnings(action="ignore"):
        module = qconfig.weight()
        if not is_quantizer(module):
            return OwnQuantizer(State.IDLE)
        module(weight.float().cpu())
    if is_fake_quantizer(module):  # the model's own forward pass does not quantize this weight
        module.fake_quant_enabled[0] = 0
    return read(module)


def _read_observer(observer: Any) -> OwnQuantizer:
    dtype = getattr(observer, "dtype", None)
    if dtype == torch.float32 or derives_from(observer, "NoopObserver", "RecordingObserver", "ReuseInputObserver"):
        return OwnQuantizer(State.IDLE)
    if dtype == torch.float16:
        return OwnQuantizer(State.ON, FP16)
    try:
        _refuse_dynamic(observer)
        _dtype_for(observer)
        if _saw_nothing(observer):
            return OwnQuantizer(State.UNCALIBRATED)
        return _on_grid(State.ON, observer, *observer.calculate_qparams())
    except Exception as error:  # a subclass may do anything
        return OwnQuantizer(State.UNSUPPORTED, why=_why(error))


def _read_fake_quantizer(module: Any) -> OwnQuantizer:
    enabled = bool(module.fake_quant_enabled[0])
    observer = getattr(module, "activation_post_process", module)
    try:
        _refuse_dynamic(observer)
        module.disable_observer()
        if hasattr(module, "static_enabled"):  # a learnable one's switch for its observer
            module.static_enabled[0] = 0
        module.fake_quant_enabled[0] = 1
        is_fused = derives_from(module, "FusedMovingAvgObsFakeQuantize")
        never_set = bool((module.scale == 1).all() and (module.zero_point == 0).all())
        if _saw_nothing(observer) and (never_set or is_fused):
            return (
                OwnQuantizer(State.UNCALIBRATED)
                if enabled
                else OwnQuantizer(State.OFF, symmetric=_is_symmetric(observer))
            )
        # Some work out their parameters anew in each call, so those are read after one.
        module.forward(_probe(observer, torch.ones(module.scale.numel())))
        zero_point = module.zero_point.round() if isinstance(module.zero_point, nn.Parameter) else module.zero_point
        own = _on_grid(State.ON if enabled else State.OFF, observer, module.scale, zero_point)
        _check_against(module, observer, own)
        return own
    except Exception as error:  # a subclass may do anything
        if enabled:
            return OwnQuantizer(State.FOREIGN, why=_why(error), frozen=module)
        return OwnQuantizer(State.UNSUPPORTED, why=_why(error))


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, _Unsupported) else "is of a kind whose grid cannot be read"


def _refuse_dynamic(observer: Any) -> None:
    if getattr(observer, "is_dynamic", False):
        raise _Unsupported("picks a range for each batch")


def _saw_nothing(observer: Any) -> bool:
    low, high = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
    return isinstance(low, Tensor) and isinstance(high, Tensor) and bool((low > high).all())


def _is_symmetric(observer: Any) -> bool:
    return getattr(observer, "qscheme", None) in _SYMMETRIC


def _axis(observer: Any) -> int | None:
    return int(observer.ch_axis) if getattr(observer, "qscheme", None) in _PER_CHANNEL else None


def _dtype_for(observer: Any) -> tuple[DType, int]:
    """The narrowest dtype that holds the observer's codes, and what to add to them to lie in it."""
    low, high = observer.quant_min, observer.quant_max
    if observer.dtype.is_floating_point:
        raise _Unsupported(f"rounds to {observer.dtype}")
    if low is None or high is None:
        raise _Unsupported(f"has no range of codes for {observer.dtype}")
    for dtype in (QUINT8, QINT16) if low >= 0 and not _is_signed(observer.dtype) else (QINT4, QINT8, QUINT8, QINT16):
        if dtype.qmin <= low and high <= dtype.qmax:
            return dtype, 0
    if low >= 0 and high < 1 << 16:
        return QINT16, int(QINT16.qmin)
    raise _Unsupported("has codes of more than 16 bits")


def _is_signed(dtype: torch.dtype) -> bool:
    return "uint" not in str(dtype)


def _on_grid(state: State, observer: Any, scale: Tensor, zero_point: Tensor) -> OwnQuantizer:
    dtype, shift = _dtype_for(observer)
    axis = _axis(observer)
    scales, zeros = (each.detach().reshape(() if axis is None else -1).numpy() for each in (scale, zero_point))
    if (zeros != np.rint(zeros)).any():
        raise _Unsupported("has zero points that are not whole numbers")
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise _Unsupported("has a scale that is not a positive number")
    low, high = observer.quant_min + shift, observer.quant_max + shift
    zeros = np.asarray(np.clip(zeros.astype(np.int64) + shift, low, high))
    # The fused module puts a one-signed tensor on an affine grid, whatever its scheme says.
    symmetric = _is_symmetric(observer) and bool((np.abs(zeros - (low + high) / 2) <= 0.5).all())
    return OwnQuantizer(state, dtype, Grid(dtype, low, high, scales.astype(np.float32), zeros, axis), symmetric)


def _probe(observer: Any, reach: Tensor) -> Tensor:
    """Values from a little below `-reach` to a little above it, for each channel."""
    spread = torch.rand(_PROBES, generator=torch.Generator().manual_seed(0), device="cpu") * 2.2 - 1.1
    values, axis = reach.float().reshape(-1, 1) * spread, _axis(observer) or 0
    return values.T.contiguous() if axis < 0 else values.view(*[1] * axis, *values.shape)


def _check_against(module: Any, observer: Any, own: OwnQuantizer) -> None:
    """A subclass may round its own way. Then a simulation on its grid would not be the model."""
    assert own.grid is not None
    values = _probe(observer, torch.as_tensor(np.maximum(-own.grid.low, own.grid.high)))
    agrees = torch.isclose(module.forward(values.clone()), own.grid(values), rtol=1e-6, atol=0)
    if agrees.float().mean() < 0.98:  # a value halfway between two codes may go either way
        raise _Unsupported("does not round as torch's fake quantization does")
