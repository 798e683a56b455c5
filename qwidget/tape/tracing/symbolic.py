"""Running the real model on an exporter's symbolic tensors, with each call under the key that it has on the tapes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import sympy
import torch
from torch import Tensor

from qwidget.model.batches import Batch
from qwidget.model.float_model import FloatModel
from qwidget.ops import kinds
from qwidget.tape.tape import Call, Interceptor, tensors_in
from qwidget.tape.tracing.recorder import Recorder
from qwidget.tape.tracing.tracer import Tracer, entry_point
from qwidget.trees import names_of, take_apart


class Lost(Exception):
    """The model cannot run on symbolic tensors. The message is the path of the module that failed."""


def follow(
    float_model: FloatModel,
    batch: Batch,
    inputs: Mapping[str, Tensor],
    constants: Mapping[int, Tensor],
    intercept: Interceptor,
) -> dict[str, Tensor]:
    """The model's outputs by name, for a batch like `batch` that holds `inputs`.

    `constants` stand in for `float_model.constants`. No size is read, so all of them stay symbolic.
    """
    follower = _Follower(float_model, intercept, constants)
    tracer = _SymbolicTracer(float_model, follower)
    tensors = list(batch.tensors)
    for name, tensor in inputs.items():
        tensors[batch.inputs[name]] = follower.enter_input(name, tensor)
    args, kwargs = batch.arguments(tensors)
    try:
        with float_model.borrowed(tracer.scoped), _symbolic_len(float_model), tracer:
            result = entry_point(float_model, batch)(*args, **kwargs)
    except Exception as error:
        raise Lost(tracer.failed_in) from error
    _, paths, results = take_apart(result)
    return {name: constants.get(id(x), x) for name, x in zip(names_of(paths), results, strict=True)}


class SizeTests:
    """Notes what the model's code took for true of symbolic sizes, which an exporter leaves out of its graph.

    That is each test such as `len(x) > 20`, and each size that decided a Python number, such as how many parts
    `split` gives. What torch assumes within a call that returns one tensor, to choose a kernel, does not count.
    """

    def __init__(self) -> None:
        self.symbols: dict[tuple[str, int], sympy.Expr] = {}  # by the input's name and axis
        self.truths: dict[sympy.Basic, None] = {}
        self._environment: Any = None
        self._met: set[int] = set()  # the ids of torch's assumptions so far
        self._is_in_a_call = False

    def around(self, intercept: Interceptor) -> Interceptor:
        def run(call: Call, operands: list[Tensor]) -> Any:
            self._read_assumptions(are_own=True)
            self._is_in_a_call = True
            result = intercept(call, operands)
            self._is_in_a_call = False
            self._read_assumptions(are_own=not isinstance(result, Tensor) and call.op_type not in kinds.RECURRENT)
            return result

        return run

    @contextlib.contextmanager
    def noting(self, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        for name, x in inputs.items():
            for axis, size in enumerate(cast(tuple[Any, ...], x.shape)):
                if isinstance(size, torch.SymInt):
                    self.symbols[name, axis], self._environment = size.node.expr, size.node.shape_env
        thread, decide = threading.get_ident(), torch.SymBool.__bool__
        self._read_assumptions(are_own=False)

        def note(test: torch.SymBool) -> bool:
            """Torch keeps no guard for a test that its earlier assumptions settle, such as `len(x) == 1`."""
            expression, answer = test.node.expr, decide(test)
            if threading.get_ident() == thread and not self._is_in_a_call:
                self.truths[expression if answer else sympy.Not(expression)] = None
            return bool(answer)

        try:
            torch.SymBool.__bool__ = note  # type: ignore[method-assign]
            yield
        finally:
            torch.SymBool.__bool__ = decide  # type: ignore[method-assign]
        self._read_assumptions(are_own=True)

    def _read_assumptions(self, *, are_own: bool) -> None:
        """Those that torch has made since the last reading."""
        if self._environment is not None:
            for each in (*self._environment.guards, *self._environment.deferred_runtime_asserts.get(None, ())):
                if are_own and id(each) not in self._met:
                    self.truths[each.expr] = None
                self._met.add(id(each))


class _SymbolicTracer(Tracer):
    unwatched = contextlib.nullcontext  # the dispatch modes that are on are the exporter's


class _Follower(Recorder):
    def __init__(self, float_model: FloatModel, intercept: Interceptor, constants: Mapping[int, Tensor]) -> None:
        super().__init__(float_model, intercept)
        self._constants = constants

    def frozen(self, tensor: Tensor) -> Tensor:
        return self._constants.get(id(tensor), tensor)

    def record(self, func: Callable[..., Any], op_type: str, writes: bool, place: str, args: Any, kwargs: Any) -> Any:
        if op_type in kinds.DETACHES and not writes:  # `.data` hides a tensor from the exporter
            func = Tensor.detach
        call, originals = self.describe(func, op_type, writes, place, args, kwargs)
        inputs = tuple(self.slot_of(tensor) for tensor in originals)
        operands = [self.frozen(tensor) for tensor in originals]
        result = self._intercept(call, list(operands))
        if call.writes is not None and isinstance(result, Tensor) and result is not operands[call.writes]:
            result = operands[call.writes].copy_(result)
        # Later keys depend on where a weight came from. Writes are the exporter's to follow.
        self._append(call, kinds.kind_of(call, len(operands)), inputs, tensors_in(result))
        return result


@contextlib.contextmanager
def _symbolic_len(float_model: FloatModel) -> Iterator[None]:
    """Python turns the result of `len(x)` into a plain number, which would fix the batch size.

    So the name is shadowed, in the few Python modules where the traced runs used it on a tensor.
    """
    thread = threading.get_ident()

    def length(x: Any) -> int:
        return x.shape[0] if threading.get_ident() == thread and isinstance(x, Tensor) and x.dim() else len(x)

    namespaces = [each for each in float_model.len_callers.values() if "len" not in each]
    try:
        for namespace in namespaces:
            namespace["len"] = length
        yield
    finally:
        for namespace in namespaces:
            namespace.pop("len", None)
