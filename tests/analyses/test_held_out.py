"""What chooses never sees the rows that report, and a finding claims only what those rows show."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import wired
import wired_directions
from city_tables import cities
from command_lines import run
from held_out import unrelated
from models import random_batch, random_model
from scipy import stats

import headwise as hw
from analyses.probe.judging import for_cross_validation
from interp.data.splits import find_groups
from interp.measure.probes import inner_scores
from interp.models.describe import describe
from interp.results.intervals import Proportions
from interp.results.verdicts import Shown


@pytest.fixture(scope="module")
def model():
    return random_model()


def rows(model, seed, count=24):
    return random_batch(describe(model), rows=count, seed=seed, ragged=False)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("analysis", [hw.find_circuit, hw.prune_heads])
def test_a_held_out_row_has_its_reverse_beside_it(analysis, seed, family, ioi_file):
    model = family("gpt2").model
    data = hw.read_prompts(ioi_file, model)
    scores = analysis(model, data, seed=seed, metric="kl")
    held_out = data.to_frame().clean.isin(scores.per_example.clean).to_numpy()
    assert held_out.sum() == 4 and (held_out[::2] == held_out[1::2]).all()
    assert scores.summary["grouped_by"] == ["being a pair and its reverse"]


@pytest.mark.parametrize(
    ("analysis", "choice"),
    [
        (hw.find_circuit, lambda found: (found.circuit, found.summary["top_edges"])),
        (hw.prune_heads, lambda found: (found.top(4), found.summary["removable"], found._presenter.surprising_step)),
        (
            lambda *given, **named: hw.steer(*given, components="heads", **named),
            lambda found: (found.top(4), found.summary["best"]),
        ),
    ],
    ids=["circuit", "pruning", "steering"],
)
def test_other_reporting_rows_change_no_choice(analysis, choice, model):
    validation = unrelated(rows(model, 0))
    results = [analysis(model, rows(model, seed, 8), validation=validation) for seed in (1, 2, 3)]
    assert choice(results[0]) == choice(results[1]) == choice(results[2])
    assert len({result.baseline for result in results}) == 3


@pytest.mark.slow
def test_a_circuit_claims_its_target_only_where_held_out_pairs_show_it(model):
    verdicts = set()
    for seed in range(6):
        data = rows(model, seed, 8)
        found = hw.find_circuit(model, data, validation=unrelated(rows(model, seed + 10, 8)), exact=1, removal_pairs=0)
        own = hw.check_circuit(model, data, found.circuit).to_frame().iloc[0]
        assert found.summary["faithfulness"] == pytest.approx(own.effect, abs=1e-5)
        assert found.summary["validation_faithfulness"] >= 0.9 - 1e-5
        gaps = hw.measure(model, data, {"corrupt": hw.Edit("embed", hw.Resample(data.corrupted()))}).effects.values[0]
        has_gap = stats.ttest_1samp(gaps, 0).pvalue < 0.05
        assert ("reaches the target there too" in found.finding) == (has_gap and own.low > 0.9)
        assert ("falls short" in found.finding) == (has_gap and own.high < 0.9)
        verdicts.add("unclear" in found.finding)
    assert True in verdicts
    assert "reaches the target there too" in hw.find_circuit(wired.model(), wired.pairs(40, 0)).finding


def test_pruning_claims_a_cost_and_a_surprise_only_where_they_are_shown(model):
    assert "So the cost is under 1% there too" in hw.prune_heads(wired.model(), wired.pairs(80, 0)).finding
    for seed in range(5):
        data = rows(model, seed, 60)
        data = data[np.unique(data.prompts, axis=0, return_index=True)[1]]
        found = hw.prune_heads(model, data, validation=unrelated(data), method="zero", metric="logprob")
        step = found._presenter.surprising_step
        gone = list(found.to_frame().component[: step + 1])
        edits = {"joint": hw.Edit(gone, hw.Zero())} | {head: hw.Edit(head, hw.Zero()) for head in gone}
        joint, *singles = hw.measure(model, data, edits, metric="logprob").effects.values
        assert ("mislead" in found.finding) == (stats.ttest_rel(joint, sum(singles)).pvalue < 0.05)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--components mlps", {"L0.mlp", "L1.mlp"}),
        ("--components L0H1,L1H0", {"L0H1", "L1H0"}),
        ("--group L0H1,L1.mlp --group L0H1,L0H2", {"L0H1", "L0H2", "L1.mlp"}),
        ("--components L1.neurons --keep-together answer", {f"L1N{number}" for number in range(24)}),
    ],
)
def test_the_command_prunes_what_was_named(flags, expected, family, tmp_path):
    data = ["--data", "ioi", "--examples", 8]
    assert run("ablate", family("llama").folder, *data, "--prune", *flags.split(), "--out", tmp_path) == 0
    assert set(pd.read_csv(tmp_path / "pruning.csv").component) == expected
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["pruning"]["group"] == ("answer" if "answer" in flags else None)


def test_pruning_gives_no_accuracy_where_many_answers_are_right(model):
    data = rows(model, 0)
    assert "accuracy" in hw.prune_heads(model, data).to_frame()
    assert "accuracy" not in hw.prune_heads(model, replace(data, scale=tuple(range(11)), metric="prob_diff")).to_frame()


def test_a_probe_on_cities_gives_what_naming_the_column_gives(family):
    model = family("gpt2").model
    table = cities().assign(answer="the")
    named = hw.probe(model, hw.read_prompts(table, model), "truth", group="city", components="L1.resid_post")
    for own in (table, table.drop(columns=["city", "country"])):
        found = hw.probe(model, hw.read_prompts(own, model), "truth", components="L1.resid_post")
        pd.testing.assert_frame_equal(found.to_frame(), named.to_frame())


def test_a_folds_labels_have_no_say_in_the_place_that_is_chosen_for_it():
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(100, 4)), rng.integers(2, size=100)
    folds = find_groups([hw.Batch.from_tokens(np.arange(100)[:, None], 0)]).folds(labels, 0)
    before = inner_scores(x, labels, folds)
    for number, fold in enumerate(folds):
        after = inner_scores(x, np.where(fold, 1 - labels, labels), folds)
        assert after[number] == before[number] and (after != before).any()


@pytest.mark.slow
def test_the_best_of_many_probes_for_noise_is_neither_readable_nor_inflated():
    model = random_model(n_heads=4)
    prompts = torch.randint(11, (60, 6), generator=torch.Generator().manual_seed(0))
    results = []
    for seed in range(6):
        data = hw.Batch.from_tokens(prompts, 0).with_columns(y=np.random.default_rng(seed).permutation(60) % 2)
        results.append(hw.probe(model, data, "y", components="heads"))
    assert sum(result.to_frame().readable.any() for result in results) <= 1
    assert np.mean([result.to_frame().effect.max() for result in results]) > 0.58
    assert np.mean([result.summary["best_accuracy"] for result in results]) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("signal", [0, 0.3, 0.8, 1.6])
def test_the_interval_of_a_cross_validated_accuracy_covers(signal):
    """A difference of means on normal features, whose true accuracy is known. Wilson's covers 87% at chance."""
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2 * 2 - 1
    x = rng.normal(size=(2000, 60, 32))
    x[:, :, 0] += signal * labels
    measured, true = np.zeros((2, len(x)))
    for fold in np.arange(60) // 12 == np.arange(5)[:, None]:
        weights = labels[~fold] @ x[:, ~fold]
        measured += (np.sign(np.einsum("ref,rf->re", x[:, fold], weights)) == labels[fold]).mean(1) / 5
        true += stats.norm.cdf(signal * weights[:, 0] / np.linalg.norm(weights, axis=1)) / 5
    bounds = for_cross_validation(Shown(*Proportions(measured, np.full(len(x), 60)).bounds()), measured, 0.5)
    assert 0.93 <= ((bounds.low <= true) & (true <= bounds.high)).mean() <= 0.97


def test_a_label_of_whole_groups_is_judged_by_the_number_of_groups():
    """Each filler has a label at random, so the probe is right for all of its rows or for none."""
    model, data = wired_directions.model(), wired_directions.pairs(400)
    filler = data.prompts[:, 2].numpy()
    label = np.random.default_rng(1).permutation(wired_directions.EQUALS)[filler] % 2
    found = hw.probe(model, data.with_columns(y=label, template=filler), "y", components="L0.resid_pre", positions=2)
    row = found.to_frame().iloc[0]
    assert row.high - row.low > 0.25 and not row.readable


def test_steering_calls_no_place_best_that_only_ties():
    found = hw.steer(wired_directions.model(), wired_directions.pairs(100), method="das", steps=30)
    assert found.to_frame().effect.tolist() == [1, 1]
    assert "is unclear" in found.finding and "clearly the best" not in found.finding
