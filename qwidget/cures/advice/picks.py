"""Error that comes from what a topk, a sort, an argmax or a mask picks, and not from the values that it passes on."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from qwidget.cures.advice.candidates import Evidence
from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.wording import listing, named, sentence
from qwidget.cures.harm import Meter, gain
from qwidget.jobs import Job, part_of
from qwidget.ops import kinds
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.injector import Injector
from qwidget.simulation.running.simulator import Outputs
from qwidget.sites.layout import Op
from qwidget.tape.tape import Call, Node, Tape, tensors_in

_MOST_DB = 3.0
_TRIED_ALONE = 4


@dataclass
class _Changes:
    """How the picks of one op differ from the float model's."""

    total: int = 0
    differing: int = 0
    is_mask: bool = False
    lengths: tuple[int, int] | None = None  # in float and quantized, where it first keeps another number of rows

    def add(self, held: Tensor, own: Tensor) -> None:
        self.total += held.numel()
        self.is_mask = held.dtype.itemsize == 1
        self.differing += int((held != own).sum()) if held.shape == own.shape else abs(held.numel() - own.numel())
        if held.shape != own.shape and held.dim() and self.lengths is None:
            self.lengths = len(held), len(own)

    def __str__(self) -> str:
        if self.lengths is not None:
            return f"keeps {self.lengths[1]} rows where the float model keeps {self.lengths[0]}"
        what = "decisions" if self.is_mask else "indices"
        return f"differs from the float model in {self.differing} of its {self.total} {what}"


def index_change(meter: Meter, evidence: Evidence, poor: Sequence[int]) -> Job[tuple[Finding | None, list[int]]]:
    """A finding, and those of the `poor` outputs that it explains."""
    graph = evidence.study.graph
    pickers = {key: op for op in evidence.plan.layout.ops if op in evidence.ops for key in op.keys}
    pickers = {key: op for key, op in pickers.items() if any(_picks(*each) for each in graph.appearances(key))}
    # The state that a model keeps is known for settings only, and no setting describes a run with held masks.
    if not pickers or evidence.study.is_stream:
        return None, []
    before = yield from meter.measure(evidence.plan.setting)
    frozen, changes = yield from part_of(_with_float_picks(meter, evidence, pickers, ()), 0, 2)
    explained = [at for at in poor if gain(before[at], frozen[at]) >= _MOST_DB]
    changed = [key for key, each in changes.items() if each.differing]
    if not explained or not changed:
        return None, []
    at = explained[0]
    changed.sort(key=lambda key: -changes[key].differing / max(changes[key].total, 1))
    alone = dict.fromkeys(changed[:_TRIED_ALONE], 0.0)
    for key in alone if len(alone) > 1 else ():
        alone[key] = (yield from part_of(_with_float_picks(meter, evidence, pickers, [key]), 1, 2, 0))[0][at]
    worst = min(alone, key=alone.__getitem__)
    op, others = pickers[worst], [pickers[key] for key in changed if key != worst]
    lead = (
        f"{sentence(meter.name(at))} has no number, because of"
        if before[at] == -math.inf
        else f"{sentence(meter.name(at))} {meter.state(before[at])}, and most of that error comes from"
    )
    is_ordering = all(each.op_type in kinds.ORDERINGS for each in (op, *others))
    means = "freeze_indices, which reuses the float model's picks"
    if not is_ordering:
        means = "the float model's picks, as freeze_indices would give them for a topk or a sort"
    text = f"{lead} what is picked: {_label(op)} {changes[worst]}."
    if others:
        text += f" The picks of {listing([named(each) for each in others])} change too."
    text += f" With {means}, it {meter.state(frozen[at])}."
    rank = " sensitivity(freeze_indices=True) ranks the sites by the values alone." * is_ordering
    fix = f"If the order or the picks matter, raise the sites before {named(op)}. If not, judge by a task_metric.{rank}"
    return Finding(op.name, "output", "index_change", text, fix, math.nan), explained


def _label(op: Op) -> str:
    return named(op) if op.op_type in named(op) else f"the {op.op_type} in {op.name}"


def _picks(tape: Tape, node: Node) -> bool:
    """Whether the call turns floats into indices or a mask that something reads."""
    if not node.outputs or node.call.writes is not None:
        return False
    return (
        (len(node.outputs) == 1 or node.call.op_type in kinds.ORDERINGS)
        and tape.is_integer(node.outputs[-1])
        and bool(tape.readers[node.outputs[-1]])
        and any(tape.is_float(slot) and slot in tape.activations for slot in tape.data_inputs(node))
    )


def _with_float_picks(
    meter: Meter, evidence: Evidence, keys: Collection[str], free: Collection[str]
) -> Job[tuple[np.ndarray, dict[str, _Changes]]]:
    """The levels when all but the `free` calls pick as in float, and what each would have picked otherwise."""
    study = evidence.study
    injector = Injector(study.weights, evidence.plan.setting)
    changes: dict[str, _Changes] = {}
    held: dict[str, Tensor] = {}
    indices: dict[str, Tensor] = {}
    injector.indices = indices

    def record(call: Call, operands: list[Tensor]) -> Any:
        result = call.run(operands)
        if call.key in keys:
            held[call.key] = tensors_in(result)[-1].clone()
            if call.op_type in kinds.ORDERINGS and call.key not in free:
                indices[call.key] = held[call.key]
        return result

    def reuse(call: Call, operands: list[Tensor]) -> Any:
        if call.key in held:
            changes.setdefault(call.key, _Changes()).add(held[call.key], tensors_in(call.run(operands))[-1])
            if call.key not in free and call.key not in indices:
                return held[call.key].clone()
        return injector(call, operands)

    def run(example: Example) -> Outputs:
        held.clear()
        indices.clear()
        study.run_model(example, record)
        return study.run_model(example, reuse)

    return (yield from meter.measure_run(run)), changes
