"""Models that keep state between calls. Their batches run in order, and each setting carries a state of its own."""

import threading
from collections.abc import Callable

from qwidget.model.batches import Batch
from qwidget.model.environment import drawing_from
from qwidget.model.float_model import FloatModel
from qwidget.simulation.running.examples import Example, Examples, StreamPlace
from qwidget.simulation.running.replayer import agree
from qwidget.tape.tracing.carried_state import CarriedState
from qwidget.tape.tracing.tracer import ModelFailed, trace

OBSTACLE = "the model keeps state between calls"

_NAMES_SHOWN = 4
_MEMORIES_KEPT = 24  # enough for all the variants of a row, which advance side by side


class StateFinder:
    """Tells state from what a model merely stores, such as a cached table: state changes the answers."""

    def __init__(self, float_model: FloatModel) -> None:
        self.names: list[str] = []
        self._float_model = float_model
        self._memory = CarriedState(float_model)

    def look(self, example: Example, left: CarriedState | None = None) -> None:
        """`example` ran on the model as it was at the start, and left `left` in it. Call it for each in turn."""
        if self.names:
            return
        if self._memory.is_blank:
            self._memory = left or self._memory
            return
        before = self._memory.copy()
        if not self._repeats(example, self._memory) and self._repeats(example, None):
            self.names = before.changes() or self._memory.changes()

    def _repeats(self, example: Example, memory: CarriedState | None) -> bool:
        try:
            with drawing_from(example.draws, self._float_model.device):
                found = trace(self._float_model, example.batch, memory=memory).outputs
        except ModelFailed:
            return False
        shapes = ({name: x.shape for name, x in outputs.items()} for outputs in (example.unquantized, found))
        return next(shapes) == next(shapes) and agree(example.unquantized, found)


class FloatStream:
    """The float model's state while the batches are first read, and its baseline's."""

    def __init__(self, float_model: FloatModel, baseline: FloatModel | None) -> None:
        self.restarts: list[str] = []
        self._float_model, self._baseline = float_model, baseline
        self._count = 0
        self._start()

    def _start(self) -> None:
        self.memory = CarriedState(self._float_model)
        self.baseline_memory = None if self._baseline is None else CarriedState(self._baseline)

    def admit(self, batch: Batch) -> StreamPlace:
        """The place of the next batch, which is then to run on `memory`."""
        continues = self._count > 0
        if continues and not self._accepts(batch):
            continues = False
            self.restarts.append(batch.label)
            self._start()
        self._count += 1
        return StreamPlace(self._count - 1, continues, self.baseline_memory and self.baseline_memory.copy())

    def _accepts(self, batch: Batch) -> bool:
        """A state that was made for one batch size may not fit another."""
        try:
            with drawing_from(None, self._float_model.device):
                trace(self._float_model, batch, memory=self.memory.copy())
        except ModelFailed:
            return False
        return True


class Streams:
    """The state that the latest runs left, by setting, so that a pass over the batches runs each once."""

    def __init__(self, float_model: FloatModel, examples: Examples) -> None:
        self._float_model, self._examples = float_model, examples
        self._left: dict[tuple[int, int], CarriedState] = {}
        self._lock = threading.Lock()

    def before(self, place: StreamPlace, key: int, run: Callable[[int, CarriedState], object]) -> CarriedState:
        """The state that a batch meets under the setting of `key`. `run` runs the earlier batches that it needs."""
        first, known = place.position, None
        while self._examples.continues(first) and (known := self._left.get((key, first - 1))) is None:
            first -= 1
        memory = CarriedState(self._float_model) if known is None else known.copy()
        for index in range(first, place.position):
            run(index, memory)
        if first < place.position:
            self.keep(place.position - 1, key, memory.copy())
        return memory

    def keep(self, index: int, key: int, memory: CarriedState) -> None:
        with self._lock:
            self._left.pop((key, index - 2), None)
            self._left[key, index] = memory
            if len(self._left) > _MEMORIES_KEPT:
                del self._left[next(iter(self._left))]


def state_notes(names: list[str], batches: int, restarts: list[str]) -> list[str]:
    listed = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
    meaning = (
        "So the batches run in order as one stream, and the quantized model carries its own state: error() includes "
        "what builds up from call to call. If the batches are independent, reset the state in forward=."
        if batches > 1
        else "With one batch, error() is that of the first call only. Pass consecutive batches to see it build up."
    )
    notes = [f"The model keeps state between calls, in {listed}. {meaning}"]
    if restarts:
        more = f" and {len(restarts) - 1} more" * (len(restarts) > 1)
        notes.append(
            f"The model rejects {restarts[0]}{more} in the state that it has by then, so it starts afresh there."
        )
    return notes
