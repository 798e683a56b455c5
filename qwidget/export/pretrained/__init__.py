"""compressed-tensors checkpoints. Writing one needs the `pretrained` extra, which loads on first use."""

from qwidget.errors import QwidgetError
from qwidget.export.pretrained.refusals import refusals
from qwidget.extras import require_extra
from qwidget.files import PathLike
from qwidget.jobs import Job
from qwidget.recipes.plan import Plan
from qwidget.sites.given.checkpoints.source import CheckpointSource
from qwidget.study.study import Study


def obstacles(study: Study, plan: Plan) -> list[str]:
    """Why `export` would refuse the plan, as sentences. It runs nothing, writes nothing and imports no extra."""
    return refusals(study.simulator.float_model, plan, _checkpoint(study))


def export(study: Study, plan: Plan, folder: PathLike) -> Job[None]:
    require_extra("pretrained")
    from qwidget.export.pretrained.writing import write

    if found := obstacles(study, plan):
        raise QwidgetError("\n".join(found))
    yield from study.fit(plan)
    yield from write(study.simulator, plan, folder, _checkpoint(study))


def _checkpoint(study: Study) -> CheckpointSource | None:
    return study.source if isinstance(study.source, CheckpointSource) else None
