"""The geometry of the report's charts. The template draws them as SVG."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

TRENDS = {"SQNR": "SQNR (dB)", "L1": "L1", "COSINE": "COSINE", "ATOL": "ATOL"}
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 520, 170, 58, 8, 22
_BARS = 10
_NAME_LENGTH = 32
_HOVER_TARGETS = 260  # each is then two pixels wide


@dataclass(frozen=True)
class Bar:
    """`length` is a share of the longest bar; `clipping` a share of this one, or None if unknown."""

    name: str
    label: str
    stub: str
    metric: str
    value: float
    exact: bool
    length: float
    clipping: float | None


@dataclass(frozen=True)
class Trend:
    title: str
    ticks: list[tuple[float, str]]  # height, and label
    now: str  # SVG paths
    before: str
    points: list[tuple[float, float, str]]
    first: str
    last: str


def worst_bars(rows: pd.DataFrame, metric: str = "SQNR") -> list[Bar]:
    """From the sweep of one output. A bar is as long as the error's amplitude, or as its KL."""

    def sizes(table: pd.DataFrame, variant: str) -> np.ndarray:
        values = table[f"{variant}_{metric}"].to_numpy(float)
        return values if metric == "KL" else 10 ** (-values.clip(min=-600) / 20)

    ranked = rows.iloc[np.argsort(-sizes(rows, "current"), kind="stable")]
    top = ranked[sizes(ranked, "current") > 0].head(_BARS)
    whole, values = sizes(top, "current"), top[f"current_{metric}"]
    clip, rounding = (sizes(top, variant) ** (1 if metric == "KL" else 2) for variant in ("clip", "round"))
    longest = whole[np.isfinite(values)].max(initial=1e-300)
    with np.errstate(invalid="ignore"):
        lengths, shares = np.minimum(whole, longest) / longest, clip / (clip + rounding)
    return [
        Bar(row.op_name, _end(row.op_name), row.fake_stub_type, metric, value, row.exact, length, _or_none(share))
        for row, value, length, share in zip(top.itertuples(), values, lengths, shares, strict=True)
    ]


def trend(metric: str, layers: pd.DataFrame, before: pd.DataFrame | None) -> Trend | None:
    """One metric along the model, and faintly what it was without edits. None if there is nothing to draw."""
    is_log = metric in ("L1", "ATOL")
    now = layers[metric].to_numpy(float)
    earlier = now[:0] if before is None else before.set_index("op_name")[metric].reindex(layers.op_name).to_numpy(float)
    with np.errstate(divide="ignore", invalid="ignore"):
        series = [np.log10(values) if is_log else values for values in (now, earlier)]
    finite = np.concatenate([values[np.isfinite(values)] for values in series])
    if not finite.size:
        return None
    ticks = _ticks(finite.min(), finite.max(), is_log)
    x = np.linspace(LEFT + 6, WIDTH - 6, len(now))

    def height(values: np.ndarray) -> np.ndarray:
        return TOP + (HEIGHT - TOP - BOTTOM) * (ticks[-1] - values) / (ticks[-1] - ticks[0])

    y = height(series[0])
    shown = np.flatnonzero(np.isfinite(y))
    shown = shown[:: max(math.ceil(len(shown) / _HOVER_TARGETS), 1)]
    return Trend(
        title=TRENDS[metric] + ", log scale" * is_log,
        ticks=[(at, f"{10**tick if is_log else tick:z.8g}") for tick, at in zip(ticks, height(ticks), strict=True)],
        now=_path(x, y),
        before=_path(x, height(series[1])),
        points=[(x[row], y[row], f"{layers.op_name.iloc[row]}: {now[row]:.6g}") for row in shown],
        first=_end(layers.op_name.iloc[0]),
        last=_end(layers.op_name.iloc[-1]),
    )


def _ticks(low: float, high: float, whole_numbers: bool) -> np.ndarray:
    """Up to six round values that enclose `low..high`."""
    least = max((high - low) / 4, 1.0 if whole_numbers else 1e-6 * max(abs(high), 1))
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
    last = math.ceil(high / step - 1e-9)
    return step * np.arange(min(math.floor(low / step), last - 1), last + 1)


def _path(x: np.ndarray, y: np.ndarray) -> str:
    """It breaks where a value is not finite."""
    drawn = np.isfinite(y)
    return "".join(
        f"{'L' if row and drawn[row - 1] else 'M'}{x[row]:.1f} {y[row]:.1f}" for row in np.flatnonzero(drawn)
    )


def _end(name: str) -> str:
    """The end of a long name, after the numbers in the rest of it, which are all that tells repeated blocks apart."""
    if len(name) <= _NAME_LENGTH:
        return name
    parts = name.split(".")
    for cut in range(1, len(parts)):
        short = ".".join(part for part in parts[:cut] if part.isdigit()) + "…" + ".".join(parts[cut:])
        if len(short) <= _NAME_LENGTH:
            return short
    return "…" + name[1 - _NAME_LENGTH :]


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value
