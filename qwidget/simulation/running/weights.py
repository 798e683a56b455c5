"""The weights that sites act on: with their batch norm folded in, and quantized."""

from typing import NamedTuple

from torch import Tensor

from qwidget.numerics.quantizer import Quantizer
from qwidget.ops import kinds
from qwidget.simulation.running.cache import WEIGHTS, Cache
from qwidget.sites.fusion import fold
from qwidget.sites.layout import Site
from qwidget.tape.graph import Graph
from qwidget.tape.replay import replay


class Layer(NamedTuple):
    weight: Tensor
    folded_bias: Tensor | None  # only where it is not the model's own: a batch norm is folded in, or it is corrected


class Weights:
    def __init__(self, graph: Graph, cache: Cache) -> None:
        self._graph, self._cache = graph, cache

    def tensor(self, site: Site) -> Tensor:
        """The float weight that the site quantizes."""
        return self.layer(site).weight

    def layer(self, site: Site) -> Layer:
        tape, node = self._graph.find(site.port.key)
        slot = node.inputs[site.port.position]
        if site.folds is None:
            held = tape.constants.get(slot)
            return Layer(held.frozen if held else replay(tape, {}, want=[slot])[slot], None)
        layer: Layer | None = self._cache.get(WEIGHTS, (site, "folded"))
        if layer is None:
            norm = tape.nodes[tape.index[site.folds]]
            values = replay(tape, {}, want=[*node.inputs[1:], *norm.inputs[1:]])
            bias = values[node.inputs[2]] if len(node.inputs) > 2 else None
            layer = Layer(*fold(node.call, values[slot], bias, norm.call, [values.get(each) for each in norm.inputs]))
            self._cache.put(WEIGHTS, (site, "folded"), layer, layer.weight.nbytes)
        return layer

    def bias(self, site: Site, quantizer: Quantizer | None = None) -> Tensor | None:
        """That of the site's layer under `quantizer`; None if it has none, or computes it from the batch."""
        tape, node = self._graph.find(site.port.key)
        position, bias = kinds.bias_position(node.call.op_type), None
        if site.folds is not None:
            bias = self.layer(site).folded_bias
        elif position is not None and position < len(node.inputs) and node.inputs[position] not in tape.activations:
            held = tape.constants.get(slot := node.inputs[position])
            bias = held.frozen if held else replay(tape, {}, want=[slot])[slot]
        if quantizer is None or (error := quantizer.bias_error()) is None:
            return bias
        return (-error if bias is None else bias - error).to(tape.values[node.inputs[site.port.position]].dtype)

    def quantized(self, site: Site, quantizer: Quantizer, *, keep: bool) -> Layer:
        """With `keep`, it replaces the site's entry in the cache."""
        cached: tuple[bytes, Layer] | None = self._cache.get(WEIGHTS, site)
        if cached is not None and cached[0] == quantizer.key:
            return cached[1]
        weight, bias = self.layer(site)
        layer = Layer(quantizer(weight), bias if quantizer.bias_error() is None else self.bias(site, quantizer))
        if keep:
            self._cache.put(WEIGHTS, site, (quantizer.key, layer), weight.nbytes)
        return layer
