"""Writing the calls of one forward pass onto a tape."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.model.aliases import Bindings, Geometry, is_dense, overwrite, storage_of, version_of
from qwidget.model.constants import Constant, stamp
from qwidget.model.float_model import FloatModel
from qwidget.model.states import ModelState
from qwidget.model.writes import Writes
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.tape.tape import Call, Interceptor, ModuleCall, Node, Tape, Value, map_arguments, tensors_in
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.origins import Origin, Origins
from qwidget.trees import Hole

UNSEEN = "unseen"  # the place of a step that runs outside every traced call


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def setitem(target: Tensor, index: Any, value: Any) -> Tensor:
    """`target[index] = value`, returning the target like every other in-place op."""
    target[index] = value
    return target


def input_key(name: str) -> str:
    return f"input|{name}"


def input_name(key: str) -> str:
    return key.partition("|")[2]


class Recorder:
    """Runs each call through the interceptor and appends it to `tape`."""

    def __init__(self, float_model: FloatModel, intercept: Interceptor) -> None:
        self.tape = Tape()
        self.scope = ModuleCall()
        self._float_model, self._intercept = float_model, intercept
        self._bindings = Bindings()
        self._origins = Origins()
        self._calls: Counter[str] = Counter()
        self._module_calls: Counter[str] = Counter()
        self.writes = Writes()
        self._computed: dict[int, Origin | None] = {}  # the tensors that earlier calls left in the model
        self._strangers: dict[int, weakref.ref[Tensor]] = {}
        self._has_escaped = False  # whether arrays and lists may hold the values of an activation by now

    def frozen(self, tensor: Tensor) -> Tensor:
        return self._float_model.frozen(tensor)

    def enter_module(self, path: str, classes: tuple[str, ...], is_leaf: bool) -> None:
        call = self._module_calls[path]
        self._module_calls[path] += 1
        self.tape.callers[path, call] = self.scope[:2]
        self.scope = ModuleCall(path, call, classes, is_leaf)

    def enter_input(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor that the model is to receive for this input. The model may change it."""
        self.tape.inputs[name] = source = self._new_slot(tensor)
        return self._input(name, source, tensor)

    def adopt_input(self, name: str, tensor: Tensor) -> Tensor:
        """Count a float tensor as an input if the user's `forward` made it from an array or a list."""
        if not tensor.is_floating_point() or name in self.tape.inputs or self._calls[input_key(name)]:
            return tensor
        source = self.slot_of(tensor)
        if source not in self._origins:
            return tensor
        self._calls[input_key(name)] += 1
        return self._input(name, source, self.frozen(tensor))

    def _input(self, name: str, source: int, tensor: Tensor) -> Tensor:
        call = Call(input_key(name), kinds.INPUT, _unchanged, (Hole(0),), {})
        result: Tensor = self._intercept(call, [tensor.clone()])
        self._append(call, Kind.INPUT, (source,), [result], fresh=False)
        return result

    def describe(
        self, func: Callable[..., Any], op_type: str, writes: bool, place: str, args: Any, kwargs: Any
    ) -> tuple[Call, list[Tensor]]:
        """The call under its key, and its operands."""
        originals: list[Tensor] = []

        def hole(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return value.copy()
            originals.append(value)
            return Hole(len(originals) - 1)

        args, kwargs = _by_position(op_type, args, kwargs)
        args, kwargs = map_arguments((args, kwargs), (Tensor, np.ndarray), hole)
        op_type = kinds.refine_name(op_type, args, kwargs)
        target = kwargs.get("out") or ((writes or kwargs.get("inplace")) and args and args[0])
        written = target.index if isinstance(target, Hole) else None
        if op_type in kinds.WEIGHTED:
            place += f"|{self._origins.of_weights(op_type, [self.slot_of(tensor) for tensor in originals])}"
        key = self._key(op_type, place)
        return Call(key, op_type, setitem if op_type == kinds.SETITEM else func, args, kwargs, written), originals

    def record(self, func: Callable[..., Any], op_type: str, writes: bool, place: str, args: Any, kwargs: Any) -> Any:
        if op_type == kinds.GETITEM and self._picks_a_weight(*args):
            args = args[0], self.record(Tensor.item, kinds.ITEM, False, place, args[1:], {})
        call, originals = self.describe(func, op_type, writes, place, args, kwargs)
        op_type, written = call.op_type, call.writes
        inputs = tuple(self.slot_of(tensor) for tensor in originals)
        operands = [self.frozen(tensor) for tensor in originals]
        if written is not None:
            self.writes.protect(operands[written])
        versions = [version_of(tensor) for tensor in operands]
        result = self._run(call, list(operands))
        if written is not None and isinstance(result, Tensor):
            if result is not operands[written]:
                result = operands[written].copy_(result)
            self._append(call, kinds.kind_of(call, len(operands)), inputs, [result], fresh=False)
            self._bindings.note_write(result, self.tape.nodes[-1].outputs[0])
            return result
        if written is not None or any(
            version_of(tensor) != version and tensor not in self.writes
            for tensor, version in zip(operands, versions, strict=True)
        ):
            self.give_up(f"{op_type} changes a tensor in place in a way that cannot be followed")
        if results := tensors_in(result):
            fresh = {storage_of(t) for t in results}.isdisjoint(storage_of(t) for t in operands)
            kind = kinds.kind_of(call, len(operands))
            is_return = self._has_escaped and op_type in kinds.FROM_PYTHON and (not inputs or kind is Kind.FILL)
            if is_return and results[0].numel() > 1:  # an activation comes back
                self.give_up(f"{self._where} passes a tensor through a list")
                kind = Kind.OPAQUE
            self._append(call, kind, inputs, results, fresh=fresh)
        elif operands and result is not None:
            self._record_escape(call, inputs, operands, result)
        return result

    def _run(self, call: Call, operands: list[Tensor]) -> Any:
        return self._intercept(call, operands)

    def _picks_a_weight(self, stack: Tensor, index: Any) -> bool:
        """As in `experts[chosen]`. With the index read as a number, each expert's matrix is a weight of its own."""
        held = self._float_model.constants.get(id(stack))
        is_stack = held is not None and held.is_parameter and stack.dim() > 2
        return is_stack and isinstance(index, Tensor) and not index.dim() and index.dtype in (torch.int64, torch.int32)

    def record_conversion(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Tensor | None:
        """The result, if this unseen step only makes a constant, as in `torch.from_numpy` and `torch.FloatTensor`."""
        if name in kinds.CONVERSIONS and self.slot_of(args[0]) in self._origins and not self.tape.obstacle:
            converted: Tensor = self.record(func, kinds.CONVERSIONS[name], False, UNSEEN, args, kwargs)
            return converted
        if name != kinds.FROM_ARRAY or not args[0].is_cpu or args[0].dtype == torch.bfloat16:
            return None
        written = (self.slot_of(tensor) for tensor in self.writes.targets)
        if self._has_escaped or self.tape.obstacle or not all(slot in self._origins for slot in written):
            return None  # the array may have been computed from an activation
        tensor: Tensor = func(*args, **kwargs)
        call = Call(self._key("tensor", UNSEEN), "tensor", torch.tensor, (tensor.numpy().copy(order="K"),), {})
        self._append(call, Kind.COMPUTE, (), [tensor])
        self.writes.hold(tensor)  # it shares its memory with the array
        return tensor

    def record_unseen(self, name: str, operands: list[Tensor], result: Any) -> None:
        """Note a step that ran outside Python, so that its operands count as read."""
        self.give_up(f"{self._where} runs code that cannot be traced")
        call = Call(self._key(name, UNSEEN), name, _unchanged, (), {})
        self._append(call, Kind.OPAQUE, tuple(self.slot_of(tensor) for tensor in operands), tensors_in(result))

    def _record_escape(self, call: Call, inputs: tuple[int, ...], operands: list[Tensor], result: Any) -> None:
        if call.op_type not in kinds.MEMORY_ESCAPES and isinstance(result, bool | int | float | complex | str | list):
            self._append(call, Kind.GUARD, inputs, [], expected=list(result) if isinstance(result, list) else result)
            if isinstance(result, list) and operands[0].is_floating_point() and inputs[0] not in self._origins:
                self._has_escaped = True
        elif any(
            tensor not in self.writes or slot not in self._origins
            for tensor, slot in zip(operands, inputs, strict=True)
        ):
            self._has_escaped |= any(slot not in self._origins for slot in inputs)
            self.give_up(f"{self._where} hands a tensor to other code with {call.op_type}()")
            self._append(call, Kind.OPAQUE, inputs, [])

    def slot_of(self, tensor: Tensor) -> int:
        original, held = tensor, self._float_model.constants.get(id(tensor))
        if held is None and id(tensor) in self._float_model.state.tensors:  # in one of the model's containers
            held = self._float_model.freeze(tensor, "constant")
        tensor = self.frozen(tensor)
        slot, unseen_writes = self._bindings.find(tensor)
        if slot is None:
            slot = self._first_slot(original, tensor, held)
        for write in unseen_writes:
            geometry = Geometry.of(tensor)
            if write.dtype != tensor.dtype:
                self.give_up(f"{self._where} writes to a tensor through a view of another dtype")
            if write.geometry == geometry:
                slot = write.slot
            else:
                arguments = (Hole(0), Hole(1), write.geometry, geometry)
                call = Call(self._key(kinds.OVERWRITE, ""), kinds.OVERWRITE, overwrite, arguments, {})
                self._append(call, Kind.ALIAS, (write.slot, slot), [tensor])
                slot = self.tape.nodes[-1].outputs[0]
            self._bindings.bind(tensor, slot)
        return slot

    def known_slot(self, tensor: Tensor) -> int | None:
        """Unlike `slot_of`, this adds nothing to the tape."""
        return self._bindings.find(tensor)[0]

    def _first_slot(self, original: Tensor, tensor: Tensor, held: Constant | None) -> int:
        slot = self._new_slot(tensor)
        self.writes.hold(tensor)
        self._bindings.bind(tensor, slot)
        if id(original) not in self._computed:
            self._origins.add_constant(slot, held)
            if held is None:
                self._strangers[slot] = weakref.ref(tensor)
            else:
                self.tape.constants[slot] = held
        elif origin := self._computed[id(original)]:  # such as a cached weight; other state is an activation
            self._origins.add(slot, origin)
            self.tape.constants[slot] = held or Constant("constant", tensor, tensor, stamp(tensor))
        return slot

    def recall(self, memory: CarriedState) -> None:
        """Call it first, with the model in `memory.state`."""
        self._computed = memory.computed
        self.writes.redo(memory.overwritten.values(), memory.moved.values())
        for key in memory.computed:
            if key not in self._float_model.constants:  # several may be views of one tensor
                self.writes.hold_whole(memory.state.tensors[key])

    def remember(self, memory: CarriedState) -> None:
        """Call it last, while the model still holds what the call left in it."""
        initial = self._float_model.state
        state = memory.state if memory.state.is_in_place else ModelState(self._float_model.modules, memory.private)
        if state is initial and not self.writes.targets and not memory.moved:
            return
        tensors = {key: self.frozen(tensor) for key, tensor in state.tensors.items()}
        moved = self.writes.moves({id(tensor) for tensor in tensors.values()})
        staying = {storage_of(tensor) for tensor in tensors.values() if id(tensor) not in moved}
        overwritten = self.writes.outcome(staying, memory.overwritten)
        computed: dict[int, Origin | None] = {}
        for key, tensor in tensors.items():
            if id(tensor) in moved and not isinstance(state.tensors[key], nn.Parameter):
                computed[key] = None
            elif key not in initial.tensors or storage_of(tensor) in overwritten:
                slot, writes = self._bindings.find(tensor)
                origin = memory.computed.get(key) if slot is None else self._origins.get(slot)
                is_constant = origin is not None and all(write.slot in self._origins for write in writes)
                if not is_constant or key not in self._float_model.constants:
                    computed[key] = origin if is_constant else None
        memory.state, memory.overwritten, memory.moved, memory.computed = state, overwritten, moved, computed

    def settle_strangers(self, memory: CarriedState | None) -> None:
        """A tensor of unknown origin is a constant if it outlived the pass; otherwise unseen code made it."""
        self.writes = Writes()
        for slot, reference in self._strangers.items():
            if (tensor := reference()) is not None and not (memory and id(tensor) in memory.computed):
                self.tape.constants[slot] = self._float_model.freeze(tensor, "constant")
            else:
                self.give_up("the model uses a tensor made by code that cannot be traced")

    def give_up(self, reason: str) -> None:
        self.tape.obstacle = self.tape.obstacle or reason

    @property
    def _where(self) -> str:
        return self.scope.path or "the model"

    def _stem(self, op_type: str, place: str) -> str:
        return f"{self.scope.path}|{self.scope.call}|{op_type}|{place}"

    def _key(self, op_type: str, place: str) -> str:
        key = self._stem(op_type, place)
        self._calls[key] += 1
        return f"{key}|{self._calls[key]}"

    def _new_slot(self, tensor: Tensor) -> int:
        shape = tuple(tensor.shape) if not tensor.is_nested else self._nested_shape(tensor)
        self.tape.values.append(Value(shape, tensor.dtype, tensor.device, is_dense(tensor)))
        return len(self.tape.values) - 1

    def _nested_shape(self, tensor: Tensor) -> tuple[int, ...]:
        if tensor.layout == torch.jagged:
            raise QwidgetError(
                f"A jagged nested tensor is used in {self._where}, and cannot be analysed. Pad it, and use a mask."
            )
        return ()

    def _append(self, call: Call, kind: Kind, inputs: tuple[int, ...], results: list[Tensor], **details: Any) -> None:
        outputs = tuple(self._new_slot(tensor) for tensor in results)
        for tensor, slot in zip(results, outputs, strict=True):
            self._bindings.bind(tensor, slot)
        self.tape.nodes.append(Node(call, kind, self.scope, inputs, outputs, **details))
        self._origins.add_node(self.tape.nodes[-1])


def _by_position(op_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
    if len(args) < 3 and len(kwargs) > 1:
        kwargs = {name: kwargs[name] for name in kinds.OPERAND_KEYWORDS if name in kwargs} | kwargs
    missing = kinds.LEADING_ARGUMENTS.get(op_type, ())[len(args) :]
    rest = {name: value for name, value in kwargs.items() if name not in missing}
    return (*args, *(kwargs.get(name) for name in missing)), rest
