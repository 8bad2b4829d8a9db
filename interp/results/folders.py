"""Output folders. Each holds one whole result, and nothing of the user's in it is lost."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from interp.errors import InputError
from interp.files import json_bytes
from interp.ledger import LOCK, Ledger, one_writer

REPORT = "report.html"
SUMMARY = "summary.json"
_COMPARING = ".comparing.json"
"""Stands in for the summary of a comparison that is under way, or was cut off, to say which sub-folders are its own."""


def check_folder(folder: Path, names: Iterable[str] = (), inputs: Collection[Path] = ()) -> None:
    """Find out before the work, not after it, that the output has nowhere to go.

    `names` are the files to come beside the report and the summary; `inputs` are the files that the command reads.
    """
    names = [REPORT, SUMMARY, *names]
    read = _among(folder, names, inputs)
    if read:
        raise InputError(f"{folder / read[0]} is an input, and the output would overwrite it; choose another folder")
    try:
        _ledger(folder).check(names)
    except InputError:
        if not (folder / LOCK).exists():
            raise
        with one_writer(folder):  # another command may have been in the middle of its save
            _ledger(folder).check(names)


def save_output(folder: Path, files: Mapping[str, bytes], keep: Collection[Path] = ()) -> None:
    """Earlier output is replaced only once all of the new is written.

    What is left of it would pass for part of this result, and is removed, but for the files and sub-folders in `keep`.
    """
    if not (folder / LOCK).exists():  # so that a refusal leaves no trace
        check_folder(folder, files)
    with one_writer(folder):
        _replace(folder, files, keep)


class ComparisonFolder(ExitStack):
    """Writes a sub-folder for each analysis as it ends, and then the page that compares them.

    With the first, the folder's earlier output goes, and other commands have to wait until this is closed.
    """

    def __init__(self, folder: Path, command: str, inputs: Collection[Path]) -> None:
        super().__init__()
        self._folder = folder
        self._command = command
        self._inputs = inputs
        self._parts: list[Path] = []

    def add(self, part: Path, files: Mapping[str, bytes]) -> None:
        if not self._parts:
            self.enter_context(one_writer(self._folder))
            _replace(self._folder, {_COMPARING: json_bytes({"command": self._command})}, self._inputs)
        self._parts.append(part)
        save_output(part, files, self._inputs)

    def finish(self, files: Mapping[str, bytes]) -> None:
        _replace(self._folder, files, [*self._inputs, *self._parts])


def require_intact(folder: Path, name: str) -> None:
    """Refuse a file of an output folder that is not as we wrote it."""
    _ledger(folder).require_intact(name, (folder / name).read_bytes())


def read_tables(folder: Path) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """The result's own part of the summary, and the tables that it lists, by name."""
    record = json.loads((folder / SUMMARY).read_bytes())
    tables = {}
    for file in record["files"]:
        if Path(file).name == file and file.endswith(".csv"):
            tables[file.removesuffix(".csv")] = pd.read_csv(folder / file, float_precision="round_trip")
    summary = {key: value for key, value in record.items() if key not in ("command", "versions", "files")}
    return summary, tables


def _replace(folder: Path, files: Mapping[str, bytes], keep: Collection[Path]) -> None:
    ledger = _ledger(folder)
    parts = [part for part in _compared(folder) if part not in keep]

    def remove_parts() -> None:
        for part in parts:
            _ledger(part).keep_only(_among(part, _ledger(part).files(), keep))
            if all(path.name == LOCK for path in part.iterdir()):
                (part / LOCK).unlink(missing_ok=True)
                part.rmdir()

    ledger.replace(files, _among(folder, ledger.files(), keep), remove_parts)


def _ledger(folder: Path) -> Ledger:
    return Ledger(folder, "output", SUMMARY)


def _among(folder: Path, names: Iterable[str], paths: Collection[Path]) -> list[str]:
    """The names that are one of these paths, however it is spelt."""
    files = [path for path in paths if path.is_file()]
    present = [name for name in names if (folder / name).exists()]
    return [name for name in present if any((folder / name).samefile(file) for file in files)]


def _summary(folder: Path) -> dict[str, Any]:
    """Empty unless it is as we wrote it."""
    if not _ledger(folder).is_whole():
        return {}
    return dict(json.loads((folder / SUMMARY).read_bytes()))


def _compared(folder: Path) -> list[Path]:
    """The sub-folders that the same command wrote, if the folder holds a comparison."""
    record = _summary(folder)
    command = record.get("command") if "analysed" in record else None
    with suppress(OSError, ValueError, KeyError, TypeError):
        command = json.loads((folder / _COMPARING).read_bytes())["command"]
    if not command:
        return []
    parts = (part for part in folder.iterdir() if part.is_dir() and not part.is_symlink())
    return [part for part in parts if _summary(part).get("command") == command]
