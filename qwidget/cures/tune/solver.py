"""The cheapest choice of one option per site whose errors, added up, stay within an allowance."""

import itertools
from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from qwidget.backends.layout import Site, SiteId
from qwidget.cures.tune.options import Menu, Option
from qwidget.numerics.dtypes import FP32
from qwidget.recipes.plan import Plan

Choice = dict[Site, Option]

_SILENCE = 1e-20  # noise over signal; no error at all has no decibels
_TIE_BREAK = 1e-4  # the weight of bits, where the cost that was asked for makes no difference
_LIMITS = {"mip_rel_gap": 1e-3, "node_limit": 200, "time_limit": 20}


class Solver:
    """A variable per option. For `bops`, one more per pair of options that a product multiplies."""

    def __init__(self, plan: Plan, menu: Menu, cost: str) -> None:
        self._layout, self._menu = plan.layout, menu
        self._options = [option for options in menu.values() for option in options]
        numbers = itertools.count()
        self._columns = {site: [next(numbers) for _ in options] for site, options in menu.items()}
        self._noise = np.array([option.noise for option in self._options]).T
        # "At least one" option comes to the same as "exactly one", at which HiGHS prints a stray line now and then.
        self._rules = [(dict.fromkeys(columns, 1.0), 1.0, np.inf) for columns in self._columns.values()]
        self._prices = self._price_list(cost)
        rows, least, most = zip(*self._rules, strict=True)
        self._structure = LinearConstraint(self._matrix(rows), least, most)

    @property
    def finest(self) -> Choice:
        """The choice with the least error, whatever it costs."""
        return {site: min(options, key=lambda each: each.noise.sum()) for site, options in self._menu.items()}

    @property
    def cheapest(self) -> Choice:
        return {
            site: min(options, key=lambda each: (each.dtype.bits, each.noise.sum()))
            for site, options in self._menu.items()
        }

    @staticmethod
    def predict(choice: Choice) -> np.ndarray:
        """Noise over signal at each output, in decibels, if the errors of the sites simply add up."""
        return 10 * np.log10(np.sum([option.noise for option in choice.values()], axis=0) + _SILENCE)

    def solve(self, allowance_db: np.ndarray) -> Choice:
        """Where no choice keeps within the allowance, the finest."""
        size, pairs = len(self._options), len(self._prices) - len(self._options)
        shares = self._noise / 10 ** (allowance_db[:, None] / 10)
        fits = (shares <= 1).all(0)
        found = milp(
            self._prices,
            integrality=np.r_[np.ones(size), np.zeros(pairs)],
            bounds=Bounds(0, np.r_[fits, np.ones(pairs)]),
            constraints=[self._structure, LinearConstraint(np.pad(shares * fits, ((0, 0), (0, pairs))), ub=1)],
            options=dict(_LIMITS),
        )
        if found.x is None:
            return self.finest
        return {site: self._menu[site][found.x[columns].argmax()] for site, columns in self._columns.items()}

    def _price_list(self, cost: str) -> np.ndarray:
        """What each variable costs beyond the least that its site, or its product, can cost."""
        bits = np.concatenate([site.elements * _above_least(self._bits(site)) for site in self._menu], dtype=np.float64)
        if cost == "bops":
            prices = self._product_prices()
        else:
            counts = [cost == "bits" or site.is_weight for site, row in self._menu.items() for _ in row]
            prices = bits * counts
        unit = prices[prices > 0].min() if prices.any() else 1.0
        prices = prices / max(unit, prices.max() * 1e-6)
        # Among equals, fewer bits and then fewer edits.
        edits = np.array([option.edit is not None for option in self._options])
        prices[: len(bits)] += _TIE_BREAK * (1 + 100 * bits / max(bits.max(), 1)) * edits
        return prices

    def _product_prices(self) -> np.ndarray:
        prices = [0.0] * len(self._options)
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
        return None if site is None else self._layout.tied[self._layout.by_id[site]][0]

    def _bits(self, site: Site) -> np.ndarray:
        return np.array([option.dtype.bits for option in self._menu[site]], np.float64)

    def _matrix(self, rows: Iterable[dict[int, float]]) -> sparse.csr_matrix:
        entries = [(value, row, column) for row, rule in enumerate(rows) for column, value in rule.items()]
        values, *positions = zip(*entries, strict=True)
        return sparse.csr_matrix((values, tuple(positions)), shape=(len(self._rules), len(self._prices)))


def _above_least(prices: np.ndarray) -> np.ndarray:
    return prices - prices.min()
