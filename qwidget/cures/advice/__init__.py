"""Findings: what is wrong with a plan, why, and the edits that mend it.

    findings = finish(advice(study, plan))  # a Job[list[Finding]], best first, cached for the plan
    known_advice(study, plan)  # the cached findings or None; it runs nothing
    history.edit(finding.applied_to, finding.label)  # raises QwidgetError if it has no edits, or they are stale

A `Finding` has the table's `COLUMNS` as attributes, and `edits`, which is empty where no edit can help.
"""

from qwidget.cures.advice.findings import COLUMNS, Finding, advice_table, finding_of, known_advice
from qwidget.cures.advice.ranking import advice

__all__ = ["COLUMNS", "Finding", "advice", "advice_table", "finding_of", "known_advice"]
