"""The Tune tab's fields, and the request that they make."""

import math

import ipywidgets
import traitlets

from qwidget.cures.choices import can_offer
from qwidget.cures.tune import Request, parse_request
from qwidget.cures.tune.options import wider_dtypes
from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DTYPES, FP32, QINT4
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.reports.sites import CACHE_BYTES, WORK, cost_names
from qwidget.widgets.panels.headline import cost_of, worst_outputs
from qwidget.widgets.panels.parts import set_visible
from qwidget.widgets.state.session import Session

COSTS = {WORK: "work", "bits": "bits", "weight_bytes": "weight bytes", "bops": "compute", CACHE_BYTES: "cache bytes"}


class _NumberField(ipywidgets.Text):
    """A `FloatText` would keep its last number, unseen, while the field is empty or holds no number."""

    value = traitlets.CUnicode().tag(sync=True)

    def number(self) -> float:
        try:
            return float(self.value.replace("−", "-"))
        except ValueError:
            raise QwidgetError(f"Type a number beside “{self.description}”, such as 30, 0.5 or 1e-3.") from None


def _dtype_choices(plan: Plan, cost: str) -> list[tuple[str, tuple[str, ...]]]:
    """First the wider dtypes that Tune takes by itself, for which it is told none. Then those and one more."""
    is_for_cache = cost == CACHE_BYTES
    among = plan.layout.cache_sites if is_for_cache else plan.layout.sites
    sites = {(site.is_weight, bool(site.cache), site.dtype): site for site in among if site.dtype.scaled}.values()
    wider = sorted({dtype for site in sites for dtype in wider_dtypes(plan, site)}, key=lambda each: each.bits)
    names = [dtype.name for dtype in wider]
    choices: list[tuple[str, tuple[str, ...]]] = [(_spelled(names), ())]
    for extra in (QINT4, DTYPES["fp16"], FP32):
        others = (site for site in sites if site.dtype != extra)
        offers = (is_for_cache or can_offer(plan.start, site, Edit(*site.id, extra.name)) for site in others)
        if extra not in wider and any(offers):
            choices.append((_spelled([*names, extra.name]), (*names, extra.name)))
    return choices


def _spelled(names: list[str]) -> str:
    return ", ".join(name.removeprefix("q") for name in names) or "no other dtype"


class TuneForm:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._target_metric: str | None = None
        self._target = _NumberField(_dom_classes=["qw-target"])
        self._budget = _NumberField("10", _dom_classes=["qw-budget"])
        self._aim = ipywidgets.Dropdown(description="Tune to", options=[("a target", "target"), ("a budget", "budget")])
        costs = [(text, name) for name, text in COSTS.items() if name in cost_names(session.layout)]
        self._cost = ipywidgets.Dropdown(description="Cost", options=costs, _dom_classes=["qw-tune-cost"])
        self._dtypes = ipywidgets.Dropdown(
            description="May use", options=_dtype_choices(session.plan, self._cost.value), _dom_classes=["qw-may-use"]
        )
        self._cost.observe(self._offer_dtypes, "value")
        for control in (self._aim, self._cost):
            control.observe(lambda _: session.paint(), "value")
        self.controls = self._aim, self._target, self._budget, self._cost, self._dtypes

    def _offer_dtypes(self, change: traitlets.Bunch) -> None:
        if CACHE_BYTES in (change.old, change.new):
            self._dtypes.options, self._dtypes.index = _dtype_choices(self._session.plan, change.new), 0

    @property
    def offers_int4(self) -> bool:
        return any(QINT4.name in dtypes for _, dtypes in self._dtypes.options)

    def paint(self) -> None:
        self._suggest_target()
        set_visible(self._target, self._aim.value == "target")
        set_visible(self._budget, self._aim.value == "budget")
        self._budget.description = f"Extra {COSTS[self._cost.value]} (%) ≤"

    def request(self) -> Request:
        session, cost = self._session, self._cost.value
        options = {"dtypes": self._dtypes.value or None, "cost": cost, "output_names": session.view.output_names}
        if self._aim.value == "target":
            return parse_request(session.study, {session.view.metric: self._target.number()}, **options)
        budget = cost_of(session.plan)[cost] * (1 + self._budget.number() / 100)
        if not 0 < budget < math.inf:
            raise QwidgetError(f"That budget leaves no {COSTS[cost]}. Raise it, or choose another cost.")
        return parse_request(session.study, budget=budget, **options)

    def _suggest_target(self) -> None:
        """A tenth of today's error energy, once for each metric, so that Tune can be pressed at once."""
        session, style, found = self._session, self._session.style, self._session.results.score
        self._target.description = f"{style.title} {'≥' if style.higher_is_better else '≤'}"
        if found is None or style.name == self._target_metric:
            return
        self._target_metric = style.name
        now = found.value.of(style.metric)[worst_outputs(session, found.value)[0]]
        if style.bar == "sqnr":
            target = max(30, 5 * round(now / 5) + 10) if math.isfinite(now) else 30.0
        elif style.bar == "cosine":
            target = 1 - float(f"{(1 - now) / 10:.1g}") if math.isfinite(now) else 0.999
        else:
            target = float(f"{now / 3:.1g}") if math.isfinite(now) else 0.01
        self._target.value = f"{target:.12g}"
