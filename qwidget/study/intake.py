"""The one pass over the data: trace each batch, calibrate, and set up the study."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from qwidget.errors import QwidgetError, unknown
from qwidget.fitting.batches import CalibrationBatches
from qwidget.fitting.fitter import Fitter
from qwidget.jobs import Job, Progress, part_of
from qwidget.model.batches import BatchReader
from qwidget.model.float_model import FloatModel
from qwidget.numerics import objectives
from qwidget.numerics.objectives import Objective
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.simulation.running.baseline import Baseline
from qwidget.simulation.running.cache import LAYER_RESULTS, Cache
from qwidget.simulation.running.examples import Examples
from qwidget.simulation.running.padding import PaddingMask
from qwidget.simulation.running.simulator import Simulator
from qwidget.simulation.running.streams import state_notes
from qwidget.simulation.scoring.evaluator import Evaluator, TaskMetric
from qwidget.sites.experts import count_tokens, with_pooled_ranges
from qwidget.sites.given.source import Placed, Source
from qwidget.sites.given.sources import source_for
from qwidget.sites.heads import declared_heads
from qwidget.sites.layout import Layout
from qwidget.sites.vocabulary import with_vocabularies
from qwidget.study.collector import Collector
from qwidget.study.first_run import FirstRun
from qwidget.study.study import Description, Study
from qwidget.tape.graph import Graph
from qwidget.tape.layer_results import LayerResults
from qwidget.tape.replay import run_plainly

_MOST_LAYER_RESULT_BYTES = 1 << 27  # they only spare an estimate one pass


@dataclass(frozen=True)
class Options:
    """The arguments of `analyze` that shape a study, checked."""

    recipe: Recipe
    memory_limit: int
    max_batches: int | None = None
    task_metric: TaskMetric | None = None
    padding_mask: PaddingMask = None
    baseline: nn.Module | None = None
    higher_is_better: bool = True
    objective: Objective | None = None  # by default KL for a vocabulary's logits, and else SQNR
    source: Source | None = None  # by default the model's own quantizers, or else the recipe's backend


def open_study(float_model: FloatModel, data: Any, calibration: Any, options: Options) -> Job[Study]:
    """Run this inside `measuring` and `drawing_from`: loaders draw random numbers between its steps."""
    recipe = options.recipe
    evaluation = BatchReader(float_model, data, "data", options.max_batches)
    separate = calibration is not None and calibration is not data
    readers = [evaluation, *([BatchReader(float_model, calibration, "calibration", options.max_batches)] * separate)]
    source = options.source or source_for(float_model, recipe.backend, recipe.observer)
    baseline = None if options.baseline is None else Baseline(options.baseline, float_model)
    backend = source.calibrates_as
    collector = Collector(backend, float_model)
    examples = Examples(options.memory_limit // 2)
    total = sum(reader.expected for reader in readers)
    first_run, layer_results = (
        FirstRun(float_model, baseline, options.padding_mask),
        LayerResults(min(options.memory_limit // 8, _MOST_LAYER_RESULT_BYTES)),
    )
    for example in first_run.evaluate(evaluation, run_plainly if separate else collector, layer_results):
        examples.append(example)
        if not separate:
            collector.end_batch(example)
        yield Progress(evaluation.count, total)
    if state := first_run.state:  # so far, each batch met the model as it was at the start
        apart, examples = examples, Examples(options.memory_limit // 2)
        collector, first_run = (
            Collector(backend, float_model),
            FirstRun(float_model, baseline, options.padding_mask, is_stream=True),
        )
        batches = (apart[index].batch for index in range(len(apart)))
        for example in first_run.evaluate(batches, run_plainly if separate else collector):
            examples.append(example)
            if not separate:
                collector.end_batch(example)
            yield Progress(evaluation.count, total)
    kept = CalibrationBatches(Examples(options.memory_limit // 8) if separate else examples, is_evaluation=not separate)
    paths = len(first_run.tapes)
    skips = separate and not state and isinstance(calibration, list) and collector.skip_insides(Graph(first_run.tapes))
    for example in first_run.calibrate(readers[-1], collector) if separate else ():
        kept.append(example)
        collector.end_batch(example)
        yield Progress(sum(reader.count for reader in readers), total)
    if skips and len(first_run.tapes) > paths:  # a list can be read again
        collector = Collector(backend, float_model)
        for example in first_run.calibrate(BatchReader(float_model, calibration, "calibration", None), collector):
            collector.end_batch(example)
            yield Progress(total, total)

    graph = Graph(first_run.tapes)
    layout, notes = source.layout(graph, collector.cache_statistics | collector.statistics)
    layout = with_vocabularies(layout, graph, declared_heads(float_model.modules))
    tokens = count_tokens(layout, collector.rows, float_model.modules)
    layout = with_pooled_ranges(layout, tokens)
    if not layout.float_outputs:
        raise QwidgetError(
            "The model returns no float tensor, so there is no error to measure. "
            "Pass forward=lambda model, batch: ... to return the scores from before the argmax."
        )
    first = examples[0]
    if isinstance(options.padding_mask, str) and options.padding_mask not in first.batch.inputs:
        raise unknown("input for padding_mask", options.padding_mask, first.batch.inputs)
    cache = Cache(options.memory_limit - examples.size - kept.examples.size * separate)
    if examples.tape(0).obstacle is None:
        cache.put(LAYER_RESULTS, 0, layer_results, layer_results.size)
    simulator = Simulator(float_model, graph, layout, examples, cache)
    simulator.baseline = baseline
    fitter = Fitter(simulator, kept)
    calibrated = Calibration.of(layout, collector.statistics, simulator.weights.tensor, fitter.fits)
    calibrated.known |= {site.id: collector.of_cache(site) for site in layout.cache_sites}
    factory = QuantizerFactory(calibrated, parse_observer(recipe.observer))
    default = objectives.KL if any(output.is_vocabulary for output in layout.outputs) else objectives.SQNR
    evaluator = Evaluator(
        layout, options.task_metric, options.padding_mask, options.higher_is_better, options.objective or default
    )
    evaluator.check(first)
    notes += state_notes(state, len(examples), first_run.restarts) if state else []
    notes += [
        *_reading_notes(readers, recipe, source),
        *_padding_notes(examples, layout),
        *_non_finite_notes(examples, layout),
    ]
    notes += baseline.notes(first, layout) if baseline else []
    notes += (float_model.onnx and float_model.onnx.notes) or []
    description = Description(
        float_model.name,
        len(examples),
        sum(examples.sizes),
        first.batch.binding,
        tuple(notes),
        has_baseline=baseline is not None,
        expert_tokens=tokens,
        provenance=source.provenance,
    )
    study = Study(layout, factory, evaluator, description, simulator, fitter, source)
    if source.transforms:
        fitter.fits.take_moved(source.transforms)
        yield from part_of(study.fit_transforms(Plan(layout, factory, replace(recipe, edits=()))), total, total, 0)
    return study


def on_other_data(simulator: Simulator, reader: BatchReader, padding_mask: PaddingMask = None) -> Job[Simulator]:
    """The same model and sites on the batches of `reader`, with no calibration. Run it like `open_study`."""
    float_model, limit = simulator.float_model, simulator.cache.limit
    examples = Examples(limit // 2)
    first_run = FirstRun(
        float_model, simulator.baseline, padding_mask, is_stream=simulator.examples[0].place is not None
    )
    for example in first_run.evaluate(reader, run_plainly):
        examples.append(example)
        yield Progress(reader.count, reader.expected)
    other = Simulator(float_model, simulator.graph, simulator.layout, examples, Cache(limit - examples.size))
    other.baseline = simulator.baseline
    return other


def _reading_notes(readers: list[BatchReader], recipe: Recipe, source: Source) -> list[str]:
    notes = [
        f"Only the first {reader.count} batches of `{reader.name}` were read; max_batches sets how many."
        for reader in readers
        if reader.truncated
    ]
    backend = recipe.backend
    is_calibrated = isinstance(source, Placed) and ((backend.activations and not backend.dynamic) or backend.kv_cache)
    if is_calibrated and len(readers) == 1 and recipe.observer == "minmax":
        notes.append(
            "The same data calibrates and evaluates, so min-max never clips. Pass calibration= to see clipping."
        )
    return notes


def _padding_notes(examples: Examples, layout: Layout) -> list[str]:
    paddings = [examples.padding(index).masks for index in range(len(examples))]
    return ["Padding is left out of the error."] * any(
        name in each for each in paddings for name in layout.main_outputs
    )


def _non_finite_notes(examples: Examples, layout: Layout) -> list[str]:
    found = {name: None for index in range(len(examples)) for name in examples.non_finite(index)}
    if not (names := [name for name in layout.main_outputs if name in found]):
        return []
    return [
        f"With nothing quantized, the model gives NaN or infinity in output {', '.join(names[:3])}. Such values have "
        "no error to measure. advice() names the op that makes them."
    ]
