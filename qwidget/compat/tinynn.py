"""TinyNeuralNetwork's two error analyses."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from qwidget.analysis import Analysis
from qwidget.compat.measures import SQNR, TORCH_COSINE, Row, mean, parse_measure, print_ranking
from qwidget.entry import analyze
from qwidget.errors import QwidgetError
from qwidget.model.environment import measuring
from qwidget.recipes.setting import FLOAT, Setting
from qwidget.simulation.running.injector import Injector
from qwidget.sites.given.prepared.preparation import holds_quantizers
from qwidget.sites.layout import Site
from qwidget.tape.replay import observing
from qwidget.tape.tape import Call, Port, map_arguments

_METRICS = {"cosine": TORCH_COSINE, "cosine_similarity": TORCH_COSINE, "sqnr": SQNR}


def layer_error_analysis(
    q_model: nn.Module, dummy_input: Any, metric: str = "cosine", sort_num: int = 20
) -> tuple[list[Row], list[Row]]:
    """The local error of each quantizer of a prepared model, on the float pass.

    Returns `(activations, weights)`, each the `sort_num` worst as `(name, value)`, named by the module that holds
    the quantizer. `metric` is `"cosine"` (the mean over dimension 0) or `"sqnr"` (in dB). `dummy_input` is one
    batch: a tensor, or a tuple or list of the model's arguments.

    >>> activations, weights = qwidget.compat.layer_error_analysis(prepared_model, images, metric="sqnr")
    """
    measure = parse_measure("metric", metric, _METRICS)
    if isinstance(sort_num, bool) or not hasattr(sort_num, "__index__") or sort_num < 0:
        raise QwidgetError(f"sort_num is the number of rows to return; got {sort_num!r}.")
    analysis = _open(q_model, dummy_input)
    plan, simulator = analysis._fitted_plan, analysis._study.simulator

    def worst(tensors: Iterable[tuple[Site, Tensor]]) -> list[Row]:
        errors = {site: measure.values(x, grid(x) if (grid := plan.quantizer(site)) else x) for site, x in tensors}
        return measure.ranked(_named(errors))[:sort_num]

    with measuring(simulator.float_model.device):
        activations = worst(_quantizer_inputs(analysis, FLOAT).items())
        weights = worst((site, simulator.weights.tensor(site)) for site in plan.layout.sites if site.is_weight)
    print_ranking("Weights, each against its quantized copy", measure, weights)
    print_ranking("Activations, each against its quantized copy", measure, activations)
    return activations, weights


def graph_error_analysis(q_model: nn.Module, dummy_input: Any, metric: str = "cosine") -> list[Row]:
    """The accumulated error at the input of each activation quantizer of a prepared model.

    Returns `(name, value)` in execution order. The arguments are those of `layer_error_analysis`.

    >>> errors = qwidget.compat.graph_error_analysis(prepared_model, images)
    """
    measure = parse_measure("metric", metric, _METRICS)
    analysis = _open(q_model, dummy_input)
    with measuring(analysis._study.simulator.float_model.device):
        floats, quantized = (_quantizer_inputs(analysis, setting) for setting in (FLOAT, analysis._fitted_plan.setting))
        rows = _named({site: measure.values(x, quantized.get(site)) for site, x in floats.items()})
    print_ranking("Everything quantized, at each quantizer's input", measure, rows)
    return rows


def _open(model: Any, dummy_input: Any) -> Analysis:
    if isinstance(model, nn.Module) and not holds_quantizers(model):
        raise QwidgetError(
            "The model holds no fake quantizers or observers. Pass it prepared and not yet converted; "
            "for a float model, use qwidget.analyze(model, batch).local_error() or .compare_per_layer()."
        )
    return analyze(model, [tuple(dummy_input) if isinstance(dummy_input, list) else dummy_input])


def _quantizer_inputs(analysis: Analysis, setting: Setting) -> dict[Site, Tensor]:
    """What reaches each activation site under `setting`, before its own quantizer, in execution order."""
    simulator = analysis._study.simulator
    sites = {site.port: site for site in simulator.layout.sites if not site.is_weight}
    injector = Injector(simulator.weights, setting.where(lambda site: not site.port.is_result))
    found: dict[Site, Tensor] = {}

    def note(port: Port, x: Tensor) -> None:
        if port in sites:
            found[sites[port]] = x.clone()

    observed = observing(note, injector)
    on_results = {site.port: each for site, each in setting.quantizers.items() if site.port.is_result}

    def run(call: Call, operands: list[Tensor]) -> Any:
        ports = (Port(call.key, position) for position in itertools.count())
        return map_arguments(observed(call, operands), Tensor, lambda x: on_results.get(next(ports), Tensor.detach)(x))

    simulator.run_model(simulator.examples[0], run)
    return found


def _named(errors: Mapping[Site, list[float]]) -> list[Row]:
    """In FX and PT2E the root holds every quantizer, so there the op gives the name."""
    uses: Counter[str] = Counter()
    rows = []
    for site, values in errors.items():
        name = (site.given and site.given.holder) or site.name
        rows.append((f"{name}({uses[name]})" if uses[name] else name, mean(values)))
        uses[name] += 1
    return rows
