"""Running the real model on an exporter's symbolic tensors, with each call under the key that it has on the tapes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from qwidget.model.batches import Batch
from qwidget.model.float_model import FloatModel
from qwidget.ops import kinds
from qwidget.tape.tape import Interceptor, tensors_in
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
    """Notes what the model's code finds true of symbolic sizes, as in `if len(x) > 20`. An exporter leaves it out.

    `is_own_code` tells the model's tests from those that torch makes within a call, to choose a kernel.
    """

    def __init__(self, is_own_code: Callable[[], bool]) -> None:
        self.symbols: dict[tuple[str, int], sympy.Expr] = {}  # by the input's name and axis
        self.truths: dict[sympy.Basic, None] = {}
        self._is_own_code = is_own_code

    @contextlib.contextmanager
    def noting(self, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        sizes: dict[tuple[str, int], Any] = {
            (name, axis): n for name, x in inputs.items() for axis, n in enumerate(x.shape)
        }
        self.symbols = {axis: size.node.expr for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
        thread, decide = threading.get_ident(), torch.SymBool.__bool__

        def note(test: torch.SymBool) -> bool:
            expression, answer = test.node.expr, decide(test)
            if threading.get_ident() == thread and self._is_own_code():
                self.truths[expression if answer else sympy.Not(expression)] = None
            return bool(answer)

        try:
            torch.SymBool.__bool__ = note  # type: ignore[method-assign]
            yield
        finally:
            torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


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
