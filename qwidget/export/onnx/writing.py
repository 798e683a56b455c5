"""Writing a plan as a QDQ model, once ONNX Runtime has shown that it computes what the simulation does."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qwidget.errors import QwidgetError, warn
from qwidget.export.layers import Deployment, describe, listed
from qwidget.export.onnx import arguments, external, npu, schemes
from qwidget.export.onnx.agreement import OpByOp, disagreements, simulate
from qwidget.export.onnx.axes import Extent, Probe, free_extents, probes
from qwidget.export.onnx.branches import deciding
from qwidget.export.onnx.capture import capture
from qwidget.export.onnx.conditions import Condition, enforced
from qwidget.export.onnx.editing import marked
from qwidget.export.onnx.lowered import Capture, Inexpressible, Lowered, Style
from qwidget.export.onnx.lowering import lower
from qwidget.export.onnx.optimizer import verified
from qwidget.export.onnx.refusals import STATE, refused_schemes
from qwidget.files import PathLike, parse_target
from qwidget.jobs import Job, Progress, part_of
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.simulation.running.replayer import RECIPE_RUN
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.given.onnx.source import OnnxSource
from qwidget.sites.layout import Op
from qwidget.study.study import Study
from qwidget.tape.tracing.tracer import ModelFailed


class Checked(NamedTuple):
    lowered: Lowered
    extents: list[Extent]  # those that are free
    in_float: frozenset[Op]  # the ops that were kept from their integer kernels
    caveats: list[str]


def write(study: Study, plan: Plan, path: PathLike, style: Style) -> Job[None]:
    target, program = parse_target(path), study.simulator.float_model.onnx
    if program and (original := program.file.path) and target.exists() and target.resolve() == original.resolve():
        raise QwidgetError(f"{path} is the float model itself, which would be lost. Choose another name.")
    yield Progress(0, 1)
    checked = yield from checked_model(study, plan, style)
    for caveat in checked.caveats:  # before the file takes its place, since a filter may make a warning an error
        warn(caveat)
    external.save(checked.lowered, path)


def described(simulator: Simulator, plan: Plan) -> Deployment:
    """Refuses the sites that ONNX has no form for."""
    if refused := refused_schemes(plan):
        raise QwidgetError("\n".join(refused))
    deployment = describe(simulator, plan)
    deployment.require("ONNX", schemes.objection)
    return deployment


def like_their_file(study: Study, style: Style) -> Style:
    """A file that ran on MatMulNBits keeps that kernel. ONNX Runtime also picks it for weights alone."""
    if not isinstance(study.source, OnnxSource):
        return style
    has_weights_alone = all(site.is_weight for site in study.layout.sites if site.is_given)
    is_packed = any(node.op_type == "MatMulNBits" for node in study.source.file.model.graph.all_nodes())
    return style._replace(packs_blocks=has_weights_alone or is_packed)


def choices_of_axes(simulator: Simulator) -> list[list[Extent]]:
    """The extents to leave free, from the most wanted choice to none. An ONNX file has settled its own."""
    if simulator.float_model.onnx:
        return [[]]
    extents = free_extents(simulator)
    needed = [extent for extent in extents if extent.is_needed]
    choices = [extents, needed, [extent for extent in needed if extent.is_batch], []]
    return [choice for position, choice in enumerate(choices) if choice not in choices[:position]]


def checked_model(study: Study, plan: Plan, style: Style) -> Job[Checked]:
    simulator = study.simulator
    if study.is_stream:
        raise QwidgetError(STATE)
    arguments.refuse_varying_values(study)
    deployment, style = described(simulator, plan), like_their_file(study, style)
    _refuse_a_lost_answer(simulator, plan)
    if style.portable:
        deployment.require("A portable ONNX file", functools.partial(npu.needs_another_op, plan))
    choices, reason = [[]] if style.portable else choices_of_axes(simulator), "The model's code fixes that size."
    for extents in choices:
        try:
            draft = Draft(simulator, plan, deployment, extents, style)
            yield from part_of(draft.check(), 0, 3, 2)
            break
        except Inexpressible as error:
            if extents is choices[-1]:
                raise
            reason = f"With free sizes: {error}"
    lowered, conditions, caveats = draft.lowered, draft.conditions, list(arguments.fixed_numbers(study))
    if style.portable:
        return Checked(lowered, extents, frozenset(), caveats + npu.caveats(plan, deployment))
    if not simulator.float_model.onnx:
        caveats += _fixed_sizes(lowered, choices[0], reason)
    if conditions:
        needs = " and ".join(each.words(lowered.inputs) for each in conditions)
        caveats.append(f"the model's code branches on the size of its input, so the file runs only where {needs}.")
    draft.release()
    final = yield from part_of(verified(study, plan, lowered, style, draft.in_style), 2, 3)
    return Checked(enforced(final.lowered, conditions), extents, final.in_float, caveats + final.caveats)


def _refuse_a_lost_answer(simulator: Simulator, plan: Plan) -> None:
    """The simulation hands an infinity on, where a real quantizer makes some number of it. No file could agree."""
    example = simulator.examples[0]
    found = simulator.outputs(0, example, plan.setting, remember=RECIPE_RUN)
    for name in (name for name in plan.layout.main_outputs if name in found and name in example.outputs):
        if found[name].isfinite().sum() < example.outputs[name].isfinite().sum() / 2:
            raise QwidgetError(
                f"Under this recipe, the output {name!r} is mostly infinite or NaN, as when a norm divides by a value "
                "that was rounded to zero. No file is written. advice() names the site, or a better backend."
            )


def float_file(simulator: Simulator, plan: Plan, extents: Sequence[Extent]) -> Lowered:
    """The model with nothing quantized. It is not checked."""
    plain = plan.start.with_edits(Edit(*site.id, dtype="fp32") for site in plan.layout.sites)
    deployment = described(simulator, plain)
    return lower(simulator, plain, deployment, _captured(simulator, plain, deployment, extents, Style()), Style())


def _captured(
    simulator: Simulator, plan: Plan, deployment: Deployment, extents: Sequence[Extent], style: Style
) -> Capture:
    if program := simulator.float_model.onnx:
        return marked(simulator, program, plan, deployment, portable=style.portable)
    return capture(simulator, deployment, extents)


class Draft:
    """The graph with these extents free, and the conditions on its sizes under which it is the model."""

    def __init__(
        self, simulator: Simulator, plan: Plan, deployment: Deployment, extents: Sequence[Extent], style: Style
    ) -> None:
        self._simulator, self._plan, self._extents = simulator, plan, extents
        captured = _captured(simulator, plan, deployment, extents, style)
        self._lower = functools.partial(lower, simulator, plan, deployment, captured)
        self.lowered = self._lower(style)
        self._graph = OpByOp(self.lowered, optimized=False)
        self.conditions: tuple[Condition, ...] = deciding(
            simulator, self.lowered, captured.conditions, extents, self._agrees
        )
        self.lowered = self.lowered._replace(conditions=self.conditions)

    def in_style(self, style: Style) -> Lowered:
        return self._lower(style)._replace(conditions=self.conditions)

    def release(self) -> None:
        """Close the session that the checks ran in, which holds a copy of the weights."""
        self._graph = OpByOp(self.lowered, optimized=False)

    def check(self) -> Job[None]:
        fitting = [each for each in probes(self._simulator, self._extents) if self.lowered.feed(each.batch) is not None]
        checked = 0
        for probe in fitting:
            try:
                where = self._disagreement(probe)
            except ModelFailed:  # a size that the model does not take either
                continue
            if where:
                raise self._refusal(where, probe)
            checked += 1
            yield Progress(checked, len(fitting))
        if not checked:
            raise Inexpressible("The quantized model runs on none of the batches, so an ONNX file cannot be checked.")

    def _agrees(self, probe: Probe) -> bool:
        """A size that the model refuses needs no answer from the file."""
        try:
            return self._disagreement(probe) is None
        except ModelFailed:
            return True
        except Inexpressible:
            return False

    def _disagreement(self, probe: Probe) -> str | None:
        if (feed := self.lowered.feed(probe.batch)) is None:
            return None
        expected = simulate(self._simulator, self._plan, self.lowered, probe.batch)
        where = next(disagreements(self._plan, expected, self._graph.run(feed, expected)), None)
        return None if where is None or probe.leaves_path(self._simulator) else where

    def _refusal(self, where: str, probe: Probe) -> Inexpressible:
        first = self._simulator.examples[0].batch
        if extra := [name for name in probe.batch.inputs if name not in first.inputs]:
            return Inexpressible(
                f"An ONNX file has the inputs of {first.label}, and {probe.batch.label} also gives the model "
                f"{listed(extra)}. Analyse batches that all have the inputs to deploy with."
            )
        return Inexpressible(
            f"In ONNX Runtime, {where} differs from the simulation on {probe.batch.describe()}, given the same "
            "inputs. compare_per_layer(deployed=True) shows every op; rewrite this one, or set it to fp32 if its "
            "quantizer is the cause."
        )


def _fixed_sizes(lowered: Lowered, wanted: Sequence[Extent], reason: str) -> Iterator[str]:
    """A caveat, if the batch or an axis that varies in the data is not free."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in lowered.model.graph.input}
    needed = [axis for extent in wanted if extent.is_needed for axis in extent.axes if axis[0] in lowered.inputs]
    fixed = any(shapes[lowered.inputs[name]][axis].HasField("dim_value") for name, axis in needed)
    if fixed or (any(shapes.values()) and not any(extent.is_batch for extent in wanted)):
        sizes = (f"{name} {tuple(dim.dim_param or dim.dim_value for dim in dims)}" for name, dims in shapes.items())
        yield f"the ONNX file takes only these shapes: {', '.join(sizes)}. {reason}"
