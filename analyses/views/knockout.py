"""How a knockout is shown."""

from dataclasses import dataclass

import pandas as pd

from interp.report import figures
from interp.report.maps import component_maps
from interp.report.presenter import Presenter, by_size, leaders, tied_with
from interp.report.scores import Scores
from interp.report.views import Table, View
from interp.report.words import listed, number, with_interval


@dataclass(frozen=True, eq=False, kw_only=True)
class KnockoutView(Presenter):
    path: str
    """Such as "from last to subject"."""
    sign: int
    """-1 if a lower metric is better."""

    def finding(self, scores: Scores) -> str:
        ranked = scores.to_frame().sort_values("effect", ascending=self.sign < 0, kind="stable")
        top, summary, harmful = ranked.iloc[0], scores.summary, ranked[self.sign * ranked.effect > 0]
        change = (
            f"{summary['metric']} goes from {number(summary['baseline'])} to {number(top.edited)}, an effect of "
            f"{with_interval(top.effect, top.low, top.high)}"
        )
        if len(ranked) == 1:
            return f"With attention {self.path} cut in {_place(top)}, {change}."
        if harmful.empty:
            return f"Cutting attention {self.path} does no harm anywhere: at worst, in {_place(top)}, {change}."
        if len(rivals := tied_with(ranked, top)):
            return f"Cutting attention {self.path} costs most in {leaders(top, rivals)}. In {_place(top)}, {change}."
        sure = ranked[(ranked.low > 0) | (ranked.high < 0) | ranked.low.isna()].drop(index=top.name, errors="ignore")
        rest, helpful = sure[self.sign * sure.effect > 0][:3], sure[self.sign * sure.effect < 0][-1:]
        after = f" Next {'is' if len(rest) == 1 else 'are'} {_named(rest)}." if len(rest) else ""
        after += f" The cut helps in {_named(helpful)}." if len(helpful) else ""
        return f"Cutting attention {self.path} costs most in {_place(top)}: {change}.{after}"

    def views(self, scores: Scores) -> list[View]:
        table, title, window = scores.to_frame(), f"Attention {self.path} cut", scores.summary["window"]
        caption = "The effect is the baseline less the edited value; low and high bound its 95% interval."
        if "layers" not in table:
            return [*component_maps(title, table, self.label), Table("Effects", by_size(table), caption)]
        where = f"the {window} layers around it, or as many as there are" if window > 1 else "its layer"
        about = f"Each bar is the cut in every head of {where}, with its 95% interval."
        bars = figures.bars(title, table, x="component", y="effect", y_title=self.label, caption=about)
        return [bars, Table("Effects", table, caption)]


def _named(rows: pd.DataFrame) -> str:
    return listed(f"{row.component} ({number(row.effect, 3)})" for row in rows.itertuples())


def _place(row: pd.Series) -> str:
    return str(row.component) + (f" (layers {row.layers})" if " to " in row.get("layers", "") else "")
