"""The tab bar. Only the open tab is painted, and a tab reaches the page when it is first opened."""

from collections.abc import Sequence
from typing import Protocol

import ipywidgets

from qwidget.widgets.panels.parts import Changes, stack
from qwidget.widgets.state.session import Session
from qwidget.widgets.work.agenda import Task


class Panel(Protocol):
    @property
    def needs(self) -> Sequence[Task]:
        """The tasks whose results it paints."""

    def paint(self) -> None:
        """Show what the session knows. This runs under the session's lock, so it must not run the model."""


class Tab(Panel, Protocol):
    @property
    def title(self) -> str: ...

    @property
    def widget(self) -> ipywidgets.Widget: ...


class Tabs:
    def __init__(self, session: Session, tabs: Sequence[Tab]) -> None:
        self._session, self.panels = session, {tab.title: tab for tab in tabs}
        self.needs = [task for tab in tabs for task in tab.needs]
        self._changes = Changes()
        names = list(self.panels)
        self._pages = {name: stack() for name in names}
        self.widget = ipywidgets.Tab(children=list(self._pages.values()))
        for index, name in enumerate(names):  # ipywidgets 7 has no `titles`
            self.widget.set_title(index, name)
        self.widget.observe(lambda change: session.look(tab=names[change["new"] or 0]), "selected_index")

    def paint(self) -> None:
        name = self._session.view.tab
        if self._changes.among(name):
            self.widget.selected_index = list(self.panels).index(name)
        self.panels[name].paint()
        self._pages[name].children = [self.panels[name].widget]
