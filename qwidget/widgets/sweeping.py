"""The worker's part of the sweep: which row to measure next, and getting its numbers onto the sheet."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from qwidget.backends.layout import Site
from qwidget.reports.methods import TOP
from qwidget.reports.sweep import Sweep
from qwidget.widgets.controls.table import State
from qwidget.widgets.metrics import METRICS
from qwidget.widgets.sheet import CAUSES, OTHER_DTYPES, RECIPE_WIDE, Ranking

if TYPE_CHECKING:
    from qwidget.widgets.session import Session

_ROWS_PER_READ = 50
_COLUMNS = (*CAUSES, *OTHER_DTYPES, "cumulative", *RECIPE_WIDE)


class Sweeping:
    """The sweep's tasks under one plan. Once the plan is replaced, they write nothing more."""

    def __init__(self, session: "Session", edited: Sequence[Site]) -> None:
        self._session, self._edited = session, edited
        self.plan, self.sheet = session.plan, session.sheet
        self._sweep = self._sweep_of(None)

    def edited_rows(self) -> Iterator[object]:
        """The rows of this flip and of the quick ones before it. Many rows are estimated first instead."""
        stale = np.flatnonzero(self.sheet.states["current"] == State.STALE)
        sites = dict.fromkeys([*self._edited, *(self.plan.layout.sites[row] for row in stale)])
        for site in sites if len(sites) <= TOP else ():
            yield from self.measure(site, CAUSES)

    def read_all(self) -> Iterator[object]:
        """Show what the study knows already: after an undo, that is everything."""
        rows = self._session.rows
        rows = rows[~self.sheet.measured(_COLUMNS)[rows]]
        for start in range(0, len(rows), _ROWS_PER_READ):
            for row in rows[start : start + _ROWS_PER_READ]:
                self._read(self.plan.layout.sites[row], _COLUMNS)
            yield None

    def estimate(self) -> Iterator[object]:
        rows, states = self._session.rows, self.sheet.states["current"]
        sites = [self.plan.layout.sites[row] for row in rows[np.isin(states[rows], (State.EMPTY, State.STALE))]]
        if sites:
            yield from self._sweep_of(sites).estimate()
            yield from self.read_all()

    def top_rows(self) -> Iterator[object]:
        """The rows that are on top, on screen, or not to be trusted."""

        def urgent(ranking: Ranking) -> list[np.ndarray]:
            ranked = ranking.rows[ranking.order]
            on_screen = np.array(self._session.on_screen, int)
            unknown = ranking.rows[ranking.sizes == -np.inf]
            return [ranked[: min(TOP, ranking.known)], ranked[self.sheet.doubtful[ranked]], on_screen, unknown]

        yield from self._measure_in_turn(CAUSES, urgent)
        if self._session.view.ranking == "gain":
            yield from self._measure_in_turn(["restored"], self._worst_first)

    def other_rows(self) -> Iterator[object]:
        yield from self._measure_in_turn(CAUSES, self._on_screen_first)
        yield from self._measure_in_turn(OTHER_DTYPES, self._on_screen_first)
        for variant in ("tuned_cumulative", "cumulative"):  # in execution order, each run starts from the last
            yield from self._measure_in_turn([variant], lambda ranking: [ranking.rows])

    def measure(self, site: Site, variants: Sequence[str]) -> Iterator[object]:
        self._read(site, variants)
        yield from self._sweep.measure(site, variants)
        self._read(site, variants)

    def _measure_in_turn(
        self, variants: Sequence[str], queues: Callable[[Ranking], list[np.ndarray]]
    ) -> Iterator[object]:
        """Choose afresh after each row, since its result and the user's scrolling both change what is next."""
        done = np.zeros(len(self.plan.layout.sites), bool)

        def choose() -> Site | None:
            with self._session.lock:
                if not self._is_current():
                    return None
                rows = np.concatenate(queues(self._session.ranking("current")))
            rows = rows[~(done | self.sheet.measured(variants))[rows]]
            if not rows.size:
                return None
            done[rows[0]] = True
            return self.plan.layout.sites[rows[0]]

        while site := choose():
            if self._sweep.is_remote:  # each worker that comes free takes the row that is most urgent by then
                sites = itertools.chain([site], iter(choose, None))
                for row in self._sweep.measure_remotely((each, variants) for each in sites):
                    if row is not None:
                        self._read(*row)
                    yield None
            else:
                yield from self.measure(site, variants)
                yield None

    def _worst_first(self, ranking: Ranking) -> list[np.ndarray]:
        return [ranking.rows[ranking.order]]

    def _on_screen_first(self, ranking: Ranking) -> list[np.ndarray]:
        return [np.array(self._session.on_screen, int), *self._worst_first(ranking)]

    def _read(self, site: Site, variants: Sequence[str]) -> None:
        row = self.sheet.row_of[site]
        missing = [variant for variant in variants if self.sheet.states[variant][row] != State.MEASURED]
        for variant in missing:  # A key may need a grid, and an observer can be slow: not under the lock.
            self._sweep.settings.key(site, variant)
        with self._session.lock:
            if self._is_current():
                self.sheet.read(self._sweep, site, missing)

    def _is_current(self) -> bool:
        return self._session.plan is self.plan and self._session.sheet is self.sheet

    def _sweep_of(self, sites: Sequence[Site] | None) -> Sweep:
        variants = (*CAUSES, *OTHER_DTYPES)
        study, outputs = self._session.study, self.sheet.outputs
        return Sweep(study, self.plan, sites, outputs, variants=variants, metrics=list(METRICS))
