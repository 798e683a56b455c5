"""What a plan quantizes, what that costs, and what it leaves in float."""

import math
from typing import Any

import pandas as pd

from qwidget.numerics.dtypes import FP32, DType
from qwidget.numerics.scheme import Scheme
from qwidget.ops import kinds
from qwidget.recipes.partners import what_ifs
from qwidget.recipes.plan import Plan
from qwidget.sites.experts import FEW_TOKENS, pooled_experts, rare_experts
from qwidget.sites.layout import Gap, Layout, Site, SiteId
from qwidget.sites.placement import runs_on_integers
from qwidget.study.study import Study

SITE_COLUMNS = ["op_name", "op_type", "fake_stub_type", "dtype"]
_TABLE_COLUMNS = [
    *("op_name", "op_type", "fake_stub_type", "fused", "dtype", "scale", "zero_point", "shape", "flops"),
    *("granularity", "group_size", "dynamic", "repairs", "given"),
]
_EXPERTS_NAMED = 4
COSTS = ("weight_bytes", "bops", "bits")
CACHE_BYTES, WORK = "cache_bytes", "work"
_WORK_IN_FLOAT = 4  # a float has as many times the bytes


def identify(plan: Plan, site: Site) -> dict[str, Any]:
    """The columns with which every table of sites begins."""
    return dict(zip(SITE_COLUMNS, (site.name, site.op_type, site.stub, plan.dtype(site).name), strict=True))


def sites_table(plan: Plan) -> pd.DataFrame:
    rows = []
    for site in plan.layout.sites:
        scheme = plan.scheme(site)
        rows.append(
            [
                *(site.name, site.op_type, site.stub, site.op.fused, scheme.dtype.name),
                *(*_scale_and_zero_point(plan, site), site.shape, site.op.flops),
                *(scheme.granularity, scheme.group_size or math.nan, scheme.dynamic),
                *(", ".join(plan.repairs(site)), plan.is_given(site)),
            ]
        )
    return pd.DataFrame(rows, columns=_TABLE_COLUMNS)


def _scale_and_zero_point(plan: Plan, site: Site) -> tuple[Any, Any]:
    found = plan.parameters(site)
    if found is None:
        return math.nan, None
    scale, zero_point = (each.copy() if each.ndim else each.item() for each in found)
    return scale, zero_point


def site_bits(site: Site, scheme: Scheme) -> float:
    """To store a weight, or an activation for one sample, with the scales of its groups or blocks."""
    return scheme.bits(site.elements, site.width)


def token_bits(site: Site, scheme: Scheme) -> float:
    """What one token takes in a site of the key-value cache; nothing in any other site."""
    return scheme.bits(site.cache.per_token, site.width) if site.cache else 0.0


def cost_names(layout: Layout) -> tuple[str, ...]:
    """`work` is for a static ONNX file, in which most of the bits belong to quantizers that serve no product."""
    is_static_file = any(site.is_given and site.op.is_onnx_node and site.stub == "output" for site in layout.sites)
    return (*COSTS, *[CACHE_BYTES] * bool(layout.cache_sites), *[WORK] * is_static_file)


def work_factor(dtype: DType) -> int:
    """ONNX Runtime has no integer kernel for more than 8 bits."""
    return 1 if dtype.bits <= 8 else _WORK_IN_FLOAT


def _work(plan: Plan) -> float:
    layout = plan.layout
    total = sum(math.prod(site.shape) * work_factor(plan.dtype(site)) for site in layout.sites if not site.is_weight)
    for op in (op for op in layout.ops if op.products):
        factors = [each for product in op.products for each in (product.left, product.right)]
        dtypes = [plan.dtype(layout.by_id[each]) if each else FP32 for each in factors]
        dtypes += map(plan.dtype, layout.sites_of[op]) if runs_on_integers(op, plan.backend) else [FP32]
        total += op.flops * max(map(work_factor, dtypes))
    return float(total)


def cost(plan: Plan) -> dict[str, float]:
    """Tied weights count once, and whatever stays float counts as 32 bits."""
    layout = plan.layout

    def bits(site: SiteId | None) -> int:
        return FP32.bits if site is None else plan.dtype(layout.by_id[site]).bits

    sizes = {site: site_bits(site, plan.scheme(site)) for site in layout.sites if layout.tied[site][0] is site}
    products = (product for op in layout.ops for product in op.products)
    cached = sum(token_bits(site, plan.scheme(site)) for site in layout.cache_sites if site in sizes) / 8
    found = {
        "weight_bytes": sum(size for site, size in sizes.items() if site.is_weight) / 8,
        "bops": float(sum(product.flops * bits(product.left) * bits(product.right) for product in products)),
        "bits": float(sum(sizes.values())),
        CACHE_BYTES: cached,
    }
    return {name: _work(plan) if name == WORK else found[name] for name in cost_names(layout)}


def scheme_notes(plan: Plan) -> list[str]:
    notes = []
    if beyond := list(what_ifs(plan).values()):
        others = len(set(beyond)) - 1
        notes.append(
            f"This is a what-if: {beyond[0]}" + f" There {'are' if others > 1 else 'is'} {others} more." * bool(others)
        )
    if any((scheme := plan.scheme(site)).dynamic and scheme.granularity == "tensor" for site in plan.layout.sites):
        notes.append("Dynamic ranges per tensor span a whole batch, so the results depend on the batching.")
    return notes + _uneven_groups(plan)


def _uneven_groups(plan: Plan) -> list[str]:
    """Said at the start, since the export would refuse it only after all the tuning."""
    own = (site for site in plan.layout.sites if site.op.op_type == kinds.LINEAR and not site.is_given)
    sizes = {site: plan.scheme(site).group_size for site in own}
    uneven = [
        site for site, size in sizes.items() if size and site.is_weight and site.width > size and site.width % size
    ]
    if not uneven:
        return []
    first = uneven[0]
    others = f", nor those of {len(uneven) - 1} more layer{'s' * (len(uneven) > 2)}" * (len(uneven) > 1)
    return [
        f"Groups of {sizes[first]} do not divide the {first.width} inputs of {first.name}{others}. The last group is "
        "shorter, which export_pretrained cannot write: for a checkpoint, choose a group_size that divides them."
    ]


def expert_notes(study: Study, plan: Plan) -> list[str]:
    tokens = study.description.expert_tokens
    if not (rare := rare_experts(tokens)):
        return []
    each = [f"{name} ({count} token{'s' * (count != 1)})" for name, count in rare.items()]
    names = ", ".join(each[:_EXPERTS_NAMED]) + ", and others that coverage() lists" * (len(each) > _EXPERTS_NAMED)
    own = (site for site in plan.layout.sites if site.op.expert in rare and not site.given)
    static = {site.op.expert for site in own if site.observes and not site.dynamic}
    if static <= pooled_experts(plan.layout, tokens):
        ranges = " Their ranges cover what all the experts of their layer saw." * bool(static)
    else:
        ranges = " Their ranges may clip, which advice() would find."
    return [
        f"Calibration sent under {FEW_TOKENS} tokens to {len(rare)} of {len(tokens)} experts: {names}."
        f"{ranges} repair() passes over them. Calibrate on more data, or more varied data."
    ]


def coverage(study: Study, plan: Plan) -> list[Gap]:
    caused = (each.text for each in study.caveats.of(plan.setting.key) if each.kind == "fallback")
    fallbacks = [
        Gap("(model)", "fallback", f"the real model runs in place of a replay: {why}")
        for why in dict.fromkeys([*study.fallbacks, *caused])
    ]
    rare = rare_experts(study.description.expert_tokens)
    experts = [
        Gap(name, "expert", f"calibration sent it {count} token{'s' * (count != 1)}") for name, count in rare.items()
    ]
    return [*study.layout.gaps, *experts, *fallbacks]
