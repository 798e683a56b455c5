"""The selected site's own error in the sample on show."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from qwidget.reports.samples.site_error import ErrorMap, SiteError
from qwidget.sites.layout import Site
from qwidget.widgets.panels.parts import counted
from qwidget.widgets.panels.samples.drawing import CLIPPING, ROUNDING, image, scale, tinted
from qwidget.widgets.text.markup import join, tag
from qwidget.widgets.text.metrics import METRICS
from qwidget.widgets.text.numbers import number_text

# A channel or a position is named if it has several times an even share of the error, or most of it.
_STANDS_OUT, _LEAST_SHARE, _MOST = 5, 0.02, 0.75


def site_errors(site: Site, found: Sequence[SiteError | None], labels: Sequence[str]) -> Markup:
    """All the maps share a scale, which the values that are not clipped set."""
    errors = [each for each in found if each]
    full = _largest([cells for each in errors for cells in (each.both, each.spatial) if cells])
    scope = "the same in every sample" if site.is_weight else "in this sample"
    scope = "in the whole batch" if any(each.is_whole_batch for each in errors) else scope
    keys = [scale("rounding 0", number_text(full), "round"), tag("span.qw-key.qw-key-clip", "clipped")]
    title = tag("span", tag("b", site.name), f" {site.stub}: its own error, {scope}")
    parts: list[str] = [tag("p.qw-keys", title, *(keys if errors else ()))]
    for label, error in zip(labels, found, strict=True):
        named = tag("b", f"{label} ") if len(labels) > 1 else ""
        if error is None:
            parts.append(tag("p.qw-note", named, "It is not quantized, or this sample does not reach it."))
            continue
        caption = tag("span.qw-across", "all channels")
        spatial = tag("div", _image(error.spatial, full, "The error at each pixel"), caption) if error.spatial else ""
        parts += [tag("p", named, _sentence(site, error)), tag("div.qw-site-maps", spatial, _both(site, error, full))]
    return join(parts)


def _sentence(site: Site, error: SiteError) -> str:
    clipped = f"{error.clipped:,} of {counted(error.values, 'value')} clipped" if error.clipped else "nothing clipped"
    sentence = f"SQNR {METRICS['SQNR'].text(error.sqnr)}, {clipped}."
    (channel, in_channel), (position, in_position) = error.worst_channel, error.worst_position
    where = f"{'input' if site.is_weight else 'position'} {position:,}"
    if error.grid:
        where = "row {}, column {}".format(*divmod(position, error.grid[1]))
    first, last = error.positions
    worst = [(f"channel {channel:,}", in_channel, error.channels), (where, in_position, last - first + 1)]
    shares = [
        f"{name} holds {number_text(share, 'percent')}"
        for name, share, among in worst
        if share >= max(_STANDS_OUT / among, _LEAST_SHARE) or (among > 1 and share >= _MOST)
    ]
    return f"{sentence} Of the squared error, {' and '.join(shares)}." if shares else sentence


def _both(site: Site, error: SiteError, full: float) -> Markup:
    """Channels run down and positions across, unless there is only one position."""
    first, last = error.positions
    if first == last:
        cells, down = ErrorMap(error.both.error.T, error.both.clipped.T), ""
        across = ("0", "channel", f"{error.channels - 1:,}")
    else:
        cells = error.both
        down = tag("span.qw-up", tag("span", "0"), tag("span", "channel"), tag("span", f"{error.channels - 1:,}"))
        name = "input" if site.is_weight else "pixel, row by row" if error.grid else "position"
        across = (f"{first:,}", name, f"{last:,}")
    return tag(
        "div.qw-site-map" if down else "div.qw-site-map.qw-strip",
        down,
        _image(cells, full, "The error by channel and position"),
        tag("span.qw-across", *(tag("span", each) for each in across)),
    )


def _largest(maps: Sequence[ErrorMap]) -> float:
    return max((float(each.error[~each.clipped & np.isfinite(each.error)].max(initial=0)) for each in maps), default=0)


def _image(cells: ErrorMap, full: float, label: str) -> Markup:
    pixels = tinted((np.clip(cells.error / (full or 1), 0, 1) * 230).astype(np.uint8), ROUNDING)
    pixels[cells.clipped] = (*CLIPPING, 255)
    return image(pixels, label, is_grid=True)
