"""Writing files so that a reader never sees half of one, and a spreadsheet never runs one."""

import json
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import uninterrupted


def cache_folder() -> Path:
    """Where trained runs and downloaded data are kept."""
    return Path(os.environ.get("HEADWISE_CACHE") or Path.home() / ".cache" / "headwise")


def write_files(
    folder: Path, files: Mapping[str, bytes], *, durable: bool = True, clear: Callable[[], None] = lambda: None
) -> None:
    """Write all the files beside their places, and only then move them in, in order. A failure changes nothing.

    `clear` is called between the two, to remove what they replace. From then on, Ctrl-C and SIGTERM wait.
    `durable` files survive a loss of power.
    """
    drafts = {folder / name: (folder / name).with_name(f".{Path(name).name}.{os.getpid()}.tmp") for name in files}
    try:
        for (path, draft), content in zip(drafts.items(), files.values(), strict=True):
            try:
                _write(draft, content, durable)
            except OSError as error:  # a full disk names no file, and the draft's name would mean nothing
                raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        with uninterrupted():
            clear()
            for path, draft in drafts.items():
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def _write(path: Path, content: bytes, durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would take for a formula, such as the token `=`, gets an apostrophe before it."""

    def as_text(cell: Any) -> Any:
        return "'" + cell if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    guarded = table.rename(columns=as_text)
    for column in guarded.select_dtypes(exclude=["number", "bool"]):
        guarded[column] = guarded[column].map(as_text)
    return guarded.to_csv(index=False, lineterminator="\n").encode()


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("headwise", "torch", "transformer-lens", "transformers"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found
