"""How every number on the screen is written. `js/src/format.ts` does the same, and one list of cases tests both."""

import math
from typing import Literal

Format = Literal["number", "db", "cosine", "percent", "count", "bytes"]

_PREFIXES = ("", "k", "M", "G", "T", "P")


def number_text(value: float, format: Format = "number", *, signed: bool = False) -> str:
    """`signed` writes the plus of a change. What is written as zero has no sign."""
    if math.isnan(value):
        return "NaN"
    text = _magnitude(abs(value), format) if math.isfinite(value) else "∞"
    if is_zero(text):
        return text
    return "−" + text if value < 0 else "+" + text if signed else text


def is_zero(text: str) -> bool:
    return not any(letter in "123456789∞N" for letter in text)


def _magnitude(value: float, format: Format) -> str:
    match format:
        case "db":
            return f"{value:.1f}"
        case "cosine":
            return f"{value:.6f}"
        case "percent":
            if 0 < value < 1e-5:
                return "<0.001%"
            decimals = 1 if value == 0 or value >= 1e-3 else 2 if value >= 1e-4 else 3
            return f"{100 * value:.{decimals}f}%"
        case "count" | "bytes":
            power = min(int(math.log10(value) // 3), len(_PREFIXES) - 1) if value >= 1000 else 0
            unit = _PREFIXES[power] + ("B" if format == "bytes" else "")
            return f"{value / 1000**power:.{1 if power else 0}f} {unit}".strip()
    if value == 0:
        return "0"
    digits, exponent = f"{value:.2e}".split("e")
    if not -3 <= int(exponent) < 5:
        return f"{digits}e{int(exponent):+d}"
    return f"{value:.{max(0, 2 - int(exponent))}f}"
