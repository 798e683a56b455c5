"""What the charts share: colours, the frame, and the one place where values are made safe to draw."""

import re
from collections.abc import Sequence
from typing import Any

import bqplot
import numpy as np
from numpy.typing import ArrayLike, NDArray

# Mid tones of js/src/styles/theme.css, which suit both themes. ipywidgets 7 refuses a CSS variable as a colour.
CLIP, ERROR, ACCENT, FAINT = "#e08a00", "#73819a", "#8068f0", "#909090"


def drawable(values: ArrayLike) -> NDArray[np.float64]:
    """float64 with each infinity moved to the nearest finite value: one infinity blanks a bqplot chart.

    NaN stays, and must be left out of a mark.
    """
    values = np.asarray(values, np.float64)
    finite = values[np.isfinite(values)]
    return values.clip(finite.min(), finite.max()) if finite.size else np.full_like(values, np.nan)


def fit(scale: bqplot.LinearScale, *series: ArrayLike, margin: float = 0.06) -> None:
    """Make the scale hold the values, with some width even if they are all equal or missing."""
    values = np.concatenate([np.ravel(one) for one in series]).astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    room = margin * (high - low) if high > low else 0.01 * abs(high) or 1.0
    assign(scale, min=low - room, max=high + room)


def assign(widget: Any, **traits: object) -> None:
    """Set the traits that differ, in one message. bqplot would resend and redraw an equal array."""
    with widget.hold_sync():
        for name, value in traits.items():
            old = getattr(widget, name)
            if not (isinstance(value, np.ndarray) and _same(old, value)):
                setattr(widget, name, value)


def draw_line(line: bqplot.Lines, x: np.ndarray, y: np.ndarray) -> None:
    """Hides a line that has no points or lacks a value, either of which would fill the console with errors."""
    if y.size and not (np.isnan(x).any() or np.isnan(y).any()):
        assign(line, x=x, y=y, visible=True)
    else:
        assign(line, visible=False)


def _same(old: object, new: np.ndarray) -> bool:
    return isinstance(old, np.ndarray) and np.array_equal(old, new, equal_nan=new.dtype.kind == old.dtype.kind == "f")


def shortened(name: str, length: int) -> str:
    """The end of a name and the number of its block, which are the parts that tell it from its neighbours."""
    if len(name) <= length:
        return name
    if "." not in name:
        return name[: length - 1] + "…"
    if (block := re.fullmatch(r".*\.(\d+)\.(.+)", name)) and len(block[1]) + len(block[2]) + 2 > length > 12:
        return f"…{block[1]}…{block[2][len(block[1]) + 3 - length :].lstrip('.')}"
    end = name[-length:]
    whole_parts = end.partition(".")[2]
    return "…" + (whole_parts if len(whole_parts) >= length // 3 else end[1:])


def labels(x: bqplot.LinearScale, y: bqplot.LinearScale, **options: object) -> bqplot.Label:
    """Text that may lie in the margin. Names go here: an axis's `tick_labels` can be redrawn with the old ones."""
    style = {"default_size": 11, "font_weight": "normal", "apply_clip": False}
    return bqplot.Label(scales={"x": x, "y": y}, **style, **options)


def unit_scale() -> bqplot.LinearScale:
    return bqplot.LinearScale(min=0, max=1, allow_padding=False)


def linear_scales() -> dict[str, bqplot.LinearScale]:
    return {"x": unit_scale(), "y": unit_scale()}


def value_axis(scale: bqplot.LinearScale) -> bqplot.Axis:
    axis = bqplot.Axis(scale=scale, side="left")
    axis.orientation = "vertical"  # bqplot 0.12 does not tell it from the side
    return axis


def figure(
    marks: Sequence[bqplot.Mark], axes: Sequence[bqplot.Axis], *, left: int, right: int = 12, bottom: int = 22
) -> bqplot.Figure:
    """The margins are the page's: bqplot would subtract its own from a hidden figure's size of zero."""
    return bqplot.Figure(
        marks=list(marks),
        axes=list(axes),
        fig_margin=dict.fromkeys(("top", "bottom", "left", "right"), 0),
        layout={"margin": f"6px {right}px {bottom}px {left}px"},
        padding_y=0,
        _dom_classes=["qw-figure"],
        **({"display_toolbar": False} if hasattr(bqplot.Figure, "display_toolbar") else {}),  # 0.12 has none
    )


def label_round_values(axis: bqplot.Axis, most: int = 5, tick_format: str | None = None) -> None:
    """Put a few ticks at round numbers. bqplot's own are either ten, or evenly spaced and not round."""
    low, high = axis.scale.min, axis.scale.max
    least_step = (high - low) / most
    power = 10 ** np.floor(np.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    ticks = np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0  # no negative zero
    axis.tick_format = tick_format or (".7~r" if step >= 1e-5 and max(-low, high) < 1e5 else ".3~e")
    assign(axis, tick_values=ticks)
