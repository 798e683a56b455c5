"""What a saved analysis holds. These classes are the file format, and every later release must read them.

They repeat fields of the working classes on purpose, so that those stay free to change. A new field needs a
default. Any other change needs a new `VERSION`, a reader for the old one, and a new file in tests/samples/.
"""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct, field

FORMAT = "qwidget-analysis"
VERSION = 3

Count = Annotated[int, Meta(ge=0)]
Shape = tuple[Count, ...]
Stub = Literal["output", "weight", "input"]
SiteName = tuple[str, Stub]
Key = Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]  # a `Setting.key`


class Record(Struct, omit_defaults=True):
    """Reading checks the type of every field, and skips fields that it does not know."""


class Header(Record):
    format: str
    version: Annotated[int, Meta(ge=1)]


class Op(Record):
    name: str
    op_type: str
    module: str
    classes: tuple[str, ...]
    shape: Shape
    samples: Count
    sources: tuple[str, ...]
    fused: tuple[str, ...] = ()
    fused_types: tuple[str, ...] = ()
    is_float: bool = True
    moves: bool = False
    grid: SiteName | None = None
    products: tuple[tuple[Count, SiteName | None, SiteName | None], ...] = ()
    aliases: tuple[str, ...] = ()
    joint: str | None = None  # the first of the layers that a server runs as one matrix with it


class Grid(Record):
    dtype: str
    qmin: int | float
    qmax: int | float
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None


class Channels(Record):
    axis: int
    low: np.ndarray
    high: np.ndarray


class Statistics(Record):
    bins: np.ndarray
    counts: np.ndarray
    extremes: tuple[float, float] | None = None  # None if no finite value was seen
    channels: Channels | None = None


class Range(Record):
    """What an observer chose, so that a change to its search does not orphan the results."""

    observer: str | tuple[str, float]
    symmetric: bool
    low: float
    high: float


class BlockScales(Record):
    """Those of a weight in groups or blocks, under the quantizer whose key is `key`."""

    key: Key
    scale: np.ndarray
    zero_point: np.ndarray  # one number where all are the same


class Borrowed(Record):
    """A quantizer that runs the model's own code. Its results are found by `digest`."""

    dtype: str
    digest: Key


class Blocks(Record):
    """A given quantizer that takes its scales from the tensor, in the site's own scheme."""

    axes: tuple[int, ...] | None
    min_scale: float = 0.0
    tensor_peak: float = 0.0


class Given(Record):
    """Another tool's quantizer: one of these, or none where the site's scheme says it all."""

    grid: Grid | None = None
    stored: Borrowed | None = None  # its codes are not saved, so its results too are found by a digest
    borrowed: Borrowed | None = None
    blocks: Blocks | None = None


class Site(Record):
    name: str
    stub: Stub
    op: str
    shape: Shape
    dtype: str
    symmetric: bool = True
    per_channel: bool = False
    axis: int | None = None
    min_scale: float = 0.0
    preset: Grid | None = None
    tied_to: str | None = None  # the first site that quantizes the same weight
    folded: bool = False
    holder: str | None = None
    statistics: Statistics | None = None
    ranges: tuple[Range, ...] = ()
    group_size: Annotated[int, Meta(ge=1)] | None = None
    dynamic: Literal["token", "tensor"] | None = None
    inner_axes: tuple[int, ...] | None = None
    joint_channels: bool = False
    block_scales: tuple[BlockScales, ...] = ()
    given: Given | None = None
    tile_rows: Annotated[int, Meta(ge=1)] = 1
    is_moved: bool = False
    cache: tuple[str, bool, Count] | None = None  # the attention module, whether it holds keys, and a token's values
    borrowed: Borrowed | None = None


class Output(Record):
    name: str
    op: str | None
    is_float: bool
    is_main: bool
    is_logits: bool
    is_vocabulary: bool = False


class Check(Record):
    """The simulation of another tool's model against that model."""

    output: str
    decibels: np.ndarray  # the simulation and the real model against float, and the one against the other
    op: str | None = None
    failure: str | None = None
    cause: str | None = None


class Subject(Record):
    """The model and the data that the results describe."""

    model: str
    batches: Annotated[int, Meta(ge=1)]
    samples: Count
    binding: str
    tensor_digests: dict[str, str]
    batch_digests: tuple[str, ...]
    answers: np.ndarray
    notes: tuple[str, ...] = ()
    is_prepared: bool = False
    provenance: tuple[str, str, str] | None = None  # the name, format and scheme of another tool's model
    check: Check | None = None
    has_baseline: bool = False
    padding_mask: str | None = None
    # Before version 3 there was no rule: padding counted, unless `padding_mask` named a mask to apply by shape.
    padding_rule: Literal["counted", "followed", "by_shape"] | None = None
    fallbacks: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()  # of no known setting; `Results.caveats` has taken their place
    signed_sums: np.ndarray | None = None
    calibration_digests: tuple[str, ...] | None = None  # empty if the evaluation batches calibrated
    objective: Literal["SQNR", "KL"] = "SQNR"
    higher_is_better: bool = True  # of the task metric
    task_metric: Literal["perplexity"] | None = None  # a built-in one
    expert_tokens: dict[str, Count] = field(default_factory=dict)  # that calibration sent to each expert


class Step(Record):
    label: str
    edits: tuple[Count, ...]  # positions in `History.edits`


class History(Record):
    start: dict[str, Any]  # a recipe without edits, in the recipe format
    edits: list[dict[str, Any]]  # each distinct edit once, likewise
    steps: list[Step]
    position: Count


class Scores(Record):
    """`values[key, metric, output, reduction]`; the reductions are pooled, mean and worst."""

    metrics: tuple[str, ...]
    keys: list[Key]
    values: np.ndarray
    without_caches: tuple[str, ...] = ()  # the metrics that were not measured at the outputs that are caches


class Table(Record):
    columns: list[str]
    numbers: dict[str, np.ndarray]
    others: dict[str, list[str | Shape | None]]


class PerLayer(Record):
    key: Key
    table: Table
    batch: Count | None = None
    split: bool = False


class LocalErrors(Record):
    """`values[row, column]`, for each site under the setting that quantizes it alone."""

    rows: list[tuple[str, Stub, Key]]
    columns: list[str]
    values: np.ndarray


class Finding(Record):
    op_name: str
    fake_stub_type: str
    cause: str
    message: str
    fix: str
    gain_db: np.ndarray  # one number, which may be NaN or infinite
    edits: list[dict[str, Any]]  # in the recipe format
    replaces: list[dict[str, Any]]


class Advice(Record):
    key: Key
    findings: list[Finding]
    scope: str | None = None  # a digest of the outputs, the objective and the edits that it was worked out for


class Rescaled(Record):
    """A site's statistics in the model with these rescalings, each named by its first layer, with its exponent."""

    site: SiteName
    rescales: tuple[tuple[str, float | Literal["rms"]], ...]
    statistics: Statistics


class Results(Record):
    measured: list[Scores]
    estimated: list[Scores]
    doubtful: list[Key]
    per_layer: list[PerLayer]
    local: LocalErrors
    advice: tuple[Advice, ...] = ()
    caveats: tuple[tuple[Key, Literal["failure", "fallback", "shape", "task", "non_finite"], str, bool], ...] = ()
    evaluation: tuple[Rescaled, ...] = ()  # activations on the evaluation data, with or without rescalings


class LayerInput(Record):
    name: str
    peak: np.ndarray  # of each channel
    mean: np.ndarray  # `[group, input]`
    rms: np.ndarray | None = None  # of each channel
    rows: Count | None = None


class Repairs(Record):
    groups: tuple[
        tuple[tuple[SiteName, ...], tuple[SiteName, ...]], ...
    ] = ()  # a rescaling's readers, and all its sites
    rescaled: tuple[Rescaled, ...] = ()
    inputs: tuple[LayerInput, ...] = ()


class Document(Header):
    subject: Subject
    ops: list[Op]
    sites: list[Site]
    outputs: list[Output]
    gaps: list[tuple[str, str, str]]
    history: History
    results: Results
    repairs: Repairs = field(default_factory=Repairs)
