"""The Samples tab: what goes into the model, and what comes out of it in float and quantized."""

from collections.abc import Sequence

import ipywidgets
from markupsafe import Markup

from qwidget.reports.samples.gallery import MOST_OUTPUTS, Sample, Shown
from qwidget.reports.samples.pictures import ClassMaps, Maps
from qwidget.reports.samples.views import Classes, Scatter, Signals, Text
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.controls.private import PrivateView
from qwidget.widgets.panels.parts import Changes, Inputs, counted, line, push_button, set_visible, stack
from qwidget.widgets.panels.samples import figures
from qwidget.widgets.panels.samples.drawing import figure, image
from qwidget.widgets.panels.samples.reading import Reading
from qwidget.widgets.panels.samples.site import site_errors
from qwidget.widgets.panels.samples.state import Browsing
from qwidget.widgets.panels.samples.text import plain
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import FILTERS
from qwidget.widgets.text.markup import button, tag
from qwidget.widgets.work.agenda import RECIPE, Task, Urgency

_WITHOUT_MODEL = (
    "A saved analysis holds no samples, since they are your data. To see them, open it with its model and its data: "
)


class SamplesTab:
    title = "Samples"

    def __init__(self, session: Session) -> None:
        self._session, self._browsing = session, Browsing(session)
        events = [RECIPE, "selected", "compared", "metric", *FILTERS]
        self._task = Task(Urgency.SELECTION, "samples", self._browsing.prepare, events, "Running samples", self.title)
        self.needs = (self._task,)
        self._reading = Reading(session, self._browsing, self.title)
        self._inputs, self._changes, self._site_changes = Inputs(), Changes(), Changes()
        self._order = ipywidgets.Dropdown(
            description="Order", options=[("worst first", True), ("as in the data", False)]
        )
        scopes = [("the whole recipe", False), ("the selected site alone", True)]
        self._scope = ipywidgets.Dropdown(description="Quantized", options=scopes, _dom_classes=["qw-sample-scope"])
        self._inputs.watch(self._order, self._reorder)
        self._inputs.watch(self._scope, self._narrow)
        self._count, self._place = MarkupView("qw-sample-count"), MarkupView("qw-sample-place")
        back = push_button("◀ Previous", "The previous sample", lambda: self._step(-1))
        forth = push_button("Next ▶", "The next sample", lambda: self._step(1))
        controls = line(self._order, back, self._count, forth, self._place, self._scope, css_class="qw-sample-bar")
        set_visible(controls, session.editable)
        self._site_markup = Markup()
        self._pair = MarkupView("qw-sample-pair", self._act)
        self._body = PrivateView("qw-sample", self._reading.act, self._repaint)
        self._site = PrivateView("qw-sample-site", self._act)
        self._shown = stack(
            line(self._body, self._reading.detail, css_class="qw-sample-split"), self._reading.continued
        )
        self.widget = stack(controls, self._pair, self._shown, self._site, css_class="qw-stack qw-samples")

    def paint(self) -> None:
        session, browsing = self._session, self._browsing
        if not session.editable:
            self._body.show(tag("p.qw-note", _WITHOUT_MODEL, tag("code", "qwidget.load(path, model, data)"), "."))
            return
        with self._inputs.quietly():
            self._scope.value = browsing.alone is not None
        pair = session.view.pair(session.history)
        self._pair.show(*_pair_line([entry.label for entry in pair]) if pair else ())
        gallery, labels = browsing.gallery, ["A", "B"] if pair else ["quantized"]
        order = browsing.order(gallery)
        rank = browsing.rank(order)
        sample = gallery.samples.get(order[rank]) if order else None
        (self._shown.remove_class if sample else self._shown.add_class)("qw-stale")
        self._count.show(f"{rank + 1:,} of {len(order):,}" if order else "…")
        if sample is None:
            is_coming = self._task in session.worker.jobs
            idle = "No sample has this output." if gallery.is_ranked and not order else "Not measured. Press Re-run."
            self._place.show(tag("span.qw-note", "Running the samples…" if is_coming else idle))
            self._site.show(tag("div.qw-stale", self._site_markup))
            return
        self._place.show(self._whereabouts(sample))
        self._reading.paint(gallery, sample, labels)
        if self._changes.among(sample):
            self._body.show(self._sample(sample, labels))
        self._paint_site(sample, labels)

    def _paint_site(self, sample: Sample, labels: Sequence[str]) -> None:
        site = self._browsing.site
        if site is None:
            self._site_markup = Markup()
            hint = "Select a site to see where its own error lies in this sample. "
            offer = button("qw-link", "Select the worst site", "worst") if self._session.inspected else ""
            self._site.show(tag("p.qw-note", hint, offer))
        elif (found := self._browsing.site_errors(sample.place)) is None:
            self._site.show(tag("div.qw-stale", self._site_markup or tag("p", f"Running up to {site.name}…")))
        else:
            if self._site_changes.among(found) or not self._site_markup:
                self._site_markup = site_errors(site, found, labels)
            self._site.show(self._site_markup)

    def _whereabouts(self, sample: Sample) -> Markup:
        words = f"batch {sample.place.batch}, sample {sample.place.sample}"
        if site := self._browsing.alone:
            words += f", with only {site.name} {site.stub} quantized"
        if (rest := len(self._session.outputs) - MOST_OUTPUTS) > 0:
            words += f"; the Output filter has {counted(rest, 'more output')}"
        return tag("span.qw-note", words, title=words)

    def _sample(self, sample: Sample, labels: Sequence[str]) -> Markup:
        words, given, parts = self._session.view.words, sample.input, list[str]()
        texts = [each.view for each in sample.outputs if isinstance(each.view, Text)]
        if given.tokens and not any(each.tokens.tolist() == given.tokens for each in texts):
            parts.append(tag("p.qw-sample-input", tag("b", "input "), plain(given.tokens, words)))
        if given.picture is not None:
            heading = tag("h4", "input")
            parts.append(tag("section.qw-sample-picture", heading, figure("\xa0", image(given.picture, "The input"))))
        for shown in sorted(sample.outputs, key=lambda each: isinstance(each.view, Text)):  # beside its token's detail
            kind = type(shown.view).__name__.lower()
            body = self._view(shown, labels)
            parts.append(tag("section", self._heading(shown, labels), body, data_view=kind, data_output=shown.output))
        # The last two classes keep MathJax from reading dollar signs as a formula.
        return tag("div.qw-sample-parts.tex2jax_ignore.mathjax_ignore", *parts)

    def _heading(self, shown: Shown, labels: Sequence[str]) -> Markup:
        style = self._session.style
        errors = [style.text(each) for each in shown.errors]
        if len(labels) > 1:
            errors = [f"{error} in {label}" for error, label in zip(errors, labels, strict=True)]
        whole = ", for the whole batch" * shown.is_whole_batch
        name = shown.output
        if name.isdigit():
            name = f"output {name}" if len(self._session.layout.outputs) > 1 else "output"
        return tag("h4", name, tag("span", f" {style.name} {', '.join(errors)}{whole}"))

    def _view(self, shown: Shown, labels: Sequence[str]) -> Markup:
        words = self._session.view.words
        match view := shown.view:
            case Text():
                return self._reading.tokens(shown.output, view, labels)
            case Classes():
                return figures.classes(view, labels, words)
            case Maps():
                return figures.maps(view, labels)
            case ClassMaps():
                return figures.class_maps(view, labels, words)
            case Signals():
                return figures.signals(view, labels)
            case Scatter():
                return figures.scatter(view, labels)
            case _:
                return tag("p.qw-note", view.reason)

    def _step(self, by: int) -> None:
        with self._session.lock:
            self._browsing.step(by)
        self._session.request(self._task)

    def _reorder(self, is_worst_first: bool) -> None:
        with self._session.lock:
            self._browsing.is_worst_first, self._browsing.chosen = is_worst_first, None
        self._session.request(self._task)

    def _narrow(self, is_alone: bool) -> None:
        """With no site selected, the worst one is."""
        with self._session.lock:
            self._browsing.is_alone, site = is_alone, self._browsing.site
        if is_alone and site is None:
            self._act("worst")
        self._session.request(self._task)

    def _act(self, action: str) -> None:
        session = self._session
        if action == "uncompare":
            session.look(compared=())
            return
        with session.lock:
            worst = session.inspected
        if worst is not None:
            session.select([worst.id])

    def _repaint(self) -> None:
        """For a new view, since the pinned token may have moved since the text was written."""
        with self._session.changing():
            self._changes = Changes()


def _pair_line(labels: Sequence[str]) -> list[str]:
    named = (tag("span", tag("b", f"{letter} "), label) for letter, label in zip("AB", labels, strict=True))
    return [*named, button("qw-link", "Show only the current recipe", "uncompare")]
