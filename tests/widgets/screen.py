"""Stands in for the browser: reads what a dashboard sends to the page, and sends what a click would."""

import html
import itertools
import json
import re
import threading

import ipywidgets
import numpy as np
import pandas as pd
import torch
from torch import nn

import qwidget
from qwidget.recipes.edit import REPAIR_CHOICES
from qwidget.reports.sweep import Sweep
from qwidget.widgets.controls.private import PrivateView
from qwidget.widgets.controls.table import State

HOSTILE_NAME = "<img src=x onerror=\"alert(1)\"> $a$ & 'b', c"


class Screen:
    def __init__(self, dashboard):
        self.dashboard = dashboard
        self._requests = itertools.count(1)
        self._between_paints = dashboard._session.lock  # or one part would be read new and the next old

    def widgets(self, kind=ipywidgets.Widget):
        found = [self.dashboard]
        for widget in found:
            found += getattr(widget, "children", ())
        return [widget for widget in found if isinstance(widget, kind)]

    def part(self, css_class):
        return next(widget for widget in self.widgets() if css_class in widget._dom_classes)

    def control(self, description):
        return next(widget for widget in self.widgets() if getattr(widget, "description", None) == description)

    def markup(self, css_class):
        with self._between_paints:
            part = self.part(css_class)
            return part.html if isinstance(part, PrivateView) else part.state.html

    def text(self, css_class):
        return " ".join(html.unescape(re.sub("<[^>]*>", "", self.markup(css_class))).split())

    def click(self, css_class, label):
        """Click the first button with this label in a piece of markup."""
        action = re.search(rf'data-action="([^"]*)"[^>]*>(<\w+>)?{re.escape(label)}<', self.markup(css_class))[1]
        self.part(css_class).receive({"action": json.loads(html.unescape(action))})

    def choose(self, choice, value):
        """Set one of the inspector's controls."""
        part = "qw-repair-choices" if choice in REPAIR_CHOICES else "qw-choices"
        actions = re.findall('data-action="([^"]*)"', self.markup(part))
        action = next(each for each in map(json.loads, map(html.unescape, actions)) if choice in each)
        self.part(part).receive({"action": [*action, value], "input": True})

    def options(self, choice):
        """The values of one of the inspector's menus, by their texts."""
        markup = html.unescape(self.markup("qw-repair-choices" if choice in REPAIR_CHOICES else "qw-choices"))
        menu = re.search(f'"{choice}"](.*?)</select>', markup)[1]
        return {
            text: json.loads(value) for value, text in re.findall('value="(.*?)"(?: selected="True")?>(.*?)<', menu)
        }

    def channel_band(self):
        """The outline of the first chart of channel ranges that the inspector shows: a layer's input, or the site."""

        def visible(widget):
            if widget.layout.display != "none":
                yield widget
                for child in getattr(widget, "children", ()):
                    yield from visible(child)

        return next(each for each in visible(self.part("qw-inspector")) if "qw-figure" in each._dom_classes).marks[0]

    def open(self, title):
        (tabs,) = self.widgets(ipywidgets.Tab)
        tabs.selected_index = tabs.titles.index(title)
        self.dashboard.wait()

    def tell_table(self, event, *rows, **more):
        message = {"event": event, "rows": [list(row) for row in rows], "request": next(self._requests), **more}
        self.part("qw-sites").receive(message)

    def flip(self, op, stub, dtype):
        self.tell_table("flip", (op, stub), dtype=dtype)

    def drag(self, site, limit):
        """Select a site, and drag its range to plus and minus the limit."""
        self.dashboard.selected = site
        histogram = self.part("qw-range")
        histogram.receive({"name": histogram.state.site["name"], "range": [-limit, limit]})

    def _buttons(self, op, stub):
        (sets,) = (column["buttons"] for column in self.part("qw-sites").state.columns if column["key"] == "dtype")
        return sets[int(self.table().button_set[op, stub])]

    def buttons(self, op, stub):
        """The labels of the dtype buttons in a row."""
        return [label for _, label, *_ in self._buttons(op, stub)]

    def pressed(self, op, stub):
        return next(label for dtype, label, *_ in self._buttons(op, stub) if dtype == self.table().dtype[op, stub])

    def table(self, css_class="qw-sites"):
        """The rows by (op, site). Each number column has a twin, `<column>_state`."""
        table = self.part(css_class)
        with self._between_paints, table._updating:
            texts, numbers = json.loads(table.state.texts), table.state.numbers
        columns = dict(texts["texts"])
        for key, column in numbers.items():
            columns[key] = np.frombuffer(column["values"])
            columns[f"{key}_state"] = [State(code).name for code in column["states"]]
        return pd.DataFrame(columns, index=pd.MultiIndex.from_tuples(map(tuple, texts["keys"]), names=["op", "site"]))


class Gate:
    """Holds the sweep before each row beyond the first `rows`, until it is opened. Other tasks go on."""

    def __init__(self, rows=0):
        self.asked = []
        self.reached, self._opened = threading.Event(), threading.Event()
        self._measure = measure = Sweep.measure

        def held(sweep, site, variants=None):
            self.asked.append(site.id)
            while len(self.asked) > rows and not self._opened.wait(0.01):
                self.reached.set()
                yield
            yield from measure(sweep, site, variants)

        Sweep.measure = held

    def lift(self):
        """Let rows through, and go on noting them."""
        self._opened.set()

    def open(self):
        Sweep.measure = self._measure
        self._opened.set()


def hostile_analysis():
    """An analysis whose op and output names would be markup if they were not escaped."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(HOSTILE_NAME, nn.Linear(8, 8))
            self.last = nn.Linear(8, 8)

        def forward(self, x):
            hidden = self.get_submodule(HOSTILE_NAME)(x)
            return {HOSTILE_NAME: self.last(hidden), "plain": hidden}

    torch.manual_seed(0)
    return qwidget.analyze(Model(), torch.randn(16, 8))
