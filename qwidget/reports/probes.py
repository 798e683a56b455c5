"""Probes: vectors over an output, whose gradients show how a change anywhere in the model reaches it.

A probe's gradient at an op's result, dotted with a change there, is the probe's view of the change at the output.
A small output gets a probe for each element, which recovers the whole change. A larger one gets random signs,
whose mean square estimates its energy. The part of that change which lies along the output itself is often the
largest, so it has a probe of its own, and the random ones leave it out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qwidget.model.batches import sample_axis
from qwidget.numerics.objectives import Objective
from qwidget.numerics.sums import Sums, compare

_ONE_HOT_UP_TO = 8  # elements of an output, for each sample
_STEADY_VIEWS = 32  # random probes x samples, from which on whole dots alone are good to about a decibel
_CHANNEL_VARIANCE = 0.1  # relative; how far the energy of a change typically is from the sum of its channels'
_DEVIATIONS = 3.0  # of the interval that the whole dots give


@dataclass(frozen=True)
class Probes:
    """The probes of one output of one batch, for one objective. `numbers` places them among all of the batch."""

    name: str
    objective: Objective
    output: Tensor
    real: Tensor | None  # the positions that are not padding
    axis: int | None  # of the samples
    numbers: range
    seed: int

    @classmethod
    def of(
        cls, name: str, objective: Objective, x: Tensor, real: Tensor | None, samples: int, random: int, seed: int
    ) -> "Probes":
        """`random` is the number of random probes, should the output be a large one."""
        axis = sample_axis(x.shape, samples)
        axis = None if objective.needs_logits and x.dim() == 1 else axis
        rows = 1 if axis is None else max(samples, 1)
        count = x.numel() // rows
        if count > _ONE_HOT_UP_TO:
            count = random + (not objective.needs_logits)
        return cls(name, objective, x, real, axis, range(count), seed)

    def after(self, first: int) -> "Probes":
        return replace(self, numbers=range(first, first + len(self.numbers)))

    @property
    def _arranged(self) -> Tensor:
        return self.output[None] if self.axis is None else self.output.movedim(self.axis, 0)

    @property
    def is_one_hot(self) -> bool:
        return math.prod(self._arranged.shape[1:]) <= _ONE_HOT_UP_TO

    @cached_property
    def _float(self) -> Sums:
        """The count, rows and energy of what counts of the output."""
        x = self.output if self.real is None else self.output[self.real]
        rows = x.reshape(-1, x.shape[-1] if x.dim() else 1) if x.numel() else x.reshape(0, 1)
        norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(x.dtype, torch.float32))
        energy = float(norms.cpu().double().square().sum())
        return Sums(x.numel(), xx=energy, rows=len(rows)) if math.isfinite(energy) else compare(x, x)

    @property
    def is_noisy(self) -> bool:
        """Whether they are too few for a site whose change cannot be taken apart by channel."""
        return not self.is_one_hot and (len(self.numbers) - self._has_parallel) * len(self._arranged) < _STEADY_VIEWS

    @property
    def _has_parallel(self) -> bool:
        """Whether the last probe points along the output."""
        return not self.is_one_hot and not self.objective.needs_logits

    @cached_property
    def _lengths(self) -> Tensor:
        return torch.linalg.vector_norm(self._rows(), dim=1, keepdim=True)

    def _rows(self) -> Tensor:
        """The output with a row for each sample, and zeros for what does not count. It may be the output itself."""
        x = self.output.to(torch.promote_types(self.output.dtype, torch.float32))
        if self._float.elements != x.numel():
            x = x.masked_fill(self._left_out(), 0)
        return (x[None] if self.axis is None else x.movedim(self.axis, 0)).reshape(len(self._arranged), -1)

    def _left_out(self) -> Tensor:
        x, real = self.output, self.real
        return ~x.isfinite() if real is None else ~x.isfinite() | ~real.view(*real.shape, *[1] * (x.dim() - real.dim()))

    def vector(self, number: int) -> Tensor:
        """The same each time, so that a large one need not be kept."""
        x, shape, position = self.output, self._arranged.shape, number - self.numbers.start
        if self._has_parallel and number == self.numbers[-1]:
            rows = (self._rows() / self._lengths).nan_to_num_(0.0)
        else:
            rows = self._signs(position).view(shape[0], -1)
            if self.is_one_hot:  # the signs keep samples from adding up where a tensor holds them as one
                rows *= torch.arange(rows.shape[1], device=x.device) == position
            elif self._has_parallel:
                along = self._rows()
                share = torch.bmm(rows[:, None], along[:, :, None])[:, 0] / self._lengths / self._lengths
                rows.addcmul_(along, share.nan_to_num_(0.0, 0.0, 0.0), value=-1)
        signs = rows.view(shape)[0] if self.axis is None else rows.view(shape).movedim(0, self.axis)
        probe = self.objective.probe(signs, x).to(x.dtype)
        return probe if self._float.elements == x.numel() else probe.masked_fill_(self._left_out(), 0)

    def _signs(self, position: int) -> Tensor:
        """A random sign for each element. They go to the device once, as bits, and so are the same on every device."""
        x = self.output
        if position not in self._bits:
            words = np.random.default_rng([self.seed, position]).bit_generator.random_raw(x.numel() // 64 + 1)
            self._bits[position] = torch.from_numpy(words.astype("<u8", copy=False).view(np.uint8)).to(x.device)
        return F.embedding(self._bits[position].int(), self._signs_of_bytes).view(-1)[: x.numel()]

    @cached_property
    def _bits(self) -> dict[int, Tensor]:
        return {}

    @cached_property
    def _signs_of_bytes(self) -> Tensor:
        bits = torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1))
        return bits.to(self.output.device, torch.promote_types(self.output.dtype, torch.float32)) * 2 - 1

    def read(self, dots: np.ndarray, squares: np.ndarray) -> tuple[Sums, bool]:
        """The sums at the output, from `[probe, sample]` of the first probes, and whether they are in doubt.

        `dots` are whole dot products, and `squares` the sums of their squared parts, a part for each channel.
        """
        known = self._float
        if not dots.size or not known.elements:
            return Sums(), False
        if self.axis is None:
            dots, squares = dots.sum(1, keepdims=True), squares.sum(1, keepdims=True)
        is_complete, parallel, in_doubt = len(dots) == len(self.numbers), np.zeros(dots.shape[1]), False
        if self.is_one_hot:
            energies = (dots**2).mean(0) * len(self.numbers)
        else:
            if self._has_parallel and is_complete:
                parallel, dots, squares = dots[-1], dots[:-1], squares[:-1]
            factor, in_doubt = _correction(dots, squares)
            energies = squares.mean(0) * factor + parallel**2
        total = float(energies.sum())
        if self.objective.needs_logits:
            return Sums(known.elements, rows=known.rows, divergence=total), in_doubt
        width = known.elements / len(energies)
        if self.is_one_hot and is_complete and dots.size >= known.elements:
            absolute, largest = np.abs(dots).sum(), np.abs(dots).max()
        else:  # the error is taken to be Gaussian
            absolute = np.sqrt(2 / math.pi * energies * width).sum()
            largest = math.sqrt(energies.max() / width * max(2 * math.log(width), 1))
        xx, xe = known.xx, float(parallel @ self._sample_lengths) if self._has_parallel else 0.0
        return Sums(known.elements, float(absolute), float(largest), total, xx, xx + 2 * xe + total, xx + xe), in_doubt

    @cached_property
    def _sample_lengths(self) -> np.ndarray:
        return self._lengths[:, 0].cpu().double().numpy()


def _correction(dots: np.ndarray, squares: np.ndarray) -> tuple[float, bool]:
    """Channels mostly round independently, and then `squares` has the mean of `dots**2` with far less variance.

    This factor weighs the two by their variances. Where the dots rule that out, as when all channels err alike, it
    is the nearest one that they allow, and is in doubt.
    """
    if not (expected := squares.sum()):
        return 1.0, False
    variance = 2 * float(((squares / expected) ** 2).sum())  # of `ratio`, a chi-square over its degrees of freedom
    ratio = float((dots**2).sum() / expected)
    factor = 1 + (ratio - 1) * _CHANNEL_VARIANCE / (_CHANNEL_VARIANCE + variance)
    spread = math.sqrt(variance) / 3  # its cube root is about normal (Wilson and Hilferty, 1931)
    low, high = (max(1 - spread**2 + sign * _DEVIATIONS * spread, 1e-2) ** 3 for sign in (-1, 1))
    return min(max(factor, ratio / high), ratio / low), ratio > high


class Seeds(Mapping[int, Tensor]):
    """The probes of one slot by number, each made when it is read: those of a vocabulary's logits are large."""

    def __init__(self, probes: Sequence[Probes], numbers: Sequence[int]) -> None:
        self._owners = {number: each for each in probes for number in each.numbers if number in numbers}

    def __getitem__(self, number: int) -> Tensor:
        return self._owners[number].vector(number)

    def __contains__(self, number: object) -> bool:
        return number in self._owners

    def __iter__(self) -> Iterator[int]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)
