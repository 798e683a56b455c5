"""The one pass over the data: trace each batch, calibrate, and set up the study."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from qwidget.backends.backend import BACKENDS
from qwidget.backends.heads import declared_heads
from qwidget.backends.placement import place
from qwidget.backends.prepared.adaptation import adapt
from qwidget.backends.prepared.preparation import Preparation
from qwidget.errors import QwidgetError, unknown
from qwidget.graph.aliases import is_dense
from qwidget.graph.batches import Batch, BatchReader
from qwidget.graph.environment import RandomState
from qwidget.graph.float_model import FloatModel
from qwidget.graph.graph import Graph
from qwidget.graph.recorder import input_name
from qwidget.graph.replay import run_plainly
from qwidget.graph.tape import Call, Interceptor, Tape
from qwidget.graph.tracer import Trace, trace
from qwidget.jobs import Job, Progress
from qwidget.numerics import objectives
from qwidget.numerics.objectives import Objective
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.recipe import Recipe
from qwidget.simulation.baseline import Baseline
from qwidget.simulation.cache import Cache
from qwidget.simulation.collector import Collector
from qwidget.simulation.examples import Example, Examples
from qwidget.simulation.scoring import Evaluator, TaskMetric
from qwidget.simulation.simulator import Simulator
from qwidget.simulation.study import Description, Study

RANDOM = "the model is random in eval mode; every run repeats the float run's draws"


@dataclass(frozen=True)
class Options:
    """The arguments of `analyze` that shape a study, checked."""

    recipe: Recipe
    memory_limit: int
    max_batches: int | None = None
    task_metric: TaskMetric | None = None
    padding_mask: str | None = None
    baseline: nn.Module | None = None
    higher_is_better: bool = True
    objective: Objective = objectives.SQNR


def open_study(float_model: FloatModel, data: Any, calibration: Any, options: Options) -> Job[Study]:
    """Run this inside `measuring` and `drawing_from`: loaders draw random numbers between its steps."""
    recipe = options.recipe
    evaluation = BatchReader(float_model, data, "data", options.max_batches)
    separate = calibration is not None and calibration is not data
    readers = [evaluation, *([BatchReader(float_model, calibration, "calibration", options.max_batches)] * separate)]
    preparation = Preparation(float_model)
    is_prepared = bool(preparation.quantizers)
    baseline = None if options.baseline is None else Baseline(options.baseline, float_model)
    collector = Collector(None if is_prepared else recipe.backend, float_model)
    examples = Examples(options.memory_limit // 2, float_model.device)
    tapes: list[Tape] = []
    total = sum(reader.expected for reader in readers)
    for reader in readers:
        for batch in reader:
            example = _run(
                float_model, batch, collector if reader is readers[-1] else run_plainly, tapes, reader is evaluation
            )
            if reader is evaluation:
                examples.append(_against(baseline, example))
            yield Progress(sum(reader.count for reader in readers), total)

    graph = Graph(tapes)
    if is_prepared:
        layout, notes = adapt(graph, preparation, collector.statistics)
    else:
        layout, notes = place(graph, recipe.backend, collector.statistics, declared_heads(float_model.modules)), []
    if not layout.float_outputs:
        raise QwidgetError(
            "The model returns no float tensor, so there is no error to measure. "
            "Pass forward=lambda model, batch: ... to return the scores from before the argmax."
        )
    first = examples[0]
    if options.padding_mask is not None and options.padding_mask not in first.batch.inputs:
        raise unknown("input for padding_mask", options.padding_mask, first.batch.inputs)
    simulator = Simulator(float_model, graph, layout, examples, Cache(options.memory_limit - examples.size))
    simulator.baseline = baseline
    factory = QuantizerFactory(
        Calibration.of(layout, collector.statistics, simulator.weights.tensor), parse_observer(recipe.observer)
    )
    evaluator = Evaluator(
        layout, options.task_metric, options.padding_mask, options.higher_is_better, options.objective
    )
    evaluator.check(first)
    notes += [*_reading_notes(readers, recipe, is_prepared), *_padding_notes(examples, evaluator)]
    notes += baseline.notes(first, layout) if baseline else []
    description = Description(
        type(float_model.root).__name__,
        len(examples),
        sum(examples.sizes),
        first.batch.binding,
        tuple(notes),
        is_prepared=is_prepared,
        has_baseline=baseline is not None,
    )
    return Study(layout, factory, evaluator, description, simulator)


def on_other_data(simulator: Simulator, reader: BatchReader) -> Job[Simulator]:
    """The same model and sites on the batches of `reader`, with no calibration. Run it like `open_study`."""
    float_model, limit = simulator.float_model, simulator.cache.limit
    examples = Examples(limit // 2, float_model.device)
    tapes: list[Tape] = []
    for batch in reader:
        examples.append(_against(simulator.baseline, _run(float_model, batch, run_plainly, tapes, True)))
        yield Progress(reader.count, reader.expected)
    other = Simulator(float_model, simulator.graph, simulator.layout, examples, Cache(limit - examples.size))
    other.baseline = simulator.baseline
    return other


def _against(baseline: Baseline | None, example: Example) -> Example:
    if baseline is None:
        return example
    return replace(example, outputs=baseline.outputs(example.batch, example.outputs), own=example.outputs)


def _run(float_model: FloatModel, batch: Batch, intercept: Interceptor, tapes: list[Tape], replayed: bool) -> Example:
    """Trace a batch, and add its tape to `tapes` unless one there serves as well."""
    draws = RandomState(float_model.device)
    traced = _trace_without_nan(float_model, batch, intercept)
    tape = traced.tape
    batch = replace(batch, size=tape.samples, is_counted=True)
    is_random = draws.was_drawn_from()
    if is_random:
        tape.obstacle = RANDOM
    # A calibration tape is never replayed, so only a new path makes it worth keeping.
    twin = next((known for known in tapes if (known.same_as(tape) if replayed else known.same_path(tape))), None)
    if twin is None:
        tapes.append(tape)
    return Example(batch, twin or tape, traced.outputs, traced.skeleton, draws if is_random else None)


def _trace_without_nan(float_model: FloatModel, batch: Batch, intercept: Interceptor) -> Trace:
    """Only a run shows what the user's `forward` takes from a batch: it may convert arrays, and skip the labels."""
    with_nan: list[str] = []

    def watch(call: Call, operands: list[Tensor]) -> Any:
        if call.op_type == "input" and _holds_nan(operands[0]):
            if not batch.is_raw:
                raise _nan_in(batch, call.key)
            with_nan.append(call.key)
        return intercept(call, operands)

    traced = trace(float_model, batch, watch)
    tape = traced.tape
    for key in with_nan:
        if tape.readers[tape.nodes[tape.index[key]].outputs[0]]:
            raise _nan_in(batch, key)
    return traced


def _holds_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_dense(tensor) and bool(tensor.isnan().any())


def _nan_in(batch: Batch, key: str) -> QwidgetError:
    return QwidgetError(f"The input {input_name(key)!r} of {batch.label} holds NaN. Clean that batch or leave it out.")


def _reading_notes(readers: list[BatchReader], recipe: Recipe, is_prepared: bool) -> list[str]:
    notes = [
        f"Only the first {reader.count} batches of `{reader.name}` were read; max_batches sets how many."
        for reader in readers
        if reader.truncated
    ]
    if is_prepared:
        if recipe.backend != BACKENDS["symmetric"] or recipe.observer != "minmax":
            notes.append("The model brings its own sites and scales, so backend= and observer= do not set them.")
    elif (
        len(readers) == 1 and recipe.observer == "minmax" and recipe.backend.activations and not recipe.backend.dynamic
    ):
        notes.append(
            "The same data calibrates and evaluates, so min-max never clips. Pass calibration= to see clipping."
        )
    return notes


def _padding_notes(examples: Examples, evaluator: Evaluator) -> list[str]:
    if evaluator.padding_mask is not None:
        return [f"Positions that `{evaluator.padding_mask}` marks as padding are left out of the output error."]
    guess = Evaluator(evaluator.layout, padding_mask="attention_mask")
    for index in range(len(examples)):
        example = examples[index]
        if guess.padding_mask not in example.batch.inputs:
            break
        for name in evaluator.layout.main_outputs:
            real = guess.positions(example, example.outputs[name]) if name in example.outputs else None
            if real is not None and not real.all():
                return [
                    f"Padded positions count in the error of {name}. padding_mask='attention_mask' leaves them out."
                ]
    return []
