"""95% intervals over examples. With one example there is none, and the bounds are NaN."""

from collections.abc import Iterator
from math import sqrt
from statistics import NormalDist

import numpy as np
import scipy  # loads a submodule on first use
from jaxtyping import Float

Array = np.ndarray
Bounds = tuple[Array, Array]

RESAMPLES = 2000
_Z = NormalDist().inv_cdf(0.975)


def proportion_interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's score interval, which does not collapse at 0 or 100%."""
    centre, spread = right + _Z**2 / 2, _Z * sqrt(right * (count - right) / count + _Z**2 / 4)
    return max(0.0, (centre - spread) / (count + _Z**2)), min(1.0, (centre + spread) / (count + _Z**2))


def mean_interval(values: Float[Array, "series example"], seed: int) -> Bounds:
    """A percentile bootstrap. Every series sees the same resamples."""
    return _percentiles(values, _resampled_means(values, seed))


def ratio_interval(
    numerators: Float[Array, "series example"], denominator: Float[Array, " example"], seed: int
) -> Bounds:
    """Of the ratio of means, with each example's numerator and denominator resampled together."""
    means = _resampled_means(np.vstack([denominator, numerators]), seed)
    kept = means[0] != 0
    return _percentiles(numerators, means[1:, kept] / means[0, kept])


def ratio_interval_from_sums(sums: Float[Array, "3 series"], denominator: Float[Array, " example"]) -> Bounds:
    """By the delta method with Student's t, from the sums of x, x² and x times the denominator alone."""
    count, (total, squares, products) = len(denominator), sums
    ratio = total / denominator.sum()
    residual = np.maximum(squares - 2 * ratio * products + ratio**2 * (denominator @ denominator), 0)
    spread = (
        np.sqrt(residual * count / max(count - 1, 1)) / abs(denominator.sum()) * scipy.special.stdtrit(count - 1, 0.975)
    )
    return ratio - spread, ratio + spread


def accuracy_drop_interval(drops: Float[Array, "series example"]) -> Bounds:
    """Tango's score interval for a difference of paired proportions. A drop is 1 (lost), -1 (gained) or 0."""
    count = drops.shape[1]
    if count < 2:
        return _percentiles(drops, drops)
    tallies = zip((drops > 0).sum(1).tolist(), (drops < 0).sum(1).tolist(), strict=True)
    low, high = np.array(
        [(_tango_low(lost, gained, count), -_tango_low(gained, lost, count)) for lost, gained in tallies]
    ).T
    return low, high


def _tango_low(lost: int, gained: int, count: int) -> float:
    def excess(drop: float) -> float:
        b = (2 * count - lost + gained) * drop - lost - gained
        gain_rate = (sqrt(max(b * b + 8 * count * gained * drop * (1 - drop), 0)) - b) / (4 * count)
        return lost - gained - count * drop - _Z * sqrt(max(count * (2 * gain_rate + drop * (1 - drop)), 0))

    if gained == count:
        return -1.0
    return float(scipy.optimize.brentq(excess, -1.0, (lost - gained) / count - 1e-10))


def _resampled_means(values: Array, seed: int) -> Float[Array, "series resample"]:
    return np.hstack([values @ weights.T for weights in _weights(values.shape[1], seed)])


def _weights(count: int, seed: int) -> Iterator[Array]:
    """Each example's share of each resample, a few resamples at a time so that memory stays small."""
    rng, size = np.random.default_rng(seed), max(1, 500_000 // count)
    for start in range(0, RESAMPLES, size):
        picks = rng.integers(count, size=(min(size, RESAMPLES - start), count))
        yield np.stack([np.bincount(row, minlength=count) for row in picks]) / count


def _percentiles(values: Array, resampled: Array) -> Bounds:
    if values.shape[1] < 2:
        return np.full(len(values), np.nan), np.full(len(values), np.nan)
    low, high = np.percentile(resampled, [2.5, 97.5], axis=1)
    return low, high
