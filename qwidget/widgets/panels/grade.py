"""The first word of the headline: whether the error is good."""

from qwidget.reports.verdict import RULE, Verdict, verdict
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import tag


def current_verdict(session: Session) -> Verdict | None:
    """Of the recipe and the outputs in view; None until they are measured."""
    found, advice = session.results.score, session.results.advice
    if found is None or found.plan is not session.plan:
        return None
    is_current = advice and advice.plan is session.plan and advice.value.outputs == session.outputs
    causes = [finding.cause for finding in advice.value.findings] if advice and is_current else []
    return verdict(session.study, session.plan, found.value, session.outputs, causes)


class Grade:
    needs = ()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last: Verdict | None = None
        self.widget = MarkupView("qw-grade")

    def paint(self) -> None:
        session, now = self._session, current_verdict(self._session)
        self._last = now or (self._last if session.results.score else None)
        shown = self._last or Verdict("…" if session.worker.jobs else "–", "verdict")
        name, value = tag("span.qw-figure-name", shown.reason), tag("span.qw-figure-value", shown.word)
        hint = f"{shown}. {RULE}" if self._last else RULE
        self.widget.show(tag("div" if now else "div.qw-stale", name, " ", value, title=hint, data_grade=shown.word))
