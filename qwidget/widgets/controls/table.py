"""The sortable, virtualised table; `js/src/controls/table.ts` is its other half."""

import json
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import ipywidgets
import numpy as np
import traitlets
from numpy.typing import ArrayLike

from qwidget.widgets.controls.control import Control

RowKey = tuple[str, str]
"""An op's name and its site's kind; the kind is empty in a row that stands for the whole op."""


class State(IntEnum):
    """What is known about a number. The codes are shared with `js/src/table/data.ts`."""

    MEASURED = 0
    ESTIMATE = 1
    STALE = 2
    FAILED = 3  # measured, and the quantized model gave nothing to compare
    EMPTY = 4
    UNDEFINED = 5  # the float model's own output is NaN or infinite, so nothing can be measured there


class TableState(ipywidgets.Widget):
    """Columns are described by the dicts that `Column` in `js/src/table/data.ts` defines."""

    label = traitlets.Unicode().tag(sync=True)
    empty_text = traitlets.Unicode().tag(sync=True)
    editable = traitlets.Bool(False).tag(sync=True)
    grouped = traitlets.Bool(False).tag(sync=True)
    columns: "traitlets.List[dict[str, Any]]" = traitlets.List().tag(sync=True)
    sort = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    texts = traitlets.Bytes(b'{"keys": [], "texts": {}}').tag(sync=True)
    numbers = traitlets.Dict().tag(sync=True)
    selected: "traitlets.List[RowKey]" = traitlets.List().tag(sync=True)
    settled = traitlets.Int(0).tag(sync=True)


class Table(Control):
    KIND = "table"

    def __init__(
        self,
        label: str,
        css_class: str,
        on_select: Callable[[list[RowKey]], None],
        on_flip: Callable[[list[RowKey], str], None] = lambda rows, dtype: None,
        on_scroll: Callable[[list[RowKey]], None] = lambda rows: None,
    ) -> None:
        super().__init__(TableState(label=label), css_class)
        self._on_select, self._on_flip, self._on_scroll = on_select, on_flip, on_scroll

    def show(
        self,
        keys: Sequence[RowKey],
        texts: Mapping[str, Sequence[str]],
        values: Mapping[str, ArrayLike],
        states: Mapping[str, ArrayLike],
        **traits: object,
    ) -> None:
        """Replace the rows. Numbers travel as binary, which is small and keeps NaN and infinity."""
        numbers = {
            key: {
                "values": np.asarray(column, "<f8").tobytes(),
                "states": np.full(len(keys), states.get(key, State.MEASURED), np.uint8).tobytes(),
            }
            for key, column in values.items()
        }
        encoded = json.dumps({"keys": keys, "texts": texts}, separators=(",", ":")).encode()
        self.update(texts=encoded, numbers=numbers, **traits)

    def receive(self, message: dict[str, Any]) -> None:
        rows = [(op, stub) for op, stub in message["rows"]]
        if message["event"] == "scroll":
            self._on_scroll(rows)
            return
        try:
            if message["event"] == "select":
                self._on_select(rows)
            else:
                self._on_flip(rows, message["dtype"])
        finally:
            self.update(settled=message["request"])
