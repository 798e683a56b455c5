"""What a reader makes of a quantized model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qwidget.numerics.codes import Codes
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.stored import Stored


class Weight(NamedTuple):
    scheme: Scheme
    stored: Stored  # of a matrix with a row for each output
    shape: tuple[int, int]  # that matrix's


class Input(NamedTuple):
    scheme: Scheme
    quantizer: Quantizer | None = None  # None where the scheme says it all


class Layer(NamedTuple):
    weight: Weight | None
    input: Input | None = None
    input_factor: Tensor | None = None  # what the layer itself multiplies its input by, before it quantizes that


@dataclass(frozen=True)
class Checkpoint:
    format: str
    layers: Mapping[str, Layer]  # by the path of the module
    is_served: bool = True  # whether the format's target is vLLM
    # Readies a copy of a loaded model for one run.
    prepare: Callable[[nn.Module], None] = field(default=lambda _: None)
    caches: Mapping[str, tuple[Input, Input]] = field(default_factory=dict)  # keys and values, by attention module
    # For a folder: the format's own library runs a layer, from its path, the float model's module and the input.
    run_layer: Callable[..., Tensor] | None = None


def weight_of(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    scheme: Scheme,
    *,
    levels: Tensor | None = None,
    groups: Tensor | None = None,
    global_scale: float = 1.0,
) -> Weight:
    """From a matrix of codes, or of positions in `levels`. It checks that the other shapes are those of `scheme`."""
    rows, width = codes.shape
    tiles = -(-rows // scheme.tile_rows), -(-width // (scheme.group_size or width))
    tiles = (1, 1) if scheme.granularity == "tensor" else tiles
    if scale.numel() != tiles[0] * tiles[1] or (scale.dim() == 2 and tuple(scale.shape) != tiles):
        raise ValueError(f"{rows} x {width} weights as {scheme} need {tiles} scales, not {tuple(scale.shape)}")
    if groups is not None:
        if groups.shape != (width,) or not 0 <= int(groups.min()) <= int(groups.max()) < tiles[1]:
            raise ValueError(f"its g_idx does not put {width} inputs in {tiles[1]} groups")
        is_in_order = torch.equal(
            groups.long().cpu(), torch.arange(width, device="cpu") // (scheme.group_size or width)
        )
        groups = None if is_in_order else owned(groups.int())
    stored = Stored.of(
        scheme.dtype,
        Codes.of(codes, levels),
        owned(scale.reshape(tiles)),
        None if zero_point is None else owned(zero_point.reshape(tiles)),
        group_size=scheme.group_size,
        tile_rows=scheme.tile_rows,
        groups=groups,
        global_scale=global_scale,
    )
    return Weight(scheme, stored, (rows, width))


def static_input(scheme: Scheme, scale: Tensor, zero_point: Tensor | None) -> Input:
    """With a scale for each head of a cache, the grid is still to be given its axis."""
    dtype, shape = scheme.dtype, (-1,) if scheme.granularity == "channel" else ()
    step = owned(scale).float().reshape(shape).cpu().numpy()
    offset = np.zeros_like(step) if zero_point is None else zero_point.float().reshape(step.shape).cpu().numpy()
    if not ((step > 0) & (step < np.inf)).all():
        raise ValueError(f"the scale of its input is {step}")
    return Input(scheme, Grid(dtype, dtype.qmin, dtype.qmax, step, offset.astype(np.int64)))


def owned(tensor: Tensor) -> Tensor:
    """A copy, since a file or a model may change later. Torch cannot unpickle float8, and bfloat16 holds it exactly."""
    dtype = torch.bfloat16 if tensor.is_floating_point() and tensor.itemsize == 1 else tensor.dtype
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


class Refused(Exception):
    """A sentence on why a sound checkpoint cannot be analysed. `Contents.reading` adds where."""


def unsupported(what: str) -> Refused:
    return Refused(f"qwidget cannot simulate {what}.")
