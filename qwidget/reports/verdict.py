"""Whether the whole model's error is good, in one word. The dashboard, the summary and the report all say this one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qwidget.numerics.metrics import KL, SQNR, TASK, TOP1
from qwidget.recipes.plan import Plan
from qwidget.reports.error import scores_classes
from qwidget.simulation.scoring.scores import Score
from qwidget.study.study import Study

GRADES = ("Excellent", "Good", "Fair", "Poor", "Ruined")
UNKNOWN, SUSPECT, FLOAT = "Unknown", "Suspect", "Float"
_HIDDEN_CAUSES = ("mixed_range_concat", "zero_input", "runtime_gap")  # faults whose harm the figures do not show


class _Scale(NamedTuple):
    """The worst value of one figure that still earns each grade but the last."""

    name: str
    limits: tuple[float, float, float, float]
    form: str

    def judge(self, value: float, output: str | None) -> "Verdict":
        higher_is_better = self.limits[0] > self.limits[1]
        missed = sum(value < limit if higher_is_better else value > limit for limit in self.limits)
        if missed <= GRADES.index("Good"):  # Praise names the limit that is met, and blame the one that is missed.
            return Verdict(GRADES[missed], f"{self.name} {'≥' if higher_is_better else '≤'} {self.texts[missed]}")
        reason = f"{self.name} {'<' if higher_is_better else '>'} {self.texts[missed - 1]}"
        return Verdict(GRADES[missed], reason, output)

    @property
    def texts(self) -> list[str]:
        return [self.form.format(limit).replace(".0%", "%") for limit in self.limits]


# Advice looks for a cause wherever SQNR or KL is less than good.
_SQNR = _Scale("SQNR", (40, 25, 18, 10), "{:g} dB")
_KL = _Scale("KL", (0.001, 0.01, 0.1, 1), "{:g}")
_TOP1 = _Scale("top-1", (0.99, 0.95, 0.8, 0.5), "{:.1%}")
_TASK = _Scale("task loss", (0.001, 0.01, 0.1, 0.5), "{:.1%}")
RULE = (
    "A rule of thumb, in which the worst figure decides. The limits of Excellent, Good, Fair and Poor are: "
    + "; ".join(f"{scale.name} {', '.join(scale.texts)}" for scale in (_SQNR, _KL, _TOP1, _TASK))
    + ". Task loss is the share by which the task metric is worse than float's."
)


class Verdict(NamedTuple):
    word: str
    reason: str  # the limit that decided
    output: str | None = None  # where that limit was missed

    def __str__(self) -> str:
        return f"{self.word} ({self.reason}{'' if self.output is None else f' at output {self.output}'})"


def verdict(
    study: Study, plan: Plan, score: Score, outputs: Sequence[str] | None = None, causes: Iterable[str] = ()
) -> Verdict:
    """The grade of the worst figure in `score`, which is that of `plan`, at `outputs` or else the objective's.

    `causes` are those that advice has found, if it has run.
    """
    if not score.has([SQNR, TOP1, study.objective.metric]):
        return Verdict(UNKNOWN, "not measured")
    if any(each.kind == "failure" and not each.in_sweep for each in study.caveats.of(plan.setting.key)):
        return Verdict(GRADES[-1], "the model fails")
    if not (plan.setting.quantizers or study.description.has_baseline):
        return Verdict(FLOAT, "no site is quantized")
    found = [
        Verdict(UNKNOWN, f"no {scale.name}", output) if math.isnan(value) else scale.judge(value, output)
        for scale, value, output in _figures(study, score, outputs or study.objective_outputs)
    ]
    found += [Verdict(SUSPECT, "a hidden fault") for cause in causes if cause in _HIDDEN_CAUSES]
    # A doubt forbids praise, but does not hide that another figure is bad.
    order = (*GRADES[:3], UNKNOWN, SUSPECT, *GRADES[3:])
    return max(found, key=lambda each: order.index(each.word))


def _figures(study: Study, score: Score, names: Sequence[str]) -> Iterator[tuple[_Scale, float, str | None]]:
    layout = study.layout
    for name, position in zip(names, layout.output_positions(names), strict=True):
        if study.objective.metric == KL and name in study.objective_outputs:
            yield _KL, score.of(KL)[position], name  # Unlike top-1, it knows that a near tie matters little.
            continue
        yield _SQNR, score.of(SQNR)[position], name
        if scores_classes(layout, layout.outputs[position]):
            yield _TOP1, score.of(TOP1)[position], name
    if score.has([TASK]) and (baseline := study.known(study.reference.key, [TASK])):
        ours, floats = float(score.of(TASK)[0]), float(baseline.of(TASK)[0])
        worse_by = floats - ours if study.evaluator.task_as_metric.higher_is_better else ours - floats
        if floats:  # nothing is a share of zero
            yield _TASK, worse_by / abs(floats), None
