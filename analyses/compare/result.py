"""What `compare` returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from interp.ledger import as_path
from interp.report.output import write_output
from interp.report.report import Report
from interp.report.scores import Scores
from interp.report.section import Section

FILES = ("comparison.csv", "overview.csv", "differences.csv")
"""The tables that a comparison may have."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Section):
    """Results side by side. In a notebook it draws itself, and it can go in a `Report`.

    Attributes:
        finding: What leads in each result, and which differences the examples show.
        differences: `Scores` by name: each later result less the first, for those that can be paired with it.
        tables: `comparison` has every effect, `overview` a row for each result, and `differences` the paired ones.
            Of circuits, `comparison` says which has each edge.
        figures: As for `Scores`.
    """

    differences: Mapping[str, Scores] = field(default_factory=dict, kw_only=True)

    def to_frame(self) -> pd.DataFrame:
        """Every result's effects and intervals, with its name in the column `result`."""
        return self.tables["comparison"].copy()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """A name that ends in `.html` gets the page alone. Any other is a folder, with the tables too."""
        path = as_path("path", path)
        report = Report(self.title, self)
        if path.suffix.lower() in (".html", ".htm"):
            return report.save(path)
        return write_output(path, report, self.summary, self.tables)
