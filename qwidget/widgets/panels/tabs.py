"""The tab bar. Only the open tab is painted, and a tab reaches the page when it is first opened."""

from collections.abc import Mapping
from typing import Protocol

import ipywidgets

from qwidget.widgets.panels.parts import Changes, stack
from qwidget.widgets.session import Session


class Panel(Protocol):
    @property
    def widget(self) -> ipywidgets.Widget: ...

    def paint(self) -> None: ...


class Tabs:
    def __init__(self, session: Session, panels: Mapping[str, Panel]) -> None:
        self._session, self.panels = session, panels
        self._changes = Changes()
        names = list(panels)
        self._pages = {name: stack() for name in names}
        self.widget = ipywidgets.Tab(children=list(self._pages.values()), titles=names)
        self.widget.observe(lambda change: session.look(tab=names[change["new"] or 0]), "selected_index")

    def paint(self) -> None:
        name = self._session.view.tab
        if self._changes.among(name):
            self.widget.selected_index = list(self.panels).index(name)
        self.panels[name].paint()
        self._pages[name].children = [self.panels[name].widget]
