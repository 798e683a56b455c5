"""What cannot leave as a checkpoint. It is told from the plan alone, so the dashboard can say it beforehand."""

from collections.abc import Iterable, Mapping

from torch import nn

from qwidget.export.layers import by_reason, listed
from qwidget.export.pretrained import cache, experts, given, schemes
from qwidget.export.pretrained.modules import FORMAT, LayerCall, layer_calls, stored_scheme
from qwidget.model.experts import expert_of
from qwidget.model.float_model import FloatModel
from qwidget.ops import kinds
from qwidget.recipes.partners import describe_split, refused_layers, splits
from qwidget.recipes.plan import Plan
from qwidget.sites.given.checkpoints.source import CheckpointSource
from qwidget.sites.layout import Site
from qwidget.sites.vllm import cache_objection


def is_transformers_model(model: nn.Module) -> bool:
    return any(each.__name__ == "PreTrainedModel" for each in type(model).__mro__)  # the import takes seconds


def refusals(float_model: FloatModel, plan: Plan, theirs: CheckpointSource | None = None) -> list[str]:
    """Each reason in a sentence or two, which name the sites and say what would fit."""
    model = float_model.root
    if not is_transformers_model(model):
        return [
            f"export_pretrained writes a transformers model, and {type(model).__name__} is none. Analyse the "
            "transformers model itself (adapters merged, and forward= for what wraps it), or use export_onnx."
        ]
    if foreign := next((gap for gap in plan.layout.gaps if gap.op_type == kinds.FAKE_QUANTIZE), None):
        return [f"{FORMAT} cannot hold the quantizer {foreign.op_name}, which has no site. Disable it."]
    if theirs is not None and theirs.unreached:
        return [
            f"The data does not reach {listed(theirs.unreached)}, so the export would lose their quantization. "
            "Analyse again with a batch that does."
        ]
    as_given = given.objections(theirs, plan) if theirs else ()
    if (
        found := by_reason(_beyond_the_format(float_model, plan))
        or by_reason(as_given)
        or by_reason(_beyond_the_stacks(float_model, plan))
    ):
        return [f"{FORMAT} cannot hold {each}" for each in found]
    found = vllm_objections(float_model, plan) if plan.backend.joint_layers else []
    way_out = " For transformers alone, analyse under Backend.preset(name, joint_layers=False)."
    return [f"A checkpoint for vLLM cannot hold {each}" + way_out * (each is found[-1]) for each in found]


def vllm_objections(float_model: FloatModel, plan: Plan) -> list[str]:
    """What vLLM would refuse, or run in another way than the simulation does. Each names its sites first."""
    quantized = {site for site in plan.layout.sites if site.is_given or plan.dtype(site).scaled}
    # What another tool wrote is no fault of the edits.
    edited = {site.op for site in plan.layout.sites if site in quantized and not plan.is_given(site)}
    among = [site for site in plan.layout.sites if site in quantized and site.op in edited]
    found = by_reason(refused_layers(plan, among).items())
    found += by_reason((site, cache_objection(plan.scheme(site))) for site in among if site.cache)
    if split := splits(plan, among):
        others = f" So do {len(split) - 1} more set{'s' * (len(split) > 2)}." * (len(split) > 1)
        found.append(f"joint layers that differ: {describe_split(split[0])}{others} Give them the same edits.")
    elif unreached := _unreached_experts(float_model, quantized):
        found.append(f"{listed(unreached)} in float beside quantized experts. Analyse on data that reaches them all.")
    return found


def _unreached_experts(float_model: FloatModel, quantized: Iterable[Site]) -> list[str]:
    """Those in modules of their own that never ran, and so stay float beside quantized ones."""
    reached = {site.op.expert for site in quantized}
    layers = {expert.rpartition(".")[0] for expert in reached if expert}
    every = dict.fromkeys(filter(None, map(expert_of, float_model.modules.values())))
    return [each for each in every if each not in reached and each.rpartition(".")[0] in layers]


def _beyond_the_format(float_model: FloatModel, plan: Plan) -> Iterable[tuple[Site, str | None]]:
    modules = {path: module for module, path in float_model.modules.items()}
    homes = {site: calls for calls in layer_calls(float_model, plan.layout).values() for call in calls for site in call}
    for site in plan.layout.sites:
        if site.cache or (scheme := stored_scheme(float_model, plan, site)) is None:
            continue
        if site not in homes:
            yield site, _homeless(site, modules)
        elif site.folds:
            yield site, "a batch norm is folded into it. What fits is fp32, or a backend with fusions=[]."
        elif not site.is_weight and _calls_differ(plan, homes[site]):
            cure = "What fits is dynamic='token' at each of them, or one dtype and range for all."
            yield site, f"one module runs several times here, and its calls differ. {cure}"
        else:
            own_grid = plan.grid(site) if site.own_grid and not site.is_weight else None
            yield site, schemes.objection(site, scheme, own_grid, float_model.float_dtype)
    yield from cache.objections(float_model, plan)


def _beyond_the_stacks(float_model: FloatModel, plan: Plan) -> Iterable[tuple[Site, str]]:
    stacked = {
        weight: (stored_scheme(float_model, plan, weight), stored_scheme(float_model, plan, source))
        for (weight, source), *_ in layer_calls(float_model, plan.layout).values()
        if weight.op.is_stacked_expert
    }
    return experts.objections(float_model.root, stacked) if stacked else ()


def _calls_differ(plan: Plan, calls: list[LayerCall]) -> bool:
    if len(calls) == 1:
        return False
    quantizers = [call.source and plan.quantizer(call.source) for call in calls]
    return len({each and each.plain.key for each in quantizers}) > 1


def _homeless(site: Site, modules: Mapping[str, nn.Module]) -> str:
    if site.stub == "output" or (not any(product.flops for product in site.op.products) and not site.is_weight):
        return (
            "it quantizes only the weights and inputs of layers. "
            "What fits is a backend such as w4a16, w8a8 or fp8_dynamic."
        )
    kind, module = "this is no module's own weight", modules.get(site.op.module)
    if module is not None and not isinstance(module, nn.Linear | nn.Embedding):
        kind = f"this lies in a {type(module).__name__}"
    return f"it quantizes only nn.Linear and nn.Embedding modules, and {kind}. What fits is fp32."
