"""First-order estimates of single-site error: a few backward passes serve every site and variant.

A probe is a vector over an output. Its gradient at an op's result, dotted with the change that a variant
makes there, is the probe's view of the change at the output. Small outputs get one probe per element, which
recovers the whole change; larger ones get random signs, whose mean square estimates its energy.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwidget.backends.layout import Site
from qwidget.graph.batches import sample_axis
from qwidget.graph.environment import measuring
from qwidget.graph.gradients import Backpropagation, Gradients, unseen_by_gradients
from qwidget.graph.replay import Values, replay
from qwidget.graph.tape import Tape
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics import metrics
from qwidget.numerics.grid import Grid
from qwidget.numerics.metrics import Sums
from qwidget.recipes.setting import Setting
from qwidget.simulation.examples import Example
from qwidget.simulation.injector import Injector
from qwidget.simulation.scores import Score
from qwidget.simulation.study import Study

METRICS = (metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.NSR, metrics.SQNR)
PROBES = 8
_LINEAR_UP_TO = 1e-2  # local noise over signal beyond which a first-order estimate is doubtful


@dataclass(frozen=True)
class _Probes:
    """The probes of one output. `numbers` says where they are among those of all outputs."""

    numbers: range
    one_hot: bool
    per_sample: bool
    elements: float
    energy: float


def estimate(study: Study, cells: Mapping[Site, Sequence[Setting]], outputs: Sequence[str]) -> Job[None]:
    """Fill `study.estimates` for the settings of each site. Cells that gradients cannot tell stay empty."""
    if not cells:
        return
    examples = study.simulator.examples
    groups = {
        study.layout.tied[site][0]: list({each.key: each for each in row}.values()) for site, row in cells.items()
    }
    sums: dict[int, dict[str, list[Sums]]] = {each.key: {} for row in groups.values() for each in row}
    for index in range(len(examples)):
        try:
            found = yield from part_of(_estimate_batch(study, examples[index], groups, outputs), index, len(examples))
        except (RuntimeError, TypeError, NotImplementedError):  # an op without a gradient
            found = {}
        if not found:
            return
        sums = {key: parts for key, parts in sums.items() if key in found}
        for key, parts in sums.items():
            for name, part in found[key].items():
                parts.setdefault(name, []).append(part)
    for key, parts in sums.items():
        score = Score.from_sums([parts.get(output.name, []) for output in study.layout.outputs], METRICS)
        study.estimates.merge(key, score)


def _estimate_batch(
    study: Study, example: Example, groups: Mapping[Site, Sequence[Setting]], outputs: Sequence[str]
) -> Job[dict[int, dict[str, Sums]]]:
    simulator, tape, samples = study.simulator, example.tape, example.batch.size
    device = simulator.float_model.device
    if tape.obstacle is not None or example.own:  # gradients know nothing of the distance to a baseline
        return {}
    with measuring(device):
        passes = Backpropagation(tape, example.inputs)
        if not simulator.replayer.vouch(example, passes.values):
            return {}
        probes, seeds = _make_probes(study, example, [name for name in outputs if name in example.outputs])
    count = sum(len(each.numbers) for each in probes.values())
    blind, partial = unseen_by_gradients(tape, seeds)
    at: dict[int, list[tuple[Site, Site]]] = {}
    for first in groups:
        for site in study.layout.tied[first]:
            for slot in _effect_slots(tape, site):
                at.setdefault(slot, []).append((first, site))
    lost = {first for slot in blind & at.keys() for first, _ in at[slot]}
    dots: dict[Site, Tensor] = {}
    doubts: dict[Site, Tensor] = {}
    with measuring(device):
        for first, row in groups.items():
            dots[first] = torch.zeros(len(row), count, samples, dtype=torch.float64, device=device)
            doubts[first] = torch.zeros(len(row), dtype=torch.bool, device=device)
    steps = passes.backward(seeds)
    for done in range(len(at)):
        with measuring(device):
            slot, gradients = next(step for step in steps if step[0] in at)
            for first, site in at[slot]:
                if slot in partial:
                    doubts[first] |= True
                if gradients and first not in lost:
                    part, doubt = _project(
                        study, tape, passes.values, site, slot, groups[first], gradients, count, samples
                    )
                    dots[first] = _add(dots[first], part)
                    doubts[first] |= doubt
        yield Progress(done + 1, len(at))
    found = {}
    for first in groups.keys() - lost:
        for setting, seen, doubt in zip(groups[first], dots[first].cpu().numpy(), doubts[first].tolist(), strict=True):
            if np.isfinite(seen).all():
                found[setting.key] = {name: _sums(each, seen) for name, each in probes.items()}
                if doubt:
                    study.doubtful.add(setting.key)
    return found


def _make_probes(
    study: Study, example: Example, outputs: Sequence[str]
) -> tuple[dict[str, _Probes], dict[int, Gradients]]:
    generator = torch.Generator().manual_seed(0)
    probes: dict[str, _Probes] = {}
    seeds: dict[int, Gradients] = {}
    for name in outputs:
        x = example.outputs[name]
        axis = sample_axis(x.shape, example.batch.size)
        arranged = x[None] if axis is None else x.movedim(axis, 0)
        width = math.prod(arranged.shape[1:])
        counts = x.isfinite()
        if (real := study.evaluator.positions(example, x)) is not None:
            counts &= real.view(*real.shape, *[1] * (x.dim() - real.dim()))
        start = sum(len(each.numbers) for each in probes.values())
        numbers = range(start, start + min(width, PROBES))
        for number in numbers:
            signs = torch.randint(2, (len(arranged), width), generator=generator).to(x) * 2 - 1
            if width <= PROBES:
                signs *= torch.arange(width, device=x.device) == number - start
            probe = signs.view(arranged.shape)
            seeds.setdefault(example.tape.outputs[name], {})[number] = (
                probe[0] if axis is None else probe.movedim(0, axis)
            ) * counts
        energy = float(torch.where(counts, x, 0).double().square().sum())
        probes[name] = _Probes(numbers, width <= PROBES, axis is not None, float(counts.sum()), energy)
    return probes, seeds


def _effect_slots(tape: Tape, site: Site) -> Sequence[int]:
    """Where a site's change is read off: at the site, or for a weight or input at its op's results."""
    if site.tap.key not in tape.index:
        return ()
    if site.tap.is_result and not site.is_weight:
        return [tape.nodes[tape.index[site.tap.key]].outputs[site.tap.position]]
    return [slot for slot in tape.nodes[tape.index[site.op.keys[-1]]].outputs if tape.is_float(slot)]


def _project(
    study: Study,
    tape: Tape,
    values: Values,
    site: Site,
    slot: int,
    settings: Sequence[Setting],
    gradients: Gradients,
    count: int,
    samples: int,
) -> tuple[Tensor, Tensor]:
    """`dots[setting, probe, sample]`, and for each setting whether its change is too large to trust them."""
    x = values[slot]
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = _by_sample(x, samples)
    changes = x.new_zeros((len(rows), len(settings), rows.shape[1]), dtype=wide)
    rounding = [math.inf] * len(settings)
    for position, setting in enumerate(settings):
        if (quantizer := setting.quantizers.get(site)) is None:
            continue
        if slot == tape.slot(site.tap) and site.tap.is_result:
            y = quantizer(x)
            if isinstance(quantizer, Grid) and quantizer.dtype.is_integer:
                rounding[position] = x.numel() * float(quantizer.scale.max()) ** 2 / 12
        else:
            injector = Injector(study.simulator.weights, setting.where(lambda each: each is site), passing=True)
            y = replay(tape, values, injector, redo=[tape.index[site.tap.key]], want=[slot])[slot]
        torch.sub(_by_sample(y, samples), rows, out=changes[:, position])
    changes.nan_to_num_(0.0, math.inf, -math.inf)  # the same infinity on both sides
    stacked = torch.stack([_by_sample(gradient, samples) for gradient in gradients.values()], 1).to(wide)
    dots = x.new_zeros((len(settings), count, len(rows)), dtype=torch.float64)
    dots[:, list(gradients)] = torch.bmm(changes, stacked.transpose(1, 2)).permute(1, 2, 0).double()
    energy = torch.linalg.vector_norm(changes, dim=2).double().square().sum(0)
    signal = torch.linalg.vector_norm(rows, dtype=wide).double().square()
    clips = energy > 2 * torch.tensor(rounding, dtype=torch.float64).to(x.device, non_blocking=True)
    return dots, clips | ~(energy <= _LINEAR_UP_TO * signal) | (len(rows) < samples)


def _by_sample(x: Tensor, samples: int) -> Tensor:
    """A row per sample; a single row if the tensor does not seem to have the samples apart."""
    axis = sample_axis(x.shape, samples)
    if axis is not None:
        return x.movedim(axis, 0).reshape(samples, x.numel() // max(samples, 1))
    flattened = x.dim() > 1 and x.numel() and len(x) % samples == 0  # (samples x tokens, features)
    return x.reshape(samples if flattened else 1, -1) if x.numel() else x.reshape(1, 0)


def _add(dots: Tensor, more: Tensor) -> Tensor:
    return dots + more if dots.shape == more.shape else dots.sum(2, keepdim=True) + more.sum(2, keepdim=True)


def _sums(probes: _Probes, dots: np.ndarray) -> Sums:
    """From `dots[probe, sample]`. Where only the energy is known, the error is taken to be Gaussian."""
    seen = dots[probes.numbers]
    seen = seen if probes.per_sample else seen.sum(1, keepdims=True)
    if not seen.size or not probes.elements:
        return Sums()
    energies = (seen**2).sum(0) if probes.one_hot else (seen**2).mean(0)
    width = probes.elements / len(energies)
    if probes.one_hot and seen.size >= probes.elements:
        absolute, largest = np.abs(seen).sum(), np.abs(seen).max()
    else:
        absolute = np.sqrt(2 / math.pi * energies * width).sum()
        largest = math.sqrt(energies.max() / width * max(2 * math.log(width), 1))
    squared, signal = float(energies.sum()), probes.energy
    return Sums(probes.elements, float(absolute), float(largest), squared, signal, signal + squared, signal)
