"""A finding, its row in the table, and its place in the study's cache."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from qwidget.cures.clashes import first_clash, rescaling_clash
from qwidget.errors import QwidgetError
from qwidget.recipes.edit import Edit, describe_edits
from qwidget.recipes.plan import Plan
from qwidget.recipes.selection import select_outputs
from qwidget.study.study import Study

COLUMNS = ["op_name", "fake_stub_type", "cause", "message", "fix", "gain_db"]


@dataclass(frozen=True)
class Finding:
    """A group of faults goes by the site and the cause of its worst."""

    op_name: str
    fake_stub_type: str
    cause: str
    message: str
    fix: str
    gain_db: float  # measured, by the objective, at the worst chosen output; NaN if the simulation cannot show one
    edits: tuple[Edit, ...] = ()
    replaces: tuple[Edit, ...] = ()  # what the recipe said of those sites when the gain was measured

    @property
    def label(self) -> str:
        """A few words for the history."""
        return describe_edits(self.edits) if self.edits else self.cause

    @property
    def is_repair(self) -> bool:
        return any(edit.rescale or edit.rounding or edit.correct_bias for edit in self.edits)

    @property
    def costs_bits(self) -> bool:
        return any(edit.dtype or edit.group_size for edit in self.edits)

    def made_for(self, plan: Plan) -> "Finding":
        """With a note of what `plan` says of the sites that the fix edits, and of its rescalings."""
        edited = {edit.site for edit in self.edits}
        noted = tuple(edit for edit in plan.recipe.edits if edit.site in edited or edit.rescale)
        return dataclasses.replace(self, replaces=noted)

    def applied_to(self, plan: Plan) -> Plan:
        """`plan` with the fix. It may be a later plan than the finding's, unless that undoes a later choice."""
        if not self.edits:
            raise QwidgetError(f"No edit of the recipe mends this {self.cause} finding. {self.fix}")
        if clash := first_clash(self.edits, self.replaces, plan) or rescaling_clash(self.edits, self.replaces, plan):
            raise QwidgetError(f"This advice is out of date: {clash}. Call advice() again.")
        return plan.with_edits(self.edits)


def advice_table(findings: Sequence[Finding]) -> pd.DataFrame:
    rows = [[getattr(finding, column) for column in COLUMNS] for finding in findings]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"gain_db": float})


def chosen_outputs(study: Study, outputs: Any) -> list[str]:
    return select_outputs(study.layout, outputs, study.objective_outputs)


def known_advice(study: Study, plan: Plan, outputs: Any = None) -> list[Finding] | None:
    """The findings at these outputs, if they have been worked out for this recipe."""
    chosen = chosen_outputs(study, outputs)
    records = study.reports.advice.get(_key(study, plan, chosen))
    if records is None and not study.has_model and chosen == study.objective_outputs:
        records = study.reports.advice.get((plan.setting.key, None))  # from a version 1 file, by that day's rules
    return None if records is None else [_from_record(record).made_for(plan) for record in records]


def _key(study: Study, plan: Plan, outputs: Sequence[str]) -> tuple[int, str]:
    """Recipes that quantize alike may differ in what was chosen by hand, and so in their fixes."""
    scope = ascii((study.objective.name, list(outputs), [_plain(edit) for edit in plan.recipe.edits]))
    return plan.setting.key, hashlib.blake2b(scope.encode(), digest_size=16).hexdigest()


def remember(study: Study, plan: Plan, outputs: Sequence[str], findings: Sequence[Finding]) -> None:
    """Keep them as lists, dicts, texts and numbers, which a saved analysis can hold."""
    study.reports.advice[_key(study, plan, outputs)] = [
        dataclasses.asdict(finding)
        | {name: [_plain(edit) for edit in getattr(finding, name)] for name in ("edits", "replaces")}
        for finding in findings
    ]


def finding_of(study: Study, plan: Plan, row: Any) -> Finding:
    """The finding behind a row of any table that this study gave. Rows are known by their content alone."""
    cells = _cells(row)
    earlier = [_from_record(each) for records in reversed(list(study.reports.advice.values())) for each in records]
    for findings in (known_advice(study, plan) or [], earlier):
        matches = [each for each in findings if all(_same(getattr(each, k), v) for k, v in cells.items())]
        if matches and (len(cells) == len(COLUMNS) or len({each.edits for each in matches}) == 1):
            return matches[0]
        if matches:
            raise QwidgetError("Several findings fit this row. Pass it with all the columns of advice().")
    raise QwidgetError("This row is not from this analysis's advice(), or it was changed. Call advice() again.")


def _cells(row: Any) -> dict[str, Any]:
    given = row
    if isinstance(row, pd.DataFrame) and len(row) == 1:
        row = row.iloc[0]
    if hasattr(row, "_asdict"):
        row = row._asdict()
    elif isinstance(row, tuple) and len(row) in (len(COLUMNS), len(COLUMNS) + 1):  # with or without the index
        row = dict(zip(COLUMNS, row[-len(COLUMNS) :], strict=True))
    if not isinstance(row, Mapping | pd.Series) or not any(name in row for name in ("cause", "message", "fix")):
        what = f"{len(given)} rows" if isinstance(given, pd.DataFrame) else f"a {type(given).__name__}"
        raise QwidgetError(f"apply takes one row of advice(), such as advice().iloc[0]; got {what}.")
    return {column: row[column] for column in COLUMNS if column in row}


def _same(ours: str | float, theirs: Any) -> bool:
    if isinstance(ours, str):
        return isinstance(theirs, str) and ours == theirs
    gain = float(pd.to_numeric(theirs, errors="coerce"))
    return math.isnan(gain) if math.isnan(ours) else math.isclose(ours, gain, abs_tol=0.5)  # it may be rounded


def _plain(edit: Edit) -> dict[str, Any]:
    changes = edit.changes | ({"observer": edit.observer.spec} if edit.observer else {})
    lists = {name: list(value) for name, value in changes.items() if isinstance(value, tuple)}
    return {"op": edit.op, "stub": edit.stub} | changes | lists


def _from_record(record: Mapping[str, Any]) -> Finding:
    edits: dict[str, Any] = {name: tuple(Edit(**each) for each in record[name]) for name in ("edits", "replaces")}
    return Finding(**{column: record[column] for column in COLUMNS}, **edits)
