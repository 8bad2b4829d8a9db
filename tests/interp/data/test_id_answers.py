"""Answers that are some model's token ids are told from answers that are numbers."""

import pytest

import headwise as hw


def test_answers_from_a_column_of_ids_are_named_so(family):
    rows = {"clean": ["Tom gave it to"], "correct_idx": [90210]}
    (warning,) = hw.read_prompts(rows, family("gpt2").model, columns={"answer": "correct_idx"}, literal=True).warnings
    assert "another model's token ids" in warning and "'correct_idx'" in warning


@pytest.mark.slow
def test_another_models_ids_are_told_from_numbers_on_distilgpt2():
    model = hw.load_pretrained("distilgpt2")

    def warnings(*rows):
        return str(hw.read_prompts([{"clean": clean, "answer": answer} for clean, answer in rows], model).warnings)

    gave = "When Mary and John went to the park, John gave a book to"
    for ids in ("6393", "10244", "128009"):
        assert "another model's token ids" in warnings((gave, ids))
    for row in [("The Battle of Hastings was fought in", "1066"), ("The number of days in a year is", "365")]:
        assert "token ids" not in warnings(row)
