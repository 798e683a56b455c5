"""The columns of `compare_per_layer` that come from the real runtime."""

import math
from collections.abc import Sequence

import pandas as pd
from torch import Tensor

from qwidget.errors import warn
from qwidget.export.onnx.agreement import OpByOp, difference, magnitude, simulate
from qwidget.export.onnx.kernels import onnxruntime_kernels
from qwidget.export.onnx.lowered import Inexpressible, Lowered, Style
from qwidget.export.onnx.writing import Draft, choices_of_axes, described, like_their_file
from qwidget.jobs import Job, Progress
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Op
from qwidget.study.study import Study

GRAPH, KERNEL = "same_in_qatbc_qdiff", "same_in_intbc_qdiff"


def fill(study: Study, plan: Plan, table: pd.DataFrame, batches: Sequence[int]) -> Job[pd.DataFrame]:
    """A copy of a per-layer table, with each op's kernel and its largest differences over these batches."""
    yield Progress(0, 1)
    simulator, style = study.simulator, like_their_file(study, Style())
    ops = [plan.layout.op_named[name] for name in table.op_name]
    deployment, choices = described(simulator, plan), choices_of_axes(simulator)
    for extents in choices:
        try:
            lowered = Draft(simulator, plan, deployment, extents, style).lowered
            steps, left_out = yield from _measure(simulator, plan, lowered, ops, batches)
            break
        except Inexpressible:
            if extents is choices[-1]:
                raise
    if left_out:
        more = f" So are {len(left_out) - 1} more." * (len(left_out) > 1)
        warn(f"{left_out[0]} does not fit the ONNX graph, so it is left out.{more}")
    columns = {column: [steps[column].get(op.name, math.nan) for op in ops] for column in (GRAPH, KERNEL)}
    kernels = onnxruntime_kernels(lowered, plan.layout)
    names = [kernels[op].name if op in kernels else None for op in ops]
    return table.assign(**columns, kernel=names)


def _measure(
    simulator: Simulator, plan: Plan, lowered: Lowered, ops: Sequence[Op], batches: Sequence[int]
) -> Job[tuple[dict[str, dict[str, float]], list[str]]]:
    """The largest difference by column and op, and the batches that the graph does not take."""
    runners = {
        GRAPH: OpByOp(lowered, optimized=False),
        KERNEL: OpByOp(lowered, optimized=True, precise=False, inspect=True),
    }
    steps: dict[str, dict[str, float]] = {column: {} for column in runners}
    left_out = []
    for done, index in enumerate(batches):
        batch = simulator.examples[index].batch
        if (feed := lowered.feed(batch)) is None:
            left_out.append(batch.describe())
            continue
        expected = simulate(simulator, plan, lowered, batch)
        for column, runner in runners.items():
            found = runner.run(feed, expected)
            for op in ops if column == GRAPH else runner.integer_kernels(ops):
                if op.result in found.tensors:
                    gap = _steps(plan, op, expected.tensors[op.result], found.tensors[op.result])
                    steps[column][op.name] = max(gap, steps[column].get(op.name, gap))
        yield Progress(done + 1, len(batches))
    return steps, left_out


def _steps(plan: Plan, op: Op, expected: Tensor, found: Tensor) -> float:
    grid = op.grid and plan.grid(plan.layout.by_id[op.grid])
    if grid and grid.dtype.is_integer:
        steps = difference(expected, found, grid)
        return round(steps, 1 if grid.dtype.bits > 8 else 3)  # the rest is float32's own rounding
    if not grid and not any(map(plan.quantizer, plan.layout.sites_of[op])):
        return math.nan
    gap = difference(expected, found)
    return round(gap / max(magnitude(expected) / 127.5, 1e-37), 3)  # no even steps: those that int8 would have
