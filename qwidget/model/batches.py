"""Reading users' data once, and binding each batch to the model's parameters."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from qwidget.errors import QwidgetError
from qwidget.model.decoders import with_decoder_ids
from qwidget.model.float_model import FloatModel
from qwidget.model.onnx import feeds
from qwidget.model.onnx.module import OnnxModel
from qwidget.model.samples import Items, items_in
from qwidget.trees import Hole, Path, map_leaves, printable, put_together, take_apart

_LABEL_KEYS = ("labels", "label")
_LIST_HINT = "\nEach item of a list is a batch. If the list is a single batch, such as [inputs, labels], pass [batch]."
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Batch:
    """A private copy of one batch. `skeleton`, `args` and `kwargs` have holes for `tensors`."""

    label: str
    tensors: list[Tensor]
    skeleton: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: dict[str, int]  # the tensors that the model receives, by name
    size: int
    binding: str
    is_raw: bool = False  # it goes whole to the user's `forward`
    has_arrays: bool = False  # which only a raw batch keeps
    is_counted: bool = True  # False until a run tells the `size` of a batch of texts, say
    items: Items | None = None  # if its first input is a list, which may have an item for each sample
    hint: str = ""  # for the error, should the model reject it

    def as_given(self) -> Any:
        return self._fill(self.skeleton, [tensor.clone() for tensor in self.tensors])

    def arguments(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self._fill((self.args, self.kwargs), tensors)
        return args, kwargs

    def _fill(self, tree: Any, tensors: list[Tensor]) -> Any:
        return put_together(_copy_arrays(tree)[0] if self.has_arrays else tree, tensors)

    def describe(self) -> str:
        shapes = (f"{name}: {tuple(self.tensors[i].shape)} {self.tensors[i].dtype}" for name, i in self.inputs.items())
        return f"{self.label} ({', '.join(shapes) or 'no tensors'})"


class BatchReader:
    """The batches of `data`, read once. Afterwards `count` and `truncated` say how much was read."""

    def __init__(self, float_model: FloatModel, data: Any, name: str, max_batches: int | None) -> None:
        if isinstance(data, str | bytes) or (isinstance(data, Dataset) and not isinstance(data, IterableDataset)):
            raise QwidgetError(
                f"`{name}` is a {type(data).__name__}, not batches. Pass a tensor, a list of batches or a DataLoader."
            )
        if hasattr(data, "get_next"):  # a CalibrationDataReader of ONNX Runtime
            data = iter(data.get_next, None)
        if isinstance(data, Tensor | np.ndarray | tuple | Mapping) or not isinstance(data, Iterable):
            data = [] if data is None else [data]
        self._float_model, self._data, self.name = float_model, data, name
        self._limit = None if isinstance(data, list) else max_batches
        self.count = 0
        self.truncated = False

    @property
    def expected(self) -> int:
        """About how many batches there will be, for a progress bar."""
        return min(_length(self._data) or 32, self._limit or 1 << 30)

    def __iter__(self) -> Iterator[Batch]:
        data, filled = self._data, 0
        for raw in itertools.islice(data, self._limit):
            label = f"batch {self.count}" if self.name == "data" else f"{self.name} batch {self.count}"
            batch = make_batch(self._float_model, raw, label, from_loader=isinstance(data, DataLoader))
            if isinstance(data, list) and isinstance(raw, Tensor) and _look_different(raw, data[0]):
                batch = replace(batch, hint=_LIST_HINT)
            self.count += 1
            filled += not batch.tensors or any(tensor.numel() for tensor in batch.tensors)
            yield batch
        if not self.count:
            raise QwidgetError(f"`{self.name}` holds no batches. Pass at least one; a generator can only be read once.")
        if not filled:
            raise QwidgetError(f"Every batch of `{self.name}` is empty. Pass at least one sample.")
        self.truncated = self.count == self._limit and _length(data) != self.count


def _look_different(tensor: Tensor, other: Any) -> bool:
    return not isinstance(other, Tensor) or (tensor.dim(), tensor.dtype) != (other.dim(), other.dtype)


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a loader over an iterable dataset
        return None


def make_batch(float_model: FloatModel, raw: Any, label: str, *, from_loader: bool = False) -> Batch:
    root = float_model.root
    if isinstance(root, OnnxModel) and float_model.forward is None:
        raw = feeds.fitted(root.inputs, raw, label)
    # The user's `forward` expects arrays to stay arrays.
    raw, arrays = (with_tensors(raw, float_model), []) if float_model.forward is None else _copy_arrays(raw)
    raw = with_decoder_ids(float_model, raw) if float_model.forward is None else raw
    skeleton, paths, tensors = take_apart(raw)
    for tensor in tensors:
        _refuse_unusable(tensor, label)
    tensors = [
        placed(path, tensor.detach(), float_model.device, copy=True)
        for path, tensor in zip(paths, tensors, strict=True)
    ]
    if float_model.forward is not None:
        inputs = dict(sorted((".".join(path) or "0", index) for index, path in enumerate(paths)))
        shapes = [*(tensors[index].shape for index in inputs.values()), *(array.shape for array in arrays)]
        sizes = [shape[0] for shape in shapes if shape]
        batch = Batch(label, tensors, skeleton, (skeleton,), {}, inputs, next(iter(sizes), 1), "forward(model, batch)")
        if isinstance(raw, PackedSequence):
            batch = replace(batch, size=int(raw.batch_sizes[0]))
        is_pair = isinstance(raw, tuple | list) and raw and not isinstance(raw[0], Mapping)  # such as (inputs, labels)
        items = items_in(raw[:1] if is_pair else [raw])
        return replace(batch, items=items, is_raw=True, has_arrays=bool(arrays), is_counted=bool(sizes))
    if isinstance(root, OnnxModel):
        named, left_over = feeds.by_name(root.inputs, skeleton)
        size = _sample_count(tensors, {name: hole.index for name, hole in named.items()})
        return replace(bound_batch(float_model, label, tensors, skeleton, (), named, left_over), size=size)
    args, kwargs, left_over = _bind(float_model.signature, skeleton, from_loader)
    return bound_batch(float_model, label, tensors, skeleton, args, kwargs, left_over)


def placed(path: Path, tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """On `device`, but for a packed sequence's batch sizes, which torch only takes on the CPU."""
    is_lengths = tensor.is_cpu and tensor.dtype == torch.int64 and tensor.dim() == 1 and path[-1:] == ("batch_sizes",)
    return tensor.to(tensor.device if is_lengths else device, copy=copy)


def _copy_arrays(tree: Any) -> tuple[Any, list[np.ndarray]]:
    copies: list[np.ndarray] = []

    def copy(_: Path, array: np.ndarray) -> np.ndarray:
        copies.append(array.copy())
        return copies[-1]

    return map_leaves(tree, np.ndarray, copy), copies


def _refuse_unusable(tensor: Tensor, label: str) -> None:
    if tensor.is_nested:
        raise QwidgetError(f"There is a nested tensor in {label}, which cannot be analysed. Pad it, and pass a mask.")
    if tensor.is_meta:
        raise QwidgetError(f"A tensor in {label} is on the meta device, so it has no values. Pass real data.")


def bound_batch(
    float_model: FloatModel,
    label: str,
    tensors: list[Tensor],
    skeleton: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    left_over: Iterable[str] = (),
) -> Batch:
    """The batch for the call `model(*args, **kwargs)`."""
    named = name_arguments(float_model.signature, args, kwargs)
    inputs: dict[str, int] = {}

    def note(path: Path, hole: Hole) -> Hole:
        inputs[".".join(path)] = hole.index
        return hole

    map_leaves({name: _sorted_keys(value) for name, value in named.items()}, Hole, note)
    binding = f"model({', '.join(named)})"
    if left_over:
        binding += f"; kept as labels: {', '.join(left_over)}"
    items = items_in(put_together(list(named.values()), tensors))
    return Batch(label, tensors, skeleton, args, kwargs, inputs, _sample_count(tensors, inputs), binding, items=items)


def _sorted_keys(value: Any) -> Any:
    return {key: value[key] for key in sorted(value, key=str)} if isinstance(value, Mapping) else value


def _positional(signature: inspect.Signature) -> list[_Parameter]:
    kinds = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter for parameter in signature.parameters.values() if parameter.kind in kinds]


def _variadic(signature: inspect.Signature, kind: Any) -> str | None:
    return next((name for name, parameter in signature.parameters.items() if parameter.kind == kind), None)


def _bind(
    signature: inspect.Signature, batch: Any, from_loader: bool
) -> tuple[tuple[Any, ...], dict[str, Any], list[str]]:
    """Positional arguments, keyword arguments, and a word for each thing left over."""
    positional = _positional(signature)
    required = [parameter.name for parameter in positional if parameter.default is _Parameter.empty]
    fields = getattr(batch, "_fields", None)
    if fields and required and set(required) <= set(fields):
        batch = batch._asdict()
    if isinstance(batch, Mapping):
        if len(required) == 1 and required[0] not in batch:
            return (batch,), {}, []  # the model takes the mapping itself
        takes_any = _variadic(signature, _Parameter.VAR_KEYWORD) is not None
        kwargs = {
            key: value
            for key, value in batch.items()
            if key in required or (key not in _LABEL_KEYS and (takes_any or key in signature.parameters))
        }
        return (), kwargs, [repr(key) for key in batch if key not in kwargs]
    if not isinstance(batch, tuple | list) or isinstance(batch, PackedSequence):
        return (batch,), {}, []
    # Loaders collate tuples into lists, so a list is taken for a loader's batch wherever it comes from.
    collated = from_loader or isinstance(batch, list)
    features = batch[0] if len(batch) == 2 and isinstance(batch[0], Mapping) else {}  # (features, labels)
    if set(required) <= set(features) and not signature.parameters.keys().isdisjoint(features):
        args, kwargs, left_over = _bind(signature, features, from_loader)
        return args, kwargs, [*left_over, "item 1"]
    if collated:
        taken = max(len(required), 1)
    else:
        taken = len(batch) if _variadic(signature, _Parameter.VAR_POSITIONAL) else max(len(positional), 1)
    return tuple(batch[:taken]), {}, [f"item {index}" for index in range(taken, len(batch))]


def name_arguments(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its parameter's name, in the signature's order."""
    names = [parameter.name for parameter in _positional(signature)]
    rest = _variadic(signature, _Parameter.VAR_POSITIONAL) or "args"
    names += [f"{rest}.{index}" for index in range(len(args) - len(names))]
    order = {name: index for index, name in enumerate(signature.parameters)}
    keys = sorted(kwargs, key=lambda key: (order.get(key, len(order)), str(key)))
    return dict(zip(names, args, strict=False)) | {printable(str(key)): kwargs[key] for key in keys}


def with_tensors(tree: Any, float_model: FloatModel) -> Any:
    """Arrays become tensors, and float ones take the model's float dtype."""
    return map_leaves(tree, np.ndarray, lambda _, array: _from_numpy(array, float_model.float_dtype))


def _from_numpy(array: np.ndarray, float_dtype: torch.dtype) -> Any:
    if array.dtype.kind not in "biufc":
        return array
    tensor = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return tensor.to(float_dtype) if tensor.is_floating_point() else tensor


def _sample_count(tensors: list[Tensor], inputs: dict[str, int]) -> int:
    first = next(iter(inputs), "")
    if first.endswith(".data") and (sizes := inputs.get(f"{first.removesuffix('data')}batch_sizes")) is not None:
        return int(tensors[sizes][0])  # of a packed sequence
    return next((len(tensors[index]) for index in inputs.values() if tensors[index].dim()), 1)


def sample_axis(shape: tuple[int, ...], samples: int) -> int | None:
    """The axis that looks as if it runs over the samples of a batch: the first, or the second after time."""
    if shape[:1] == (samples,):
        return 0
    return 1 if len(shape) > 2 and shape[0] != 1 and shape[1] == samples else None
