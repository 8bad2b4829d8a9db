"""How a causal trace is shown."""

from dataclasses import dataclass, replace

import pandas as pd

from interp.models.sites import Site, parse_name
from interp.report import figures, findings
from interp.report.maps import STACK_NAMES
from interp.report.presenter import Presenter
from interp.report.views import Figure, Table, View
from interp.report.words import counted, number, percent
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result
from interp.results.rows import by_size

_KINDS = {"mlp_out": "MLPs", "attn_out": "attention"}
_STACKS = STACK_NAMES | {"dec": "decoder"}


@dataclass(frozen=True, eq=False, kw_only=True)
class TracingView(Presenter):
    example: pd.DataFrame
    """What each position is, in one example."""
    sign: int
    """-1 if a lower metric is better."""

    def finding(self, scores: Result) -> str:
        summary = scores.summary
        table = _with_sites(scores)
        sentences = [
            f"Noise on {summary['subject']} takes {summary['metric']} from {number(summary['baseline'])} to "
            f"{number(summary['noised'])}."
        ]
        ends = {
            f"{summary['subject']}:last": f"the last token of {summary['subject']}",
            "last": "the prompt's last token",
        }
        for kind, rows in table.groupby("kind", sort=False):
            for position, token in ends.items():
                own = rows[rows.position == position]
                if len(own):
                    best = self._best(scores.effects, own)
                    sentences.append(f"At {token}, restoring {_KINDS.get(str(kind), kind)} {best}.")
        return " ".join(sentences)

    def views(self, scores: Result) -> list[View]:
        table = _with_sites(scores)
        summary = scores.summary
        views: list[View] = []
        for (kind, stack), rows in table.groupby(["kind", "stack"], sort=False):
            title = f"Restoring {_KINDS.get(str(kind), kind)}"
            if stack:
                title += f": {_STACKS[str(stack)]}"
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
            "The effect is the restored value less the noised one. Low and high bound its 95% interval. Share is the "
            "effect over what noise took from the same examples, those that have the position."
        )
        return [*views, Table("Positions", self.example, about), Table("Effects", by_size(scores.to_frame()), caption)]

    def _best(self, every: Effects, rows: pd.DataFrame) -> str:
        """Of one position's layers."""
        effects = replace(every.take(rows.index), chosen_from=len(every.rows))
        ranking = verdicts.rank(effects, self.sign)
        top = rows.iloc[ranking.top]
        if self.sign * top.effect <= verdicts.ROUNDING:
            return "gives back nothing"
        amount = number(abs(top.effect), 3)
        if top.share > 0:
            amount += f" ({percent(top.share)})"
        restored = f"{amount} {'around' if ' to ' in top.layers else 'at'} {top.component}"
        if findings.is_one_example(effects):
            return f"gives back up to {restored}"
        if not ranking.differs_from_zero:
            needed = verdicts.examples_needed(effects.take([ranking.top]))
            return f"may give back {restored}, but {findings.too_few(effects, needed)}"
        if ranking.rivals:
            return f"gives back {restored}, with no clear lead over {counted(len(ranking.rivals), 'other layer')}"
        if len(rows) > 1:
            return f"gives back {restored}, clearly more than in any other layer"
        return f"gives back {restored}"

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


def _with_sites(scores: Result) -> pd.DataFrame:
    table = scores.to_frame()
    found: list[Site] = [part.site for name in table.component if (part := parse_name(name))]
    return table.assign(**{name: [getattr(site, name) for site in found] for name in ("kind", "stack", "layer")})
