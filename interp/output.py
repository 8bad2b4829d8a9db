"""An output folder: the report, its summary and its tables."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError
from interp.files import csv_bytes, json_bytes, versions, write_files
from interp.report.page import Report


def check_folder(folder: Path) -> None:
    """Find out before the work, not after it, that the output has nowhere to go."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is not a folder")


def write_output(folder: Path, report: Report, summary: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> Path:
    """Earlier output is replaced only once all of the new is written. Returns the report's path."""
    files = {f"{name}.csv": csv_bytes(table) for name, table in tables.items()} | {
        "report.html": report.html().encode()
    }
    files |= {name: content for result in report.results for name, content in result.files.items()}
    record = {**summary, "command": report.command, "versions": versions(), "files": sorted(files)}
    stale = _earlier_tables(folder) - files.keys()
    write_files(folder, files | {"summary.json": json_bytes(record)})
    for name in stale:  # they would pass for part of this result
        (folder / name).unlink()
    return folder / "report.html"


def _earlier_tables(folder: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads((folder / "summary.json").read_bytes())["files"]) & {p.name for p in folder.glob("*.csv")}
    return set()
