"""What the calibration data puts into a layer."""

import numpy as np
import torch
from torch import Tensor

from qwidget.fitting.layers import Geometry
from qwidget.numerics.chunks import with_float64
from qwidget.recipes.fits import InputMoments

_PATCH_ELEMENTS = 1 << 23  # patches repeat a conv's input, so they are made a few samples at a time


class MomentSums:
    """The sums stay on the device until the end. With a `hessian` to add to, it sums the patches' outer products."""

    def __init__(self, geometry: Geometry, hessian: Tensor | None = None, *, moments: bool = True) -> None:
        self._geometry, self._hessian, self._has_moments = geometry, hessian, moments
        self._peak: Tensor | None = None
        self._norm = torch.zeros(())
        self._values: Tensor | int = 0  # of each channel
        self._total: Tensor | int = 0
        self._count: Tensor | int = 0

    def add(self, x: Tensor, is_real: Tensor | None, *, pads_peaks: bool = False) -> None:
        """`is_real` broadcasts to `x`, and marks what is no padding. With `pads_peaks`, the peaks cover all of `x`."""
        geometry = self._geometry
        if not x.numel():
            return
        x = x.detach().float().nan_to_num(0, 0, 0)
        if self._has_moments:
            self._add_channels(x, is_real, pads_peaks)
        real = None if is_real is None else is_real.expand_as(x).reshape(-1, *x.shape[geometry.channel_axis :])
        x = x.reshape(-1, *x.shape[geometry.channel_axis :])
        step = max(_PATCH_ELEMENTS // (x[:1].numel() * int(np.prod(geometry.kernel)) or 1), 1)
        for start in range(0, len(x), step):
            part = x[start : start + step]
            kept = None if real is None else real[start : start + step]
            patches = geometry.patches(part if kept is None else part * kept)
            if self._has_moments:  # a patch that is partly padding counts, with zeros there
                self._total = self._total + with_float64(patches.sum(1)).double()
                self._count += patches.shape[1] if kept is None else geometry.patches(kept.float())[0].any(1).sum()
            if self._hessian is not None:
                self._hessian.baddbmm_(patches.mT, patches)

    def _add_channels(self, x: Tensor, is_real: Tensor | None, pads_peaks: bool) -> None:
        def by_channel(each: Tensor) -> Tensor:
            axis = self._geometry.channel_axis
            return each.expand_as(x).movedim(axis, 0).reshape(x.shape[axis], -1)

        whole = by_channel(x)
        real = whole if is_real is None else by_channel(x * is_real)
        peak = (whole if pads_peaks else real).abs().amax(1)
        self._peak = peak if self._peak is None else torch.maximum(self._peak, peak)
        self._norm = torch.hypot(self._norm.to(x), torch.linalg.vector_norm(real, dim=1))
        self._values += real.shape[1] if is_real is None else by_channel(is_real)[0].sum()

    def moments(self) -> InputMoments | None:
        """None if no batch reached the layer."""
        if self._peak is None or not isinstance(self._total, Tensor):
            return None
        rows = max(int(self._count), 1)
        mean, rms = self._total / rows, self._norm / max(int(self._values), 1) ** 0.5
        return InputMoments(self._peak.cpu().numpy(), mean.float().cpu().numpy(), rms.cpu().numpy(), rows)
