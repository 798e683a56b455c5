"""The Tune tab: name a target or a budget, watch the curve of cost against error grow, and click a recipe."""

import dataclasses
from collections.abc import Iterator

from markupsafe import Markup

from qwidget.cures.tune import Step, Tuner
from qwidget.errors import QwidgetError
from qwidget.jobs import Progress, map_steps
from qwidget.widgets.charts.curve import CostCurve, Point
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.headline import cost_of
from qwidget.widgets.panels.parts import (
    TitledChart,
    counted,
    line,
    listing,
    push_button,
    set_visible,
    stack,
)
from qwidget.widgets.panels.tune_form import COSTS, TuneForm
from qwidget.widgets.state.results import Tuning
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.metrics import MetricStyle
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import Task, Urgency

_MOST_LISTED = 8
_INTRODUCTION = (
    "Tune looks for the cheapest recipe that meets a target, or the best within a budget. It raises dtypes and "
    "mends ranges, and measures every recipe that it proposes. It edits only the sites that pass the filters, "
    "and nothing changes until you pick one."
)
_LUCKY = tag("span.qw-tag", "lucky", title="It meets the target, but misses it when the rounding falls otherwise")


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
        self._form = TuneForm(session)
        self._start = push_button("Tune", "Search from the current recipe", self._tune, "qw-primary")
        self._start.disabled = not session.editable
        self._verdict, self._list = MarkupView("qw-verdict", self._apply), MarkupView("qw-scroll", self._apply)
        self._curve = CostCurve(self._apply)
        self._frame = TitledChart(self._curve.figure)
        self._found = stack(self._frame.widget, self._list, css_class="qw-split qw-tuning")
        controls = line(*self._form.controls, self._start, css_class="qw-filters")
        self.widget = stack(controls, self._verdict, self._found)

    def paint(self) -> None:
        session, tuning = self._session, self._session.results.tuning
        self._form.paint()
        steps = list(tuning.tuner.steps) if tuning else []
        set_visible(self._found, bool(steps))
        if tuning is None:
            self._verdict.show(tag("p.qw-blank", _INTRODUCTION if session.editable else "Tuning needs the model."))
            return
        request = tuning.tuner.request
        cost, judge = COSTS[request.cost], request.goals[0].metric if request.goals else request.objective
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
                        self._link(tuning, steps[index], index),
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
            reason = naming_controls(tuning.result.reason or "")
            reason = "That is by luck: it misses when the rounding falls otherwise." if best.lucky else reason
        else:
            opening = "The best within the budget:" if best.met else "Nothing is within the budget. The cheapest:"
            can_lower = any(dtype.bits < 8 for dtype in request.dtypes or ())
            reason = "" if best.met or can_lower or not self._form.offers_int4 else "Allow int4 for cheaper recipes."
        extra = number_text(_extra(best.cost, tuning), "percent", signed=True)
        where = "" if set(request.outputs) == set(session.layout.main_outputs) else f" at {', '.join(request.outputs)}"
        name = "" if style.unit else f" {style.name}"
        words = f"{name} {style.text(best.values[style.name])}{where} for {extra} {COSTS[request.cost]}"
        applied = self._is_in_use(best)
        action = button("qw-button.qw-primary", "In use" if applied else "Apply", steps.index(best), disabled=applied)
        if site := best.lineage.clash(best.plan, session.plan):
            reason += f" The {site.stub} of {site.name} has been edited since, and this recipe changes it too."
            action = button("qw-button.qw-primary", "Tune again", None)
        elif not applied and all(step.plan.recipe != session.plan.recipe for step in steps):
            reason += " The recipe has been edited since. Apply keeps those edits, so the figures will differ."
        self._verdict.show(
            tag(
                "p", tag("b", opening), f"{words}, with {counted(best.changed, 'site')} changed{tuning.scope}. {reason}"
            ),
            action,
        )

    def _link(self, tuning: Tuning, step: Step, index: int) -> Markup:
        if site := step.lineage.clash(step.plan, self._session.plan):
            return tag("span.qw-note", _label(step), title=f"It would overwrite the later edit of {site.name}")
        return button("qw-link", _label(step), index, title=_changes(step, tuning))

    def _is_in_use(self, step: Step) -> bool:
        return step.plan.recipe == self._session.plan.recipe

    def _tune(self) -> None:
        session = self._session
        with session.editing("Tune could not start"), session.changing():
            shown = {session.layout.sites[row] for row in session.rows}
            if not shown:
                raise QwidgetError("No site passes the filters, so Tune has nothing to change. Lift a filter.")
            hidden = frozenset(site for site in session.layout.sites if shown.isdisjoint(session.layout.tied[site]))
            request = dataclasses.replace(self._form.request(), skipped=hidden)
            scope = f" of the {len(shown):,} that passed the filters" if hidden else ""
            session.results.tuning = Tuning(Tuner(session.study, session.plan, request), scope)
            session.failure = None
            session.agenda.queue(_TUNE)

    def _apply(self, index: int | None) -> None:
        """With no step to apply, it tunes again."""
        session = self._session
        if index is None:
            self._tune()
            return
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
