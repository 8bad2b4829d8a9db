import numpy as np
import pytest
from scipy import stats

from interp.results.effects import Effects, Term
from interp.results.intervals import Means, PairedProportions, Proportions, proportion_interval

COUNTS = [2, 4, 8, 32, 200]


def coverage(bounds, truth):
    low, high = bounds
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 20), (1000, 1000)])
def test_a_proportion_has_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert proportion_interval(right, count) == pytest.approx(expected)
    hits = (np.arange(count) < right).astype(float)[None]
    assert np.ravel(Proportions.of(hits).bounds()) == pytest.approx(expected)


@pytest.mark.parametrize("count", COUNTS)
def test_a_mean_has_students_interval(count):
    values = np.random.default_rng(0).exponential(size=count)
    table = Effects.of(values).table
    assert (table.low[0], table.high[0]) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("count", COUNTS)
def test_means_of_normal_effects_are_covered_95_times_in_100(count):
    values = np.random.default_rng(count).normal(0.3, 1, (4000, count))
    assert 0.93 <= coverage(Effects.of(values).bounds(), 0.3) <= 0.97


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(("gap_spread", "follows_gap"), [(0.1, 1), (0.3, 1), (0.3, 0), (0.5, 0.5), (0.5, 1)])
def test_shares_of_normal_effects_are_covered_95_times_in_100(count, gap_spread, follows_gap):
    rng = np.random.default_rng(count)
    covered = []
    for _ in range(2000):
        gaps = rng.normal(1, gap_spread, count)
        values = 0.4 + 0.4 * follows_gap * (gaps - 1) + rng.normal(0, 0.2, (4, count))
        covered.append(coverage(Means.of_ratios([(values, gaps)]).bounds(), 0.4))
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("copies", [[1, 9], [1, 1, 2, 6], [3] * 8, [1] * 20 + [10] * 3])
def test_copies_of_an_example_are_one_observation(copies):
    numbers = np.repeat(np.arange(len(copies)), copies)
    values = np.random.default_rng(0).normal(size=(4000, len(copies)))[:, numbers]
    assert coverage(Means.of(values, numbers).bounds(), 0) >= 0.93


def test_equal_copies_change_no_interval():
    values = np.random.default_rng(0).normal(size=(3, 8))
    thrice = Means.of(np.tile(values, 3), np.tile(np.arange(8), 3))
    assert np.ravel(thrice.bounds()) == pytest.approx(np.ravel(Means.of(values).bounds()))


def test_an_example_that_does_not_count_in_a_row_is_left_out_of_its_share_and_its_gap():
    rng = np.random.default_rng(0)
    values, gaps = rng.normal(1, 1, (2, 12)), rng.normal(3, 1, 12)
    values[0, :5] = np.nan
    whole = Effects.of(values)
    table = Effects(whole.rows, [Term(values, gaps)], whole.described, whole.numbers).table
    assert table.effect[0] == pytest.approx(values[0, 5:].sum() / gaps[5:].sum())
    alone = Means.of_ratios([(values[:1, 5:], gaps[5:])]).bounds()
    assert (table.low[0], table.high[0]) == pytest.approx(np.ravel(alone))
    assert table.examples.tolist() == [7, 12]


@pytest.mark.parametrize(("lost", "gained"), [(0.3, 0.05), (0.01, 0.0), (0.97, 0.0)])
def test_a_drop_in_accuracy_is_covered_about_95_times_in_100(lost, gained):
    drops = np.random.default_rng(1).choice([1, -1, 0], (1500, 200), p=[lost, gained, 1 - lost - gained])
    assert 0.93 < coverage(PairedProportions.of(drops).bounds(), lost - gained) < 0.99


@pytest.mark.parametrize("count", COUNTS)
def test_counts_are_covered_over_all_the_rates_that_they_may_have(count):
    """At one rate, the coverage of any interval for a count moves in steps."""
    rng = np.random.default_rng(count)
    lost, gained, _ = rng.dirichlet([1, 0.3, 1], 4000).T
    draws = rng.random((4000, count))
    is_lost, is_gained = draws < lost[:, None], draws > 1 - gained[:, None]
    assert coverage(PairedProportions.of(1.0 * is_lost - is_gained).bounds(), lost - gained) >= 0.94
    assert coverage(Proportions.of(1.0 * is_lost).bounds(), lost) >= 0.94


def test_no_change_in_accuracy_still_has_a_width():
    (low,), (high,) = PairedProportions.of(np.zeros((1, 100))).bounds()
    assert high == -low == pytest.approx(1.96**2 / (100 + 1.96**2), abs=1e-4)


@pytest.mark.parametrize("kind", [{}, {"of_accuracy": True}, {"of_share": True}])
def test_one_example_has_no_interval_however_often_it_is_repeated(kind):
    table = Effects.of([1, 1, 1], numbers=np.zeros(3, dtype=int), **kind).table
    assert table.effect[0] == 1 and table[["low", "high"]].isna().all(axis=None)
