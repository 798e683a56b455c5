"""The float model's run on one batch, in which their tensors are looked for."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from qwidget.numerics.grid import Grid
from qwidget.ops import kinds
from qwidget.sites.given.onnx.coded import Mark
from qwidget.sites.given.onnx.likeness import best_factor, is_same, scaled
from qwidget.tape.tape import Call, Node, Tape

_REACH = 48  # calls; one fused node of theirs may stand for a few dozen


class Held(NamedTuple):
    """What one of their activations is in the float graph."""

    slot: int
    is_whole: bool = True  # it has the values of that slot; otherwise it was computed from them, and matches nothing
    factor: Tensor | None = None  # theirs is the float tensor times this
    marks: tuple[tuple[Mark, Tensor | None], ...] = ()  # the quantizers since then, each with the factor that it met
    grid: bytes = b""  # the key of the grid that its values lie on
    is_multiplied: bool = False  # the factor comes from a node of their own, and not from an earlier weight


class FloatRun(NamedTuple):
    tape: Tape
    values: Mapping[int, Tensor]

    def node(self, key: str) -> Node:
        return self.tape.nodes[self.tape.index[key]]

    def maker(self, slot: int) -> Node:
        return self.tape.nodes[self.tape.producer[slot]]

    def value(self, held: Held, like: Tensor) -> Tensor:
        """A copy of the float tensor, as their graph would hold it."""
        return scaled(self.values[held.slot].reshape(like.shape), held.factor).to(like.dtype, copy=True)

    def has_sizes(self, node: Node, results: Sequence[Tensor]) -> bool:
        return [self.values[slot].numel() for slot in node.outputs] == [x.numel() for x in results]

    def sole_reader(self, slot: int) -> Node | None:
        """The one call that reads this slot, if it reads no other activation."""
        readers = self.tape.readers[slot]
        node = self.tape.nodes[readers[0]] if len(readers) == 1 and readers[0] >= 0 else None
        is_alone = node is not None and len(node.outputs) == 1 and self.tape.activations & set(node.inputs) == {slot}
        return node if is_alone else None

    def following(self, held: Iterable[Held | None]) -> Iterator[Node]:
        """The calls after the latest of these slots, the nearest first."""
        tape, slots = self.tape, [each.slot for each in held if each is not None]
        if not slots:  # such as noise, or a lookup of positions
            yield from (node for node in tape.nodes if tape.activations.isdisjoint(node.inputs))
            return
        queue, seen = sorted((0, at) for at in tape.readers[max(slots)]), {-1}
        while queue and (len(seen) < _REACH or not queue[0][0]):
            depth, at = heapq.heappop(queue)
            if at not in seen:
                seen.add(at)
                yield tape.nodes[at]
                for reader in (each for slot in tape.nodes[at].outputs for each in tape.readers[slot]):
                    heapq.heappush(queue, (depth + 1, reader))

    def partners(self, call: Call, operands: Sequence[Tensor], held: Sequence[Held | None]) -> list[Node]:
        """The calls of the same type that read the same activations. One of the same name comes first."""

        def reads(node: Node, x: Tensor, source: Held) -> bool:
            if source.is_whole and source.slot in node.inputs:
                return True
            own = x if source.factor is None else x / source.factor
            return any(slot in self.tape.activations and is_same(own, self.values[slot]) for slot in node.inputs)

        sources = [(x, source) for x, source in zip(operands, held, strict=True) if source is not None]
        alike = [node for node in self.following(held) if node.call.op_type == call.op_type]
        direct = [node for node in alike if all(each.is_whole and each.slot in node.inputs for _, each in sources)]
        # Where they dropped a step that changes nothing, only the values tell.
        is_settled = any(node.call.key == call.key for node in direct)
        found = direct if is_settled else [node for node in alike if all(reads(node, *each) for each in sources)]
        if not found and call.key in self.tape.index:  # an operand differs, as a quantized mask may
            return [self.node(call.key)]
        return sorted(found, key=lambda node: node.scope.node not in call.key.split("|"))

    def readers_towards(self, slot: int, node: Node) -> list[int]:
        """The positions of the calls through which `slot` reaches `node`."""
        tape = self.tape
        found = {tape.index[node.call.key]}
        pending = [] if slot in node.inputs else list(found)
        while pending:
            later = (each for each in tape.nodes[pending.pop()].inputs if each > slot and each in tape.producer)
            new = {tape.producer[each] for each in later} - found
            found |= new
            pending += new
        return [at for at in tape.readers[slot] if at in found]

    def implied_by(self, slot: int, grid: Grid) -> list[Node]:
        """The calls after `slot` that a quantizer makes needless, as one whose range starts at zero does a ReLU."""
        passed: list[Node] = []
        count = 0
        while (node := self.sole_reader(slot)) is not None:
            is_clamp = node.call.op_type in (*kinds.RELUS, "clamp") and len(node.inputs) == 1
            low, high = (kinds.responsive_range(node.call) if is_clamp else None) or (1, -1)
            slack = grid.scale.max() / 2
            is_implied = low - slack <= grid.low.min() and grid.high.max() <= high + slack
            is_idle = node.call.op_type == kinds.BATCH_NORM and is_same(self.values[node.outputs[0]], self.values[slot])
            if not is_implied and not is_idle:
                break
            passed.append(node)
            slot, count = node.outputs[0], len(passed) if is_implied else count
        return passed[:count]

    def find(self, y: Tensor, slots: Iterable[int], factors: Sequence[Tensor | None] | None) -> Held | None:
        """The first of `slots` that holds `y`, up to one of `factors`. With None, to any factor for each channel."""
        for slot in slots:
            if y.numel() == self.values[slot].numel():
                ours = self.values[slot].reshape(y.shape)
                for factor in _channel_factors(y, ours) if factors is None else factors:
                    if is_same(y, scaled(ours, factor)):
                        return Held(slot, True, factor)
        return None


def _channel_factors(theirs: Tensor, ours: Tensor) -> list[Tensor]:
    axes = dict.fromkeys((theirs.dim() - 1, 1) if theirs.is_floating_point() and theirs.dim() > 1 else ())
    return [best_factor(theirs, ours, (axis,)) for axis in axes if theirs.numel() > theirs.shape[axis]]
