"""A row of the sweep as work for an executor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qwidget.jobs import Job
from qwidget.numerics.metrics import Metric
from qwidget.recipes.setting import Setting
from qwidget.simulation.running.replayer import SCRATCH_RUN
from qwidget.simulation.scoring.scores import Caveat, Score
from qwidget.study.study import Study


class Measured(NamedTuple):
    key: int
    metrics: list[Metric | int]  # a user's comes back as its position, since its copy equals no other function
    values: np.ndarray
    caveats: tuple[Caveat, ...]
    has_caches: bool


@dataclass(frozen=True)
class Cells:
    """The variants of one site if `alone`, and otherwise settings of the whole model."""

    settings: Sequence[Setting]
    metrics: Sequence[Metric]
    alone: bool
    caches: bool = True

    def __call__(self, study: Study) -> Job[list[Measured]]:
        if self.alone:
            yield from study.measure_alone(self.settings, self.metrics, caches=self.caches)
        for setting in () if self.alone else self.settings:
            yield from study.measure(setting, self.metrics, remember=SCRATCH_RUN, caches=self.caches)
        return [self._measured(study, setting.key) for setting in self.settings]

    def _measured(self, study: Study, key: int) -> Measured:
        score = study.scores[key]
        names = [self.metrics.index(m) if m.function and m in self.metrics else m for m in score.metrics]
        return Measured(key, names, score.values, study.caveats.of(key), not score.without_caches)

    def store(self, study: Study, cells: list[Measured]) -> None:
        for key, names, values, caveats, has_caches in cells:
            metrics = tuple(self.metrics[name] if isinstance(name, int) else name for name in names)
            study.keep(key, Score(metrics, values, frozenset(() if has_caches else metrics)), caveats)
