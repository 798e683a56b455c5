"""Whether one plan is better than another beyond noise: a paired test over parts of the evaluation data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from qwidget.jobs import Job, Progress, part_of
from qwidget.model.batches import sample_axis
from qwidget.model.environment import measuring
from qwidget.numerics import metrics
from qwidget.numerics.metrics import Sums
from qwidget.recipes.plan import Plan
from qwidget.reports.doubts import RUINED, finite_loss
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Outputs
from qwidget.study.study import Study

_PARTS = 32
_CONFIDENCE = 0.975
_WORTH_DB = 0.1
_FEW, _CLEAR_DB = 4, 1.0
_HARM_DB = 0.5  # no output may lose more, whatever the others gain


@dataclass(frozen=True)
class Losses:
    """`shares[part, output]` of the objective's loss, which add up to it."""

    shares: np.ndarray

    @property
    def by_output(self) -> np.ndarray:
        return self.shares.sum(0)

    @property
    def total(self) -> float:
        return float(self.shares.sum())

    @property
    def is_capped(self) -> bool:
        """Then it serves to compare plans, and is no figure to show."""
        return bool((self.shares >= RUINED).any())

    def beats(self, other: "Losses") -> bool:
        """Both chance in the rounding and the choice of samples show as scatter between the parts."""
        if self.total >= other.total * 10 ** (-_WORTH_DB / 10) or not self.spares(other):
            return False
        gains = (other.shares - self.shares).sum(1)
        if len(gains) < 2:
            return self.total < other.total / 2
        # A few clipped samples can make most of the loss, and no t-test passes a gain that so few parts have.
        best = gains.argmax()
        mine, theirs = (np.delete(each.shares, best, 0).sum() for each in (self, other))
        if len(gains) >= _FEW and self.total < other.total / 2 and mine < theirs * 10 ** (-_CLEAR_DB / 10):
            return True
        # Relative to the losses themselves, so that one bad sample does not count as scatter when it is mended.
        sizes = (other.shares + self.shares).sum(1)
        relative = np.divide(gains, sizes, out=np.zeros_like(gains), where=sizes > 0)
        bar = stats.t.ppf(_CONFIDENCE, len(gains) - 1) / math.sqrt(len(gains))
        return any(each.mean() > bar * each.std(ddof=1) for each in (gains, relative))

    def spares(self, other: "Losses") -> bool:
        return bool((self.by_output <= other.by_output * 10 ** (_HARM_DB / 10)).all())


def measure_losses(study: Study, plan: Plan, outputs: Sequence[str]) -> Job[Losses]:
    yield from part_of(study.fit(plan), 0, 2)
    count, rows = math.ceil(_PARTS / study.batches), []
    for index in range(study.batches):
        example, quantized = study.outputs(index, plan.setting)
        parts = min(count, max(example.batch.size, 1) if study.description.samples >= 8 else count)
        with measuring(study.device):
            sums = [_part_sums(study, example, name, quantized, parts) for name in outputs]
        rows += [row for row in zip(*sums, strict=True) if any(each.elements != 0 for each in row)]
        yield Progress(study.batches + index + 1, 2 * study.batches)
    return Losses(_shares(study, rows or [(Sums(),) * len(outputs)]))


def _part_sums(study: Study, example: Example, name: str, quantized: Outputs, parts: int) -> list[Sums]:
    """A part is whole samples where there are enough of them, and else rows of the last axis."""
    if name not in example.outputs:
        return [Sums()] * parts
    if (pair := study.evaluator.pair(example, name, quantized)) is None:
        return [metrics.INCOMPARABLE] * parts
    axis = sample_axis(pair[0].shape, example.batch.size) or 0
    is_kl = study.objective.loss == metrics.KL
    x, y = (
        each.movedim(axis, 0).flatten(0, -2) if each.dim() > 1 else each.reshape(-1, each.numel() if is_kl else 1)
        for each in pair
    )
    return [metrics.compare(*each, kl=is_kl) for each in zip(x.tensor_split(parts), y.tensor_split(parts), strict=True)]


def _shares(study: Study, rows: Sequence[Sequence[Sums]]) -> np.ndarray:
    is_kl = study.objective.loss == metrics.KL
    table = np.array(
        [[(each.divergence, each.rows) if is_kl else (each.squared, each.xx) for each in row] for row in rows]
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.where(table[..., 0] == 0, 0, table[..., 0] / np.nansum(table[..., 1], 0))
    return finite_loss(shares)
