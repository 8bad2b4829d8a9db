"""The records of CSV, TSV and JSON text. Every cell stays as it was typed."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from typing import Any

from interp.data.header import TITLE_LINES, Naming, Record
from interp.data.messages import begins_as_turns
from interp.data.records import Placed, named_records, rows_in
from interp.errors import InputError
from interp.textfiles import MAX_ROWS, read_text, too_many_rows

_SEPARATORS = ",;\t|"


class Number(str):
    """A JSON number as it was typed: an answer of 3.10 is not one of 3.1."""

    __slots__ = ()


def text_records(path: Path, naming: Naming) -> Iterator[Record]:
    text = read_text(path)
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*)```\s*", text, re.DOTALL):  # copied from a Markdown page
        text = fenced[1] + fenced[2]
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return named_records(str(path), _json_values(path, text, naming), naming, "a JSON object")
    return _table_records(path, text, naming)


def _lines(text: str) -> Iterator[str]:
    """One at a time, since a copy of a file near the limit is a great deal of memory."""
    return map(re.Match.group, re.finditer(r".*\n|.+", text))


def _find_header(lines: list[str], naming: Naming) -> tuple[int, str]:
    """The first line, and the separator, that name the most columns. Whatever stands above is a title."""

    def merit(candidate: tuple[int, str]) -> tuple[object, ...]:
        number, separator = candidate
        line = lines[number]
        has_text = bool(line.strip())
        return naming.likeness(line.split(separator)), has_text, -number, line.count(separator)

    return max(product(range(len(lines)), _SEPARATORS), key=merit)


def _table_records(path: Path, text: str, naming: Naming) -> Iterator[Record]:
    lines = [line[: csv.field_size_limit()].removesuffix("\n") for line in islice(_lines(text), TITLE_LINES)]
    start, separator = _find_header(lines, naming)
    # A space after each separator of the header shows that such spaces are layout, not text.
    spaced = all(cell.startswith(" ") for cell in lines[start].split(separator)[1:] if cell)
    reader = csv.reader(islice(_lines(text), start, None), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        names = [cell.strip() for cell in next(reader)]
        header = naming.header(str(path), names)
        width = max(index for index, name in enumerate(names) if name) + 1
        for cells in reader:
            repeats_header = len(cells) == len(names) and all(map(_is_named, cells, names))
            if repeats_header or not "".join(cells).strip():
                continue
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{path}, line {start + reader.line_num}: there are {len(cells)} cells but {width} columns; "
                    f"put double quotes around text that holds {separator!r}"
                )
            yield f"line {start + reader.line_num}", header, cells + [""] * (width - len(cells))
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {start + reader.line_num}: a cell is longer than the limit of "
                f"{csv.field_size_limit():,} characters; close its quotes, or for such a prompt use JSON Lines"
            ) from error
        raise InputError(
            f"{path}, line {start + reader.line_num}: {error}; a cell with quotes in it must be quoted as a whole, "
            "its own quotes doubled"
        ) from error


def _is_named(cell: str, name: str) -> bool:
    return cell.strip().lower() == name.lower()


def _json_values(path: Path, text: str, naming: Naming) -> Iterable[Placed]:
    """The lines of JSON Lines, the items of one list, or the rows that one object holds."""
    says_lines = path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    list_start = re.match(r"\s*\[\s*", text)
    if list_start and not (says_lines and begins_as_turns(text)):
        keys = _first_items_keys(path, text, list_start.end(), naming)
        items = _decoded(path, _counting_decoder(path, lambda own: bool(keys) and keys <= {*own}), text, first_line=1)
        return ((f"item {number}", item) for number, item in enumerate(items, 1))
    if not list_start and _is_one_value(text, says_lines):
        whole = _decoded(path, _counting_decoder(path, naming.has_prompts), text, first_line=1)
        rows = rows_in(str(path), whole, naming) if isinstance(whole, dict) else None
        return [("line 1", whole)] if rows is None else rows
    return _json_lines(path, text)


def _is_one_value(text: str, says_lines: bool) -> bool:
    """In JSON Lines, the first line is a whole object, and others follow."""
    first, *second = islice((line.strip() for line in _lines(text) if not line.isspace()), 2)
    return not second or first == "{" or first.endswith("[") or not (says_lines or second[0].startswith("{"))


def _json_lines(path: Path, text: str) -> Iterator[Placed]:
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number)
    for number, line in enumerate(_lines(text), 1):
        if not line.isspace():
            yield f"line {number}", _decoded(path, decoder, line, first_line=number)


def _decoded(path: Path, decoder: json.JSONDecoder, text: str, first_line: int) -> Any:
    try:
        return decoder.decode(text.removesuffix("\n"))
    except (json.JSONDecodeError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {line}: {getattr(error, 'msg', error)}; expected one JSON object on each line, one list of "
            "them, or one object that holds such a list"
        ) from error


def _first_items_keys(path: Path, text: str, start: int, naming: Naming) -> set[str]:
    """They mark a row. If they lack the user's columns, that is said before a long list is read."""
    with suppress(json.JSONDecodeError, RecursionError):
        first, _ = json.JSONDecoder(parse_int=str).raw_decode(text, start)
        if isinstance(first, dict):
            next(named_records(str(path), [("item 1", first)], naming, "a JSON object"))
            return set(first)
    return set()


def _counting_decoder(path: Path, marks_row: Callable[[tuple[str, ...]], bool]) -> json.JSONDecoder:
    """It stops a long list before all of it is in memory. An object is a row if its keys mark it as one."""
    is_row = cache(marks_row)
    row_numbers = count(1)

    def counted(record: dict[str, object]) -> dict[str, object]:
        if is_row(tuple(record)) and next(row_numbers) > MAX_ROWS:
            raise too_many_rows(path, MAX_ROWS)
        return record

    return json.JSONDecoder(parse_int=Number, parse_float=Number, object_hook=counted)
