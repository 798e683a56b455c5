"""The ops of a prepared model, named as they were before it was prepared."""

from collections.abc import Mapping

from torch import nn

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.backend import Backend
from qwidget.sites.fusion import fuse, sole_reader, unfolding_steps
from qwidget.sites.given.prepared.quantizers import derives_from
from qwidget.tape.graph import Graph

# A marker between two calls keeps them apart, so whatever still matches does run as one kernel.
_FUSIONS = (*Backend().fusions, (kinds.BATCH_NORM, "relu"), ("mul", "relu"))


def marker_path(graph: Graph, key: str) -> str:
    """The path of the quantizer module that a marker stands for."""
    return str(graph.find(key)[1].call.args[1])


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def fused_module(path: str, modules: Mapping[str, nn.Module]) -> str | None:
    """The path of the fused module that the one at `path` is, or is a part of."""
    return next((each for each in (path, parent_of(path)) if derives_from(modules.get(each), "_FusedModule")), None)


def group_calls(graph: Graph, modules: Mapping[str, nn.Module]) -> tuple[list[tuple[str, ...]], dict[str, str | None]]:
    """The keys of every op's calls, and the names that differ from the usual ones (None: not worth a name)."""
    steps = unfolding_steps(graph)
    names: dict[str, str | None] = {key: None for keys in steps.values() for key in keys[1:-1]}
    groups = fuse(graph, _FUSIONS, steps)
    for keys in groups:
        head = graph.find(keys[0])[1]
        marker = sole_reader(graph, keys[-1])
        is_marked = marker is not None and graph.find(marker)[1].kind is Kind.MARKER
        holder = parent_of(marker_path(graph, marker)) if marker and is_marked else ""
        if holder and derives_from(modules.get(holder), "FloatFunctional"):
            names[keys[0]] = holder
        elif head.call.op_type in kinds.AFFINE | {kinds.BATCH_NORM} and (
            path := fused_module(head.scope.path, modules)
        ):
            names[keys[0]] = path
    return groups, names
