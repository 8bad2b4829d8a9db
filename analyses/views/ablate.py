"""How an ablation is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from analyses.ablation import CLASSES
from analyses.views.estimates import agreement_views, ranking_sentence
from analyses.views.units import unit_views
from interp.report import figures
from interp.report.maps import component_maps
from interp.report.presenter import Presenter, by_size, leaders, measured_rows, tied_with
from interp.report.scores import Scores
from interp.report.views import Attention, Figure, Panel, Table, View
from interp.report.words import counted, listed, number, with_interval

_CAPTION = (
    "The effect is the baseline less the ablated value; low and high bound its 95% interval. "
    "Ablating a critical component costs over 30% of the performance, a moderate one 1% to 30%, and a redundant one "
    "changes it by under 1%. An opposing one works against the answer: the model does 1% better or more without it."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class AblationView(Presenter):
    sign: int
    """-1 if a lower metric is better."""
    top_heads: Sequence[Panel]
    predictions: pd.DataFrame
    """Before and after the most harmful ablation."""

    def finding(self, scores: Scores) -> str:
        return self._effects_sentence(scores) + ranking_sentence(scores)

    def _effects_sentence(self, scores: Scores) -> str:
        table, worst, metric = scores.to_frame(), self._worst(scores), scores.summary["metric"]
        change = (
            f"{scores.summary['method']} ablation takes {metric} from {number(scores.summary['baseline'])} to "
            f"{number(worst.ablated)}, an effect of {with_interval(worst.effect, worst.low, worst.high)}"
        )
        if "members" in scores.tables:
            alone = number(_sum_of_members(scores, worst.component), 3)
            alone += ", in part by estimate" if not scores.tables["members"].get("exact", pd.Series(True)).all() else ""
            if not worst.get("exact", True):
                change = f"the effect is estimated at {number(worst.effect, 3)}, and was not measured"
            return f"For {worst.component} together, {change}; their single effects add up to {alone}."
        if len(table) == 1:
            verdict = "works against the answer" if worst["class"] == "opposing" else f"is {worst['class']}"
            return f"{worst.component} {verdict}: {change}."
        table = measured_rows(table)
        tally, harms = table["class"].value_counts(), self.sign * worst.effect > 0
        classes = listed(f"{tally.get(name, 0)} {name}" for name in CLASSES if name in tally or name != "opposing")
        measured = "measured " if "exact" in table else ""
        lead = f"{worst.component} matters most: {change}" if harms else "No single ablation does harm"
        if harms and len(rivals := tied_with(table, worst)):
            lead = f"The components that matter most are {leaders(worst, rivals)}. For {worst.component}, {change}"
        opposing = "".join(
            f" {row.component} works against the answer: without it, {metric} is {number(row.ablated)}."
            for row in by_size(table[table["class"] == "opposing"]).head(1).itertuples()
        )
        return f"{lead}. Each judged alone, the {counted(len(table), measured + 'component')} are {classes}.{opposing}"

    def views(self, scores: Scores) -> list[View]:
        table = self.profiled(scores)
        grouped = "members" in scores.tables
        drawn = [self._groups(scores)] if grouped else component_maps("Effect of ablation", table, self.label)
        agreement = agreement_views(scores, f"drop in {scores.summary.get('ranked_by', scores.summary['metric'])}")
        views = [*drawn, *agreement, Table("Effects", by_size(table), _CAPTION), *unit_views(scores)]
        if self.top_heads:
            caption = "The heads with the largest effects, unablated, on the first examples."
            views.append(Attention("Attention of the top heads", self.top_heads, caption))
        title = f"Predictions before and after ablating {self._worst(scores).component}"
        caption = "What the model generates, on examples spread evenly from the most harmed to the least."
        return [*views, Table(title, self.predictions, caption)]

    def profiled(self, scores: Scores) -> pd.DataFrame:
        return pd.concat([scores.to_frame(), scores.tables.get("members")])

    def _worst(self, scores: Scores) -> pd.Series:
        table = measured_rows(scores.to_frame())
        return table.iloc[int((self.sign * table.effect).argmax())]

    def _groups(self, scores: Scores) -> Figure:
        together = scores.to_frame()
        sums = together.assign(
            effect=[_sum_of_members(scores, name) for name in together.component], low=None, high=None
        )
        table = pd.concat([together.assign(how="together"), sums.assign(how="sum of single effects")])
        return figures.bars("Groups", table, x="component", y="effect", by="how", y_title=self.label)


def _sum_of_members(scores: Scores, group: str) -> float:
    members = scores.tables["members"]
    return float(members.effect[members.component.isin(group.split("+"))].sum())
