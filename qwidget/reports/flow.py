"""The model as a graph to draw: its ops in their modules, and the error that has built up along it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Layout, Op, Output
from qwidget.study.study import Description


def drawn_outputs(layout: Layout, chosen: Sequence[str]) -> list[Output]:
    """The main outputs and the chosen ones, if an op makes them. A cache's many tensors would bury the rest."""
    return [output for output in layout.outputs if output.op and (output.is_main or output.name in chosen)]


def structure(description: Description, layout: Layout, outputs: Sequence[Output]) -> dict[str, Any]:
    """`Structure` in `js/src/graph/data.ts`. Ops and sites are referred to by their places in the layout."""
    places = {op: place for place, op in enumerate(layout.ops)}
    place_of = {name: places[op] for name, op in layout.op_named.items()}
    rows = {site: row for row, site in enumerate(layout.sites)}
    modules = enclosing_modules(layout)
    labels = {op: {"label": _node_label(op, modules[op])} for op in layout.ops if op.is_onnx_node and op.module}
    labels |= {site.op: {"label": site.name.rpartition(".")[2], "type": site.op_type} for site in layout.cache_sites}
    ops = [
        {
            "name": op.name,
            "type": "+".join((op.op_type, *op.fused_types)),
            "module": modules[op],
            "sources": [place_of[name] for name in op.sources],
            "minor": (op.moves or op.result is None) and not layout.sites_of[op],
            **labels.get(op, {}),
        }
        for op in layout.ops
    ]
    sites = [
        {"op": places[site.op], "name": site.name, "stub": site.stub, "tie": rows[layout.tied[site][0]]}
        for site in layout.sites
    ]
    ends = [{"name": output.name, "op": place_of[output.op]} for output in outputs if output.op]
    experts = {"experts": dict(description.expert_tokens)} if description.expert_tokens else {}
    return {"model": description.model, "ops": ops, "sites": sites, "outputs": ends, **experts}


def site_dtypes(plan: Plan) -> dict[str, Any]:
    """`Recipe` in `js/src/graph/data.ts`, without the buttons."""
    sites = plan.layout.sites
    return {
        "dtypes": [plan.dtype(site).name for site in sites],
        "edited": [row for row, site in enumerate(sites) if site in plan.edits],
        "given": [row for row, site in enumerate(sites) if plan.is_given(site)],
        "repairs": [", ".join(plan.repairs(site)) for site in sites],
    }


def accumulated(layout: Layout, layers: pd.DataFrame | None, metric: str) -> np.ndarray:
    """A column of the per-layer table for each op of the layout; NaN for an op that it lacks."""
    if layers is None or metric not in layers:
        return np.full(len(layout.ops), np.nan)
    return layers.set_index("op_name")[metric].reindex([op.name for op in layout.ops]).to_numpy(float)


def enclosing_modules(layout: Layout) -> dict[Op, str]:
    """An op that is all of its module is drawn in that module's place. In torch, it is named after the module."""
    counts = Counter(op.module for op in layout.ops)
    counts.update(module[:place] for module in list(counts) for place, letter in enumerate(module) if letter == ".")

    def is_inside(op: Op) -> bool:
        return counts[op.module] > 1 if op.is_onnx_node else op.name.startswith(f"{op.module}.")

    return {op: op.module if is_inside(op) else op.module.rpartition(".")[0] for op in layout.ops}


def _node_label(op: Op, module: str) -> str:
    """The node `/layer1/layer1.0/conv1/Conv` is `conv1/Conv` within `layer1.0`."""
    return "/".join(filter(None, (op.module[len(module) :].lstrip("."), op.name.rpartition("/")[2])))
