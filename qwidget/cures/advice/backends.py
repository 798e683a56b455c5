"""A poor transformer under a static backend, tried under the one that people ship for its kind."""

import collections
import dataclasses
import math

from qwidget.cures.advice.findings import Finding
from qwidget.cures.advice.unexplained import poor_outputs
from qwidget.cures.advice.wording import sentence
from qwidget.cures.harm import Meter, gain
from qwidget.jobs import Job
from qwidget.numerics.observers import Observer
from qwidget.numerics.statistics import Statistics
from qwidget.ops import kinds
from qwidget.recipes.calibration import Calibration
from qwidget.recipes.factory import QuantizerFactory
from qwidget.recipes.fits import Fits
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe import Recipe
from qwidget.simulation.running.cache import Cache
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.backend import BACKENDS
from qwidget.sites.given.source import Placed
from qwidget.sites.layout import Layout
from qwidget.study.study import Study
from qwidget.tape.tape import Port

_FAR_BETTER_DB = 6.0
_HOPS = 6  # from the scores to their softmax, past a scale, a mask and a cast


def unsuited_backend(meter: Meter, plan: Plan) -> Job[list[Finding]]:
    study, backend = meter.study, plan.backend
    is_static = backend.activations is not None and not backend.dynamic
    if not is_static or any(site.given for site in plan.layout.sites) or not _attends(plan.layout):
        return []
    if not (poor := (yield from poor_outputs(meter, plan))):
        return []
    name = usual_backend(study)
    kind = "Language models" if _generates(study) else "Transformers like it"
    other, other_plan = _under(study, plan, name)
    at = poor[0]
    ours = (yield from meter.measure(plan.setting))[at]
    theirs = (yield from Meter(other, meter.outputs, meter.objective).measure(other_plan.setting))[at]
    if not other_plan.setting.quantizers or not gain(ours, theirs) >= _FAR_BETTER_DB:
        return []
    output = next(each for each in plan.layout.outputs if each.name == meter.outputs[at])
    message = (
        f"{sentence(meter.name(at))} {meter.state(ours)} under the {backend.name} backend, whose ranges are static. "
        f"{kind} usually ship with only their linear layers quantized, on ranges taken from each input."
    )
    fix = f'Analyse it with backend="{name}", where {meter.name(at)} {meter.state(theirs)}.'
    return [Finding(output.op or output.name, "output", "unsuited_backend", message, fix, math.nan)]


def usual_backend(study: Study) -> str:
    """The one that a transformer of this kind is shipped under."""
    return "w8a8" if _generates(study) else "onnxruntime_dynamic"


def _attends(layout: Layout) -> bool:
    """Whether it has attention: fused, or as the softmax of a product of two activations."""
    ops = [op for op in layout.ops if op.op_type in kinds.SOFTMAXES]
    for _ in range(_HOPS):
        ops = list({layout.op_named[name] for op in ops if op.op_type not in kinds.GEMMS for name in op.sources})
        if any(op.op_type in kinds.MATMULS and not any(s.is_weight for s in layout.sites_of[op]) for op in ops):
            return True
    return any(op.op_type == kinds.ATTENTION for op in layout.ops)


def _generates(study: Study) -> bool:
    """Whether it is a decoder alone, which a server runs. Masked language models have a vocabulary's logits too."""
    can_generate = getattr(study.simulator.float_model.root, "can_generate", lambda: True)
    has_logits = any(output.is_vocabulary for output in study.layout.outputs)
    return has_logits and study.examples[0].targets is None and can_generate()


def _under(study: Study, plan: Plan, name: str) -> tuple[Study, Plan]:
    """The same tapes and batches under a dynamic backend, which needs no calibration."""
    own, graph = study.simulator, study.graph
    inputs = {Port(key, position, False) for key in graph.keys for position in range(len(graph.find(key)[1].inputs))}
    layout, _ = Placed(own.float_model, BACKENDS[name]).layout(graph, inputs)
    layout = dataclasses.replace(layout, outputs=study.layout.outputs)
    simulator = Simulator(own.float_model, graph, layout, own.examples, Cache(0))
    simulator.baseline = own.baseline
    calibration = Calibration.of(layout, collections.defaultdict(Statistics), simulator.weights.tensor, Fits())
    factory = QuantizerFactory(calibration, Observer())
    evaluator = dataclasses.replace(study.evaluator, layout=layout, task_metric=None)
    other = Study(layout, factory, evaluator, study.description, simulator)
    return other, Plan(layout, factory, Recipe(name, expand=plan.recipe.expand))
