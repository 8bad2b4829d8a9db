"""A user's text file, within the stated limits."""

import gzip
import zlib
from pathlib import Path

from interp.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
_NOT_TEXT = {
    (".xlsb", ".xls"): "an Excel workbook of another kind than xlsx; in Excel, save it as xlsx or CSV UTF-8",
    (".ods", ".numbers"): "a spreadsheet; export it as CSV in UTF-8",
    (".arrow", ".feather"): "an Arrow file; export it as CSV or JSON Lines",
    (".zip", ".tar", ".7z", ".bz2", ".xz", ".zst"): "an archive; unpack it first",
    (".pkl", ".pickle", ".pt", ".npy", ".npz"): "a file of Python objects; export it as CSV or JSON Lines",
}


def too_large(path: Path, when: str = "") -> InputError:
    return InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MB{when}")


def too_many_rows(source: object, limit: int) -> InputError:
    return InputError(f"{source} has more than the limit of {limit:,} rows")


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MAX_BYTES:
        raise too_large(path)


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and gzipped if named `.gz`. Every line ending becomes a newline."""
    check_file(path)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from error
    except UnicodeDecodeError as error:
        kinds = (kind for suffixes, kind in _NOT_TEXT.items() if path.suffix.lower() in suffixes)
        what = next(kinds, "not UTF-8 text; save it as UTF-8 (in Excel: CSV UTF-8)")
        raise InputError(f"{path} is {what}") from error
    if len(text) > MAX_BYTES:
        raise too_large(path)
    if text.count("\n") > MAX_ROWS + 1:
        raise too_many_rows(path, MAX_ROWS)
    return text
