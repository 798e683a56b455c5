"""What a site may become on the backend's target: other grids of its own width, and wider dtypes."""

from collections.abc import Iterator
from typing import Any

from qwidget.cures.clashes import has_own_range
from qwidget.numerics.dtypes import DTYPES, FP8, FP32, DType
from qwidget.numerics.observers import Observer
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.schemes import takes
from qwidget.sites.layout import Site
from qwidget.sites.vllm import serves_cache

_SMALL_GROUP = 32


def listed_dtypes(plan: Plan, site: Site) -> list[DType] | None:
    """Those that the target lists for this kind of site, narrowest first; None if it takes any."""
    if site.cache:
        return [FP8, FP32] if serves_cache(plan.backend) else None
    names = plan.backend.weight_dtypes if site.is_weight else plan.backend.activation_dtypes
    return None if names is None else sorted((DTYPES[name] for name in names), key=lambda dtype: dtype.bits)


def can_offer(plan: Plan, site: Site, edit: Edit) -> bool:
    """Whether the edit asks nothing new of the target. One that lists its dtypes also keeps its symmetry."""
    if edit.dtype and not takes(site, DTYPES[edit.dtype]):
        return False
    now, scheme = plan.scheme(site), plan.scheme_after(site, edit)
    needs_zero_point = site.symmetric and now.symmetric and not scheme.symmetric
    if needs_zero_point and listed_dtypes(plan, site) is not None:
        return False
    return scheme == now or plan.can_run(site, scheme)


def regrids(plan: Plan, site: Site) -> Iterator[dict[str, Any]]:
    """Changes that keep the dtype and the kind of kernel, and may lower the error. A range set by hand stays."""
    scheme, changes = plan.scheme(site), list[dict[str, Any]]()
    if not scheme.dtype.is_integer or site.own_quantizer:
        return
    is_open = plan.grid(site) is not None and scheme.granularity == "tensor" and not has_own_range(plan, site)
    if is_open and (site.is_weight or site.cache) and site.axis is not None:
        changes.append({"per_channel": True})
    if scheme.symmetric:
        changes.append({"symmetric": False})
    if is_open:
        changes += [
            {"observer": Observer("mse")},
            *[{"symmetric": False, "observer": Observer("mse")}] * scheme.symmetric,
        ]
    yield from (change for change in changes if can_offer(plan, site, Edit(*site.id, **change)))


def more_scales(plan: Plan, site: Site) -> Iterator[dict[str, Any]]:
    """Changes that keep the dtype, but take another kernel: small groups for a narrow weight, or a range per token."""
    scheme, change = plan.scheme(site), dict[str, Any]()
    if not scheme.dtype.scaled or scheme.dtype.block or site.own_quantizer or has_own_range(plan, site):
        return
    if site.is_weight and scheme.dtype.bits < 7 and not site.width % _SMALL_GROUP:
        change = {"group_size": _SMALL_GROUP} if (scheme.group_size or site.width) > _SMALL_GROUP else {}
    elif (site.stub == "input" or site.cache) and site.block_axes == (-1,) and scheme.granularity == "tensor":
        change = {"dynamic": "token"}
    if change and can_offer(plan, site, Edit(*site.id, **change)):
        yield change
