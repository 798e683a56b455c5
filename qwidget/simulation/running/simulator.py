"""Running the model under a setting: by replay from cached values where that is safe, for real otherwise."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qwidget.errors import warn
from qwidget.model.environment import drawing_from, measuring
from qwidget.model.float_model import FloatModel
from qwidget.model.turns import turn
from qwidget.ops import kinds
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.simulation.running.baseline import Baseline
from qwidget.simulation.running.cache import Cache
from qwidget.simulation.running.examples import Example, Examples
from qwidget.simulation.running.injector import Injector, looks_up_rows
from qwidget.simulation.running.replayer import RECIPE_RUN, Replayer, Run, agree
from qwidget.simulation.running.streams import Streams
from qwidget.simulation.running.weights import Weights
from qwidget.sites.experts import routing_ports
from qwidget.sites.layout import Layout, Site
from qwidget.tape.graph import Graph
from qwidget.tape.replay import Values, observing, replay, run_plainly
from qwidget.tape.run_values import RunValues
from qwidget.tape.tape import Call, Interceptor, Port, Tape, tensors_in
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.tracer import trace

Outputs = dict[str, Tensor]

_UNREPEATABLE = (
    "the model answers differently from run to run in eval mode (it is random, or keeps state), "
    "and that difference counts as error"
)


class Simulator:
    """Safe to call from several threads. The tensors that it returns may be cached: never change them."""

    def __init__(self, float_model: FloatModel, graph: Graph, layout: Layout, examples: Examples, cache: Cache) -> None:
        self.float_model, self.graph, self.layout = float_model, graph, layout
        self.examples, self.cache = examples, cache
        self.replayer = Replayer(layout, cache)
        self.weights = Weights(graph, layout.sites, cache)
        self.baseline: Baseline | None = None
        self._streams = Streams(float_model, examples)
        self._repeated: set[int] = set()  # the tapes that cannot be replayed, once the model has been run again

    def outputs(self, index: int, example: Example, setting: Setting, *, remember: str | None = None) -> Outputs:
        """The outputs for batch `index`. `remember` names the kind of run to cache this one as."""
        if not setting.quantizers:
            return example.outputs if setting.is_baseline else example.unquantized
        with measuring(self.float_model.device):
            injector = self._injector(index, example, Injector(self.weights, setting))
            values = self._replayed(index, example, injector, remember=remember)
            return self._outputs(example, injector, values)

    def outputs_alone(self, index: int, example: Example, injectors: Sequence[Injector]) -> Iterator[Outputs]:
        """The outputs under each injector, when all quantize the same site (or tied sites) alone.

        Variants that give the same tensor share one run, and one that changes nothing needs none.
        """
        tape = example.tape
        sites = [site for site in injectors[0].setting.quantizers if site.port.key in tape.index]
        if not sites and example.place is None:  # this batch takes another path
            yield from [example.unquantized] * len(injectors)
            return
        with measuring(self.float_model.device):
            base = self.replayer.float_values(index, example, sites) if self.can_replay(index) else None
            source = self._source(tape, sites[0], base) if base is not None and len(sites) == 1 else None
            changes = [None if source is None else _quantized(each, sites[0], source) for each in injectors]
            twins = [_first_equal([source, *changes], position + 1) for position in range(len(changes))]

        def run(injector: Injector, changed: Tensor | None) -> Outputs:
            with measuring(self.float_model.device):
                injector = self._injector(index, example, injector)
                values = base and self.replayer.from_run(tape, Run(FLOAT, base), injector, patch=changed)
                return self._outputs(example, injector, values or None)

        known = {0: example.unquantized}  # logits can be large, so they stay only while a later variant needs them
        for position, twin in enumerate(twins):
            if twin not in known:
                known[twin] = run(injectors[position], changes[position])
            yield known[twin] if twin in twins[position + 1 :] else known.pop(twin)

    def tensors(self, index: int, setting: Setting) -> Mapping[Port, Tensor]:
        """The result of every op, and the tensor at every activation site, for batch `index`.

        Read them in execution order and one at a time: what the cache has no room for is made as it is asked for.
        """
        example = self.examples[index]
        if setting.is_baseline and self.baseline is not None:
            with measuring(self.float_model.device):
                return self.baseline.tensors(example)
        ports = {op.result for op in self.layout.ops if op.result}
        ports |= {site.port for site in self.layout.sites if not site.is_weight} | routing_ports(self.layout).keys()
        with measuring(self.float_model.device):
            injector = self._injector(index, example, Injector(self.weights, setting))
            if (run := self._run_values(index, example, injector, ports)) is not None:
                return run
            found: dict[Port, Tensor] = {}

            def note(port: Port, x: Tensor) -> None:
                if port in ports:
                    found[port] = x.detach().clone()

            self.run_model(example, observing(note, injector), setting)
            return found

    def inherited(self, index: int, setting: Setting) -> Iterator[tuple[Port, Tensor]]:
        """What each op would give if it ran in float on the quantized model's inputs to it."""
        example = self.examples[index]
        tape = example.tape
        with measuring(self.float_model.device):
            run = self._run_values(index, example, Injector(self.weights, setting), ())
        if run is None:
            return
        for op in self.layout.ops:
            slot = op.result and tape.slot(op.result)
            if op.result and slot is not None:
                nodes = [tape.nodes[tape.index[key]] for key in op.keys if key in tape.index]
                read = {each for node in nodes for each in node.inputs}
                read -= {each for node in nodes for each in node.outputs}
                with measuring(self.float_model.device):
                    result = replay(tape, run.including(read), redo=[tape.index[op.keys[0]]], want=[slot])[slot]
                yield op.result, result

    def watch(self, index: int, setting: Setting, intercept: Interceptor) -> None:
        """Pass each call of batch `index` once through `intercept`, which must compute it as `setting` does."""
        example = self.examples[index]
        with measuring(self.float_model.device):
            # A replay that diverged half way would have shown some calls twice, so it is tried unwatched first.
            injector = Injector(self.weights, setting)
            if self.can_replay(index) and (
                not setting.quantizers or self._replayed(index, example, injector, remember=RECIPE_RUN) is not None
            ):
                replay(example.tape, example.inputs, intercept, redo=range(len(example.tape.nodes)))
            else:
                self.run_model(example, intercept, setting)

    def run_model(self, example: Example, intercept: Interceptor, setting: Setting | None = None) -> Outputs:
        """Run the real model, with the random draws that it made in the float run.

        A model that keeps state has that of the batches before, under the `setting` that `intercept` computes.
        """
        if example.place is None:
            return self.run_from(example, intercept, None)
        earlier = setting or FLOAT

        def run(index: int, memory: CarriedState) -> None:
            other = self.examples[index]
            self.run_from(other, self._injector(index, other, Injector(self.weights, earlier)), memory)

        memory = self._streams.before(example.place, earlier.key, run)
        outputs = self.run_from(example, intercept, memory)
        if setting is not None:
            self._streams.keep(example.place.position, setting.key, memory)
        return outputs

    def run_from(self, example: Example, intercept: Interceptor, memory: CarriedState | None) -> Outputs:
        """Run the real model with this state, which it changes."""
        draws = drawing_from(example.draws, self.float_model.device) if example.draws else contextlib.nullcontext()
        with turn(), draws:
            return trace(self.float_model, example.batch, intercept, memory).outputs

    def can_replay(self, index: int) -> bool:
        """Whether the tape of this batch is known to reproduce the real model. The first call checks."""
        tape = self.examples.tape(index)
        verdict = self.replayer.verdict(tape)
        if verdict is None:
            with measuring(self.float_model.device):
                verdict = self.replayer.check(index, self.examples[index])
        if not verdict and id(tape) not in self._repeated:
            self._check_repeatable(self.examples[index])
            self._repeated.add(id(tape))
        return verdict

    def _check_repeatable(self, example: Example) -> None:
        with measuring(self.float_model.device):
            if not agree(example.unquantized, self.run_model(example, run_plainly, FLOAT)):
                self.replayer.fallbacks[_UNREPEATABLE] = None
                warn(f"{_UNREPEATABLE}.")

    def _source(self, tape: Tape, site: Site, values: Values) -> Tensor | None:
        """The float tensor that a site quantizes, where it is at hand."""
        if site.is_weight:
            return None if looks_up_rows(tape.nodes[tape.index[site.port.key]].call) else self.weights.tensor(site)
        slot = tape.slot(site.port)
        return None if slot is None else values.get(slot)

    def _replayed(self, index: int, example: Example, injector: Injector, *, remember: str | None) -> Values | None:
        if not self.can_replay(index):
            return None
        return self.replayer.from_nearest(index, example, injector, remember=remember)

    def _run_values(
        self, index: int, example: Example, injector: Injector, ports: Iterable[Port]
    ) -> RunValues[Port] | None:
        if injector.setting.quantizers:  # only a whole replay shows whether the model would take another path
            known = self._replayed(index, example, injector, remember=RECIPE_RUN)
        else:
            known = self.replayer.known_floats(index, example) if self.can_replay(index) else None
        if known is None or not self.can_replay(index):
            return None
        slots = {port: example.tape.slot(port) for port in ports}
        return RunValues(example.tape, example.inputs | known, injector, slots, self.float_model.device)

    def _outputs(self, example: Example, injector: Injector, values: Values | None) -> Outputs:
        return (
            self.run_model(example, injector, injector.setting) if values is None else example.tape.read_outputs(values)
        )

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
                last = tensors_in(result)[-1]
                if not last.is_floating_point():
                    indices[call.key] = last.clone()
            return result

        if any(node.call.op_type in kinds.ORDERINGS for node in example.tape.nodes):
            if self.can_replay(index):
                replay(example.tape, example.inputs, watch)
            else:
                self.run_model(example, watch, FLOAT)
        return indices


def _quantized(injector: Injector, site: Site, source: Tensor) -> Tensor:
    return injector.layer(site).weight if site.is_weight else injector.setting.quantizers[site](source)


def _first_equal(tensors: Sequence[Tensor | None], position: int) -> int:
    x, earlier = tensors[position], enumerate(tensors[:position])
    return next(
        (at for at, other in earlier if x is not None and other is not None and torch.equal(x, other)), position
    )
