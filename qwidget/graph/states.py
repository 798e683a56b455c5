"""What a module holds, noted so that it can be put back."""

from operator import is_
from typing import Any

from torch import nn


class ModuleState:
    """A module's attributes, and the items of its lists, dicts and sets (parameters and hooks among them).

    All of them, because they belong together: a cached table is wrong without the length it was made for.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._training = getattr(module, "training", False)  # TorchScript keeps it outside `vars`
        attributes = vars(module)
        self._contents: list[tuple[Any, Any]] = [
            (held, dict(held) if isinstance(held, dict) else list(held))
            for held in (attributes, *attributes.values())
            if isinstance(held, dict | list | set)
        ]

    def restore(self) -> None:
        for held, items in self._contents:
            if (held or items) and not _holds(held, items):
                _refill(held, items)
        set_training(self._module, self._training)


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
