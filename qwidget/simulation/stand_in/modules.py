"""Modules that look like the user's, and whose code runs quantized."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError
from qwidget.model.batches import placed
from qwidget.model.float_model import signature_of, unwrapped
from qwidget.tape.tracing.runner import Runner
from qwidget.trees import map_leaves

_FINISHED = object()
_WRITES_FLOAT_WEIGHTS = ("save_pretrained", "push_to_hub")


class StandIn(nn.Module):
    """It has the attributes, the parts and the methods of `module`. Nothing done to it reaches `module`."""

    _runner: Runner
    _module: nn.Module
    _made: dict[int, Any]  # the stand-ins of a model's modules and parameters, by the id of the original

    def __init__(self, runner: Runner, module: nn.Module, made: dict[int, Any]) -> None:
        super().__init__()
        vars(self).update(_runner=runner, _module=module, _made=made, training=False)
        made[id(module)] = self
        self._non_persistent_buffers_set.update(getattr(module, "_non_persistent_buffers_set", ()))
        for name in dict(module._parameters.items()):
            parameter = runner.memory.state.attributes(module).get(name)
            if parameter is not None and id(parameter) not in made:
                made[id(parameter)] = nn.Parameter(runner.float_model.frozen(parameter), requires_grad=False)
            self._parameters[name] = made.get(id(parameter))
        for name, child in module._modules.items():
            if child is not None and (child := unwrapped(child)) in runner.float_model.modules:
                self._modules[name] = made[id(child)] if id(child) in made else StandIn(runner, child, made)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """A property, so that it has the model's own signature for code that looks at it."""
        if "forward" in vars(self):  # a hook library has wrapped it
            return vars(self)["forward"]
        forward = functools.partial(self._forward)
        vars(forward)["__signature__"] = signature_of(self._module)
        return forward

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda: self._module, args, kwargs)

    @property
    def _buffers(self) -> dict[str, Tensor | None]:
        memory = self._runner.memory
        held = memory.state.attributes(self._module)
        names = dict(self._module._buffers.items())
        return {name: None if held.get(name) is None else memory.current(held[name]) for name in names}

    @_buffers.setter
    def _buffers(self, _: object) -> None:
        """`nn.Module` starts it as an empty dict."""

    def __getattr__(self, name: str) -> Any:
        if "_runner" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        for parts in (self._modules, self._parameters):
            if name in parts:
                return parts[name]
        runner, module = self._runner, self._module
        attributes = runner.memory.state.attributes(module)
        if name in attributes:
            value = attributes[name]
        elif isinstance(getattr(type(module), name, None), property | functools.cached_property):
            return self._call(lambda: functools.partial(getattr, module, name), (), {})
        else:
            value = getattr(module, name)
        if name in _WRITES_FLOAT_WEIGHTS:
            return functools.partial(_refuse_to_save, f"{name} would write the float model")
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return functools.wraps(value)(
                lambda *args, **kwargs: self._call(lambda: getattr(module, name), args, kwargs)
            )
        if isinstance(value, Tensor):
            return self._made[id(value)] if id(value) in self._made else runner.memory.writable(value)
        if isinstance(value, nn.Module):
            return self._outward(value)
        value = runner.private(value) if value in runner.memory.state else value
        return self._outward(value) if isinstance(value, list | tuple | dict) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_runner" not in vars(self) or name in vars(self) or name == "forward":
            vars(self)[name] = value
        elif isinstance(value, nn.Module | nn.Parameter) or name in self._modules or name in self._parameters:
            raise _frozen(f"{name} cannot be replaced")
        else:
            self._runner.assign(self._module, name, self._inward(value))

    def __getitem__(self, key: Any) -> Any:
        found = self._module[key]  # type: ignore[index]
        return nn.Sequential(*map(self._outward, found)) if isinstance(key, slice) else self._outward(found)

    def __iter__(self) -> Iterator[Any]:
        return map(self._outward, self._module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self._module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._module), *object.__dir__(self)})

    def __getstate__(self) -> NoReturn:
        _refuse_to_save("The quantized model runs on your model's code, and cannot be pickled")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies share the frozen weights and the recipe, which never change. Each has its own state."""
        twin = object.__new__(type(self))
        StandIn.__init__(twin, self._runner.twin(), self._module, {})
        vars(twin).update({name: value for name, value in vars(self).items() if name not in vars(twin)})
        return twin

    def _get_name(self) -> str:
        return type(self._module).__name__

    def extra_repr(self) -> str:
        return self._module.extra_repr()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda`, `half` and their kin call."""
        float_model = self._runner.float_model
        probe = torch.zeros(0, dtype=float_model.float_dtype, device=float_model.device)
        if ((wanted := fn(probe)).dtype, wanted.device) != (probe.dtype, probe.device):
            warnings.warn(
                f"qwidget: the quantized model stays in {probe.dtype} on {probe.device}, as it was analysed. "
                "For another dtype or device, analyse the model there.",
                stacklevel=3,
            )
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        raise _frozen("no others can be loaded")

    def _call(self, find: Callable[[], Callable[..., Any]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`find` gives the function once the model is borrowed."""
        args, kwargs = self._inward((args, kwargs))
        result = self._runner.call(lambda: find()(*args, **kwargs))
        return self._steps(result) if inspect.isgenerator(result) else self._outward(result)

    def _steps(self, generator: Iterator[Any]) -> Iterator[Any]:
        """Its code runs only as it is read."""
        while (item := self._runner.call(lambda: next(generator, _FINISHED))) is not _FINISHED:
            yield self._outward(item)

    def _inward(self, tree: Any) -> Any:
        device = self._runner.float_model.device
        return map_leaves(tree, Tensor, lambda path, tensor: placed(path, tensor, device))

    def _outward(self, tree: Any) -> Any:
        return map_leaves(tree, (nn.Module, nn.Parameter), lambda _, each: self._made.get(id(each), each))


def _frozen(consequence: str) -> QwidgetError:
    return QwidgetError(
        f"The quantized model's weights and parts are those that were analysed, so {consequence}. "
        "Change the float model, and call analyze(model, data, recipe=analysis.recipe)."
    )


def _refuse_to_save(why: str, /, *_: Any, **__: Any) -> NoReturn:
    raise QwidgetError(
        f"{why}. analysis.export_pretrained(folder) and export_onnx(path) write a quantized one, and "
        "analysis.save(path) keeps the analysis."
    )
