"""Sensitivity: the error at the model's outputs when one site alone is quantized."""

import contextlib
import math
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qwidget.errors import QwidgetError, unknown
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics.metrics import ATOL, COSINE, L1, REDUCTIONS, SQNR
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import several
from qwidget.reports import estimate
from qwidget.reports.error import whole_model
from qwidget.reports.sites import SITE_COLUMNS, identify
from qwidget.reports.variants import DEFAULT_VARIANTS, WHOLE_MODEL, Variants, parse_variant
from qwidget.simulation.running.replayer import SCRATCH_RUN
from qwidget.simulation.workers import Request
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_LARGE_WEIGHT = 1 << 24  # elements; the variants that are measured together each hold a quantized copy

Row = tuple[Site, Sequence[str]]
"""A site, and some of its variants."""


def default_outputs(study: Study) -> list[str]:
    """Every float output, unless the objective ranks only logits."""
    if (
        not study.objective.needs_logits
        and not study.has_model
        and any(s.without_caches for s in study.scores.values())
    ):
        return study.layout.main_outputs  # the sweep that was saved has no others
    return study.objective_outputs if study.objective.needs_logits else study.layout.float_outputs


class Sweep:
    """A view of the study's cached cells under one plan, and the jobs that fill them. It is cheap to build."""

    def __init__(
        self,
        study: Study,
        plan: Plan,
        sites: Sequence[Site] | None = None,
        outputs: Sequence[str] | None = None,
        *,
        variants: Any = None,
        metrics: Any = None,
        reduce: str = "pooled",
        freeze_indices: bool = False,
    ) -> None:
        if not isinstance(reduce, str) or reduce not in REDUCTIONS:
            raise unknown("reduce", reduce, REDUCTIONS)
        self.study, self.plan, self.reduce = study, plan, reduce
        self.sites = list(plan.layout.sites if sites is None else sites)
        self.outputs = list(default_outputs(study) if outputs is None else outputs)
        named = DEFAULT_VARIANTS if variants is None else map(parse_variant, several(variants))
        self.columns = list(dict.fromkeys(["current", *named]))
        self.variants = list(dict.fromkeys(part for column in self.columns for part in column.split("-")))
        """What has to be run for the columns: a difference needs both of its sides."""
        self.alone = [variant for variant in self.variants if variant not in WHOLE_MODEL]
        objective = study.objective.metric
        specs = {id(spec): spec for spec in several(metrics) or (ATOL, L1, COSINE, SQNR, objective)}
        self.metrics = list(dict.fromkeys(map(study.metric, specs.values())))
        if len({metric.name for metric in self.metrics}) < len(self.metrics):
            raise QwidgetError("Two metrics have the same name. Define each with `def`, under a name of its own.")
        self.ranking = next(each for each in (objective, SQNR, *self.metrics) if each in self.metrics)
        self.settings = Variants(plan, freeze_indices)
        self.reads_caches = study.reads_caches(self.outputs)
        self._output_positions = plan.layout.output_positions(self.outputs)

    def is_measured(self, site: Site, variants: Sequence[str] | None = None) -> bool:
        keys = (self.settings.key(site, variant) for variant in variants or self.variants)
        return all(self.study.known(key, self.metrics, caches=self.reads_caches) for key in keys)

    def is_estimated(self, site: Site, variant: str = "current") -> bool:
        score = self.study.estimates.get(self.settings.key(site, variant))
        if score is None or not score.has(self.metrics):
            return False
        rows = [score.metrics.index(metric) for metric in self.metrics]
        return not np.isnan(score.values[rows, :, 0][:, self._output_positions]).any()

    def is_doubtful(self, site: Site) -> bool:
        """Whether the row has no estimate, or one that may be far off."""
        return not self.is_estimated(site) or self.settings.key(site, "current") in self.study.doubtful

    def measure(self, site: Site, variants: Sequence[str] | None = None) -> Job[None]:
        """Measure the missing cells of a row. Cumulative cells are cheapest in execution order."""
        missing = [variant for variant in variants or self.variants if not self.is_measured(site, [variant])]
        alone = [self.settings.setting(site, variant) for variant in missing if variant not in WHOLE_MODEL]
        together = 1 if site.is_weight and site.elements > _LARGE_WEIGHT else max(len(alone), 1)
        for done in range(0, len(alone), together):
            job = self.study.measure_alone(alone[done : done + together], self.metrics, caches=self.reads_caches)
            yield from part_of(job, done, len(missing), together)
        for done, variant in enumerate((each for each in missing if each in WHOLE_MODEL), len(alone)):
            if variant == "restored":
                yield from part_of(whole_model(self.study, self.plan), done, len(missing), 0)
            remember = None if variant == "restored" else SCRATCH_RUN
            setting = self.settings.setting(site, variant)
            run = self.study.measure(setting, self.metrics, remember=remember, caches=self.reads_caches)
            yield from part_of(run, done, len(missing))
        self._note_caveats([site], variants or self.variants)

    def _note_caveats(self, sites: Sequence[Site], variants: Sequence[str]) -> None:
        if self.study.caveats:
            keys = (self.settings.key(site, variant) for site in sites for variant in variants)
            self.study.caveats.add_cells(self.plan.setting.key, keys)

    def measure_all(self, sites: Sequence[Site], variants: Sequence[str]) -> Job[None]:
        """Measure many rows, a kind of column at a time, so that each run starts from the one before it."""
        alone = [variant for variant in variants if variant not in WHOLE_MODEL]
        passes = [group for group in (alone, *([variant] for variant in variants if variant in WHOLE_MODEL)) if group]
        work = [(site, group) for group in passes for site in sites if not self.is_measured(site, group)]
        done, total = 0, sum(len(group) for _, group in work)
        if self.is_remote:
            with contextlib.closing(self.measure_remotely(work)) as rows:
                for row in rows:
                    done += len(row[1]) if row else 0
                    yield Progress(done, total)
            return
        for site, group in work:
            yield from part_of(self.measure(site, group), done, total, len(group))
            done += len(group)

    @property
    def is_remote(self) -> bool:
        return self.study.remote is not None and self.study.remote.is_usable

    def measure_remotely(self, rows: Iterable[Row]) -> Generator[Row | None, None, None]:
        """Measure on the executor. Yields each row as it finishes, and None while it waits."""

        def request(site: Site, variants: Sequence[str]) -> Request[Row]:
            missing = [variant for variant in variants if not self.is_measured(site, [variant])]
            settings = [self.settings.setting(site, variant) for variant in missing]
            return Request((site, variants), settings, set(variants).isdisjoint(WHOLE_MODEL), self.reads_caches)

        assert self.study.remote is not None
        return self.study.remote.measure(self.study, (request(*row) for row in rows), self.metrics)

    def estimate(self, *, skip_measured: bool = True, on_draft: estimate.OnDraft | None = None) -> Job[None]:
        """Estimate the single-site cells that lack a number, where gradients allow.

        `on_draft` gets rough scores by key meanwhile, the first of them after one probe.
        """
        if not self.study.has_model or not estimate.can_estimate(self.metrics):
            return
        wanted = {
            site: [
                self.settings.setting(site, variant)
                for variant in self.alone
                if not self.is_estimated(site, variant) and not (skip_measured and self.is_measured(site, [variant]))
            ]
            for site in self.sites
        }
        cells = {site: row for site, row in wanted.items() if row}
        yield from estimate.estimate(self.study, cells, self.outputs, self.metrics, on_draft)

    def cells(self, variant: str, *, prefer_estimates: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """What is known now: `values[site, metric, output]`, and for each site whether they are estimates."""
        values = np.full((len(self.sites), len(self.metrics), len(self.outputs)), math.nan)
        estimated = np.zeros(len(self.sites), bool)
        reduction = REDUCTIONS.index(self.reduce)
        picks: dict[int, Any] = {}
        for row, site in enumerate(self.sites):
            key = self.settings.key(site, variant)
            score = self.study.known(key, self.metrics, caches=self.reads_caches)
            if (score is None or prefer_estimates) and variant not in WHOLE_MODEL and self.is_estimated(site, variant):
                score, estimated[row] = self.study.estimates[key], True
            if score is not None and self.settings.applies(site, variant):
                if id(score.metrics) not in picks:
                    rows = [score.metrics.index(metric) for metric in self.metrics]
                    picks[id(score.metrics)] = score.metrics, np.ix_(rows, self._output_positions)
                values[row] = score.values[:, :, reduction][picks[id(score.metrics)][1]]
        return values, estimated

    def table(self, *, prefer_estimates: bool = False, blank: Sequence[str] = ()) -> pd.DataFrame:
        """The cells known now, worst first for each output. The variants in `blank` are left empty."""
        self._note_caveats(self.sites, self.variants)
        found = {variant: self.cells(variant, prefer_estimates=prefer_estimates) for variant in self.variants}
        values = {variant: cells * math.nan if variant in blank else cells for variant, (cells, _) in found.items()}
        for column in (column for column in self.columns if "-" in column):
            first, second = (values[part] for part in column.split("-"))
            with np.errstate(invalid="ignore"):
                values[column] = np.where(first == second, 0.0, first - second)
        has_number = found["current"][1] | np.array([self.is_measured(site, ["current"]) for site in self.sites], bool)
        head = pd.DataFrame([identify(self.plan, site) for site in self.sites], columns=SITE_COLUMNS)
        head["flops"] = np.array([site.op.flops for site in self.sites], np.int64)
        head["flops_share"] = head["flops"] / max(sum(op.flops for op in self.plan.layout.ops), 1)
        head["exact"] = has_number & ~np.any([estimated for _, estimated in found.values()], axis=0)
        tables = []
        for position, output in enumerate(self.outputs):
            numbers = {
                f"{column}_{metric.name}": values[column][:, index, position]
                for index, metric in enumerate(self.metrics)
                for column in self.columns
            }
            badness = np.where(has_number, self.ranking.badness(numbers[f"current_{self.ranking.name}"]), -math.inf)
            table = pd.concat([head, pd.DataFrame(numbers)], axis=1)
            table.insert(0, "output", output)
            tables.append(table.iloc[np.argsort(-badness, kind="stable")])
        return pd.concat(tables, ignore_index=True)
