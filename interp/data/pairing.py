"""A table of prompts, with the corrupt ones from a second table."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from interp.data.header import Naming, written
from interp.data.promptfile import Row, Source, read_rows
from interp.errors import InputError, shown

_IDENTIFIER = re.compile(r"(?i:(.*[_ .])?(id|uid|idx))|.*[a-z]I[Dd]")


def read_paired_rows(
    source: Source, corrupt: Source | None, naming: Naming, *, generating: bool = False, literal: bool = False
) -> list[Row]:
    """Row by row. A column in which the `corrupt` table differs is added as `corrupt_NAME`."""
    if corrupt is None:
        return read_rows(source, naming, generating=generating, literal=literal)
    without_corrupt = replace(naming, given={**naming.given, "corrupt": None})
    rows = read_rows(source, without_corrupt, generating=generating, literal=literal)
    twins = _twins(corrupt, naming, literal)
    name = str(corrupt) if isinstance(corrupt, str | os.PathLike) else "the table of corrupt prompts"
    if len(twins) != len(rows):
        raise InputError(f"there are {len(rows):,} prompts but {len(twins):,} in {name}; give one for each, in order")
    _check_order(rows, twins, name)
    if all(row.clean == twin.clean for row, twin in zip(rows, twins, strict=True)):
        raise InputError(
            f"{name} has the same prompts as the clean table; if its corrupt ones are in another column, name it with "
            f"{written({**naming.given, 'corrupt': 'COLUMN'})}"
        )
    differing = [column for column in twins[0].others or {} if _cells(rows, column) != _cells(twins, column)]
    takes_wrong = "wrong" not in naming.given and all(map(_has_other_answer, rows, twins))
    return [_paired(row, twin, differing, takes_wrong) for row, twin in zip(rows, twins, strict=True)]


def _twins(corrupt: Source, naming: Naming, literal: bool) -> list[Row]:
    """Their prompts are in the column that was given for `corrupt`, or in one named as the clean prompts' is."""
    given = {**naming.given, "corrupt": None, "wrong": None}
    given["clean"] = naming.given.get("corrupt") or naming.given.get("clean") or "corrupt"
    if naming.template and not naming.given.get("clean"):
        del given["clean"]
    try:
        return read_rows(corrupt, replace(naming, given=given, strict=False), generating=True, literal=literal)
    except InputError as error:
        cause, _, advice = str(error).partition(" Say which hold")
        if not advice:
            raise
        remedy = written({**naming.given, "corrupt": "COLUMN"})
        raise InputError(f"{cause} Name the column of its prompts, as in {remedy}") from error


def _cells(rows: Sequence[Row], column: str) -> list[str]:
    """One table may have a whole number as 12, and the other as 12.0."""
    return [str((row.others or {}).get(column, "")).strip().removesuffix(".0") for row in rows]


def _check_order(rows: Sequence[Row], twins: Sequence[Row], name: str) -> None:
    for column in filter(_IDENTIFIER.fullmatch, rows[0].others or {}):
        own = _cells(rows, column)
        theirs = _cells(twins, column)
        if own != theirs and sorted(own) == sorted(theirs) and 2 * len(set(own)) > len(own):
            at = next(at for at in range(len(own)) if own[at] != theirs[at])
            raise InputError(
                f"{name} has its rows in another order: {column} is {shown(theirs[at])} in {twins[at].place}, but "
                f"{shown(own[at])} in {rows[at].place}. Sort both tables by {column}"
            )


def _has_other_answer(row: Row, twin: Row) -> bool:
    """Whether the twin's answer can serve as the wrong one."""
    right = {answer.strip() for answer in (row.answer, *row.other_answers)}
    are_answered = bool(row.answer and twin.answer)
    return are_answered and row.wrong is None and not twin.other_answers and twin.answer.strip() not in right


def _paired(row: Row, twin: Row, differing: Sequence[str], takes_wrong: bool) -> Row:
    if (row.turns is None) != (twin.turns is None):
        raise InputError(f"of {row.place} and {twin.place}, only one is a conversation")
    theirs = {f"corrupt_{column}": (twin.others or {}).get(column) for column in differing}
    return replace(
        row,
        corrupt=twin.clean,
        corrupt_turns=twin.turns,
        corrupt_fields={f"corrupt_{column}": places for column, places in twin.fields.items()},
        wrong=twin.answer if takes_wrong else row.wrong,
        others={**(row.others or {}), **theirs},
    )
