"""Intervals over examples. With one example there is none, and the bounds are NaN.

Each kind of sample keeps what its interval needs, so that the same examples give bounds at any level, and a forecast
of the bounds that `growth` times as many examples would give.

`numbers` says which rows are copies of one example, as `repeats.example_numbers` gives it. Copies weigh in the mean
as often as they occur, but they are one observation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy  # loads a submodule on first use
from jaxtyping import Bool, Float, Int

Array = np.ndarray
PerSeries = Float[Array, " series"]
Values = Float[Array, "series example"]
"""An example whose value is NaN does not count in that series."""
Bounds = tuple[PerSeries, PerSeries]
Numbers = Int[Array, " example"] | None

ALPHA = 0.05


@dataclass(frozen=True, eq=False)
class Means:
    """Means, or ratios of means, with Student's t interval."""

    mean: PerSeries
    error: PerSeries
    count: PerSeries
    step: PerSeries | float = 0.0
    """If each example is right or wrong, how far one example moves the mean. A few such often do not vary at all."""

    @classmethod
    def of(cls, values: Values, numbers: Numbers = None) -> "Means":
        return cls.of_ratios([(values, np.ones(values.shape[1]))], numbers)

    @classmethod
    def of_ratios(cls, ratios: Sequence[tuple[Values, Float[Array, " example"]]], numbers: Numbers = None) -> "Means":
        """A sum of ratios of means, each given as its numerators and its denominator. By the delta method."""
        counted = ~np.isnan(sum(numerators for numerators, _ in ratios))
        mean = np.zeros(len(counted))
        residuals = np.zeros(counted.shape)
        with np.errstate(divide="ignore", invalid="ignore"):
            for numerators, denominator in ratios:
                above = np.where(counted, numerators, 0)
                below = np.where(counted, denominator, 0)
                total = below.sum(1, keepdims=True)
                ratio = above.sum(1, keepdims=True) / total
                mean += ratio[:, 0]
                residuals += (above - ratio * below) / total
            copies = _by_example(counted.astype(float), numbers)
            distinct = (copies > 0).sum(1)
            # How far the mean moves when an example is left out with its copies: the jackknife.
            moves = _by_example(residuals, numbers) / (1 - copies / copies.sum(1, keepdims=True))
            error = np.sqrt(np.square(moves).sum(1) * (distinct - 1) / distinct)
        return cls(mean, error, _effective_count(counted, numbers))

    @classmethod
    def of_sums(
        cls, sums: Float[Array, "3 series"], denominator: Float[Array, " example"], numbers: Numbers = None
    ) -> "Means":
        """A ratio of means, from the sums of x, x² and x times the denominator, where the values are too many to keep.

        In the last two, each row's term is multiplied by the number of copies of its example.
        """
        total, squares, products = sums
        count = _effective_count(np.ones((1, len(denominator)), dtype=bool), numbers)
        below = _by_example(denominator[None], numbers)[0]
        ratio = total / below.sum()
        residual = np.maximum(squares - 2 * ratio * products + ratio**2 * (below @ below), 0)
        error = np.sqrt(residual * count / (count - 1)) / abs(below.sum())
        return cls(ratio, error, np.broadcast_to(count, ratio.shape))

    def bounds(self, alpha: float = ALPHA, growth: float = 1.0) -> Bounds:
        freedom = np.maximum(self.count * growth - 1, 1)
        levels, level_of = np.unique(freedom, return_inverse=True)  # most series share one, and each is slow
        spread = scipy.special.stdtrit(levels, 1 - alpha / 2)[level_of] * self.error / np.sqrt(growth)
        # As in a score interval, allow for the outcomes that a sample of this size may well have missed.
        missed = _normal_quantile(alpha) ** 2 * self.step / growth / 2
        spread = np.hypot(spread, missed) + missed
        return self.mean - spread, self.mean + spread


@dataclass(frozen=True, eq=False)
class Proportions:
    """Shares of the examples, with Wilson's score interval, which does not collapse at 0 or 100%."""

    mean: PerSeries
    count: PerSeries

    @classmethod
    def of(cls, hits: Values, numbers: Numbers = None) -> "Proportions":
        counted = ~np.isnan(hits)
        return cls(_share(hits > 0, counted), _effective_count(counted, numbers))

    def bounds(self, alpha: float = ALPHA, growth: float = 1.0) -> Bounds:
        """SciPy's takes whole numbers of examples alone, and copies count as fractions here."""
        share = self.mean
        weight = _normal_quantile(alpha) ** 2 / (self.count * growth)
        middle = (share + weight / 2) / (1 + weight)
        spread = np.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
        return (middle - spread).clip(0, share), (middle + spread).clip(share, 1)


@dataclass(frozen=True, eq=False)
class PairedProportions:
    """Drops in accuracy, from the shares of the examples that were lost and gained, with Tango's score interval."""

    lost: PerSeries
    gained: PerSeries
    count: PerSeries

    @classmethod
    def of(cls, drops: Values, numbers: Numbers = None) -> "PairedProportions":
        """A drop is 1 (lost), -1 (gained), 0, or a mean of such."""
        counted = ~np.isnan(drops)
        return cls(
            _share(np.fmax(drops, 0), counted), _share(np.fmax(-drops, 0), counted), _effective_count(counted, numbers)
        )

    @property
    def mean(self) -> PerSeries:
        return self.lost - self.gained

    def bounds(self, alpha: float = ALPHA, growth: float = 1.0) -> Bounds:
        z = _normal_quantile(alpha)
        count = self.count * growth
        return _tango_low(self.lost, self.gained, count, z), -_tango_low(self.gained, self.lost, count, z)


Sample = Means | Proportions | PairedProportions


def proportion_interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval of one share."""
    low, high = Proportions(np.array([right / count]), np.array([count])).bounds()
    return float(low[0]), float(high[0])


def _normal_quantile(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)


def _share(hits: Array, counted: Bool[Array, "series example"]) -> PerSeries:
    with np.errstate(invalid="ignore"):
        return hits.sum(1) / counted.sum(1)


def _effective_count(counted: Bool[Array, "series example"], numbers: Numbers) -> PerSeries:
    """Kish's effective number of examples; NaN where there are fewer than two."""
    copies = _by_example(counted.astype(float), numbers)
    with np.errstate(invalid="ignore"):
        count = np.square(copies.sum(1)) / np.square(copies).sum(1)
    return np.where((copies > 0).sum(1) > 1, count, np.nan)


def _tango_low(lost: Array, gained: Array, count: Array, z: float) -> Array:
    """By bisection. SciPy does not have this interval."""
    low = np.full_like(lost, -1)
    high = lost - gained
    for _ in range(50):
        drop = (low + high) / 2
        b = (2 - lost + gained) * drop - lost - gained
        gain_rate = (np.sqrt((b * b + 8 * gained * drop * (1 - drop)).clip(0)) - b) / 4
        rejected = lost - gained - drop > z * np.sqrt((2 * gain_rate + drop * (1 - drop)).clip(0) / count)
        low = np.where(rejected, drop, low)
        high = np.where(rejected, high, drop)
    return np.where(np.isnan(count), np.nan, low)


def _by_example(values: Values, numbers: Numbers) -> Float[Array, "series distinct"]:
    """With the copies of each example added up."""
    if numbers is None or len(np.unique(numbers)) == len(numbers):
        return values
    order = np.argsort(numbers, kind="stable")
    starts = np.unique(numbers[order], return_index=True)[1]
    return np.add.reduceat(values[:, order], starts, axis=1)
