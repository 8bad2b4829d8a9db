"""Estimates from a gradient beside the measurements that check them, for screened sweeps and ranked neurons alike."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from interp.errors import option
from interp.measure.screening import Screened
from interp.report.words import number

_TRUSTED = 0.8
"""Estimates that correlate less than this with the measurements get a warning."""


def agreement(table: pd.DataFrame) -> dict[str, float | None]:
    """Between the columns `estimate` and `measured`, for a summary."""
    both = table.dropna(subset="measured")
    varied = len(both) > 2 and both.estimate.nunique() > 1 and both.measured.nunique() > 1
    size = float(both.measured.abs().sum())
    return {
        "estimate_correlation": float(both.estimate.corr(both.measured)) if varied else None,
        "estimate_error": float((both.estimate - both.measured).abs().sum()) / size if size else None,
    }


def ranking_warnings(table: pd.DataFrame, thing: str) -> list[str]:
    """If the measurements show that the estimates ranked badly. The table is in their order; `thing` is "a neuron"."""
    measured, (correlation, error) = table.dropna(subset="measured"), agreement(table).values()
    quarter = len(measured) // 4
    rank = measured.measured.abs().rank(ascending=False, method="max").to_numpy()
    if len(measured) == len(table):
        return []
    if correlation is not None and correlation < _TRUSTED:
        sign = f"correlation {number(correlation, 2)}"
    elif quarter and rank[-quarter:].min() <= quarter:
        place = len(rank) - quarter + int(rank[-quarter:].argmin())
        sign = f"{measured.component.iloc[place]} is number {rank[place]:.0f}, but was estimated as number {place + 1}"
    elif correlation is None and (error or 0) > 0.5:
        sign = "they are off by more than half"
    else:
        return []
    return [
        f"The estimates agree poorly with the measurements ({sign}), so {thing} that was not measured may matter more "
        f"than these. Measure more of them, with {option('screen', 'N')}."
    ]


@dataclass(frozen=True, eq=False)
class Screening:
    """What a screened sweep adds to a result. All is empty if every edit was measured."""

    summary: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, rows: pd.DataFrame, screened: Screened, start: Tensor, scale: float) -> "Screening":
        """An effect is the metric's change from `start`, times `scale`. This marks in `rows` which are `exact`."""
        if screened.estimated is None:
            return cls(warnings=list(screened.warnings))
        table, top = rows.copy(), list(screened.measured)
        rows["exact"] = exact = rows.index.isin(top)
        table["estimate"] = (screened.estimated - start).mean(1).numpy() * scale + 0.0
        table["measured"] = np.where(exact, (screened.edited[0] - start).mean(1).numpy() * scale + 0.0, np.nan)
        rest = table[~exact].sort_values("estimate", key=abs, ascending=False, kind="stable")
        table = pd.concat([table.loc[top], rest], ignore_index=True)
        marked = (
            f"Only the {len(top)} effects with the largest estimates are exact. The other {len(rest)} are estimated "
            "from the gradient: they have no interval, and `exact` is False in the table."
        )
        return cls(agreement(table), {"estimates": table}, [marked, *ranking_warnings(table, "an edit")])
