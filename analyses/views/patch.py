"""How patching is shown."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from analyses.views.estimates import agreement_views, ranking_sentence
from analyses.views.units import unit_views
from interp.report.maps import component_maps, position_maps
from interp.report.presenter import Presenter, by_size, measured_rows, row_name
from interp.report.scores import Scores
from interp.report.views import Table, View
from interp.report.words import listed, number, percent


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchingView(Presenter):
    axes: Mapping[bool, pd.DataFrame]
    """Of a result by position, as `position_maps` takes them."""

    def finding(self, scores: Scores) -> str:
        def named(row: pd.Series) -> str:
            return f"{row_name(row)} ({percent(row.effect)})"

        ranked, summary = measured_rows(scores.to_frame()), scores.summary
        ranked = ranked.sort_values("effect", ascending=False, kind="stable")
        path = f" along the direct path to {listed(summary['to'])}" if summary["to"] else ""
        leaders = listed(named(row) for _, row in ranked.head(4).iterrows())
        sentence = (
            f"Of the gap in {summary['metric']} between clean ({number(summary['baseline'])}) and corrupt prompts "
            f"({number(summary['corrupt'])}), the most is "
            f"{'restored' if summary['direction'] == 'denoise' else 'destroyed'}{path} by {leaders}."
        )
        sentence += f" {named(ranked.iloc[-1])} works against it." if ranked.effect.iloc[-1] < -0.05 else ""
        return sentence + ranking_sentence(scores)

    def views(self, scores: Scores) -> list[View]:
        table, title = scores.to_frame(), scores.title
        maps = (
            position_maps(title, table, self.label, self.axes)
            if self.axes
            else component_maps(title, table, self.label)
        )
        caption = f"An effect of 1 is the whole gap in {scores.summary['metric']} between clean and corrupt prompts."
        ranked_by = scores.summary.get("ranked_by", scores.summary["metric"])
        agreement = agreement_views(scores, f"{self.label} of the gap in {ranked_by}")
        return [*maps, *agreement, Table("Effects", by_size(table), caption), *unit_views(scores)]
