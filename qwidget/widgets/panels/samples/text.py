"""A text with each token tinted by its error, one token up close, and the models' continuations."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup, escape

from qwidget.reports.samples.views import Text
from qwidget.reports.sequences import UNKNOWN
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.panels.samples.drawing import ranking, scale
from qwidget.widgets.text.markup import join, tag
from qwidget.widgets.text.metrics import KL, METRICS, MetricStyle
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.text.words import Words

_LEAST_FULL_TINT = 0.1  # a KL, or the error of 20 dB; so a text that is barely harmed stays pale
_CONTEXT = 8  # tokens shown before a continuation
_HUGE = 1e300


def worst_position(view: Text) -> int:
    sizes = np.nan_to_num(_style(view).error_size(view.errors), nan=np.inf).max(0)
    return int(view.positions[sizes.argmax()])


def tokens(view: Text, labels: Sequence[str], words: Words, pinned: int, everywhere: Sequence[np.ndarray]) -> Markup:
    """`everywhere` has each model's KL at the positions of all samples."""
    style = _style(view)
    sizes = np.nan_to_num(style.error_size(view.errors), nan=np.inf, posinf=np.inf)
    full = float(sizes[np.isfinite(sizes)].max(initial=_LEAST_FULL_TINT))
    pieces = [str(escape(_legible(each))) for each in words.text(_shown_tokens(view).tolist())]
    parts: list[str] = []
    for model, label in enumerate(labels):
        heats = np.minimum(sizes[model] / full, 1)
        flips = view.likeliest[0][0][:, 0] != view.likeliest[model + 1][0][:, 0] if view.likeliest else heats < 0
        # Thousands of calls of `tag` would take longer than a click may. Only `piece` is text, and it is escaped.
        spans = "".join(
            f'<span role="option" data-position="{position}" style="--qw-heat:{heat:.2f}"'
            + ' class="qw-flipped"' * flip
            + (' tabindex="0" aria-selected="true"' if position == pinned else ' tabindex="-1"')
            + f">{piece}</span>"
            for position, heat, flip, piece in zip(
                view.positions.tolist(), heats.tolist(), flips.tolist(), pieces, strict=True
            )
        )
        named = tag("b", f"{label} ") if len(labels) > 1 else ""
        if everywhere:
            figures = "KL median {}, 99th percentile {}".format(*_spread(view.errors[model]))
            others = " (all samples: {}, {})".format(*_spread(everywhere[model]))
            parts.append(tag("p", named, figures, tag("span.qw-note", others)))
        elif named:
            parts.append(tag("p", named))
        parts.append(tag("div.qw-tokens", Markup(spans), role="listbox", aria_label=f"Tokens, {label}"))
    if style is KL:
        keys = [scale("KL 0", number_text(full), "tint"), tag("span", "underlined: the likeliest token changes")]
    else:
        keys = [scale("no error", style.text(-20 * np.log10(full)), "tint")]
    keys += [tag("span", "The batch holds no tokens, so these are the float model's likeliest.")] * _has_no_tokens(view)
    return join([*parts, tag("p.qw-keys", *keys)])


def token_detail(
    view: Text, labels: Sequence[str], words: Words, position: int, everywhere: Sequence[np.ndarray], word: str
) -> Markup:
    """`word` is "After" for a model that predicts the next token."""
    row, style = int(np.searchsorted(view.positions, position)), _style(view)
    errors = [float(each[row]) for each in view.errors]
    texts = [style.text(each) for each in errors]
    if len(labels) > 1:
        texts = [f"{text} in {label}" for text, label in zip(texts, labels, strict=True)]
    elif everywhere and errors[0] > 0 and (share := float((everywhere[0] >= errors[0]).mean())) <= 0.1:
        texts.append(f"in the worst {np.ceil(share * 100):.0f}% of tokens")
    token = _quoted(words, int(_shown_tokens(view)[row]))
    heading = tag("p", f"{word} ", tag("b", token), f", position {position:,}: {style.name} {', '.join(texts)}")
    names = _told_apart(words, {each for numbers, _ in view.likeliest for each in numbers[row].tolist()})
    lists = (
        ranking(
            label,
            [names[number] for number in numbers[row].tolist()],
            probabilities[row].tolist(),
            [place == 0 and number != view.likeliest[0][0][row, 0] for place, number in enumerate(numbers[row])],
        )
        for label, (numbers, probabilities) in zip(("float", *labels), view.likeliest, strict=False)
    )
    return join([heading, tag("div.qw-figure-row", *lists)])


def continuations(view: Text, labels: Sequence[str], words: Words, position: int, found: Sequence[list[int]]) -> Markup:
    """The float model's comes first. Each of the others is marked from the first token in which it differs."""
    context = [each for each in view.tokens[view.positions <= position].tolist() if each != UNKNOWN]
    lead, shared = context[-_CONTEXT:], [_common(found[0], each) for each in found[1:]]
    rows = []
    for label, own, same in zip(("float", *labels), found, [min(shared, default=len(found[0])), *shared], strict=False):
        pieces = [_legible(each).replace("\n", "") for each in words.text([*lead, *own])]
        before, after = pieces[: len(lead)], pieces[len(lead) :]
        parted = [tag("mark", after[same]), tag("span.qw-parted", *after[same + 1 :])] if after[same:] else []
        start = tag("span.qw-note", "…" * (len(context) > len(lead)), *before)
        rows.append(join([tag("dt", label), tag("dd", start, *after[:same], *parted)]))
    return tag("dl.qw-continuations", *rows)


def parting(labels: Sequence[str], found: Sequence[list[int]]) -> str:
    sentences = []
    for label, own in zip(labels, found[1:], strict=True):
        name, same = label if len(labels) > 1 else "The quantized model", _common(found[0], own)
        if own == found[0]:
            sentences.append(f"{name} writes the same {counted(same, 'token')} as float.")
        else:
            when = f"after {counted(same, 'token')}" if same else "at once"
            sentences.append(f"{name} parts from float {when}.")
    return " ".join(sentences)


def plain(numbers: Sequence[int], words: Words) -> str:
    return "".join(words.text(numbers)).strip()


def _common(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (place for place, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))


def _style(view: Text) -> MetricStyle:
    return KL if view.likeliest else METRICS["SQNR"]


def _has_no_tokens(view: Text) -> bool:
    return bool(view.likeliest) and bool((view.tokens == UNKNOWN).all())


def _shown_tokens(view: Text) -> np.ndarray:
    return view.likeliest[0][0][:, 0] if _has_no_tokens(view) else view.tokens


def _spread(divergences: np.ndarray) -> list[str]:
    """The median and the 99th percentile. Between two infinities, numpy would give NaN."""
    found = np.percentile(np.minimum(divergences, _HUGE), [50, 99])
    return [number_text(each if each < np.sqrt(_HUGE) else np.inf) for each in found]


def _legible(piece: str) -> str:
    return piece.replace("\r", "").replace("\n", "↵\n")


def _named(words: Words, number: int) -> str:
    """A token by itself, where white space would not show."""
    text = words.token(number).replace("\n", "↵").replace("\t", "⇥")
    return text.strip() or "␣" * len(text)


def _told_apart(words: Words, numbers: set[int]) -> dict[int, str]:
    """The space before a token shows only where another token differs from it by that alone."""
    names = {number: _named(words, number) for number in numbers}
    twins = {name for name in names.values() if list(names.values()).count(name) > 1}
    return {
        number: words.token(number).replace(" ", "␣") if name in twins and "↵" not in name else name
        for number, name in names.items()
    }


def _quoted(words: Words, number: int) -> str:
    return f"“{_named(words, number)}”" if words.has_tokens else f"token {_named(words, number)}"
