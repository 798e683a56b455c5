"""A layer of the float model beside the checkpoint's, and how the two weights differ by row and by column."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.blocks import to_rows
from qwidget.numerics.stored import Stored
from qwidget.ops import kinds
from qwidget.sites.given.checkpoints import experts
from qwidget.sites.given.checkpoints.layers import Layer
from qwidget.sites.given.checkpoints.pairing import Pairing
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.replay import replay
from qwidget.tape.tape import Node, Tape

_CHUNK = 1 << 18


class Estimate(NamedTuple):
    """A factor for each row or column, as logarithms. One that cannot be told is 0, with an infinite variance."""

    log: Tensor
    variance: Tensor


class Comparison(NamedTuple):
    rows: Estimate
    columns: Estimate  # on top of those that were known
    likeness: float  # the cosine of the two matrices, under the better of those two sets of factors


@dataclass(frozen=True, eq=False)
class LayerPair:
    site: Site
    tape: Tape
    node: Node
    names: tuple[str, ...]  # theirs for its weight, if they quantize the layer; an expert may be two layers to them
    layer: Layer
    stored: Stored | None  # their weight, arranged for `site`
    floats: Tensor | None  # their weight, if they keep it in float and have changed it

    @classmethod
    def of(cls, graph: Graph, site: Site, pairing: Pairing) -> "LayerPair":
        tape, node = graph.find(site.port.key)
        slot = node.inputs[site.port.position]
        if parts := pairing.parts_of(site.op.module):
            return cls._of_expert(site, tape, node, parts, pairing)
        sources = {
            each: (pairing.name_of(held, site.op.module), held.frozen)
            for each, held in tape.constants.items()
            if held.name in tape.parameters.get(slot, ())
        }
        name = next((name for name, _ in sources.values() if name in pairing.layers), None)
        names, layer = ((), Layer(None)) if name is None else ((name,), pairing.layers[name])
        if layer.weight is None:
            changed = {each: x for each, pair in sources.items() if (x := pairing.changed(*pair)) is not None}
            return cls(
                site, tape, node, names, layer, None, replay(tape, changed, want=[slot])[slot] if changed else None
            )
        is_whole = len(sources) == 1 and site.tie == tape.constants[next(iter(sources))].name
        if not is_whole or site.axis is None or layer.weight.shape != (site.shape[site.axis], site.width):
            raise QwidgetError(
                f"{site.name} does not use its quantized weight as one matrix, so it has no site for it."
            )
        axes = site.block_axes if layer.weight.stored.axes else (site.axis, *site.block_axes)
        return cls(
            site, tape, node, names, layer, replace(layer.weight.stored, axes=axes).to(tape.values[slot].device), None
        )

    @classmethod
    def _of_expert(
        cls, site: Site, tape: Tape, node: Node, parts: list[tuple[str, Tensor]], pairing: Pairing
    ) -> "LayerPair":
        names = tuple(name for name, _ in parts if name in pairing.layers)
        with pairing.contents.reading(site.name):
            layer = experts.joined([pairing.layers.get(name, Layer(None)) for name, _ in parts])
        if layer.weight is not None:
            return cls(site, tape, node, names, layer, layer.weight.stored.to(parts[0][1].device), None)
        changed = [pairing.changed(*part) for part in parts]
        rows = [ours if theirs is None else theirs for (_, ours), theirs in zip(parts, changed, strict=True)]
        floats = torch.cat(rows) if any(each is not None for each in changed) else None
        return cls(site, tape, node, names, layer, None, floats)

    @property
    def is_linear(self) -> bool:
        """Only such a layer can take factors, which then run along the last axis of its input and its result."""
        on_the_right = kinds.factors(self.node.call.op_type, len(self.node.inputs))[1:] == (self.site.port.position,)
        return self.node.call.op_type in kinds.LINEAR_LAYERS and len(self.site.shape) == 2 and on_the_right

    @property
    def input_position(self) -> int:
        return kinds.factors(self.node.call.op_type, len(self.node.inputs))[0]

    @property
    def bias_slot(self) -> int | None:
        position = kinds.bias_position(self.node.call.op_type)
        slot = self.node.inputs[position] if position is not None and position < len(self.node.inputs) else None
        return slot if slot in self.tape.constants else None

    @property
    def differs(self) -> bool:
        return self.stored is not None or self.floats is not None

    def ours(self) -> Tensor:
        """With a row for each output, like `theirs`."""
        return to_rows(self._weight(), self.site.block_axes)

    def theirs(self) -> Tensor:
        weight = self._weight() if self.floats is None else self.floats
        return to_rows(weight if self.stored is None else self.stored(weight), self.site.block_axes)

    def _weight(self) -> Tensor:
        slot = self.node.inputs[self.site.port.position]
        return replay(self.tape, {}, want=[slot])[slot]


def compare(ours: Tensor, theirs: Tensor, columns: Tensor | None = None) -> Comparison:
    """Least squares for each row alone and for each column alone, once ours is multiplied by `columns`."""
    by_row, by_column = [], torch.zeros(3, ours.shape[1], dtype=torch.float32, device=ours.device)
    step = max(_CHUNK // max(ours.shape[1], 1), 1)
    for x, y in zip(ours.split(step), theirs.split(step), strict=True):
        x, y = (x.float() if columns is None else x * columns).nan_to_num(0, 0, 0), y.float().nan_to_num(0, 0, 0)
        products = x * x, x * y, y * y
        by_row.append(torch.stack([each.sum(1) for each in products]))
        by_column += torch.stack([each.sum(0) for each in products])
    rows, row_likeness = _estimate(torch.cat(by_row, 1), ours.shape[1])
    found, column_likeness = _estimate(by_column, len(ours))
    return Comparison(rows, found, max(row_likeness, column_likeness))


def _estimate(sums: Tensor, count: int) -> tuple[Estimate, float]:
    xx, xy, yy = sums.cpu().double()
    explained = (xy.clamp_min(0).square() / xx).nan_to_num(0, 0, 0)
    is_known = explained > yy / 4
    variance = ((yy - explained) / explained / count).clamp_min(1e-14)
    estimate = Estimate(torch.where(is_known, (xy / xx).log(), 0), torch.where(is_known, variance, torch.inf))
    return estimate, float((explained.sum() / yy.sum()).sqrt().nan_to_num(float(not xx.any())))
