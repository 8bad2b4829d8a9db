"""How a causal trace is shown."""

from dataclasses import dataclass

import pandas as pd

from interp.models.sites import Site, parse_name
from interp.report import figures
from interp.report.maps import STACK_NAMES
from interp.report.presenter import Presenter, by_size, tied_with
from interp.report.scores import Scores
from interp.report.views import Figure, Table, View
from interp.report.words import counted, number, percent

_KINDS = {"mlp_out": "MLPs", "attn_out": "attention"}
_STACKS = STACK_NAMES | {"dec": "decoder"}


@dataclass(frozen=True, eq=False, kw_only=True)
class TracingView(Presenter):
    example: pd.DataFrame
    """What each position is, in one example."""
    sign: int
    """-1 if a lower metric is better."""

    def finding(self, scores: Scores) -> str:
        summary, table = scores.summary, _with_sites(scores)
        sentences = [
            f"Noise on {summary['subject']} takes {summary['metric']} from {number(summary['baseline'])} to "
            f"{number(summary['noised'])}."
        ]
        for kind, rows in table.groupby("kind", sort=False):
            early, late = (self._best(rows[rows.position == at]) for at in (f"{summary['subject']}:last", "last"))
            sentences.append(
                f"Restoring {_KINDS.get(str(kind), kind)} at the last token of {summary['subject']} gives back "
                f"{early}; at the prompt's last token, {late}."
                if early
                else f"Restoring {_KINDS.get(str(kind), kind)} at the prompt's last token gives back {late}."
            )
        return " ".join(sentences)

    def views(self, scores: Scores) -> list[View]:
        table, summary = _with_sites(scores), scores.summary
        views: list[View] = []
        for (kind, stack), rows in table.groupby(["kind", "stack"], sort=False):
            title = f"Restoring {_KINDS.get(str(kind), kind)}" + (f": {_STACKS[str(stack)]}" if stack else "")
            together = summary["window"] if kind in _KINDS else 1
            views.append(self._map(title, rows, together, summary["draws"]))
            ends = rows[rows.position.isin([f"{summary['subject']}:last", "last"])]
            ends = ends.rename(columns={"effect": self.label})
            caption = "Bands are 95% intervals over examples."
            views.append(
                figures.lines(f"{title}, by layer", ends, x="layer", y=self.label, by="position", caption=caption)
            )
        about = "Where a position has several tokens, each is restored alone, and their effects are averaged."
        caption = (
            "The effect is the restored value less the noised one; low and high bound its 95% interval. Share is the "
            "effect over what noise took from the same examples, those that have the position."
        )
        return [*views, Table("Positions", self.example, about), Table("Effects", by_size(scores.to_frame()), caption)]

    def _best(self, rows: pd.DataFrame) -> str:
        if rows.empty:
            return ""
        top = rows.iloc[int((self.sign * rows.effect).argmax())]
        if self.sign * top.effect <= 0:
            return "nothing"
        amount = number(abs(top.effect), 3) + (f" ({percent(top.share)})" if top.share > 0 else "")
        close = f" and about as much in {counted(tied, 'other layer')}" if (tied := len(tied_with(rows, top))) else ""
        return f"up to {amount} {'around' if ' to ' in top.layers else 'at'} {top.component}{close}"

    def _map(self, title: str, rows: pd.DataFrame, together: int, draws: int) -> Figure:
        order = rows.position.unique()
        grid = rows.pivot(index="position", columns="layer", values="effect").loc[order]
        return figures.heatmap(
            title,
            grid,
            x=list(grid.columns),
            y=list(order),
            x_title="layer" if together == 1 else f"centre of {together} layers restored together",
            y_title="position",
            value_title=self.label,
            caption=f"The mean over {counted(draws, 'draw')} of noise, and over the examples that have each position.",
            names=[[f"{name} at {position}" for name in rows.component.unique()] for position in order],
        )


def _with_sites(scores: Scores) -> pd.DataFrame:
    table = scores.to_frame()
    found: list[Site] = [part.site for name in table.component if (part := parse_name(name))]
    return table.assign(**{name: [getattr(site, name) for site in found] for name in ("kind", "stack", "layer")})
