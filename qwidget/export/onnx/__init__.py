"""QDQ models for ONNX Runtime. The modules of this package need the `onnx` extra, so they load on first use."""

import importlib

import pandas as pd

from qwidget.errors import QwidgetError
from qwidget.files import PathLike
from qwidget.jobs import Job
from qwidget.recipes.plan import Plan
from qwidget.reports.compare import chosen_batches
from qwidget.simulation.study import Study


def export(study: Study, plan: Plan, path: PathLike) -> Job[None]:
    _require_extra()
    from qwidget.export.onnx.writing import write

    yield from write(study.simulator, plan, path)


def with_deployed_columns(study: Study, plan: Plan, table: pd.DataFrame, batch: int | str | None) -> Job[pd.DataFrame]:
    """A copy of a per-layer table, with the `same_in_*` columns filled."""
    _require_extra()
    from qwidget.export.onnx.deployed import fill

    batches = yield from chosen_batches(study, plan, batch)
    return (yield from fill(study.simulator, plan, table, batches))


def _require_extra() -> None:
    for package in ("onnx", "onnx_ir", "onnxruntime", "onnxscript"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise QwidgetError(
                f"This needs {package}, which cannot be imported ({error}). Run: pip install 'qwidget[onnx]'"
            ) from error
