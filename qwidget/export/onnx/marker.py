"""The interceptor that puts a placeholder wherever a recipe may have something to say."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qwidget.export.layers import Deployment
from qwidget.export.onnx.lowered import ACTIVATION, BEFORE_RELU, CONSTANT, DOMAIN, WEIGHT
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Site
from qwidget.tape.tape import Call, Port, Tape, map_arguments

WIDENED = (torch.bfloat16, torch.float64)  # to float32, since ONNX Runtime has few kernels for these two


class Marker:
    def __init__(self, simulator: Simulator, deployment: Deployment) -> None:
        layout, graph = simulator.layout, simulator.graph
        self.ports: dict[Port, int] = {}
        self.displaced: set[str] = set()  # the keys of calls that the model made on another line
        self.running: Call | None = None
        self._graph = graph
        self._sites: dict[str, list[Site]] = {}
        for site in layout.sites:
            self._sites.setdefault(site.port.key, []).append(site)
        self._constants: dict[str, dict[Port, torch.Size]] = {}
        for port, tensor in deployment.constants.items():
            self._constants.setdefault(port.key, {})[port] = tensor.shape
        self._folded = deployment.folded
        self._device = simulator.float_model.device.type
        calls = [node.call for node in simulator.examples.tape(0).nodes]
        self._layers_to_come = dict.fromkeys(call.key for call in calls if call.op_type in kinds.WEIGHTED)
        self._sites_to_come = {call.key: call for call in calls if call.key in self._sites}
        ops = [op for op in layout.ops if op.result]
        # A placeholder is a copy, so a later write to the memory behind one would be lost.
        written = {key for tape in graph.tapes for key in _views_written_later(tape)}
        self._results = {op.result for op in ops if op.keys[-1] not in written}
        self._results |= {site.port for site in layout.sites if site.port.is_result}
        self._relus = {op.keys[-1]: op.result for op in ops if op.fused and op.fused_types[-1] in kinds.RELUS}

    @property
    def unreached(self) -> set[str]:
        """The keys of the steps that the exporter's run has left out, or made on another line."""
        return {port.key for port in self._results if port and port not in self.ports}

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        self.running = call = _on_the_cpu(_in_float32(self._as_on_the_tape(call)), self._device)
        is_autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") in WIDENED
        with torch.autocast("cpu", enabled=False) if is_autocast else contextlib.nullcontext():
            result = self._intercept(call, operands)
        self.running = None
        return result

    def _as_on_the_tape(self, call: Call) -> Call:
        """The call under the key that it has on the tapes, where the exporter's run gives it another."""
        if not any(self._graph.appearances(call.key)):
            if call.op_type in kinds.WEIGHTED:  # its key tells where its weight came from, which an array hides
                twins = [key for key in self._layers_to_come if _stem(key) == _stem(call.key)]
            else:  # a model may make the next quantized step on another line when it is exported, as T5 does
                due = itertools.islice(self._sites_to_come.values(), 1)
                twins = [each.key for each in due if _is_the_same_step(each, call)]
                self.displaced.update(twins)
            call = dataclasses.replace(call, key=next(iter(twins), call.key))
        self._layers_to_come.pop(call.key, None)
        self._sites_to_come.pop(call.key, None)
        return call

    def _intercept(self, call: Call, operands: list[Tensor]) -> Any:
        if call.key in self._folded:
            return self._mark_results(call, operands, operands[0])
        if call.key in self._graph.names or call.key in self._sites or call.key in self._constants:
            return self._mark_results(call, operands, self._run(call, operands))
        tape, node = next(self._graph.appearances(call.key), (None, None))
        if tape and node and node.kind is Kind.GUARD and tape.activations.isdisjoint(node.inputs):
            return node.expected  # such as `self.temperature.item()`, which a symbolic tensor cannot answer
        return call.run(operands)

    def _run(self, call: Call, operands: list[Tensor]) -> Any:
        if relu := self._relus.get(call.key):
            operands[0] = placeholder(BEFORE_RELU, self._index(relu), operands[0])
        for site in self._sites.get(call.key, ()):
            if not site.port.is_result:
                index, x = self._index(site.port), operands[site.port.position]
                operands[site.port.position] = (
                    _constant(WEIGHT, index, x, site.shape) if site.is_weight else placeholder(ACTIVATION, index, x)
                )
        for port, shape in self._constants.get(call.key, {}).items():
            if port.position < len(operands):
                operands[port.position] = _constant(CONSTANT, self._index(port), operands[port.position], shape)
            else:  # a bias for a layer that has none
                bias = _constant(CONSTANT, self._index(port), operands[1], shape)
                args, kwargs = call.fill(operands)
                return call.func(*args[:2], bias, *args[3:], **kwargs)
        return call.run(operands)

    def _mark_results(self, call: Call, operands: list[Tensor], result: Any) -> Any:
        positions = iter(range(1 << 30))

        def mark(x: Tensor) -> Tensor:
            port = Port(call.key, next(positions))
            is_index = call.op_type in kinds.ORDERINGS and not x.is_floating_point()
            if port not in self._results and not is_index:
                return x
            # The exporter gives a recurrent layer's output the length of this batch, though ONNX's op takes any.
            is_sequence = call.op_type in kinds.RECURRENT and port.position == 0
            shape = (*operands[0].shape[:-1], x.shape[-1]) if is_sequence else x.shape
            return placeholder(ACTIVATION, self._index(port), x, shape)

        return map_arguments(result, Tensor, mark)

    def _index(self, port: Port) -> int:
        return self.ports.setdefault(port, len(self.ports))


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


def placeholder(kind: str, index: int, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = x.shape if shape is None else shape
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", [x], {"index": index}, dtype=x.dtype, shape=shape, version=1)


def _constant(kind: str, index: int, like: Tensor, shape: Sequence[int]) -> Tensor:
    """A placeholder that takes only its dtype and device from `like`."""
    return placeholder(kind, index, like.new_zeros(()), shape)


def _in_float32(call: Call) -> Call:
    if call.func in (Tensor.bfloat16, Tensor.double):
        return dataclasses.replace(call, func=Tensor.float)
    given = call.args, call.kwargs
    args, kwargs = map_arguments(given, torch.dtype, lambda dtype: torch.float32 if dtype in WIDENED else dtype)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def _on_the_cpu(call: Call, device_type: str) -> Call:
    """The export runs on copies on the CPU, even where the model's code names its device."""
    if call.func is Tensor.cuda:
        return dataclasses.replace(call, func=Tensor.cpu, args=call.args[:1], kwargs={})

    def moved(argument: str | torch.device) -> str | torch.device:
        return "cpu" if str(argument).partition(":")[0] == device_type else argument

    args, kwargs = map_arguments((call.args, call.kwargs), (str, torch.device), moved)
    if call.func is Tensor.to:  # `map_arguments` passes over the texts in a tuple
        args = tuple(moved(each) if isinstance(each, str) else each for each in args)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def _is_the_same_step(first: Call, second: Call) -> bool:
    """Whether one call of a module makes both, with the same function and plain arguments."""
    traits = [(each.key.split("|")[:3], each.func, str(each.args), str(each.kwargs)) for each in (first, second)]
    return traits[0] == traits[1]


def _stem(key: str) -> str:
    """The key of a layer's call, less the word for its weights and its count."""
    return key.rsplit("|", 2)[0]
