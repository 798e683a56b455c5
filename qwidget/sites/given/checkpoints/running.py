"""Running a loaded quantized model on a batch of the float model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from qwidget.model.batches import Batch
from qwidget.model.float_model import Forward
from qwidget.sites.given.checkpoints.contents import working_copy
from qwidget.trees import names_of, take_apart


def run_copy(
    model: nn.Module,
    prepare: Callable[[nn.Module], None],
    forward: Forward | None,
    batch: Batch,
    watched: Mapping[str, Callable[[Tensor], None]],
) -> dict[str, Tensor]:
    """The outputs, by name. Each function in `watched` is shown the first result of the module at its path."""
    twin = working_copy(model).eval()
    prepare(twin)
    seen: set[str] = set()

    def look(path: str, _: nn.Module, __: Any, result: Any) -> None:
        if path not in seen and isinstance(result, Tensor):
            seen.add(path)
            watched[path](result.detach().clone())

    for path in watched:
        twin.get_submodule(path).register_forward_hook(functools.partial(look, path))
    held = [*twin.parameters(), *twin.buffers()]
    device = held[0].device if held else None
    dtype = next((each.dtype for each in twin.parameters() if each.is_floating_point() and each.itemsize > 1), None)
    args, kwargs = batch.arguments(
        [each.to(device, dtype if each.is_floating_point() else None, copy=True) for each in batch.tensors]
    )
    result = forward(twin, *args, **kwargs) if forward is not None and batch.is_raw else twin(*args, **kwargs)
    _, paths, tensors = take_apart(result)
    return {name: tensor.detach() for name, tensor in zip(names_of(paths), tensors, strict=True)}
