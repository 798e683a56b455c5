"""Whether the values of a checkpoint are those of the float model, apart from rounding and moved factors.

A few layers that are quite unlike their float weights are a fault to be found, so they are not refused.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.numerics.stored import Stored
from qwidget.ops import kinds
from qwidget.sites.given.checkpoints.factors import Factors
from qwidget.sites.given.checkpoints.pairing import Pairing, is_close, looks_rotated
from qwidget.sites.given.checkpoints.weights import LayerPair, compare
from qwidget.tape.graph import Graph

_ALIKE = 0.5  # a cosine; two bits still give about 0.8
_SAMPLED = 32
_STEPS = 4  # a float weight that took a factor or two was rounded as often


def check_sites(graph: Graph, pairs: Sequence[LayerPair], pairing: Pairing) -> None:
    """What can be told before the factors are known."""
    for pair in pairs:
        if pair.floats is not None and not pair.is_linear:
            if pair.node.call.op_type in kinds.LOOKUPS and looks_rotated(pair.ours(), pair.theirs()):
                raise _rotated(pair, pairing)
            raise pairing.mismatch(f"they differ in the float weight of {pair.site.name}")
    placed = {pair.site.tie for pair in pairs if pair.stored is not None}
    for held in (held for tape in graph.tapes for slot, held in tape.constants.items() if tape.readers[slot]):
        if pairing.is_quantized(pairing.name_of(held, held.name.rpartition(".")[0])) and held.name not in placed:
            raise QwidgetError(
                f"{held.name} is quantized, and the model uses it in a way that qwidget has no site for."
            )


def check_values(pairs: Sequence[LayerPair], factors: Factors, pairing: Pairing) -> None:
    strangers = [pair for pair in pairs if pair.stored is not None and factors.likeness[pair] < _ALIKE]
    # One layer that is turned on one side is a fault. If another turns back on the other side, it was meant.
    by_rows = next((pair for pair in strangers if _has_same_angles(pair.ours().T, pair.theirs().T)), None)
    if by_rows and any(_has_same_angles(pair.ours(), pair.theirs()) for pair in strangers if pair is not by_rows):
        raise _rotated(by_rows, pairing)
    is_wrong_pair = 2 * len(strangers) > sum(pair.stored is not None for pair in pairs) and not all(
        _is_swapped(pair, strangers, factors) for pair in strangers
    )
    for pair in pairs:
        if is_wrong_pair and pair in strangers:
            raise pairing.mismatch(f"the quantized weight of {pair.site.name} has nothing in common with the float one")
        if pair.floats is not None or (pair.stored is None and pair in factors.columns):
            ours, theirs = pair.ours(), pair.theirs()
            rows = factors.rows[pair][:, None] if pair in factors.rows else 1
            if not _is_near((ours * rows * factors.columns.get(pair, 1)).to(ours.dtype), theirs):
                raise pairing.mismatch(f"they differ in the float weight of {pair.site.name}")


def _rotated(pair: LayerPair, pairing: Pairing) -> QwidgetError:
    return QwidgetError(
        f"Cannot analyse {pairing.contents.name}. It is rotated, as after SpinQuant or QuaRot: {pair.site.name} shows "
        "it. Its layers no longer match those of the float model, so qwidget cannot tell which is to blame."
    )


def _has_same_angles(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the first rows have the same products with one another, as they keep under a rotation."""
    x, y = ((rows @ rows.T).triu(1).flatten() for rows in (ours[:_SAMPLED].float(), theirs[:_SAMPLED].float()))
    return float(torch.cosine_similarity(x, y, dim=0)) > 0.9


def _is_swapped(pair: LayerPair, others: Sequence[LayerPair], factors: Factors) -> bool:
    theirs, peers = pair.theirs(), (each for each in others if each.site.shape == pair.site.shape)
    return any(compare(each.ours(), theirs, factors.columns.get(each)).likeness >= _ALIKE for each in peers)


def _is_near(ours: Tensor, theirs: Tensor) -> bool:
    """Gains in 16 bits give the factors only as precisely, whatever the dtype of the weight."""
    coarsest = torch.finfo(torch.bfloat16).eps
    return is_close(ours, theirs, _STEPS) or bool((theirs.float() - ours).norm() <= coarsest * ours.float().norm())


def with_their_bias(pair: LayerPair, factors: Factors, pairing: Pairing) -> Stored | None:
    """Their weight, and how their bias differs on the float model's scale. Some tools correct it, or add one."""
    rows = factors.rows.get(pair)
    if pair.bias_slot is None:
        added = pair.names[0].removesuffix("weight") + "bias" if len(pair.names) == 1 else None
        has_place = kinds.bias_position(pair.node.call.op_type) == len(pair.node.inputs)
        if not has_place or not added or added not in pairing.contents.tensors or added in pairing.theirs.values():
            return pair.stored
        theirs = pairing.contents.tensors[added].to(pair.ours().device, copy=True)
        ours = torch.zeros_like(theirs)
    else:
        held = pair.tape.constants[pair.bias_slot]
        ours, changed = held.frozen, pairing.changed(pairing.name_of(held, pair.site.op.module), held.frozen)
        theirs = ours if changed is None else changed
    restored = theirs if rows is None else theirs / rows
    if torch.equal(ours, restored) or (pair.stored is None and _is_near(ours, restored)):
        return pair.stored
    if pair.stored is None:
        raise pairing.mismatch(f"they differ in the bias of {pair.site.name}")
    return pair.stored.with_bias_shift(ours.float() - restored.float(), theirs)
