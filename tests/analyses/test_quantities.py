"""The number is the quantity that was asked for, or the result says why not."""

from dataclasses import replace

import numpy as np
import plain_hooks
import pytest
import torch
from models import random_model

import interp
from analyses.ablate import ablate, ablate_heads, prune_heads
from analyses.attention import attention, attention_patterns
from analyses.attribute import attribute
from analyses.circuit import find_circuit
from analyses.common.ablation import donors
from analyses.patch import patch
from analyses.report import report
from interp import Batch, Edit, InputError, Mean, Resample
from interp.models.tokens import unpadded


@pytest.fixture(scope="module")
def model():
    return random_model()


def prompts(rows, length, seed=0):
    return torch.randint(11, (rows, length), generator=torch.Generator().manual_seed(seed)).tolist()


def examples(rows):
    corrupt = [[*row[:-2], (row[-2] + 1) % 11, row[-1]] for row in rows]
    return Batch.from_tokens(rows, [3] * len(rows), wrong=[4] * len(rows), corrupt=corrupt)


EVEN, ONE_LONGER = examples(prompts(10, 5)), examples([*prompts(9, 5), *prompts(1, 7, 1)])


def says(scores, text):
    return any(text in warning for warning in scores.warnings)


@pytest.mark.parametrize("rows", [[0], [0] * 20])
@pytest.mark.parametrize("analysis", [ablate, report])
def test_the_mean_of_one_prompt_is_refused_with_the_remedy(model, analysis, rows):
    with pytest.raises(InputError, match=r'only one.*reference=.*method="zero"'):
        analysis(model, EVEN[rows])


def test_one_prompt_can_take_its_mean_from_others_and_be_attributed(model):
    assert ablate(model, EVEN[0], reference=EVEN).to_frame().effect.abs().min() > 0
    assert says(ablate(model, EVEN[:3]), "only 3 different examples")
    assert not says(ablate(model, EVEN), "different example")
    scores = attribute(model, EVEN[0])
    assert "total" not in scores.to_frame() and says(scores, "Total effects are left out")
    with pytest.raises(InputError, match="only one"):
        prune_heads(model, EVEN, validation=EVEN[[0, 0]])


@pytest.mark.parametrize("position", [-1, 2])
def test_a_mean_at_a_position_is_that_positions_whatever_the_lengths(model, position):
    scores = ablate(model, ONE_LONGER, components="L0.mlp", positions=[position], metric="logprob")
    expected = plain_hooks.logprobs(model, ONE_LONGER, [Edit("L0.mlp", Mean(), position)])
    assert scores.baseline - scores["L0.mlp"] == pytest.approx(float(expected.mean()), abs=1e-5)
    assert (scores.summary["mean"], scores.summary["mean_examples"]) == ("at each chosen position", 10)


def test_the_summary_says_which_mean_was_taken(model):
    assert [ablate(model, data).summary["mean"] for data in (EVEN, ONE_LONGER)] == ["by position"] * 2


def test_resampling_the_last_token_takes_the_other_examples_last(model):
    source = ONE_LONGER[donors(ONE_LONGER, 0)]
    plain = replace(ONE_LONGER, corrupt=None)
    scores = ablate(model, plain, components="L0.mlp", method="resample", positions="last", metric="logprob")
    expected = plain_hooks.logprobs(model, plain, [Edit("L0.mlp", Resample(source), -1)])
    assert scores.baseline - scores["L0.mlp"] == pytest.approx(float(expected.mean()), abs=1e-5)


def test_a_position_that_few_examples_have(model):
    with pytest.raises(InputError, match="only one with position 6"):
        ablate(model, ONE_LONGER, positions=[6])
    with pytest.raises(InputError, match="reference has no example with position 6"):
        ablate(model, ONE_LONGER, positions=[6], reference=EVEN)
    for scores in (ablate(model, ONE_LONGER, positions=[6], method="zero"), patch(model, ONE_LONGER, positions=6)):
        assert (scores.to_frame().examples == 1).all() and not says(scores, "zero effect")
        assert scores.summary["examples_edited"] == 1


def test_a_mean_where_all_examples_are_alike_says_that_it_removes_nothing(model):
    assert says(ablate(model, examples([[1, 2, *row] for row in prompts(10, 4)]), positions=1), "removes nothing")


def test_a_copy_of_an_example_is_no_donor_for_it(model):
    batch = replace(EVEN, corrupt=None)[[0, 1, 2] * 6]
    assert (batch.prompts[donors(batch, 0)] != batch.prompts).any(1).all()
    with pytest.raises(InputError, match="two different examples"):
        ablate(model, batch[[0, 3]], method="resample")
    with pytest.raises(InputError, match="same as its clean one"):
        ablate(model, replace(EVEN, corrupt=EVEN.prompts), method="resample")


@pytest.mark.parametrize(
    "table",
    [
        lambda model, data: ablate(model, data).to_frame(),
        lambda model, data: ablate(model, data, method="zero", metric="accuracy").to_frame(),
        lambda model, data: patch(model, data).to_frame(),
        lambda model, data: attention(model, data).to_frame(),
        lambda model, data: attribute(model, data, total=False).tables["neurons"],
        lambda model, data: find_circuit(model, data, validation=data, steps=1, exact=1).tables["nodes"].sort_index(),
    ],
)
def test_repeating_the_examples_does_not_narrow_an_interval(model, table):
    once, often = (table(model, EVEN[list(range(10)) * copies])[["effect", "low", "high"]] for copies in (1, 5))
    np.testing.assert_allclose(often, once, atol=1e-4, rtol=1e-3)
    assert (once.high > once.low).any()


def test_repeats_are_counted_and_reported(model):
    scores = ablate(model, EVEN[[0, 1] * 50], method="zero")
    assert scores.summary["distinct_examples"] == 2 and says(scores, "100 rows repeat 2 distinct examples")


def test_a_reversal_is_not_chance(model):
    order = model(EVEN.prompts)[:, -1].argsort(1)
    scores = ablate(model, replace(EVEN, answers=order[:, :1], wrong=order[:, -1:]))
    assert says(scores, "prefers a wrong answer") and not says(scores, "near chance")


def test_a_component_that_works_against_the_answer_is_named_so(model):
    scores = ablate(model, replace(EVEN, answers=EVEN.wrong, wrong=EVEN.answers), components="all", method="zero")
    table = scores.to_frame()
    against = table[(table.effect < -0.01 * abs(scores.baseline)) & (table.high < 0)].sort_values("effect")
    assert len(against) and table["class"].eq("opposing").equals(table.component.isin(against.component))
    (sentence,) = [text for text in scores.finding.split(". ") if "against the answer" in text]
    assert sentence.startswith(against.component.iloc[0])


def test_the_labels_of_positions_are_one_examples_tokens(model):
    scores = patch(model, ONE_LONGER, site="resid_pre", by_position=True)
    axis = scores.figures["Patching"].layout.xaxis
    assert list(axis.ticktext) == [f"{t} ({at})" for at, t in enumerate(unpadded(ONE_LONGER.prompts[9]), -7)]
    assert "example 10" in axis.title.text and not says(scores, "differ in length")
    assert scores.to_frame().examples[:7].tolist() == [1, 1, 10, 10, 10, 10, 10]


def test_activations_that_are_not_finite_are_an_error():
    model = random_model()
    with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x * torch.inf)]):
        for call in (lambda: attention_patterns(model, EVEN), lambda: interp.activations(model, EVEN, "L0H0")):
            with pytest.raises(InputError, match=r"not finite.*float32"):
                call()


@pytest.mark.parametrize("positions", ["last", np.int64(-1), np.array([-1]), torch.tensor(-1), ["LAST"], "-1", -1.0])
def test_positions_as_people_write_them(model, positions):
    assert (
        ablate(model, EVEN, positions=positions, seed=np.int64(0))["L0H0"] == ablate(model, EVEN, positions=-1)["L0H0"]
    )


def test_whatever_name_one_analysis_returns_the_next_accepts(model):
    names = [*patch(model, EVEN, site="q").top(1), *patch(model, EVEN, site="resid_mid").top(1), "embed"]
    for analysis in (ablate, patch):
        assert analysis(model, EVEN, components=np.array(names)).to_frame().component.tolist() == names
    assert patch(model, EVEN, components="embed")["embed"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ablate(m, EVEN, positions=[1.5]), "whole numbers.*not 1.5"),
        (lambda m: ablate(m, EVEN, positions="end"), "'last' or a name, and there is no 'end'"),
        (lambda m: ablate(m, EVEN, positions=[]), "is empty"),
        (lambda m: ablate(m, EVEN, positions=[[1], [2]]), r"not \[1\]"),
        (lambda m: ablate(m, EVEN, positions=True), "not True"),
        (lambda m: ablate(m, EVEN, positions=10**30), "no example has position"),
        (lambda m: patch(m, EVEN, positions=[3, 4, 4, 3, 4] * 2), "holds 4 6 times.*one index for each example"),
        (lambda m: ablate_heads(m, EVEN, heads=3), "given by name.*not as 3"),
        (lambda m: ablate_heads(m, EVEN, heads=[(0, 1)]), r"not as \(0, 1\)"),
        (lambda m: ablate_heads(m, EVEN, heads=ablate(m, EVEN)), r"scores.top\(5\)"),
        (lambda m: ablate(m, EVEN, groups=7), "given by name"),
        (lambda m: ablate(m, EVEN, groups="L0H0,L0H1", components="mlps"), "not both"),
        (lambda m: ablate(m, EVEN, metric=lambda logits, batch: None), "one value per example, not None"),
        (lambda m: ablate(m, EVEN, metric=lambda logits: logits), "two arguments"),
        (lambda m: ablate(m, EVEN, metric=["kl"]), "unknown metric"),
        (lambda m: ablate(m, EVEN, seed=-1), "seed must be"),
        (lambda m: ablate(m, EVEN, screen="3"), "whole number"),
        (lambda m: ablate(m, EVEN, reference=[[1, 2]]), "must be a Batch"),
        (lambda m: ablate(m, EVEN, reference=EVEN, method="zero"), "is for mean ablation"),
        (lambda m: ablate(EVEN, m), "expected"),
        (lambda m: prune_heads(m, EVEN, validation=0.5), "as a Batch"),
        (lambda m: patch(m, EVEN, site="q", components="L0H1"), r"L0H1 is not at site=\"q\".*L0H0\.q"),
        (lambda m: patch(m, EVEN, to=9), "given by name"),
        (lambda m: attribute(m, EVEN, total="yes"), "total must be"),
        (lambda m: attribute(m, EVEN, total=ablate(m, ONE_LONGER, components="all")), "other examples"),
        (lambda m: attention(m, "1 2 3", max_tokens=-1), "max_tokens must be"),
        (lambda m: attention(m, 5), "a text"),
        (lambda m: attention(m, EVEN, tokens=["1"]), "must name classes"),
        (lambda m: find_circuit(m, EVEN, faithfulness="high"), "not 'high'"),
        (lambda m: find_circuit(m, EVEN, steps=2.5), "steps must be"),
    ],
)
def test_a_mistake_names_its_cause(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_ids_from_the_models_own_padding_score_as_each_prompt_alone(family):
    model, texts = family("gpt2").model, ["the cat sat on the mat", "a dog"]
    together = ablate(model, Batch.from_tokens(model.to_tokens(texts), [5, 6]), method="zero")
    alone = [
        ablate(model, Batch.from_tokens(model.to_tokens(t), [a]), method="zero")
        for t, a in zip(texts, (5, 6), strict=True)
    ]
    assert together["L0H0"] == pytest.approx(np.mean([scores["L0H0"] for scores in alone]), abs=1e-5)
