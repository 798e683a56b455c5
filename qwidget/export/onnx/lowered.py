"""The two stages of an export: a graph with placeholders, and the QDQ model that is made from it."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import onnx
import onnx_ir as ir
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.sites.layout import Site
from qwidget.tape.tape import Port

DOMAIN = "qwidget"
ACTIVATION, BEFORE_RELU, WEIGHT, CONSTANT, OUTPUT = "Activation", "BeforeRelu", "Weight", "Constant", "Output"


class Inexpressible(QwidgetError):
    """The model has no faithful ONNX form, at least with these axes free."""


class Capture(NamedTuple):
    """Each placeholder in `model` is a node of `DOMAIN`, with an `index` into `ports` or into `outputs`."""

    model: ir.Model
    ports: Sequence[Port]
    outputs: Sequence[str]
    name: Callable[[ir.Model], Mapping[str, str]]  # gives a lowered copy its final names, and returns `Lowered.inputs`
    unchecked: Collection[Port] = ()  # where the graph's tensor is arranged otherwise than the simulation's
    conditions: Sequence[Any] = ()  # each `Condition` that the model's code found true of the free sizes


class Style(NamedTuple):
    portable: bool = False  # the graph gets quantizers and no other node
    signed_weights: bool = False  # 8-bit weights stay int8, and are not shifted to uint8
    packs_blocks: bool = False  # weights in blocks may take ONNX Runtime's own op, as in the file that they came from
    fenced: frozenset[Site] = frozenset()  # the sites that no integer kernel may read or write


class SizeCondition(Protocol):
    def holds(self, batch: Batch) -> bool: ...


class Lowered(NamedTuple):
    model: onnx.ModelProto
    inputs: Mapping[str, str]  # the graph's name for each of the batch's inputs that it takes
    values: Mapping[Port, str]  # and for each activation, after its quantizer
    unchecked: Collection[Port] = ()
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
