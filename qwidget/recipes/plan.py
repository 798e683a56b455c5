"""The plan: a recipe resolved against a model. Every report reads one, and none changes it."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from qwidget.backends.backend import Backend, can_run
from qwidget.backends.layout import Layout, Site
from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.dtypes import DTYPES, DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Part, Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.edit import RANGE_CHOICES, Edit
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.recipe import Recipe
from qwidget.recipes.schemes import check_choices, check_site, dtype_of, scheme_of
from qwidget.recipes.setting import Setting


class Plan:
    """Building one checks that the recipe fits the model."""

    def __init__(self, layout: Layout, factory: QuantizerFactory, recipe: Recipe) -> None:
        self.layout, self.factory = layout, factory
        self._unedited = dataclasses.replace(recipe, edits=())
        edits: dict[Site, Edit] = {}
        named: dict[Site, Edit] = {}
        for edit in recipe.edits:
            site = _site_of(layout, edit)
            if (other := named.setdefault(site, edit)).changes != edit.changes:
                raise QwidgetError(
                    f"The recipe edits {other.op!r} and {edit.op!r}, which are one op with one {site.stub}. Merge them."
                )
            for twin, tidy in self.resolve(edit):
                if edits.setdefault(twin, tidy) != tidy:
                    raise QwidgetError(
                        f"The recipe gives the tied weights of {site.name} and {twin.name} different edits."
                    )
        self.edits = {site: edit for site, edit in edits.items() if edit.changes}

    @property
    def backend(self) -> Backend:
        return self._unedited.backend

    @cached_property
    def recipe(self) -> Recipe:
        return dataclasses.replace(self._unedited, edits=tuple(self.edits.values()))

    def dtype(self, site: Site) -> DType:
        return dtype_of(site, self.edits.get(site))

    def scheme(self, site: Site, dtype: DType | None = None) -> Scheme:
        """The site's scheme, or the one it would have at `dtype`."""
        return scheme_of(site, self.edits.get(site), dtype or self.dtype(site))

    def scheme_after(self, site: Site, edit: Edit | None) -> Scheme:
        now = self._merged(site, edit)
        return scheme_of(site, now, dtype_of(site, now))

    def can_run(self, site: Site, scheme: Scheme | None = None) -> bool:
        """Whether the backend's target can run the site as it is, or under `scheme`. Anything else is a what-if."""
        scheme = scheme or self.scheme(site)
        return can_run(self.backend, scheme, is_weight=site.is_weight) or scheme == scheme_of(site, None, site.dtype)

    def is_symmetric(self, site: Site) -> bool:
        edit = self.edits.get(site)
        return site.symmetric if edit is None or edit.symmetric is None else edit.symmetric

    def quantizer(self, site: Site, dtype: DType | None = None, part: Part = "both") -> Quantizer | None:
        """The site's quantizer, or the one it would have at `dtype`. None means float."""
        return self.factory.quantizer(site, self.edits.get(site), dtype or self.dtype(site), part)

    def grid(self, site: Site, dtype: DType | None = None) -> Grid | None:
        """The site's quantizer if that is one static grid."""
        found = self.quantizer(site, dtype)
        return found if isinstance(found, Grid) else None

    def parameters(self, site: Site) -> tuple[np.ndarray, np.ndarray] | None:
        """The site's scales and zero points. None if it has none, or none until the model runs."""
        quantizer = self.quantizer(site)
        if quantizer is None or not quantizer.dtype.scaled:
            return None
        if grid := self.grid(site):
            return grid.scale, grid.zero_point
        return self.factory.calibration.block_scales(site, quantizer) if site.is_weight else None

    def alone(self, sites: Iterable[Site], part: Part = "both", dtype: DType | None = None) -> Setting:
        """These sites and their tied twins quantized, and no other."""
        return Setting.of(
            (twin, self.quantizer(twin, dtype, part)) for site in sites for twin in self.layout.tied[site]
        )

    def alone_after(self, site: Site, edit: Edit | None, part: Part = "both") -> Setting:
        """`with_edits([edit]).alone([site], part)`, which spares building a whole plan for each of many edits."""
        now = self._merged(site, edit)
        dtype = dtype_of(site, now)
        return Setting.of((twin, self.factory.quantizer(twin, now, dtype, part)) for twin in self.layout.tied[site])

    @cached_property
    def setting(self) -> Setting:
        """The whole quantized model."""
        return Setting.of((site, self.quantizer(site)) for site in self.layout.sites)

    def changed_sites(self, other: "Plan") -> list[Site]:
        """The sites whose edits differ from those of another plan."""
        mine, theirs = self.edits, other.edits
        differing = [site for site, edit in mine.items() if (each := theirs.get(site)) is not edit and each != edit]
        return differing + [site for site in theirs if site not in mine]

    def with_recipe(self, recipe: Recipe) -> "Plan":
        return Plan(self.layout, self.factory, recipe)

    def with_edits(self, edits: Iterable[Edit]) -> "Plan":
        """This plan with the choices of `edits` laid over its own. It is the one path by which recipes change."""
        merged = dict(self.edits)
        for edit in edits:
            for site in self.layout.tied[_site_of(self.layout, edit)]:
                choices = (merged.pop(site, None) or Edit(*site.id)).with_choices(edit)
                check_choices(site, edit, dtype_of(site, choices))
                if (tidy := self._checked(site, choices)).changes:
                    merged[site] = tidy
        return self.with_resolved(merged)

    def resolve(self, edit: Edit) -> list[tuple[Site, Edit]]:
        """A recipe's edit as a plan holds it, for its site and each tied twin."""
        return [(twin, self._checked(twin, edit)) for twin in self.layout.tied[_site_of(self.layout, edit)]]

    def with_resolved(self, edits: dict[Site, Edit]) -> "Plan":
        """The plan with just these edits, which `resolve` gave. It takes no longer for many than for few."""
        plan = object.__new__(Plan)
        plan.layout, plan.factory, plan._unedited, plan.edits = self.layout, self.factory, self._unedited, edits
        return plan

    @cached_property
    def start(self) -> "Plan":
        """The plan without edits."""
        return self.with_resolved({})

    def _checked(self, site: Site, edit: Edit) -> Edit:
        check_site(site, edit)
        tidy = _tidy(site, edit)
        if tidy.changes.keys() - {"dtype"}:  # an edit that gives no grid is refused now, not in a later report
            self.factory.quantizer(site, tidy, DTYPES["qint8"])
        return tidy

    def _merged(self, site: Site, edit: Edit | None) -> Edit | None:
        now = self.edits.get(site)
        return now if edit is None else (now or Edit(*site.id)).with_choices(edit)


def _site_of(layout: Layout, edit: Edit) -> Site:
    site = layout.by_id.get(edit.site)
    if site is None and edit.op in layout.op_named:  # the name of a fused member
        site = layout.by_id.get(edit.site._replace(name=layout.op_named[edit.op].name))
    cure = "Was the recipe made for another model?"
    if site is None:
        names = (each.name for each in layout.sites if each.stub == edit.stub)
        if (op := layout.op_named.get(edit.op)) is not None:
            stubs = ", ".join(sorted({each.stub for each in layout.sites_of[op]})) or "none"
            cure = f"The op is there, and its sites are: {stubs}. Was the recipe made for another backend or model?"
        elif "*" in edit.op:
            cure = "A recipe takes no globs: give this one to set_dtype or configure, and save the recipe again."
        raise QwidgetError(
            f"The recipe edits a site that this model lacks. {unknown(f'{edit.stub} site', edit.op, names)} {cure}"
        )
    member_types = site.op.fused_types if edit.op in site.op.fused else ()
    if edit.op_type not in (None, site.op.op_type, *member_types):
        raise QwidgetError(
            f"The recipe edits {edit.op!r} as a {edit.op_type}, but here it is a {site.op.op_type}. {cure}"
        )
    return site


def _tidy(site: Site, edit: Edit) -> Edit:
    """The edit for this site, less what the backend would choose anyway, so that equal plans have equal recipes."""
    # A range or a scale makes a site per tensor only while it stands, so that is no reason to forget the choice.
    is_default_granularity = edit.per_channel == site.per_channel and not (edit.per_channel and edit.range)
    group_size = edit.group_size
    if edit.group_size:
        is_default_granularity = True
        group_size = None if edit.group_size == site.group_size and not edit.range else edit.group_size
    elif site.group_size and is_default_granularity:
        group_size = False
    elif not site.group_size or edit.per_channel is not None:
        group_size = None
    is_static_anyway = edit.per_channel or edit.changes.keys() & RANGE_CHOICES
    is_default_dynamic = edit.dynamic == (site.dynamic or False) or is_static_anyway
    dtype = edit.dtype or site.dtype.name
    return dataclasses.replace(
        edit,
        op=site.name,
        op_type=site.op.op_type,
        dtype=None if dtype == site.dtype.name and edit.scale is None else dtype,  # a scale needs its dtype
        scale_dtype=None if edit.scale is None else edit.scale_dtype or dtype,
        per_channel=None if is_default_granularity else edit.per_channel,
        symmetric=None if edit.symmetric == site.symmetric else edit.symmetric,
        group_size=group_size,
        dynamic=None if is_default_dynamic else edit.dynamic,
    )
