"""The error that sites cause at the outputs when they alone are quantized."""

from collections.abc import Mapping, Sequence

import numpy as np

from qwidget.backends.layout import Site
from qwidget.jobs import Job, part_of
from qwidget.numerics.metrics import NSR
from qwidget.recipes.setting import Setting
from qwidget.reports.estimate import estimate
from qwidget.simulation.scores import Score
from qwidget.simulation.study import Study

_RUINED = 1e3  # noise over signal that stands for NaN, infinity and all that is as bad


def noise_at(study: Study, score: Score, outputs: Sequence[str]) -> np.ndarray:
    """Noise over signal at each of `outputs`, finite. One that no evaluation batch gives has none."""
    values = score.of(NSR)[study.layout.output_positions(outputs)]
    return np.minimum(np.nan_to_num(values, nan=_RUINED), _RUINED)


def harms(
    study: Study, cells: Mapping[Site, Sequence[Setting]], outputs: Sequence[str]
) -> Job[dict[Site, list[np.ndarray]]]:
    """`noise_at` for each setting of each site: estimated where that is safe, and measured elsewhere."""
    positions = [position for position, output in enumerate(study.layout.outputs) if output.name in outputs]

    def estimated(setting: Setting) -> bool:
        score = study.estimates.get(setting.key)
        return score is not None and not np.isnan(score.of(NSR)[positions]).any()

    def lacking(row: Sequence[Setting], *, trusted: bool) -> list[Setting]:
        return [
            each
            for each in row
            if not study.known(each.key) and (not estimated(each) or (trusted and each.key in study.doubtful))
        ]

    wanted = {site: [each for each in lacking(row, trusted=False) if each.quantizers] for site, row in cells.items()}
    yield from part_of(estimate(study, {site: row for site, row in wanted.items() if row}, outputs), 0, 2)
    doubtful = [missing for row in cells.values() if (missing := lacking(row, trusted=True))]
    for done, row in enumerate(doubtful):
        yield from part_of(study.measure_alone(row), len(doubtful) + done, 2 * len(doubtful))
    return {
        site: [noise_at(study, study.known(each.key) or study.estimates[each.key], outputs) for each in row]
        for site, row in cells.items()
    }
