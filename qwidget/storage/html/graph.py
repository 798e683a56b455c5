"""The report's graph, as `js/src/graph/report.ts` takes it."""

from typing import Any

import numpy as np
import pandas as pd

from qwidget.numerics.metrics import SQNR
from qwidget.recipes.plan import Plan
from qwidget.reports import flow
from qwidget.reports.sweep import Sweep
from qwidget.storage.html.tables import json_cell
from qwidget.study.study import Study


def graph_data(study: Study, plan: Plan, errors: pd.DataFrame | None, layers: pd.DataFrame | None) -> dict[str, Any]:
    """What the study knows, as SQNR. `own` and `gain` have a list of sites for each main output."""
    layout = plan.layout
    outputs = flow.drawn_outputs(layout, layout.main_outputs)
    sweep = Sweep(study, plan, outputs=layout.main_outputs, metrics=[SQNR])
    (own, estimated), (restored, _) = sweep.cells("current"), sweep.cells("restored")
    whole = pd.Series(dtype=float) if errors is None else errors[SQNR.name]
    before = whole.reindex(layout.main_outputs).to_numpy()
    with np.errstate(invalid="ignore"):
        gain = np.where(restored == before, 0, restored - before)
    at_outputs = whole.reindex([output.name for output in outputs])
    return {
        "structure": flow.structure(study.description.model, layout, outputs),
        "recipe": flow.site_dtypes(plan),
        "outputs": layout.main_outputs,
        "own": [_cells(column) for column in own[:, 0].T],
        "estimated": np.flatnonzero(estimated).tolist(),
        "gain": [_cells(column) for column in gain[:, 0].T],
        "accumulated": _cells(np.concatenate([flow.accumulated(layout, layers, SQNR.name), at_outputs])),
    }


def _cells(values: np.ndarray) -> list[Any]:
    return [json_cell(value) for value in values.tolist()]
