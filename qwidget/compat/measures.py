"""The other tools' metrics, most of them means over samples, and a ranked report of one."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qwidget.errors import unknown

_BAR = 20
_PPQ_EPSILON = 1e-7  # keeps one all-zero sample from making the mean infinite

Row = tuple[str, float]


def _noise_over_signal(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).square().sum(1) / (x.square().sum(1) + _PPQ_EPSILON)


def _cosine(x: Tensor, y: Tensor) -> Tensor:
    lengths = x.norm(dim=1) * y.norm(dim=1)
    return torch.where((x == y).all(1), 1, torch.where(lengths == 0, 0, (x * y).sum(1) / lengths))


def _sqnr(x: Tensor, y: Tensor) -> Tensor:
    noise = (x - y).square().sum()
    return torch.where(noise == 0, math.inf, 10 * torch.log10(x.square().sum() / noise)).view(1)


@dataclass(frozen=True)
class Measure:
    title: str
    of_rows: Callable[[Tensor, Tensor], Tensor]
    higher_is_better: bool = False

    def values(self, x: Tensor, y: Tensor | None) -> list[float]:
        """One for each slice along dimension 0 of a float tensor and its quantized twin; a vector is one slice."""
        if y is None or x.shape != y.shape:
            return [math.nan]
        if not x.numel():
            return []
        if not x.sum().isfinite():  # the same infinity or NaN on both sides is no error
            same = ~x.isfinite() & ((x == y) | (x.isnan() & y.isnan()))
            x, y = torch.where(same, 0, x), torch.where(same, 0, y)
        rows = (each.reshape(len(x) if x.dim() > 1 else 1, -1).cpu().double() for each in (x, y))
        return self.of_rows(*rows).tolist()

    def ranked(self, rows: Iterable[Row]) -> list[Row]:
        """Worst first. NaN, which means that the tensors cannot be compared, is the worst."""
        sign = 1 if self.higher_is_better else -1
        return sorted(rows, key=lambda row: -math.inf if math.isnan(row[1]) else sign * row[1])


SNR = Measure("noise over signal", _noise_over_signal)
MSE = Measure("mean squared error", lambda x, y: (x - y).square().mean(1))
COSINE = Measure("cosine similarity", _cosine, higher_is_better=True)
# As TinyNeuralNetwork has it, from torch: a slice of zeros has a cosine of 0, even with itself.
TORCH_COSINE = Measure(COSINE.title, torch.cosine_similarity, higher_is_better=True)
SQNR = Measure("SQNR in dB", _sqnr, higher_is_better=True)


def parse_measure(kind: str, name: object, known: Mapping[str, Measure]) -> Measure:
    if (measure := known.get(str(name).strip().lower())) is None:
        raise unknown(kind, name, known)
    return measure


def mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def print_ranking(heading: str, measure: Measure, rows: Iterable[Row]) -> None:
    """Each bar shows the row's noise as a share of the worst row's."""
    ranked, is_cosine = measure.ranked(rows), measure.title == COSINE.title
    noise = [1 - value if is_cosine else 10 ** (-value / 10) if measure is SQNR else value for _, value in ranked]
    longest = max((each for each in noise if math.isfinite(each)), default=0)
    width = max((len(name) for name, _ in ranked), default=0)
    print(f"{heading}: {measure.title}, worst first")
    for (name, value), each in zip(ranked, noise, strict=True):
        share = 1 if not math.isfinite(each) else each / longest if longest > 0 else 0
        digits = ".6f" if is_cosine else ".2f" if measure is SQNR else ".3e"
        print(f"  {name:<{width}}  {value:>10{digits}}  {'#' * round(_BAR * share)}".rstrip())
    if not ranked:
        print("  (none)")
