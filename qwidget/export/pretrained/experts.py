"""Stacked experts in a checkpoint, which holds a tensor for each projection of each expert.

transformers unpacks those into the stack as it loads them, and does so under one scheme for the whole model.
"""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from qwidget.numerics.scheme import Scheme
from qwidget.sites.layout import Site


class Place(NamedTuple):
    """Where a layer of an expert lies in the model."""

    stack: str
    expert: int
    parameter: str

    @classmethod
    def of(cls, path: str) -> "Place":
        stack, expert, parameter = path.rsplit(".", 2)
        return cls(stack, int(expert), parameter)

    @property
    def tensor(self) -> str:
        return f"{self.stack}.{self.parameter}"


def stored_parts(model: Any, paths: Iterable[str]) -> dict[str, dict[str, list[int]]]:
    """For each layer, the modules that hold it on disk, each with the halves of its rows that it takes.

    A layer is missing if this kind of model has no such form. transformers is asked by splitting a stack of labels.
    """
    from transformers.core_model_loading import revert_weight_conversion

    places = {path: Place.of(path) for path in paths}
    stacks = {place.tensor: model.get_submodule(place.stack) for place in places.values()}
    plain = [
        name for name, each in stacks.items() if each.is_concatenated and not (each.is_transposed or each.has_bias)
    ]
    size = 2 * max((place.expert + 1 for place in places.values()), default=0)
    # Each half of an expert's rows is a block of one label. No axis has the size 1, which a split might drop.
    blocks = torch.arange(size).view(-1, 2, 1).repeat_interleave(2, dim=1).repeat(1, 1, 2)
    labels = {name: blocks + number * size for number, name in enumerate(plain)}
    as_built = copy.copy(model)
    as_built._weight_conversions = None  # the model may have been loaded from a file with stacks
    parts: dict[str, dict[str, list[int]]] = {}
    for source in (model, as_built):
        for name, rows in revert_weight_conversion(source, labels).items() if labels and not parts else ():
            if rows.dim() == 2:
                number, row = divmod(int(rows[0, 0]), size)
                stack, _, parameter = plain[number].rpartition(".")
                halves = [label % 2 for label in rows[::2, 0].tolist()]
                parts.setdefault(f"{stack}.{row // 2}.{parameter}", {})[name.removesuffix(".weight")] = halves
    return parts


def targets(parts: Mapping[str, Mapping[str, list[int]]]) -> list[str]:
    """Patterns for the modules on disk. transformers knows the scheme of the experts by such a target."""
    layers: dict[tuple[str, str], dict[str, None]] = {}
    names: dict[str, None] = {}
    for stored in itertools.chain(*parts.values()):
        stack, _, name = stored.rsplit(".", 2)
        before, number, after = (*re.split(r"(?<=\.)(\d+)(?=\.)", stack, maxsplit=1), "", "")[:3]
        layers.setdefault((before, after), {})[number] = None
        names[re.escape(name)] = None
    return [
        rf"re:^{re.escape(before)}(?:{'|'.join(numbers)}){re.escape(after)}\.\d+\.(?:{'|'.join(names)})$"
        for (before, after), numbers in layers.items()
    ]


def keep_float_stacks_whole(shell: Any) -> None:
    """Saved as a tensor for each expert, float experts would be taken for packed ones when they are loaded."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import MergeModulelist, PrefixChange

    if (conversions := getattr(shell, "_weight_conversions", None)) is None:
        usual = get_model_conversion_mapping(shell, add_legacy=False)
        conversions = [each for each in usual if not isinstance(each, PrefixChange)]  # as `save_pretrained` has it
    shell._weight_conversions = [
        each
        for each in conversions
        if not any(isinstance(step, MergeModulelist) for step in getattr(each, "operations", ()))
    ]


def objections(model: Any, schemes: Mapping[Site, tuple[Scheme | None, Scheme | None]]) -> Iterator[tuple[Site, str]]:
    """Why transformers would not load these as simulated. `schemes` has each weight's, and that of its input."""
    quantized = {site: pair for site, pair in schemes.items() if any(pair)}
    stacks, first = {Place.of(site.op.module).stack for site in quantized}, next(iter(quantized.values()), None)
    parts = stored_parts(model, (site.op.module for site in quantized))
    for site, (weights, inputs) in schemes.items():
        if Place.of(site.op.module).stack not in stacks:
            continue
        if (weights, inputs) != first or weights is None:
            cure = "What fits is the same edits at every expert, or fp32 at all the experts of a layer."
            yield site, f"transformers loads all quantized experts under one scheme. {cure}"
        elif site.op.module not in parts:
            yield site, "transformers has no form of this model with a tensor for each expert. What fits is fp32."
        elif reason := _scheme_objection(weights, inputs):
            yield site, reason


def _scheme_objection(weights: Scheme, inputs: Scheme | None) -> str | None:
    is_packed = weights.dtype.is_integer and weights.symmetric and weights.granularity != "tensor"
    if not is_packed and (weights.dtype.name != "fp8" or weights.group_size):
        return (
            "transformers loads experts in few schemes. "
            "What fits is symmetric integers per channel or in groups, or fp8 without groups."
        )
    if inputs is None:
        return None
    if (weights.dtype.bits, weights.dtype.is_integer) != (8, inputs.dtype.is_integer) or inputs.dtype.bits != 8:
        return "experts take quantized inputs only in int8 or fp8, like their weights. What fits is fp32 at the inputs."
    if inputs.granularity != "token" or weights.granularity != "channel":
        return "an expert's input has no stored scale. What fits is dynamic='token', on weights per channel."
    return None
