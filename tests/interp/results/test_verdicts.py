"""The rules behind every class, ranking and comparison, on effects whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from analyses.common.classes import Damage, damage
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, LOSS
from interp.report import findings
from interp.results import verdicts
from interp.results.effects import Effects, Term

COUNTS = [2, 4, 8, 32, 200]


def drops(values, baseline=1.0, **kind):
    effects = Effects.of(values, **kind)
    return replace(effects, baseline=np.full(len(effects.numbers), baseline))


def around(means, spread, count, seed=0):
    return np.array(means)[:, None] + np.random.default_rng(seed).normal(0, spread, (len(means), count))


@pytest.mark.parametrize("count", COUNTS)
def test_at_most_one_run_in_ten_gives_any_of_144_null_heads_a_class_that_matters(count):
    runs = [Damage(drops(around([0] * 144, 1, count, seed)), LOGIT_DIFF).classes() for seed in range(200)]
    assert np.mean([np.isin(run, ["critical", "moderate", "opposing"]).any() for run in runs]) <= 0.1


@pytest.mark.parametrize("count", COUNTS)
def test_the_same_holds_for_accuracy(count):
    rng = np.random.default_rng(count)
    runs = [drops(rng.choice([1, -1, 0], (144, count), p=[0.1, 0.1, 0.8]), 0.7, of_accuracy=True) for _ in range(60)]
    named = [np.isin(Damage(run, ACCURACY).classes(), ["critical", "moderate", "opposing"]).any() for run in runs]
    assert np.mean(named) <= 0.1


def test_a_class_needs_its_interval_and_not_only_its_mean():
    means = [0.5, 0.1, 0.0, -0.2]
    assert Damage(drops(around(means, 0.005, 32)), LOGIT_DIFF).classes().tolist() == [
        "critical", "moderate", "redundant", "opposing"
    ]  # fmt: skip
    noise = np.tile([1.0, -1.0], 4)
    assert set(Damage(drops(np.array(means)[:, None] + noise), LOGIT_DIFF).classes()) == {"unclear"}


def test_a_metric_in_nats_is_judged_by_probability_whichever_way_is_better():
    assert damage(LOGPROB, -0.001, [np.log(2)]) == pytest.approx([0.5])
    values = around([np.log(2), -np.log(2)], 0.001, 8)
    assert Damage(drops(values), LOGPROB).classes().tolist() == ["critical", "opposing"]
    assert Damage(drops(values), LOSS).classes().tolist() == ["opposing", "critical"]


def test_a_claim_is_a_t_test_corrected_for_the_rows_looked_at():
    values = around(np.linspace(0, 3, 40), 1, 8)
    p = stats.ttest_1samp(values, 0, axis=1).pvalue
    effects = Effects.of(values)
    assert verdicts.judge(effects).apart_from(0).tolist() == (p < 0.05 / 40).tolist()
    assert verdicts.judge(replace(effects, chosen_from=500)).apart_from(0).tolist() == (p < 0.05 / 500).tolist()


def test_a_ranking_is_paired_by_example():
    shared = np.random.default_rng(0).normal(0, 3, 60)
    effects = Effects.of(around([3.0, 3.2, 2.5], 0.05, 60) + shared)
    assert effects.table.high.min() > effects.table.low.max()
    assert verdicts.rank(effects) == verdicts.Ranking(1, [], True)
    assert verdicts.rank(effects, -1).top == 2


def test_by_size_a_row_of_the_other_sign_is_a_rival():
    effects = Effects.of(around([1.0, -1.0, 0.1], 0.2, 16))
    assert verdicts.rank(effects).is_clear
    ranking = verdicts.rank(effects, None)
    assert {ranking.top, *ranking.rivals} == {0, 1}


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("rows", [2, 10])
def test_among_equal_rows_a_leader_is_seldom_named(count, rows):
    named = [verdicts.rank(Effects.of(around([5] * rows, 1, count, seed))).is_clear for seed in range(150)]
    assert np.mean(named) <= 0.1


def test_an_estimate_is_never_judged_or_ranked():
    effects = drops(around([9.0, 0.5, 0.1], 0.001, 8))
    effects = replace(effects, rows=effects.rows.assign(exact=[False, True, True]))
    assert Damage(effects, LOGIT_DIFF).classes().tolist() == [None, "critical", "moderate"]
    assert verdicts.rank(effects) == verdicts.Ranking(1, [], True)


def test_a_row_with_no_mean_is_neither_the_top_nor_a_rival():
    effects = Effects.of(around([np.nan, 0.5, 0.1], 0.001, 8))
    ranking = verdicts.rank(effects)
    assert ranking == verdicts.Ranking(1, [], True)
    assert findings.lead(effects, ranking) == "That is clearly the largest effect of the 2 measured."


def test_the_examples_said_to_be_needed_do_settle_it():
    values = 0.25 + np.tile([1.0, -1.0], 4)
    needed = verdicts.examples_needed(Effects.of(values))
    spread = values.std(ddof=1)
    assert 0.25 > stats.t.ppf(0.975, needed - 1) * spread / np.sqrt(needed) > 0.25 / 2
    assert verdicts.examples_needed(Effects.of(values + 5)) is None
    assert verdicts.examples_needed(Effects.of(values - 0.25)) is None


def test_rounding_noise_is_no_effect():
    assert not verdicts.judge(Effects.of(around([3e-7], 1e-9, 50))).above().any()


def shares(values, gaps):
    return replace(Effects.of(values), terms=[Term(values, gaps)])


@pytest.mark.parametrize(("count", "with_gap"), [(8, 1), (32, 1), (32, 0.25), (200, 0.5), (1000, 1)])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.97])
def test_a_share_of_a_gap_in_accuracy_is_covered_and_never_called_negligible(count, with_gap, share):
    gaps = 1.0 * (np.arange(count) < with_gap * count)
    effects = shares(gaps * (np.random.default_rng(0).random((1000, count)) < share), gaps)
    low, high = effects.bounds()
    assert 0.94 <= np.mean((low <= share) & (share <= high)) <= (0.99 if count == 1000 else 1)
    assert not verdicts.judge(effects).within(-0.01, 0.01).any()


def test_nothing_is_shown_of_a_share_of_a_gap_that_may_be_zero():
    gaps = np.array([3.0, -1.0, 2.0, -2.0])
    effects = shares(np.stack([gaps, 0 * gaps]), gaps)
    shown = verdicts.judge(effects)
    assert effects.mean.tolist() == [1, 0]
    assert not shown.apart_from().any() and not shown.within(-0.01, 0.01).any()
    assert verdicts.examples_needed(effects) >= 50


def test_an_effect_on_the_other_side_of_zero_is_not_called_chance_or_the_largest_cost():
    effects = Effects.of(around([-1.0, -2.0], 0.01, 8))
    sentence = findings.standing(effects, verdicts.rank(effects), what="cost")
    assert sentence == "That is clearly not zero. None has any cost on average."


def test_ties_and_zeros_are_not_called_the_largest():
    for values in ([[1.0], [1.0]], [[0.0], [0.0]], np.zeros((2, 5))):
        effects = Effects.of(values)
        assert "largest" not in findings.standing(effects, verdicts.rank(effects))


def test_a_finding_counts_only_the_examples_that_count():
    effects = Effects.of([[0.5, np.nan, 1.5, -0.5, np.nan]])
    assert findings.too_few(effects, None) == "the 3 examples that this applies to do not tell"
    assert findings.is_one_example(Effects.of([[0.5, np.nan]]))
