"""How bad it is: the whole model's error, its change with the last edit, and the cost."""

import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from qwidget.numerics.dtypes import QINT8
from qwidget.numerics.metrics import TASK, TOP1, parse_metric
from qwidget.recipes.plan import Plan
from qwidget.reports import error
from qwidget.reports.sites import cost
from qwidget.simulation.scores import Score
from qwidget.widgets.agenda import RECIPE, Task, Urgency
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.markup import tag
from qwidget.widgets.metrics import METRICS, bytes_text, number_text
from qwidget.widgets.results import Found
from qwidget.widgets.session import Session

MOST_OUTPUTS = 3
_costs: "weakref.WeakKeyDictionary[Plan, dict[str, float]]" = weakref.WeakKeyDictionary()


class Figure(NamedTuple):
    name: str
    value: str
    help: str
    aside: str = ""
    stale: bool = False


def _measure_error(session: Session) -> Iterator[object]:
    plan = session.plan
    session.results.score = Found(plan, (yield from error.whole_model(session.study, plan)))


def _measure_change(session: Session) -> Iterator[object]:
    """What it takes to judge the last edit: the error before it, which quick clicks skip, and the noise."""
    study, plan, entries, position = session.study, session.plan, session.history.entries, session.history.position
    for entry in entries[max(position - 1, 0) : position]:
        yield from study.measure(entry.plan.setting)
    if position > 0 or session.view.ranking == "gain":
        noise = {}
        for name in METRICS:  # the first runs the model, and the rest read the same runs
            noise[name] = yield from error.noise(study, plan, parse_metric(name))
        session.results.noise[plan] = noise


class Headline:
    needs = (
        Task(Urgency.HEADLINE, "error", _measure_error, [RECIPE]),
        Task(Urgency.CHANGE, "change", _measure_change, [RECIPE, "ranking"]),
    )

    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-headline")

    def paint(self) -> None:
        self.widget.show(*map(_tile, figures(self._session)))


def _tile(figure: Figure) -> Markup:
    name, value = tag("span.qw-figure-name", figure.name), tag("span.qw-figure-value", figure.value)
    return tag("div.qw-stale" if figure.stale else "div", name, " ", value, " ", figure.aside, " ", title=figure.help)


def figures(session: Session) -> list[Figure]:
    return [*_error_figures(session), *_cost_figures(session.plan)]


def cost_of(plan: Plan) -> dict[str, float]:
    if plan not in _costs:
        _costs[plan] = cost(plan)
    return _costs[plan]


def compute_text(plan: Plan) -> str:
    """Bit operations, against every product at int8."""
    at_int8 = sum(op.flops for op in plan.layout.ops) * QINT8.bits**2
    return f"{cost_of(plan)['bops'] / at_int8:.2f}× int8" if at_int8 else ""


def worst_outputs(session: Session, score: Score) -> list[int]:
    """The positions in a score of the outputs in view, worst first."""
    metric = parse_metric(session.view.metric)
    positions = np.array(session.layout.output_positions(session.outputs))
    return positions[np.argsort(-metric.badness(score.of(metric)[positions]), kind="stable")].tolist()


def change_text(session: Session, now: float, before: float, noise: float | None) -> Markup:
    """A signed change. It is called better or worse only if it is known to exceed the noise."""
    style = session.style
    change = 0.0 if now == before else now - before
    text = style.digits(change, sign="+")
    if math.isnan(change):
        return Markup()
    if change == 0:
        return tag("span.qw-change.qw-noise", "no change")
    if noise is None:
        return tag("span.qw-change", text)
    hint = f"Chance alone moves this by about {style.text(noise)} (an estimate)."
    if abs(change) <= noise:
        return tag("span.qw-change.qw-noise", f"{text}, within noise", title=hint)
    return tag(f"span.qw-change.qw-{'better' if (change > 0) == style.higher_is_better else 'worse'}", text, title=hint)


def _error_figures(session: Session) -> list[Figure]:
    found, style, outputs = session.results.score, session.style, session.layout.outputs
    if found is None:
        return [Figure(style.name, "…" if session.editable else "not saved", style.help)]
    score, stale, metric = found.value, found.plan is not session.plan, parse_metric(style.name)
    history, noise = session.history, session.results.noise.get(session.plan)
    before = None
    if not stale and (earlier := history.entries[: history.position]):
        before = session.study.known(earlier[-1].plan.setting.key)
    shown = sorted(worst_outputs(session, score)[:MOST_OUTPUTS])
    result = []
    for position in shown:
        value, aside = score.of(metric)[position], Markup()
        if before is not None:
            bound = noise[style.name][position] if noise else None
            aside = change_text(session, value, before.of(metric)[position], bound)
        name = f"{outputs[position].name} · {style.name}" if len(outputs) > 1 else style.name
        result.append(Figure(name, style.text(value), f"The whole model against float. {style.help}", aside, stale))
    for position in [position for position in shown if outputs[position].is_logits][:1]:
        hint = f"How often {outputs[position].name!r} picks the class that the float model picks."
        share = number_text(score.of(TOP1)[position], ".1%").replace(".0%", "%")
        result.append(Figure("top-1 agreement", share, hint, stale=stale))
    if score.has([TASK]) and (baseline := session.study.known(session.study.reference.key, [TASK])):
        aside = tag("span.qw-note", f"float {number_text(baseline.of(TASK)[0], '.4g')}")
        result.append(Figure("task metric", number_text(score.of(TASK)[0], ".4g"), "Higher is better.", aside, stale))
    return result


def _cost_figures(plan: Plan) -> list[Figure]:
    weights = Figure("weights", bytes_text(cost_of(plan)["weight_bytes"]), "The size of the weights that have a site.")
    compute = Figure("compute", compute_text(plan), "Multiply-accumulates times the bits of both operands.")
    return [weights, compute] if compute.value else [weights]
