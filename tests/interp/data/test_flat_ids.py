"""A flat sequence of ids is one prompt, unless there are as many answers."""

import numpy as np
import pandas as pd
import pytest
import torch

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
