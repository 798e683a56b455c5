"""A stand-in for the whole model that runs a setting on new inputs."""

import functools
import inspect
import warnings
from typing import Any

import torch

from qwidget.model.batches import Batch, bound_batch, make_batch, with_tensors
from qwidget.ops import kinds
from qwidget.recipes.setting import Setting
from qwidget.simulation.running.injector import Injector
from qwidget.simulation.running.simulator import Simulator
from qwidget.simulation.stand_in.modules import StandIn
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.matching import Analysed, NewOp
from qwidget.tape.tracing.runner import Runner
from qwidget.trees import Hole, take_apart


class QuantizedModel(StandIn):
    """The model with fake quantization, for inference. It takes the model's arguments, or a batch for `forward=`."""

    def __init__(self, simulator: Simulator, setting: Setting) -> None:
        float_model, tape = simulator.float_model, simulator.graph.tapes[0]
        # It holds its quantized weights itself: a cache that is too small would quantize them again for each token.
        injector = Injector(simulator.weights, setting, passing=True)
        ports = [site.port for site in simulator.layout.sites if not site.is_weight and not site.cache]
        report = functools.partial(_warn_of, any(port.is_result for port in ports), bool(ports))
        quantized = {key for site in setting.quantizers for key in (site.port.key, site.folds) if key}
        runner = Runner(CarriedState(float_model), injector, Analysed(simulator.graph.tapes, quantized), report)
        super().__init__(runner, float_model.root, {})
        read = {
            name for name, slot in tape.inputs.items() if tape.readers[tape.nodes[tape.readers[slot][0]].outputs[0]]
        }
        takes_one_tensor = isinstance(simulator.examples[0].batch.skeleton, Hole)
        vars(self)["_batch_form"] = read, bool(tape.inputs), takes_one_tensor

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        float_model = self._runner.float_model
        if float_model.forward is not None and len(args) == 1 and not kwargs:
            batch = make_batch(float_model, args[0], "the batch")
            if self._is_for_forward(batch):
                return self._runner.forward(batch)
        arguments = with_tensors((args, kwargs), float_model)
        skeleton, _, tensors = take_apart(arguments)
        return self._runner.forward(bound_batch(float_model, "the input", tensors, skeleton, *skeleton), arguments)

    def _is_for_forward(self, batch: Batch) -> bool:
        """Whether it is shaped like the batches that the user's `forward` was given."""
        read, takes_tensors, takes_one_tensor = self._batch_form
        same_kind = isinstance(batch.skeleton, Hole) == takes_one_tensor
        return same_kind and read <= batch.inputs.keys() and (takes_tensors or not batch.tensors)


def quantized_model(simulator: Simulator, setting: Setting) -> QuantizedModel:
    """Of a class of its own, since trainers and pipelines read the name and the `forward` of a model's class."""
    float_model = simulator.float_model
    name, parameters = type(float_model.root).__name__, float_model.signature.parameters.values()

    def forward(self: QuantizedModel, /, *args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(self._forward) if torch.compiler.is_dynamo_compiling() else self._forward
        return run(*args, **kwargs)

    receiver = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([receiver, *parameters])
    members = {"forward": forward, "__qualname__": f"QuantizedModel[{name}]", "__module__": __name__}
    return type(name, (QuantizedModel,), members)(simulator, setting)


def _warn_of(has_result_sites: bool, has_activation_sites: bool, new_ops: list[NewOp]) -> None:
    """Only of the ops that the backend would have quantized."""
    names = [
        op.name
        for op in new_ops
        if op.has_weights or has_result_sites or (has_activation_sites and op.op_type in kinds.GEMMS)
    ]
    if names:
        warnings.warn(
            f"qwidget: this input reaches ops that no analysed batch did, and they run in float: "
            f"{', '.join(names[:3])}{', ...' * (len(names) > 3)}. Calibrate on data that takes this path.",
            stacklevel=1,
        )
