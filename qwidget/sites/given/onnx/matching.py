"""Finding, for each call of their graph, the call of the float graph that it stands for.

Their graph runs on a batch for which all float values are known. Each of its results is looked for among the float
values that follow its operands, and is then replaced by the value that was found. So no error builds up, and a call
without weights has to match exactly.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.given.onnx.coded import Coded, Mark
from qwidget.sites.given.onnx.layers import Pair, along_channels, pair_layer, sole_reader
from qwidget.sites.given.onnx.likeness import best_factor, distance, is_same, scaled, shrunk
from qwidget.tape.graph import producer_of
from qwidget.tape.tape import Call, Node, Port, Tape, map_arguments, tensors_in

_REACH = 48  # float calls; one fused node of theirs may stand for a few dozen
_NEAR = 0.3


class Held(NamedTuple):
    """What one of their activations is in the float graph."""

    slot: int
    is_whole: bool = True  # it has the values of that slot; otherwise it was computed from them, and matches nothing
    factor: Tensor | None = None  # theirs is the float tensor times this
    marks: tuple[tuple[Mark, Tensor | None], ...] = ()  # the quantizers since then, each with the factor that it met
    grid: bytes = b""  # the key of the grid that its values lie on


class Matching:
    """An interceptor for their graph. `tape` and `values` are the float model's, on the same batch."""

    def __init__(
        self,
        tape: Tape,
        values: Mapping[int, Tensor],
        marks: Mapping[str, Mark],
        coded: Mapping[int, Coded],
        *,
        may_move_factors: bool,
    ) -> None:
        self.tape, self.values = tape, values
        self.pairs: dict[tuple[str, int], Pair] = {}
        self.uses: dict[int, dict[int, Held]] = defaultdict(dict)  # how each slot reaches each call, or -1 the outputs
        self.results: dict[Port, Held] = {}  # by their port
        self.absorbed: dict[str, str] = {}  # a float call that their graph lacks, and the call before it
        self.lone_weights: list[str] = []
        self.lone_marks: list[str] = []
        self.differing: list[str] = []  # the keys of float calls that they compute otherwise, with no quantizer
        self._marks, self._coded, self._may_move_factors = marks, dict(coded), may_move_factors
        self._held: dict[int, Held] = {}
        self._alive: list[Tensor] = []  # so that no other tensor takes one of the ids

    def __call__(self, call: Call, operands: list[Tensor]) -> Any:
        result, kind = call.run(operands), kinds.kind_of(call, len(operands))
        held = [self._held.get(id(x)) for x in operands]
        if kind is Kind.INPUT:
            return self._note(result, Held(self.tape.nodes[self.tape.index[call.key]].outputs[0]))
        if kind is Kind.MARKER:
            result = self._mark(self._marks[call.args[1]], result, held[0])
            if held[0] is not None and held[0].is_whole:
                self.results[Port(call.key)] = self._held[id(result)]
            return result
        if kind is Kind.FILL or not tensors_in(result):
            return result
        if not any(held) and not kinds.makes_activation(call, kind):
            return self._move_constant(call, kind, operands, result)
        found = (
            self._layer(call, operands, held, result) if call.op_type in kinds.AFFINE and not any(held[1:]) else None
        )
        found = found or self._other(call, kind, operands, held, tensors_in(result))
        self.results |= {Port(call.key, position): each for position, (_, each) in enumerate(found) if each.is_whole}
        tensors = iter([self._note(x, each) for x, each in found])
        return map_arguments(result, Tensor, lambda _: next(tensors))

    def _note(self, x: Tensor, held: Held) -> Tensor:
        x = x.view_as(x) if id(x) in self._held else x
        self._held[id(x)] = held
        self._alive.append(x)
        return x

    def finish(self, theirs: Tape) -> None:
        """Note how the graph's outputs leave, once their tape is complete."""
        for slot in theirs.outputs.values():
            held = self.results.get(producer_of(theirs, slot) or Port(""))
            if held is not None:
                self.uses[held.slot][-1] = held
                if held.factor is not None:
                    self.differing.append(self.tape.nodes[self.tape.producer[held.slot]].call.key)

    def _move_constant(self, call: Call, kind: Kind, operands: list[Tensor], result: Any) -> Any:
        coded = self._coded.get(id(operands[0])) if operands else None
        for position, x in enumerate(tensors_in(result) if coded and kind is Kind.MOVE else ()):
            move = lambda each, at=position: tensors_in(call.run([each, *operands[1:]]))[at]  # noqa: E731
            self._coded[id(x)] = coded if call.op_type in kinds.CASTS else coded.moved(move)  # type: ignore[union-attr,assignment]
            self._alive.append(x)
        return result

    def _mark(self, mark: Mark, x: Tensor, held: Held | None) -> Tensor:
        if held is None:  # a constant
            if mark.grid is not None and mark.grid.dtype.scaled:
                coded = Coded.rounded(mark.name, mark.grid, x)
                self._alive.append(x := coded.values.to(x.dtype))
                self._coded[id(x)] = coded
            return x
        if mark.grid is not None and held.grid == mark.key:  # quantizing again changes nothing
            return self._note(x, held)
        if not held.is_whole:
            self.lone_marks.append(mark.name)
            return self._note(x, held)
        if not held.marks and (slot := self._past_implied_clamp(held.slot, mark)) != held.slot:
            held = held._replace(slot=slot)
            x = self._float_value(held, x)
        return self._note(x, held._replace(marks=(*held.marks, (mark, held.factor)), grid=mark.key))

    def _past_implied_clamp(self, slot: int, mark: Mark) -> int:
        """A quantizer whose range starts at zero does the work of a ReLU, so they leave the ReLU out."""
        end, passed = slot, []
        while mark.grid is not None and (node := sole_reader(self.tape, slot)) is not None:
            is_clamp = node.call.op_type in (*kinds.RELUS, "clamp") and len(node.inputs) == 1
            low, high = (kinds.responsive_range(node.call) if is_clamp else None) or (1, -1)
            is_implied = low - 1e-6 <= mark.grid.low.min() and mark.grid.high.max() <= high + mark.grid.scale.max() / 2
            is_idle = node.call.op_type == kinds.BATCH_NORM and is_same(self.values[node.outputs[0]], self.values[slot])
            if not is_implied and not is_idle:
                break
            passed.append((node.call.key, self.tape.nodes[self.tape.producer[slot]].call.key))
            slot = node.outputs[0]
            if is_implied:
                end = slot
                self.absorbed.update(passed)
        return end

    def _float_value(self, held: Held, like: Tensor) -> Tensor:
        return scaled(self.values[held.slot].reshape(like.shape), held.factor).to(like.dtype, copy=True)

    def _following(self, held: Sequence[Held | None]) -> Iterator[Node]:
        """The float calls after the latest of these slots, the nearest first."""
        slots = [each.slot for each in held if each is not None]
        if not slots:  # such as noise, or a lookup of positions
            yield from (node for node in self.tape.nodes if self.tape.activations.isdisjoint(node.inputs))
        queue, seen = [(0, at) for at in self.tape.readers[max(slots)]] if slots else [], {-1}
        while queue and len(seen) < _REACH:
            depth, at = heapq.heappop(queue)
            if at not in seen:
                seen.add(at)
                yield self.tape.nodes[at]
                for reader in (each for slot in self.tape.nodes[at].outputs for each in self.tape.readers[slot]):
                    heapq.heappush(queue, (depth + 1, reader))

    def _partners(self, call: Call, operands: list[Tensor], held: list[Held | None]) -> list[Node]:
        """The float calls of the same type that read the same activations. One of the same name comes first."""

        def reads(node: Node, x: Tensor, source: Held) -> bool:
            if source.is_whole and source.slot in node.inputs:
                return True
            own = x if source.factor is None else x / source.factor
            return any(slot in self.tape.activations and is_same(own, self.values[slot]) for slot in node.inputs)

        found = [
            node
            for node in self._following(held)
            if node.call.op_type == call.op_type
            and all(reads(node, x, source) for x, source in zip(operands, held, strict=True) if source is not None)
        ]
        return sorted(found, key=lambda node: node.call.key != call.key)

    def _layer(
        self, call: Call, operands: list[Tensor], held: list[Held | None], y: Tensor
    ) -> list[tuple[Tensor, Held]] | None:
        def fits(node: Node) -> bool:
            is_like = node.call.op_type == call.op_type and self.tape.activations.isdisjoint(node.inputs[1:])
            return is_like and (self.values[node.inputs[1]].shape, self.values[node.outputs[0]].numel()) == sizes

        sizes, factor = (operands[1].shape, y.numel()), held[0].factor if held[0] else None
        near = list(filter(fits, self._partners(call, operands, held)))
        free = (node for node in self.tape.nodes if (node.call.key, 1) not in self.pairs and fits(node))
        pairs = [
            pair_layer(self.tape, self.values, each, operands, factor, self._may_move_factors) for each in near or free
        ]
        if not near:  # their input is not the float one, so only the weight can tell
            pairs = [pair for pair in pairs if pair.error < _NEAR]
        elif min(pair.error for pair in pairs) > _NEAR:  # a damaged weight cannot tell, so its name or the order does
            pairs = [pair for pair in pairs if (pair.key, 1) not in self.pairs][:1]
        if not pairs:
            return None
        pair = min(pairs, key=lambda each: (each.error, (each.key, 1) in self.pairs))
        pair.coded = self._coded.get(id(operands[1]))
        self.pairs[pair.key, 1] = pair
        keys = (pair.key, *pair.folded)
        self.absorbed.update(zip(keys[1:], keys, strict=False))
        node, last = (self.tape.nodes[self.tape.index[key]] for key in (keys[0], keys[-1]))
        self._use(held, node)
        result = Held(last.outputs[0], True, None if pair.rows is None else along_channels(node, pair.rows, y))
        y = self._float_value(result, y)
        if pair.lacks_bias and not pair.folded:
            bias = along_channels(node, self.values[node.inputs[2]], y)
            return [(y - scaled(bias, result.factor), result._replace(is_whole=not bias.any()))]
        return [(y, result)]

    def _other(
        self, call: Call, kind: Kind, operands: list[Tensor], held: list[Held | None], results: list[Tensor]
    ) -> list[tuple[Tensor, Held]]:
        coded = {at: self._coded[id(x)] for at, x in enumerate(operands) if id(x) in self._coded}
        partners = [node for node in self._partners(call, operands, held) if self._has_sizes(node, results)]
        factors = self._carried_factors(call, kind, operands, held, results[0])
        node, factor = (None, None) if coded else self._exact(partners, results[0], factors)
        source = max((each for each in held if each), key=lambda each: (each.slot, len(each.marks)), default=None)
        if node is None and not coded and source is not None:
            own = self.values[source.slot]
            if len(results) == 1 and (
                fit := _exact_factor(results[0], own, factors)
            ):  # a step that the float graph lacks
                return [(results[0], source._replace(is_whole=True, factor=fit[0]))]
            sized = [node for node in self._following(held) if self._has_sizes(node, results)]
            node, factor = self._exact(sized, results[0], factors)
            if node is None and call.op_type in (*kinds.NORMS, *kinds.ARITHMETIC):
                node, factor = self._exact(partners, results[0], [], estimate=True)
            if node is None and call.op_type in ("mul", "div") and (fit := _exact_factor(results[0], own, [], True)):
                return [(results[0], source._replace(factor=fit[0], grid=b""))]
        if node is None and partners:
            apart = {id(each): distance(results[0], self.values[each.outputs[0]]) for each in partners}
            nearest = min(partners, key=lambda each: apart[id(each)])
            is_named = partners[0].call.key == call.key
            node = (
                partners[0] if is_named else nearest if coded or source is None or apart[id(nearest)] < _NEAR else None
            )
            if node is not None:
                self._pair_constants(node, operands, held, coded)
        if node is None:
            return self._unmatched(kind, held, source, coded, results)
        self._use(held, node)
        grid = held[0].grid if kind is Kind.MOVE and held[0] and call.op_type != "pad" else b""
        found = [Held(slot, True, factor, (), grid) for slot in node.outputs]
        return [(self._float_value(each, x), each) for x, each in zip(results, found, strict=True)]

    def _has_sizes(self, node: Node, results: list[Tensor]) -> bool:
        return [self.values[slot].numel() for slot in node.outputs] == [x.numel() for x in results]

    def _exact(
        self, nodes: list[Node], y: Tensor, factors: list[Tensor | None], *, estimate: bool = False
    ) -> tuple[Node | None, Tensor | None]:
        fits = ((node, _exact_factor(y, self.values[node.outputs[0]], factors, estimate)) for node in nodes)
        return next(((node, fit[0]) for node, fit in fits if fit), (None, None))

    def _carried_factors(
        self, call: Call, kind: Kind, operands: list[Tensor], held: list[Held | None], y: Tensor
    ) -> list[Tensor | None]:
        """Those that the result may have, given those of the operands."""
        factors = [each.factor for each in held if each and each.factor is not None]
        if kind is Kind.MOVE and held[0] and held[0].factor is not None:
            moved = tensors_in(call.run([held[0].factor.expand_as(operands[0]).contiguous(), *operands[1:]]))[0]
            factors.append(shrunk(moved))
        sizes = [zip(reversed(each.shape), reversed(y.shape), strict=False) for each in factors]
        fitting = (each for each, pairs in zip(factors, sizes, strict=True) if all(a in (1, b) for a, b in pairs))
        return [None, *(each for each in fitting if each.dim() <= y.dim())]

    def _pair_constants(
        self, node: Node, operands: list[Tensor], held: list[Held | None], coded: Mapping[int, Coded]
    ) -> None:
        theirs = [at for at, each in enumerate(held) if each is None]
        ours = [at for at, slot in enumerate(node.inputs) if slot not in self.tape.activations]
        for at, position in itertools.zip_longest(theirs, ours):
            value = None if position is None else self.values[node.inputs[position]]
            if at in coded and (value is None or value.numel() != operands[at].numel()):
                self.lone_weights.append(coded[at].name)
            elif at in coded and value is not None:
                arranged = coded[at].moved(lambda x, shape=value.shape: x.reshape(shape))  # type: ignore[misc]
                self.pairs[node.call.key, position] = Pair(
                    node.call.key, position, arranged, distance(operands[at], value)
                )
        if not coded and any(held) and not self._corrects_bias(node, [operands[at] for at in theirs], ours):
            self.differing.append(node.call.key)

    def _corrects_bias(self, node: Node, theirs: list[Tensor], ours: list[int]) -> bool:
        """A tool that corrects the bias of a layer changes the constant of the `Add` after it."""
        if node.call.op_type != "add" or len(theirs) != 1 or len(ours) != 1 or len(node.inputs) != 2:
            return False
        layer = self.tape.nodes[self.tape.producer[node.inputs[1 - ours[0]]]]
        pair, bias = self.pairs.get((layer.call.key, 1)), self.values[node.inputs[ours[0]]]
        if pair is None or layer.call.op_type not in kinds.AFFINE or bias.numel() != theirs[0].numel():
            return False
        pair.bias_error = (bias.flatten() - theirs[0].flatten()).float() + (
            0 if pair.bias_error is None else pair.bias_error
        )
        return True

    def _unmatched(
        self,
        kind: Kind,
        held: list[Held | None],
        source: Held | None,
        coded: Mapping[int, Coded],
        results: list[Tensor],
    ) -> list[tuple[Tensor, Held]]:
        self.lone_weights += [each.name for each in coded.values()]
        if kind is Kind.MOVE and held[0] and results[0].numel() == self.values[held[0].slot].numel():
            return [(x, held[0]) for x in results]  # rearranged, which no quantizer of the whole tensor minds
        self._use(held, None)
        return [(x, Held(source.slot if source else 0, False)) for x in results]

    def _use(self, held: list[Held | None], node: Node | None) -> None:
        """Note with which quantizers each operand enters the float calls that lead to `node`, or else all of them."""
        for each in (each for each in held if each is not None and each.is_whole):
            readers = [at for at in self.tape.readers[each.slot] if at >= 0]
            if node is not None:
                before = self._before(self.tape.index[node.call.key], each.slot)
                readers = [at for at in readers if at in before]
            for at in readers:
                self.uses[each.slot].setdefault(at, each)

    def _before(self, end: int, slot: int) -> set[int]:
        """The call at `end` if it reads `slot`. Otherwise all the calls since `slot` that it depends on."""
        found, pending = {end}, [] if slot in self.tape.nodes[end].inputs else [end]
        while pending:
            later = (each for each in self.tape.nodes[pending.pop()].inputs if each > slot)
            new = {self.tape.producer[each] for each in later if each in self.tape.producer} - found
            found |= new
            pending += new
        return found


def _exact_factor(
    theirs: Tensor, ours: Tensor, factors: list[Tensor | None], estimate: bool = False
) -> tuple[Tensor | None] | None:
    """The first of `factors` that takes `ours` to `theirs`. With `estimate`, any factor for each channel will do."""
    if theirs.numel() != ours.numel():
        return None
    ours = ours.reshape(theirs.shape)
    if estimate and theirs.is_floating_point() and theirs.dim() > 1:
        axes = (axis for axis in (theirs.dim() - 1, 1) if theirs.numel() > theirs.shape[axis])
        factors = [best_factor(theirs, ours, (axis,)) for axis in axes]
    return next(((factor,) for factor in factors if is_same(theirs, scaled(ours, factor))), None)
