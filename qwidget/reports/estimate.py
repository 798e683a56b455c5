"""First-order estimates of single-site error: a few backward passes serve every site and variant."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from qwidget.errors import is_out_of_memory
from qwidget.jobs import Job, Progress, part_of
from qwidget.model.environment import measuring
from qwidget.numerics import metrics, objectives
from qwidget.numerics.metrics import Metric, Sums
from qwidget.numerics.objectives import Objective
from qwidget.reports.probes import Probes
from qwidget.reports.projection import Cells, Found, Projection
from qwidget.simulation.scoring.scores import Score
from qwidget.study.study import Study

METRICS = (metrics.L1, metrics.ATOL, metrics.MSE, metrics.COSINE, metrics.NSR, metrics.SQNR)
"""What plain probes tell. KL has probes of its own."""

_VIEWS = 8  # random probes x samples in a batch
_CHEAP_FLOPS = 1e8  # a pass over so small a model takes milliseconds

OnDraft = Callable[[Mapping[int, Score]], None]


def can_estimate(wanted: Iterable[Metric]) -> bool:
    return all(metric in (*METRICS, metrics.KL) for metric in wanted)


def estimate(
    study: Study, cells: Cells, outputs: Sequence[str], wanted: Sequence[Metric] = (), on_draft: OnDraft | None = None
) -> Job[None]:
    """Fill `study.estimates` for the settings of each site. Cells that gradients cannot tell stay empty.

    They get the metrics in `wanted`, by default the objective's loss. `on_draft` is given rougher scores by key as
    they come: after one probe for the first setting of each site, and then after each batch but the last.
    """
    if not cells:
        return
    wanted = wanted or [study.objective.loss]
    aims = [aim for aim in (objectives.KL, objectives.SQNR) if not set(wanted).isdisjoint(_told_by(aim))]
    groups = {
        study.layout.tied[site][0]: list({each.key: each for each in row}.values()) for site, row in cells.items()
    }
    yield from part_of(study.fit_weights(each for row in groups.values() for each in row), 0, 1, 0)
    found: Found = {each.key: {} for row in groups.values() for each in row}
    for index in range(study.batches):
        job = _estimate_batch(study, index, groups, outputs, aims, None if index else on_draft)
        try:
            more = yield from part_of(job, index, study.batches)
        except (RuntimeError, TypeError, NotImplementedError) as error:  # an op without a gradient
            if is_out_of_memory(error):
                raise
            more = {}
        if not more:
            return
        found = {key: parts for key, parts in found.items() if key in more}
        for key, parts in found.items():
            for name, part in more[key].items():
                parts.setdefault(name, []).extend(part)
        if on_draft and index + 1 < study.batches:
            on_draft(_scores(study, found, aims))
    for key, score in _scores(study, found, aims).items():
        study.estimates.merge(key, score)


def _told_by(aim: Objective) -> Sequence[Metric]:
    return METRICS if aim.loss in METRICS else [aim.loss]


def _scores(study: Study, found: Found, aims: Sequence[Objective]) -> dict[int, Score]:
    names = [output.name for output in study.layout.outputs]

    def score(parts: Mapping[tuple[Objective, str], list[Sums]]) -> Score:
        each = [Score.from_sums([parts.get((aim, name), []) for name in names], _told_by(aim)) for aim in aims]
        return each[0] if len(each) == 1 else each[0].over(each[1])

    return {key: score(parts) for key, parts in found.items()}


def _estimate_batch(
    study: Study, index: int, groups: Cells, outputs: Sequence[str], aims: Sequence[Objective], on_draft: OnDraft | None
) -> Job[Found]:
    example = study.examples[index]
    tape, samples = example.tape, example.batch.size
    if any(study.evaluator.is_broken(example.non_finite, name) for name in outputs):
        return {}
    if example.own:  # gradients know nothing of the distance to a baseline
        return {}
    with measuring(study.device):
        if (passes := study.simulator.replayer.for_gradients(index, example)) is None:
            return {}
        probes: list[Probes] = []
        for aim in aims:
            random = _random_probes(study, samples, groups, is_aside=len(aims) > 1 and aim != study.objective)
            for name in (name for name in outputs if name in example.outputs):
                x, first = example.outputs[name], probes[-1].numbers.stop if probes else 0
                real = example.padding.positions(name, x)
                probes.append(Probes.of(name, aim, x, real, samples, random, index).after(first))
    yield Progress(0, 1)
    projection = Projection(study, tape, samples, passes, probes)
    if on_draft:
        draft = projection.run({site: row[:1] for site, row in groups.items()}, probes_each=1)
        on_draft(_scores(study, (yield from part_of(draft, 0, 4)), aims))
    return (yield from part_of(projection.run(groups), bool(on_draft), 4, 4 - bool(on_draft)))


def _random_probes(study: Study, samples: int, groups: Cells, *, is_aside: bool) -> int:
    """Each costs a backward pass, which matters less beside many variants. Each sample is a view of its own."""
    if sum(op.flops for op in study.layout.ops) < _CHEAP_FLOPS:
        return 8
    if is_aside:  # these metrics stand beside the one that ranks
        return 1
    least = 2 if max(map(len, groups.values())) >= 3 else 1
    return min(max(math.ceil(_VIEWS / max(samples, 1)), least), 3)
