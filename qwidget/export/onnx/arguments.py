"""What a model reads beside its input tensors, and an ONNX file cannot: its own state, and Python values."""

import dataclasses
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from qwidget.errors import QwidgetError
from qwidget.export.layers import listed
from qwidget.model.batches import Batch, name_arguments
from qwidget.model.environment import measuring
from qwidget.simulation.running.replayer import agree
from qwidget.study.study import Study
from qwidget.tape.replay import run_plainly
from qwidget.tape.tracing.tracer import ModelFailed
from qwidget.trees import Hole, Path, map_leaves

_PLAIN = (Number, str, bytes, type(None), np.ndarray, np.generic)
_MOST_TRIALS = 32


def refuse_varying_values(study: Study) -> None:
    """The graph holds the first batch's Python values as constants, so no other batch may need others."""
    simulator, first = study.simulator, study.examples[0]
    own = _plain_values(study, first.batch)
    for batch in _batches_on_other_tapes(study) if own else ():
        other = _plain_values(study, batch)
        differing = [path for path in own | other if not np.array_equal(own.get(path, ()), other.get(path, ()))]
        if not differing or batch.inputs.keys() != first.batch.inputs.keys():
            continue
        tensors = list(batch.tensors)
        for name, index in batch.inputs.items():
            tensors[index] = first.batch.tensors[first.batch.inputs[name]]
        mixed = dataclasses.replace(first, batch=dataclasses.replace(batch, tensors=tensors))
        try:
            with measuring(simulator.float_model.device):
                if agree(first.unquantized, simulator.run_model(mixed, run_plainly)):
                    continue
        except ModelFailed:
            pass
        names = dict.fromkeys(map(_name_of, differing))
        raise QwidgetError(
            f"The model's answer depends on {' or '.join(list(names)[:5])}, which differs between "
            f"{first.batch.label} and {batch.label} and is no tensor, so an ONNX file would hold it as a constant. "
            "Convert the batches to tensors before analyze, as with torch.tensor(value)."
        )


def fixed_numbers(study: Study) -> Iterator[str]:
    """A caveat, if every batch gives the model the same number."""
    batch = study.examples[0].batch
    values = {} if batch.is_raw else _plain_values(study, batch)
    numbers = [f"{'.'.join(path)}={x}" for path, x in values.items() if isinstance(x, Number) and type(x) is not bool]
    if numbers:
        yield f"the ONNX file holds {listed(numbers)} as a constant. To make it an input, pass it as a tensor."


def _name_of(path: Path) -> str:
    """The argument or key that holds a value. Under `forward=`, a batch may have neither."""
    return ".".join(part for part in path if not part.isdigit()) or f"item {path[0] if path else 0} of the batch"


def _plain_values(study: Study, batch: Batch) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    signature = study.simulator.float_model.signature
    given = batch.skeleton if batch.is_raw else name_arguments(signature, batch.args, batch.kwargs)
    map_leaves(given, (Hole, *_PLAIN), found.setdefault)
    return {path: value for path, value in found.items() if not isinstance(value, Hole)}


def _batches_on_other_tapes(study: Study) -> Iterator[Batch]:
    """One for each. A value that changes what the model computes also changes its tape."""
    seen = {id(study.examples.tape(0))}
    for examples in (study.examples, study.calibration_batches.examples):
        for index in range(len(examples)):
            if id(examples.tape(index)) not in seen and len(seen) <= _MOST_TRIALS:
                seen.add(id(examples.tape(index)))
                yield examples[index].batch
