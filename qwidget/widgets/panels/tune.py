"""The Tune tab: name a target, watch the curve of cost against error grow, and click the recipe to take."""

import math

import ipywidgets

from qwidget.numerics.metrics import parse_metric
from qwidget.reports.tune import Step, Tuner, parse_request
from qwidget.widgets.agenda import Task
from qwidget.widgets.charts.curve import CostCurve, Point
from qwidget.widgets.controls.markup import Markup, button, tag
from qwidget.widgets.metrics import METRICS, MetricStyle, number_text
from qwidget.widgets.panels.headline import worst_outputs
from qwidget.widgets.panels.parts import TitledChart, counted, line, listing, push_button, set_visible, stack
from qwidget.widgets.results import Tuning
from qwidget.widgets.session import Session

_COSTS = {"bits": "bits", "weight_bytes": "weight bytes", "bops": "compute"}
_DTYPES = {"int16": ("qint16",), "int16, int4": ("qint16", "qint4"), "int16, fp16": ("qint16", "fp16")}
_INTRODUCTION = (
    "Tune looks for the cheapest recipe that meets a target. It raises dtypes and mends ranges, "
    "and measures every recipe that it proposes. Nothing changes until you pick one."
)


class TuneTab:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._target_metric: str | None = None
        self._target = ipywidgets.FloatText(continuous_update=True, _dom_classes=["qw-target"])
        self._cost = ipywidgets.Dropdown(description="Cost", options=[(text, name) for name, text in _COSTS.items()])
        self._dtypes = ipywidgets.Dropdown(description="May use", options=list(_DTYPES.items()))
        self._start = push_button("Tune", "Search from the current recipe", self._tune, "qw-primary")
        self._start.disabled = not session.editable
        self._verdict, self._list = Markup("qw-verdict", self._apply), Markup("qw-scroll", self._apply)
        self._curve = CostCurve(self._apply)
        self._frame = TitledChart(self._curve.figure)
        self._found = stack(self._frame.widget, self._list, css_class="qw-split qw-tuning")
        controls = line(self._target, self._cost, self._dtypes, self._start, css_class="qw-filters")
        self.widget = stack(controls, self._verdict, self._found)

    def paint(self) -> None:
        session, tuning = self._session, self._session.results.tuning
        self._suggest_target()
        steps = list(tuning.tuner.steps) if tuning else []
        set_visible(self._found, bool(steps))
        if tuning is None:
            self._verdict.show(tag("p.qw-blank", _INTRODUCTION if session.editable else "Tuning needs the model."))
            return
        request = tuning.tuner.request
        goal, cost = request.goals[0], _COSTS[request.cost]
        style = METRICS[goal.metric.name]
        points = [
            Point(_extra(step, steps), step.values[style.name], step.met, step.plan.recipe == session.plan.recipe)
            for step in steps
        ]
        self._paint_verdict(tuning, steps, style)
        self._frame.name(f"{style.title} against extra {cost}", met="meets it", limit="target")
        self._curve.show(points, goal.limit, higher_is_better=style.higher_is_better)
        order = sorted(range(len(steps)), key=lambda index: steps[index].cost)
        rows = [
            [
                button("qw-link", _label(steps[index]), index, title="Apply this recipe"),
                number_text(points[index].extra_cost, ".2%", "+"),
                tag("b" if steps[index].met else "span.qw-note", style.text(points[index].value)),
            ]
            for index in order
        ]
        current = next((place for place, index in enumerate(order) if points[index].current), None)
        self._list.show(listing(["recipe", cost, style.name], rows, current))

    def _paint_verdict(self, tuning: Tuning, steps: list[Step], style: MetricStyle) -> None:
        session, best = self._session, tuning.tuner.best
        running = Task.TUNE in session.worker.jobs
        if best is None or best not in steps:
            self._verdict.show(tag("p.qw-note", "Searching…" if running else "Stopped before any result."))
            return
        if tuning.result is None:
            opening = f"Searching, {tuning.share:.0%} done. So far:" if running else "Stopped. The best so far:"
        else:
            opening = "Target met:" if best.met else "Target not met. The nearest:"
        extra = number_text(_extra(best, steps), ".2%", "+")
        words = f" {style.text(best.values[style.name])} for {extra} {_COSTS[tuning.tuner.request.cost]}"
        reason = tuning.result.reason if tuning.result and tuning.result.reason else ""
        applied = best.plan.recipe == session.plan.recipe
        self._verdict.show(
            tag("p", tag("b", opening), f"{words}, with {counted(best.changed, 'site')} changed. {reason}"),
            button("qw-button.qw-primary", "In use" if applied else "Apply", steps.index(best), disabled=applied),
        )

    def _suggest_target(self) -> None:
        """A tenth of today's error energy, once for each metric, so that Tune can be pressed at once."""
        session, style, found = self._session, self._session.style, self._session.results.score
        self._target.description = f"Target {style.title} {'≥' if style.higher_is_better else '≤'}"
        if found is None or style.name == self._target_metric:
            return
        self._target_metric = style.name
        now = found.value.of(parse_metric(style.name))[worst_outputs(session, found.value)[0]]
        if style.bar == "sqnr":
            self._target.value = max(30, 5 * round(now / 5) + 10) if math.isfinite(now) else 30
        elif style.bar == "cosine":
            self._target.value = 1 - float(f"{(1 - now) / 10:.1g}") if math.isfinite(now) else 0.999
        else:
            self._target.value = float(f"{now / 3:.1g}") if math.isfinite(now) else 0.01

    def _tune(self) -> None:
        session = self._session
        with session.editing(), session.changing():
            target, outputs = {session.view.metric: self._target.value}, session.outputs
            request = parse_request(
                session.study, target, dtypes=self._dtypes.value, cost=self._cost.value, output_names=outputs
            )
            session.results.tuning = Tuning(Tuner(session.study, session.plan, request))
            session.agenda.queue(Task.TUNE)

    def _apply(self, index: int) -> None:
        session = self._session
        with session.editing():
            if tuning := session.results.tuning:
                step = tuning.tuner.steps[index]
                session.revise(lambda _: step.plan, f"{tuning.tuner.request.label} ({_label(step)})")


def _extra(step: Step, steps: list[Step]) -> float:
    return step.cost / steps[0].cost - 1 if steps[0].cost else 0.0


def _label(step: Step) -> str:
    return f"{counted(step.changed, 'site')} changed" if step.changed else "as it was"
