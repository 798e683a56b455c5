"""The error at chosen outputs, by one objective: of a whole setting, and of sites when they alone are quantized."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qwidget.jobs import Job, Progress, part_of
from qwidget.model.environment import measuring
from qwidget.numerics.metrics import SQNR
from qwidget.numerics.objectives import Objective
from qwidget.recipes.setting import Setting
from qwidget.reports.doubts import finite_loss, settle_doubts
from qwidget.reports.estimate import estimate
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Outputs
from qwidget.simulation.scoring.evaluator import ScoreAccumulator
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.layout import Site
from qwidget.study.study import Study
from qwidget.tape.tracing.tracer import ModelFailed


@dataclass(frozen=True)
class Meter:
    """A loss is the objective's, such as noise over signal. A level is a loss in dB, where higher is better."""

    study: Study
    outputs: Sequence[str]
    objective: Objective

    @cached_property
    def reads_caches(self) -> bool:
        return self.study.reads_caches(self.outputs)

    def loss(self, score: Score) -> np.ndarray:
        """Finite, so that losses can be added up."""
        return finite_loss(self._raw(score))

    def levels(self, score: Score) -> np.ndarray:
        """An output that has no number is at minus infinity."""
        with np.errstate(divide="ignore"):
            return np.nan_to_num(-10 * np.log10(self._raw(score)), nan=-np.inf, posinf=np.inf, neginf=-np.inf) + 0.0

    def measure(self, setting: Setting) -> Job[np.ndarray]:
        """The level of each output."""
        return self.levels((yield from self.study.measure(setting, [self.objective.loss])))

    def measure_run(self, run: Callable[[Example], Outputs]) -> Job[np.ndarray]:
        """The levels of a run that no setting describes. Nothing is cached."""
        study = self.study
        accumulator = ScoreAccumulator(study.evaluator, [self.objective.loss])
        for index in range(study.batches):
            example, outputs = study.examples[index], {}
            with measuring(study.device), contextlib.suppress(ModelFailed):
                outputs = run(example)
            accumulator.add(example, outputs)
            yield Progress(index + 1, study.batches)
        return self.levels(accumulator.score())

    def name(self, position: int) -> str:
        is_only = list(self.outputs) == self.study.layout.main_outputs == [self.outputs[position]]
        return "the output" if is_only else f"output {self.outputs[position]}"

    def reading(self, level: float) -> str:
        """A level in the objective's own terms, for a sentence."""
        if level == -math.inf:
            return "no number"
        if level == math.inf:
            return "no error at all"
        if self.objective.metric == SQNR:
            return f"{round(level, 1) + 0.0:.1f} dB"
        loss = 10 ** (-level / 10)
        digits = f"{loss:.3g}" if loss >= 1e-3 else f"{loss:.2e}".replace("e-0", "e-")  # as in the dashboard
        return f"a {self.objective.name} of {digits}"

    def gained(self, decibels: float) -> str:
        """A gain in the objective's own terms, for a sentence."""
        if self.objective.metric == SQNR:
            return f"{decibels:.1f} dB"
        change = 10 ** (-decibels / 10) - 1
        amount = "far" if not -0.995 < change < 10 else f"{abs(change):.0%}"
        return f"a {amount} {'higher' if change > 0 else 'lower'} {self.objective.name}"

    def state(self, level: float) -> str:
        """The reading with its verb."""
        is_decibels = self.objective.metric == SQNR and math.isfinite(level)
        return f"{'is at' if is_decibels else 'has'} {self.reading(level)}"

    def harms(
        self, cells: Mapping[Site, Sequence[Setting]], *, exact: bool = False
    ) -> Job[dict[Site, list[np.ndarray]]]:
        """The loss under each setting of each site: estimated where that is safe, and measured elsewhere."""
        study = self.study

        def lacking(row: Sequence[Setting]) -> list[Setting]:
            return [each for each in row if not self._measured(each) and (exact or not self._estimated(each))]

        yield from part_of(study.fit_weights(each for row in cells.values() for each in lacking(row)), 0, 4, 0)
        if not exact:
            wanted = {site: [each for each in lacking(row) if each.quantizers] for site, row in cells.items()}
            job = estimate(
                study, {site: row for site, row in wanted.items() if row}, self.outputs, [self.objective.loss]
            )
            yield from part_of(job, 0, 4, 2)
        yield from part_of(self._measure_rows([lacking(row) for row in cells.values()]), 2, 4)
        settling = settle_doubts(study, list(cells.values()), self.objective.loss, self.outputs, self._measure_rows)
        yield from part_of(settling, 3, 4)
        return {site: [self._best_known(each) for each in row] for site, row in cells.items()}

    def _measure_rows(self, rows: Sequence[Sequence[Setting]]) -> Job[None]:
        rows = [row for row in rows if row]
        for done, row in enumerate(rows):
            job = self.study.measure_alone(row, [self.objective.loss], caches=self.reads_caches)
            yield from part_of(job, done, len(rows))

    def _raw(self, score: Score) -> np.ndarray:
        return score.of(self.objective.loss)[self.study.layout.output_positions(self.outputs)]

    def _measured(self, setting: Setting) -> Score | None:
        return self.study.known(setting.key, [self.objective.loss], caches=self.reads_caches)

    def _estimated(self, setting: Setting) -> bool:
        score = self.study.estimates.get(setting.key)
        return score is not None and score.has([self.objective.loss]) and not np.isnan(self._raw(score)).any()

    def _best_known(self, setting: Setting) -> np.ndarray:
        return self.loss(self._measured(setting) or self.study.estimates[setting.key])


def gain(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """From one level to another. Equal ones, infinite ones too, give 0."""
    with np.errstate(invalid="ignore"):
        return np.where(before == after, 0.0, after - before)
