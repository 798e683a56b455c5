"""The sites of the key-value cache.

Each lies on the result of the call that makes the new tokens' keys or values. A model makes that call whether or not it
keeps a cache, and whatever kind it keeps, so the sites act in one forward pass as they do in `generate`.
"""

import dataclasses
import math
import posixpath
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from qwidget.errors import QwidgetError
from qwidget.numerics.dtypes import parse_dtype
from qwidget.ops import kinds
from qwidget.ops.kinds import Kind
from qwidget.sites.backend import Backend
from qwidget.sites.layout import Cached, Gap, Layout, Site
from qwidget.tape.attention import Attention, Held, Route, attentions, route
from qwidget.tape.graph import Graph, producer_of
from qwidget.tape.tape import Port, Tape


class Entry(NamedTuple):
    """Where the keys or the values of one attention enter the cache."""

    module: str
    letter: str  # "k" or "v"
    port: Port
    shape: tuple[int, ...]
    heads: int | None  # the axis, if they have one of their own
    per_token: int
    continues: bool = False  # it adds to the cache that an earlier call of the module filled

    @property
    def name(self) -> str:
        return f"{self.module}.{self.letter}_cache".lstrip(".")


def cache_entries(tape: Tape) -> tuple[list[Entry], list[Gap]]:
    """Those of every attention that has a cache, and why any other has none."""
    found = list(attentions(tape))
    starts = [-1, *(each.position for each in found)]
    routes = [
        (route(tape, each.keys, start), route(tape, each.values, start))
        for each, start in zip(found, starts, strict=False)
    ]
    ways = [{slot for pair in routes for slot in pair[side].slots} for side in (0, 1)]
    entries: dict[Port, Entry] = {}  # some layers read the cache of an earlier one
    gaps = []
    for attention, pair, is_cached in zip(found, routes, _have_caches(tape, found, routes), strict=True):
        keys, values = (_entering(tape, pair[side], ways[side], ways[1 - side]) for side in (0, 1))
        steps = (attention.position, *(tape.producer[each.slot] for each in (keys, values) if each))
        module = posixpath.commonpath([tape.nodes[each].scope.path.replace(".", "/") for each in steps])
        module = module.replace("/", ".")
        if _is_latent(tape, attention.values, module):
            reason = "it caches a latent vector in place of keys and values, which cache sites cannot simulate"
        elif not is_cached:
            reason = "it keeps no keys or values from one token to the next, so it has no cache sites"
        elif keys is None or values is None:
            reason = "its keys or values are constants, or serve another purpose too, so it has no cache sites"
        else:
            past = [tape.nodes[tape.producer[slot]].kind for slot in pair[0].past if _holds_tokens(tape, slot)]
            for entry in (_entry(tape, module, "k", keys), _entry(tape, module, "v", values)):
                entries.setdefault(entry.port, entry._replace(continues=bool(past)))
            if Kind.INPUT not in past:
                continue
            reason = "the batch brings the keys and values of earlier tokens, and those stay as they are"
        gaps.append(Gap(module or "(model)", "attention", reason))
    return list(entries.values()), gaps


def _holds_tokens(tape: Tape, slot: int) -> bool:
    return slot in tape.activations and slot in tape.producer and math.prod(tape.values[slot].shape) > 0


def _have_caches(tape: Tape, found: Sequence[Attention], routes: Sequence[tuple[Route, Route]]) -> list[bool]:
    """A pass that keeps a cache shows this. In any other, only an encoder that feeds a decoder is left out."""
    if any(stored := [bool(keys.past or values.past) for keys, values in routes]):
        return stored
    bits = {each.position: 1 << number for number, each in enumerate(found)}
    upstream = [0] * len(tape.values)  # the attentions that each slot depends on
    for position, node in enumerate(tape.nodes):
        reached = bits.get(position, 0)
        for slot in tape.data_inputs(node) if node.kind is not Kind.FILL else ():
            reached |= upstream[slot]
        for slot in node.outputs:
            upstream[slot] = reached
    encoders = 0
    for each in found:
        encoders |= upstream[each.keys.slot] & ~upstream[each.queries]
    has_decoder = any(each.is_masked for each in found)

    def has_cache(each: Attention) -> bool:
        is_cross = upstream[each.keys.slot] != upstream[each.queries]
        return not bits[each.position] & encoders and (each.is_masked or is_cross or not has_decoder)

    return [has_cache(each) for each in found]


def _entering(tape: Tape, way: Route, own: Container[int], others: Container[int]) -> Held | None:
    """The first form with the heads apart and before the tokens, as caches have them, or else the nearest to that."""

    def is_private(slot: int) -> bool:
        readers = (tape.nodes[each] for each in tape.readers[slot] if each >= 0)
        return slot not in others and all(
            node.kind is not Kind.COMPUTE
            or node.call.op_type in kinds.JOINS | kinds.MATMULS | {kinds.ATTENTION, "flex_attention"}
            or node.outputs[0] in own
            for node in readers
        )

    usable = [
        held
        for held in way.new
        if held.features == -1
        and held.slot in tape.activations
        and held.slot in tape.producer
        and tape.nodes[tape.producer[held.slot]].kind in (Kind.COMPUTE, Kind.MOVE, Kind.INPUT)
        and is_private(held.slot)
    ]
    return min(usable, key=lambda held: (len(tape.values[held.slot].shape) != 4, held.tokens != -2), default=None)


def _is_latent(tape: Tape, values: Held, module: str) -> bool:
    """Whether the values are projected twice within the module, with a norm between, as in DeepSeek's attention."""
    slot, layers, is_normed = values.slot, 0, False
    while module and slot in tape.producer and layers < 2:
        node = tape.nodes[tape.producer[slot]]
        sources = [each for each in tape.data_inputs(node) if each in tape.activations]
        if not f"{node.scope.path}.".startswith(f"{module}.") or not sources:
            break
        layers += node.call.op_type in kinds.LINEAR_LAYERS
        is_normed |= layers == 1 and node.call.op_type in kinds.NORMS | {kinds.MUL}
        slot = sources[-1 if node.call.op_type == "cat" else 0]
    return layers == 2 and is_normed


def _entry(tape: Tape, module: str, letter: str, held: Held) -> Entry:
    shape, port = tape.values[held.slot].shape, producer_of(tape, held.slot)
    assert port is not None
    if len(shape) == 4:
        heads = 1 if held.tokens == -2 else 2
        return Entry(module, letter, port, shape, heads, shape[heads] * shape[-1])
    return Entry(module, letter, port, shape, None, math.prod(shape) // max(shape[held.tokens] * tape.samples, 1))


def with_cache_sites(layout: Layout, graph: Graph, backend: Backend, calibrated: Container[Port]) -> Layout:
    if backend.kv_cache is None:
        return layout
    entries: dict[Port, Entry] = {}
    gaps: dict[Gap, None] = {}
    for found, missed in map(cache_entries, graph.tapes):
        entries |= {each.port: each for each in found if each.port not in entries}
        gaps |= dict.fromkeys(missed)
    if not entries:
        raise QwidgetError(_why_none(list(gaps)))
    reason = "no calibration batch reached it, so its cache stays float; calibrate on data that takes this path"
    gaps |= {Gap(each.module, "attention", reason): None for each in entries.values() if each.port not in calibrated}
    added = _sites(layout, backend, [each for each in entries.values() if each.port in calibrated])
    order = {op: number for number, op in enumerate(layout.ops)}
    sites = sorted([*layout.sites, *added], key=lambda site: order[site.op])
    return dataclasses.replace(layout, sites=tuple(sites), gaps=(*layout.gaps, *gaps))


def _sites(layout: Layout, backend: Backend, entries: Sequence[Entry]) -> Iterator[Site]:
    op_of = {key: op for op in layout.ops for key in op.keys}
    uses: Counter[str] = Counter()
    # A module that is called again has sites for each call. Those that fill one cache are tied, and share a range.
    caches: dict[str, list[Port]] = {}
    ports: dict[Port, list[Port]] = {}
    for entry in entries:
        cache = caches[entry.name] = caches.get(entry.name, []) if entry.continues else []
        cache.append(entry.port)
        ports[entry.port] = cache
    for entry in entries:
        name, shared = entry.name, ports[entry.port]
        yield Site(
            name=f"{name}({uses[name]})" if uses[name] else name,
            stub="output",
            op=op_of[entry.port.key],
            port=entry.port,
            shape=entry.shape,
            dtype=parse_dtype(backend.kv_cache),
            symmetric=backend.symmetric,
            axis=entry.heads,
            min_scale=backend.min_scale,
            observes=tuple(shared),
            tie=str(shared[0]) if len(shared) > 1 else None,
            cache=Cached(entry.module, entry.letter == "k", entry.per_token),
        )
        uses[name] += 1


def _why_none(gaps: Sequence[Gap]) -> str:
    if gaps:
        return f"kv_cache= does not fit this model's attention. At {gaps[-1].op_name}, {gaps[-1].reason}."
    return (
        "kv_cache= quantizes the keys and values of attention, and this model runs none that can be seen: no "
        "scaled_dot_product_attention, and no softmax between two products. Leave kv_cache out, or load a "
        "transformers model with attn_implementation='sdpa' or 'eager'."
    )
