"""From a site and its edit to its scheme, and which choices make no sense where."""

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import DTYPES, DType
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.edit import REPAIR_CHOICES, Edit
from qwidget.sites.layout import Site


def dtype_of(site: Site, edit: Edit | None) -> DType:
    return DTYPES[edit.dtype] if edit and edit.dtype else site.dtype


def scheme_of(site: Site, edit: Edit | None, dtype: DType) -> Scheme:
    """Choices that mean nothing at `dtype` wait for a flip to one where they do."""
    if not dtype.scaled:
        return Scheme(dtype)
    if dtype.block is not None:
        size = site.group_size if site.is_given and dtype == site.dtype else None
        return Scheme(dtype, True, "group", size or dtype.block.size, dynamic=not site.is_weight)
    edit = edit or Edit(*site.id)
    symmetric = not dtype.is_integer or (site.symmetric if edit.symmetric is None else edit.symmetric)
    has_range = edit.range is not None or edit.scale is not None
    is_static = has_range or edit.observer or edit.per_channel or edit.dynamic is False
    if edit.group_size:
        return Scheme(dtype, symmetric, "group", edit.group_size, dynamic=not site.is_weight)
    is_regrouped = edit.group_size is not None or edit.per_channel is not None or has_range
    if site.group_size and not (is_regrouped if site.is_weight else is_static or edit.dynamic):
        return Scheme(dtype, symmetric, "group", site.group_size, not site.is_weight, site.tile_rows)
    if not is_static and (dynamic := edit.dynamic or site.dynamic):
        return Scheme(dtype, symmetric, dynamic, dynamic=True)
    per_channel = site.per_channel and not has_range if edit.per_channel is None else edit.per_channel
    return Scheme(dtype, symmetric, "channel" if per_channel else "tensor")


def takes(site: Site, dtype: DType) -> bool:
    return site.is_weight or dtype.block is None or not dtype.block.weights_only


def check_site(site: Site, edit: Edit) -> None:
    """Refuse what this kind of site can never have."""
    where = f"the {site.stub} of {site.name}"
    if not takes(site, dtype := dtype_of(site, edit)):
        raise QwidgetError(f"{dtype.name} is a format for weights, so {where} cannot take it. Pass stub='weight'.")
    if edit.given is not None and not site.is_given:
        raise QwidgetError(
            f"`given` is for the sites of another tool's model, and {where} is none. "
            "Was the recipe made with analyze(..., quantized=...)?"
        )
    if edit.dynamic == "tensor" and site.cache:
        raise QwidgetError(
            f"{site.name} is filled token by token, so no range can span the whole of it. Pass dynamic='token'."
        )
    if edit.group_size and not site.is_weight and not site.cache:
        raise QwidgetError(
            f"group_size is for weights, so {where} cannot take it. "
            "An activation gets more scales from dynamic='token', or from a block format such as mxfp8. "
            "Only a site of the key-value cache takes groups too."
        )
    if edit.dynamic and site.is_weight:
        raise QwidgetError(f"dynamic is for activations, and {where} never changes. Try per_channel or group_size.")
    if not site.is_weight and (name := next((each for each in REPAIR_CHOICES if each in edit.changes), None)):
        raise QwidgetError(f"{name} is for the weight of a conv or linear layer, so {where} cannot take it.")
    if edit.scale is not None and edit.per_channel:
        raise QwidgetError(f"One scale cannot be per channel. Give {where} a range instead.")


def check_choices(site: Site, chosen: Edit, dtype: DType) -> None:
    """Refuse a new choice that the site's block format would ignore."""
    if (block := dtype.block) is None:
        return
    fixed = {"dtype": dtype.name, "group_size": block.size, "symmetric": True}
    free = ("given", *REPAIR_CHOICES, *("range", "observer") * block.has_tensor_scale)
    for name, value in chosen.changes.items():
        if name not in free and fixed.get(name) != value:
            raise QwidgetError(
                f"The {site.stub} of {site.name} is {dtype.name}, which sets the scale of each block of {block.size} "
                f"itself, so it takes no {name}. Give it an integer dtype or fp8 too."
            )
