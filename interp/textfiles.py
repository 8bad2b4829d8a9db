"""A user's text file, within the stated limits."""

from pathlib import Path

from interp.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark. Every line ending becomes a newline."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 (in Excel: CSV UTF-8)") from error
    if text.count("\n") > MAX_ROWS + 1:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows")
    return text
