"""First-order estimates of single-site error: a few backward passes serve every site and variant."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwidget.backends.layout import Site
from qwidget.errors import is_out_of_memory
from qwidget.graph import kinds
from qwidget.graph.batches import sample_axis
from qwidget.graph.environment import measuring
from qwidget.graph.gradients import Backpropagation, Gradients, unseen_by_gradients
from qwidget.graph.replay import replay
from qwidget.graph.tape import Tape
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics, objectives
from qwidget.numerics.grid import Grid
from qwidget.numerics.metrics import Metric, Sums
from qwidget.numerics.objectives import Objective
from qwidget.numerics.repaired import fitting
from qwidget.recipes.setting import Setting
from qwidget.reports.probes import Probes, Seeds
from qwidget.simulation.injector import Injector
from qwidget.simulation.scores import Score
from qwidget.simulation.study import Study

METRICS = (metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.NSR, metrics.SQNR)
"""What plain probes tell. KL has probes of its own."""

_LINEAR_UP_TO = 1e-2  # local noise over signal beyond which a first-order estimate is doubtful
_VIEWS = 8  # random probes x samples in a batch
_CHEAP_FLOPS = 1e8  # a pass over so small a model takes milliseconds
_FEWEST_CHANNELS = 16  # the sum over fewer says little, and they are often alike, as the colours of an image are
_SMALL_BYTES = 1 << 24

Cells = Mapping[Site, Sequence[Setting]]
OnDraft = Callable[[Mapping[int, Score]], None]
_Found = dict[int, dict[tuple[Objective, str], list[Sums]]]  # by key, objective and output; a part for each batch


def can_estimate(wanted: Iterable[Metric]) -> bool:
    return all(metric in (*METRICS, metrics.KL) for metric in wanted)


def estimate(
    study: Study, cells: Cells, outputs: Sequence[str], wanted: Sequence[Metric] = (), on_draft: OnDraft | None = None
) -> Job[None]:
    """Fill `study.estimates` for the settings of each site. Cells that gradients cannot tell stay empty.

    They get the metrics in `wanted`, by default the objective's loss. `on_draft` is given rougher scores by key as
    they come: after one probe for the first setting of each site, and then after each batch but the last.
    """
    if not cells:
        return
    wanted = wanted or [study.objective.loss]
    aims = [aim for aim in (objectives.KL, objectives.SQNR) if not set(wanted).isdisjoint(_told_by(aim))]
    groups = {
        study.layout.tied[site][0]: list({each.key: each for each in row}.values()) for site, row in cells.items()
    }
    quantizers = (each for row in groups.values() for setting in row for each in setting.quantizers.values())
    yield from part_of(fitting(quantizers), 0, 1, 0)
    found: _Found = {each.key: {} for row in groups.values() for each in row}
    for index in range(study.batches):
        job = _estimate_batch(study, index, groups, outputs, aims, None if index else on_draft)
        try:
            more = yield from part_of(job, index, study.batches)
        except (RuntimeError, TypeError, NotImplementedError) as error:  # an op without a gradient
            if is_out_of_memory(error):
                raise
            more = {}
        if not more:
            return
        found = {key: parts for key, parts in found.items() if key in more}
        for key, parts in found.items():
            for name, part in more[key].items():
                parts.setdefault(name, []).extend(part)
        if on_draft and index + 1 < study.batches:
            on_draft(_scores(study, found, aims))
    for key, score in _scores(study, found, aims).items():
        study.estimates.merge(key, score)


def _told_by(aim: Objective) -> Sequence[Metric]:
    return METRICS if aim.loss in METRICS else [aim.loss]


def _scores(study: Study, found: _Found, aims: Sequence[Objective]) -> dict[int, Score]:
    names = [output.name for output in study.layout.outputs]

    def score(parts: Mapping[tuple[Objective, str], list[Sums]]) -> Score:
        each = [Score.from_sums([parts.get((aim, name), []) for name in names], _told_by(aim)) for aim in aims]
        return each[0] if len(each) == 1 else each[0].over(each[1])

    return {key: score(parts) for key, parts in found.items()}


def _estimate_batch(
    study: Study, index: int, groups: Cells, outputs: Sequence[str], aims: Sequence[Objective], on_draft: OnDraft | None
) -> Job[_Found]:
    example = study.simulator.examples[index]
    tape, samples = example.tape, example.batch.size
    if tape.obstacle is not None or example.own:  # gradients know nothing of the distance to a baseline
        return {}
    with measuring(study.device):
        passes = Backpropagation(tape, example.inputs)
        if not study.simulator.replayer.vouch(example, passes.values):
            return {}
        probes: list[Probes] = []
        for aim in aims:
            random = _random_probes(study, samples, groups, is_aside=len(aims) > 1 and aim != study.objective)
            for name in (name for name in outputs if name in example.outputs):
                x, first = example.outputs[name], probes[-1].numbers.stop if probes else 0
                real = study.evaluator.positions(example, x)
                probes.append(Probes.of(name, aim, x, real, samples, random, index).after(first))
    yield Progress(0, 1)
    projection = _Projection(study, tape, samples, passes, probes)
    if on_draft:
        draft = projection.run({site: row[:1] for site, row in groups.items()}, probes_each=1)
        on_draft(_scores(study, (yield from part_of(draft, 0, 4)), aims))
    return (yield from part_of(projection.run(groups), bool(on_draft), 4, 4 - bool(on_draft)))


def _random_probes(study: Study, samples: int, groups: Cells, *, is_aside: bool) -> int:
    """Each costs a backward pass, which matters less beside many variants. Each sample is a view of its own."""
    if sum(op.flops for op in study.layout.ops) < _CHEAP_FLOPS:
        return 8
    if is_aside:  # these metrics stand beside the one that ranks
        return 1
    least = 2 if max(map(len, groups.values())) >= 3 else 1
    return min(max(math.ceil(_VIEWS / max(samples, 1)), least), 3)


@dataclass
class _Dots:
    """For one site and its tied twins: `[setting, probe, sample]`, on the device until the end."""

    whole: Tensor
    squares: Tensor  # summed over channels
    doubts: Tensor  # [setting]
    is_by_channel: bool = True


@dataclass(frozen=True)
class _Projection:
    """Dots the change that each setting makes with the probes' gradients there, for one batch."""

    study: Study
    tape: Tape
    samples: int
    passes: Backpropagation
    probes: Sequence[Probes]

    def run(self, groups: Cells, probes_each: int | None = None) -> Job[_Found]:
        tape, device = self.tape, self.study.device
        ends = {tape.outputs[each.name] for each in self.probes}
        blind, partial = unseen_by_gradients(tape, ends)
        at: dict[int, list[tuple[Site, Site]]] = {}
        for first in groups:
            for site in self.study.layout.tied[first]:
                for slot in _effect_slots(tape, site):
                    at.setdefault(slot, []).append((first, site))
        lost = {first for slot in blind & at.keys() for first, _ in at[slot]}
        count = self.probes[-1].numbers.stop if self.probes else 0
        with measuring(device):
            wide = torch.float32 if device.type == "mps" else torch.float64
            dots = {
                first: _Dots(
                    torch.zeros(len(row), count, self.samples, dtype=wide, device=device),
                    torch.zeros(len(row), count, self.samples, dtype=wide, device=device),
                    torch.zeros(len(row), dtype=torch.bool, device=device),
                )
                for first, row in groups.items()
                if first not in lost
            }
        rounds = self._rounds([number for each in self.probes for number in each.numbers[:probes_each]], ends)
        for done, numbers in enumerate(rounds):
            seeds = {end: Seeds([p for p in self.probes if tape.outputs[p.name] == end], numbers) for end in ends}
            steps = self.passes.backward(seeds)
            for step in range(len(at)):
                with measuring(device):
                    slot, gradients = next(each for each in steps if each[0] in at)
                    for first, site in at[slot]:
                        if first in dots and slot in partial:
                            dots[first].doubts.fill_(True)
                        if first in dots and gradients:
                            self._add(dots[first], site, slot, groups[first], gradients)
                    del gradients
                yield Progress(done * len(at) + step + 1, len(rounds) * len(at))
        found: _Found = {}
        for first, each in dots.items():
            found |= self._read(groups[first], each, probes_each)
        return found

    def _rounds(self, numbers: Sequence[int], ends: set[int]) -> list[Sequence[int]]:
        """Probes share a pass, and so each site's change, as far as their gradients stay small beside the values."""
        values = self.passes.values
        sizes = [values[slot].nbytes for slot in self.tape.activations - ends if self.tape.is_float(slot)]
        step = max(max(sum(sizes) // 4, 4 * _SMALL_BYTES) // max([*sizes, 1]), 1)
        return [numbers[start : start + step] for start in range(0, len(numbers), step)] or [[]]

    def _add(self, dots: _Dots, site: Site, slot: int, settings: Sequence[Setting], gradients: Gradients) -> None:
        x = self.passes.values[slot]
        if not x.numel():
            return
        wide = torch.promote_types(x.dtype, torch.float32)
        is_at_site = slot == self.tape.slot(site.tap) and site.tap.is_result
        axis = _channel_axis(self.study, site, x, is_at_site)
        dots.is_by_channel &= axis is not None
        signal = torch.linalg.vector_norm(x, dtype=wide).square()
        if x.nbytes * len(gradients) <= _SMALL_BYTES:
            gradients = dict(gradients)  # a lazy one is then made once
        numbers = list(gradients)
        index = torch.tensor(numbers).to(x.device, non_blocking=True)
        for position, setting in enumerate(settings):
            if (quantizer := setting.quantizers.get(site)) is None:
                continue
            change = quantizer(x) if is_at_site else self._result_under(setting, site, slot)
            change = change.to(wide).sub_(x) if is_at_site else change.to(wide) - x
            energy = torch.linalg.vector_norm(change).square() if x.is_cpu else None
            if energy is None or not energy.isfinite():
                change.nan_to_num_(0.0, math.inf, -math.inf)  # the same infinity on both sides
                energy = torch.linalg.vector_norm(change).square()
            elif not energy and not change.any():  # as where nothing is clipped
                continue
            dots.doubts[position] |= ~(energy <= _LINEAR_UP_TO * signal)
            if is_at_site and isinstance(quantizer, Grid) and quantizer.dtype.is_integer:  # more clipping than rounding
                dots.doubts[position] |= energy > x.numel() * float(quantizer.scale.max()) ** 2 / 6
            parts = torch.stack([_by_channel(change * gradients[each], self.samples, axis) for each in numbers])
            parts, rows = parts.to(dots.whole.dtype), parts.shape[1]
            if rows < self.samples:  # the tensor does not keep the samples apart
                dots.doubts[position] = True
            dots.whole[position, :, :rows].index_add_(0, index, parts.sum(2))
            dots.squares[position, :, :rows].index_add_(0, index, parts.square().sum(2))

    def _result_under(self, setting: Setting, site: Site, slot: int) -> Tensor:
        injector = Injector(self.study.weights, setting.where(lambda each: each is site), passing=True)
        return replay(self.tape, self.passes.values, injector, redo=[self.tape.index[site.tap.key]], want=[slot])[slot]

    def _read(self, settings: Sequence[Setting], dots: _Dots, probes_each: int | None) -> _Found:
        found: _Found = {}
        whole, squares = (each.cpu().double().numpy() for each in (dots.whole, dots.squares))
        for position, (setting, in_doubt) in enumerate(zip(settings, dots.doubts.tolist(), strict=True)):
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


def _effect_slots(tape: Tape, site: Site) -> Sequence[int]:
    """Where a site's change is read off: at the site, or for a weight or input at its op's results."""
    if site.tap.key not in tape.index:
        return ()
    if site.tap.is_result and not site.is_weight:
        return [tape.nodes[tape.index[site.tap.key]].outputs[site.tap.position]]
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
