"""What a model holds, noted so that it can be put back."""

import dataclasses
import functools
from collections import deque
from collections.abc import Collection, Container, Iterable, Mapping
from operator import is_
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

_CONTAINERS = (dict, list, set, deque)
_REGISTRIES = ("_parameters", "_buffers")
_ABSENT = object()
_SMALL_ARRAY = 1 << 20  # bytes; a larger one is taken for data, which would be copied in every run


class ModelState:
    """The attributes of some modules, and the items of their containers and helper objects at any depth.

    All of them, because they belong together: a cached table is wrong without the length it was made for.
    The objects whose ids are in `skip` are not looked into.
    """

    def __init__(self, modules: Collection[nn.Module], skip: Container[int] = ()) -> None:
        self.tensors: dict[int, Tensor] = {}
        # TorchScript keeps it outside `vars`.
        self._training = [(module, getattr(module, "training", False)) for module in modules]
        self._contents: dict[int, tuple[Any, Any]] = {}  # by the id of the container, or of the object that owns it
        self._arrays: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        packages = frozenset(_package(type(module)) for module in modules) - {"torch", "builtins", "qwidget"}
        pending: list[Any] = []
        for module in modules:
            pending += self._note(module, vars(module))
        while pending:
            value = pending.pop()
            if isinstance(value, _CONTAINERS):
                if id(value) not in self._contents and id(value) not in skip:
                    pending += self._note(value, value)
            elif isinstance(value, Tensor):
                self.tensors[id(value)] = value
            elif isinstance(value, np.ndarray):
                if value.nbytes <= _SMALL_ARRAY and value.flags.writeable and id(value) not in skip:
                    self._arrays[id(value)] = value, value.copy()
            elif isinstance(value, tuple):
                pending += value
            elif (
                _is_helper(cast(type, type(value)), packages)
                and id(value) not in self._contents
                and id(value) not in skip
            ):
                pending += self._note(value, getattr(value, "__dict__", {}))

    def _note(self, owner: object, held: Any) -> Iterable[Any]:
        items = (dict(held) if isinstance(held, dict) else list(held)) if held else _EMPTY[isinstance(held, dict)]
        self._contents[id(owner)] = held, items
        return _values(items)

    def __contains__(self, value: object) -> bool:
        """Whether the items or attributes of `value` are noted."""
        return id(value) in self._contents or id(value) in self._arrays

    @property
    def is_in_place(self) -> bool:
        containers = (not (held or items) or _holds(held, items) for held, items in self._contents.values())
        return all(containers) and all(_same_bits(*pair) for pair in self._arrays.values())

    def restore(self) -> None:
        for held, items in self._contents.values():
            if (held or items) and not _holds(held, items):
                _refill(held, items)
        for array, values in self._arrays.values():
            if not _same_bits(array, values):
                array[...] = values
        for module, training in self._training:
            set_training(module, training)

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        """With its parameters and buffers."""
        found = dict(self._contents[id(module)][1])
        for name in _REGISTRIES:
            registry = found.pop(name, {})
            found |= self._contents[id(registry)][1] if registry in self else dict(registry.items())
        return found

    def changed_since(
        self, earlier: "ModelState", paths: Mapping[nn.Module, str], written: Container[int]
    ) -> list[str]:
        """The names of the attributes that differ from `earlier`'s, or hold a tensor whose id is in `written`."""

        def differs(old: Any, new: Any, seen: set[int]) -> bool:
            if old is not new:
                return not (isinstance(new, str | int | float) and type(old) is type(new) and old == new)
            if id(new) in seen or isinstance(new, nn.Module):
                return False
            seen.add(id(new))
            if id(new) in self._arrays and id(new) in earlier._arrays:
                return not _same_bits(self._arrays[id(new)][1], earlier._arrays[id(new)][1])
            if new in self and new in earlier:
                old, new = (list(_values(state._contents[id(new)][1])) for state in (earlier, self))
            elif not isinstance(new, tuple):
                return id(new) in written
            return len(old) != len(new) or any(differs(*pair, seen) for pair in zip(old, new, strict=True))

        return [
            f"{path}.{name}".lstrip(".")
            for module, path in paths.items()
            for before in [earlier.attributes(module)]
            for name, value in self.attributes(module).items()
            if differs(before.get(name, _ABSENT), value, set())
        ]


_EMPTY: dict[bool, Any] = {True: {}, False: []}  # shared, since most of a module's containers are empty


def _values(items: Any) -> Iterable[Any]:
    return items.values() if isinstance(items, dict) else items


def _same_bits(array: np.ndarray, other: np.ndarray) -> bool:
    return array.shape != other.shape or array.tobytes() == other.tobytes()  # a resized one cannot be put back


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_helper(cls: type, packages: frozenset[str]) -> bool:
    """A record, or an object from the model's own code. Others, such as a logger, may belong to the whole process."""
    is_own = cls is SimpleNamespace or dataclasses.is_dataclass(cls) or _package(cls) in packages
    return is_own and not issubclass(cls, nn.Module | type)


def set_training(module: nn.Module, training: bool) -> None:
    # Not `train()`, which a model may override to rewrite its weights.
    if getattr(module, "training", training) != training:
        module.training = training


def _holds(held: Any, items: Any) -> bool:
    if len(held) != len(items) or not all(map(is_, held, items)):
        return False
    return not isinstance(held, dict) or all(map(is_, held.values(), items.values()))


def _refill(held: Any, items: Any) -> None:
    if isinstance(held, list):
        held[:] = items
    elif isinstance(held, deque):
        held.clear()
        held.extend(items)
    elif isinstance(held, set):
        held.intersection_update(items)
        held.update(items)
    else:
        # Not `clear()` as a rule: another thread may be calling the module.
        for key in held.keys() - items.keys():
            del held[key]
        for key, value in items.items():
            held[key] = value
        if list(held) != list(items):
            for key in items:
                held[key] = held.pop(key)
