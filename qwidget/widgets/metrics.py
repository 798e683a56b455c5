"""How each metric is ranked, drawn and written."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class MetricStyle:
    name: str
    help: str
    format: str = "number"
    bar: str = "linear"
    unit: str = ""

    @property
    def higher_is_better(self) -> bool:
        return self.bar != "linear"

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name

    def error_size(self, values: ArrayLike) -> NDArray[np.float64]:
        """0 for no error and larger for more, whichever way the metric runs; as the table draws its bars."""
        values = np.asarray(values, np.float64)
        if self.bar == "sqnr":
            with np.errstate(over="ignore"):
                return 10 ** (-values / 20)
        return np.sqrt(np.maximum(0, 1 - values)) if self.bar == "cosine" else np.abs(values)

    def digits(self, value: float, sign: str = "") -> str:
        return number_text(value, {"db": ".1f", "cosine": ".6f"}.get(self.format, ".3g"), sign)

    def text(self, value: float, sign: str = "") -> str:
        return f"{self.digits(value, sign)} {self.unit}".strip()


METRICS = {
    style.name: style
    for style in (
        MetricStyle("SQNR", "Signal over noise; higher is better, and 6 dB is one bit.", "db", "sqnr", "dB"),
        MetricStyle("L1", "The mean absolute difference from float."),
        MetricStyle("COSINE", "Cosine similarity with float; 1 is a match.", "cosine", "cosine"),
        MetricStyle("ATOL", "The largest absolute difference from float."),
        MetricStyle("MSE", "The mean squared difference from float."),
        MetricStyle("NSR", "Noise energy over signal energy."),
    )
}


def number_text(value: float, spec: str = ".3g", sign: str = "") -> str:
    if math.isnan(value):
        return "NaN"
    text = f"{value:{sign}z{spec}}".replace("inf", "∞")
    return "−" + text[1:] if text.startswith("-") else text


def share_text(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else number_text(share, ".1%")


def bytes_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
