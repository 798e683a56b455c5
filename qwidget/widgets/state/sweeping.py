"""The worker's part of the sweep: which row to measure next, and getting its numbers into the cells."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from qwidget.reports.methods import TOP
from qwidget.reports.sweep import Sweep
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.layout import Site
from qwidget.widgets.controls.table import RowKey, State
from qwidget.widgets.state.cells import CAUSES, OTHER_DTYPES, RECIPE_WIDE, RankedRows
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import FILTERS
from qwidget.widgets.work.agenda import RANKED, RECIPE, Task, Urgency

_ROWS_PER_READ = 50
_COLUMNS = (*CAUSES, *OTHER_DTYPES, "cumulative", *RECIPE_WIDE)


class RowMeasurer:
    """Measures rows under the session's present plan. Once that plan is replaced, it writes nothing more."""

    def __init__(self, session: Session) -> None:
        with session.lock:
            self._session, self._edited = session, session.edited
            self.plan, self.cells, self._sweep = session.plan, session.cells, session.sweep

    def edited_rows(self) -> Iterator[object]:
        """The rows of this flip and of the quick ones before it. Many rows are estimated first instead."""
        stale = np.flatnonzero(self.cells.states["current"] == State.STALE)
        sites = dict.fromkeys([*self._edited, *(self.plan.layout.sites[row] for row in stale)])
        for site in sites if len(sites) <= TOP else ():
            yield from self.measure(site, CAUSES)

    def read_all(self) -> Iterator[object]:
        """Show what the study knows already: after an undo, that is everything."""
        rows = self._session.rows
        rows = rows[~self.cells.measured(_COLUMNS)[rows]]
        for start in range(0, len(rows), _ROWS_PER_READ):
            for row in rows[start : start + _ROWS_PER_READ]:
                self.read(self.plan.layout.sites[row], _COLUMNS)
            yield None

    def estimate(self) -> Iterator[object]:
        rows, states = self._session.rows, self.cells.states["current"]
        lacking = np.isin(states[rows], (State.EMPTY, State.STALE)) | self.cells.drafted[rows]
        sites = [self.plan.layout.sites[row] for row in rows[lacking]]
        if sites:
            with self._session.lock:
                sweep = self._session.sweep_of(sites)
            yield from sweep.estimate(on_draft=functools.partial(self._show_draft, sweep))
            yield from self.read_all()

    def _show_draft(self, sweep: Sweep, scores: Mapping[int, Score]) -> None:
        keys = {site: sweep.settings.key(site, "current") for site in sweep.sites}
        with self._session.lock:
            for site, key in keys.items() if self._is_current() else ():
                if key in scores:
                    self.cells.draft(site, scores[key])

    def top_rows(self) -> Iterator[object]:
        """The rows that are on top, on screen, or not to be trusted."""

        def urgent(ranking: RankedRows) -> list[np.ndarray]:
            ranked = ranking.rows[ranking.order]
            on_screen = np.array(self._session.on_screen, int)
            unknown = ranking.rows[ranking.sizes == -np.inf]
            return [ranked[: min(TOP, ranking.known)], ranked[self.cells.doubtful[ranked]], on_screen, unknown]

        yield from self._measure_in_turn(CAUSES, urgent)
        if self._session.view.ranking == "gain":
            yield from self._measure_in_turn(["restored"], self._worst_first)
        self._announce_ranking()

    def other_rows(self) -> Iterator[object]:
        yield from self._measure_in_turn(CAUSES, self._on_screen_first)
        yield from self._measure_in_turn(OTHER_DTYPES, self._on_screen_first)
        for variant in ("tuned_cumulative", "cumulative"):  # in execution order, each run starts from the last
            yield from self._measure_in_turn([variant], lambda ranking: [ranking.rows])
        self._announce_ranking()

    def measure(self, site: Site, variants: Sequence[str]) -> Iterator[object]:
        self.read(site, variants)
        yield from self._sweep.measure(site, variants)
        self.read(site, variants)

    def _measure_in_turn(
        self, variants: Sequence[str], queues: Callable[[RankedRows], list[np.ndarray]]
    ) -> Iterator[object]:
        """Choose afresh after each row, since its result and the user's scrolling both change what is next."""
        done = np.zeros(len(self.plan.layout.sites), bool)

        def choose() -> Site | None:
            with self._session.lock:
                if not self._is_current():
                    return None
                rows = np.concatenate(queues(self._session.ranking("current")))
            rows = rows[~(done | self.cells.measured(variants))[rows]]
            if not rows.size:
                return None
            done[rows[0]] = True
            return self.plan.layout.sites[rows[0]]

        while site := choose():
            if self._sweep.is_remote:  # each worker that comes free takes the row that is most urgent by then
                sites = itertools.chain([site], iter(choose, None))
                for row in self._sweep.measure_remotely((each, variants) for each in sites):
                    if row is not None:
                        self.read(*row)
                    yield None
            else:
                yield from self.measure(site, variants)
                yield None

    def _worst_first(self, ranking: RankedRows) -> list[np.ndarray]:
        return [ranking.rows[ranking.order]]

    def _on_screen_first(self, ranking: RankedRows) -> list[np.ndarray]:
        return [np.array(self._session.on_screen, int), *self._worst_first(ranking)]

    def read(self, site: Site, variants: Sequence[str]) -> None:
        """Show what the study knows of these cells."""
        row = self.cells.row_of[site]
        missing = [variant for variant in variants if self.cells.states[variant][row] != State.MEASURED]
        for variant in missing:  # A key may need a grid, and an observer can be slow: not under the lock.
            self._sweep.settings.key(site, variant)
        with self._session.lock:
            if self._is_current():
                self.cells.read(self._sweep, site, missing)

    def _is_current(self) -> bool:
        return self._session.plan is self.plan and self._session.cells is self.cells

    def _announce_ranking(self) -> None:
        with self._session.lock:
            self._session.agenda.notify(RANKED)


def _task(urgency: Urgency, method: Callable[[RowMeasurer], Iterator[object]], *after: str, label: str = "") -> Task:
    def steps(session: Session) -> Iterator[object]:
        yield from method(RowMeasurer(session))

    return Task(urgency, method.__name__, steps, (RECIPE, *after), label or "Measuring")


_TOP_ROWS = _task(Urgency.TOP_ROWS, RowMeasurer.top_rows, *FILTERS, "metric", "ranking")
SWEEP = (
    _task(Urgency.EDITED_ROWS, RowMeasurer.edited_rows),
    _task(Urgency.CACHED_ROWS, RowMeasurer.read_all, *FILTERS),
    _task(Urgency.ESTIMATE, RowMeasurer.estimate, *FILTERS, label="Estimating"),
    _TOP_ROWS,
    _task(Urgency.OTHER_ROWS, RowMeasurer.other_rows, *FILTERS, "ranking"),
)
"""The tasks that fill `session.cells`, for any panel that reads them."""


def bring_forward(session: Session, keys: Iterable[RowKey]) -> None:
    """These rows are on screen, so they are measured next."""
    session.on_screen = [session.cells.row_of[site] for site in session.sites_of(keys)]
    with session.lock:
        if _TOP_ROWS not in session.worker.jobs and not session.cells.measured(CAUSES)[session.on_screen].all():
            session.agenda.queue(_TOP_ROWS)
    session.worker.start()
