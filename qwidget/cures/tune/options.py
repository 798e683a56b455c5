"""What each site may become, and the loss that it would then cause alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qwidget.cures.choices import can_offer, listed_dtypes, regrids
from qwidget.cures.clashes import has_own_range
from qwidget.cures.harm import Meter
from qwidget.cures.kernels import runs_whole_ops
from qwidget.cures.ranges import mask_range, useful_range, wider_range
from qwidget.cures.saturation import window
from qwidget.cures.survey import Survey, float_survey
from qwidget.cures.tune.request import Request, moving_under
from qwidget.jobs import Job, part_of
from qwidget.numerics.dtypes import FP32, QINT8, QINT16, DType
from qwidget.numerics.observers import Observer
from qwidget.numerics.statistics import Statistics
from qwidget.recipes.edit import RANGE_CHOICES, Edit
from qwidget.recipes.plan import Plan
from qwidget.recipes.schemes import takes
from qwidget.reports.given import anew
from qwidget.reports.patterns import clips
from qwidget.reports.sites import CACHE_BYTES, site_bits
from qwidget.sites.layout import Site
from qwidget.sites.vllm import has_joint_scale
from qwidget.study.study import Study


@dataclass(frozen=True, eq=False)
class Option:
    edit: Edit | None  # None leaves the site as it is
    dtype: DType
    bits: float  # as `cost` counts them, with the scales of groups and blocks
    noise: np.ndarray  # the loss at each chosen output
    followers: tuple[Edit, ...] = ()  # the edits of the site's partners, whose bits and loss it includes

    @property
    def edits(self) -> tuple[Edit, ...]:
        return self.followers if self.edit is None else (self.edit, *self.followers)


Menu = dict[Site, list[Option]]
"""The options of every site; the first of those that move together stands for them all."""


def make_menu(study: Study, plan: Plan, request: Request) -> Job[Menu]:
    survey = yield from part_of(float_survey(study, plan), 0, 10)
    edits = {
        site: [None, *(_edits(study, plan, site, request, survey) if request.may_change(site) else ())]
        for site, twins in plan.layout.tied.items()
        if site is twins[0]
    }
    # The error of the weights would drown out the differences between the ways to spend a budget on the cache.
    is_cache_budget = request.cost == CACHE_BYTES and not request.goals
    weighed = {site: row for site, row in edits.items() if site.cache or not is_cache_budget}
    cells = {site: [plan.alone_after(site, edit) for edit in row] for site, row in weighed.items()}
    noise = yield from part_of(Meter(study, request.outputs, request.objective).harms(cells), 1, 10, 9)
    noise |= {site: [np.zeros(len(request.outputs))] for site in edits if site not in weighed}
    together, rows = moving_under(plan, request.cost), dict[Site, Menu]()
    for site, row in edits.items():
        schemes = [plan.scheme_after(site, edit) for edit in row]
        rows.setdefault(together[site][0], {})[site] = [
            Option(edit, scheme.dtype, site_bits(site, scheme), each)
            for edit, scheme, each in zip(row, schemes, noise[site], strict=True)
            # Another tool's codes stay, unless nearest rounding halves their error.
            if edit != anew(site) or (2 * each < noise[site][0]).any()
        ]
    keep_float = runs_whole_ops(plan.backend)
    return {first: _worthwhile(_in_common(plan, each), keep_float=keep_float) for first, each in rows.items()}


def _in_common(plan: Plan, partners: Menu) -> list[Option]:
    """The options that these sites can all take at once. The first leaves them as they are."""
    if len(partners) == 1:
        return next(iter(partners.values()))

    def shared_part(site: Site, option: Option) -> object:
        scheme = plan.scheme_after(site, option.edit)
        shares_scale = site.op.joint and (not site.is_weight or has_joint_scale(scheme))
        return scheme, *(getattr(option.edit, name, None) if shares_scale else None for name in RANGE_CHOICES)

    bests = [
        {shared_part(site, option): option for option in sorted(row, key=lambda each: each.noise.sum())[::-1]}
        for site, row in partners.items()
    ]
    picks = [[best[key] for best in bests] for key in bests[0] if all(key in best for best in bests)]
    return [
        Option(
            first.edit,
            first.dtype,
            first.bits + sum(each.bits for each in others),
            first.noise + sum(each.noise for each in others),
            tuple(each.edit for each in others if each.edit),
        )
        for first, *others in [[row[0] for row in partners.values()], *picks]
    ]


def wider_dtypes(plan: Plan, site: Site) -> tuple[DType, ...]:
    """What a site may become unless the user says otherwise."""
    if (listed := listed_dtypes(plan, site)) is None:
        return (QINT8, QINT16) if site.dtype.bits < QINT8.bits else (QINT16,)
    return tuple(each for each in listed if each.bits > site.dtype.bits)


def allowed_dtypes(plan: Plan, site: Site, request: Request) -> Iterator[DType]:
    """A site that the user raised comes down only to the backend's width or below, which must be asked for."""
    now, dtypes = plan.dtype(site), request.dtypes
    if plan.backend.float_head and site.dtype == FP32:  # quantizing an embedding or a head is the user's own choice
        return
    if dtypes is None:
        dtypes = wider_dtypes(plan, site)
    for dtype in dtypes:
        if dtype.is_integer and site.dtype.is_integer and dtype.bits == site.dtype.bits:
            dtype = site.dtype  # the backend's own grid, signed or not
        is_in_reach = dtype != now and (dtype.bits >= now.bits or dtype.bits <= site.dtype.bits)
        if request.cost == CACHE_BYTES and request.dtypes:  # no checkpoint holds a mixed cache, so any is a what-if
            is_offered = site.cache is not None and takes(site, dtype)
        else:
            is_offered = can_offer(plan, site, Edit(*site.id, dtype=dtype.name))
        if is_in_reach and is_offered:
            yield dtype


def _edits(study: Study, plan: Plan, site: Site, request: Request, survey: Survey) -> Iterator[Edit]:
    """A mended range comes before the one it has, and so wins a tie."""
    now, seen = plan.dtype(site), survey.statistics.get(site)
    dtypes = list(allowed_dtypes(plan, site, request))
    if site.is_weight and plan.is_given(site):
        yield anew(site)
    for dtype in dict.fromkeys([now, *dtypes]):
        name = None if dtype == now else dtype.name
        if mend := _mend(plan, site, dtype, seen):
            yield Edit(*site.id, dtype=name, **mend)
        if name is not None:
            yield Edit(*site.id, dtype=name)
    if seen is not None and site.own_grid is None and not has_own_range(plan, site) and plan.grid(site) is not None:
        felt = window(study.graph, site, survey.softmax_floors)
        if narrow := felt and useful_range(plan, site, seen, felt):
            yield Edit(*site.id, range=narrow)
    if request.max_promoted == 0 or all(dtype.bits <= now.bits for dtype in dtypes):
        yield from (Edit(*site.id, **change) for change in regrids(plan, site))


def _mend(plan: Plan, site: Site, dtype: DType, seen: Statistics | None) -> dict[str, Any]:
    """The change that gives a static grid a better range at `dtype`, if its own clips or is set by a mask."""
    grid = plan.grid(site, dtype)
    if grid is None or not dtype.scaled:
        return {}
    if site.is_weight:
        is_chosen = site in plan.edits or site.given is not None  # any other weight has its whole range
        is_cut = is_chosen and clips(grid, *plan.statistics(site).range)
        return {"observer": Observer()} if is_cut else {}
    if seen is None:
        return {}
    if narrow := mask_range(plan.layout, site, seen):
        return {"range": narrow}
    return {"range": wider_range(plan, site, seen, dtype)} if clips(grid, seen.low, seen.high) else {}


def _worthwhile(options: list[Option], *, keep_float: bool) -> list[Option]:
    """Without the edits that another option of no more bits beats at every output."""

    def beats(one: Option, other: Option) -> bool:
        if keep_float and one.dtype.scaled != other.dtype.scaled:  # its op's other sites may need it to follow
            return False
        return one.bits <= other.bits and one.dtype.bits <= other.dtype.bits and bool((one.noise <= other.noise).all())

    kept = options[:1]
    for option in options[1:]:
        if not any(beats(other, option) for other in kept):
            kept = [kept[0], *(other for other in kept[1:] if not beats(option, other)), option]
    return kept
