"""The model as torch's exporter sees it, with a placeholder wherever a recipe may have something to say.

The result does not depend on the recipe and holds no quantizable weight, so it is small and can be kept.
"""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from qwidget.backends.layout import Site
from qwidget.errors import QwidgetError
from qwidget.export.onnx.axes import Axis, Extent, specimen
from qwidget.export.onnx.biases import Fold, folds
from qwidget.graph import kinds
from qwidget.graph.batches import Batch
from qwidget.graph.environment import drawing_from, measuring
from qwidget.graph.float_model import FloatModel
from qwidget.graph.kinds import Kind
from qwidget.graph.symbolic import Lost, follow
from qwidget.graph.tape import Call, Tap, Tape, map_arguments
from qwidget.simulation.simulator import Simulator

OPSET = 21  # the first with 4-bit and 16-bit QuantizeLinear
DOMAIN = "qwidget"
ACTIVATION, BEFORE_RELU, WEIGHT, BIAS, OUTPUT = "Activation", "BeforeRelu", "Weight", "Bias", "Output"


class Inexpressible(QwidgetError):
    """The model has no faithful ONNX form, at least with these axes free."""


class Capture(NamedTuple):
    """Each placeholder in `model` has an `index` into `taps`, or into `outputs`."""

    model: onnx.ModelProto
    taps: list[Tap]
    inputs: list[str]  # the batch's names for the graph's inputs
    outputs: list[str]
    folds: dict[str, Fold]
    bounds: dict[Axis, tuple[float, float]]  # the sizes of a free axis for which the model's code takes this path


def capture(simulator: Simulator, extents: Sequence[Extent]) -> Capture:
    key = tuple(extents)
    found: Capture | None = simulator.cache.get("onnx", key)
    if found is None:
        found = _export(simulator, extents)
        simulator.cache.put("onnx", key, found, found.model.ByteSize())
    return found


def _export(simulator: Simulator, extents: Sequence[Extent]) -> Capture:
    float_model = simulator.float_model
    batch = specimen(simulator.examples[0].batch, extents)
    with measuring(float_model.device):
        folded = folds(simulator)
    run = _Run(simulator, batch, _Marker(simulator, folded))
    free = {axis for extent in extents for axis in extent.axes}
    tensors = {name: _portable(batch.tensors[index]).contiguous() for name, index in batch.inputs.items()}
    auto = torch.export.Dim.AUTO
    shapes = [{axis: auto for axis in range(x.dim()) if (name, axis) in free} for name, x in tensors.items()]
    try:
        with measuring(float_model.device), drawing_from(None, float_model.device), _quietly():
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
    if missed := [site for site in simulator.layout.sites if site.tap not in run.marker.taps]:
        raise Inexpressible(
            f"An ONNX graph holds one path through the model, and that of {batch.label} does not reach "
            f"{_listed([f'the {site.stub} of {site.name}' for site in missed])}. "
            "Analyse only batches that take the path to deploy."
        )
    bounds = _bounds(program, list(tensors))
    return Capture(ir.to_proto(program.model), list(run.marker.taps), list(tensors), run.outputs, folded, bounds)


def _bounds(program: torch.onnx.ONNXProgram, names: Sequence[str]) -> dict[Axis, tuple[float, float]]:
    """The exporter notes what a comparison such as `len(x) > 20` assumed, but leaves it out of the graph."""
    assert program.exported_program is not None
    ranges = {str(symbol): each for symbol, each in program.exported_program.range_constraints.items()}
    return {
        (name, axis): (float(each.lower), float(each.upper))
        for name, value in zip(names, program.model.graph.inputs, strict=True)
        for axis, size in enumerate(value.shape or ())
        if (each := ranges.get(str(size))) is not None
    }


def _correct_shapes(graph: ir.Graph) -> None:
    """A placeholder knows its source's shape best, and the optimizer would build a wrong one into the graph."""
    for node in graph:
        if (node.domain, node.op_type) == (DOMAIN, ACTIVATION) and (source := node.inputs[0]) and source.producer():
            source.shape = node.outputs[0].shape


class _Marker:
    """The interceptor that puts in the placeholders."""

    def __init__(self, simulator: Simulator, folds: dict[str, Fold]) -> None:
        layout, graph = simulator.layout, simulator.graph
        self.taps: dict[Tap, int] = {}
        self.running: Call | None = None
        self._graph = graph
        self._sites: dict[str, list[Site]] = {}
        for site in layout.sites:
            self._sites.setdefault(site.tap.key, []).append(site)
        self._folds = folds
        self._folded = {key for fold in folds.values() for key in fold.keys}
        ops = [op for op in layout.ops if op.result]
        # A placeholder is a copy, so a later write to the memory behind one would be lost.
        written = {key for tape in graph.tapes for key in _views_written_later(tape)}
        self._results = {op.result for op in ops if op.keys[-1] not in written}
        self._results |= {site.tap for site in layout.sites if site.tap.is_result}
        self._relus = {op.keys[-1]: op.result for op in ops if op.fused and op.fused_types[-1] in kinds.RELUS}

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        self.running = call
        result = self._intercept(call, operands)
        self.running = None
        return result

    def _intercept(self, call: Call, operands: list[Tensor]) -> Any:
        if call.key in self._folded:
            return self._mark_results(call, operands, operands[0])
        if call.key in self._graph.names or call.key in self._sites:
            return self._mark_results(call, operands, self._run(call, operands))
        tape, node = next(self._graph.appearances(call.key), (None, None))
        if tape and node and node.kind is Kind.GUARD and tape.activations.isdisjoint(node.inputs):
            return node.expected  # such as `self.temperature.item()`, which a symbolic tensor cannot answer
        return call.run(operands)

    def _run(self, call: Call, operands: list[Tensor]) -> Any:
        if relu := self._relus.get(call.key):
            operands[0] = _placeholder(BEFORE_RELU, self._index(relu), operands[0])
        for site in self._sites.get(call.key, ()):
            if not site.tap.is_result:
                index, x = self._index(site.tap), operands[site.tap.position]
                operands[site.tap.position] = (
                    _constant(WEIGHT, index, x, site.shape) if site.is_weight else _placeholder(ACTIVATION, index, x)
                )
        if call.key not in self._folds:
            return call.run(operands)
        bias = _constant(BIAS, self._index(Tap(call.key, 2, False)), operands[1], self._folds[call.key].bias.shape)
        args, kwargs = call.fill(operands)
        return call.func(*args[:2], bias, *args[3:], **kwargs)

    def _mark_results(self, call: Call, operands: list[Tensor], result: Any) -> Any:
        positions = iter(range(1 << 30))

        def mark(x: Tensor) -> Tensor:
            tap = Tap(call.key, next(positions))
            is_index = call.op_type in kinds.ORDERINGS and not x.is_floating_point()
            if tap not in self._results and not is_index:
                return x
            # The exporter gives a recurrent layer's output the length of this batch, though ONNX's op takes any.
            is_sequence = call.op_type in kinds.RECURRENT and tap.position == 0
            shape = (*operands[0].shape[:-1], x.shape[-1]) if is_sequence else x.shape
            return _placeholder(ACTIVATION, self._index(tap), x, shape)

        return map_arguments(result, Tensor, mark)

    def _index(self, tap: Tap) -> int:
        return self.taps.setdefault(tap, len(self.taps))


def _views_written_later(tape: Tape) -> list[str]:
    memory: dict[int, int] = {}
    last_write: dict[int, int] = {}
    views = []
    for position, node in enumerate(tape.nodes):
        if node.inputs and (not node.fresh or node.kind is Kind.ALIAS):
            source = node.inputs[node.call.writes or 0]
            base = memory.get(source, source)
            memory |= dict.fromkeys(node.outputs, base)
            if node.call.writes is not None:
                last_write[base] = position
            elif node.kind is Kind.MOVE:
                views.append((position, base))
    return [tape.nodes[position].call.key for position, base in views if last_write.get(base, -1) > position]


def _placeholder(kind: str, index: int, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = x.shape if shape is None else shape
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", [x], {"index": index}, dtype=x.dtype, shape=shape, version=1)


def _constant(kind: str, index: int, like: Tensor, shape: Sequence[int]) -> Tensor:
    """A placeholder that takes only its dtype and device from `like`."""
    return _placeholder(kind, index, like.new_zeros(()), shape)


class _Run:
    """The exporter's one run of the model, and what came of it."""

    def __init__(self, simulator: Simulator, batch: Batch, marker: _Marker) -> None:
        self.marker = marker
        self.outputs: list[str] = []
        self.failure: Lost | None = None
        self._float_model, self._batch, self._has_run = simulator.float_model, batch, False

    def __call__(self, tensors: list[Tensor], constants: dict[int, Tensor]) -> list[Tensor]:
        if self._has_run:  # after a failure, some versions of the exporter try again in ways that freeze a branch
            raise RuntimeError("The model could not be traced symbolically.")
        self._has_run = True
        inputs = dict(zip(self._batch.inputs, tensors, strict=True))
        try:
            outputs = follow(self._float_model, self._batch, inputs, constants, self.marker)
        except Lost as error:
            self.failure = error
            raise
        self.outputs = list(outputs)
        return [_placeholder(OUTPUT, index, x) for index, x in enumerate(outputs.values())]


class _Exportable(nn.Module):
    """Holds the frozen tensors as its own, and keeps the model out of the exporter's sight."""

    def __init__(self, float_model: FloatModel, run: _Run) -> None:
        super().__init__()
        self._run = torch.compiler.disable(run.__call__)
        self._names: dict[int, str] = {}
        for number, (key, held) in enumerate(list(float_model.constants.items())):
            self._names[key] = f"{re.sub(r'[^0-9A-Za-z]', '_', held.name)}_{number}"
            self.register_buffer(self._names[key], _portable(held.frozen))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self._run(tensors, {key: getattr(self, name) for key, name in self._names.items()})


def _portable(tensor: Tensor) -> Tensor:
    """ONNX Runtime has few kernels for these two."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float64) else tensor


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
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
        where = _listed([f"{op.name} ({op.op_type})" for op in culprits])
    elif call and (found := next(graph.appearances(call.key), None)):
        tape, node = found
        where = f"the call of {call.op_type} in {node.scope.path or 'the model'}"
        sources = (tape.nodes[tape.producer[slot]].call.key for slot in node.inputs if slot in tape.producer)
        if names := [graph.names[key] for key in sources if key in graph.names]:
            where += f", on the result of {_listed(names)}"
        if node.kind in (Kind.GUARD, Kind.OPAQUE):
            text, cure = "it hands a tensor's values to Python", "Keep them in tensors, with torch.where for a branch."
    else:
        where = (isinstance(failure, Lost) and str(failure)) or "the model"
        text = graph.tapes[0].obstacle or text
    return Inexpressible(f"ONNX cannot express {where}: {text.rstrip('.')}. {cure}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
