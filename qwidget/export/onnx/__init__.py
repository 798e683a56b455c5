"""QDQ models for ONNX Runtime. The modules of this package need the `onnx` extra, so they load on first use."""

import pandas as pd

from qwidget.errors import QwidgetError
from qwidget.extras import require_extra
from qwidget.files import PathLike
from qwidget.jobs import Job
from qwidget.recipes.plan import Plan
from qwidget.reports.compare import chosen_batches
from qwidget.study.study import Study


def export(study: Study, plan: Plan, path: PathLike, *, portable: bool) -> Job[None]:
    if not isinstance(portable, bool):
        raise QwidgetError(f"portable is True or False; got {portable!r}.")
    require_extra("onnx")
    from qwidget.export.onnx.writing import write

    yield from study.fit(plan)
    yield from write(study.simulator, plan, path, portable=portable)


def with_deployed_columns(study: Study, plan: Plan, table: pd.DataFrame, batch: int | str | None) -> Job[pd.DataFrame]:
    """A copy of a per-layer table, with the `same_in_*` columns filled and a `kernel` column."""
    require_extra("onnx")
    from qwidget.export.onnx.deployed import fill

    yield from study.fit(plan)
    batches = yield from chosen_batches(study, plan, batch)
    return (yield from fill(study.simulator, plan, table, batches))
