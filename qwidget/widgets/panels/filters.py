"""The filters and the choice of metric, which act on every tab."""

import ipywidgets

from qwidget.sites.layout import Layout
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import Inputs, choose, line, set_visible
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import View

MOST_SUGGESTIONS = 300


class Filters:
    needs = ()

    def __init__(self, session: Session) -> None:
        self._session, layout = session, session.layout
        self._shown: View | None = None
        self._typed: tuple[str, ...] | None = None
        self._inputs = inputs = Inputs()
        types = sorted({op.op_type for op in layout.ops} | {site.op_type for site in layout.cache_sites})
        self._types = [("all", ()), *((name, (name,)) for name in types)]
        everything = "all" if session.study.objective_outputs == layout.float_outputs else "main"
        self._outputs = [(everything, ()), *((name, (name,)) for name in layout.float_outputs)]
        self._prefix = ipywidgets.Combobox(
            description="Prefix", placeholder="any op", options=_modules(layout), _dom_classes=["qw-prefix"]
        )
        self._type = ipywidgets.Dropdown(description="Type", _dom_classes=["qw-type"])
        self._output = ipywidgets.Dropdown(description="Output", _dom_classes=["qw-output"])
        self._metric = ipywidgets.Dropdown(
            description="Metric", options=list(session.metrics), _dom_classes=["qw-metric"]
        )
        inputs.watch(self._prefix, self._prefix_typed)
        inputs.watch(self._type, lambda types: session.look(types=types))
        inputs.watch(self._output, lambda names: session.look(output_names=names))
        inputs.watch(self._metric, lambda name: session.look(metric=name))
        set_visible(self._output, len(layout.float_outputs) > 1)
        self._hint = MarkupView("qw-hint")
        self.widget = line(self._prefix, self._type, self._output, self._metric, self._hint, css_class="qw-filters")

    def paint(self) -> None:
        """Only a change of view sets a control: the worker's paints must not undo what is being typed or picked."""
        view, shown = self._session.view, self._shown
        self._shown = view
        self._hint.show(self._session.filter_error)
        with self._inputs.quietly():
            if shown is None or (view.prefixes != shown.prefixes and view.prefixes != self._typed):
                self._prefix.value, self._typed = ", ".join(view.prefixes), None
            if shown is None or view.types != shown.types:
                names = (getattr(each, "__name__", each) for each in view.types)
                choose(self._type, self._types, view.types, ", ".join(map(str, names)))
            if shown is None or view.output_names != shown.output_names:
                choose(self._output, self._outputs, view.output_names, ", ".join(view.output_names))
            if view is not shown:
                self._metric.value = view.metric

    def _prefix_typed(self, text: str) -> None:
        layout = self._session.layout
        is_one = any(op.name.startswith(text) for op in layout.ops)  # a name may hold a comma
        self._typed = tuple(filter(None, [text] if is_one else map(str.strip, text.split(","))))
        self._session.look(prefixes=self._typed)


def _modules(layout: Layout) -> list[str]:
    """Module paths with their final dot, since `layers.1` would also match `layers.10`. Outer ones come first."""
    names = (f"{op.module}." if op.is_onnx_node and op.module else op.name for op in layout.ops)
    paths = {name[: place + 1]: None for name in names for place, letter in enumerate(name) if letter == "."}
    return sorted(paths, key=lambda path: path.count("."))[:MOST_SUGGESTIONS]
