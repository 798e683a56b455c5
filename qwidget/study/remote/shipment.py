"""What a worker needs in order to measure, as one file, and the study that it builds from that."""

import dataclasses
import io
import pickle
from typing import IO

from torch import nn

from qwidget.errors import QwidgetError
from qwidget.model.float_model import FloatModel
from qwidget.numerics.observers import Observer
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.factory import QuantizerFactory
from qwidget.simulation.running.cache import Cache
from qwidget.simulation.running.examples import Examples, with_spilled
from qwidget.simulation.running.simulator import Simulator
from qwidget.study.remote.pickles import dumps, load, save
from qwidget.study.study import Study


def pack(study: Study, file: IO[bytes]) -> QwidgetError | None:
    """Batches that are on disk go from there, since they need not fit in memory together.

    Only a task metric needs the user's own classes and code. If those cannot go, the error is returned for later.
    """
    simulator, evaluator = study.simulator, study.evaluator
    examples = simulator.examples
    kept = [examples.as_kept(index) for index in range(len(examples))]
    task, refusal = None, None
    if evaluator.task_metric is not None:
        try:
            skeletons = [(example.batch.skeleton, example.skeleton) for example, _ in kept]
            task = dumps((evaluator.task_metric, skeletons), "task_metric")
        except QwidgetError as error:
            refusal = error
    device, limit = simulator.float_model.device, simulator.cache.limit + examples.size
    head = simulator.graph, dataclasses.replace(evaluator, task_metric=None), study.description, device, limit, task
    batches = []
    for example, spilled in kept:
        batch = dataclasses.replace(example.batch, skeleton=None, args=(), kwargs={})
        batches.append((dataclasses.replace(example, batch=batch, skeleton=None), spilled))
    save((head, batches), "An op of the model", file)
    return refusal


def unpack(path: str) -> Study:
    (graph, evaluator, description, device, limit, task), batches = load(path)
    task_metric, skeletons = pickle.loads(task) if task else (None, [(None, None)] * description.batches)
    examples = Examples(limit // 2)
    for (example, spilled), (given, returned) in zip(batches, skeletons, strict=True):
        example = example if spilled is None else with_spilled(example, io.BytesIO(spilled.numpy().data))
        batch = dataclasses.replace(example.batch, skeleton=given)
        examples.append(dataclasses.replace(example, batch=batch, skeleton=returned))
    float_model = FloatModel(nn.Identity(), device=device)  # never run: a worker declines what needs the real model
    simulator = Simulator(float_model, graph, evaluator.layout, examples, Cache(limit - examples.size))
    factory = QuantizerFactory(Calibration({}, None), Observer())  # every task brings its own quantizers
    return Study(
        evaluator.layout, factory, dataclasses.replace(evaluator, task_metric=task_metric), description, simulator
    )
