"""What the views of a sample are drawn with."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from PIL import Image

from qwidget.widgets.text.markup import tag

# The theme's own colours. An error is drawn as their opacity, which suits a light and a dark page alike.
ERROR, ROUNDING, CLIPPING = (124, 98, 240), (47, 134, 208), (224, 138, 0)
_COARSE = 100  # pixels; up to so many, each is drawn as a square


def image(pixels: np.ndarray, label: str, *, is_grid: bool = False) -> Markup:
    """Bytes as [height, width], or with three or four channels last."""
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, "PNG", compress_level=1)
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    height, width = pixels.shape[:2]
    selector = "img.qw-cells" if is_grid or max(height, width) <= _COARSE else "img"
    return tag(selector, src=source, alt=label, style=f"--qw-aspect: {width / height:.4f}")


def tinted(levels: np.ndarray, colour: Sequence[int]) -> np.ndarray:
    return np.dstack([np.broadcast_to(np.array(colour, np.uint8), (*levels.shape, 3)), levels])


def figure(title: str, *parts: str) -> Markup:
    return tag("figure", tag("figcaption", title), *parts)


def scale(low: str, high: str, kind: str) -> Markup:
    """The legend of a run of colours."""
    return tag("span.qw-scale", low, tag(f"i.qw-scale-{kind}"), high)


def chance(probability: float) -> str:
    if not np.isfinite(probability):
        return "NaN"
    return "<0.1%" if probability < 0.001 else f"{probability:.{1 if probability < 0.0995 else 0}%}"


def ranking(title: str, names: Sequence[str], probabilities: Sequence[float], is_new: Sequence[bool]) -> Markup:
    """One model's likeliest tokens or classes, as bars. A first choice that is not float's stands out."""
    items = (
        tag(
            "li.qw-new" if new else "li",
            tag("span", name, title=name),
            " ",
            tag("span", chance(probability)),
            style=f"--qw-length: {np.clip(np.nan_to_num(probability), 0, 1):.3f}",
        )
        for name, probability, new in zip(names, probabilities, is_new, strict=True)
    )
    return figure(title, tag("ol.qw-likeliest", *items))
