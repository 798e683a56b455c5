"""How each metric is ranked, drawn and written."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qwidget.numerics.metrics import Metric, parse_metric
from qwidget.widgets.text.numbers import Format, number_text


@dataclass(frozen=True)
class MetricStyle:
    name: str
    help: str
    format: Format = "number"
    bar: str = "linear"
    unit: str = ""
    is_energy: bool = False  # it goes with the square of the error

    @property
    def metric(self) -> Metric:
        return parse_metric(self.name)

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

    def energy(self, values: ArrayLike) -> NDArray[np.float64]:
        """On a scale where independent errors add up."""
        return self.error_size(values) ** (1 if self.is_energy else 2)

    def digits(self, value: float, *, signed: bool = False) -> str:
        return number_text(value, self.format, signed=signed)

    def text(self, value: float, *, signed: bool = False) -> str:
        return f"{self.digits(value, signed=signed)} {'' if np.isnan(value) else self.unit}".strip()


METRICS = {
    style.name: style
    for style in (
        MetricStyle("SQNR", "Signal over noise; higher is better, and 6 dB is one bit.", "db", "sqnr", "dB"),
        MetricStyle("L1", "The mean absolute difference from float."),
        MetricStyle("COSINE", "Cosine similarity with float; 1 is a match.", "cosine", "cosine"),
        MetricStyle("ATOL", "The largest absolute difference from float."),
        MetricStyle("MSE", "The mean squared difference from float.", is_energy=True),
        MetricStyle("NSR", "Noise energy over signal energy.", is_energy=True),
    )
}
"""These are known for every tensor."""
KL = MetricStyle(
    "KL", "The divergence of the predicted distribution from float's, in nats; 0 is a match.", is_energy=True
)


def metrics_for(objective: str) -> dict[str, MetricStyle]:
    """The metrics of a dashboard, the first one first. KL is measured only where it is the objective."""
    return {KL.name: KL, **METRICS} if objective == KL.name else METRICS


def gain_text(gain_db: float, objective: str) -> str:
    """A gain in the objective's own terms: decibels of SQNR, or the share by which KL changes."""
    if objective != KL.name:
        return METRICS["SQNR"].text(gain_db, signed=True)
    return f"KL {number_text(10 ** (-gain_db / 10) - 1, 'percent', signed=True)}"
