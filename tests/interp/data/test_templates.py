"""A field in a prompt, such as `{}` or `{subject}`, is filled from its column; other braces stay."""

import pytest
import torch

import headwise as hw
from headwise import InputError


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


def test_a_space_in_both_the_template_and_the_cell_counts_once(family):
    batch = read(family, ["Then {} gave", "Then,{} gave"], subject=[" Tom ", " Tom"])
    assert batch.columns.clean.tolist() == ["Then Tom gave", "Then, Tom gave"]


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


@pytest.mark.parametrize("clean", ["Q: {question}\nA:", "Capital: {}\nCountry:", "{}-based firms are in"])
def test_a_field_after_a_colon_or_before_a_hyphen_is_not_scored_as_text(family, clean):
    with pytest.raises(hw.InputError, match="no column fills it"):
        hw.read_prompts([{"clean": clean, "answer": "Tom"}], family("gpt2").model)


def test_a_row_with_no_field_does_not_keep_the_others_from_being_filled(family):
    rows = [{"clean": clean, "subject": "Sam", "answer": "Tom"} for clean in ("{} went to", "The park is")]
    assert list(hw.read_prompts(rows, family("gpt2").model).to_frame().clean) == ["Sam went to", "The park is"]
