"""The worst sites as bars, each split into clipping and rounding. A whole line is the button that selects its site."""

import numpy as np
from markupsafe import Markup

from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import State
from qwidget.widgets.panels.parts import TitledChart, at_outputs
from qwidget.widgets.state.cells import RankedRows
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import button, join, tag

SLOTS = 8


class WorstSites:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._bars = MarkupView("qw-worst", lambda key: session.select([key]))
        self._frame = TitledChart(self._bars)
        self.widget = self._frame.widget

    def paint(self, ranking: RankedRows) -> None:
        session, style, by = self._session, ranking.style, self._session.view.ranking
        places = ranking.order[: min(SLOTS, ranking.known)]
        values, states, shares = ranking.values(by), ranking.states(by), ranking.clip_shares()
        selected, lines = set(session.selection), []
        for place, length in zip(places, bar_lengths(ranking.sizes[places]), strict=True):
            site, state = session.layout.sites[ranking.rows[place]], states[place]
            text = style.text(values[place], signed=by == "gain")
            text = {State.ESTIMATE: f"≈{text}", State.FAILED: "fails"}.get(state, text)
            name = tag("span.qw-name", tag("bdi", f"{site.name} · {site.stub}"))
            lines.append(
                button(
                    "qw-worst-line" if state in (State.MEASURED, State.FAILED) else "qw-worst-line.qw-unsure",
                    join([name, tag("span.qw-worst-bar", _bar(length, shares[place]), text)]),
                    site.id,
                    title=site.name,
                    aria_current="true" if site.id in selected else None,
                )
            )
        self._bars.show(*lines)
        title = f"Worst sites{at_outputs(session)}, each alone"
        if by == "gain":
            title = f"Gain{at_outputs(session)} from fixing one site"
            if noise := session.results.noise.get(session.plan):
                bound = max(noise[style.name][at] for at in session.layout.output_positions(session.outputs))
                title += f" (noise ±{style.text(bound)})"
        self._frame.name(title, clip="clipping", round="rounding")


def bar_lengths(sizes: np.ndarray) -> np.ndarray:
    """From 0 to 1. An infinite error is as long as the longest finite one, so that it does not flatten the rest."""
    return np.clip(sizes / (sizes[np.isfinite(sizes)].max(initial=0) or 1.0), 0, 1)


def _bar(length: float, clip_share: float) -> Markup:
    parts = {"error": 1.0} if np.isnan(clip_share) else {"clip": clip_share, "round": 1 - clip_share}
    spans = (tag(f"span.qw-bar.qw-tone-{tone}", style=f"width: {share:.0%}") for tone, share in parts.items())
    return tag("span", *spans, style=f"--qw-length: {length:.3f}")
