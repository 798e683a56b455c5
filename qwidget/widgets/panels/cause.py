"""The sentence under the headline: the main cause of the error, and its fix."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from qwidget.cures.advice import Finding
from qwidget.cures.advice.wording import called
from qwidget.numerics.dtypes import QINT8, QINT16
from qwidget.numerics.observers import Observer
from qwidget.recipes.edit import Edit
from qwidget.reports.detail import gather_statistics
from qwidget.reports.verdict import GRADES
from qwidget.sites.layout import Site, SiteId
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import State
from qwidget.widgets.panels.advice import ADVICE, Findings
from qwidget.widgets.panels.given import ANEW, change_hands
from qwidget.widgets.panels.grade import current_verdict
from qwidget.widgets.panels.parts import at_outputs, counted
from qwidget.widgets.panels.site_range import scaled_grid
from qwidget.widgets.state.cells import RankedRows
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.sweeping import SWEEP
from qwidget.widgets.state.view import FILTERS
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.work.agenda import RANKED, RECIPE, Task, Urgency

_MAIN_GAIN_DB = 3.0  # a fix that halves the error energy has found the main cause, wherever its site ranks
_SOME_GAIN_DB = 1.0
_MOST_NAMED = 2  # of the other sites that a fix edits; the Advice tab lists more
_NOTHING_TO_MEND = "Nothing needs mending. "
_PHRASES = {
    "mixed_range_concat": "a concat of very different ranges",
    "mask_constant": "a huge mask constant",
    "channel_spread": "channels of very different sizes",
    "calibration_mismatch": "calibration data that is unlike the real data",
    "one_signed_input": "a one-signed input on a symmetric grid",
    "output_precision": "too coarse a grid",
    "non_finite": "NaN or infinity",
    "wasted_range": "a range wider than its readers can use",
    "dominant_site": "quantization error",
    "zero_input": "an input that was all zeros in calibration",
    "index_change": "a change in what gets picked",
    "unsuited_backend": "a backend that does not suit this model",
    "bad_codes": "codes that are worse than nearest rounding",
    "runtime_gap": "error that the real model's kernels add",
}
_OPENINGS = {
    "non_finite": "The main cause is ",
    "unsuited_backend": "The main cause is ",
    "mixed_range_concat": "The figures above hide a fault: ",
    "zero_input": "Beware of ",
    "index_change": "The figures above count ",
    "runtime_gap": "The figures above leave out ",
}
"""Causes that come first whatever their fix gains, since the headline's figure does not show their harm."""


def _gather_clipped(session: Session) -> Iterator[object]:
    """A wider range is offered from the worst site's values, which the inspector gathers only for the site it shows."""
    with session.lock:
        plan, ranking = session.plan, session.ranking("current")
        clips = ranking.known and ranking.clip_shares()[ranking.order[0]] > 0.5
    if clips and session.editable:
        yield from gather_statistics(session.study, plan, [session.layout.sites[ranking.rows[ranking.order[0]]]])


class Cause:
    """The sweep gives a first answer. Advice, which takes longer, replaces it with a fix that was measured."""

    needs = (*SWEEP, *ADVICE, Task(Urgency.CHARTS, "clipped", _gather_clipped, [RECIPE, RANKED, *FILTERS, "metric"]))

    def __init__(self, session: Session) -> None:
        self._session = session
        self._findings = Findings(session)
        self.widget = MarkupView("qw-cause", self._act)

    def paint(self) -> None:
        session = self._session
        ranking = session.ranking("current")
        worst = session.layout.sites[ranking.rows[ranking.order[0]]] if ranking.known else None
        if finding := self._main_finding(worst, ranking):
            self.widget.show(*self._from_advice(finding))
        elif any(each.kind == "non_finite" for each in session.study.caveats.of(session.plan.setting.key)):
            self.widget.show(tag("p", "The float model itself gives ", tag("b", _PHRASES["non_finite"]), "."))
        elif worst:
            self.widget.show(*self._from_sweep(worst, ranking))
        elif not len(session.rows):
            self.widget.show(tag("p.qw-note", "No site passes the filters." if session.layout.sites else "No sites."))
        elif session.worker.jobs:
            self.widget.show(tag("p.qw-note", "Looking for the cause…"))
        else:
            self.widget.show(tag("p.qw-note", "No site has been measured under this recipe."))

    def _main_finding(self, worst: Site | None, ranking: RankedRows) -> Finding | None:
        findings = self._findings.in_view() if self._findings.are_current else []
        if worst and ranking.states("current")[ranking.order[0]] == State.FAILED:
            findings = [finding for finding in findings if finding.cause == "non_finite"]

        def is_at_worst(finding: Finding) -> bool:
            return worst is not None and worst.id == (finding.op_name, finding.fake_stub_type)

        def is_main(finding: Finding) -> bool:
            least = _SOME_GAIN_DB if is_at_worst(finding) else _MAIN_GAIN_DB
            return finding.cause in _OPENINGS or finding.gain_db >= least

        main = min(filter(is_main, findings), key=lambda finding: finding.cause not in _OPENINGS, default=None)
        if main is not None and (main.cause in _OPENINGS or not main.costs_bits):
            return main
        # A repair costs nothing, so it comes ahead of more bits.
        repairs = (each for each in findings if each.is_repair and (not main or is_main(each) or is_at_worst(each)))
        return next(repairs, main)

    @property
    def _is_excellent(self) -> bool:
        found = current_verdict(self._session)
        return found is not None and found.word == GRADES[0]

    def _scope(self) -> str:
        session = self._session
        return at_outputs(session) + (" among these sites" if len(session.rows) < len(session.layout.sites) else "")

    def _phrase(self, finding: Finding) -> str:
        """The culprits' rows decide between clipping and rounding: a fix may mend both, and be named after either."""
        session = self._session
        if finding.cause == "dominant_site" or finding.cause.endswith("clipping"):
            sites = [*session.sites_of([(finding.op_name, finding.fake_stub_type)]), *self._fellow_culprits(finding)]
            ranking = session.ranking("current", [session.cells.row_of[site] for site in sites])
            clipping, rounding = (ranking.style.energy(ranking.values(part)).sum() for part in ("clip", "round"))
            if sites and not np.isnan(ranking.clip_shares()).any():
                return "clipping" if clipping > rounding else "rounding"
        return _PHRASES.get(finding.cause, finding.cause.replace("_", " "))

    def _from_advice(self, finding: Finding) -> list[str]:
        findings, cause = self._findings, self._phrase(finding)
        opening = f"The main cause{self._scope()} is "
        if self._is_excellent:
            opening = f"{_NOTHING_TO_MEND}The main cause of the little error{self._scope()} is "
        if not finding.gain_db >= _MAIN_GAIN_DB:
            opening = _OPENINGS.get(finding.cause, opening)
        fix, why = naming_controls(finding.fix), button("qw-link", "Why?", "explain", None)
        if finding.cause == "unsuited_backend":
            return [tag("p", opening, tag("b", cause), f". {fix} ", why), findings.apply(finding, "Apply fix")]
        link = findings.link(finding.op_name, finding.fake_stub_type)
        before, named, after = fix.partition(f" of {finding.op_name} ")
        named = named if finding.cause != "dominant_site" else ""
        peers = len(self._fellow_culprits(finding))
        more = f" and {counted(peers, 'more site')}" if peers else ""
        rest = [f". {before} of ", link, f" {after} "] if named else [" at ", link, f"{more}. {fix} "]
        others = list(dict.fromkeys(edit.site for edit in finding.edits if edit.op not in fix))
        others = [site for site in others if site != (finding.op_name, finding.fake_stub_type)]
        if 0 < len(others) <= _MOST_NAMED:
            links = self._named(others)
            if (
                rest[-1].endswith(unnamed := f"{counted(len(others), 'more site')}. ")
                and rest[-1].count("more site") == 1
            ):
                rest[-1:] = [rest[-1].removesuffix(unnamed), links, ". "]
            else:
                rest += ["It edits ", links, " too. "]
        sentence = tag("p", opening, tag("b", cause), *rest, why)
        if findings.has_side_effects(finding):
            return [sentence, button("qw-button.qw-primary", "Review fix", "explain", None)]
        return [sentence, findings.apply(finding, "Apply fix")]

    def _named(self, sites: Sequence[SiteId]) -> Markup:
        """Two sites of one op are told apart by their kind."""
        by_kind = len({op for op, _ in sites}) < len(sites)
        return Markup(" and ").join(
            join([f"the {stub} of " * by_kind, self._findings.link(op, stub)]) for op, stub in sites
        )

    def _fellow_culprits(self, finding: Finding) -> list[Site]:
        """The other sites that share the blame. A fix may also edit sites that its evidence does not name."""
        if finding.cause != "dominant_site":
            return []
        others = (edit.site for edit in finding.edits if edit.site != (finding.op_name, finding.fake_stub_type))
        return [site for site in self._session.sites_of(others) if called(site).lower() in finding.message.lower()]

    def _from_sweep(self, site: Site, ranking: RankedRows) -> list[str]:
        session, place, link = self._session, ranking.order[0], self._findings.link(*site.id)
        state, share = ranking.states("current")[place], ranking.clip_shares()[place]
        if ranking.sizes[place] == 0:
            return [tag("p", f"None of these sites adds any error{at_outputs(session)} by itself.")]
        if state == State.FAILED:
            return [tag("p", f"The model fails when the {site.stub} of ", link, " is quantized.")]
        wider_gain = ranking.gains_db("qint16")[place]
        verb = "quantizing" if np.isnan(share) else "clipping" if share > 0.5 else "rounding"
        if verb == "clipping" and wider_gain >= _MAIN_GAIN_DB:  # all that is clipped lies within a step of the end
            verb = "quantizing"
        opening = "By the estimate, the" if state == State.ESTIMATE else "The"
        scope = self._scope() + (" so far" if ranking.known < len(ranking.rows) else "")
        opening = _NOTHING_TO_MEND * self._is_excellent + opening
        sentence = [f"{opening} largest error{scope} comes from ", tag("b", verb), f" the {site.stub} of ", link, "."]
        is_given = session.plan.is_given(site)  # a flip would give it a new range too
        if verb == "clipping" and wider_gain < _SOME_GAIN_DB and not (self._is_excellent or is_given):
            sentence.append(" More bits will not help.")
        parts: list[str] = [tag("p.qw-stale" if state == State.STALE else "p", *sentence)]
        if not session.editable or state == State.STALE:
            return parts
        if verb == "clipping" and self._wider_range(site):
            parts.append(button("qw-button.qw-primary", "Try a wider range", "widen", site.id))
        elif verb == "clipping" and site.is_weight and is_given:
            parts.append(button("qw-button.qw-primary", "Try it anew", ANEW, site.id))
        elif verb != "clipping" and (dtype := self._wider_dtype(site, ranking)):
            parts.append(button("qw-button.qw-primary", f"Try {dtype.removeprefix('q')}", "flip", [site.id, dtype]))
        return parts

    def _wider_dtype(self, site: Site, ranking: RankedRows) -> str | None:
        """The narrowest that the target can run and that halves the worst site's error."""
        plan = self._session.plan
        for dtype in (QINT8, QINT16):
            helps = ranking.gains_db(dtype.name)[ranking.order[0]] >= _MAIN_GAIN_DB
            if helps and dtype.bits > plan.dtype(site).bits and plan.can_run(site, plan.scheme(site, dtype)):
                return dtype.name
        return None

    def _wider_range(self, site: Site) -> Edit | None:
        """The edit that makes the site's range hold all that was seen there, unless it does already."""
        session, grid = self._session, scaled_grid(self._session.plan, site)
        evaluated = session.statistics(site)
        if grid is None or not (site.is_weight or evaluated):
            return None
        seen = session.plan.statistics(site)
        low, high = (seen.merge(evaluated) if evaluated else seen).range
        if low >= grid.limits[0].max() and high <= grid.limits[1].min():
            return None
        if site.is_weight:
            return Edit(*site.id, observer=Observer(), per_channel=grid.axis is not None)
        return Edit(*site.id, range=(min(low, 0), max(high, 0)), per_channel=False)

    def _act(self, action: str, subject: Any) -> None:
        session = self._session
        if action == "flip":
            session.flip(subject[:1], subject[1])
        elif action == ANEW:
            change_hands(session, session.sites_of([subject]), ANEW)
        elif action == "widen":
            with session.editing():
                session.edit(list(filter(None, map(self._wider_range, session.sites_of([subject])))))
        else:
            self._findings.act(action, subject)
