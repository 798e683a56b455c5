"""What a worker needs in order to measure, as one stream of pickles, and the study that it builds from that."""

import contextlib
import dataclasses
import functools
import importlib
import io
import pickle
from typing import IO, Any

from torch import nn

from qwidget.errors import QwidgetError
from qwidget.graph import pickling
from qwidget.graph.float_model import FloatModel
from qwidget.numerics.observers import Observer
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.factory import QuantizerFactory
from qwidget.simulation.cache import Cache
from qwidget.simulation.examples import Example, Examples
from qwidget.simulation.simulator import Simulator
from qwidget.simulation.study import Study


@functools.cache
def _pickler() -> type[pickle.Pickler]:
    base: Any = pickle.Pickler
    with contextlib.suppress(ImportError):
        base = importlib.import_module("cloudpickle").Pickler

    class Pickler(base):
        def reducer_override(self, value: Any) -> Any:
            reduced = pickling.reduce(value)
            return (
                reduced if reduced is not NotImplemented or base is pickle.Pickler else super().reducer_override(value)
            )

    return Pickler


def _dump(value: Any, file: IO[bytes], what: str) -> None:
    try:
        _pickler()(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except OSError:
        raise
    except Exception as error:
        raise QwidgetError(
            f"{what} cannot be sent to the executor's workers: {type(error).__name__}: {error}. Define it in an "
            "importable module or install cloudpickle, and keep locks and open files out of it. "
            "A ThreadPoolExecutor sends nothing."
        ) from error


def dumps(value: Any, what: str) -> bytes:
    file = io.BytesIO()
    _dump(value, file, what)
    return file.getvalue()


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
    _dump(head, file, "An op of the model")
    for index in range(len(examples)):
        example = examples[index]
        batch = dataclasses.replace(example.batch, skeleton=None, args=(), kwargs={})
        number = next(number for number, tape in enumerate(tapes) if tape is example.tape)
        _dump((batch, number, example.outputs, example.own), file, batch.label)
    return refusal


def unpack(file: IO[bytes]) -> Study:
    graph, evaluator, description, device, limit, task = pickle.load(file)
    task_metric, skeletons = pickle.loads(task) if task else (None, [(None, None)] * description.batches)
    examples = Examples(limit // 2)
    for given, returned in skeletons:
        batch, number, outputs, own = pickle.load(file)
        batch = dataclasses.replace(batch, skeleton=given)
        examples.append(Example(batch, graph.tapes[number], outputs, returned, own=own))
    float_model = FloatModel(nn.Identity(), device=device)  # never run: a worker declines what needs the real model
    simulator = Simulator(float_model, graph, evaluator.layout, examples, Cache(limit - examples.size))
    factory = QuantizerFactory(Calibration({}, None), Observer())  # every task brings its own quantizers
    return Study(
        evaluator.layout, factory, dataclasses.replace(evaluator, task_metric=task_metric), description, simulator
    )
