"""A finding says only what its numbers show."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import wired
from models import random_batch, random_model
from scipy import stats

import headwise as hw
from headwise.__main__ import main
from interp.models.describe import describe
from interp.results.effects import Term

MATTERS = ["critical", "moderate", "opposing"]
FACTS = [
    ("The Eiffel Tower is in the city of", "Eiffel Tower", "Paris"),
    ("The Colosseum is in the city of", "Colosseum", "Rome"),
    ("Big Ben is in the city of", "Big Ben", "London"),
    ("The Kremlin is in the city of", "Kremlin", "Moscow"),
    ("Microsoft was founded by Bill", "Microsoft", "Gates"),
    ("Apple was founded by Steve", "Apple", "Jobs"),
    ("Facebook was founded by Mark", "Facebook", "Zuckerberg"),
    ("Amazon was founded by Jeff", "Amazon", "Bezos"),
]


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def data(model):
    rows = random_batch(describe(model), rows=40, ragged=False)
    return rows[np.sort(np.unique(rows.prompts, axis=0, return_index=True)[1])][:16]


def with_effects(scores, means, spread=0.01):
    """The same result, as if each row had this mean effect."""
    effects = scores.effects
    values = np.array(means)[:, None] + np.random.default_rng(0).normal(0, spread, effects.values.shape)
    effects = replace(effects, terms=[Term(values)])
    return replace(scores, _effects=effects, _table=scores._table.assign(effect=effects.mean))


@pytest.mark.parametrize("count", [2, 4, 8, 16])
def test_no_class_has_an_interval_that_contradicts_it(model, data, count):
    scores = hw.ablate(model, data[:count], components="all", method="zero")
    table, band = scores.to_frame(), 0.01 * abs(scores.baseline)
    named = table[table["class"].isin(MATTERS)]
    assert (named.low * named.high > 0).all()
    redundant = table[table["class"] == "redundant"]
    assert (redundant.low >= -band).all() and (redundant.high <= band).all()
    assert (table["class"] == "unclear").any() and f"unclear on {count} examples" in scores.finding


def test_the_wired_heads_are_critical_and_the_rest_redundant():
    scores = hw.ablate_heads(wired.model(), wired.pairs(64, 0), method="zero")
    classes = scores.to_frame().set_index("component")["class"]
    assert set(classes[classes == "critical"].index) == {"L0H1", "L1H2"}
    assert (classes.drop(["L0H1", "L1H2"]) == "redundant").all()
    assert "2 clearly help" in scores.finding and "unclear" not in scores.finding


def test_one_example_gets_no_class_and_no_advice():
    scores = hw.ablate_heads(wired.model(), wired.pairs(1, 0), method="zero")
    assert scores.to_frame()["class"].isna().all()
    assert "On this one example" in scores.finding and "settle" not in scores.finding


def test_a_neuron_picked_from_many_is_judged_as_one_of_many(model, data):
    scores = hw.ablate(model, data, components="neurons", screen=2)
    each = scores.per_example.groupby("component", sort=False).effect
    p = each.apply(lambda values: stats.ttest_1samp(values, 0).pvalue).to_numpy()
    assert scores.effects.chosen_from == 20
    assert not scores.to_frame()["class"][p > 0.05 / 20].isin(MATTERS).any()


def test_patching_names_a_negative_head_only_as_working_against(model, data):
    finding = with_effects(hw.patch(model, data), [0.5, 0.2, 0.1, -0.42]).finding
    restored, against = (
        re.search(r"restored by (.*?)\. ", finding)[1],
        re.search(r"\. ([^.]*\.\d%\)) works", finding)[1],
    )
    assert re.findall(r"L\dH\d", restored) == ["L0H0", "L0H1", "L1H0"]
    assert against.startswith("L1H1 (-4")
    assert "L0H0 is clearly the largest" in finding


def test_one_negative_patch_works_against_the_answer(model, data):
    finding = with_effects(hw.patch(model, data, components="L0H0"), [-0.5]).finding
    assert finding.endswith("So it works against the answer.")


def test_patching_with_noise_alone_names_nothing(model, data):
    finding = with_effects(hw.patch(model, data), [0, 0, 0, 0], spread=1).finding
    assert "No part of it is shown" in finding and not re.search(r"L\dH\d", finding)


@pytest.mark.parametrize(
    ("other", "spread", "words"),
    [(0.56, 0.1, "clearly more than in any other layer"), (1.9, 0.5, "no clear lead"), (0, 9, "too few to tell")],
)
def test_a_trace_compares_layers_by_a_test(model, data, other, spread, words):
    scores = hw.trace(model, data.with_columns(subject=[1] * len(data)), draws=1)
    means = np.where(scores.to_frame().component == "L1.resid_pre", 1.92, other)
    finding = with_effects(scores, means, spread).finding
    assert words in finding and "about as much" not in finding


def test_an_edit_that_takes_accuracy_from_0_to_1_is_said_to_help():
    model, data = wired.model(), wired.pairs(16, 0)
    data = data[data.answers[:, 0] != 3]
    data = hw.Batch.from_tokens(data.prompts, torch.full((len(data),), 3))
    edit = hw.Edit("L1.resid_post", hw.Add(50 * torch.eye(40)[24 + 3]))
    scores = hw.measure(model, data, {"steered": edit}, metric="accuracy")
    assert scores["steered"] == -1
    assert "helps: it takes accuracy from 0 to 1, a rise of 1" in scores.finding
    assert not any("chance" in warning for warning in scores.warnings)


def test_a_metric_of_ones_own_that_is_right_or_wrong_never_has_an_interval_of_no_width():
    def right(logits, batch):
        return (logits[:, 0].argmax(1) == batch.answers[:, 0]).float()

    model, data = wired.model(), wired.pairs(3, 0)
    own, ours = (hw.ablate_heads(model, data, method="zero", metric=metric) for metric in (right, "accuracy"))
    pd.testing.assert_frame_equal(own.to_frame(), ours.to_frame())


def test_induction_leads_only_where_the_input_can_show_it(family, addition_run):
    run, gpt2, t5 = hw.load(addition_run), family("gpt2").model, family("t5").model
    for scores in (
        hw.attention(run.model, run.task.data("test", 20)),
        hw.attention(t5, "Tom and Sam and Tom", max_tokens=4),
        hw.attention(gpt2, "When Tom went to the park", max_tokens=30),
    ):
        assert scores.summary["score"] == "previous" and "induction" not in scores.finding
    assert hw.attention(gpt2, "When Tom and Sam and Tom and Sam", max_tokens=1).summary["score"] == "induction"
    task = hw.train("induction", steps=1, pool=64)
    assert hw.attention(task.model, task.task.data("test", 50)).summary["score"] == "induction"


def test_an_estimate_is_marked_wherever_it_stands(model, data, tmp_path):
    scores = hw.ablate_heads(model, data, screen=2).split(np.arange(len(data)) % 2)
    table = scores.to_frame()
    measured, estimated = set(table.component[table.exact]), table[~table.exact]
    assert estimated[["low", "high", "ablated", "class"]].isna().all(axis=None)
    assert set(scores.top(2)) == measured
    assert not any(name in scores.finding for name in estimated.component)
    assert [name for name in table.component if "estimate" not in repr(scores[name])] == [*table.component[table.exact]]
    scores.save(tmp_path)
    files = [pd.read_csv(tmp_path / f"{name}.csv") for name in ("scores", "classes", "by")]
    for frame in (*files, scores.per_example, (scores - hw.ablate_heads(model, data)).to_frame()):
        assert set(frame.component[frame.exact]) == measured


def test_a_comparison_quotes_only_measurements_and_names_no_leader_that_is_not_shown(family, ioi_file, tmp_path):
    models = [str(family(name).folder) for name in ("gpt2", "llama")]
    assert main(["ablate", *models, "--data", str(ioi_file), "--screen", "2", "--out", str(tmp_path)]) == 0
    every, overview = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("comparison", "overview"))
    assert every.groupby("model").exact.sum().tolist() == [2, 2]
    for row in overview.itertuples():
        own = every[(every.model == row.model) & (every.component == row.strongest)].iloc[0]
        assert own.exact and own.effect == row.effect
        assert row.lead == "unclear" or own.low * own.high > 0
    assert json.loads((tmp_path / "summary.json").read_text())["analysed"] == overview.model.tolist()


@pytest.mark.parametrize("other", [{"n_layers": 3}, {"n_heads": 3}, {"d_model": 16}])
def test_results_of_models_of_two_shapes_are_not_subtracted(model, data, other):
    first, alike, unlike = (hw.ablate_heads(each, data) for each in (model, random_model(1), random_model(**other)))
    assert (first - alike)["L0H0"] == pytest.approx(first["L0H0"] - alike["L0H0"])
    with pytest.raises(hw.InputError, match="different shapes"):
        first - unlike


@pytest.mark.parametrize("analysis", [hw.ablate_heads, hw.patch])
def test_an_example_that_lacks_the_position_is_left_out_of_the_mean(model, analysis):
    data = random_batch(describe(model), rows=24)
    has = (data.prompts[:, 4] >= 0).numpy()
    options = {"positions": [4]} | ({} if analysis is hw.patch else {"method": "zero"})
    whole, alone = (analysis(model, rows, **options).to_frame() for rows in (data, data[has]))
    assert 1 < has.sum() < len(data) and (whole.examples == has.sum()).all()
    pd.testing.assert_frame_equal(whole[alone.columns], alone, atol=1e-5)


@pytest.mark.slow
def test_gpt2_on_32_prompts_names_the_s_inhibition_heads_and_the_negative_name_mover():
    gpt2 = hw.load_pretrained("gpt2")
    scores = hw.ablate_heads(gpt2, hw.load_dataset("ioi", gpt2, examples=32))
    classes = scores.to_frame().set_index("component")["class"]
    for head in ("L7H3", "L7H9", "L8H6", "L8H10"):
        assert classes[head] in ("critical", "moderate") and re.search(rf"clearly help: [^.]*{head}\b", scores.finding)
    assert classes["L10H7"] == "opposing" and re.search(r"L10H7[^.]* work against", scores.finding)


@pytest.mark.slow
def test_distilgpt2_on_eight_examples_has_no_leading_neuron_and_no_layers_alike():
    model = hw.load_pretrained("distilgpt2")
    neurons = hw.ablate(model, hw.load_dataset("ioi", model, examples=8), components="neurons")
    assert "clearly the largest" not in neurons.finding and "critical" not in set(neurons.to_frame()["class"])
    rows = [dict(zip(("clean", "subject", "answer"), fact, strict=True)) for fact in FACTS]
    assert "about as much" not in hw.trace(model, hw.read_prompts(rows, model), draws=2).finding
