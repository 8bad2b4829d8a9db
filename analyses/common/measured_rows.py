"""What a screen adds to a result: which rows are estimates, and every estimate beside any measurement of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from interp.errors import option
from interp.measure.screening import Screened
from interp.report.words import counted
from interp.results.effects import Effects


@dataclass(frozen=True, eq=False)
class MeasuredRows:
    """If nothing was estimated, it adds nothing."""

    screened: Screened
    labels: pd.DataFrame
    """`component`, and `position` where it applies, for every candidate."""

    @property
    def rows(self) -> pd.DataFrame:
        """The labels of the result's rows, with `exact` if some are estimates."""
        rows = self.labels.iloc[list(self.screened.rows)].reset_index(drop=True)
        return rows if self.screened.exact is None else rows.assign(exact=self.screened.exact.numpy())

    def chosen(self, effects: Effects) -> Effects:
        """The rows were picked on the examples that report them, which their verdicts must allow for."""
        return effects if self.screened.ranked is None else replace(effects, chosen_from=len(self.labels))

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """`estimates` has what was measured first, by size, and then the others by the size of their estimates."""
        ranked = self.screened.ranked
        if ranked is None:
            return {}
        table = self.labels.assign(estimate=ranked.estimate.numpy() + 0.0, measured=ranked.measured.numpy() + 0.0)
        table = table.sort_values(["measured", "estimate"], key=abs, ascending=False, kind="stable", ignore_index=True)
        return {"estimates": table}

    @property
    def summary(self) -> dict[str, Any]:
        ranked = self.screened.ranked
        if ranked is None:
            return {}
        both = self.tables["estimates"].dropna(subset="measured")
        varied = len(both) > 2 and both.estimate.nunique() > 1 and both.measured.nunique() > 1
        size = float(both.measured.abs().sum())
        return {
            f"{ranked.noun}s_ranked": len(self.labels),
            f"{ranked.noun}s_measured": len(both),
            "ranked_by": ranked.metric.name,
            "estimate_correlation": float(both.estimate.corr(both.measured)) if varied else None,
            "estimate_error": float((both.estimate - both.measured).abs().sum()) / size if size else None,
        }

    @property
    def warnings(self) -> list[str]:
        ranked = self.screened.ranked
        if ranked is None:
            return list(self.screened.warnings)
        measured = self.tables["estimates"].measured.dropna()
        if ranked.undecided:
            return [
                f"The screen stopped after measuring {counted(len(measured), ranked.noun)}, with {ranked.undecided:,} "
                f"left that could be among the largest. To spend more time on them, raise {option('screen', 'N')}."
            ]
        if not measured.any():
            return [f"No {ranked.noun} that was measured changes {ranked.metric.name}, so their order means nothing."]
        return []
