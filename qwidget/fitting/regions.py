"""Where a layer's input channels can be rescaled for free: what makes them, and all that lies in between."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.fitting.layers import MatrixLayer, Unfit, check_own, matrix_layer
from qwidget.ops import kinds
from qwidget.ops.calls import Call
from qwidget.ops.kinds import Kind
from qwidget.sites.layout import Layout, Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Port, Tape, tensors_in
from qwidget.trees import Hole


class Channels(NamedTuple):
    """For each index along `axis`, counted from the end, the channel of the producer that the values come from."""

    axis: int
    origins: Tensor

    @property
    def broadcast(self) -> Tensor:
        return self.origins.view(-1, *[1] * (-1 - self.axis))


@dataclass
class Region:
    """A channel c is divided by s[c] where it is made, and the weights that read it are multiplied by s[c]."""

    producer: str  # the key of its call
    count: int
    divided: dict[Port, Tensor] = field(default_factory=dict)  # the channel of each value, broadcastable
    readers: dict[MatrixLayer, Tensor] = field(default_factory=dict)  # the channel of each input


class Regions:
    """Found when first asked for. Each is checked on every path that a batch took."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self._graph, self._layout = graph, layout
        self._weights = {site.port.key: site for site in layout.sites if site.is_weight}
        self._folded = {site.folds: site for site in self._weights.values() if site.folds}
        self._regions: dict[str, Region | Unfit] = {}

    def of(self, site: Site) -> Region:
        region = self._first_for(site)
        for other in region.readers:
            if self._first_for(other.site) is not region:
                raise Unfit(f"{other.site.name} reads the same tensor, and is rescaled through another layer")
        return region

    def _first_for(self, site: Site) -> Region:
        layer = matrix_layer(self._graph, self._layout, site)
        tape, node = self._graph.find(site.port.key)
        found = [self._from(each) for each in self._sources(tape, node.inputs[layer.input])]
        for region in found:
            if isinstance(region, Region) and any(reader.site is site for reader in region.readers):
                return region
        reasons = [str(each) for each in found if isinstance(each, Unfit)]
        raise Unfit(reasons[-1] if reasons else "its input comes from no norm, conv or linear layer")

    def _sources(self, tape: Tape, slot: int) -> Iterator[Node | Unfit]:
        """What might take the factor, nearest first. A product has a way up on either side."""
        if slot not in tape.producer:
            yield Unfit("it reads what the model kept from an earlier call, which no layer of this one makes")
            return
        node = tape.nodes[tape.producer[slot]]
        op_type = node.call.op_type
        operands = [each for each in tape.data_inputs(node) if each in tape.activations]
        if op_type in kinds.NORMS | kinds.GEMMS or _gain_position(tape, node) is not None:
            yield node
        elif node.kind is Kind.INPUT:
            yield Unfit(f"it reads {self._name(node)}, which no layer makes")
        elif not _may_pass(node):
            yield Unfit(f"{self._name(node)} is in the way, and does not commute with a factor")
        else:
            for each in operands if op_type == kinds.MUL else operands[:1]:
                yield from self._sources(tape, each)

    def _from(self, source: Node | Unfit) -> Region | Unfit:
        if isinstance(source, Unfit):
            return source
        key = source.call.key
        if key not in self._regions:
            try:
                first, *others = (self._spread(*each) for each in self._graph.appearances(key))
                if any(other.divided.keys() != first.divided.keys() for other in others):
                    raise Unfit(f"what reads {self._name(source)} differs from batch to batch")
                for reader in first.readers:
                    if any(key not in tape.index for tape, _ in self._graph.appearances(reader.site.port.key)):
                        raise Unfit(f"what {reader.site.name} reads differs from batch to batch")
                self._regions[key] = first
            except Unfit as unfit:
                self._regions[key] = unfit.with_traceback(None)
        return self._regions[key]

    def _spread(self, tape: Tape, producer: Node) -> Region:
        region, channels = self._at_producer(tape, producer)
        carried = {producer.outputs[0]: channels}
        region.divided[Port(producer.call.key)] = channels.broadcast
        pending = set(tape.readers[producer.outputs[0]])
        while pending:
            pending.remove(position := min(pending))
            if position < 0:
                raise Unfit(f"the model returns what {self._name(producer)} makes")
            node = tape.nodes[position]
            reached = {at: carried[slot] for at, slot in enumerate(tape.data_inputs(node)) if slot in carried}
            if not reached or node.kind is Kind.FILL:
                continue
            (at, channels), key = next(iter(reached.items())), node.call.key
            region.divided[Port(key, at, False)] = channels.broadcast
            if len(reached) == 1 and key in self._weights:
                region.readers[self._reader(tape, node, at, channels)] = channels.origins
                continue
            results = _carry(tape, node, at, channels, region.count) if len(reached) == 1 else None
            if results is None:
                raise Unfit(f"{self._name(node)} reads the same tensor, and does not commute with a factor")
            for number, (slot, result) in enumerate(zip(node.outputs, results, strict=True)):
                carried[slot], region.divided[Port(key, number)] = result, result.broadcast
                pending.update(tape.readers[slot])
        return region

    def _reader(self, tape: Tape, node: Node, at: int, channels: Channels) -> MatrixLayer:
        site = self._weights[node.call.key]
        try:
            layer = matrix_layer(self._graph, self._layout, site)
            if (at, channels.axis) != (layer.input, layer.geometry.channel_axis):
                raise Unfit("it sums over another axis than the channels")
            check_own(tape, node.inputs[site.port.position], "its weight")
        except Unfit as unfit:
            raise Unfit(f"{site.name} reads that tensor, and {unfit}") from None
        return layer

    def _at_producer(self, tape: Tape, node: Node) -> tuple[Region, Channels]:
        """A region that holds the producer's own tensors so far, and the channels of its result."""
        key, rank = node.call.key, len(tape.values[node.outputs[0]].shape)
        site = self._folded.get(key) or self._weights.get(key)
        if site is not None:
            axis, own = self._layer_tensors(tape, site)
        elif (position := _gain_position(tape, node)) is not None:
            shape = tape.values[node.inputs[position]].shape
            axis, own = (
                shape.index(max(shape)) - len(shape),
                {Port(key, position, False): len(shape) - 1 - shape.index(max(shape))},
            )
            check_own(tape, node.inputs[position], f"the gain of {self._name(node)}")
        else:
            positions = kinds.gain_and_shift(node.call)
            if not positions or len(tape.values[node.inputs[positions[0]]].shape) != 1:
                raise Unfit(f"{self._name(node)} makes its input, and has no gain or weight to take the factor")
            for each in positions:
                check_own(tape, node.inputs[each], f"the gain or shift of {self._name(node)}")
            axis = 1 - rank if node.call.op_type in kinds.CHANNELS_FIRST else -1
            own = {Port(key, each, False): 0 for each in positions}
        count = tape.values[node.outputs[0]].shape[axis]
        origins = torch.arange(count)
        divided = {port: origins.view(-1, *[1] * trailing) for port, trailing in own.items()}
        return Region(key, count, divided), Channels(axis, origins)

    def _layer_tensors(self, tape: Tape, site: Site) -> tuple[int, dict[Port, int]]:
        """The channel axis of a layer's result; and its weight and bias, each with the axes after its channels."""
        node = tape.nodes[tape.index[site.port.key]]
        try:
            layer = matrix_layer(self._graph, self._layout, site)
            check_own(tape, node.inputs[site.port.position], "its weight")
            position = kinds.bias_position(node.call.op_type)
            if position is not None and position < len(node.inputs):
                check_own(tape, node.inputs[position], "its bias")
                if tape.values[node.inputs[position]].shape != (site.shape[site.axis or 0],):
                    raise Unfit("its bias is not one value for each output")
        except Unfit as unfit:
            raise Unfit(f"{site.name} makes its input, and {unfit}") from None
        own = {site.port: len(site.shape) - 1 - (site.axis or 0)}
        if position is not None:
            own[Port(site.port.key, position, False)] = 0
        return layer.geometry.channel_axis, own

    def _name(self, node: Node) -> str:
        if node.kind is Kind.MARKER:
            return "one of the model's own quantizers"
        name = self._graph.names.get(node.call.key)
        return f"{node.call.op_type} {name}" if name and name[0].isdigit() else name or node.call.op_type


def _gain_position(tape: Tape, node: Node) -> int | None:
    """The operand of a product that is a stored value for each channel, as in a norm that is written out."""
    if node.call.op_type != kinds.MUL or len(node.inputs) != 2 or node.call.writes is not None:
        return None
    for position, slot in enumerate(node.inputs):
        if slot in tape.constants and sum(size > 1 for size in tape.values[slot].shape) == 1:
            return position
    return None


def _may_pass(node: Node) -> bool:
    if node.call.op_type == kinds.DIV and not _divides_first_operand(node.call):
        return False
    return node.kind is Kind.MOVE or node.call.op_type in kinds.HOMOGENEOUS | kinds.AVERAGES


def _divides_first_operand(call: Call) -> bool:
    """In `1 / x` the first tensor is the divisor."""
    dividend = call.argument(0, "input")
    return isinstance(dividend, Hole) and dividend.index == 0 and not kinds.is_reflected(call.func)


def _carry(tape: Tape, node: Node, at: int, channels: Channels, count: int) -> list[Channels] | None:
    """The channels of a call's results; None unless a factor on this operand comes out as a factor on them."""
    op_type = node.call.op_type
    if not _may_pass(node) or not all(map(tape.is_float, node.outputs)) or (at and op_type != kinds.MUL):
        return None
    if op_type in kinds.HOMOGENEOUS:
        is_kept = tape.values[node.outputs[0]].shape[channels.axis] == len(channels.origins)
        return [channels] if is_kept and "rounding_mode" not in node.call.kwargs else None
    if len(tape.data_inputs(node)) > 1:
        return None
    # A move or an average can put the channels anywhere, or mix them. Running it on marked values tells.
    operands = [torch.empty(tape.values[slot].shape, dtype=torch.float64, device="cpu") for slot in node.inputs]
    x = operands[0].uniform_(1, 2, generator=torch.Generator().manual_seed(0))
    marks = 1 + channels.broadcast.double() / count
    plain, marked = (tensors_in(node.call.run([each, *operands[1:]])) for each in (x.clone(), x * marks))
    found = [_read_marks((after / before - 1) * count) for before, after in zip(plain, marked, strict=True)]
    return None if None in found else [each for each in found if each]


def _read_marks(origins: Tensor) -> Channels | None:
    """Padding is NaN: zero is zero under any factor."""
    whole = origins.round()
    if not origins.numel() or ((origins - whole).abs() > 1e-6).any():
        return None
    for axis in sorted(range(-origins.dim(), 0), key=lambda each: -origins.shape[each]):
        lines = whole.movedim(axis, 0).reshape(origins.shape[axis], -1)
        highest = lines.nan_to_num(0).amax(1)
        if ((lines == highest[:, None]) | lines.isnan()).all():
            return Channels(axis, highest.long())
    return None
