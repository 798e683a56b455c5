"""A test that the model's code makes of its inputs' sizes, such as `len(x) > 20`: in NumPy, in words and as nodes."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx import helper

from qwidget.export.onnx.axes import Axis
from qwidget.export.onnx.lowered import Inexpressible, Lowered
from qwidget.model.batches import Batch

T = TypeVar("T")


class _Operation(NamedTuple):
    op_type: str
    compute: Callable[..., Any]
    words: str


# By the name of the class in SymPy or in torch.
_OPERATIONS = {
    "Add": _Operation("Add", np.add, "({} + {})"),
    "Mul": _Operation("Mul", np.multiply, "{} * {}"),
    "Pow": _Operation("Pow", np.power, "{} ** {}"),
    "Max": _Operation("Max", np.maximum, "max({}, {})"),
    "Min": _Operation("Min", np.minimum, "min({}, {})"),
    "IntTrueDiv": _Operation("Div", np.divide, "{} / {}"),
    "FloorToInt": _Operation("Floor", np.floor, "floor({})"),
    "CeilToInt": _Operation("Ceil", np.ceil, "ceil({})"),
    "Mod": _Operation("Mod", np.fmod, "{} % {}"),
    "Equality": _Operation("Equal", np.equal, "{} is {}"),
    "LessThan": _Operation("LessOrEqual", np.less_equal, "{} is at most {}"),
    "GreaterThan": _Operation("GreaterOrEqual", np.greater_equal, "{} is at least {}"),
    "StrictLessThan": _Operation("Less", np.less, "{} is below {}"),
    "StrictGreaterThan": _Operation("Greater", np.greater, "{} is above {}"),
    "And": _Operation("And", np.logical_and, "{} and {}"),
    "Or": _Operation("Or", np.logical_or, "({} or {})"),
    "Not": _Operation("Not", np.logical_not, "not ({})"),
}
_SYNONYMS = {"FloatTrueDiv": "IntTrueDiv", "PythonMod": "Mod", "TruncToInt": "FloorToInt", "PowByNatural": "Pow"}


class Condition(NamedTuple):
    """An operation on numbers, axes and other operations. The outermost one gives a truth."""

    operation: _Operation
    operands: tuple[Any, ...]

    @classmethod
    def of(cls, expression: Any, axes: Mapping[Any, Axis]) -> Any:
        """From a SymPy expression, whose symbols are the sizes of `axes`."""
        if expression in axes or expression.is_Number:
            return axes.get(expression) or float(expression)
        name, operands = type(expression).__name__, tuple(cls.of(each, axes) for each in expression.args)
        if name == "ToFloat":
            return operands[0]
        if name in ("FloorDiv", "CleanDiv"):
            return cls(_OPERATIONS["FloorToInt"], (cls(_OPERATIONS["IntTrueDiv"], operands),))
        if name == "Unequality":
            return cls(_OPERATIONS["Not"], (cls(_OPERATIONS["Equality"], operands),))
        if (operation := _OPERATIONS.get(_SYNONYMS.get(name, name))) is None:
            raise Inexpressible(f"The model's code branches on {name} of a size, which the file cannot test.")
        return functools.reduce(
            lambda left, right: cls(operation, (left, right)), operands[2:], cls(operation, operands[:2])
        )

    @property
    def axes(self) -> set[Axis]:
        return self._fold(lambda _: set(), lambda axis: {axis}, lambda _, parts: set().union(*parts))

    def under(self, size_of: Callable[[Axis], Any]) -> Any:
        """Whether it holds. Sizes may be arrays."""
        with np.errstate(all="ignore"):
            return self._fold(float, size_of, lambda operation, parts: operation.compute(*parts))

    def holds(self, batch: Batch) -> bool:
        return bool(self.under(functools.partial(size_in, batch)))

    def words(self, names: Mapping[str, str]) -> str:
        def axis_words(axis: Axis) -> str:
            return f"axis {axis[1]} of {names[axis[0]]}"

        return self._fold("{:.12g}".format, axis_words, lambda operation, parts: operation.words.format(*parts))

    def _fold(
        self, number: Callable[[float], T], axis: Callable[[Axis], T], operation: Callable[[_Operation, list[T]], T]
    ) -> T:
        parts = [
            each._fold(number, axis, operation)
            if isinstance(each, Condition)
            else (axis if isinstance(each, tuple) else number)(each)
            for each in self.operands
        ]
        return operation(self.operation, parts)


def size_in(batch: Batch, axis: Axis) -> float:
    return float(batch.tensors[batch.inputs[axis[0]]].shape[axis[1]])


def enforced(lowered: Lowered, conditions: Iterable[Condition]) -> Lowered:
    """A copy that fails on other sizes: an input is reshaped to its own shape, or to one that it cannot take.

    A runtime's error names the node that failed, so that node's name says what the file needs.
    """
    nodes: list[onnx.NodeProto] = []
    checked: dict[str, str] = {}

    def node(op_type: str, inputs: list[str], name: str = "", /, **attributes: Any) -> str:
        result = f"size_check/{op_type}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [result], name or result, **attributes))
        return result

    def constant(value: float) -> str:
        return node("Constant", [], value=onnx.numpy_helper.from_array(np.array(value)))

    def size(axis: Axis) -> str:
        sizes = node("Shape", [lowered.inputs[axis[0]]])
        return node("Cast", [node("Gather", [sizes, constant(axis[1])])], to=onnx.TensorProto.DOUBLE)

    def operate(operation: _Operation, inputs: list[str]) -> str:
        return node(operation.op_type, inputs, **({"fmod": 1} if operation.op_type == "Mod" else {}))

    for condition in conditions:
        given = lowered.inputs[min(condition.axes)[0]]
        shape, holds = node("Shape", [given]), condition._fold(constant, size, operate)
        target = node("Where", [holds, shape, node("Add", [shape, constant(1)])])
        need = f"This file holds only where {condition.words(lowered.inputs)}"
        checked[given] = node("Reshape", [checked.get(given, given), target], need)
    if not nodes:
        return lowered
    model = onnx.ModelProto()
    model.CopyFrom(lowered.model)
    del model.graph.node[:]
    model.graph.node.extend([*nodes, *lowered.model.graph.node])
    for each in model.graph.node[len(nodes) :]:
        each.input[:] = [checked.get(name, name) for name in each.input]
    inputs = (value for value in model.graph.input if value.name in checked)
    model.graph.value_info.extend([helper.make_value_info(checked[value.name], value.type) for value in inputs])
    return lowered._replace(model=model)
