"""The report's two tables, as the script takes them. Columns keep the names that they have in Python."""

import math
from typing import Any

import pandas as pd

Column = dict[str, Any]

_METRICS: dict[str, tuple[str, Column]] = {
    "SQNR": ("Signal over noise in dB; higher is better", {"format": "db"}),
    "KL": ("The divergence of the predicted distribution from float's; 0 is a match", {"descending": True}),
    "L1": ("The mean absolute difference", {"descending": True}),
    "COSINE": ("Cosine similarity; 1 is a match", {"format": "cosine"}),
    "ATOL": ("The largest absolute difference", {"descending": True}),
}
_VARIANTS = {
    "current": "only this site quantized, as the recipe has it",
    "clip": "only this site clamped to its range, not rounded",
    "round": "only this site rounded to its grid, not clamped",
    "qint8-qint16": "this site alone at qint8, less the same at qint16",
    "cumulative": "this site and all before it quantized, without the edits",
    "tuned_cumulative": "this site and all before it quantized, with the edits",
}
_PLAIN: dict[str, Column] = {
    "op_name": {"label": "op", "kind": "name"},
    "fake_stub_type": {"label": "site", "width": 64, "help": "The op's output, its weight or its input."},
    "op_type": {"label": "type", "width": 96},
    "dtype": {"width": 64},
    "given": {"width": 56, "help": "◆ where the site is still as the other tool quantized it."},
    "output": {"help": "The model output that the row's error is measured at."},
    "flops": {"format": "count", "descending": True, "help": "Multiply-accumulates for one batch."},
    "flops_share": {"format": "percent", "descending": True},
    "max_qscale_diff": {"descending": True, "help": "ATOL in steps of the grid; about 0.5 is rounding alone."},
    "advice": {"width": 220, "descending": True},
}
_FITTED = {"op_name": 330, "output": 150}  # as wide as their texts, up to so many pixels
_BARS = {"current": {}, "clip": {"tone": "clip"}, "round": {"tone": "round"}, "": {}}  # by variant


def sensitivity_table(table: pd.DataFrame, objective: str) -> dict[str, Any]:
    shown = ["op_name", "fake_stub_type", "op_type", "dtype", *["given"] * ("given" in table)]
    shown += ["output"] * (table.output.nunique() > 1)
    shown += [f"{variant}_{objective}" for variant in ("current", "clip", "round", "qint16")]
    shown.append("current_L1" if objective == "SQNR" else "current_SQNR")
    sort = {"key": f"current_{objective}", "descending": objective == "KL"}
    return {"label": "Sensitivity", "sort": sort, **_table(table, shown, objective)}


def layers_table(table: pd.DataFrame) -> dict[str, Any]:
    shown = ["op_name", "dtype", "SQNR", "L1", "COSINE", "ATOL", "max_qscale_diff", "advice"]
    return {"label": "Per layer", **_table(table, shown, "SQNR")}


def _table(table: pd.DataFrame, shown: list[str], barred: str) -> dict[str, Any]:
    names = [*shown, *(name for name in table if name not in shown and name != "exact" and table[name].notna().any())]
    return {
        "columns": [_column(name, table[name], barred) | {"hidden": name not in shown} for name in names],
        "cells": {
            name: [json_cell(value) for value in table[name].tolist()] for name in (*names, "exact") if name in table
        },
    }


def _column(name: str, cells: pd.Series, barred: str) -> Column:
    """Only the metric `barred` gets bars, since a table draws them all to one scale."""
    column: Column = {"key": name, "kind": "number" if pd.api.types.is_numeric_dtype(cells) else "text"}
    variant, _, metric = name.rpartition("_")
    if metric in _METRICS:
        meaning, style = _METRICS[metric]
        where = f"At the model's output, with {_VARIANTS.get(variant, f'only this site at {variant}')}."
        column |= style | {"help": f"{meaning}. {where if variant else 'At this op, with the whole model quantized.'}"}
    if name in _FITTED:
        column["width"] = min(7 * max(map(len, [name, *cells])) + 24, _FITTED[name])
    if metric == barred and variant in _BARS:
        column |= {"bar": "sqnr" if metric == "SQNR" else "linear", "width": 132, **_BARS[variant]}
    return column | _PLAIN.get(name, {})


def json_cell(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, float):
        return None if math.isnan(value) else str(value) if math.isinf(value) else float(f"{value:.9g}")
    return " × ".join(map(str, value)) if isinstance(value, tuple) else value
