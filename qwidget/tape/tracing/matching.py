"""Giving each call of a new run the key of the analysed call that it stands for.

On an analysed path that is the key that a trace would give it. A method such as `generate` calls the model many times,
or calls its parts, and a later step may reach a layer from another line.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from qwidget.model.aliases import is_dense
from qwidget.model.constants import Constant
from qwidget.model.float_model import FloatModel
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Call, Interceptor, ModuleCall, Node, Tape, Value
from qwidget.tape.tracing.recorder import UNSEEN, Recorder, input_key
from qwidget.trees import Hole

CallNumber = tuple[str, int]

_ACTIVATION = 0  # the one slot of all the tensors that are not followed


class Analysed:
    """The calls on some tapes, arranged for look-up. `quantized` has the keys of those with a site."""

    def __init__(self, tapes: Sequence[Tape], quantized: Collection[str]) -> None:
        self.keys = frozenset(key for tape in tapes for key in tape.index)
        self.repeats: dict[str, int] = {}  # how often a call of a module makes an op, by the key without its number
        self.calls_of: dict[tuple[CallNumber | None, str], list[int]] = {}  # by the caller (None: any) and the path
        self.by_weights: dict[tuple[str | None, str, str, tuple[bool, ...]], str] = {}
        self.input_readers: dict[str, dict[int, Call]] = {}  # by key and operand
        self.input_names = {parameter: name for name, parameter in tapes[0].input_names.items()}
        self.has_unseen_code = False
        for tape in tapes:
            self._add(tape)
        special = {
            node.call.key.rpartition("|")[0]
            for tape in tapes
            for node in tape.nodes
            if node.call.key in quantized or node.call.key in self.input_readers or not _is_plain(tape, node)
        }
        self.plain = frozenset(() if self.has_unseen_code else self.repeats.keys() - special)
        """The keys, without their numbers, of the calls that need nothing done to them."""

    def _add(self, tape: Tape) -> None:
        for (path, number), caller in tape.callers.items():
            for each in (caller, None):
                if number not in (numbers := self.calls_of.setdefault((each, path), [])):
                    numbers.append(number)
        for node in tape.nodes:
            call = node.call
            if node.kind is Kind.INPUT:
                for reader in (tape.nodes[position] for position in tape.readers[node.outputs[0]] if position >= 0):
                    self.input_readers.setdefault(reader.call.key, {})[reader.inputs.index(node.outputs[0])] = call
                continue
            stem, _, number_text = call.key.rpartition("|")
            self.repeats[stem] = max(self.repeats.get(stem, 0), int(number_text))
            self.has_unseen_code |= node.kind is Kind.OPAQUE or stem.endswith(f"|{UNSEEN}")
            if weights := _weights_in(call):
                varying = tuple(slot in tape.activations for slot in node.inputs)
                for path_or_any in (node.scope.path, None):
                    self.by_weights.setdefault((path_or_any, call.op_type, weights, varying), call.key)


def _is_plain(tape: Tape, node: Node) -> bool:
    makes_activations = bool(node.outputs) and tape.activations.issuperset(node.outputs)
    reads_the_model = any(slot in tape.constants or slot in tape.parameters for slot in node.inputs)
    return makes_activations and not reads_the_model and node.call.writes is None


def _weights_in(call: Call) -> str:
    return call.key.rsplit("|", 2)[1] if call.op_type in kinds.WEIGHTED else ""


class NewOp(NamedTuple):
    """A call that stands for no analysed one, and so runs in float."""

    name: str
    op_type: str
    has_weights: bool


class Matcher(Recorder):
    """It follows only what is made of constants, which is all that a key depends on, so it is quick."""

    def __init__(self, float_model: FloatModel, intercept: Interceptor, analysed: Analysed) -> None:
        super().__init__(float_model, intercept)
        self.new_ops: dict[NewOp, None] = {}
        self.is_whole_call = False  # whether the model's own forward, or the user's, is under way
        self._analysed = analysed
        self._counts: dict[CallNumber, Counter[str]] = {}  # of the ops and the modules that each call has reached
        self._entered: set[CallNumber] = set()
        self.tape.values.append(Value((), float_model.float_dtype, float_model.device, True))

    def quantized_input(self, name: str, tensor: Tensor) -> Tensor:
        """What the model is to receive for the input that the analysis knows by `name`."""
        key = input_key(name)
        if key not in self._analysed.keys:
            return tensor
        self._calls[key] += 1
        result: Tensor = self._intercept(Call(key, kinds.INPUT, Tensor.detach, (Hole(0),), {}), [tensor.clone()])
        return result

    def enter_module(self, path: str, classes: tuple[str, ...], is_leaf: bool) -> None:
        caller = self.scope[:2]
        numbers = self._analysed.calls_of.get((caller, path)) or self._analysed.calls_of.get((None, path)) or [0]
        counts = self._counts.setdefault(caller, Counter())
        counts[path] += 1
        call = path, numbers[self._analysed_turn(counts[path], len(numbers)) - 1]
        if call in self._entered and call == ("", 0):  # the next step of a loop over the whole model
            self._counts.clear()
            self._entered.clear()
        elif call in self._entered:
            self._counts.pop(call, None)
        self._entered.add(call)
        self.scope = ModuleCall(*call, classes, is_leaf)

    def _analysed_turn(self, turn: int, analysed: int) -> int:
        """A loop within the model stays with its last analysed step; one around the model's parts starts over."""
        is_around = not self.is_whole_call and not self.scope.path
        return (turn - 1) % analysed + 1 if is_around else min(turn, analysed)

    def _holds_constants(self, arguments: Sequence[Any]) -> bool:
        constants = self._float_model.constants
        return any(
            id(each) in constants or (type(each) in (list, tuple) and self._holds_constants(each)) for each in arguments
        )

    def _key(self, op_type: str, place: str) -> str:
        stem = self._stem(op_type, place)
        counts = self._counts.get(self.scope[:2]) or self._counts.setdefault(self.scope[:2], Counter())
        counts[stem] += 1
        return f"{stem}|{self._analysed_turn(counts[stem], self._analysed.repeats.get(stem, 1))}"

    def describe(
        self, func: Callable[..., Any], op_type: str, writes: bool, place: str, args: Any, kwargs: Any
    ) -> tuple[Call, list[Tensor]]:
        call, operands = super().describe(func, op_type, writes, place, args, kwargs)
        if call.key in self._analysed.keys or kinds.kind_of(call, len(operands)) is not Kind.COMPUTE:
            return call, operands
        varying = tuple(self.slot_of(tensor) not in self._origins for tensor in operands)
        if weights := _weights_in(call):
            for path in (self.scope.path, None):
                if key := self._analysed.by_weights.get((path, call.op_type, weights, varying)):
                    return replace(call, key=key), operands
        reads_floats = any(varies and x.is_floating_point() for varies, x in zip(varying, operands, strict=True))
        is_in_model = self.is_whole_call or bool(self.scope.path)
        if (weights and any(varying)) or (is_in_model and reads_floats and call.op_type not in kinds.VERDICTS):
            name = self.scope.path if self.scope.is_leaf else f"{self.scope.path}.{call.op_type}"
            self.new_ops[NewOp(name.strip(".") or call.op_type, call.op_type, bool(weights))] = None
        return call, operands

    def record(self, func: Callable[..., Any], op_type: str, writes: bool, place: str, args: Any, kwargs: Any) -> Any:
        if self._stem(op_type, place) in self._analysed.plain and not self._holds_constants((*args, *kwargs.values())):
            return func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, list | tuple) and first:
            first = first[-1]
        if (
            self._analysed.has_unseen_code
            or not isinstance(first, Tensor)
            or "out" in kwargs
            or kinds.may_fill(op_type)
            or self.slot_of(first) in self._origins
        ):
            return super().record(func, op_type, writes, place, args, kwargs)
        call, originals = self.describe(func, op_type, writes, place, args, kwargs)
        operands = [self.frozen(tensor) for tensor in originals]
        if call.writes is None:
            return self._run(call, operands)
        self.writes.protect(target := operands[call.writes])
        result = self._run(call, operands)
        return target.copy_(result) if isinstance(result, Tensor) and result is not target else result

    def _run(self, call: Call, operands: list[Tensor]) -> Any:
        if not self.is_whole_call:  # so the inputs were not quantized on their way in
            for position, entry in self._analysed.input_readers.get(call.key, {}).items():
                if position < len(operands) and is_dense(operands[position]):
                    operands[position] = self._intercept(entry, [operands[position]])
        return self._intercept(call, operands)

    def _first_slot(self, original: Tensor, tensor: Tensor, held: Constant | None) -> int:
        if held is None and not self._computed.get(id(original)):
            return _ACTIVATION
        return super()._first_slot(original, tensor, held)
