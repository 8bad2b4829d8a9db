"""What every analysis returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from interp.errors import InputError, whole_number
from interp.ledger import as_path
from interp.report.output import write_output
from interp.report.page import Report
from interp.report.views import Section


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Section):
    """An effect for each component, with its interval, the settings that made it, and its figures."""

    _table: pd.DataFrame = field(default_factory=pd.DataFrame)
    _ranked: Sequence[str] | None = None
    """The components from most to least important, where that is not by the size of the effect."""

    @property
    def baseline(self) -> float | None:
        """The metric with nothing edited, on the clean prompts."""
        return self.summary.get("baseline")

    def to_frame(self) -> pd.DataFrame:
        """`component`, `effect`, `low`, `high`, `position` where it applies, and what else the analysis measured."""
        return self._table.copy()

    def top(self, count: int = 5) -> list[str]:
        """The components with the largest effects of either sign, as names that any analysis accepts."""
        return list(self._ranked or dict.fromkeys(by_size(self._table).component))[: whole_number("count", count, 0)]

    def __getitem__(self, component: str) -> float:
        """One component's effect."""
        rows = self._table[self._table.component.str.lower() == str(component).lower()]
        if len(rows) != 1:
            raise InputError(f"these scores have {len(rows)} rows for {component!r}; see to_frame()")
        return float(rows.effect.iloc[0])

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what the command would: `report.html`, `scores.csv`, `summary.json` and the other tables."""
        tables = {"scores": main_table(self), **self.tables}
        return write_output(as_path("folder", folder), Report(self.title, self), self.summary, tables)

    def __repr__(self) -> str:
        table = self._table if self._ranked else by_size(self._table)
        return f"{super().__repr__()}\n{table.head(10).to_string(index=False)}"


def by_size(table: pd.DataFrame, column: str = "effect") -> pd.DataFrame:
    return table.sort_values(column, key=abs, ascending=False, kind="stable")


def main_table(scores: Scores) -> pd.DataFrame:
    """The columns of `scores.csv`."""
    table = scores.to_frame()
    return table[[name for name in ("component", "effect", "low", "high", "position") if name in table]]
