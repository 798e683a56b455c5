"""A study's cached results, to and from their records."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from qwidget.numerics.metrics import METRICS, MISMATCH, REDUCTIONS, TASK, Metric
from qwidget.recipes.recipe_text import from_entry
from qwidget.reports import compare
from qwidget.reports.local import LOCAL_COLUMNS
from qwidget.simulation.scoring.evaluator import STANDARD
from qwidget.simulation.scoring.scores import Caveat, Score
from qwidget.sites.layout import SiteId
from qwidget.storage.saved import schema
from qwidget.storage.saved.layout import histogram_record, read_statistics
from qwidget.study.study import Study

_BUILT_IN = {**METRICS, MISMATCH.name: MISMATCH}


def results_record(study: Study) -> schema.Results:
    reports = study.reports  # a dashboard may be adding to them, so each kind is copied before it is read
    local = dict(reports.local)
    return schema.Results(
        measured=_score_records(dict(study.scores)),
        estimated=_score_records(dict(study.estimates)),
        doubtful=[_hex(key) for key in sorted(study.doubtful)],
        per_layer=[
            schema.PerLayer(_hex(key), _table_record(table), batch, split)
            for (key, batch, split), table in dict(reports.per_layer).items()
        ],
        local=schema.LocalErrors(
            [(name, stub, _hex(key)) for (name, stub), key in local],  # type: ignore[misc]
            LOCAL_COLUMNS,
            np.array(list(local.values()), np.float64).reshape(-1, len(LOCAL_COLUMNS)),
        ),
        caveats=tuple((_hex(key), *each) for key, found in study.caveats.items() for each in found),
        advice=tuple(
            schema.Advice(_hex(key), [_finding_record(each) for each in findings], scope)
            for (key, scope), findings in dict(reports.advice).items()
        ),
        evaluation=tuple(
            schema.Rescaled(site, rescales, histogram_record(found))  # type: ignore[arg-type]
            for (site, rescales), found in dict(reports.evaluation).items()
        ),
    )


def read_results(record: schema.Results, study: Study, *, without: Iterable[Metric] = ()) -> None:
    """Put the saved results into `study`, less the values of the metrics in `without`."""
    outputs = len(study.layout.outputs)
    for key, score in _read_scores(record.measured, outputs, (*STANDARD, study.objective.loss), set(without)).items():
        study.scores.merge(key, score)
    for key, score in _read_scores(record.estimated, outputs, (), set()).items():
        study.estimates.merge(key, score)
    for name, kind, text, in_sweep in record.caveats:
        if kind != "task" or TASK not in without:
            study.caveats.add(int(name, 16), [Caveat(kind, text, in_sweep)])
    study.doubtful.update(int(key, 16) for key in record.doubtful)
    for each in record.per_layer:
        table = _read_table(each.table).reindex(columns=compare.COLUMNS + compare.EXTRA_COLUMNS)
        study.reports.per_layer[int(each.key, 16), each.batch, each.split] = table
    local = pd.DataFrame(record.local.values, columns=record.local.columns).reindex(columns=LOCAL_COLUMNS)
    for (name, stub, token), values in zip(record.local.rows, local.to_numpy().tolist(), strict=True):
        study.reports.local[SiteId(name, stub), int(token, 16)] = values
    for seen in record.evaluation:
        study.reports.evaluation[SiteId(*seen.site), seen.rescales] = read_statistics(seen.statistics)
    for advice in record.advice:
        study.reports.advice[int(advice.key, 16), advice.scope] = [_read_finding(each) for each in advice.findings]


def _hex(key: int) -> str:
    return f"{key:032x}"


def _score_records(scores: Mapping[int, Score]) -> list[schema.Scores]:
    """A user's function cannot be stored, and its values mean nothing without it."""
    groups: dict[tuple[tuple[Metric, ...], frozenset[Metric]], list[int]] = {}
    for key, score in scores.items():
        groups.setdefault((score.metrics, score.without_caches), []).append(key)
    records = []
    for (metrics, without_caches), keys in groups.items():
        kept = [position for position, metric in enumerate(metrics) if metric.function is None]
        values = np.stack([scores[key].values[kept] for key in keys])
        names = tuple(metrics[each].name for each in kept)
        partial = tuple(metrics[each].name for each in kept if metrics[each] in without_caches)
        records.append(schema.Scores(names, list(map(_hex, keys)), values, partial))
    return records


def _read_scores(
    records: Iterable[schema.Scores], outputs: int, expected: Iterable[Metric], without: set[Metric]
) -> dict[int, Score]:
    scores = {}
    for record in records:
        metrics = [_BUILT_IN.get(name) for name in record.metrics]
        shape = len(record.keys), len(metrics), outputs, len(REDUCTIONS)
        if record.values.shape != shape or not set(expected) <= set(metrics):
            raise ValueError("scores are missing")
        kept = {position: each for position, each in enumerate(metrics) if each and each not in without}
        named = tuple(kept.values())
        without_caches = frozenset(each for each in named if each.name in record.without_caches)
        for key, values in zip(record.keys, record.values[:, list(kept)], strict=True):
            scores[int(key, 16)] = Score(named, values, without_caches)
    return scores


def _finding_record(finding: Mapping[str, Any]) -> schema.Finding:
    fields = {name: finding[name] for name in schema.Finding.__struct_fields__}
    fields["gain_db"] = np.array(finding["gain_db"], np.float64)
    return schema.Finding(**fields)


def _read_finding(record: schema.Finding) -> dict[str, Any]:
    for number, entry in enumerate([*record.edits, *record.replaces], 1):
        from_entry(entry, number)  # a bad one is refused now, not when it is applied
    return msgspec.structs.asdict(record) | {"gain_db": float(record.gain_db.item())}


def _table_record(table: pd.DataFrame) -> schema.Table:
    record = schema.Table(list(table.columns), {}, {})
    for name in record.columns:
        if pd.api.types.is_numeric_dtype(table[name]):
            record.numbers[name] = table[name].to_numpy()
        else:
            record.others[name] = [None if isinstance(x, float) and math.isnan(x) else x for x in table[name]]
    return record


def _read_table(record: schema.Table) -> pd.DataFrame:
    cells = record.numbers | record.others
    return pd.DataFrame({name: cells[name] for name in record.columns})
