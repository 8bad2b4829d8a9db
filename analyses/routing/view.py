"""How routing is shown."""

from dataclasses import replace

import numpy as np
import pandas as pd

from interp.report import figures, findings
from interp.report.maps import component_maps
from interp.report.presenter import Presenter
from interp.report.views import CellTexts, HeatMap, Table, View
from interp.report.words import counted, number, percent, visible, with_interval
from interp.results import verdicts
from interp.results.result import Result
from interp.results.rows import by_size

ROUTING = "routing"

_POSITIONS_DRAWN = 64
_EXAMPLES_DRAWN = 3
_COMMONEST = 6
_SHARES = "The share of an example's tokens that are sent to each expert, averaged over the examples."
_TOKENS = (
    "A cell has the expert with the largest weight and, under it, the next. It is shaded by that largest weight. Point "
    "at it for all the token's experts."
)


class RoutingView(Presenter):
    def finding(self, scores: Result) -> str:
        table = _shares(scores)
        ranking = verdicts.rank(scores.effects)
        top = table.iloc[ranking.top]
        in_layer = table[table.component.str.startswith(top.component.partition("E")[0] + "E")]
        tokens = counted(scores.summary["tokens"], "token")
        unused = int((table.effect == 0).sum())
        return findings.joined(
            f"Each token is sent to {in_layer.effect.sum():.0f} of a layer's {len(in_layer)} experts, so an even share "
            f"is {percent(in_layer.effect.mean())}.",
            f"{top.component} gets {with_interval(top.effect, top.low, top.high, percent)} of the tokens.",
            findings.standing(scores.effects, ranking, what="share"),
            f"Of all {len(table):,} experts, {unused:,} got none of the {tokens}." if unused else "",
        )

    def views(self, scores: Result) -> list[View]:
        table = _shares(scores)
        sent = scores.tables[ROUTING]
        first = sent[sent.row.isin(sent.row.unique()[:_EXAMPLES_DRAWN])]
        by_token = [_token_map(row, own) for row, own in first.groupby("row", sort=False)]
        maps = component_maps("Use of each expert", table, self.label, signed=False)
        shares = [replace(drawn, caption=_SHARES) for drawn in maps]
        drawn = [*by_token, *shares] if findings.is_one_example(scores.effects) else [*shares, *by_token]
        experts = by_size(table).rename(columns={"effect": "share"})
        commonest = _commonest_tokens(sent)
        experts["commonest tokens"] = [commonest.get(name, []) for name in experts.component]
        return [*drawn, Table("Experts", experts, _SHARES)]


def _shares(scores: Result) -> pd.DataFrame:
    table = scores.to_frame()
    return table.assign(low=table.low.clip(lower=0), high=table.high.clip(upper=1))


def _commonest_tokens(sent: pd.DataFrame) -> dict[str, list[str]]:
    counts = sent.value_counts(["component", "token"]).reset_index()
    return counts.groupby("component").head(_COMMONEST).groupby("component").token.agg(list).to_dict()


def _token_map(row: object, sent: pd.DataFrame) -> HeatMap:
    """Layers by positions, for one example."""
    tokens = sent.groupby("position").token.first()
    caption = _TOKENS
    if len(tokens) > _POSITIONS_DRAWN:
        caption += f" These are the last {_POSITIONS_DRAWN} of {len(tokens):,} tokens."
        tokens = tokens.tail(_POSITIONS_DRAWN)
    layers = sorted(sent.layer.unique())
    shown = sent[sent.position.isin(tokens.index)]
    cells: dict[tuple[int, int], list[tuple[str, float]]] = {}
    for layer, position, name, weight in shown[["layer", "position", "component", "weight"]].to_numpy():
        cells.setdefault((layer, position), []).append((name[name.index("E") :], weight))
    grid = [[cells.get((layer, position), [("", np.nan)]) for position in tokens.index] for layer in layers]
    texts = CellTexts(
        main=[[cell[0][0] for cell in line] for line in grid],
        minor=[[cell[1][0] if len(cell) > 1 else "" for cell in line] for line in grid],
        described=[[_described(cell) for cell in line] for line in grid],
    )
    shaded = figures.heatmap(
        f"Experts of each token: example {row}",
        [[cell[0][1] for cell in line] for line in grid],
        x=[f"{position} {visible(token)}" for position, token in tokens.items()],
        y=[f"L{layer}" for layer in layers],
        x_title="position and token",
        y_title="layer",
        value_title="largest weight",
        signed=False,
        caption=caption,
    )
    return replace(shaded, texts=texts)


def _described(experts: list[tuple[str, float]]) -> str:
    return ", ".join(f"{name} ({number(weight, 3)})" for name, weight in experts if name)
