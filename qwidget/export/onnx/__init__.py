"""QDQ models for ONNX Runtime. The modules of this package need the `onnx` extra, so they load on first use."""

import pandas as pd

from qwidget.errors import QwidgetError
from qwidget.export.onnx.refusals import STATE, refused_schemes
from qwidget.extras import require_extra
from qwidget.files import PathLike
from qwidget.jobs import Job
from qwidget.recipes.plan import Plan
from qwidget.reports.compare import chosen_batches
from qwidget.study.study import Study


def obstacles(study: Study, plan: Plan) -> list[str]:
    """Why `export` would refuse the plan, as sentences. It runs nothing, writes nothing and imports no extra."""
    return [STATE] * study.is_stream + refused_schemes(plan)


def export(
    study: Study, plan: Plan, path: PathLike, *, portable: bool = False, signed_weights: bool = False
) -> Job[None]:
    check_flags(portable=portable, signed_weights=signed_weights)
    require_extra("onnx")
    from qwidget.export.onnx.lowered import Style
    from qwidget.export.onnx.writing import write

    yield from study.fit(plan)
    yield from write(study, plan, path, Style(portable, signed_weights or portable))


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise QwidgetError(f"{name} is True or False; got {value!r}.")


def with_deployed_columns(study: Study, plan: Plan, table: pd.DataFrame, batch: int | str | None) -> Job[pd.DataFrame]:
    """A copy of a per-layer table, with the `same_in_*` columns filled and a `kernel` column."""
    require_extra("onnx")
    from qwidget.export.onnx.deployed import fill

    yield from study.fit(plan)
    batches = yield from chosen_batches(study, plan, batch)
    return (yield from fill(study, plan, table, batches))
