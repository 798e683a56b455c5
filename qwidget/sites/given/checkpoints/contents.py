"""The settings and tensors of a quantized model, from a folder or from the model itself.

Of a folder only JSON and safetensors files are read, so nothing in it can run.
"""

import contextlib
import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qwidget.errors import QwidgetError, is_out_of_memory
from qwidget.extras import require_extra
from qwidget.files import parse_path
from qwidget.model.constants import BORROWING
from qwidget.model.float_model import FloatModel, unwrapped
from qwidget.sites.given.checkpoints.layers import Layer, Refused
from qwidget.sites.given.checkpoints.names import partners
from qwidget.trees import printable

_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_INDEX = "model.safetensors.index.json"
_MALFORMED = (KeyError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, RuntimeError)


@dataclass(frozen=True)
class Contents:
    name: str
    settings: Mapping[str, Any]  # the `quantization_config`; empty for a loaded model, whose modules tell
    tensors: Mapping[str, Tensor]  # not to be changed or kept: they are the model's own, or map its files
    float_model: FloatModel
    model: nn.Module | None = None
    folder: Path | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # the whole of its config.json, or the model's `config`

    @property
    def method(self) -> str:
        return str(self.settings.get("quant_method", "")).lower()

    @property
    def unpacking_hint(self) -> str:
        """For a refusal, since transformers turns some layers into float ones as it loads them."""
        was_quantized = getattr(getattr(self.model, "config", None), "quantization_config", None) is not None
        return " If transformers unpacked layers as it loaded them, pass the checkpoint's folder." * was_quantized

    @property
    def modules(self) -> dict[str, nn.Module]:
        return dict(self.model.named_modules(remove_duplicate=False)) if self.model is not None else {}

    def holding(self, *leaves: str) -> list[str]:
        """The paths of the modules that have a tensor under one of these names."""
        found = (name.removesuffix(leaf) for name in self.tensors for leaf in leaves if f".{name}".endswith(f".{leaf}"))
        return list(dict.fromkeys(path.removesuffix(".") for path in found))

    def float_modules(self, paths: Iterable[str]) -> dict[str, tuple[str, nn.Module]]:
        """For each of these modules that the float model has too, its path there and the module."""
        ours = dict(self.float_model.root.named_modules(remove_duplicate=False))
        found = partners(map(tensor_name, paths), map(tensor_name, ours))
        return {_module_of(theirs): (path := _module_of(name), ours[path]) for theirs, name in found.items()}

    def tensor(self, path: str, leaf: str) -> Tensor:
        return self.tensors[tensor_name(path, leaf)]

    def optional(self, path: str, leaf: str) -> Tensor | None:
        return self.tensors.get(tensor_name(path, leaf))

    def layers(self, paths: Iterable[str], read: Callable[[str], Layer | None]) -> dict[str, Layer]:
        """One at a time, so that only one layer's codes are ever unpacked."""
        found = {}
        for path in paths:
            with self.reading(path):
                layer = read(path)
            if layer is not None:
                found[path] = layer
        return found

    @contextlib.contextmanager
    def reading(self, layer: str | None = None) -> Iterator[None]:
        """Missing tensors, odd shapes and settings of the wrong type all come out as one kind of error."""
        where = "" if layer is None else f", at {printable(layer)}"
        try:
            yield
        except Refused as error:
            raise QwidgetError(f"Cannot analyse {self.name}{where}. {error}") from None
        except _MALFORMED as error:
            if is_out_of_memory(error):
                raise
            why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise QwidgetError(
                f"Cannot read {self.name}{where}: {printable(why)}. "
                "It is damaged, or in a form of its format that qwidget does not know."
            ) from error


def tensor_name(path: str, leaf: str = "weight") -> str:
    return f"{path}.{leaf}".lstrip(".")


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def open_contents(quantized: object, float_model: FloatModel) -> Contents:
    if isinstance(quantized, nn.Module):
        return _of_model(unwrapped(quantized), float_model)
    if not isinstance(quantized, str) and not hasattr(quantized, "__fspath__"):
        raise QwidgetError(f"quantized is a checkpoint's folder or a quantized model; got {type(quantized).__name__}.")
    folder = parse_path(quantized).absolute()
    if folder.is_file() and folder.suffix in (".json", ".safetensors"):
        folder = folder.parent
    if not folder.is_dir():
        raise QwidgetError(
            f"{quantized} is not a folder. quantized= takes the folder that holds a checkpoint's config.json and "
            "safetensors files. For one on the Hugging Face Hub, pass huggingface_hub.snapshot_download(name)."
        )
    name = printable(folder.resolve().name)
    config = _json(folder / "config.json") if (folder / "config.json").exists() else {}
    return Contents(name, _settings(folder, config), _Files(folder), float_model, folder=folder, config=config)


def _of_model(model: nn.Module, float_model: FloatModel) -> Contents:
    if model is float_model.root:
        raise QwidgetError("model and quantized are the same object. Quantize a copy.deepcopy of the float model.")
    # On some CPUs bitsandbytes rearranges its weights as it runs, and puts them back when it is asked for them.
    states = (getattr(each, "quant_state", None) for each in model.parameters())
    is_rearranged = any(getattr(state, "packing_format_for_cpu", False) for state in states)
    held = (working_copy(model) if is_rearranged else model).state_dict()
    tensors = {name: tensor for name, tensor in held.items() if isinstance(tensor, Tensor)}
    if lacking := next((name for name, tensor in tensors.items() if tensor.is_meta), None):
        raise QwidgetError(f"The quantized model has no values for {lacking}. Load it whole, or pass its folder.")
    return Contents(f"the quantized {type(model).__name__}", {}, tensors, float_model, model, config=config_of(model))


def config_of(model: nn.Module) -> Mapping[str, Any]:
    return getattr(getattr(model, "config", None), "__dict__", {})


def working_copy(model: nn.Module) -> nn.Module:
    """Quantized layers change as they first run, so a copy runs in their place. It shares the plain weights' memory."""
    plain = (each for each in model.parameters() if type(each) is nn.Parameter)
    with BORROWING:  # another analysis may be running the float model, with its wrappers on
        return copy.deepcopy(model, {id(each): nn.Parameter(each.data, requires_grad=False) for each in plain})


def _json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise QwidgetError(f"{path} cannot be read as JSON ({error}). Was it cut short?") from error
    if not isinstance(found, dict):
        raise QwidgetError(f"{path} does not hold a JSON object.")
    return found


def _settings(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    homes = [config, *(each for each in [config.get("text_config")] if isinstance(each, dict))]
    found = [home.get(key) for home in homes for key in ("quantization_config", "compression_config")]
    settings = next((each for each in found if each and isinstance(each, dict)), None)
    if settings is None and (name := next((each for each in _SETTINGS_FILES if (folder / each).exists()), None)):
        settings = _json(folder / name)  # as AutoGPTQ and AutoAWQ first wrote them
        settings.setdefault("quant_method", "awq" if "w_bit" in settings else "gptq")
    if settings is None:
        lacks = "Its config.json has no quantization_config" if config else "It has no config.json"
        raise QwidgetError(f"{folder} holds no quantized checkpoint. {lacks}.")
    return settings


class _Files(Mapping[str, Tensor]):
    """Each tensor maps its file anew, so that the pages which were read leave memory with it."""

    def __init__(self, folder: Path) -> None:
        require_extra("checkpoints")
        listed = _json(folder / _INDEX).get("weight_map") if (folder / _INDEX).exists() else None
        if isinstance(listed, dict):
            names = dict.fromkeys(map(Path, map(str, listed.values())))
            if outside := next((name for name in names if name.anchor or ".." in name.parts), None):
                raise QwidgetError(f"{folder / _INDEX} names {printable(str(outside))}, which is outside the folder.")
            files = [folder / name for name in names]
        elif (folder / "model.safetensors").exists():
            files = [folder / "model.safetensors"]
        else:
            files = sorted(each for each in folder.glob("*.safetensors") if not each.name.startswith("."))
        if not files:
            raise QwidgetError(
                f"{folder} has no safetensors file. qwidget does not read .bin or .pt files, since those can run code."
            )
        self._homes: dict[str, Path] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        for path in files:
            with _opened(path) as file:
                self._homes |= dict.fromkeys(file.keys(), path)
                self._stamps[path] = _stamp(path)
        if lost := next((name for name in (listed if isinstance(listed, dict) else ()) if name not in self), None):
            raise QwidgetError(f"{folder / _INDEX} lists {lost}, which none of its files holds.")

    def __getitem__(self, name: str) -> Tensor:
        with _opened(path := self._homes[name]) as file:
            if _stamp(path) != self._stamps[path]:
                raise QwidgetError(f"{path} has changed since it was analysed. Call analyze again.")
            tensor: torch.Tensor = file.get_tensor(name)
            return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise QwidgetError(
            f"{path} cannot be read ({error}). It is missing, cut short or only a Git LFS pointer: copy it again."
        ) from error
