"""The Tune tab: name a target or a budget, watch the curve of cost against error grow, and click a recipe."""

import dataclasses
import math
from collections.abc import Iterator

import ipywidgets

from qwidget.cures.tune import Request, Step, Tuner, parse_request
from qwidget.errors import QwidgetError
from qwidget.jobs import Progress, map_steps
from qwidget.numerics.metrics import parse_metric
from qwidget.sites.backend import Backend
from qwidget.widgets.charts.curve import CostCurve, Point
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.headline import cost_of, worst_outputs
from qwidget.widgets.panels.parts import (
    TitledChart,
    counted,
    line,
    listing,
    push_button,
    set_visible,
    stack,
)
from qwidget.widgets.state.results import Tuning
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.metrics import MetricStyle
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import Task, Urgency

_COSTS = {"bits": "bits", "weight_bytes": "weight bytes", "bops": "compute"}
_DTYPES = {"wider": None, "int16, int4": ("qint16", "qint4"), "int16, fp16": ("qint16", "fp16")}
_MOST_LISTED = 8
_INTRODUCTION = (
    "Tune looks for the cheapest recipe that meets a target, or the best within a budget. It raises dtypes and "
    "mends ranges, and measures every recipe that it proposes. It edits only the sites that pass the filters, "
    "and nothing changes until you pick one."
)
_LUCKY = tag("span.qw-tag", "lucky", title="It meets the target, but misses it when the rounding falls otherwise")


def _dtype_choices(backend: Backend) -> list[tuple[str, tuple[str, ...] | None]]:
    """Those that the target can run."""
    if backend.weight_dtypes is None or backend.activation_dtypes is None:
        return list(_DTYPES.items())
    listed = {*backend.weight_dtypes, *backend.activation_dtypes}
    return [(text, dtypes) for text, dtypes in _DTYPES.items() if listed.issuperset(dtypes or ())]


def _search(session: Session) -> Iterator[object]:
    if (tuning := session.results.tuning) is None:
        return

    def note(step: Progress) -> None:
        tuning.share = step.done / step.total

    tuning.result = yield from map_steps(tuning.tuner.run(), note)


_TUNE = Task(Urgency.REQUEST, "tune", _search, label="Tuning")


class TuneTab:
    title = "Tune"
    needs = (_TUNE,)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._target_metric: str | None = None
        self._target = ipywidgets.FloatText(continuous_update=True, _dom_classes=["qw-target"])
        self._budget = ipywidgets.FloatText(10, continuous_update=True, _dom_classes=["qw-budget"])
        self._aim = ipywidgets.Dropdown(description="Tune to", options=[("a target", "target"), ("a budget", "budget")])
        self._cost = ipywidgets.Dropdown(description="Cost", options=[(text, name) for name, text in _COSTS.items()])
        self._dtypes = ipywidgets.Dropdown(description="May use", options=_dtype_choices(session.plan.backend))
        set_visible(self._dtypes, len(self._dtypes.options) > 1)
        self._start = push_button("Tune", "Search from the current recipe", self._tune, "qw-primary")
        self._start.disabled = not session.editable
        self._verdict, self._list = MarkupView("qw-verdict", self._apply), MarkupView("qw-scroll", self._apply)
        self._curve = CostCurve(self._apply)
        self._frame = TitledChart(self._curve.figure)
        self._found = stack(self._frame.widget, self._list, css_class="qw-split qw-tuning")
        for control in (self._aim, self._cost):
            control.observe(lambda _: session.paint(), "value")
        inputs = self._aim, self._target, self._budget, self._cost, self._dtypes
        controls = line(*inputs, self._start, css_class="qw-filters")
        self.widget = stack(controls, self._verdict, self._found)

    def paint(self) -> None:
        session, tuning = self._session, self._session.results.tuning
        self._suggest_target()
        set_visible(self._target, self._aim.value == "target")
        set_visible(self._budget, self._aim.value == "budget")
        self._budget.description = f"Extra {_COSTS[self._cost.value]} (%) ≤"
        steps = list(tuning.tuner.steps) if tuning else []
        set_visible(self._found, bool(steps))
        if tuning is None:
            self._verdict.show(tag("p.qw-blank", _INTRODUCTION if session.editable else "Tuning needs the model."))
            return
        request = tuning.tuner.request
        cost, judge = _COSTS[request.cost], request.goals[0].metric if request.goals else request.objective
        style = session.metrics[judge.name]
        points = [
            Point(_extra(step.cost, tuning), step.values[style.name], step.met, self._is_in_use(step), bool(step.lucky))
            for step in steps
        ]
        self._paint_verdict(tuning, steps, style)
        title = f"{style.title} against extra {cost}"
        if request.budget is None:
            self._frame.name(
                title, limit="target", met="meets it", lucky="by luck" if any(step.lucky for step in steps) else None
            )
            self._curve.show(points, higher_is_better=style.higher_is_better, target=request.goals[0].limit)
        else:
            self._frame.name(title, limit="budget", met="within it")
            self._curve.show(points, higher_is_better=style.higher_is_better, budget=_extra(request.budget, tuning))
        order = sorted(range(len(steps)), key=lambda index: (steps[index].cost, -steps[index].loss))
        rows = [
            [
                join(
                    [
                        button("qw-link", _label(steps[index]), index, title=_changes(steps[index], tuning)),
                        _LUCKY if steps[index].lucky else "",
                    ]
                ),
                number_text(points[index].extra_cost, "percent", signed=True),
                tag("b" if steps[index].met else "span.qw-note", style.text(points[index].value)),
            ]
            for index in order
        ]
        current = next((place for place, index in enumerate(order) if points[index].current), None)
        self._list.show(listing(["recipe", cost, style.name], rows, current))

    def _paint_verdict(self, tuning: Tuning, steps: list[Step], style: MetricStyle) -> None:
        session, best, request = self._session, tuning.tuner.best, tuning.tuner.request
        running = _TUNE in session.worker.jobs
        if best is None or best not in steps:
            self._verdict.show(tag("p.qw-note", "Searching…" if running else "The search ended before any result."))
            return
        reason = ""
        if tuning.result is None:
            opening = f"Searching, {tuning.share:.0%} done. So far:" if running else "Stopped. The best so far:"
        elif request.goals:
            opening = "Target met:" if best.met else "Target not met. The nearest:"
            reason = (tuning.result.reason or "").replace("skip_prefixes keeps", "the filters keep")
            reason = "That is by luck: it misses when the rounding falls otherwise." if best.lucky else reason
        else:
            opening = "The best within the budget:" if best.met else "Nothing is within the budget. The cheapest:"
            can_lower = any(dtype.bits < 8 for dtype in request.dtypes or ())
            is_offered = any("qint4" in (dtypes or ()) for _, dtypes in self._dtypes.options)
            reason = "" if best.met or can_lower or not is_offered else "Allow int4 for cheaper recipes."
        extra = number_text(_extra(best.cost, tuning), "percent", signed=True)
        where = "" if set(request.outputs) == set(session.layout.main_outputs) else f" at {', '.join(request.outputs)}"
        name = "" if style.unit else f" {style.name}"
        words = f"{name} {style.text(best.values[style.name])}{where} for {extra} {_COSTS[request.cost]}"
        applied = self._is_in_use(best)
        if not applied and all(step.plan.recipe != session.plan.recipe for step in steps):
            reason += " The recipe has been edited since. Apply keeps those edits, so the figures will differ."
        self._verdict.show(
            tag(
                "p", tag("b", opening), f"{words}, with {counted(best.changed, 'site')} changed{tuning.scope}. {reason}"
            ),
            button("qw-button.qw-primary", "In use" if applied else "Apply", steps.index(best), disabled=applied),
        )

    def _is_in_use(self, step: Step) -> bool:
        return step.plan.recipe == self._session.plan.recipe

    def _suggest_target(self) -> None:
        """A tenth of today's error energy, once for each metric, so that Tune can be pressed at once."""
        session, style, found = self._session, self._session.style, self._session.results.score
        self._target.description = f"{style.title} {'≥' if style.higher_is_better else '≤'}"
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
            shown = {session.layout.sites[row] for row in session.rows}
            if not shown:
                raise QwidgetError("No site passes the filters, so Tune has nothing to change. Lift a filter.")
            hidden = frozenset(site for site in session.layout.sites if shown.isdisjoint(session.layout.tied[site]))
            request = dataclasses.replace(self._request(), skipped=hidden)
            scope = f" of the {len(shown):,} that passed the filters" if hidden else ""
            session.results.tuning = Tuning(Tuner(session.study, session.plan, request), scope)
            session.failure = None
            session.agenda.queue(_TUNE)

    def _request(self) -> Request:
        session, cost = self._session, self._cost.value
        options = {"dtypes": self._dtypes.value, "cost": cost, "output_names": session.view.output_names}
        if self._aim.value == "target":
            return parse_request(session.study, {session.view.metric: self._target.value}, **options)
        budget = cost_of(session.plan)[cost] * (1 + self._budget.value / 100)
        if not budget > 0:
            raise QwidgetError(f"That budget leaves no {_COSTS[cost]}. Raise it, or choose another cost.")
        return parse_request(session.study, budget=budget, **options)

    def _apply(self, index: int) -> None:
        session = self._session
        with session.editing():
            if tuning := session.results.tuning:
                step = tuning.tuner.steps[index]
                session.revise(step.applied_to, f"{tuning.tuner.request.label} ({_label(step)})")


def _extra(cost: float, tuning: Tuning) -> float:
    """As a share of the cost of the recipe that the search began with."""
    start = cost_of(tuning.tuner.plan)[tuning.tuner.request.cost]
    return cost / start - 1 if start else 0.0


def _label(step: Step) -> str:
    return f"{counted(step.changed, 'site')} changed" if step.changed else "as it was"


def _changes(step: Step, tuning: Tuning) -> str:
    """Tells recipes with as many changes apart."""
    sites = step.plan.changed_sites(tuning.tuner.plan)
    lines = [f"{site.name} {site.stub}: {step.plan.scheme(site)}" for site in sites[:_MOST_LISTED]]
    more = [f"and {len(sites) - len(lines):,} more"] * (len(sites) > len(lines))
    return "\n".join(["Apply these changes:" if sites else "Go back to this recipe", *lines, *more])
