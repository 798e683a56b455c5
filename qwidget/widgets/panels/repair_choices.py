"""The inspector's three repairs of a layer. A choice becomes an edit once the worker has fitted it."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

from markupsafe import Markup

from qwidget.recipes.edit import REPAIR_CHOICES, Edit, describe_edits
from qwidget.recipes.plan import Plan
from qwidget.recipes.unsetting import without_repair
from qwidget.sites.layout import Site
from qwidget.widgets.charts.channels import ChannelChart
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.parts import Changes, TitledChart, set_visible, stack
from qwidget.widgets.state.results import Choice
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import dropdown, tag
from qwidget.widgets.work.agenda import Task, Urgency

_LABELS = {"rescale": "Rescale", "rounding": "Rounding", "correct_bias": "Correct bias"}
# The first option of each leaves the choice open, so that Repair may make it. The last one forbids it.
_OPTIONS: dict[str, dict[str, Any]] = {
    "rescale": {"no": None, "0.25": 0.25, "0.5": 0.5, "0.8": 0.8, "1": 1.0, "rms": "rms", "never": False},
    "rounding": {"nearest": None, "GPTQ": "gptq", "GPTQ + clip": "gptq+clip", "never GPTQ": "nearest"},
    "correct_bias": {"no": None, "yes": True, "never": False},
}
_HELP = {
    "rescale": "Move the spread of the input's channels into the weight; 1 moves all of it, and rms suits GPTQ",
    "rounding": "GPTQ lets the later inputs make up for each rounding error. Clip also fits each group's range",
    "correct_bias": "Take the mean error of the rounding off the bias",
}


def missing_calibration(session: Session) -> str:
    """Why nothing can be fitted, if that is so."""
    if not session.editable:
        return "The analysis was opened without its model."
    refusal = session.study.calibration_batches.refusal
    return f"Repairs need the calibration data, and {refusal}. Pass calibration= to qwidget.load." if refusal else ""


def find_obstacles(session: Session, site: Site) -> None:
    """It walks the graph, so it is the worker's job. It never runs the model, which might have to wait for a cell."""
    fitter, known = session.study.fitter, session.results.obstacles
    if fitter is not None and _is_layer(site) and site not in known:
        known[site] = {choice: fitter.obstacle(site, choice) for choice in REPAIR_CHOICES}


def _fit(session: Session) -> Iterator[object]:
    study, chosen = session.study, session.results.unfitted
    while chosen:
        choice = chosen[0]
        if choice.value is None:
            change = partial(without_repair, site=choice.site, choice=choice.name)
            label = f"{choice.site.name} weight: no {_LABELS[choice.name].lower()} set"
        else:
            edit = Edit(*choice.site.id, **{choice.name: choice.value})
            change, label = partial(Plan.with_edits, edits=[edit]), describe_edits([edit])
            if edit.repairs:
                yield from study.fit(change(session.plan))
        yield from study.fit_transforms(change(session.plan))
        yield None  # a Stop that came during the last step ends it here
        session.revise(change, label)
        with session.lock:
            chosen[:] = [each for each in chosen if each is not choice]


FIT = Task(Urgency.REQUEST, "fit", _fit, label="Fitting")


class RepairChoices:
    """Every message names its site, since another may have become the worst while it was on its way."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._controls = MarkupView("qw-line qw-choices qw-repair-choices", self._chosen)
        self._chart, self._changes = ChannelChart(), Changes()
        self._inputs = TitledChart(self._chart.figure)
        self.widget = stack(self._controls, self._inputs.widget)

    def paint(self, site: Site) -> None:
        set_visible(self.widget, _is_layer(site))
        if _is_layer(site):
            self._paint_controls(site)
            self._paint_inputs(site)

    def _paint_inputs(self, site: Site) -> None:
        """What Rescale evens out, next to its control. A weight's own chart has the output channels."""
        session, plan = self._session, self._session.plan
        obstacles, read = session.results.obstacles.get(site), site.op.products[0].left
        can_rescale = site in plan.rescaled or (obstacles is not None and not obstacles["rescale"])
        if not self._changes.among(site, plan, can_rescale):
            return
        source = session.layout.by_id[read] if read and can_rescale else None
        channels = plan.statistics(source).channel_range if source else None
        set_visible(self._inputs.widget, channels is not None)
        if channels is not None:
            self._inputs.name("Input channels, as calibrated")
            self._chart.show(*channels, None)

    def _paint_controls(self, site: Site) -> None:
        edit = self._session.plan.edits.get(site) or Edit(*site.id)
        unfitted = {each.name: each.value for each in self._unfitted if each.site is site}
        edit = dataclasses.replace(edit, **unfitted)
        self._controls.show(
            *(self._menu(site, choice, edit) for choice in REPAIR_CHOICES),
            tag("span.qw-note", "Fitting…", role="status") if unfitted else Markup(),
        )

    def _menu(self, site: Site, choice: str, edit: Edit) -> Markup:
        options, value, obstacle = _OPTIONS[choice], getattr(edit, choice), self._obstacle(site, choice, edit)
        current = next((text for text, each in options.items() if each == value), str(value))
        if choice == "rounding" and value is None and self._session.plan.is_given(site):
            current = "given"
        help = obstacle or f"{_HELP[choice]}. Repair may turn it on, unless you pick never"
        return dropdown(_LABELS[choice], options, current, site.id, choice, help=help, disabled=bool(obstacle))

    @property
    def _unfitted(self) -> list[Choice]:
        """A Stop or a failure drops the task, and with it the choices that it had not got to."""
        return self._session.results.unfitted if FIT in self._session.worker.jobs else []

    def _obstacle(self, site: Site, choice: str, edit: Edit) -> str:
        session = self._session
        if session.editable and choice in edit.changes:  # taking it back needs nothing
            return ""
        if found := session.results.obstacles.get(site, {}).get(choice):
            return f"Not for this layer: {found}."
        return missing_calibration(session)

    def _chosen(self, key: tuple[str, str], choice: str, value: Any) -> None:
        session = self._session
        session.select([key])  # or it would leave the inspector as it stops being the worst
        with session.editing():
            with session.lock:
                session.results.unfitted[:] = [*self._unfitted, Choice(session.sites_of([key])[0], choice, value)]
            session.request(FIT)


def _is_layer(site: Site) -> bool:
    """Whether it is the weight of a layer that multiplies by it."""
    return site.is_weight and bool(site.op.products)
