"""The model as torch's exporter sees it, with a placeholder wherever a recipe may have something to say.

The result does not depend on dtypes or ranges and holds no quantizable weight, so it is small and can be kept.
"""

import contextlib
import functools
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.export.layers import Deployment, listed
from qwidget.export.onnx.axes import Extent, specimen
from qwidget.export.onnx.conditions import Condition
from qwidget.export.onnx.lowered import ACTIVATION, DOMAIN, OUTPUT, Capture, Inexpressible
from qwidget.export.onnx.marker import WIDENED, Marker, placeholder
from qwidget.export.onnx.naming import name_exported
from qwidget.model.batches import Batch
from qwidget.model.constants import BORROWING
from qwidget.model.environment import drawing_from, measuring
from qwidget.model.float_model import FloatModel
from qwidget.model.turns import turn
from qwidget.ops.kinds import Kind
from qwidget.simulation.running.simulator import Simulator
from qwidget.tape.tape import Call, Port
from qwidget.tape.tracing.symbolic import Lost, SizeTests, follow

_CPU = torch.device("cpu")
OPSET = 21  # the first with 4-bit and 16-bit QuantizeLinear


def capture(simulator: Simulator, deployment: Deployment, extents: Sequence[Extent]) -> Capture:
    key = tuple(extents), frozenset(deployment.constants)
    found: Capture | None = simulator.cache.get("onnx", key)
    if found is None:
        with turn(), BORROWING, simulator.float_model.unverified():  # a checksum cannot be taken under the exporter
            found = _export(simulator, deployment, extents)
        simulator.cache.put("onnx", key, found, _size(found.model))
    return found


def _size(model: ir.Model) -> int:
    return sum(each.const_value.nbytes for each in model.graph.initializers.values() if each.const_value)


def _export(simulator: Simulator, deployment: Deployment, extents: Sequence[Extent]) -> Capture:
    float_model = simulator.float_model
    batch = specimen(simulator.examples[0].batch, extents)
    run = _Run(simulator, batch, Marker(simulator, deployment))
    free = {axis for extent in extents for axis in extent.axes}
    tensors = {name: _for_export(batch.tensors[index]).contiguous() for name, index in batch.inputs.items()}
    auto = torch.export.Dim.AUTO
    shapes = [{axis: auto for axis in range(x.dim()) if (name, axis) in free} for name, x in tensors.items()]
    try:
        with measuring(_CPU), drawing_from(None, float_model.device), quietly():
            program = torch.onnx.export(
                _Exportable(float_model, run).eval(),
                (list(tensors.values()),),
                dynamic_shapes=(shapes,) if free else None,
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            _correct_shapes(program.model.graph)
            program.optimize()
    except Exception as error:
        failure = run.failure or error
        raise _explain(simulator, failure, run.marker.running) from failure
    if missed := [site for site in simulator.layout.sites if site.port not in run.marker.ports]:
        # Fewer free axes can help only if the batch was resized for them.
        raise (QwidgetError if batch.label == simulator.examples[0].batch.label else Inexpressible)(
            f"An ONNX graph holds one path through the model, and that of {batch.label} does not reach "
            f"{listed([f'the {site.stub} of {site.name}' for site in missed])}. "
            "Analyse only batches that take the path to deploy."
        )
    axes = {symbol: axis for axis, symbol in reversed(run.sizes.symbols.items())}
    tests = (each for each in run.sizes.truths if each.free_symbols and each.free_symbols <= axes.keys())
    conditions = list(dict.fromkeys(Condition.of(each, axes) for each in tests))
    passes.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of the user's files
    ports = list(run.marker.ports)
    name = functools.partial(name_exported, simulator, ports, list(tensors), run.outputs)
    unchecked = _after_displaced(simulator, run.marker.displaced | run.marker.unreached)
    return Capture(program.model, ports, run.outputs, name, unchecked, conditions)


def _after_displaced(simulator: Simulator, keys: set[str]) -> set[Port]:
    """On another line, a model may also spread a result over the batch, as T5 does its mask. Moves hand that on."""
    names = {op.name for op in simulator.layout.ops if keys.intersection(op.keys)}
    for op in simulator.layout.ops:
        if op.moves and not names.isdisjoint(op.sources):
            names.add(op.name)
    return {op.result for op in simulator.layout.ops if op.name in names and op.result}


def _correct_shapes(graph: ir.Graph) -> None:
    """A placeholder knows its source's shape best, and the optimizer would build a wrong one into the graph."""
    for node in graph:
        if (node.domain, node.op_type) == (DOMAIN, ACTIVATION) and (source := node.inputs[0]) and source.producer():
            source.shape = node.outputs[0].shape


class _Run:
    """The exporter's one run of the model, and what came of it."""

    def __init__(self, simulator: Simulator, batch: Batch, marker: Marker) -> None:
        self.marker = marker
        self.outputs: list[str] = []
        self.sizes = SizeTests()
        self.failure: Lost | None = None
        self._float_model, self._batch, self._has_run = simulator.float_model, batch, False

    def __call__(self, tensors: list[Tensor], constants: dict[int, Tensor]) -> list[Tensor]:
        if self._has_run:  # after a failure, some versions of the exporter try again in ways that freeze a branch
            raise RuntimeError("The model could not be traced symbolically.")
        self._has_run = True
        inputs = dict(zip(self._batch.inputs, tensors, strict=True))
        try:
            with self.sizes.noting(inputs):
                outputs = follow(self._float_model, self._batch, inputs, constants, self.sizes.around(self.marker))
        except Lost as error:
            self.failure = error
            raise
        self.outputs = list(outputs)
        return [placeholder(OUTPUT, index, x) for index, x in enumerate(outputs.values())]


class _Exportable(nn.Module):
    """Holds the frozen tensors as its own, and keeps the model out of the exporter's sight."""

    def __init__(self, float_model: FloatModel, run: _Run) -> None:
        super().__init__()
        self._run = torch.compiler.disable(run.__call__)
        self._names: dict[int, str] = {}
        for number, (key, held) in enumerate(list(float_model.constants.items())):
            self._names[key] = f"{re.sub(r'[^0-9A-Za-z]', '_', held.name)}_{number}"
            self.register_buffer(self._names[key], _for_export(held.frozen))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self._run(tensors, {key: getattr(self, name) for key, name in self._names.items()})


def _for_export(tensor: Tensor) -> Tensor:
    """On the CPU, where torch makes the placeholders."""
    return tensor.to("cpu", torch.float32 if tensor.dtype in WIDENED else tensor.dtype)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints a whole graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _explain(simulator: Simulator, failure: Exception, call: Call | None) -> Inexpressible:
    """`call` is the one in which tracing stopped, if it stopped in one."""
    ops, graph = simulator.layout.ops, simulator.graph
    text = next(iter(str(_root_cause(failure)).strip().splitlines()), "")[:300]
    cure = "Rewrite that step with ops that ONNX has, or use forward= to export the part before it."
    if isinstance(failure, Lost):
        culprits = [op for op in ops if call and call.key in op.keys]
    else:
        culprits = [op for op in ops if re.search(rf"[.:]_?(linalg_|special_)?{op.op_type}\b", text)]
    if culprits:
        where = listed([f"{op.name} ({op.op_type})" for op in culprits])
    elif call and (found := next(graph.appearances(call.key), None)):
        tape, node = found
        where = f"the call of {call.op_type} in {node.scope.path or 'the model'}"
        sources = (tape.nodes[tape.producer[slot]].call.key for slot in node.inputs if slot in tape.producer)
        if names := [graph.names[key] for key in sources if key in graph.names]:
            where += f", on the result of {listed(names)}"
        if node.kind in (Kind.GUARD, Kind.OPAQUE):
            text, cure = "it hands a tensor's values to Python", "Keep them in tensors, with torch.where for a branch."
    else:
        where = (isinstance(failure, Lost) and str(failure)) or "the model"
        text = graph.tapes[0].obstacle or text
    return Inexpressible(f"ONNX cannot express {where}: {text.rstrip('.')}. {cure}")
