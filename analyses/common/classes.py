"""The class of an ablated component: how much of its performance the model is shown to lose without it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.measure.metrics import KL, LOGPROB, LOSS, Metric
from interp.results import verdicts
from interp.results.effects import Effects

CRITICAL = 0.30
REDUNDANT = 0.01
"""Shares of the performance."""
_IN_NATS = (LOGPROB, LOSS, KL)


def damage(metric: Metric, baseline: ArrayLike, effects: ArrayLike) -> NDArray[np.float64]:
    """Effects as the share of performance lost: of the baseline or, for a metric in nats, of the probability."""
    harm = metric.sign * np.asarray(effects, dtype=float)
    if metric in _IN_NATS:
        return -np.expm1(-np.maximum(harm, -50))
    return harm / np.maximum(np.abs(baseline), 1e-12)


@dataclass(frozen=True, eq=False)
class Damage:
    """Drops in a metric, judged as shares of the performance."""

    drops: Effects
    """With their `baseline`."""
    metric: Metric

    def shown(self, looked_at: int | None = None) -> verdicts.Shown:
        return self.as_shares(verdicts.judge(self.drops, looked_at))

    def classes(self, looked_at: int | None = None) -> NDArray[np.object_]:
        """None for an estimate or for one example, which are never judged."""
        judged = self.drops.measured & (self.drops.distinct_examples > 1)
        return np.where(judged, _classes(self.shown(looked_at)), np.array(None))

    def examples_needed(self) -> int | None:
        """To give half of the unclear rows a class."""
        return verdicts.examples_needed(self.drops, lambda shown: _classes(self.as_shares(shown)) != "unclear")

    def as_shares(self, shown: verdicts.Shown) -> verdicts.Shown:
        assert self.drops.baseline is not None
        baseline = self.drops.mean_of(self.drops.baseline)
        ends = [damage(self.metric, baseline, end) for end in (shown.low, shown.high)]
        return verdicts.Shown(np.minimum(*ends), np.maximum(*ends))


def _classes(shares: verdicts.Shown) -> NDArray[np.str_]:
    rules = {
        "critical": shares.above(CRITICAL),
        "moderate": shares.above(REDUNDANT),
        "opposing": shares.below(-REDUNDANT),
        "redundant": shares.within(-REDUNDANT, REDUNDANT),
    }
    return np.select(list(rules.values()), list(rules), "unclear")
