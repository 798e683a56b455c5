"""A model after torchao's `quantize_`, whose weights are tensor subclasses. They are known by their classes' names."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.numerics.dtypes import DTYPES, FP8, QINT4, QINT8, DType
from qwidget.numerics.scheme import Scheme
from qwidget.sites.given.checkpoints.contents import Contents
from qwidget.sites.given.checkpoints.layers import Checkpoint, Input, Layer, owned, static_input, unsupported, weight_of

_PROBES = 1024  # rows of the identity at a time


def read(contents: Contents) -> Checkpoint | None:
    if contents.method == "torchao":
        raise unsupported("a folder that torchao wrote. Load it with from_pretrained, and pass that model")
    names = [name for name, x in contents.tensors.items() if _is_torchao(x)] if contents.model is not None else []
    if not names:
        return None
    if odd := next((name for name in names if name.rpartition(".")[2] != "weight"), None):
        raise unsupported(f"the quantized {odd}, which is not the weight of a module")
    paths = (name.rpartition(".")[0] for name in names)
    return Checkpoint("torchao", contents.layers(paths, lambda path: _layer(contents.tensor(path, "weight"))), False)


def _is_torchao(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def _layer(weight: Any) -> Layer:
    kind = type(weight).__name__
    if kind not in _READERS:
        raise unsupported(f"torchao's {kind}. It knows {', '.join(_READERS)}")
    factor = getattr(weight, "act_pre_scale", None)
    return _READERS[kind](weight)._replace(input_factor=None if factor is None else owned(factor).float().flatten())


def _plain(weight: Any, dtype: DType, source: Input | None) -> Layer:
    """For the classes that hold a code for each weight."""
    codes, (rows, *tile) = weight.qdata.flatten(1), weight.block_size
    zero_point = getattr(weight, "zero_point", None)
    symmetric = zero_point is None or not zero_point.any()
    if tuple(tile) == tuple(weight.shape[1:]) and rows in (1, len(codes)):
        scheme = Scheme(dtype, symmetric, "channel" if rows == 1 else "tensor")
    else:
        scheme = Scheme(dtype, symmetric, "group", math.prod(tile), tile_rows=rows)
    groups = None
    if weight.dim() > 2 and scheme.group_size:  # the values of a conv's block are not neighbours
        counts = [size // part for size, part in zip(weight.shape[1:], tile, strict=True)]
        groups = torch.arange(math.prod(counts), device=codes.device).view(counts)
        for axis, part in enumerate(tile):
            groups = groups.repeat_interleave(part, axis)
        groups = groups.flatten()
    return Layer(weight_of(codes, weight.scale.flatten(), zero_point, scheme, groups=groups), source)


def _dynamic(dtype: DType, symmetric: bool, granularity: Any) -> Input:
    kind = type(granularity).__name__
    if kind == "PerBlock" and set(granularity.block_size[:-1]) <= {1}:
        return Input(Scheme(dtype, symmetric, "group", granularity.block_size[-1], dynamic=True))
    if kind not in ("PerTensor", "PerRow", "PerToken") or getattr(granularity, "dim", -1) != -1:
        raise unsupported(f"inputs that are quantized by {granularity}")
    return Input(Scheme(dtype, symmetric, "tensor" if kind == "PerTensor" else "token", dynamic=True))


def _int8(weight: Any) -> Layer:
    rule, source = weight.act_quant_kwargs, None
    if rule is not None:
        dtype, symmetric = _eight_or_seven(rule), rule.mapping_type.name != "ASYMMETRIC"
        if weight.act_quant_scale is None:
            source = _dynamic(dtype, symmetric, rule.granularity)
        else:
            source = static_input(Scheme(dtype, symmetric), weight.act_quant_scale, weight.act_quant_zero_point)
    return _plain(weight, _eight_or_seven(weight), source)


def _eight_or_seven(holder: Any) -> DType:
    return DTYPES["qint7"] if getattr(holder, "reduce_range", False) else QINT8


def _intx(weight: Any) -> Layer:
    source = None if weight.activation_quantization is None else Input(Scheme(QINT8, False, "token", dynamic=True))
    return _plain(weight, DTYPES[f"q{str(weight.target_dtype).removeprefix('torch.')}"], source)


def _float8(weight: Any) -> Layer:
    rule = weight.act_quant_kwargs
    if {weight.qdata.dtype, rule.float8_dtype if rule else FP8.cast} != {FP8.cast}:
        raise unsupported("another float8 than e4m3fn")
    if rule is not None and (rule.hp_value_lb is not None or rule.hp_value_ub is not None):
        raise unsupported("bounds on the dynamic range of an input")
    return _plain(weight, FP8, rule and _dynamic(FP8, True, rule.granularity))


def _int4(weight: Any) -> Layer:
    """These hold `code * scale + offset` in their kernel's own layout, which multiplying by the identity reads."""
    if getattr(weight, "activation_dtype", torch.bfloat16) == FP8.cast:
        raise unsupported("4-bit weights under float8 inputs")
    (rows, width), size = weight.shape, weight.block_size[-1]
    pair = weight.scale_and_zero.unbind(-1) if hasattr(weight, "scale_and_zero") else (weight.scale, weight.zero_point)
    scale, offset = (each.T[:rows, : -(-width // size)] for each in pair)  # a kernel may pad them
    identity = torch.eye(width, dtype=weight.dtype, device=weight.device)
    values = torch.cat([F.linear(part, weight) for part in identity.split(_PROBES)]).T.float()
    if (factor := getattr(weight, "act_pre_scale", None)) is not None:
        values = values / factor.float().flatten()
    zero_point = (-offset.float() / scale.float()).nan_to_num(0, 0, 0)
    step, shift = (each.float().repeat_interleave(size, 1)[:, :width] for each in (scale, zero_point))
    steps = (values / step + shift).nan_to_num(0, 0, 0)
    codes = steps.round().clamp_(QINT4.qmin, QINT4.qmax)
    if (codes - steps).abs().mean() > 0.1:
        raise ValueError("its kernel's values do not lie on the grid of its scales")
    return Layer(weight_of(codes, scale, zero_point, Scheme(QINT4, False, "group", size)))


_READERS: dict[str, Callable[[Any], Layer]] = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Float8Tensor": _float8,
    **dict.fromkeys(("Int4Tensor", "Int4TilePackedTo4dTensor", "Int4OpaqueTensor"), _int4),
}
