"""Arithmetic, activations, casts, reductions and noise."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.onnx.ops.table import Ints, Operand, op, require, scalar, torch_dtype
from qwidget.ops.decompositions import one_op

_SAME_NAME = "Abs Neg Exp Log Sqrt Reciprocal Floor Ceil Round Sign Erf Sigmoid Relu IsNaN Sin Cos Tan Asin Acos Atan"
_UNARY: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in f"{_SAME_NAME} Expm1 Log1p Sinh Cosh Tanh Asinh Acosh Atanh".split()
    },
    "Not": torch.logical_not,
    "BitwiseNot": torch.bitwise_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "HardSwish": F.hardswish,
    "Mish": F.mish,
}
_COMMUTATIVE = {"Add": torch.add, "Mul": torch.mul, "Equal": torch.eq}
_COMPARISONS = {"Less": torch.lt, "LessOrEqual": torch.le, "Greater": torch.gt, "GreaterOrEqual": torch.ge}
_LOGICAL = {
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": getattr(torch, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor")},
}


def _unary(function: Callable[..., Tensor], x: Tensor) -> Tensor:
    return function(x)


def _commutative(function: Callable[..., Tensor], a: Operand, b: Operand) -> Tensor:
    return function(a, b) if isinstance(a, Tensor) else function(b, a)


def _comparison(function: Callable[..., Tensor], a: Tensor, b: Operand) -> Tensor:
    return function(a, b)


def _variadic(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return functools.reduce(function, inputs)


@op("Sub")
def _sub(a: Operand, b: Operand) -> Tensor:
    return torch.sub(a, b) if isinstance(a, Tensor) else torch.rsub(b, a)  # type: ignore[arg-type]


@op("Div")
def _div(a: Tensor, b: Operand) -> Tensor:
    return torch.div(a, b) if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@op("Pow")
def _pow(a: Tensor, b: Operand) -> Tensor:
    return _cast_like(torch.pow(a, b), a)


@op("Mod")
def _mod(a: Tensor, b: Operand, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("Mean")
def _mean(*inputs: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*inputs)).mean(0)


@op("Where")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@op("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("Clip")
def _clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        x = x if min is None else x.clamp(min=min)
        return x if max is None else x.clamp(max=max)
    if (min, max) == (0, 6) and x.is_floating_point():
        return F.relu6(x)
    return x if min is None and max is None else x.clamp(min, max)


@op("Identity")
def _identity(x: Tensor) -> Tensor:
    return x


@op("Dropout")
def _dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = False, *, seed: int = 0, outputs: int) -> Any:
    require(not scalar(training_mode))
    return x if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool))


@op("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == torch_dtype(to) else x.to(torch_dtype(to))


@op("CastLike")
def _cast_like(x: Tensor, target: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == target.dtype else x.to(target.dtype)


@op("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu")
@one_op
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@op("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@one_op
def selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return gamma * F.elu(x, alpha)


@op("Selu")
def _selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return selu(x, alpha, gamma)


@op("ThresholdedRelu")
def _thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0)


@one_op
def hardsigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@op("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return hardsigmoid(x, alpha, beta)


@op("Gelu", "com.microsoft.Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@one_op
def silu(x: Tensor, alpha: float) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@op("Swish")
def _swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return silu(x, alpha)


def _softmax(function: Callable[..., Tensor], x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axis = (1 if opset < 13 else -1) if axis is None else axis
    if opset < 13 and axis % x.dim() != x.dim() - 1:  # it used to run over all the axes from `axis` on
        return function(x.flatten(axis), -1).reshape(x.shape)
    return function(x, axis)


@one_op
def prod(x: Tensor, axes: Ints, keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keepdim)
    return x


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": torch.sum,
    "ReduceMean": lambda x, *how: torch.mean(x if x.is_floating_point() else x.double(), *how),
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceProd": prod,
    "ReduceLogSumExp": lambda x, *how: torch.logsumexp(x if x.element_size() > 2 else x.float(), *how),
    "ReduceL1": lambda x, *how: torch.sum(x.abs(), *how),
    "ReduceL2": lambda x, *how: torch.norm(x if x.is_floating_point() else x.double(), 2, *how),
    "ReduceSumSquare": lambda x, *how: torch.sum(x.square(), *how),
    "ReduceLogSum": lambda x, *how: torch.sum(x, *how).log(),
}


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    require(x.numel() or function not in (torch.amax, torch.amin))
    if not x.dim() or (noop_with_empty_axes and not axes):
        return _cast_like(function(x.unsqueeze(0), [0], False), x)
    return _cast_like(function(x, axes or list(range(x.dim())), bool(keepdims)), x)


def _position(
    function: Callable[..., Tensor], x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


@one_op
def topk(x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Of equal values, ONNX takes the first. Torch's own function may take any."""
    values, indices = x.sort(dim=axis, descending=largest, stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


@op("TopK")
def _top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return topk(x, scalar(k), axis, bool(largest))


@op("CumSum")
def _cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = scalar(axis)
    sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=x.dtype)
    return sums - x if exclusive else sums


@op("RandomNormal")
def _random_normal(
    *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = math.nan, device: Any
) -> Tensor:
    return torch.normal(mean, scale, shape, dtype=torch_dtype(dtype), device=device)


@op("RandomNormalLike")
def _random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = math.nan
) -> Tensor:
    return torch.normal(mean, scale, x.shape, dtype=torch_dtype(dtype) if dtype else x.dtype, device=x.device)


@op("RandomUniform")
def _random_uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = math.nan, device: Any
) -> Tensor:
    return torch.zeros(shape, dtype=torch_dtype(dtype), device=device).uniform_(low, high)


@op("RandomUniformLike")
def _random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = math.nan
) -> Tensor:
    return torch.zeros_like(x, dtype=torch_dtype(dtype) if dtype else x.dtype).uniform_(low, high)


_FAMILIES: list[tuple[Callable[..., Tensor], dict[str, Any]]] = [
    (_unary, _UNARY),
    (_commutative, _COMMUTATIVE),
    (_comparison, _COMPARISONS),
    (_variadic, _LOGICAL | {"Sum": torch.add, "Min": torch.minimum, "Max": torch.maximum}),
    (_softmax, {"Softmax": torch.softmax, "LogSoftmax": torch.log_softmax}),
    (_reduce, _REDUCTIONS),
    (_position, {"ArgMax": torch.argmax, "ArgMin": torch.argmin}),
]
for _form, _functions in _FAMILIES:
    for _name, _function in _functions.items():
        op(_name)(functools.partial(_form, _function))
