"""Where an analysis gets its sites: from a backend's rules, or from quantizers that exist already."""

import abc
import math
from collections.abc import Callable, Collection, Container, Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from qwidget.model.batches import Batch
from qwidget.model.float_model import FloatModel
from qwidget.numerics.transforms import Transform
from qwidget.sites.backend import Backend
from qwidget.sites.heads import declared_heads
from qwidget.sites.layout import Layout, Op
from qwidget.sites.placement import place, with_float_insides
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Port

GAP_DB = 3.0
_FAULTLESS_DB = 80.0  # float kernels differ by as much

EVERY_RESULT = Backend("every result", fusions=())
"""For `Source.calibrates_as`, where even an op that only moves values may have a site."""

CAUSES = {
    "saturation": "On this CPU its integer products saturate: two of them are summed in 16 bits.",
    "bias": "Its bias does not fit the 32-bit sum of its kernel, whose step is the input's scale times the weight's.",
    "fixed_output": "Its integer kernel does not give the outputs that the file's scale and zero point describe.",
    "unpaired": "Some of its quantizers found no partner in the float model, which may be the whole reason.",
}


class Provenance(NamedTuple):
    """Another tool's model, in words."""

    name: str  # of its file or folder, or of its class if it was passed as an object
    format: str  # such as "compressed-tensors"
    scheme: str  # such as "qint4 weights in groups of 32"


class Check(NamedTuple):
    """How the simulation and the real quantized model compare on the first batch. The figures are SQNRs."""

    output: str = ""
    simulated_db: float = math.nan  # against float
    real_db: float = math.nan  # likewise
    apart_db: float = math.nan  # the one against the other
    op: str | None = None  # where the real model first falls short, if it does
    failure: str | None = None  # why the two could not be compared
    cause: str | None = None  # of the gap, if it is known: a key of `CAUSES`

    @property
    def has_gap(self) -> bool:
        return self.real_db < min(self.simulated_db - GAP_DB, _FAULTLESS_DB)


class RealRun(NamedTuple):
    """What the quantized model really computes, under the float model's names."""

    outputs: Mapping[str, Tensor]
    tensors: Mapping[Port, Tensor]  # those of the wanted results that it has too


class Source(abc.ABC):
    """One is made before the float model first runs, and is asked for the layout once that has been traced."""

    backend: Backend
    """What the target can run. The recipe names it, and advice, repairs and tuning stay within it."""

    provenance: Provenance | None = None

    transforms: Mapping[Port, Transform] = MappingProxyType({})
    """Known after `layout`: how their model holds the tensors into which the tool moved factors."""

    @property
    def calibrates_as(self) -> Backend | None:
        """Calibration reads every tensor at which this backend could have a site; with None, only the markers."""
        return self.backend

    @abc.abstractmethod
    def layout(self, graph: Graph, calibrated: Container[Port]) -> tuple[Layout, list[str]]:
        """The sites, and what the summary must say of them. A site that comes with a quantizer has a `Given`."""

    def run(self, batch: Batch, results: Collection[Port] = ()) -> RealRun | None:
        """Run the quantized model itself on a batch of the float model. None if there is none that can run."""
        return None

    def cause_of_gap(self, batch: Batch, op: Op | None, is_better: Callable[[RealRun], bool]) -> str | None:
        """A key of `CAUSES`. `op` is the first that falls short, and `is_better` judges a run under other settings."""
        return None


class Placed(Source):
    """The sites that a backend's rules put on a float model."""

    def __init__(self, float_model: FloatModel, backend: Backend) -> None:
        self.backend, self._heads = backend, declared_heads(float_model.modules)
        self._float_routers = not float_model.stacked_experts
        self._has_whole_nodes = float_model.onnx is not None and not float_model.expand

    def layout(self, graph: Graph, calibrated: Container[Port]) -> tuple[Layout, list[str]]:
        layout = place(graph, self.backend, calibrated, self._heads, float_routers=self._float_routers)
        return with_float_insides(layout, graph) if self._has_whole_nodes else layout, []
