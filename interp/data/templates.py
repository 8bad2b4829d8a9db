"""Prompts that are still templates, as in `{} is the capital of` beside a column `subject`."""

import re
from collections.abc import Mapping, Sequence

from interp.errors import InputError, option, shown

_FIELD = re.compile(r"(?<![{$])\{(\w*)\}(?!\})")
_IN_PROSE = re.compile(r"""(?m)(?:^|[\w,.?:] ["']?)(\{\w*\})(?=["']?(?:[ -]\w|'s|[,.?]|\s*$))""")
"""A field that stands as a word of a sentence, as it seldom does in code or in LaTeX."""

Cells = Mapping[str, object]


def _column_for(field: str, cells: Cells) -> str | None:
    """A field with no name is the subject, as in the data sets of ROME and CounterFact."""
    wanted = field.lower() or "subject"
    return next((name for name in cells if name.lower() == wanted), None)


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
        cell = _text(cells[fields[match[1]]])
        if text.endswith(" ", 0, match.start()):
            cell = cell.lstrip(" ")
        if text.startswith(" ", match.end()):
            cell = cell.rstrip(" ")
        return cell

    return _FIELD.sub(cell_for, text)


def _text(cell: object) -> str:
    return str(cell) if isinstance(cell, str | int) else ""
