"""Local error: each site's tensor against its own quantized copy, on the float pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import torch
from torch import Tensor

from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.sums import Sums, compare, pool
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT, token
from qwidget.reports.sites import SITE_COLUMNS, identify
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_SHOWN = (metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.NSR, metrics.SQNR)
LOCAL_COLUMNS = [*(metric.name for metric in _SHOWN), "clipped_share", "zeroed_share"]


@dataclass
class _Reading:
    quantizer: Quantizer | None
    parts: list[Sums] = field(default_factory=list)
    clipped: int = 0
    zeroed: int = 0

    def add(self, x: Tensor, real: Tensor | None = None) -> None:
        """Padding is quantized with the rest, as it may set a dynamic range, but only what `real` picks counts."""
        y, clipped = x, x.new_zeros((), dtype=torch.bool)
        if self.quantizer is not None:
            x, deployed = self.quantizer.as_deployed(x), self.quantizer.deployed
            y, clipped = deployed(x), deployed.clipped(x)
        if real is not None:
            x, y, clipped = x[real], y[real], clipped.expand_as(x)[real]
        self.clipped += int(clipped.count_nonzero())
        self.zeroed += int(((y == 0) & (x != 0)).count_nonzero())
        self.parts.append(compare(x, y))

    def values(self) -> list[float]:
        if not self.parts:  # no evaluation batch reaches the site
            return [math.nan] * len(LOCAL_COLUMNS)
        sums = pool(self.parts)
        shares = (count / max(sums.elements, 1) for count in (self.clipped, self.zeroed))
        return [*(metric.of(sums) for metric in _SHOWN), *shares]


def local_error(study: Study, plan: Plan, sites: Sequence[Site]) -> Job[pd.DataFrame]:
    keys = {site: (site.id, token(site, plan.quantizer(site))) for site in sites}
    missing = {site: _Reading(plan.quantizer(site)) for site in sites if keys[site] not in study.reports.local}
    weights = [site for site in missing if site.is_weight]
    yield from part_of(study.fit_weights([plan.alone(weights)]), 0, 1, 0)
    activations = [site for site in missing if not site.is_weight]
    batches = study.batches if activations else 0
    for done, site in enumerate(weights):
        missing[site].add(study.weights.tensor(site))
        study.reports.local[keys[site]] = missing[site].values()
        yield Progress((done + 1) / len(weights), batches + 1)
    for index in range(batches):
        tensors = study.tensors(index, FLOAT)
        for site in activations:
            if (x := tensors.get(site.port)) is not None:
                missing[site].add(x, study.examples.padding(index).positions(site.port, x))
        del tensors
        yield Progress(index + 2, batches + 1)
    study.reports.local.update({keys[site]: missing[site].values() for site in activations})
    rows = [[*identify(plan, site).values(), *study.reports.local[keys[site]]] for site in sites]
    return pd.DataFrame(rows, columns=[*SITE_COLUMNS, *LOCAL_COLUMNS])
