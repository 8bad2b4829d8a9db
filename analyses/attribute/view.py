"""How direct effects and the logit lens are shown."""

from interp.report import figures, findings
from interp.report.maps import component_maps
from interp.report.presenter import Presenter
from interp.report.views import Table, Text, View
from interp.report.words import number
from interp.results import verdicts
from interp.results.result import Result
from interp.results.rows import by_size

_NOTABLE = 0.05
"""Of the largest direct effect. A finding names none that is smaller."""
_CAPPED = (
    "This model soft-caps its logits at {cap}, and only the logits before the cap are a sum of parts. Direct effects "
    "and the logit lens are of those. Total effects are of the model's output, after the cap."
)
_REPAIR = (
    "Across: how much of its own direct effect a component loses when ablated. Up: how much the model loses. "
    "Nearer zero than the line, later components make up for it (self-repair); further, it also works through them."
)


class AttributionView(Presenter):
    def finding(self, scores: Result) -> str:
        return _finding(scores)

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        name = scores.summary["metric"]
        views: list[View] = [*component_maps("Direct effect", table, self.label)]
        cap = scores.summary["logit_soft_cap"]
        if cap:
            views.insert(0, Text(_CAPPED.format(cap=number(cap))))
        curve = scores.tables["lens"].rename(columns={"effect": name, "layers": "layers applied"})
        caption = "The stream after each layer, put through the final norm afresh and unembedded."
        views.append(figures.lines("Logit lens", curve, x="layers applied", y=name, caption=caption))
        if "total" in table:
            x = "direct effect removed"
            y = "total effect"
            both = table.dropna(subset="total").rename(columns={"direct_lost": x, "total": y})
            views.append(
                figures.scatter("Direct and total effects", both, x=x, y=y, label="component", caption=_REPAIR)
            )
        caption = f"The effects add up to the {name}, {number(scores.summary['baseline'])}."
        views.append(Table("Effects", by_size(table), caption))
        if "neurons" in scores.tables:
            caption = "The 20 largest direct effects. Low and high bound Student's 95% interval."
            views.append(Table("Neurons", by_size(scores.tables["neurons"]).head(20), caption))
        return views


def _finding(scores: Result) -> str:
    table = scores.to_frame()
    effects = scores.effects
    opening = f"Of a {scores.summary['metric']} of {number(scores.summary['baseline'])},"
    least = _NOTABLE * table.effect.abs().max()
    if findings.is_one_example(effects):
        writers = table[table.effect > least]
        against = table[table.effect < -least]
        surely = ""
    else:
        shown = verdicts.judge(effects)
        writers = table[shown.above(least)]
        against = table[shown.below(-least)]
        surely = "clearly "
    ranking = verdicts.rank(effects)
    if writers.empty:
        needed = verdicts.examples_needed(effects.take([ranking.top]), looked_at=len(table))
        sentences = [f"{opening} no component is shown to write a part directly: {findings.too_few(effects, needed)}."]
    else:
        sentences = [f"{opening} a part is {surely}written directly by {findings.named(by_size(writers), most=3)}."]
        if surely and len(writers) > 1:
            sentences.append(findings.first_among(effects, ranking))
    if len(against):
        verb = findings.agreeing(against, "writes", "write")
        sentences.append(f"{findings.named(by_size(against), most=2)} {verb} against it.")
    if "total" in table and writers.total.notna().any():
        ablated = writers.dropna(subset="total")
        top = ablated.loc[ablated.direct_lost.idxmax()]
        capped = ", after soft-capping" if scores.summary["logit_soft_cap"] else ""
        sentences.append(
            f"Ablating {top.component} removes {number(top.direct_lost, 3)} of direct effect, and costs the model "
            f"{number(top.total, 3)}{capped}."
        )
    if scores.summary["explained"]:
        sentences.append(f"This explains {scores.summary['explained']}.")
    return findings.joined(*sentences)
