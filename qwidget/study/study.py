"""All that is known about one model and its data, whatever the recipe."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.fitter import Fitter
from qwidget.jobs import Job, Progress, finish, part_of
from qwidget.model.float_model import FloatModel
from qwidget.numerics.fitted import lacks_scales, unfitted
from qwidget.numerics.metrics import TASK, Metric, parse_metric
from qwidget.numerics.objectives import Objective
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import BASELINE, FLOAT, Setting
from qwidget.simulation.fingerprint import Fingerprint
from qwidget.simulation.running.examples import Example, Examples
from qwidget.simulation.running.injector import Injector
from qwidget.simulation.running.replayer import RECIPE_RUN
from qwidget.simulation.running.simulator import Outputs, Simulator
from qwidget.simulation.running.weights import Weights
from qwidget.simulation.scoring.evaluator import Evaluator, ScoreAccumulator
from qwidget.simulation.scoring.perplexity import PERPLEXITY
from qwidget.simulation.scoring.scores import Caveat, Caveats, Score, ScoreStore
from qwidget.simulation.workers import Workers
from qwidget.sites.given.source import Check, Provenance, Source
from qwidget.sites.layout import Layout
from qwidget.study.results import Reports
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Interceptor, Port
from qwidget.tape.tracing.tracer import ModelFailed


@dataclass(frozen=True)
class Description:
    """What the summary says of the model and the data."""

    model: str
    batches: int
    samples: int
    binding: str
    notes: tuple[str, ...] = ()
    has_baseline: bool = False  # another model gives the float numbers
    provenance: Provenance | None = None  # of another tool's model, whose quantizers stand in for a backend
    check: Check | None = None  # of the simulation against that model
    expert_tokens: Mapping[str, int] = field(default_factory=dict)  # that calibration sent to each expert


@dataclass(eq=False)
class Study:
    """Results are cached by the content of what was run, so an edit invalidates nothing."""

    layout: Layout
    factory: QuantizerFactory
    evaluator: Evaluator
    description: Description
    live: Simulator | None  # None for an analysis that was opened without its model
    fitter: Fitter | None = None  # likewise
    source: Source | None = None  # likewise
    scores: ScoreStore = field(default_factory=ScoreStore)  # by `Setting.key`
    estimates: ScoreStore = field(default_factory=ScoreStore)  # likewise; NaN for outputs not estimated
    doubtful: set[int] = field(default_factory=set)  # the keys of estimates that may be far off
    reports: Reports = field(default_factory=Reports)
    caveats: Caveats = field(default_factory=Caveats)
    saved_fallbacks: tuple[str, ...] = ()  # those known when it was saved
    fingerprint: Fingerprint | None = None  # taken when it is first saved
    remote: "Workers[Study] | None" = None  # the executor that sweeps are spread over

    def without_results(self) -> "Study":
        """The same model and data, with nothing measured yet."""
        empty: dict[str, Any] = {"scores": ScoreStore(), "estimates": ScoreStore(), "caveats": Caveats()}
        return replace(self, **empty, doubtful=set(), reports=Reports(), remote=None)

    @property
    def simulator(self) -> Simulator:
        """For what works on the tapes themselves: gradients and exports. The rest ask the questions below."""
        if self.live is None:
            raise _without_model()
        return self.live

    @property
    def has_model(self) -> bool:
        return self.live is not None

    @property
    def examples(self) -> Examples:
        """The evaluation batches, with the float model's answers."""
        return self.simulator.examples

    @property
    def is_stream(self) -> bool:
        """Whether the model keeps state, so that its batches must run in order."""
        return self.examples[0].place is not None

    @property
    def calibration_batches(self) -> CalibrationBatches:
        if self.fitter is None:
            raise _without_model()
        return self.fitter.inputs.batches

    @property
    def is_calibrated_on_its_data(self) -> bool:
        """Whether a batch that evaluates also calibrates, so that a fit looks better than it is."""
        return self.calibration_batches.overlaps(self.simulator.examples)

    @property
    def reference(self) -> Setting:
        """What errors are measured against."""
        return BASELINE if self.description.has_baseline else FLOAT

    @property
    def fallbacks(self) -> list[str]:
        """Why the real model runs in place of a replay, whatever the setting, as far as is known by now."""
        if self.live is None:
            return list(self.saved_fallbacks)
        obstacles = (self.live.examples.tape(index).obstacle for index in range(len(self.live.examples)))
        return list(dict.fromkeys([*self.saved_fallbacks, *filter(None, obstacles), *self.live.replayer.fallbacks]))

    @property
    def has_failed(self) -> bool:
        """Whether the model has raised under any setting."""
        return any(each.kind == "failure" for _, found in self.caveats.items() for each in found)

    @property
    def objective(self) -> Objective:
        return self.evaluator.objective

    @property
    def objective_outputs(self) -> list[str]:
        """The main outputs at which the objective means something."""
        main = self.layout.main_outputs
        logits = [output.name for output in self.layout.outputs if output.is_logits and output.name in main]
        tokens = [output.name for output in self.layout.outputs if output.is_vocabulary]
        return (tokens or logits or main) if self.objective.needs_logits else main

    @property
    def broken_outputs(self) -> list[str]:
        """The outputs that have no error to measure, since they are NaN or infinite with nothing quantized."""
        names = self.layout.float_outputs
        if not self.has_model:
            said = {each.text for _, found in self.caveats.items() for each in found if each.kind == "non_finite"}
            return [name for name in names if any(text.startswith(f"output {name} of the float") for text in said)]
        shares = [self.examples.non_finite(index) for index in range(self.batches)]
        return [name for name in names if any(self.evaluator.is_broken(each, name) for each in shares)]

    def loss(self, score: Score, outputs: Sequence[str] | None = None) -> np.ndarray:
        """The objective's loss at each of `outputs`, by default its own."""
        names = self.objective_outputs if outputs is None else outputs
        return score.of(self.objective.loss)[self.layout.output_positions(names)]

    def metric(self, spec: object) -> Metric:
        """The metric that a name or a function stands for. The task metric has this study's direction."""
        metric = TASK if self.evaluator.is_perplexity and str(spec).lower() == PERPLEXITY else parse_metric(spec)
        return self.evaluator.task_as_metric if metric == TASK else metric

    @property
    def batches(self) -> int:
        return self.description.batches

    @property
    def float_model(self) -> FloatModel:
        return self.simulator.float_model

    @property
    def device(self) -> torch.device:
        return self.float_model.device

    @property
    def graph(self) -> Graph:
        return self.simulator.graph

    @property
    def weights(self) -> Weights:
        return self.simulator.weights

    def outputs(self, index: int, setting: Setting) -> tuple[Example, Outputs]:
        """Batch `index` with the float answers, and the answers under `setting`; none if the model fails."""
        example = self.examples[index]
        try:
            return example, self._simulator_for(setting).outputs(index, example, setting, remember=RECIPE_RUN)
        except ModelFailed as error:
            return example, self._failed(setting, error)

    def tensors(self, index: int, setting: Setting) -> Mapping[Port, Tensor]:
        """The result of every op, and the tensor at every activation site, for batch `index`. Never change them."""
        return self._simulator_for(setting).tensors(index, setting)

    def inherited(self, index: int, setting: Setting) -> Iterator[tuple[Port, Tensor]]:
        """What each op would give if it ran in float on the quantized model's inputs to it."""
        return self._simulator_for(setting).inherited(index, setting)

    def watch(self, index: int, setting: Setting, intercept: Interceptor) -> None:
        """Pass each call of batch `index` once through `intercept`, which must compute it as `setting` does."""
        self._simulator_for(setting).watch(index, setting, intercept)

    def run_model(self, example: Example, intercept: Interceptor) -> Outputs:
        """Run the real model in a way that no setting describes."""
        return self.simulator.run_model(example, intercept)

    def reads_caches(self, outputs: Sequence[str]) -> bool:
        """Whether any of these outputs is a cache. A language model has dozens, so cells skip them unless one is."""
        return any(not output.is_main and output.name in outputs for output in self.layout.outputs)

    def known(self, key: int, metrics: Sequence[Metric] = (), *, caches: bool = True) -> Score | None:
        is_function = callable(self.evaluator.task_metric) and self.has_model
        if is_function and TASK in metrics and self.scores.is_task_outdated(key):
            return None
        score = self.scores.get(key)
        return score if score is not None and score.has(metrics, caches=caches) else None

    def fit(self, *plans: Plan) -> Job[None]:
        """Make all the fits that a run of these plans needs."""
        yield from part_of(self.fit_transforms(*plans), 0, 4)
        yield from part_of(self.fit_weights(plan.setting for plan in plans), 1, 4, 3)

    def fit_transforms(self, *plans: Plan) -> Job[None]:
        """Make the fits that a plan needs before it can give its quantizers and their keys."""
        if self.fitter is not None:
            yield from self.fitter.fit_transforms(plans)

    def fit_weights(self, settings: Iterable[Setting]) -> Job[None]:
        """Make the fits that these settings need before they can run. The study's own runs start with this."""
        lacking = unfitted(each for setting in settings for each in setting.quantizers.values())
        if self.fitter is not None and lacking:
            yield from self.fitter.fit_weights(lacking)

    def fit_scales(self, plan: Plan) -> Job[None]:
        """Make the fits that choose scales, unless those scales were saved or there is no data to fit on."""
        if self.fitter is not None and not self.calibration_batches.refusal:
            sites = [site for site, each in plan.setting.quantizers.items() if lacks_scales(each)]
            yield from self.fit_weights([plan.alone(site for site in sites if plan.parameters(site) is None)])

    def _simulator_for(self, setting: Setting) -> Simulator:
        finish(self.fit_weights([setting]), "Fitting")
        return self.simulator

    def measure(
        self, setting: Setting, metrics: Sequence[Metric] = (), *, remember: str | None = None, caches: bool = True
    ) -> Job[Score]:
        """The error under any setting, over all batches. It starts from the nearest cached run."""
        if score := self.known(setting.key, metrics, caches=caches):
            return score
        examples = self.simulator.examples
        yield from part_of(self.fit_weights([setting]), 0, 1, 0)
        accumulator = ScoreAccumulator(self.evaluator, metrics, caches=caches)
        for index in range(len(examples)):
            example = examples[index]
            try:
                outputs = self.simulator.outputs(index, example, setting, remember=remember)
            except ModelFailed as error:
                outputs = self._failed(setting, error)
            accumulator.add(example, outputs)
            if index + 1 < len(examples):
                yield Progress(index + 1, len(examples))
        score = self._store(setting, accumulator)
        yield Progress(1, 1)
        return score

    def measure_alone(
        self, settings: Sequence[Setting], metrics: Sequence[Metric] = (), *, caches: bool = True
    ) -> Job[None]:
        """Fill `scores` for settings that all quantize the same site, or tied sites, and nothing else."""
        missing = {setting.key: setting for setting in settings if not self.known(setting.key, metrics, caches=caches)}
        for setting in [setting for setting in missing.values() if not setting.quantizers]:
            yield from self.measure(missing.pop(setting.key), metrics, caches=caches)
        if not missing:
            return
        simulator = self.simulator
        yield from part_of(self.fit_weights(missing.values()), 0, 1, 0)
        injectors = [Injector(simulator.weights, setting, passing=True) for setting in missing.values()]
        accumulators = [ScoreAccumulator(self.evaluator, metrics, caches=caches) for _ in missing]
        steps = len(simulator.examples) * len(accumulators)
        for index in range(len(simulator.examples)):
            example = simulator.examples[index]
            runs = simulator.outputs_alone(index, example, injectors)
            for position, (setting, accumulator) in enumerate(zip(missing.values(), accumulators, strict=True)):
                try:
                    outputs = next(runs)
                except ModelFailed as error:
                    outputs = self._failed(setting, error)
                    runs = simulator.outputs_alone(index, example, injectors[position + 1 :])
                accumulator.add(example, outputs)
                del outputs  # they may be large, and the next run needs the room
                if index + 1 == len(simulator.examples):
                    self._store(setting, accumulator)
                yield Progress(index * len(accumulators) + position + 1, steps)

    def _store(self, setting: Setting, accumulator: ScoreAccumulator) -> Score:
        detours = [Caveat("fallback", why) for why in self.simulator.replayer.detours.pop(setting.key, ())]
        return self.keep(setting.key, accumulator.score(), [*accumulator.caveats.values(), *detours])

    def keep(self, key: int, score: Score, caveats: Iterable[Caveat]) -> Score:
        """Add a measurement to what is known of its setting."""
        if TASK in score.metrics:
            self.caveats.forget(key, "task")
        self.caveats.add(key, caveats)
        return self.scores.merge(key, score)

    def _failed(self, setting: Setting, error: ModelFailed) -> Outputs:
        """Quantization can break a model outright. That cell has no number; the rest of the work goes on."""
        self.caveats.add(setting.key, [Caveat("failure", f"{type(error.__cause__).__name__}: {error.__cause__}")])
        return {}


def _without_model() -> QwidgetError:
    return QwidgetError(
        "This needs the model, and the analysis was opened without it. Use qwidget.load(path, model, data)."
    )
