"""Checking the estimates that may be far off. The sweep, advice and tuning all do it in this one way."""

from collections.abc import Callable, Sequence

import numpy as np

from qwidget.jobs import Job, part_of
from qwidget.numerics.metrics import Metric
from qwidget.recipes.setting import Setting
from qwidget.simulation.scoring.scores import Score
from qwidget.study.study import Study

RUINED = 1e3  # a loss that stands for NaN, infinity and all that is as bad
_MEASURED_ALONE = 24  # sites with doubtful estimates, the worst first; the rest are checked in groups
_SMALL_GROUP = 4
_AGREEMENT = 2.0  # a group's estimates stand if their sum is within this factor of its measured loss
_NEGLIGIBLE = 1e-3  # of the loss of all sites

Rows = Sequence[Sequence[Setting]]
"""For each site, settings that quantize it alone."""


def finite_loss(losses: np.ndarray) -> np.ndarray:
    """So that losses can be added up."""
    return np.minimum(np.nan_to_num(losses, nan=RUINED), RUINED)


def settle_doubts(
    study: Study, rows: Rows, loss: Metric, outputs: Sequence[str], measure: Callable[[Rows], Job[None]], top: int = 0
) -> Job[None]:
    """Have `measure` measure the worst doubtful cells, and those of the rest that are wrong when run together.

    Measuring each would take time that grows with the square of the model's size. Every cell must have a score or an
    estimate. With `top`, a group's unexplained error must also be too small to put a site among so many worst.
    """
    positions, caches = study.layout.output_positions(outputs), study.reads_caches(outputs)

    def read(score: Score) -> np.ndarray:
        return finite_loss(score.of(loss)[positions])

    def known(setting: Setting) -> np.ndarray:
        return read(study.known(setting.key, [loss], caches=caches) or study.estimates[setting.key])

    def is_doubtful(setting: Setting) -> bool:
        return setting.key in study.doubtful and not study.known(setting.key, [loss], caches=caches)

    doubts = [found for row in rows if (found := list(filter(is_doubtful, row)))]
    doubts.sort(key=lambda row: -max(known(each).max(initial=0) for each in row))
    yield from part_of(measure(doubts[:_MEASURED_ALONE]), 0, 2)
    if not (rest := doubts[_MEASURED_ALONE:]):
        return
    firsts = np.array([known(row[0]) for row in rows])
    floor, bar = _NEGLIGIBLE * firsts.sum(0), np.sort(firsts, 0)[-min(top, len(rows))] if top else np.inf
    groups = [[row[at] for row in rest if at < len(row)] for at in range(max(map(len, rest)))]
    while groups:
        group = groups.pop()
        if len(group) <= _SMALL_GROUP:
            yield from part_of(measure([[each] for each in group]), 1, 2, 0)
            continue
        joint = Setting.of(pair for each in group for pair in each.quantizers.items())
        measured = read((yield from part_of(study.measure(joint, [loss], caches=caches), 1, 2, 0)))
        each = np.array([known(setting) for setting in group])
        predicted = each.sum(0)
        disagrees = np.maximum(measured, predicted) > _AGREEMENT * np.minimum(measured, predicted) + floor
        if (disagrees | (measured - predicted + each.max(0) > bar)).any():
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
