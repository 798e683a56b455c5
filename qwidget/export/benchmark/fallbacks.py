"""The ops that multiply in float on a runtime, and what in the recipe accounts for that."""

from collections.abc import Collection, Mapping, Sequence

import torch

from qwidget.export.benchmark.result import Fallback
from qwidget.export.onnx.kernels import ChosenKernel
from qwidget.export.onnx.schemes import BYTES, storage
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Op, SiteId


def fallbacks(
    plan: Plan,
    products: Sequence[Op],
    kernels: Mapping[Op, ChosenKernel],
    model_dtype: torch.dtype,
    fenced: Collection[Op],
) -> tuple[Fallback, ...]:
    """`fenced` are the ops that the export kept from their integer kernels."""
    work = sum(op.flops for op in products)
    ops = [op for op in products if not (op in kernels and kernels[op].is_integer)]
    return tuple(
        Fallback(
            op.name,
            kernels[op].name if op in kernels else "",
            op.flops / work,
            *_reason(plan, op, model_dtype, op in fenced),
        )
        for op in sorted(ops, key=lambda op: -op.flops)
    )


def _reason(plan: Plan, op: Op, model_dtype: torch.dtype, is_fenced: bool) -> tuple[str, SiteId | None]:
    own = plan.layout.sites_of[op]
    if not own or (op.op_type in kinds.AFFINE and op.products[0].right is None):
        return "the backend leaves it in float", None
    if op.op_type in kinds.TRANSPOSED_CONVOLUTIONS:
        return "the runtime picks no integer kernel for a transposed conv", None
    needed = [op.products[0].right, op.products[0].left, *([op.grid] if op.op_type in kinds.CONVOLUTIONS else [])]
    roles = ("second factor" if op.op_type not in kinds.AFFINE else "weight", "input", "output")
    for role, site in zip(roles, needed, strict=False):
        if obstacle := _obstacle(plan, role, site):
            return obstacle, site
    if is_fenced:
        return "its integer kernel would give other values than the simulation", None
    if model_dtype == torch.float16:
        return "the model is float16, so casts stand between it and its quantizers; analyse model.float()", None
    return "the runtime picks no integer kernel for it here", None


def _obstacle(plan: Plan, role: str, site_id: SiteId | None) -> str | None:
    site = site_id and plan.layout.by_id[site_id]
    quantizer = site and plan.quantizer(site)
    subject = f"its {'weight' if site and site.is_weight else role}"
    if site is None:
        return f"the backend leaves {subject} in float"
    if quantizer is None:
        return f"{subject} is not quantized"
    if storage(quantizer.dtype) not in BYTES:
        return f"{subject} is {quantizer.dtype.name}"
    if not site.is_weight and (grid := plan.grid(site)) and grid.axis is not None:
        return f"{subject} has a scale per channel"
    return None
