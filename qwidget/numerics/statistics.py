"""What calibration remembers of a tensor: bounded in size, and the same however the data was batched."""

import sys
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

# A bin is the top 16 bits of a float32. It needs no range in advance, and it is under 0.8% wide at
# every magnitude, so a mask of -1e38 does not blur the scores beside it.
_BINS = 1 << 16
_CHUNK = 1 << 17  # this many elements stay in a CPU's cache, also when widened to int64
_EXPONENT = 0x7F80
_LARGEST = float(np.finfo(np.float32).max)


def _no_bins() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Statistics:
    """Finite extremes, overall and per channel, and a sparse histogram."""

    low: float = np.inf
    high: float = -np.inf
    bins: np.ndarray = field(default_factory=_no_bins)
    counts: np.ndarray = field(default_factory=_no_bins)
    axis: int | None = None  # None when there are no channels, or their number varies
    channel_low: np.ndarray | None = None
    channel_high: np.ndarray | None = None

    @property
    def range(self) -> tuple[float, float]:
        """The finite extremes; zeros if no finite value was seen."""
        return (self.low, self.high) if self.low <= self.high else (0.0, 0.0)

    @property
    def channel_range(self) -> tuple[np.ndarray, np.ndarray] | None:
        if self.channel_low is None or self.channel_high is None:
            return None
        seen = self.channel_low <= self.channel_high
        return np.where(seen, self.channel_low, 0), np.where(seen, self.channel_high, 0)

    @property
    def non_finite(self) -> int:
        return int(self.counts[(self.bins & _EXPONENT) == _EXPONENT].sum())

    def merge(self, other: "Statistics") -> "Statistics":
        if other.low > other.high and not other.bins.size:
            return self
        if self.low > self.high and not self.bins.size:
            return other
        bins, counts = _added((self.bins, self.counts), (other.bins, other.counts))
        merged = min(self.low, other.low), max(self.high, other.high), bins, counts
        lows = [low for low in (self.channel_low, other.channel_low) if low is not None]
        highs = [high for high in (self.channel_high, other.channel_high) if high is not None]
        if len(lows) < 2 or self.axis != other.axis or lows[0].shape != lows[1].shape:
            return Statistics(*merged)
        return Statistics(*merged, self.axis, np.minimum(*lows), np.maximum(*highs))

    def histogram(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The left edges, right edges and counts of the occupied finite bins, from low to high."""
        finite = (self.bins & _EXPONENT) != _EXPONENT
        bins, counts = self.bins[finite].astype(np.uint32), self.counts[finite]
        near = (bins << 16).view(np.float32).astype(np.float64)
        far = ((bins << 16) | 0xFFFF).view(np.float32).astype(np.float64)
        far[near == 0] = 0
        left, right = np.clip([np.minimum(near, far), np.maximum(near, far)], *self.range)
        order = np.argsort(left + right, kind="stable")
        return left[order], right[order], counts[order]

    def share_below(self, values: np.ndarray) -> np.ndarray:
        """The share of finite values below each of `values`, interpolated within a bin."""
        edges, shares = _cumulative(*self.histogram())
        return np.interp(values, edges, shares, left=0.0, right=1.0)

    def quantile(self, share: float, *, magnitude: bool = False) -> float:
        """The value, or with `magnitude` the absolute value, below which `share` of the data lies."""
        source = self.magnitudes() if magnitude else self
        edges, shares = _cumulative(*source.histogram())
        return float(np.interp(share, shares, edges))

    def magnitudes(self) -> "Statistics":
        """The statistics of the absolute values."""
        low, high = self.range
        bins, inverse = np.unique(self.bins & 0x7FFF, return_inverse=True)
        counts = np.bincount(inverse, self.counts).astype(np.int64)
        return Statistics(max(low, -high, 0.0), max(-low, high), bins, counts)


def _added(*histograms: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The sum of sparse histograms, each given as its bins and their counts."""
    is_occupied, dense = np.zeros(_BINS, bool), np.empty(_BINS, np.int64)  # only occupied bins are ever touched
    for bins, _ in histograms:
        is_occupied[bins] = True
    dense[occupied := np.flatnonzero(is_occupied)] = 0
    for bins, counts in histograms:
        np.add.at(dense, bins, counts)
    return occupied.astype(np.int32), dense[occupied]


def _cumulative(left: np.ndarray, right: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not counts.size:
        return np.zeros(1), np.ones(1)
    after = np.cumsum(counts)
    return np.stack([left, right], 1).ravel(), np.stack([after - counts, after], 1).ravel() / after[-1]


class Reading:
    """One look at a tensor. It stays on the tensor's device until `statistics` is called."""

    def __init__(self, x: Tensor, axis: int | None, *, histogram: bool = True) -> None:
        x = x.detach()
        x = torch.where(x.isinf(), x, x.clamp(-_LARGEST, _LARGEST)).float() if x.element_size() > 4 else x.float()
        self._axis = axis if x.dim() else None
        self._extremes = _finite_extremes(x, self._axis) if x.numel() else None
        self._counts = _count_bins(x) if histogram and x.numel() else None

    def statistics(self) -> Statistics:
        if self._extremes is None:
            return Statistics()
        lows, highs = self._extremes.cpu().numpy()
        dense = _no_bins() if self._counts is None else self._counts.cpu().numpy()
        bins = np.flatnonzero(dense != 0).astype(np.int32)
        channels = (None, None, None) if self._axis is None else (self._axis, lows, highs)
        return Statistics(float(lows.min()), float(highs.max()), bins, dense[bins].astype(np.int64), *channels)


def _finite_extremes(x: Tensor, axis: int | None) -> Tensor:
    """`[(low, high), channel]`"""
    if axis is None or x.dim() == 1:
        x, axis = (x.reshape(1, -1) if axis is None else x[:, None]), 0
    others = tuple(dim for dim in range(x.dim()) if dim != axis % x.dim())
    if x.is_cpu:
        parts = x.split(max(2 * _CHUNK * len(x) // x.numel(), 1))  # each is read from memory once, for both ends
        ends = [(part.amin(others).numpy(), part.amax(others).numpy()) for part in parts]
        lows, highs = zip(*ends, strict=True)
        found = np.concatenate(ends, 1) if others[0] else np.array([np.min(lows, 0), np.max(highs, 0)])
        if np.isfinite(found).all():
            return torch.from_numpy(found)
    return torch.stack([x.nan_to_num(*[np.inf] * 3).amin(others), x.nan_to_num(*[-np.inf] * 3).amax(others)])


def _count_bins(x: Tensor) -> Tensor:
    flat = x.reshape(-1).contiguous()
    if x.is_cpu:
        top = flat.numpy().view(np.uint16)[int(sys.byteorder == "little") :: 2]
        counts = np.zeros(_BINS, np.int32 if len(top) < 1 << 31 else np.int64)
        for start in range(0, len(top), _CHUNK):
            np.add.at(counts, top[start : start + _CHUNK].astype(np.intp), counts.dtype.type(1))
        return torch.from_numpy(counts)
    index = ((flat.view(torch.int32) >> 16) & 0xFFFF).long()
    return index.new_zeros(_BINS).scatter_add_(0, index, index.new_ones(()).expand_as(index))
