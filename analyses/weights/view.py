"""How the circuits in a model's weights are shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from interp.models.config import Config
from interp.report import figures
from interp.report.maps import component_maps
from interp.report.presenter import Presenter
from interp.report.views import Figure, Table, Text, View
from interp.report.words import listed, number
from interp.results.result import Result
from interp.results.rows import by_size

_ASSUMPTION = (
    "No example is run, so there are no intervals. Each token's embedding is put through the head's own norm, without "
    "its position or any earlier layer's work; past the first layer, that is only one of the paths into a head."
)


@dataclass(frozen=True, eq=False)
class TokenCircuits:
    """One head's QK and OV circuits among some tokens."""

    head: str
    tokens: Sequence[str]
    qk: Tensor
    ov: Tensor | None = None
    outputs: Sequence[str] = ()
    raised: Sequence[Sequence[str]] = ()
    """For each token, those of the whole vocabulary that attending to it raises most."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightsView(Presenter):
    config: Config
    circuits: Sequence[TokenCircuits]
    positions: Mapping[str, tuple[Tensor, int]]

    def finding(self, scores: Result) -> str:
        return _finding(scores.to_frame(), scores.tables["composition"], self.label == "copying")

    def views(self, scores: Result) -> list[View]:
        table = scores.to_frame()
        pairs = scores.tables["composition"]
        title = "Copying" if self.label == "copying" else "Size of the OV circuit"
        views: list[View] = [Text(_ASSUMPTION), *component_maps(title, table, self.label)]
        views += [view for circuits in self.circuits for view in _circuit_views(circuits, self.config.d_vocab)]
        views.append(Table("Heads", by_size(table)[["component", "effect"]].rename(columns={"effect": self.label})))
        if len(pairs):
            caption = f"Heads with unrelated weights score about {number(self.config.d_model**-0.5, 2)}."
            views.append(Table("Strongest composition", pairs.nlargest(30, "score"), caption))
        return [*views, *position_figures(self.positions)]


def position_figures(similarities: Mapping[str, tuple[Tensor, int]]) -> list[Figure]:
    """From `Circuits.position_similarity`."""
    return [
        figures.heatmap(
            "Encoder position embeddings" if stack == "enc" else "Position embeddings",
            cosines,
            x=range(len(cosines)),
            y=range(len(cosines)),
            x_title="position",
            y_title="position",
            value_title="cosine similarity",
            limit=1,
            caption=f"The first {len(cosines)} of {total:,} positions." if total > len(cosines) else "",
        )
        for stack, (cosines, total) in similarities.items()
    ]


def _circuit_views(circuits: TokenCircuits, vocabulary: int) -> list[View]:
    head = circuits.head
    tokens = circuits.tokens
    part = "" if len(tokens) == vocabulary else f" {len(tokens)} of {vocabulary:,} tokens."

    def heatmap(title: str, values: Tensor, x: Sequence[str], **titles: Any) -> Figure:
        across = figures.token_labels(x)
        down = figures.token_labels(tokens)
        return figures.heatmap(f"{title} circuit of {head}", values, x=across, y=down, limit=None, **titles)

    caption = "Each row is centred, since softmax ignores a constant." + part
    centred = circuits.qk - circuits.qk.mean(1, keepdim=True)
    views: list[View] = [
        heatmap("QK", centred, tokens, x_title="key", y_title="query", value_title="attention score", caption=caption)
    ]
    if circuits.ov is not None:
        titles = {"x_title": "output", "y_title": "token attended to", "value_title": "effect on the logit"}
        views.append(heatmap("OV", circuits.ov, circuits.outputs, caption=part.strip(), **titles))
    if circuits.raised:
        frame = pd.DataFrame({"attended to": [[token] for token in tokens], "raises most": circuits.raised})
        views.append(Table(f"What {head} writes", frame, "Out of the whole vocabulary."))
    return views


def _finding(table: pd.DataFrame, pairs: pd.DataFrame, copies: bool) -> str:
    leaders = listed(f"{row.component} ({number(row.effect, 3)})" for row in table.nlargest(3, "effect").itertuples())
    what = "highest copying scores" if copies else "largest OV circuits"
    sentence = f"By their weights, the {what} are those of {leaders}."
    if not len(pairs):
        return sentence
    best = pairs.loc[pairs.score.idxmax()]
    return (
        f"{sentence} The strongest composition is from {best.sender} into the {best.into} of {best.receiver} "
        f"({number(best.score, 2)})."
    )
