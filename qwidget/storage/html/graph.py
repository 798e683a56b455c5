"""The report's graph, as `js/src/graph/report.ts` takes it."""

from typing import Any

import numpy as np
import pandas as pd

from qwidget.numerics.metrics import KL, SQNR, Metric
from qwidget.recipes.plan import Plan
from qwidget.reports import flow
from qwidget.reports.sweep import Sweep
from qwidget.storage.html.tables import json_cell
from qwidget.study.study import Study


def graph_data(study: Study, plan: Plan, errors: pd.DataFrame | None, layers: pd.DataFrame | None) -> dict[str, Any]:
    """What the study knows, as SQNR. Under the objective KL, `kl` has the sites' numbers in that too."""
    layout = plan.layout
    outputs = flow.drawn_outputs(layout, layout.main_outputs)
    at_outputs = _whole(errors, SQNR, [output.name for output in outputs])
    has_kl = study.objective.metric == KL
    return {
        "structure": flow.structure(study.description, layout, outputs),
        "recipe": flow.site_dtypes(plan),
        **_by_site(study, plan, errors, SQNR, layout.main_outputs),
        **({"kl": _by_site(study, plan, errors, KL, study.objective_outputs)} if has_kl else {}),
        "accumulated": _cells(np.concatenate([flow.accumulated(layout, layers, SQNR.name), at_outputs])),
    }


def _by_site(
    study: Study, plan: Plan, errors: pd.DataFrame | None, metric: Metric, outputs: list[str]
) -> dict[str, Any]:
    """`own` and `gain` have a list of sites for each output."""
    sweep = Sweep(study, plan, outputs=outputs, metrics=[metric])
    (own, estimated), (restored, _) = sweep.cells("current"), sweep.cells("restored")
    before = _whole(errors, metric, outputs)
    with np.errstate(invalid="ignore"):
        gain = np.where(restored == before, 0, (restored - before) * (1 if metric.higher_is_better else -1))
    return {
        "outputs": outputs,
        "own": [_cells(column) for column in own[:, 0].T],
        "estimated": np.flatnonzero(estimated).tolist(),
        "gain": [_cells(column) for column in gain[:, 0].T],
    }


def _whole(errors: pd.DataFrame | None, metric: Metric, outputs: list[str]) -> np.ndarray:
    known = pd.DataFrame() if errors is None else errors
    return known.reindex(index=outputs, columns=[metric.name]).to_numpy(float)[:, 0]


def _cells(values: np.ndarray) -> list[Any]:
    return [json_cell(value) for value in values.tolist()]
