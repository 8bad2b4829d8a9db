"""A prompt file's rows, as text. Every cell stays as it was typed."""

import csv
import difflib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from operator import attrgetter
from pathlib import Path

from interp.errors import InputError
from interp.textfiles import MAX_ROWS, read_text

REQUIRED, OPTIONAL = ("clean", "answer"), ("corrupt", "wrong")
_SYNONYMS = {
    "wrong": r"incorrect|distract|foil|(?<![a-z])(false|bad|negative|rejected)(?![a-z])",
    "corrupt": r"counterfact|perturb|contrast|(?<![a-z])(patch|patched|noised|noisy|dirty|cf)(?![a-z])",
}
_SEPARATORS = ",;\t|"
_TITLE_LINES = 50


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    """Where it stands, for messages."""
    clean: str
    answer: str
    corrupt: str | None = None
    wrong: str | None = None
    ignored: tuple[tuple[str, str], ...] = ()
    """Each column that is not read although its name suggests an optional one, with that one's name."""
    others: Mapping[str, object] | None = None
    """The cells of its other columns."""


def read_rows(path: Path) -> list[Row]:
    text = read_text(path)
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*)```\s*", text, re.DOTALL):  # copied from a Markdown page
        text = fenced[1] + fenced[2]
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    name, records = str(path), _json_records(path, text) if is_json else _table_records(path, text)
    rows = [
        Row(
            f"{name}, row {number} ({where})",
            record.get("clean", ""),
            record.get("answer", ""),
            record.get("corrupt") or None,
            record.get("wrong") or None,
            _ignored(tuple(record)),
            {key: cell for key, cell in record.items() if key and key not in REQUIRED + OPTIONAL} or None,
        )
        for number, (where, record) in enumerate(records, 1)
    ]
    if not rows:
        raise InputError(f"{path} has no prompts")
    used = [*REQUIRED, *(column for column in OPTIONAL if any(map(attrgetter(column), rows)))]
    cells_of = attrgetter(*used)
    if odd := next((row for row in rows if not all(cells_of(row))), None):
        raise InputError(f"{odd.place}: `{next(column for column in used if not getattr(odd, column))}` is empty")
    return rows


@lru_cache(maxsize=64)
def _ignored(names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    absent = [column for column in OPTIONAL if column not in names]
    return tuple((name, column) for column in absent for name in names if re.search(_SYNONYMS[column], name))


def _lines(text: str) -> Iterator[str]:
    """One at a time, since a copy of a file near the limit is a great deal of memory."""
    return map(re.Match.group, re.finditer(r".*\n|.+", text))


def _names(path: Path, header: list[str]) -> list[str]:
    """The header in lower case, checked."""
    names = [cell.strip().lower() for cell in header]
    for name in REQUIRED + OPTIONAL:
        others = [other for other in names if other not in REQUIRED + OPTIONAL]
        if names.count(name) > 1:
            raise InputError(f"{path} has two `{name}` columns")
        if name in names:
            continue
        if name in REQUIRED:
            raise InputError(
                f"{path} has no `{name}` column; it has {', '.join(map(repr, header[:8]))[:200]}, "
                "and needs clean and answer, with corrupt and wrong optional"
            )
        if alike := difflib.get_close_matches(name, others, 1, 0.75) or [other for other in others if name in other]:
            raise InputError(f"{path} has a column {alike[0]!r} but none named `{name}`; rename it, or remove it")
    return names


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line, and the separator, that name the most columns. Whatever stands above is a title."""

    def known(candidate: tuple[int, str]) -> tuple[int, bool]:
        cells = {cell.strip(' "').lower() for cell in lines[candidate[0]].split(candidate[1])}
        return len(cells & {*REQUIRED, *OPTIONAL}), bool(lines[candidate[0]].strip())

    return max(((line, separator) for line in range(len(lines)) for separator in _SEPARATORS), key=known)


def _table_records(path: Path, text: str) -> Iterator[tuple[str, dict[str, str]]]:
    lines = [line[: csv.field_size_limit()].removesuffix("\n") for line in islice(_lines(text), _TITLE_LINES)]
    start, separator = _find_header(lines)
    # A space after each separator of the header shows that such spaces are layout, not text.
    spaced = all(cell.startswith(" ") for cell in lines[start].split(separator)[1:] if cell)
    reader = csv.reader(islice(_lines(text), start, None), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        names = _names(path, next(reader))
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
            yield f"line {start + reader.line_num}", dict(zip(names, cells, strict=False))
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
    return cell.strip().lower() == name


def _json_values(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """The lines of JSON Lines, or the items of one list."""
    whole, rows = re.match(r"\s*\[", text), count(1)

    def counted(record: dict[str, object]) -> dict[str, object]:
        """Stops a long list before all of it is in memory. An object inside a row is no row."""
        if all(any(_is_named(key, name) for key in record) for name in REQUIRED) and next(rows) > MAX_ROWS:
            raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows")
        return record

    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_hook=counted if whole else None)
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


def _json_records(path: Path, text: str) -> Iterator[tuple[str, dict[str, str]]]:
    checked: dict[tuple[str, ...], list[str]] = {}
    for where, record in _json_values(path, text):
        if not isinstance(record, dict):
            raise InputError(f"{path}, {where}: expected a JSON object with clean and answer")
        if (keys := tuple(record)) not in checked:
            checked[keys] = _names(Path(f"{path}, {where},"), list(keys))
        cells = dict(zip(checked[keys], record.values(), strict=True))
        if odd := [name for name in REQUIRED + OPTIONAL if not isinstance(cells.get(name), str | None)]:
            raise InputError(f"{path}, {where}: `{odd[0]}` must be text, not {json.dumps(cells[odd[0]])[:60]}")
        yield where, cells
