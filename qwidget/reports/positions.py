"""The error at each position of a sequence output."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.jobs import Job, Progress
from qwidget.numerics import metrics
from qwidget.numerics.chunks import row_chunks, with_float64
from qwidget.numerics.divergence import divergences
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import make_edits, select_outputs
from qwidget.recipes.setting import Setting
from qwidget.reports.sequences import UNKNOWN, Sequences, sequences_of
from qwidget.sites.layout import Output
from qwidget.study.study import Study

_IDS = ("token", "float_top1", "quantized_top1")


def position_error(study: Study, setting: Setting, output_name: str | None = None) -> Job[pd.DataFrame]:
    """A row for each real position. Where the two outputs cannot be compared, its errors are NaN."""
    output = _sequence_output(study, output_name)
    parts = []
    for index in range(study.batches):
        example, quantized = study.outputs(index, setting)
        if output.name in example.outputs and (sequences := sequences_of(example, output)):
            x, y = example.outputs[output.name], quantized.get(output.name)
            if y is not None and (y.shape != x.shape or study.evaluator.is_broken(example.non_finite, output.name)):
                y = None
            for sample in range(len(sequences.real)):
                parts.append(
                    pd.DataFrame({"batch": index, "sample": sample, **_columns(output, sequences, x, y, sample)})
                )
        yield Progress(index + 1, study.batches)
    table = pd.concat(parts, ignore_index=True)
    for name in _IDS if output.is_vocabulary else ():
        if (unknown := table[name] == UNKNOWN).any():
            table[name] = table[name].astype("Int64").mask(unknown)
    return table


def op_alone(plan: Plan, ops: Any) -> Setting:
    """Only the sites that `set_dtype` would flip for these names are quantized."""
    if not (flips := make_edits(plan.layout, ops, None, {"dtype": "fp32"})):
        raise QwidgetError(f"op is a name, a glob or a list of them; got {ops!r}.")
    return plan.alone(plan.layout.by_id[flip.site] for flip in flips)


def row_sqnr(x: Tensor, y: Tensor) -> np.ndarray:
    """The SQNR of each row of two matrices."""
    found = []
    for own, other in zip(row_chunks(x), row_chunks(y), strict=True):
        own, other = with_float64(own).double(), with_float64(other).double()
        signal, noise = own.square().sum(1), (other - own).square_().sum(1)
        found.append(torch.where(noise == 0, math.inf, 10 * (signal / noise).log10()).cpu())
        for row in (~(signal + noise).isfinite()).nonzero()[:, 0].tolist():  # masked logits, say
            found[-1][row] = metrics.evaluate(metrics.SQNR, own[row], other[row])
    return torch.cat(found).numpy() if len(x) else np.empty(0)


def _columns(output: Output, sequences: Sequences, x: Tensor, y: Tensor | None, sample: int) -> dict[str, Any]:
    x, y = sequences.rows(x, sample), None if y is None else sequences.rows(y, sample)
    columns = {"position": sequences.positions(sample).numpy(), "SQNR": math.nan if y is None else row_sqnr(x, y)}
    if not output.is_vocabulary:
        return columns
    return columns | {
        "KL": math.nan if y is None else divergences(x, y).cpu().numpy(),
        "token": sequences.tokens_of(sample).numpy(),
        "float_top1": x.argmax(1).cpu().numpy(),
        "quantized_top1": UNKNOWN if y is None else y.argmax(1).cpu().numpy(),
    }


def _sequence_output(study: Study, name: str | None) -> Output:
    """The named output or, by default, a vocabulary's logits or else the first that is a sequence."""
    layout = study.layout
    if name is not None and not isinstance(name, str):
        raise QwidgetError(f"output_name is the name of one output; got {name!r}.")
    names = select_outputs(layout, name, layout.main_outputs)
    outputs = sorted((each for each in layout.outputs if each.name in names), key=lambda each: not each.is_vocabulary)
    for index in range(study.batches):
        example = study.examples[index]
        for output in outputs:
            if output.name in example.outputs and sequences_of(example, output):
                return output
    raise QwidgetError(
        f"position_error needs an output with an axis of positions, such as [batch, position, features]. "
        f"There is none in {', '.join(names)}. For the error of each sample, use worst_inputs()."
    )
