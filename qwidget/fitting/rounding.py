"""Rounding weights by GPTQ: which of them go through its loop together, and the `Stored` that each becomes."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qwidget.fitting.layers import MatrixLayer
from qwidget.jobs import Job, Progress, stepwise
from qwidget.model.environment import measuring
from qwidget.numerics.blocks import Blocks, working_dtype
from qwidget.numerics.chunks import chunk_size
from qwidget.numerics.clipping import SHARES, best_scales
from qwidget.numerics.dtypes import DType
from qwidget.numerics.gptq import BLOCK, Problem, damping, gptq_codes, input_energy
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.stored import Stored
from qwidget.numerics.transforms import Transform, Unchanged, transformed
from qwidget.simulation.running.weights import Weights
from qwidget.simulation.workers import Spread, Work
from qwidget.sites.layout import Site

_BLOCK_ON_CPU = 1 << 19  # elements; a block of a whole stack should stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Rounding:
    """A weight to round under the scales of `plain`, which does not clip if it only rounds."""

    layer: MatrixLayer
    plain: Quantizer
    transforms: tuple[Transform, ...]
    input_transforms: tuple[Transform, ...]
    searches_scales: bool

    @property
    def run(self) -> int:
        """How many inputs share a scale."""
        return (self.plain.scheme.group_size if isinstance(self.plain, Blocks) else None) or self.layer.site.width

    @property
    def outputs(self) -> int:
        """Of each of a conv's groups."""
        site = self.layer.site
        return int(site.elements) // site.width // self.layer.geometry.groups

    @property
    def kind(self) -> Hashable:
        """Equal for the weights that can share a loop."""
        return self.plain.dtype, self.plain.part, self.run, self.layer.site.width, self.layer.geometry.groups


Stack = list[list[Rounding]]
"""For each of several inputs, the weights that read it."""


def round_weights(
    hessians: Mapping[Rounding, Tensor],
    rows: Mapping[Site, int | None],
    weights: Weights,
    room: int,
    spread: Spread,
    into: dict[Rounding, Stored],
) -> Job[None]:
    """Each stack takes about `room` bytes at most. Its results go `into` the mapping as soon as it is done."""
    stacks = list(_stacks(hessians, room))
    jobs = ((stack, _work(stack, hessians, rows, weights)) for stack in stacks)
    done = 0
    with contextlib.closing(spread(jobs)) as steps:
        for step in steps:
            if step is not None:
                into |= zip((each for readers in step[0] for each in readers), step[1], strict=True)
                done += 1
            yield Progress(done, len(stacks))


def _stacks(hessians: Mapping[Rounding, Tensor], room: int) -> Iterator[Stack]:
    by_input: dict[Hashable, list[Rounding]] = {}
    for each in hessians:
        names = (transform.name for transform in each.input_transforms if not isinstance(transform, Unchanged))
        by_input.setdefault((id(hessians[each]), each.kind, each.searches_scales, *names), []).append(each)
    by_shape: dict[tuple[Hashable, int], Stack] = {}
    for readers in by_input.values():
        by_shape.setdefault((readers[0].kind, sum(each.outputs for each in readers)), []).append(readers)
    for (_, outputs), alike in by_shape.items():
        hessian = hessians[alike[0][0]]
        rows, inputs = len(hessian) * outputs, hessian.shape[1]
        size = hessian.nbytes + 3 * rows * inputs * hessian.itemsize  # its factor; weights, errors and codes
        count = max(min(room // size, chunk_size(hessian, _BLOCK_ON_CPU) // (rows * BLOCK)), 1)
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _work(
    stack: Stack, hessians: Mapping[Rounding, Tensor], rows: Mapping[Site, int | None], weights: Weights
) -> Work[object, list[Stored]]:
    """A job with all that it needs, so that an executor's worker can do it."""
    problems, first = [], stack[0][0]
    with measuring(hessians[first].device):
        for readers in stack:
            hessian = hessians[readers[0]]
            factors = readers[0].layer.input_factors(readers[0].input_transforms, hessian.device)
            seen = rows[readers[0].layer.site] if readers[0].searches_scales else None
            energy = input_energy(hessian, factors)
            energy = (energy / energy.mean(1, keepdim=True)).nan_to_num_(0, 0, 0)
            added = damping(energy, seen)
            parts = zip(*(_matrices(each, weights, energy + added) for each in readers), strict=True)
            weight, scale, zero_point = (torch.cat(each, 1) if len(each) > 1 else each[0] for each in parts)
            outputs = [each.outputs for each in readers]
            problems.append(Problem(weight, scale, zero_point, outputs, hessian, factors, added))
    axes = [each.layer.site.block_axes for readers in stack for each in readers]
    return functools.partial(_rounded, problems, axes, first.plain.dtype, first.run, first.plain.part == "both")


def _matrices(rounding: Rounding, weights: Weights, energy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, its scales and its zero points, each as `[group, output, ...]`."""
    layer = rounding.layer
    weight = transformed(weights.tensor(layer.site), rounding.transforms)
    matrices = layer.matrices(weight)
    groups, outputs, _ = matrices.shape
    scale, zero_point = (
        (each if each.dim() == 2 else each.reshape(-1, 1)).expand(groups * outputs, -1).unflatten(0, (groups, outputs))
        for each in rounding.plain.parameters(weight)
    )
    if rounding.searches_scales:
        scale = torch.stack(
            [_searched(rounding, *each) for each in zip(matrices, scale, zero_point, energy, strict=True)]
        )
    return matrices, scale, zero_point


def _searched(rounding: Rounding, weight: Tensor, scale: Tensor, zero_point: Tensor, energy: Tensor) -> Tensor:
    """The candidates keep to the site's own range and floor, and to the dtype in which an export stores scales."""
    plain = rounding.plain
    assert isinstance(plain, Blocks)
    shares = scale.new_tensor([each for each in SHARES if each <= 1 or plain.limits is None])
    candidates = (scale * shares[:, None, None]).clamp_min_(plain.min_scale)
    candidates = candidates.to(working_dtype(weight.dtype, plain.dtype)).float()
    return best_scales(weight, candidates, zero_point, energy, plain.dtype, rounding.run)


def _rounded(
    problems: list[Problem], axes: list[tuple[int, ...]], dtype: DType, run: int, clip: bool, _: object
) -> Job[list[Stored]]:
    def job() -> Job[list[Stored]]:
        found: list[Stored] = []
        for problem, codes in zip(problems, (yield from gptq_codes(problems, dtype, run, clip=clip)), strict=True):
            parts = (each.split(list(problem.outputs), 1) for each in (codes, problem.scale, problem.zero_point))
            for tensors in zip(*parts, strict=True):
                matrices = (each.flatten(0, 1).contiguous() for each in tensors)
                # Its key is never read, since the `Fitted` quantizer that holds it has one.
                found.append(Stored.of(dtype, *matrices, digest=b"gptq", axes=axes[len(found)], group_size=run))
        return found

    return stepwise(job(), lambda: measuring(problems[0].weight.device))
