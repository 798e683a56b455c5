"""From a site, its statistics and its edit to its quantizer."""

import dataclasses
from typing import Any

import numpy as np

from qwidget.errors import QwidgetError
from qwidget.numerics.blocks import Blocks
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.dtypes import DTYPES, FP32, DType
from qwidget.numerics.fitted import Fitted, Rescales
from qwidget.numerics.grid import Grid
from qwidget.numerics.observers import Observer
from qwidget.numerics.quantizer import Part, Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.stored import Stored
from qwidget.numerics.transforms import Transformed
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.edit import GPTQ_CLIP, REPAIR_CHOICES, Edit
from qwidget.recipes.fits import MOVED
from qwidget.recipes.schemes import scheme_of
from qwidget.sites.layout import Site


class QuantizerFactory:
    """Remembers every quantizer it made, so that a new plan only works out what its edit changed."""

    def __init__(self, calibration: Calibration, observer: Observer) -> None:
        self.calibration = calibration
        self._observer = observer
        self._made: dict[tuple[Site, Edit | None, str, Part], Quantizer] = {}
        self._repaired: dict[tuple[Site, Edit | None, str, Part, Rescales], Quantizer] = {}
        self._rescaled: dict[Rescales, QuantizerFactory] = {}
        self.ranges: dict[tuple[Site, Observer, bool], tuple[float, float]] = {}

    def quantizer(
        self, site: Site, edit: Edit | None, dtype: DType, part: Part = "both", rescales: Rescales = ()
    ) -> Quantizer | None:
        if site.is_given and edit is None and rescales not in ((), (MOVED,)):  # its scales do not suit our factors
            edit = Edit(*site.id, given=False)
        if not rescales and not (edit and edit.repairs):
            return self._plain(site, edit, dtype, part)
        key = site, edit, dtype.name, part, rescales
        if key not in self._repaired:
            fits = self.calibration.fits
            transforms = fits.at(site.port, rescales)
            found = self.under(rescales)._plain(site, edit, dtype, part)
            if found is None:
                return None
            gptq = edit is not None and edit.has_gptq and dtype.scaled
            if edit is not None and (gptq or edit.correct_bias):
                clips = edit.rounding == GPTQ_CLIP and isinstance(found, Blocks) and found.scheme.has_integer_groups
                found = Fitted(found, site.name, rescales, gptq, bool(edit.correct_bias), fits.weights, clips)
            if rescales:
                found = Transformed(found, transforms)
            self._repaired[key] = found
        return self._repaired[key]

    def under(self, rescales: Rescales) -> "QuantizerFactory":
        """For the sites that just these rescalings reach, on the rescaled model's scale."""
        if rescales and rescales not in self._rescaled:
            self._rescaled[rescales] = QuantizerFactory(self.calibration.under(rescales), self._observer)
        return self._rescaled.get(rescales, self)

    def _plain(self, site: Site, edit: Edit | None, dtype: DType, part: Part = "both") -> Quantizer | None:
        if dtype == FP32:
            return None
        key = site, edit, dtype.name, part
        if key not in self._made:
            if part != "both":
                whole = self._plain(site, edit, dtype)
            else:
                whole = (None if edit else _as_given(site, dtype)) or self._make(site, edit or Edit(*site.id), dtype)
            assert whole is not None
            self._made[key] = whole.only(part)
        return self._made[key]

    def observed_range(self, site: Site, observer: Observer, symmetric: bool) -> tuple[float, float]:
        """Chosen for the site's starting grid, so that a flip keeps it."""
        key = site, observer, symmetric
        if key not in self.ranges:
            statistics = self.calibration.statistics(site, histogram=observer.name != "minmax")
            bits = site.dtype.bits if site.dtype.is_integer else 8
            self.ranges[key] = observer.choose(statistics, symmetric=symmetric, bits=bits)
        return self.ranges[key]

    def _make(self, site: Site, edit: Edit, dtype: DType) -> Quantizer:
        if not dtype.scaled:
            return Grid(dtype, dtype.qmin, dtype.qmax)
        own, grid = site.own_quantizer, site.own_grid
        is_only_flipped = edit.changes.keys() <= {"dtype", *REPAIR_CHOICES}
        if isinstance(own, Borrowed) and own.dtype == dtype and is_only_flipped:
            return own
        scheme, min_scale = scheme_of(site, edit, dtype), max(site.min_scale, edit.min_scale or 0.0)
        if scheme.group_size or scheme.dynamic or (scheme.granularity == "channel" and site.joint_channels):
            return self._blocks(site, edit, scheme, min_scale)
        symmetric = site.symmetric if edit.symmetric is None else edit.symmetric
        if edit.scale is not None:
            return _regrid(self._with_scale(site, edit, symmetric), dtype, symmetric)
        if grid is not None and is_only_flipped:
            return _regrid(grid, dtype, symmetric)
        codes = (grid.qmin, grid.qmax) if grid is not None and grid.dtype == dtype else None
        low, high, axis = self._range(site, edit, symmetric, per_channel=scheme.granularity == "channel")
        return Grid.from_range(dtype, low, high, symmetric=symmetric, axis=axis, min_scale=min_scale, codes=codes)

    def _blocks(self, site: Site, edit: Edit, scheme: Scheme, min_scale: float) -> Blocks:
        if (block := scheme.dtype.block) is not None:
            peak = max(map(abs, self._whole_range(site, edit, True))) if block.has_tensor_scale else 0.0
            return Blocks(scheme, site.block_axes, tensor_peak=float(peak))
        if scheme.dynamic and not scheme.group_size:
            return Blocks(scheme, (-1,) if scheme.granularity == "token" else None, min_scale=min_scale)
        is_capped = edit.range is not None or edit.observer not in (None, Observer())
        limits = self._whole_range(site, edit, scheme.symmetric) if is_capped else None
        return Blocks(scheme, site.block_axes, limits, min_scale)

    def _whole_range(self, site: Site, edit: Edit, symmetric: bool) -> tuple[float, float]:
        observer = edit.observer or (Observer() if site.is_weight else self._observer)
        return edit.range or self.observed_range(site, observer, symmetric)

    def _range(
        self, site: Site, edit: Edit, symmetric: bool, *, per_channel: bool
    ) -> tuple[np.ndarray, np.ndarray, int | None]:
        low, high = self._whole_range(site, edit, symmetric)
        if not per_channel:
            return np.asarray(low), np.asarray(high), None
        statistics = self.calibration.statistics(site)
        if statistics.channel_range is None:
            raise QwidgetError(
                f"The {site.stub} of {site.name} has no fixed channel axis, so it cannot be per channel."
            )
        lows, highs = np.clip(statistics.channel_range, low, high)
        return lows, highs, statistics.axis

    def _with_scale(self, site: Site, edit: Edit, symmetric: bool) -> Grid:
        dtype = DTYPES[edit.scale_dtype or edit.dtype or site.dtype.name]
        if not dtype.scaled or dtype.block:
            lacks = "scale for the whole tensor" if dtype.block else "scale"
            raise QwidgetError(
                f"The {site.stub} of {site.name} is {dtype.name}, which has no {lacks}. Give a dtype too."
            )
        static: dict[str, Any] = {"dynamic": False} if site.dynamic else {}
        if site.group_size or site.joint_channels:
            static["per_channel"] = False
        plain = self._plain(site, Edit(*site.id, symmetric=edit.symmetric, **static), dtype)
        assert isinstance(plain, Grid)
        scale = np.asarray(edit.scale, np.float32)
        zero_point = plain.zero_point.reshape(-1)[0]
        if not symmetric and dtype.is_integer:
            zero_point = np.clip(plain.qmin - np.rint(plain.low.min() / scale), plain.qmin, plain.qmax)
        return Grid(dtype, plain.qmin, plain.qmax, scale, np.asarray(zero_point, np.int64))


def _as_given(site: Site, dtype: DType) -> Quantizer | None:
    """Another tool's quantizer, or its ranges in another dtype. None where it has nothing to say."""
    theirs = site.given.quantizer if site.given and site.is_given else None
    if theirs is None or theirs.dtype == dtype:
        return theirs
    if not dtype.scaled or dtype.block:
        return None
    if isinstance(theirs, Stored):
        return theirs.regridded(dtype, symmetric=site.symmetric)
    return _regrid(theirs, dtype, site.symmetric) if isinstance(theirs, Grid) else None


def _regrid(grid: Grid, dtype: DType, symmetric: bool) -> Grid:
    """The range of `grid` in another dtype."""
    if grid.dtype == dtype:
        return grid
    if grid.dtype.is_integer and dtype.is_integer and grid.dtype.bits == dtype.bits:  # signed and unsigned
        shift = int(dtype.qmin - grid.dtype.qmin)
        zero_point = np.asarray(grid.zero_point + shift)
        return dataclasses.replace(
            grid, dtype=dtype, qmin=grid.qmin + shift, qmax=grid.qmax + shift, zero_point=zero_point
        )
    threshold = grid.scale.astype(np.float64) * (grid.qmax - grid.qmin) / 2
    low, high = (-threshold, threshold) if symmetric else (grid.low, grid.high)
    return Grid.from_range(dtype, low, high, symmetric=symmetric, axis=grid.axis)
