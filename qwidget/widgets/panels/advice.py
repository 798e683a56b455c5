"""The Advice tab: each finding with its evidence, its fix and the gain that was measured for it."""

import math
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from qwidget.cures.advice import Finding, advice
from qwidget.widgets.agenda import RECIPE, Task, Urgency
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.markup import button, join, tag
from qwidget.widgets.metrics import METRICS
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.results import Found
from qwidget.widgets.session import Session
from qwidget.widgets.view import SENSITIVITY


def _advise(session: Session) -> Iterator[object]:
    plan = session.plan
    session.results.advice = Found(plan, (yield from advice(session.study, plan)))


ADVICE = Task(Urgency.ADVICE, "advice", _advise, [RECIPE], "Advising")


class Findings:
    """The findings that pass the filters, and the handler of the buttons that `link` and `apply` make."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # A click names its finding by number here, since newer advice may have come while it was on its way.
        self._offered: dict[Finding, int] = {}

    @property
    def are_current(self) -> bool:
        found = self._session.results.advice
        return found is not None and found.plan is self._session.plan

    def in_view(self) -> list[Finding]:
        session, found = self._session, self._session.results.advice
        hidden = (
            {op.name for op in session.layout.ops} - session.ops if session.view.prefixes or session.view.types else ()
        )
        return [finding for finding in (found.value if found else []) if finding.op_name not in hidden]

    def link(self, name: str, stub: str) -> Markup:
        if not self._session.sites_of([(name, stub)]):
            return tag("b", name)
        return button("qw-link", name, "inspect", [name, stub], title="Show it in the inspector")

    def apply(self, finding: Finding, label: str) -> Markup:
        if not (finding.edits and self._session.editable):
            return Markup()
        return button("qw-button.qw-primary", label, "apply", self._offered.setdefault(finding, len(self._offered)))

    def act(self, action: str, subject: Any) -> None:
        session = self._session
        if action == "apply":
            finding = list(self._offered)[subject]
            with session.editing():
                session.revise(finding.applied_to, finding.label)
        else:
            session.look(selected=(tuple(subject),), tab=SENSITIVITY)


class AdviceTab:
    title = "Advice"
    needs = (ADVICE,)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._findings = Findings(session)
        self.widget = MarkupView("qw-findings", self._findings.act)

    def paint(self) -> None:
        session, findings = self._session, self._findings
        shown = findings.in_view()
        if not findings.are_current:
            note = "Trying fixes, and measuring what they gain…"
            if ADVICE not in session.worker.jobs:
                note = "Press Re-run for advice on this recipe." if session.editable else "No advice was saved."
        elif hidden := len(session.results.advice.value if session.results.advice else ()) - len(shown):
            note = f"The filters hide {counted(hidden, 'finding')}."
        else:
            note = "" if shown else "Nothing stands out: the error is ordinary rounding. Tune can lower it, at a cost."
        self.widget.show(*map(self._card, shown), tag("p.qw-note" if shown else "p.qw-blank", note) if note else "")

    def _card(self, finding: Finding) -> Markup:
        findings = self._findings
        heading = tag(
            "p",
            tag("span.qw-tag", finding.cause.replace("_", " ")),
            findings.link(finding.op_name, finding.fake_stub_type),
            f" {finding.fake_stub_type or ''}",
        )
        text = tag("div", heading, tag("p", finding.message), tag("p", tag("b", "Fix: "), finding.fix))
        gain = Markup()
        if not math.isnan(finding.gain_db):
            where = "measured" if len(self._session.layout.main_outputs) == 1 else "worst output"
            amount = tag("b", METRICS["SQNR"].text(finding.gain_db, sign="+"))
            gain = tag("p.qw-gain", amount, " ", tag("span.qw-note", where), title="The whole model's change in SQNR")
        card = "div.qw-finding" if findings.are_current else "div.qw-finding.qw-stale"
        return tag(card, text, join([gain, findings.apply(finding, "Apply")]))
