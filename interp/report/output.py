"""An output folder: the report, its summary and its tables."""

import json
import statistics
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError
from interp.files import csv_bytes, json_bytes, versions
from interp.ledger import MOMENT, Ledger
from interp.report.page import Report, is_report

REPORT, SUMMARY = "report.html", "summary.json"


def check_folder(folder: Path, names: Iterable[str] = (), inputs: Collection[Path] = ()) -> None:
    """Find out before the work, not after it, that the output has nowhere to go.

    `names` are the files to come beside the report and the summary; `inputs` are the files that the command reads.
    """
    names = [REPORT, SUMMARY, *names]
    if read := _among(folder, names, inputs):
        raise InputError(f"{folder / read[0]} is an input, and the output would overwrite it; choose another folder")
    _ledger(folder).check(names)


def write_output(
    folder: Path,
    report: Report,
    summary: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    keep: Collection[Path] = (),
    files: Mapping[str, bytes] | None = None,
) -> Path:
    """Earlier output is replaced only once all of the new is written. Returns the report's path.

    What is left of it would pass for part of this result, and is removed, but for the files and sub-folders in `keep`.
    """
    files = {**(files or {}), REPORT: report.html().encode()}
    files |= {f"{name}.csv": csv_bytes(table) for name, table in tables.items()}
    files |= {name: content for result in report.results for name, content in result.files.items()}
    record = {**summary, "command": report.command, "versions": versions(), "files": sorted(files)}
    ledger, parts = _ledger(folder), [part for part in _compared(folder) if part not in keep]
    ledger.add(files | {SUMMARY: json_bytes(record)})
    ledger.keep_only({*files, SUMMARY, *_among(folder, ledger.files(), keep)})
    for part in parts:
        _ledger(part).keep_only(_among(part, _ledger(part).files(), keep))
        if not any(part.iterdir()):
            part.rmdir()
    return folder / REPORT


def _ledger(folder: Path) -> Ledger:
    return Ledger(folder, "output", _listed_in_summary)


def _among(folder: Path, names: Iterable[str], paths: Collection[Path]) -> list[str]:
    """The names that are one of these paths, however it is spelt."""
    present = [path for path in paths if path.is_file()]
    return [
        name for name in names if present and (folder / name).exists() and any(map((folder / name).samefile, present))
    ]


def _summary(folder: Path) -> dict[str, Any]:
    """Empty unless it is ours."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        content = (folder / SUMMARY).read_bytes()
        record = json.loads(content)
        if "headwise" in record["versions"] and isinstance(record["files"], list) and json_bytes(record) == content:
            return record
    return {}


def _compared(folder: Path) -> list[Path]:
    """The sub-folders that the same command wrote, if the folder holds a comparison."""
    record = _summary(folder)
    if "analysed" not in record or not record.get("command"):
        return []
    parts = (part for part in folder.iterdir() if not part.is_symlink())
    return [part for part in parts if _summary(part).get("command") == record["command"]]


def _listed_in_summary(folder: Path) -> list[str]:
    """The files of one output were written together, so one with another time has been changed."""
    if not (record := _summary(folder)):
        return []
    names = [name for name in map(str, [*record["files"], SUMMARY]) if (folder / name).is_file()]
    times = {name: (folder / name).stat().st_mtime for name in names}
    written = statistics.median_low(times.values())
    return [name for name in names if abs(times[name] - written) < MOMENT and _looks_ours(folder / name)]


def _looks_ours(path: Path) -> bool:
    if path.name == "scores.csv":
        return path.read_bytes().startswith(b"component,effect,low,high")
    return path.name != REPORT or is_report(path)
