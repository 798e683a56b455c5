"""Finding an edit's site, and the one form in which a plan holds it."""

import dataclasses

from qwidget.errors import QwidgetError, unknown
from qwidget.recipes.edit import RANGE_CHOICES, Edit
from qwidget.sites.layout import Layout, Site


def with_rescale(site: Site, edit: Edit | None, shared: Edit) -> Edit:
    return dataclasses.replace(edit or Edit(*site.id, op_type=site.op.op_type), rescale=shared.rescale)


def site_of(layout: Layout, edit: Edit) -> Site:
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


def tidied(site: Site, edit: Edit) -> Edit:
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
        given=False if site.is_given and edit.changes and not edit.given else None,
        op_type=site.op.op_type,
        dtype=None if dtype == site.dtype.name and edit.scale is None else dtype,  # a scale needs its dtype
        scale_dtype=None if edit.scale is None else edit.scale_dtype or dtype,
        per_channel=None if is_default_granularity else edit.per_channel,
        symmetric=None if edit.symmetric == site.symmetric else edit.symmetric,
        group_size=group_size,
        dynamic=None if is_default_dynamic else edit.dynamic,
    )
