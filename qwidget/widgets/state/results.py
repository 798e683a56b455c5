"""What the worker has found, each result with the plan that it belongs to."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from qwidget.cures.advice import Finding
from qwidget.cures.tune import Tuner, TuneResult
from qwidget.recipes.plan import Plan
from qwidget.simulation.scoring.scores import Score
from qwidget.sites.layout import Site

T = TypeVar("T")


class Found(NamedTuple, Generic[T]):
    """A panel shows the value as stale unless `plan` is the current one."""

    plan: Plan
    value: T


class Advice(NamedTuple):
    findings: list[Finding]
    outputs: list[str]  # those that the gains are for
    is_whole: bool = True  # or the search goes on


class Layers(NamedTuple):
    now: pd.DataFrame
    before: pd.DataFrame | None  # without the edits
    batch: int | None


class WorstInput(NamedTuple):
    batch: int  # the one that `batch="worst"` picks
    row: pd.Series  # its worst sample
    outputs: list[str]  # those that were looked at for the sample


class Choice(NamedTuple):
    """What was picked for one of a layer's repairs. None takes the choice out of the recipe."""

    site: Site
    name: str
    value: Any


@dataclass
class Tuning:
    """A search and how far it has come."""

    tuner: Tuner
    scope: str  # the filters that it began under, in words
    share: float = 0.0
    result: TuneResult | None = None


@dataclass
class Results:
    """One worker fills these in, and a task is dropped when its plan is, so the latest write is the newest."""

    score: Found[Score] | None = None
    noise: WeakKeyDictionary[Plan, dict[str, np.ndarray]] = field(default_factory=WeakKeyDictionary)  # by metric
    layers: Found[Layers] | None = None
    worst_input: Found[WorstInput] | None = None
    advice: Found[Advice] | None = None
    tuning: Tuning | None = None
    alone: WeakKeyDictionary[Plan, dict[Site, int]] = field(default_factory=WeakKeyDictionary)  # keys of settings
    shares: dict[Site, Found[pd.Series]] = field(default_factory=dict)
    formats: dict[Site, Found[dict[str, int]]] = field(default_factory=dict)  # the keys of their settings, by name
    obstacles: dict[Site, dict[str, str | None]] = field(default_factory=dict)  # why a layer cannot take each repair
    unfitted: list[Choice] = field(default_factory=list)  # they wait for their fits
