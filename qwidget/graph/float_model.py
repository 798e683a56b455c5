"""The user's model: a frozen copy of its tensors, and a way to borrow it and hand it back unchanged."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.graph.compilers import compilers_off
from qwidget.graph.constants import Constant, stamp
from qwidget.graph.programs import traceable_forward
from qwidget.graph.states import ModuleState, set_training

Forward = Callable[..., Any]

# One lock for all, since two analyses may share a model or a part of one.
_BORROWING = threading.RLock()


class FloatModel:
    """A model under analysis. Runs read the frozen tensors, so later training cannot mix into results."""

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None = None,
        device: torch.device | str | None = None,
        expand: tuple[str, ...] = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise QwidgetError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
        self.model, self.forward, self.expand = model, forward, expand
        self.root = _unwrap(model)
        self.modules = dict(_named_modules(model, "", set()))
        _refuse_unusable(self.modules)
        self.signature = _signature(self.root)
        tensors = [*model.parameters(), *model.buffers()]
        self.device = _usable_device(device or (tensors[0].device if tensors else "cpu"))
        self.float_dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())
        self.stand_ins: dict[nn.Module, Forward] = {}  # forward methods to run in place of a module's own
        self.constants: dict[int, Constant] = {}
        self.len_callers: dict[int, dict[str, Any]] = {}  # the globals of the code that has called `len` on a tensor
        self._states = {module: ModuleState(module) for module in self.modules}
        for module, path in self.modules.items():
            if isinstance(module, torch.fx.GraphModule) and "forward" not in vars(module):
                self.stand_ins[module] = traceable_forward(module, path)
            held = {**dict(module._parameters.items()), **dict(module._buffers.items()), **vars(module)}
            for name, tensor in held.items():
                if isinstance(tensor, Tensor):
                    self.freeze(tensor, f"{path}.{name}".lstrip("."))

    def freeze(self, tensor: Tensor, name: str) -> Constant:
        if id(tensor) not in self.constants:
            frozen = tensor.detach().to(self.device, copy=True)
            self.constants[id(tensor)] = Constant(name, tensor, frozen, stamp(tensor))
        return self.constants[id(tensor)]

    @property
    def has_changed(self) -> bool:
        """Whether the model's tensors were visibly written since they were frozen."""
        return any(stamp(held.original) != held.version for held in list(self.constants.values()))

    @contextlib.contextmanager
    def borrowed(self, wrap: Callable[[nn.Module, Forward], Forward]) -> Iterator[None]:
        """The model in eval mode and as it was at the start, with each forward method wrapped."""
        with _BORROWING, compilers_off():
            before = [ModuleState(module) for module in self.modules]
            try:
                for module, state in self._states.items():
                    state.restore()
                    set_training(module, False)
                    forward = self.stand_ins.get(module, module.forward)
                    vars(module)["forward"] = functools.update_wrapper(wrap(module, forward), forward, updated=())
                    vars(module)["_compiled_call_impl"] = None
                for wrapper in self.model.modules():
                    if wrapper not in self.modules:
                        before.append(ModuleState(wrapper))
                        vars(wrapper)["forward"] = _unwrap(wrapper)
                yield
            finally:
                try:
                    _restore_all(before)
                except BaseException:  # an interrupt must not leave the model half restored
                    _restore_all(before)
                    raise


def _restore_all(states: list[ModuleState]) -> None:
    for state in states:
        state.restore()


def _unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    compiled = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if compiled is None else _unwrap(compiled)


def _named_modules(module: nn.Module, path: str, seen: set[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    module = _unwrap(module)
    if module not in seen:
        seen.add(module)
        yield module, path
        for name, child in module.named_children():
            yield from _named_modules(child, f"{path}.{name}".lstrip("."), seen)


def _signature(model: nn.Module) -> inspect.Signature:
    schema = getattr(model.forward, "schema", None)
    if schema is None:
        return inspect.signature(model.forward)
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(argument.name, kind, default=None if argument.has_default_value() else required)
            for argument in schema.arguments[1:]
        ]
    )


def _usable_device(device: torch.device | str) -> torch.device:
    try:
        probe = torch.zeros(1, device=device)
    except Exception as error:
        raise QwidgetError(f"The device {device!r} cannot be used ({error}). Try device='cpu'.") from error
    if probe.is_meta:
        raise QwidgetError("The meta device holds no values, so nothing can be measured on it. Try device='cpu'.")
    return probe.device


def _refuse_unusable(modules: dict[nn.Module, str]) -> None:
    for module, path in modules.items():
        where = f"{path or 'the model'} ({type(module).__name__})"
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        packages = type(module).__module__.split(".")
        targets = [str(node.target) for node in module.graph.nodes] if isinstance(module, torch.fx.GraphModule) else []
        if (
            (
                packages[0] == "torch"
                and "quantized" in packages
                and not type(module).__name__.endswith("FloatFunctional")
            )
            or any(t.is_quantized or type(t).__module__.startswith("torchao") for t in tensors)
            or any("quantize_per_" in target and "fake" not in target for target in targets)
        ):
            raise QwidgetError(
                f"The model is already converted to integer kernels, at {where}. "
                "Pass the float model, or the prepared model from before convert()."
            )
        if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            raise QwidgetError(
                f"The weights of {where} have no values yet. Load them, or run a lazy model once, first."
            )
