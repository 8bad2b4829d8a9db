"""The rows of a prompt file, or of a table in memory, with prompts and answers as text."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Integral, Real
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from interp.data.answer_lists import listed_in
from interp.data.header import Header, Naming, Record, written
from interp.data.messages import begins_as_turns, holds_conversation, read_turns, split_reply, transcript
from interp.data.nested import is_list
from interp.data.roles import OPTIONAL, ROLES, USUAL
from interp.data.tables import excel_records, held_records, parquet_records
from interp.data.templates import Fields, Filled, Template, filled
from interp.data.textrecords import Number, text_records
from interp.errors import InputError, option, shown
from interp.models.chat import Conversation, Message, said
from interp.textfiles import MAX_ROWS, too_many_rows

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any]
_READERS = {".parquet": parquet_records, ".pq": parquet_records, ".xlsx": excel_records, ".xlsm": excel_records}


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    """Where it stands, for messages."""
    clean: str
    answer: str
    """Empty if it has none."""
    corrupt: str | None = None
    wrong: str | None = None
    notes: tuple[str, ...] = ()
    """Warnings about the whole table. The first row's count."""
    others: Mapping[str, object] | None = None
    """The cells of its other columns."""
    turns: Conversation | None = None
    """If the prompt is a conversation. `clean` is then its transcript, as `corrupt` is that of `corrupt_turns`."""
    corrupt_turns: Conversation | None = None
    reply: Message | None = None
    """The final assistant turn, if that is the answer."""
    other_answers: tuple[str, ...] = ()
    """They are right too."""
    fields: Fields = field(default_factory=dict)
    """If a template made `clean`, where each column's value stands in it."""
    corrupt_fields: Fields = field(default_factory=dict)
    """The same for `corrupt`, under `corrupt_NAME`."""


def read_rows(
    source: Source, naming: Naming | None = None, *, generating: bool = False, literal: bool = False
) -> list[Row]:
    """If some plain prompts have an answer then all must, unless the model is `generating` the rest."""
    naming = naming or Naming()
    name, records = _records(source, naming)
    notes: dict[str, str] = {}
    rows = list(_rows(name, records, naming.template, notes))
    if not rows:
        raise InputError(f"{name} has no prompts")
    roles = _roles_in_use(rows, naming)
    _require_cells(rows, roles, naming, generating)
    if not literal:
        rows = _with_lists_read(rows, notes)
    rows[0] = replace(rows[0], notes=(*rows[0].notes, *notes.values()))
    return _with_fields_filled(rows, roles)


def _records(source: Source, naming: Naming) -> tuple[str, Iterator[Record]]:
    """With what to call the source in messages."""
    if not isinstance(source, str | os.PathLike):
        return held_records(source, naming)
    path = Path(source)
    reader = _READERS.get(path.suffix.lower(), text_records)
    return str(path), reader(path, naming)


def _roles_in_use(rows: list[Row], naming: Naming) -> list[str]:
    """An optional column is in use if the user named it, or if some row fills it."""
    named = [role for role in OPTIONAL if naming.strict and naming.given.get(role)]
    found = [role for role in OPTIONAL if role not in named and any(map(attrgetter(role), rows))]
    return [*USUAL, *named, *found]


def _require_cells(rows: list[Row], roles: list[str], naming: Naming, generating: bool) -> None:
    cells_of = attrgetter(*roles)
    may_lack_answer = generating or not any(row.answer for row in rows)
    for row in rows:
        if all(cells_of(row)):
            continue
        for role in roles:
            is_optional = role == "answer" and "wrong" not in roles and (may_lack_answer or row.turns is not None)
            if not getattr(row, role) and not is_optional:
                theirs = f" (the column {naming.given[role]!r})" if naming.given.get(role) else ""
                can_generate = role == "answer" and "wrong" not in roles
                remedy = f"; fill it, or give {option('generate', 'N')} for the model to" if can_generate else ""
                raise InputError(f"{row.place}: `{role}`{theirs} is empty{remedy}")


def _with_lists_read(rows: list[Row], notes: dict[str, str]) -> list[Row]:
    """A CSV file holds a list as text. A few answers that look so among others are taken to be text, such as code."""
    lists = [listed_in(row.answer) if row.reply is None else None for row in rows]
    first = next((row for row, listed in zip(rows, lists, strict=True) if listed), None)
    if first is None:
        return rows
    example = f"such as {shown(first.answer[:40])} in {first.place}"
    if not all(lists):
        notes["lists"] = f"Some answers look like lists, {example}, and are scored as text, brackets and all."
        return rows
    notes["lists"] = f"The answers, {example}, are read as lists. If they are text, give {option('literal')}."
    return [_with_answers(row, listed or []) for row, listed in zip(rows, lists, strict=True)]


def _with_answers(row: Row, answers: Sequence[str]) -> Row:
    first, *others = [answer for answer in answers if answer] or [""]
    wrong = listed_in(row.wrong or "") or [row.wrong or ""]
    if not first or len(wrong) > 1:
        problem = "`wrong` is a list of several, and only one can be scored" if first else "`answer` is empty"
        raise InputError(f"{row.place}: {problem}")
    return replace(row, answer=first, other_answers=tuple(others), wrong=wrong[0] or None)


def _with_fields_filled(rows: list[Row], roles: Iterable[str]) -> list[Row]:
    """The subject is the clean prompt's, so `{}` is filled there alone. Conversations are no templates."""
    if any(row.turns for row in rows):
        return rows
    others = [row.others or {} for row in rows]
    for role in roles:
        if rows[0].fields and role in ("clean", "corrupt"):  # braces in a template's values are text
            continue
        texts = [getattr(row, role) for row in rows]
        if any("{" in text for text in texts):
            changes: list[dict[str, Any]] = [{role: text} for text in filled(texts, others, unnamed=role == "clean")]
            rows = [replace(row, **change) for row, change in zip(rows, changes, strict=True)]
    return rows


def _rows(name: str, records: Iterable[Record], template: Template | None, notes: dict[str, str]) -> Iterator[Row]:
    for number, (where, header, cells) in enumerate(records, 1):
        if number > MAX_ROWS:
            raise too_many_rows(name, MAX_ROWS)
        place = f"{name}, row {number} ({where})"
        row = _row(place, header, cells, notes)
        yield _from_template(row, template, header, cells, notes) if template and header.fields else row


def _row(place: str, header: Header, cells: Sequence[Any], notes: dict[str, str]) -> Row:
    texts = ["" if at is None else cells[at] for at in header.places]
    others = {column: _plain(cells[at]) for column, at in header.others} if header.others else None
    is_conversation = header.conversations or (not header.fields and holds_conversation(texts[0]))
    other_answers: Sequence[str] = ()
    for index, (cell, at) in enumerate(zip(texts, header.places, strict=True)):
        holds_turns = is_conversation and (index == 0 or holds_conversation(cell))
        if type(cell) is str or holds_turns or at is None:
            continue
        if ROLES[index] == "answer":
            texts[index], *other_answers = _answers(cell, place, header.names[at], notes)
        else:
            texts[index] = _one_text(cell, place, ROLES[index], header.names[at], notes)
    if is_conversation:
        row = conversation_row(place, *texts)
        return replace(row, notes=header.notes, others=others, other_answers=tuple(other_answers))
    clean, answer, corrupt, wrong = texts
    return Row(
        place, clean, answer, corrupt or None, wrong or None, header.notes, others, other_answers=tuple(other_answers)
    )


def _from_template(row: Row, template: Template, header: Header, cells: Sequence[Any], notes: dict[str, str]) -> Row:
    def text_at(at: int) -> str:
        column = header.names[at]
        text = _one_text(cells[at], row.place, column, column, notes)
        if not text.strip():
            raise InputError(f"{row.place}: `{column}`, which the template needs, is empty")
        return text

    own = {each.name: (each.column, text_at(each.place)) for each in header.fields}
    clean = template.filled(own)
    changed = {
        each.name: (f"corrupt_{each.column}", text_at(each.corrupt_place))
        for each in header.fields
        if each.corrupt_place is not None
    }
    corrupt = template.filled(own | changed) if changed else Filled("", {})
    return replace(
        row, clean=clean.text, fields=clean.fields, corrupt=corrupt.text or None, corrupt_fields=corrupt.fields
    )


def conversation_row(place: str, messages: Any, answer: Any = "", corrupt: Any = "", wrong: Any = "") -> Row:
    """The other cells are text, or conversations too."""
    try:
        turns, reply = split_reply(_turns(messages))
        if holds_conversation(answer):
            answer = _reply_to(turns, answer, "answer")
        if holds_conversation(wrong):
            wrong = _reply_to(turns, wrong, "wrong")
        if reply is not None and answer.strip() not in ("", reply["content"].strip()):
            raise InputError(
                f"the conversation ends with the assistant's {shown(reply['content'][:40])}, but `answer` is "
                f"{shown(answer[:40])}; remove that turn, or to score it give {written({'answer': None})}"
            )
        twin = _twin(turns, corrupt)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    if reply is not None:
        answer = reply["content"] or str(reply["tool_calls"])
    corrupt = transcript(twin) if twin else None
    return Row(place, transcript(turns), answer, corrupt, wrong or None, turns=turns, corrupt_turns=twin, reply=reply)


def _turns(cell: Any) -> Conversation:
    return tuple(_plain(turn) for turn in read_turns(cell))


def _reply_to(turns: Conversation, cell: Any, role: str) -> str:
    """As preference data sets save one: an assistant's turn alone, or after the same turns again."""
    *before, reply = _turns(cell)
    if reply["role"] != "assistant" or tuple(before) not in ((), turns):
        raise InputError(f"`{role}` must be text, or an assistant's turn, alone or after the turns of the prompt")
    return str(reply["content"])


def _twin(turns: Conversation, cell: Any) -> Conversation | None:
    """Plain text stands for the user's last turn. A twin is scored on the clean answer, so its own is left out."""
    if isinstance(cell, str) and not begins_as_turns(cell):
        last = max(at for at, turn in enumerate(turns) if turn["role"] == "user")
        return (*turns[:last], said("user", cell), *turns[last + 1 :]) if cell else None
    try:
        return split_reply(_turns(cell))[0]
    except InputError as error:
        raise InputError(f"in `corrupt`, {error}") from error


def _answers(cell: Any, place: str, column: str, notes: dict[str, str]) -> list[str]:
    """A list of texts holds answers that are all right. One of numbers could also be an answer's token ids."""
    if not is_list(cell) or len(cell) < 2 or any(is_list(item) or isinstance(item, Mapping) for item in cell):
        return [_one_text(cell, place, "answer", column, notes)]
    if any(isinstance(item, Number | Real) for item in cell):
        raise InputError(
            f"{place}: `answer` is a list of numbers, which could be several answers or the token ids of one. Store "
            "answers as text; for token ids, use Batch.from_tokens"
        )
    texts = [_text(item, place, "answer", notes) for item in cell]
    return [text for text in texts if text] or [""]


def _one_text(cell: Any, place: str, role: str, column: str, notes: dict[str, str]) -> str:
    """A list of one is its item."""
    if is_list(cell) and len(cell) <= 1:
        return _one_text(cell[0], place, role, f"{column}.0", notes) if len(cell) else ""
    if is_list(cell):
        raise InputError(
            f"{place}: `{role}` must be text, but is a list of {len(cell)}; name one item, such as {column}.0 for the "
            "first"
        )
    if isinstance(cell, Mapping):
        choices = ", ".join(f"{column}.{key}" for key in list(cell)[:20]) or "none"
        raise InputError(f"{place}: `{role}` must be text, but is an object; name one of its fields: {choices}")
    return _text(cell, place, role, notes)


def _text(cell: object, place: str, role: str, notes: dict[str, str]) -> str:
    """A whole number has one usual spelling. A date or a truth value has many, so it is refused."""
    if isinstance(cell, str | Decimal):
        return str(cell)
    value = _plain(cell)
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{place}: `{role}` must be text, not {repr(cell)[:60]}; store that column as text")
    if isinstance(value, Integral):
        return str(value)
    text = str(cell).removesuffix(".0")
    notes.setdefault(
        role,
        f"`{role}` holds floating-point numbers, whose spelling is not stored: in {place} it is read as {text!r}. "
        "If they were written otherwise, store them as text.",
    )
    return text


def _plain(cell: Any) -> Any:
    """As a value that JSON could hold, so that every result can be saved."""
    if isinstance(cell, Number):
        return _number(cell)
    if isinstance(cell, str | int):
        return cell
    if isinstance(cell, Mapping):
        return {str(key): _plain(value) for key, value in cell.items()}
    if is_list(cell):
        return [_plain(value) for value in cell]
    if pd.isna(cell) is True:
        return None
    if hasattr(cell, "tolist"):
        return _plain(cell.tolist())
    return cell if isinstance(cell, float) else str(cell)


def _number(cell: Number) -> int | float | str:
    """A long whole number is an identifier, which a float would round."""
    if not cell.removeprefix("-").isdecimal():
        return float(cell)
    return int(cell) if len(cell) < 19 else str(cell)
