"""Running the real model while every torch call goes through an interceptor and onto a tape."""

import contextlib
import functools
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from qwidget.errors import QwidgetError, is_out_of_memory
from qwidget.model.batches import Batch, name_arguments
from qwidget.model.float_model import FloatModel, Forward
from qwidget.model.programs import enter_scope, name_tensors, off_tape
from qwidget.model.samples import Items, items_in
from qwidget.ops import kinds
from qwidget.ops.decompositions import decompositions, scaled_dot_product_attention
from qwidget.tape.replay import run_plainly
from qwidget.tape.tape import Interceptor, ModuleCall, Tape, map_arguments, tensors_in
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.interrupts import HeldInterrupt
from qwidget.tape.tracing.printing import is_only_shown
from qwidget.tape.tracing.recorder import Recorder
from qwidget.tape.tracing.sequences import SequenceCall, gives_tokens, sequence_call
from qwidget.trees import names_of, take_apart

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# How torch words a call whose tensors are on two devices.
_OTHER_DEVICE = re.compile(r"same device|expected device|device type tensor to numpy|type \((torch\.cuda|CUDA|MPS)")


class ModelFailed(QwidgetError):
    """The model raised an error, which is this one's cause."""


@dataclass(frozen=True)
class Trace:
    tape: Tape
    outputs: dict[str, Tensor]
    skeleton: Any  # the model's return value, with holes for `outputs` in their order
    calls: list[SequenceCall]


def trace(
    float_model: FloatModel, batch: Batch, intercept: Interceptor = run_plainly, memory: CarriedState | None = None
) -> Trace:
    """Run the model on `batch`, from and into `memory` if there is one. It gets copies, so it may change its inputs."""
    recorder = Recorder(float_model, intercept)
    recorder.tape.samples = batch.size
    tracer = Tracer(float_model, recorder)
    tracer.notes_calls = True
    tracer.counts_samples = not batch.is_counted
    tensors = [tensor.clone() for tensor in batch.tensors]
    for name, index in batch.inputs.items():
        tensors[index] = recorder.enter_input(name, batch.tensors[index])
        tracer.input_names[id(tensors[index])] = name
    args, kwargs = batch.arguments(tensors)
    with tracer.explaining(batch), tracer.borrowing(memory):
        with tracer.active():
            result = entry_point(float_model, batch)(*args, **kwargs)
        skeleton, paths, results = take_apart(result)
        names = names_of(paths)
        recorder.tape.outputs = {name: recorder.slot_of(tensor) for name, tensor in zip(names, results, strict=True)}
        outputs = {name: recorder.frozen(tensor).detach().clone() for name, tensor in zip(names, results, strict=True)}
    if items := batch.items or tracer.items:
        recorder.tape.samples = items.samples(skeleton, list(outputs.values()))
    del result, results
    recorder.settle_strangers(memory)
    return Trace(recorder.tape, outputs, skeleton, tracer.calls)


def entry_point(float_model: FloatModel, batch: Batch) -> Forward:
    if float_model.forward is not None and batch.is_raw:
        return functools.partial(float_model.forward, float_model.model)
    return float_model.root


class _Unwatched:
    """No dispatch mode is on within it. Torch's own helper takes longer than many a call that it would surround."""

    def __enter__(self) -> None:
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]

    def __exit__(self, *_: object) -> None:
        for mode in reversed(self._modes):
            torch._C._push_on_torch_dispatch_stack(mode)


class Tracer(TorchFunctionMode):
    unwatched: Callable[[], Any] = _Unwatched

    def __init__(self, float_model: FloatModel, recorder: Recorder) -> None:
        super().__init__()
        self.input_names: dict[int, str] = {}
        self.counts_samples = False  # whether the model's first input is to tell the size of the batch
        self.items: Items | None = None  # the list that the user's `forward` hands to the model, if it does
        self.notes_calls = False
        self.calls: list[SequenceCall] = []
        self.failed_in = ""
        self.interrupt = HeldInterrupt()
        self._float_model, self._recorder = float_model, recorder
        self._watcher: contextlib.AbstractContextManager[Any] = _Watcher(recorder)
        self._decompositions = decompositions(float_model.expand)
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def explaining(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except QwidgetError:
            raise
        except Exception as error:
            if is_out_of_memory(error):  # which is neither the batch's fault nor the setting's
                raise
            where = f" in {self.failed_in}" if self.failed_in else ""
            if isinstance(error, RuntimeError | TypeError) and _OTHER_DEVICE.search(str(error)):
                device = self._float_model.device
                raise ModelFailed(
                    f"The weights and the batch are on {device}, but the code{where or ' of the model'} makes or "
                    f"expects a tensor on another device: {type(error).__name__}: {error}\n"
                    "Make its tensors with the device of its input, as in torch.arange(n, device=x.device), "
                    "or run where the model does by leaving device= out."
                ) from error
            raise ModelFailed(
                f"The model rejected {batch.describe()}{where}: {type(error).__name__}: {error}\n"
                f"It was called as {batch.binding}. "
                f"Mend the batch, or pass forward=lambda model, batch: ...{batch.hint}"
            ) from error

    @contextlib.contextmanager
    def borrowing(self, memory: CarriedState | None) -> Iterator[None]:
        """The model as `memory` has it. Afterwards every change is in `memory`, and none in the model."""
        with self.interrupt, self._float_model.borrowed(self.scoped, memory.state if memory else None) as unwrap:
            try:
                if memory is not None:
                    self._recorder.recall(memory)
                yield
                if memory is not None:
                    unwrap()
                    self._recorder.remember(memory)
            finally:
                self._recorder.writes.undo()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        functions, dispatches = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        try:
            with self._watcher, self:
                yield
        finally:
            # An interrupt between a push and its `with` block would leave a mode on for good.
            while torch._C._len_torch_function_stack() > functions:
                torch._C._pop_torch_function_stack()
            while torch._C._len_torch_dispatch_stack() > dispatches:
                torch._C._pop_torch_dispatch_stack(None)

    def scoped(self, module: nn.Module, forward: Forward) -> Forward:
        """`forward`, noting that the calls within it belong to `module`."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return forward(*args, **kwargs)
            path = self._float_model.modules[module]
            outer = self._recorder.scope
            if module is self._float_model.root:
                args, kwargs = self._enter_root(args, kwargs)
            if self.notes_calls and (module is self._float_model.root or gives_tokens(args, kwargs)):
                self._note_call(module, args, kwargs)
            module_class: type = type(module)
            self._recorder.enter_module(path, _classes(module_class), self._is_leaf(module))
            try:
                return forward(*args, **kwargs)
            except Exception:
                self.failed_in = self.failed_in or path
                raise
            finally:
                self._recorder.scope = outer

        return run

    def _enter_root(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._name_inputs(args, kwargs)
        return (args, kwargs) if self._float_model.forward is None else self._adopt_inputs(args, kwargs)

    def _note_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is self._float_model.root:
            named = name_arguments(self._float_model.signature, args, kwargs)
        else:
            named = dict(zip(["input_ids"], args, strict=False)) | kwargs
        with torch._C.DisableTorchFunction(), self.unwatched():
            self.calls.append(sequence_call(module, named, self._recorder.known_slot))

    def _is_leaf(self, module: nn.Module) -> bool:
        children = (child for name, child in module._modules.items() if name != "parametrizations")
        return all(child is None or child in self._float_model.stand_ins for child in children)

    def _name_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with contextlib.suppress(TypeError):
            for name, value in self._float_model.signature.bind(*args, **kwargs).arguments.items():
                if id(value) in self.input_names:
                    self._recorder.tape.input_names.setdefault(self.input_names[id(value)], name)

    def _adopt_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def adopt(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if self.counts_samples and value.dim() and not value.is_nested:
                self._recorder.tape.samples, self.counts_samples = len(value), False
            return self._recorder.adopt_input(name, value)

        names = name_arguments(self._float_model.signature, args, {})
        with torch._C.DisableTorchFunction(), self.unwatched():
            self.items = self.items or items_in([*args, *kwargs.values()])
            return tuple(map(adopt, names, args)), {name: adopt(name, value) for name, value in kwargs.items()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.interrupt.release()
        if func is enter_scope:
            before, self._recorder.scope = self._recorder.scope, ModuleCall(*args)
            return before
        if func is name_tensors:
            self._recorder.tape.names |= {name: self._recorder.slot_of(tensor) for name, tensor in args[0].items()}
            return None
        if func is off_tape:
            with self.unwatched():
                return args[0]()
        op_type, writes, is_higher_order = _describe(func)
        kwargs = kwargs or {}
        if op_type in self._decompositions and func is not scaled_dot_product_attention:
            with self:
                return self._decompositions[op_type](*args, **kwargs)
        if op_type == kinds.PACKING and not args[1].is_cpu:  # they were moved with the rest of the batch
            with self:
                args = args[0], args[1].cpu(), *args[2:]
        if op_type in kinds.METADATA:
            if op_type == kinds.LEN:
                namespace = _caller().f_globals
                self._float_model.len_callers[id(namespace)] = namespace
            if writes:  # such as requires_grad_, which must not reach the model's own tensors
                return func(*args, **kwargs) if self._recorder.frozen(args[0]) is args[0] else args[0]
            return func(*map_arguments(args, Tensor, self._recorder.frozen), **kwargs)
        if torch._C._are_functorch_transforms_active():  # inside vmap; the watcher sees the kernels
            args, kwargs = map_arguments((args, kwargs), Tensor, self._recorder.frozen)
            return func(*args, **kwargs)
        if is_higher_order and any(isinstance(each, FunctionType) for each in args):  # which may read any tensor
            self._recorder.give_up(f"{op_type} runs a function that cannot be traced")
        # With a dispatch mode on, torch picks other kernels, and so other bits.
        with self.unwatched():
            caller = _caller()
            if op_type in kinds.TEXTS and is_only_shown(caller):
                return func(self._recorder.frozen(args[0]), *args[1:], **kwargs)
            place = self._recorder.scope.node or _place(caller)
            result = self._recorder.record(func, op_type, writes, place, args, kwargs)
        return None if op_type == kinds.SETITEM else result


class _Watcher(_python_dispatch.TorchDispatchMode):
    """Sees the kernels that run outside every traced call: TorchScript and C++ extensions."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares the import of torch._dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            name = kinds.name_of(func)[0]
            if (constant := self._recorder.record_conversion(func, name, args, kwargs or {})) is not None:
                return constant
            operands = tensors_in((args, kwargs))
            if func._schema.is_mutable and operands:
                self._recorder.slot_of(operands[0])
                self._recorder.writes.protect(self._recorder.frozen(operands[0]))
            args, kwargs = map_arguments((args, kwargs or {}), Tensor, self._recorder.frozen)
            result = func(*args, **kwargs)
            self._recorder.record_unseen(name, operands, result)
            return result


@functools.lru_cache(maxsize=4096)
def _describe(func: Callable[..., Any]) -> tuple[str, bool, bool]:
    return *kinds.name_of(func), kinds.is_higher_order(func)


@functools.lru_cache(maxsize=1024)
def _classes(module_class: type) -> tuple[str, ...]:
    return tuple(f"{cls.__module__}.{cls.__name__}" for cls in module_class.__mro__ if cls not in nn.Module.__mro__)


def _caller() -> FrameType:
    """The frame of the model's code that made the call which the tracer is handling."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> str:
    """Where in the model's code the call was made; it tells apart the ops of two branches."""
    return _position(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, instruction: int) -> str:
    """Not the instruction itself, which moves when the interpreter specialises a call."""
    _, line, _, column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return f"{code.co_name}:{(line or 0) - code.co_firstlineno}:{column}"
