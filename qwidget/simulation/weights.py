"""The weights that sites act on: with their batch norm folded in, and quantized."""

from typing import NamedTuple

from torch import Tensor

from qwidget.backends.fusion import fold
from qwidget.backends.layout import Site
from qwidget.graph.graph import Graph
from qwidget.graph.replay import replay
from qwidget.numerics.quantizer import Quantizer
from qwidget.simulation.cache import WEIGHTS, Cache


class Layer(NamedTuple):
    weight: Tensor
    folded_bias: Tensor | None  # only where a batch norm is folded in


class Weights:
    def __init__(self, graph: Graph, cache: Cache) -> None:
        self._graph, self._cache = graph, cache

    def tensor(self, site: Site) -> Tensor:
        """The float weight that the site quantizes."""
        return self.layer(site).weight

    def layer(self, site: Site) -> Layer:
        tape, node = self._graph.find(site.tap.key)
        slot = node.inputs[site.tap.position]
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

    def quantized(self, site: Site, quantizer: Quantizer, *, keep: bool) -> Layer:
        """With `keep`, it replaces the site's entry in the cache."""
        cached: tuple[bytes, Layer] | None = self._cache.get(WEIGHTS, site)
        if cached is not None and cached[0] == quantizer.key:
            return cached[1]
        weight, bias = self.layer(site)
        layer = Layer(quantizer(weight), bias)
        if keep:
            self._cache.put(WEIGHTS, site, (quantizer.key, layer), weight.nbytes)
        return layer
