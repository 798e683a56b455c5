"""A site that another tool quantized: its error beside that of nearest rounding, and the click between the two."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from markupsafe import Markup

from qwidget.recipes.edit import describe_edits
from qwidget.recipes.partners import with_partners
from qwidget.recipes.plan import Plan
from qwidget.reports.given import anew, given_back, known_beside_nearest
from qwidget.sites.layout import Site
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.state.cells import RankedRows
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.metrics import KL, MetricStyle
from qwidget.widgets.text.numbers import number_text

ANEW, BACK = "quantize anew", "give back"
"""The actions of the buttons, which `change_hands` takes."""

_ALIKE_DB = 0.5


def change_hands(session: Session, sites: Sequence[Site], action: str) -> None:
    """One edit, which leaves the sites with the tool's quantizers, or with our own in the tool's scheme."""
    with session.editing():
        if edits := [(anew if action == ANEW else given_back)(site) for site in sites]:
            session.revise(partial(_changed, sites=sites, action=action), describe_edits(edits))


def _changed(plan: Plan, sites: Sequence[Site], action: str) -> Plan:
    plan = plan.with_edits(with_partners(plan, (given_back(site) for site in sites if not plan.is_given(site))))
    return plan.with_edits(with_partners(plan, map(anew, sites))) if action == ANEW else plan


def sites_to(action: str, plan: Plan, sites: Sequence[Site]) -> list[Site]:
    """Those of many sites that the action is for. Quantizing them anew leaves the edited ones as they are."""
    return [site for site in sites if site.is_given and plan.is_given(site) == (action == ANEW)]


def bulk_buttons(plan: Plan, sites: Sequence[Site]) -> Markup:
    hints = {
        ANEW: ("Anew", "Quantize {} from float, in the same scheme, as one edit", "given site"),
        BACK: ("Give back", "Drop the edits of {}, and use the tool's quantizers again", "site"),
    }
    buttons = [
        button("qw-button", label, action, title=hint.format(counted(len(chosen), noun)))
        for action, (label, hint, noun) in hints.items()
        if (chosen := sites_to(action, plan, sites))
    ]
    return tag("span.qw-hands", *buttons) if buttons else Markup()


class GivenChoice:
    """A click names its site, since another may have become the worst while it was on its way."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-given-choice", self._picked)

    def paint(self, site: Site, ranking: RankedRows) -> None:
        """Both errors are read where the site's row is: in its metric, and at its output."""
        session, plan, style = self._session, self._session.plan, ranking.style
        if not site.is_given:
            self.widget.show()
            return
        (position,) = session.layout.output_positions(ranking.outputs)
        pair = known_beside_nearest(session.study, plan, site, [style.metric])
        values = [score.of(style.metric)[position] for score in pair or ()]
        theirs, ours = [ranking.text_of(value) for value in values] or [session.missing_text] * 2
        rival = "nearest rounding" if site.is_weight or site.dynamic else "a range calibrated here"
        is_anew = site in plan.edits and plan.edits[site].changes == anew(site).changes
        scheme, alone = plan.start.scheme(site), f"{style.title} with only this site quantized"
        back = "" if plan.is_given(site) else " Click to drop its edits, and any rescaling that reaches it."
        self.widget.show(
            self._button(site, BACK, "◆ As given", theirs, f"{alone}, as the tool did it.{back}", plan.is_given(site)),
            self._button(
                site, ANEW, "Anew", ours, f"{alone}, from float as {scheme}, by {rival}. Click to use that.", is_anew
            ),
            tag("p.qw-note", _comparison(values, style, rival) if values else ""),
        )

    def _button(self, site: Site, action: str, label: str, error: str, hint: str, is_current: bool) -> Markup:
        return button(
            "qw-button",
            join([tag("b", label), " ", tag("span", error)]),
            site.id,
            action,
            title=hint,
            aria_current="true" if is_current else None,
            disabled=not self._session.editable,
        )

    def _picked(self, key: tuple[str, str], action: str) -> None:
        self._session.select([key])
        change_hands(self._session, self._session.sites_of([key]), action)


def _comparison(values: Sequence[float], style: MetricStyle, rival: str) -> str:
    """`values` are the tool's error and ours. Beside a KL it speaks of shares, not of decibels."""
    theirs, ours = style.energy(values)
    if math.isnan(theirs) or math.isnan(ours):
        return ""
    with np.errstate(divide="ignore", invalid="ignore"):
        decibels = 0 if theirs == ours else 10 * np.log10(np.divide(theirs, ours))
    if abs(decibels) < _ALIKE_DB:
        return f"Theirs does {'just' if theirs == ours else 'about'} as well as {rival}."
    if not math.isfinite(decibels):
        amount = "far"
    else:
        amount = number_text(abs(theirs / ours - 1), "percent") if style is KL else f"{abs(decibels):.1f} dB"
    return f"Theirs does {amount} {'more' if decibels > 0 else 'less'} harm than {rival}."
