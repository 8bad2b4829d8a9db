import numpy as np
import pytest
from scipy import stats

from interp.measure import intervals


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 20), (1000, 1000)])
def test_a_proportion_has_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert intervals.proportion_interval(right, count) == pytest.approx(expected)


def test_the_bootstraps_agree_with_scipy():
    rng = np.random.default_rng(0)
    below = rng.normal(3, 1, 200)
    above = 0.4 * below + rng.normal(0, 0.2, 200)
    options = {"method": "percentile", "rng": 0, "paired": True}
    mean = stats.bootstrap([above], np.mean, **options).confidence_interval
    ratio = stats.bootstrap([above, below], lambda a, b, axis: a.mean(axis) / b.mean(axis), **options)
    assert np.ravel(intervals.mean_interval(above[None], 0)) == pytest.approx(mean, abs=0.006)
    assert np.ravel(intervals.ratio_interval(above[None], below, 0)) == pytest.approx(
        ratio.confidence_interval, abs=1e-3
    )


@pytest.mark.parametrize(("lost", "gained"), [(0.3, 0.05), (0.01, 0.0), (0.97, 0.0)])
def test_a_drop_in_accuracy_is_covered_about_95_times_in_100(lost, gained):
    drops = np.random.default_rng(1).choice([1, -1, 0], (1500, 200), p=[lost, gained, 1 - lost - gained])
    low, high = intervals.accuracy_drop_interval(drops)
    assert 0.93 < np.mean((low <= lost - gained) & (lost - gained <= high)) < 0.99


def test_no_change_in_accuracy_still_has_a_width():
    (low,), (high,) = intervals.accuracy_drop_interval(np.zeros((1, 100)))
    assert high == -low == pytest.approx(1.96**2 / (100 + 1.96**2), abs=1e-4)
