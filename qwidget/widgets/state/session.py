"""The state that the panels of one dashboard share, and the one way in which it changes."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from qwidget.errors import QwidgetError
from qwidget.jobs import finish
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.edit import Edit, describe_edits
from qwidget.recipes.history import History
from qwidget.recipes.partners import with_partners
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import has_prefix, select_ops, select_outputs, select_sites
from qwidget.reports.detail import evaluation_statistics
from qwidget.reports.sweep import Sweep
from qwidget.sites.layout import Site, SiteId
from qwidget.study.study import Study
from qwidget.widgets.controls.table import RowKey
from qwidget.widgets.state.cells import CAUSES, OTHER_DTYPES, RankedRows, SweepCells
from qwidget.widgets.state.flips import flip_edit
from qwidget.widgets.state.results import Results
from qwidget.widgets.state.view import FILTERS, View
from qwidget.widgets.text.metrics import KL, MetricStyle, metrics_for
from qwidget.widgets.work.agenda import RANKED, RECIPE, Agenda, Task
from qwidget.widgets.work.pace import Pace
from qwidget.widgets.work.worker import Worker


class Session:
    """Clicks, Python and the worker all come here, from any thread.

    A change takes `lock`, paints from what is known, and queues what is not. The model never runs under the lock.
    """

    def __init__(self, study: Study, history: History, view: View, *, background: bool) -> None:
        self.study, self.history, self.layout = study, history, study.layout
        self.editable = study.has_model
        self.lock = threading.RLock()
        for entry in history.entries:
            self.fit_transforms(entry.plan)
        self.view, self.plan = view, history.plan
        self._chosen_metric = view.metric  # the view's, unless the outputs in view have none of it
        self.previous: Plan | None = None  # before the last edit or undo that this dashboard saw
        self.results = Results()
        self.filter_error = ""
        self._held: Site | None = None
        self.failure: tuple[str, Exception] | None = None
        self.on_screen: list[int] = []
        self.edited: list[Site] = []  # by the last change of recipe
        self._sweep: Sweep | None = None
        self.painters: list[Callable[[], None]] = []
        self.on_view: Callable[[], None] = lambda: None  # outside the lock, since it runs the user's observers
        self.metrics = metrics_for(study.objective.name)
        self.cells = self._new_cells(study.objective_outputs)
        self._apply_filters()
        self._pace = Pace()
        self._background = background
        self.worker = Worker[Task](self._stepped, self._job_failed, background=background, on_delay=self.paint)
        self.agenda = Agenda(self, study, self.worker, view.tab)
        history.listen(self._recipe_changed)

    @property
    def style(self) -> MetricStyle:
        return self.metrics[self.view.metric]

    @property
    def sweep(self) -> Sweep:
        """The sweep of every site under the current plan. Read it under the lock."""
        if self._sweep is None:
            self._sweep = self.sweep_of(None)
        return self._sweep

    def sweep_of(self, sites: Sequence[Site] | None) -> Sweep:
        variants = (*CAUSES, *OTHER_DTYPES)
        return Sweep(self.study, self.plan, sites, self.cells.outputs, variants=variants, metrics=list(self.metrics))

    def ranking(self, by: str | None = None, rows: Sequence[int] | None = None) -> RankedRows:
        """The filtered sites, or the given rows, ranked as the view asks."""
        chosen = self.rows if rows is None else np.array(rows, int)
        return RankedRows(self.cells, chosen, self.outputs, self.style, by or self.view.ranking)

    def sites_of(self, keys: Iterable[RowKey]) -> list[Site]:
        return [site for key in keys if (site := self.layout.by_id.get(SiteId(*key)))]

    @property
    def selection(self) -> list[RowKey]:
        """The selected sites, and ops without one, that pass the filters. No panel shows or edits the others."""
        return [key for key in self.view.selected if self.is_shown(key)]

    def is_shown(self, key: RowKey) -> bool:
        site = self.layout.by_id.get(SiteId(*key))
        return site in self._shown_sites if site else key[0] in self.ops

    @property
    def inspected(self) -> Site | None:
        """The first selected site or, if nothing is selected, the worst."""
        if selection := self.selection:
            return next(iter(self.sites_of(selection)), None)
        if self._held in self._shown_sites:
            return self._held
        ranking = self.ranking()
        if not ranking.known:
            ranking = self.ranking("current")
        return self.layout.sites[ranking.rows[ranking.order[0]]] if ranking.known else None

    def hold_inspected(self, hold: bool) -> None:
        """While the pointer is over the inspector, a new worst site does not take the place of the one aimed at."""
        with self.lock:
            before = self.inspected
            self._held = before if hold and not self.selection else None
            if self.inspected is not before:
                self.agenda.notify(RANKED)
                self.paint()
        self.worker.start()

    def statistics(self, site: Site) -> Statistics | None:
        """An activation's values on the evaluation data, once they are gathered."""
        return evaluation_statistics(self.study, self.plan, site)

    @property
    def missing_text(self) -> str:
        """Stands for a number that is not known."""
        return "…" if self.worker.jobs else "not measured" if self.editable else "not saved"

    def look(self, **changes: Any) -> None:
        """Change fields of the view."""
        with self.lock:
            before, self.view = self.view, dataclasses.replace(self.view, **changes)
            changed = {name for name in changes if getattr(before, name) != getattr(self.view, name)}
            if "metric" in changed:
                self._chosen_metric = self.view.metric
            if changed & {*FILTERS, "metric"}:
                self._apply_filters()
            if self.view.metric != before.metric:
                changed.add("metric")
            if "tab" in changed:
                self.agenda.open_tab(self.view.tab)
            self.agenda.notify(*changed)
            self.paint()
        self.worker.start()
        self.on_view()

    def select(self, keys: Iterable[RowKey]) -> None:
        self.look(selected=tuple((op, stub) for op, stub in keys))

    def reveal(self, keys: Sequence[RowKey], **changes: Any) -> None:
        """Select the keys, and lift the filters if they hide one."""
        lifted = {} if all(map(self.is_shown, keys)) else {"prefixes": (), "types": ()}
        self.look(selected=tuple((op, stub) for op, stub in keys), **lifted, **changes)

    def flip(self, keys: Iterable[RowKey], dtype: str) -> None:
        """Set the dtype of the sites as one edit."""
        with self.editing():
            self.edit([flip_edit(self.history.plan, site, dtype) for site in self.sites_of(keys)])

    def edit(self, edits: Sequence[Edit]) -> None:
        """A click also moves the sites that the server runs as one with those it names."""
        if edits := with_partners(self.history.plan, edits):
            self.revise(lambda plan: plan.with_edits(edits), describe_edits(edits))

    def revise(self, change: Callable[[Plan], Plan], label: str) -> None:
        if not self.editable:
            raise QwidgetError("This analysis has no model. Use qwidget.load(path, model, data) to edit it.")
        self.history.edit(change, label)

    @contextmanager
    def editing(self, refusal: str = "The edit was refused") -> Iterator[None]:
        """For a click that changes the recipe. Its error shows in the dashboard, since no cell would show it."""
        try:
            yield
        except Exception as error:
            self.fail(refusal, error)
        else:
            self.paint()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            yield
            self.paint()
        self.worker.start()

    def fit_transforms(self, plan: Plan) -> None:
        """A paint reads the plan's quantizers under the lock, so what they need of the model is fitted before."""
        with suppress(QwidgetError):  # the task that needs it shows why
            finish(self.study.fit_transforms(plan), "Fitting")

    def request(self, task: Task) -> None:
        """Start a task that a click asks for."""
        with self.changing():
            self.agenda.queue(task)

    def run(self) -> None:
        """Measure whatever is not known yet."""
        with self.changing():
            self.failure = None
            self.agenda.run()

    def set_shown(self, shown: bool) -> None:
        with self.changing():
            self.agenda.set_shown(shown)

    def fail(self, what: str, error: Exception) -> None:
        self.failure = what, error
        self.paint()

    def paint(self) -> None:
        with self.lock, self._pace.painting():
            for painter in self.painters:
                try:
                    painter()
                except Exception as error:
                    self.failure = "The dashboard could not be drawn", error

    def close(self) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        self.painters = []
        self.agenda.closed = True
        self.worker.cancel()

    def _new_cells(self, outputs: Sequence[str]) -> SweepCells:
        return SweepCells(self.layout, list(dict.fromkeys(outputs)), self.metrics.values(), self.study.broken_outputs)

    def _apply_filters(self) -> None:
        view, layout = self.view, self.layout
        self.outputs = select_outputs(layout, view.output_names, self.study.objective_outputs)
        if self._chosen_metric == KL.name:
            logits = {each.name for each in layout.outputs if each.is_logits}
            has_kl = all(name in self.study.objective_outputs or name in logits for name in self.outputs)
            self.view = dataclasses.replace(view, metric=KL.name if has_kl else "SQNR")
        if not set(self.outputs) <= set(self.cells.outputs):
            self.cells = self._new_cells([*self.study.objective_outputs, *self.outputs])
            self._sweep = None
        try:
            sites, self.filter_error = select_sites(layout, view.prefixes, view.types), ""
        except QwidgetError as error:  # a typed prefix that matches no op
            sites, self.filter_error = [], str(error)
        self._shown_sites = set(sites)
        self.rows = np.array([self.cells.row_of[site] for site in sites], int)
        typed = select_ops(layout, types=view.types)
        self.ops = {op.name for op in typed if has_prefix(op, view.prefixes or "")} | {site.op.name for site in sites}
        if self.filter_error:
            self.ops = set()

    def _recipe_changed(self) -> None:
        self.fit_transforms(self.history.plan)
        with self.lock:
            before, self.plan = self.plan, self.history.plan
            if self.plan is not before:
                self.previous = before
            self._sweep = None
            self.edited = self.plan.requantized_sites(before)
            self.cells.outdate(self.edited)
            if not self.editable:  # nothing would replace a stale number
                self.results, self.cells = Results(), self._new_cells(self.cells.outputs)
            self.failure = None
            self.agenda.notify(RECIPE)
            if self._pace.is_due(news=True) or not self.worker.jobs:
                self.paint()
        self.worker.start()

    def _stepped(self, finished: bool) -> None:
        if not self.worker.jobs:
            if self._background:
                self._pace.wait_for_turn()
            self.paint()
        elif self._pace.is_due(news=finished):
            self.paint()

    def _job_failed(self, task: Task, error: Exception) -> None:
        self.fail(f"{task.label} failed", error)
