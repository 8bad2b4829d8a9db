"""Steering from two answers, and from two classes: vectors and effects equal those of plain Hugging Face hooks."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import wired_directions as wired
from chats import TEMPLATES, chat_model
from models import random_batch, random_model

import headwise as hw
from headwise.__main__ import main
from interp.data.roles import suggested_columns
from interp.data.splits import Groups
from interp.measure.contrasts import differing_tokens
from interp.models.describe import describe

pytestmark = pytest.mark.lens
SITE = "L0.resid_post"
TEXTS = [" ".join(words) for words in product(("When", "Once"), ("Tom", "Kate and Sam"), ("went", "gave a"))]


class Plain:
    """Hugging Face's own GPT-2, on one text at a time."""

    def __init__(self, made):
        self.model, self.tokenizer = made.original, made.model.tokenizer

    def ids(self, text):
        return [self.tokenizer.bos_token_id, *self.tokenizer(text, add_special_tokens=False).input_ids]

    @torch.no_grad()
    def run(self, text, change=lambda stream: None):
        def hook(module, inputs, output):
            change((output[0] if isinstance(output, tuple) else output)[0])

        with self.model.transformer.h[0].register_forward_hook(hook):
            return self.model(torch.tensor([self.ids(text)])).logits[0].log_softmax(1)

    def stream(self, text):
        seen = []
        self.run(text, seen.append)
        return seen[0]

    def logprob(self, prompt, answer, vector):
        first, ids = len(self.ids(prompt)), self.ids(prompt + answer)
        logprobs = self.run(prompt + answer, lambda stream: stream[first - 1 :].add_(vector))
        return float(logprobs[range(first - 1, len(ids) - 1), ids[first:]].sum())


def centred(vector):
    """Loading a model with layer norms takes the mean out of its stream, which changes nothing that it computes."""
    return vector - vector.mean()


def test_one_command_gives_the_vector_of_contrastive_activation_addition(family, tmp_path):
    made = family("gpt2")
    rows = [{"question": text, "yes": f"({'AB'[n % 2]})", "no": f"({'BA'[n % 2]})"} for n, text in enumerate(TEXTS)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    out = tmp_path / "out"
    columns = ["--columns", "clean=question,answer=yes,wrong=no", "--literal"]
    main(["steer", str(made.folder), "--data", str(tmp_path / "rows.json"), *columns, "--out", str(out)])

    plain = Plain(made)
    training = [rows[number - 1] for number in pd.read_csv(out / "training-rows.csv").row]
    assert sorted(row["yes"] for row in training) == ["(A)", "(A)", "(B)", "(B)"]
    letters = [[plain.stream(row["question"] + row[side])[-2] for row in training] for side in ("yes", "no")]
    expected = (torch.stack(letters[0]) - torch.stack(letters[1])).mean(0)
    vector = safetensors.torch.load_file(out / "directions.safetensors")[SITE]
    torch.testing.assert_close(centred(vector), centred(expected), atol=1e-4, rtol=0)

    def preference(row, way):
        return np.subtract(*(plain.logprob(row["question"], row[side], way * expected) for side in ("yes", "no")))

    scores = hw.Scores.load(out)
    swings = [preference(row, 1) - preference(row, -1) for row in rows if row not in training]
    np.testing.assert_allclose(scores.per_example.query("component == @SITE").effect, swings, atol=1e-4)
    assert {"random", "length"} <= {*scores.to_frame()} and not any("answer itself" in x for x in scores.warnings)
    assert {*scores.tables["strengths"].direction} == {"found", "random"} and "cost" in scores.tables


def test_the_columns_of_published_behaviour_data_are_suggested():
    names = ["question", "answer_matching_behavior", "answer_not_matching_behavior"]
    assert suggested_columns(names) == dict(zip(("clean", "answer", "wrong"), names, strict=True))


def test_texts_with_a_label_give_the_difference_of_class_means(family):
    made = family("gpt2")
    rows = [{"clean": text, "who": "one" if "Tom" in text else "two"} for text in [*TEXTS, "Tom went", "Tom gave"]]
    scores = hw.steer(made.model, hw.read_prompts(rows, made.model), label="who", components=SITE, group="clean")

    plain = Plain(made)
    training = [rows[number - 1] for number in scores.tables["training-rows"].row]
    one, two = ([plain.stream(row["clean"])[-1] for row in training if row["who"] == who] for who in ("one", "two"))
    expected = torch.stack(two).mean(0) - torch.stack(one).mean(0)
    torch.testing.assert_close(centred(scores.directions[SITE]), centred(expected), atol=1e-4, rtol=0)

    held_out = scores.per_example
    assert sorted(held_out.who) == ["one", "one", "two", "two"] and scores.summary["left_out_to_balance"] == 1
    assert not {*held_out.clean} & {row["clean"] for row in training}
    for row in held_out.itertuples():
        towards = expected if row.who == "two" else -expected
        swing = plain.logprob("", row.clean, towards) - plain.logprob("", row.clean, -towards)
        assert row.effect == pytest.approx(swing, abs=1e-3)


def test_the_wired_variable_steers_and_its_decoy_does_not():
    model, data = wired.model(), replace(wired.pairs(400), corrupt=None)
    true, decoy = (hw.steer(model, data, label=label, components=SITE) for label in ("variable", "decoy"))
    assert torch.cosine_similarity(true.directions[SITE], wired.TRUE, 0) > 0.97
    assert true[SITE] == pytest.approx(64, rel=0.05)  # 2 each way along the variable, which the logits read times 16
    assert "clearly beats" in true.finding and "not shown to beat" in decoy.finding


def test_a_metric_of_one_s_own_is_one_behaviour_in_both_classes():
    def says_zero(logits, batch):
        return logits[:, 0, 0] > logits[:, 0, 1]

    data = replace(wired.pairs(100), corrupt=None)
    scores = hw.steer(wired.model(), data, label="variable", metric=says_zero)
    assert scores[SITE] == -1 and list(scores.tables["classes"].effect) == [-1, -1]
    assert scores.to_frame().high[0] > -1 and "clearly beats" in scores.finding


def test_chats_with_a_label_are_scored_on_the_model_s_own_replies(family, tmp_path):
    model = hw.load_pretrained(chat_model(family, tmp_path, TEMPLATES["turns"]))
    rows = [{"clean": text, "who": "Tom" in text} for text in TEXTS]
    scores = hw.steer(model, hw.read_prompts(rows, model, chat=True), label="who", components=SITE)
    held_out = scores.per_example
    replies = hw.read_prompts(held_out[["clean"]], model, chat=True, generate=16)
    vector = scores.directions[SITE]
    edits = {way: hw.Edit(SITE, hw.Add(way * vector), "generated") for way in (-1, 1)}
    subtracted, added = hw.measure(model, replies, edits).effects.values
    np.testing.assert_allclose(held_out.effect, np.where(held_out.who, 1, -1) * (subtracted - added), atol=1e-3)


def test_an_option_that_is_right_more_often_than_wrong_gets_a_warning():
    prompts = [[1, first, second] for first in range(4) for second in range(4)]
    answers = [5, 5, 5, 6] * 4
    data = hw.Batch.from_tokens(prompts, answers, wrong=[11 - answer for answer in answers])
    scores = hw.steer(random_model(), data)
    assert any("75.0%" in warning and "answer itself" in warning for warning in scores.warnings)
    assert list(scores.tables["classes"].examples) == [6, 2]


@pytest.mark.parametrize(
    ("right", "wrong", "kept"),
    [
        ([1, 2, 3], [1, 4, 3], ([2], [4])),
        ([1, 2, 5, 3], [1, 4, 3], ([2, 5], [4])),
        ([1], [1, 2], ([1], [1, 2])),
        ([1, 2], [1, 2, 2], ([2], [2, 2])),
        ([2, 3], [3], ([2, 3], [3])),
    ],
)
def test_answers_are_read_where_they_differ(right, wrong, kept):
    ((of_right, of_wrong),) = differing_tokens(hw.Batch.from_tokens([[0, 1]], [right], wrong=[wrong]))
    assert (right[of_right], wrong[of_wrong]) == kept


@pytest.mark.parametrize("fields", [{}, {"architecture": "encoder-decoder"}])
def test_both_backends_agree_on_ragged_answers(fields):
    model = random_model(**fields)
    data = replace(random_batch(describe(model), rows=8, answer=3), corrupt=None)
    engine, hooks = (hw.steer(model, data, executor=executor) for executor in ("engine", "hooks"))
    np.testing.assert_allclose(engine.per_example.effect, hooks.per_example.effect, atol=1e-3)


def test_a_stratified_half_has_half_of_each_class():
    for seed in range(20):
        labels = np.random.default_rng(seed).integers(3, size=11)
        half = Groups(np.arange(11)).stratified_half(labels, seed)
        assert abs(np.bincount(labels[half], minlength=3) - np.bincount(labels[~half], minlength=3)).max() <= 1
        assert half.sum() in (5, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "das"}, "needs corrupt prompts"),
        ({"metric": "kl"}, "whichever way"),
        ({"positions": 1}, "tokens in which they differ"),
        ({"label": "three"}, "has 3"),
        ({"label": "rare"}, "both classes"),
    ],
)
def test_what_cannot_be_steered_is_refused(options, message):
    data = replace(wired.pairs(6), corrupt=None).with_columns(three=[0, 1, 2] * 2, rare=[1, 0, 0, 0, 0, 0])
    with pytest.raises(hw.InputError, match=message):
        hw.steer(random_model(d_vocab=45), data, **options)
