"""The schemes of each module of a torch model, for the tools that quantize whole modules."""

from typing import NamedTuple

from qwidget.errors import QwidgetError
from qwidget.export.configs.choices import repair_objection
from qwidget.export.layers import by_reason, is_onnx_model, outline, refuse
from qwidget.numerics.scheme import Scheme
from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Site

_CLASSES = {kinds.LINEAR: "torch.nn.modules.linear.Linear", "embedding": "torch.nn.modules.sparse.Embedding"}


class ModuleSchemes(NamedTuple):
    """A scheme of None stands for float."""

    weight: Site
    source: Site | None
    weights: Scheme | None
    inputs: Scheme | None

    @property
    def is_linear(self) -> bool:
        return self.weight.op.op_type == kinds.LINEAR


def module_schemes(plan: Plan, tool: str, *, has_cache: bool = False) -> dict[str, ModuleSchemes]:
    """For each linear layer and embedding, by its path. Quantizers anywhere else are refused, and so are repairs."""
    if is_onnx_model(plan):
        raise QwidgetError(f"{tool} quantizes torch models, and this is an ONNX model. Use config_for('onnxruntime').")
    schemes, layers = outline(plan)
    modules: dict[str, ModuleSchemes] = {}
    reasons: dict[Site, str | None] = dict.fromkeys(schemes)
    housed = set()
    for weight, source in layers:
        if _is_a_modules_weight(weight):
            own = source if source and source.op is weight.op and source.stub == "input" else None
            call = ModuleSchemes(weight, own, schemes.get(weight), schemes.get(own) if own else None)
            first = modules.setdefault(weight.op.module, call)
            housed |= {weight, own}
            is_static = call.inputs is not None and not call.inputs.dynamic
            if call is not first and (call[2:] != first[2:] or weight.tie != first.weight.tie or is_static):
                reasons[weight] = "one module makes several products here, which differ in weight, scheme or range."
    for site in schemes:
        if site.cache:
            reasons[site] = None if has_cache else "it has no config for the key-value cache. What fits is fp32."
        elif site.stub == "output":
            reasons[site] = "it quantizes only weights and inputs. What fits is a backend such as w4a16 or w8a8."
        elif site not in housed:
            reasons[site] = "it quantizes only nn.Linear and nn.Embedding modules. What fits is fp32."
        elif site.folds:
            reasons[site] = "a batch norm is folded into it. What fits is fp32, or a backend with fusions=[]."
        reasons[site] = reasons[site] or repair_objection(plan, site)
    refuse(f"{tool} cannot be told", by_reason(reasons.items()))
    return modules


def _is_a_modules_weight(site: Site) -> bool:
    classes = site.op.classes
    return _CLASSES.get(site.op.op_type) in classes and not any(".Parametrized" in name for name in classes)
