"""What is to be kept small: the metric that is shown, the loss behind it, and how to probe for that loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from qwidget.errors import unknown
from qwidget.numerics import metrics
from qwidget.numerics.chunks import row_chunks
from qwidget.numerics.metrics import Metric


@dataclass(frozen=True)
class Objective:
    """`loss` is quadratic in a small change of the output, so the losses of single sites add up to about the whole."""

    metric: Metric
    loss: Metric
    probe: Callable[[Tensor, Tensor], Tensor]
    """From random signs, which it may overwrite, and an output: a vector whose dot with a change of that output,
    squared, has the summed loss as its mean."""
    needs_logits: bool = False

    @property
    def name(self) -> str:
        return self.metric.name

    @staticmethod
    def gain_db(before: ArrayLike, after: ArrayLike) -> np.ndarray:
        """The gain from one loss to another; positive if it fell. Equal losses, zero or infinite ones too, give 0."""
        old, new = np.asarray(before, float), np.asarray(after, float)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(old == new, 0.0, 10 * (np.log10(old) - np.log10(new)))


def _plain_probe(signs: Tensor, output: Tensor) -> Tensor:
    return signs


def _fisher_probe(signs: Tensor, logits: Tensor) -> Tensor:
    """For a small change d of the logits, KL is d'Fd / 2 with F = diag(p) - pp'. This has the covariance F / 2."""
    width, wide = logits.shape[-1] if logits.dim() else 1, torch.promote_types(logits.dtype, torch.float32)
    probe = signs.reshape(-1, width)
    for part, rows in zip(row_chunks(probe), row_chunks(logits.reshape(-1, width)), strict=True):
        p = rows.softmax(-1, dtype=wide).nan_to_num_(0.0)
        scaled = p.mul(0.5).sqrt_().mul_(part)
        part.copy_(scaled.addcmul_(p, scaled.sum(-1, keepdim=True), value=-1))
    return probe.view(logits.shape)


SQNR = Objective(metrics.SQNR, metrics.NSR, _plain_probe)
KL = Objective(metrics.KL, metrics.KL, _fisher_probe, needs_logits=True)
OBJECTIVES = {objective.name: objective for objective in (SQNR, KL)}


def parse_objective(spec: object) -> Objective:
    if (objective := OBJECTIVES.get(str(spec).strip().upper())) is None:
        raise unknown("objective", spec, OBJECTIVES)
    return objective
