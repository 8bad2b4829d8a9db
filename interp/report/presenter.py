"""How a result is put into words and figures. Each technique has a subclass in its `view.py`."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from interp.report.findings import joined, row_name, standing
from interp.report.maps import component_maps, position_maps
from interp.report.views import Panel, Table, View
from interp.report.words import with_interval
from interp.results import verdicts
from interp.results.result import Result
from interp.results.rows import by_size, measured_rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Presenter:
    """Its fields hold what was seen of the model. They are gathered with the result, since the model may change."""

    label: str
    """What an effect is, such as "drop in logit_diff"."""
    tokens: pd.DataFrame | None = None
    """The first example as the model reads it."""
    panels: Sequence[Panel] = ()
    """Attention, to show beside a selected head."""
    head_label: str | None = None
    """What the effects quoted beside a selected head are, if not the same."""
    extremes_title: str = "Examples that {} matters most and least for"
    """Empty if the row that is furthest from zero is of no special interest."""

    def finding(self, scores: Result) -> str:
        if not scores.has_effects:  # a folder of tables alone, with nothing to test a ranking on
            top = by_size(measured_rows(scores.to_frame())).iloc[0]
            return f"For {row_name(top)}, the {self.label} is {with_interval(top.effect, top.low, top.high)}."
        effects = scores.effects
        ranking = verdicts.rank(effects, None)
        top = effects.table.iloc[ranking.top]
        if not effects.measured.any():
            return f"No row was measured in both results, so each {self.label} is only an estimate."
        amount = f"the {self.label} is {with_interval(top.effect, top.low, top.high)}"
        return joined(f"For {row_name(top)}, {amount}.", standing(effects, ranking, None))

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        draw = position_maps if "position" in table else component_maps
        maps = draw(scores.title, table, self.label)
        return [*maps, Table("Effects", by_size(table), "Low and high bound each effect's 95% interval.")]

    def head_effects(self, scores: Result) -> pd.DataFrame | None:
        """The effects to quote beside a selected head."""
        return scores.to_frame()
