"""Sites that a server runs as one: how to edit them together, and what it could not run as it is set.

Joint layers, such as query, key and value, are one matrix to vLLM. Their sites are partners: they need one scheme,
and where that scheme has a scale for the whole tensor, one scale. The experts of a layer are partners too, but each
keeps its own scales. transformers loads all stacks of experts under one scheme, so the quantized stacks are one set.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qwidget.numerics.dtypes import DTYPES, FP8, FP32, DType
from qwidget.numerics.observers import Observer, parse_observer
from qwidget.ops import kinds
from qwidget.recipes.edit import Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.resolution import site_of
from qwidget.sites import vllm
from qwidget.sites.layout import Layout, Op, Site

_SCHEME_CHOICES = ("dtype", "group_size", "per_channel", "symmetric", "dynamic")
_SCALE_CHOICES = ("range", "scale", "scale_dtype", "observer", "min_scale")


def with_partners(plan: Plan, edits: Iterable[Edit]) -> list[Edit]:
    """The edits, and after them those that keep the server able to run the result."""
    edits = list(edits)
    if not plan.backend.joint_layers:
        return edits
    layout, chosen = plan.layout, dict[Site, Edit]()
    for edit in edits:
        site = site_of(layout, edit)
        chosen[site] = chosen[site].with_choices(edit) if site in chosen else edit
    followers = dict(_other_halves(plan, chosen))
    chosen |= followers
    dtypes = {site: DTYPES[edit.dtype] for site, edit in chosen.items() if edit.dtype}
    sets = _partners(plan, dtypes)
    # The last edit in a set of partners decides for all of them.
    schemes = {sets[site][0]: site for site in chosen if _choices(chosen[site], _SCHEME_CHOICES)}
    scales = {layout.joint[site][0]: site for site in chosen if _choices(chosen[site], _SCALE_CHOICES)}
    copies = [(site, sets[site], _SCHEME_CHOICES) for site in schemes.values()]
    copies += [(site, layout.joint[site], _SCALE_CHOICES) for site in scales.values() if not site.is_weight]
    for leader, partners, names in copies:
        choices = _choices(chosen[leader], names)
        for site in partners:
            is_done = site in chosen and _choices(chosen[site], names) == choices
            # A partner that was given another dtype by hand may not take the choice at all.
            if not is_done and (chosen[leader].dtype or plan.dtype(site) == plan.dtype(leader)):
                edit = Edit(*site.id, **choices)
                followers[site] = followers[site].with_choices(edit) if site in followers else edit
    for site, edit in _changing_hands(plan, chosen):
        followers.setdefault(site, edit)
    return [*edits, *followers.values()]


def _changing_hands(plan: Plan, chosen: dict[Site, Edit]) -> Iterator[tuple[Site, Edit]]:
    """A scale that joint sites share is another tool's at all of them, or at none. So is a scheme that was changed."""
    for site, edit in chosen.items():
        if site.is_given and plan.is_given(site) != bool(edit.given):
            is_changed = edit.given and plan.scheme(site) != plan.start.scheme(site)
            if is_changed or _source_of_scale(plan.start, site) is not None:
                partners = (each for each in plan.layout.joint[site] if each.is_given and each not in chosen)
                yield from ((each, Edit(*each.id, given=bool(edit.given))) for each in partners)


def _partners(plan: Plan, coming: Mapping[Site, DType] | None = None) -> Mapping[Site, list[Site]]:
    """For each site, those that need its scheme, once some sites have been given the dtypes that are `coming`."""
    layout = plan.layout
    stacked = [site for site in layout.sites if site.op.is_stacked_expert and site.op.op_type == kinds.LINEAR]
    is_quantized = dict.fromkeys((site.op.siblings for site in stacked), False)
    is_quantized |= {site.op.siblings: True for site in stacked if site.is_weight and plan.dtype(site).scaled}
    is_quantized |= {site.op.siblings: dtype.scaled for site, dtype in (coming or {}).items() if site.is_weight}
    by_stub: dict[str, list[Site]] = {}
    for site in stacked:
        if is_quantized[site.op.siblings]:
            by_stub.setdefault(site.stub, []).append(site)
    if vllm.serves_cache(plan.backend):
        by_stub["output"] = layout.cache_sites
    return layout.partners | {site: sites for sites in by_stub.values() for site in sites}


def _choices(edit: Edit, names: Iterable[str]) -> dict[str, Any]:
    return {name: edit.changes[name] for name in names if name in edit.changes}


def _other_halves(plan: Plan, chosen: dict[Site, Edit]) -> Iterator[tuple[Site, Edit]]:
    """No kernel takes a quantized input on float weights, so an input goes to float with them, and comes back.

    Nor does any take fp8 experts on float inputs, so those weights follow their inputs.
    """
    for op in dict.fromkeys(site.op for site, edit in chosen.items() if edit.dtype):
        weight, source = operands(plan.layout, op)
        if weight is None or source is None:
            continue
        after = {site: chosen.get(site, Edit(*site.id)).dtype or plan.dtype(site).name for site in (weight, source)}
        if DTYPES[after[source]].scaled and not DTYPES[after[weight]].scaled:
            if source not in chosen:
                yield source, Edit(*source.id, dtype=FP32.name)
            elif weight not in chosen:
                yield weight, Edit(*weight.id, dtype=plan.backend.weights)
        elif DTYPES[after[weight]].scaled and not plan.dtype(weight).scaled and source not in chosen:
            yield source, Edit(*source.id, dtype=source.dtype.name)
        elif op.expert and DTYPES[after[weight]] == FP8 and not DTYPES[after[source]].scaled and weight not in chosen:
            yield weight, Edit(*weight.id, dtype=FP32.name)


def moving_together(plan: Plan) -> dict[Site, list[Site]]:
    """For each site, all that take a new scheme with it: its tied twins, its partners, and theirs in turn."""
    layout, found = plan.layout, dict[Site, list[Site]]()
    if not plan.backend.joint_layers:
        return layout.tied
    sets = _partners(plan)
    unread = {sites[0]: sites for sites in sets.values()}
    for site in layout.sites:
        if site not in found:
            group = found[site] = [site]
            for member in group:  # it grows as it is read
                added = [each for each in (*layout.tied[member], *unread.pop(sets[member][0], ())) if each not in found]
                found |= dict.fromkeys(added, group)
                group += dict.fromkeys(added)
    return found


def operands(layout: Layout, op: Op) -> tuple[Site | None, Site | None]:
    """The sites of a layer's weight and of its input."""
    by_stub = {site.stub: site for site in layout.sites_of[op]}
    return by_stub.get("weight"), by_stub.get("input")


def what_ifs(plan: Plan) -> dict[Site, str]:
    """The sites that the backend's target cannot run as the edits have left them, each with a sentence on why."""
    target = f"the {plan.backend.name} backend's target"
    found = {
        site: f"{target} cannot run the {site.stub} of {site.name} as {plan.scheme(site)}."
        for site in plan.layout.sites
        if site in plan.edits and not plan.can_run(site)
    }
    if plan.backend.joint_layers:
        for site, reason in refused_layers(plan, plan.edits).items():
            found.setdefault(site, f"at {site.name}, {reason}")
        for partners in splits(plan, plan.edits):
            found |= dict.fromkeys((site for site in partners if site not in found), describe_split(partners))
    return found


def refused_layers(plan: Plan, among: Iterable[Site]) -> dict[Site, str]:
    """Those of the sites in whose layer vLLM would not run the schemes as they are, each with the reason."""
    found = {}
    for site in among:
        weight, source = operands(plan.layout, site.op)
        inputs = plan.scheme(source) if source else None
        if weight and not site.cache and (reason := vllm.objection(site.op, plan.scheme(weight), inputs)):
            found[site] = reason
    return found


def splits(plan: Plan, among: Iterable[Site]) -> list[list[Site]]:
    """The sets of partners that hold one of the sites, and that differ in scheme or in a shared scale."""
    layout, among, found = plan.layout, list(among), []
    sets = _partners(plan)
    for first in dict.fromkeys(sets[site][0] for site in among):
        if len({plan.scheme(site) if plan.dtype(site).scaled else None for site in sets[first]}) > 1:
            found.append(sets[first])
    split = {site for partners in found for site in partners}
    for first in dict.fromkeys(layout.joint[site][0] for site in among if site not in split):
        if len({_source_of_scale(plan, site) for site in layout.joint[first]}) > 1:
            found.append(layout.joint[first])
    return found


def _source_of_scale(plan: Plan, site: Site) -> object:
    """Equal for joint sites that get the same scale for the whole tensor. It needs no statistics."""
    scheme, edit = plan.scheme(site), plan.edits.get(site) or Edit(*site.id)
    is_calibrated = not site.is_weight and scheme.dtype.scaled and not scheme.dynamic
    is_dynamic = scheme.dynamic and not scheme.dtype.block
    if is_dynamic or not (is_calibrated or vllm.has_joint_scale(scheme)):
        return None
    if plan.is_given(site):
        return "given"
    if edit.has_fixed_range:
        return edit.range, edit.scale, edit.scale_dtype, edit.min_scale
    if site.is_weight and not plan.backend.joint_layers:  # each weight then has the range of its own values
        return site
    return edit.observer or (Observer() if site.is_weight else parse_observer(plan.recipe.observer)), edit.min_scale


def describe_split(partners: list[Site]) -> str:
    names = list(dict.fromkeys(site.name for site in partners))
    listed = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) < 5 else f"{names[0]} to {names[-1]}"
    if partners[0].cache:
        return "a checkpoint has one scheme for the whole key-value cache, and these sites differ."
    if len({site.op.expert for site in partners}) > 1:
        return f"the {partners[0].stub}s of the experts, {listed}, are loaded under one scheme, and they differ."
    return f"vLLM runs {listed} as one, so their {partners[0].stub}s need one scheme and one scale, and they differ."
