"""Exporting both models, and running them in turn on the evaluation batches."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.export.benchmark.fallbacks import fallbacks
from qwidget.export.benchmark.result import Benchmark, Errors
from qwidget.export.onnx.external import size_of
from qwidget.export.onnx.kernels import ChosenKernel, onnxruntime_kernels
from qwidget.export.onnx.lowered import Lowered, Style
from qwidget.export.onnx.optimizer import output_sums
from qwidget.export.onnx.runtime import RuntimeSession
from qwidget.export.onnx.writing import checked_model, float_file
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.replayer import RECIPE_RUN
from qwidget.sites.layout import Layout, Op
from qwidget.study.study import Study

Tensors = Mapping[str, Tensor]
Run = Callable[[Tensors], Tensors]

# Over all batches, timing goes on for so many rounds and so long.
_ROUNDS = 7
_SECONDS = 0.5


def measure(study: Study, plan: Plan, runtime: str, threads: int, *, signed_weights: bool) -> Job[Benchmark]:
    simulator, layout = study.simulator, plan.layout
    yield Progress(0, 10)
    checked = yield from part_of(checked_model(study, plan, Style(signed_weights=signed_weights)), 0, 10, 5)
    quantized = checked.lowered
    plain = float_file(simulator, plan, checked.extents)
    yield Progress(6, 10)
    load, find_kernels, float_precision = _runtime(runtime)
    kernels = find_kernels(quantized, layout)
    runs = [load(each, threads) for each in (plain, quantized)]
    times: list[np.ndarray] = []  # for each batch, a row of seconds for each model
    sums: dict[str, list[list[metrics.Sums]]] = {}
    with_kl = study.objective_outputs if study.objective.metric == metrics.KL else []
    samples, left_out, count = 0, [], len(simulator.examples)
    for index in range(count):
        example = simulator.examples[index]
        if (feed := quantized.feed(example.batch)) is None:
            left_out.append(example.batch.describe())
            continue
        unquantized, real = (run(feed) for run in runs)  # which also warms them up
        predicted = simulator.outputs(index, example, plan.setting, remember=RECIPE_RUN)
        for name in (name for name in layout.main_outputs if name in example.outputs):
            sums.setdefault(name, []).append(
                [output_sums(study, example, name, each, kl=name in with_kl) for each in (predicted, real, unquantized)]
            )
        times.append((yield from part_of(_times(runs, feed, 1 / count), 7 + 3 * index / count, 10, 3 / count)))
        samples += example.batch.size
    if not times:
        raise QwidgetError("None of the batches fits the ONNX graph. Analyse batches of one shape.")
    more = f" So are {len(left_out) - 1} more." * (len(left_out) > 1)
    products = [op for op in layout.ops if op.flops and op.result in quantized.values]  # less those that nothing reads
    in_float = fallbacks(plan, products, kernels, simulator.float_model.float_dtype, checked.in_float)
    float_ms, quantized_ms = (1000 * np.mean([np.median(each, axis=1) for each in times], axis=0)).tolist()
    ratios = [
        *np.quantile(np.concatenate([each[0] / each[1] for each in times]), [0.25, 0.75]),
        float_ms / quantized_ms,
    ]
    return Benchmark(
        runtime=runtime,
        threads=threads,
        float_precision=float_precision,
        batches=len(times),
        samples=samples,
        float_ms=float_ms,
        quantized_ms=quantized_ms,
        speedup_low=float(min(ratios)),
        speedup_high=float(max(ratios)),
        float_bytes=size_of(plain),
        quantized_bytes=size_of(quantized),
        errors={name: _errors(metrics.SQNR, batches) for name, batches in sums.items()},
        divergences={name: _errors(metrics.KL, batches) for name, batches in sums.items() if name in with_kl},
        integer_share=max(1 - math.fsum(each.share for each in in_float), 0) if products else math.nan,
        fallbacks=in_float,
        caveats=tuple(f"{first} does not fit the ONNX graph, so it is left out.{more}" for first in left_out[:1]),
    )


def _errors(metric: metrics.Metric, batches: Sequence[Sequence[metrics.Sums]]) -> Errors:
    return Errors(*(metric.of(metrics.pool(parts)) for parts in zip(*batches, strict=True)))


class _Runtime(NamedTuple):
    load: Callable[[Lowered, int], Run]
    kernels: Callable[[Lowered, Layout], dict[Op, ChosenKernel]]
    float_precision: str


def _runtime(name: str) -> _Runtime:
    if name == "openvino":
        from qwidget.export.benchmark import on_openvino

        return _Runtime(on_openvino.load, on_openvino.kernels, on_openvino.float_precision())
    session = functools.partial(RuntimeSession, optimized=True, precise=False)
    return _Runtime(lambda model, threads: session(model, threads=threads).run, onnxruntime_kernels, "f32")


def _times(runs: Sequence[Run], feed: Tensors, share: float) -> Job[np.ndarray]:
    """The seconds of each run in each round. They take turns, so that other load on the machine meets them alike."""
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
    return np.array(seconds)
