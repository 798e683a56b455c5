"""The Deploy tab: the float model and the recipe on a real runtime, and the ops that run in float there."""

import math
from collections.abc import Iterator, Sequence

import ipywidgets
from markupsafe import Markup

from qwidget.export.benchmark import benchmark
from qwidget.export.benchmark.result import RUNTIMES, Benchmark
from qwidget.jobs import Progress, map_steps
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.table import RowKey
from qwidget.widgets.panels.headline import cost_of
from qwidget.widgets.panels.parts import counted, line, listing, push_button, stack
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import SENSITIVITY, keys_of_op, ops_of_keys
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.work.agenda import Task, Urgency

_SURPRISE_DB, _AMPLE_DB = 3.0, 50.0
_EXPORTING = "Tracing the model for export, which takes a minute or more for a large one."
_INTRODUCTION = (
    "Measure exports the float model and this recipe to ONNX, and runs both on your evaluation data. It shows whether "
    "the recipe is faster on this machine, whether its error is as predicted, and which ops still run in float."
)


class DeployTab:
    title = "Deploy"
    needs = ()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._found: dict[int, Found[Benchmark]] = {}  # by the key of its setting, the latest last
        self._share = 0.0
        self._task = Task(Urgency.REQUEST, "benchmark", self._measure, label="Benchmarking")
        runtimes = [(label, name) for name, label in RUNTIMES.items()]
        self._runtime = ipywidgets.Dropdown(description="Runtime", options=runtimes, _dom_classes=["qw-runtime"])
        self._start = push_button("Measure", "Export both models and time them", self._request, "qw-primary")
        self._verdict = MarkupView("qw-verdict qw-deploy-verdict")
        self._figures = MarkupView("qw-deploy-figures")
        self._fallbacks = MarkupView("qw-scroll qw-fallbacks", self._select)
        tables = stack(self._figures, self._fallbacks, css_class="qw-deploy")
        self.widget = stack(line(self._runtime, self._start, css_class="qw-filters"), self._verdict, tables)

    @property
    def _shown(self) -> Found[Benchmark] | None:
        """What was measured of this recipe, or else last."""
        return self._found.get(self._session.plan.setting.key) or next(reversed(self._found.values()), None)

    def paint(self) -> None:
        session, found = self._session, self._shown
        is_running = self._task in session.worker.jobs
        self._start.disabled = is_running or not session.editable
        progress = f"Exporting and measuring, {self._share:.0%} done." if self._share else _EXPORTING
        if found is None:
            idle = _INTRODUCTION if session.editable else "Measuring needs the model."
            self._verdict.show(tag("p.qw-blank", progress if is_running else idle))
            return
        is_stale = found.plan.setting.key != session.plan.setting.key
        if is_running:
            self._verdict.show(tag("p", progress))
        elif is_stale:
            words = " The recipe has changed since these were measured. Press Measure again."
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
                    f"SQNR at {name}" if len(result.errors) > 1 else "SQNR",
                    *(f"{number_text(x, 'db')} dB" for x in (each.in_float, each.real, each.predicted)),
                ]
                for name, each in result.errors.items()
                if name in self._session.outputs
            ),
        ]
        notes = (tag("p.qw-note", each) for each in (f"{result.method}.", *result.caveats))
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
    speedup = result.speedup
    if abs(speedup - 1) < 0.05:
        speed = "About as fast as float"
    else:
        speed = f"{speedup:.1f}× as fast as float" if speedup > 1 else f"{1 / speedup:.1f}× as slow as float"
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
    return tag("p", tag("b", f"{speed} in {RUNTIMES[result.runtime]}.{warning}"), f" {kernels}")


def _ms(value: float) -> str:
    return f"{number_text(value)} ms"
