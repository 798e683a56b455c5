"""The Deploy tab's way to another quantizer: whether it can be told this recipe, and the call that does so."""

from collections.abc import Iterator

from markupsafe import Markup

from qwidget.errors import QwidgetError
from qwidget.export.configs import config_for
from qwidget.export.layers import is_onnx_model
from qwidget.sites.layout import Origin
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.export import CHECKPOINT, formats_for
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency

_CALLS = {
    "onnxruntime": ("ONNX Runtime", 'keywords = analysis.config_for("onnxruntime")  # for quantize_static or _dynamic'),
    "torchao": ("torchao", 'quantize_(model, analysis.config_for("torchao"), filter_fn=None)'),
    "llmcompressor": ("llm-compressor", 'modifier = GPTQModifier(**analysis.config_for("llmcompressor"))'),
}


class Configs:
    """A tool is tried only once it is picked, since that imports it."""

    def __init__(self, session: Session, tab: str) -> None:
        self._session, self._tools = session, _tools_for(session)
        self._picked: str | None = None
        self._refusals: dict[str, Found[str]] = {}
        self._task = Task(Urgency.REQUEST, "config", self._check, [RECIPE], "Checking", tab)
        self.needs = (self._task,)
        self.widget = MarkupView("qw-line qw-configs", self._pick)

    def paint(self) -> None:
        if self._tools:
            buttons = (
                button("qw-button", _CALLS[tool][0], tool, aria_current="true" if tool == self._picked else None)
                for tool in self._tools
            )
            self.widget.show(tag("span.qw-note", "Or hand the recipe to another quantizer:"), *buttons, self._answer())

    def _answer(self) -> Markup:
        if self._picked is None:
            return Markup()
        found, (_, call) = self._refusals.get(self._picked), _CALLS[self._picked]
        if found is None or found.plan is not self._session.plan:
            words = tag("p.qw-note", "Checking…" if self._task in self._session.worker.jobs else "Not checked.")
        elif found.value:
            words = tag("p", naming_controls(found.value))
        else:
            words = join([tag("p", tag("code", call)), tag("button.qw-button", "Copy", type="button", data_copy=call)])
        return tag("div.qw-verdict.qw-export", words, role="status")

    def _pick(self, tool: str) -> None:
        self._picked = tool
        self._session.request(self._task)

    def _check(self, session: Session) -> Iterator[object]:
        plan, tool, refusal = session.plan, self._picked, ""
        if tool is not None:
            yield from session.study.fit_transforms(plan)
            try:
                config_for(session.study, plan, tool)
            except QwidgetError as error:
                refusal = str(error)
            self._refusals[tool] = Found(plan, refusal)


def _tools_for(session: Session) -> list[str]:
    """Those that take this kind of model."""
    sites = [site for site in session.layout.sites if site.dtype.scaled and site.origin is not Origin.PREPARED]
    if not (session.editable and sites):
        return []
    if is_onnx_model(session.plan):
        return ["onnxruntime"]
    if any(site.stub == "output" and not site.cache for site in sites):  # no tool for torch quantizes those
        return []
    return ["torchao", *["llmcompressor"] * (CHECKPOINT in formats_for(session.study, session.plan))]
