"""The sweep's cells as arrays that are updated a row at a time, so that painting never waits for the study."""

from collections.abc import Container, Iterable, Sequence

import numpy as np

from qwidget.reports.sweep import Sweep
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.layout import Layout, Site
from qwidget.widgets.controls.table import State
from qwidget.widgets.text.metrics import MetricStyle

CAUSES = ("current", "clip", "round")
OTHER_DTYPES = ("qint8", "qint16", "fp16")
RECIPE_WIDE = ("tuned_cumulative", "restored")
VARIANTS = (*CAUSES, *OTHER_DTYPES, "cumulative", *RECIPE_WIDE)


class SweepCells:
    """`values[variant][site, metric, output]` and `states[variant][site]`.

    `gain` is `restored` less the whole model's error, signed so that more is better. It is kept, not worked out
    when shown, because an old `restored` must not meet a new whole.
    """

    def __init__(
        self, layout: Layout, outputs: Sequence[str], styles: Iterable[MetricStyle], broken: Container[str] = ()
    ) -> None:
        """`broken` has the outputs that are not finite in the float model."""
        self.outputs, self.styles = list(outputs), list(styles)
        self.is_broken = np.array([name in broken for name in outputs], bool)
        self._metrics = [style.metric for style in self.styles]
        self._signs = np.array([[1.0 if style.higher_is_better else -1.0] for style in self.styles])
        self.row_of = {site: row for row, site in enumerate(layout.sites)}
        shape = len(layout.sites), len(self.styles), len(outputs)
        self.values = {variant: np.full(shape, np.nan) for variant in (*VARIANTS, "gain")}
        self.states = {variant: np.full(shape[0], State.EMPTY, np.uint8) for variant in VARIANTS}
        self.states["gain"] = self.states["restored"]
        self.doubtful = np.zeros(shape[0], bool)
        self.drafted = np.zeros(shape[0], bool)  # `current` is a rough estimate, whose job may have been dropped
        self._positions = layout.output_positions(outputs)

    def outdate(self, edited: Iterable[Site]) -> None:
        """Mark what an edit of these sites may have changed."""
        rows = [self.row_of[site] for site in edited]
        for variant in VARIANTS:
            if variant != "cumulative":
                states, where = self.states[variant], slice(None) if variant in RECIPE_WIDE else rows
                states[where] = np.where(states[where] == State.EMPTY, State.EMPTY, State.STALE)

    def read(self, sweep: Sweep, site: Site, variants: Iterable[str]) -> None:
        """Take from the study whatever it knows of these cells under the sweep's plan."""
        row, study = self.row_of[site], sweep.study
        for variant in variants:
            states = self.states[variant]
            if states[row] == State.MEASURED:
                continue
            key = sweep.settings.key(site, variant)
            if score := study.known(key, self._metrics, caches=sweep.reads_caches):
                state = State.MEASURED
            elif sweep.is_estimated(site, variant):
                score, state = study.estimates[key], State.ESTIMATE
            else:
                continue
            if variant == "restored":
                if (whole := study.known(sweep.plan.setting.key, self._metrics)) is None:
                    continue
                after, before = self._numbers(score), self._numbers(whole)
                with np.errstate(invalid="ignore"):
                    self.values["gain"][row] = np.where(after == before, 0, self._signs * (after - before))
            if variant == "current":
                self.doubtful[row], self.drafted[row] = sweep.is_doubtful(site), False
            self.values[variant][row], states[row] = self._numbers(score), state

    def draft(self, site: Site, score: Score) -> None:
        """Show a rough estimate until `read` finds something better."""
        row = self.row_of[site]
        if self.states["current"][row] != State.MEASURED:
            self.values["current"][row], self.states["current"][row] = self._numbers(score), State.ESTIMATE
            self.drafted[row] = True

    def measured(self, variants: Iterable[str]) -> np.ndarray:
        """For each site, whether all these cells are measured and up to date."""
        return np.all([self.states[variant] == State.MEASURED for variant in variants], axis=0)

    def _numbers(self, score: Score) -> np.ndarray:
        rows = [score.metrics.index(metric) for metric in self._metrics]
        return score.values[rows, :, 0][:, self._positions]


class RankedRows:
    """Some rows of the cells in one metric. Each row is read at the output where its `by` column is worst."""

    def __init__(
        self, cells: SweepCells, rows: np.ndarray, outputs: Sequence[str], style: MetricStyle, by: str
    ) -> None:
        self.rows, self.style = rows, style
        self._cells, self._metric = cells, cells.styles.index(style)
        places = np.array([cells.outputs.index(name) for name in outputs])
        values = cells.values[by][rows, self._metric][:, places]
        sizes = values if by == "gain" else style.error_size(values)
        # A measured NaN means that quantizing the site breaks the model, which is as bad as it gets.
        fails = (cells.states[by][rows] == State.MEASURED)[:, None] & (by != "gain") & ~cells.is_broken[places]
        sizes = np.where(np.isnan(sizes), np.where(fails, np.inf, -np.inf), sizes)
        # An output that the site does not feed shows no error and no gain. It must not win a tie.
        errors = (style.error_size(cells.values[each][rows, self._metric][:, places]) for each in ("current", "qint8"))
        unfed = np.all([error == 0 for error in errors], axis=0)
        chosen = np.where(unfed, -np.inf, sizes).argmax(axis=1)
        self._places = places[chosen]
        self.sizes = sizes[np.arange(len(rows)), chosen]
        self.order = np.argsort(-self.sizes, kind="stable")
        """Positions in `rows`, worst first."""
        known = self.sizes[self.sizes > -np.inf]
        self.known = len(known) if known.any() or len(known) == len(rows) else 0
        """How many rows are ranked. Float sites are known at once, and make no ranking by themselves."""

    @property
    def outputs(self) -> list[str]:
        return [self._cells.outputs[place] for place in self._places]

    def values(self, variant: str) -> np.ndarray:
        return self._cells.values[variant][self.rows, self._metric, self._places]

    def states(self, variant: str) -> np.ndarray:
        states = self._cells.states[variant][self.rows]
        lacks_number = np.isnan(self.values(variant))
        states = np.where((states == State.MEASURED) & lacks_number, State.FAILED, states)
        return np.where(self._cells.is_broken[self._places] & lacks_number, State.UNDEFINED, states)

    def text_of(self, value: float, *, unit: bool = True) -> str:
        """A number that was measured at the first row's output."""
        if np.isnan(value):
            return "NaN" if self._cells.is_broken[self._places[0]] else "fails"
        return self.style.text(value) if unit else self.style.digits(value)

    def clip_shares(self) -> np.ndarray:
        """Clipping's part of the error energy of clipping and rounding; NaN until both are known.

        They split the row's error only if all three numbers are from one recipe.
        """
        clip, rounding = (self.style.energy(self.values(part)) for part in ("clip", "round"))
        stale = np.array([self.states(variant) == State.STALE for variant in CAUSES])
        with np.errstate(invalid="ignore"):
            return np.where(stale.any(axis=0) == stale.all(axis=0), clip / (clip + rounding), np.nan)

    def gains_db(self, dtype: str) -> np.ndarray:
        """By how much each site's own error would fall at `dtype`; NaN unless that is known for this recipe."""
        now, then = (self.style.energy(self.values(variant)) for variant in ("current", dtype))
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(self.states(dtype) == State.STALE, np.nan, 10 * np.log10(now / then))
