"""The Deploy tab's export: the kind of file, what keeps the recipe from leaving as that, and the button."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ipywidgets
from markupsafe import Markup

from qwidget.errors import QwidgetError, collecting_warnings
from qwidget.export import onnx, pretrained
from qwidget.export.pretrained.refusals import is_transformers_model
from qwidget.files import parse_path
from qwidget.jobs import Job, Progress, map_steps, stepwise
from qwidget.recipes.plan import Plan
from qwidget.study.study import Study
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import line, push_button, stack
from qwidget.widgets.state.results import Found
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.controls import naming_controls
from qwidget.widgets.text.markup import button, tag
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency


class Format(NamedTuple):
    name: str
    noun: str
    suffix: str
    obstacles: Callable[[Study, Plan], list[str]]
    write: Callable[[Study, Plan, Path], Job[None]]


ONNX = Format("ONNX", "an ONNX file", ".onnx", onnx.obstacles, onnx.export)
PORTABLE = Format(
    "ONNX for an NPU",
    "an ONNX file for NPU compilers",
    ".onnx",
    onnx.obstacles,
    partial(onnx.export, portable=True),
)
CHECKPOINT = Format("checkpoint", "a compressed-tensors checkpoint", "", pretrained.obstacles, pretrained.export)


def formats_for(study: Study, plan: Plan) -> list[Format]:
    """The one that the backend's target loads comes first."""
    if study.live is None or not is_transformers_model(study.live.float_model.root):
        return [ONNX, PORTABLE]
    return [CHECKPOINT, ONNX, PORTABLE] if plan.backend.float_head else [ONNX, PORTABLE, CHECKPOINT]


@dataclass
class _Export:
    plan: Plan
    format: Format
    path: Path
    may_replace: bool = False
    share: float = 0.0
    is_written: bool = False
    caveats: list[str] = field(default_factory=list)


class Export:
    def __init__(self, session: Session, tab: str) -> None:
        self._session = session
        self._obstacles: dict[Format, Found[list[str]]] = {}
        self._asked: _Export | None = None  # it waits for leave to replace what is there
        self._last: _Export | None = None
        self._checking = Task(Urgency.SELECTION, "obstacles", self._check, [RECIPE], "Checking", tab)
        self._writing = Task(Urgency.REQUEST, "export", self._write, label="Exporting")
        self.needs = (self._checking,)
        self._formats = {each.name: each for each in formats_for(session.study, session.plan)}
        self._format = ipywidgets.Dropdown(
            description="Format", options=list(self._formats), _dom_classes=["qw-format"]
        )
        name = _suggested_name(session.study, session.plan)
        self._path = ipywidgets.Text(name + self.format.suffix, description="Save as", _dom_classes=["qw-path"])
        self._start = push_button("Export", "Check the recipe in that format, and write it", self._ask, "qw-primary")
        self._format.observe(self._format_chosen, "value")
        self._path.observe(lambda _: self._act("cancel"), "value")
        self._state = MarkupView("qw-verdict qw-export", self._act)
        self.widget = stack(line(self._format, self._path, self._start, css_class="qw-filters"), self._state)

    @property
    def format(self) -> Format:
        return self._formats[self._format.value]

    @property
    def obstacles(self) -> list[str] | None:
        """What keeps the current recipe from the chosen format; None until that is known."""
        found = self._obstacles.get(self.format)
        return found.value if found and found.plan is self._session.plan else None

    @property
    def _is_running(self) -> bool:
        return self._writing in self._session.worker.jobs

    def paint(self) -> None:
        session = self._session
        self._start.disabled = self._is_running or self.obstacles != []
        if self._asked and self._asked.plan is not session.plan:
            self._asked = None
        self._state.show(*self._words())

    def _words(self) -> list[Markup]:
        session, last, obstacles, noun = self._session, self._last, self.obstacles, self.format.noun
        if not session.editable:
            return [tag("p", "Exporting needs the model.")]
        if last and self._is_running:
            progress = f", {last.share:.0%} done." if last.share else ". A large model takes a minute or more."
            return [tag("p", "Checking and writing ", _named(last.path), progress)]
        if self._asked:
            question = tag("p", _named(self._asked.path), tag("b", " exists already."), role="alert")
            return [question, button("qw-button", "Replace it", "replace"), button("qw-button", "Cancel", "cancel")]
        if obstacles:
            reasons = tag("ul.qw-edits", *(tag("li", naming_controls(each)) for each in obstacles))
            return [tag("div", tag("b.qw-warning", f"This recipe cannot leave as {noun}."), reasons)]
        if last and last.is_written and last.format is self.format:
            caveats = tag("ul.qw-edits", *(tag("li", f"Note: {naming_controls(each)}") for each in last.caveats))
            since = " The recipe has changed since." * (last.plan.edits != session.plan.edits)
            return [tag("div", tag("b", "Wrote "), _named(last.path), f".{since}", caveats if last.caveats else "")]
        if obstacles is None:
            return [tag("p.qw-note", f"Checking whether this recipe can leave as {noun}…")]
        what = "this recipe"
        if theirs := session.study.description.provenance:
            what = f"a copy of {theirs.name}" + ", with your edits," * bool(session.plan.edits)
        return [tag("p", f"Export writes {what} as {noun}, after checking it against the simulation.")]

    def _check(self, session: Session) -> Iterator[object]:
        plan, chosen = session.plan, self.format
        if session.editable:
            yield from session.study.fit_transforms(plan)
            self._obstacles[chosen] = Found(plan, chosen.obstacles(session.study, plan))

    def _format_chosen(self, change: dict[str, str]) -> None:
        self._asked = None
        self._path.value = self._path.value.removesuffix(self._formats[change["old"]].suffix) + self.format.suffix
        self._session.request(self._checking)

    def _ask(self) -> None:
        session = self._session
        with session.editing("Nothing was exported"):
            if not self._path.value.strip():
                raise QwidgetError("Type a name beside “Save as”.")
            export = _Export(session.plan, self.format, parse_path(self._path.value.strip()).absolute())
            if _is_taken(export.path):
                self._asked = export
            else:
                self._begin(export)

    def _act(self, action: str) -> None:
        asked, self._asked = self._asked, None
        if asked and action == "replace":
            asked.may_replace = True
            self._begin(asked)
        elif asked:
            self._session.paint()

    def _begin(self, export: _Export) -> None:
        if not self._is_running:
            self._last, self._session.failure = export, None
            self._session.request(self._writing)

    def _write(self, session: Session) -> Iterator[object]:
        export = self._last
        assert export is not None

        def note(step: Progress) -> None:
            export.share = max(export.share, step.done / step.total)

        @contextmanager
        def guarded() -> Iterator[None]:
            """An export is long, and the name may be taken meanwhile. The file is written in the last step."""
            if _is_taken(export.path) and not export.may_replace:
                raise QwidgetError(f"{export.path} has appeared meanwhile, and was left alone. Press Export again.")
            with collecting_warnings(export.caveats):
                yield

        yield from map_steps(stepwise(export.format.write(session.study, export.plan, export.path), guarded), note)
        export.is_written = True


def _suggested_name(study: Study, plan: Plan) -> str:
    name = f"{study.description.model}-{plan.backend.name}"
    if theirs := study.description.provenance:
        name = f"{theirs.name.removeprefix('the ').removesuffix('.onnx')}-edited"
    return re.sub(r"[^\w-]+", "-", name).strip("-")


def _is_taken(path: Path) -> bool:
    """A folder counts only once it holds something. An export's own hidden scratch folder is nothing."""
    if path.is_dir():
        return any(not (each.name.startswith(".") and each.suffix == ".tmp") for each in path.iterdir())
    return os.path.lexists(path)


def _named(path: Path) -> Markup:
    return tag("code", str(path))
