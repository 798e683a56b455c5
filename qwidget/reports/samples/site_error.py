"""Where one site's own error lies in one sample: its float tensor against the quantized copy."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwidget.jobs import Job
from qwidget.model.batches import sample_axis
from qwidget.numerics import metrics
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT
from qwidget.reports.samples.gallery import Place
from qwidget.reports.samples.pictures import distance, shrunk
from qwidget.reports.sequences import token_inputs
from qwidget.simulation.running.examples import Example
from qwidget.sites.layout import Site
from qwidget.study.study import Study

_ROWS, _COLUMNS = 96, 512


@dataclass(frozen=True)
class ErrorMap:
    error: np.ndarray  # the root mean square in each cell
    clipped: np.ndarray  # whether any value of the cell is


@dataclass(frozen=True)
class SiteError:
    """For a weight, a position is an input of the layer and a channel an output."""

    sqnr: float
    clipped: int
    values: int
    channels: int
    positions: tuple[int, int]  # the first and the last
    grid: tuple[int, int] | None  # the height and width, if the positions are a picture's
    worst_channel: tuple[int, float]  # with its share of the squared error
    worst_position: tuple[int, float]
    both: ErrorMap  # a row for each channel, and a column for each position
    spatial: ErrorMap | None  # over all channels
    is_whole_batch: bool  # the tensor has no axis of samples


def site_error(study: Study, plan: Plan, site: Site, place: Place) -> Job[SiteError | None]:
    """None if the site is float, or the sample does not reach it."""
    if (quantizer := plan.quantizer(site)) is None:
        return None
    yield from study.fit_weights([plan.alone([site])])
    x = study.weights.tensor(site) if site.is_weight else study.tensors(place.batch, FLOAT).get(site.port)
    if x is None or not x.numel():
        return None
    x = quantizer.as_deployed(x.detach())  # a dynamic range is that of the whole batch
    tensors = [x, quantizer.deployed(x), quantizer.deployed.clipped(x).expand_as(x)]
    if site.is_weight:
        rows = [torch.atleast_1d(each).movedim(site.axis or 0, 0) for each in tensors]
        return _summed([each.reshape(len(each), -1) for each in rows], None, None, is_whole_batch=False)
    example = study.examples[place.batch]
    if (real := example.padding.positions(site.port, x)) is not None:
        tensors.append(real.reshape(*real.shape, *[1] * (x.dim() - real.dim())).expand_as(x))
    if (axis := sample_axis(x.shape, example.batch.size)) is not None:
        tensors = [each.select(axis, place.sample) for each in tensors]
    has_channels_first = site.block_axes == (1,) and axis == 0
    grid = (x.shape[2], x.shape[3]) if has_channels_first and x.dim() == 4 else None
    matrices = [each.flatten(1) if has_channels_first else _by_channel(each, example) for each in tensors]
    real = None if real is None else matrices.pop().any(0)
    return _summed(matrices, real, grid, is_whole_batch=axis is None and example.batch.size > 1)


def _by_channel(x: Tensor, example: Example) -> Tensor:
    """[channel, position]. The heads of attention count as channels."""
    lengths = {example.batch.tensors[example.batch.inputs[name]].shape[-1] for name in token_inputs(example)}
    x = torch.atleast_2d(x)
    axis = next((each for each in reversed(range(x.dim() - 1)) if x.shape[each] in lengths), None)
    return (x.flatten(0, -2) if axis is None else x.movedim(axis, 0).flatten(1)).T


def _summed(
    matrices: list[Tensor], real: Tensor | None, grid: tuple[int, int] | None, *, is_whole_batch: bool
) -> SiteError | None:
    positions = torch.arange(matrices[0].shape[1])
    if real is not None:
        matrices, positions, grid = [each[:, real] for each in matrices], positions[real.cpu()], None
    x, y, clipped = matrices
    if not x.numel():
        return None
    squared, marks = distance(x.float(), y.float()).square_(), clipped.float()
    total = float(squared.sum()) or math.inf
    by_channel, by_position = squared.sum(1).max(0), squared.sum(0).max(0)
    return SiteError(
        metrics.evaluate(metrics.SQNR, x, y),
        int(clipped.count_nonzero()),
        x.numel(),
        len(x),
        (int(positions[0]), int(positions[-1])),
        grid,
        (int(by_channel.indices), float(by_channel.values) / total),
        (int(positions[int(by_position.indices)]), float(by_position.values) / total),
        _map(squared, marks, (_ROWS, _COLUMNS)),
        grid and _map(squared.mean(0).view(grid), marks.amax(0).view(grid), (_ROWS, _ROWS)),
        is_whole_batch,
    )


def _map(squared: Tensor, marks: Tensor, within: tuple[int, int]) -> ErrorMap:
    error = shrunk(squared[None], within=within)[0].sqrt()
    return ErrorMap(error.numpy(), shrunk(marks[None], peaks=True, within=within)[0].numpy() > 0)
