"""PPQ's two error analyses."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qwidget.analysis import Analysis
from qwidget.compat.measures import COSINE, MSE, SNR, Measure, mean, parse_measure, print_ranking
from qwidget.entry import analyze
from qwidget.errors import QwidgetError
from qwidget.jobs import Job, Progress, finish
from qwidget.model.batches import BatchReader
from qwidget.model.environment import drawing_from, measuring
from qwidget.numerics.grid import Grid
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import select_outputs
from qwidget.recipes.setting import Setting
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Layout, Op
from qwidget.study.intake import on_other_data
from qwidget.tape.tape import Port

_METHODS = {"snr": SNR, "cosine": COSINE, "mse": MSE}


def layerwise_error_analyse(
    graph: nn.Module | Analysis,
    dataloader: Any,
    interested_outputs: str | Iterable[str] | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    running_device: torch.device | str | None = None,
    method: str = "snr",
    steps: int = 8,
    verbose: bool = True,
) -> dict[str, float]:
    """The error at the model's outputs with one conv, linear or matmul quantized whole: inputs, weight and output.

    Args:
        graph: A model, which is calibrated on these batches unless it is prepared; or an `Analysis`, whose
            calibration and recipe are used as they are.
        dataloader: Batches, in any form that `analyze` takes.
        interested_outputs: The names of the outputs to average over; by default all but caches.
        collate_fn: Turns each item of `dataloader` into a batch.
        running_device: Where a model runs; by default where it is. An `Analysis` stays on its own device.
        method: `"snr"` (noise over signal), `"cosine"` or `"mse"`; each per sample, then averaged.
        steps: How many batches to read.
        verbose: Whether to print the ranking.

    >>> errors = qwidget.compat.layerwise_error_analyse(model, loader, collate_fn=lambda batch: batch[0])
    >>> max(errors, key=errors.get)
    """
    measure = parse_measure("method", method, _METHODS)
    analysis, simulator = _open(graph, dataloader, collate_fn, running_device, steps)
    plan = analysis._fitted_plan
    outputs = select_outputs(plan.layout, interested_outputs, plan.layout.main_outputs)
    errors = finish(_layerwise(simulator, plan, outputs, measure), "Layerwise")
    if verbose:
        print_ranking("Each layer quantized alone, at the model's outputs", measure, errors.items())
    return errors


def graphwise_error_analyse(
    graph: nn.Module | Analysis,
    dataloader: Any,
    interested_outputs: str | Iterable[str] | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    running_device: torch.device | str | None = None,
    method: str = "snr",
    steps: int = 8,
    verbose: bool = True,
) -> dict[str, float]:
    """With everything quantized, the accumulated error at the output of each conv, linear and matmul.

    The arguments are those of `layerwise_error_analyse`. `interested_outputs` keeps the ops that feed those outputs.

    >>> errors = qwidget.compat.graphwise_error_analyse(analysis, batches, method="cosine")
    """
    measure = parse_measure("method", method, _METHODS)
    analysis, simulator = _open(graph, dataloader, collate_fn, running_device, steps)
    plan = analysis._fitted_plan
    layers = _layers(plan.layout)
    if interested_outputs is not None:
        feeding = _feeding(plan.layout, select_outputs(plan.layout, interested_outputs, plan.layout.float_outputs))
        layers = [op for op in layers if op.name in feeding]
    errors = finish(_graphwise(simulator, analysis._study.reference, plan, layers, measure), "Graphwise")
    if verbose:
        print_ranking("Everything quantized, at each layer's output", measure, errors.items())
    return errors


def _open(graph: Any, data: Any, collate_fn: Any, device: Any, steps: Any) -> tuple[Analysis, Simulator]:
    """An analysis, and a simulator of its model on the first `steps` batches."""
    if not isinstance(graph, Analysis | nn.Module):
        raise QwidgetError(f"graph is a torch.nn.Module or a qwidget Analysis; got {type(graph).__name__}.")
    if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1:
        raise QwidgetError(f"steps is the number of batches to read, 1 or more; got {steps!r}.")
    if collate_fn is not None and not callable(collate_fn):
        raise QwidgetError(f"collate_fn must be a function of one batch; got {collate_fn!r}.")
    if isinstance(data, list):
        data = data[:steps]
    if collate_fn is not None:
        is_one = isinstance(data, Tensor | np.ndarray | tuple | Mapping | str) or not isinstance(data, Iterable)
        data = (collate_fn(batch) for batch in itertools.islice([data] if is_one else data, int(steps)))
    if isinstance(graph, nn.Module):
        analysis = analyze(graph, data, max_batches=int(steps), device=device)
        return analysis, analysis._study.simulator
    own = graph._study.simulator
    with measuring(own.float_model.device), drawing_from(None, own.float_model.device):
        return graph, finish(
            on_other_data(
                own, BatchReader(own.float_model, data, "dataloader", int(steps)), graph._study.evaluator.padding_mask
            ),
            "Reading",
        )


def _layers(layout: Layout) -> list[Op]:
    return [op for op in layout.ops if op.op_type in kinds.GEMMS and op.result is not None]


def _feeding(layout: Layout, outputs: list[str]) -> set[str]:
    found = {output.op for output in layout.outputs if output.op and output.name in outputs}
    for op in reversed(layout.ops):
        if op.name in found:
            found.update(op.sources)
    return found


def _whole(simulator: Simulator, plan: Plan, op: Op) -> Setting:
    """The op's own sites, and its inputs on the grids that they arrive on; other readers of those see floats."""
    pairs = [(site, plan.quantizer(site)) for site in plan.layout.sites_of[op]]
    tape, node = simulator.graph.find(op.keys[0])
    positions = kinds.factors(op.op_type, len(node.inputs))
    for product in op.products:
        for position, owner in zip(positions, (product.left, product.right), strict=False):
            site = owner and plan.layout.by_id[owner]
            if site and site.op is not op and (grid := plan.quantizer(site)):
                private = dataclasses.replace(site, stub="input", op=op, port=Port(op.keys[0], position, False))
                # Several scales only fit the tensor before it was reshaped.
                fits = grid.axis is None if isinstance(grid, Grid) else tape.slot(site.port) == node.inputs[position]
                pairs.append((private if fits else site, grid))
    return Setting.of(pairs)


def _layerwise(simulator: Simulator, plan: Plan, outputs: list[str], measure: Measure) -> Job[dict[str, float]]:
    settings = {op.name: _whole(simulator, plan, op) for op in _layers(plan.layout)}
    values: dict[str, list[float]] = {name: [] for name in settings}
    for index in range(len(simulator.examples)):
        example = simulator.examples[index]
        for done, (name, setting) in enumerate(settings.items(), index * len(settings) + 1):
            quantized = simulator.outputs(index, example, setting)
            for output in outputs:
                if output in example.outputs:
                    values[name] += measure.values(example.outputs[output], quantized.get(output))
            yield Progress(done, len(simulator.examples) * len(settings))
    return {name: mean(each) for name, each in values.items()}


def _graphwise(
    simulator: Simulator, reference: Setting, plan: Plan, layers: list[Op], measure: Measure
) -> Job[dict[str, float]]:
    values: dict[str, list[float]] = {op.name: [] for op in layers}
    for index in range(len(simulator.examples)):
        floats, quantized = simulator.tensors(index, reference), simulator.tensors(index, plan.setting)
        for op in layers:
            if op.result is not None and op.result in floats:
                found = plan.as_deployed(op.result, quantized[op.result]) if op.result in quantized else None
                values[op.name] += measure.values(plan.as_deployed(op.result, floats[op.result]), found)
        yield Progress(index + 1, len(simulator.examples))
    return {name: mean(each) for name, each in values.items()}
