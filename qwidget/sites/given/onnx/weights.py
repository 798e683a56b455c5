"""Their codes for a constant, as the quantizer of its site."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qwidget.numerics.blocks import to_rows
from qwidget.numerics.dtypes import DTYPES
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.stored import Stored
from qwidget.ops import kinds
from qwidget.sites.given.onnx.coded import Coded
from qwidget.sites.given.onnx.layers import Pair
from qwidget.sites.given.onnx.likeness import shrunk
from qwidget.sites.layout import Given, Layout, Origin, Site
from qwidget.tape.tape import Port

_ROUNDING_ALLOWANCE = 3.0  # GPTQ's codes lie up to twice as far from the weight as the nearest


def is_misfit(pair: Pair) -> bool:
    """Whether the constant differs from the float one by more than its rounding explains."""
    coded = pair.coded
    if coded is None or not coded.dtype.is_integer:
        return pair.error > (1e-3 if coded is None else 2.0 ** (2 - min(coded.dtype.bits, 12) // 2))
    rounding = float(shrunk(coded.scale).square().mean().sqrt()) / math.sqrt(12)
    return pair.error * float(coded.values.square().mean().sqrt()) > _ROUNDING_ALLOWANCE * rounding or pair.error > 0.9


def overflowing_biases(layout: Layout, pairs: Mapping[Port, Pair]) -> set[str]:
    """The layers whose bias, counted in steps of their integer sum, leaves that sum little or no room in an int32."""
    found = set()
    for site in layout.sites:
        pair, left = pairs.get(site.port), site.op.products[0].left if site.op.products else None
        given = layout.by_id[left].given if left else None
        if pair and pair.coded and pair.bias is not None and given and isinstance(given.quantizer, Grid):
            steps = to_rows(pair.coded.scale, site.block_axes).amin(1) * float(given.quantizer.scale.min())
            if len(steps) == pair.bias.numel() and bool((pair.bias.abs() >= 0.99 * 2**31 * steps).any()):
                found.add(site.op.name)
    return found


def in_its_own_bits(coded: Coded, *, any_width: bool) -> Coded:
    """`reduce_range` keeps 7 bits in a byte. With `any_width`, so may other widths, signed ones around 128."""
    if not coded.dtype.is_integer or not coded.codes.numel():
        return coded
    middle = 1 << coded.dtype.bits - 1
    if any_width and coded.dtype.qmin == 0 and bool((coded.zero_point == middle).all()):
        dtype = DTYPES[f"qint{coded.dtype.bits}"]
        coded = coded._replace(dtype=dtype, codes=coded.codes - middle, zero_point=coded.zero_point - middle)
    is_signed, peak = coded.dtype.qmin < 0, int(coded.codes.abs().max())
    for bits in range(2, coded.dtype.bits) if any_width else [7] * (coded.dtype.bits == 8):
        dtype = DTYPES[f"{'qint' if is_signed else 'quint'}{bits}"]
        if dtype.qmax <= peak <= dtype.qmax + is_signed and float(coded.zero_point.abs().max()) <= peak:
            return coded._replace(dtype=dtype)
    return coded


def with_codes(site: Site, coded: Coded, weight: Tensor, gain: Tensor | None, bias_shift: Tensor | None) -> Site:
    """Their weight is the site's times `gain`, which broadcasts against it."""
    dtype, (scale, zero_point) = coded.dtype, map(shrunk, (coded.scale, coded.zero_point))
    is_whole = scale.numel() == zero_point.numel() == 1
    quantizer: Quantizer | None = None
    if not dtype.scaled:
        quantizer = Grid(dtype, dtype.qmin, dtype.qmax)
    elif is_whole and site.op.op_type not in kinds.WEIGHTED:  # a grid also takes a constant that is cut to each batch
        grid = Grid(dtype, dtype.qmin, dtype.qmax, np.array(scale.item(), np.float32), np.array(int(zero_point)))
        quantizer = grid if (grid(weight) - coded.values).abs().max() < 1.5 * scale.abs() else None
    quantizer = quantizer or _stored(site, coded if gain is None else _without(coded, gain)).with_bias_shift(bias_shift)
    return replace(
        site,
        given=Given(Origin.TOOL, quantizer),
        dtype=dtype,
        symmetric=coded.is_symmetric,
        per_channel=not is_whole and site.axis is not None,
        group_size=coded.block_size or None,
    )


def _without(coded: Coded, gain: Tensor) -> Coded:
    """The codes of the weight before `gain` was folded in. Under a negative gain they run the other way."""
    ends = coded.dtype.qmin + coded.dtype.qmax if bool(coded.zero_point.any()) else 0
    codes, zero_point = (torch.where(gain < 0, ends - each, each) for each in (coded.codes, coded.zero_point))
    return coded._replace(codes=codes, scale=coded.scale / torch.where(gain == 0, 1, gain.abs()), zero_point=zero_point)


def _stored(site: Site, coded: Coded) -> Stored:
    shapes = [shrunk(each).shape for each in (coded.scale, coded.zero_point)]
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if max(sizes) > 1]
    axes, size = site.block_axes, None
    if len(varying) == 1 and not coded.block_size:  # per channel, perhaps along another axis than the outputs
        axes = tuple(axis for axis in range(len(site.shape)) if axis != varying[0]) or axes
    scale, zero_point = (to_rows(each, axes) for each in (coded.scale, coded.zero_point))
    if not set(varying).isdisjoint(axes):
        size = coded.block_size or 1
        blocks = scale[:, ::size].repeat_interleave(size, 1)[:, : scale.shape[1]]
        size = size if torch.equal(blocks, scale) else 1
    rows, step = (None if varying else 1), size or scale.shape[1]
    scale, zero_point = (
        each[:rows, ::step].clone(memory_format=torch.contiguous_format) for each in (scale, zero_point)
    )
    return Stored.of(coded.dtype, to_rows(coded.codes, axes), scale, zero_point, axes=axes, group_size=size)
