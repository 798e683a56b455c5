"""Accumulated error: each op's output in the quantized model against the float model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.numerics.chunks import row_chunks, with_float64
from qwidget.numerics.sums import INCOMPARABLE, Pair, Sums, compare, compare_all, pool
from qwidget.recipes.plan import Plan
from qwidget.reports import patterns
from qwidget.sites.experts import rerouted
from qwidget.sites.layout import Op
from qwidget.study.study import Study
from qwidget.tape.tape import Port

_SHOWN = (metrics.L1, metrics.COSINE, metrics.ATOL, metrics.SQNR)
COLUMNS = [
    *("op_name", "mod_name", "base_op_type", "analy_op_type", "shape", "dtype", "qscale"),
    *(metric.name for metric in _SHOWN),
    "max_qscale_diff",
    *(f"{model}_model_{what}" for what in ("min", "max", "mean") for model in ("base", "analy")),
    *("same_in_qatbc_qdiff", "same_in_intbc_qdiff", "advice"),
]
# The dashboard also shows these. The last two split an op's error into what it is handed and what it adds.
EXTRA_COLUMNS = ["op_type", "MSE", "NSR", "inherited_SQNR", "new_SQNR"]


@dataclass
class _Row:
    shape: tuple[int, ...] | None = None
    total: list[Sums] = field(default_factory=list)  # these have an entry for each batch
    inherited: list[Sums] = field(default_factory=list)
    new: list[Sums] = field(default_factory=list)
    base: list[list[float]] = field(default_factory=list)
    analy: list[list[float]] = field(default_factory=list)


def compare_per_layer(
    study: Study, plan: Plan, batch: int | str | None = None, *, split: bool = False
) -> Job[pd.DataFrame]:
    """A row for every op that gives floats. `split` fills `inherited_SQNR` and `new_SQNR`, for one more pass."""
    indices = yield from chosen_batches(study, plan, batch)
    chosen = None if batch is None else indices[0]
    for is_split in (True, split):
        if (table := study.reports.per_layer.get((plan.setting.key, chosen, is_split))) is not None:
            return table
    rows = {op: _Row() for op in plan.layout.ops if op.result}
    for done, index in enumerate(indices):
        yield from part_of(_add_batch(study, plan, index, rows, split), done, len(indices))
    records = [_record(plan, op, row) for op, row in rows.items() if row.total]
    table = study.reports.per_layer[plan.setting.key, chosen, split] = pd.DataFrame(
        records, columns=COLUMNS + EXTRA_COLUMNS
    )
    return table


def chosen_batches(study: Study, plan: Plan, batch: int | str | None) -> Job[list[int]]:
    if isinstance(batch, str) and batch.lower() == "worst":
        batch = yield from worst_batch(study, plan)
    return _batches(study.description.batches, batch)


def _batches(count: int, batch: object) -> list[int]:
    if batch is None:
        return list(range(count))
    if isinstance(batch, bool) or not isinstance(batch, int | np.integer) or not -count <= batch < count:
        raise QwidgetError(f"batch is a number from 0 to {count - 1}, 'worst', or None for all; got {batch!r}.")
    return [int(batch) % count]


def worst_batch(study: Study, plan: Plan, names: Sequence[str] = ()) -> Job[int]:
    """The batch with the largest L1 at these outputs, or else the main ones. One with no number is the worst of all."""
    errors, names = [], names or plan.layout.main_outputs
    for index in range(study.batches):
        example, outputs = study.outputs(index, plan.setting)
        pairs = [study.evaluator.pair(example, name, outputs) for name in names if name in example.outputs]
        errors.append(
            max((math.inf if pair is None else metrics.evaluate(metrics.L1, *pair) for pair in pairs), default=0)
        )
        yield Progress(0, 1)
    return int(np.argmax(errors))


def _add_batch(study: Study, plan: Plan, index: int, rows: dict[Op, _Row], split: bool) -> Job[None]:
    base = study.tensors(index, study.reference)  # read one at a time: some are made only when asked for
    yield Progress(1, 4)
    quantized = study.tensors(index, plan.setting)
    yield Progress(2, 4)
    by_port = {op.result: row for op, row in rows.items() if op.result and op.result in base}
    padding, apart = study.examples.padding(index), {op.result for op in rerouted(plan.layout, base, quantized)}

    def real(port: Port, x: Tensor) -> Tensor:
        return padding.real(port, plan.as_deployed(port, x))

    for port, row in by_port.items():
        row.shape = row.shape or tuple(base[port].shape)
        x, y = real(port, base[port]), real(port, quantized[port]) if port in quantized else None
        row.base.append(_extent(x))
        row.total.append(INCOMPARABLE if y is None or port in apart else compare(x, y))
        if y is not None:
            row.analy.append(_extent(y))
    yield Progress(3, 4)
    for port, handed in study.inherited(index, plan.setting) if split else ():
        if port in by_port and port not in apart:
            x, between, y = (real(port, each) for each in (base[port], handed, quantized[port]))
            inherited, new = compare_all([Pair(x, between), Pair(between, y)])
            by_port[port].inherited.append(inherited)
            by_port[port].new.append(new)


def _extent(x: Tensor) -> list[float]:
    """The least, the greatest, the sum and the number of the finite values."""
    if not x.numel():
        return [math.inf, -math.inf, 0, 0]
    x = with_float64(x)
    total = torch.stack([part.sum(dtype=torch.float64) for part in row_chunks(x.reshape(-1, 1))]).sum()
    found: list[float] = torch.stack([x.min().double(), x.max().double(), total]).tolist()
    return [*found, x.numel()] if math.isfinite(found[0]) and math.isfinite(found[1]) else _extent(x[x.isfinite()])


def _pooled(parts: Sequence[Sums]) -> Sums:
    return pool(parts) if parts else INCOMPARABLE


def _min_max_mean(parts: Sequence[list[float]]) -> tuple[float, float, float]:
    table = np.array(parts).reshape(-1, 4)
    if not table[:, 3].sum():
        return math.nan, math.nan, math.nan
    return table[:, 0].min(), table[:, 1].max(), table[:, 2].sum() / table[:, 3].sum()


def _record(plan: Plan, op: Op, row: _Row) -> dict[str, Any]:
    site = op.grid and plan.layout.by_id[op.grid]
    grid = site and plan.grid(site)
    scale = float(grid.scale.max()) if grid and grid.dtype.scaled else math.nan
    sums = _pooled(row.total)
    record = {
        "op_name": op.name,
        "op_type": op.op_type,
        "mod_name": op.module,
        "base_op_type": " > ".join((op.op_type, *op.fused_types)),
        "analy_op_type": _quantized_type(plan, op),
        "shape": row.shape,
        "dtype": plan.dtype(site).name if site else "fp32",
        "qscale": scale,
        **{metric.name: metric.of(sums) for metric in (*_SHOWN, metrics.MSE, metrics.NSR)},
        "max_qscale_diff": sums.largest / scale,
        "inherited_SQNR": metrics.SQNR.of(_pooled(row.inherited)),
        "new_SQNR": metrics.SQNR.of(_pooled(row.new)),
    }
    for model, parts in (("base", row.base), ("analy", row.analy)):
        record |= {
            f"{model}_model_{what}": value
            for what, value in zip(("min", "max", "mean"), _min_max_mean(parts), strict=True)
        }
    if site and grid and site.op is op:
        low, high, _ = _min_max_mean(row.base)
        record["advice"] = " ".join(patterns.hints(plan, site, grid, low, high)) or None
    return record


def _quantized_type(plan: Plan, op: Op) -> str:
    sites = [site for site in plan.layout.sites_of[op] if plan.grid(site)]
    folded = any(site.folds for site in sites)
    members = "+".join((op.op_type, *op.fused_types[folded:]))
    return f"quantized {members}" if sites else members
