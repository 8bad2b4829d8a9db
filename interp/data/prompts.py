"""Prompts as text, to a `Batch` for one model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch

from interp.data.batch import Batch
from interp.data.columns import Columns, Described
from interp.data.doubts import doubts
from interp.data.ids import padded, rows_named
from interp.data.promptfile import Row, read_rows
from interp.data.reading import Reading, read_example
from interp.errors import InputError, shown
from interp.flags import Flag
from interp.models.codec import codec_of
from interp.models.config import Config
from interp.models.describe import describe
from interp.models.lens import Model
from interp.models.text import Codec, TokenizerCodec, with_options

_LONGEST_TOKEN = 300
"""In characters. Longer text than this allows is refused without being tokenised."""


def read_prompts(
    path: str | os.PathLike[str],
    model: Model,
    *,
    bos: Annotated[bool, Flag("put no BOS token before prompts")] = True,
    literal: Annotated[bool, Flag("add, drop or move no space between a prompt and its answer")] = False,
) -> Batch:
    """CSV, TSV or JSON Lines with `clean` and `answer`, and optionally `corrupt` and `wrong`."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"read_prompts takes a file's path and then the model, but the path is {shown(path)}")
    return encode_rows(read_rows(Path(path)), model, bos=bos, literal=literal)


def encode_rows(
    rows: Sequence[Row], model: Model, *, bos: bool = True, literal: bool = False, trusted: bool = False
) -> Batch:
    """`trusted` rows are our own, so there is no doubt about what they mean."""
    codec, config = with_options(codec_of(model), bos=bos, literal=literal), describe(model)

    def encode(row: Row) -> Reading:
        try:
            return _encode(row, codec, config)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error

    encode(max(rows, key=lambda row: len(row.clean)))  # so that a prompt past the context is refused at once
    readings = [encode(row) for row in rows]
    _check_pairs(rows, readings, codec)
    columns = {
        name: padded([getattr(reading, name) for reading in readings])
        for name in ("clean", "answer", "wrong", "corrupt")
        if getattr(readings[0], name) is not None
    }
    batch = Batch.unanswered(columns["clean"], codec, config)
    warnings = [
        f"The column {name!r} is not read. If it holds the {column} {'answers' if column == 'wrong' else 'prompts'}, "
        f"name it `{column}`."
        for name, column in rows[0].ignored
    ]
    if isinstance(codec, TokenizerCodec) and not trusted:
        warnings += doubts(list(zip(rows, readings, strict=True)), codec, model)
    wrong, corrupt = columns.get("wrong"), columns.get("corrupt")
    table = pd.DataFrame([{"clean": row.clean, "answer": row.answer, **(row.others or {})} for row in rows])
    batch = replace(batch, warnings=tuple(warnings), extras=Columns.of(Described(columns["clean"], codec, table)))
    return replace(batch, answers=columns["answer"], wrong=wrong, corrupt=corrupt)


def encode_prompt(text: str, codec: Codec, config: Config) -> list[int]:
    _check_length(len(text) // _LONGEST_TOKEN, config)
    return _checked(codec.encode(text), config)


def _check_length(tokens: int, config: Config, what: str = "the prompt") -> None:
    if tokens > config.n_ctx:
        raise InputError(f"{what} is longer than the model's context of {config.n_ctx} tokens")


def _checked(prompt: list[int], config: Config) -> list[int]:
    _check_length(len(prompt), config)
    if not prompt:
        raise InputError("the prompt has no tokens")
    return prompt


def _encode(row: Row, codec: Codec, config: Config) -> Reading:
    _check_length(max(len(row.clean), len(row.corrupt or "")) // _LONGEST_TOKEN, config)
    for name, text in (("answer", row.answer), ("wrong", row.wrong or "")):
        _check_length(len(text) // _LONGEST_TOKEN, config, f"with `{name}`, the prompt")
    reading = read_example(codec, row.clean, row.answer, row.wrong, row.corrupt)
    given = len(_checked(reading.clean, config))
    for name, tokens in (("answer", reading.answer), ("wrong", reading.wrong)):
        if tokens == []:
            raise InputError(f"`{name}` has no tokens")
        _check_length(
            len(tokens or ()) + (0 if config.has_encoder else given - 1), config, f"with `{name}`, the prompt"
        )
    if reading.wrong == reading.answer:
        raise InputError(f"`answer` and `wrong` are the same, {shown(codec.decode(reading.answer))}, once tokenised")
    return reading


def _check_pairs(rows: Sequence[Row], readings: Sequence[Reading], codec: Codec) -> None:
    uneven = [reading.corrupt is not None and len(reading.corrupt) != len(reading.clean) for reading in readings]
    if not any(uneven):
        return
    row, reading = rows[uneven.index(True)], readings[uneven.index(True)]
    both = " and ".join(
        f"{name} has {len(tokens)}, {[codec.label(token) for token in tokens]}"
        for name, tokens in (("clean", reading.clean), ("corrupt", reading.corrupt or []))
    )
    others = f". They differ in {rows_named(torch.tensor(uneven))}" if sum(uneven) > 1 else ""
    raise InputError(
        f"{row.place}: the clean and corrupt prompts must have the same number of tokens, but {both}{others}; "
        "reword or remove such rows, or leave out `corrupt` if nothing is patched"
    )
