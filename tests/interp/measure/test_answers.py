"""Answers of several tokens, in attribution and knockout; and the position `generated`."""

from dataclasses import replace

import plain_hooks
import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from headwise import Batch, Edit, InputError, Knockout
from interp.models.describe import describe

ROWS = [[1, 2, 3, 4], [5, 2, 7, 6], [8, 9, 2, 1]]
DATA = Batch.from_tokens(ROWS, [[2, 5, 6], [7, 3], [9]])


@pytest.fixture(scope="module")
def model():
    return random_model()


def token_by_token(batch, row):
    """The same example as one for each token of its answer."""
    example = plain_hooks.Example(None, batch, row)
    prompts = [example.prompt + example.answer[:index] for index in range(len(example.answer))]
    source = example.source and [example.source] * len(prompts)
    return Batch.from_tokens(prompts, example.answer, source=source)


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
def test_attribution_explains_every_token_of_an_answer(architecture):
    model = random_model(architecture=architecture)
    batch = replace(random_batch(describe(model), rows=3, answer=3), wrong=None)
    assert batch.answers.shape[1] > 1
    scores = hw.attribute(model, batch, method="zero")
    plain = [plain_hooks.Example(model, batch, row) for row in range(3)]
    centred = [(e.logits() - e.logits().mean(1, keepdim=True))[range(len(e.answer)), e.answer].sum() for e in plain]
    assert scores.to_frame().effect.sum() == pytest.approx(float(sum(centred)) / 3, abs=1e-4)
    assert scores.summary["explained"] == "the whole answer, summed over its tokens"

    singly = [hw.attribute(model, token_by_token(batch, row), method="zero") for row in range(3)]
    for table, column in [(None, "effect"), (None, "total"), (None, "direct_lost"), ("neurons", "effect")]:
        own, *parts = [(each.tables[table] if table else each.to_frame())[column] for each in (scores, *singly)]
        expected = sum(part * len(example.answer) for part, example in zip(parts, plain, strict=True)) / 3
        assert own.tolist() == pytest.approx(expected.tolist(), abs=1e-4, nan_ok=True)


def test_the_lens_counts_an_answer_as_right_only_if_all_of_it_is(model):
    written = plain_hooks.greedy(model, DATA, [], 2)
    written[0][1] = (written[0][1] + 1) % 11
    lens = hw.attribute(model, Batch.from_tokens(ROWS, written), total=False).tables["lens"]
    assert lens.accuracy.iloc[-1] == pytest.approx(2 / 3)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_a_cut_from_generated_is_at_every_token_that_predicts_the_answer(model, executor):
    batch = random_batch(describe(model), answer=3)
    scores = hw.knockout(model, batch, queries="generated", keys=1, heads="L0H1", metric="logprob", executor=executor)
    expected = []
    for row in range(len(batch)):
        example = plain_hooks.Example(model, batch, row)
        edit = Edit("L0H1.pattern", Knockout(1), range(len(example.prompt) - 1, len(example.fed)))
        expected.append(example.logprob() - float(plain_hooks.logprobs(model, batch[row], [edit])))
    assert scores.per_example.effect.tolist() == pytest.approx(expected, abs=1e-5)
    assert not any("several tokens" in warning for warning in scores.warnings)


def test_every_spelling_of_the_last_token_gives_one_result_and_one_warning(model):
    data = DATA.with_columns(place=[3, 3, 3], verb=["4", "6", "1"])
    results = [hw.knockout(model, data, queries=at, keys=1) for at in ("last", -1, [3], "place:index", "verb:last")]
    results.append(hw.measure(model, data, {"L0.attn": Edit("L0.pattern", Knockout(1), 3)}))
    for scores in results:
        assert scores["L0.attn"] == pytest.approx(results[0]["L0.attn"], abs=1e-6)
        (warning,) = [text for text in scores.warnings if "several tokens" in text]
        assert "2 of 3 rows (1, 2)" in warning and "generated" in warning
    for queries in ([3, 4, 5], [2]):
        assert "several tokens" not in str(hw.knockout(model, data, queries=queries, keys=1).warnings)


def test_the_position_answer_says_that_it_is_the_prompts_copy(model):
    data = Batch.from_tokens(ROWS, [3, 7, 2]).with_columns(answer=["3", "7", "2"])
    for scores in (
        hw.knockout(model, data, queries="answer:last", keys=1),
        hw.ablate(model, data, positions="answer:last", method="zero"),
    ):
        assert any("stands in the prompt" in text and "generated" in text for text in scores.warnings)
    assert "stands in the prompt" not in str(hw.knockout(model, data, keys="answer:last").warnings)
    with pytest.raises(InputError, match=r"does not occur in the prompt.*write generated"):
        hw.knockout(model, data.with_columns(answer=["x"] * 3), queries="answer", keys=1)


def test_an_example_in_which_nothing_is_cut_is_left_out(model):
    data = DATA.with_columns(subject=[1, 3, 0])
    alone = hw.knockout(model, data[[0, 2]], queries=2).to_frame().iloc[0]
    edit = Edit("L0.pattern", Knockout("subject"), 2)
    for scores in (hw.knockout(model, data, queries=2), hw.measure(model, data, edit)):
        row = scores.to_frame().iloc[0]
        assert (row.effect, row.edited, row.examples) == pytest.approx((alone.effect, alone.edited, 2), abs=1e-6)


def test_generated_takes_each_sources_own_and_yields_to_a_column(model):
    source = Batch.from_tokens([[3, 1, *row] for row in ROWS], DATA.answers)
    with hw.edited(model, Edit("L0.mlp", hw.Resample(source), "generated")):
        found = hw.activations(model, DATA, "L0.mlp")["L0.mlp"]
    torch.testing.assert_close(found[:, 3:], hw.activations(model, source, "L0.mlp")["L0.mlp"][:, 5:])
    named = hw.activations(model, DATA.with_columns(generated=[1, 1, 1]), "L0.mlp", positions="generated")
    torch.testing.assert_close(named["L0.mlp"], found[:, 1])


def test_generated_is_in_the_decoder_and_only_where_there_is_one():
    model = random_model(architecture="encoder-decoder")
    batch = Batch.from_tokens([[0]] * 3, DATA.answers, source=ROWS)
    everywhere, generated = (hw.ablate(model, batch, positions=at, method="zero") for at in (None, "generated"))
    assert generated["cross.L0H0"] == pytest.approx(everywhere["cross.L0H0"], abs=1e-6)
    assert not generated.to_frame().component.str.startswith("enc").any()
    classifier = random_model(architecture="classifier", d_vocab_out=2)
    with pytest.raises(InputError, match="no position generated"):
        hw.ablate(classifier, Batch.from_tokens(ROWS, 1), positions="generated", method="zero")


@pytest.mark.parametrize("cache", [True, False])
def test_generated_needs_no_examples_while_generating(family, cache):
    model, one = family("gpt2").model, DATA[:1]
    options = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with hw.edited(model, Edit("L0.mlp", hw.Scale(-9), "generated")):
        found = model.generate(one.prompts, use_past_kv_cache=cache, **options)[:, 4:].tolist()
    assert found == plain_hooks.greedy(model, one, [Edit("L0.mlp", hw.Scale(-9), range(3, 8))], 4)
