"""The user's model: a frozen copy of its tensors, and a way to borrow it and hand it back unchanged."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.model.aliases import is_dense
from qwidget.model.compilers import compilers_off
from qwidget.model.constants import BORROWING, Checksums, Constant, stamp
from qwidget.model.experts import has_experts, is_stack, one_by_one
from qwidget.model.memory import has_room_for_a_copy
from qwidget.model.onnx.module import OnnxModel
from qwidget.model.programs import traceable_forward
from qwidget.model.quantized import refusal_as_quantized
from qwidget.model.states import ModelState, set_training
from qwidget.trees import printable

Forward = Callable[..., Any]

_OVERRIDDEN = ("forward", "_compiled_call_impl", "training")
_SMALL_BUFFER = 1 << 20  # bytes


class FloatModel:
    """A model under analysis. Runs read the frozen tensors, so later training cannot mix into results."""

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None = None,
        device: torch.device | str | None = None,
        expand: tuple[str, ...] = (),
        copy_weights: bool | None = True,
        *,
        stacked_experts: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            hint = " Pass program.module()." if type(model).__name__ == "ExportedProgram" else ""
            raise QwidgetError(f"The model must be a torch.nn.Module or ONNX; got {type(model).__name__}.{hint}")
        self.model, self.forward, self.expand = model, forward, expand
        self.root = unwrapped(model)
        self.onnx = self.root.program if isinstance(self.root, OnnxModel) else None
        self.name = self.onnx.file.name if self.onnx else type(self.root).__name__
        self.modules = dict(_named_modules(model, "", set()))
        _refuse_unusable(self.modules)
        self.stacked_experts = stacked_experts and has_experts(self.modules)
        self.signature = signature_of(self.root)
        self.shifts_labels = True  # into a decoder's ids, where a batch has none
        tensors = [*model.parameters(), *model.buffers()]
        self.device = _usable_device((tensors[0].device if tensors else "cpu") if device is None else device)
        self.float_dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())
        self.stand_ins: dict[nn.Module, Forward] = {}  # forward methods to run in place of a module's own
        self.constants: dict[int, Constant] = {}
        self.len_callers: dict[int, dict[str, Any]] = {}  # the globals of the code that has called `len` on a tensor
        self.state = ModelState(self.modules)
        if copy_weights is None:
            copy_weights = has_room_for_a_copy(tensors, self.device)
        self._checksums = None if copy_weights else Checksums()
        for module, path in self.modules.items():
            if isinstance(module, torch.fx.GraphModule) and "forward" not in vars(module):
                self.stand_ins[module] = traceable_forward(module, path)
            elif is_stack(module) and not stacked_experts:
                self.stand_ins[module] = functools.partial(one_by_one, module, path)
            held = {**dict(module._parameters.items()), **dict(module._buffers.items()), **vars(module)}
            for name, tensor in held.items():
                if isinstance(tensor, Tensor):
                    # A lookup with `max_norm` rewrites its table where no tracer can see it.
                    is_written = getattr(module, "max_norm", None) is not None
                    self.freeze(tensor, printable(f"{path}.{name}".lstrip(".")), copy=is_written)

    def freeze(self, tensor: Tensor, name: str, *, copy: bool = False) -> Constant:
        if id(tensor) not in self.constants:
            # Small buffers are copied in any case: they are what a model writes to as it runs.
            is_buffer = not isinstance(tensor, nn.Parameter)
            copy = copy or self.copies_weights or not is_dense(tensor) or (is_buffer and tensor.nbytes < _SMALL_BUFFER)
            frozen = tensor.detach().to(self.device, copy=True) if copy else tensor.data.to(self.device)
            if self._checksums is not None:
                self._checksums.add(name, tensor)
            self.constants[id(tensor)] = Constant(name, tensor, frozen, stamp(tensor), self._checksums)
        return self.constants[id(tensor)]

    def frozen(self, tensor: Tensor) -> Tensor:
        """The frozen copy of a tensor of the model; any other tensor as it is."""
        held = self.constants.get(id(tensor))
        return tensor if held is None else held.frozen

    @property
    def copies_weights(self) -> bool:
        return self._checksums is None

    @property
    def has_changed(self) -> bool:
        """Whether the model's tensors were visibly written since they were frozen."""
        return any(held.has_changed for held in list(self.constants.values()))

    def doubt_weights(self) -> None:
        """Call it when the user's code has run. If there are no copies, the next read looks for a change."""
        if self._checksums is not None:
            self._checksums.expire()

    @contextlib.contextmanager
    def borrowed(
        self, wrap: Callable[[nn.Module, Forward], Forward], state: ModelState | None = None
    ) -> Iterator[Callable[[], None]]:
        """The model in eval mode and in `state`, by default as it was at the start, with each forward method wrapped.

        It gives a function that takes off the wrappers, so that what the model holds by then can be noted.
        """
        with BORROWING, compilers_off(), self.unverified():
            wrappers = [module for module in self.model.modules() if module not in self.modules]
            before = ModelState([*self.modules, *wrappers])
            plain: list[tuple[dict[str, Any], dict[str, Any]]] = []

            def unwrap() -> None:
                for attributes, own in plain:
                    attributes.update(own)
                    for name in _OVERRIDDEN:
                        if name not in own:
                            attributes.pop(name, None)

            try:
                (state or self.state).restore()
                for module in self.modules:
                    attributes = vars(module)
                    plain.append((attributes, {name: attributes[name] for name in _OVERRIDDEN if name in attributes}))
                    set_training(module, False)
                    forward = self.stand_ins.get(module, module.forward)
                    attributes["forward"] = functools.update_wrapper(wrap(module, forward), forward, updated=())
                    attributes["_compiled_call_impl"] = None
                for wrapper in wrappers:
                    vars(wrapper)["forward"] = unwrapped(wrapper)
                yield unwrap
            finally:
                try:
                    before.restore()
                except BaseException:  # an interrupt must not leave the model half restored
                    before.restore()
                    raise

    @contextlib.contextmanager
    def unverified(self) -> Iterator[None]:
        """Look for a change to uncopied tensors now, and not again within the block. Hold `BORROWING` around it."""
        if self._checksums is None or self._checksums.is_paused:
            yield
            return
        self._checksums.verify()
        try:
            self._checksums.is_paused = True
            yield
        finally:
            self._checksums.is_paused = False


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if compiled is None else unwrapped(compiled)


def _named_modules(module: nn.Module, path: str, seen: set[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    module = unwrapped(module)
    if module not in seen:
        seen.add(module)
        yield module, path
        for name, child in module.named_children():
            yield from _named_modules(child, printable(f"{path}.{name}".lstrip(".")), seen)


def signature_of(model: nn.Module) -> inspect.Signature:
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
        if refusal := refusal_as_quantized(module, where):
            raise QwidgetError(refusal)
        if any(tensor.is_meta for tensor in tensors) and any(hasattr(each, "_hf_hook") for each in modules):
            raise QwidgetError(
                f"The weights of {where} are offloaded, so they are not in memory to be analysed. Load the model "
                "whole, with no device_map or with device_map='cpu'. With device=, it can still run on a GPU."
            )
        if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            raise QwidgetError(
                f"The weights of {where} have no values yet. Load them, or run a lazy model once, first."
            )
