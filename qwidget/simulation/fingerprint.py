"""Telling whether a model and data are those of an earlier analysis. Saved files hold these, so they cannot change."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwidget.model.constants import Constant
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.simulator import Simulator

PARTS = 8
# Kernels differ from machine to machine, so answers are compared loosely: relative to the sum of magnitudes.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2
_DISTANCE, _HALF_DISTANCE = 1e-3, 0.2  # for the signed sums, relative to the Euclidean norm


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Digests catch other weights and inputs. The answers catch what has no digest, such as a changed line of code."""

    tensors: dict[str, str]  # of the model, by name
    batches: tuple[str, ...]
    answers: np.ndarray  # [batch, output, part, (sum, sum of magnitudes)] of the float model
    # [batch, output, part]. Plain sums are blind to order, and constant for probabilities. With fixed random signs,
    # the sums of two tensors lie about as far apart as the tensors do.
    signed_sums: np.ndarray | None
    calibration: tuple[str, ...] | None = None  # of its batches: empty if they are `batches`, None if not known


def take_fingerprint(simulator: Simulator) -> Fingerprint:
    examples = simulator.examples
    sums = np.stack([_sums(simulator, examples[index]) for index in range(len(examples))])
    return Fingerprint(
        {name: _digest([held.frozen]) for name, held in _named_tensors(simulator).items()},
        tuple(batch_digest(examples[index]) for index in range(len(examples))),
        sums[..., :2],
        sums[..., 2],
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
        if batch_digest(examples[index]) != digest:
            return f"it was made with other data (batch {index} differs; does the loader shuffle or augment?)."
    return None


def other_answers(saved: Fingerprint, simulator: Simulator) -> str | None:
    """Call this once the batches and the outputs' names are known to be the same."""
    for index in range(len(saved.answers)):
        example = simulator.examples[index]
        sums = _sums(simulator, example)
        for position, output in enumerate(simulator.layout.outputs):
            x = example.outputs.get(output.name)
            is_half = simulator.float_model.float_dtype.itemsize < 4 or (x is not None and x.element_size() < 4)
            tolerance, distance = (_HALF_TOLERANCE, _HALF_DISTANCE) if is_half else (_TOLERANCE, _DISTANCE)
            old, new = saved.answers[index, position], sums[position]
            is_same = np.abs(new[:, :2] - old).max() <= tolerance * old[:, 1].max()
            if saved.signed_sums is not None:
                moved = new[:, 2] - saved.signed_sums[index, position]
                is_same &= moved @ moved <= distance**2 * new[:, 3].sum()
            if not is_same:
                return (
                    f"the float model now gives another output {output.name!r} for batch {index}. "
                    "Has its code changed, is it random, or is forward= missing?"
                )
    return None


def _named_tensors(simulator: Simulator) -> dict[str, Constant]:
    float_models = {
        "": simulator.float_model,
        **({"baseline:": simulator.baseline.float_model} if simulator.baseline else {}),
    }
    return {
        prefix + held.name: held
        for prefix, float_model in float_models.items()
        for held in list(float_model.constants.values())
        if held.name != "constant"
    }


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        for part in tensor.unbind() if tensor.is_nested else [tensor.to_dense()]:
            digest.update(f"{str(part.dtype).removeprefix('torch.')} {list(part.shape)}".encode())
            flat = part.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            if flat.numel():
                # A tensor that numpy has seen can never be resized again, and a model may resize a buffer.
                flat = flat.clone(memory_format=torch.contiguous_format)
                digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def batch_digest(example: Example) -> str:
    """Of what the model receives. Labels only matter to a task metric."""
    batch = example.batch
    return _digest(batch.tensors[batch.inputs[name]] for name in sorted(batch.inputs))


def _sums(simulator: Simulator, example: Example) -> np.ndarray:
    """`[output, part, (sum, sum of magnitudes, signed sum, sum of squares)]`"""
    sums = np.zeros((len(simulator.layout.outputs), PARTS, 4))
    for position, output in enumerate(simulator.layout.outputs):
        if output.is_float and output.name in example.outputs:
            for outputs in filter(None, (example.outputs, example.own)):  # with a baseline, both models count
                for number, part in enumerate(outputs[output.name].reshape(-1).tensor_split(PARTS)):
                    finite = part.cpu().double().nan_to_num(0, 0, 0)
                    terms = finite.sum(), finite.abs().sum(), finite @ _signs(len(finite)), finite @ finite
                    sums[position, number] += [float(term) for term in terms]
    return sums


def _signs(count: int) -> Tensor:
    """The same in every release of every library, as no random generator promises to be."""
    stream = np.frombuffer(hashlib.shake_128(b"qwidget").digest(count // 8 + 1), np.uint8)
    return torch.from_numpy(1.0 - 2.0 * np.unpackbits(stream, count=count))
