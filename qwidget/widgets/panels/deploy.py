"""The Deploy tab: the export, then float and the recipe on a real runtime, and the ops that run in float there."""

import math
from collections.abc import Iterator, Sequence

import ipywidgets
from markupsafe import Markup

from qwidget.export.benchmark import benchmark
from qwidget.export.benchmark.result import RUNTIMES, Benchmark
from qwidget.jobs import Progress, map_steps
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import RowKey
from qwidget.widgets.panels.configs import Configs
from qwidget.widgets.panels.export import ONNX, Export
from qwidget.widgets.panels.headline import cost_of
from qwidget.widgets.panels.parts import counted, line, listing, push_button, set_visible, stack
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import SENSITIVITY, keys_of_op, ops_of_keys
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.metrics import KL, METRICS
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import Task, Urgency

_SURPRISE_DB, _AMPLE_DB = 3.0, 50.0
_EXPORTING = "Tracing the model for export, which takes a minute or more for a large one."
_BLOCKED = "Measure needs a recipe that can leave as an ONNX file."
_INTRODUCTION = (
    "Measure exports the float model and this recipe to ONNX, and runs both on your evaluation data. It shows whether "
    "the recipe is faster on this machine, whether its error is as predicted, and which ops still run in float."
)


class DeployTab:
    title = "Deploy"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._found: dict[int, Found[Benchmark]] = {}  # by the key of its setting, the latest last
        self._export, self._configs = Export(session, self.title), Configs(session, self.title)
        self.needs = (*self._export.needs, *self._configs.needs)
        self._share = 0.0
        self._task = Task(Urgency.REQUEST, "benchmark", self._measure, label="Benchmarking")
        runtimes = [(label, name) for name, label in RUNTIMES.items()]
        self._runtime = ipywidgets.Dropdown(description="Runtime", options=runtimes, _dom_classes=["qw-runtime"])
        self._start = push_button("Measure", "Export both models and time them", self._request)
        self._verdict = MarkupView("qw-verdict qw-deploy-verdict")
        self._figures = MarkupView("qw-deploy-figures")
        self._fallbacks = MarkupView("qw-scroll qw-fallbacks", self._select)
        tables = stack(self._figures, self._fallbacks, css_class="qw-deploy")
        self._measuring = stack(line(self._runtime, self._start, css_class="qw-filters"), self._verdict, tables)
        self.widget = stack(self._export.widget, self._measuring, self._configs.widget)

    @property
    def _shown(self) -> Found[Benchmark] | None:
        """What was measured of this recipe, or else last."""
        return self._found.get(self._session.plan.setting.key) or next(reversed(self._found.values()), None)

    def paint(self) -> None:
        session, found = self._session, self._shown
        is_running = self._task in session.worker.jobs
        self._export.paint()
        self._configs.paint()
        # What is measured is the plain ONNX file, so it says nothing of another format.
        set_visible(self._measuring, self._export.format is ONNX and session.editable)
        self._start.disabled = is_running or self._export.obstacles != []
        progress = f"Exporting and measuring, {self._share:.0%} done." if self._share else _EXPORTING
        if found is None:
            idle = _BLOCKED if self._export.obstacles else _INTRODUCTION
            self._verdict.show(tag("p", progress if is_running else idle))
            return
        is_stale = found.plan.setting.key != session.plan.setting.key
        if is_running:
            self._verdict.show(tag("p", progress))
        elif is_stale:
            words = f" The recipe has changed since. {_BLOCKED if self._export.obstacles else 'Press Measure again.'}"
            self._verdict.show(tag("p", tag("b", "Out of date."), words))
        else:
            self._verdict.show(_verdict(found.value, session.outputs))
        frame = "div.qw-stale" if is_stale or is_running else "div"
        self._figures.show(tag(frame, self._figures_of(found)))
        self._fallbacks.show(tag(frame, self._fallbacks_of(found.value)))

    def _figures_of(self, found: Found[Benchmark]) -> Markup:
        result = found.value
        weights = number_text(cost_of(found.plan)["weight_bytes"], "bytes")
        rows = [
            ["time for a batch", _ms(result.float_ms), _ms(result.quantized_ms), "–"],
            [
                "file",
                *(number_text(size, "bytes") for size in (result.float_bytes, result.quantized_bytes)),
                join([weights, tag("span.qw-note", " of weights")]),
            ],
            *(
                [
                    f"{style.name} at {name}" if len(result.errors) > 1 else style.name,
                    *map(style.text, (each.in_float, each.real, each.predicted)),
                ]
                for style, errors in ((KL, result.divergences), (METRICS["SQNR"], result.errors))
                for name, each in errors.items()
                if name in self._session.outputs
            ),
        ]
        notes = (tag("p.qw-note", naming_controls(each)) for each in (f"{result.method}.", *result.caveats))
        return join([listing(["measured", "float", "recipe", "predicted"], rows), *notes])

    def _fallbacks_of(self, result: Benchmark) -> Markup:
        session = self._session
        shown = [each for each in result.fallbacks if each.op_name in session.ops]
        selection = session.selection
        selected = ops_of_keys(session.layout, selection)
        rows = [
            [
                button("qw-link", each.op_name, each.op_name, each.obstacle, title="Select the cause"),
                each.kernel or "–",
                number_text(each.share, "percent"),
                each.reason,
            ]
            for each in shown
        ]
        blocked = [row for row, each in enumerate(shown) if each.obstacle in selection]
        current = next(iter(blocked or (row for row, each in enumerate(shown) if each.op_name in selected)), None)
        hidden = len(result.fallbacks) - len(shown)
        return join(
            [
                listing(["runs in float", "kernel", "of the work", "why"], rows, current) if rows else "",
                tag("p.qw-note", f"The filters hide {counted(hidden, 'op')} in float.") if hidden else "",
            ]
        )

    def _request(self) -> None:
        self._share, self._session.failure = 0.0, None
        self._session.request(self._task)

    def _measure(self, session: Session) -> Iterator[object]:
        plan = session.plan
        result = yield from map_steps(benchmark(session.study, plan, self._runtime.value), self._note)
        others = {key: found for key, found in self._found.items() if key != plan.setting.key}
        self._found = others | {plan.setting.key: Found(plan, result)}

    def _note(self, step: Progress) -> None:
        self._share = step.done / step.total

    def _select(self, name: str, obstacle: RowKey | None) -> None:
        session = self._session
        keys = [obstacle] if obstacle else keys_of_op(session.layout, name)
        session.reveal(keys, tab=SENSITIVITY if session.sites_of(keys) else session.view.tab)


def _verdict(result: Benchmark, outputs: Sequence[str]) -> Markup:
    if math.isnan(result.integer_share):
        kernels = "The model has no conv, linear layer or matmul."
    elif result.fallbacks:
        share = number_text(result.integer_share, "percent")
        kernels = f"Integer kernels do {share} of the multiplying; {counted(len(result.fallbacks), 'op')} in float."
    else:
        kernels = "Integer kernels do all of the multiplying."
    shown = [each for name, each in result.errors.items() if name in outputs and each.real < _AMPLE_DB]
    loss = max((each.predicted - each.real for each in shown), default=0)
    warning = f" Its SQNR there is {number_text(loss, 'db')} dB below the prediction." if loss > _SURPRISE_DB else ""
    speed, spread = speed_text(result.speedup, result.speedup_low, result.speedup_high)
    return tag(
        "p", tag("b", f"{speed} in {RUNTIMES[result.runtime]}"), f" ({spread}).", tag("b", warning), f" {kernels}"
    )


def speed_text(speedup: float, low: float, high: float) -> tuple[str, str]:
    """The speed in words, and its spread. It is called faster or slower only if all of that spread is."""
    if abs(speedup - 1) < 0.05 or low <= 1 <= high:
        return "About as fast as float", f"{low:.2f} to {high:.2f}× its speed in half of the rounds"
    if speedup > 1:
        return f"{speedup:.2f}× as fast as float", f"{low:.2f} to {high:.2f} in half of the rounds"
    return f"{1 / speedup:.2f}× as slow as float", f"{1 / high:.2f} to {1 / low:.2f} in half of the rounds"


def _ms(value: float) -> str:
    return f"{number_text(value)} ms"
