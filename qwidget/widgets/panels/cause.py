"""The sentence under the headline: the main cause of the error, and its fix."""

import numpy as np

from qwidget.widgets.controls.markup import Markup, button, tag
from qwidget.widgets.controls.table import State
from qwidget.widgets.session import Session


class Cause:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = Markup("qw-cause", self._act)

    def paint(self) -> None:
        self.widget.show(*self._from_sweep())

    def _from_sweep(self) -> list[str]:
        session = self._session
        ranking = session.ranking("current")
        if not ranking.known:
            return [tag("p.qw-note", "Looking for the cause…" if session.worker.jobs else "No site has been measured.")]
        place = ranking.order[0]
        site, state = session.layout.sites[ranking.rows[place]], ranking.states("current")[place]
        if ranking.sizes[place] == 0:
            return [tag("p", "None of these sites adds any error by itself.")]
        name = button("qw-link", site.name, "select", site.id)
        if state == State.FAILED:
            return [tag("p", f"The model fails when the {site.stub} of ", name, " is quantized.")]
        share = ranking.clip_shares()[place]
        verb = "quantizing" if np.isnan(share) else "clipping" if share > 0.5 else "rounding"
        opening = "By the estimate, the" if state == State.ESTIMATE else "The"
        sentence = [f"{opening} largest error comes from {verb} the {site.stub} of ", name, "."]
        if verb == "clipping":
            sentence.append(" It needs a wider range; more bits will not help.")
        parts = [tag("p.qw-stale" if state == State.STALE else "p", *sentence)]
        if verb == "rounding" and session.editable and session.plan.dtype(site).bits < 16:
            parts.append(button("qw-button.qw-primary", "Try int16", "flip", site.id))
        return parts

    def _act(self, action: str, key: list[str]) -> None:
        op, stub = key
        if action == "select":
            self._session.select([(op, stub)])
        else:
            self._session.flip([(op, stub)], "qint16")
