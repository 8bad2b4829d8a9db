"""Prompts with fields to fill: a template for all rows, or a row's own `{} is the capital of` beside a `subject`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from interp.data.roles import names_meant
from interp.errors import InputError, option, shown
from interp.models.text import Range

_FIELD = re.compile(r"(?<![{$])\{(\w*)\}(?!\})")
_IN_PROSE = re.compile(r"""(?m)(?:^|[\w,.?:] ["']?)(\{\w*\})(?=["']?(?:[ -]\w|'s|[,.?]|\s*$))""")
"""A field that stands as a word of a sentence, as it seldom does in code or in LaTeX."""

_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")

Cells = Mapping[str, object]
Fields = Mapping[str, Sequence[Range]]
"""By column, where its value stands among a prompt's characters."""


class Filled(NamedTuple):
    text: str
    fields: Fields


@dataclass(frozen=True)
class Template:
    """`{name}` is a column's value, `{}` is the subject, and `{{` and `}}` are braces."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.names:
            example = option("template", "TEXT").replace("TEXT", "'The capital of {country} is'")
            raise InputError(f"the template {shown(self.text)} names no column; write one as in {example}")

    @cached_property
    def names(self) -> list[str]:
        fields = [match[1] for match in _TEMPLATE_PART.finditer(self.text) if match[1] is not None]
        return list(dict.fromkeys(field.strip() or "subject" for field in fields))

    def filled(self, cells: Mapping[str, tuple[str, str]]) -> Filled:
        """From each name's column and text. A space that the template and the cell both have counts once."""
        text = ""
        fields: dict[str, list[Range]] = {}
        done = 0
        for match in _TEMPLATE_PART.finditer(self.text):
            text += self.text[done : match.start()]
            done = match.end()
            if match[1] is None:
                text += match[0][0]
                continue
            column, cell = cells[match[1].strip() or "subject"]
            cell = _fitted(cell, match)
            start = len(text) + len(cell) - len(cell.lstrip())
            fields.setdefault(column, []).append((start, start + len(cell.strip())))
            text += cell
        return Filled(text + self.text[done:], fields)


def _column_for(field: str, cells: Cells) -> str | None:
    """A field with no name is the subject, as in the data sets of ROME and CounterFact."""
    meant = names_meant(field or "subject", cells)
    return meant[0] if len(meant) == 1 else None


def filled(texts: Sequence[str], rows: Sequence[Cells], *, unnamed: bool) -> list[str]:
    """One column's texts with their fields filled from the other columns. With `unnamed`, `{}` is a field too.

    Braces are a field if they stand as a word of a sentence, or if every text has a field or holds that cell's text
    already. So code keeps its braces.
    """
    fields = [_fields(text, cells, unnamed) for text, cells in zip(texts, rows, strict=True)]
    used = {column for own in fields for column in own.values()}
    is_template = all(
        own or any(_text(cells.get(column)) in text for column in used)
        for text, cells, own in zip(texts, rows, fields, strict=True)
    )
    return [
        _with_cells(text, cells, own) if is_template or _IN_PROSE.search(text) else text
        for text, cells, own in zip(texts, rows, fields, strict=True)
    ]


def check_filled(role: str, texts: Sequence[str], places: Sequence[str]) -> list[str]:
    """A field that is left in every text is an error; in some, a warning."""
    found = [(match[1], place) for text, place in zip(texts, places, strict=True) if (match := _IN_PROSE.search(text))]
    if not found:
        return []
    field, place = found[0]
    remedy = (
        "To fill a field, write a column's name in it, as in {subject}, and give every row that cell; "
        f"if the braces are text, give {option('literal')}"
    )
    if len(found) == len(texts):
        raise InputError(f"{place}: `{role}` holds {shown(field)}, and no column fills it. {remedy}")
    return [
        f"In {len(found):,} of {len(texts):,} rows, `{role}` holds braces such as {shown(field)}, which are read as "
        f"text. The first is {place}. {remedy}."
    ]


def _fields(text: str, cells: Cells, unnamed: bool) -> dict[str, str]:
    """The column for each field of this text that one can fill."""
    found = {}
    names = _FIELD.findall(text)
    for name in names:
        column = _column_for(name, cells)
        if column is None or not _text(cells[column]):
            continue
        if name or (unnamed and names.count("") == 1 and not _stands_in(_text(cells[column]), text)):
            found[name] = column
    return found


def _stands_in(words: str, text: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text) is not None


def _with_cells(text: str, cells: Cells, fields: Mapping[str, str]) -> str:
    """A space that both the template and the cell have at a field's edge counts once."""

    def cell_for(match: re.Match[str]) -> str:
        if match[1] not in fields:
            return match[0]
        return _fitted(_text(cells[fields[match[1]]]), match)

    return _FIELD.sub(cell_for, text)


def _fitted(cell: str, field: re.Match[str]) -> str:
    if field.string.endswith(" ", 0, field.start()):
        cell = cell.lstrip(" ")
    if field.string.startswith(" ", field.end()):
        cell = cell.rstrip(" ")
    return cell


def _text(cell: object) -> str:
    return str(cell) if isinstance(cell, str | int) else ""
