"""Backends: data that says where sites go, what fuses, and the starting dtypes."""

import dataclasses
import difflib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.dtypes import parse_dtype
from qwidget.numerics.scheme import GRANULARITIES, Dynamic, Scheme, parse_dynamic, parse_group_size
from qwidget.ops import kinds
from qwidget.sites.presets import PRESETS

_PLACEMENTS = ("outputs", "inputs", "kernels")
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
            each activation that a conv, linear or matmul reads, and nowhere else. `"kernels"` puts one on
            what those of them among `integer_ops` read and write; any other of `integer_ops` has one only on a way
            from one such site to another.
        fusions: Chains of op types that run as one op. `"conv"` is any convolution; `"relu"` includes relu6,
            and `"plain_relu"` does not.
        float_ops: Op types that get no site.
        shared_ops: Op types whose output shares one range with their inputs. `"add_scalar"` and `"mul_scalar"`
            are `add` and `mul` with a plain number.
        fixed: A `(scale, zero_point)` for the output of these op types, in the codes of `activations`.
        min_scale: No scale is smaller.
        integer_ops: The op types that have integer kernels; None for all. Any other op's output has a site
            only where one of these reads it.
        group_size: Weights have a scale for every so many inputs of each output channel; None for no groups.
            Of several sizes, each layer takes the largest that divides its inputs, or no groups if none does.
        dynamic: `"token"` or `"tensor"` takes the range of activations as the model runs; None calibrates it.
        linear_only: Whether only linear layers have sites.
        float_head: Whether embeddings and the head of a language model have sites that start at `fp32`.
        joint_layers: Whether the target is vLLM, which runs query, key and value as one matrix, and gate and up as
            another. They then share their scheme and their scales, and `export_pretrained` writes only what it runs.
        activation_dtypes: The dtypes that the target can run activations in; None for any. `advice`, `repair`
            and `tune` offer no others.
        weight_dtypes: The same for weights.
        granularities: The same for `"tensor"`, `"channel"`, `"group"` and `"token"`.
        kv_cache: The starting dtype of the keys and values that attention caches; None for no such sites.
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
    group_size: int | Sequence[int] | None = None
    dynamic: Dynamic | Literal[False] | None = None
    linear_only: bool = False
    float_head: bool = False
    activation_dtypes: Sequence[str] | None = None
    weight_dtypes: Sequence[str] | None = None
    granularities: Sequence[str] | None = None
    joint_layers: bool = False
    kv_cache: str | None = None

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> "Backend":
        """A built-in backend, with some of its fields changed.

        >>> qwidget.Backend.preset("w4a16", group_size=32)
        """
        known = [field.name for field in dataclasses.fields(cls)]
        for field in changes:
            if field not in known:
                raise unknown("backend field", field, known)
        return dataclasses.replace(parse_backend(name), **changes)

    def __post_init__(self) -> None:
        if not isinstance(self.placement, str) or self.placement not in _PLACEMENTS:
            raise unknown("placement", self.placement, _PLACEMENTS)
        for flag in ("symmetric", "symmetric_weights", "per_channel", "linear_only", "float_head", "joint_layers"):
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
        for dtype in (self.activations, self.kv_cache, *(self.activation_dtypes or ())):
            if dtype and (block := parse_dtype(dtype).block) and block.weights_only:
                raise QwidgetError(f"{dtype} is a format for weights, so a backend's activations cannot take it.")


def _dtype(spelling: object) -> str | None:
    return None if spelling is None else parse_dtype(spelling).name


def _listed(parse: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...] | None]:
    """None, or a list of what `parse` takes. One alone is a list of one."""

    def tidy(given: Any) -> tuple[Any, ...] | None:
        if given is None:
            return None
        return tuple(dict.fromkeys(map(parse, given if isinstance(given, list | tuple | set) else [given])))

    return tidy


def _granularity(spelling: str) -> str:
    if (name := spelling.strip().lower()) not in GRANULARITIES:
        raise unknown("granularity", spelling, GRANULARITIES)
    return name


def _group_sizes(given: Any) -> int | tuple[int, ...] | None:
    if isinstance(given, list | tuple):
        return tuple(sorted(filter(None, set(map(parse_group_size, given))), reverse=True)) or None
    return None if given is None else parse_group_size(given) or None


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
    "kv_cache": (_dtype, "a dtype or None"),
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
    "group_size": (_group_sizes, "a whole number, a list of them, or None"),
    "dynamic": (lambda kind: None if kind is None else parse_dynamic(kind) or None, "'token', 'tensor' or None"),
    "activation_dtypes": (_listed(lambda each: parse_dtype(each).name), "None or a list of dtypes"),
    "weight_dtypes": (_listed(lambda each: parse_dtype(each).name), "None or a list of dtypes"),
    "granularities": (_listed(_granularity), "None or a list, as in ['tensor', 'channel']"),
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


BACKENDS = {name: Backend(name, **fields) for name, fields in PRESETS.items()}


class _OwnQuantizers(Backend):
    """A class of its own, so that it equals no backend that a user gave the same name."""


PREPARED = _OwnQuantizers("prepared")
"""The backend in the recipe of a prepared model, whose edits lie on top of that model's own quantizers."""


def parse_backend(spec: object) -> Backend:
    if isinstance(spec, Backend):
        return spec
    if not isinstance(spec, str):
        raise QwidgetError(f"backend is a name ({', '.join(BACKENDS)}) or a qwidget.Backend; got {spec!r}.")
    backend = BACKENDS.get(spec.strip().lower())
    if backend is None:
        raise unknown("backend", spec, BACKENDS)
    return backend


def can_run(backend: Backend, scheme: Scheme, *, is_weight: bool) -> bool:
    """Whether the target's lists allow the scheme. The dtype that the backend starts with needs no listing."""
    listed, own = (
        (backend.weight_dtypes, backend.weights) if is_weight else (backend.activation_dtypes, backend.activations)
    )
    if listed is not None and scheme.dtype.name not in (*listed, own):
        return False
    if is_weight and backend.placement == "kernels" and backend.symmetric_weights and not scheme.symmetric:
        return False  # an integer conv has one zero point for all of its channels
    if backend.granularities is None or not scheme.dtype.scaled or scheme.dtype.block:
        return True
    if not is_weight and (scheme.granularity == "channel" or (scheme.dynamic and not backend.dynamic)):
        return False  # no kernel sums over channels that differ in scale, and a static one looks at no range
    return scheme.granularity in backend.granularities


def differences(backend: Backend, base: Backend) -> dict[str, Any]:
    """The fields that are not those of `base`."""
    default = dataclasses.asdict(base)
    return {name: value for name, value in dataclasses.asdict(backend).items() if value != default[name]}
