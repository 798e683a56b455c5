"""A module that runs a plan on new inputs."""

import copy
import dataclasses
import warnings
from typing import Any

from torch import nn

from qwidget.graph.batches import Batch, bound_batch, make_batch, with_tensors
from qwidget.graph.environment import measuring
from qwidget.graph.graph import Graph
from qwidget.graph.kinds import Kind
from qwidget.graph.tape import Tape
from qwidget.graph.tracer import trace
from qwidget.graph.trees import Hole, put_together, take_apart
from qwidget.recipes.setting import Setting
from qwidget.simulation.injector import Injector
from qwidget.simulation.simulator import Simulator


class QuantizedModel(nn.Module):
    """The model with fake quantization, for inference. It has no parameters of its own to train or move."""

    def __init__(self, simulator: Simulator, setting: Setting) -> None:
        super().__init__()
        self._float_model = simulator.float_model
        self._injector = Injector(simulator.weights, setting)
        self._known = frozenset(simulator.graph.keys)
        tape = simulator.graph.tapes[0]
        self._read = {
            name for name, slot in tape.inputs.items() if tape.readers[tape.nodes[tape.readers[slot][0]].outputs[0]]
        }
        self._takes_tensors = bool(tape.inputs)
        self._takes_one_tensor = isinstance(simulator.examples[0].batch.skeleton, Hole)
        self._batch_names = {parameter: name for name, parameter in tape.input_names.items()}
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with measuring(self._float_model.device):
            traced = trace(self._float_model, self._batch(args, kwargs), self._injector)
        self._warn_of_new_ops(traced.tape)
        return put_together(traced.skeleton, list(traced.outputs.values()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedModel":
        """Copies share the frozen weights and the recipe, which never change."""
        memo.update({id(self._float_model): self._float_model, id(self._injector): self._injector})
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _warn_of_new_ops(self, tape: Tape) -> None:
        if self._known.issuperset(tape.index):
            return
        graph = Graph([tape])
        new = {key: graph.find(key)[1] for key in graph.names if key not in self._known}
        if names := [graph.names[k] for k, n in new.items() if n.kind is Kind.COMPUTE and tape.is_float(n.outputs[0])]:
            warnings.warn(
                f"qwidget: this input reaches ops that no analysed batch did, and they run in float: "
                f"{', '.join(names[:3])}{', ...' * (len(names) > 3)}. Calibrate on data that takes this path.",
                stacklevel=1,
            )

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if self._float_model.forward is not None and len(args) == 1 and not kwargs:
            batch = make_batch(self._float_model, args[0], "the batch")
            # Is it shaped like the batches that `forward` was given?
            same_kind = isinstance(batch.skeleton, Hole) == self._takes_one_tensor
            if same_kind and self._read <= batch.inputs.keys() and (self._takes_tensors or not batch.tensors):
                return batch
        skeleton, _, tensors = take_apart(with_tensors((args, kwargs), self._float_model))
        tensors = [tensor.detach().to(self._float_model.device) for tensor in tensors]
        batch = bound_batch(self._float_model, "the input", tensors, skeleton, *skeleton)
        inputs = {self._batch_names.get(name, name): index for name, index in batch.inputs.items()}
        return dataclasses.replace(batch, inputs=inputs)
