"""The dashboard: it puts the panels together, and is their face towards Python."""

import sys
import threading
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display

from qwidget.errors import QwidgetError, unknown
from qwidget.widgets import lifetime
from qwidget.widgets.controls.presence import Presence
from qwidget.widgets.panels.advice import AdviceTab
from qwidget.widgets.panels.cause import Cause
from qwidget.widgets.panels.deploy import DeployTab
from qwidget.widgets.panels.filters import Filters
from qwidget.widgets.panels.grade import Grade
from qwidget.widgets.panels.graph import GraphTab
from qwidget.widgets.panels.header import Header
from qwidget.widgets.panels.headline import Headline
from qwidget.widgets.panels.history import HistoryTab
from qwidget.widgets.panels.layers import LayersTab
from qwidget.widgets.panels.parts import line
from qwidget.widgets.panels.repair import Repair
from qwidget.widgets.panels.samples.tab import SamplesTab
from qwidget.widgets.panels.sensitivity import SensitivityTab
from qwidget.widgets.panels.snapshot import Snapshot
from qwidget.widgets.panels.status import Status
from qwidget.widgets.panels.tabs import Panel, Tab, Tabs
from qwidget.widgets.panels.tune import TuneTab
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import PARSERS, View
from qwidget.widgets.text.words import Words

if TYPE_CHECKING:
    from qwidget.analysis import Analysis

TABS: tuple[Callable[[Session], Tab], ...] = (
    SensitivityTab,
    SamplesTab,
    GraphTab,
    LayersTab,
    AdviceTab,
    TuneTab,
    DeployTab,
    HistoryTab,
)


class _Setting(traitlets.TraitType):
    """A trait that takes whatever its parser does. `traitlets.Any` would let None by unparsed."""

    def validate(self, obj: "Dashboard", value: Any) -> Any:
        if self.name == "prefixes" and obj._mirroring == threading.get_ident():  # typed, and may match nothing
            return value
        return _as_trait(PARSERS[str(self.name)](obj._session.study, value))


class Dashboard(ipywidgets.VBox):
    """The interactive view of an analysis. It starts its work at once, shown or not, and results stream in.

    Clicks edit `analysis.recipe`, and edits made in Python show here. The traits below are shared with the
    page: set them, read them or `observe` them.

    Args:
        background: False does the work in the calling thread: in a notebook, once the dashboard is shown or
            waited for. That is the default on Colab.
        tokenizer, class_names: Words for the Samples tab, as in `Analysis.widget`.
        filters: First values for the traits.

    Attributes:
        prefixes, types, output_names: The filters, as lists. Each also takes one value. With no output
            names, the model's main outputs are shown.
        metric: `"SQNR"`, `"L1"`, `"COSINE"`, `"ATOL"`, `"MSE"`, `"NSR"` or, if it is the objective, `"KL"`.
        selected: A list of `(op_name, fake_stub_type)`. It also takes op names, for all their sites.

    >>> dashboard = analysis.widget(prefixes="layer1.")
    >>> dashboard.selected = "layer1.0.conv1"
    >>> dashboard.wait()
    """

    prefixes = _Setting()
    types = _Setting()
    output_names = _Setting()
    metric = _Setting()
    selected = _Setting()

    def __init__(
        self,
        analysis: "Analysis",
        *,
        background: bool | None = None,
        tokenizer: Any = None,
        class_names: Any = None,
        **filters: Any,
    ) -> None:
        study = analysis._study
        for name in filters.keys() - PARSERS.keys():
            raise unknown("dashboard option", name, [*PARSERS, "background", "tokenizer", "class_names"])
        filters.setdefault("metric", study.objective.name)
        words = Words(tokenizer, class_names)
        first = View(words=words, **{name: PARSERS[name](study, value) for name, value in filters.items()})
        if background is None:
            background = "google.colab" not in sys.modules  # Colab shows no updates from threads.
        self._analysis = analysis
        self._session = session = Session(study, analysis._history, first, background=background)
        self._mirrored: View | None = None
        self._mirroring: int | None = None  # a thread
        self._outputs = lifetime.Outputs(self, session.set_shown)
        self._restore_at_start = lifetime.last_restore()
        snapshot_class = f"qw-snapshot-{uuid.uuid4().hex}"
        self._snapshot = Snapshot(session, snapshot_class)
        # First of all the widgets, so that its script loads before the page is busy with the others.
        on_views = lifetime.weakly(self._views_counted)
        presence = Presence(snapshot_class, on_views, session.hold_inspected, lambda: session.select([]))

        header, grade, headline, cause = Header(session), Grade(session), Headline(session), Cause(session)
        repair, controls, status = Repair(session), Filters(session), Status(session)
        tabs = Tabs(session, [make(session) for make in TABS])
        self._pages = [page.widget for page in tabs.panels.values()]
        children = [
            presence,
            header.widget,
            line(grade.widget, headline.widget, css_class="qw-figures"),
            line(cause.widget, repair.button, css_class="qw-answer"),
            repair.report,
            status.notice,
            controls.widget,
            status.widget,
            tabs.widget,
        ]
        presence.draw(lifetime.parts_of([children, self._pages]))
        super().__init__(children, _dom_classes=["qw-dashboard"])
        lifetime.register_weakly(self)
        # The table comes first, since a click waits for it, and the status last, to show any panel's failure.
        panels: list[Panel] = [tabs, grade, headline, cause, repair, header, controls, self._snapshot, status]
        session.painters = [panel.paint for panel in panels]
        session.agenda.add(task for panel in panels for task in panel.needs)
        session.on_view = lifetime.weakly(self._mirror)
        self._mirror()
        if background or lifetime.notebook_shell() is None:
            session.run()
        else:  # Work in this thread would keep the dashboard from appearing until it is done.
            session.set_shown(False)

    def wait(self, timeout: float | None = None) -> None:
        """Return when the work is done, or has been stopped. A failure in it is shown in the dashboard.

        Raises `QwidgetError` if `timeout` seconds pass first; the work goes on.

        >>> analysis.widget().wait()
        """
        self._session.set_shown(True)
        if not self._session.worker.wait(timeout):
            raise QwidgetError(f"The dashboard is still at work after {timeout} s. Wait longer, or filter it.")

    def close(self) -> None:
        """Stop the work and remove every view. It also happens once no variable and no output refers to this.

        >>> dashboard.close()
        """
        if self.comm is not None:
            self._session.close()
            self._outputs.release()
            super().close()
            lifetime.close_all([self.layout, self.children, self._pages])

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """ipywidgets 7 keeps a dashboard until Python has emptied its modules, and by then nothing needs closing."""
        if not is_finalizing():
            self.close()

    @traitlets.observe(*PARSERS)
    def _trait_changed(self, change: Any) -> None:
        name, value = change["name"], change["new"]
        if value != _as_trait(getattr(self._session.view, name)):
            self._session.look(**{name: tuple(value) if isinstance(value, list) else value})

    def _views_counted(self, views: int) -> None:
        """A page drops the updates that come while it restores its widgets, so its views need everything again."""
        self._outputs.count_views(views)
        if views and lifetime.last_restore() is not self._restore_at_start:
            with self._session.lock:
                for widget in lifetime.parts_of([self.children, self._pages]):
                    if not isinstance(widget, anywidget.AnyWidget):  # its own traits never change
                        widget.send_state()

    def _mirror(self) -> None:
        """Copy to the traits what has changed in the view."""
        now, before = self._session.view, self._mirrored
        self._mirrored = now
        self._mirroring = threading.get_ident()
        try:
            for name in PARSERS:
                if before is None or getattr(now, name) != getattr(before, name):
                    setattr(self, name, _as_trait(getattr(now, name)))
        finally:
            self._mirroring = None

    def __repr__(self) -> str:
        return f"<Dashboard of {self._session.study.description.model}>"

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        return self._view_bundle() | self._snapshot.bundle()

    def _view_bundle(self) -> dict[str, Any]:
        """Written out, since ipywidgets 7 has no method that returns it."""
        return {"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": self.get_view_spec()}

    def _ipython_display_(self) -> None:
        if self.comm is None or lifetime.notebook_shell() is None:
            print(self._analysis if self.comm else self)
            return
        display(self._view_bundle(), raw=True)
        self._snapshot.display()
        self._outputs.displayed()


def _as_trait(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
