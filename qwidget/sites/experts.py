"""Mixtures of experts: their routers, and the experts that calibration hardly reached."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from qwidget.model.experts import STACKED_EXPERT, block_of, expert_of
from qwidget.ops import kinds
from qwidget.sites.layout import Layout, Op, Site
from qwidget.tape.tape import Port

FEW_TOKENS = 32
"""Below this, an expert's own tokens say too little for a range or a repair."""


def routers(ops: Sequence[Op]) -> set[str]:
    """The modules of the layers that choose among experts, and of those that weigh a shared expert by one number."""
    blocks = tuple({block for op in ops if (block := block_of(op.module)) is not None})
    inside = {op.name: op for op in ops if f"{op.module}.".startswith(blocks) and not op.expert}
    layers = {op for op in inside.values() if op.op_type in kinds.LINEAR_LAYERS and op.shape[-1:] == (1,)}
    deciding = {op.name for op in inside.values() if op.op_type in kinds.ORDERINGS}
    for op in reversed(inside.values()):
        if op.name in deciding and op.op_type in kinds.GEMMS:
            layers.add(op)
        elif op.name in deciding:
            deciding.update(op.sources)
    return {op.module for op in layers}


def routing_ports(layout: Layout) -> dict[Port, str]:
    """The results that say which row of a stack's experts belongs to which token, each with the path of its stack."""
    sorts = [op for op in layout.ops if op.op_type == "sort" and STACKED_EXPERT in op.classes]
    return {Port(op.keys[0], position): op.module for op in sorts for position in (0, 1)}


def rerouted(layout: Layout, one: Mapping[Port, Tensor], other: Mapping[Port, Tensor]) -> set[Op]:
    """The ops inside stacks whose rows belong to other tokens in the two runs, and so cannot be compared."""
    stacks = {
        stack
        for port, stack in routing_ports(layout).items()
        if port not in one or port not in other or not torch.equal(one[port], other[port])
    }
    return {op for op in layout.ops if STACKED_EXPERT in op.classes and (op.siblings or op.module) in stacks}


def count_tokens(layout: Layout, rows: Mapping[str, int], modules: Mapping[nn.Module, str]) -> dict[str, int]:
    """For each expert with a linear layer, from the `rows` that each call got. `modules` has those that never ran."""
    by_layer = Counter({path: 0 for module, path in modules.items() if isinstance(module, nn.Linear)})
    for op in layout.ops:
        if op.op_type in kinds.LINEAR_LAYERS:
            by_layer[op.module] += rows.get(op.keys[0], 0)
    tokens: dict[str, int] = {}
    for module, count in by_layer.items():
        if expert := expert_of(module):
            tokens[expert] = max(tokens.get(expert, 0), count)
    return tokens


def rare_experts(tokens: Mapping[str, int]) -> dict[str, int]:
    """Those with too few tokens, the rarest first."""
    return dict(sorted(((name, n) for name, n in tokens.items() if n < FEW_TOKENS), key=lambda each: each[1]))


def pooled_experts(layout: Layout, tokens: Mapping[str, int]) -> set[str]:
    """The rare experts that take their layer's ranges.

    Those of a language model are alike. Others may each work on a scale of their own, so they keep what they have seen.
    """
    are_alike = any(op.is_stacked_expert or op.op_type in kinds.LOOKUPS for op in layout.ops)
    return {name for name, count in rare_experts(tokens).items() if are_alike or not count}


def with_pooled_ranges(layout: Layout, tokens: Mapping[str, int]) -> Layout:
    """A pooled range covers what all the experts of the layer saw at the same step."""

    def step(site: Site) -> object:
        return site.op.siblings, site.name.removeprefix(site.op.expert or ""), site.stub

    rare = pooled_experts(layout, tokens)
    calibrated = [site for site in layout.sites if site.op.expert and site.observes and not site.given]
    ports: dict[object, dict[Port, None]] = {}
    for site in calibrated:
        ports.setdefault(step(site), {}).update(dict.fromkeys(site.observes))
    pools = {key: tuple(each) for key, each in ports.items()}
    pooled = {
        site: dataclasses.replace(site, observes=pools[step(site)], is_pooled=True)
        for site in calibrated
        if site.op.expert in rare
    }
    return dataclasses.replace(layout, sites=tuple(pooled.get(site, site) for site in layout.sites))
