"""Class scores, maps, signals and scatters. `labels` names the quantized models, which follow the float one."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from qwidget.reports.samples.pictures import ClassMaps, Maps
from qwidget.reports.samples.views import TOP, Classes, Scatter, Signals
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.panels.samples.drawing import ERROR, figure, image, ranking, scale, tinted
from qwidget.widgets.text.markup import join, tag
from qwidget.widgets.text.numbers import number_text
from qwidget.widgets.text.words import Words

_HEIGHT = 100  # of a plot, in its own units
# Okabe and Ito's colours suit colour-blind readers. They go to the commonest classes, and grey to the rest.
_PALETTE = np.frombuffer(bytes.fromhex("0072b2 f0e442 d55e00 56b4e9 009e73 cc79a7 e69f00 222222 999999"), np.uint8)


def classes(view: Classes, labels: Sequence[str], words: Words) -> Markup:
    width = len(view.probabilities[0])
    orders = [np.argsort(-each, kind="stable")[:TOP] for each in view.probabilities]

    def name(number: int) -> str:
        if view.tokens is None:
            return words.class_name(number, width)
        token, position = view.tokens[number]
        return f"{words.token(token).strip()}, at {position:,}"

    lists = (
        ranking(
            label,
            [name(number) for number in order.tolist()],
            probabilities[order].tolist(),
            [place == 0 and number != orders[0][0] for place, number in enumerate(order)],
        )
        for label, probabilities, order in zip(("float", *labels), view.probabilities, orders, strict=True)
    )
    unfit = f"The names are for {words.classes:,} classes, and this output has {width:,}."
    return join([_row(*lists), _note(unfit) if words.classes and not view.tokens and not words.fits(width) else ""])


def maps(view: Maps, labels: Sequence[str]) -> Markup:
    low, high = view.span
    values = scale(number_text(low), number_text(high), "grey")
    errors = scale("0", number_text(view.largest), "error")
    shown = [
        figure(label, image(each, label), values) for label, each in zip(("float", *labels), view.maps, strict=True)
    ]
    notes = [f"Channel {view.channel} of {view.channels:,}, which has the most error."] * (view.channel is not None)
    if view.largest and high > low:
        notes.append(f"The largest difference is {number_text(view.largest / (high - low), 'percent')} of the range.")
    return join([_row(*shown, *_differences(view.differences, labels, [errors] * len(labels))), _note(*notes)])


def class_maps(view: ClassMaps, labels: Sequence[str], words: Words) -> Markup:
    palette = _PALETTE.reshape(-1, 3)
    numbers, counts = np.unique(view.maps, return_counts=True)
    commonest = numbers[np.argsort(-counts, kind="stable")[: len(palette) - 1]]
    colours = np.tile(palette[-1], (view.width, 1))
    colours[commonest] = palette[: len(commonest)]
    named = zip(("float", *labels), view.maps, strict=True)
    shown = [figure(label, image(colours[each], label)) for label, each in named]
    shares = [_note(f"{number_text(each, 'percent')} differ") for each in view.changed]
    names = [words.class_name(int(each), view.width) for each in commonest] + ["others"] * (
        len(numbers) > len(commonest)
    )
    keys = (
        tag("span.qw-key", name, style=f"--qw-error: #{colour.tobytes().hex()}")
        for name, colour in zip(names, palette, strict=False)
    )
    legend = tag("p.qw-keys", tag("span", "the likeliest class:"), *keys)
    return join([_row(*shown, *_differences(view.differences, labels, shares)), legend])


def signals(view: Signals, labels: Sequence[str]) -> Markup:
    keys = tag("p.qw-keys", *(tag(f"span.qw-key.qw-model-{n}", each) for n, each in enumerate(("float", *labels))))
    which = f"Channel {view.channel} of {view.channels}, which has the most error. " * (view.channels > 1)
    return join(
        [
            keys,
            _curves(view.curves, 0, "Float and quantized"),
            tag("figcaption", "difference"),
            _curves(view.differences, 1, "Their difference"),
            _note(f"{which}{counted(view.length, 'step')}."),
        ]
    )


def scatter(view: Scatter, labels: Sequence[str]) -> Markup:
    x, *others = view.values
    low, high = _span(view.values)
    plots = []
    for number, (label, y) in enumerate(zip(labels, others, strict=True), 1):
        points = zip(_placed(x, low, high), _HEIGHT - _placed(y, low, high), strict=True)
        dots = tag(
            f"path.qw-dots.qw-model-{number}",
            d="".join(f"M{across:.1f} {down:.1f}h0" for across, down in points),
            stroke_width=8 if len(x) <= 50 else 3,
        )
        diagonal = tag("path.qw-guide", d=f"M0 {_HEIGHT}L{_HEIGHT} 0")
        plot = _plot(f"{label} against float", _HEIGHT, low, high, diagonal, dots)
        across = tag("span.qw-across", *(tag("span", each) for each in (number_text(low), "float", number_text(high))))
        plots.append(figure(label, tag("div.qw-scatter", plot, across)))
    finite = view.count - view.non_finite
    notes = [f"{len(x):,} of {finite:,} values, the worst among them." if len(x) < finite else ""]
    notes += [f"{view.non_finite:,} that are NaN or infinite are left out."] * bool(view.non_finite)
    return join([_row(*plots), _note("A dot on the line is unharmed.", *notes)])


def _differences(levels: Sequence[np.ndarray], labels: Sequence[str], legends: Sequence[str]) -> list[Markup]:
    titles = [f"difference of {label}" for label in labels] if len(labels) > 1 else ["difference"]
    return [
        figure(title, image(tinted(each, ERROR), title), legend)
        for title, each, legend in zip(titles, levels, legends, strict=True)
    ]


def _curves(envelopes: Sequence[np.ndarray], first_model: int, label: str) -> Markup:
    low, high = _span(envelopes)
    paths = []
    for number, envelope in enumerate(envelopes, first_model):
        lows, highs = _HEIGHT - _placed(envelope, low, high)
        steps = np.flatnonzero(np.isfinite(lows + highs))
        outline = [
            *(f"{step} {highs[step]:.1f}" for step in steps),
            *(f"{step} {lows[step]:.1f}" for step in steps[::-1]),
        ]
        paths.append(tag(f"path.qw-curve.qw-model-{number}", d=f"M{'L'.join(outline)}Z" if outline else None))
    return tag("div.qw-signal", _plot(label, envelopes[0].shape[1] - 1, low, high, *paths))


def _plot(label: str, width: int, low: float, high: float, *marks: str) -> Markup:
    ends = tag("span.qw-up", tag("span", number_text(high)), tag("span", number_text(low)))
    box = f"0 0 {width} {_HEIGHT}"
    return join([ends, tag("svg", *marks, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label)])


def _span(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    finite = np.concatenate([each[np.isfinite(each)] for each in arrays])
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    return (low, high) if low < high else (low - (abs(low) or 1), high + (abs(low) or 1))


def _placed(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.where(np.isfinite(values), (values.astype(np.float64) - low) / (high - low) * _HEIGHT, np.nan)


def _row(*figures: str) -> Markup:
    return tag("div.qw-figure-row", *figures)


def _note(*sentences: str) -> Markup:
    return tag("p.qw-note", " ".join(filter(None, sentences))) if any(sentences) else Markup()
