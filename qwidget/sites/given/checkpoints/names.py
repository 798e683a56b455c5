"""Matching the names of a checkpoint's tensors with those of the float model, where their prefixes may differ."""

from collections.abc import Iterable, Mapping

from qwidget.ops.kinds import Shape

Parts = tuple[str, ...]
_WRAPPERS = ("_orig_mod", "module")  # what torch.compile and DataParallel add
# transformers gives these parts other names as it loads a folder.
_RENAMED = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "embed_out": "lm_head"}


def partners(theirs: Iterable[str], ours: Iterable[str]) -> dict[str, str]:
    """For each of their names that has one, ours. Partners end alike, and the longest such ends are paired first."""
    by_end: dict[Parts, list[str]] = {}
    for name in ours:
        for end in _ends(name):
            by_end.setdefault(end, []).append(name)
    offers = []
    for name in theirs:
        end = next((each for each in _ends(name) if each in by_end), ())
        for other in by_end.get(end, ()):
            # Layers that differ in number are not the same layer, however alike the rest of their names.
            if _numbers(end) in (_numbers(_parts(name)), _numbers(_parts(other))):
                offers.append((name != other, -len(end), len({*_parts(name)} ^ {*_parts(other)}), name, other))
    found: dict[str, str] = {}
    taken: set[str] = set()
    for *_, name, other in sorted(offers):
        if name not in found and other not in taken:
            found[name] = other
            taken.add(other)
    return found


def by_shape(theirs: Mapping[str, Shape], ours: Mapping[str, Shape]) -> dict[str, str]:
    """For tensors that were renamed outright: those that alone have their shape among the same layer numbers."""
    alike: dict[object, tuple[list[str], list[str]]] = {}
    for side, shapes in enumerate((theirs, ours)):
        for name, shape in shapes.items():
            alike.setdefault((_numbers(_parts(name)), _parts(name)[-1:], shape), ([], []))[side].append(name)
    return {mine[0]: other[0] for mine, other in alike.values() if len(mine) == len(other) == 1}


def _parts(name: str) -> Parts:
    return tuple(_RENAMED.get(part, part) for part in name.split(".") if part not in _WRAPPERS)


def _ends(name: str) -> list[Parts]:
    """The longest first. `weight` alone says nothing, unless it is the whole name."""
    parts = _parts(name)
    return [parts[start:] for start in range(max(len(parts) - (parts[-1:] in (("weight",), ("bias",))), 1))]


def _numbers(parts: Parts) -> Parts:
    return tuple(part for part in parts if part.isdigit())
