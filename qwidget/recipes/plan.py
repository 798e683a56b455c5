"""The plan: a recipe resolved against a model. Every report reads one, and none changes it."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property

from qwidget.backends.layout import Layout, Site
from qwidget.errors import QwidgetError, unknown
from qwidget.numerics.dtypes import DTYPES, DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Part, Quantizer
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.recipe import Edit, Recipe
from qwidget.recipes.setting import Setting


class Plan:
    """Building one checks that the recipe fits the model."""

    def __init__(self, layout: Layout, factory: QuantizerFactory, recipe: Recipe) -> None:
        self.layout, self.factory = layout, factory
        self.edits: dict[Site, Edit] = {}
        named: dict[Site, Edit] = {}
        for edit in recipe.edits:
            site = _site_of(layout, edit)
            if (other := named.setdefault(site, edit)).changes != edit.changes:
                raise QwidgetError(
                    f"The recipe edits {other.op!r} and {edit.op!r}, which are one op with one {site.stub}. Merge them."
                )
            for twin in layout.tied[site]:
                tidy = _tidy(twin, edit)
                if self.edits.setdefault(twin, tidy) != tidy:
                    raise QwidgetError(
                        f"The recipe gives the tied weights of {site.name} and {twin.name} different edits."
                    )
        self.edits = {site: edit for site, edit in self.edits.items() if edit.changes}
        self.recipe = dataclasses.replace(recipe, edits=tuple(self.edits.values()))
        for site, edit in self.edits.items():
            if edit.changes.keys() - {"dtype"}:  # an edit that gives no grid is refused now, not in a later report
                self.quantizer(site, DTYPES["qint8"])

    def dtype(self, site: Site) -> DType:
        edit = self.edits.get(site)
        return DTYPES[edit.dtype] if edit and edit.dtype else site.dtype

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

    def alone(self, sites: Iterable[Site], part: Part = "both", dtype: DType | None = None) -> Setting:
        """These sites and their tied twins quantized, and no other."""
        return Setting.of(
            (twin, self.quantizer(twin, dtype, part)) for site in sites for twin in self.layout.tied[site]
        )

    def alone_after(self, site: Site, edit: Edit | None, part: Part = "both") -> Setting:
        """`with_edits([edit]).alone([site], part)`, which spares building a whole plan for each of many edits."""
        now = self.edits.get(site)
        if edit is not None:
            now = (now or Edit(*site.id)).with_choices(edit)
        dtype = DTYPES[now.dtype] if now and now.dtype else site.dtype
        return Setting.of((twin, self.factory.quantizer(twin, now, dtype, part)) for twin in self.layout.tied[site])

    @cached_property
    def setting(self) -> Setting:
        """The whole quantized model."""
        return Setting.of((site, self.quantizer(site)) for site in self.layout.sites)

    def with_recipe(self, recipe: Recipe) -> "Plan":
        return Plan(self.layout, self.factory, recipe)

    def with_edits(self, edits: Iterable[Edit]) -> "Plan":
        """This plan with the choices of `edits` laid over its own. It is the one path by which recipes change."""
        merged = dict(self.edits)
        for edit in edits:
            for site in self.layout.tied[_site_of(self.layout, edit)]:
                merged[site] = (merged.get(site) or Edit(*site.id)).with_choices(edit)
        return self.with_recipe(dataclasses.replace(self.recipe, edits=tuple(merged.values())))

    @cached_property
    def start(self) -> "Plan":
        """The plan without edits."""
        return self.with_recipe(dataclasses.replace(self.recipe, edits=()))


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
    if edit.scale is not None and edit.per_channel:
        raise QwidgetError(f"One scale cannot be per channel. Give the {site.stub} of {site.name} a range instead.")
    dtype = edit.dtype or site.dtype.name
    return dataclasses.replace(
        edit,
        op=site.name,
        op_type=site.op.op_type,
        dtype=None if dtype == site.dtype.name and edit.scale is None else dtype,  # a scale needs its dtype
        scale_dtype=None if edit.scale is None else edit.scale_dtype or dtype,
        per_channel=None if is_default_granularity else edit.per_channel,
        symmetric=None if edit.symmetric == site.symmetric else edit.symmetric,
    )
