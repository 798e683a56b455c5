"""Finding a model's own quantizers, and having markers run in their place."""

import copy
import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qwidget.model.float_model import FloatModel, Forward
from qwidget.ops.decompositions import one_op, quantizer_marker
from qwidget.sites.given.prepared.qat import block_quantizers, is_qat_quantizer, read_qat
from qwidget.sites.given.prepared.quantizers import OwnQuantizer, State, is_quantizer, read


@one_op
def fake_quantize(x: Tensor, frozen: nn.Module) -> Tensor:
    """A foreign quantizer, as one op. Each call gets a copy, since a dynamic one changes as it runs."""
    return copy.deepcopy(frozen).to(x.device).forward(x.clone())


def _mark(path: str, x: Any) -> Any:
    return quantizer_marker(x, path) if isinstance(x, Tensor) and x.is_floating_point() else x


def _keep(frozen: nn.Module, x: Tensor) -> Tensor:
    return fake_quantize(x, frozen)


def _linear(layer: Any, stand_ins: list[Forward], x: Tensor) -> Tensor:
    on_input, on_weight = stand_ins
    return F.linear(on_input(x), on_weight(layer.weight), layer.bias)


def holds_quantizers(model: nn.Module) -> bool:
    return any(is_quantizer(each) or is_qat_quantizer(each) or block_quantizers(each) for each in model.modules())


class Preparation:
    """The quantizers of a prepared model, by path. Making one turns them off in every run of `float_model`."""

    def __init__(self, float_model: FloatModel) -> None:
        self.modules = {path: module for module, path in float_model.modules.items()}
        self.quantizers: dict[str, OwnQuantizer] = {}
        found = {
            module: path
            for module, path in float_model.modules.items()
            if is_quantizer(module) or is_qat_quantizer(module)
        }
        inner = {child for module in found for child in module.children()}
        for module, path in found.items():
            if module not in inner:
                own = read_qat(module, path) if is_qat_quantizer(module) else read(module)
                float_model.stand_ins[module] = self._stand_in(path, own)
        for layer, path in float_model.modules.items():
            parts = {f"{path}.{name}".lstrip("."): each for name, each in block_quantizers(layer).items()}
            if stand_ins := [self._stand_in(name, read_qat(each, name)) for name, each in parts.items()]:
                float_model.stand_ins[layer] = functools.partial(_linear, layer, stand_ins)

    def _stand_in(self, path: str, own: OwnQuantizer) -> Forward:
        self.quantizers[path] = own
        return functools.partial(_keep, own.frozen) if own.frozen else functools.partial(_mark, path)

    @property
    def foreign(self) -> dict[str, OwnQuantizer]:
        return {path: own for path, own in self.quantizers.items() if own.state is State.FOREIGN}
