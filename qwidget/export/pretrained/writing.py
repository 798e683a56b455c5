"""Writing a plan as a checkpoint that `from_pretrained` loads."""

from collections.abc import Mapping

import torch
from safetensors import SafetensorError

from qwidget.errors import QwidgetError, warn
from qwidget.export.layers import describe, listed
from qwidget.export.pretrained.agreement import check
from qwidget.export.pretrained.cache import cache_scheme
from qwidget.export.pretrained.experts import Place, keep_float_stacks_whole, stored_parts, targets
from qwidget.export.pretrained.folder import filling
from qwidget.export.pretrained.given import with_their_tensors
from qwidget.export.pretrained.initializers import in_one_scheme, lenient, unpack_on_loading
from qwidget.export.pretrained.modules import quantized_modules
from qwidget.export.pretrained.packing import cache_tensors, packed
from qwidget.export.pretrained.refusals import vllm_objections
from qwidget.export.pretrained.shell import check_attention, compressor_for, describe_group, put_schemes, shell_of
from qwidget.export.pretrained.state import float_state
from qwidget.files import PathLike
from qwidget.jobs import Job, Progress
from qwidget.model.environment import measuring
from qwidget.model.experts import has_experts
from qwidget.recipes.plan import Plan
from qwidget.recipes.recipe_text import to_document
from qwidget.simulation.running.simulator import Simulator
from qwidget.sites.given.checkpoints.source import CheckpointSource


def write(simulator: Simulator, plan: Plan, folder: PathLike, theirs: CheckpointSource | None = None) -> Job[None]:
    float_model = simulator.float_model
    with filling(folder, to_document(plan.recipe)) as temporary:
        deployment = describe(simulator, plan)
        with measuring(float_model.device):
            modules = quantized_modules(float_model, plan, deployment)
            state = float_state(simulator, deployment)
        # transformers ties weights but not their scales, so a quantized pair is stored twice.
        is_untied = any(module.weights and _is_tied(f"{path}.weight", state) for path, module in modules.items())
        shell = shell_of(float_model.root, float_model.float_dtype, untie=is_untied)
        state = {
            name: state[name].clone() if is_untied else state[name] for name in shell.state_dict() if name in state
        }
        awkward = put_schemes(shell, modules, for_vllm=plan.backend.joint_layers)
        of_cache = cache_scheme(float_model, plan)
        alike = in_one_scheme(modules, may_regroup=theirs is None) if awkward and not of_cache else None
        if alike:
            put_schemes(shell, modules := alike, for_vllm=True)
        if of_cache:
            check_attention(shell, {site.cache.module for site in plan.layout.sites if site.cache})
            state |= cache_tensors(deployment, of_cache, float_model.float_dtype)
        experts = {path: module for path, module in modules.items() if module.site.op.is_stacked_expert}
        parts, first = stored_parts(shell, experts), next(iter(experts.values()), None)
        of_experts = first and describe_group(targets(parts), first.weights, first.inputs)
        for done, (path, module) in enumerate(modules.items()):
            yield Progress(done, 2 * len(modules))
            if module.weights:
                state.pop(Place.of(path).tensor if path in experts else f"{path}.weight", None)
            described = of_experts if path in experts else shell.get_submodule(path).quantization_scheme
            for stored, halves in parts.get(path, {path: [0, 1]}).items():
                with measuring(float_model.device):
                    tensors = packed(module, described, float_model.float_dtype, halves)
                state |= {f"{stored}.{name}": tensor for name, tensor in tensors.items()}
        if theirs is not None:
            state = with_their_tensors(state, theirs, float_model, plan)
        if has_experts(float_model.modules):
            keep_float_stacks_whole(shell)
        try:
            shell.save_pretrained(temporary, state_dict=state)
        except SafetensorError as error:  # its name for a full disk
            raise OSError(str(error)) from error
        except (ValueError, RuntimeError) as error:
            raise QwidgetError(f"transformers cannot save this model: {error}") from error
        compressor_for(shell, of_experts, of_cache).update_config(temporary)
        del state
        kind = type(float_model.root)
        if alike:
            unpack_on_loading(temporary)
        elif awkward:
            kind = lenient(kind)
            warn(
                f"this checkpoint is for vLLM only: transformers cannot load {listed(awkward)} packed here. "
                "For transformers, analyse under Backend.preset(name, joint_layers=False)."
            )
        check(simulator, plan, modules, temporary, kind, theirs.other_dtype if theirs else None)
    if not plan.backend.joint_layers and (found := vllm_objections(float_model, plan)):
        warn(f"this checkpoint is for transformers only, because of {found[0]}")


def _is_tied(name: str, state: Mapping[str, torch.Tensor]) -> bool:
    return sum(tensor is state.get(name) for tensor in state.values()) > 1
