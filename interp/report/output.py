"""What goes into an output folder: the report, its summary and its tables."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from interp.files import csv_bytes, json_bytes, versions
from interp.report.left_out import attempt
from interp.report.report import Report
from interp.report.section import Section
from interp.results.folders import REPORT, SUMMARY, save_output


def write_output(
    folder: Path,
    report: Report,
    summary: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    keep: Collection[Path] = (),
    files: Mapping[str, bytes] | None = None,
) -> Path:
    """As `output_files` and then `save_output`. Returns the report's path."""
    save_output(folder, output_files(report, summary, tables, files), keep)
    return folder / REPORT


def output_files(
    report: Report,
    summary: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    files: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """The content of an output folder, by name."""

    def bare_page(note: str) -> str:
        return Report(report.title, Section(report.title, note), command=report.command).html()

    contents = dict(files or {})
    contents[REPORT] = attempt("the findings and figures", report.html, bare_page).encode()
    for name, table in tables.items():
        contents[f"{name}.csv"] = csv_bytes(table)
    for result in report.results:
        contents.update(result.files)
    record = {**summary, "command": report.command, "versions": versions(), "files": sorted(contents)}
    contents[SUMMARY] = json_bytes(record)
    return contents
