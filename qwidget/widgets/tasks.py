"""The worker's tasks other than the sweep. Each runs a report and leaves its result in the session."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from qwidget.cures.advice import advice
from qwidget.numerics.metrics import parse_metric
from qwidget.recipes.plan import Plan
from qwidget.reports import compare, detail, error, local
from qwidget.widgets.metrics import METRICS
from qwidget.widgets.results import Found, Layers, Tuning, WorstInput
from qwidget.widgets.sheet import CAUSES, EVERY_DTYPE
from qwidget.widgets.sweeping import Sweeping
from qwidget.widgets.view import HISTORY, PER_LAYER, View

if TYPE_CHECKING:
    from qwidget.widgets.session import Session


def headline(session: "Session", plan: Plan) -> Iterator[object]:
    session.results.score = Found(plan, (yield from error.whole_model(session.study, plan)))


def change(session: "Session", plan: Plan, view: View) -> Iterator[object]:
    """What it takes to judge the last edit: the error before it, which quick clicks skip, and the noise."""
    study, entries, position = session.study, session.history.entries, session.history.position
    for entry in entries if view.tab == HISTORY else entries[max(position - 1, 0) : position]:
        yield from study.measure(entry.plan.setting)
    if position > 0 or view.ranking == "gain":
        noise = {}
        for name in METRICS:  # the first runs the model, and the rest read the same runs
            noise[name] = yield from error.noise(study, plan, parse_metric(name))
        session.results.noise[plan] = noise


def layers(session: "Session", plan: Plan, view: View) -> Iterator[object]:
    study, results, in_full = session.study, session.results, view.tab == PER_LAYER
    batch = view.batch if in_full else None
    now = yield from compare.compare_per_layer(study, plan, batch, split=in_full and session.editable)
    results.layers = Found(plan, Layers(now, None, batch))
    if plan.edits:
        before = yield from compare.compare_per_layer(study, plan.start, batch)
        results.layers = Found(plan, Layers(now, before, batch))
    if in_full:
        outputs = session.outputs
        samples = yield from error.sample_errors(study, plan, parse_metric(view.metric), outputs)
        results.worst_input = Found(plan, WorstInput(samples.iloc[0], outputs)) if len(samples) else None


def inspect(session: "Session", sweeping: Sweeping) -> Iterator[object]:
    study, results = session.study, session.results
    with session.lock:
        site = session.inspected
    if site is None:
        return
    if site not in results.statistics and not site.is_weight and session.editable:
        results.statistics[site] = yield from detail.evaluation_statistics(study, site)
    yield from sweeping.measure(site, CAUSES)
    table = yield from local.local_error(study, sweeping.plan, [site])
    results.shares[site] = Found(sweeping.plan, table.iloc[0])
    yield from sweeping.measure(site, EVERY_DTYPE)


def advise(session: "Session", plan: Plan) -> Iterator[object]:
    session.results.advice = Found(plan, (yield from advice(session.study, plan)))


def tune(tuning: Tuning | None) -> Iterator[object]:
    if tuning is None:
        return
    job = tuning.tuner.run()
    try:
        while True:
            done, total = next(job)
            tuning.share = done / total
            yield None
    except StopIteration as stop:
        tuning.result = stop.value
