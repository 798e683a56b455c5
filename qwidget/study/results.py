"""What a study keeps beside its scores. A saved analysis has a record for each kind."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from qwidget.numerics.fitted import Rescales
from qwidget.numerics.statistics import Statistics
from qwidget.sites.layout import SiteId


@dataclass
class Reports:
    # By the setting's key, the one batch or None for all, and whether inherited and new error are told apart.
    per_layer: dict[tuple[int, int | None, bool], pd.DataFrame] = field(default_factory=dict)
    # A site's local errors, by its share of a setting's key.
    local: dict[tuple[SiteId, int], list[float]] = field(default_factory=dict)
    # An activation's float values on the evaluation data.
    evaluation: dict[tuple[SiteId, Rescales], Statistics] = field(default_factory=dict)
    # Findings as plain data, by the setting's key and a digest of what else they depend on.
    advice: dict[tuple[int, str | None], list[dict[str, Any]]] = field(default_factory=dict)
