"""The plan: a recipe resolved against a model. Every report reads one, and none changes it."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DTYPES, FP32, DType
from qwidget.numerics.fitted import Exponent, Rescales
from qwidget.numerics.grid import Grid
from qwidget.numerics.observers import Observer
from qwidget.numerics.quantizer import Part, Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.statistics import Statistics
from qwidget.numerics.transforms import Transform, transformed
from qwidget.ops import kinds
from qwidget.recipes.edit import GPTQ, Edit
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.fits import MOVED, Fits, RescaleGroup
from qwidget.recipes.recipe import Recipe
from qwidget.recipes.resolution import site_of, tidied, with_rescale
from qwidget.recipes.schemes import check_choices, check_site, dtype_of, scheme_of
from qwidget.recipes.setting import Setting
from qwidget.sites.backend import Backend, can_run
from qwidget.sites.layout import Layout, Site
from qwidget.sites.vllm import cache_objection, has_joint_scale, serves_cache
from qwidget.tape.tape import Port


class Plan:
    """Building one checks that the recipe fits the model. It never runs the model: `Study.fit` makes what it reads."""

    _setting: Setting | None = None

    def __init__(self, layout: Layout, factory: QuantizerFactory, recipe: Recipe) -> None:
        self.layout, self.factory = layout, factory
        self._unedited = dataclasses.replace(recipe, edits=())
        edits: dict[Site, Edit] = {}
        named: dict[Site, Edit] = {}
        for edit in recipe.edits:
            site = site_of(layout, edit)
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
        for site, edit in list(self.edits.items()):
            for reader in self._sharing_rescale(site, edit):
                if self.edits.get(reader, edit).rescale not in (None, edit.rescale):
                    raise QwidgetError(
                        f"The recipe rescales {site.name} and {reader.name} differently, and they read the same tensor."
                    )
                self.edits[reader] = with_rescale(reader, self.edits.get(reader), edit)

    @property
    def backend(self) -> Backend:
        return self._unedited.backend

    @property
    def fits(self) -> Fits:
        return self.factory.calibration.fits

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
        if site.cache:  # a backend's lists are those of its layers' kernels
            return not (serves_cache(self.backend) and cache_objection(scheme))
        if self.backend.joint_layers and site.op.op_type in kinds.LOOKUPS:  # no checkpoint for vLLM holds a table
            return not scheme.dtype.scaled
        return can_run(self.backend, scheme, is_weight=site.is_weight) or scheme == scheme_of(site, None, site.dtype)

    def is_symmetric(self, site: Site) -> bool:
        edit = self.edits.get(site)
        return site.symmetric if edit is None or edit.symmetric is None else edit.symmetric

    def quantizer(self, site: Site, dtype: DType | None = None, part: Part = "both") -> Quantizer | None:
        """The site's quantizer, or the one it would have at `dtype`. None means float."""
        return self._quantizer(site, self.edits.get(site), dtype or self.dtype(site), part)

    def _quantizer(self, site: Site, edit: Edit | None, dtype: DType, part: Part) -> Quantizer | None:
        """Where joint weights have one scale between them, it covers the values of them all."""
        is_joint = site.is_weight and site.op.joint and self.backend.joint_layers and site.given is None
        if is_joint and has_joint_scale(scheme_of(site, edit, dtype)) and not (edit and edit.has_fixed_range):
            edit = edit or Edit(*site.id)
            ends = (self.observed_range(each, edit.observer or Observer()) for each in self.layout.joint[site])
            if (peak := float(np.abs(list(ends)).max())) > 1e-30:
                edit = edit.with_choices(Edit(*site.id, range=(-peak, peak)))
        return self.factory.quantizer(site, edit, dtype, part, self.rescales(site))

    def is_given(self, site: Site) -> bool:
        """Whether the site still has another tool's own quantizer."""
        return site.is_given and site not in self.edits and not self._is_rescaled(site)

    def _is_rescaled(self, site: Site) -> bool:
        return self.rescales(site) not in ((), (MOVED,))

    def rescales(self, site: Site) -> Rescales:
        return self.rescaled.get(site, ())

    def statistics(self, site: Site, *, histogram: bool = False) -> Statistics:
        """What calibration sees at the site in the model that would be exported."""
        return self.factory.calibration.under(self.rescales(site)).statistics(site, histogram=histogram)

    def observed_range(self, site: Site, observer: Observer) -> tuple[float, float]:
        return self.factory.under(self.rescales(site)).observed_range(site, observer, self.is_symmetric(site))

    def as_deployed(self, port: Port, x: Tensor) -> Tensor:
        """A tensor of the float model, or of a run of this plan, as the exported model holds it."""
        return transformed(x, self.transforms.get(port, ()))

    def repairs(self, site: Site) -> list[str]:
        """A few words for each repair that reaches the site."""
        edit = self.edits.get(site) or Edit(*site.id)
        words = (
            [f"rescale {edit.rescale}".removesuffix(".0")] if edit.rescale else ["rescaled"] * self._is_rescaled(site)
        )
        if self.dtype(site) != FP32:
            if edit.has_gptq and self.dtype(site).scaled:
                words.append(str(edit.rounding) if self.scheme(site).has_integer_groups else GPTQ)
            words += ["bias"] * bool(edit.correct_bias)
        return words

    @cached_property
    def groups(self) -> dict[RescaleGroup, Exponent]:
        """The rescalings, each with its exponent."""
        found = {}
        for site, edit in self.edits.items():
            if edit.rescale:
                if (group := self.fits.group(site)) is None:
                    raise QwidgetError(
                        f"The rescaling of {site.name} was not saved. Use qwidget.load(path, model, data)."
                    )
                found[group] = edit.rescale
        return dict(sorted(found.items()))

    @cached_property
    def rescaled(self) -> dict[Site, Rescales]:
        """The sites that a rescaling reaches."""
        found: dict[Site, Rescales] = {site: (MOVED,) for site in self.layout.sites if site.is_moved}
        for group, exponent in self.groups.items():
            for site in map(self.layout.by_id.__getitem__, dict.fromkeys(group.sites)):
                found[site] = (*found.get(site, ()), (group.readers[0].name, exponent))
        return found

    @cached_property
    def transforms(self) -> dict[Port, list[Transform]]:
        """What the rescalings do to each tensor: activations, weights, biases and gains."""
        found = {port: [transform] for port, transform in self.fits.transforms.get(MOVED, {}).items()}
        for group, exponent in self.groups.items():
            for port, transform in self.fits.of((group.readers[0].name, exponent)).items():
                found.setdefault(port, []).append(transform)
        return found

    def grid(self, site: Site, dtype: DType | None = None) -> Grid | None:
        """The site's quantizer if that is one static grid, less its repairs. It acts on `as_deployed` tensors."""
        found = self.quantizer(site, dtype)
        return found.plain if found and isinstance(found.plain, Grid) else None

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
        """`with_edits([edit]).alone([site], part)`, which spares building a whole plan for each of many edits.

        The edit must not rescale.
        """
        now = self._merged(site, edit)
        dtype = dtype_of(site, now)
        return Setting.of((twin, self._quantizer(twin, now, dtype, part)) for twin in self.layout.tied[site])

    @property
    def setting(self) -> Setting:
        """The whole quantized model.

        No `cached_property`: on Python 3.11 its one lock would stall every thread while one waits to run the model.
        """
        if self._setting is None:
            self._setting = Setting.of((site, self.quantizer(site)) for site in self.layout.sites)
        return self._setting

    def changed_sites(self, other: "Plan") -> list[Site]:
        """The sites whose edits differ from those of another plan."""
        mine, theirs = self.edits, other.edits
        differing = [site for site, edit in mine.items() if (each := theirs.get(site)) is not edit and each != edit]
        return differing + [site for site in theirs if site not in mine]

    def requantized_sites(self, other: "Plan") -> list[Site]:
        """The sites that may have another quantizer than under `other`: the changed ones, and the rescaled ones."""
        rescaled = (each for site in (*self.rescaled, *other.rescaled) for each in self.layout.joint[site])
        return list(dict.fromkeys([*self.changed_sites(other), *rescaled]))

    def with_recipe(self, recipe: Recipe) -> "Plan":
        as_traced = dataclasses.replace(recipe, stacked_experts=self._unedited.stacked_experts)
        return Plan(self.layout, self.factory, as_traced)

    def with_edits(self, edits: Iterable[Edit]) -> "Plan":
        """This plan with the choices of `edits` laid over its own. It is the one path by which recipes change."""
        merged, edits = dict(self.edits), list(edits)
        freed = self._losing_their_rescale(edits)
        for site in self._losing_their_scale([*edits, *(Edit(*each.id, rescale=False) for each in freed)]):
            if (kept := dataclasses.replace(merged.pop(site), range=None, scale=None, scale_dtype=None)).changes:
                merged[site] = tidied(site, kept)
        for site in freed:
            if (kept := dataclasses.replace(merged.pop(site), rescale=None)).changes.keys() - {"given"}:
                merged[site] = kept
        for edit in edits:
            for site in self.layout.tied[site_of(self.layout, edit)]:
                choices = (merged.pop(site, None) or Edit(*site.id)).with_choices(edit)
                check_choices(site, edit, dtype_of(site, choices))
                if (tidy := self._checked(site, choices)).changes:
                    merged[site] = tidy
                merged |= {
                    other: with_rescale(other, merged.get(other), edit) for other in self._sharing_rescale(site, edit)
                }
        return self.with_resolved(merged)

    def resolve(self, edit: Edit) -> list[tuple[Site, Edit]]:
        """A recipe's edit as a plan holds it, for its site and each tied twin."""
        return [(twin, self._checked(twin, edit)) for twin in self.layout.tied[site_of(self.layout, edit)]]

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
        tidy = tidied(site, edit)
        for choice in tidy.repairs:
            if obstacle := self.fits.obstacle(site, choice):
                raise QwidgetError(f"{site.name} cannot take {choice}={tidy.changes[choice]!r}: {obstacle}.")
        if tidy.changes.keys() - {"dtype", "given"}:  # an edit that gives no grid is refused now, not in a later report
            self.factory.quantizer(site, tidy, DTYPES["qint8"])
        return tidy

    def _losing_their_rescale(self, edits: Iterable[Edit]) -> list[Site]:
        """The layers whose rescaling reaches a site that is given back, since the tool's scales do not suit it."""
        back = {twin.id for edit in edits if edit.given for twin in self.layout.tied[site_of(self.layout, edit)]}
        ended = (group for group in (self.groups if back else ()) if not back.isdisjoint(group.sites))
        readers = {each for group in ended for each in group.readers}
        return [site for site in self.edits if site.id in readers]

    def _losing_their_scale(self, edits: Iterable[Edit]) -> set[Site]:
        """The sites whose range is in the units of a rescaling that these edits change or end."""
        found: set[Site] = set()
        for edit in (each for each in edits if each.rescale is not None):
            site = site_of(self.layout, edit)
            now = self.edits[site].rescale if site in self.edits else None
            if now and now != edit.rescale and (group := self.fits.group(site)):
                found.update(map(self.layout.by_id.__getitem__, group.sites))
        return {site for site in found if site in self.edits and self.edits[site].has_fixed_range}

    def _sharing_rescale(self, site: Site, edit: Edit) -> list[Site]:
        """The other layers that read the same tensor, if the edit says how that is rescaled."""
        group = self.fits.group(site) if edit.rescale else self.fits.groups.get(site.id)
        if edit.rescale is None or group is None:
            return []
        return [self.layout.by_id[each] for each in group.readers if each != site.id]

    def _merged(self, site: Site, edit: Edit | None) -> Edit | None:
        now = self.edits.get(site)
        return now if edit is None else (now or Edit(*site.id)).with_choices(edit)
