"""Prompts as text, to a `Batch` for one model."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from interp.config import Config
from interp.data import Batch, padded
from interp.errors import InputError
from interp.lens import Model
from interp.lens.codec import codec_of
from interp.lens.describe import describe
from interp.promptfile import Row, read_rows
from interp.text import Codec, TokenizerCodec, with_options

_UNSEEN = re.compile(r"^ |[\x00-\x08\x0b-\x1f\xa0\u200b\u202f\ufeff]")
_LONGEST_TOKEN = 300
"""In characters. Longer text than this allows is refused without being tokenised."""


def read_prompts(path: str | os.PathLike[str], model: Model, *, bos: bool = True, literal: bool = False) -> Batch:
    """CSV, TSV or JSON Lines with `clean` and `answer`, and optionally `corrupt` and `wrong`."""
    return encode_rows(read_rows(Path(path)), model, bos=bos, literal=literal)


def encode_rows(rows: Sequence[Row], model: Model, *, bos: bool = True, literal: bool = False) -> Batch:
    codec, config = with_options(codec_of(model), bos=bos, literal=literal), describe(model)

    def encode(row: Row) -> dict[str, list[int]]:
        try:
            return _encode(row, codec, config)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error

    encode(max(rows, key=lambda row: len(row.clean)))  # so that a prompt past the context is refused at once
    encoded = [encode(row) for row in rows]
    columns = {name: padded([row[name] for row in encoded]) for name in encoded[0]}
    batch = Batch.unanswered(columns["clean"], codec, config)
    batch = replace(
        batch, warnings=_unseen_characters(rows) if isinstance(codec, TokenizerCodec) and not literal else ()
    )
    return replace(batch, answers=columns["answer"], wrong=columns.get("wrong"), corrupt=columns.get("corrupt"))


def _unseen_characters(rows: Sequence[Row]) -> tuple[str, ...]:
    """They are the user's text and are kept, but they change the tokens, and nobody sees them in a spreadsheet."""
    odd = [row for row in rows if _UNSEEN.search(row.clean) or _UNSEEN.search(row.corrupt or "")]
    return tuple(
        f"{len(odd):,} of {len(rows):,} prompts begin with a space, or hold a no-break space or an invisible "
        f"character, and are tokenised as typed. The first is {row.place}."
        for row in odd[:1]
    )


def encode_prompt(text: str, codec: Codec, config: Config) -> list[int]:
    if len(text) > config.n_ctx * _LONGEST_TOKEN or len(tokens := codec.encode(text)) > config.n_ctx:
        raise InputError(f"the prompt is longer than the model's context of {config.n_ctx} tokens")
    if not tokens:
        raise InputError("the prompt has no tokens")
    return tokens


def _encode(row: Row, codec: Codec, config: Config) -> dict[str, list[int]]:
    def join(prompt: str, answer: str) -> tuple[str, str]:
        return codec.join(prompt, answer) if isinstance(codec, TokenizerCodec) else (prompt, answer)

    clean = join(row.clean, row.answer)[0]
    tokens = {"clean": encode_prompt(clean, codec, config)}
    for name, text in (("answer", row.answer), ("wrong", row.wrong)):
        if text is None:
            continue
        tokens[name] = codec.encode_answer(clean, join(clean, text)[1][: config.n_ctx * _LONGEST_TOKEN])
        if not tokens[name]:
            raise InputError(f"`{name}` has no tokens")
        if len(tokens[name]) + (1 if config.has_encoder else len(tokens["clean"])) - 1 > config.n_ctx:
            raise InputError(f"with `{name}`, the prompt is longer than the model's context of {config.n_ctx} tokens")
    if tokens.get("wrong") == tokens["answer"]:
        raise InputError(f"`answer` and `wrong` are the same, {row.answer!r}")
    if row.corrupt is not None:
        tokens["corrupt"] = encode_prompt(join(row.corrupt, row.answer)[0], codec, config)
        if len(tokens["corrupt"]) != len(tokens["clean"]):
            shown = [
                f"{name} has {len(tokens[name])}, {[codec.label(t) for t in tokens[name]]}"
                for name in ("clean", "corrupt")
            ]
            raise InputError(f"the two prompts must have as many tokens, but {' and '.join(shown)}")
    return tokens
