"""Telling whether a model and data are those of an earlier analysis. Saved files hold these, so they cannot change."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwidget.graph.subject import Constant
from qwidget.simulation.examples import Example
from qwidget.simulation.simulator import Simulator

PARTS = 8
# Kernels differ from machine to machine, so answers are compared loosely: relative to the sum of magnitudes.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Digests catch other weights and inputs. The answers catch what has no digest, such as a changed line of code."""

    tensors: dict[str, str]  # of the model, by name
    batches: tuple[str, ...]
    answers: np.ndarray  # [batch, output, part, (sum, sum of magnitudes)] of the float model


def take_fingerprint(simulator: Simulator) -> Fingerprint:
    examples = simulator.examples
    return Fingerprint(
        {name: _digest([held.frozen]) for name, held in _named_tensors(simulator).items()},
        tuple(_batch_digest(examples[index]) for index in range(len(examples))),
        np.stack([_answers(simulator, examples[index]) for index in range(len(examples))]),
    )


def other_tensors(saved: Fingerprint, simulator: Simulator) -> str | None:
    """How the model's tensors differ, if they do. One that no batch reads, such as a cache, may."""
    tapes = {id(tape): tape for tape in map(simulator.examples.tape, range(len(simulator.examples)))}
    read = {held for tape in tapes.values() for held in tape.constants.values()}
    for name, held in _named_tensors(simulator).items():
        if held.is_parameter and name not in saved.tensors:
            return f"it was made from another model, which had no {name}."
        if (held.is_parameter or held in read) and saved.tensors.get(name) not in (None, _digest([held.frozen])):
            return f"it was made with other weights ({name} differs)."
    return None


def other_batches(saved: Fingerprint, simulator: Simulator) -> str | None:
    examples = simulator.examples
    if len(examples) != len(saved.batches):
        return f"it was made with other data ({len(saved.batches)} batches, not {len(examples)})."
    for index, digest in enumerate(saved.batches):
        if _batch_digest(examples[index]) != digest:
            return f"it was made with other data (batch {index} differs; does the loader shuffle or augment?)."
    return None


def other_answers(saved: Fingerprint, simulator: Simulator) -> str | None:
    """Call this once the batches and the outputs' names are known to be the same."""
    for index, before in enumerate(saved.answers):
        example = simulator.examples[index]
        for output, old, new in zip(simulator.layout.outputs, before, _answers(simulator, example), strict=True):
            x = example.outputs.get(output.name)
            is_half = simulator.subject.float_dtype.itemsize < 4 or (x is not None and x.element_size() < 4)
            if not np.abs(new - old).max() <= (_HALF_TOLERANCE if is_half else _TOLERANCE) * old[:, 1].max():
                return (
                    f"the float model now gives another output {output.name!r} for batch {index}. "
                    "Has its code changed, is it random, or is forward= missing?"
                )
    return None


def _named_tensors(simulator: Simulator) -> dict[str, Constant]:
    subjects = {"": simulator.subject, **({"baseline:": simulator.baseline.subject} if simulator.baseline else {})}
    return {
        prefix + held.name: held
        for prefix, subject in subjects.items()
        for held in list(subject.constants.values())
        if held.name != "constant"
    }


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        for part in tensor.unbind() if tensor.is_nested else [tensor.to_dense()]:
            digest.update(f"{str(part.dtype).removeprefix('torch.')} {list(part.shape)}".encode())
            flat = part.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            if flat.numel():
                flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
                digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _batch_digest(example: Example) -> str:
    """Of what the model receives. Labels only matter to a task metric."""
    batch = example.batch
    return _digest(batch.tensors[batch.inputs[name]] for name in sorted(batch.inputs))


def _answers(simulator: Simulator, example: Example) -> np.ndarray:
    sums = np.zeros((len(simulator.layout.outputs), PARTS, 2))
    for position, output in enumerate(simulator.layout.outputs):
        if output.is_float and output.name in example.outputs:
            for outputs in filter(None, (example.outputs, example.own)):  # with a baseline, both models count
                for number, part in enumerate(outputs[output.name].reshape(-1).tensor_split(PARTS)):
                    finite = part.cpu().double().nan_to_num(0, 0, 0)
                    sums[position, number] += float(finite.sum()), float(finite.abs().sum())
    return sums
