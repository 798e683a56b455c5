"""Running any of the model's code for its answer, through an interceptor and on a memory of its own."""

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.model.aliases import storage_of, version_of
from qwidget.model.batches import Batch, name_arguments, placed
from qwidget.model.environment import measuring
from qwidget.model.float_model import FloatModel, Forward
from qwidget.model.states import ModelState
from qwidget.tape.tape import Interceptor
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.matching import Analysed, Matcher, NewOp
from qwidget.tape.tracing.tracer import Tracer, entry_point
from qwidget.trees import Path, map_leaves, printable, swap_leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Runner:
    """The user's model is borrowed for each run. `report` is told of the ops that no analysed batch reached."""

    def __init__(
        self, memory: CarriedState, intercept: Interceptor, analysed: Analysed, report: Callable[[list[NewOp]], None]
    ) -> None:
        self.float_model, self.memory = memory.float_model, memory
        self._intercept, self._analysed, self._report = intercept, analysed, report
        self._running: int | None = None  # the thread, which may come back here from a callback

    def forward(self, batch: Batch, arguments: Arguments | None = None) -> Any:
        """Call the model, or the user's `forward`, on `batch`; or the model on `arguments`, which `batch` describes."""
        if self._running == threading.get_ident():
            args, kwargs = arguments or batch.arguments(batch.tensors)
            return entry_point(self.float_model, batch)(*args, **kwargs)
        with self._run(batch) as tracer:
            tracer.matcher.is_whole_call = True
            with tracer.quantized_inputs(*arguments) if arguments else tracer.quantized_batch(batch) as (args, kwargs):
                return tracer.answer(lambda: entry_point(self.float_model, batch)(*args, **kwargs))

    def call(self, function: Callable[[], Any]) -> Any:
        if self._running == threading.get_ident():
            return function()
        with self._run(None) as tracer:
            return tracer.answer(function)

    @contextlib.contextmanager
    def _run(self, batch: Batch | None) -> Iterator["_Tracer"]:
        self.float_model.doubt_weights()
        matcher = Matcher(self.float_model, self._intercept, self._analysed)
        tracer = _Tracer(self.float_model, matcher, self._analysed)
        explaining = contextlib.nullcontext() if batch is None else tracer.explaining(batch)
        with measuring(self.float_model.device), explaining, tracer.borrowing(self.memory):
            try:
                self._running = threading.get_ident()
                yield tracer
            finally:
                self._running = None
        self._report(list(matcher.new_ops))

    def assign(self, module: nn.Module, name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            self.memory.private[id(value)] = value
        self.call(lambda: setattr(module, name, value))

    def private(self, value: Any) -> Any:
        """A copy of a container or helper object of the model takes its place in the memory, and is free to change."""
        if self._running == threading.get_ident():
            return value
        with self._editing():
            return self._replace([value])[0]

    def twin(self) -> "Runner":
        """One that starts from the same state, and then goes its own way."""
        twin = Runner(self.memory.copy(), self._intercept, self._analysed, self._report)
        if shared := [each for each in twin.memory.private.values() if not isinstance(each, str | int | float)]:
            twin.memory.private = {}
            with twin._editing():
                twin._replace(shared)
        return twin

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        memory = self.memory
        with self.float_model.borrowed(lambda _, forward: functools.partial(forward), memory.state) as unwrap:
            unwrap()
            yield
            memory.state = ModelState(self.float_model.modules, memory.private)
            memory.computed = {key: each for key, each in memory.computed.items() if key in memory.state.tensors}

    def _replace(self, values: list[Any]) -> list[Any]:
        memory = self.memory
        memo: dict[int, Any] = {id(module): module for module in self.float_model.model.modules()}

        def note(_: Path, tensor: Tensor) -> Tensor:
            memo[id(tensor)] = tensor if isinstance(tensor, nn.Parameter) else memory.current(tensor).detach().clone()
            return tensor

        map_leaves(values, Tensor, note)
        try:
            mine = copy.deepcopy(values, memo)
        except TypeError:  # it holds a lock, say, so it has to be shared
            return values
        for module in self.float_model.modules:
            attributes = vars(module)
            for name, value in list(attributes.items()):
                if id(value) in memo and not isinstance(value, Tensor | nn.Module):  # layers share a configuration
                    attributes[name] = memo[id(value)]
                    memory.private[id(attributes[name])] = attributes[name]
        return mine


class _Tracer(Tracer):
    def __init__(self, float_model: FloatModel, matcher: Matcher, analysed: Analysed) -> None:
        super().__init__(float_model, matcher)
        self.matcher, self._names = matcher, analysed.input_names
        if not analysed.has_unseen_code:  # stepping out of the watcher would be most of the cost of a call
            self._watcher, self.unwatched = contextlib.nullcontext(), contextlib.nullcontext

    def answer(self, function: Callable[[], Any]) -> Any:
        """The result in new containers, since the model's own are about to be put back, and in memory of its own."""

        def hand_over(_: Path, tensor: Tensor) -> Tensor:
            frozen = self._float_model.frozen(tensor)
            return frozen.detach().clone() if frozen is not tensor or frozen in self.matcher.writes else frozen.detach()

        with self.active():
            result = function()
        result = map_leaves(result, Tensor, hand_over)
        is_put_back = result in self._float_model.state and not isinstance(result, nn.Module)
        return copy.copy(result) if is_put_back else result

    @contextlib.contextmanager
    def quantized_batch(self, batch: Batch) -> Iterator[Arguments]:
        tensors = list(batch.tensors)
        for name, index in batch.inputs.items():
            tensors[index] = self.matcher.quantized_input(name, tensors[index])
        yield batch.arguments(tensors)

    @contextlib.contextmanager
    def quantized_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Arguments]:
        """The first argument is the model's to spoil. The others may be state that it updates, such as a cache."""
        originals: dict[int, tuple[Tensor, Tensor, int]] = {}

        def enter(path: Path, tensor: Tensor) -> Tensor:
            name = ".".join(path)
            moved = placed(path, tensor.detach() if tensor.requires_grad else tensor, device)
            given = self.matcher.quantized_input(self._names.get(name, name), moved)
            originals[id(given)] = given, tensor, version_of(given)
            return given

        def leave(_: Path, given: Tensor) -> Tensor:
            tensor, version = originals.get(id(given), (given, given, version_of(given)))[1:]
            if version_of(given) != version and storage_of(given) != storage_of(tensor):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(given)
            return tensor

        device, named = self._float_model.device, name_arguments(self._float_model.signature, args, kwargs)
        data, state = dict(itertools.islice(named.items(), 1)), dict(itertools.islice(named.items(), 1, None))
        try:
            with torch._C.DisableTorchFunction(), self.unwatched():
                values = list((map_leaves(data, Tensor, enter) | swap_leaves(state, Tensor, enter)).values())
            given = dict(zip(named, values, strict=True))
            yield tuple(values[: len(args)]), {key: given[printable(key)] for key in kwargs}
        finally:
            with torch._C.DisableTorchFunction(), self.unwatched():
                swap_leaves(state, Tensor, leave)

    def scoped(self, module: nn.Module, forward: Forward) -> Forward:
        scoped = super().scoped(module, forward)

        def whole_call(*args: Any, **kwargs: Any) -> Any:
            if self.matcher.is_whole_call or threading.get_ident() != self._thread:
                return scoped(*args, **kwargs)
            try:
                self.matcher.is_whole_call = True
                with self.quantized_inputs(args, kwargs) as (args, kwargs):
                    return scoped(*args, **kwargs)
            finally:
                self.matcher.is_whole_call = False

        return whole_call if module is self._float_model.root else scoped
