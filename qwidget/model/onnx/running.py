"""One pass through a graph, as torch calls that the tracer can record."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qwidget.errors import QwidgetError, is_out_of_memory
from qwidget.model.onnx.known import Known, constant
from qwidget.model.onnx.ops.table import scalar
from qwidget.model.onnx.runtime import Kernel, onnxruntime
from qwidget.model.onnx.steps import CONTROL_FLOW, MARK, RANDOM, Form, Program, Step, reads
from qwidget.model.programs import enter_scope, name_tensors, off_tape

_CPU = torch.device("cpu")


class Pass:
    """`values` holds what has been computed. Unless `keep`, a value goes once its last reader has run."""

    def __init__(self, program: Program, device: torch.device, *, keep: bool = False) -> None:
        self.values: dict[ir.Value, Any] = dict(program.constants)
        self.branches: list[bool] = []
        self._program, self._device, self._keep = program, device, keep
        self._entered: dict[int, tuple[Known, Tensor]] = {}

    def outputs(self, feeds: Mapping[str, Tensor]) -> dict[str, Any]:
        graph = self._program.file.model.graph
        self.values |= {value: feeds[str(value.name)] for value in graph.inputs if value.name in feeds}
        name_tensors(feeds)
        results = self._graph(graph)
        enter_scope()
        return {value.name or "": self.tensor(x) for value, x in zip(graph.outputs, results, strict=True)}

    def _graph(self, graph: ir.Graph) -> list[Any]:
        steps = self._program.steps[graph]
        for step in steps:
            self.run(step)
            for value in () if self._keep else step.frees:
                self.values.pop(value, None)
        return [self.values[value] for value in graph.outputs]

    def run(self, step: Step) -> None:
        node = step.node
        inputs = [None if value is None else self.values[value] for value in step.inputs]
        try:
            results = self._results(step, inputs)
        except Exception as error:
            if isinstance(error, QwidgetError) or is_out_of_memory(error):
                raise
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs if isinstance(x, Tensor | Known))
            raise QwidgetError(
                f"The node {step.name!r} ({node.op_type}) of {self._program.file.name} cannot run on inputs of shapes "
                f"{shapes or '()'}: {str(error).strip()[:400]}\nCheck the shapes and values of the batch."
            ) from error
        made = {value: x for value, x in zip(node.outputs, results, strict=False) if value.name}
        self.values |= made
        read = zip(step.inputs, inputs, strict=True)
        entered = {value: self._entered[id(x)][1] for value, x in read if value and id(x) in self._entered}
        if tensors := {value.name or "": x for value, x in (entered | made).items() if isinstance(x, Tensor)}:
            name_tensors(tensors)

    def _results(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        node = step.node
        is_known = node.op_type not in (*RANDOM, *CONTROL_FLOW) and all(isinstance(x, Known | None) for x in inputs)
        if is_known and node.op_type == MARK:  # the quantizer of a single number loses nothing
            is_known = math.prod(inputs[0].shape) == 1
        if not is_known or step.function is None:
            enter_scope(step.module, 0, (f"onnx.{node.op_type}",), False, step.name)
        if node.op_type in CONTROL_FLOW:
            return self._if(node, *inputs) if node.op_type == "If" else self._loop(node, *inputs)
        try:
            results = off_tape(lambda: self._known(step, inputs)) if is_known else self._call(step, inputs)
        except NotImplementedError:
            enter_scope(step.module, 0, (f"onnx.{node.op_type}",), False, step.name)
            return self._in_runtime(step)
        is_whole = all(
            x is not None or not value.uses()
            for value, x in itertools.zip_longest(node.outputs, results[: len(node.outputs)])
        )
        return results if is_whole else self._in_runtime(step)

    def _call(self, step: Step, inputs: list[Any], device: torch.device | None = None) -> tuple[Any, ...]:
        if step.function is None:
            raise NotImplementedError
        # One input has to stay a tensor, and a constant of higher rank would change the shape of the result.
        rank = max((x.dim() for x in inputs if isinstance(x, Tensor)), default=-1) if "operand" in step.forms else -1
        arguments = [self._as(form, x, rank) for form, x in zip(step.forms, inputs, strict=True)]
        result = step.function(*arguments, **({"device": device or self._device} if step.takes_device else {}))
        return result if isinstance(result, tuple) else (result,)

    def _known(self, step: Step, inputs: list[Any]) -> tuple[Any, ...]:
        results = self._call(step, [None if x is None else x.tensor for x in inputs], _CPU)
        return tuple(_as_known(x) for x in results)

    def _as(self, form: Form, x: Any, rank: int) -> Any:
        if form == "numbers":
            return _numbers(x)
        if form == "operand" and isinstance(x, Known) and math.prod(x.shape) == 1 and len(x.shape) <= rank:
            return self.tensor(x) if x.dtype == torch.bool else scalar(x.numbers)
        return self.tensor(x)

    def tensor(self, x: Any) -> Any:
        if isinstance(x, list):
            return list(map(self.tensor, x))
        if not isinstance(x, Known):
            return x
        if id(x) not in self._entered:
            self._entered[id(x)] = x, constant(x, self._device)
        return self._entered[id(x)][1]

    def _in_runtime(self, step: Step) -> list[Any]:
        feeds = {value.name or "": self.tensor(self.values[value]) for value in reads(step.node)}
        results = iter(onnxruntime(Kernel.of(step.node, self._program.opsets, feeds, self._device), *feeds.values()))
        return [next(results) if value.name else None for value in step.node.outputs]

    def _if(self, node: ir.Node, condition: Any) -> list[Any]:
        self.branches.append(bool(scalar(_numbers(condition))))
        return self._graph(node.attributes["then_branch" if self.branches[-1] else "else_branch"].as_graph())

    def _loop(self, node: ir.Node, limit: Any = None, condition: Any = None, *carried: Any) -> list[Any]:
        body = node.attributes["body"].as_graph()
        is_counted, scanned = condition is None, []
        condition = off_tape(lambda: Known(torch.tensor(True))) if is_counted else condition
        for turn in itertools.count() if limit is None else range(scalar(_numbers(limit))):
            if not (is_counted and limit is not None) and not scalar(_numbers(condition)):
                break
            self.values |= dict(zip(body.inputs, (Known.of(turn), condition, *carried), strict=True))
            condition, *results = self._graph(body)
            carried = tuple(results[: len(carried)])
            scanned.append(self.tensor(results[len(carried) :]))
        stacks = [torch.stack(each) for each in zip(*scanned, strict=True)]
        return [*carried, *(stacks or [torch.zeros(0, device=self._device)] * (len(node.outputs) - len(carried)))]


def _numbers(x: Any) -> Any:
    return x.numbers if isinstance(x, Known) else x.tolist() if isinstance(x, Tensor) else x


def _as_known(x: Any) -> Any:
    return Known(x) if isinstance(x, Tensor) else list(map(_as_known, x)) if isinstance(x, list) else x
