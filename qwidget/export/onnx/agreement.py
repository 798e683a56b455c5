"""The exported graph against the simulation, one op at a time.

End to end the two drift apart, since one value rounded the other way changes everything after it. So each op is
given the simulation's own inputs, and then has to agree to within a step.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qwidget.export.onnx.lowered import Inexpressible, Lowered
from qwidget.export.onnx.runtime import RuntimeSession, cut, has_integer_kernel
from qwidget.model.batches import Batch
from qwidget.model.environment import drawing_from, measuring
from qwidget.model.turns import turn
from qwidget.numerics.grid import Grid
from qwidget.numerics.quantizer import Quantizer
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.injector import Injector
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.layout import Op
from qwidget.tape.graph import producer_of
from qwidget.tape.replay import observing
from qwidget.tape.tape import Port
from qwidget.tape.tracing.tracer import trace

_FLOAT_SLACK = 1e-3  # of a tensor's largest value; two libraries' float32 kernels differ by far less


class Simulated(NamedTuple):
    tensors: dict[Port, Tensor]
    outputs: dict[str, Tensor]


def simulate(simulator: Simulator, plan: Plan, lowered: Lowered, batch: Batch) -> Simulated:
    """The real model under the plan, on any batch, with the activations that the graph has a value for."""
    injector = Injector(simulator.weights, plan.setting)
    on_operands = {site.port: grid for site, grid in plan.setting.quantizers.items() if not site.port.is_result}
    tensors: dict[Port, Tensor] = {}

    def note(port: Port, x: Tensor) -> None:
        if port in lowered.values and port not in lowered.unchecked:
            tensors[port] = plan.as_deployed(port, on_operands[port](x) if port in on_operands else x).to(
                "cpu", copy=True
            )

    with turn(), measuring(simulator.float_model.device), drawing_from(None, simulator.float_model.device):
        outputs = trace(simulator.float_model, batch, observing(note, injector)).outputs
    tape = simulator.graph.tapes[0]  # a cache of values is among what a rescaling changes
    ports = {name: producer_of(tape, slot) for name, slot in tape.outputs.items()}
    outputs = {name: plan.as_deployed(port, x) if (port := ports.get(name)) else x for name, x in outputs.items()}
    return Simulated(tensors, {name: tensor.cpu() for name, tensor in outputs.items()})


class OpByOp:
    """Runs every op of a graph on the simulation's inputs to it. `options` are those of `RuntimeSession`."""

    def __init__(self, lowered: Lowered, **options: bool) -> None:
        self._lowered, self._options = lowered, options
        self._ports: set[Port] | None = None
        self._stands_for: dict[str, str] = {}
        self._session: RuntimeSession
        self._makers: dict[str, Port] = {}

    def run(self, feed: Mapping[str, Tensor], simulated: Simulated) -> Simulated:
        names = {port: self._lowered.values[port] for port in simulated.tensors}
        if names.keys() != self._ports:
            model, self._stands_for = cut(self._lowered.model, names.values(), requantize=self._options["optimized"])
            self._session, self._ports = (
                RuntimeSession(self._lowered._replace(model=model), **self._options),
                set(names),
            )
        # Where an op does nothing, as dropout does, two ports share a value. The first made it.
        self._makers = {name: port for port, name in reversed(names.items())}
        tensors = {name: simulated.tensors[port] for name, port in self._makers.items()}
        given = {stand_in: tensors[name] for stand_in, name in self._stands_for.items()}
        for value in self._session.kernels.input:  # a `squeeze()` also drops a batch axis of size 1, but only in torch
            if value.name in given and given[value.name].dim() != len(dims := value.type.tensor_type.shape.dim):
                shape = torch.Size(dim.dim_value or 1 for dim in dims)
                if shape.numel() != given[value.name].numel():
                    raise Inexpressible("The model's tensors have other ranks where an axis has the size 1.")
                given[value.name] = given[value.name].reshape(shape)
        results = {**feed, **self._session.run({**feed, **given})}
        # An output that is an op's result itself is compared as that, since it may be a step apart.
        outputs = {each.name: (results | tensors)[each.name] for each in self._lowered.model.graph.output}
        found = {
            port: (results if self._makers[name] == port and name in results else tensors)[name]
            for port, name in names.items()
        }
        return Simulated(found, outputs)

    def integer_kernels(self, ops: Iterable[Op]) -> set[Op]:
        """Those of `ops` that the last run gave to an integer kernel."""
        nodes = {name: node for node in self._session.kernels.node for name in node.output}
        made = {port: name for name, port in self._makers.items()}
        return {op for op in ops if op.result in made and has_integer_kernel(nodes, made[op.result], moves=op.moves)}


def disagreeing_ports(plan: Plan, expected: Simulated, found: Simulated) -> Iterator[Port]:
    layout = plan.layout
    sites = {site.port: site for site in layout.sites if not site.cache}
    # A site inside a node of the file is seen only after the moves that follow it there.
    owners = ((op.result, layout.by_id[op.grid]) for op in layout.ops if op.result and op.grid and op.moves)
    sites = {port: site for port, site in owners if site.port not in expected.tensors} | sites
    noise = {op.result for op in layout.ops if op.op_type in kinds.RANDOM}
    for port, x in expected.tensors.items():
        quantizer = plan.quantizer(sites[port]) if port in sites else None
        # Indices are fed but not compared: quantization makes ties, which either side may break its own way.
        if x.is_floating_point() and port not in noise and not _agree(x, found.tensors[port], quantizer):
            yield port


def disagreements(plan: Plan, expected: Simulated, found: Simulated) -> Iterator[str]:
    """The tensors that lie more than a step apart, in words."""
    names = {op.result: f"the result of {op.name}" for op in plan.layout.ops}
    names |= {site.port: f"the {site.stub} of {site.name}" for site in plan.layout.sites if not site.cache}
    yield from (names[port] for port in disagreeing_ports(plan, expected, found))
    for name in dict.fromkeys([*expected.outputs, *found.outputs]):
        is_in_both = name in expected.outputs and name in found.outputs
        if not is_in_both or not _agree(expected.outputs[name], found.outputs[name], None):
            yield f"the output {name!r}"


def _agree(expected: Tensor, found: Tensor, quantizer: Quantizer | None) -> bool:
    if not expected.is_floating_point():
        return difference(expected, found) == 0
    largest = magnitude(expected)
    tolerance = max(_FLOAT_SLACK, 8 * torch.finfo(expected.dtype).eps) * largest + 1e-6
    if isinstance(grid := quantizer and quantizer.plain, Grid):
        step = float(grid.scale.max()) if grid.dtype.scaled else 0.0
        tolerance += step if grid.dtype.cast is None else torch.finfo(grid.dtype.cast).eps * max(largest, step)
    elif quantizer is not None:  # a dynamic range spans twice the largest value at most
        tolerance += 2 * largest / (quantizer.dtype.qmax - quantizer.dtype.qmin)
    return difference(expected, found) <= tolerance


def difference(expected: Tensor, found: Tensor, grid: Grid | None = None) -> float:
    """The largest difference: in steps of an integer `grid`, or else as it is. Infinite if the shapes differ."""
    if expected.squeeze().shape != found.squeeze().shape:
        return math.inf
    x, y = expected.double(), found.double().reshape(expected.shape)
    gaps = torch.where((x == y) | (x.isnan() & y.isnan()), 0, (x - y).abs().nan_to_num(math.inf, math.inf))
    if grid is None or not gaps.numel():
        return float(gaps.max()) if gaps.numel() else 0.0
    scale = torch.tensor(grid.scale.reshape(-1))
    if grid.axis is None or not gaps.dim() or gaps.shape[grid.axis % gaps.dim()] != len(scale):
        return float(gaps.max() / scale.max())
    return float((gaps.movedim(grid.axis % gaps.dim(), -1) / scale).max())


def magnitude(x: Tensor) -> float:
    """The largest finite one."""
    return float(x.double().abs().nan_to_num(0, 0).max()) if x.numel() else 0.0
