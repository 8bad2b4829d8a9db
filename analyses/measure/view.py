"""How the effects of a user's own edits are shown."""

from dataclasses import dataclass

import pandas as pd

from analyses.common.estimate_views import agreement_views, ranking_sentence
from interp.report import findings
from interp.report.maps import component_maps
from interp.report.presenter import Presenter
from interp.report.texts import TEXTS, changed_sentence
from interp.report.views import Table, View
from interp.results import verdicts
from interp.results.result import Result
from interp.results.rows import by_size


@dataclass(frozen=True, eq=False, kw_only=True)
class EditsView(Presenter):
    sign: int = 1
    """-1 if a lower metric is better."""

    def finding(self, scores: Result) -> str:
        effects = scores.effects
        ranking = verdicts.rank(effects, None)
        top = scores.to_frame().iloc[ranking.top]
        helps = self.sign * top.effect < 0
        verdict = ""
        is_shown = ranking.differs_from_zero or findings.is_one_example(effects)
        if top.effect and is_shown and TEXTS not in scores.tables:  # more of a behaviour need not be better
            verdict = " helps: it" if helps else " does harm: it"
        change = findings.change(scores.summary["metric"], top, top.edited)
        opening = f"The edit \u201c{top.component}\u201d{verdict} {change}."
        standing = findings.standing(effects, ranking, None, what="change")
        return findings.joined(opening, standing, changed_sentence(scores, ranking.top)) + ranking_sentence(scores)

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        caption = "The effect is the baseline less the edited value. Low and high bound its 95% interval."
        agreement = agreement_views(scores, f"drop in {scores.summary.get('ranked_by', scores.summary['metric'])}")
        return [
            *component_maps("Effect of each edit", table, self.label),
            *agreement,
            Table("Effects", by_size(table), caption),
        ]

    def head_effects(self, scores: Result) -> pd.DataFrame:
        table = scores.to_frame()
        return table.assign(component=table.components)
