"""How bad it is: the whole model's error, its change with the last edit, and the cost."""

import math
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import QINT8
from qwidget.numerics.metrics import TASK, TOP1
from qwidget.recipes.plan import Plan
from qwidget.reports import error
from qwidget.reports.sites import cost
from qwidget.simulation.scoring.scores import Score
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import tag
from qwidget.widgets.text.numbers import is_zero, number_text
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency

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
    """What it takes to judge the last edit or undo: the error before it, which quick clicks skip, and the noise."""
    study, plan, previous = session.study, session.plan, session.previous
    if previous or session.view.ranking == "gain":
        yield from measure_noise(session, plan)
    if previous:
        with suppress(QwidgetError):  # a recipe that cannot run is no fault of the one that took its place
            yield from study.measure(previous.setting, [TASK] if study.evaluator.task_metric else [])
            yield from measure_noise(session, previous)


def measure_noise(session: Session, plan: Plan) -> Iterator[object]:
    noise = {}
    for name, style in session.metrics.items():  # the first runs the model, and the rest read the same runs
        noise[name] = yield from error.noise(session.study, plan, style.metric)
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
        costs = tag("div.qw-costs", *map(_tile, _cost_figures(self._session.plan)))
        self.widget.show(*map(_tile, _error_figures(self._session)), costs)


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


def worst_outputs(session: Session, *scores: Score) -> list[int]:
    """The positions in a score of the outputs in view, the one that is worst in any of the scores first."""
    metric, positions = session.style.metric, np.array(session.layout.output_positions(session.outputs), int)
    badness = np.reshape(
        [metric.badness(score.of(metric)[positions]) for score in scores], (len(scores), len(positions))
    )
    return positions[np.argsort(-badness.max(axis=0, initial=-np.inf), kind="stable")].tolist()


def error_change(session: Session, plan: Plan, previous: Plan | None, position: int) -> Markup:
    """The change at one output. It is called better or worse only if it exceeds the noise of both recipes."""
    style, study = session.style, session.study
    if previous is None:
        return Markup()
    now, before = (study.known(each.setting.key, [style.metric]) for each in (plan, previous))
    if now is None or before is None:
        return Markup()
    noises = [noise[style.name][position] for each in (plan, previous) if (noise := session.results.noise.get(each))]
    change = _difference(now.of(style.metric)[position], before.of(style.metric)[position])
    text = style.digits(change, signed=True)
    if is_zero(text) and len({style.digits(each.of(style.metric)[position]) for each in (now, before)}) > 1:
        return tag("span.qw-change.qw-noise", "about the same")  # though the last digit has turned over
    if len(noises) < 2 or is_zero(text) or math.isnan(change):
        return _change(text)
    bound = max(noises)
    hint = f"Since the recipe before. Chance alone moves this by about {style.text(bound)} (an estimate)."
    if abs(change) <= bound:
        return tag("span.qw-change.qw-noise", f"{text}, within noise", title=hint)
    return _change(text, is_better=(change > 0) == style.higher_is_better, hint=hint)


def _difference(now: float, before: float) -> float:
    return 0.0 if now == before else now - before


def _change(text: str, *, is_better: bool | None = None, hint: str = "Since the recipe before.") -> Markup:
    if text == "NaN":
        return Markup()
    if is_zero(text):
        return tag("span.qw-change.qw-noise", "no change")
    verdict = {None: "", True: "qw-better", False: "qw-worse"}[None if is_better is None else bool(is_better)]
    return tag(f"span.qw-change.{verdict}", text, title=hint)


def _error_figures(session: Session) -> list[Figure]:
    found, style, outputs = session.results.score, session.style, session.layout.outputs
    if found is None:
        return [Figure(style.name, session.missing_text, style.help)]
    score, stale = found.value, found.plan is not session.plan
    before = session.study.known(session.previous.setting.key) if session.previous and not stale else None
    values, ranked = score.of(style.metric), worst_outputs(session, score)
    shown, rest = sorted(ranked[:MOST_OUTPUTS]), ranked[MOST_OUTPUTS:]
    result = [
        Figure(
            f"{outputs[position].name} · {style.name}" if len(outputs) > 1 else style.name,
            style.text(values[position]),
            f"The whole model against float. {style.help}",
            error_change(session, session.plan, None if stale else session.previous, position),
            stale,
        )
        for position in shown
    ]
    if rest:
        each = ", ".join(f"{outputs[position].name}: {style.text(values[position])}" for position in rest[:20])
        bound = f"{'≥' if style.higher_is_better else '≤'} {style.text(values[rest[0]])}"
        result.append(Figure(counted(len(rest), "more output"), bound, each, stale=stale))
    for position in [position for position in ranked if error.scores_classes(session.layout, outputs[position])][:1]:
        name = outputs[position].name
        tokens = "the tokens of " * error.scores_a_vocabulary(session.layout, outputs[position])
        samples = tag("span.qw-note", f"on {tokens}{counted(session.study.description.samples, 'sample')}")
        hint = f"How often {name!r} picks the class that the float model picks."
        share = number_text(score.of(TOP1)[position], "percent")
        where = f"{'output ' * name.isdigit()}{name} · " * (len(outputs) > 1)
        result.append(Figure(f"{where}top-1 agreement", share, hint, samples, stale))
    return [*result, *_task_figures(session, score, before, stale=stale)]


def _task_figures(session: Session, score: Score, before: Score | None, *, stale: bool) -> list[Figure]:
    study = session.study
    if not (score.has([TASK]) and (baseline := study.known(study.reference.key, [TASK]))):
        return []
    value, higher_is_better, change = score.of(TASK)[0], study.evaluator.task_as_metric.higher_is_better, Markup()
    if before and before.has([TASK]):
        step = _difference(value, before.of(TASK)[0])
        change = _change(number_text(step, signed=True), is_better=(step > 0) == higher_is_better)
    kind = "perplexity" if study.evaluator.is_perplexity else "task metric"
    name = f"{kind} (float {number_text(baseline.of(TASK)[0])})"
    return [Figure(name, number_text(value), f"{'Higher' if higher_is_better else 'Lower'} is better.", change, stale)]


def _cost_figures(plan: Plan) -> list[Figure]:
    hint = "The size of the weights that have a site. A file also holds the others, which may include an embedding."
    weights = Figure("weights", number_text(cost_of(plan)["weight_bytes"], "bytes"), hint)
    compute = Figure("compute", compute_text(plan), "Multiply-accumulates times the bits of both operands.")
    figures = [weights, compute] if compute.value else [weights]
    if plan.layout.cache_sites:
        size = number_text(cost_of(plan)["cache_bytes"], "bytes")
        figures.append(Figure("cache per token", size, "The keys and values that one token adds to the cache."))
    return figures
