"""The change that a setting makes at a site, dotted with the probes' gradients there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwidget.jobs import Job, Progress
from qwidget.model.batches import sample_axis
from qwidget.model.environment import measuring
from qwidget.numerics.chunks import with_float64
from qwidget.numerics.grid import Grid
from qwidget.numerics.objectives import Objective
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.sums import Sums
from qwidget.ops import kinds
from qwidget.recipes.setting import Setting
from qwidget.reports.probes import Probes, Seeds
from qwidget.simulation.running.injector import Injector
from qwidget.sites.layout import Site
from qwidget.study.study import Study
from qwidget.tape.gradients import Arrival, Backpropagation, unseen_by_gradients
from qwidget.tape.layers import pick_rows, spread_rows
from qwidget.tape.replay import replay
from qwidget.tape.tape import Tape

_LINEAR_UP_TO = 1e-2  # local noise over signal beyond which a first-order estimate is doubtful
_FEWEST_CHANNELS = 16  # the sum over fewer says little, and they are often alike, as the colours of an image are
_SMALL_ROUND = 1 << 26  # bytes of gradients

Cells = Mapping[Site, Sequence[Setting]]
Found = dict[int, dict[tuple[Objective, str], list[Sums]]]
"""By key, objective and output; a part for each batch."""


class _Dot(NamedTuple):
    """One setting's change at one slot, as some probes see it. It stays on the device until the end.

    Its sums are the whole dots, and the same squared channel by channel. They have a single column if the tensor does
    not keep the samples apart.
    """

    position: int  # of the setting
    numbers: Sequence[int]  # of the probes
    sums: Tensor  # flat: the energies of the change and of the float values, and then `[2, probe, sample]`
    most_rounding: float  # a change of more energy is more clipping than rounding


@dataclass
class _Dots:
    """For one site and its tied twins."""

    dots: list[_Dot] = field(default_factory=list)
    is_by_channel: bool = True
    is_partial: bool = False  # gradients tell only a part of its effect


@dataclass(frozen=True)
class Projection:
    """Dots the change that each setting makes with the probes' gradients there, for one batch."""

    study: Study
    tape: Tape
    samples: int
    passes: Backpropagation
    probes: Sequence[Probes]

    def run(self, groups: Cells, probes_each: int | None = None) -> Job[Found]:
        tape, device = self.tape, self.study.device
        ends = {tape.outputs[each.name] for each in self.probes}
        blind, partial = unseen_by_gradients(tape, ends)
        at: dict[int, list[tuple[Site, Site]]] = {}
        for first in groups:
            for site in self.study.layout.tied[first]:
                for slot in _effect_slots(tape, site):
                    at.setdefault(slot, []).append((first, site))
        lost = {first for slot in blind & at.keys() for first, _ in at[slot]}
        dots = {first: _Dots() for first in groups if first not in lost}
        rounds = self._rounds([number for each in self.probes for number in each.numbers[:probes_each]], ends)
        for done, numbers in enumerate(rounds):
            seeds = {end: Seeds([p for p in self.probes if tape.outputs[p.name] == end], numbers) for end in ends}
            steps = self.passes.backward(seeds)
            for step in range(len(at)):
                with measuring(device):
                    arrival = next(each for each in steps if each.slot in at)
                    for first, site in at[arrival.slot]:
                        if first in dots and arrival.slot in partial:
                            dots[first].is_partial = True
                        if first in dots and arrival.gradients:
                            self._add(dots[first], site, groups[first], arrival)
                    del arrival
                yield Progress(done * len(at) + step + 1, len(rounds) * len(at))
        found: Found = {}
        on_host = _on_host([dot.sums for each in dots.values() for dot in each.dots])
        for first, each in dots.items():
            found |= self._read(groups[first], each, on_host, probes_each)
        return found

    def _rounds(self, numbers: Sequence[int], ends: set[int]) -> list[Sequence[int]]:
        """Probes share a pass, and so each site's change, as far as their gradients stay small beside the values."""
        values = self.passes.values
        sizes = [values[slot].nbytes for slot in self.tape.activations - ends if self.tape.is_float(slot)]
        step = max(max(sum(sizes) // 4, _SMALL_ROUND) // max([*sizes, 1]), 1)
        return [numbers[start : start + step] for start in range(0, len(numbers), step)] or [[]]

    def _add(self, dots: _Dots, site: Site, settings: Sequence[Setting], arrival: Arrival) -> None:
        slot, gradients, rows = arrival
        x = self.passes.values[slot]
        if not x.numel():
            return
        is_at_site = slot == self.tape.slot(site.port) and site.port.is_result
        axis = _channel_axis(self.study, site, x, is_at_site)
        dots.is_by_channel &= axis is not None
        is_layers_weight = site.is_weight and list(site.op.keys) == [site.port.key]
        rows = rows if is_layers_weight else None  # an input's range may span all rows
        part = pick_rows(x, rows)
        signal, wide = _energy(part), torch.promote_types(x.dtype, torch.float32)
        for position, setting in enumerate(settings):
            if (quantizer := setting.quantizers.get(site)) is None:
                continue
            if is_at_site:
                change = quantizer(x).to(wide).sub_(x)
            else:
                change = self._result_under(setting, site, slot, rows).to(wide) - part
            # NaN is the same infinity on both sides, unless the float values have none: then the quantizer made it.
            as_it_is, cleaned = _energy(change), _energy(change.nan_to_num_(0.0, math.inf, -math.inf))
            energy = torch.where(signal.isfinite(), as_it_is, cleaned)
            change = spread_rows(change, rows, x.shape)
            parts = torch.stack([_by_channel(change * gradients[each], self.samples, axis) for each in gradients])
            parts = with_float64(parts).double()
            most = _most_rounding(quantizer, x) if is_at_site else math.inf
            energies = with_float64(torch.stack([energy, signal]))
            sums = torch.cat([energies, parts.sum(2).flatten(), parts.square().sum(2).flatten()])
            dots.dots.append(_Dot(position, list(gradients), sums, most))

    def _result_under(self, setting: Setting, site: Site, slot: int, rows: Tensor | None) -> Tensor:
        injector = Injector(self.study.weights, setting.where(lambda each: each is site), passing=True)
        position = self.tape.index[site.port.key]
        if rows is None:
            return replay(self.tape, self.passes.values, injector, redo=[position], want=[slot])[slot]
        node = self.tape.nodes[position]
        x, *weights = self.passes.layers[node.call.key]
        result: Tensor = injector(node.call, [pick_rows(x, rows), *weights])
        return result

    def _read(
        self, settings: Sequence[Setting], dots: _Dots, on_host: Iterator[np.ndarray], probes_each: int | None
    ) -> Found:
        whole, squares = np.zeros((2, len(settings), self.probes[-1].numbers.stop if self.probes else 0, self.samples))
        doubts = [dots.is_partial] * len(settings)
        for dot, flat in zip(dots.dots, on_host, strict=False):
            (energy, signal), parts = flat[:2], flat[2:].reshape(2, len(dot.numbers), -1)
            if not energy and not np.nan_to_num(parts).any():  # as where nothing is clipped
                continue
            columns = parts.shape[2]
            whole[dot.position, dot.numbers, :columns] += parts[0]
            squares[dot.position, dot.numbers, :columns] += math.nan if math.isnan(energy) else parts[1]
            is_small = energy <= _LINEAR_UP_TO * signal and energy <= dot.most_rounding
            doubts[dot.position] |= not is_small or columns < self.samples
        found: Found = {}
        for position, (setting, in_doubt) in enumerate(zip(settings, doubts, strict=True)):
            if not np.isfinite(squares[position]).all():
                continue
            found[setting.key] = {}
            for each in self.probes:
                numbers = each.numbers[:probes_each]
                sums, disagrees = each.read(whole[position, numbers], squares[position, numbers])
                found[setting.key][each.objective, each.name] = [sums]
                in_doubt |= disagrees or (each.is_noisy and not dots.is_by_channel)
            if in_doubt and probes_each is None:
                self.study.doubtful.add(setting.key)
        return found


def _on_host(tensors: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """Flat tensors as arrays, for one wait in all."""
    if tensors:
        joined = torch.cat([each.to(tensors[0].device) for each in tensors]).cpu().numpy()
        yield from np.split(joined, np.cumsum([len(each) for each in tensors[:-1]], dtype=int))


def _energy(x: Tensor) -> Tensor:
    flat = x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    return flat @ flat


def _most_rounding(quantizer: Quantizer, x: Tensor) -> float:
    """Twice the energy that rounding `x` to an integer grid is expected to add."""
    if isinstance(quantizer, Grid) and quantizer.dtype.is_integer:
        return x.numel() * float(quantizer.scale.max()) ** 2 / 6
    return math.inf


def _effect_slots(tape: Tape, site: Site) -> Sequence[int]:
    """Where a site's change is read off: at the site, or for a weight or input at its op's results."""
    if site.port.key not in tape.index:
        return ()
    if site.port.is_result and not site.is_weight:
        return [tape.nodes[tape.index[site.port.key]].outputs[site.port.position]]
    return [slot for slot in tape.nodes[tape.index[site.op.keys[-1]]].outputs if tape.is_float(slot)]


def _channel_axis(study: Study, site: Site, x: Tensor, is_at_site: bool) -> int | None:
    """The axis along which rounding errors are independent: the channels, or past an op that mixes them, positions."""
    if is_at_site and site.observes and (known := study.factory.calibration.statistics(site).axis) is not None:
        axis = known % max(x.dim(), 1)
    elif is_at_site or site.is_weight:
        axis = 1 if site.op.op_type in kinds.CHANNELS_FIRST else x.dim() - 1
    else:
        axis = x.dim() - 2
    return axis if 0 < axis < x.dim() and x.shape[axis] >= _FEWEST_CHANNELS else None


def _by_channel(x: Tensor, samples: int, axis: int | None) -> Tensor:
    """Sums as `[sample, channel]`; a single row if the tensor does not seem to have the samples apart."""
    along = sample_axis(x.shape, samples)
    if along is None:
        flattened = x.dim() > 1 and len(x) % samples == 0  # (samples x tokens, features)
        x, along = (x.unflatten(0, (samples, -1)) if flattened else x[None]), 0
        axis = None if axis is None else axis + 1
    kept = [along] if axis in (None, along) else [along, axis]
    others = [dim for dim in range(x.dim()) if dim not in kept]
    sums = x.sum(others, keepdim=True) if others else x
    return sums.movedim(along, 0).reshape(x.shape[along], -1)
