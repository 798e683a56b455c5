"""The Advice tab: each finding with its evidence, its fix and the gain that was measured for it."""

import math
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from qwidget.cures.advice import Finding, advice, first_findings, known_advice
from qwidget.cures.advice.backends import usual_backend
from qwidget.recipes.edit import Edit, describe_edits
from qwidget.reports.code import call_under
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import at_outputs, counted
from qwidget.widgets.state.results import Advice, Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import SENSITIVITY
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.metrics import gain_text
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency


def _advise(session: Session) -> Iterator[object]:
    plan, outputs = session.plan, session.outputs
    findings = yield from advice(session.study, plan, outputs)
    for finding in findings:
        if session.editable and any(edit.rescale for edit in finding.edits):  # or the click that applies it would
            yield from session.study.fit_transforms(finding.applied_to(plan))
    session.results.advice = Found(plan, Advice(findings, outputs))


def _advise_early(session: Session) -> Iterator[object]:
    """Under a backend that does not suit the model, the sweep takes minutes and points at the wrong cure."""
    study, plan, outputs = session.study, session.plan, session.outputs
    is_needed = session.editable and known_advice(study, plan, outputs) is None
    if is_needed and (findings := (yield from first_findings(study, plan, outputs))):
        session.results.advice = Found(plan, Advice(findings, outputs, is_whole=False))


_ADVISE = Task(Urgency.ADVICE, "advice", _advise, [RECIPE, "output_names"], "Advising")
ADVICE = (Task(Urgency.CHARTS, "first advice", _advise_early, _ADVISE.after, "Advising"), _ADVISE)
MOST_EDITS = 8
_TITLE = "Advice"


class Findings:
    """The findings that pass the filters, and the handler of the buttons that `link` and `apply` make."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # A click names its finding by number here, since newer advice may have come while it was on its way.
        self._offered: dict[Finding, int] = {}

    @property
    def are_current(self) -> bool:
        found = self._session.results.advice
        return found is not None and found.plan is self._session.plan and found.value.outputs == self._session.outputs

    def found(self) -> list[Finding]:
        """For the outputs in view, though perhaps for an earlier recipe."""
        found = self._session.results.advice
        return found.value.findings if found and found.value.outputs == self._session.outputs else []

    def in_view(self) -> list[Finding]:
        session = self._session
        if not (session.view.prefixes or session.view.types):
            return self.found()
        return [finding for finding in self.found() if session.is_shown((finding.op_name, finding.fake_stub_type))]

    def replaced(self, edit: Edit) -> Edit | None:
        """The range, scale or observer in the recipe that this edit of a fix would overwrite."""
        (site,) = self._session.sites_of([edit.site])
        own = self._session.plan.edits.get(site)
        if own is None or not (edit.range or edit.scale or edit.observer):
            return None
        old = Edit(*site.id, range=own.range, scale=own.scale, observer=own.observer)
        return old if old.changes and old.changes.items() - edit.changes.items() else None

    def has_side_effects(self, finding: Finding) -> bool:
        """Whether the fix edits a site that the filters hide, or overwrites a range at one that it does not name."""
        others = [edit for edit in finding.edits if edit.site != (finding.op_name, finding.fake_stub_type)]
        return any(not self._session.is_shown(edit.site) or self.replaced(edit) for edit in others)

    def link(self, name: str, stub: str) -> Markup:
        if not self._session.sites_of([(name, stub)]):
            return tag("b", name)
        return button("qw-link", name, "inspect", [name, stub], title="Show it in the inspector")

    def apply(self, finding: Finding, label: str) -> Markup:
        session = self._session
        if finding.cause == "unsuited_backend" and session.editable:  # another backend has other sites
            call = call_under(session.study, session.plan, usual_backend(session.study))
            hint = f"Another backend needs an analysis of its own. Run this in a cell:\n{call}"
            return tag("button.qw-button.qw-primary", "Copy the call", type="button", data_copy=call, title=hint)
        if not (finding.edits and session.editable):
            return Markup()
        return button("qw-button.qw-primary", label, "apply", self._offered.setdefault(finding, len(self._offered)))

    def act(self, action: str, subject: Any) -> None:
        session = self._session
        if action == "apply":
            finding = list(self._offered)[subject]
            with session.editing():
                session.revise(finding.applied_to, finding.label)
        elif action == "explain":
            session.look(tab=_TITLE)
        else:
            session.reveal([subject], tab=SENSITIVITY)


class AdviceTab:
    title = _TITLE
    needs = ADVICE

    def __init__(self, session: Session) -> None:
        self._session = session
        self._findings = Findings(session)
        self.widget = MarkupView("qw-findings", self._findings.act)

    def paint(self) -> None:
        session, findings = self._session, self._findings
        shown = findings.in_view()
        if not (findings.are_current and session.results.advice and session.results.advice.value.is_whole):
            note = "Trying fixes, and measuring what they gain…"
            if _ADVISE not in session.worker.jobs:
                note = "Press Re-run for advice on this recipe." if session.editable else "No advice was saved."
        elif hidden := len(findings.found()) - len(shown):
            note = f"The filters hide {counted(hidden, 'finding')}."
        else:
            note = "" if shown else f"No fault was found{at_outputs(session)}. Tune can lower the error, at a cost."
        self.widget.show(*map(self._card, shown), tag("p.qw-note" if shown else "p.qw-blank", note) if note else "")

    def _card(self, finding: Finding) -> Markup:
        findings = self._findings
        heading = tag(
            "p",
            tag("span.qw-tag", finding.cause.replace("_", " ")),
            findings.link(finding.op_name, finding.fake_stub_type),
            f" {finding.fake_stub_type or ''}",
        )
        message, fix = naming_controls(finding.message), naming_controls(finding.fix)
        text = tag("div", heading, tag("p", message), tag("p", tag("b", "Fix: "), fix), self._edits(finding))
        gain = Markup()
        if not math.isnan(finding.gain_db):
            outputs = self._session.outputs
            where = "worst output" if len(outputs) > 1 else at_outputs(self._session) or "measured"
            amount = tag("b", gain_text(finding.gain_db, self._session.study.objective.name))
            gain = tag(
                "p.qw-gain",
                amount,
                " ",
                tag("span.qw-note", where),
                title=f"The measured change in the whole model's {self._session.study.objective.name}",
            )
        card = "div.qw-finding" if findings.are_current else "div.qw-finding.qw-stale"
        return tag(card, text, join([gain, findings.apply(finding, "Apply")]))

    def _edits(self, finding: Finding) -> Markup:
        """What Apply would touch, where the fix's own words leave some of it out."""
        findings, edits = self._findings, finding.edits
        if len(edits) < 2 and not any(map(findings.replaced, edits)):
            return Markup()
        items = []
        for edit in sorted(edits, key=lambda edit: findings.replaced(edit) is None)[:MOST_EDITS]:
            old = findings.replaced(edit)
            warning = tag("b.qw-warning", f", in place of the recipe's {_choices(old)}") if old else ""
            items.append(tag("li", findings.link(*edit.site), f" {edit.stub}: {_choices(edit)}", warning))
        more = tag("li", f"and {len(edits) - MOST_EDITS:,} more") if len(edits) > MOST_EDITS else ""
        return tag("ul.qw-edits", *items, more)


def _choices(edit: Edit) -> str:
    return describe_edits([edit]).removeprefix(f"{edit.op} {edit.stub}: ")
