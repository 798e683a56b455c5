"""Every sample's error under one or two settings, and the views of those that were looked at or soon will be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qwidget.jobs import Job, Progress
from qwidget.numerics.metrics import Metric
from qwidget.recipes.setting import Setting
from qwidget.reports.samples.batch import BatchOutput, Input, input_of
from qwidget.reports.samples.views import View
from qwidget.simulation.running.examples import Example
from qwidget.study.study import Study

MOST_OUTPUTS = 3  # of a sample that are shown
_READY = 32  # the worst samples get their views while they are ranked, which spares a run for each
_KEPT = 2 * _READY


class Place(NamedTuple):
    batch: int
    sample: int


class Shown(NamedTuple):
    output: str
    errors: list[float]  # under each setting
    view: View
    is_whole_batch: bool  # the output has no axis of samples


@dataclass(frozen=True, eq=False)
class Sample:
    place: Place
    input: Input
    outputs: list[Shown]


class Gallery:
    """One thread runs its jobs. One that is dropped keeps the batches that it had finished."""

    def __init__(
        self,
        study: Study,
        settings: Sequence[Setting],
        outputs: Sequence[str],
        metric: Metric,
        has_names: Callable[[int], bool],
    ) -> None:
        self.settings, self.metric = settings, metric
        self.places: list[Place] = []  # in the order of the data
        self.worst_first: list[Place] = []  # by the worst of the outputs and the settings
        self.samples: dict[Place, Sample] = {}
        self._study, self._has_names = study, has_names
        self._outputs = [output for output in study.layout.outputs if output.name in outputs]
        self._errors: dict[Place, dict[str, list[float]]] = {}
        self._worst: dict[Place, float] = {}
        self._divergences: dict[str, list[list[np.ndarray]]] = {}
        self._ranked = 0  # batches

    @property
    def is_ranked(self) -> bool:
        return self._ranked == self._study.batches

    def divergences(self, output: str) -> list[np.ndarray]:
        """For each setting, the KL at every real position of all the samples."""
        return [np.concatenate(each) for each in zip(*self._divergences.get(output, ()), strict=True)]

    def rank(self) -> Job[None]:
        yield from self._study.fit_weights(self.settings)
        while not self.is_ranked:
            example, outputs = yield from self._run(self._ranked)
            places = [Place(self._ranked, each) for each in range(max((o.samples for o in outputs), default=0))]
            for place in places:
                self._errors[place] = {each.output.name: each.errors(place.sample, self.metric) for each in outputs}
                self._worst[place] = self._badness(*self._errors[place].values())
                yield Progress(self._ranked, self._study.batches)
            order = sorted([*self.worst_first, *places], key=self._worst.__getitem__, reverse=True)
            ready = {
                place: self.samples.get(place) or self._sample(place, example, outputs) for place in order[:_READY]
            }
            for each in outputs:
                found = (each.divergences(sample) for sample in range(each.samples))
                self._divergences.setdefault(each.output.name, []).extend(filter(None, found))
            self.samples, self.worst_first, self.places = ready, order, [*self.places, *places]
            self._ranked += 1

    def look_at(self, place: Place) -> Job[Sample]:
        """A sample that has been ranked."""
        if (sample := self.samples.get(place)) is None:
            sample = self._sample(place, *(yield from self._run(place.batch)))
        others = [each for each in self.samples.items() if each[0] != place]
        self.samples = dict([*others[1 - _KEPT :], (place, sample)])
        return sample

    def _run(self, batch: int) -> Job[tuple[Example, list[BatchOutput]]]:
        example, runs = self._study.examples[batch], []
        for setting in self.settings:
            runs.append(self._study.outputs(batch, setting)[1])
            yield Progress(batch, self._study.batches)
        present = (output for output in self._outputs if output.name in example.outputs)
        return example, [BatchOutput(self._study, example, output, runs) for output in present]

    def _badness(self, *errors: list[float]) -> float:
        return float(self.metric.badness(np.array(errors)).max())

    def _sample(self, place: Place, example: Example, outputs: Sequence[BatchOutput]) -> Sample:
        errors = self._errors[place]
        worst = sorted(outputs, key=lambda each: -self._badness(errors[each.output.name]))[:MOST_OUTPUTS]
        most = max(each.samples for each in outputs)
        shown = [
            Shown(
                each.output.name,
                errors[each.output.name],
                each.view(place.sample, self._has_names),
                each.samples < most,
            )
            for each in outputs
            if each in worst
        ]
        return Sample(place, input_of(example, place.sample), shown)
