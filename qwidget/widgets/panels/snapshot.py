"""A static copy of the headline and the top rows, for a notebook that is read without a kernel."""

from typing import Any

from IPython.display import DisplayHandle
from markupsafe import Markup

from qwidget.widgets.controls.table import State
from qwidget.widgets.panels.grade import current_verdict
from qwidget.widgets.panels.header import provenance, title
from qwidget.widgets.panels.headline import figures
from qwidget.widgets.state.cells import CAUSES
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import tag

TOP_ROWS = 10
_LEFT = "text-align: left"


class Snapshot:
    """It is an output of its own, because updating the widget's output would rebuild the view."""

    needs = ()

    def __init__(self, session: Session, css_class: str) -> None:
        self._session, self._css_class = session, css_class
        self._outputs: list[DisplayHandle] = []
        self._task: object = None
        self._shown = ""

    def display(self) -> None:
        self._outputs.append(DisplayHandle())
        self._outputs[-1].display(self.bundle(), raw=True)

    def paint(self) -> None:
        """Follows the worker from task to task. Nobody watches it, so it has no need to stream."""
        jobs = self._session.worker.jobs
        if self._outputs and (not jobs or jobs[0] != self._task):
            self._task = jobs and jobs[0]
            if (html := self._html()) != self._shown:
                self._shown = html
                for output in self._outputs:
                    output.update({"text/html": html, "text/plain": self._text()}, raw=True)

    def bundle(self) -> dict[str, Any]:
        with self._session.lock:
            return {"text/html": self._html(), "text/plain": self._text()}

    def _text(self) -> str:
        text = "; ".join(f"{each.name} {each.value}" for each in figures(self._session) if not each.stale)
        return f"{text}; verdict: {found}" if (found := current_verdict(self._session)) else text

    def _html(self) -> Markup:
        session = self._session
        ranking = session.ranking("current")
        style = ranking.style
        columns = [(ranking.values(variant), ranking.states(variant)) for variant in CAUSES]
        rows = []
        for place in ranking.order[: min(TOP_ROWS, ranking.known)]:
            site = session.layout.sites[ranking.rows[place]]
            texts = (site.name, site.stub, session.plan.dtype(site).name)
            cells = (_number(style.digits(values[place]), states[place]) for values, states in columns)
            rows.append(
                tag("tr", *(tag("td", text, style=_LEFT) for text in texts), *(tag("td", cell) for cell in cells))
            )
        headings = [
            *(tag("th", text, style=_LEFT) for text in ("op", "site", "dtype")),
            *(tag("th", text) for text in (f"{style.title} alone", "clip", "round")),
        ]
        table = tag("table", tag("thead", tag("tr", *headings)), tag("tbody", *rows)) if rows else ""
        note = tag("p", tag("small", "A static copy (≈ marks an estimate). Run the notebook for the dashboard."))
        # The last two classes keep MathJax from reading a name with dollar signs as a formula.
        selector = f"div.qw-snapshot.{self._css_class}.tex2jax_ignore.mathjax_ignore"
        heading = Markup("<br>").join(filter(None, (title(session), provenance(session))))
        return tag(selector, tag("p", heading), tag("p", tag("b", self._text())), table, note)


def _number(text: str, state: State) -> str:
    return {State.MEASURED: text, State.ESTIMATE: f"≈{text}", State.FAILED: "fails"}.get(state, "")
