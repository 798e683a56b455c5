"""Finding a model's own quantizers, and having markers run in their place."""

import copy
import functools
from typing import Any

from torch import Tensor, nn

from qwidget.backends.prepared.quantizers import OwnQuantizer, State, is_quantizer, read
from qwidget.graph.decompositions import one_op, quantizer_marker
from qwidget.graph.float_model import FloatModel


@one_op
def fake_quantize(x: Tensor, frozen: nn.Module) -> Tensor:
    """A foreign quantizer, as one op. Each call gets a copy, since a dynamic one changes as it runs."""
    return copy.deepcopy(frozen).to(x.device).forward(x.clone())


def _mark(path: str, x: Any) -> Any:
    return quantizer_marker(x, path) if isinstance(x, Tensor) and x.is_floating_point() else x


def _keep(frozen: nn.Module, x: Tensor) -> Tensor:
    return fake_quantize(x, frozen)


class Preparation:
    """The quantizers of a prepared model, by path. Making one turns them off in every run of `float_model`."""

    def __init__(self, float_model: FloatModel) -> None:
        self.modules = {path: module for module, path in float_model.modules.items()}
        self.quantizers: dict[str, OwnQuantizer] = {}
        found = {module: path for module, path in float_model.modules.items() if is_quantizer(module)}
        inner = {child for module in found for child in module.children()}
        for module, path in found.items():
            if module not in inner:
                self.quantizers[path] = own = read(module)
                float_model.stand_ins[module] = (
                    functools.partial(_keep, own.frozen) if own.frozen else functools.partial(_mark, path)
                )

    @property
    def foreign(self) -> dict[str, OwnQuantizer]:
        return {path: own for path, own in self.quantizers.items() if own.state is State.FOREIGN}
