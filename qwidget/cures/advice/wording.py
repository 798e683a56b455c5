"""Names and numbers, as a sentence gives them."""

from collections.abc import Sequence

from qwidget.ops import kinds
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import Op, Site


def named(each: Op | Site) -> str:
    """The name, for a sentence. A bare "2" from a Sequential becomes "linear 2"."""
    op = each.op if isinstance(each, Site) else each
    return f"{op.op_type} {each.name}" if each.name[0].isdigit() else each.name


def not_by_int16(plan: Plan, site: Site) -> str:
    """For a site that clips. It does not hold for a given one, which any edit quantizes anew under a range of ours."""
    return "" if plan.is_given(site) else " int16 will not help: a flip keeps the range."


def called(site: Site) -> str:
    return site.name if site.op.op_type == kinds.INPUT or site.cache else f"the {site.stub} of {named(site)}"


def span(low: float, high: float) -> str:
    return f"{number(low)}..{number(high)}"


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def listing(names: Sequence[str], shown: int = 3) -> str:
    if len(names) > shown + 1:
        return f"{', '.join(names[:shown])} and {len(names) - shown} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def sentence(start: str) -> str:
    """The words at the start of a sentence. An op's name keeps its case."""
    return start[0].upper() + start[1:] if start.startswith(("the ", "output ")) else start
