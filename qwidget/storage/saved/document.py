"""Saving an analysis, and opening one without its model."""

import dataclasses
import itertools
from typing import Any, cast

from qwidget.errors import QwidgetError
from qwidget.files import PathLike, parse_target
from qwidget.jobs import Job, Progress, part_of
from qwidget.numerics.objectives import OBJECTIVES
from qwidget.numerics.observers import parse_observer
from qwidget.recipes import recipe_text
from qwidget.recipes.edit import Edit
from qwidget.recipes.history import Entry, History
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.reports.compare import compare_per_layer
from qwidget.reports.detail import gather_statistics
from qwidget.reports.error import whole_model
from qwidget.reports.local import local_error
from qwidget.simulation.fingerprint import PARTS, Fingerprint, take_fingerprint
from qwidget.simulation.running.padding import ByShape, PaddingMask
from qwidget.simulation.scoring.evaluator import Evaluator
from qwidget.simulation.scoring.scores import Caveat
from qwidget.sites.given.source import Provenance
from qwidget.sites.layout import Origin
from qwidget.storage.saved import archive, schema
from qwidget.storage.saved.given import check_record, read_check
from qwidget.storage.saved.layout import op_record, output_record, read_factory, read_layout, site_records
from qwidget.storage.saved.repairs import read_repairs, repairs_record
from qwidget.storage.saved.results import read_results, results_record
from qwidget.study.study import Description, Study


def save(study: Study, history: History, path: PathLike) -> Job[None]:
    parse_target(path)
    entries, position = history.snapshot()
    if study.live is not None:
        yield from part_of(study.fit_transforms(*(plan for plan, _ in entries)), 0, 2, 0)
        yield from part_of(_work_out_basics(study, entries[position].plan), 0, 2)
        study.fingerprint = study.fingerprint or dataclasses.replace(
            take_fingerprint(study.live), calibration=study.calibration_batches.digests()
        )
    yield Progress(1, 2)
    layout = study.layout
    document = schema.Document(
        format=schema.FORMAT,
        version=schema.VERSION,
        subject=_subject_record(study),
        ops=[op_record(op) for op in layout.ops],
        sites=site_records([entries[position].plan, *(plan for plan, _ in reversed(entries))]),
        outputs=[output_record(output) for output in layout.outputs],
        gaps=[(gap.op_name, gap.op_type, gap.reason) for gap in layout.gaps],
        history=_history_record(entries, position),
        results=results_record(study),
        repairs=repairs_record(study, [plan for plan, _ in entries]),
    )
    archive.write(path, document)


def _work_out_basics(study: Study, plan: Plan) -> Job[None]:
    """What a reader expects and a few forward passes give. A sweep is saved as far as it has got."""
    yield from part_of(whole_model(study, plan), 0, 4)
    if not study.calibration_batches.is_evaluation:  # or else the histograms of calibration are the same
        yield from part_of(gather_statistics(study, plan, plan.layout.sites), 1, 4)
    try:
        yield from part_of(local_error(study, plan, plan.layout.sites), 2, 4)
        yield from part_of(compare_per_layer(study, plan, split=True), 3, 4)
    except QwidgetError:
        if not study.has_failed:  # a model that quantization breaks has no such table, and is still worth saving
            raise


def _subject_record(study: Study) -> schema.Subject:
    description, fingerprint = study.description, study.fingerprint
    mask = study.evaluator.padding_mask
    assert fingerprint is not None
    return schema.Subject(
        model=description.model,
        batches=description.batches,
        samples=description.samples,
        binding=description.binding,
        tensor_digests=fingerprint.tensors,
        batch_digests=fingerprint.batches,
        answers=fingerprint.answers,
        signed_sums=fingerprint.signed_sums,
        calibration_digests=fingerprint.calibration,
        notes=description.notes,
        expert_tokens=dict(description.expert_tokens),
        is_prepared=Origin.PREPARED in study.layout.origins,
        provenance=description.provenance,
        check=check_record(description.check),
        has_baseline=description.has_baseline,
        padding_mask=str(mask) if mask else None,
        padding_rule="counted" if mask is False else "by_shape" if isinstance(mask, ByShape) else "followed",
        fallbacks=tuple(study.fallbacks),
        objective=cast(Any, study.objective.name),
        higher_is_better=study.evaluator.higher_is_better,
        task_metric="perplexity" if study.evaluator.is_perplexity else None,
    )


def _history_record(entries: list[Entry], position: int) -> schema.History:
    numbers: dict[Edit, int] = {}
    by_identity: dict[int, int] = {}  # steps share most of their edits, and hashing one takes long

    def number(edit: Edit) -> int:
        if id(edit) not in by_identity:
            by_identity[id(edit)] = numbers.setdefault(edit, len(numbers))
        return by_identity[id(edit)]

    steps = [schema.Step(label, tuple(map(number, plan.edits.values()))) for plan, label in entries]
    start = recipe_text.to_document(entries[0].plan.start.recipe)
    return schema.History(start, [recipe_text.to_entry(edit) for edit in numbers], steps, position)


def open_saved(document: schema.Document) -> tuple[Study, History]:
    """The saved analysis, read-only."""
    layout, subject = read_layout(document), document.subject
    parts = len(subject.batch_digests), len(layout.outputs), PARTS
    if subject.answers.shape != (*parts, 2) or (subject.signed_sums is not None and subject.signed_sums.shape != parts):
        raise ValueError("the float model's answers are incomplete")
    observer = parse_observer(recipe_text.from_document(document.history.start).observer)
    study = Study(
        layout,
        read_factory(document.sites, layout, observer, None),
        Evaluator(
            layout, subject.task_metric, _padding_mask(subject), subject.higher_is_better, OBJECTIVES[subject.objective]
        ),
        Description(
            model=subject.model,
            batches=subject.batches,
            samples=subject.samples,
            binding=subject.binding,
            notes=subject.notes,
            expert_tokens=subject.expert_tokens,
            provenance=Provenance(*subject.provenance) if subject.provenance else None,
            check=read_check(subject.check),
            has_baseline=subject.has_baseline,
        ),
        live=None,
        saved_fallbacks=subject.fallbacks,
        fingerprint=Fingerprint(
            subject.tensor_digests,
            subject.batch_digests,
            subject.answers,
            subject.signed_sums,
            subject.calibration_digests,
        ),
    )
    read_results(document.results, study)
    read_repairs(document.repairs, study)
    history = read_history(document.history, study)
    study.caveats.add(history.plan.setting.key, (Caveat("failure", text, in_sweep=True) for text in subject.failures))
    return study, history


def _padding_mask(subject: schema.Subject) -> PaddingMask:
    if subject.padding_rule == "followed":
        return subject.padding_mask
    return False if subject.padding_mask is None else ByShape(subject.padding_mask)


def read_history(record: schema.History, study: Study) -> History:
    start = Plan(study.layout, study.factory, Recipe(*recipe_text.from_document(record.start))).start
    edits = [recipe_text.from_entry(entry, number) for number, entry in enumerate(record.edits, 1)]
    # Each edit is checked once, however many steps hold it.
    resolved = [[pair for pair in start.resolve(edit) if pair[1].changes] for edit in edits]
    entries = [
        Entry(
            start.with_resolved(dict(itertools.chain.from_iterable(map(resolved.__getitem__, step.edits)))), step.label
        )
        for step in record.steps
    ]
    return History.restored(entries, record.position, read_only=study.live is None)
