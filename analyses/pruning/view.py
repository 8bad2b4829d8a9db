"""How joint pruning is shown."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from analyses.common.classes import REDUNDANT, Damage
from analyses.common.place_views import would_settle
from interp.measure.metrics import Metric
from interp.report import figures
from interp.report.findings import change
from interp.report.presenter import Presenter
from interp.report.views import Figure, Table, View
from interp.report.words import counted, number
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result

_CAPTION = (
    "Each row removes its {}s along with all above it. The order was chosen on the validation examples; "
    "the other columns are from examples that had no part in the choice."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class PruningView(Presenter):
    metric: Metric
    surprise: Effects
    """At each step, the drop less what single ablations predict."""
    surprising_step: int
    """Where that was largest on the validation examples."""
    noun: str = "head"
    """What is pruned."""

    def finding(self, scores: Result) -> str:
        return f"{self._removable(scores)} {self._against_single_ablations(scores.to_frame())}".strip()

    def _removable(self, scores: Result) -> str:
        table = scores.to_frame()
        summary = scores.summary
        pruned = int(table.removed.iloc[-1])
        total = counted(pruned, self.noun)
        if pruned < summary["candidates"]:
            total = f"the {total} that ranked highest, of {summary['candidates']:,},"
        if not summary["removable"]:
            return f"On the validation examples, no step of pruning {total} cost under {REDUNDANT:.0%}."
        step = int(np.flatnonzero(table.removed == len(summary["removable"]))[0])
        row = table.iloc[step]
        held_out = counted(int(scores.effects.counted[step].sum()), "held-out example")
        return (
            f"On the validation examples, {row.removed} of {total} could go together at a cost under {REDUNDANT:.0%}. "
            f"On {held_out}, that {change(self.metric.name, row, row.measured)}. "
            f"{self._cost(scores.effects.take([step]))}"
        )

    def _cost(self, drop: Effects) -> str:
        damage = Damage(drop, self.metric)
        if damage.shown().below(REDUNDANT)[0]:
            return f"So the cost is under {REDUNDANT:.0%} there too."
        if damage.shown().above(REDUNDANT)[0]:
            return f"So it costs more than {REDUNDANT:.0%} there."
        needed = verdicts.examples_needed(drop, lambda shown: damage.as_shares(shown).apart_from(REDUNDANT))
        return f"Whether it costs under {REDUNDANT:.0%} there is unclear{would_settle(needed, 'held-out examples')}."

    def _against_single_ablations(self, table: pd.DataFrame) -> str:
        surprise = self.surprise.take([self.surprising_step])
        if self.metric.is_share_right and np.isin(surprise.values, (-1, 0, 1)).all():
            surprise = replace(surprise, of_accuracy=True)
        if not verdicts.judge(surprise).apart_from()[0]:
            return ""
        row = table.iloc[self.surprising_step]
        return (
            f"Single ablations mislead: with {row.removed} removed they predict {number(row.predicted, 3)}, and the "
            f"model gives {number(row.measured, 3)}."
        )

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        summary = scores.summary
        curve = _curve(table, summary["baseline"], summary["metric"], self.metric.is_share_right, self.noun)
        return [curve, Table("Order of removal", table, _CAPTION.format(self.noun))]

    def head_effects(self, scores: Result) -> None:
        """A row's effect is not that of its own heads."""


def _curve(table: pd.DataFrame, baseline: float, metric: str, bounded: bool, noun: str) -> Figure:
    def curve(name: str, values: pd.Series, **bounds: np.ndarray) -> pd.DataFrame:
        columns = {f"{noun}s removed": np.r_[0, table.removed], metric: np.r_[baseline, values]}
        return pd.DataFrame(columns | bounds).assign(curve=name)

    unedited = table.measured + table.effect
    low = np.r_[baseline, unedited - table.high]
    high = np.r_[baseline, unedited - table.low]
    if bounded:
        low = low.clip(0, 1)
        high = high.clip(0, 1)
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
