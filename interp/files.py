"""Writing files so that a reader never sees half of one, and a spreadsheet never runs one."""

import json
import os
import platform
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pandas as pd


def cache_folder() -> Path:
    """Where trained runs and downloaded data are kept."""
    return Path(os.environ.get("HEADWISE_CACHE") or Path.home() / ".cache" / "headwise")


def write_files(folder: Path, files: Mapping[str, bytes], *, durable: bool = True) -> None:
    """Write all the files beside their places, and only then move them in, in order. A failure changes nothing."""
    drafts = {folder / name: (folder / name).with_name(f".{Path(name).name}.{os.getpid()}.tmp") for name in files}
    try:
        for draft, content in zip(drafts.values(), files.values(), strict=True):
            draft.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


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
