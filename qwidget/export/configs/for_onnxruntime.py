"""Keywords for ONNX Runtime's `quantize_static`, or for `quantize_dynamic` where the ranges are dynamic."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnxruntime.quantization import QuantType

from qwidget.errors import QwidgetError
from qwidget.export.configs.choices import range_objection, repair_objection
from qwidget.export.configs.nodes import OPENING, PRODUCTS, FileSites
from qwidget.export.configs.static import static_keywords
from qwidget.export.layers import by_reason, outline, refuse
from qwidget.export.onnx.refusals import DYNAMIC
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.study.study import Study


def config(study: Study, plan: Plan) -> dict[str, Any]:
    if (program := study.simulator.float_model.onnx) is None:
        raise QwidgetError(
            "ONNX Runtime's quantizer is told by the names in an ONNX file, and this is a torch model. Analyse the "
            "float ONNX file, or write this recipe with export_onnx."
        )
    schemes = outline(plan).schemes
    refuse(OPENING, by_reason((site, repair_objection(plan, site)) for site in schemes))
    cached = "it has no config for the key-value cache. What fits is fp32."
    refuse(OPENING, by_reason((site, cached) for site in schemes if site.cache))
    moved = "their tool moved factors into it, which the float file lacks. What fits is export_onnx."
    refuse(OPENING, by_reason((site, moved) for site in schemes if site.is_moved))
    sites = FileSites(program, study.simulator.graph, plan)
    activations = [scheme for site, scheme in schemes.items() if not site.is_weight]
    if not activations:
        reason = "it quantizes a weight only with its layer's input. What fits is the backend onnxruntime_dynamic."
        refuse(OPENING, by_reason((site, reason) for site in schemes))
        raise QwidgetError("Every site is in float, so ONNX Runtime's quantizer has nothing to do.")
    return _dynamic_keywords(sites, plan) if any(each.dynamic for each in activations) else static_keywords(sites, plan)


def _dynamic_keywords(sites: FileSites, plan: Plan) -> dict[str, Any]:
    schemes = outline(plan).schemes
    layers = [site for site in schemes if site.is_weight and sites.node(site).op_type in PRODUCTS]
    usual = Counter(schemes[site] for site in layers).most_common(1)[0][0] if layers else DYNAMIC
    refuse(OPENING, by_reason(_dynamic_objections(sites, plan, usual)))
    chosen = {sites.node(site) for site in schemes}
    # It rewrites each Gemm as a MatMul first, and names that after the Gemm.
    kinds = {"MatMul" if node.op_type == "Gemm" else node.op_type for node in chosen}
    candidates = [node for node in sites.graph.all_nodes() if node.op_type in kinds | {"Gemm"}]
    multiplies_activations = any(
        len(plan.layout.sites_of[site.op]) > 1 and not _has_weight(plan, site) for site in schemes
    )
    others = [node for node in candidates if node not in chosen and (multiplies_activations or _reads_a_constant(node))]
    excluded = sites.names_to_exclude(others, chosen)
    is_signed = usual.dtype.qmin < 0 and usual.dtype.bits < 8  # with all 8 bits, signed weights may saturate
    return {
        "op_types_to_quantize": sorted(kinds),
        "weight_type": QuantType.QInt8 if is_signed else QuantType.QUInt8,
        "per_channel": usual.granularity == "channel",
        "reduce_range": usual.dtype.bits < 8,
        "nodes_to_exclude": excluded + [f"{node.name}_MatMul" for node in others if node.op_type == "Gemm"],
        "extra_options": {"WeightSymmetric": usual.symmetric, "MatMulConstBOnly": not multiplies_activations},
    }


def _dynamic_objections(sites: FileSites, plan: Plan, usual: Scheme) -> Iterator[tuple[Site, str | None]]:
    schemes = outline(plan).schemes
    for site, scheme in schemes.items():
        node, partners = sites.node(site), plan.layout.sites_of[site.op]
        is_plain = (node.attributes.get_float("alpha", 1.0), node.attributes.get_float("beta", 1.0)) == (1, 1)
        if (
            node.op_type == "Gather"
            and site.is_weight
            and (scheme.dtype, scheme.granularity) == (DYNAMIC.dtype, "tensor")
        ):
            yield site, range_objection(plan, site)
        elif node.op_type not in ("MatMul", "Gemm", "Conv") or not is_plain or site.stub == "output":
            yield site, "quantize_dynamic takes the factors of a MatMul, a plain Gemm or a Conv. What fits is fp32."
        elif len(partners) < 2 or any(each not in schemes for each in partners):
            yield site, "it quantizes both factors of a product, or neither. What fits is fp32 at both."
        elif not site.is_weight:
            yield site, None if scheme == DYNAMIC else f"quantize_dynamic has only affine {DYNAMIC}, not {scheme}."
        elif not scheme.dtype.is_integer or scheme.dtype.bits not in (7, 8) or scheme.group_size:
            yield site, f"quantize_dynamic has no {scheme}. What fits is qint7 or qint8 without groups, or fp32."
        elif node.op_type == "Conv" and scheme.granularity == "channel":
            yield site, "quantize_dynamic gives a conv one scale. What fits is per_channel=False, or fp32."
        elif scheme != usual and (
            node.op_type != "Conv" or (scheme.dtype, scheme.symmetric) != (usual.dtype, usual.symmetric)
        ):
            yield site, f"quantize_dynamic has one scheme for all weights. What fits is that of the others, {usual}."
        else:
            yield site, range_objection(plan, site)


def _has_weight(plan: Plan, site: Site) -> bool:
    return any(each.is_weight for each in plan.layout.sites_of[site.op])


def _reads_a_constant(node: ir.Node) -> bool:
    return any(value is not None and value.is_initializer() for value in node.inputs) or node.op_type == "Gemm"
