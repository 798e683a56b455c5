"""What the user has to know about a file that passed the check, each as a sentence."""

import math
from collections.abc import Iterator, Sequence

from qwidget.export.onnx.axes import Extent, accepts
from qwidget.export.onnx.capture import Capture, Inexpressible
from qwidget.export.onnx.lowering import Lowered
from qwidget.export.onnx.runtime import FLOAT_PRODUCTS, PRECISE, RuntimeSession, feed_for
from qwidget.jobs import Job, Progress
from qwidget.numerics import metrics
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator

_LOSS_DB = 3.0
_DRIFT_DB = 6.0  # a few values that round the other way can move the error of a small output by less
_AMPLE_DB = 50.0
_LONGEST_TRIAL = 2049
_AS_WRITTEN = "graph_optimization_level=ORT_DISABLE_ALL"


def fixed_sizes(lowered: Lowered, wanted: Sequence[Extent], reason: str) -> Iterator[str]:
    """If the batch, or an axis that varies in the data, is not free."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in lowered.model.graph.input}
    needed = [axis for extent in wanted if extent.is_needed for axis in extent.axes if axis[0] in lowered.inputs]
    fixed = any(shapes[lowered.inputs[name]][axis].HasField("dim_value") for name, axis in needed)
    if fixed or (any(shapes.values()) and not any(extent.is_batch for extent in wanted)):
        listed = ", ".join(
            f"{name} {tuple(dim.dim_param or dim.dim_value for dim in dims)}" for name, dims in shapes.items()
        )
        yield f"the ONNX file takes only these shapes: {listed}. {reason}"


def bounded_sizes(simulator: Simulator, captured: Capture, lowered: Lowered, free: Sequence[Extent]) -> Iterator[str]:
    """If the model's code branches on a free size. The file would take any size, and compute the wrong branch."""

    def may_take(extent: Extent, size: float) -> bool:
        """A size that the model refuses, as beyond its position embeddings, needs no warning."""
        is_costly = size > (extent.size if extent.is_batch else _LONGEST_TRIAL)
        return is_costly or accepts(simulator, extent, int(size))

    for extent in free:
        for name, axis in (each for each in extent.axes if each in captured.bounds and each[0] in lowered.inputs):
            low, high = captured.bounds[name, axis]
            # The exporter assumes a size of 2 or more of its own accord.
            ends = [f"at least {low:.0f}"] * (2 < low < high and may_take(extent, low - 1))
            ends += [f"at most {high:.0f}"] * (low < high < math.inf and may_take(extent, high + 1))
            if ends:
                yield (
                    f"the model's code branches on the size of axis {axis} of {lowered.inputs[name]}, so the ONNX "
                    f"file holds only where that is {' and '.join(ends)}."
                )
                break


def optimizer_losses(simulator: Simulator, plan: Plan, lowered: Lowered) -> Job[list[str]]:
    """The graph is right as written, but ONNX Runtime rewrites it before it runs."""
    example = simulator.examples[0]
    feed = feed_for(lowered, example.batch)
    if feed is None:
        return []

    def sqnr(**options: bool) -> dict[str, float]:
        found = RuntimeSession(lowered.model, **options).run(feed)
        return {
            name: metrics.SQNR.of(metrics.compare(example.outputs[name].cpu().squeeze(), found[name].squeeze()))
            for name in plan.layout.main_outputs
            if name in found
        }

    written = sqnr(optimized=False)
    yield Progress(1, 4)
    try:
        precise = sqnr(optimized=True)
        yield Progress(2, 4)
        default = sqnr(optimized=True, precise=False)
        yield Progress(3, 4)
        unrounded = sqnr(optimized=True, float_products=True) if _loser(written, precise, _LOSS_DB) else precise
    except Inexpressible as error:
        return [
            f"ONNX Runtime's optimizer fails on this file, so run it with {_AS_WRITTEN}. It says: {error.__cause__}"
        ]
    caveats = []

    def report(output: str, poor: dict[str, float], good: dict[str, float], why: str, cure: str) -> None:
        caveats.append(
            f"on this CPU, ONNX Runtime gives output {output} an SQNR of {poor[output]:.1f} dB on the first batch, "
            f"as {why}. It is {good[output]:.1f} dB with {cure}."
        )

    if output := _loser(precise, default, _LOSS_DB):
        report(output, default, precise, "its 8-bit products saturate", _entry(PRECISE))
    if output := _loser(unrounded, precise, _LOSS_DB):
        report(output, precise, unrounded, "it rounds float activations to 8 bits", _entry(FLOAT_PRODUCTS))
    if output := _loser(written, unrounded, _DRIFT_DB):
        why = "it rewrites the graph (compare_per_layer(deployed=True) shows each kernel)"
        report(output, unrounded, written, why, _AS_WRITTEN)
    return caveats


def _loser(before: dict[str, float], after: dict[str, float], decibels: float) -> str | None:
    """The poorest of the outputs that lose this much, and have none to spare."""
    losers = [name for name in before if after[name] < min(before[name] - decibels, _AMPLE_DB)]
    return min(losers, key=after.__getitem__, default=None)


def _entry(option: str) -> str:
    return f"SessionOptions.add_session_config_entry({option!r}, '1')"
