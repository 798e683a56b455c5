"""One site up close: its values, its grid and its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qwidget.jobs import Job, Progress
from qwidget.numerics.grid import Grid
from qwidget.numerics.statistics import Reading, Statistics
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT
from qwidget.sites.layout import Site
from qwidget.study.study import Study


@dataclass(frozen=True)
class SiteDetail:
    statistics: Statistics
    quantizer: Grid | None
    sources: tuple[str, ...]  # the nearest ops with a site that feed it
    readers: tuple[str, ...]  # and that read it

    def histogram(self, bins: int = 128, span: tuple[float, float] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced edges, and the share of the calibration values in each bin."""
        low, high = span or self.statistics.range
        if low == high:
            low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
        edges = np.linspace(low, high, bins + 1)
        below = self.statistics.share_below(edges)
        below[0] = self.statistics.share_below(np.nextafter(edges[:1], -np.inf))[0]
        return edges, np.diff(below)

    def shares(self, quantizer: Grid) -> tuple[float, float]:
        """Estimates of the shares that a per-tensor grid would clip and round to zero; `local_error` counts them."""
        low, high = quantizer.limits
        half = float(quantizer.scale.max()) / 2 if quantizer.dtype.is_integer else 0.0
        tiny = float(np.finfo(np.float32).tiny)
        below = self.statistics.share_below(np.array([low.min(), -half, -tiny, tiny, half, high.max()]))
        return float(below[0] + 1 - below[5]), float(max(below[2] - below[1], 0) + max(below[4] - below[3], 0))


def evaluation_statistics(study: Study, plan: Plan, site: Site) -> Statistics | None:
    """An activation's float values on the evaluation data, which is where clipping shows; None until gathered."""
    return study.reports.evaluation.get((site.id, plan.rescales(site)))


def gather_statistics(study: Study, plan: Plan, sites: Sequence[Site]) -> Job[None]:
    """One pass over the evaluation data, for those of the activations whose statistics are not known."""
    unknown = [site for site in sites if not (site.is_weight or evaluation_statistics(study, plan, site))]
    found = {site: Statistics() for site in unknown}
    axes = {site: study.factory.calibration.statistics(site).axis if site.observes else None for site in unknown}
    for index in range(study.batches if unknown else 0):
        tensors = study.tensors(index, FLOAT)
        for site in unknown:
            if (tensor := tensors.get(site.port)) is not None:
                found[site] = found[site].merge(Reading(plan.as_deployed(site.port, tensor), axes[site]).statistics())
        yield Progress(index + 1, study.batches)
    study.reports.evaluation.update({(site.id, plan.rescales(site)): each for site, each in found.items()})


def site_detail(plan: Plan, site: Site, statistics: Statistics | None = None) -> SiteDetail:
    """Runs nothing, so it is quick. Without `statistics`, it has those of calibration."""
    layout = plan.layout
    sources = {op.name: op.sources for op in layout.ops}

    def nearest(links: dict[str, tuple[str, ...]] | dict[str, list[str]]) -> tuple[str, ...]:
        queue = list(links[site.op.name])
        for name in queue:
            if not layout.sites_of[layout.op_named[name]]:
                queue += [further for further in links[name] if further not in queue]
        return tuple(name for name in queue if layout.sites_of[layout.op_named[name]])

    statistics = statistics or plan.statistics(site, histogram=True)
    return SiteDetail(statistics, plan.grid(site), nearest(sources), nearest(layout.readers))
