"""The evaluation batches with the float model's answers: in memory up to a limit, on disk beyond it."""

import dataclasses
import functools
import io
import shutil
import tempfile
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.model.environment import RandomState
from qwidget.simulation.running.padding import Padding
from qwidget.tape.tape import Tape
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.trees import put_together


class StreamPlace(NamedTuple):
    """The place of a batch in the stream of a model that keeps state."""

    position: int
    continues: bool  # from the state that the batch before it left
    baseline: CarriedState | None  # the state in which the baseline meets it


@dataclass(frozen=True)
class Example:
    batch: Batch
    tape: Tape  # shared by the batches that take the same path
    outputs: dict[str, Tensor]  # of the real float model, or of its baseline
    skeleton: Any
    draws: RandomState | None = None  # where the generators stood, if the model is random
    own: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # the model's, if `outputs` are a baseline's
    place: StreamPlace | None = None
    padding: Padding = dataclasses.field(default_factory=Padding)
    # For each output that holds NaN or infinity, the largest share of a sample's real values that do.
    non_finite: dict[str, float] = dataclasses.field(default_factory=dict)
    targets: Tensor | None = None  # of an encoder-decoder, the token that each position of its decoder is to predict

    @property
    def unquantized(self) -> dict[str, Tensor]:
        """The outputs of the model itself with nothing quantized."""
        return self.own or self.outputs

    @property
    def inputs(self) -> dict[int, Tensor]:
        """The batch, by slot of the tape."""
        return {slot: self.batch.tensors[self.batch.inputs[name]] for name, slot in self.tape.inputs.items()}

    def structured(self, outputs: dict[str, Tensor]) -> Any:
        """Copies of `outputs`, in the structure that the model returns."""
        return put_together(self.skeleton, [outputs[name].clone() for name in self.outputs])


class Examples:
    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._examples: list[Example] = []
        self._spilled: dict[int, int] = {}  # the checksum of each file
        self._folder: Path | None = None

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        example = self._examples[index]
        if index not in self._spilled:
            return example
        try:
            if _checksum(self._path(index)) != self._spilled[index]:
                raise QwidgetError(f"A batch kept in {self._folder} was cut short or changed. Call analyze again.")
            return with_spilled(example, self._path(index))
        except OSError as error:
            raise QwidgetError(f"A batch kept in {self._folder} is gone ({error}). Call analyze again.") from error

    def as_kept(self, index: int) -> tuple[Example, Tensor | None]:
        """The example without reading it in. If it is on disk, it lacks its tensors, and its file comes mapped."""
        if index not in self._spilled:
            return self._examples[index], None
        self[index]  # which checks the file
        path = self._path(index)
        return self._examples[index], torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)

    def tape(self, index: int) -> Tape:
        return self._examples[index].tape

    def padding(self, index: int) -> Padding:
        return self._examples[index].padding

    def non_finite(self, index: int) -> dict[str, float]:
        return self._examples[index].non_finite

    def continues(self, index: int) -> bool:
        place = self._examples[index].place
        return place is not None and place.continues

    @property
    def sizes(self) -> list[int]:
        """The number of samples in each batch."""
        return [example.batch.size for example in self._examples]

    def append(self, example: Example) -> None:
        size = sum(map(_bytes, (*example.batch.tensors, *example.outputs.values(), *example.own.values())))
        if self.size + size <= self._limit:
            self.size += size
        else:
            try:
                torch.save((example.batch.tensors, example.outputs, example.own), self._path(len(self)))
                self._spilled[len(self)] = _checksum(self._path(len(self)))
            except (OSError, RuntimeError) as error:
                raise QwidgetError(
                    f"The batches exceed memory_limit and could not be written to a temporary folder ({error}). "
                    "Raise the limit, pass fewer batches, or point TMPDIR to a larger disk."
                ) from error
            example = dataclasses.replace(
                example, batch=dataclasses.replace(example.batch, tensors=[]), outputs={}, own={}
            )
        self._examples.append(example)

    def _path(self, index: int) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="qwidget-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder / f"{index}.pt"


def with_spilled(example: Example, file: Path | io.BytesIO) -> Example:
    """The example with the tensors that were written to disk in its place."""
    tensors, outputs, own = torch.load(file, weights_only=True)
    batch = dataclasses.replace(example.batch, tensors=tensors)
    return dataclasses.replace(example, batch=batch, outputs=outputs, own=own)


def _checksum(path: Path) -> int:
    """In pieces, so that a batch is never in memory twice."""
    with path.open("rb") as file:
        return functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), iter(lambda: file.read(1 << 20), b""), 0)


def _bytes(tensor: Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.nbytes
    entries = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return entries.nbytes + entries.numel() * tensor.dim() * torch.int64.itemsize
