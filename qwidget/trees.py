"""Tensors inside nested containers and objects: find them, name them, and put others in their place."""

import copy
import dataclasses
import itertools
import types
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

Path = tuple[str, ...]

_ATOMS = (str, bytes, int, float, type, type(None), types.ModuleType, types.FunctionType, nn.Module)


@dataclasses.dataclass(frozen=True)
class Hole:
    """Stands for tensor number `index` in a structure whose tensors are kept apart from it."""

    index: int


def printable(text: str) -> str:
    """With each lone surrogate spelled out, since no file, page or terminal takes one."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def map_leaves(tree: Any, leaf: type | tuple[type, ...], change: Callable[[Path, Any], Any]) -> Any:
    """A copy of `tree` with each `leaf` changed. Parts that hold no leaf are shared with the original."""
    return _visit(tree, (), leaf, change, set(), copy.copy)


def swap_leaves(tree: Any, leaf: type | tuple[type, ...], change: Callable[[Path, Any], Any]) -> Any:
    """Like `map_leaves`, but the containers that can change are changed, and not copied."""
    return _visit(tree, (), leaf, change, set(), lambda node: node)


# Not a closure: one that calls itself is a cycle, and keeps its tensors until a garbage collection.
def _visit(
    node: Any,
    path: Path,
    leaf: type | tuple[type, ...],
    change: Callable[[Path, Any], Any],
    ancestors: set[int],
    take: Callable[[Any], Any],
) -> Any:
    if isinstance(node, leaf):
        return change(path, node)
    if isinstance(node, _ATOMS) or id(node) in ancestors:
        return node
    ancestors.add(id(node))
    old = _children(node)
    new = {
        key: _visit(child, (*path, printable(str(key))), leaf, change, ancestors, take) for key, child in old.items()
    }
    ancestors.remove(id(node))
    return node if all(new[key] is old[key] for key in old) else _rebuild(node, new, take)


def take_apart(tree: Any) -> tuple[Any, list[Path], list[Tensor]]:
    """The structure with holes, and the path and the tensor for each hole."""
    paths: list[Path] = []
    tensors: list[Tensor] = []

    def remove(path: Path, tensor: Tensor) -> Hole:
        paths.append(path)
        tensors.append(tensor)
        return Hole(len(tensors) - 1)

    return map_leaves(tree, Tensor, remove), paths, tensors


def names_of(paths: Sequence[Path]) -> list[str]:
    """A dotted name for each path. The keys `0` and `"0"` would share one, so a name that is taken is numbered."""
    names: dict[str, None] = {}
    for path in paths:
        name = base = ".".join(path) or "0"
        for number in itertools.count(1):
            if name not in names:
                break
            name = f"{base}({number})"
        names[name] = None
    return list(names)


def put_together(skeleton: Any, tensors: Sequence[Any] | Mapping[int, Any]) -> Any:
    return map_leaves(skeleton, Hole, lambda _, hole: tensors[hole.index])


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list | deque):
        fields = getattr(node, "_fields", None) or getattr(node, "__match_args__", ())
        return dict(zip(fields, node, strict=True)) if len(fields) == len(node) else dict(enumerate(node))
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    slots = (name for cls in type(node).__mro__ if "__slots__" in vars(cls) for name in _slots_of(cls))
    return {name: getattr(node, name) for name in slots if hasattr(node, name)} | dict(getattr(node, "__dict__", {}))


def _slots_of(cls: type) -> list[str]:
    return [name for name, member in vars(cls).items() if isinstance(member, types.MemberDescriptorType)]


def _rebuild(node: Any, children: dict[Any, Any], take: Callable[[Any], Any]) -> Any:
    if isinstance(node, tuple):
        # Not the class's own constructor, which may validate its arguments (PackedSequence does).
        return node._make(children.values()) if hasattr(node, "_make") else type(node)(children.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return children
    rebuilt = take(node)
    for key, child in children.items():
        if isinstance(node, MutableMapping | list | deque):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt
