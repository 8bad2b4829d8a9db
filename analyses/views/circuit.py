"""How a circuit and its proof are shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
from torch import Tensor

from interp.models.graph import Graph
from interp.report import figures
from interp.report.presenter import Presenter
from interp.report.scores import CircuitScores, Scores
from interp.report.views import Diagram, Table, View
from interp.report.words import counted, number, percent, with_interval

_EDGES_DRAWN, _EDGES_LISTED = 1000, 200
_PROOF = (
    "Edges outside a circuit carry the corrupt run's activation. Faithfulness is 1 for the whole model and 0 for none "
    "of it. Random keeps as many edges, drawn at random; the complement keeps all but the circuit's."
)
_AREAS = (
    "The MIB benchmark's two areas, over the fraction of edges: taken on a linear axis, though drawn on a log one. CMD "
    "lies between 1 and the curve by absolute score; 0 is best. CPR lies under the curve by signed score, helpful "
    "edges first; higher is better, and it passes 1 when leaving out the harmful edges beats the whole model."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class _CircuitView(Presenter):
    label: str = "faithfulness"
    head_label: str | None = "estimated share of the gap"
    extremes_title: str = "Examples on which {} is most and least faithful"
    graph: Graph


@dataclass(frozen=True, eq=False, kw_only=True)
class FoundView(_CircuitView):
    ranked: Tensor
    """The number of the edge in each row of the result."""
    size: int

    def finding(self, scores: Scores) -> str:
        return _finding(scores.summary, scores.tables["controls"])

    def views(self, scores: Scores) -> list[View]:
        edges, nodes, curve = scores.to_frame(), scores.tables["nodes"], scores.tables["faithfulness"]
        own = curve[(curve.kind == "circuit") & (curve.edges > 0)]
        kept = [self.graph.connected_top(self.ranked, count) for count in own.edges]
        drawn = figures.lines("", curve[curve.edges > 0], x="edges", y="faithfulness", by="kind", log_x=True)
        effects = dict(zip(self.ranked.tolist(), edges.effect.tolist(), strict=True))
        diagram = _diagram(self.graph, kept, own, effects, list(own.edges).index(self.size), drawn.figure)
        views: list[View] = [diagram, Table("The circuit beside its controls", scores.tables["controls"], _PROOF)]
        views += _areas(scores)
        for name, table in (("edges", edges), ("nodes", nodes)):
            shown = table.dropna(subset="exact").rename(columns={"effect": "estimate"})
            caption = (
                f"The top {len(shown)}, each patched alone from the corrupt run: the share of the gap that is lost."
            )
            title = f"Estimate against truth: {name}"
            views.append(figures.scatter(title, shown, x="estimate", y="exact", label="component", caption=caption))
        listed = edges.head(max(_EDGES_LISTED, min(self.size, _EDGES_DRAWN)))
        listed = listed.assign(**{"in the circuit": listed.component.isin(cast(CircuitScores, scores).circuit.edges)})
        about = f"The strongest {len(listed)}. An effect is the estimated share of the gap; exact is measured."
        return [*views, Table("Edges", listed, about), Table("Nodes", nodes)]

    def profiled(self, scores: Scores) -> pd.DataFrame:
        return scores.tables["nodes"]


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedView(_CircuitView):
    kept: Tensor
    """The numbers of the edges on a path to the logits; the strongest first, if they have scores."""

    def finding(self, scores: Scores) -> str:
        return _finding(scores.summary, _controls(scores))

    def views(self, scores: Scores) -> list[View]:
        graph, proof = self.graph, _controls(scores)
        return [
            figures.bars("Faithfulness", proof, x="kind", y="faithfulness"),
            Table("The circuit beside its controls", proof, _PROOF),
            _diagram(graph, [self.kept], proof[:1], {}, 0, None),
            Table("Edges", pd.DataFrame({"component": [graph.names[n] for n in self.kept[:_EDGES_DRAWN].tolist()]})),
            *_areas(scores),
        ]


def _areas(scores: Scores) -> list[View]:
    if "areas" not in scores.tables:
        return []
    points = scores.tables["areas"]
    points = points.assign(ranking=points.ranking.map({"absolute": "absolute (CMD)", "signed": "signed (CPR)"}))
    return [
        figures.lines("CMD and CPR", points, x="fraction", y="faithfulness", by="ranking", log_x=True, caption=_AREAS)
    ]


def _controls(scores: Scores) -> pd.DataFrame:
    return scores.to_frame().rename(columns={"component": "kind", "effect": "faithfulness"})


def _finding(summary: Mapping[str, Any], proof: pd.DataFrame) -> str:
    own, random, rest = (row for _, row in proof.iterrows())
    size = f"{summary['edges']:,} of {summary['graph_edges']:,} edges, through {counted(len(summary['heads']), 'head')}"
    measured = f"a faithfulness of {with_interval(own.faithfulness, own.low, own.high)}"
    text = f"This circuit of {size}, has {measured}"
    if "target" in summary:
        text = (
            f"The smallest circuit found to reach {number(summary['target'])} has {size}, and {measured} on "
            f"{counted(summary['examples'], 'pair')} that did not rank its edges"
        )
    text += f"; its accuracy is {percent(own.accuracy)}." if "accuracy" in own else "."
    text += (
        f" A random circuit of that size has {number(round(random.faithfulness, 3))}, and the model without the "
        f"circuit {number(round(rest.faithfulness, 3))}."
    )
    if "cmd" not in summary:
        return text
    whose = "" if "target" in summary else "With all edges ranked by the file's scores, "
    return f"{text} {whose}CMD is {number(summary['cmd'], 2)} and CPR is {number(summary['cpr'], 3)}."


def _diagram(
    graph: Graph, kept: Sequence[Tensor], sizes: pd.DataFrame, effects: Mapping[int, float], chosen: int, curve: Any
) -> Diagram:
    owners = [graph.senders[int(column.int().argmax())] for column in graph.inputs.T[:-1]] + ["logits"]

    def link(edge: int) -> dict[str, Any]:
        reader, sender = graph.edges[edge].tolist()
        return {
            "from": graph.senders[sender],
            "to": owners[reader],
            "name": graph.names[edge],
            "effect": effects.get(edge),
        }

    steps = [
        {
            "size": row.edges,
            "faithfulness": row.faithfulness,
            "count": len(numbers),
            "links": numbers[:_EDGES_DRAWN].tolist(),
        }
        for row, numbers in zip(sizes.itertuples(), kept, strict=True)
    ]
    links = {edge: link(edge) for step in steps for edge in step["links"]}
    layers = [graph.senders[stage.senders] or ["logits"] for stage in graph.stages]
    caption = (
        "Layers run upwards, from the embeddings to the logits. Select a head to see all its inputs and outputs. Edges "
        "on no path from an embedding to the logits change nothing, and are never drawn."
    ) + " Thicker edges are stronger; blue ones help, and orange ones work against the answer." * bool(effects)
    return Diagram("The circuit", layers, links, steps, chosen, curve, caption)
