"""What a repair measured, and what it kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from qwidget.cures.repair.methods import Edits, Skip
from qwidget.recipes.recipe import Recipe

_COLUMNS = ["method", "sites", "before", "after", "kept"]


class RepairStep(NamedTuple):
    """One method's best proposal. `before` and `after` are the objective's metric at the worst output."""

    method: str
    sites: int
    before: float
    after: float
    kept: bool
    gain_db: float
    edits: Edits


@dataclass(frozen=True, eq=False)
class RepairResult:
    """What `Analysis.repair` did.

    Attributes:
        recipe: With the repairs that were kept.
        steps: A row for each method: how many `sites` it would change, the objective at the worst output `before`
            and `after`, and whether it was `kept`.
        skipped: The layers that a method could not be tried on, each with the reason.
        note: How the fits were kept from only looking good, where the evaluation data also calibrates; else None.

    >>> analysis.repair().steps
    """

    recipe: Recipe
    steps: pd.DataFrame
    skipped: pd.DataFrame
    note: str | None
    _summary: str = field(repr=False)

    def __repr__(self) -> str:
        return self._summary


def make_result(
    recipe: Recipe, steps: Sequence[RepairStep], skipped: Iterable[Skip], metric: str, note: str | None
) -> RepairResult:
    table = pd.DataFrame([step[: len(_COLUMNS)] for step in steps], columns=_COLUMNS)
    left_out = pd.DataFrame(list(skipped), columns=Skip._fields)
    kept = [step for step in steps if step.kept]
    lines = ["No repair helps beyond noise, so nothing was changed."]
    if kept:
        lines = [f"Repaired at the same cost: {metric} {kept[0].before:.4g} -> {kept[-1].after:.4g}."]
    lines.append(table.to_string(index=False, float_format="{:.4g}".format))
    if len(left_out):
        lines.append(f"Some methods do not fit {left_out.op_name.nunique()} of the layers; .skipped says why.")
    return RepairResult(recipe, table, left_out, note, "\n".join([*lines, *filter(None, [note])]))
