"""Each answer token's own effect equals plain hooks on one unpadded example, and adds up to the example's."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from models import random_batch, random_model
from plain_hooks import Example, with_edits

import headwise as hw
from headwise.__main__ import main
from interp.models.describe import describe
from interp.models.tokens import unpadded


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def pairs(model):
    return random_batch(describe(model), rows=6, answer=4)


@pytest.fixture(scope="module")
def data(pairs):
    return replace(pairs, wrong=None)


def plain(model, data, edits=(), metric="logprob"):
    """The metric at every token of every example, one after another."""
    found = []
    for row in range(len(data)):
        example = Example(model, data, row)
        before = example.logits().log_softmax(1)
        with with_edits(example, data, edits):
            after = example.logits().log_softmax(1)
        logprobs = after[range(len(example.answer)), example.answer]
        values = {
            "logprob": logprobs,
            "loss": -logprobs,
            "accuracy": (logprobs == after.amax(1)).float(),
            "kl": (before.exp() * (before - after)).sum(1),
        }
        found.append(values[metric])
    return torch.cat(found).numpy()


def of(scores, component):
    return scores.per_token.query("component == @component").effect.to_numpy()


def assert_adds_up(scores):
    keys = [key for key in ("component", "position", "example") if key in scores.per_token]
    sums = scores.per_token.groupby(keys, sort=False).effect.sum(min_count=1)
    whole = scores.per_example.set_index(keys).effect
    np.testing.assert_allclose(sums, whole[sums.index], atol=1e-4)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("metric", ["logprob", "loss", "accuracy", "kl"])
def test_ablation_equals_plain_hooks(model, data, metric, executor):
    scores = hw.ablate(model, data, method="zero", metric=metric, by_token=True, executor=executor)
    expected = plain(model, data, [], metric) - plain(model, data, [hw.Edit("L0H1", hw.Zero())], metric)
    np.testing.assert_allclose(of(scores, "L0H1"), expected, atol=1e-4)
    assert list(scores.per_token) == ["component", "example", "index", "token", "effect"]
    last = scores.per_token.query("component == 'L1H1' and example == 5")
    assert list(last.token) == data.labels(data.answers[5])
    assert list(last["index"]) == list(range(len(last)))


def test_own_edits_and_knockout_equal_plain_hooks(model, data):
    cut = hw.Edit("L1H0.pattern", hw.Knockout([1]))
    expected = plain(model, data) - plain(model, data, [cut])
    measured = hw.measure(model, data, {"cut": cut}, by_token=True)
    knocked = hw.knockout(model, data, queries=None, keys=[1], heads="all", by_token=True)
    np.testing.assert_allclose(of(measured, "cut"), expected, atol=1e-4)
    np.testing.assert_allclose(of(knocked, "L1H0"), expected, atol=1e-4)
    assert_adds_up(knocked)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_patching_gives_shares_of_the_whole_gap(model, data, direction):
    corrupt = data.corrupted()
    gap = (plain(model, data) - plain(model, corrupt)).sum() / len(data)
    patched, source, sign = (corrupt, data, 1) if direction == "denoise" else (data, corrupt, -1)
    moved = plain(model, patched, [hw.Edit("L0H0", hw.Resample(source))]) - plain(model, patched)
    scores = hw.patch(model, data, direction=direction, by_token=True)
    np.testing.assert_allclose(of(scores, "L0H0"), sign * moved / gap, atol=1e-4)
    assert_adds_up(hw.patch(model, data, site="resid_pre", by_position=True, direction=direction, by_token=True))


def test_a_logit_difference_pairs_the_two_answers_token_by_token(model, pairs):
    scores = hw.ablate(model, pairs, method="zero", by_token=True)
    assert_adds_up(scores)
    rows = scores.per_token.query("component == 'L0H0'")
    edit = [hw.Edit("L0H0", hw.Zero())]
    wrong = replace(pairs, answers=pairs.wrong)
    expected = np.zeros(len(rows))
    expected[rows.token != ""] += plain(model, pairs) - plain(model, pairs, edit)
    expected[rows.wrong != ""] -= plain(model, wrong) - plain(model, wrong, edit)
    np.testing.assert_allclose(rows.effect, expected, atol=1e-4)


def test_an_answer_of_one_token_has_the_example_s_effect(model):
    scores = hw.ablate(model, random_batch(describe(model)), by_token=True)
    assert list(scores.per_token.effect) == list(scores.per_example.effect)


@pytest.mark.parametrize("components", ["all", "neurons"])
def test_a_screen_gives_tokens_of_the_measured_rows_alone(model, data, components):
    scores = hw.ablate(model, data, components=components, method="zero", screen=2, by_token=True)
    assert set(scores.per_token.component) == set(scores.top(2))
    name = scores.top(1)[0]
    expected = plain(model, data) - plain(model, data, [hw.Edit(name, hw.Zero())])
    np.testing.assert_allclose(of(scores, name), expected, atol=1e-4)


def test_attributions_add_up_to_each_token_s_centred_logit(model, data):
    scores = hw.attribute(model, data, total=False, by_token=True)
    assert_adds_up(scores)
    examples = [Example(model, data, row) for row in range(len(data))]
    expected = [e.logits()[range(len(e.answer)), e.answer] - e.logits().mean(1) for e in examples]
    sums = scores.per_token.groupby(["example", "index"]).effect.sum()
    np.testing.assert_allclose(sums, torch.cat(expected), atol=1e-4)


def test_attribution_with_a_wrong_answer_is_at_the_token_that_differs(model):
    data = hw.Batch.from_tokens([[1, 2], [2, 3]], [[4, 5, 6], [7, 8]], wrong=[[4, 5, 9], [3]])
    rows = hw.attribute(model, data, total=False, by_token=True).per_token.query("component == 'embed'")
    assert list(rows["index"]) == [2, 0]
    assert list(rows.token) == data.labels(torch.tensor([6, 7]))


def test_chunks_of_shorter_answers_keep_their_places(model, data, monkeypatch):
    whole = hw.ablate(model, data, method="zero", by_token=True).per_token
    monkeypatch.setattr(hw.Batch, "chunks", lambda self, config, tokens: iter(torch.arange(len(self))[:, None]))
    assert len({len(unpadded(answer)) for answer in data.answers}) > 1
    pd.testing.assert_frame_equal(hw.ablate(model, data, method="zero", by_token=True).per_token, whole, atol=1e-4)


@pytest.mark.parametrize("metric", ["pair_accuracy", lambda logits, batch: logits[:, 0, 0]])
def test_a_metric_of_whole_answers_is_refused(model, pairs, metric):
    with pytest.raises(hw.InputError, match="no value for each token"):
        hw.ablate(model, pairs, metric=metric, by_token=True)


def test_without_the_option_the_error_names_it(model, data):
    with pytest.raises(hw.InputError, match="by_token=True"):
        _ = hw.ablate(model, data).per_token


def test_the_command_writes_the_table_and_the_result_loads_whole(family, tmp_path):
    rows = [{"clean": "When Tom and Sam went", "answer": "to the park"}, {"clean": "Once Kate", "answer": "gave a"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    made = family("gpt2")
    flags = ["--data", str(tmp_path / "rows.json"), "--method", "zero", "--by-token", "--out", str(tmp_path / "out")]
    main(["ablate", str(made.folder), *flags])
    scores = hw.ablate(made.model, hw.read_prompts(rows, made.model), method="zero", by_token=True)
    loaded = hw.Scores.load(tmp_path / "out")
    pd.testing.assert_frame_equal(loaded.per_token, scores.per_token, atol=1e-4)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out" / "per-token.csv"), scores.per_token, atol=1e-4)
    assert any(title.startswith("Each token of the answer") for title in loaded.figures)
    assert "The tokens that" in (tmp_path / "out" / "report.html").read_text()
