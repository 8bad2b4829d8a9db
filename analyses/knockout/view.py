"""How a knockout is shown."""

from dataclasses import dataclass

import pandas as pd

from interp.report import figures, findings
from interp.report.maps import component_maps
from interp.report.presenter import Presenter
from interp.report.texts import changed_sentence
from interp.report.views import Table, View
from interp.results import verdicts
from interp.results.result import Result
from interp.results.rows import by_size


@dataclass(frozen=True, eq=False, kw_only=True)
class KnockoutView(Presenter):
    path: str
    """Such as "from last to subject"."""
    sign: int
    """-1 if a lower metric is better."""

    def finding(self, scores: Result) -> str:
        table = scores.to_frame()
        effects = scores.effects
        ranking = verdicts.rank(effects, self.sign)
        top = table.iloc[ranking.top]
        change = findings.change(scores.summary["metric"], top, top.edited)
        sentences = [
            f"Cutting attention {self.path} in {_place(top)} {change}.",
            findings.standing(effects, ranking, self.sign, what="cost"),
        ]
        costs = verdicts.judge(effects.times(self.sign))
        others = by_size(table[costs.above()]).drop(index=top.name, errors="ignore")
        if len(others):
            sentences.append(f"The cut also does clear harm in {findings.named(others, most=3)}.")
        helped = by_size(table[costs.below()])
        if len(helped):
            sentences.append(f"It clearly helps in {findings.named(helped, most=2)}.")
        return findings.joined(*sentences, changed_sentence(scores))

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        title = f"Attention {self.path} cut"
        window = scores.summary["window"]
        caption = "The effect is the baseline less the edited value. Low and high bound its 95% interval."
        if "layers" not in table:
            return [*component_maps(title, table, self.label), Table("Effects", by_size(table), caption)]
        where = f"the {window} layers around it, or as many as there are" if window > 1 else "its layer"
        about = f"Each bar is the cut in every head of {where}. Error bars are 95% intervals."
        bars = figures.bars(title, table, x="component", y="effect", y_title=self.label, caption=about)
        return [bars, Table("Effects", table, caption)]


def _place(row: pd.Series) -> str:
    if " to " in row.get("layers", ""):
        return f"{row.component} (layers {row.layers})"
    return str(row.component)
