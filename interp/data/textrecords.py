"""The records of CSV, TSV and JSON text. Every cell stays as it was typed."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

from interp.data.header import REQUIRED, TITLE_LINES, Naming, Record, named_records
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

    def known(candidate: tuple[int, str]) -> tuple[object, ...]:
        line, separator = lines[candidate[0]], candidate[1]
        return naming.likeness(line.split(separator)), bool(line.strip()), -candidate[0], line.count(separator)

    return max(((line, separator) for line in range(len(lines)) for separator in _SEPARATORS), key=known)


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


def _json_values(path: Path, text: str, naming: Naming) -> Iterator[tuple[str, object]]:
    """The lines of JSON Lines, or the items of one list."""
    whole, rows = re.match(r"\s*\[\s*", text), count(1)
    required = [naming.spellings(role) for role in REQUIRED]
    is_row: dict[tuple[str, ...], bool] = {}

    def counted(record: dict[str, object]) -> dict[str, object]:
        """Stops a long list before all of it is in memory. An object inside a row is no row."""
        if (keys := tuple(record)) not in is_row:
            is_row[keys] = all(names & {key.strip().lower() for key in keys} for names in required)
        if is_row[keys] and next(rows) > MAX_ROWS:
            raise too_many_rows(path, MAX_ROWS)
        return record

    if whole:  # with the wrong columns no row would be counted, so look at the first before reading on
        with suppress(json.JSONDecodeError, RecursionError):
            if isinstance(first := json.JSONDecoder(parse_int=str).raw_decode(text, whole.end())[0], dict):
                naming.header(f"{path}, item 1,", list(first))
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, object_hook=counted if whole else None)
    for before, content in enumerate([text] if whole else _lines(text)):
        try:
            values = [] if content.isspace() else [decoder.decode(content.removesuffix("\n"))]
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {before + getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}; "
                "expected one JSON object on each line, or one list of them"
            ) from error
        for number, value in enumerate(values[0] if whole else values, 1):
            yield f"item {number}" if whole else f"line {before + 1}", value
