"""The ops and sites of a model under a backend, as plain data that needs no model."""

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qwidget.model.experts import STACKED_EXPERT, expert_of
from qwidget.numerics.dtypes import DType
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.numerics.scheme import Dynamic
from qwidget.ops.kinds import LINEAR, Shape
from qwidget.tape.tape import Port

STUBS = ("output", "weight", "input")
KV_CACHE = "kv_cache"


class SiteId(NamedTuple):
    name: str
    stub: str


class Product(NamedTuple):
    """Multiply-accumulates, and the sites whose grids the two factors lie on (None: float)."""

    flops: int
    left: SiteId | None
    right: SiteId | None


@dataclass(frozen=True, eq=False)
class Op:
    """One torch call, or a fused group of them."""

    name: str
    op_type: str
    keys: tuple[str, ...]  # of its calls on the tapes
    fused: tuple[str, ...]  # the other members' names
    fused_types: tuple[str, ...]
    module: str
    classes: tuple[str, ...]  # of the modules that its calls ran in, with their bases
    result: Port | None  # its first float result
    shape: Shape
    samples: int  # in the batch that `shape` and `flops` describe
    moves: bool
    sources: tuple[str, ...]  # the ops that feed it
    grid: SiteId | None = None  # the site whose grid its result lies on
    products: tuple[Product, ...] = ()
    aliases: tuple[str, ...] = ()  # more names for it, such as that of the QuantStub after it
    joint: str | None = None  # the first of the layers that vLLM runs as one matrix with it

    @property
    def flops(self) -> int:
        return sum(product.flops for product in self.products)

    @cached_property
    def expert(self) -> str | None:
        """The path of the expert that it is part of."""
        return expert_of(self.module)

    @property
    def siblings(self) -> str | None:
        """The path of the module that holds its expert, and the other experts of that layer."""
        return self.expert and self.expert.rpartition(".")[0]

    @property
    def is_stacked_expert(self) -> bool:
        return STACKED_EXPERT in self.classes and self.expert is not None

    @property
    def is_onnx_node(self) -> bool:
        return any(cls.startswith("onnx.") for cls in self.classes)


class Origin(enum.Enum):
    KERNEL = enum.auto()  # the backend's kernel has fixed output parameters
    PREPARED = enum.auto()  # the model holds the quantizer; a flip keeps its range
    TOOL = enum.auto()  # another tool's model has it; any edit quantizes the site anew


@dataclass(frozen=True, eq=False)
class Given:
    """What quantizes a site before any edit, where calibration does not decide that."""

    origin: Origin
    quantizer: Quantizer | None = None  # None where the site's scheme says it all, as for a dynamic range
    holder: str | None = None  # the module that holds it


class Cached(NamedTuple):
    """What a site of the key-value cache holds."""

    module: str  # the attention
    is_keys: bool
    per_token: int  # how many values


@dataclass(frozen=True, eq=False)
class Site:
    """One quantizer. It acts on `port`, and starts at `dtype`."""

    name: str
    stub: str
    op: Op
    port: Port
    shape: Shape
    dtype: DType
    symmetric: bool = True
    per_channel: bool = False
    axis: int | None = None  # a weight's output channels, or a cache's heads
    min_scale: float = 0.0
    observes: tuple[Port, ...] = ()  # the activations that its range covers
    given: Given | None = None
    tie: str | None = None  # equal for the sites of one weight
    folds: str | None = None  # the key of the batch norm that is folded into this weight
    group_size: int | None = None
    dynamic: Dynamic | None = None
    inner_axes: tuple[int, ...] | None = None  # what `block_axes` gives, where that is not the usual
    tile_rows: int = 1  # the output channels that share each group's scale
    is_moved: bool = False  # another tool moved factors into its tensor, as SmoothQuant does
    joint_channels: bool = False  # a weight whose output channels run over several axes, of which `axis` is the last
    is_pooled: bool = False  # what it observes in other experts stands in for its own tensor
    cache: Cached | None = None  # it acts after any other site on the same port

    @cached_property
    def id(self) -> SiteId:
        return SiteId(self.name, self.stub)

    @property
    def is_weight(self) -> bool:
        return self.stub == "weight"

    @property
    def op_type(self) -> str:
        """As tables show it. A cache site only borrows the op that happens to make its tensor."""
        return KV_CACHE if self.cache else self.op.op_type

    @property
    def origin(self) -> Origin | None:
        return self.given.origin if self.given else None

    @property
    def is_given(self) -> bool:
        """Whether another tool quantized it. `Plan.is_given` tells whether that still holds after the edits."""
        return self.origin is Origin.TOOL

    @property
    def own_quantizer(self) -> Quantizer | None:
        """That of a kernel or a prepared model, which outlasts a flip. Another tool's does not."""
        return self.given.quantizer if self.given and not self.is_given else None

    @property
    def own_grid(self) -> Grid | None:
        return self.own_quantizer if isinstance(self.own_quantizer, Grid) else None

    @property
    def block_axes(self) -> tuple[int, ...]:
        """Groups and blocks run along these: a weight's input features, or an activation's channels."""
        if self.inner_axes is not None:
            return self.inner_axes
        return tuple(each for each in range(len(self.shape)) if each != self.axis) if self.is_weight else (-1,)

    @property
    def width(self) -> int:
        """How many values lie along `block_axes`."""
        return math.prod(self.shape[each] for each in self.block_axes) if self.shape else 1

    @property
    def elements(self) -> float:
        """Of a weight, or of an activation for one sample."""
        return math.prod(self.shape) / (1 if self.is_weight else max(self.op.samples, 1))


class Gap(NamedTuple):
    """Something that stays float, or that cannot be seen into."""

    op_name: str
    op_type: str
    reason: str


class Output(NamedTuple):
    name: str
    op: str | None  # the op that makes it
    is_float: bool
    is_main: bool  # a cache is not what anyone means by the model's answer
    is_logits: bool
    is_vocabulary: bool = False  # its logits score tokens, and not classes


@dataclass(frozen=True, eq=False)
class Layout:
    ops: tuple[Op, ...]
    sites: tuple[Site, ...]  # in execution order
    outputs: tuple[Output, ...]
    gaps: tuple[Gap, ...] = ()

    @cached_property
    def by_id(self) -> dict[SiteId, Site]:
        return {site.id: site for site in self.sites}

    @cached_property
    def op_named(self) -> dict[str, Op]:
        """Ops by their own names and by those of their fused members."""
        aliases = {name: op for op in self.ops for name in op.aliases}
        return aliases | {name: op for op in self.ops for name in (op.name, *op.fused)}

    @cached_property
    def sites_of(self) -> dict[Op, list[Site]]:
        found: dict[Op, list[Site]] = {op: [] for op in self.ops}
        for site in self.sites:
            found[site.op].append(site)
        return found

    @cached_property
    def readers(self) -> dict[str, list[str]]:
        """The ops that read each op, by name."""
        found: dict[str, list[str]] = {op.name: [] for op in self.ops}
        for op in self.ops:
            for source in op.sources:
                found[source].append(op.name)
        return found

    @cached_property
    def tied(self) -> dict[Site, list[Site]]:
        """For each site, those that flip and are measured with it, itself included."""

        def kind(site: Site) -> object:
            """Another tool may treat the uses of one weight apart, as when it quantizes a tied head alone."""
            theirs = site.given.quantizer if site.given and site.is_given else None
            return site.tie and (site.tie, theirs and theirs.key, site.is_moved and site.name)

        return self._grouped(kind)

    @cached_property
    def joint(self) -> dict[Site, list[Site]]:
        """For each site, those that share a scale for the whole tensor with it in vLLM, itself included."""
        return self._grouped(lambda site: not site.cache and site.op.joint and (site.op.joint, site.stub))

    @cached_property
    def partners(self) -> dict[Site, list[Site]]:
        """For each site, those that share its scheme in vLLM, itself included."""

        def key(site: Site) -> object:
            owner = (site.op.op_type == LINEAR and site.op.siblings) or site.op.joint
            return not site.cache and owner and (owner, site.stub)

        return self._grouped(key)

    @cached_property
    def origins(self) -> frozenset[Origin]:
        """Of the quantizers that come from outside."""
        return frozenset(site.given.origin for site in self.sites if site.given)

    @cached_property
    def cache_sites(self) -> list[Site]:
        return [site for site in self.sites if site.cache]

    def _grouped(self, key: Callable[[Site], object]) -> dict[Site, list[Site]]:
        groups: dict[object, list[Site]] = {}
        for site in self.sites:
            groups.setdefault(key(site) or site, []).append(site)
        return {site: groups[key(site) or site] for site in self.sites}

    def output_positions(self, names: Iterable[str]) -> list[int]:
        """Where these outputs stand in a score."""
        known = [output.name for output in self.outputs]
        return [known.index(name) for name in names]

    @property
    def float_outputs(self) -> list[str]:
        return [output.name for output in self.outputs if output.is_float]

    @property
    def main_outputs(self) -> list[str]:
        """The float outputs that views, advice and tuning look at unless told otherwise."""
        return [output.name for output in self.outputs if output.is_float and output.is_main] or self.float_outputs
