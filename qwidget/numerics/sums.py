"""The sums over a float tensor and its quantized twin from which every built-in metric follows.

Large tensors are summed in float32, in short runs, and only those sums are added up in float64. The result tells
whether that was enough. If it was not, because of an infinity or a number out of float32's reach, they are read again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwidget.numerics.chunks import row_chunks, with_float64
from qwidget.numerics.divergence import divergences, quick_divergences

_RUN = 1 << 10  # elements that are added up in float32
_FEW = 1 << 12  # elements; for so few, float64 costs nothing
_TOP_BLOCK = 128  # divides the size of most vocabularies
_LEAST_SQUARE = 1e-28  # a mean square below this may have lost terms to underflow
_MOST_ENERGY_RATIO = 100  # between x and y; beyond it, their dot product no longer follows from three norms


class Sums(NamedTuple):
    """Sums over a float tensor x and its quantized twin y."""

    elements: float = 0.0
    absolute: float = 0.0
    largest: float = 0.0
    squared: float = 0.0
    xx: float = 0.0
    yy: float = 0.0
    xy: float = 0.0
    differing: float = 0.0
    rows: float = 0.0
    agreeing_rows: float = 0.0
    divergence: float = 0.0


# Tensors of different shapes have no elementwise error.
INCOMPARABLE = Sums(*[math.nan] * len(Sums._fields))


class Pair(NamedTuple):
    """A float tensor and its quantized twin, and which of the costlier sums are wanted of them."""

    x: Tensor
    y: Tensor
    top1: bool = False
    kl: bool = False


def pool(parts: Sequence[Sums]) -> Sums:
    if len(parts) == 1:
        return parts[0]
    table = np.array(parts or [Sums()])
    return Sums(*table.sum(0).tolist())._replace(largest=float(table[:, 2].max()))


def compare(x: Tensor, y: Tensor, *, top1: bool = False, kl: bool = False) -> Sums:
    """The same infinity or NaN on both sides is skipped; on one side it is an infinite error."""
    return compare_all([Pair(x, y, top1, kl)])[0]


def compare_all(pairs: Sequence[Pair]) -> list[Sums]:
    """`compare` for each pair. If all their values are ordinary, it waits for the device only once."""
    found = [Sums() if pair.x.shape == pair.y.shape else INCOMPARABLE for pair in pairs]
    dense = {at: _dense(pair) for at, pair in enumerate(pairs) if found[at] is not INCOMPARABLE and pair.x.numel()}
    started = [_start(pair) for pair in dense.values()]
    table = torch.stack([each.to(started[0].device) for each in started]).tolist() if started else []
    for (at, pair), numbers in zip(dense.items(), table, strict=True):
        found[at] = _finish(pair, numbers)
    return found


def _dense(pair: Pair) -> Pair:
    if pair.x.layout == torch.strided and not pair.x.is_complex():
        return pair
    x, y = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (t.to_dense() for t in pair[:2]))
    return pair._replace(x=x, y=y)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1] if x.dim() else 1)


def _top(rows: Tensor) -> Tensor:
    """The position of each row's largest value. Finding its block first is several times as quick on a CPU."""
    if rows.numel() <= _FEW or rows.shape[1] % _TOP_BLOCK:
        return rows.argmax(1)
    blocks = rows.unflatten(1, (-1, _TOP_BLOCK))
    best = blocks.amax(2).argmax(1)
    return best * _TOP_BLOCK + blocks.take_along_dim(best[:, None, None], 1)[:, 0].argmax(1)


def _first_dtype(pair: Pair) -> torch.dtype:
    is_narrow = all(each.is_floating_point() and each.element_size() <= 4 for each in pair[:2])
    return torch.float32 if is_narrow and pair.x.numel() > _FEW else torch.float64


def _start(pair: Pair) -> Tensor:
    """The fields of `Sums` but for the two counts, on the device and on the assumption that all is finite."""
    x, y = pair.x, pair.y
    elementwise = _elementwise(x, y, _first_dtype(pair))
    others = elementwise.new_zeros(3)
    if not x.is_floating_point():
        others[0] = (x != y).sum()
    if pair.top1:
        others[1] = (_top(_rows(x)) == _top(_rows(y))).sum()
    if pair.kl:
        others[2] = with_float64(quick_divergences(_rows(x), _rows(y))).sum(dtype=torch.float64)
    return torch.cat([elementwise, others])


def _finish(pair: Pair, numbers: Sequence[float]) -> Sums:
    x, y, dtype = pair.x, pair.y, _first_dtype(pair)
    *elementwise, differing, agreeing_rows, divergence = numbers
    skipped, is_infinite = 0, False
    if not all(map(math.isfinite, elementwise)):
        finite = x.isfinite().logical_and_(y.isfinite())
        same = (x == y).logical_or_(x.isnan().logical_and_(y.isnan()))
        skipped, is_infinite = int((same & ~finite).count_nonzero()), not (same | finite).all()
        x, y = torch.where(finite, x, 0), torch.where(finite, y, 0)
        elementwise = _elementwise(x, y, dtype).tolist()
    if dtype == torch.float32 and not _suits_float32(x, y, elementwise):
        elementwise = _elementwise(x, y, torch.float64).tolist()
    if is_infinite:
        elementwise[:3] = [math.inf] * 3
    if math.isnan(divergence):
        divergence = float(divergences(pair.x, pair.y).sum())
    absolute, largest, squared, xx, yy, xy = elementwise
    rows = float(x.numel() // (x.shape[-1] if x.dim() else 1))
    elements = float(x.numel() - skipped)
    return Sums(elements, absolute, largest, squared, xx, yy, xy, differing, rows, agreeing_rows, divergence)


def _suits_float32(x: Tensor, y: Tensor, elementwise: Sequence[float]) -> bool:
    _, largest, squared, xx, yy, _ = elementwise
    least = _LEAST_SQUARE * x.numel()
    is_in_reach = all(map(math.isfinite, elementwise)) and min(xx, yy, squared if largest else xx) >= least
    return is_in_reach and max(xx, yy) <= _MOST_ENERGY_RATIO * min(xx, yy)


def _elementwise(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """`absolute`, `largest`, `squared`, `xx`, `yy` and `xy`, as float64."""
    if dtype == torch.float64:
        x, y = with_float64(x), with_float64(y)
    parts = []
    for a, b in zip(_runs(x), _runs(y), strict=True):
        a, b = a.to(dtype), b.to(dtype)
        error = (a - b).abs_()
        if dtype == torch.float64:
            products = [torch.linalg.vecdot(*each) for each in ((error, error), (a, a), (b, b), (a, b))]
        else:
            products = [torch.linalg.vector_norm(each, dim=1) for each in (error, a, b)]
        parts.append(torch.stack([error.sum(1), error.amax(1), *products]))
    table = with_float64(torch.cat(parts, 1)).double()
    if dtype == torch.float64:
        squared, xx, yy, xy = table[2:].sum(1)
    else:  # an `xy` that follows from the error keeps the digits of a cosine near 1
        squared, xx, yy = table[2:].square().sum(1)
        xy = (xx + yy - squared) / 2
    return torch.stack([table[0].sum(), table[1].max(), squared, xx, yy, xy])


def _runs(x: Tensor) -> list[Tensor]:
    """The elements as matrices, in which a row is a run. The last run may be shorter."""
    flat = x.reshape(-1)
    whole = len(flat) // _RUN * _RUN if len(flat) > _FEW else 0
    chunks = row_chunks(flat[:whole].view(-1, _RUN)) if whole else ()
    return [*chunks, flat[whole:][None]] if whole < len(flat) else list(chunks)
