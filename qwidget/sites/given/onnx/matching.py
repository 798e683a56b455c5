"""Finding, for each call of their graph, the call of the float graph that it stands for.

Their graph runs on a batch for which all float values are known. Each of its results is looked for among the float
values that follow its operands, and is then replaced by the value that was found. So no error builds up, and a call
without weights has to match exactly.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.given.onnx.coded import Coded, Mark
from qwidget.sites.given.onnx.float_run import FloatRun, Held
from qwidget.sites.given.onnx.layers import NEAR, Pair, along_channels, pair_layer
from qwidget.sites.given.onnx.likeness import distance, scaled, shrunk
from qwidget.tape.graph import producer_of
from qwidget.tape.tape import Call, Node, Port, Tape, map_arguments, tensors_in

Sources = Sequence[Held | None]  # for each operand of a call; None for a constant
Results = list[tuple[Tensor, Held]]


class Matching:
    """An interceptor for their graph. `coded` has their quantized constants, by the id of the tensor."""

    def __init__(
        self, run: FloatRun, marks: Mapping[str, Mark], coded: Mapping[int, Coded], *, may_move_factors: bool
    ) -> None:
        self.run = run
        self.pairs: dict[Port, Pair] = {}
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
        held, results = [self._held.get(id(x)) for x in operands], tensors_in(result)
        if kind is Kind.FILL or not results:
            return result
        if not any(held) and not kinds.makes_activation(call, kind):
            return self._constant(call, kind, operands, result)
        if kind is Kind.INPUT:
            found: Results | None = [(result, Held(self.run.node(call.key).outputs[0]))]
        elif kind is Kind.MARKER and held[0]:
            found = [self._mark(self._marks[call.args[1]], result, held[0])]
        else:
            is_layer = call.op_type in kinds.AFFINE and not any(held[1:])
            found = self._layer(call, operands, held, result) if is_layer else None
        found = found or self._other(call, kind, operands, held, results)
        self.results |= {Port(call.key, position): each for position, (_, each) in enumerate(found) if each.is_whole}
        tensors = [x.view_as(x) if id(x) in self._held else x for x, _ in found]
        self._held |= {id(x): each for x, (_, each) in zip(tensors, found, strict=True)}
        self._alive += tensors
        return map_arguments(result, Tensor, lambda _: tensors.pop(0))

    def finish(self, theirs: Tape) -> None:
        """Note how the graph's outputs leave, once their tape is complete."""
        for slot in theirs.outputs.values():
            if (held := self.results.get(producer_of(theirs, slot) or Port(""))) is not None:
                self.uses[held.slot][-1] = held
                self.differing += [self.run.maker(held.slot).call.key] * (held.factor is not None)
        self._alive.clear()

    def _constant(self, call: Call, kind: Kind, operands: list[Tensor], result: Any) -> Any:
        """Codes follow a constant through the calls that move it, and a quantizer gives it codes."""
        mark = self._marks[call.args[1]] if kind is Kind.MARKER else None
        if mark is not None and mark.grid is not None and mark.grid.dtype.scaled:
            rounded = Coded.rounded(mark.name, mark.grid, result)
            self._alive.append(result := rounded.values.to(result.dtype))
            self._coded[id(result)] = rounded
        elif kind is Kind.MOVE and operands and (coded := self._coded.get(id(operands[0]))):
            for position, x in enumerate(tensors_in(result)):
                move = functools.partial(_moved, call, operands, position)
                self._coded[id(x)] = coded if call.op_type in kinds.CASTS else coded.moved(move)
                self._alive.append(x)
        return result

    def _mark(self, mark: Mark, x: Tensor, held: Held) -> tuple[Tensor, Held]:
        if mark.grid is not None and held.grid == mark.key:  # quantizing again changes nothing
            return x, self._after_relu(held)
        if not held.is_whole:
            self.lone_marks.append(mark.name)
            return x, held
        for node in self.run.implied_by(held.slot, mark.grid) if mark.grid and not held.marks else ():
            self.absorbed[node.call.key] = self.run.maker(held.slot).call.key
            held = held._replace(slot=node.outputs[0])
            x = self.run.value(held, x)
        return x, held._replace(marks=(*held.marks, (mark, held.factor)), grid=mark.key)

    def _after_relu(self, held: Held) -> Held:
        """One quantizer on both sides of a ReLU is the quantizer of its result, and the ReLU fuses with its layer."""
        relu = self.run.maker(held.slot)
        if held.marks or relu.call.op_type != "relu" or self.run.sole_reader(relu.inputs[0]) is not relu:
            return held
        before = next(iter(self.uses[relu.inputs[0]].values()), None)
        if before is None or len(before.marks) != 1:
            return held
        del self.uses[relu.inputs[0]]
        return held._replace(marks=before.marks)

    def _layer(self, call: Call, operands: list[Tensor], held: Sources, y: Tensor) -> Results | None:
        run, factor = self.run, held[0].factor if held[0] else None
        pair = pair_layer(run, call, operands, held, y, self.pairs, factor, may_move_factors=self._may_move_factors)
        if pair is None:
            return None
        pair.coded = self._coded.get(id(operands[1]))
        self.pairs[pair.port] = pair
        keys = (pair.port.key, *pair.folded)
        self.absorbed |= {after: before for before, after in itertools.pairwise(keys)}
        node = run.node(keys[0])
        self._use(held, node)
        rows = None if pair.rows is None else along_channels(node, pair.rows, y)
        result = Held(run.node(keys[-1]).outputs[0], True, rows)
        y = run.value(result, y)
        if pair.lacks_bias and not pair.folded:
            bias = along_channels(node, run.values[node.inputs[2]], y)
            return [(y - scaled(bias, rows), result._replace(is_whole=not bias.any()))]
        return [(y, result)]

    def _other(self, call: Call, kind: Kind, operands: list[Tensor], held: Sources, results: list[Tensor]) -> Results:
        run, y = self.run, results[0]
        coded = {at: self._coded[id(x)] for at, x in enumerate(operands) if id(x) in self._coded}
        source = max((each for each in held if each), key=lambda each: (each.slot, len(each.marks)), default=None)
        partners = [node for node in run.partners(call, operands, held) if run.has_sizes(node, results)]
        own, factors = [node.outputs[0] for node in partners], _carried_factors(call, kind, operands, held, y)
        found = None if coded else run.find(y, own, factors)
        if not found and not coded and source:
            if len(results) == 1 and (same := run.find(y, [source.slot], factors)):  # a step that the float graph lacks
                return [(y, source._replace(is_whole=True, factor=same.factor))]
            later = (node.outputs[0] for node in run.following(held) if run.has_sizes(node, results))
            found = run.find(y, later, factors)
            if not found and call.op_type in (*kinds.NORMS, kinds.MUL):  # they moved a factor into its gain
                found = run.find(y, own, None)
            if not found and call.op_type in (kinds.MUL, kinds.DIV) and (same := run.find(y, [source.slot], None)):
                return [(y, source._replace(factor=same.factor, grid=b"", is_multiplied=True))]
        factor = found.factor if found else None
        if not found and not coded and source and source.factor is not None and call.op_type == kinds.ADD:
            # The factor of a layer is estimated from its rounded weight, so its bias does not match exactly.
            factor = source.factor
            y, operands = y / factor, [x / factor for x in operands]
        node = run.maker(found.slot) if found else _likeliest(run, call, partners, y, is_sure=bool(coded) or not source)
        if node is None:
            return self._unmatched(kind, held, source, coded, results)
        if not found:
            self._pair_constants(node, operands, held, coded)
        self._use(held, node)
        grid = held[0].grid if kind is Kind.MOVE and held[0] and call.op_type != "pad" else b""
        made = [Held(slot, True, factor, (), grid) for slot in node.outputs]
        return [(run.value(each, x), each) for x, each in zip(results, made, strict=True)]

    def _pair_constants(self, node: Node, operands: list[Tensor], held: Sources, coded: Mapping[int, Coded]) -> None:
        theirs = [at for at, each in enumerate(held) if each is None]
        ours = [at for at, slot in enumerate(node.inputs) if slot not in self.run.tape.activations]
        is_explained = bool(coded) or not any(held)
        for at, position in itertools.zip_longest(theirs, ours):
            port = Port(node.call.key, position, False)
            value = None if position is None else self.run.values[node.inputs[position]]
            if at is None or value is None or value.numel() != operands[at].numel():
                self.lone_weights += [coded[at].name] if at in coded else []
            elif at in coded:
                arranged = coded[at].moved(functools.partial(torch.reshape, shape=value.shape))
                self.pairs[port] = Pair(port, arranged, distance(operands[at], value))
            elif not is_explained and node.call.op_type == kinds.ADD:
                is_explained = self._corrects_bias(node.inputs[1 - position], value.flatten() - operands[at].flatten())
        self.differing += [] if is_explained else [node.call.key]

    def _corrects_bias(self, slot: int, error: Tensor) -> bool:
        """A tool that corrects the bias of a layer changes the constant of the `Add` that reads the layer's `slot`."""
        layer = self.run.maker(slot)
        pair = self.pairs.get(Port(layer.call.key, 1, False))
        if pair is None or pair.coded is None or pair.bias_error is not None or layer.call.op_type not in kinds.AFFINE:
            return False
        pair.bias_error = error.float()
        return True

    def _unmatched(
        self, kind: Kind, held: Sources, source: Held | None, coded: Mapping[int, Coded], results: list[Tensor]
    ) -> Results:
        self.lone_weights += [each.name for each in coded.values()]
        if kind is Kind.MOVE and held[0] and results[0].numel() == self.run.values[held[0].slot].numel():
            return [(x, held[0]) for x in results]  # rearranged, which no quantizer of the whole tensor minds
        self._use(held, None)
        return [(x, Held(source.slot if source else 0, False)) for x in results]

    def _use(self, held: Sources, node: Node | None) -> None:
        """Note with which quantizers each operand enters the float calls that lead to `node`, or else all of them."""
        for each in (each for each in held if each is not None and each.is_whole):
            for at in self.run.readers_towards(each.slot, node) if node else self.run.tape.readers[each.slot]:
                self.uses[each.slot].setdefault(at, each)


def _moved(call: Call, operands: list[Tensor], position: int, x: Tensor) -> Tensor:
    return tensors_in(call.run([x, *operands[1:]]))[position]


def _carried_factors(call: Call, kind: Kind, operands: list[Tensor], held: Sources, y: Tensor) -> list[Tensor | None]:
    """Those that the result may have, given those of the operands."""
    factors = [each.factor for each in held if each and each.factor is not None]
    if kind is Kind.MOVE and held[0] and held[0].factor is not None:
        factors.append(shrunk(_moved(call, operands, 0, held[0].factor.expand_as(operands[0]).contiguous())))

    def fits(factor: Tensor) -> bool:
        sizes = zip(reversed(factor.shape), reversed(y.shape), strict=False)
        return factor.dim() <= y.dim() and all(own in (1, size) for own, size in sizes)

    return [None, *filter(fits, factors)]


def _likeliest(run: FloatRun, call: Call, partners: list[Node], y: Tensor, *, is_sure: bool) -> Node | None:
    """Where no result is the same: the call of the same name, or else the nearest, if it is near or must be one."""
    if not partners or partners[0].call.key == call.key:
        return next(iter(partners), None)
    apart, index = min((distance(y, run.values[node.outputs[0]]), index) for index, node in enumerate(partners))
    return partners[index] if is_sure or apart < NEAR else None
