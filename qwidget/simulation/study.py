"""All that is known about one model and its data, whatever the recipe."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from qwidget.backends.layout import Layout
from qwidget.errors import QwidgetError
from qwidget.graph.tracer import ModelFailed
from qwidget.jobs import Job, Progress
from qwidget.numerics.metrics import TASK, Metric
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.setting import BASELINE, FLOAT, Setting
from qwidget.simulation.fingerprint import Fingerprint
from qwidget.simulation.injector import Injector
from qwidget.simulation.scoring import Evaluator, Score, ScoreAccumulator
from qwidget.simulation.simulator import Simulator

if TYPE_CHECKING:
    from qwidget.simulation.remote.dispatch import Remote


@dataclass(frozen=True)
class Description:
    """What the summary says of the model and the data."""

    model: str
    batches: int
    samples: int
    binding: str
    notes: tuple[str, ...] = ()
    is_prepared: bool = False  # its own quantizers stand in for a backend
    has_baseline: bool = False  # another model gives the float numbers


@dataclass(eq=False)
class Study:
    """Results are cached by the content of what was run, so an edit invalidates nothing."""

    layout: Layout
    factory: QuantizerFactory
    evaluator: Evaluator
    description: Description
    live: Simulator | None  # None for an analysis that was opened without its model
    scores: dict[int, Score] = field(default_factory=dict)  # by `Setting.key`
    estimates: dict[int, Score] = field(default_factory=dict)  # likewise; NaN for outputs not estimated
    doubtful: set[int] = field(default_factory=set)  # the keys of estimates that may be far off
    reports: dict[Hashable, Any] = field(default_factory=dict)  # other small results
    failures: dict[str, None] = field(default_factory=dict)  # errors of the quantized model
    saved_fallbacks: tuple[str, ...] = ()  # those known when it was saved
    fingerprint: Fingerprint | None = None  # taken when it is first saved
    remote: "Remote | None" = None  # the executor that sweeps are spread over

    @property
    def simulator(self) -> Simulator:
        if self.live is None:
            raise QwidgetError(
                "This needs the model, and the analysis was opened without it. Use qwidget.load(path, model, data)."
            )
        return self.live

    @property
    def reference(self) -> Setting:
        """What errors are measured against."""
        return BASELINE if self.description.has_baseline else FLOAT

    @property
    def fallbacks(self) -> list[str]:
        """Why the real model runs in place of a replay, as far as is known by now."""
        if self.live is None:
            return list(self.saved_fallbacks)
        obstacles = (self.live.examples.tape(index).obstacle for index in range(len(self.live.examples)))
        return list(dict.fromkeys([*self.saved_fallbacks, *filter(None, obstacles), *self.live.replayer.fallbacks]))

    def known(self, key: int, metrics: Sequence[Metric] = ()) -> Score | None:
        score = self.scores.get(key)
        return score if score is not None and score.has(metrics) else None

    def measure(self, setting: Setting, metrics: Sequence[Metric] = (), *, remember: str | None = None) -> Job[Score]:
        """The error under any setting, over all batches. It starts from the nearest cached run."""
        if score := self.known(setting.key, metrics):
            return score
        examples = self.simulator.examples
        accumulator = self._accumulator(setting, metrics)
        for index in range(len(examples)):
            example = examples[index]
            try:
                outputs = self.simulator.outputs(index, example, setting, remember=remember)
            except ModelFailed as error:
                outputs = self._failed(error)
            accumulator.add(example, outputs)
            if index + 1 < len(examples):
                yield Progress(index + 1, len(examples))
        self.scores[setting.key] = score = accumulator.score()
        yield Progress(1, 1)
        return score

    def measure_alone(self, settings: Sequence[Setting], metrics: Sequence[Metric] = ()) -> Job[None]:
        """Fill `scores` for settings that all quantize the same site, or tied sites, and nothing else."""
        missing = {setting.key: setting for setting in settings if not self.known(setting.key, metrics)}
        for setting in [setting for setting in missing.values() if not setting.quantizers]:
            yield from self.measure(missing.pop(setting.key), metrics)
        if not missing:
            return
        simulator = self.simulator
        injectors = [Injector(simulator.weights, setting, passing=True) for setting in missing.values()]
        accumulators = [self._accumulator(setting, metrics) for setting in missing.values()]
        steps = len(simulator.examples) * len(accumulators)
        for index in range(len(simulator.examples)):
            example = simulator.examples[index]
            runs = simulator.outputs_alone(index, example, injectors)
            for position, (key, accumulator) in enumerate(zip(missing, accumulators, strict=True)):
                try:
                    outputs = next(runs)
                except ModelFailed as error:
                    outputs = self._failed(error)
                    runs = simulator.outputs_alone(index, example, injectors[position + 1 :])
                accumulator.add(example, outputs)
                if index + 1 == len(simulator.examples):
                    self.scores[key] = accumulator.score()
                yield Progress(index * len(accumulators) + position + 1, steps)

    def _accumulator(self, setting: Setting, metrics: Sequence[Metric]) -> ScoreAccumulator:
        """Measuring again for one more metric keeps the ones from before."""
        earlier = self.scores.get(setting.key)
        kept = [each for each in (earlier.metrics if earlier else ()) if each != TASK or self.evaluator.task_metric]
        return ScoreAccumulator(self.evaluator, (*metrics, *kept))

    def _failed(self, error: ModelFailed) -> dict[str, Any]:
        """Quantization can break a model outright. That cell has no number; the rest of the work goes on."""
        self.failures[f"{type(error.__cause__).__name__}: {error.__cause__}"] = None
        return {}
