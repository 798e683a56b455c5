"""Writing a plan as a QDQ model, once ONNX Runtime has shown that it computes what the simulation does."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.export.layers import Deployment, describe
from qwidget.export.onnx import npu, schemes
from qwidget.export.onnx.agreement import OpByOp, Simulated, difference, magnitude, simulate
from qwidget.export.onnx.axes import Extent, free_extents, probes
from qwidget.export.onnx.capture import Inexpressible, capture
from qwidget.export.onnx.caveats import bounded_sizes, fixed_sizes, optimizer_losses
from qwidget.export.onnx.lowering import Lowered, lower
from qwidget.export.onnx.runtime import feed_for
from qwidget.files import PathLike, replacing
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.tape.tracing.tracer import ModelFailed

_FLOAT_SLACK = 1e-3  # of a tensor's largest value; two libraries' float32 kernels differ by far less


class Checked(NamedTuple):
    lowered: Lowered
    extents: list[Extent]  # those that are free
    caveats: list[str]


def write(simulator: Simulator, plan: Plan, path: PathLike, *, portable: bool) -> Job[None]:
    with replacing(path) as temporary:
        temporary.touch()  # a bad path should fail before the work, not after it
        yield Progress(0, 3)
        lowered, _, caveats = yield from part_of(checked_model(simulator, plan, portable=portable), 0, 3, 2)
        if not portable:
            caveats += yield from part_of(optimizer_losses(simulator, plan, lowered), 2, 3)
        if simulator.examples[0].place is not None:
            caveats.append(
                "the model keeps state between calls, and the file does not: each of its runs is a first call. "
                "Make the state an input and an output of the model."
            )
        temporary.write_bytes(lowered.model.SerializeToString())
        for caveat in caveats:  # before the file takes its place, since a filter may make a warning an error
            warnings.warn(f"qwidget: {caveat}", stacklevel=5)


def described(simulator: Simulator, plan: Plan) -> Deployment:
    """Refuses the sites that ONNX has no form for."""
    deployment = describe(simulator, plan)
    deployment.require("ONNX", schemes.objection)
    return deployment


def choices_of_axes(simulator: Simulator) -> list[list[Extent]]:
    """The extents to leave free, from the most wanted choice to none."""
    extents = free_extents(simulator)
    needed = [extent for extent in extents if extent.is_needed]
    choices = [extents, needed, [extent for extent in needed if extent.is_batch], []]
    return [choice for position, choice in enumerate(choices) if choice not in choices[:position]]


def checked_model(simulator: Simulator, plan: Plan, *, portable: bool = False) -> Job[Checked]:
    deployment = described(simulator, plan)
    if portable:
        deployment.require("A portable ONNX file", functools.partial(npu.needs_another_op, plan))
    choices, reason = [[]] if portable else choices_of_axes(simulator), "The model's code fixes that size."
    for extents in choices:
        try:
            captured = capture(simulator, deployment, extents)
            lowered = lower(simulator, plan, deployment, captured, portable=portable)
            yield from _check(simulator, plan, lowered, extents)
            break
        except Inexpressible as error:
            if extents is choices[-1]:
                raise
            reason = f"With free sizes: {error}"
    if portable:
        return Checked(lowered, extents, npu.caveats(plan, deployment))
    sizes = [*fixed_sizes(lowered, choices[0], reason), *bounded_sizes(simulator, captured, lowered, extents)]
    return Checked(lowered, extents, sizes)


def _check(simulator: Simulator, plan: Plan, lowered: Lowered, extents: Sequence[Extent]) -> Job[None]:
    graph = OpByOp(lowered, optimized=False)
    fed = [(each, feed) for each in probes(simulator, extents) if (feed := feed_for(lowered, each.batch)) is not None]
    checked = 0
    for probe, feed in fed:
        try:
            expected = simulate(simulator, plan, lowered, probe.batch)
        except ModelFailed:  # a size that the model does not take either
            continue
        where = next(_disagreements(plan, expected, graph.run(feed, expected)), None)
        if where and not probe.leaves_path(simulator):
            raise Inexpressible(
                f"In ONNX Runtime, {where} differs from the simulation on {probe.batch.describe()}, given the same "
                "inputs. compare_per_layer(deployed=True) shows every op; rewrite this one, or set it to fp32 if its "
                "quantizer is the cause."
            )
        checked += 1
        yield Progress(checked, len(fed))
    if not checked:
        raise Inexpressible("The quantized model runs on none of the batches, so an ONNX file cannot be checked.")


def _disagreements(plan: Plan, expected: Simulated, found: Simulated) -> Iterator[str]:
    sites = {site.port: site for site in plan.layout.sites}
    ops = {op.result: op for op in plan.layout.ops}
    for port, x in expected.tensors.items():
        site = sites.get(port)
        # Indices are fed but not compared: quantization makes ties, which either side may break its own way.
        if x.is_floating_point() and not _agree(x, found.tensors[port], plan.quantizer(site) if site else None):
            yield f"the {site.stub} of {site.name}" if site else f"the result of {ops[port].name}"
    for name in dict.fromkeys([*expected.outputs, *found.outputs]):
        is_in_both = name in expected.outputs and name in found.outputs
        if not is_in_both or not _agree(expected.outputs[name], found.outputs[name], None):
            yield f"the output {name!r}"


def _agree(expected: Tensor, found: Tensor, quantizer: Quantizer | None) -> bool:
    if not expected.is_floating_point():
        return difference(expected, found) == 0
    largest = magnitude(expected)
    tolerance = max(_FLOAT_SLACK, 8 * torch.finfo(expected.dtype).eps) * largest + 1e-6
    if isinstance(grid := quantizer, Grid):
        step = float(grid.scale.max()) if grid.dtype.scaled else 0.0
        tolerance += step if grid.dtype.cast is None else torch.finfo(grid.dtype.cast).eps * max(largest, step)
    elif quantizer is not None:  # a dynamic range spans twice the largest value at most
        tolerance += 2 * largest / (quantizer.dtype.qmax - quantizer.dtype.qmin)
    return difference(expected, found) <= tolerance
