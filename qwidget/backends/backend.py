"""Backends: data that says where sites go, what fuses, and the starting dtypes."""

import dataclasses
import difflib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwidget.errors import QwidgetError, unknown
from qwidget.graph import kinds
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.grid import EPSILON

_PLACEMENTS = ("outputs", "inputs")
_FUSIONS = (
    *((head, *tail) for head in ("conv", "linear") for tail in (("batch_norm", "relu"), ("batch_norm",), ("relu",))),
    ("add", "relu"),
)


@dataclass(frozen=True)
class Backend:
    """How a target quantizes a model. The defaults are the `symmetric` backend.

    >>> npu = qwidget.Backend("my_npu", activations="qint16", per_channel=False, float_ops=["softmax"])
    >>> analysis = qwidget.analyze(model, batches, backend=npu)

    Attributes:
        name: Shown in summaries and kept in recipes.
        activations: The starting dtype of activation sites; None for no such sites.
        weights: The starting dtype of weight sites; None for no such sites.
        symmetric: Whether activations are symmetric about zero, or affine.
        symmetric_weights: The same for weights.
        per_channel: Whether weights have a scale per output channel.
        placement: `"outputs"` puts a site on each float input and computing op. `"inputs"` puts one on
            each activation that a conv, linear or matmul reads, and nowhere else.
        fusions: Chains of op types that run as one op. `"conv"` is any convolution; `"relu"` includes relu6,
            and `"plain_relu"` does not.
        float_ops: Op types that get no site.
        shared_ops: Op types whose output shares one range with their inputs. `"add_scalar"` and `"mul_scalar"`
            are `add` and `mul` with a plain number.
        fixed: A `(scale, zero_point)` for the output of these op types, in the codes of `activations`.
        min_scale: No scale is smaller.
        integer_ops: The op types that have integer kernels; None for all. Any other op's output has a site
            only where one of these reads it.
    """

    name: str = "custom"
    activations: str | None = "qint8"
    weights: str | None = "qint8"
    symmetric: bool = True
    symmetric_weights: bool = True
    per_channel: bool = True
    placement: str = "outputs"
    fusions: Sequence[Sequence[str]] = _FUSIONS
    float_ops: Sequence[str] = ()
    shared_ops: Sequence[str] = ()
    fixed: Mapping[str, tuple[float, int]] = dataclasses.field(default_factory=dict, hash=False)
    min_scale: float = 0.0
    integer_ops: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.placement not in _PLACEMENTS:
            raise unknown("placement", self.placement, _PLACEMENTS)
        for flag in ("symmetric", "symmetric_weights", "per_channel"):
            if not isinstance(getattr(self, flag), bool):
                raise QwidgetError(f"A backend's `{flag}` is True or False; got {getattr(self, flag)!r}.")
        for name, (tidy, form) in _FIELDS.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, tidy(value))
            except (TypeError, ValueError, AttributeError, OverflowError) as error:
                raise QwidgetError(f"A backend's `{name}` is {form}; got {value!r}.") from error
        _check_fusions(self)
        _check_fixed(self)


def _dtype(spelling: object) -> str | None:
    return None if spelling is None else parse_dtype(spelling).name


def _op_type(name: str) -> str:
    """Any name may be that of a custom op, so only a near miss is refused."""
    op_type, known = kinds.spelled_here(name), kinds.known_op_types()
    if op_type not in known and (near := difflib.get_close_matches(op_type, known, n=1, cutoff=0.85)):
        raise QwidgetError(f"A backend names the op type {name!r}, which torch lacks. Did you mean {near[0]!r}?")
    return op_type


def _op_types(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({_op_type(name) for name in ([names] if isinstance(names, str) else names)}))


def _chain(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or len(names) < 2:
        raise ValueError(names)
    return tuple(map(_op_type, names))


def _scale(value: Any, *, or_zero: bool = False) -> float:
    if not (1e-37 <= float(value) <= 1e38 or (or_zero and value == 0)):
        raise ValueError(value)
    return float(value)


_OP_TYPES = "a list of op types, as in ['softmax']"
# How each field is tidied, and what it must look like.
_FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "name": (str.strip, "a text"),
    "activations": (_dtype, "a dtype or None"),
    "weights": (_dtype, "a dtype or None"),
    "fusions": (
        lambda chains: tuple(map(_chain, chains)),
        "a list of chains of two or more op types, as in [('conv', 'relu')]",
    ),
    "float_ops": (_op_types, _OP_TYPES),
    "integer_ops": (lambda names: None if names is None else _op_types(names), f"None or {_OP_TYPES}"),
    "shared_ops": (_op_types, _OP_TYPES),
    "fixed": (
        lambda grids: {_op_type(op): (_scale(scale), operator.index(zero)) for op, (scale, zero) in grids.items()},
        "a positive scale and a whole zero point for each op type, as in {'sigmoid': (1 / 256, 0)}",
    ),
    "min_scale": (functools.partial(_scale, or_zero=True), "zero or a positive number"),
}


def _check_fusions(backend: Backend) -> None:
    weighted = kinds.GEMMS | kinds.LOOKUPS | kinds.RECURRENT | {"conv"}
    for chain in backend.fusions:
        if layers := weighted.intersection(chain[1:]):
            raise QwidgetError(f"In the fusion {chain}, {min(layers)} may have weights, so it can only come first.")


def _check_fixed(backend: Backend) -> None:
    if not backend.fixed:
        return
    dtype = parse_dtype(backend.activations or "fp32")
    if not dtype.is_integer or backend.placement != "outputs":
        raise QwidgetError(
            "`fixed` sets integer grids on outputs. It needs integer activations and placement='outputs'."
        )
    for op_type, (_, zero_point) in backend.fixed.items():
        if not dtype.qmin <= zero_point <= dtype.qmax:
            raise QwidgetError(
                f"The fixed zero point of {op_type}, {zero_point}, is no code of {dtype.name}. "
                f"Choose one from {dtype.qmin} to {dtype.qmax}."
            )


# What FX graph mode does under qnnpack's settings.
_PYTORCH_SHARED = (
    *kinds.AVERAGE_POOLS,
    *("cat", "stack", "mean", "relu6", "hardtanh", "clamp", "interpolate", "add_scalar", "mul_scalar"),
)
_PYTORCH_FIXED = {**dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), (1 / 256, 0)), "tanh": (1 / 128, 128)}
_PYTORCH = Backend(
    "pytorch",
    activations="quint8",
    symmetric=False,
    fusions=(
        *((layer, "batch_norm", "plain_relu") for layer in (*sorted(kinds.CONVOLUTIONS), "linear")),
        *((layer, "batch_norm") for layer in ("conv", "linear")),
        *((head, "plain_relu") for head in (*sorted(kinds.CONVOLUTIONS), "linear", "batch_norm", "add", "mul")),
    ),
    integer_ops=(
        *_PYTORCH_SHARED,
        *_PYTORCH_FIXED,
        *("conv", "linear", "matmul", "add", "mul", "relu", "max_pool1d", "max_pool2d", "max_pool3d"),
        *("hardswish", "elu", "leaky_relu", "prelu", "batch_norm", "layer_norm", "group_norm", "instance_norm"),
    ),
    shared_ops=_PYTORCH_SHARED,
    fixed=_PYTORCH_FIXED,
    min_scale=EPSILON,
)
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("symmetric"),
        _PYTORCH,
        Backend("matmul", placement="inputs"),
        Backend("weight_only", activations=None),
    )
}


def parse_backend(spec: object) -> Backend:
    if isinstance(spec, Backend):
        return spec
    if not isinstance(spec, str):
        raise QwidgetError(f"backend is a name ({', '.join(BACKENDS)}) or a qwidget.Backend; got {spec!r}.")
    backend = BACKENDS.get(spec.strip().lower())
    if backend is None:
        raise unknown("backend", spec, BACKENDS)
    return backend


def differences(backend: Backend) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    default = dataclasses.asdict(Backend())
    return {name: value for name, value in dataclasses.asdict(backend).items() if value != default[name]}
