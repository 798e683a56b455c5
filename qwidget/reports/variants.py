"""The columns of the sweep: which setting each variant of a site stands for."""

import itertools
from functools import cached_property
from operator import xor

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import CHOICES, DTYPES, QINT8, parse_dtype
from qwidget.numerics.quantizer import Part
from qwidget.recipes.plan import Plan
from qwidget.recipes.schemes import takes
from qwidget.recipes.setting import FROZEN_INDICES, Setting, token
from qwidget.sites.layout import Site

WHOLE_MODEL = ("cumulative", "tuned_cumulative", "restored")
DEFAULT_VARIANTS = (
    "current",
    "clip",
    "round",
    "qint8",
    "qint16",
    "qint8-qint16",
    "fp16",
    "cumulative",
    "tuned_cumulative",
)
_PARTS: dict[str, Part] = {"current": "both", "clip": "clip", "round": "round"}
_NAMED = (*_PARTS, *WHOLE_MODEL)


def parse_variant(spec: object) -> str:
    """The variant's name in tables. `a-b` is the difference of two others."""
    names = []
    for part in str(spec).split("-", 1):
        try:
            names.append(part.strip().lower() if part.strip().lower() in _NAMED else parse_dtype(part).name)
        except QwidgetError:
            raise QwidgetError(
                f"Unknown variant {spec!r}. Choose from: {', '.join(_NAMED)}, a difference such as qint8-qint16, "
                f"or a dtype: {CHOICES}."
            ) from None
    return "-".join(names)


class Variants:
    def __init__(self, plan: Plan, freeze_indices: bool = False) -> None:
        self._plan, self._frozen = plan, freeze_indices
        self._keys: dict[tuple[Site, str], int] = {}

    def applies(self, site: Site, variant: str) -> bool:
        """A format for weights has no number at an activation."""
        return variant not in DTYPES or takes(site, DTYPES[variant])

    def setting(self, site: Site, variant: str) -> Setting:
        return self._setting(site, variant).frozen(self._frozen)

    def key(self, site: Site, variant: str) -> int:
        """`setting(site, variant).key`, without building a setting of the whole model for each site."""
        if (site, variant) not in self._keys:
            flag = FROZEN_INDICES if self._frozen else 0
            if variant == "restored":
                self._keys[site, variant] = self._plan.setting.key ^ self.key(site, "current")
            elif variant in WHOLE_MODEL:
                plan = self._plan.start if variant == "cumulative" else self._plan
                sites = plan.layout.sites
                shares = [0] * len(sites)
                for each, grid in plan.setting.quantizers.items():
                    shares[self._joins_at[each]] ^= token(each, grid)
                running = itertools.accumulate(shares, xor)
                self._keys.update({(each, variant): key ^ flag for each, key in zip(sites, running, strict=True)})
            else:
                self._keys[site, variant] = self.setting(site, variant).key
        return self._keys[site, variant]

    def _setting(self, site: Site, variant: str) -> Setting:
        plan = self._plan
        if variant == "restored":
            return plan.setting.where(lambda each: each not in plan.layout.tied[site])
        if variant in WHOLE_MODEL:
            whole = (plan.start if variant == "cumulative" else plan).setting
            return whole.where(lambda each: self._joins_at[each] <= self._positions[site])
        if variant in _PARTS:
            return plan.alone([site], _PARTS[variant])
        dtype = DTYPES[variant]
        if dtype == QINT8:  # the backend's 8-bit grid, signed or not
            dtype = next(each for each in (plan.dtype(site), site.dtype, QINT8) if each.is_integer and each.bits == 8)
        return plan.alone([site] if takes(site, dtype) else [], dtype=dtype)

    @cached_property
    def _positions(self) -> dict[Site, int]:
        return {site: position for position, site in enumerate(self._plan.layout.sites)}

    @cached_property
    def _joins_at(self) -> dict[Site, int]:
        """A tied weight is quantized everywhere from its first use on."""
        return {site: self._positions[twins[0]] for site, twins in self._plan.layout.tied.items()}
