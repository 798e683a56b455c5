"""Keywords for llm-compressor's modifiers, as plain data."""

from collections.abc import Iterator
from typing import Any

import torch

from qwidget.errors import QwidgetError
from qwidget.export.configs.choices import range_objection
from qwidget.export.configs.modules import module_schemes
from qwidget.export.layers import by_reason, outline, refuse
from qwidget.export.pretrained import cache, schemes
from qwidget.export.pretrained.shell import arguments
from qwidget.numerics.scheme import Scheme
from qwidget.recipes.partners import describe_split, refused_layers, splits
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site
from qwidget.sites.vllm import cache_objection
from qwidget.study.study import Study


def config(study: Study, plan: Plan) -> dict[str, Any]:
    """Its groups name their modules, so that one which the data never reached stays float, as in the simulation."""
    modules = module_schemes(plan, "llm-compressor", has_cache=True)
    refuse("llm-compressor cannot be told", by_reason(_objections(plan)))
    of_cache = None
    if any(plan.dtype(site).scaled for site in plan.layout.cache_sites):
        refuse("llm-compressor cannot be told", by_reason(cache.objections(study.simulator.float_model, plan)))
        of_cache = cache.cache_scheme(study.simulator.float_model, plan)
    if plan.backend.joint_layers:
        quantized = outline(plan).schemes
        caches = ((site, cache_objection(scheme)) for site, scheme in quantized.items() if site.cache)
        refuse("A checkpoint for vLLM cannot hold", by_reason(caches))
        refuse("A checkpoint for vLLM cannot hold", by_reason(refused_layers(plan, quantized).items()))
        refuse("Give these layers the same edits.", map(describe_split, splits(plan, quantized)[:1]))
    paths: dict[tuple[Scheme | None, Scheme | None], list[str]] = {}
    for path, module in modules.items():
        paths.setdefault((module.weights, module.inputs), []).append(path)
    in_float = paths.pop((None, None), [])
    if not paths and of_cache is None:
        raise QwidgetError("Every layer is in float, and llm-compressor takes no config without a group.")
    groups = (
        {"targets": targets, "weights": _arguments(weights, True), "input_activations": _arguments(inputs, False)}
        for (weights, inputs), targets in paths.items()
    )
    found = {"config_groups": {f"group_{number}": group for number, group in enumerate(groups)}, "ignore": in_float}
    return found | ({"kv_cache_scheme": _arguments(of_cache, False)} if of_cache else {})


def _objections(plan: Plan) -> Iterator[tuple[Site, str | None]]:
    for site, scheme in outline(plan).schemes.items():
        # The model's dtype matters only to the loading of a checkpoint.
        yield site, schemes.objection(site, scheme, None, torch.bfloat16) or range_objection(plan, site)


def _arguments(scheme: Scheme | None, is_weight: bool) -> dict[str, Any] | None:
    if scheme is None:
        return None
    found = arguments(scheme, is_weight=is_weight).model_dump(mode="json", exclude_defaults=True)
    found |= {"num_bits": scheme.dtype.bits, "symmetric": scheme.symmetric}
    if not is_weight and not scheme.dynamic:
        found["observer"] = "static_minmax"  # over all batches; its default reads only the last
    return found
