"""How direct effects and the logit lens are shown."""

from dataclasses import dataclass

import pandas as pd

from interp.report import figures
from interp.report.maps import component_maps
from interp.report.presenter import Presenter, by_size
from interp.report.scores import Scores
from interp.report.views import Table, Text, View
from interp.report.words import listed, number

_CAPPED = (
    "This model soft-caps its logits at {cap}, and only the logits before the cap are a sum of parts. Direct effects "
    "and the logit lens are of those. Total effects are of the model's output, after the cap."
)
_REPAIR = (
    "Across: how much of its own direct effect a component loses when ablated. Up: how much the model loses. "
    "Nearer zero than the line, later components make up for it (self-repair); further, it also works through them."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttributionView(Presenter):
    one_of_several: bool
    """Whether the answers have more tokens than the one explained."""

    def finding(self, scores: Scores) -> str:
        return _finding(scores.to_frame(), scores.summary["metric"], scores.summary["baseline"]) + (
            " That cost is after soft-capping."
            if scores.summary["logit_soft_cap"] and "total" in scores.to_frame()
            else ""
        )

    def views(self, scores: Scores) -> list[View]:
        table, name = scores.to_frame(), scores.summary["metric"]
        views: list[View] = [*component_maps("Direct effect", table, name)]
        if self.one_of_several:
            views.insert(
                0, Text("Answers have several tokens; this explains the first in which right and wrong differ.")
            )
        if cap := scores.summary["logit_soft_cap"]:
            views.insert(0, Text(_CAPPED.format(cap=number(cap))))
        curve = scores.tables["lens"].rename(columns={"effect": name, "layers": "layers applied"})
        caption = "The stream after each layer, put through the final norm afresh and unembedded."
        views.append(figures.lines("Logit lens", curve, x="layers applied", y=name, caption=caption))
        if "total" in table:
            x, y = "direct effect removed", "total effect"
            both = table.dropna(subset="total").rename(columns={"direct_lost": x, "total": y})
            views.append(
                figures.scatter("Direct and total effects", both, x=x, y=y, label="component", caption=_REPAIR)
            )
        caption = f"The effects add up to the {name}, {number(scores.summary['baseline'])}."
        views.append(Table("Effects", by_size(table), caption))
        if "neurons" in scores.tables:
            caption = "The 20 largest direct effects, with Student's t intervals."
            views.append(Table("Neurons", by_size(scores.tables["neurons"]).head(20), caption))
        return views


def _finding(table: pd.DataFrame, metric: str, whole: float) -> str:
    def named(rows: pd.DataFrame) -> str:
        return listed(f"{row.component} ({number(row.effect, 3)})" for row in rows.itertuples())

    ranked = table.sort_values("effect", ascending=False)
    against = ranked[ranked.effect < -0.05 * ranked.effect.abs().max()][::-1].head(2)
    sentence = f"Of a {metric} of {number(whole)}, the most is written directly by {named(ranked.head(3))}"
    sentence += f"; against it, by {named(against)}." if len(against) else "."
    if "total" not in table:
        return sentence
    top = table.loc[table.direct_lost.idxmax()]
    return (
        f"{sentence} Ablating {top.component} removes {number(top.direct_lost, 3)} of direct effect, "
        f"and costs the model {number(top.total, 3)}."
    )
