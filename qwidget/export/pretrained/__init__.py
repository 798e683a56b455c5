"""compressed-tensors checkpoints. The modules of this package need the `pretrained` extra, and load on first use."""

from qwidget.extras import require_extra
from qwidget.files import PathLike
from qwidget.jobs import Job
from qwidget.recipes.plan import Plan
from qwidget.study.study import Study


def export(study: Study, plan: Plan, folder: PathLike) -> Job[None]:
    require_extra("pretrained")
    from qwidget.export.pretrained.writing import write

    yield from study.fit(plan)
    yield from write(study.simulator, plan, folder)
