"""How joint pruning is shown."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from interp.report import figures
from interp.report.presenter import Presenter
from interp.report.scores import Scores
from interp.report.views import Figure, Table, View
from interp.report.words import counted, number

_CAPTION = (
    "Each row removes its {}s along with all above it. The order was chosen on the validation examples; "
    "the other columns are from examples that had no part in the choice."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PruningView(Presenter):
    bounded: bool
    """Whether the metric lies between 0 and 1."""
    noun: str = "head"
    """What is pruned."""

    def finding(self, scores: Scores) -> str:
        summary = scores.summary
        return _finding(scores.to_frame(), summary["baseline"], summary["metric"], len(summary["removable"]), self.noun)

    def views(self, scores: Scores) -> list[View]:
        table, summary = scores.to_frame(), scores.summary
        curve = _curve(table, summary["baseline"], summary["metric"], self.bounded, self.noun)
        return [curve, Table("Order of removal", table, _CAPTION.format(self.noun))]

    def profiled(self, scores: Scores) -> None:
        """A row's effect is not that of its own heads."""


def _curve(table: pd.DataFrame, baseline: float, metric: str, bounded: bool, noun: str) -> Figure:
    def curve(name: str, values: pd.Series, **bounds: np.ndarray) -> pd.DataFrame:
        columns = {f"{noun}s removed": np.r_[0, table.removed], metric: np.r_[baseline, values]}
        return pd.DataFrame(columns | bounds).assign(curve=name)

    low, high = (np.r_[baseline, baseline - bound] for bound in (table.high, table.low))
    if bounded:
        low, high = low.clip(0, 1), high.clip(0, 1)
    curves = [
        curve("removed jointly", table.measured, low=low, high=high),
        curve("predicted from single ablations", table.predicted),
    ]
    caption = (
        f"The prediction subtracts the same {noun}s' single effects from the baseline. The band is a 95% interval."
    )
    return figures.lines(
        "Pruning curve", pd.concat(curves), x=f"{noun}s removed", y=metric, by="curve", caption=caption
    )


def _finding(table: pd.DataFrame, baseline: float, metric: str, removable: int, noun: str) -> str:
    total = counted(int(table.removed.iloc[-1]), noun)
    if removable:
        kept = number(table.measured[table.removed == removable].iloc[0])
        lead = (
            f"{removable} of {total} can go together at a cost under 1% on validation data; on held-out examples "
            f"{metric} then goes from {number(baseline)} to {kept}."
        )
    else:
        lead = f"Even the first step of pruning the {total} costs 1% or more on validation data."
    gap = table.loc[(table.predicted - table.measured).abs().idxmax()]
    if abs(gap.predicted - gap.measured) < 1e-9:
        return lead
    return (
        f"{lead} Single ablations mislead most with {gap.removed} removed: they predict {number(gap.predicted, 3)}, "
        f"and the model gives {number(gap.measured, 3)}."
    )
