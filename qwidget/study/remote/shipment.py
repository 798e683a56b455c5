"""What a worker needs in order to measure, as one file, and the study that it builds from that."""

import dataclasses
import pickle
from typing import IO

from torch import nn

from qwidget.errors import QwidgetError
from qwidget.model.float_model import FloatModel
from qwidget.numerics.observers import Observer
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.factory import QuantizerFactory
from qwidget.simulation.running.cache import Cache
from qwidget.simulation.running.examples import Example, Examples
from qwidget.simulation.running.simulator import Simulator
from qwidget.study.remote.pickles import BundleWriter, dumps, read_bundle
from qwidget.study.study import Study


def pack(study: Study, file: IO[bytes]) -> QwidgetError | None:
    """Write a batch at a time, since they need not fit in memory together.

    Only a task metric needs the user's own classes and code. If those cannot go, the error is returned for later.
    """
    simulator, evaluator = study.simulator, study.evaluator
    examples, tapes = simulator.examples, simulator.graph.tapes
    task, refusal = None, None
    if evaluator.task_metric is not None:
        try:
            skeletons = [(examples[i].batch.skeleton, examples[i].skeleton) for i in range(len(examples))]
            task = dumps((evaluator.task_metric, skeletons), "task_metric")
        except QwidgetError as error:
            refusal = error
    device, limit = simulator.float_model.device, simulator.cache.limit + examples.size
    head = simulator.graph, dataclasses.replace(evaluator, task_metric=None), study.description, device, limit, task
    bundle = BundleWriter(file)
    bundle.add(head, "An op of the model")
    for index in range(len(examples)):
        example = examples[index]
        batch = dataclasses.replace(example.batch, skeleton=None, args=(), kwargs={})
        number = next(number for number, tape in enumerate(tapes) if tape is example.tape)
        known = {"padding": example.padding, "non_finite": example.non_finite, "targets": example.targets}
        bundle.add((batch, number, example.outputs, example.own, known), batch.label)
    bundle.close()
    return refusal


def unpack(path: str) -> Study:
    records = read_bundle(path)
    graph, evaluator, description, device, limit, task = next(records)
    task_metric, skeletons = pickle.loads(task) if task else (None, [(None, None)] * description.batches)
    examples = Examples(limit // 2)
    for given, returned in skeletons:
        batch, number, outputs, own, known = next(records)
        batch = dataclasses.replace(batch, skeleton=given)
        examples.append(Example(batch, graph.tapes[number], outputs, returned, own=own, **known))
    float_model = FloatModel(nn.Identity(), device=device)  # never run: a worker declines what needs the real model
    simulator = Simulator(float_model, graph, evaluator.layout, examples, Cache(limit - examples.size))
    factory = QuantizerFactory(Calibration({}, None), Observer())  # every task brings its own quantizers
    return Study(
        evaluator.layout, factory, dataclasses.replace(evaluator, task_metric=task_metric), description, simulator
    )
