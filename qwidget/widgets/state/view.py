"""What the user is looking at: the one set of filters and the one selection that every panel shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qwidget.errors import QwidgetError, unknown
from qwidget.recipes.history import Entry, History
from qwidget.recipes.selection import select_ops, select_outputs, select_sites, several
from qwidget.sites.layout import STUBS, Layout, SiteId
from qwidget.study.study import Study
from qwidget.widgets.controls.table import RowKey
from qwidget.widgets.text.metrics import KL, metrics_for
from qwidget.widgets.text.words import Words

SENSITIVITY = "Sensitivity"
FILTERS = ("prefixes", "types", "output_names")


@dataclass(frozen=True)
class View:
    prefixes: tuple[str, ...] = ()
    types: tuple[str | type, ...] = ()
    output_names: tuple[str, ...] = ()
    metric: str = "SQNR"
    selected: tuple[RowKey, ...] = ()
    tab: str = SENSITIVITY
    ranking: str = "current"  # or "gain"
    batch: int | None = None  # that the per-layer tab looks at
    compared: tuple[Entry, ...] = ()  # ticked in the History tab: at most two, the latest tick last
    words: Words = field(default_factory=Words)  # for the tokens and classes of samples

    def pair(self, history: History) -> tuple[Entry, Entry] | None:
        """The two recipes to compare, the older first. An edit after an undo may have dropped one from the history."""
        ticked = [entry for entry in history.entries if self.compares(entry)]
        return (ticked[0], ticked[1]) if len(ticked) == 2 else None

    def compares(self, entry: Entry) -> bool:
        return any(entry is each for each in self.compared)  # two resets make equal entries


def keys_of_op(layout: Layout, name: str) -> list[RowKey]:
    """The sites of an op. One that has none is selected as itself, with an empty site kind."""
    op = layout.op_named[name]
    return [(site.name, site.stub) for site in layout.sites_of[op]] or [(op.name, "")]


def ops_of_keys(layout: Layout, keys: Sequence[RowKey]) -> list[str]:
    sites = (layout.by_id.get(SiteId(*key)) for key in keys)
    return list(dict.fromkeys(site.op.name if site else key[0] for key, site in zip(keys, sites, strict=True)))


def _prefixes(study: Study, value: Any) -> tuple[str, ...]:
    prefixes = tuple(filter(None, map(str, several(value))))
    select_sites(study.layout, prefixes)
    return prefixes


def _types(study: Study, value: Any) -> tuple[str | type, ...]:
    types = tuple(several(value))
    select_ops(study.layout, types=types)
    return types


def _output_names(study: Study, value: Any) -> tuple[str, ...]:
    return tuple(select_outputs(study.layout, value, default=()))


def _metric(study: Study, value: Any) -> str:
    name, known = str(value).strip().upper(), metrics_for(study.objective.name)
    if name == KL.name and name not in known:
        raise QwidgetError('The dashboard has KL after analyze(..., objective="KL"). Or see sensitivity(metrics="KL").')
    if name not in known:
        raise unknown("dashboard metric", value, known)
    return name


def _selected(study: Study, value: Any) -> tuple[RowKey, ...]:
    layout, items = study.layout, several(value)
    if isinstance(value, tuple) and len(value) == 2 and value[1] in STUBS and value[1] not in layout.op_named:
        items = [value]
    return tuple(dict.fromkeys(key for item in items for key in _keys_named(layout, item)))


def _keys_named(layout: Layout, item: Any) -> list[RowKey]:
    parts = [item, ""] if isinstance(item, str) else several(item)
    if len(parts) != 2 or not all(isinstance(part, str) for part in parts):
        raise QwidgetError(f"Select by an op's name, or by (op_name, fake_stub_type); got {item!r}.")
    name, stub = parts
    if name in layout.op_named:
        keys = keys_of_op(layout, name)
    elif not (keys := [(site.name, site.stub) for site in layout.sites if site.name == name]):
        raise unknown("op", name, layout.op_named)
    if not (found := [key for key in keys if stub in ("", key[1])]):
        raise unknown(f"site of {name}", stub, (key[1] for key in keys if key[1]))
    return found


PARSERS: dict[str, Callable[[Study, Any], Any]] = {
    "prefixes": _prefixes,
    "types": _types,
    "output_names": _output_names,
    "metric": _metric,
    "selected": _selected,
}
"""For each field that users may set: from what they write to the field's value, or a `QwidgetError`."""
