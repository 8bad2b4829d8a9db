"""Answers that are token ids written as text. Numbers are good answers too, so the model is asked which it expects."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from interp.data.prompt_scorer import Example, PromptScorer, evenly_spaced, first_few
from interp.data.promptfile import Row
from interp.data.reading import Reading
from interp.errors import shown

_IDS = re.compile(r"\s*(tensor\()?\[*\d{1,7}([, ]+\d{1,7})*\]*\)?\s*")
_ID_COLUMN = re.compile(r"(?<![a-z])(ids?|idx|idxs|tokens?|toks?)(?![a-z])", re.IGNORECASE)
_SMALL_NUMBER = 255
"""Answers up to this are counts or labels. As ids they would be single characters."""
_NO_NUMBER = 0.01
"""A model expects no number where it gives all of them together less than this probability."""
_LIKELIEST = 200
"""How many tokens are searched for numbers."""


def id_warnings(examples: Sequence[Example], scorer: PromptScorer) -> Iterator[str]:
    if not all(_IDS.fullmatch(row.answer) for row, _ in examples):
        return
    largest = max(max(_numbers(row.answer)) for row, _ in examples)
    asked = first_few(evenly_spaced(examples))
    row, _ = asked[0]
    scored = f"{row.place} is scored on the characters {shown(row.answer)}"
    if largest < scorer.config.outputs and _expects_ids(asked, scorer):
        yield (
            f"Every answer looks like token ids, but is read as text: {scored}, not on the token "
            f"{shown(scorer.codec.decode(_numbers(row.answer)))}. If ids were meant, write their text, or use "
            "Batch.from_tokens."
        )
    elif largest > _SMALL_NUMBER and (sign := _sign_of_other_ids(asked, scorer)):
        yield (
            f"Every answer is a number, and {sign}. They may be another model's token ids: {scored}. If so, write "
            "their text, as the tokenizer that made them decodes it."
        )


def _expects_ids(asked: Sequence[Example], scorer: PromptScorer) -> bool:
    guess = -math.log(scorer.config.outputs)  # the log-probability of a token drawn at random
    # In arithmetic any one token beats a long number that the model cannot work out, so there the ids must be likely.
    is_arithmetic = all(re.search(r"\d", row.clean) for row, _ in asked)
    floor = guess / 2 if is_arithmetic else -math.inf

    lead = 0.0
    id_logprobs = []
    for row, reading in asked:
        logprobs = scorer.answer_logprobs([reading, replace(reading, answer=_numbers(row.answer))])
        if logprobs:
            as_text, as_ids = logprobs
            lead += as_ids - max(as_text, floor)
            id_logprobs.append(as_ids)
    if lead <= 0:
        return False
    # One token beats several by chance too. Ids that are no likelier than a guess are not this model's.
    ids_per_answer = statistics.fmean(len(_numbers(row.answer)) for row, _ in asked)
    return statistics.fmean(id_logprobs) > ids_per_answer * guess


def _sign_of_other_ids(asked: Sequence[Example], scorer: PromptScorer) -> str | None:
    """Ids of another vocabulary mean nothing to this model, as ids or as text."""
    rows = [row for row, _ in asked]
    for name in rows[0].others or ():
        if _ID_COLUMN.search(name) and all(_answer_is_in(name, row) for row in rows):
            return f"their column is called {shown(name)}"
    chances = [_chance_of_a_number(reading, scorer) for _, reading in asked]
    known = [chance for chance in chances if chance is not None]
    if known and statistics.median(known) < _NO_NUMBER:
        return "the model expects no number after these prompts"
    return None


def _answer_is_in(column: str, row: Row) -> bool:
    return str((row.others or {}).get(column)) == row.answer


def _chance_of_a_number(reading: Reading, scorer: PromptScorer) -> float | None:
    """Some tokenizers begin a number with a lone space, so the answer's own first token counts too."""
    first = reading.answer[0]
    logprobs = scorer.predictions([replace(reading, answer=[first])])
    if logprobs is None:
        return None
    chances, tokens = logprobs[0, 0].exp().topk(min(_LIKELIEST, scorer.config.outputs))
    numeric = [token == first or scorer.codec.decode([token]).strip().isdigit() for token in tokens.tolist()]
    return float(chances[torch.tensor(numeric)].sum() / chances.sum())


def _numbers(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", text)]
