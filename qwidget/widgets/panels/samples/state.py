"""What the Samples tab asks for, and the jobs that answer it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from qwidget.errors import QwidgetError
from qwidget.recipes.plan import Plan
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.reports.samples.continuation import continuation
from qwidget.reports.samples.gallery import Gallery, Place, Sample
from qwidget.reports.samples.site_error import SiteError, site_error
from qwidget.sites.layout import Site
from qwidget.widgets.state.session import Session

_GALLERIES = 4  # kept, so that an undo or the way back from one site shows at once
_AHEAD = 2  # samples that are made ready beyond the one on show


class Prompt(NamedTuple):
    """Where a text is continued from."""

    sample: Sample
    output: str
    position: int


@dataclass
class Continued:
    prompt: Prompt
    settings: list[Setting]
    tokens: list[list[int]] = field(default_factory=list)  # the float model's first
    refusal: str = ""


class Browsing:
    """Read and change it under the session's lock. Its jobs take the lock only to read the question."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.is_alone = False
        self.is_worst_first = True
        self.chosen: Place | None = None  # None follows whichever comes first
        self.continued: Continued | None = None
        self._galleries: dict[object, Gallery] = {}
        self._site_errors: tuple[object, list[SiteError | None]] = None, []

    @property
    def plans(self) -> list[Plan]:
        session = self._session
        return [entry.plan for entry in session.view.pair(session.history) or ()] or [session.plan]

    @property
    def site(self) -> Site | None:
        return next(iter(self._session.sites_of(self._session.selection)), None)

    @property
    def alone(self) -> Site | None:
        """The one site that is quantized, if it is not the whole recipe."""
        return self.site if self.is_alone else None

    @property
    def gallery(self) -> Gallery:
        session, site = self._session, self.alone
        settings = [plan.alone([site]) if site else plan.setting for plan in self.plans]
        key = *(each.key for each in settings), *session.outputs, session.view.metric
        found = self._galleries.pop(key, None)
        if found is None:
            found = Gallery(session.study, settings, session.outputs, session.style.metric, session.view.words.fits)
        self._galleries = dict([*list(self._galleries.items())[1 - _GALLERIES :], (key, found)])
        return found

    def order(self, gallery: Gallery) -> list[Place]:
        """Empty until all are ranked."""
        return (gallery.worst_first if self.is_worst_first else gallery.places) if gallery.is_ranked else []

    def rank(self, order: list[Place]) -> int:
        """Of the sample on show."""
        return order.index(self.chosen) if self.chosen is not None and self.chosen in order else 0

    def step(self, by: int) -> None:
        if order := self.order(self.gallery):
            self.chosen = order[(self.rank(order) + by) % len(order)]

    def site_errors(self, place: Place) -> list[SiteError | None] | None:
        """Under each plan; None until they are known."""
        key, found = self._site_errors
        return found if key == self._site_key(place) else None

    def prepare(self, session: Session) -> Iterator[object]:
        with session.lock:
            gallery, plans, site = self.gallery, self.plans, self.site
        yield from gallery.rank()
        with session.lock:
            order = self.order(gallery)
            wanted = order[self.rank(order) :][: 1 + _AHEAD]
            key = wanted and self._site_key(wanted[0])
        if not wanted:
            return
        yield from gallery.look_at(wanted[0])
        session.paint()
        if site is not None and self._site_errors[0] != key:
            found = []
            for plan in plans:
                found.append((yield from site_error(session.study, plan, site, wanted[0])))
                yield None
            self._site_errors = key, found
            session.paint()
        for place in wanted[1:]:
            yield from gallery.look_at(place)

    def continue_text(self, session: Session) -> Iterator[object]:
        if (continued := self.continued) is None:
            return
        sample, name, position = continued.prompt
        output = next(each for each in session.layout.outputs if each.name == name)
        try:
            for setting in (FLOAT, *continued.settings):
                found = yield from continuation(session.study, setting, output, sample.place, position)
                continued.tokens = [*continued.tokens, found]
                yield None
        except QwidgetError as error:
            continued.refusal = str(error)

    def _site_key(self, place: Place) -> object:
        site = self.site
        return site and (site, None if site.is_weight else place, *(plan.alone([site]).key for plan in self.plans))
