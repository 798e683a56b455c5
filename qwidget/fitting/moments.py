"""What the calibration data puts into a layer."""

import numpy as np
import torch
from torch import Tensor

from qwidget.fitting.layers import Geometry
from qwidget.recipes.fits import InputMoments

_PATCH_ELEMENTS = 1 << 23  # patches repeat a conv's input, so they are made a few samples at a time


class MomentSums:
    """With a `hessian` to add to, it also sums the outer products of the patches."""

    def __init__(self, geometry: Geometry, hessian: Tensor | None = None) -> None:
        self._geometry, self._hessian = geometry, hessian
        self._peak: Tensor | None = None
        self._total: Tensor | int = 0
        self._count = 0

    def add(self, x: Tensor, is_real: Tensor | None) -> None:
        """`is_real` broadcasts to `x`, and marks what is no padding."""
        geometry = self._geometry
        if not x.numel():
            return
        x = x.detach().float().nan_to_num(0, 0, 0)
        peak = x.abs().movedim(geometry.channel_axis, 0).reshape(x.shape[geometry.channel_axis], -1).amax(1)
        self._peak = peak if self._peak is None else torch.maximum(self._peak, peak)
        real = None if is_real is None else is_real.expand_as(x).reshape(-1, *x.shape[geometry.channel_axis :])
        x = x.reshape(-1, *x.shape[geometry.channel_axis :])
        step = max(_PATCH_ELEMENTS // (x[:1].numel() * int(np.prod(geometry.kernel)) or 1), 1)
        for start in range(0, len(x), step):
            part = x[start : start + step]
            if real is None:
                patches = geometry.patches(part)
            else:  # a patch that is partly padding counts, with zeros there
                kept = real[start : start + step]
                patches = geometry.patches(part * kept)[:, geometry.patches(kept.float())[0].any(1)]
            self._total = self._total + patches.sum(1).cpu().double()
            self._count += patches.shape[1]
            if self._hessian is not None:
                self._hessian.baddbmm_(patches.mT, patches)

    def moments(self) -> InputMoments | None:
        """None if no batch reached the layer."""
        if self._peak is None or not isinstance(self._total, Tensor):
            return None
        return InputMoments(self._peak.cpu().numpy(), (self._total / max(self._count, 1)).float().numpy())
