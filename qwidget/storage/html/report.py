"""Gathering what the report shows, and writing the page."""

import math
from collections import Counter
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeVar

import jinja2
import pandas as pd

from qwidget.cures.advice import Finding, advice
from qwidget.errors import QwidgetError, unknown
from qwidget.export.benchmark import benchmark
from qwidget.export.benchmark.result import Benchmark
from qwidget.files import PathLike, replacing
from qwidget.jobs import Job, part_of
from qwidget.recipes.plan import Plan
from qwidget.reports import compare, methods
from qwidget.reports.code import python_code
from qwidget.reports.error import error_table, whole_model
from qwidget.reports.sites import cost, coverage
from qwidget.reports.summary import notes, source_words, summary
from qwidget.reports.sweep import Sweep
from qwidget.reports.verdict import RULE, Verdict, verdict
from qwidget.sites.layout import SiteId
from qwidget.storage.html import charts, tables
from qwidget.storage.html.graph import graph_data
from qwidget.study.study import Study

FORMAT = "qwidget-report"
VERSION = 2
T = TypeVar("T")


@dataclass(frozen=True)
class _Results:
    """None stands for what cannot be worked out, and was not saved."""

    errors: pd.DataFrame | None
    errors_before: pd.DataFrame | None  # without the edits
    layers: pd.DataFrame | None
    layers_before: pd.DataFrame | None
    findings: list[Finding] | None
    sweep: pd.DataFrame
    verdict: Verdict | None


def write_report(study: Study, plan: Plan, path: PathLike, method: str, runtime: str | None = None) -> Job[None]:
    if method not in methods.METHODS:
        raise unknown("method", method, methods.METHODS)
    with replacing(path) as temporary:
        temporary.touch()  # a folder that cannot be written to is found before the sweep, not after it
        deployed = None if runtime is None else (yield from part_of(benchmark(study, plan, runtime), 0, 2))
        results = yield from part_of(_gather(study, plan, method), deployed is not None, 1 + (deployed is not None))
        temporary.write_text(_page(study, plan, results, deployed), encoding="utf-8", errors="replace")


def _gather(study: Study, plan: Plan, method: str) -> Job[_Results]:
    def step(job: Job[T], done: float, size: float) -> Job[T | None]:
        try:
            return (yield from part_of(job, done, 100, size))
        except QwidgetError:
            if study.has_model and not study.has_failed:
                raise
            return None

    before, layers_before = None, None
    if plan.recipe.edits:
        before = yield from step(whole_model(study, plan.start), 0, 1)
        layers_before = yield from step(compare.compare_per_layer(study, plan.start), 1, 2)
    score = yield from step(whole_model(study, plan), 3, 1)
    layers = yield from step(compare.compare_per_layer(study, plan), 4, 2)
    sweep = Sweep(study, plan, outputs=plan.layout.main_outputs)
    if study.has_model:
        yield from step(methods.fill(sweep, method, whole_model_asked=False), 6, 72)
        if method != "estimate":  # The graph colours by gain, which gradients cannot estimate.
            yield from step(sweep.measure_all(methods.top_sites(sweep), ["restored"]), 78, 2)
    findings = yield from step(advice(study, plan), 80, 20)
    errors, errors_before = (None if each is None else error_table(study, each) for each in (score, before))
    table = sweep.table()
    table.loc[~table.output.isin(study.objective_outputs), table.columns.str.endswith("_KL")] = math.nan
    causes = [each.cause for each in findings or ()]
    found = None if score is None else verdict(study, plan, score, causes=causes)
    return _Results(errors, errors_before, layers, layers_before, findings, table, found)


def _page(study: Study, plan: Plan, results: _Results, deployed: Benchmark | None) -> str:
    layout, sweep, layers = plan.layout, results.sweep, results.layers
    swept = sweep[sweep.exact | sweep.filter(like="current_").notna().any(axis=1)]
    if study.description.provenance is not None:
        ids = zip(swept.op_name, swept.fake_stub_type, strict=True)
        swept = swept.assign(given=["◆" * plan.is_given(layout.by_id[SiteId(*each)]) for each in ids])
    objective = study.objective.name
    types = {op.name: [op.op_type, *op.fused_types] for op in layout.ops}
    data: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "types": list(
            (
                types | {site.name: [site.op_type] if site.cache else types[site.op.name] for site in layout.sites}
            ).items()
        ),
        "outputs": layout.main_outputs,
        "tables": {
            **({"sensitivity": tables.sensitivity_table(swept, objective)} if len(swept) else {}),
            **({} if layers is None else {"layers": tables.layers_table(layers[compare.COLUMNS])}),
        },
        "graph": graph_data(study, plan, results.errors, layers),
    }
    trends = [] if layers is None else [charts.trend(name, layers, results.layers_before) for name in charts.TRENDS]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _number, "count": _count}
    return environment.from_string(_asset("storage/html/page.html")).render(
        asset=_asset,
        description=study.description,
        source=source_words(study, plan),
        dtypes=Counter(plan.dtype(site).name for site in layout.sites),
        outputs=[output.name for output in layout.outputs if output.is_main] or layout.main_outputs,
        results=results,
        objective=objective,
        rule=RULE,
        task_name="perplexity" if study.evaluator.is_perplexity else "task metric",
        code=python_code(study, plan),
        deployed=deployed,
        is_saved=not study.has_model,
        cost=cost(plan),
        cost_before=cost(plan.start),
        notes=notes(study, plan),
        gaps=coverage(study, plan),
        summary=summary(study, plan),
        swept=len(swept) // len(layout.main_outputs),
        has_estimates=not swept.exact.all(),
        bars={
            name: charts.worst_bars(rows, objective if name in study.objective_outputs else "SQNR")
            for name, rows in swept.groupby("output", sort=False)
        },
        trends=[each for each in trends if each],
        charts=charts,
        types=sorted({name for names in types.values() for name in names}),
        data=data,
    )


def _asset(path: str) -> str:
    """The table's script is read as a file, since this layer may not import the widgets."""
    return resources.files("qwidget").joinpath(path).read_text(encoding="utf-8")


def _count(value: float) -> str:
    power = min(int(math.log10(max(value, 1))) // 3, 5)
    return f"{value / 1000**power:.4g} {' kMGTP'[power]}".strip()


def _number(value: float, spec: str) -> str:
    text = "–" if math.isnan(value) else format(value, spec).replace("inf", "∞")
    return "−" + text[1:] if text.startswith("-") else text
