"""What a plan quantizes, what that costs, and what it leaves in float."""

import math
from typing import Any

import pandas as pd

from qwidget.backends.layout import Gap, Site, SiteId
from qwidget.numerics.dtypes import FP32
from qwidget.recipes.plan import Plan
from qwidget.simulation.study import Study

SITE_COLUMNS = ["op_name", "op_type", "fake_stub_type", "dtype"]
COSTS = ("weight_bytes", "bops", "bits")


def identify(plan: Plan, site: Site) -> dict[str, Any]:
    """The columns with which every table of sites begins."""
    return dict(zip(SITE_COLUMNS, (site.name, site.op.op_type, site.stub, plan.dtype(site).name), strict=True))


def sites_table(plan: Plan) -> pd.DataFrame:
    rows = []
    for site in plan.layout.sites:
        grid = plan.grid(site)
        scale: Any = math.nan
        zero_point: Any = None
        if grid is not None and grid.dtype.scaled:
            scale, zero_point = (each.copy() if each.ndim else each.item() for each in (grid.scale, grid.zero_point))
        details = {"scale": scale, "zero_point": zero_point, "shape": site.shape, "flops": site.op.flops}
        rows.append(identify(plan, site) | {"fused": site.op.fused} | details)
    columns = ["op_name", "op_type", "fake_stub_type", "fused", "dtype", "scale", "zero_point", "shape", "flops"]
    return pd.DataFrame(rows, columns=columns)


def cost(plan: Plan) -> dict[str, float]:
    """Tied weights count once, and whatever stays float counts as 32 bits."""
    layout = plan.layout

    def bits(site: SiteId | None) -> int:
        return FP32.bits if site is None else plan.dtype(layout.by_id[site]).bits

    sizes = {site: site.elements * bits(site.id) for site in layout.sites if layout.tied[site][0] is site}
    products = (product for op in layout.ops for product in op.products)
    return {
        "weight_bytes": sum(size for site, size in sizes.items() if site.is_weight) / 8,
        "bops": float(sum(product.flops * bits(product.left) * bits(product.right) for product in products)),
        "bits": float(sum(sizes.values())),
    }


def coverage(study: Study, plan: Plan) -> list[Gap]:
    caused = (each.text for each in study.caveats.of(plan.setting.key) if each.kind == "fallback")
    fallbacks = [
        Gap("(model)", "fallback", f"the real model runs in place of a replay: {why}")
        for why in dict.fromkeys([*study.fallbacks, *caused])
    ]
    return [*study.layout.gaps, *fallbacks]
