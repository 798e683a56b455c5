"""Where an analysis comes from: a model and its data, or a saved file."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from qwidget.analysis import Analysis
from qwidget.errors import QwidgetError, unknown
from qwidget.files import PathLike
from qwidget.jobs import finish
from qwidget.model.decoders import DECODER_IDS, LABELS
from qwidget.model.environment import drawing_from, measuring
from qwidget.model.float_model import FloatModel
from qwidget.model.memory import explaining_memory
from qwidget.model.onnx import as_module
from qwidget.numerics.objectives import parse_objective
from qwidget.numerics.observers import ObserverSpec
from qwidget.recipes.history import History
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.recipes.recipe_text import before_version_3
from qwidget.simulation.running.cache import parse_memory_limit
from qwidget.simulation.running.padding import PaddingMask
from qwidget.simulation.scoring.evaluator import parse_task
from qwidget.sites.backend import Backend
from qwidget.sites.given.sources import source_for
from qwidget.storage.saved import archive
from qwidget.storage.saved.document import open_saved
from qwidget.storage.saved.resume import resume
from qwidget.study.checking import check_against_real
from qwidget.study.intake import Options, open_study
from qwidget.study.remote.dispatch import Remote
from qwidget.study.remote.transport import transport_for


class _Default(str):
    """A default that can be told from the same word written out."""


_SYMMETRIC, _MINMAX = _Default("symmetric"), _Default("minmax")


class _Unshifted(NamedTuple):
    """The model of a saved analysis whose decoder was given no ids. Before version 3, labels did not become ids."""

    model: Any


@explaining_memory()
def analyze(
    model: nn.Module | PathLike | Any,
    data: Any,
    *,
    quantized: nn.Module | PathLike | None = None,
    calibration: Any = None,
    backend: str | Backend = _SYMMETRIC,
    observer: ObserverSpec = _MINMAX,
    recipe: Recipe | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    task_metric: Callable[[Any, Any], float] | str | None = None,
    higher_is_better: bool = True,
    objective: str | None = None,
    baseline: nn.Module | None = None,
    expand: str | Iterable[str] = (),
    max_batches: int | None = 32,
    device: torch.device | str | None = None,
    memory_limit: int | str | None = None,
    executor: Any = None,
    padding_mask: PaddingMask = None,
    copy_weights: bool | None = None,
) -> Analysis:
    """Calibrate an unmodified model on a few batches. The model runs in eval mode and is left as it was.

    Args:
        model: Any eager `torch.nn.Module`, the path of a float ONNX file, or an `onnx.ModelProto`.
        data: One batch (a tensor, an array, a tuple or a mapping), or a list, DataLoader or generator of them.
            It is read once. Tuples are passed by position and mappings by keyword; labels are kept aside.
        quantized: What another tool made of `model`, to be analysed with its own codes and scales: the folder of a
            compressed-tensors, GPTQ, AWQ, fp8 or bitsandbytes checkpoint, or a model under compressed-tensors,
            bitsandbytes or torchao. Beside an ONNX model, it is the quantized ONNX file. It takes the place of
            `backend`.
        calibration: Batches that set the ranges. Without them, `data` does.
        backend: `"symmetric"`, `"pytorch"`, `"matmul"`, `"weight_only"`, `"onnxruntime"`, `"onnxruntime_dynamic"`,
            `"w4a16"`, `"w8a8"`, `"fp8_dynamic"`, or a `Backend`.
        observer: For activations: `"minmax"`, `"percentile"`, `("percentile", 99.9)`, `"mse"` or `"entropy"`.
        recipe: Edits to start from. It brings its own backend, observer and `expand`.
        forward: `forward(model, batch)`, to call the model your own way.
        task_metric: `task_metric(outputs, batch)`, such as accuracy; or `"perplexity"`, of the next token.
        higher_is_better: The direction of a `task_metric` function. For perplexity, lower is better.
        objective: `"SQNR"` or `"KL"`: what ranks the sweep, and guides advice, repairs and tuning within a budget.
            By default it is KL where a main output is a vocabulary's logits.
        baseline: For a prepared model that was trained since: the float model to compare with.
        expand: `"layer_norm"`, `"attention"` or both, to analyse the steps inside them.
        max_batches: How many to read from a loader or generator; None for all. A list is used whole.
        device: Where to run; by default where the model is. The model itself is not moved.
        memory_limit: Bytes, or a text like `"2GB"`, for all caches. By default a quarter of free memory.
        executor: A Dask `Client` or a `concurrent.futures` executor to spread the sweep over.
        padding_mask: The name of an input that marks padding, which errors and fits leave out. By default it is
            `attention_mask`, and for a decoder `decoder_attention_mask` or else labels of -100. False counts padding.
        copy_weights: False reads the model's own tensors, which halves the memory. They must then stay as they are:
            after a change, the next call that needs them raises. By default they are copied unless they take more
            than a tenth of the device's memory, or a third of what is free. Later training does not affect a copy.

    >>> analysis = qwidget.analyze(model, test_batches, calibration=train_batches)
    """
    recipe = _starting_recipe(recipe, backend, observer, expand)
    if max_batches is not None and (
        isinstance(max_batches, bool) or not isinstance(max_batches, int | np.integer) or max_batches < 1
    ):
        raise QwidgetError(f"max_batches is a positive whole number, or None for all; got {max_batches!r}.")
    if forward is not None and not callable(forward):
        raise QwidgetError(f"forward must be a function of two arguments; got {forward!r}.")
    task_metric, higher_is_better = parse_task(task_metric, higher_is_better)
    goal = None if objective is None else parse_objective(objective)
    if padding_mask is not None and padding_mask is not False and not isinstance(padding_mask, str):
        raise QwidgetError(
            f"padding_mask is the name of an input, or False to count padding; got a {type(padding_mask).__name__}."
        )
    if quantized is not None and baseline is not None:
        raise QwidgetError("With quantized=, the model itself is the float one, so there is no use for baseline=.")
    if not isinstance(copy_weights, bool | np.bool_ | None):
        raise QwidgetError(f"copy_weights is True, False or None; got {copy_weights!r}.")
    transport = None if executor is None else transport_for(executor)
    with torch.inference_mode(False):
        module = as_module(model.model if isinstance(model, _Unshifted) else model)
        float_model = FloatModel(
            module, forward, device, recipe.expand, copy_weights, stacked_experts=recipe.stacked_experts
        )
    float_model.shifts_labels = not isinstance(model, _Unshifted)
    limit = parse_memory_limit(memory_limit, float_model.device)
    with measuring(float_model.device):
        source = source_for(float_model, recipe.backend, recipe.observer, quantized)
    recipe = dataclasses.replace(recipe, backend=source.backend, stacked_experts=float_model.stacked_experts)
    options = Options(recipe, limit, max_batches, task_metric, padding_mask, baseline, higher_is_better, goal, source)
    with measuring(float_model.device), drawing_from(None, float_model.device):
        study = finish(open_study(float_model, data, calibration, options), "Calibrating")
    plan = Plan(study.layout, study.factory, recipe)
    if source.provenance is not None:
        check = check_against_real(study, source, plan.start.setting)
        overruled = ("The quantized model brings its own sites and schemes, so backend= does not set them.",)
        notes = study.description.notes + overruled * (backend is not _SYMMETRIC)
        study.description = dataclasses.replace(study.description, check=check, notes=notes)
    if transport is not None and study.fitter is not None:
        study.remote = remote = Remote(study, transport)
        study.fitter.spread = weakref.WeakMethod(remote.map_apart)
    return Analysis(study, History(plan))


@explaining_memory()
def load(path: PathLike, model: Any = None, data: Any = None, **options: Any) -> Analysis:
    """Open a file that `Analysis.save` wrote. Nothing in it is executed.

    Without `model` and `data` the analysis is read-only: it shows what was saved. With them, work resumes from the
    finished rows, under the saved calibration. Other weights or other data than before are refused.

    Args:
        options: Keywords of `analyze` that a file cannot hold, such as `quantized`, `forward`, `task_metric` and
            `baseline`. `calibration` is only needed to fit a repair, or if its batches took other branches of the
            model than `data`.

    >>> qwidget.load("resnet.qwidget").error()
    >>> analysis = qwidget.load("resnet.qwidget", model, batches)
    """
    keywords = [name for name in inspect.signature(analyze).parameters if name not in ("model", "data", "recipe")]
    for name in options:
        if name not in keywords:
            raise unknown("keyword", name, keywords)
    if (model is None) != (data is None) or (model is None and options):
        raise QwidgetError("To resume, give both the model and the data. To only read the file, give just the path.")
    document = archive.read(path)
    with archive.refusing_damage(path, QwidgetError):
        saved, history = open_saved(document)
    if model is None:
        return Analysis(saved, history)
    if (theirs := saved.description.provenance) and options.get("quantized") is None:
        raise QwidgetError(f"This is an analysis of {theirs.name}. To resume it, pass that too, as quantized=.")
    batches = max(saved.batches, len(document.subject.calibration_digests or ()))
    kept = saved.evaluator.as_options()
    for name in ("padding_mask", "objective"):  # the default is the saved choice, in the meaning that it had
        if options.get(name) is None or (isinstance(options[name], str) and options[name] == kept[name]):
            options.pop(name, None)
    options = {"max_batches": batches, **kept, **options}
    if LABELS in saved.description.binding and DECODER_IDS not in saved.description.binding:
        model = _Unshifted(model)
    fresh = analyze(model, data, recipe=history.plan.start.recipe, **options)._study
    return Analysis(fresh, resume(document, saved, fresh, is_calibration_given=options.get("calibration") is not None))


def _starting_recipe(recipe: Recipe | None, backend: str | Backend, observer: ObserverSpec, expand: Any) -> Recipe:
    named = Recipe(backend, observer, expand)
    if recipe is None:
        return named
    if not isinstance(recipe, Recipe):
        raise QwidgetError(f"recipe must be a qwidget.Recipe; got {type(recipe).__name__}. Use Recipe.load(path).")
    for name, given in (
        ("backend", backend is not _SYMMETRIC and recipe.backend != before_version_3(named.backend)),
        ("observer", observer is not _MINMAX),
        ("expand", named.expand),
    ):
        if given and getattr(named, name) != getattr(recipe, name):
            theirs = recipe.backend.name if name == "backend" else getattr(recipe, name)
            raise QwidgetError(f"The recipe brings its own {name}, {theirs!r}, which differs. Leave {name}= out.")
    return recipe
