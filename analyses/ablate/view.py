"""How an ablation is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from analyses.ablate.predictions import CUT_SHORT
from analyses.common.classes import Damage
from analyses.common.estimate_views import agreement_views, ranking_sentence
from analyses.common.position_axes import Axes
from analyses.common.unit_views import unit_views
from interp.measure.metrics import Metric
from interp.report import figures, findings
from interp.report.maps import component_maps, position_maps
from interp.report.presenter import Presenter
from interp.report.texts import TEXTS, changed_sentence
from interp.report.views import Attention, Figure, Panel, Table, View
from interp.report.words import counted, number
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result
from interp.results.rows import by_size, measured_rows

_CAPTION = "The effect is the baseline less the ablated value. Low and high bound its 95% interval."
_CLASSES = (
    "A class is given only where the examples show it, allowing for the number of components tried. Ablating a "
    "critical component costs over 30% of the performance. A moderate one costs over 1%, and is not shown to be "
    "critical. A redundant one changes it by under 1%, and without an opposing one the model does over 1% better."
)
_NAMED = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class AblationView(Presenter):
    metric: Metric
    axes: Axes
    """Empty unless it is by position."""
    top_heads: Sequence[Panel]
    predictions: pd.DataFrame
    """Before and after the most harmful ablation."""

    def finding(self, scores: Result) -> str:
        table = scores.to_frame()
        if "members" in scores.tables:
            sentences = self._of_groups(scores)
        elif len(table) == 1:
            sentences = [self._of_one(scores)]
        elif findings.is_one_example(scores.effects):
            sentences = self._largest(scores, scores.effects)
        else:
            sentences = self._of_many(scores)
        return findings.joined(*sentences, changed_sentence(scores)) + ranking_sentence(scores)

    def _of_one(self, scores: Result) -> str:
        row = scores.to_frame().iloc[0]
        if findings.is_one_example(scores.effects):
            return f"For {findings.row_name(row)}, {_change(scores, row)}."
        if row["class"] == "unclear":
            needed = Damage(scores.effects, self.metric).examples_needed()
            unclear = findings.too_few(scores.effects, needed)
            return f"For {findings.row_name(row)}, {_change(scores, row)}. As to whether it matters, {unclear}."
        verdict = {"moderate": "helps", "opposing": "works against the answer"}.get(row["class"], f"is {row['class']}")
        return f"{findings.row_name(row)} {verdict}: {_change(scores, row)}."

    def _of_many(self, scores: Result) -> list[str]:
        table = by_size(measured_rows(scores.to_frame()))
        helping = table[table["class"].isin(["critical", "moderate"])]
        critical = table[table["class"] == "critical"]
        opposing = table[table["class"] == "opposing"]
        redundant = table[table["class"] == "redundant"]
        unclear = table[table["class"] == "unclear"]
        every = counted(len(table), "place" if self.axes else "component")
        if "estimates" in scores.tables:
            every = f"the {every} that the screen kept"
        if helping.empty:
            sentences = [f"Of {every}, none is shown to help by itself."]
            if len(unclear):
                sentences += self._largest(scores, scores.effects)
        else:
            verb = findings.agreeing(helping, "helps", "help")
            names = findings.named(helping, findings.row_name, _NAMED)
            top = helping.iloc[0]
            sentences = [f"Of {every}, {len(helping):,} clearly {verb}: {names}."]
            if len(helping) > 1:
                sentences.append(findings.first_among(scores.effects, verdicts.rank(scores.effects, self.metric.sign)))
            sentences.append(f"For {findings.row_name(top)}, {_change(scores, top)}.")
        if len(critical):
            verb = findings.agreeing(critical, "is", "are")
            sentences.append(f"{findings.named(critical, findings.row_name)} {verb} critical.")
        if len(opposing):
            verb = findings.agreeing(opposing, "works", "work")
            sentences.append(f"{findings.named(opposing, findings.row_name)} {verb} against the answer.")
        if len(redundant):
            sentences.append(f"Taken alone, {len(redundant):,} {findings.agreeing(redundant, 'is', 'are')} redundant.")
        needed = Damage(scores.effects, self.metric).examples_needed()
        return [*sentences, findings.the_rest(scores.effects, len(unclear), needed)]

    def _of_groups(self, scores: Result) -> list[str]:
        groups = scores.effects.take(scores.to_frame().index)
        top = scores.to_frame().iloc[verdicts.rank(groups, self.metric.sign).top]
        if not top.get("exact", True):
            return [f"No group was measured. For {top.component} together, the estimate is {number(top.effect, 3)}."]
        change, standing = self._largest(scores, groups, " together")
        members = _members(scores, top.component)
        estimated = "" if len(measured_rows(members)) == len(members) else ", in part by estimate"
        total = members.effect.sum()
        summed = f"a {'rise' if total < 0 else 'fall'} of {number(abs(total), 3)}"
        return [change, standing, f"Ablated singly, its members add up to {summed}{estimated}."]

    def _largest(self, scores: Result, effects: Effects, how: str = "") -> list[str]:
        ranking = verdicts.rank(effects, self.metric.sign)
        top = scores.to_frame().iloc[ranking.top]
        change = f"For {findings.row_name(top)}{how}, {_change(scores, top)}."
        return [change, findings.standing(effects, ranking, self.metric.sign, what="cost")]

    def views(self, scores: Result) -> list[View]:
        table = self.head_effects(scores)
        grouped = "members" in scores.tables
        if grouped:
            charts = [self._groups(scores)]
        elif self.axes:
            charts = position_maps("Effect of ablation", table, self.label, self.axes)
        else:
            charts = component_maps("Effect of ablation", table, self.label)
        one = findings.is_one_example(scores.effects)
        agreement = agreement_views(scores, f"drop in {scores.summary.get('ranked_by', scores.summary['metric'])}")
        caption = _CAPTION if one else f"{_CAPTION} {_CLASSES}"
        views = [*charts, *agreement, Table("Effects", by_size(table), caption), *unit_views(scores)]
        if self.top_heads:
            caption = f"The heads with the largest effects, unablated{'' if one else ', on the first examples'}."
            views.append(Attention("Attention of the top heads", self.top_heads, caption))
        if TEXTS in scores.tables:
            return views
        title = f"Predictions before and after ablating {findings.row_name(self._worst(scores))}"
        caption = "What the model generates, on examples spread evenly from the most harmed to the least."
        if one:
            caption = "What the model generates."
        if self.predictions.filter(["before", "after"]).map(lambda text: text.endswith(CUT_SHORT)).any(axis=None):
            caption += f" A text that ends in {CUT_SHORT} is shown as far as its first token that is not the answer's."
        return [*views, Table(title, self.predictions, caption)]

    def head_effects(self, scores: Result) -> pd.DataFrame:
        return pd.concat([scores.to_frame(), scores.tables.get("members")])

    def _worst(self, scores: Result) -> pd.Series:
        table = measured_rows(scores.to_frame())
        return table.iloc[int((self.metric.sign * table.effect).argmax())]

    def _groups(self, scores: Result) -> Figure:
        together = scores.to_frame()
        single_sums = [_members(scores, name).effect.sum() for name in together.component]
        sums = together.assign(effect=single_sums, low=None, high=None)
        table = pd.concat([together.assign(how="together"), sums.assign(how="sum of single effects")])
        return figures.bars("Groups", table, x="component", y="effect", by="how", y_title=self.label)


def _members(scores: Result, group: str) -> pd.DataFrame:
    members = scores.tables["members"]
    return members[members.component.isin(group.split("+"))]


def _change(scores: Result, row: pd.Series) -> str:
    return f"{scores.summary['method']} ablation {findings.change(scores.summary['metric'], row, row.ablated)}"
