"""Keywords for `quantize_static`.

That tool is given nodes, and quantizes every tensor that they read and write. So the work here is to choose nodes
whose tensors are just the plan's. The scale and zero point of each tensor then go in as an override.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import QuantFormat, QuantType

from qwidget.errors import warn
from qwidget.export.configs.choices import has_chosen_range
from qwidget.export.configs.nodes import OPENING, PRODUCTS, FileSites
from qwidget.export.layers import by_reason, listed, outline, refuse
from qwidget.export.onnx.schemes import is_narrow, storage, weight_storage
from qwidget.numerics.grid import Grid
from qwidget.numerics.statistics import Statistics
from qwidget.numerics.stored import Stored
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

_TYPES = {ir.DataType(each.tensor_type): each for each in QuantType}
_PER_AXIS = 13  # the first opset with a scale for each channel
# To the results of these it gives the grid of their input.
_KEEPING_THE_GRID = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Pad", "Resize"),
    *("MaxPool", "AveragePool", "Gather", "GatherElements", "TopK"),
)
_REMOVABLE = ("Relu", "Clip")
_WITH_SETTINGS = (*_KEEPING_THE_GRID, *_REMOVABLE)  # their further inputs are sizes and bounds
_NEVER = ("Constant", "Identity", "If", "Loop", "Scan", "Shape", "Size", "Cast", "LSTM", "GRU", "RNN")


def static_keywords(sites: FileSites, plan: Plan) -> dict[str, Any]:
    schemes = outline(plan).schemes
    refuse(OPENING, by_reason((site, _objection(sites, plan, site)) for site in schemes))
    owners = _owners(sites, plan)
    required = {sites.node(site) for site in schemes if site.is_weight}
    # A type whose layers all write float can say so. Any other float tensor of a chosen node gets 16 bits.
    writing_float = {node.op_type for node in required} - {
        node.op_type for node in required if node.outputs[0] in owners
    }
    chosen = _chosen_nodes(sites, plan, owners, required)
    touched = {value for node in chosen for value in _tensors(sites, node, outputs=node.op_type not in writing_float)}
    for site in (site for site in schemes if not site.is_weight):
        if touched.isdisjoint(values := sites.values(site.port)) and (node := _carrier(sites, values[0])):
            chosen.add(node)
            touched.update(_tensors(sites, node))
    _check_reach(sites, plan, touched)
    overrides = {
        str(value.name): _override(sites, plan, owners[value])
        if value in owners
        else [{"quant_type": QuantType.QUInt16}]
        for value in sorted(touched, key=lambda value: str(value.name))
    }
    types = {node.op_type for node in chosen}
    others = [node for node in sites.graph if node not in chosen and node.op_type in {*types, *PRODUCTS}]
    others = [node for node in others if node.op_type in types or node.name]
    activation = _commonest(_TYPES[storage(each.dtype)] for site, each in schemes.items() if not site.is_weight)
    return {
        "quant_format": QuantFormat.QDQ,
        "activation_type": activation,
        "weight_type": QuantType.QInt8,
        "per_channel": any(each.granularity == "channel" for each in schemes.values()),
        "op_types_to_quantize": sorted(types),
        "nodes_to_exclude": sites.names_to_exclude(others, chosen),
        "extra_options": {
            "TensorQuantOverrides": overrides,
            "OpTypesToExcludeOutputQuantization": sorted(writing_float),
            "ForceQuantizeNoInputCheck": True,
            "QDQKeepRemovableActivations": not all(_is_absorbed(plan, owners, node) for node in chosen),
            "UseQDQContribOps": sites.opset < _PER_AXIS or any(_is_4_bit(plan, site) for site in schemes),
        },
    }


def _objection(sites: FileSites, plan: Plan, site: Site) -> str | None:
    scheme, grid = plan.scheme(site), plan.grid(site)
    if not scheme.dtype.is_integer or scheme.group_size or scheme.dynamic:
        return f"quantize_static has no {scheme}. What fits is an integer dtype without groups, or fp32."
    if site.is_weight and sites.node(site).op_type in _NEVER:
        return f"quantize_static leaves {sites.node(site).op_type} in float. What fits is fp32."
    if scheme.granularity == "channel" and not (site.is_weight and sites.node(site).op_type in PRODUCTS):
        return "it has scales per channel only for the weights of convs and products. What fits is per_channel=False."
    if grid and is_narrow(grid) and (not site.is_weight or has_chosen_range(plan, site)):
        return f"it clips only at the ends of {storage(scheme.dtype).name.lower()}. What fits is that dtype."
    return None


def _owners(sites: FileSites, plan: Plan) -> dict[ir.Value, Site]:
    """For each tensor of the file that holds quantized values, the site whose grid they lie on."""
    layout, quantized = plan.layout, outline(plan).schemes
    owners: dict[ir.Value, Site] = {}
    for op in layout.ops:
        if op.result and op.grid and (site := layout.by_id[op.grid]) in quantized:
            owners |= dict.fromkeys(sites.values(op.result), site)
            if op.fused and op.fused_types[-1] in kinds.RELUS:  # the same grid before a relu changes no value
                owners |= dict.fromkeys(filter(None, sites.node_of(op.keys[-1]).inputs[:1]), site)
    owners |= {value: site for site in quantized for value in sites.values(site.port)}
    for node in sites.graph:  # the rows that are looked up in a table lie on its grid
        if node.op_type == "Gather" and node.inputs[0] in owners and node.inputs[0] is not None:
            owners.setdefault(node.outputs[0], owners[node.inputs[0]])
    return owners


def _tensors(sites: FileSites, node: ir.Node, *, outputs: bool = True) -> Iterator[ir.Value]:
    """The float tensors that the tool quantizes for this node. A bias follows its layer, and one number stays exact."""
    count = 1 if node.op_type in _WITH_SETTINGS else 2 if node.op_type in PRODUCTS else None
    for value in filter(None, (*node.inputs[:count], *node.outputs[: len(node.outputs) * outputs])):
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            if constant.dtype.is_floating_point() and constant.size > 1:
                yield value
        elif value.name in sites.dtypes and sites.dtypes[value.name].is_floating_point:
            yield value


def _chosen_nodes(sites: FileSites, plan: Plan, owners: dict[ir.Value, Site], required: set[ir.Node]) -> set[ir.Node]:
    """The layers with a quantized weight, and each other node whose tensors are all quantized."""
    names = Counter(node.name for node in sites.graph)

    def fits(node: ir.Node) -> bool:
        tensors = list(_tensors(sites, node))
        if node.op_type in _NEVER or node.domain or not tensors or not all(value in owners for value in tensors):
            return False
        grids = {each and each.key for each in (plan.quantizer(owners[value]) for value in tensors)}
        return len(grids) == 1 or node.op_type not in _KEEPING_THE_GRID

    fitting = {node for node in sites.graph if fits(node)} | required
    left_out = {(node.name, node.op_type) for node in sites.graph if node not in fitting}
    # Nodes that share a name, or have none, can be left out only with all of their type.
    mixed = {op_type for name, op_type in left_out if not name or names[name] > 1}
    return {node for node in fitting if node.op_type not in mixed} | required


def _carrier(sites: FileSites, value: ir.Value) -> ir.Node | None:
    """A node that can be chosen just to bring this tensor's quantizer along."""
    for node in (value.producer(), *value.consumers()):
        is_plain = node is not None and not node.domain and node.op_type not in (*PRODUCTS, *_NEVER, *_WITH_SETTINGS)
        if is_plain and node is not None and node.graph is sites.graph and node.op_type not in sites.mixed_up:
            return node
    return None


def _check_reach(sites: FileSites, plan: Plan, touched: set[ir.Value]) -> None:
    """A quantizer that only serves layers with float weights is dropped. Any other that no node brings is refused."""
    inexact = (site for site in outline(plan).schemes if not site.is_weight or math.prod(site.shape) > 1)
    missed = [site for site in inexact if touched.isdisjoint(sites.values(site.port))]
    idle = []
    for site in missed:
        value = sites.values(site.port)[0]
        if any(node is not None and node.op_type in PRODUCTS for node in (value.producer(), *value.consumers())):
            idle.append(site)
    reason = "it quantizes all tensors of a node or none, and each node here has one in float. What fits is fp32."
    refuse(OPENING, by_reason((site, reason) for site in missed if site not in idle))
    if idle:
        warn(
            f"ONNX Runtime's quantizer also leaves {listed([f'the {site.stub} of {site.name}' for site in idle])} in "
            "float, since the layer there runs in float. Set that to fp32 too, for error() to describe its file."
        )


def _override(sites: FileSites, plan: Plan, site: Site) -> list[dict[str, Any]]:
    quantizer = plan.quantizer(site)
    assert quantizer is not None
    plain, kind = quantizer.plain, storage(quantizer.dtype)
    assert isinstance(plain, Grid | Stored)
    scale = np.asarray(plain.scale.cpu() if isinstance(plain, Stored) else plain.scale, np.float32).reshape(-1)
    zero_point = np.asarray(plain.zero_point.cpu() if isinstance(plain, Stored) else plain.zero_point, int).reshape(-1)
    if isinstance(plain, Grid) and site.is_weight:
        scale = _with_ties_settled(plain, plan.statistics(site))
    is_factor = site.is_weight and sites.node(site).op_type in PRODUCTS
    if is_factor and not plan.is_given(site) and kind != (unsigned := weight_storage(quantizer.dtype, signed=False)):
        kind, zero_point = unsigned, zero_point + 128
    axis = {}
    if len(scale) > 1 and site.axis is not None:
        axis = {"axis": 1 - site.axis if sites.is_transposed(site) else site.axis}
    stored = kind.numpy() if kind.bitwidth > 4 else np.int8
    return [
        {"quant_type": _TYPES[kind], "scale": np.array(step), "zero_point": np.array(zero, stored), **axis}
        for step, zero in zip(scale, np.broadcast_to(zero_point, scale.shape), strict=True)
    ]


def _with_ties_settled(grid: Grid, statistics: Statistics) -> np.ndarray:
    """The largest weight of a symmetric grid lies half way between two codes, and the tool may pick the other one.

    So each such scale moves by a millionth, in the direction that gives that weight the simulation's code.
    """
    scale, zero_point = grid.scale.reshape(-1), grid.zero_point.reshape(-1)
    low, high = map(np.float32, (scale.size > 1 and statistics.channel_range) or statistics.range)
    steps = np.where(high > -low, high, low) * (np.float32(1) / scale)
    codes = np.clip(np.rint(steps), grid.qmin - zero_point, grid.qmax - zero_point)
    excess = np.abs(steps) - np.abs(codes)
    return np.where(np.abs(np.abs(excess) - 0.5) < 1e-3, scale * (1 + 2e-6 * excess), scale).astype(np.float32)


def _is_absorbed(plan: Plan, owners: dict[ir.Value, Site], node: ir.Node) -> bool:
    """The tool drops a relu or a clip unless told not to. That is right for a fused relu whose grid starts at zero."""
    if node.op_type not in _REMOVABLE:
        return True
    site = owners.get(node.outputs[0])
    grid = plan.grid(site) if site else None
    is_fused = node.op_type == "Relu" and site is owners.get(node.inputs[0])  # type: ignore[arg-type]
    return is_fused and grid is not None and bool(grid.zero_point == grid.qmin)


def _is_4_bit(plan: Plan, site: Site) -> bool:
    """Those need opset 21 or the runtime's own quantizer ops, and the tool converts no file for them."""
    return plan.dtype(site).bits <= 4


def _commonest(types: Iterator[QuantType]) -> QuantType:
    return Counter(types).most_common(1)[0][0]
