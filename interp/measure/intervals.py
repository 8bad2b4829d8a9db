"""95% intervals over examples. With one example there is none, and the bounds are NaN.

`numbers` says which rows are copies of one example, as `repeats.example_numbers` gives it. Copies weigh in the mean
as often as they occur, but they are one observation.
"""

import warnings
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import scipy  # loads a submodule on first use
from jaxtyping import Float, Int

Array = np.ndarray
Bounds = tuple[Array, Array]
Numbers = Int[Array, " example"] | None

RESAMPLES = 2000
_Z = NormalDist().inv_cdf(0.975)


def proportion_interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's score interval, which does not collapse at 0 or 100%."""
    low, high = scipy.stats.binomtest(int(right), int(count)).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values: Float[Array, "series example"], seed: int, numbers: Numbers = None) -> Bounds:
    """A percentile bootstrap. Every series sees the same resamples."""
    return ratio_interval(values, np.ones(values.shape[1]), seed, numbers)


def ratio_interval(
    numerators: Float[Array, "series example"],
    denominator: Float[Array, " example"],
    seed: int,
    numbers: Numbers = None,
) -> Bounds:
    """Of the ratio of means, with each example's numerator and denominator resampled together."""
    return ratios_interval([(numerators, denominator)], seed, numbers)


def ratios_interval(ratios: Sequence[tuple[Array, Array]], seed: int, numbers: Numbers = None) -> Bounds:
    """Of a sum of such ratios, each given as its numerators and its denominator."""
    series = len(ratios[0][0])
    values = _summed(np.vstack([part for above, below in ratios for part in (below, above)]), numbers)
    if (count := values.shape[1]) < 2:
        return _none(series)

    def totals(picks: Int[Array, "*resample pick"], axis: int) -> Array:
        times = np.apply_along_axis(np.bincount, axis, picks, minlength=count)
        return values @ times.T.astype(float)

    with warnings.catch_warnings(action="ignore"):  # SciPy's own interval, of the totals, is not the one wanted
        resampled = scipy.stats.bootstrap(
            [np.arange(count)],
            totals,
            n_resamples=RESAMPLES,
            batch=max(1, 500_000 // count),
            method="percentile",
            rng=np.random.default_rng(seed),
        ).bootstrap_distribution.reshape(len(ratios), 1 + series, RESAMPLES)
    resampled = resampled[:, :, resampled[:, 0].all(0)]
    if not resampled.size:
        return _none(series)
    low, high = np.percentile((resampled[:, 1:] / resampled[:, :1]).sum(0), [2.5, 97.5], axis=1)
    return low, high


def ratio_interval_from_sums(
    sums: Float[Array, "3 series"], denominator: Float[Array, " example"], numbers: Numbers = None
) -> Bounds:
    """By the delta method with Student's t, from the sums of x, x² and x times the denominator alone.

    In the last two, each row's term is multiplied by the number of copies of its example.
    """
    denominator, (total, squares, products) = _summed(denominator[None], numbers)[0], sums
    count, ratio = len(denominator), total / denominator.sum()
    residual = np.maximum(squares - 2 * ratio * products + ratio**2 * (denominator @ denominator), 0)
    error = np.sqrt(residual * count / max(count - 1, 1)) / abs(denominator.sum())
    spread = error * scipy.special.stdtrit(count - 1, 0.975)
    return ratio - spread, ratio + spread


def accuracy_drop_interval(drops: Float[Array, "series example"], numbers: Numbers = None) -> Bounds:
    """Tango's score interval for a difference of paired proportions. A drop is 1 (lost), -1 (gained) or 0."""
    if (count := _effective_count(drops, numbers)) is None:
        return _none(len(drops))
    lost, gained = (drops > 0).mean(1), (drops < 0).mean(1)
    return _tango_low(lost, gained, count), -_tango_low(gained, lost, count)


def share_interval(hits: Float[Array, "series example"], numbers: Numbers = None) -> Bounds:
    """Wilson's score interval. SciPy's takes whole numbers of examples alone, and copies count as fractions here."""
    if (count := _effective_count(hits, numbers)) is None:
        return _none(len(hits))
    share, weight = hits.mean(1), _Z**2 / count
    middle, spread = share + weight / 2, np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return ((middle - spread) / (1 + weight)).clip(0, share), ((middle + spread) / (1 + weight)).clip(share, 1)


def _effective_count(values: Float[Array, "series example"], numbers: Numbers) -> float | None:
    """Kish's effective number of examples; None if there is only one."""
    sizes = _summed(np.ones((1, values.shape[1])), numbers)[0]
    return None if len(sizes) < 2 else float(sizes.sum() ** 2 / (sizes @ sizes))


def _tango_low(lost: Array, gained: Array, count: float) -> Array:
    """From the shares of the examples that were lost and gained, by bisection. SciPy does not have this interval."""
    low, high = np.full_like(lost, -1), lost - gained
    for _ in range(50):
        drop = (low + high) / 2
        b = (2 - lost + gained) * drop - lost - gained
        gain_rate = (np.sqrt((b * b + 8 * gained * drop * (1 - drop)).clip(0)) - b) / 4
        rejected = lost - gained - drop > _Z * np.sqrt((2 * gain_rate + drop * (1 - drop)).clip(0) / count)
        low, high = np.where(rejected, drop, low), np.where(rejected, high, drop)
    return low


def _summed(values: Float[Array, "series example"], numbers: Numbers) -> Float[Array, "series distinct"]:
    if numbers is None or len(distinct := np.unique(numbers)) == len(numbers):
        return values
    return np.stack([np.bincount(numbers, series)[distinct] for series in values])


def _none(series: int) -> Bounds:
    return np.full(series, np.nan), np.full(series, np.nan)
