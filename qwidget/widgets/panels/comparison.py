"""Two entries of the history side by side: their errors, their costs, and the sites that differ."""

from collections.abc import Iterator

from markupsafe import Markup

from qwidget.numerics.metrics import TASK, TOP1
from qwidget.recipes.edit import REPAIR_CHOICES
from qwidget.recipes.plan import Plan
from qwidget.reports.error import scores_classes
from qwidget.reports.verdict import verdict
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.layout import Site
from qwidget.widgets.controls.markup import MarkupView
from qwidget.widgets.panels.headline import MOST_OUTPUTS, compute_text, cost_of, error_change, worst_outputs
from qwidget.widgets.panels.parts import counted, listing
from qwidget.widgets.state.session import Session
from qwidget.widgets.state.view import SENSITIVITY
from qwidget.widgets.text.markup import button, join, tag
from qwidget.widgets.text.numbers import Format, number_text

MOST_SITES = 50
_REPAIR_NAMES = dict(zip(REPAIR_CHOICES, ("rescale", "gptq", "bias"), strict=True))
_Column = list[str]  # its heading, A, B and the change


def differing_sites(session: Session, one: Plan, other: Plan) -> list[Site]:
    """In execution order. A rescaling also changes sites that have no edit of their own."""
    changed = set(one.changed_sites(other))
    return [site for site in session.layout.sites if site in changed or one.rescales(site) != other.rescales(site)]


def measure_differences(session: Session) -> Iterator[object]:
    """Each listed site's own error under both recipes."""
    if pair := session.view.pair(session.history):
        plans = [entry.plan for entry in pair]
        for site in _listed(session, differing_sites(session, *plans)):
            settings = [plan.alone([site]) for plan in plans]
            yield from session.study.measure_alone(settings, [session.style.metric])
            for plan, setting in zip(plans, settings, strict=True):
                session.results.alone.setdefault(plan, {})[site] = setting.key
            yield None


def _listed(session: Session, sites: list[Site]) -> list[Site]:
    return [site for site in sites if session.is_shown(site.id)][:MOST_SITES]


class Comparison:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.widget = MarkupView("qw-comparison", lambda key: session.reveal([key], tab=SENSITIVITY))

    def paint(self) -> None:
        session = self._session
        if not (pair := session.view.pair(session.history)):
            has_two = len(session.history.entries) > 1
            hint = (
                "Tick two entries to compare them."
                if has_two
                else "Each edit is listed here, to compare or go back to."
            )
            self.widget.show(tag("p.qw-note", hint))
            return
        before, after = (entry.plan for entry in pair)
        columns = [["recipe", "A", "B", "change"], *self._errors(before, after), *_costs(before, after)]
        headings, *rows = zip(*columns, strict=True)
        totals = tag("div.qw-scroll.qw-totals", listing(headings, rows))
        self.widget.show(totals, tag("div.qw-scroll.qw-differences", self._sites(before, after)))

    def _errors(self, before: Plan, after: Plan) -> Iterator[_Column]:
        session, style, study = self._session, self._session.style, self._session.study
        first, second = (study.known(plan.setting.key, [style.metric]) for plan in (before, after))
        if first is None or second is None:
            yield [style.name, session.missing_text, session.missing_text, ""]
            return
        both = (before, first), (after, second)
        yield ["verdict", *(verdict(study, plan, score, session.outputs).word for plan, score in both), ""]
        for position in sorted(worst_outputs(session, first, second)[:MOST_OUTPUTS]):
            output = session.layout.outputs[position]
            where = f"{output.name} · " * (len(session.layout.outputs) > 1)
            values = (style.text(score.of(style.metric)[position]) for score in (first, second))
            yield [where + style.name, *values, error_change(session, after, before, position)]
            if scores_classes(session.layout, output):
                yield [f"{where}top-1", *_with_change(first.of(TOP1)[position], second.of(TOP1)[position], "percent")]
        if first.has([TASK]) and second.has([TASK]):
            name = "perplexity" if study.evaluator.is_perplexity else "task metric"
            yield [name, *_with_change(first.of(TASK)[0], second.of(TASK)[0], "number")]

    def _sites(self, before: Plan, after: Plan) -> Markup:
        session, name = self._session, self._session.style.title
        sites = differing_sites(session, before, after)
        if not sites:
            return tag("p.qw-note", "No site differs.")
        listed, passing = _listed(session, sites), sum(session.is_shown(site.id) for site in sites)
        rows = [
            [
                join([button("qw-link", site.name, site.id, title="Show it in the inspector"), f" {site.stub}"]),
                *(_described(plan, site) for plan in (before, after)),
                *self._own_errors(site, before, after),
            ]
            for site in listed
        ]
        heading = "1 site differs" if len(sites) == 1 else f"{len(sites):,} sites differ"
        notes = [f"And {passing - len(listed):,} more, which Prefix and Type can bring up."] * (passing > len(listed))
        notes += [f"The filters hide {counted(len(sites) - passing, 'site')}."] * (passing < len(sites))
        table = listing([heading, "A", "B", f"A alone, {name}", "B alone"], rows)
        return join([table, *(tag("p.qw-note", note) for note in notes)])

    def _own_errors(self, site: Site, *plans: Plan) -> list[str]:
        """Both are read at one output: the one where either is worst."""
        session, style = self._session, self._session.style
        scores: list[Score] = []
        for plan in plans:
            key = session.results.alone.get(plan, {}).get(site)
            if key is None or (score := session.study.known(key, [style.metric])) is None:
                return [session.missing_text] * len(plans)
            scores.append(score)
        position = worst_outputs(session, *scores)[0]
        lacking = "NaN" if session.layout.outputs[position].name in session.study.broken_outputs else "fails"
        return [style.digits(score.of(style.metric)[position]).replace("NaN", lacking) for score in scores]


def _with_change(before: float, after: float, format: Format) -> list[str]:
    return [number_text(before, format), number_text(after, format), number_text(after - before, format, signed=True)]


def _costs(before: Plan, after: Plan) -> Iterator[_Column]:
    first, second = cost_of(before), cost_of(after)
    for name, kind, texts in (
        ("weights", "weight_bytes", [number_text(each["weight_bytes"], "bytes") for each in (first, second)]),
        (
            "cache per token",
            "cache_bytes",
            [number_text(each.get("cache_bytes", 0), "bytes") for each in (first, second)],
        ),
        ("compute", "bops", [compute_text(before), compute_text(after)]),
        ("all bits", "bits", [number_text(each["bits"], "count") for each in (first, second)]),
    ):
        if first.get(kind):
            yield [name, *texts, number_text(second[kind] / first[kind] - 1, "percent", signed=True)]


def _described(plan: Plan, site: Site) -> str:
    """The scheme, and the choices that it does not tell."""
    scheme, edit = plan.scheme(site), plan.edits.get(site)
    words = [str(scheme).removesuffix(" per tensor") + ", affine" * (not scheme.symmetric)]
    if edit is not None and scheme.dtype.scaled:
        words += [f"range {number_text(edit.range[0])} to {number_text(edit.range[1])}"] if edit.range else []
        words += [str(edit.observer)] if edit.observer else []
        words += [
            f"{name} {number_text(edit.changes[name])}" for name in ("scale", "min_scale") if name in edit.changes
        ]
    forbidden = [name for name in REPAIR_CHOICES if edit and name in edit.changes and name not in edit.repairs]
    return ", ".join([*words, *plan.repairs(site), *(f"never {_REPAIR_NAMES[name]}" for name in forbidden)])
