"""The drawing of the model's graph; `js/src/controls/graph.ts` is its other half."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
import numpy as np
import traitlets

from qwidget.widgets.controls.control import Control
from qwidget.widgets.controls.table import RowKey


class GraphState(ipywidgets.Widget):
    """`js/src/graph/data.ts` describes the contents. The long ones are JSON text, which ipywidgets need not walk."""

    structure = traitlets.Unicode().tag(sync=True)
    recipe = traitlets.Unicode().tag(sync=True)
    filter = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode().tag(sync=True)
    metrics = traitlets.Dict().tag(sync=True)
    numbers = traitlets.Dict().tag(sync=True)
    colouring = traitlets.Unicode().tag(sync=True)
    settled = traitlets.Int(0).tag(sync=True)


class GraphView(Control):
    KIND = "graph"

    def __init__(
        self,
        on_select: Callable[[list[RowKey]], None],
        on_flip: Callable[[list[RowKey], str], None],
        on_colour: Callable[[str], None],
    ) -> None:
        super().__init__(GraphState(), "qw-graph-view")
        self._on_select, self._on_flip, self._on_colour = on_select, on_flip, on_colour

    def show(self, documents: Mapping[str, Any], columns: Mapping[str, tuple[Any, Any]], **traits: object) -> None:
        """`documents` has the JSON traits that have changed, and `columns` the values and states of the results."""
        numbers = {
            name: {"values": np.asarray(values, "<f8").tobytes(), "states": np.asarray(states, np.uint8).tobytes()}
            for name, (values, states) in columns.items()
        }
        texts = {name: json.dumps(document, separators=(",", ":")) for name, document in documents.items()}
        self.update(numbers=numbers, **texts, **traits)

    def receive(self, message: dict[str, Any]) -> None:
        keys = [(op, stub) for op, stub in message.get("keys", ())]
        try:
            if message["event"] == "select":
                self._on_select(keys)
            elif message["event"] == "flip":
                self._on_flip(keys, message["dtype"])
            else:
                self._on_colour(message["colouring"])
        finally:
            self.update(settled=message["request"])
