"""The key-value cache in a checkpoint: one scheme for all of it, and scales on each attention module."""

from collections import Counter
from collections.abc import Iterator

from qwidget.export.pretrained import schemes
from qwidget.export.pretrained.modules import stored_scheme
from qwidget.model.float_model import FloatModel
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj")  # compressed-tensors knows an attention module by these


def cache_scheme(float_model: FloatModel, plan: Plan) -> Scheme | None:
    """That of most of the quantized cache sites; None if all are in float."""
    found = Counter(filter(None, (stored_scheme(float_model, plan, site) for site in plan.layout.cache_sites)))
    return max(found, key=found.__getitem__, default=None)


def objections(float_model: FloatModel, plan: Plan) -> Iterator[tuple[Site, str | None]]:
    if (usual := cache_scheme(float_model, plan)) is None:
        return
    modules = {path: module for module, path in float_model.modules.items()}
    for site in plan.layout.cache_sites:
        assert site.cache is not None
        module = modules.get(site.cache.module)
        if not any(hasattr(module, name) for name in _PROJECTIONS) or len(site.shape) != 4:
            yield site, "it quantizes the cache only of attention with a k_proj or a qkv_proj. What fits is fp32."
        elif not site.name.endswith("_cache"):
            yield site, "one attention module runs several times here, and has scales for one. What fits is fp32."
        elif stored_scheme(float_model, plan, site) != usual:
            yield site, f"it has one scheme for the whole cache, and the others are {_spelled(usual)}. Make them alike."
        elif usual.dynamic:  # the library's dynamic scales span other values than ours, or round another way
            yield (
                site,
                f"its cache has calibrated scales, and none as {usual}. What fits is fp8, per tensor or per head.",
            )
        else:
            yield site, schemes.objection(site, usual, None, float_model.float_dtype)


def _spelled(scheme: Scheme) -> str:
    return f"{'affine ' * (not scheme.symmetric)}{scheme}"
