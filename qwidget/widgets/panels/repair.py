"""The Repair button with each method's gain as it is measured, and the inspector's choices of repairs."""

from collections.abc import Iterator

from markupsafe import Markup

from qwidget.backends.layout import Site
from qwidget.cures.repair import RepairSearch, RepairStep, parse_methods
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.widgets.agenda import Task, Urgency
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.markup import button, checkbox, dropdown, join, tag
from qwidget.widgets.metrics import METRICS
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.session import Session

_HELP = "Try the cures that cost no bits on the sites that pass the filters, and apply those that help"
_EXPONENTS = {"no": False, "0.25": 0.25, "0.5": 0.5, "0.8": 0.8, "1": 1.0}


class Repair:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._search: RepairSearch | None = None
        self._outcome: Plan | None = None  # once the search is applied
        self._task = Task(Urgency.REQUEST, "repair", self._run, label="Repairing")
        self.needs = (self._task,)
        self.button, self.report = MarkupView("qw-repair", self._act), MarkupView("qw-repair-report", self._act)

    def paint(self) -> None:
        session, search = self._session, self._search
        is_running = self._task in session.worker.jobs
        start = button("qw-button", "Repair", "start", title=_HELP, disabled=is_running or not len(session.rows))
        self.button.show(start if session.editable else "")
        if search is None or self._outcome not in (None, session.plan):  # its gains are not those of another recipe
            self.report.show()
            return
        steps, has_edits = [_step_text(step) for step in search.steps], bool(search.edits)
        if is_running:
            ending, buttons = f"Trying {search.method or 'repairs'}…", [button("qw-button", "Stop", "stop")]
        elif self._outcome:
            ending, buttons = "" if has_edits else "None helps beyond noise, so nothing was changed.", []
        else:
            ending = "Stopped, and nothing was changed."
            buttons = [button("qw-button.qw-primary", "Apply what helps", "apply")] * has_edits
        note = tag("p.qw-note", search.note) if search.note else ""
        words = tag(
            "p",
            tag("b", "Repair. " if len(session.study.objective_outputs) == 1 else "At the worst output: "),
            *steps,
            ending,
        )
        dismiss = "" if is_running else button("qw-button", "Dismiss", "dismiss")
        self.report.show(tag("div", words, note, role="status"), *buttons, dismiss)

    def _run(self, session: Session) -> Iterator[object]:
        if search := self._search:
            yield from search.run()
            self._apply(search)

    def _apply(self, search: RepairSearch) -> None:
        self._session.revise(search.applied_to, search.label)
        self._outcome = self._session.history.plan

    def _act(self, action: str) -> None:
        session = self._session
        with session.editing():
            if action == "start" and self._task not in session.worker.jobs:
                sites = [session.layout.sites[row] for row in session.rows]
                self._search = RepairSearch(session.study, session.plan, parse_methods(None), sites)
                self._outcome = None
                session.request(self._task)
            elif action == "stop":
                session.worker.cancel(self._task)
            elif action == "apply" and self._search:
                self._apply(self._search)
            elif action == "dismiss":
                self._search = None


def _step_text(step: RepairStep) -> Markup:
    if not step.sites:
        return tag("span.qw-note", f"{step.method}: nothing to try. ")
    gain = METRICS["SQNR"].text(step.gain_db, signed=True)
    verdict = f" at {counted(step.sites, 'site')}" if step.kept else ", not kept"
    return tag("span" if step.kept else "span.qw-note", f"{step.method}: ", tag("b", gain), f"{verdict}. ")


def repair_choices(session: Session, site: Site) -> Markup:
    """For the weight of a layer that multiplies by it. Each control's action is the site and a field of `Edit`."""
    if not (site.is_weight and site.op.products):
        return Markup()
    edit, off = session.plan.edits.get(site) or Edit(*site.id), not session.editable
    rescale_help = "Move the spread of the input's channels into the weight; 1 moves all of it"
    gptq_help = "Round one input at a time, and let the rest make up for each error"
    bias_help = "Take the mean error of the rounding off the bias"
    exponent = f"{edit.rescale:g}" if edit.rescale else "no"
    return join(
        [
            dropdown("Rescale", _EXPONENTS, exponent, site.id, "rescale", help=rescale_help, disabled=off),
            checkbox("GPTQ", edit.rounding == "gptq", site.id, "gptq", help=gptq_help, disabled=off),
            checkbox("Correct bias", bool(edit.correct_bias), site.id, "correct_bias", help=bias_help, disabled=off),
        ]
    )
