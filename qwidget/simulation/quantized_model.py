"""A module that runs a plan on new inputs."""

import dataclasses
from typing import Any

from torch import nn

from qwidget.graph.batches import Batch, bound_batch, make_batch
from qwidget.graph.environment import measuring
from qwidget.graph.tracer import trace
from qwidget.graph.trees import put_together, take_apart
from qwidget.simulation.injector import Injector
from qwidget.simulation.setting import Setting
from qwidget.simulation.simulator import Simulator


class QuantizedModel(nn.Module):
    """The model with fake quantization, for inference. It has no parameters of its own to train or move."""

    def __init__(self, simulator: Simulator, setting: Setting) -> None:
        super().__init__()
        self._subject = simulator.subject
        self._injector = Injector(simulator.weights, setting)
        tape = simulator.graph.tapes[0]
        self._read = {
            name for name, slot in tape.inputs.items() if tape.readers[tape.nodes[tape.readers[slot][0]].outputs[0]]
        }
        self._batch_names = {parameter: name for name, parameter in tape.input_names.items()}
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with measuring(self._subject.device):
            traced = trace(self._subject, self._batch(args, kwargs), self._injector)
        return put_together(traced.skeleton, list(traced.outputs.values()))

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if self._subject.forward is not None and len(args) == 1 and not kwargs:
            batch = make_batch(self._subject, args[0], "the batch")
            if self._read <= batch.inputs.keys():  # it is shaped like the batches that `forward` was given
                return batch
        skeleton, _, tensors = take_apart((args, kwargs))
        tensors = [tensor.detach().to(self._subject.device) for tensor in tensors]
        batch = bound_batch(self._subject, "the input", tensors, skeleton, *skeleton)
        inputs = {self._batch_names.get(name, name): index for name, index in batch.inputs.items()}
        return dataclasses.replace(batch, inputs=inputs)
