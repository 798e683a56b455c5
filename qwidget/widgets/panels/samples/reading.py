"""The part of the Samples tab that follows one token: its likeliest successors, and Continue."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from qwidget.reports.samples.continuation import NEW_TOKENS, may_continue
from qwidget.reports.samples.gallery import Gallery, Place, Sample
from qwidget.reports.samples.views import Text
from qwidget.reports.sequences import UNKNOWN
from qwidget.widgets.controls.private import PrivateView
from qwidget.widgets.panels.parts import Changes
from qwidget.widgets.panels.samples import text
from qwidget.widgets.panels.samples.state import Browsing, Continued, Prompt
from qwidget.widgets.state.session import Session
from qwidget.widgets.text.markup import button, tag
from qwidget.widgets.work.agenda import Task, Urgency

_PLAIN_TEXT = "tex2jax_ignore mathjax_ignore"


class Reading:
    """A click or the focus pins a token. The pointer shows another only while it is over it."""

    def __init__(self, session: Session, browsing: Browsing, tab: str) -> None:
        self._session, self._browsing = session, browsing
        self._task = Task(Urgency.REQUEST, "continue", browsing.continue_text, label="Continuing", tab=tab)
        self.detail = PrivateView(f"qw-token-detail {_PLAIN_TEXT}")
        self.continued = PrivateView(f"qw-continued {_PLAIN_TEXT}", self.act)
        self._changes = Changes()
        self._on_show: tuple[Gallery, Sample, Sequence[str]] | None = None
        self._everywhere: dict[str, list[np.ndarray]] = {}
        self._pinned: tuple[Place, str, int] | None = None
        self._hovered: tuple[Place, str, int] | None = None

    def paint(self, gallery: Gallery, sample: Sample, labels: Sequence[str]) -> None:
        if self._changes.among(gallery):
            self._everywhere = {name: gallery.divergences(name) for name in self._session.outputs}
        self._on_show = gallery, sample, labels
        if (pinned := self._token(self._pinned) or self._worst_token()) is None:
            self.detail.show()
            self.continued.show()
            return
        name, view, position = self._token(self._hovered) or pinned
        word = "After" if self._can_continue(view) else "At"
        words = self._session.view.words
        self.detail.show(text.token_detail(view, labels, words, position, self._everywhere[name], word))
        self.continued.show(*self._continued(Prompt(sample, pinned[0], pinned[2]), pinned[1], labels))

    def tokens(self, name: str, view: Text, labels: Sequence[str]) -> Markup:
        """Call it after `paint`."""
        pinned = self._token(self._pinned)
        position = pinned[2] if pinned and pinned[0] == name else text.worst_position(view)
        return text.tokens(view, labels, self._session.view.words, position, self._everywhere[name])

    def act(self, action: str, output: str = "", position: int | None = None) -> None:
        with self._session.lock:
            if self._on_show is None:
                return
            gallery, sample, _ = self._on_show
            token = None if position is None else (sample.place, output, position)
            if action == "continue" and position is not None:
                self._browsing.continued = Continued(Prompt(sample, output, position), list(gallery.settings))
            else:
                self._hovered = token if action == "hover" else None
                self._pinned = token if action == "pin" else self._pinned
                self.paint(*self._on_show)
                return
        self._session.request(self._task)

    def _texts(self) -> dict[str, Text]:
        outputs = self._on_show[1].outputs if self._on_show else ()
        return {each.output: each.view for each in outputs if isinstance(each.view, Text)}

    def _token(self, token: tuple[Place, str, int] | None) -> tuple[str, Text, int] | None:
        """Its output, text and position, if it is in the sample on show."""
        if token is None or self._on_show is None or token[0] != self._on_show[1].place:
            return None
        view = self._texts().get(token[1])
        return (token[1], view, token[2]) if view and token[2] in view.positions else None

    def _worst_token(self) -> tuple[str, Text, int] | None:
        texts = sorted(self._texts().items(), key=lambda each: not each[1].likeliest)
        return (*texts[0], text.worst_position(texts[0][1])) if texts else None

    def _can_continue(self, view: Text) -> bool:
        return bool(view.likeliest) and bool((view.tokens != UNKNOWN).any()) and may_continue(self._session.study)

    def _continued(self, prompt: Prompt, view: Text, labels: Sequence[str]) -> list[str]:
        if not self._can_continue(view):
            return []
        found = self._browsing.continued
        found = found if found and found.prompt == prompt else None
        is_done = found is not None and len(found.tokens) > len(labels)
        if found and found.refusal:
            note = found.refusal
        elif found and is_done:
            note = text.parting(labels, found.tokens)
        elif found and self._task in self._session.worker.jobs:
            note = "Writing…"
        else:
            note = f"Each model writes up to {NEW_TOKENS} tokens after the outlined one, always taking its likeliest."
        start = button("qw-button", "Continue", "continue", prompt.output, prompt.position)
        parts: list[str] = [tag("p", start, tag("span" if is_done else "span.qw-note", note))]
        if found and found.tokens:
            parts.append(text.continuations(view, labels, self._session.view.words, prompt.position, found.tokens))
        return parts
