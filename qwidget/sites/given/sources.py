"""Choosing the source of an analysis's sites."""

from qwidget.errors import QwidgetError
from qwidget.model.float_model import FloatModel
from qwidget.numerics.observers import ObserverSpec
from qwidget.sites.backend import BACKENDS, PREPARED, Backend
from qwidget.sites.given.checkpoints.source import CheckpointSource
from qwidget.sites.given.prepared.preparation import Preparation
from qwidget.sites.given.prepared.source import Prepared
from qwidget.sites.given.source import Placed, Source


def source_for(float_model: FloatModel, backend: Backend, observer: ObserverSpec, quantized: object = None) -> Source:
    preparation = Preparation(float_model)
    if quantized is not None:
        if preparation.quantizers:
            raise QwidgetError(
                "With quantized=, the model is the float original. This one holds quantizers of its own."
            )
        return CheckpointSource(float_model, quantized, backend)
    if preparation.quantizers:
        return Prepared(preparation, overrules=backend not in (BACKENDS["symmetric"], PREPARED) or observer != "minmax")
    if backend == PREPARED:
        raise QwidgetError(
            "The recipe was made for a prepared model, and this one holds no quantizers. "
            'Pass the prepared model, or name a "backend" in the recipe to make the same edits on top of that.'
        )
    return Placed(float_model, backend)
