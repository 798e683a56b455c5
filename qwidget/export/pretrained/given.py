"""Writing another tool's model with the edits: what was not edited stays theirs, bit for bit."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qwidget.model.float_model import FloatModel
from qwidget.numerics.borrowed import Borrowed
from qwidget.numerics.stored import Stored
from qwidget.recipes.plan import Plan
from qwidget.sites.given.checkpoints.contents import tensor_name
from qwidget.sites.given.checkpoints.pairing import is_close
from qwidget.sites.given.checkpoints.source import CheckpointSource
from qwidget.sites.layout import Site

_ANEW = "What fits is any edit, such as given=False, which quantizes it anew."


def objections(source: CheckpointSource, plan: Plan) -> Iterator[tuple[Site, str | None]]:
    """Why the format has no form for a site as the tool left it."""
    for site in plan.layout.sites:
        theirs = site.given.quantizer if site.given and plan.is_given(site) else None
        if site.op.name in source.prescaled:
            yield site, "the layer multiplies its input by factors of its own. No edit changes that."
        elif isinstance(theirs, Borrowed):
            yield site, f"it keeps outliers in float, as bitsandbytes does. {_ANEW}"
        elif isinstance(theirs, Stored) and theirs.groups is not None:
            yield site, f"its groups are not runs of neighbouring inputs (desc_act). {_ANEW}"
        elif isinstance(theirs, Stored) and theirs.zero_point.is_floating_point():
            yield site, f"its zero points are not whole. {_ANEW}"
        elif isinstance(theirs, Stored) and site.symmetric and bool(theirs.zero_point.any()):
            yield site, f"it has zero points, though its scheme is symmetric. {_ANEW}"


def with_their_tensors(
    state: Mapping[str, Tensor], source: CheckpointSource, float_model: FloatModel, plan: Plan
) -> dict[str, Tensor]:
    """`state`, with theirs in place of every tensor that no edit has changed."""
    pairing, tensors = source.pairing, source.contents.tensors
    layers = {site.op.module: site for site in plan.layout.sites if site.is_weight}
    own = float_model.root.state_dict(keep_vars=True)

    def theirs(name: str, ours: Tensor) -> Tensor | None:
        path, _, leaf = name.rpartition(".")
        if name in own and not (leaf == "weight" and pairing.is_quantized(pairing.theirs.get(name))):
            other = pairing.theirs.get(name)
            if path in layers:
                is_unedited = layers[path] not in plan.edits and not plan.repairs(layers[path])
            else:
                is_unedited = torch.equal(ours, float_model.frozen(own[name]).cpu())
            return tensors[other] if other is not None and is_unedited and ours.dtype == own[name].dtype else None
        # These were packed anew from the same numbers, and only a scale's last bit or the sign of a zero can differ.
        stem = pairing.theirs.get(tensor_name(path), "").rpartition(".")[0]
        found = tensors.get(tensor_name(stem, leaf))
        stub = leaf.partition("_")[0]
        is_given = path in layers and any(
            site.stub == stub and plan.is_given(site) for site in plan.layout.sites_of[layers[path].op]
        )
        if not is_given or found is None or found.shape != ours.shape:
            return None
        return found if (is_close(ours, found, 1) if leaf.endswith("scale") else found.dtype == ours.dtype) else None

    replaced: dict[int, Tensor] = {}  # by identity, so that tied tensors stay one
    for name, tensor in state.items():
        if id(tensor) not in replaced and (found := theirs(name, tensor)) is not None:
            replaced[id(tensor)] = found.to("cpu", copy=True)
    return {name: replaced.get(id(tensor), tensor) for name, tensor in state.items()}
