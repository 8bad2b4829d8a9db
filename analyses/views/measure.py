"""How the effects of a user's own edits are shown."""

import pandas as pd

from interp.report.maps import component_maps
from interp.report.presenter import Presenter, by_size, leaders, tied_with
from interp.report.scores import Scores
from interp.report.views import Table, View
from interp.report.words import counted, number, with_interval


class EditsView(Presenter):
    def finding(self, scores: Scores) -> str:
        table, summary = scores.to_frame(), scores.summary
        top = by_size(table).iloc[0]
        rank = f" It is the largest of {counted(len(table), 'edit')}." * (len(table) > 1)
        if len(rivals := tied_with(table, top)):
            rank = f" The largest effects are those of {leaders(top, rivals)}."
        return (
            f"The edit \u201c{top.component}\u201d takes {summary['metric']} from {number(summary['baseline'])} to "
            f"{number(top.edited)}, an effect of {with_interval(top.effect, top.low, top.high)}."
        ) + rank

    def views(self, scores: Scores) -> list[View]:
        table = scores.to_frame()
        caption = "The effect is the baseline less the edited value; low and high bound its 95% interval."
        return [*component_maps("Effect of each edit", table, self.label), Table("Effects", by_size(table), caption)]

    def profiled(self, scores: Scores) -> pd.DataFrame:
        table = scores.to_frame()
        return table.assign(component=table.components)
