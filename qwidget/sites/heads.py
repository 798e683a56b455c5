"""The two ends of a language model, which targets leave in float."""

import contextlib
import dataclasses
from collections.abc import Container, Mapping, Sequence

from torch import nn

from qwidget.numerics.dtypes import FP32
from qwidget.ops import kinds
from qwidget.sites.layout import Site


def declared_heads(modules: Mapping[nn.Module, str]) -> set[str]:
    """The paths of the modules that `get_output_embeddings()` returns, as transformers' models have it."""
    heads = set()
    for module in modules:
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError, AttributeError):
                heads.add(module.get_output_embeddings())  # type: ignore[operator]
    return {path for module, path in modules.items() if module in heads}


def with_float_ends(sites: Sequence[Site], heads: Container[str]) -> list[Site]:
    """Embeddings, the layers that are tied to one, and the `heads` start at fp32."""
    tables = {site.tie for site in sites if site.is_weight and site.op.op_type in kinds.LOOKUPS}
    ends = {site.op for site in sites if site.is_weight and (site.tie in tables or site.op.module in heads)}
    tied = {site.tie for site in sites if site.is_weight and site.op in ends}
    ends |= {site.op for site in sites if site.tie in tied}
    return [dataclasses.replace(site, dtype=FP32) if site.op in ends else site for site in sites]
