"""The analysis in a few lines of text, from what is known already."""

import math
from collections import Counter

import pandas as pd

from qwidget.numerics.metrics import NSR
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.plan import Plan
from qwidget.reports.error import error_table, scores_classes
from qwidget.reports.given import check_notes, provenance_lines
from qwidget.reports.sites import coverage, expert_notes, scheme_notes
from qwidget.reports.sweep import Sweep
from qwidget.reports.verdict import verdict
from qwidget.sites.layout import Origin, Output
from qwidget.study.study import Study

_TOP_ROWS = 5
_OUTPUTS_SHOWN = 6
_GAPS_NAMED = 3
_CAVEATS_NAMED = 2
# For the recipe itself, and for cells of its sweep.
_CAVEATS = {
    "failure": (
        "Quantized, the model fails ({}), so its error has no number.",
        "Quantized, the model fails ({}) in parts of the sweep; those cells are empty.",
    ),
    "shape": (
        "Quantized, {}. Tensors of different shapes have no error: return the values from before the selection with "
        "forward=, or judge them with a task_metric.",
        "In parts of the sweep, {}; those cells are empty, and rank as the worst.",
    ),
    "task": ("{} The task metric has no number.", "{} The task metric has no number in parts of the sweep."),
}


def source_words(study: Study, plan: Plan) -> str:
    """Where the quantizers come from."""
    if (theirs := study.description.provenance) is not None:
        return f"against {theirs.name}"
    if Origin.PREPARED in plan.layout.origins:
        return "prepared, with its own quantizers"
    return f"{plan.backend.name} backend, {parse_observer(plan.recipe.observer)} observer"


def summary(study: Study, plan: Plan) -> str:
    description, recipe = study.description, plan.recipe
    dtypes = ", ".join(
        f"{count} {name}" for name, count in Counter(plan.dtype(s).name for s in plan.layout.sites).items()
    )
    lines = [
        f"{description.model}: {source_words(study, plan)}, {_count(len(plan.layout.sites), 'site')}"
        f"{f' ({dtypes})' if dtypes else ''}, {_count(len(recipe.edits), 'edit')}",
        f"{_count(description.batches, 'batch', 'batches')}, {_count(description.samples, 'sample')}, "
        f"called as {description.binding}",
        *provenance_lines(study),
        *_error_lines(study, plan),
        *_worst_site_lines(study, plan),
    ]
    if found := notes(study, plan):
        lines += ["", *(f"Note: {note}" for note in found)]
    return "\n".join(lines)


def notes(study: Study, plan: Plan) -> list[str]:
    """What a reader must know to trust the numbers."""
    found = [*check_notes(study), *study.description.notes]
    if gaps := study.layout.gaps:
        names = ", ".join(gap.op_name for gap in gaps[:_GAPS_NAMED]) + ", ..." * (len(gaps) > _GAPS_NAMED)
        found.append(f"Partly or wholly in float: {_count(len(gaps), 'op')} ({names}). See coverage().")
    found += [f"Fallback: {gap.reason}." for gap in coverage(study, plan) if gap.op_type == "fallback"]
    found += expert_notes(study, plan)
    found += scheme_notes(plan)
    found += caveat_notes(study, plan)
    if study.live is not None and study.live.float_model.has_changed:
        found.append("The model's weights have changed since analyze(). Every number describes them as they were.")
    return found


def caveat_notes(study: Study, plan: Plan) -> list[str]:
    """Why numbers are missing under this plan. A sweep's caveats are told only where the plan has none of the kind."""
    floats = [each for each in study.caveats.of(study.reference.key) if each.kind == "task" and not each.in_sweep]
    caveats = sorted(dict.fromkeys([*floats, *study.caveats.of(plan.setting.key)]), key=lambda each: each.in_sweep)
    found = []
    for kind, words in _CAVEATS.items():
        if same := [each for each in caveats if each.kind == kind]:
            texts = [each.text for each in same if each.in_sweep == same[0].in_sweep]
            text = "; ".join(texts[:_CAVEATS_NAMED]) + "; ..." * (len(texts) > _CAVEATS_NAMED)
            found.append(words[same[0].in_sweep].format(texts[0] if kind == "task" else text))
    return found


def _error_lines(study: Study, plan: Plan) -> list[str]:
    score = study.known(plan.setting.key)
    if score is None:
        return []
    table = error_table(study, score)
    outputs = plan.layout.outputs
    shown = [output for output in outputs if output.is_main][:_OUTPUTS_SHOWN] or outputs[:1]
    lines = ["", "Quantized against float:"]
    for output in shown:
        has_number = not math.isnan(score.of(NSR)[outputs.index(output)])
        words = (
            _figures(plan, output, table.loc[output.name]) if has_number else f"no number, {_why(study, plan, output)}"
        )
        lines.append(f"  output {output.name}: {words}")
    if len(table) > len(shown):
        lines.append(f"  and {_count(len(table) - len(shown), 'more output')}; see error()")
    if "task_metric" in table:
        ours, floats = (
            "no number" if math.isnan(value) else f"{value:.4g}"
            for value in (table.task_metric.iloc[0], table.task_metric_float.iloc[0])
        )
        lines.append(f"  {'perplexity' if study.evaluator.is_perplexity else 'task metric'}: {ours} (float: {floats})")
    return [*lines, f"  verdict by these figures: {verdict(study, plan, score)}"]


def _figures(plan: Plan, output: Output, row: pd.Series) -> str:
    if not output.is_float:
        return f"mismatch {row.mismatch:.1%}"
    parts = [f"SQNR {row.SQNR:.1f} dB", f"L1 {row.L1:.3g}", f"COSINE {row.COSINE:.5f}"]
    if not math.isnan(row.get("KL", math.nan)):
        parts.insert(0, f"KL {row.KL:.3g}")
    if scores_classes(plan.layout, output):
        parts.append(f"top-1 agreement {row.top1_agreement:.0%}")
    return ", ".join(parts)


def _why(study: Study, plan: Plan, output: Output) -> str:
    own = [each for each in study.caveats.of(plan.setting.key) if not each.in_sweep]
    if any(each.kind == "shape" and each.text.startswith(f"output {output.name} changes") for each in own):
        return "since its shape changes"
    if any(each.kind == "non_finite" and each.text.startswith(f"output {output.name} ") for each in own):
        return "since the float model gives NaN or infinity"
    if any(each.kind == "failure" for each in own):
        return "since the model fails"
    return "since no batch gives it in one shape in both models"


def _worst_site_lines(study: Study, plan: Plan) -> list[str]:
    if len(study.scores) + len(study.estimates) <= 2:  # no sweep has begun
        return []
    lines = []
    metric = study.objective.metric
    for output in study.objective_outputs[:2]:  # one at a time, since only one may have been estimated
        table = Sweep(study, plan, outputs=[output], variants=["clip", "round"], metrics=metric).table()
        for variant in ("current", "clip", "round"):
            table[f"{variant}_value"] = table[f"{variant}_{metric.name}"]
        known = table[table.current_value.notna()]
        top = known[known.current_value != (math.inf if metric.higher_is_better else 0)].head(_TOP_ROWS)
        if top.empty:
            continue
        partial = f" ({len(known)} of {len(plan.layout.sites)} swept)" * (len(known) < len(plan.layout.sites))
        lines += ["", f"Worst sites for output {output}, each quantized alone{partial}:"]
        width = top.op_name.str.len().max()
        for row in top.itertuples():
            clips = (row.clip_value - row.round_value) * (-1 if metric.higher_is_better else 1)
            cause = "clipping" if clips > 0 else "rounding" if clips <= 0 or row.clip_value == row.round_value else ""
            value = f"{row.current_value:5.1f} dB" if metric.higher_is_better else f"KL {row.current_value:<8.3g}"
            words = f"{row.op_name:<{width}}  {row.fake_stub_type:<6}  {row.dtype:<6}  {value}  {cause}"
            lines.append(f"  {words}{'' if row.exact else ' (estimate)'}".rstrip())
    return lines


def _count(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
