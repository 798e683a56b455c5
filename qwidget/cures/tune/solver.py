"""The cheapest choice of one option per site whose errors, added up, stay within an allowance."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from qwidget.cures.kernels import Kernel, is_float, kernels
from qwidget.cures.tune.options import Menu, Option
from qwidget.cures.tune.request import moving_under
from qwidget.numerics.dtypes import FP32
from qwidget.recipes.plan import Plan
from qwidget.reports.sites import CACHE_BYTES, WORK, work_factor
from qwidget.sites.backend import Backend
from qwidget.sites.layout import Op, Site, SiteId
from qwidget.sites.placement import runs_on_integers

Choice = dict[Site, Option]

SLACK_DB = 0.05  # an allowance of exactly the least error may round to less
_CLOSE_CALLS = 32
_STRIDE_DB = 10.0
_SILENCE = 1e-20  # a loss; no error at all has no decibels
_TIE_BREAK = 1e-4  # the weight of bits, where the cost that was asked for makes no difference
_LIMITS = {"mip_rel_gap": 1e-3, "node_limit": 200, "time_limit": 20}


class Solver:
    """A variable per option, then one per op that a rule counts or keeps whole, and per pair that `bops` multiplies."""

    def __init__(self, plan: Plan, menu: Menu, cost: str, max_promoted: int | None = None) -> None:
        self._layout, self._menu, self._together = plan.layout, menu, moving_under(plan, cost)
        self._options = [option for options in menu.values() for option in options]
        self._numbers = itertools.count()
        self._columns = {site: [next(self._numbers) for _ in options] for site, options in menu.items()}
        self._noise = np.array([option.noise for option in self._options]).T
        # "At least one" option comes to the same as "exactly one", at which HiGHS prints a stray line now and then.
        self._rules = [(dict.fromkeys(columns, 1.0), 1.0, np.inf) for columns in self._columns.values()]
        promoted = self._keep_ops_whole(plan)
        if max_promoted is not None:
            self._limit_ops(promoted, max_promoted)
        self._presolves = cost != WORK  # there it gains no time, and makes HiGHS print stray lines
        self._are_sites_free = len(self._rules) == len(menu)
        self._prices = self._price_list(cost, next(self._numbers), plan.backend, promoted)
        rows, least, most = zip(*self._rules, strict=True)
        self._structure = LinearConstraint(self._matrix(rows), least, most)

    @cached_property
    def finest(self) -> Choice:
        """The choice with the least error, whatever it costs."""
        choice = {site: min(options, key=lambda each: each.noise.sum()) for site, options in self._menu.items()}
        if self._are_sites_free:
            return choice
        least, choice = self.predict(choice) + SLACK_DB, self.unchanged
        if found := self._cheapest_within(least):
            return found
        low, high = least.min(), self.predict(choice).max() + SLACK_DB
        while high - low > SLACK_DB:
            middle = max((low + high) / 2, high - _STRIDE_DB)
            if found := self._cheapest_within(np.maximum(least, middle)):
                choice, high = found, min(middle, self.predict(found).max())
            else:
                low = middle
        return choice

    @cached_property
    def cheapest(self) -> Choice:
        if not self._are_sites_free:
            return self._cheapest_within(np.full(len(self._noise), np.inf)) or self.unchanged
        return {site: min(row, key=lambda each: (each.bits, each.noise.sum())) for site, row in self._menu.items()}

    @property
    def unchanged(self) -> Choice:
        return {site: options[0] for site, options in self._menu.items()}

    @staticmethod
    def predict(choice: Choice) -> np.ndarray:
        """The loss at each output, in decibels, if the errors of the sites simply add up."""
        return 10 * np.log10(np.sum([option.noise for option in choice.values()], axis=0) + _SILENCE)

    def solve(self, allowance_db: np.ndarray) -> Choice:
        """Where no choice keeps within the allowance, the finest."""
        return self._cheapest_within(allowance_db) or self.finest

    def _cheapest_within(self, allowance_db: np.ndarray) -> Choice | None:
        size, pairs = len(self._options), len(self._prices) - len(self._options)
        shares = self._noise / 10 ** (allowance_db[:, None] / 10)
        fits = (shares <= 1).all(0)
        error = sparse.csr_matrix(np.pad(shares * fits, ((0, 0), (0, pairs))))
        bounds = [Bounds(0, np.r_[fits, np.ones(pairs)])]
        if self._are_sites_free and len(self._menu) > 2 * _CLOSE_CALLS:
            if (core := self._close_calls(error, bounds[0].ub)) is None:
                return None
            bounds.insert(0, core)
        for each in bounds:
            found = milp(
                self._prices,
                integrality=np.r_[np.ones(size), np.zeros(pairs)],
                bounds=each,
                constraints=[self._structure, LinearConstraint(error, ub=1)],
                options=_LIMITS | {"presolve": self._presolves},
            )
            if found.x is not None:
                break
        else:
            return None
        # A site may be given a free option beside the one that a rule asks of it; that one is the wider.
        picked = {site: [self._options[at] for at in row if found.x[at] > 0.5] for site, row in self._columns.items()}
        return {site: max(options, key=lambda each: each.dtype.bits) for site, options in picked.items()}

    def _close_calls(self, error: sparse.csr_matrix, allowed: np.ndarray) -> Bounds | None:
        """Bounds that leave open only the sites where the linear relaxation is nearest to choosing otherwise.

        The time of a whole integer program grows far faster than the model. None if even the relaxation fails.
        """
        rules, least = self._structure.A, self._structure.lb
        is_exact = least == self._structure.ub
        relaxed = linprog(
            self._prices,
            A_ub=sparse.vstack([error, -rules[~is_exact]]),
            b_ub=np.r_[np.ones(error.shape[0]), -least[~is_exact]],
            A_eq=rules[is_exact],
            b_eq=least[is_exact],
            bounds=np.c_[np.zeros(len(allowed)), np.where(allowed, np.inf, 0)],
        )
        if relaxed.x is None:
            return None
        regret = np.where(allowed * (relaxed.x < 1 - 1e-6), relaxed.lower.marginals, np.inf)
        rows = sorted(self._columns.values(), key=lambda row: (relaxed.x[row].max() > 1 - 1e-6, regret[row].min()))
        low, high = np.zeros(len(allowed)), allowed.copy()
        for row in rows[_CLOSE_CALLS:]:
            low[row] = high[row] = np.arange(len(row)) == relaxed.x[row].argmax()
        return Bounds(low, high)

    def _keep_ops_whole(self, plan: Plan) -> dict[Op, int]:
        """Rules for a target that has integer kernels and float. Gives the variables of the ops that may leave one."""
        whole = {
            op: kernel
            for op, kernel in kernels(plan).items()
            # An op that the user has left half in float is bound by no rule.
            if len({is_float(plan, site) for site in kernel.own}) <= 1
            and (_starts_in_float(plan, kernel) or not any(is_float(plan, site) for site in kernel.shared))
        }
        in_float = {op: next(self._numbers) for op in whole}
        users: dict[Site, list[Op]] = {}
        for op, kernel in whole.items():
            for site in (*kernel.own, *kernel.shared):
                rule = self._picks(site, lambda option: not option.dtype.scaled) | {in_float[op]: -1.0}
                self._rules.append((rule, 0.0 if site in kernel.own else -np.inf, 0.0))
                users.setdefault(site, []).append(op)
        for site, ops in users.items():  # the output of a promoted op follows it, unless an integer kernel reads it
            floats = self._picks(site, lambda option: not option.dtype.scaled)
            if floats and site.stub == "output" and site.op in ops and not _starts_in_float(plan, whole[site.op]):
                self._rules.append((floats | {in_float[op]: -1.0 for op in ops}, 1.0 - len(ops), np.inf))
        return {op: number for op, number in in_float.items() if not _starts_in_float(plan, whole[op])}

    def _limit_ops(self, promoted: Mapping[Op, int], most: int) -> None:
        raised: dict[Op, int] = defaultdict(lambda: next(self._numbers))
        for op, number in promoted.items():
            self._rules.append(({number: 1.0, raised[op]: -1.0}, -np.inf, 0.0))
        for site, options in self._menu.items():
            now = options[0].dtype.bits
            if wider := self._picks(site, lambda option, now=now: option.dtype.bits > now):  # type: ignore[misc]
                self._rules += [(wider | {raised[twin.op]: -1.0}, -np.inf, 0.0) for twin in self._together[site]]
        if raised:
            self._rules.append((dict.fromkeys(raised.values(), 1.0), 0.0, most))

    def _picks(self, site: Site, wanted: Callable[[Option], bool]) -> dict[int, float]:
        """The sum that is 1 if the site takes such an option."""
        site = self._together[site][0]
        return {column: 1.0 for column, each in zip(self._columns[site], self._menu[site], strict=True) if wanted(each)}

    def _price_list(self, cost: str, variables: int, backend: Backend, promoted: Mapping[Op, int]) -> np.ndarray:
        """What each variable costs beyond the least that its site, or its product, can cost."""
        sizes = (np.array([option.bits for option in row], np.float64) for row in self._menu.values())
        bits = np.concatenate([_above_least(each) for each in sizes])
        if cost == "bops":
            prices = self._product_prices(variables)
        elif cost == WORK:
            prices = self._work_prices(variables, backend, promoted)
        else:
            counts = [_share_in(cost, site) for site, row in self._menu.items() for _ in row]
            prices = np.pad(bits * counts, (0, variables - len(bits)))
        unit = prices[prices > 0].min() if prices.any() else 1.0
        prices = prices / max(unit, prices.max() * 1e-6)
        # Among equals, fewer bits and then fewer edits.
        edits = np.array([bool(option.edits) for option in self._options])
        prices[: len(bits)] += _TIE_BREAK * (1 + 100 * bits / max(bits.max(), 1)) * edits
        return prices

    def _work_prices(self, variables: int, backend: Backend, promoted: Mapping[Op, int]) -> np.ndarray:
        prices = np.zeros(variables)
        for site, row in self._menu.items():
            factors = np.array([work_factor(option.dtype) for option in row], np.float64)
            prices[self._columns[site]] = 0 if site.is_weight else np.prod(site.shape) * _above_least(factors)
        for op, number in promoted.items():
            prices[number] = op.flops * (work_factor(FP32) - 1) * runs_on_integers(op, backend)
        return prices

    def _product_prices(self, variables: int) -> np.ndarray:
        prices = [0.0] * variables
        for product in (product for op in self._layout.ops for product in op.products):
            left, right = self._owner(product.left), self._owner(product.right)
            if left is not None and right is not None and left is not right:
                prices += self._pair_prices(left, right, product.flops, len(prices))
            elif site := left or right:
                other = self._bits(site) if left is right else FP32.bits
                for column, price in zip(self._columns[site], _above_least(self._bits(site) * other), strict=True):
                    prices[column] += product.flops * price
        return np.array(prices)

    def _pair_prices(self, left: Site, right: Site, flops: int, first: int) -> list[float]:
        """New variables from `first` on, with the rules that tie each pair to its two options."""
        prices = flops * _above_least(np.outer(self._bits(left), self._bits(right)))
        numbers = first + np.arange(prices.size).reshape(prices.shape)
        for site, lines in ((left, numbers), (right, numbers.T)):
            for column, line in zip(self._columns[site], lines.tolist(), strict=True):
                self._rules.append((dict.fromkeys(line, 1.0) | {column: -1.0}, 0.0, 0.0))
        return list(prices.ravel())

    def _owner(self, site: SiteId | None) -> Site | None:
        return None if site is None else self._together[self._layout.by_id[site]][0]

    def _bits(self, site: Site) -> np.ndarray:
        return np.array([option.dtype.bits for option in self._menu[site]], np.float64)

    def _matrix(self, rows: Iterable[dict[int, float]]) -> sparse.csr_matrix:
        entries = [(value, row, column) for row, rule in enumerate(rows) for column, value in rule.items()]
        values, *positions = zip(*entries, strict=True)
        return sparse.csr_matrix((values, tuple(positions)), shape=(len(self._rules), len(self._prices)))


def _share_in(cost: str, site: Site) -> float:
    """How much of the site's bits the cost counts."""
    if cost == CACHE_BYTES:
        return site.cache.per_token / max(site.elements, 1) if site.cache else 0.0
    return float(cost == "bits" or site.is_weight)


def _starts_in_float(plan: Plan, kernel: Kernel) -> bool:
    return any(is_float(plan, site) for site in kernel.own or kernel.shared)


def _above_least(prices: np.ndarray) -> np.ndarray:
    return prices - prices.min()
