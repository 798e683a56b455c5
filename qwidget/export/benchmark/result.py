"""What a benchmark found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from qwidget.sites.layout import SiteId

RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


class Errors(NamedTuple):
    """The error of one output against the float model in torch."""

    predicted: float
    real: float
    in_float: float  # of the float file, which shows what the export and the runtime cost by themselves


class Fallback(NamedTuple):
    """An op that multiplies on a float kernel."""

    op_name: str
    kernel: str
    share: float  # of the multiply-accumulates
    reason: str
    obstacle: SiteId | None  # the site that the reason is about, which may be another op's


@dataclass(frozen=True)
class Benchmark:
    runtime: str
    threads: int
    float_precision: str  # in which the runtime computes float ops by default
    batches: int
    samples: int
    float_ms: float  # for a batch
    quantized_ms: float
    speedup_low: float  # the middle half of the timed rounds lies between these two, and so does `speedup`
    speedup_high: float
    float_bytes: int
    quantized_bytes: int
    errors: Mapping[str, Errors]  # as SQNR, by main output
    divergences: Mapping[str, Errors]  # as KL, at the outputs where that is the objective
    integer_share: float
    fallbacks: tuple[Fallback, ...]  # the most work first
    caveats: tuple[str, ...]

    @property
    def speedup(self) -> float:
        return self.float_ms / self.quantized_ms

    @property
    def method(self) -> str:
        narrowed = f" (which compute float ops in {self.float_precision})" * (self.float_precision != "f32")
        return (
            f"{RUNTIMES[self.runtime]} with its default options{narrowed} "
            f"on {self.threads} thread{'s' * (self.threads > 1)}, "
            f"for {self.samples} sample{'s' * (self.samples != 1)} in {self.batches} batch{'es' * (self.batches != 1)}"
        )

    def series(self) -> pd.Series:
        names = ("float_ms", "quantized_ms", "speedup", "float_bytes", "quantized_bytes", "integer_share")
        predicted, real, _ = np.min(list(self.errors.values()) or [Errors(*[math.nan] * 3)], axis=0)
        figures = {name: getattr(self, name) for name in names} | {"predicted_SQNR": predicted, "SQNR": real}
        figures |= {"speedup_low": self.speedup_low, "speedup_high": self.speedup_high}
        if self.divergences:
            predicted, real, _ = np.max(list(self.divergences.values()), axis=0)
            figures |= {"predicted_KL": predicted, "KL": real}
        return pd.Series(figures, name=self.runtime, dtype=float)
