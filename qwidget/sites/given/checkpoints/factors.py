"""Recovering the factors that SmoothQuant or AWQ moved between layers, of which a checkpoint keeps no record.

Such a tool multiplies the columns of a layer by s, and divides by s whatever makes that layer's input. Where that is a
norm, the two models' gains give s exactly. Where it is another layer, s is fitted to the two quantized weights, and
counts only if both show it: a wrong scale in one of them is a fault, and must stay one. In either case the columns'
factors are worked out from those of the maker, so that the two cancel and the simulation is their model.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qwidget.sites.given.checkpoints.carrying import Change, carry, made_up
from qwidget.sites.given.checkpoints.pairing import Pairing
from qwidget.sites.given.checkpoints.weights import Comparison, Estimate, LayerPair, compare
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Tape

_BEYOND_NOISE = 3.0  # a spread of factors this many times their variance is worth following
_DISAGREEMENT = 0.3  # the most that the two sides may differ, as a share of their energy; unrelated ones have 1
_OFFSET = 0.15  # in logarithms: clipping and rounding shrink a weight by less than this
_STRAY = 25.0  # times their variance, beyond which the two sides contradict each other in a channel


@dataclass
class Factors:
    """Their weight is ours times `rows` and `columns`, apart from rounding. Most layers have neither."""

    rows: dict[LayerPair, Tensor] = field(default_factory=dict)
    columns: dict[LayerPair, Tensor] = field(default_factory=dict)
    likeness: dict[LayerPair, float] = field(default_factory=dict)


class Recovery:
    def __init__(self, graph: Graph, pairs: Sequence[LayerPair], pairing: Pairing, caches: Collection[str]) -> None:
        """`caches` names the outputs that may hold a tensor with a factor in it."""
        self._graph, self._pairs, self._pairing, self._caches = graph, pairs, pairing, caches
        self._at = {pair.site.port.key: pair for pair in pairs}
        self._gains = [self._changed_constants(tape) for tape in graph.tapes]

    def factors(self) -> Factors:
        found = Factors(columns=self._columns({}))
        compared = {pair: self._compare(pair, found) for pair in self._pairs if pair.differs}
        is_open = {pair for pair, each in compared.items() if pair.is_linear and _may_have_factors(each.columns)}
        for maker in (pair for pair in compared if pair.is_linear and is_open):
            if not _may_have_factors(compared[maker].rows):
                continue
            channels = {reader: each for reader, each in self._channels_from(maker).items() if reader in is_open}
            readers = [(compared[reader].columns, each) for reader, each in channels.items()]
            if readers and (rows := _agreed(compared[maker].rows, readers)) is not None:
                found.rows[maker] = rows.to(maker.tape.values[maker.node.outputs[0]].device)
                for reader, each in channels.items():  # it may be the maker for a later layer
                    found.columns[reader] = found.columns.get(reader, 1) / found.rows[maker][each]
                    compared[reader] = self._compare(reader, found)
        if found.rows:
            found.columns = self._columns(found.rows)
        found.likeness = {pair: each.likeness for pair, each in compared.items()}
        return found

    def _compare(self, pair: LayerPair, found: Factors) -> Comparison:
        return compare(pair.ours(), pair.theirs(), found.columns.get(pair))

    def _changed_constants(self, tape: Tape) -> dict[int, Callable[[], Change]]:
        """The float tensors that they have changed, but for the weights and biases of layers."""
        of_layers: set[str] = set()
        for pair in (each for each in self._pairs if each.site.port.key in tape.index):
            slot = tape.slot(pair.site.port)
            of_layers.update(tape.parameters.get(slot, ()) if slot is not None else ())
            of_layers.update([pair.tape.constants[pair.bias_slot].name] if pair.bias_slot is not None else ())
        found: dict[int, Callable[[], Change]] = {}
        for slot, held in tape.constants.items():
            name = self._pairing.name_of(held)
            if held.name not in of_layers and (theirs := self._pairing.changed(name, held.frozen)) is not None:
                if not theirs.is_floating_point() or not tape.is_float(slot):
                    raise self._pairing.mismatch(f"they differ in {held.name}")
                # llm-compressor holds Gemma's gains as 1 + w while it works. That rounds them, and moves nothing.
                if not torch.equal(((held.frozen.float() + 1).to(theirs.dtype).float() - 1).to(theirs.dtype), theirs):
                    found[slot] = functools.partial(Change, held.frozen.float(), theirs.float(), held.name)
        return found

    def _columns(self, rows: Mapping[LayerPair, Tensor]) -> dict[LayerPair, Tensor]:
        """What undoes the changed gains and these rows' factors, in the layers that they reach."""
        found: dict[LayerPair, Tensor] = {}
        for tape, gains in zip(self._graph.tapes, self._gains, strict=True):
            starts = dict(gains)
            for pair, factors in rows.items():
                if pair.site.port.key in tape.index:
                    slot = tape.nodes[tape.index[pair.site.port.key]].outputs[0]
                    starts[slot] = functools.partial(_scaled, tape, slot, factors, pair.site.name)
            answers = {slot for name, slot in tape.outputs.items() if name not in self._caches}
            for change, slot, node in carry(tape, starts, self._at):
                if node is None and slot in tape.outputs.values() and slot not in answers:
                    continue
                reader = None if node is None else self._at[node.call.key]
                is_input = node and reader and reader.is_linear and node.inputs[reader.input_position] == slot
                if reader is None or not is_input or (moved := change.factors()) is None:
                    raise self._pairing.mismatch(
                        f"they differ in {change.origin}, and not by a factor that the next layers take back",
                        " If you did, the tool smoothed layers that do not follow one another, which breaks the "
                        "model: check its mappings.",
                    )
                if change.plain.numel() and not torch.allclose(moved, torch.ones_like(moved), rtol=1e-6):
                    found.setdefault(reader, 1 / moved)
        for pair in self._pairs:
            if (own := pair.layer.input_factor) is not None:
                found[pair] = found.get(pair, 1) / own.to(pair.tape.values[pair.node.outputs[0]].device)
        return found

    def _channels_from(self, maker: LayerPair) -> dict[LayerPair, Tensor]:
        """The layers that a factor on the maker's rows reaches as a factor, each with the row behind each column."""
        tape, slot = maker.tape, maker.node.outputs[0]
        count = tape.values[slot].shape[-1]
        marks = 1 + torch.arange(count, dtype=torch.float32, device=tape.values[slot].device) / count

        def rows_in(ratio: Tensor) -> Tensor | None:
            rows = (ratio - 1) * count
            whole = rows.round().clamp(0, count - 1)
            is_marked = rows.numel() and ((rows - whole).abs().nan_to_num(0) < max(count * 4e-6, 1e-3)).all()
            return whole.long() if is_marked else None

        starts = {slot: functools.partial(_scaled, tape, slot, marks, maker.site.name)}
        found = {}
        for change, _, node in carry(tape, starts, self._at, lambda c: rows_in(c.changed / c.plain) is not None):
            moved = None if node is None else change.factors()
            if node is not None and moved is not None and (rows := rows_in(moved)) is not None:
                found[self._at[node.call.key]] = rows.cpu()
        return found


def _scaled(tape: Tape, slot: int, factors: Tensor, origin: str) -> Change:
    values = made_up(tape, slot)
    return Change(values, values * factors, origin)


def _may_have_factors(estimate: Estimate) -> bool:
    known = estimate.log[estimate.variance.isfinite()]
    return _is_lost(estimate) or _spread(estimate) > _BEYOND_NOISE or bool(known.mean().abs() > _OFFSET)


def _is_lost(estimate: Estimate) -> bool:
    """Whether the weight is so unlike the float one that it tells nothing, as when it is another layer's."""
    return 2 * int(estimate.variance.isfinite().sum()) < len(estimate.log)


def _spread(estimate: Estimate) -> float:
    """The variance of the factors, over that which rounding alone would give them."""
    log, variance = (each[estimate.variance.isfinite()] for each in estimate)
    return float(log.var() / variance.mean()) if len(log) > 1 else 0.0


def _agreed(made: Estimate, readers: Sequence[tuple[Estimate, Tensor]]) -> Tensor | None:
    """The factors of a layer's rows, if the columns that read those rows have the inverse ones."""
    weights, sums = torch.zeros_like(made.log), torch.zeros_like(made.log)
    is_read = torch.zeros_like(made.log, dtype=torch.bool)
    for columns, rows in readers:
        weights.index_add_(0, rows, 1 / columns.variance)
        sums.index_add_(0, rows, -columns.log / columns.variance)
        is_read[rows] = True
    read = Estimate((sums / weights).nan_to_num(0), 1 / weights)
    sides = [Estimate(side.log[is_read], side.variance[is_read]) for side in (made, read)]
    if any(map(_is_lost, sides)):  # then the other side decides, so that mending the lost one is enough
        sound = (whole for whole, side in zip((made, read), sides, strict=True) if not _is_lost(side))
        found = next((each for each in sound if _spread(each) > 2 * _BEYOND_NOISE), None)
        return None if found is None else torch.where(is_read, found.log, 0).exp().float()
    is_known = made.variance.isfinite() & read.variance.isfinite()
    a, b = made.log[is_known], read.log[is_known]
    if len(a) < is_read.sum() / 2 or not (
        _are_alike(a, b) or (len(a) >= 16 and _are_alike(a - a.mean(), b - b.mean()))
    ):
        return None
    # Where the sides contradict each other, one has a wrong scale. Either can be mended, but it must be only one.
    first, second = made.log, read.log
    if (offset := (a - b).median()).abs() > _OFFSET:  # AWQ centres its factors on 1
        is_first_sound = (a.max() + a.min()).abs() < (b.max() + b.min()).abs()
        first, second = (first, second + offset) if is_first_sound else (first - offset, second)
    mean = ((first / made.variance + second / read.variance) / (1 / made.variance + 1 / read.variance)).nan_to_num(0)
    is_stray = (first - second).square() > (_STRAY * (made.variance + read.variance)).clamp_min(_OFFSET**2)
    middle = mean[is_known].median()
    milder = torch.where((first - middle).abs() < (second - middle).abs(), first, second)
    return torch.where(is_read, torch.where(is_stray, milder, mean), 0).exp().float()


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """A few channels with a wrong scale must not hide the agreement of the rest."""
    kept = (a - b).abs().argsort()[: len(a) - len(a) // 16]
    return any(
        bool((x - y).square().sum() < _DISAGREEMENT * (x.square() + y.square()).sum())
        for x, y in ((a, b), (a[kept], b[kept]))
    )
