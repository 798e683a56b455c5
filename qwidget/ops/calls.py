"""One call of a torch function, apart from its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qwidget.trees import Hole

_ATOMS = frozenset((int, float, bool, str, type(None)))


def map_arguments(value: Any, leaf: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Like `trees.map_leaves`, but only for what torch functions take, and fast enough for every call."""
    if isinstance(value, leaf):
        return change(value)
    container = type(value)
    if container is tuple or container is list:
        return container([item if type(item) in _ATOMS else map_arguments(item, leaf, change) for item in value])
    if container is dict:
        return {key: map_arguments(item, leaf, change) for key, item in value.items()}
    if container is slice:
        return slice(*map_arguments((value.start, value.stop, value.step), leaf, change))
    if isinstance(value, tuple | list) and any(isinstance(item, leaf) for item in value):
        items = [map_arguments(item, leaf, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else container(items)
    return value


@dataclass(frozen=True)
class Call:
    """A torch call with holes for its tensor operands. `key` is the same in every run of the model."""

    key: str
    op_type: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes: int | None = None  # the operand that it changes in place

    def run(self, operands: Sequence[Tensor]) -> Any:
        args, kwargs = self.fill(operands)
        return self.func(*args, **kwargs)

    def fill(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with `operands` in their holes. Only those that are containers have to be walked."""

        def filled(value: Any) -> Any:
            if type(value) is tuple and _ATOMS.issuperset(map(type, value)):  # such as a conv's strides
                return value
            return map_arguments(value, Hole, lambda hole: operands[hole.index])

        args = [operands[a.index] if type(a) is Hole else a if type(a) in _ATOMS else filled(a) for a in self.args]
        return tuple(args), filled(self.kwargs) if self.kwargs else {}

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)
