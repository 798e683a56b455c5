"""The three ways to fill a sweep: measure all of it, estimate it, or estimate and measure what matters."""

import numpy as np
import pandas as pd

from qwidget.errors import QwidgetError, unknown, warn
from qwidget.jobs import Job, part_of
from qwidget.numerics.metrics import ATOL, COSINE, KL, L1, NSR, SQNR, Metric
from qwidget.reports.doubts import Rows, settle_doubts
from qwidget.reports.sweep import Sweep
from qwidget.reports.variants import WHOLE_MODEL
from qwidget.sites.layout import Site

METHODS = ("exact", "estimate", "auto")
TOP = 10
# A site is measured if it would be on top with this much more error than its estimate: three times the rms miss of
# the estimates that have been checked, within these bounds.
_LEAST_MARGIN_DB, _MOST_MARGIN_DB = 3.5, 6.0
_LEAST_CHECKED = 5


def fill(sweep: Sweep, method: str, *, whole_model_asked: bool) -> Job[pd.DataFrame]:
    """Whole-model columns cannot be estimated. Only `exact` measures them all without being asked by name."""
    if not isinstance(method, str) or method not in METHODS:
        raise unknown("method", method, METHODS)
    if not sweep.study.has_model:
        return _as_saved(sweep, method, whole_model_asked)
    if method == "exact":
        yield from sweep.measure_all(sweep.sites, sweep.variants)
        return sweep.table()
    whole = [variant for variant in sweep.variants if variant in WHOLE_MODEL]
    yield from part_of(sweep.estimate(skip_measured=method == "auto"), 0, 3)
    blind = [site for site in sweep.sites if not all(sweep.is_estimated(site, variant) for variant in sweep.alone)]
    yield from part_of(sweep.measure_all(blind, sweep.alone), 1, 3, 0.5)
    if whole_model_asked:
        yield from part_of(sweep.measure_all(sweep.sites, whole), 1.5, 3, 0.5)
    if method == "estimate":
        return sweep.table(prefer_estimates=True, blank=() if whole_model_asked else whole)
    yield from part_of(settle_top(sweep), 2, 3, 0.5)
    yield from part_of(sweep.measure_all(top_sites(sweep), sweep.variants), 2.5, 3, 0.5)
    return sweep.table()


def _as_saved(sweep: Sweep, method: str, variants_asked: bool) -> pd.DataFrame:
    """Without the model there is only what was saved, which may be a part of the sweep."""
    cure = "and the analysis was opened without its model. Use qwidget.load(path, model, data)."
    finished = {
        variant: sum(sweep.is_measured(site, [variant]) or sweep.is_estimated(site, variant) for site in sweep.sites)
        for variant in (sweep.variants if variants_asked else ["current"])
    }
    variant = min(finished, key=finished.__getitem__)
    if sweep.sites and not finished[variant]:
        raise QwidgetError(f"The sweep was not saved with these options (`{variant}` has no row), {cure}")
    if finished[variant] < len(sweep.sites):
        warn(f"only {finished[variant]} of these {len(sweep.sites)} sites were swept, {cure}")
    estimates = method == "estimate"
    return sweep.table(prefer_estimates=estimates, blank=WHOLE_MODEL if estimates and not variants_asked else ())


def settle_top(sweep: Sweep, count: int = TOP) -> Job[None]:
    """Measure `current` until no estimate is near enough to enter the `count` worst, or is among them by any metric."""
    if sweep.cells("current")[1].any():
        rows = [[sweep.settings.setting(site, "current")] for site in sweep.sites]
        site_of = {row[0].key: site for site, row in zip(sweep.sites, rows, strict=True)}

        def measure(doubts: Rows) -> Job[None]:
            return sweep.measure_all([site_of[row[0].key] for row in doubts], ["current"])

        yield from settle_doubts(sweep.study, rows, KL if sweep.ranking == KL else NSR, sweep.outputs, measure, count)
    while contenders := _contenders(sweep, count):
        yield from sweep.measure_all(contenders, ["current"])


def top_sites(sweep: Sweep, count: int = TOP) -> list[Site]:
    """The `count` worst sites of each output, in execution order."""
    values, _ = sweep.cells("current")
    badness = sweep.ranking.badness(values[:, sweep.metrics.index(sweep.ranking)])
    return [sweep.sites[row] for row in np.unique(np.argsort(-badness, axis=0, kind="stable")[:count])]


def _contenders(sweep: Sweep, count: int) -> list[Site]:
    """The estimated rows that are on top now; once those are measured, the ones that are near it."""
    values, estimated = sweep.cells("current")
    if not estimated.any():
        return []
    energy = np.stack([_energy(metric, values[:, index]) for index, metric in enumerate(sweep.metrics)], 1)
    bar = np.sort(energy, axis=0)[-min(count, len(energy))]
    ranking = sweep.metrics.index(sweep.ranking)
    on_top = energy >= bar
    if not on_top[estimated].any():
        on_top = energy[:, [ranking]] * _margin(sweep, energy[:, ranking], ~estimated) >= bar[ranking]
    return [sweep.sites[row] for row in np.flatnonzero(estimated & on_top.any(axis=(1, 2)))]


def _margin(sweep: Sweep, energy: np.ndarray, is_measured: np.ndarray) -> float:
    """As a factor on the energy. A miss on the safe side counts too: it shows how far estimates scatter."""
    values, is_estimated = sweep.cells("current", prefer_estimates=True)
    guessed = _energy(sweep.ranking, values[:, sweep.metrics.index(sweep.ranking)])
    checked = is_measured & is_estimated & ~np.array([sweep.is_doubtful(site) for site in sweep.sites])
    with np.errstate(divide="ignore", invalid="ignore"):
        misses = 10 * np.log10(energy[checked] / guessed[checked])
    misses = misses[~np.isnan(misses)]
    decibels = 3 * np.sqrt(np.mean(misses**2)) if len(misses) >= _LEAST_CHECKED else _MOST_MARGIN_DB
    return float(10 ** (np.clip(decibels, _LEAST_MARGIN_DB, _MOST_MARGIN_DB) / 10))


def _energy(metric: Metric, values: np.ndarray) -> np.ndarray:
    """The metric on a scale that is proportional to squared error."""
    if metric == SQNR:
        values = 10 ** (-values / 10)
    elif metric == COSINE:
        values = 1 - values
    elif metric in (L1, ATOL):
        values = values**2
    return np.where(np.isnan(values), np.inf, values)
