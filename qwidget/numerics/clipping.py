"""A search for the scale of each group of weights: a narrower range clips a few weights, and rounds the rest finer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.numerics.chunks import chunk_size
from qwidget.numerics.dtypes import DType

# Of the min-max scale. A wider one can win too, by putting a code right on the weight that matters most.
SHARES = tuple(each / 40 for each in range(30, 45))


def best_scales(
    weight: Tensor, candidates: Tensor, zero_point: Tensor, energy: Tensor, dtype: DType, run: int
) -> Tensor:
    """For each run of inputs, the candidate under which nearest rounding has the least error in the layer's output.

    The shapes are `weight[output, input]`, `candidates[candidate, output, run]`, `zero_point[output, run]` and
    `energy[input]`. Each input's error counts by its energy, as if the inputs were independent.
    """
    run = min(run, weight.shape[1])
    short = -weight.shape[1] % run
    energy = F.pad(energy, (0, short)).view(-1, run)
    rows, found = max(chunk_size(weight) // weight.shape[1], 1), []
    for part, scales, zeros in zip(weight.split(rows), candidates.split(rows, 1), zero_point.split(rows), strict=True):
        runs = F.pad(part.float().nan_to_num(0, 0, 0), (0, short)).unflatten(1, (-1, run))
        first, last = (end - zeros[..., None].float() for end in (dtype.qmin, dtype.qmax))
        errors = []
        for scale in scales[..., None]:
            values = (runs / scale).round_().clamp_min_(first).clamp_max_(last).mul_(scale)
            errors.append(values.sub_(runs).square_().mul_(energy).sum(2))
        found.append(scales.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0])
    return torch.cat(found)
