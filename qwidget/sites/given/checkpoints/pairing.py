"""Which of a checkpoint's tensors stands for which of the float model's, and whether the two belong together."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.constants import Constant
from qwidget.sites.given.checkpoints import experts
from qwidget.sites.given.checkpoints.contents import Contents, config_of, tensor_name
from qwidget.sites.given.checkpoints.layers import Layer
from qwidget.sites.given.checkpoints.names import by_shape, partners
from qwidget.trees import printable

_CHUNK = 1 << 18  # elements that are compared at a time
_CONSTANTS = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "num_attention_heads")


class Pairing:
    """Making one checks the names and the shapes, so that a wrong pair is refused before any data is read."""

    def __init__(self, contents: Contents, layers: dict[str, Layer]) -> None:
        self.contents = contents
        self.layers = {tensor_name(path): layer for path, layer in layers.items()}  # by their name for its weight
        held = contents.float_model.root.state_dict(keep_vars=True)
        ours = {name: tensor for name, tensor in held.items() if isinstance(tensor, Tensor)}
        quantized = {path for path, layer in layers.items() if layer.weight}
        plain = [
            name
            for name in contents.tensors
            if name.rpartition(".")[0] not in quantized or name.rpartition(".")[2] == "bias"
        ]
        self._experts = experts.parts_of_stacks(contents.float_model)
        views = {name: view for parts in self._experts.values() for name, view in parts.items()}
        names = dict.fromkeys([*self.layers, *plain])
        found = partners(names, [*ours, *views])
        left = ours.keys() - found.values()
        found |= by_shape(
            {name: self._shape(name) for name in names if name not in found},
            {name: tuple(ours[name].shape) for name in left},
        )
        self.theirs = {name: other for other, name in found.items()}  # by our name
        self._aliases: dict[int, list[str]] = {}
        for name, tensor in ours.items():
            self._aliases.setdefault(id(tensor), []).append(name)
        split = {
            experts.stack_of(module) for module, parts in self._experts.items() if parts.keys() & self.theirs.keys()
        }
        for name, tensor in ours.items():
            if name not in split:
                self._check(name, tensor)
        for module, parts in self._experts.items():
            for name, view in parts.items() if experts.stack_of(module) in split else ():
                self._check(name, view)
        # A head that the float model lacks is no reason to refuse, but one more numbered layer is.
        if extra := next((name for name in self.layers if name not in found and any(map(str.isdigit, name))), None):
            raise self.mismatch(f"the float model has no {printable(extra)}")
        mine, other = _constants(config_of(contents.float_model.root)), _constants(contents.config)
        for key in (key for key in mine if key in other and not math.isclose(mine[key], other[key], rel_tol=1e-4)):
            raise self.mismatch(f"{key} is {mine[key]:g} in the config of one, and {other[key]:g} in that of the other")

    def name_of(self, held: Constant, module: str = "") -> str | None:
        """Their name for one of the float model's tensors. Of tied ones, that in `module` comes first."""
        aliases = sorted(self._aliases.get(id(held.original), ()), key=lambda name: name.rpartition(".")[0] != module)
        return next((self.theirs[name] for name in aliases if name in self.theirs), None)

    def parts_of(self, module: str) -> list[tuple[str, Tensor]]:
        """Their names for the layers that are one stacked expert's layer here, each with our rows of it."""
        return [
            (self.theirs[name], view) for name, view in self._experts.get(module, {}).items() if name in self.theirs
        ]

    def is_quantized(self, name: str | None) -> bool:
        return name in self.layers and self.layers[name].weight is not None

    def changed(self, name: str | None, ours: Tensor) -> Tensor | None:
        """Their float tensor, if it differs from ours by more than a cast to another dtype does."""
        tensors = self.contents.tensors
        if name is None or name not in tensors or is_same(lambda: tensors[name], ours):
            return None
        return tensors[name].to(ours.device, copy=True)

    def mismatch(self, why: str, otherwise: str = "") -> QwidgetError:
        return QwidgetError(
            f"The float model and {self.contents.name} do not belong together: {why}. "
            f"Pass as `model` the very model that was quantized.{otherwise}{self.contents.unpacking_hint}"
        )

    def _shape(self, name: str) -> tuple[int, ...]:
        weight = self.layers[name].weight if name in self.layers else None
        return weight.shape if weight else tuple(self.contents.tensors[name].shape)

    def _check(self, name: str, ours: Tensor) -> None:
        theirs = self.theirs.get(name)
        if theirs is None:
            is_tied = any(alias in self.theirs for alias in self._aliases.get(id(ours), ()))
            is_buffer = id(ours) in self._aliases and not isinstance(ours, torch.nn.Parameter)
            if not is_buffer and not is_tied:
                raise self.mismatch(f"the latter has nothing for {printable(name)}")
            return
        if theirs in self.layers and (weight := self.layers[theirs].weight):
            shape: tuple[int, ...] = weight.shape
            fits = ours.dim() > 1 and sorted(shape) == sorted(ours.flatten(1).shape)  # GPT-2 holds it transposed
        else:
            tensor = self.contents.tensors[theirs]
            shape, fits = tuple(tensor.shape), tensor.shape == ours.shape
            if ours.is_floating_point() and (tensor.itemsize == 1 or not tensor.is_floating_point()):
                raise QwidgetError(f"{self.contents.name} holds {printable(theirs)} as {tensor.dtype}, without scales.")
        if not fits:
            raise self.mismatch(f"{printable(name)} has the shape {tuple(ours.shape)} in one, and {shape} in the other")


def _constants(config: Mapping[str, Any]) -> dict[str, float]:
    """The numbers of a transformers config that change what the model computes, though no tensor shows them."""
    homes = [each for each in (config, config.get("rope_parameters")) if isinstance(each, Mapping)]
    return {key: home[key] for home in homes for key in _CONSTANTS if isinstance(home.get(key), int | float)}


def is_same(theirs: Callable[[], Tensor], ours: Tensor) -> bool:
    """`theirs` is asked anew for each part, which keeps only that part of a file in memory."""
    dtype = theirs().dtype
    for start in range(0, ours.numel(), step := max(_CHUNK, ours.numel() // 64)):
        x, y = (each.reshape(-1)[start : start + step].to(ours.device) for each in (ours, theirs()))
        if not (torch.equal(x.to(dtype), y) or torch.equal(x, y.to(x.dtype)) or is_close(x, y)):
            return False
    return True


def is_close(ours: Tensor, theirs: Tensor, steps: float = 0) -> bool:
    """Whether they differ by at most so many steps of the coarser of their dtypes."""
    if not (ours.is_floating_point() and theirs.is_floating_point()):
        return False
    coarser = max(map(torch.finfo, (ours.dtype, theirs.dtype)), key=lambda info: info.eps)
    floor = torch.finfo(torch.float16).tiny if torch.float16 in (ours.dtype, theirs.dtype) else coarser.tiny
    tolerance = steps * max(coarser.eps, 1e-5)
    return torch.allclose(theirs.float(), ours.float(), tolerance, tolerance * floor, equal_nan=True)


def looks_rotated(ours: Tensor, theirs: Tensor) -> bool:
    """A rotation changes an embedding's rows, and keeps their lengths. Some tools first take off each row's mean."""
    x, y = ours[:64].float(), theirs[:64].float()
    lengths = (each.norm(dim=1) for each in (x, x - x.mean(1, keepdim=True)))
    is_kept = any(torch.allclose(y.norm(dim=1), each, rtol=0.01) for each in lengths)
    return is_kept and float(torch.cosine_similarity(x.flatten(), y.flatten(), dim=0)) < 0.9
