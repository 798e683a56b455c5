"""Exporting both models, and running them in turn on the evaluation batches."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.benchmark.fallbacks import fallbacks
from qwidget.export.benchmark.result import Benchmark, Errors
from qwidget.export.onnx.capture import capture
from qwidget.export.onnx.kernels import ChosenKernel, onnxruntime_kernels
from qwidget.export.onnx.lowering import Lowered, lower
from qwidget.export.onnx.runtime import RuntimeSession, feed_for
from qwidget.export.onnx.writing import checked_model, described
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.replayer import RECIPE_RUN
from qwidget.sites.layout import Layout, Op
from qwidget.study.study import Study

Tensors = Mapping[str, Tensor]
Run = Callable[[Tensors], Tensors]

# Over all batches, timing goes on for so many rounds and so long.
_ROUNDS = 7
_SECONDS = 0.5


def measure(study: Study, plan: Plan, runtime: str, threads: int) -> Job[Benchmark]:
    simulator, layout = study.simulator, plan.layout
    yield Progress(0, 10)
    quantized, extents, _ = yield from part_of(checked_model(simulator, plan), 0, 10, 5)
    float_plan = plan.start.with_edits(Edit(*site.id, dtype="fp32") for site in layout.sites)
    deployment = described(simulator, float_plan)
    plain = lower(simulator, float_plan, deployment, capture(simulator, deployment, extents))
    yield Progress(6, 10)
    load, find_kernels, float_precision = _runtime(runtime)
    kernels = find_kernels(quantized, layout)
    runs = [load(each.model, threads) for each in (plain, quantized)]
    times: list[list[float]] = []
    sums: dict[str, list[list[metrics.Sums]]] = {}
    samples, left_out, count = 0, [], len(simulator.examples)
    for index in range(count):
        example = simulator.examples[index]
        if (feed := feed_for(quantized, example.batch)) is None:
            left_out.append(example.batch.describe())
            continue
        unquantized, real = (run(feed) for run in runs)  # which also warms them up
        predicted = simulator.outputs(index, example, plan.setting, remember=RECIPE_RUN)
        for name in (name for name in layout.main_outputs if name in example.outputs):
            sums.setdefault(name, []).append(
                [_sums(study, example, name, each) for each in (predicted, real, unquantized)]
            )
        times.append((yield from part_of(_times(runs, feed, 1 / count), 7 + 3 * index / count, 10, 3 / count)))
        samples += example.batch.size
    if not times:
        raise QwidgetError("None of the batches fits the ONNX graph. Analyse batches of one shape.")
    more = f" So are {len(left_out) - 1} more." * (len(left_out) > 1)
    products = [op for op in layout.ops if op.flops and op.result in quantized.values]  # less those that nothing reads
    in_float = fallbacks(plan, products, kernels, simulator.float_model.float_dtype)
    float_ms, quantized_ms = (1000 * statistics.mean(each) for each in zip(*times, strict=True))
    return Benchmark(
        runtime=runtime,
        threads=threads,
        float_precision=float_precision,
        batches=len(times),
        samples=samples,
        float_ms=float_ms,
        quantized_ms=quantized_ms,
        float_bytes=plain.model.ByteSize(),
        quantized_bytes=quantized.model.ByteSize(),
        errors={
            name: Errors(*(metrics.SQNR.of(metrics.pool(parts)) for parts in zip(*batches, strict=True)))
            for name, batches in sums.items()
        },
        integer_share=max(1 - math.fsum(each.share for each in in_float), 0) if products else math.nan,
        fallbacks=in_float,
        caveats=tuple(f"{first} does not fit the ONNX graph, so it is left out.{more}" for first in left_out[:1]),
    )


class _Runtime(NamedTuple):
    load: Callable[[onnx.ModelProto, int], Run]
    kernels: Callable[[Lowered, Layout], dict[Op, ChosenKernel]]
    float_precision: str


def _runtime(name: str) -> _Runtime:
    if name == "openvino":
        from qwidget.export.benchmark import on_openvino

        return _Runtime(on_openvino.load, on_openvino.kernels, on_openvino.float_precision())
    session = functools.partial(RuntimeSession, optimized=True, precise=False)
    return _Runtime(lambda model, threads: session(model, threads=threads).run, onnxruntime_kernels, "f32")


def _times(runs: Sequence[Run], feed: Tensors, share: float) -> Job[list[float]]:
    """The median seconds of each run. They take turns, so that other load on the machine meets them alike."""
    seconds: list[list[float]] = [[] for _ in runs]
    spent = shown = 0.0
    while (done := min(len(seconds[0]) / _ROUNDS, spent / _SECONDS) / share) < 1:
        for run, each in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            run(feed)
            each.append(time.perf_counter() - start)
            spent += each[-1]
        if spent - shown > _SECONDS / 5:
            shown = spent
            yield Progress(done, 1)
    return [statistics.median(each) for each in seconds]


def _sums(study: Study, example: Example, name: str, outputs: Tensors) -> metrics.Sums:
    expected, found = example.outputs[name], outputs.get(name)
    if found is None or found.squeeze().shape != expected.squeeze().shape:
        return metrics.INCOMPARABLE
    pair = study.evaluator.pair(example, name, {name: torch.reshape(found, expected.shape).to(expected.device)})
    return metrics.INCOMPARABLE if pair is None else metrics.compare(*pair)
