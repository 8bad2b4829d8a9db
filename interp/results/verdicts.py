"""What the examples show. Every class, ranking and comparison in a finding rests on these rules.

A claim about one of many rows needs an interval that is widened for the number of rows looked at (Bonferroni), so that
the chance of any false claim among them is at most 5%. To compare two rows, judge `a.less(b)`, which is paired by
example. An estimate, or a row of one example, has no interval, and so supports no claim.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from interp.results.effects import Effects
from interp.results.intervals import ALPHA

Array = np.ndarray
Rows = Bool[Array, " row"]

ROUNDING = 1e-6
"""A difference as small as this may be the arithmetic's own, however steady it is."""
_ROUND_COUNTS = [step * 10**power for power in range(6) for step in (10, 15, 20, 30, 50)]


@dataclass(frozen=True, eq=False)
class Shown:
    """Bounds that hold for all the rows at once."""

    low: Float[Array, " row"]
    high: Float[Array, " row"]

    def above(self, threshold: float | Array = 0.0) -> Rows:
        return self.low > threshold + ROUNDING

    def below(self, threshold: float | Array = 0.0) -> Rows:
        return self.high < threshold - ROUNDING

    def apart_from(self, threshold: float | Array = 0.0) -> Rows:
        return self.above(threshold) | self.below(threshold)

    def within(self, least: float | Array, most: float | Array) -> Rows:
        """The rule for "about as much" and "no effect": that an interval includes zero shows neither."""
        return (self.low >= least) & (self.high <= most)


def judge(effects: Effects, looked_at: int | None = None, growth: float = 1.0) -> Shown:
    """`looked_at` is the number of rows, if there were more than these. `growth` forecasts for more examples."""
    rows = max(looked_at or 1, rows_looked_at(effects))
    low, high = effects.bounds(ALPHA / rows, growth)
    for gaps in effects.gap_samples:  # a share of a gap that may be zero has not even a sign
        unknown = ~Shown(*gaps.bounds(ALPHA, growth)).apart_from() & ~np.isnan(low)
        low = np.where(unknown, -np.inf, low)
        high = np.where(unknown, np.inf, high)
    return Shown(low, high)


def rows_looked_at(effects: Effects) -> int:
    """Estimates count, since they had a part in choosing what was measured."""
    return max(effects.chosen_from or 1, len(effects.rows))


@dataclass(frozen=True)
class Ranking:
    top: int
    """The measured row with the largest mean."""
    rivals: list[int]
    """The other measured rows that are not shown to be smaller, the largest first."""
    differs_from_zero: bool
    """Whether `top` is shown to lie on the side of zero that was asked about."""

    @property
    def is_clear(self) -> bool:
        """Whether `top` may be called the largest."""
        return self.differs_from_zero and not self.rivals


def comparable_rows(effects: Effects) -> Rows:
    """Those that were measured and have a mean. A score may not apply to a head, and a group may have no gap."""
    return effects.measured & ~np.isnan(effects.mean)


def rank(effects: Effects, sign: int | None = 1) -> Ranking:
    """Which row is highest; with a `sign` of -1, lowest; and with None, furthest from zero."""
    sizes = np.abs(effects.mean) if sign is None else sign * effects.mean
    candidates = np.flatnonzero(comparable_rows(effects))
    if not len(candidates):
        candidates = np.arange(len(sizes))
    order = np.argsort(-np.nan_to_num(sizes[candidates], nan=-np.inf), kind="stable")
    top = int(candidates[order[0]])
    others = candidates[order[1:]].tolist()
    direction = sign or (1 if effects.mean[top] >= 0 else -1)
    differs = bool(judge(effects.times(direction)).above()[top])
    if not others:
        return Ranking(top, [], differs)
    leader = effects.take([top]).times(direction)
    behind = np.ones(len(others), dtype=bool)
    for side in (1, -1) if sign is None else (sign,):
        differences = effects.take(others).times(side).less(leader)
        behind &= judge(differences, len(effects.rows) - 1).below()
    return Ranking(top, [row for row, is_behind in zip(others, behind, strict=True) if not is_behind], differs)


def examples_needed(
    effects: Effects, settled: Callable[[Shown], Rows] = Shown.apart_from, looked_at: int | None = None
) -> int | None:
    """A round number of examples at which half of the unsettled rows would be `settled`, if means and spreads hold.

    None if there are no such rows, or if no number within reach would do.
    """
    now = judge(effects, looked_at)
    unsettled = ~settled(now) & ~np.isnan(now.low)
    if not unsettled.any():
        return None
    distinct = effects.distinct_examples
    for count in _ROUND_COUNTS:
        if count > distinct and settled(judge(effects, looked_at, count / distinct))[unsettled].mean() >= 0.5:
            return count
    return None


def examples_to_separate(effects: Effects, ranking: Ranking, sign: int | None = 1) -> int | None:
    """The same, for the top row to lead its nearest rival."""
    first = effects.take([ranking.top])
    second = effects.take([ranking.rivals[0]])
    if sign is None and first.mean[0] * second.mean[0] < 0:
        second = second.times(-1)
    return examples_needed(first.less(second), looked_at=len(effects.rows) - 1)
