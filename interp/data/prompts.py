"""Prompts as text, to a `Batch` for one model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any, Literal

import pandas as pd
import torch

from interp.data.batch import Batch
from interp.data.columns import Columns, Described
from interp.data.ids import padded, rows_named
from interp.data.prompt_warnings import prompt_warnings
from interp.data.promptfile import Row
from interp.data.reading import Reading, read_conversation, read_example
from interp.data.roles import OTHER_ANSWERS
from interp.data.shots import Shots
from interp.data.system_prompts import as_conversation, system_prompts
from interp.errors import UNDER_COMMAND, InputError, option, shown
from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.text import Codec, TokenizerCodec, with_options
from interp.models.tokens import at_least_one_wide, trimmed

Unequal = Literal["error", "drop", "keep"]
"""What becomes of a pair whose clean and corrupt prompts differ in length."""

_LONGEST_TOKEN = 300
"""In characters. Longer text than this allows is refused without being tokenised."""
_LISTED = 50


def encode_rows(
    rows: Sequence[Row],
    model: AnyModel,
    *,
    bos: bool = True,
    literal: bool = False,
    chat: bool = False,
    system: str | None = None,
    chat_options: Mapping[str, Any] | None = None,
    unequal: Unequal | None = None,
    shots: int = 0,
    seed: int = 0,
    limit: int | None = None,
    trusted: bool = False,
) -> Batch:
    """The first `limit` rows that are kept. `trusted` rows are our own, so there is no doubt about what they mean."""
    model = open_model(model)
    warnings = list(rows[0].notes)
    chat = chat or system is not None or bool(chat_options) or any(row.turns for row in rows)
    systems: Sequence[str | None] = [None] * len(rows)
    if chat:
        systems, notes = system_prompts(rows, system, literal or trusted)
        warnings += notes
        system = systems[0] if len(set(systems)) == 1 else None
    codec = with_options(model.codec, bos=bos, literal=literal, chat=chat, system=system, chat_options=chat_options)
    config = model.config

    pool = Shots.of(rows, shots, seed, codec, config) if shots else None

    def encode(at: int) -> tuple[Row, Reading]:
        row = as_conversation(rows[at], systems[at]) if chat else rows[at]
        asked, reading = _with_shots(row, pool, codec, config)
        return replace(rows[at], clean=asked.clean, corrupt=asked.corrupt) if pool else rows[at], reading

    longest = max(range(len(rows[:limit])), key=lambda at: len(rows[at].clean))
    encode(longest)  # so that a prompt past the context is refused at once
    drop_unequal = unequal == "drop"
    examples = []
    uneven = []
    even = 0
    for at in range(len(rows)):
        row, reading = encode(at)
        examples.append((row, reading))
        differs = reading.corrupt is not None and len(reading.corrupt) != len(reading.clean)
        uneven.append(differs and unequal != "keep")
        if (even := even + (not (drop_unequal and uneven[-1]))) == limit:
            break
    numbers = None
    asked = [row for row, _ in examples]
    readings = [reading for _, reading in examples]
    if any(uneven):
        if not drop_unequal or all(uneven):
            raise _unequal(rows, readings, uneven, codec)
        warnings.append(_left_out(rows, uneven))
        numbers = (~torch.tensor(uneven)).nonzero()[:, 0] + 1
    kept = [not odd for odd in uneven]
    own_rows = list(compress(rows, kept)) if pool or rows[0].fields else None
    rows = list(compress(asked, kept))
    readings = list(compress(readings, kept))
    columns = {
        name: padded([getattr(reading, name) for reading in readings])
        for name in ("clean", "answer", "wrong", "corrupt")
        if getattr(readings[0], name) is not None
    }
    batch = Batch.unanswered(columns["clean"], codec, config)
    if isinstance(codec, TokenizerCodec) and not trusted:
        warnings += prompt_warnings(list(zip(rows, readings, strict=True)), codec, model)
    wrong = columns.get("wrong")
    corrupt = columns.get("corrupt")
    table = pd.DataFrame([{"clean": row.clean, "answer": row.answer, **(row.others or {})} for row in rows])
    if not any(row.answer for row in rows):
        table = table.drop(columns="answer")
    if any(row.other_answers for row in rows):
        table[OTHER_ANSWERS] = [list(row.other_answers) for row in rows]
    rendered = [reading.rendered for reading in readings if reading.rendered] or None
    described = Described(
        columns["clean"], codec, table, numbers=numbers, rendered=rendered, own_rows=own_rows, _shots=pool
    )
    batch = replace(batch, warnings=tuple(warnings), extras=Columns.of(described), keeps_unequal=unequal == "keep")
    others = zip_longest(*(reading.other_answers for reading in readings), fillvalue=[])
    batch = replace(batch, other_answers=tuple(padded(list(answers)) for answers in others))
    return replace(batch, answers=at_least_one_wide(columns["answer"]), wrong=wrong, corrupt=corrupt)


def without_shots_from(batch: Batch, held_out: Batch) -> Batch:
    """With its shots drawn again, so that no row of `held_out` is among them."""
    described = batch.described
    pool = described.shots
    rows = described.own_rows
    if pool is None or rows is None or not torch.equal(batch.inputs, trimmed(described.inputs)):
        return batch
    barred = {*own_prompts(held_out)}
    rendered = described.alone().source.rendered
    if rendered is not None:
        systems = [each.turns[0]["content"] if each.turns[0]["role"] == "system" else None for each in rendered]
        rows = list(map(as_conversation, rows, systems))
    examples = [_with_shots(row, pool, batch.codec, pool.config, barred) for row in rows]
    readings = [reading for _, reading in examples]
    inputs = padded([reading.clean for reading in readings])
    table = batch.columns.assign(clean=[row.clean for row, _ in examples])
    extras = described.alone(inputs=inputs, given=table, rendered=rendered and [each.rendered for each in readings])
    corrupt = None if batch.corrupt is None else padded([reading.corrupt or [] for reading in readings])
    if batch.source is None:
        return replace(batch, prompts=inputs, corrupt=corrupt, extras=extras)
    return replace(batch, source=inputs, corrupt=corrupt, extras=extras)


def own_prompts(batch: Batch) -> list[str]:
    """As text, without any shots."""
    rows = batch.described.own_rows
    return batch.to_frame().clean.tolist() if rows is None else [row.clean for row in rows]


def _with_shots(
    row: Row, pool: Shots | None, codec: Codec, config: Config, held_out: Collection[str] = ()
) -> tuple[Row, Reading]:
    try:
        asked = pool.before(row, held_out) if pool else row
        return asked, _with_every_answer(asked, codec, config)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error


def _with_every_answer(row: Row, codec: Codec, config: Config) -> Reading:
    """An answer that only continues another is left out, since the shorter one's probability includes it."""
    reading = _encode(row, codec, config)
    if reading.wrong == reading.answer:
        raise InputError(f"`answer` and `wrong` are the same, {shown(codec.decode(reading.answer))}, once tokenised")
    if not row.other_answers:
        return reading
    # Read as a wrong answer is, each follows the same ids of the prompt.
    others = [_encode(replace(row, wrong=text, corrupt=None), codec, config).wrong or [] for text in row.other_answers]
    if reading.wrong in others:
        raise InputError(f"`wrong`, {shown(row.wrong)}, is one of the right answers")
    answers = list(dict.fromkeys(map(tuple, [reading.answer, *others])))
    starts = set(answers)
    first, *rest = (list(own) for own in answers if not any(own[:end] in starts for end in range(1, len(own))))
    return replace(reading, answer=first, other_answers=rest)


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
    if isinstance(codec, TokenizerCodec) and codec.chat:
        reading = read_conversation(codec, row)
    else:
        reading = read_example(codec, row.clean, row.answer, row.wrong, row.corrupt)
    given = len(_checked(reading.clean, config))
    for name, tokens in (("answer", reading.answer), ("wrong", reading.wrong)):
        if tokens == [] and getattr(row, name):
            raise InputError(f"`{name}` has no tokens")
        _check_length(
            len(tokens or ()) + (0 if config.has_encoder else given - 1), config, f"with `{name}`, the prompt"
        )
    return reading


def _left_out(rows: Sequence[Row], uneven: list[bool]) -> str:
    named = rows_named(torch.tensor(uneven), listed=_LISTED)
    return (
        f"Left out {named}, where the clean and corrupt prompts differ in length. "
        f"The first is {rows[uneven.index(True)].place}."
    )


def _unequal(rows: Sequence[Row], readings: Sequence[Reading], uneven: list[bool], codec: Codec) -> InputError:
    row = rows[uneven.index(True)]
    reading = readings[uneven.index(True)]
    both = " and ".join(
        f"{name} has {len(tokens)}, {[codec.label(token) for token in tokens]}"
        for name, tokens in (("clean", reading.clean), ("corrupt", reading.corrupt or []))
    )
    others = f". They differ in {rows_named(torch.tensor(uneven))}" if sum(uneven) > 1 else ""
    drop = option("drop_unequal") if UNDER_COMMAND.get() else option("unequal", "drop")
    keep = option("keep_unequal") if UNDER_COMMAND.get() else option("unequal", "keep")
    remedy = "reword them" if all(uneven) else f"reword such rows, give {drop} to leave them out"
    return InputError(
        f"{row.place}: the clean and corrupt prompts must have the same number of tokens, but {both}{others}; "
        f"{remedy}, or leave out `corrupt` if nothing is patched. To patch or steer only at last or at named "
        f"positions, give {keep}"
    )
