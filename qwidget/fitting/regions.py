"""Where a layer's input channels can be rescaled for free: what makes them, and all that lies in between."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qwidget.fitting.channels import Carrier, along, passing_operands
from qwidget.fitting.layers import MatrixLayer, Unfit, check_own, check_weight, matrix_layer
from qwidget.fitting.producers import Own, gain_position, layer_producer, norm_producer, shift_position
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.layout import Layout, Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Node, Port, Tape


@dataclass
class Region:
    """A channel c is divided by s[c] where it is made, and the weights that read it are multiplied by s[c].

    A channel that reaches anything else is pinned: it keeps a factor of 1. So the values of a joint query, key and
    value projection can be rescaled, though its queries and keys cannot.
    """

    own: list[Own]  # the producer's stored tensors
    is_pinned: Tensor
    divided: dict[Port, Tensor] = field(default_factory=dict)  # the origins of each tensor
    readers: dict[MatrixLayer, Tensor] = field(default_factory=dict)  # the channel of each input
    reasons: list[tuple[Tensor, str]] = field(default_factory=list)  # why these channels are pinned
    refused: dict[Site, str] = field(default_factory=dict)  # the layers that read pinned channels

    def pin(self, origins: Tensor, reason: str) -> None:
        self.is_pinned[origins] = True
        self.reasons.append((origins, reason))

    def drop_pinned(self) -> None:
        """A layer takes a factor for all of its inputs or for none, so one pinned input pins the others."""
        while layer := next((each for each, inputs in self.readers.items() if self.is_pinned[inputs].any()), None):
            inputs = self.readers.pop(layer)
            self.refused[layer.site] = next(why for pinned, why in self.reasons if torch.isin(inputs, pinned).any())
            self.pin(inputs, self.refused[layer.site])
        self.divided = {port: origins for port, origins in self.divided.items() if not self.is_pinned[origins].all()}


class Regions:
    """Found when first asked for. Each is checked on every path that a batch took."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self._graph, self._layout, self._carrier = graph, layout, Carrier()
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
        regions = [each for each in found if isinstance(each, Region)]
        # Stored recipes were made before channels could be pinned, and must find the region that they found then.
        for region in sorted(regions, key=lambda each: bool(each.reasons)):
            if any(reader.site is site for reader in region.readers):
                return region
        reasons = [
            str(each) if isinstance(each, Unfit) else each.refused.get(site, each.reasons[0][1])
            for each in found
            if isinstance(each, Unfit) or each.reasons
        ]
        raise Unfit(reasons[-1] if reasons else "its input comes from no norm, conv or linear layer")

    def _sources(self, tape: Tape, slot: int) -> Iterator[Node | Unfit]:
        """What might take the factor, nearest first, but a computed gain last. A product has a way up on each side."""
        if slot not in tape.producer:
            yield Unfit("it reads what the model kept from an earlier call, which no layer of this one makes")
            return
        node = tape.nodes[tape.producer[slot]]
        op_type, gain, passing = node.call.op_type, gain_position(tape, node), passing_operands(tape, node)
        is_layer = op_type in kinds.GEMMS and (node.call.key in self._weights or not passing)
        if is_layer or op_type in kinds.NORMS or (gain is not None and node.inputs[gain] in tape.constants):
            yield node
        elif node.kind is Kind.INPUT:
            yield Unfit(f"it reads {self._name(node)}, which no layer makes")
        elif (shift := shift_position(tape, node)) is not None:
            yield from self._sources(tape, node.inputs[1 - shift])
        elif not passing:
            yield Unfit(f"{self._name(node)} is in the way, and does not commute with a factor")
        else:
            for each in (node.inputs[at] for at in passing if node.inputs[at] in tape.activations):
                yield from self._sources(tape, each)
            if gain is not None:
                yield node

    def _from(self, source: Node | Unfit) -> Region | Unfit:
        if isinstance(source, Unfit):
            return source
        key = source.call.key
        if key not in self._regions:
            try:
                first, *others = (self._spread(*each) for each in self._graph.appearances(key))
                if not all(_is_same(first, other) for other in others):
                    raise Unfit(f"what reads {self._name(source)} differs from batch to batch")
                for reader in first.readers:
                    if any(key not in tape.index for tape, _ in self._graph.appearances(reader.site.port.key)):
                        raise Unfit(f"what {reader.site.name} reads differs from batch to batch")
                self._regions[key] = first
            except Unfit as unfit:
                self._regions[key] = unfit.with_traceback(None)
        return self._regions[key]

    def _spread(self, tape: Tape, producer: Node) -> Region:
        region = self._at_producer(tape, producer)
        carried = {producer.outputs[0]: region.divided[Port(producer.call.key)]}
        pending = set(tape.readers[producer.outputs[0]]) - {-1}
        cached: set[int] = set()  # what has joined a cache, and so comes back to the same place on the same scale
        while pending and not region.is_pinned.all():
            pending.remove(position := min(pending))
            node = tape.nodes[position]
            if node.call.op_type in kinds.CONCATENATIONS or not cached.isdisjoint(node.inputs):
                cached.update(node.outputs)
            for slot, origins in self._pass(region, tape, node, carried).items():
                carried[slot] = origins
                pending.update(reader for reader in tape.readers[slot] if reader >= 0)
        for name, slot in tape.outputs.items():
            if slot in carried and (slot not in cached or name in self._layout.main_outputs):
                region.pin(carried[slot], f"the model returns what {self._name(producer)} makes")
        region.drop_pinned()
        return region

    def _pass(self, region: Region, tape: Tape, node: Node, carried: dict[int, Tensor]) -> dict[int, Tensor]:
        """Add a call to the region. It gives the origins of the call's results, where a factor comes through."""
        key = node.call.key
        found: dict[int, Tensor] = {}
        for at, slot in reversed(list(enumerate(tape.data_inputs(node)))):
            if slot not in carried or node.kind is Kind.FILL or region.is_pinned[carried[slot]].all():
                continue
            origins = region.divided[Port(key, at, False)] = carried[slot]
            try:
                if key in self._weights:
                    region.readers[self._reader(tape, node, at, origins)] = origins.flatten()
                elif shift_position(tape, node) == 1 - at and _has_channels(tape, node.inputs[1 - at], origins):
                    check_own(tape, node.inputs[1 - at], f"the constant of {self._name(node)}")
                    found = {node.outputs[0]: origins}
                    region.divided |= {Port(key, 1 - at, False): origins, Port(key): origins}
                elif not found and (results := self._carrier.carry(tape, node, at, origins)):
                    found = dict(zip(node.outputs, results, strict=True))
                    region.divided |= {Port(key, number): result for number, result in enumerate(results)}
                else:
                    raise Unfit(f"{self._name(node)} reads the same tensor, and does not commute with a factor")
            except Unfit as unfit:
                region.pin(origins, str(unfit))
        return found

    def _reader(self, tape: Tape, node: Node, at: int, origins: Tensor) -> MatrixLayer:
        site = self._weights[node.call.key]
        try:
            layer = matrix_layer(self._graph, self._layout, site)
            if (at, -origins.dim(), origins.numel()) != (layer.input, layer.geometry.channel_axis, len(origins)):
                raise Unfit("it sums over another axis than the channels")
            check_weight(tape, node.inputs[site.port.position])
        except Unfit as unfit:
            raise Unfit(f"{site.name} reads that tensor, and {unfit}") from None
        return layer

    def _at_producer(self, tape: Tape, node: Node) -> Region:
        """A region that holds the producer's own tensors and its result so far."""
        key = node.call.key
        if (site := self._folded.get(key) or self._weights.get(key)) is not None:
            axis, own = layer_producer(self._graph, self._layout, tape, site)
        else:
            axis, own = norm_producer(tape, node, self._name(node))
        origins = torch.arange(tape.values[node.outputs[0]].shape[axis], device="cpu")
        divided = {each.port: along(origins, each.axis) for each in own} | {Port(key): along(origins, axis)}
        return Region(own, torch.zeros_like(origins, dtype=torch.bool), divided)

    def _name(self, node: Node) -> str:
        if node.kind is Kind.MARKER:
            return "one of the model's own quantizers"
        name = self._graph.names.get(node.call.key)
        return f"{node.call.op_type} {name}" if name and name[0].isdigit() else name or node.call.op_type


def _has_channels(tape: Tape, slot: int, origins: Tensor) -> bool:
    """Whether a constant has one value for each of these channels, on their axis."""
    return tape.values[slot].shape[-origins.dim() :] == tuple(origins.shape)


def _is_same(one: Region, other: Region) -> bool:
    return one.divided.keys() == other.divided.keys() and torch.equal(one.is_pinned, other.is_pinned)
