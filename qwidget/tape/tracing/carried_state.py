"""What a model remembers from one call to the next, kept apart from the user's own object."""

import copy
from typing import Any

import torch
from torch import Tensor

from qwidget.model.aliases import is_dense, storage_of, whole_storage
from qwidget.model.float_model import FloatModel
from qwidget.model.writes import Moved, Overwritten
from qwidget.tape.tracing.origins import Origin


class CarriedState:
    """It starts as the model was at `analyze`. A run that is given one starts from it, and updates it."""

    def __init__(self, float_model: FloatModel) -> None:
        self.float_model = float_model
        self.state = float_model.state
        self.overwritten: dict[int, Overwritten] = {}  # by storage
        self.moved: dict[int, Moved] = {}  # by the id of the tensor that runs read
        self.computed: dict[int, Origin | None] = {}  # by the tensor's id; None if it depends on a batch
        self.private: dict[int, Any] = {}  # objects that nothing else refers to, so that they need no putting back

    @property
    def is_blank(self) -> bool:
        return self.state is self.float_model.state and not self.overwritten and not self.moved

    def copy(self) -> "CarriedState":
        twin = copy.copy(self)
        twin.overwritten = {key: each._replace(values=each.values.clone()) for key, each in self.overwritten.items()}
        twin.moved = {key: each._replace(values=each.values.clone()) for key, each in self.moved.items()}
        twin.private = dict(self.private)
        return twin

    def current(self, tensor: Tensor) -> Tensor:
        """A tensor of the model with the values that the next call will find in it."""
        tensor = self.float_model.frozen(tensor)
        if id(tensor) in self.moved:
            return self.moved[id(tensor)].values
        if (found := self.overwritten.get(storage_of(tensor))) is None or not is_dense(tensor):
            return tensor
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(found.values.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def writable(self, tensor: Tensor) -> Tensor:
        """Like `current`, and a write to it is remembered, as when a state is reset with `zero_()`."""
        frozen = self.float_model.frozen(tensor)
        if is_dense(frozen) and id(frozen) not in self.moved and storage_of(frozen) not in self.overwritten:
            storage = whole_storage(frozen)
            self.overwritten[storage_of(frozen)] = Overwritten(storage, storage.clone())
        return self.current(tensor)

    def changes(self) -> list[str]:
        """The names of the attributes that are no longer as they began."""
        frozen = {key: self.float_model.frozen(tensor) for key, tensor in self.state.tensors.items()}
        written = {key for key, x in frozen.items() if storage_of(x) in self.overwritten or id(x) in self.moved}
        return self.state.changed_since(self.float_model.state, self.float_model.modules, written)
