"""The weights that sites act on: with their batch norm folded in, and quantized."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from qwidget.numerics.packed import Packed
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


class _Kept(NamedTuple):
    key: bytes  # of the quantizer
    weight: Tensor | Packed
    folded_bias: Tensor | None


class Weights:
    def __init__(self, graph: Graph, sites: Iterable[Site], cache: Cache) -> None:
        self._graph, self._cache = graph, cache
        self._code_bytes = {site: _code_bytes(site, site.dtype.bits) for site in sites if site.is_weight}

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
        kept: _Kept | None = self._cache.get(WEIGHTS, site)
        if kept is not None and kept.key == quantizer.key:
            return Layer(kept.weight.values() if isinstance(kept.weight, Packed) else kept.weight, kept.folded_bias)
        weight, bias = self.layer(site)
        layer = Layer(quantizer(weight), bias if quantizer.bias_error() is None else self.bias(site, quantizer))
        if keep:
            form = self._form_to_keep(site, quantizer, weight, layer.weight)
            self._cache.put(WEIGHTS, site, _Kept(quantizer.key, form, layer.folded_bias), form.nbytes)
        return layer

    def _form_to_keep(self, site: Site, quantizer: Quantizer, weight: Tensor, values: Tensor) -> Tensor | Packed:
        """The values, as long as that leaves room for the codes of all weights that are still to come."""
        room = self._cache.weight_room(site)
        if room < _code_bytes(site, quantizer.dtype.bits) or room >= values.nbytes + sum(self._code_bytes.values()):
            return values
        to_come = (each for each in self._code_bytes if each is not site and self._cache.get(WEIGHTS, each) is None)
        if room >= values.nbytes + sum(self._code_bytes[each] for each in to_come):
            return values
        return Packed.of(quantizer, weight, values) or values


def _code_bytes(site: Site, bits: int) -> int:
    """About: codes take half a byte or a whole one, and each group or channel has a float32 scale."""
    return int(site.elements * ((0.5 if bits <= 4 else 1) + 4 / max(site.group_size or site.width, 1)))
