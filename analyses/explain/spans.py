"""The pieces of a prompt that are hidden one at a time: its tokens, its sentences, or its turns."""

import re
from collections.abc import Iterator
from typing import Literal

import pandas as pd

from analyses.explain.question import Question
from interp.errors import InputError, option

Unit = Literal["token", "sentence", "turn"]

_MOST_TOKENS = 256
"""Hiding each token takes time that grows with the square of the length, so longer prompts go by sentence."""
_BREAK = re.compile(r"""[.!?\u2026]+["'\u201d\u2019)\]*]*(?=\s)|[\u3002\uff01\uff1f]+[\u201d\u300d]*|\n""")
_UNFINISHED = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Gen|Capt|Fig|vs|e\.g|i\.e)|(?:^|[\s.])[A-Z](?=\.)(?<![a-z] [A-Z])|^\s*\d+)\.$"
)
"""A title, an initial, or the number of an item in a list."""


def usual_unit(question: Question) -> Unit:
    is_long = len(question.inputs) > _MOST_TOKENS and question.has_text
    return "sentence" if question.is_chat or is_long else "token"


def spans(question: Question, unit: Unit) -> pd.DataFrame:
    """`component`, `text`, and the tokens from `position` up to `stop`. In a conversation, the turn's `role` too."""
    if unit == "token":
        rows = [(label, place, place + 1) for place, label in enumerate(question.inputs)]
        table = pd.DataFrame(rows, columns=["text", "position", "stop"])
        return table.assign(component=[f"token {place}" for place in table.position])
    if not question.has_text:
        raise InputError(f"this model has no tokenizer, so its prompts have no {unit}s; use {option('by', 'token')}")
    if unit == "turn" and not question.is_chat:
        raise InputError(f"a plain prompt has no turns; give a conversation, or use {option('by', 'sentence')}")
    layout = question.batch.layout(0)
    pieces = [
        (turn.role, turn.characters[0] + start, turn.characters[0] + stop)
        for turn in layout.turns
        for start, stop in (sentences(turn.text) if unit == "sentence" else [(0, len(turn.text))])
    ]
    covered = layout.covering([piece[1:] for piece in pieces])
    found = []
    taken = 0  # a token that lies across two pieces belongs to the first
    for (role, start, stop), tokens in zip(pieces, covered, strict=True):
        if tokens is not None and tokens[1] > taken:
            found.append((layout.text[start:stop], max(tokens[0], taken), tokens[1], role))
            taken = tokens[1]
    if not found:
        raise InputError(f"the prompt's {unit}s cannot be matched with its tokens; use {option('by', 'token')}")
    table = pd.DataFrame(found, columns=["text", "position", "stop", "role"])
    table["component"] = [f"{unit} {number}" for number in range(1, len(table) + 1)]
    return table if question.is_chat else table.drop(columns="role")


def sentences(text: str) -> Iterator[tuple[int, int]]:
    """Where each starts and stops, without the white space around it. A line's end ends one too."""
    start = 0
    for stop in [*(found.end() for found in _BREAK.finditer(text)), len(text)]:
        piece = text[start:stop]
        goes_on = _UNFINISHED.search(piece) or text[stop:].lstrip(" ")[:1].islower()
        if goes_on and stop < len(text) and not piece.endswith("\n"):
            continue
        if piece.strip():
            yield start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip())
        start = stop
