"""What a user holds prints as a short summary, in the names that they gave their tokens."""

import pytest
import torch
from models import random_model

import headwise as hw
from headwise import InputError

NAMES = ["<s>", *"abcdefgh", "+", "="]


def test_a_batch_shows_its_first_example(family):
    rows = [{"clean": "Tom gave to", "answer": "Mary", "wrong": "Sam", "kind": "x"}] * 2
    data = hw.read_prompts(rows, family("gpt2").model)
    assert repr(data).splitlines()[:5] == [
        f"Batch of 2 examples of {data.prompts.shape[1]} tokens",
        "  clean:   'Tom gave to'",
        "  answer:  ' Mary'",
        "  wrong:   ' Sam'",
        "  columns: kind",
    ]
    assert repr(data[:0]) == "Batch of no examples"
    assert len(repr(hw.Batch.from_tokens(torch.ones(500, 900, dtype=torch.long), 1))) < 200


def test_edits_and_reports_show_no_tensor_or_address():
    data = hw.Batch.from_tokens([[1, 2], [3, 4]], [5, 6])
    assert repr(hw.Add(torch.ones(4))) == "Add(<tensor [4], norm 2>)"
    assert repr(hw.Resample(data)) == "Resample(<Batch of 2 examples of 2 tokens>)"
    scores = hw.ablate_heads(random_model(), data)
    report = hw.Report("Findings", scores)
    assert repr(report).startswith("Findings: a report of 1 result.") and scores.finding in repr(report)
    held = [
        hw.Edit("L0H0", lambda x: x),
        hw.Project(torch.ones(2, 4), data),
        hw.Mean(data),
        hw.Generated(lambda text: 1),
    ]
    assert not any(sign in repr(each) for each in [report, *held] for sign in ("0x", "tensor("))


@pytest.mark.parametrize("names", [NAMES, dict(enumerate(NAMES)), {name: at for at, name in enumerate(NAMES)}])
def test_named_tokens_are_read_and_shown(names):
    model = random_model()
    model.token_names = names
    data = hw.read_prompts({"clean": ["<s> a + b =", "<s> c + d ="], "answer": ["c", "g"], "x": ["b", "d"]}, model)
    assert data.prompts.tolist() == [[0, 1, 9, 2, 10], [0, 3, 9, 4, 10]] and data.answers.tolist() == [[3], [7]]
    assert data.described.span("x").tolist() == [[3, 4], [3, 4]]
    scores = hw.ablate_heads(model, hw.Batch.from_tokens(data.prompts, data.answers))
    assert scores.per_example.clean[0] == "<s> a + b =" and scores.per_example.answer[1] == "g"


def test_a_classifiers_answers_are_not_tokens():
    model = random_model(architecture="classifier")
    model.token_names = NAMES
    data = hw.read_prompts([{"clean": "a b", "answer": "1"}], model)
    assert data.answers.tolist() == [[1]] and "answer:  '1'" in repr(data)


@pytest.mark.parametrize(("names", "message"), [([*NAMES, "z"], "ids end at 10"), ("aa", "a name of its own")])
def test_names_that_do_not_fit_are_refused(names, message):
    model = random_model()
    model.token_names = names
    with pytest.raises(InputError, match=message):
        hw.read_prompts([{"clean": "a", "answer": "a"}], model)
