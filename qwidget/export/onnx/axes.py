"""Which axes of the inputs may take any size, and batches of other sizes to prove it on."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from qwidget.model.batches import Batch, sample_axis
from qwidget.model.environment import drawing_from, measuring
from qwidget.model.turns import turn
from qwidget.ops import kinds
from qwidget.simulation.running.simulator import Simulator
from qwidget.tape.tape import Tape
from qwidget.tape.tracing.tracer import ModelFailed, trace

Axis = tuple[str, int]  # an input's name, and one of its dimensions


class Extent(NamedTuple):
    """Axes that have the same size as each other in every batch."""

    axes: tuple[Axis, ...]
    size: int  # in the first batch
    is_batch: bool
    varies: bool  # from batch to batch

    @property
    def is_needed(self) -> bool:
        """Whether users count on it being free. Any other extent is a guess at a sequence length."""
        return self.is_batch or self.varies


class Probe(NamedTuple):
    """A batch to check a graph on."""

    batch: Batch
    tiled: Batch | None = None  # for a part of the first batch: that part, repeated to the first batch's size

    def leaves_path(self, simulator: Simulator) -> bool:
        """Whether its values, not its size, take the model another way, as a sample without padding may."""
        tape = None if self.tiled is None else _tape(simulator, self.tiled)
        return tape is not None and not tape.same_path(simulator.examples.tape(0))


def free_extents(simulator: Simulator) -> list[Extent]:
    """The extents that vary in the data, and the batch and sequence axes at which the model takes another size."""
    first = simulator.examples[0].batch
    tapes = [simulator.examples.tape(index) for index in range(len(simulator.examples))]
    reads_sequences = any(
        op.op_type in {*kinds.RECURRENT, kinds.ATTENTION, *kinds.SOFTMAXES} for op in simulator.layout.ops
    )
    groups: dict[tuple[int, ...], list[Axis]] = {}
    samples: set[Axis] = set()
    for name, index in first.inputs.items():
        tensor = first.tensors[index]
        shapes = [tape.values[tape.inputs[name]].shape for tape in tapes if name in tape.inputs]
        is_sequence = (tensor.dim() > 1 and not tensor.is_floating_point()) or (reads_sequences and tensor.dim() == 3)
        for axis in range(tensor.dim()):
            sizes = tuple(shape[axis] for shape in shapes if len(shape) == tensor.dim())
            if axis == sample_axis(tuple(tensor.shape), first.size):
                samples.add((name, axis))
            if (name, axis) in samples or len(set(sizes)) > 1 or (is_sequence and axis < 2):
                groups.setdefault(sizes, []).append((name, axis))
    found = []
    for sizes, axes in groups.items():
        is_batch, varies = not samples.isdisjoint(axes), len(set(sizes)) > 1
        extent = Extent(tuple(axes), sizes[0], is_batch, varies)
        if is_batch and not varies and not accepts(simulator, extent):  # another axis has its size by chance
            extent = extent._replace(axes=tuple(axis for axis in axes if axis in samples))
        if varies or accepts(simulator, extent):
            found.append(extent)
    return found


def specimen(batch: Batch, extents: Sequence[Extent]) -> Batch:
    """The batch to export with. The exporter takes a size of 1 for a constant."""
    for extent in extents:
        if extent.size == 1:
            batch = _resized(batch, extent, 2)
    return batch


def probes(simulator: Simulator, extents: Sequence[Extent]) -> Iterator[Probe]:
    """The first two batches, some with other shapes, one for each other path, and resized ones."""
    examples = simulator.examples
    first = examples[0].batch
    yield Probe(first)
    seen = [examples.tape(0)]
    for index in range(1, len(examples)):
        tape = examples.tape(index)
        is_new = all(tape is not other for other in seen)
        if index == 1 or (is_new and (len(seen) < 4 or not any(map(tape.same_path, seen)))):
            seen.append(tape)
            yield Probe(examples[index].batch)
    for extent in extents:
        sizes = [_other_size(extent), 1] if extent.is_batch and extent.size > 1 else [_other_size(extent)]
        yield from (resized_probe(first, extent, size) for size in sizes)


def resized_probe(first: Batch, extent: Extent, size: int) -> Probe:
    part = _resized(first, extent, size)
    return Probe(part, _resized(part, extent._replace(size=size), extent.size))


def _other_size(extent: Extent) -> int:
    """A shorter sequence, since a longer one may outrun the position embeddings; never the specimen's size."""
    return extent.size - 1 if extent.size > 2 else 3


def accepts(simulator: Simulator, extent: Extent, size: int | None = None) -> bool:
    """Whether the model runs at this size of the extent, or at some other than the first batch's."""
    batch = _resized(simulator.examples[0].batch, extent, size or _other_size(extent))
    return _tape(simulator, batch) is not None


def _tape(simulator: Simulator, batch: Batch) -> Tape | None:
    device = simulator.float_model.device
    try:
        with turn(), measuring(device), drawing_from(None, device):
            return trace(simulator.float_model, batch).tape
    except ModelFailed:
        return None


def _resized(batch: Batch, extent: Extent, size: int) -> Batch:
    tensors = list(batch.tensors)
    for name, axis in extent.axes if extent.size else ():
        tensor = tensors[batch.inputs[name]]
        tensors[batch.inputs[name]] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % extent.size)
    samples = size if extent.is_batch else batch.size
    return dataclasses.replace(batch, label=f"{batch.label}, resized", tensors=tensors, size=samples)
