"""Holding the simulation of another tool's model to that model itself, on the first batch."""

import functools
import math
import traceback
from collections.abc import Collection

from torch import Tensor

from qwidget.errors import QwidgetError, is_out_of_memory
from qwidget.model.environment import drawing_from, measuring
from qwidget.numerics import metrics
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.sites.given.source import GAP_DB, Check, RealRun, Source
from qwidget.study.study import Study
from qwidget.tape.tape import Port

_MATERIAL_DB = 25.0  # an op whose error lies this far below that of the output did not cause it


def check_against_real(study: Study, source: Source, setting: Setting) -> Check | None:
    """At the main output where the real model falls furthest short. None if there is no model that can run."""
    try:
        real = _real_run(study, source)
    except Exception as error:
        if isinstance(error, QwidgetError) or is_out_of_memory(error):
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]  # a bare assertion has no words of its own
        return Check(failure=f"{type(error).__name__}: {str(error) or where.line}")
    if real is None:
        return None
    (first, simulated), checks = study.outputs(0, setting), []
    for name in study.layout.main_outputs:
        floats, ours, theirs = (each.get(name) for each in (first.outputs, simulated, real.outputs))
        if (
            floats is not None
            and ours is not None
            and theirs is not None
            and floats.shape == ours.shape == theirs.shape
        ):
            between = functools.partial(_decibels, study, name)
            checks.append(Check(name, between(floats, ours), between(floats, theirs), between(theirs, ours)))
    if not checks:
        return Check(failure=f"it returns {', '.join(real.outputs) or 'no tensor'}, which the float model does not")
    worst = max(checks, key=lambda each: (each.has_gap, -each.apart_db))
    if not worst.has_gap:
        return worst

    def is_better(other: RealRun) -> bool:
        found = _decibels(study, worst.output, first.outputs[worst.output], other.outputs[worst.output])
        return found > worst.real_db + GAP_DB / 2

    op = _first_to_differ(study, source, setting, worst)
    cause = source.cause_of_gap(first.batch, study.layout.op_named.get(op or ""), is_better)
    return worst._replace(op=op, cause=cause)


def _real_run(study: Study, source: Source, results: Collection[Port] = ()) -> RealRun | None:
    first = study.examples[0]  # if it is read from disk, its outputs leave memory again with this call
    with measuring(study.device), drawing_from(first.draws, study.device):
        return source.run(first.batch, results)


def _first_to_differ(study: Study, source: Source, setting: Setting, check: Check) -> str | None:
    ops = {op.result: op for op in study.layout.ops if op.result is not None}
    real = _real_run(study, source, ops.keys())
    assert real is not None
    floats, simulated = study.tensors(0, FLOAT), study.tensors(0, setting)
    for port, op in ops.items():
        if port in real.tensors and port in floats and real.tensors[port].numel() == (x := floats[port]).numel():
            theirs, ours = (
                _decibels(study, port, x, y.reshape(x.shape)) for y in (real.tensors[port], simulated[port])
            )
            if theirs < min(ours - GAP_DB, max(check.real_db, 0) + _MATERIAL_DB):
                return op.name
    return None


def _decibels(study: Study, where: str | Port, x: Tensor, y: Tensor) -> float:
    """SQNR without the padding. Values that are not finite in one alone count as the worst."""
    padding = study.examples.padding(0)
    found = metrics.evaluate(metrics.SQNR, *(padding.real(where, each.to(study.device).float()) for each in (x, y)))
    return -math.inf if math.isnan(found) else float(found)
