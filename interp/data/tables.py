"""The records of tables whose cells have types: Parquet, xlsx, DataFrames, lists of dicts and data sets."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from interp.data.header import TITLE_LINES, Naming, Record
from interp.data.messages import is_conversation
from interp.data.nested import field_of, nested_fields
from interp.data.records import named_records, rows_in
from interp.data.roles import column_key
from interp.errors import InputError, shown
from interp.textfiles import MAX_BYTES, MAX_ROWS, check_file, too_large, too_many_rows


def parquet_records(path: Path, naming: Naming) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with _reading(path, "a Parquet file"):
        with ParquetFile(path) as file:
            _check_parquet_size(path, file)
        frame = pd.read_parquet(path)
    return _frame_records(str(path), frame, naming)


def _check_parquet_size(path: Path, file: Any) -> None:
    about = file.metadata
    if about.num_rows > MAX_ROWS:
        raise too_many_rows(path, MAX_ROWS)
    if sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)) > MAX_BYTES:
        raise too_large(path, " once unpacked")
    size = 0
    for part in file.iter_batches(256):  # a text that many rows share is stored, and counted above, once
        size += part.nbytes
        if size > MAX_BYTES:
            raise too_large(path, " once unpacked")


def excel_records(path: Path, naming: Naming) -> Iterator[Record]:
    """Of the first sheet that has the columns. Whatever stands above them is a title."""
    with _reading(path, "an Excel workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which have no bearing on the cells
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                raise too_large(path, " once unpacked")
        with pd.ExcelFile(path, engine="openpyxl") as book:
            visible_first = sorted(book.book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            heights = {sheet.title: sheet.max_row or 0 for sheet in visible_first}
            top, other_sheets = _find_header(path, book, heights, naming)
            header = naming.header(str(path), top.cells)
            if heights[top.sheet] - top.number > MAX_ROWS:
                raise too_many_rows(path, MAX_ROWS)
            rows = _cells(book, top.sheet, top.number + MAX_ROWS + 1)[top.number :]
    if other_sheets:
        note = (
            f"Only the sheet {top.sheet!r} of {path.name} is read, though {', '.join(map(repr, other_sheets))} "
            "would fit too. For another, save it alone, or read it with pandas.read_excel."
        )
        header = replace(header, notes=(*header.notes, note))
    for number, cells in enumerate(rows, top.number + 1):
        repeats_header = cells[: len(top.cells)] == top.cells
        if not repeats_header and any(str(cell).strip() for cell in cells):
            yield f"row {number} of the sheet", header, cells


class _SheetRow(NamedTuple):
    sheet: str
    number: int
    """From 1, as Excel shows it."""
    cells: list[Any]


def _find_header(path: Path, book: pd.ExcelFile, sheets: Iterable[str], naming: Naming) -> tuple[_SheetRow, list[str]]:
    """The row that is most like a header, and the later sheets that have the columns too."""
    rows = [
        _SheetRow(sheet, number, cells)
        for sheet in sheets
        for number, cells in enumerate(_cells(book, sheet, TITLE_LINES), 1)
        if any(cells)
    ]
    if not rows:
        raise InputError(f"{path} is empty")
    fitting = list(dict.fromkeys(row.sheet for row in rows if naming.has_required(row.cells)))
    if fitting:
        rows = [row for row in rows if row.sheet == fitting[0]]
    return max(rows, key=lambda row: naming.likeness(row.cells)), fitting[1:]


def _cells(book: pd.ExcelFile, sheet: str, rows: int) -> list[list[Any]]:
    """`007` and `NA` stay text, and an empty cell is empty text."""
    return book.parse(sheet, header=None, dtype=object, na_filter=False, nrows=rows).to_numpy().tolist()


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    check_file(path)
    try:
        yield
    except (InputError, MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:  # a damaged file can raise nearly anything, from a zip, XML or Thrift reader
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} cannot be read as {kind} ({cause}); save it again, or as CSV UTF-8") from error


def held_records(table: Any, naming: Naming) -> tuple[str, Iterator[Record]]:
    """What to call a table that is in memory, and its records."""
    if isinstance(table, Mapping):
        _check_one_split(table)
        if not _has_columns(table, naming) and (rows := rows_in("the dict", table, naming)) is not None:
            return "the dict", named_records("the dict", rows, naming, "a dict")
        table = _as_frame(table)
    if _is_one_conversation(table, naming):
        table = [table]
    if isinstance(table, bytes) or not (isinstance(table, Iterable) or hasattr(table, "to_pandas")):
        raise InputError(
            "read_prompts takes a file's path, a DataFrame, a list of dicts or a Hugging Face dataset, and then the "
            f"model, but the first is {shown(table)}"
        )
    is_dataset = hasattr(table, "features")
    name = "the dataset" if is_dataset else "the list"
    if isinstance(table, pd.DataFrame):
        name = "the DataFrame"
    if isinstance(table, Sized) and len(table) > MAX_ROWS:
        raise too_many_rows(name, MAX_ROWS)
    if isinstance(table, pd.DataFrame):
        return name, _frame_records(name, table, naming)
    if isinstance(table, Sized) and hasattr(table, "to_pandas"):
        records = _frame_records(name, table.to_pandas(), naming)
    else:
        records = named_records(name, ((f"index {at}", row) for at, row in enumerate(table)), naming, "a dict")
    if is_dataset:
        records = _with_class_names(records, table.features or {})
    return name, records


def _is_one_conversation(table: Any, naming: Naming) -> bool:
    """Rows may have a column `role` or `content` too."""
    return is_conversation(table) and not naming.given and not naming.spellings("clean") & {*map(column_key, table[0])}


def _has_columns(table: Mapping[Any, Any], naming: Naming) -> bool:
    """Whether the dict's own keys are the columns."""
    return naming.records is None and naming.has_prompts(list(table))


def _check_one_split(columns: Mapping[Any, Any]) -> None:
    if any(hasattr(split, "features") for split in columns.values()):
        raise InputError(f"this dataset has splits; choose one, as in dataset[{next(iter(columns))!r}]")


def _as_frame(columns: Mapping[Any, Any]) -> pd.DataFrame:
    try:
        return pd.DataFrame(dict(columns))
    except ValueError as error:
        raise InputError(
            "a dict must hold a list for each column, all of one length; write a single row as [{...}]"
        ) from error


def _with_class_names(records: Iterator[Record], features: Mapping[str, Any]) -> Iterator[Record]:
    """A `ClassLabel` is stored as a number, which would be scored as digits or taken for a token's index."""
    classes = {at: dict(enumerate(kind.names)) for at, kind in enumerate(features.values()) if hasattr(kind, "int2str")}
    for where, header, cells in records:
        yield where, header, [classes[at].get(cell) if at in classes else cell for at, cell in enumerate(cells)]


def _frame_records(name: str, frame: pd.DataFrame, naming: Naming) -> Iterator[Record]:
    """An index that has a name is a column too."""
    labels = frame.index
    levels = [level for level in labels.names if level is not None and level not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    first = dict(zip(frame.columns, frame.iloc[0], strict=True)) if len(frame) else {}
    nested = nested_fields(first, naming.asked)
    header = naming.header(name, [*frame.columns, *nested])
    for label, cells in zip(labels, frame.itertuples(index=False, name=None), strict=True):
        if nested:
            record = dict(zip(frame.columns, cells, strict=True))
            cells += tuple(field_of(record, steps) for steps in nested.values())
        yield f"index {str(label)[:40]}", header, cells
