"""Which of the model's tests of a size decide what it computes. The file holds one branch, and refuses the other."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qwidget.export.onnx.axes import Axis, Extent, Probe, accepts, resized_probe
from qwidget.export.onnx.conditions import Condition, size_in
from qwidget.export.onnx.lowered import Inexpressible, Lowered
from qwidget.model.batches import Batch
from qwidget.simulation.running.simulator import Simulator

_SIZES = np.unique([*range(1, 4097), *(1 << power for power in range(32))]).astype(float)
_LONGEST_TRIAL = 2049


def deciding(
    simulator: Simulator,
    lowered: Lowered,
    conditions: Sequence[Condition],
    extents: Sequence[Extent],
    agrees: Callable[[Probe], bool],
) -> tuple[Condition, ...]:
    """Less those that only validate the input, or choose between two ways to the same result."""
    first = simulator.examples[0].batch
    free = {
        (given, axis)
        for given, name in lowered.inputs.items()
        for value in lowered.model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if value.name == name and not dim.dim_value
    }
    verdicts: dict[tuple[Extent, int], bool] = {}

    def decides(extent: Extent, size: int) -> bool:
        if (extent, size) not in verdicts:
            if size <= max(4 * extent.size, 32):
                verdicts[extent, size] = not agrees(resized_probe(first, extent, size))
            else:  # too costly to compare, or even to try
                verdicts[extent, size] = extent.is_batch or size > _LONGEST_TRIAL or accepts(simulator, extent, size)
        return verdicts[extent, size]

    found = []
    for condition in conditions:
        if all(name in lowered.inputs for name, _ in condition.axes) and any(
            decides(*each) for each in _nearest_failures(condition, first, extents, free)
        ):
            if not condition.holds(first):  # the exporter saw a size of 2 in place of its 1
                raise Inexpressible("The model's code takes another path where an axis has the size 1.")
            found.append(condition)
    return tuple(found)


def _nearest_failures(
    condition: Condition, first: Batch, extents: Sequence[Extent], free: set[Axis]
) -> Iterator[tuple[Extent, int]]:
    """For each extent, the nearest sizes below and above its own at which the condition fails."""
    for whole in extents:
        involved = [axis for axis in whole.axes if axis in condition.axes & free]
        # Axes that agree in every batch may still part, as the lengths of a question and of its answer do.
        parts = [whole._replace(axes=(axis,)) for axis in involved if len(involved) > 1]
        for extent in [whole, *parts] if involved else ():
            holds = condition.under(lambda axis, axes=extent.axes: _SIZES if axis in axes else size_in(first, axis))  # type: ignore[misc]
            failing = _SIZES[~holds]
            nearest = (*failing[failing <= extent.size][-1:], *failing[failing > extent.size][:1])
            yield from ((extent, int(size)) for size in nearest)
