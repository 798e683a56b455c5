"""Carrying a saved analysis over to its model and data, once they are known to be the same."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from qwidget.errors import QwidgetError
from qwidget.numerics.metrics import TASK
from qwidget.numerics.observers import parse_observer
from qwidget.recipes.history import History
from qwidget.recipes.recipe_text import from_document
from qwidget.simulation import fingerprint
from qwidget.sites.layout import Layout
from qwidget.storage.saved import schema
from qwidget.storage.saved.document import read_history
from qwidget.storage.saved.layout import read_factory
from qwidget.storage.saved.repairs import read_repairs, resume_fitting
from qwidget.storage.saved.results import read_results
from qwidget.study.study import Study


def resume(document: schema.Document, saved: Study, fresh: Study, *, is_calibration_given: bool) -> History:
    """Give `fresh`, a new study of the model and data, the saved calibration and results."""
    assert saved.fingerprint is not None
    difference = (
        fingerprint.other_tensors(saved.fingerprint, fresh.simulator)
        or fingerprint.other_batches(saved.fingerprint, fresh.simulator)
        or _other_behaviour(document, saved, fresh)
    )
    if saved.evaluator.padding_mask != fresh.evaluator.padding_mask:
        difference = f"it was made with padding_mask={saved.evaluator.padding_mask!r}."
    if saved.description.has_baseline != fresh.description.has_baseline:
        difference = f"it was made {'with' if saved.description.has_baseline else 'without'} baseline=."
    if saved.objective != fresh.objective:
        difference = f"it was made with objective={saved.objective.name!r}."
    if difference:
        raise QwidgetError(
            f"The saved analysis cannot be resumed: {difference} Old and new numbers would mix. "
            "To start afresh from its recipe: qwidget.analyze(model, data, recipe=qwidget.load(path).recipe)."
        )
    # The saved scores follow what was taken for logits then.
    fresh.layout = dataclasses.replace(fresh.layout, outputs=saved.layout.outputs)
    fresh.evaluator = dataclasses.replace(fresh.evaluator, layout=fresh.layout)
    observer = parse_observer(from_document(document.history.start).observer)
    fits = fresh.factory.calibration.fits
    fresh.factory = read_factory(document.sites, fresh.layout, observer, fresh.simulator.weights.tensor)
    fresh.factory.calibration.fits = fits
    read_repairs(document.repairs, fresh)
    resume_fitting(saved, fresh, is_calibration_given=is_calibration_given)
    fresh.description, fresh.fingerprint = saved.description, saved.fingerprint
    fresh.saved_fallbacks = saved.saved_fallbacks
    # Nothing tells whether a function is the one from before, so a task metric is measured again.
    is_same_task = fresh.evaluator.task_metric is None or saved.evaluator.is_perplexity & fresh.evaluator.is_perplexity
    if document.version < 3 and fresh.examples[0].targets is not None:  # its perplexity had the labels out of step
        is_same_task = False
    read_results(document.results, fresh, without=[] if is_same_task else [TASK])
    return read_history(document.history, fresh)


def _other_behaviour(document: schema.Document, saved: Study, fresh: Study) -> str | None:
    assert saved.fingerprint is not None
    difference = _other_layout(saved.layout, fresh.layout) or fingerprint.other_answers(
        saved.fingerprint, fresh.simulator
    )
    if difference and document.version == 1 and fresh.simulator.examples[0].place is not None:
        return "the model keeps state between calls, which the release that saved this file did not carry along."
    return difference


def _ops(layout: Layout) -> Iterable[tuple[Any, ...]]:
    return ((op.name, op.op_type, op.fused, op.sources, tuple(op.shape)) for op in layout.ops)


def _sites(layout: Layout) -> Iterable[tuple[Any, ...]]:
    for site in layout.sites:
        grid = site.dtype, site.symmetric, site.per_channel, site.axis, site.min_scale
        yield (
            *site.id,
            tuple(site.shape),
            grid,
            layout.tied[site][0].id,
            site.folds is not None,
            site.group_size,
            site.dynamic,
            site.given and site.given.quantizer and site.given.quantizer.key,
            site.is_given,
            site.is_moved,
        )


def _outputs(layout: Layout) -> Iterable[tuple[Any, ...]]:
    return ((output.name, output.is_float) for output in layout.outputs)


def _other_layout(saved: Layout, fresh: Layout) -> str | None:
    parts: dict[str, Callable[[Layout], Iterable[tuple[Any, ...]]]] = {"op": _ops, "site": _sites, "output": _outputs}
    for kind, describe in parts.items():
        for old, new in itertools.zip_longest(describe(saved), describe(fresh)):
            if old != new and kind == "site" and any(site.is_given for site in (*saved.sites, *fresh.sites)):
                return f"it was made with another quantized model, or with none. They differ at {(old or new)[0]!r}."
            if old != new:
                return (
                    f"the model differs at the {kind} {(old or new)[0]!r}. Pass the same forward=, if there was one, "
                    "and calibration= too, with the same max_batches=, if its batches took other branches."
                )
    return None
