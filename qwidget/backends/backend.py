"""Backends: data that says where sites go, what fuses, and the starting dtypes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwidget.errors import QwidgetError, unknown
from qwidget.graph import kinds
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.quantizer import EPSILON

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
        fusions: Chains of op types that run as one op. `"conv"` is any convolution; `"relu"` includes relu6.
        float_ops: Op types that get no site.
        shared_ops: Op types whose output shares one range with their inputs.
        fixed: A `(scale, zero_point)` for the output of these op types, in the codes of `activations`.
        min_scale: No scale is smaller.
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

    def __post_init__(self) -> None:
        if self.placement not in _PLACEMENTS:
            raise unknown("placement", self.placement, _PLACEMENTS)
        for flag in ("symmetric", "symmetric_weights", "per_channel"):
            if not isinstance(getattr(self, flag), bool):
                raise QwidgetError(f"A backend's `{flag}` is True or False; got {getattr(self, flag)!r}.")
        try:
            tidy: dict[str, Any] = {
                "name": str(self.name),
                "activations": self.activations and parse_dtype(self.activations).name,
                "weights": self.weights and parse_dtype(self.weights).name,
                "fusions": tuple(_op_types(chain) for chain in self.fusions),
                "float_ops": tuple(sorted(_op_types(self.float_ops))),
                "shared_ops": tuple(sorted(_op_types(self.shared_ops))),
                "fixed": {op.lower(): (float(scale), int(zero)) for op, (scale, zero) in self.fixed.items()},
                "min_scale": float(self.min_scale),
            }
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise QwidgetError(
                f"The backend {self.name!r} is malformed ({error}). See help(qwidget.Backend)."
            ) from error
        if (
            not all(0 < scale < math.inf for scale, _ in tidy["fixed"].values())
            or not 0 <= tidy["min_scale"] < math.inf
        ):
            raise QwidgetError(f"The scales of the backend {self.name!r} must be positive and finite.")
        if any(len(chain) < 2 for chain in tidy["fusions"]):
            raise QwidgetError("Each fusion is a chain of two or more op types, as in [('conv', 'relu')].")
        for name, value in tidy.items():
            object.__setattr__(self, name, value)


def _op_types(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.lower() for name in ([names] if isinstance(names, str) else names))


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("symmetric"),
        Backend(
            "pytorch",
            activations="quint8",
            symmetric=False,
            shared_ops=(
                *kinds.AVERAGE_POOLS,
                "cat",
                "stack",
                "mean",
                "relu6",
                "hardtanh",
                "clamp",
                "interpolate",
            ),
            fixed={
                **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), (1 / 256, 0)),
                "tanh": (1 / 128, 128),
            },
            min_scale=EPSILON,
        ),
        Backend("matmul", placement="inputs"),
        Backend("weight_only", activations=None),
    )
}


def parse_backend(spec: object) -> Backend:
    if isinstance(spec, Backend):
        return spec
    backend = BACKENDS.get(str(spec).strip().lower())
    if backend is None:
        raise unknown("backend", spec, BACKENDS)
    return backend


def differences(backend: Backend) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    default = dataclasses.asdict(Backend())
    return {name: value for name, value in dataclasses.asdict(backend).items() if value != default[name]}
