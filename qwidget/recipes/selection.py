"""From the names that users write to ops, sites and outputs."""

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from qwidget.errors import QwidgetError, unknown
from qwidget.ops import kinds
from qwidget.recipes.edit import REPAIR_CHOICES, Edit, parse_stub
from qwidget.sites.layout import KV_CACHE, Layout, Op, Site, SiteId

_FOR_WEIGHTS = ("per_channel", "min_scale", "group_size", *REPAIR_CHOICES)


def several(value: Any) -> list[Any]:
    """A filter takes nothing, one value or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | type) else [value]


def select_ops(layout: Layout, prefixes: Any = None, types: Any = None) -> list[Op]:
    """Values within a filter add up, and the filters narrow each other."""
    named = _with_prefixes(layout.ops, _prefixes(layout, prefixes))
    typed = _of_types(layout, types)
    return [op for op in named if op in typed]


def select_sites(layout: Layout, prefixes: Any = None, types: Any = None) -> list[Site]:
    others = [each for each in several(types) if each != KV_CACHE or not layout.cache_sites]
    wants_caches = len(others) < len(several(types))
    typed = _of_types(layout, others) if others or not wants_caches else set()
    return [
        each
        for each in _with_prefixes([*layout.ops, *layout.sites], _prefixes(layout, prefixes))
        if isinstance(each, Site) and (each.op in typed or (wants_caches and each.cache))
    ]


def select_outputs(layout: Layout, names: Any, default: Sequence[str]) -> list[str]:
    wanted = [str(name) for name in several(names)]
    for name in wanted:
        if name not in layout.float_outputs:
            raise unknown("float output", name, layout.float_outputs)
    return [name for name in layout.float_outputs if name in (wanted or default)]


def _prefixes(layout: Layout, prefixes: Any) -> tuple[str, ...]:
    """A fused member's name stands for its group's, unless it is a prefix of something itself."""
    return tuple(
        layout.op_named[prefix].name
        if prefix in layout.op_named and not any(op.name.startswith(prefix) for op in layout.ops)
        else prefix
        for prefix in map(str, several(prefixes))
    )


def has_prefix(each: Op | Site, prefix: str | tuple[str, ...]) -> bool:
    """The name of an ONNX node does not start with its module, so there either may have the prefix."""
    op = each.op if isinstance(each, Site) else each
    return each.name.startswith(prefix) or (op.is_onnx_node and f"{op.module}.".startswith(prefix))


def _with_prefixes(among: Sequence[Any], wanted: tuple[str, ...]) -> list[Any]:
    for prefix in wanted:
        if not any(has_prefix(each, prefix) for each in among):
            if "*" in prefix:
                raise QwidgetError(f"{prefix!r} is no op's prefix. Only configure and set_dtype take a glob.")
            raise unknown("prefix", prefix, (each.name for each in among))
    return [each for each in among if not wanted or has_prefix(each, wanted)]


def _of_types(layout: Layout, types: Any) -> set[Op]:
    if not several(types):
        return set(layout.ops)
    labels = {
        op: {op.op_type, *op.fused_types, *op.classes, *(cls.rpartition(".")[2] for cls in op.classes)}
        for op in layout.ops
    }
    for site in layout.cache_sites:
        labels[site.op].add(KV_CACHE)
    found: set[Op] = set()
    for wanted in several(types):
        text = f"{wanted.__module__}.{wanted.__name__}" if isinstance(wanted, type) else str(wanted)
        if inspect.isroutine(wanted):
            text = kinds.name_of(wanted)[0]
        matches = {op for op, known in labels.items() if text.lower() in map(str.lower, known)}
        if not matches:
            options = sorted({label for known in labels.values() for label in known if "." not in label})
            raise unknown("type", getattr(wanted, "__name__", wanted), options)
        found |= matches
    return found


def make_edits(
    layout: Layout,
    ops: Any,
    stub: str | None,
    changes: dict[str, Any],
    rare: Container[str | None] = (),
    obstacle: Callable[[Site, str], str | None] = lambda *_: None,
) -> list[Edit]:
    """Edits that make `changes` at a name, a glob or a list of them.

    A glob passes over the `rare` experts and the layers with an `obstacle` to a repair, if another layer can take it.
    """
    stub = None if stub is None else parse_stub(stub)
    edits = []
    for pattern in several(ops):
        groups, is_glob = _named_sites(layout, pattern)
        if stub is not None and (site := layout.by_id.get(SiteId(pattern, stub))):
            groups = [[site]]  # a name and a stub are one row of a table, even if the op has more such sites
        has_weights = any(site.is_weight for sites in groups for site in sites)
        meant = {
            site: chosen
            for sites in groups
            for site in sites
            if (
                chosen := {
                    name: value for name, value in changes.items() if _is_meant(site, sites, stub, name, has_weights)
                }
            )
        }
        if not meant:
            raise _nothing_to_edit(layout, pattern, stub, groups, is_glob, changes)
        if is_glob and not all(_is_table(layout, site) for site in meant if site.is_weight):
            meant |= {site: _less_repairs(chosen) for site, chosen in meant.items() if _is_table(layout, site)}
        if is_glob and not all(site.op.expert in rare for site in meant):
            meant |= {site: _less_repairs(chosen) for site, chosen in meant.items() if site.op.expert in rare}
        for choice in Edit("", "weight", **changes).repairs if is_glob else ():
            blocked = {site: bool(obstacle(site, choice)) for site, chosen in meant.items() if choice in chosen}
            for site in () if all(blocked.values()) else filter(blocked.get, blocked):
                del meant[site][choice]
        edits += [Edit(*site.id, **chosen) for site, chosen in meant.items() if chosen]
    return edits


def _is_table(layout: Layout, site: Site) -> bool:
    """An embedding, or a head that is tied to one. No repair fits it, so a glob for the layers passes it over."""
    return site.is_weight and any(twin.op.op_type in kinds.LOOKUPS for twin in layout.tied[site])


def _less_repairs(changes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if name not in REPAIR_CHOICES}


def _named_sites(layout: Layout, pattern: object) -> tuple[list[list[Site]], bool]:
    """The sites of each op that `pattern` names, and whether it is a glob."""
    if not isinstance(pattern, str):
        raise QwidgetError(f"Name an op by its text, as sites() lists it; got {pattern!r}.")
    if pattern in layout.op_named:
        return [layout.sites_of[layout.op_named[pattern]]], False
    if sites := [site for site in layout.sites if site.name == pattern]:
        return [sites], False
    groups = []
    for op, sites in layout.sites_of.items():
        if any(fnmatchcase(name, pattern) for name in (op.name, *op.fused)) or (
            sites := [site for site in sites if fnmatchcase(site.name, pattern)]
        ):
            groups.append(sites)
    if not groups:
        raise unknown("op", pattern, [*(site.name for site in layout.sites), *layout.op_named])
    return groups, True


def _is_meant(site: Site, siblings: list[Site], stub: str | None, change: str, has_weights: bool) -> bool:
    """`has_weights` tells whether the name or glob reaches any, for which a choice such as groups is then meant."""
    if change == "given":
        return site.is_given and stub in (None, site.stub)
    if stub is not None or change == "dtype":
        return stub in (None, site.stub)
    present = {sibling.stub for sibling in siblings}
    if change in _FOR_WEIGHTS:
        return site.is_weight or bool(site.cache and not has_weights)
    if change == "dynamic":
        return not site.is_weight
    return site.stub == next(each for each in ("output", "input", "weight") if each in present)


def _nothing_to_edit(
    layout: Layout, pattern: str, stub: str | None, groups: list[list[Site]], is_glob: bool, changes: Container[str]
) -> QwidgetError:
    if "given" in changes:
        return QwidgetError(f"given is for the sites that another tool quantized, and {pattern!r} has none.")
    if present := sorted({site.stub for sites in groups for site in sites}):
        if stub is None and "dynamic" in changes:
            return QwidgetError(
                f"dynamic is for activations, and {pattern!r} has only a weight site under this backend."
            )
        if stub is None and (name := next((each for each in ("group_size", *REPAIR_CHOICES) if each in changes), None)):
            return QwidgetError(f"{name} is for weights, and {pattern!r} has no weight site.")
        return QwidgetError(
            f"{pattern!r} has no {stub or 'weight'} site. Pass one of its own as stub: {', '.join(present)}."
        )
    if is_glob:
        return QwidgetError(f"None of the ops that match {pattern!r} has a site. See sites() for those that do.")
    op = layout.op_named[pattern]
    if op.result is None:
        return QwidgetError(
            f"{pattern} makes integers, booleans, complex or sparse tensors, which are never quantized."
        )
    if op.moves and op.grid is not None:
        return QwidgetError(
            f"{pattern} only moves values, so it has no site: it keeps the grid of {op.grid.name}. "
            f"Edit {op.grid.name!r} with stub={op.grid.stub!r}."
        )
    return QwidgetError(f"{pattern} has no site under this backend, so it stays float. See sites() and coverage().")
