"""A prepared model as the source of an analysis's sites."""

from collections.abc import Container

from qwidget.sites.backend import PREPARED
from qwidget.sites.given.prepared.adaptation import adapt
from qwidget.sites.given.prepared.preparation import Preparation
from qwidget.sites.given.source import Source
from qwidget.sites.layout import Layout
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Port


class Prepared(Source):
    backend = PREPARED

    def __init__(self, preparation: Preparation, *, overrules: bool) -> None:
        """`overrules` says that the user chose a backend or an observer, which have no effect here."""
        self._preparation, self._overrules = preparation, overrules

    @property
    def calibrates_as(self) -> None:
        return None

    def layout(self, graph: Graph, calibrated: Container[Port]) -> tuple[Layout, list[str]]:
        layout, notes = adapt(graph, self._preparation, calibrated)
        if self._overrules:
            notes.append("The model brings its own sites and scales, so backend= and observer= do not set them.")
        return layout, notes
