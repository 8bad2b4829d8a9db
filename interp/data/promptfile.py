"""The rows of a prompt file, or of a table in memory, with prompts and answers as text."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Integral, Real
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from interp.data.header import Naming, Record
from interp.data.roles import OPTIONAL, REQUIRED, ROLES
from interp.data.tables import excel_records, held_records, parquet_records
from interp.data.templates import filled
from interp.data.textrecords import Number, text_records
from interp.errors import InputError
from interp.textfiles import MAX_ROWS, too_many_rows

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any]
_READERS = {".parquet": parquet_records, ".pq": parquet_records, ".xlsx": excel_records, ".xlsm": excel_records}


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    """Where it stands, for messages."""
    clean: str
    answer: str
    corrupt: str | None = None
    wrong: str | None = None
    notes: tuple[str, ...] = ()
    """Warnings about the whole table. The first row's count."""
    others: Mapping[str, object] | None = None
    """The cells of its other columns."""


def read_rows(source: Source, naming: Naming | None = None) -> list[Row]:
    naming = naming or Naming()
    name, records = _records(source, naming)
    notes: dict[str, str] = {}
    rows = list(_rows(name, records, notes))
    if not rows:
        raise InputError(f"{name} has no prompts")
    roles = _roles_in_use(rows, naming)
    _require_cells(rows, roles, naming)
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
    return [*REQUIRED, *named, *found]


def _require_cells(rows: list[Row], roles: list[str], naming: Naming) -> None:
    cells_of = attrgetter(*roles)
    for row in rows:
        if not all(cells_of(row)):
            role = next(role for role in roles if not getattr(row, role))
            theirs = f" (the column {naming.given[role]!r})" if naming.given.get(role) else ""
            raise InputError(f"{row.place}: `{role}`{theirs} is empty")


def _with_fields_filled(rows: list[Row], roles: Iterable[str]) -> list[Row]:
    """The subject is the clean prompt's, so `{}` is filled there alone."""
    others = [row.others or {} for row in rows]
    for role in roles:
        texts = [getattr(row, role) for row in rows]
        if any("{" in text for text in texts):
            changes: list[dict[str, Any]] = [{role: text} for text in filled(texts, others, unnamed=role == "clean")]
            rows = [replace(row, **change) for row, change in zip(rows, changes, strict=True)]
    return rows


def _rows(name: str, records: Iterable[Record], notes: dict[str, str]) -> Iterator[Row]:
    for number, (where, header, cells) in enumerate(records, 1):
        if number > MAX_ROWS:
            raise too_many_rows(name, MAX_ROWS)
        place = f"{name}, row {number} ({where})"
        texts = ["" if at is None else cells[at] for at in header.places]
        for index, cell in enumerate(texts):
            if type(cell) is not str:
                texts[index] = _text(cell, place, ROLES[index], notes)
        others = {column: _plain(cells[at]) for column, at in header.others} if header.others else None
        clean, answer, corrupt, wrong = texts
        yield Row(place, clean, answer, corrupt or None, wrong or None, header.notes, others)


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
    if isinstance(cell, list | tuple):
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
