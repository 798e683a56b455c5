"""The Repair button, and each method's gain as it is measured."""

from collections.abc import Iterator
from dataclasses import dataclass

from markupsafe import Markup

from qwidget.cures.advice.wording import listing
from qwidget.cures.repair import METHODS, RepairResult, RepairSearch, RepairStep
from qwidget.jobs import Job, Progress, map_steps
from qwidget.recipes.plan import Plan
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.panels.repair_choices import missing_calibration
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, tag
from qwidget.widgets.text.metrics import MetricStyle, gain_text
from qwidget.widgets.work.agenda import Task, Urgency

_HELP = "Try the cures that cost no bits on the sites that pass the filters, and apply those that help"
_NAMES = {"rescale": "Rescale", "gptq": "GPTQ", "bias": "Correct bias", "ranges": "Ranges"}
_MOST_SKIPPED = 20


@dataclass
class _Run:
    search: RepairSearch
    start: Plan
    sites: int
    share: float = 0.0
    result: RepairResult | None = None
    is_settled: bool = False  # the search has ended, or the user took what it had
    base: Plan | None = None  # what it was laid over: `start`, unless the user has edited since
    outcome: Plan | None = None  # once it is applied

    def noting_progress(self) -> Job[RepairResult]:
        return map_steps(self.search.run(), self._note)

    def _note(self, step: Progress) -> Progress:
        self.share = max(self.share, step.done / step.total)
        return step


class Repair:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._run: _Run | None = None
        self._task = Task(Urgency.REQUEST, "repair", self._work, label="Repairing")
        self.needs = (self._task,)
        self.button, self.report = MarkupView("qw-repair", self._act), MarkupView("qw-repair-report", self._act)

    @property
    def _is_running(self) -> bool:
        return self._task in self._session.worker.jobs

    @property
    def _style(self) -> MetricStyle:
        return self._session.metrics[self._session.study.objective.name]

    def paint(self) -> None:
        session, run = self._session, self._run
        if session.editable:
            obstacle = missing_calibration(session) or ("" if len(session.rows) else "No site passes the filters.")
            is_off = self._is_running or bool(obstacle)
            self.button.show(button("qw-button", "Repair", "start", title=obstacle or _HELP, disabled=is_off))
        if run is None or run.outcome not in (None, session.plan):  # its gains are not those of another recipe
            self.report.show()
            return
        if self._is_running:
            meter = tag("span.qw-meter", tag("span", style=f"width: {run.share:.0%}"))
            buttons = [meter, button("qw-button", "Stop", "stop", title="The recipe stays as it is")]
        else:
            can_apply = run.outcome is None and bool(run.search.edits)
            buttons = [button("qw-button.qw-primary", "Apply what helps", "apply")] * can_apply
            buttons.append(button("qw-button", "Dismiss", "dismiss"))
        methods = tag("ul.qw-methods", *(self._method(run.search, method) for method in METHODS))
        words = tag("p", tag("b", self._verdict(run)), " ", tag("span.qw-note", " ".join(self._remarks(run))))
        self.report.show(tag("div", words, methods, _skipped(run.result), role="status"), *buttons)

    def _verdict(self, run: _Run) -> str:
        if run.outcome is None:
            return "Repairing…" if self._is_running else "Stopped, and nothing was changed."
        if run.outcome is not run.base:
            kept, style = [step for step in run.search.steps if step.kept], self._style
            total = f"{style.name} {style.digits(kept[0].before)} → {style.text(kept[-1].after)}"
            return f"Repaired, with no more bits: {total}."
        if run.search.edits:
            return "Your own edits stand where these repairs would go, so nothing was changed."
        return "No repair helps beyond noise, so nothing was changed."

    def _remarks(self, run: _Run) -> Iterator[str]:
        study, total = self._session.study, len(self._session.layout.sites)
        where = " at the worst output" if len(study.objective_outputs) > 1 else ""
        if set(self._session.outputs) != set(study.objective_outputs):
            among = "the worst of " * (len(study.objective_outputs) > 1)
            where = f" at {among}{listing(study.objective_outputs)}, whatever Output says"
        yield f"Each change is in {study.objective.name}{where}, on top of those kept before it."
        if run.sites < total:
            yield f"It covers the {counted(run.sites, 'site')} of {total:,} that passed the filters."
        if (run.base or self._session.plan) is not run.start:
            yield "The gains are for the recipe as it was when you pressed Repair."
        if run.search.note:
            yield naming_controls(run.search.note)

    def _method(self, search: RepairSearch, method: str) -> Markup:
        step = next((each for each in search.steps if each.method == method), None)
        if step is not None:
            state, words = "kept" if step.kept else "dropped", _outcome(step, self._style)
        elif self._is_running and method == search.method:
            state, words = "trying", "trying…"
        else:
            state, words = "waiting", "waiting" if self._is_running else "not measured"
        return tag("li", tag("b", _NAMES[method]), " ", words, " ", data_state=state)

    def _work(self, session: Session) -> Iterator[object]:
        run = self._run
        assert run is not None
        if not run.is_settled:
            run.result = yield from run.noting_progress()
            run.is_settled = True
        yield from session.study.fit_transforms(run.search.applied_to(session.plan))
        yield None  # a Stop that came during the last step ends it here
        run.base = session.history.plan
        session.revise(run.search.applied_to, run.search.label)
        run.outcome = session.history.plan

    def _act(self, action: str) -> None:
        session = self._session
        with session.editing():
            if action == "stop":
                session.worker.cancel(self._task)
            elif self._is_running:
                return
            elif action == "start":
                sites = [session.layout.sites[row] for row in session.rows]
                plan, session.failure = session.plan, None
                self._run = _Run(RepairSearch(session.study, plan, list(METHODS), sites), plan, len(sites))
                session.request(self._task)
            elif action == "apply" and self._run:
                self._run.is_settled = True
                session.request(self._task)
            elif action == "dismiss":
                self._run = None


def _outcome(step: RepairStep, style: MetricStyle) -> str:
    if not step.sites:
        return "nothing to try"
    gain = gain_text(step.gain_db, style.name)
    return f"{gain} at {counted(step.sites, 'site')}" if step.kept else f"{gain}, not kept"


def _skipped(result: RepairResult | None) -> Markup:
    if result is None or result.skipped.empty:
        return Markup()
    table = result.skipped
    items = [
        tag("li", f"{_NAMES[method]} on ", tag("b", op), f": {reason}.")
        for op, method, reason in table.head(_MOST_SKIPPED).itertuples(index=False)
    ]
    if len(table) > _MOST_SKIPPED:
        items.append(tag("li", f"And {len(table) - _MOST_SKIPPED:,} more, which Prefix can bring up."))
    summary = tag("summary", f"Some methods were not tried on {counted(table.op_name.nunique(), 'layer')}")
    return tag("details.qw-note", summary, tag("ul", *items))
