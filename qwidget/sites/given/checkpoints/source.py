"""Another tool's torch model as the source of an analysis's sites."""

import functools
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwidget.errors import QwidgetError
from qwidget.model.batches import Batch
from qwidget.model.float_model import FloatModel
from qwidget.numerics.dtypes import FP32
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.scheme import Scheme
from qwidget.numerics.transforms import Scaling, Transform
from qwidget.ops import kinds
from qwidget.sites.backend import Backend
from qwidget.sites.given.checkpoints import belonging, targets
from qwidget.sites.given.checkpoints.cache import along_heads, moved_factors
from qwidget.sites.given.checkpoints.contents import Contents, open_contents
from qwidget.sites.given.checkpoints.factors import Factors, Recovery
from qwidget.sites.given.checkpoints.formats import READERS
from qwidget.sites.given.checkpoints.layers import Checkpoint
from qwidget.sites.given.checkpoints.pairing import Pairing
from qwidget.sites.given.checkpoints.running import assemble, run_copy
from qwidget.sites.given.checkpoints.weights import LayerPair
from qwidget.sites.given.source import Provenance, RealRun, Source
from qwidget.sites.layout import Given, Layout, Origin, Site
from qwidget.sites.placement import place
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Port

_MOVED = "moved"


class CheckpointSource(Source):
    def __init__(self, float_model: FloatModel, quantized: object, asked: Backend) -> None:
        """Of the backend that was `asked` for, all that counts is a serving preset's `joint_layers=False`."""
        self.contents = open_contents(quantized, float_model)
        self.checkpoint = _read(self.contents)
        self.pairing = Pairing(self.contents, dict(self.checkpoint.layers))
        modules = self.contents.float_modules(self.checkpoint.layers).values()
        is_linear = all(getattr(module, "weight").dim() == 2 for _, module in modules)  # noqa: B009
        self.backend = targets.target_of(
            self.checkpoint, linear_only=is_linear, joint_layers=asked.joint_layers or not asked.float_head
        )
        self.provenance = Provenance(self.contents.name, self.checkpoint.format, targets.describe(self.checkpoint))
        attention = self.contents.float_modules(self.checkpoint.caches)
        self._caches = {path: self.checkpoint.caches[theirs] for theirs, (path, _) in attention.items()}
        self.prescaled: set[str] = set()  # the layers that multiply their own input by factors
        self.unreached: list[str] = []  # the quantized layers that no batch runs
        self.other_dtype: torch.dtype | None = None  # of their float tensors, if that is not the float model's
        self._results: dict[Port, tuple[str, Tensor | None]] = {}  # of each layer: their module, and its rows' factors

    def layout(self, graph: Graph, calibrated: Container[Port]) -> tuple[Layout, list[str]]:
        layout = place(graph, self.backend, calibrated)
        pairs = [LayerPair.of(graph, site, self.pairing) for site in layout.sites if site.is_weight]
        if self.checkpoint.layers and not any(pair.names for pair in pairs):
            raise QwidgetError(f"The data reaches none of the layers that {self.contents.name} has quantized.")
        belonging.check_sites(graph, pairs, self.pairing)
        caches = [output.name for output in layout.outputs if output.name not in layout.main_outputs]
        factors = Recovery(graph, pairs, self.pairing, caches).factors()
        belonging.check_values(pairs, factors, self.pairing)
        moved = {site.port: moved_factors(graph, site, factors) for site in layout.cache_sites}
        scalings = {port: Scaling(_MOVED, each) for port, each in moved.items() if each is not None}
        self.transforms = scalings | _transforms(factors)
        is_folder = self.contents.model is None  # which runs in a copy of the float model
        self._results = {
            Port(pair.site.port.key): (
                pair.site.name if is_folder else pair.names[0].rpartition(".")[0],
                factors.rows.get(pair),
            )
            for pair in reversed(pairs)  # a module that runs several times is watched in its first call
            if pair.names and pair.site.name == pair.site.op.module and not pair.site.op.is_stacked_expert
        }
        self.prescaled = {pair.site.op.name for pair in pairs if pair.layer.input_factor is not None}
        pair_of = {pair.site.op: pair for pair in pairs}
        sites = [self._site(site, pair_of.get(site.op), factors) for site in layout.sites]
        return replace(layout, sites=tuple(sites)), self._notes(pairs, layout)

    def run(self, batch: Batch, results: Collection[Port] = ()) -> RealRun | None:
        model, prepare = self.contents.model, self.checkpoint.prepare
        if model is None:
            if self.checkpoint.run_layer is None:
                return None
            model = self.contents.float_model.root
            prepare = functools.partial(assemble, self.pairing, self.checkpoint.run_layer)
        tensors: dict[Port, Tensor] = {}

        def note(port: Port, rows: Tensor | None, result: Tensor) -> None:
            tensors[port] = result if rows is None else result.to(rows.device) / rows

        wanted = {port: self._results[port] for port in results if port in self._results}
        watched = {path: functools.partial(note, port, rows) for port, (path, rows) in wanted.items()}
        forward = self.contents.float_model.forward
        return RealRun(run_copy(model, prepare, forward, batch, watched), tensors)

    def _site(self, site: Site, pair: LayerPair | None, factors: Factors) -> Site:
        site = replace(site, dtype=FP32, is_moved=site.port in self.transforms)
        if site.cache is not None:
            if theirs := self._caches.get(site.cache.module):
                return _given(site, *along_heads(site, theirs[not site.cache.is_keys], self.pairing))
        elif pair is not None and site.is_weight:
            stored = belonging.with_their_bias(pair, factors, self.pairing)
            if stored is not None and pair.layer.weight is not None:
                return _given(site, pair.layer.weight.scheme, stored)
        elif pair is not None and pair.layer.input is not None:
            return _given(site, *pair.layer.input)
        return site

    def _notes(self, pairs: Sequence[LayerPair], layout: Layout) -> list[str]:
        notes = []
        lacking = [
            pair.site.name
            for pair in pairs
            if pair.layer.input and not any(site.stub == "input" for site in layout.sites_of[pair.site.op])
        ]
        if lacking:
            raise QwidgetError(
                f"No calibration batch reaches {lacking[0]}, whose input is quantized. Leave calibration= out, "
                "or add a batch that takes this path."
            )
        cached = {site.cache.module for site in layout.sites if site.cache}
        if len(cached & self._caches.keys()) < len(self.checkpoint.caches):
            missed = next((path for path in self._caches if path not in cached), "an attention module")
            raise QwidgetError(
                f"{self.contents.name} quantizes the keys and values of {missed}, and qwidget finds no cache there. "
                "It may be an encoder's, or the data may not reach it."
            )
        reached = {name for pair in pairs for name in pair.names}
        self.unreached = [name for name in self.pairing.layers if name not in reached]
        if self.unreached:
            notes.append(
                f"The data does not reach {len(self.unreached)} of the quantized layers, so those have no sites."
            )
        ours = self.contents.float_model.float_dtype
        plain = (name for name in self.pairing.theirs.values() if not self.pairing.is_quantized(name))
        theirs = next((x.dtype for name in plain if (x := self.contents.tensors[name]).is_floating_point()), ours)
        if theirs != ours:
            self.other_dtype = theirs
            mine, other = (str(each).removeprefix("torch.") for each in (ours, theirs))
            notes.append(
                f"What is not quantized is {other} in {self.contents.name}, and the simulation runs in the float "
                f"model's {mine}. To count that rounding too, load the float model as {other}."
            )
        return notes


def _read(contents: Contents) -> Checkpoint:
    with contents.reading():
        checkpoint = next(filter(None, (read(contents) for read in READERS)), None)
    if checkpoint is None or not (checkpoint.layers or checkpoint.caches):
        found = f" Its quant_method is {contents.method!r}." * bool(contents.method)
        raise QwidgetError(
            f"No quantized layer of a known format is in {contents.name}.{found} qwidget reads compressed-tensors, "
            "the GPTQ and AWQ layouts, fp8, bitsandbytes, and models after torchao's quantize_."
            + contents.unpacking_hint
        )
    return checkpoint


def _given(site: Site, scheme: Scheme, quantizer: Quantizer | None) -> Site:
    is_whole_tensor = scheme.dynamic and scheme.granularity == "tensor"
    return replace(
        site,
        given=Given(Origin.TOOL, quantizer),
        dtype=scheme.dtype,
        symmetric=scheme.symmetric,
        per_channel=scheme.granularity != "tensor" if site.is_weight else scheme.granularity == "channel",
        group_size=scheme.group_size,
        tile_rows=scheme.tile_rows,
        dynamic="tensor" if is_whole_tensor else "token" if scheme.dynamic else None,
    )


@dataclass(frozen=True, eq=False)
class _Scalings(Transform):
    """Multiplies a matrix by a factor for its rows and one for its columns, without ever holding their product."""

    factors: tuple[Tensor, ...]

    def apply(self, x: Tensor) -> Tensor:
        return functools.reduce(Tensor.mul, self.factors, x)

    def invert(self, x: Tensor) -> Tensor:
        return functools.reduce(Tensor.div, self.factors, x)


def _transforms(factors: Factors) -> dict[Port, Transform]:
    found: dict[Port, Transform] = {}
    for pair in dict.fromkeys([*factors.rows, *factors.columns]):
        site, rows, columns = pair.site, factors.rows.get(pair), factors.columns.get(pair)
        along = [(rows, site.axis == 0), (columns, site.axis != 0)]
        shaped = (each[:, None] if is_first_axis else each for each, is_first_axis in along if each is not None)
        found[site.port] = _Scalings(_MOVED, tuple(shaped))
        if columns is not None:
            found[site.port._replace(position=pair.input_position)] = Scaling(_MOVED, 1 / columns)
        if rows is not None:
            found[Port(site.port.key)] = Scaling(_MOVED, rows)
            if (position := kinds.bias_position(site.op.op_type)) is not None:
                found[site.port._replace(position=position)] = Scaling(_MOVED, rows)
    return found
