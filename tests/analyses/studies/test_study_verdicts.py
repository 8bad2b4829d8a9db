"""What a study's sentences may claim, on measurements whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch

import tasks
from analyses.studies import claims, routes
from analyses.studies.addition import cascades
from analyses.studies.addition_attention import attention_moved
from analyses.studies.claims import HOLDS, NOT_FOUND, NOT_USED, UNCLEAR, UNTRAINED_TOO, Check, Claim, Trial
from analyses.studies.is_sorted import where_schemes_hold
from analyses.studies.modular import against_baseline
from analyses.studies.phrases import cost, harder_slices, leader, points
from analyses.studies.samples import exceeds, from_counts, from_totals, stacked
from analyses.studies.translation import KINDS, beams_compared, kinds_compared
from interp.results.effects import Effects
from interp.results.intervals import proportion_interval
from tasks.addition import CARRY_CLASSES
from tasks.bleu import bleu, bleu_parts
from tasks.training.sweep_report import best_setting


def share(hits, examples):
    return from_counts([hits], [examples])


def trial(trained, effect, untrained):
    return Trial(0, Check(trained, 0.5), Check(effect, 0.05), Check(untrained, 0.5))


def drops(*counts, examples):
    """A row for each count of lost answers."""
    return Effects.of([np.arange(examples) < count for count in counts], "ABC"[: len(counts)], of_accuracy=True)


@pytest.mark.parametrize(
    ("trained", "effect", "untrained", "verdict"),
    [
        (0.9, 0.5, 0.1, HOLDS),
        (0.9, 0.5, 0.6, UNTRAINED_TOO),
        (0.4, 0.5, 0.1, NOT_FOUND),
        (0.9, 0.0, 0.1, NOT_USED),
        (0.9, np.nan, 0.1, UNCLEAR),
        (share(600, 1000), 0.5, 0.1, HOLDS),
        (share(6, 10), 0.5, 0.1, UNCLEAR),
        (share(4, 10), 0.5, 0.1, UNCLEAR),
        (0.9, 0.5, share(4, 10), UNCLEAR),
        (0.9, drops(1, examples=10), 0.1, UNCLEAR),
        (0.9, drops(0, examples=10), 0.1, UNCLEAR),
        (0.9, drops(0, examples=1000), 0.1, NOT_USED),
    ],
)
def test_one_seed_is_enough_to_sink_a_claim(trained, effect, untrained, verdict):
    assert claims.verdict([trial(1.0, 1.0, 0.0), trial(trained, effect, untrained)]) == verdict


def test_the_largest_of_many_heads_at_the_threshold_seldom_reaches_it():
    rng = np.random.default_rng(0)
    checks = [Check(Effects.of(rng.normal(0.2, 0.1, (24, 12))), 0.2) for _ in range(100)]
    assert all(check.value > 0.2 for check in checks)
    assert sum(check.reaches for check in checks) <= 7


def test_an_unclear_claim_says_how_many_examples_would_settle_it():
    run = tasks.train("max-list", steps=1, pool=64, progress=False)

    def finding(examples):
        measure = share(0.6 * examples, examples)
        return claims.claims_section(
            [run], lambda each: {Claim("it copies", "", 0.5, ""): (measure if each.step else 0.0, 1.0)}
        ).finding

    assert finding(10).endswith("It is unclear whether it copies (about 100 examples would settle it).")
    assert finding(100) == "On 1 seed, and not before training, it copies."


def test_shares_from_counts_have_wilsons_intervals():
    table = from_counts([3, 90], [10, 100]).table
    np.testing.assert_allclose(table[["low", "high"]], [proportion_interval(3, 10), proportion_interval(90, 100)])


def test_the_tokens_of_an_example_are_one_observation():
    values = np.array([0.1, 0.9, 0.4, 0.6])
    found = from_totals([*(50 * values), 0], [50, 50, 50, 50, 0])
    np.testing.assert_allclose(found.bounds(), Effects.of(values).bounds())


def test_stacked_rows_keep_their_means_and_intervals():
    rng = np.random.default_rng(0)
    parts = []
    for counts in rng.integers(4, size=(2, 30)):
        parts.append(from_totals(rng.random((2, 30)) * counts, counts).less(from_totals(counts / 7, counts)))
    expected = pd.concat([part.table for part in parts])[["effect", "low", "high"]]
    np.testing.assert_allclose(stacked(parts).table[["effect", "low", "high"]], expected)


def test_groups_with_one_rate_are_seldom_told_apart():
    rng = np.random.default_rng(0)
    groups = [[from_counts(rng.binomial(size, 0.1, 24), [size] * 24) for size in (20, 200)] for _ in range(100)]
    assert sum(exceeds(first, second).any() for first, second in groups) <= 5
    assert exceeds(share(15, 20), share(20, 200)).item()


def test_a_head_follows_a_route_only_if_that_is_shown_and_was_learnt():
    def excess(*means):
        return Effects.of(np.array(means)[:, None] + [-0.05, 0.05] * 4)

    found = routes.follows(excess(0.7, 0.21, 0.19, 0, 0.7, 0.7), excess(0, 0, 0, 0, 0.7, 0.19), 6)
    assert found.tolist() == ["yes", "unclear", "unclear", "no", "before training too", "unclear"]


@pytest.mark.parametrize(
    ("drop", "words"),
    [
        (drops(50, examples=100), "costs 50 points of accuracy"),
        (drops(50, examples=100).times(-1), "gains 50 points of accuracy"),
        (drops(0, examples=1000), "changes accuracy by under 1 point"),
        (drops(0, examples=10), "has no clear effect on accuracy"),
        (drops(1, examples=10), "has no clear effect on accuracy (about 50 examples would settle it)"),
    ],
)
def test_the_words_for_a_cost(drop, words):
    assert cost(drop, "accuracy") == words


def test_a_leader_must_differ_from_zero_and_from_its_rivals():
    assert leader(drops(5, 60, 0, examples=100), points, 3) == "B (60 points)"
    assert leader(drops(59, 60, 0, examples=100), points, 3).startswith("B (60 points), with no clear lead over A (ab")
    assert leader(drops(0, 1, 0, examples=100), points, 3).startswith("unclear (about")


def test_a_slice_is_harder_only_if_that_is_shown():
    def sentence(*wrong):
        table = pd.DataFrame({"by": "length", "value": [1, 2, 3], "examples": [100, 1000, 1000], "wrong": wrong})
        return harder_slices(table.assign(accuracy=1 - table.wrong / table.examples))

    assert sentence(0, 0, 0) == ""
    assert sentence(1, 2, 3) == "no kind of example is shown to be harder than the rest"
    assert sentence(30, 2, 3) == "errors are more common on “length: 1” (30 of 100) than on the rest"


def test_a_head_is_named_for_cascades_only_if_they_need_it_more():
    classes = np.repeat(CARRY_CLASSES, 50)
    noise = np.random.default_rng(0).random((24, 200)) < 0.3
    assert cascades(Effects.of(noise, of_accuracy=True), classes).startswith("No head is shown")
    noise[7] = np.isin(classes, CARRY_CLASSES[2:])
    assert cascades(Effects.of(noise, of_accuracy=True), classes).endswith("for 7 (100 points against 0 points).")


def test_noise_is_not_counted_as_attention_that_moves():
    patterns = torch.randn(2, 2, 400, 3, 4, generator=torch.Generator().manual_seed(0)).softmax(-1)
    test, validation = patterns[0] - patterns[1]
    low, high = Effects.of(attention_moved(test, validation)).bounds()
    assert low < 0 < high
    shift = torch.tensor([0.2, 0.1, -0.3, 0])
    assert attention_moved(test + shift, validation + shift).mean() == pytest.approx(0.3, abs=0.03)


def test_a_scheme_holds_only_if_every_seed_is_shown_to():
    table = pd.DataFrame({"positions": list("aabbcc"), "wrong": [0, 5, 0, 45, 0, 300]})
    sentence = where_schemes_hold(table.assign(examples=1000, length=256, negatives="shuffled"))
    assert "“a” holds; “c” fails; “b” is unclear (about " in sentence


def test_a_baseline_is_beaten_only_beyond_the_spread_of_the_seeds():
    leads = np.array([[0.02, 0.021, 0.019], [0.012, 0.004, -0.008], [-0.05, -0.051, -0.049]])
    judged, sentence = against_baseline(Effects.of(leads, "abc"))
    assert judged.tolist() == ["beaten", "unclear", "not reached"]
    assert "in 1 of 3 settings; it is not reached with (c); it is unclear with (b) (about" in sentence
    assert set(against_baseline(Effects.of(leads[:, :1]))[0]) == {"unclear"}


def test_settings_and_kinds_of_attention_are_ranked_over_seeds():
    scores = Effects.of([[24, 24.2, 24.1], [28, 39, 33], [39, 39.2, 39.3]], KINDS)
    assert best_setting(scores).startswith("The lead of the last over (mean) is unclear; about 10 seeds")
    assert best_setting(scores.take([0, 2])) == "The last is clearly the best."
    assert kinds_compared(scores).count("is not clearly different from") == 2
    steady = Effects.of([[24, 24.2, 24.1], [28, 28.5, 27.7], [39, 39.2, 39.3]], KINDS)
    assert kinds_compared(steady) == "Over seeds, mean beats dummy and dot beats mean."
    for sentence in (best_setting, kinds_compared):
        assert sentence(steady.among(np.array([True, False, False]))).startswith("One seed is too few")


def corpus(rng, sentences, errors):
    references = [rng.integers(50, size=rng.integers(6, 15)) for _ in range(sentences)]
    outputs = [np.where(rng.random(len(words)) < errors, 99, words) for words in references]
    return [[" ".join(f"w{word}" for word in words) for words in side] for side in (outputs, references)]


def test_the_parts_of_bleu_have_its_mean_and_its_error():
    rng = np.random.default_rng(0)
    corpora = [corpus(rng, 30, 0.2) for _ in range(60)]
    parts = np.array([bleu_parts(*each) for each in corpora])
    scores = [bleu(*each) for each in corpora]
    np.testing.assert_allclose(parts.mean(1), scores)
    assert parts.std(1, ddof=1).mean() / 30**0.5 == pytest.approx(np.std(scores, ddof=1), rel=0.25)


def test_beams_are_compared_with_greedy_decoding_by_sentence():
    greedy, noise = np.random.default_rng(0).normal(size=(2, 100))
    scores = Effects.of([30 * greedy, 30 * greedy + 2 + noise, 30 * greedy + noise - noise.mean()], [1, 5, 10])
    assert beams_compared(scores) == "Beside greedy decoding, BLEU is better with 5; not clearly different with 10."
