"""Examples are read as they were meant: flat ids, templates, and answers that are some model's token ids."""

import numpy as np
import pandas as pd
import pytest
import torch

import headwise as hw
from headwise import Batch, InputError

IDS = [5, 9, 8, 7, 6]


@pytest.mark.parametrize("flat", [list, tuple, np.array, torch.tensor, pd.Series])
@pytest.mark.parametrize("answer", [3, torch.tensor(3), [3], [[3]]])
def test_flat_ids_with_one_answer_are_one_prompt(flat, answer):
    batch = Batch.from_tokens(flat(IDS), answer, corrupt=flat([5, 1, 8, 7, 6]), wrong=4, mask=flat([1, 1, 1, 1, 0]))
    assert (batch.prompts.tolist(), batch.corrupt.tolist()) == ([IDS[:4]], [[5, 1, 8, 7]])
    assert (batch.answers.tolist(), batch.wrong.tolist(), batch.warnings) == ([[3]], [[4]], ())


def test_a_flat_source_is_one_source():
    batch = Batch.from_tokens([0, 2], 3, source=torch.tensor(IDS))
    assert (batch.source.tolist(), batch.prompts.tolist()) == ([IDS], [[0, 2]])


def test_flat_ids_with_as_many_answers_say_how_they_were_read():
    batch = Batch.from_tokens([1, 2], [3, 4])
    assert batch.prompts.tolist() == [[1], [2]] and "2 examples of one token" in batch.warnings[0]
    assert not Batch.from_tokens([[1], [2]], [3, 4]).warnings
    assert Batch.from_tokens([[1], [2]], 3).answers.tolist() == [[3], [3]]
    with pytest.raises(InputError, match="write a single row as"):
        Batch.from_tokens(IDS, [3, 4])


def read(family, clean, literal=False, **columns):
    return hw.read_prompts(
        {"clean": clean, "answer": [" a"] * len(clean), **columns}, family("gpt2").model, literal=literal
    )


@pytest.mark.parametrize("field", ["{}", "{subject}", "{Subject}"])
def test_a_field_is_filled_from_its_column(family, field):
    batch = read(family, [f"{field} went to", f"Then {field} gave", "Sam took"], subject=["Tom", r"M\1 {}", "Sam"])
    expected = ["Tom went to", r"Then M\1 {} gave", "Sam took"]
    assert batch.columns.clean.tolist() == expected
    assert torch.equal(batch.prompts, read(family, expected, literal=True).prompts)
    assert (batch.described.span("subject").diff() > 0).all()


def test_a_corrupt_prompt_takes_named_fields_alone(family):
    columns = {"subject": ["a"], "other": ["b"]}
    batch = read(family, ["{} went"], corrupt=["{other} went"], **columns)
    assert torch.equal(batch.corrupt, read(family, ["b went"]).prompts)
    with pytest.raises(InputError, match=r"`corrupt` holds '\{\}'"):
        read(family, ["{} went"], corrupt=["{} went"], subject=["a a"])


def test_a_field_that_no_column_fills_is_refused_unless_it_is_text(family):
    with pytest.raises(InputError, match=r"row 1 .*no column fills it.*literal=True"):
        read(family, ["{} went to", "{} gave"], entity=["Tom", "Sam"])
    assert read(family, ["{} went to"], literal=True).columns.clean[0] == "{} went to"
    assert "1 of 2 rows" in read(family, ["{} went to", "Sam gave"]).warnings[0]


@pytest.mark.parametrize("clean", [["seen = {}", "seen = []"], [r"\frac{a}{b} is", "${subject} is"]])
def test_the_braces_of_code_stay(family, clean):
    batch = read(family, clean, subject=["python", "python"], a=["1", "2"])
    assert batch.columns.clean.tolist() == clean and "braces" not in str(batch.warnings)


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
