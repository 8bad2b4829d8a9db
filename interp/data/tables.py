"""The records of tables whose cells have types: Parquet, xlsx, DataFrames, lists of dicts and data sets."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from interp.data.header import TITLE_LINES, Naming, Record, named_records
from interp.errors import InputError, shown
from interp.textfiles import MAX_BYTES, MAX_ROWS, check_file, too_large, too_many_rows


def parquet_records(path: Path, naming: Naming) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    with _reading(path, "a Parquet file"):
        with ParquetFile(path) as file:
            if (about := file.metadata).num_rows > MAX_ROWS:
                raise too_many_rows(path, MAX_ROWS)
            size = 0
            if sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)) > MAX_BYTES:
                raise too_large(path, " once unpacked")
            for part in file.iter_batches(256):  # a text that many rows share is stored, and counted above, once
                if (size := size + part.nbytes) > MAX_BYTES:
                    raise too_large(path, " once unpacked")
        frame = pd.read_parquet(path)
    return _frame_records(str(path), frame, naming)


def excel_records(path: Path, naming: Naming) -> Iterator[Record]:
    """Of the first sheet that has the columns. Whatever stands above them is a title."""
    with _reading(path, "an Excel workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which have no bearing on the cells
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                raise too_large(path, " once unpacked")
        with pd.ExcelFile(path, engine="openpyxl") as book:
            sheets = sorted(book.book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            heights = {sheet.title: sheet.max_row or 0 for sheet in sheets}
            tops = {name: _cells(book, name, TITLE_LINES) for name in heights}
            lines = [(name, number) for name, top in tops.items() for number, line in enumerate(top) if any(line)]
            if not lines:
                raise InputError(f"{path} is empty")
            fitting = list(dict.fromkeys(name for name, number in lines if naming.has_required(tops[name][number])))
            lines = [line for line in lines if not fitting or line[0] == fitting[0]]
            sheet, start = max(lines, key=lambda line: naming.likeness(tops[line[0]][line[1]]))
            header = naming.header(str(path), names := tops[sheet][start])
            if heights[sheet] - start - 1 > MAX_ROWS:
                raise too_many_rows(path, MAX_ROWS)
            rows = _cells(book, sheet, start + MAX_ROWS + 2)[start + 1 :]
    if len(fitting) > 1:
        note = (
            f"Only the sheet {sheet!r} of {path.name} is read, though {', '.join(map(repr, fitting[1:]))} "
            "would fit too. For another, save it alone, or read it with pandas.read_excel."
        )
        header = replace(header, notes=(*header.notes, note))
    for number, cells in enumerate(rows, start + 2):
        if cells[: len(names)] != names and any(str(cell).strip() for cell in cells):
            yield f"row {number} of the sheet", header, cells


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
        table = _as_frame(table)
    if isinstance(table, bytes) or not (isinstance(table, Iterable) or hasattr(table, "to_pandas")):
        raise InputError(
            "read_prompts takes a file's path, a DataFrame, a list of dicts or a Hugging Face dataset, and then the "
            f"model, but the first is {shown(table)}"
        )
    is_dataset = hasattr(table, "features")
    name = "the DataFrame" if isinstance(table, pd.DataFrame) else "the dataset" if is_dataset else "the list"
    if isinstance(table, Sized) and len(table) > MAX_ROWS:
        raise too_many_rows(name, MAX_ROWS)
    if isinstance(table, pd.DataFrame):
        return name, _frame_records(name, table, naming)
    if isinstance(table, Sized) and hasattr(table, "to_pandas"):
        records = _frame_records(name, table.to_pandas(), naming)
    else:
        records = named_records(name, ((f"index {at}", row) for at, row in enumerate(table)), naming, "a dict")
    return name, records if not is_dataset else _with_class_names(records, table.features or {})


def _as_frame(columns: Mapping[Any, Any]) -> pd.DataFrame:
    if any(hasattr(split, "features") for split in columns.values()):
        raise InputError(f"this dataset has splits; choose one, as in dataset[{next(iter(columns))!r}]")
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
    if levels := [level for level in labels.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    header = naming.header(name, list(frame.columns))
    for label, cells in zip(labels, frame.itertuples(index=False, name=None), strict=True):
        yield f"index {str(label)[:40]}", header, cells
