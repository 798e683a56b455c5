"""The title, and the buttons that move through the history."""

from collections.abc import Callable

from markupsafe import Markup

from qwidget.cures.advice.wording import listing
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.plan import Plan
from qwidget.reports.code import python_code
from qwidget.reports.summary import notes
from qwidget.sites.layout import Origin
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import counted, line, push_button
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import join, tag


class Header:
    needs = ()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._plan: Plan | None = None
        history = session.history
        self._title, self._notes, self._copy = MarkupView("qw-title"), MarkupView("qw-notes"), MarkupView("qw-copy")
        self._undo = push_button("Undo", "Take back the last edit", lambda: self._act(history.undo))
        self._redo = push_button("Redo", "Make the edit again", lambda: self._act(history.redo))
        self._reset = push_button("Reset", "Drop every edit; Undo brings them back", lambda: self._act(self._restart))
        buttons = line(self._undo, self._redo, self._reset, self._copy, css_class="qw-buttons")
        given = MarkupView("qw-provenance")
        given.show(provenance(session))
        self.widget = line(self._title, self._notes, buttons, given)

    def paint(self) -> None:
        session = self._session
        history, plan = session.history, session.plan
        self._undo.disabled = history.position == 0
        self._redo.disabled = history.position == len(history.entries) - 1
        self._reset.disabled = not session.editable or not plan.edits
        if plan is not self._plan or not session.worker.jobs:
            self._notes.show(_notes(session))
        if plan is not self._plan:
            self._plan = plan
            self._title.show(title(session))
            code, hint = python_code(session.study, plan), "Copy code that makes this analysis and its edits"
            self._copy.show(tag("button.qw-button", "Copy as Python", type="button", data_copy=code, title=hint))

    def _act(self, action: Callable[[], None]) -> None:
        with self._session.editing():
            action()

    def _restart(self) -> None:
        self._session.revise(lambda plan: plan.start, "Reset")


def _notes(session: Session) -> Markup:
    """The summary's. Where that points to `coverage()`, they say why each op is in float."""
    ops: dict[str, list[str]] = {}
    for gap in session.layout.gaps:
        ops.setdefault(gap.reason, []).append(gap.op_name)
    found = [note for note in notes(session.study, session.plan) if not note.endswith("See coverage().")]
    found += [f"{listing(names)}: {reason}." for reason, names in ops.items()]
    items = tag("ul", *(tag("li", naming_controls(note)) for note in found))
    return tag("details", tag("summary", counted(len(found), "note")), items) if found else Markup()


def title(session: Session) -> Markup:
    description, recipe = session.study.description, session.plan.recipe
    backend = f"{recipe.backend.name}, {parse_observer(recipe.observer)}"
    source = "prepared" if Origin.PREPARED in session.layout.origins else backend
    facts = [
        *([] if session.editable else ["opened without its model"]),
        *([] if description.provenance else [source]),
        counted(len(session.layout.sites), "site") + (f", {len(recipe.edits):,} edited" if recipe.edits else ""),
        counted(description.batches, "batch", "batches"),
    ]
    return join([tag("b", description.model), " ", " · ".join(facts)])


def provenance(session: Session) -> Markup:
    """Another tool's model, after the sign that marks its sites. It is too long to share the title's line."""
    if (theirs := session.study.description.provenance) is None:
        return Markup()
    return join(["◆ Given by ", tag("b", theirs.name), f" · {theirs.format} · {theirs.scheme}"])
