"""A QDQ model that is ready to run, and the choices that it was written with."""

import tempfile
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import onnx
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.sites.layout import Site
from qwidget.tape.tape import Port


class Inexpressible(QwidgetError):
    """The model has no faithful ONNX form, at least with these axes free."""


class Style(NamedTuple):
    portable: bool = False  # the graph gets quantizers and no other node
    signed_weights: bool = False  # 8-bit weights stay int8, and are not shifted to uint8
    fenced: frozenset[Site] = frozenset()  # the sites that no integer kernel may read or write


class SizeCondition(Protocol):
    def holds(self, batch: Batch) -> bool: ...


class Lowered(NamedTuple):
    model: onnx.ModelProto
    inputs: Mapping[str, str]  # the graph's name for each of the batch's inputs that it takes
    values: Mapping[Port, str]  # and for each activation, after its quantizer
    folder: tempfile.TemporaryDirectory[str] | None = None  # where the weights of a large model lie, as external data
    conditions: tuple[SizeCondition, ...] = ()  # under which the model's code takes the path that the graph holds

    def feed(self, batch: Batch) -> dict[str, Tensor] | None:
        """The batch under the graph's names; None if the graph does not take its sizes."""
        if not self.inputs.keys() <= batch.inputs.keys():
            return None
        feed = {name: batch.tensors[batch.inputs[given]] for given, name in self.inputs.items()}
        for value in self.model.graph.input:
            kind = value.type.tensor_type
            if value.name in feed and kind.HasField("shape"):
                dims, shape = kind.shape.dim, feed[value.name].shape
                if len(dims) != len(shape) or any(0 < dim.dim_value != n for dim, n in zip(dims, shape, strict=True)):
                    return None
        return feed if all(each.holds(batch) for each in self.conditions) else None
