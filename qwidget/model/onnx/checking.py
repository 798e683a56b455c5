"""Comparing our run of a float graph with ONNX Runtime's."""

import functools
from collections.abc import Mapping
from typing import Any

import onnx
import torch
from torch import Tensor

from qwidget.model.onnx.running import Pass
from qwidget.model.onnx.runtime import open_session, run_session, with_outputs
from qwidget.model.onnx.steps import CONTROL_FLOW, RANDOM, Program

_CPU = torch.device("cpu")
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2  # relative to the Euclidean norm: 60 dB, and 30 dB for 16-bit floats


def check(program: Program, feeds: Mapping[str, Tensor]) -> list[str]:
    """Hand each node that we compute differently over to ONNX Runtime, and return what the summary must say."""
    file, feeds = program.file, {name: x.cpu() for name, x in feeds.items()}
    steps = program.steps[file.model.graph]
    noise = [step.node.outputs[0] for step in steps if step.node.op_type in RANDOM]
    ours = Pass(program, _CPU, keep=bool(noise))
    with torch.random.fork_rng([]):
        outputs = ours.outputs(feeds)
    draws = {value.name or "": ours.values[value] for value in noise}
    try:
        proto = _with_draws_as_inputs(file.proto, draws) if draws else file.proto
        # A model of over 2 GB can only be opened from its file.
        session = open_session(file.path if file.path and not draws else proto.SerializeToString())
        theirs = run_session(session, feeds | draws)
        is_half = any(held.element_size() < 4 for held in program.parameters.values())
        agree = functools.partial(_agree, tolerance=_HALF_TOLERANCE if is_half else _TOLERANCE)
        if all(agree(outputs[name], theirs[name]) for name in outputs):
            return []
        names = [value.name for step in steps for value in step.node.outputs if value.name and value.uses()]
        theirs = run_session(open_session(with_outputs(proto, names).SerializeToString()), feeds | draws)
    except Exception as error:
        return [f"The float model is not checked against ONNX Runtime, which cannot run it: {str(error).strip()[:300]}"]

    alone = Pass(program, _CPU, keep=True)
    alone.values |= {value: feeds[value.name] for value in file.model.graph.inputs if value.name in feeds}
    differing = []
    for step in steps:  # each from the runtime's inputs, so that no difference is handed on
        alone.run(step)
        made = {value: theirs[value.name] for value in step.node.outputs if value.name in theirs}
        if step.node.op_type not in RANDOM and not all(agree(alone.tensor(alone.values[v]), made[v]) for v in made):
            differing.append(step)
        alone.values |= made
    for step in differing:
        step.function = None
    if unsettled := [step.name for step in differing if step.node.op_type in CONTROL_FLOW]:
        return [f"The float model differs from ONNX Runtime's run of it inside {unsettled[0]}."]
    if not differing:
        return ["Each node agrees with ONNX Runtime, but this model amplifies float rounding, so its outputs differ."]
    return []


def _with_draws_as_inputs(proto: onnx.ModelProto, draws: Mapping[str, Tensor]) -> onnx.ModelProto:
    copy = with_outputs(proto, ())
    for node in copy.graph.node:
        if node.output[0] in draws:
            name = node.output[0]
            node.output[0] = f"{name} unused"
            kind = onnx.helper.np_dtype_to_tensor_dtype(draws[name].numpy().dtype)
            copy.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, None))
    return copy


def _agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return not isinstance(ours, list) or all(map(functools.partial(_agree, tolerance=tolerance), ours, theirs))
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return torch.equal(ours, theirs)
    is_plain = theirs.abs() < 1e30  # masks and infinities would hide every other difference
    a, b = ours[is_plain].double(), theirs[is_plain].double()
    is_near = bool((a - b).norm() <= tolerance * b.norm() + 1e-7 * b.numel() ** 0.5)
    return is_near and torch.allclose(ours[~is_plain], theirs[~is_plain], tolerance, equal_nan=True)
