"""Ids as users hold them: any container gives the same rows, and padding is never scored."""

import families
import numpy as np
import pandas as pd
import pytest
import torch
from tiny_tokenizers import ids, saved, tokenizer

import interp
from interp import Batch, InputError
from interp.data.binding import for_model

ROWS = [[5, 6, 7], [8, 9]]
TEXTS = ["The capital of France is", "Paris", "The capital is"]
CORRUPT = ["The France of France is", "Paris", "The France is"]
ANSWERS = [" Paris", " is France is", " France"]


def rows(tokens):
    return [ids(row) for row in tokens]


@pytest.mark.parametrize(
    "held",
    [
        np.array(ROWS, dtype=object),
        [np.array(row[::-1], dtype=np.uint16)[::-1] for row in ROWS],
        [torch.tensor([row]) for row in ROWS],
        pd.DataFrame(ROWS),
        pd.DataFrame({"input_ids": ROWS, "text": ["a", "b"]}),
        pd.Series(ROWS, index=[7, 3]),
        {"input_ids": np.array([[0, 8, 9], [5, 6, 7]])[::-1], "attention_mask": [[1, 1, 1], [0, 1, 1]]},
        [{"input_ids": row} for row in ROWS],
    ],
    ids=lambda held: type(held).__name__,
)
def test_any_container_gives_its_rows(held):
    batch = Batch.from_tokens(held, held, corrupt=held)
    assert rows(batch.prompts) == rows(batch.answers) == rows(batch.corrupt) == ROWS


def test_one_id_answers_every_row_and_one_text_is_one_row():
    for answer in (5, np.int64(5), torch.tensor(5)):
        assert Batch.from_tokens(ROWS, answer).answers.tolist() == [[5], [5]]
    words = tokenizer("bytes")
    assert Batch.from_tokens(words(TEXTS[0]), 5).prompts.tolist() == [words.encode(TEXTS[0])]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompts": "Tom gave"}, "prompts must be rows of token ids, not 'Tom gave'"),
        ({"answers": ["a", "b"]}, "answers must be whole numbers.*read_prompts"),
        ({"answers": None}, "answers must be rows of token ids, not None"),
        ({"answers": [1.5, 2]}, "whole numbers"),
        ({"answers": torch.tensor([True, False])}, "whole numbers"),
        ({"prompts": [[1, [2, 3]], [4]]}, "one row is"),
        ({"prompts": [1, 2, 3]}, r"3 rows of prompts but 2 of answers.*\[\[1, 2, 3\]\]"),
        ({"prompts": [[1], []]}, "row 2 of prompts: a row is empty"),
        ({"prompts": {"ids": ROWS}}, "no `input_ids`"),
        ({"prompts": {"input_ids": ROWS, "token_type_ids": [[0, 0, 1], [0, 1]]}}, "token_type_ids"),
        ({"mask": [[1, 1], [1, 1]]}, r"shape \(2, 2\), but prompts has \(2, 3\)"),
        ({"mask": [[1, 0, 1], [1, 1]]}, "row 1: the mask of prompts has a gap"),
        ({"mask": [[1, 1, 1], [0, -10000]]}, "row 2: the mask of prompts must be 1"),
        ({"corrupt": ROWS[::-1]}, r"2 of 2 rows \(1, 2\): the clean and corrupt prompts differ in length"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(InputError, match=message):
        Batch.from_tokens(**{"prompts": ROWS, "answers": [1, 2]} | given)


def test_rows_are_taken_as_numpy_takes_them():
    numbers = np.arange(4)
    batch = Batch.from_tokens(numbers, numbers)
    flags = [True, False, True, False]
    for index in (np.int64(1), torch.tensor(2), -1, slice(None, None, -1), numbers[::-1], range(2), flags, []):
        assert batch[index].answers.flatten().tolist() == np.atleast_1d(numbers[index]).tolist()
    assert batch[pd.Series(flags)].answers.tolist() == batch[torch.tensor([0, 2]).byte()].answers.tolist() == [[0], [2]]
    assert [len(row) for row in batch] == [1] * 4
    for index in (4, "clean", 1.5, [True], (0, 1), None, True):
        with pytest.raises(InputError, match="from a batch of 4 rows"):
            batch[index]


@pytest.fixture(scope="module", params=["own", "end", "both"])
def made(request, tmp_path_factory):
    """Padded with a token of its own; with its end token, as people pad Llama; with its BOS and end token, as GPT-2."""
    names = {"own": {}, "end": {"pad_token": "</s>"}, "both": {"eos_token": "<s>", "pad_token": "<s>"}}[request.param]
    words = tokenizer("bytes", "<s> $A", **names)
    return saved(tmp_path_factory.mktemp("padded"), families.original("gpt2", len(words)), words)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("form", ["output", "mask", "bare"])
def test_padding_is_left_out(made, side, bos, form):
    columns = [(TEXTS, bos), (CORRUPT, bos), (ANSWERS, False)]
    outputs = [made.words(texts, padding=True, padding_side=side, add_special_tokens=add) for texts, add in columns]
    prompts, corrupt, answers = outputs if form == "output" else [output.input_ids for output in outputs]
    mask = outputs[0].attention_mask if form == "mask" else None
    batch = for_model(Batch.from_tokens(prompts, answers, corrupt=corrupt, mask=mask), made.model)
    expected = [made.words(texts, add_special_tokens=add).input_ids for texts, add in columns]
    assert [rows(batch.prompts), rows(batch.corrupt), rows(batch.answers)] == expected
    assert batch.labels(batch.answers[0]) == [" Paris"]
    assert for_model(batch, made.model) is batch


@pytest.mark.lens
def test_the_models_own_to_tokens_is_understood(made):
    batch = for_model(Batch.from_tokens(made.model.to_tokens(TEXTS), 7), made.model)
    assert rows(batch.prompts) == [made.model.to_tokens(text)[0].tolist() for text in TEXTS]
    with pytest.raises(InputError, match="prepend_bos=False"):
        for_model(Batch.from_tokens(batch.prompts, made.model.to_tokens(ANSWERS)), made.model)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_in_every_row_is_left_out_or_refused(made, side):
    output = made.words(TEXTS, padding="max_length", max_length=12, padding_side=side)
    expected, bare = made.words(TEXTS).input_ids, Batch.from_tokens(output.input_ids, 7)
    assert rows(for_model(Batch.from_tokens(output, 7), made.model).prompts) == expected
    if made.words.pad_token == "<pad>" or (made.words.pad_token, side) == ("</s>", "left"):
        assert rows(for_model(bare, made.model).prompts) == expected
    else:
        with pytest.raises(InputError, match=r"3 of 3 rows .* may be padding or text.*mask="):
            for_model(bare, made.model)


def test_a_token_that_is_text_is_kept(made):
    pad, end = made.words.pad_token_id, made.words.eos_token_id
    for given in (
        {"prompts": [[0, 9, pad, pad]], "answers": [[7]], "mask": [[1] * 4]},
        {"prompts": [[0, 9, end, 8], [0, 9, 7, 8]], "answers": [[end], [7]]},
        {"prompts": [[0], [0]], "answers": [[7, end], [8, end]]},
    ):
        batch = for_model(Batch.from_tokens(**given), made.model)
        assert (rows(batch.prompts), rows(batch.answers), batch.warnings) == (given["prompts"], given["answers"], ())


def test_padding_inside_a_row_or_in_only_one_of_a_pair_is_refused(made):
    pad = made.words.pad_token_id
    with pytest.raises(InputError, match="row 2 of prompts"):
        for_model(Batch.from_tokens([[0, 5, 6, 7, 8], [0, 5, pad, pad, 8]], 7), made.model)
    for mask in (None, [[1] * 4] * 2):
        with pytest.raises(InputError, match="row 2"):
            pair = Batch.from_tokens([[0, 5, 6, 7]] * 2, 7, corrupt=[[0, 6, 6, 7], [0, 6, pad, pad]], mask=mask)
            for_model(pair, made.model)


def test_a_guess_about_one_token_is_said(made):
    pad, dedicated = made.words.pad_token_id, made.words.pad_token == "<pad>"
    batch = for_model(Batch.from_tokens([[0, 5, 6, 7], [0, 5, pad, 7], [0, 5, 6, pad]], 7), made.model)
    assert rows(batch.prompts) == [[0, 5, 6, 7], [0, 5, pad, 7], [0, 5, 6]]
    (warning,) = batch.warnings
    assert (
        ("row 2" in warning and "read as text" in warning) if dedicated else ("row 3" in warning and "mask=" in warning)
    )


def test_t5_keeps_the_padding_token_that_starts_its_decoder(family):
    source, prompts = [[5, 6, 7, 1], [5, 1, 2, 2]], [[2, 8], [2, 2]]
    batch = for_model(Batch.from_tokens(prompts, [[9, 1], [1, 2]], source=source), family("t5").model)
    assert rows(batch.source) == [[5, 6, 7, 1], [5, 1]]
    assert (rows(batch.prompts), rows(batch.answers)) == ([[2, 8], [2]], [[9, 1], [1]])


def test_with_no_tokenizer_the_configs_padding_is_refused(tmp_path):
    families.original("llama", 30).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"row 2 of prompts: a run of token 2 looks like padding.*mask="):
        for_model(Batch.from_tokens([[5, 6, 7], [5, 2, 2]], 7), interp.load_pretrained(tmp_path))


def test_rows_filled_with_zeros_are_not_scored(family):
    filled = torch.nn.utils.rnn.pad_sequence([torch.tensor([5, 6, 7]), torch.tensor([8])], batch_first=True)
    with pytest.raises(InputError, match="row 2 of prompts: a run of token 0"):
        for_model(Batch.from_tokens(filled, 7), family("gpt2").model)


def test_examples_must_be_a_batch_made_for_this_vocabulary(made, family):
    with pytest.raises(InputError, match="as a Batch, not a list"):
        for_model(ROWS, made.model)
    batch = for_model(Batch.from_tokens(made.words(TEXTS), 7), made.model)
    with pytest.raises(InputError, match="tokenised for another model"):
        for_model(batch, family("gpt2").model)
    ioi = interp.load_dataset("ioi", family("gpt2").model, examples=2)
    assert for_model(ioi, family("llama").model) is ioi
