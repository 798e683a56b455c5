"""Running the quantized model itself on a batch of the float model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from qwidget.model.batches import Batch
from qwidget.model.float_model import Forward
from qwidget.sites.given.checkpoints.contents import working_copy
from qwidget.sites.given.checkpoints.pairing import Pairing
from qwidget.trees import names_of, take_apart


def assemble(pairing: Pairing, run_layer: Callable[..., Tensor], twin: nn.Module) -> None:
    """Make a working copy of the float model into a folder's model, so that the folder's tensors are all it takes."""
    for name, ours in twin.state_dict(keep_vars=True).items():
        if (theirs := pairing.theirs.get(name)) is None:
            continue
        path, _, leaf = name.rpartition(".")
        module = twin.get_submodule(path)
        if theirs in pairing.layers:
            module.forward = functools.partial(run_layer, theirs.rpartition(".")[0], module)
        elif (changed := pairing.changed(theirs, ours)) is not None:
            setattr(module, leaf, nn.Parameter(changed.to(ours.dtype), requires_grad=False))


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
