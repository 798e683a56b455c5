"""Replays under a setting, each from the nearest cached run, on tapes that have proved true to the model."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.errors import is_out_of_memory
from qwidget.numerics.metrics import NSR, compare
from qwidget.ops.kinds import Kind
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.simulation.running.cache import LAYER_RESULTS, Cache
from qwidget.simulation.running.examples import Example
from qwidget.simulation.running.injector import Injector
from qwidget.sites.layout import Layout, Site
from qwidget.tape.gradients import Backpropagation
from qwidget.tape.layer_results import LayerResults
from qwidget.tape.replay import Diverged, Values, replay
from qwidget.tape.tape import Port, Tape
from qwidget.tape.versions import passing_versions

# Each batch keeps at most one run of each kind, for later runs to start from.
RECIPE_RUN, SCRATCH_RUN, FLOAT_RUN = "recipe", "scratch", "float"
_TOLERANCE = 1e-11  # noise over signal; replay is bit-exact unless a kernel is not deterministic


class Run(NamedTuple):
    setting: Setting
    values: Values


class Replayer:
    """A method that returns None means that the real model must run; `fallbacks` or `detours` then says why."""

    def __init__(self, layout: Layout, cache: Cache) -> None:
        self.fallbacks: dict[str, None] = {}  # those that hold for every setting
        self.detours: dict[int, dict[str, None]] = {}  # those that a setting caused, by its key
        self._layout, self._cache = layout, cache
        self._trusted: dict[int, bool] = {}
        self._kept: dict[int, tuple[frozenset[int], int]] = {}

    def verdict(self, tape: Tape) -> bool | None:
        """Whether the tape reproduces the real model; None until `check` has looked."""
        return self._trusted.get(id(tape))

    def check(self, index: int, example: Example) -> bool:
        """Replay in float, cache the values if they fit, and stop trusting a tape that disagrees."""
        tape, values = example.tape, None
        keep, size = self._keepable(tape)
        fits = tape.obstacle is None and self._cache.has_room(FLOAT_RUN, index, size)
        if tape.obstacle is None:
            try:
                values = replay(tape, example.inputs, keep=keep if fits else ())
            except Exception as error:
                if is_out_of_memory(error):  # which says nothing of the tape
                    raise
        if values is None or not agree(example.unquantized, tape.read_outputs(values)):
            self.fallbacks[tape.obstacle or "a replay of the traced calls disagreed with the real model"] = None
            self._trusted[id(tape)] = False
        elif self._trusted.setdefault(id(tape), True) and fits:
            self._cache.put(FLOAT_RUN, index, Run(FLOAT, values), size)
        return self._trusted[id(tape)]

    def for_gradients(self, index: int, example: Example) -> Backpropagation | None:
        """A float replay that probes can go back through; None unless it agrees with the real model."""
        tape = example.tape
        if tape.obstacle is not None or self.verdict(tape) is False:
            return None
        passes = Backpropagation(tape, example.inputs, self._cache.get(LAYER_RESULTS, index) or LayerResults())
        return passes if agree(example.unquantized, tape.read_outputs(passes.values)) else None

    def float_values(self, index: int, example: Example, sites: Sequence[Site]) -> Values | None:
        """Float values to start from: all, if the cache has room, or else those read from `sites` on."""
        tape = example.tape
        if values := self.known_floats(index, example):
            return values
        if not self.verdict(tape):
            return None
        start = min(tape.index[site.port.key] + site.port.is_result for site in sites)
        read = {slot for node in tape.nodes[start:] for slot in node.inputs} | set(tape.outputs.values())
        frontier = {slot for slot in read if tape.producer.get(slot, -1) < start}
        return example.inputs | replay(tape, example.inputs, want=frontier)

    def known_floats(self, index: int, example: Example) -> Values:
        """The float values of the batch, if they are cached or the cache has room for them."""
        if not self._cache.get(FLOAT_RUN, index) and self._cache.has_room(
            FLOAT_RUN, index, self._keepable(example.tape)[1]
        ):
            self.check(index, example)
        run: Run | None = self._cache.get(FLOAT_RUN, index)
        return run.values if run else {}

    def from_nearest(self, index: int, example: Example, injector: Injector, *, remember: str | None) -> Values | None:
        """Start from the cached run that leaves the least to do."""
        tape, setting = example.tape, injector.setting

        def first_change(run: Run) -> float:
            positions = (tape.index.get(site.port.key, math.inf) for site in setting.differences(run.setting))
            return min(positions, default=math.inf)

        runs = [run for kind in (RECIPE_RUN, SCRATCH_RUN, FLOAT_RUN) if (run := self._cache.get(kind, index))]
        usable = [run for run in runs if run.setting.freeze_indices == setting.freeze_indices or run.setting is FLOAT]
        start = max(usable, key=first_change, default=Run(FLOAT, example.inputs))
        keep, size = self._keepable(tape)
        fits = remember is not None and self._cache.has_room(remember, index, size)
        values = self.from_run(tape, start, injector, keep=keep if fits else ())
        if remember and fits and values is not None:
            self._cache.put(remember, index, Run(setting if setting.quantizers else FLOAT, values), size)
        return values

    def from_run(
        self, tape: Tape, start: Run, injector: Injector, *, keep: Collection[int] = (), patch: Tensor | None = None
    ) -> Values | None:
        """`patch` is the quantized tensor of the one site that differs, if the caller has it already."""
        sites = [site for site in injector.setting.differences(start.setting) if site.port.key in tape.index]
        redo, patches = [tape.index[site.port.key] for site in sites], {}
        if (
            len(sites) == 1
            and sites[0].port.is_result
            and all(each.port != sites[0].port for each in start.setting.quantizers)
        ):
            slot = tape.slot(sites[0].port)
            if slot in start.values:  # the op need not run again: its result only has to be quantized
                quantized = injector.setting.quantizers[sites[0]](start.values[slot]) if patch is None else patch
                redo, patches = [], {slot: quantized}
        try:
            return replay(tape, start.values, injector, redo=redo, patches=patches, keep=keep)
        except Diverged as change:
            why = f"quantization changes what {change} hands to Python, and so the path taken"
        except Exception as error:  # if the real model fails too, its error is the one to show
            if is_out_of_memory(error):
                raise
            why = f"a replay failed ({type(error).__name__})"
        self.detours.setdefault(injector.setting.key, {})[why] = None
        return None

    def _keepable(self, tape: Tape) -> tuple[frozenset[int], int]:
        """The slots that a cached run holds (no insides of fused ops, no passing versions), and their bytes."""
        if id(tape) not in self._kept:
            inside = {tape.slot(Port(key)) for op in self._layout.ops for key in op.keys[:-1]}
            keep = frozenset(slot for slot in range(len(tape.values)) if slot not in inside) - passing_versions(tape)
            owners = (n for n in tape.nodes if n.fresh or n.call.writes is not None or n.kind is Kind.INPUT)
            owned = [slot for node in owners for slot in node.outputs if slot in keep]
            values = [tape.values[slot] for slot in (*owned, *tape.inputs.values())]
            self._kept[id(tape)] = keep, sum(math.prod(value.shape) * value.dtype.itemsize for value in values)
        return self._kept[id(tape)]


def agree(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> bool:
    sums = (compare(x, found[name]) for name, x in expected.items() if not _is_identical(x, found[name]))
    # Tensors that hold the same NaN throughout have no ratio of noise to signal, but they agree.
    are_close = ((each.squared == 0 or NSR.of(each) <= _TOLERANCE) and not each.differing for each in sums)
    return expected.keys() == found.keys() and all(are_close)


def _is_identical(x: Tensor, y: Tensor) -> bool:
    """The usual case, and much quicker to tell than how near they are."""
    return x.layout == y.layout == torch.strided and x.dtype == y.dtype and not x.is_nested and torch.equal(x, y)
