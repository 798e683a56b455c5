"""Writing a plan as a QDQ model, once ONNX Runtime has shown that it computes what the simulation does."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.files import PathLike, replacing
from qwidget.graph.tracer import ModelFailed
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.numerics.quantizer import Quantizer
from qwidget.simulation.plan import Plan
from qwidget.simulation.simulator import Simulator
from qwidget.storage.onnx.agreement import OpByOp, Simulated, difference, magnitude, simulate
from qwidget.storage.onnx.axes import Extent, free_extents, probes
from qwidget.storage.onnx.capture import Inexpressible, capture
from qwidget.storage.onnx.lowering import Lowered, lower
from qwidget.storage.onnx.runtime import PRECISE, Session, feed_for

_FLOAT_SLACK = 1e-3  # of a tensor's largest value; two libraries' float32 kernels differ by far less
_SATURATION_DB = 3.0
_DRIFT_DB = 6.0  # a few values that round the other way can move the error of a small output by less
_AMPLE_DB = 50.0
_AS_WRITTEN = "graph_optimization_level=ORT_DISABLE_ALL"


def write(simulator: Simulator, plan: Plan, path: PathLike) -> Job[None]:
    if not isinstance(path, str | os.PathLike):
        raise QwidgetError(f"path is the name of the file to write; got {path!r}.")
    with replacing(path) as temporary:
        temporary.touch()  # a bad path should fail before the work, not after it
        yield Progress(0, 3)
        lowered, caveats = yield from part_of(_checked_model(simulator, plan), 0, 3, 2)
        caveats += yield from part_of(_optimizer_caveats(simulator, plan, lowered), 2, 3)
        temporary.write_bytes(lowered.model.SerializeToString())
    for caveat in caveats:
        warnings.warn(f"qwidget: {caveat}", stacklevel=5)


def choices_of_axes(simulator: Simulator) -> list[list[Extent]]:
    """The extents to leave free, from the most wanted choice to none."""
    extents = free_extents(simulator)
    choices = [extents, [extent for extent in extents if extent.is_needed], []]
    return [choice for position, choice in enumerate(choices) if choice not in choices[:position]]


def _checked_model(simulator: Simulator, plan: Plan) -> Job[tuple[Lowered, list[str]]]:
    choices, reason = choices_of_axes(simulator), "The model's code fixes that size."
    for extents in choices:
        try:
            lowered = lower(simulator, plan, capture(simulator, extents))
            yield from _check(simulator, plan, lowered, extents)
            break
        except Inexpressible as error:
            if extents is choices[-1]:
                raise
            reason = f"With free sizes: {error}"
    shapes = {value.name: value.type.tensor_type.shape.dim for value in lowered.model.graph.input}
    needed = [axis for extent in choices[0] if extent.is_needed for axis in extent.axes if axis[0] in lowered.inputs]
    fixed = any(shapes[lowered.inputs[name]][axis].HasField("dim_value") for name, axis in needed)
    if not fixed and (any(extent.is_batch for extent in choices[0]) or not any(shapes.values())):
        return lowered, []
    listed = ", ".join(
        f"{name} {tuple(dim.dim_param or dim.dim_value for dim in dims)}" for name, dims in shapes.items()
    )
    return lowered, [f"the ONNX file takes only these shapes: {listed}. {reason}"]


def _check(simulator: Simulator, plan: Plan, lowered: Lowered, extents: Sequence[Extent]) -> Job[None]:
    graph = OpByOp(lowered, optimized=False)
    batches = [(batch, feed) for batch in probes(simulator, extents) if (feed := feed_for(lowered, batch)) is not None]
    checked = 0
    for batch, feed in batches:
        try:
            expected = simulate(simulator, plan, lowered, batch)
        except ModelFailed:  # a size that the model does not take either
            continue
        for where in _disagreements(plan, expected, graph.run(feed, expected)):
            raise Inexpressible(
                f"In ONNX Runtime, {where} differs from the simulation on {batch.describe()}, given the same inputs. "
                "No file was written. compare_per_layer(deployed=True) shows every op; rewrite this one, or set "
                "it to fp32 if its quantizer is the cause."
            )
        checked += 1
        yield Progress(checked, len(batches))
    if not checked:
        raise Inexpressible("The quantized model runs on none of the batches, so an ONNX file cannot be checked.")


def _disagreements(plan: Plan, expected: Simulated, found: Simulated) -> Iterator[str]:
    sites = {site.tap: site for site in plan.layout.sites}
    ops = {op.result: op for op in plan.layout.ops}
    for tap, x in expected.tensors.items():
        site = sites.get(tap)
        # Indices are fed but not compared: quantization makes ties, which either side may break its own way.
        if x.is_floating_point() and not _agree(x, found.tensors[tap], plan.quantizer(site) if site else None):
            yield f"the {site.stub} of {site.name}" if site else f"the result of {ops[tap].name}"
    for name in dict.fromkeys([*expected.outputs, *found.outputs]):
        is_in_both = name in expected.outputs and name in found.outputs
        if not is_in_both or not _agree(expected.outputs[name], found.outputs[name], None):
            yield f"the output {name!r}"


def _agree(expected: Tensor, found: Tensor, grid: Quantizer | None) -> bool:
    if not expected.is_floating_point():
        return difference(expected, found) == 0
    largest = magnitude(expected)
    tolerance = max(_FLOAT_SLACK, 8 * torch.finfo(expected.dtype).eps) * largest + 1e-6
    if grid is not None:
        step = float(grid.scale.max()) if grid.dtype.scaled else 0.0
        tolerance += step if grid.dtype.cast is None else torch.finfo(grid.dtype.cast).eps * max(largest, step)
    return difference(expected, found) <= tolerance


def _optimizer_caveats(simulator: Simulator, plan: Plan, lowered: Lowered) -> Job[list[str]]:
    """The graph is right as written, but ONNX Runtime rewrites it before it runs."""
    example = simulator.examples[0]
    feed = feed_for(lowered, example.batch)
    if feed is None:
        return []

    def sqnr(**options: bool) -> float:
        outputs = Session(lowered.model, **options).run(feed)
        pairs = [(example.outputs[name].cpu(), outputs[name]) for name in plan.layout.main_outputs if name in outputs]
        values = [metrics.SQNR.of(metrics.compare(x.squeeze(), y.squeeze())) for x, y in pairs]
        return min((value for value in values if not math.isnan(value)), default=math.inf)

    written = sqnr(optimized=False)
    yield Progress(1, 3)
    try:
        precise = sqnr(optimized=True)
        yield Progress(2, 3)
        default = sqnr(optimized=True, precise=False)
    except Inexpressible as error:
        return [
            f"ONNX Runtime's optimizer fails on this file, so run it with {_AS_WRITTEN}. It says: {error.__cause__}"
        ]
    found = f"on this CPU, ONNX Runtime's default settings give an SQNR of {default:.1f} dB on the first batch"
    if precise < min(written - _DRIFT_DB, _AMPLE_DB):
        return [f"{found}, and {_AS_WRITTEN} {written:.1f} dB. compare_per_layer(deployed=True) shows each kernel."]
    if default < min(precise - _SATURATION_DB, _AMPLE_DB):
        return [
            f"{found}, as its 8-bit products saturate. It is {precise:.1f} dB with "
            f"SessionOptions.add_session_config_entry({PRECISE!r}, '1')."
        ]
    return []
