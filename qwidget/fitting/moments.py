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
        """`is_real` marks the tokens of the batch that are no padding."""
        geometry = self._geometry
        if not x.numel():
            return
        x = x.detach().float().nan_to_num(0, 0, 0)
        peak = x.abs().movedim(geometry.channel_axis, 0).reshape(x.shape[geometry.channel_axis], -1).amax(1)
        self._peak = peak if self._peak is None else torch.maximum(self._peak, peak)
        x = x.reshape(-1, *x.shape[geometry.channel_axis :]) if geometry.kernel else _real_rows(x, is_real)
        for part in x.split(max(_PATCH_ELEMENTS // (x[:1].numel() * int(np.prod(geometry.kernel)) or 1), 1)):
            patches = geometry.patches(part)
            self._total = self._total + patches.sum(1).cpu().double()
            self._count += patches.shape[1]
            if self._hessian is not None:
                self._hessian.baddbmm_(patches.mT, patches)

    def moments(self) -> InputMoments | None:
        """None if no batch reached the layer."""
        if self._peak is None or not isinstance(self._total, Tensor):
            return None
        return InputMoments(self._peak.cpu().numpy(), (self._total / max(self._count, 1)).float().numpy())


def _real_rows(x: Tensor, is_real: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if is_real is None or is_real.numel() != len(rows):
        return rows
    if x.shape[:-1] == is_real.shape[::-1] != is_real.shape:  # time comes first
        is_real = is_real.T
    return rows[is_real.reshape(-1)]
