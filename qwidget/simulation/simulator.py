"""Running the model under a setting: by replay from cached values where that is safe, for real otherwise."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.backends.layout import Layout, Site
from qwidget.graph import kinds
from qwidget.graph.environment import drawing_from, measuring
from qwidget.graph.graph import Graph
from qwidget.graph.kinds import Kind
from qwidget.graph.replay import Diverged, Values, replay, run_plainly
from qwidget.graph.subject import Subject
from qwidget.graph.tape import Call, Interceptor, Tap, Tape, tensors_in
from qwidget.graph.tracer import trace
from qwidget.numerics.metrics import NSR, compare
from qwidget.simulation.baseline import Baseline
from qwidget.simulation.cache import Cache
from qwidget.simulation.examples import Example, Examples
from qwidget.simulation.injector import Injector, looks_up_rows
from qwidget.simulation.setting import FLOAT, Setting
from qwidget.simulation.weights import Weights

Outputs = dict[str, Tensor]

# Each batch keeps at most one run of each kind, for later runs to start from.
RECIPE_RUN, SCRATCH_RUN, _FLOAT_RUN = "recipe", "scratch", "float"
_REPLAY_TOLERANCE = 1e-11  # noise over signal; replay is bit-exact unless a kernel is not deterministic
UNREPEATABLE = (
    "the model answers differently from run to run in eval mode (it is random, or keeps state), "
    "and that difference counts as error"
)


class Run(NamedTuple):
    setting: Setting
    values: Values


class Simulator:
    """Safe to call from several threads. The tensors that it returns may be cached: never change them."""

    def __init__(self, subject: Subject, graph: Graph, layout: Layout, examples: Examples, cache: Cache) -> None:
        self.subject, self.graph, self.layout, self.examples, self.cache = (
            subject,
            graph,
            layout,
            examples,
            cache,
        )
        self.weights = Weights(graph, cache)
        self.baseline: Baseline | None = None
        self.fallbacks: dict[str, None] = {}
        """The reasons why the real model had to run, so far."""
        self._trusted: dict[int, bool] = {}
        self._kept: dict[int, tuple[frozenset[int], int]] = {}

    def outputs(self, index: int, example: Example, setting: Setting, *, remember: str | None = None) -> Outputs:
        """The outputs for batch `index`. `remember` names the kind of run to cache this one as."""
        if not setting.quantizers:
            return example.outputs if setting.is_baseline else example.unquantized
        with measuring(self.subject.device):
            injector = self._injector(index, example, Injector(self.weights, setting))
            values = self._replayed(index, example, injector, remember=remember)
            return self._outputs(example, injector, values)

    def outputs_alone(self, index: int, example: Example, injectors: Sequence[Injector]) -> Iterator[Outputs]:
        """The outputs under each injector, when all quantize the same site (or tied sites) alone.

        Variants that give the same tensor share one run, and one that changes nothing needs none.
        """
        tape = example.tape
        sites = [site for site in injectors[0].setting.quantizers if site.tap.key in tape.index]
        if not sites:  # this batch takes another path
            yield from [example.unquantized] * len(injectors)
            return
        with measuring(self.subject.device):
            base = self._float_values_for(index, example, sites)
            source = self._source(tape, sites[0], base) if base is not None and len(sites) == 1 else None
        seen: list[tuple[Tensor, Outputs]] = [] if source is None else [(source, example.unquantized)]
        for injector in injectors:
            with measuring(self.subject.device):
                injector = self._injector(index, example, injector)
                changed = None
                if source is not None:
                    quantizer = injector.setting.quantizers[sites[0]]
                    changed = injector.layer(sites[0]).weight if sites[0].is_weight else quantizer(source)
                outputs = next(
                    (out for other, out in seen if changed is not None and torch.equal(changed, other)), None
                )
                if outputs is None:
                    values = (
                        None if base is None else self._replay_from(tape, Run(FLOAT, base), injector, patch=changed)
                    )
                    outputs = self._outputs(example, injector, values)
                    if changed is not None:
                        seen.append((changed, outputs))
            yield outputs

    def tensors(self, index: int, setting: Setting) -> Mapping[Tap, Tensor]:
        """The result of every op, and the tensor at every activation site, for batch `index`."""
        example = self.examples[index]
        if setting.is_baseline and self.baseline is not None:
            with measuring(self.subject.device):
                return self.baseline.tensors(example)
        taps = {op.result for op in self.layout.ops if op.result}
        taps |= {site.tap for site in self.layout.sites if not site.is_weight}
        with measuring(self.subject.device):
            injector = self._injector(index, example, Injector(self.weights, setting))
            kind = RECIPE_RUN if setting.quantizers else _FLOAT_RUN
            values = self._replayed(index, example, injector, remember=kind, whole=True)
            if values is not None:
                slots = {tap: example.tape.slot(tap) for tap in taps}
                values = values | {slot: held.frozen for slot, held in example.tape.constants.items()}
                return {tap: values[slot] for tap, slot in slots.items() if slot in values}
            found: dict[Tap, Tensor] = {}

            def note(call: Call, tensors: list[Tensor], is_result: bool) -> None:
                for position, tensor in enumerate(tensors):
                    if (tap := Tap(call.key, position, is_result)) in taps:
                        found[tap] = tensor.detach().clone()

            def watch(call: Call, operands: list[Tensor]) -> Any:
                note(call, operands, False)
                result = injector(call, operands)
                note(call, tensors_in(result), True)
                return result

            self.run_model(example, watch)
            return found

    def inherited(self, index: int, setting: Setting) -> Iterator[tuple[Tap, Tensor]]:
        """What each op would give if it ran in float on the quantized model's inputs to it."""
        example = self.examples[index]
        tape = example.tape
        with measuring(self.subject.device):
            values = self._replayed(index, example, Injector(self.weights, setting), remember=RECIPE_RUN, whole=True)
        for op in self.layout.ops if values is not None else ():
            slot = op.result and tape.slot(op.result)
            if op.result and slot is not None and values is not None:
                with measuring(self.subject.device):
                    result = replay(tape, values, redo=[tape.index[op.keys[0]]], want=[slot])[slot]
                yield op.result, result

    def run_model(self, example: Example, intercept: Interceptor) -> Outputs:
        """Run the real model, with the random draws that it made in the float run."""
        draws = drawing_from(example.draws, self.subject.device) if example.draws else contextlib.nullcontext()
        with draws:
            return trace(self.subject, example.batch, intercept).outputs

    def can_replay(self, index: int) -> bool:
        """Whether the tape of this batch is known to reproduce the real model. The first call checks."""
        tape = self.examples.tape(index)
        if id(tape) not in self._trusted:
            with measuring(self.subject.device):
                self._float_run(index, self.examples[index])
        return self._trusted[id(tape)]

    def vouch(self, example: Example, values: Values) -> bool:
        """Whether the values of a float replay agree with the real model. If so, the tape needs no other check."""
        agrees = _agree(example.unquantized, {name: values[slot] for name, slot in example.tape.outputs.items()})
        return agrees and self._trusted.setdefault(id(example.tape), True)

    def _float_run(self, index: int, example: Example) -> None:
        """Replay in float, cache the values if they fit, and stop trusting a tape that disagrees."""
        tape, values = example.tape, None
        keep, size = self._keepable(tape)
        if tape.obstacle is None:
            fits = self.cache.has_room(_FLOAT_RUN, index, size)
            with contextlib.suppress(Exception):
                values = replay(tape, example.inputs, keep=keep if fits else ())
            if values is None or not self.vouch(example, values):
                values = None
            elif fits:
                self.cache.put(_FLOAT_RUN, index, Run(FLOAT, values), size)
        if values is None:
            self.fallbacks[tape.obstacle or "a replay of the traced calls disagreed with the real model"] = None
            if not _agree(example.unquantized, self.run_model(example, run_plainly)):
                self.fallbacks[UNREPEATABLE] = None
                warnings.warn(f"qwidget: {UNREPEATABLE}.", stacklevel=2)
        self._trusted[id(tape)] = values is not None

    def _float_values_for(self, index: int, example: Example, sites: list[Site]) -> Values | None:
        """Float values to start from: all, if the cache has room, or else those read from `sites` on."""
        tape = example.tape
        if not self.can_replay(index):
            return None
        if self.cache.get(_FLOAT_RUN, index) is None and self.cache.has_room(
            _FLOAT_RUN, index, self._keepable(tape)[1]
        ):
            self._float_run(index, example)
        if run := self.cache.get(_FLOAT_RUN, index):
            return run.values
        if not self._trusted[id(tape)]:
            return None
        start = min(tape.index[site.tap.key] + site.tap.is_result for site in sites)
        read = {slot for node in tape.nodes[start:] for slot in node.inputs} | set(tape.outputs.values())
        frontier = {slot for slot in read if tape.producer.get(slot, -1) < start}
        return example.inputs | replay(tape, example.inputs, want=frontier)

    def _source(self, tape: Tape, site: Site, values: Values) -> Tensor | None:
        """The float tensor that a site quantizes, where it is at hand."""
        if site.is_weight:
            return None if looks_up_rows(tape.nodes[tape.index[site.tap.key]].call) else self.weights.tensor(site)
        slot = tape.slot(site.tap)
        return None if slot is None else values.get(slot)

    def _replayed(
        self, index: int, example: Example, injector: Injector, *, remember: str | None, whole: bool = False
    ) -> Values | None:
        """Replay from the cached run that leaves the least to do. None if the real model must run."""
        if not self.can_replay(index):
            return None
        tape, setting = example.tape, injector.setting

        def first_change(run: Run) -> float:
            return min(
                (tape.index.get(site.tap.key, math.inf) for site in setting.differences(run.setting)),
                default=math.inf,
            )

        runs = [run for kind in (RECIPE_RUN, SCRATCH_RUN, _FLOAT_RUN) if (run := self.cache.get(kind, index))]
        usable = [run for run in runs if run.setting.freeze_indices == setting.freeze_indices or run.setting is FLOAT]
        start = max(usable, key=first_change, default=Run(FLOAT, example.inputs))
        keep, size = self._keepable(tape)
        fits = remember is not None and self.cache.has_room(remember, index, size)
        values = self._replay_from(tape, start, injector, keep=keep if fits or whole else frozenset())
        if remember and fits and values is not None:
            self.cache.put(remember, index, Run(setting if setting.quantizers else FLOAT, values), size)
        return values

    def _replay_from(
        self,
        tape: Tape,
        start: Run,
        injector: Injector,
        *,
        keep: frozenset[int] = frozenset(),
        patch: Tensor | None = None,
    ) -> Values | None:
        sites = [site for site in injector.setting.differences(start.setting) if site.tap.key in tape.index]
        redo, patches = [tape.index[site.tap.key] for site in sites], {}
        if len(sites) == 1 and sites[0].tap.is_result and sites[0] not in start.setting.quantizers:
            slot = tape.slot(sites[0].tap)
            if slot in start.values:  # the op need not run again: its result only has to be quantized
                quantized = injector.setting.quantizers[sites[0]](start.values[slot]) if patch is None else patch
                redo, patches = [], {slot: quantized}
        try:
            return replay(tape, start.values, injector, redo=redo, patches=patches, keep=keep)
        except Diverged as change:
            self.fallbacks[f"quantization changes what {change} hands to Python, and so the path taken"] = None
        except Exception as error:  # if the real model fails too, its error is the one to show
            self.fallbacks[f"a replay failed ({type(error).__name__})"] = None
        return None

    def _outputs(self, example: Example, injector: Injector, values: Values | None) -> Outputs:
        if values is None:
            return self.run_model(example, injector)
        return {name: values[slot] for name, slot in example.tape.outputs.items()}

    def _injector(self, index: int, example: Example, injector: Injector) -> Injector:
        if not injector.setting.freeze_indices:
            return injector
        indices: dict[str, Tensor] | None = self.cache.get("indices", index)
        if indices is None:
            indices = self._float_indices(index, example)
            self.cache.put("indices", index, indices, sum(tensor.nbytes for tensor in indices.values()))
        injector.indices = indices
        return injector

    def _float_indices(self, index: int, example: Example) -> dict[str, Tensor]:
        indices: dict[str, Tensor] = {}

        def watch(call: Call, operands: list[Tensor]) -> Any:
            result = run_plainly(call, operands)
            if call.op_type in kinds.ORDERINGS and operands[0].is_floating_point():
                indices.update({call.key: t.clone() for t in tensors_in(result) if not t.is_floating_point()})
            return result

        if any(node.call.op_type in kinds.ORDERINGS for node in example.tape.nodes):
            if self.can_replay(index):
                replay(example.tape, example.inputs, watch)
            else:
                self.run_model(example, watch)
        return indices

    def _keepable(self, tape: Tape) -> tuple[frozenset[int], int]:
        """The slots that a cached run holds (all but the insides of fused ops), and their bytes."""
        if id(tape) not in self._kept:
            inside = {tape.slot(Tap(key)) for op in self.layout.ops for key in op.keys[:-1]}
            keep = frozenset(range(len(tape.values))) - inside
            owned = [
                slot
                for node in tape.nodes
                if node.fresh or node.call.writes is not None or node.kind is Kind.INPUT
                for slot in node.outputs
                if slot in keep
            ]
            values = [tape.values[slot] for slot in (*owned, *tape.inputs.values())]
            self._kept[id(tape)] = (
                keep,
                sum(math.prod(value.shape) * value.dtype.itemsize for value in values),
            )
        return self._kept[id(tape)]


def _agree(expected: Outputs, found: Outputs) -> bool:
    sums = (compare(x, found[name]) for name, x in expected.items())
    return expected.keys() == found.keys() and all(NSR.of(s) <= _REPLAY_TOLERANCE and not s.differing for s in sums)
