"""The sentence under the headline: the main cause of the error, and its fix."""

from typing import Any

import numpy as np

from qwidget.backends.layout import Site
from qwidget.cures.advice import Finding
from qwidget.recipes.recipe import Edit
from qwidget.widgets.cells import Ranking
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import State
from qwidget.widgets.markup import button, tag
from qwidget.widgets.panels.advice import ADVICE, Findings
from qwidget.widgets.session import Session
from qwidget.widgets.sweeping import SWEEP

_MAIN_GAIN_DB = 3.0  # a fix that halves the error energy has found the main cause, wherever its site ranks
_PHRASES = {
    "mixed_range_concat": "a concat of very different ranges",
    "mask_constant": "a huge mask constant",
    "channel_spread": "channels of very different sizes",
    "calibration_mismatch": "calibration data that is unlike the real data",
    "one_signed_input": "a one-signed input on a symmetric grid",
    "output_precision": "too coarse a grid",
    "non_finite": "NaN or infinity",
}


class Cause:
    """The sweep gives a first answer. Advice, which takes longer, replaces it with a fix that was measured."""

    needs = (*SWEEP, ADVICE)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._findings = Findings(session)
        self.widget = MarkupView("qw-cause", self._act)

    def paint(self) -> None:
        session = self._session
        ranking = session.ranking("current")
        worst = session.layout.sites[ranking.rows[ranking.order[0]]] if ranking.known else None
        if finding := self._main_finding(worst):
            self.widget.show(*self._from_advice(finding))
        elif worst:
            self.widget.show(*self._from_sweep(worst, ranking))
        elif session.worker.jobs:
            self.widget.show(tag("p.qw-note", "Looking for the cause…"))
        else:
            self.widget.show(tag("p.qw-note", "No site has been measured." if len(session.rows) else "No sites."))

    def _main_finding(self, worst: Site | None) -> Finding | None:
        for finding in self._findings.in_view() if self._findings.are_current else ():
            is_worst = worst is not None and worst.id == (finding.op_name, finding.fake_stub_type)
            if finding.cause == "non_finite" or finding.gain_db >= _MAIN_GAIN_DB or (is_worst and finding.gain_db >= 0):
                return finding
        return None

    def _from_advice(self, finding: Finding) -> list[str]:
        cause = _PHRASES.get(finding.cause, finding.cause.replace("_", " "))
        link = self._findings.link(finding.op_name, finding.fake_stub_type)
        before, named, after = finding.fix.partition(f" of {finding.op_name} ")
        rest = [f". {before} of ", link, f" {after}"] if named else [" at ", link, f". {finding.fix}"]
        words = ["The main cause is ", tag("b", cause), *rest]
        sentence = tag("p", *words, title=f"{finding.message} {finding.fix}")
        return [sentence, self._findings.apply(finding, "Apply fix")]

    def _from_sweep(self, site: Site, ranking: Ranking) -> list[str]:
        place, link = ranking.order[0], self._findings.link(*site.id)
        state, share = ranking.states("current")[place], ranking.clip_shares()[place]
        if ranking.sizes[place] == 0:
            return [tag("p", "None of these sites adds any error by itself.")]
        if state == State.FAILED:
            return [tag("p", f"The model fails when the {site.stub} of ", link, " is quantized.")]
        verb = "quantizing" if np.isnan(share) else "clipping" if share > 0.5 else "rounding"
        opening = "By the estimate, the" if state == State.ESTIMATE else "The"
        scope = "" if ranking.known == len(self._session.layout.sites) else " among these"
        sentence = [f"{opening} largest error{scope} comes from ", tag("b", verb), f" the {site.stub} of ", link, "."]
        if verb == "clipping":
            sentence.append(" It needs a wider range; more bits will not help.")
        parts: list[str] = [tag("p.qw-stale" if state == State.STALE else "p", *sentence)]
        if verb == "rounding" and self._session.editable and self._session.plan.dtype(site).bits < 16:
            parts.append(button("qw-button.qw-primary", "Try int16", "flip", site.id))
        if verb == "clipping" and site in self._session.results.statistics:
            parts.append(button("qw-button.qw-primary", "Try a wider range", "widen", site.id))
        return parts

    def _act(self, action: str, subject: Any) -> None:
        session = self._session
        if action == "flip":
            session.flip([subject], "qint16")
        elif action == "widen":
            with session.editing():
                (site,) = session.sites_of([subject])
                seen = session.results.statistics[site].merge(session.study.factory.calibration.statistics(site))
                session.edit([Edit(*site.id, range=seen.range)])
        else:
            self._findings.act(action, subject)
