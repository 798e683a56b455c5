"""The ways to show one sample of an output, and the choice among them. In each, the float model comes first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qwidget.numerics.chunks import row_chunks
from qwidget.reports.samples import pictures
from qwidget.reports.samples.pictures import ClassMaps, Maps, distance

TOP = 5
_POINTS = 2000
_STEPS = 600  # of a signal's curve
_SHORTEST_SIGNAL, _LONGEST_EMBEDDING, _MOST_TRACKS = 16, 8192, 8


@dataclass(frozen=True)
class Text:
    positions: np.ndarray
    tokens: np.ndarray
    errors: list[np.ndarray]  # KL for a vocabulary's logits, and else SQNR
    likeliest: list[tuple[np.ndarray, np.ndarray]]  # tokens and their probabilities; none but for a vocabulary


@dataclass(frozen=True)
class Classes:
    probabilities: list[np.ndarray]
    tokens: list[tuple[int, int]] | None = None  # with their positions, if the model chooses among those of its input


@dataclass(frozen=True)
class Signals:
    """Each curve has the least and the greatest value at each of its steps."""

    curves: list[np.ndarray]
    differences: list[np.ndarray]
    length: int
    channels: int
    channel: int


@dataclass(frozen=True)
class Scatter:
    values: list[np.ndarray]
    count: int  # of all the values, which may be more than are shown
    non_finite: int


@dataclass(frozen=True)
class Incomparable:
    reason: str


View = Text | Classes | Maps | ClassMaps | Signals | Scatter | Incomparable


@dataclass(frozen=True)
class Clues:
    """What the model and its input say about an output, beyond its shape."""

    scores_classes: bool
    has_channels_first: bool
    input_shapes: Sequence[torch.Size]  # of one sample, for each float input
    has_names: Callable[[int], bool]  # whether the user has names for so many classes


def view_of(tensors: Sequence[Tensor], clues: Clues) -> View:
    """For an output that is no text."""
    tensors = [each.float() for each in tensors]
    x, core = tensors[0], tensors[0].squeeze()
    if not x.numel():
        return Incomparable("It is empty.")
    if core.dim() == 1 and _has_classes(len(core), clues):
        return Classes([_probabilities(each.flatten(), x.flatten()).cpu().numpy() for each in tensors])
    if (planes := pictures.as_planes(x)) is not None and (x.dim() == 3 or _has_an_inputs_form(x, clues)):
        stacks = [pictures.as_planes(each) for each in tensors]
        has_classes = len(planes) > 1 and _has_classes(len(planes), clues)
        return (pictures.class_maps if has_classes else pictures.maps)([each for each in stacks if each is not None])
    if core.dim() in (1, 2):
        tracks = [torch.atleast_2d(each.squeeze()) for each in tensors]
        tracks = [each.T if len(each) > each.shape[1] else each for each in tracks]
        if _is_signal(tracks[0], clues):
            return _signals(tracks)
    return _scatter([each.flatten() for each in tensors])


def likeliest(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The first few tokens at each position, and their probabilities."""
    found = [rows.float().softmax(1).topk(min(TOP, logits.shape[1])) for rows in row_chunks(logits)]
    probabilities, tokens = (torch.cat(each).cpu().numpy() for each in zip(*found, strict=True))
    return tokens, probabilities


def _has_classes(width: int, clues: Clues) -> bool:
    return clues.scores_classes or clues.has_names(width)


def _probabilities(scores: Tensor, floats: Tensor) -> Tensor:
    """A model that ends in a softmax has them already."""
    are_given = bool(floats.min() >= 0) and abs(float(floats.sum()) - 1) < 1e-2
    return scores.clone() if are_given else scores.softmax(0)


def _has_an_inputs_form(x: Tensor, clues: Clues) -> bool:
    """A matrix is a map if an input picture has its proportions."""
    sides = (shape[:2] if shape[2] in (1, 3) else shape[1:] for shape in clues.input_shapes if len(shape) == 3)
    return any(abs(x.shape[0] * width / (x.shape[1] * height) - 1) < 0.1 for height, width in sides)


def _is_signal(tracks: Tensor, clues: Clues) -> bool:
    """An embedding has the shape of a signal too, but its neighbouring values have nothing in common."""
    channels, length = tracks.shape
    if length < _SHORTEST_SIGNAL or channels > _MOST_TRACKS:
        return False
    if clues.has_channels_first or length > _LONGEST_EMBEDDING:
        return True
    centred = (tracks - tracks.mean(1, keepdim=True)).nan_to_num(0, 0, 0)
    return bool((centred[:, 1:] * centred[:, :-1]).sum() > 0.6 * centred.square().sum())


def _signals(tracks: Sequence[Tensor]) -> Signals:
    """The channel with the most error."""
    errors = torch.stack([distance(tracks[0], each).square().sum(1) for each in tracks[1:]])
    channel = int(errors.sum(0).argmax())
    curves = [each[channel] for each in tracks]

    def envelope(curve: Tensor) -> np.ndarray:
        both = torch.stack([-curve, curve])[:, None]
        return pictures.shrunk(both, peaks=True, within=(1, _STEPS))[:, 0].numpy() * np.array([[-1], [1]])

    differences = [envelope(each - curves[0]) for each in curves[1:]]
    return Signals(list(map(envelope, curves)), differences, len(curves[0]), len(tracks[0]), channel)


def _scatter(values: Sequence[Tensor]) -> Scatter:
    """Of too many values, those with the largest errors and a random pick of the rest."""
    stacked = torch.stack(list(values))
    finite = stacked[:, stacked.isfinite().all(0)]
    if (count := finite.shape[1]) > _POINTS:
        worst = (finite[1:] - finite[0]).abs().amax(0).topk(_POINTS // 10).indices.cpu()
        spread = torch.randint(count, (_POINTS - len(worst),), generator=torch.Generator().manual_seed(0))
        finite = finite[:, torch.cat([worst, spread]).unique()]
    return Scatter(list(finite.cpu().numpy()), stacked.shape[1], stacked.shape[1] - count)
