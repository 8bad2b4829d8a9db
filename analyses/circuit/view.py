"""How a circuit and its proof are shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
from torch import Tensor

from analyses.circuit.faithfulness import ROUNDING
from analyses.common.place_views import would_settle
from interp.models.graph import Graph
from interp.report import figures
from interp.report.findings import is_one_example
from interp.report.presenter import Presenter
from interp.report.scores import CircuitScores
from interp.report.views import Diagram, Table, View
from interp.report.words import counted, number, percent, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result

_EDGES_DRAWN = 1000
_EDGES_LISTED = 200
_PROOF = (
    "Edges outside a circuit carry the corrupt run's activation. Faithfulness is 1 for the whole model and 0 for none "
    "of it. Random keeps as many edges, drawn at random; the complement keeps all but the circuit's."
)
_AREAS = (
    "The areas are over the fraction of edges: taken on a linear axis, though drawn on a log one. CMD "
    "lies between 1 and the curve by absolute score; 0 is best. CPR lies under the curve by signed score, helpful "
    "edges first; higher is better, and it passes 1 when leaving out the harmful edges beats the whole model."
)
_ESTIMATES = (
    "Each effect is an estimate of the share of the gap, from gradients on the validation pairs, so exact is False. "
    "Low and high say only how the estimate varies between pairs. Measured is from patching it alone, on other pairs."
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

    def finding(self, scores: Result) -> str:
        summary = scores.summary
        proof = scores.tables["controls"]
        chosen = (
            f"The circuit has {_size(summary)}. It is the smallest found to reach a faithfulness of "
            f"{number(summary['target'])} on {counted(summary['validation_examples'], 'validation pair')}."
        )
        measured = f"On {counted(summary['examples'], 'held-out pair')} it has {_faithfulness(proof)}."
        verdict = _against_target(scores.effects.take([0]), summary["target"])
        return " ".join([chosen, measured, verdict, _beside_controls(scores.effects), *_areas_sentence(summary)])

    def views(self, scores: Result) -> list[View]:
        edges = scores.to_frame()
        nodes = scores.tables["nodes"]
        curve = scores.tables["faithfulness"]
        own = curve[(curve.kind == "circuit") & (curve.edges > 0)]
        kept = [self.graph.connected_top(self.ranked, count) for count in own.edges]
        plot = figures.lines("", curve[curve.edges > 0], x="edges", y="faithfulness", by="kind", log_x=True)
        effects = dict(zip(self.ranked.tolist(), edges.effect.tolist(), strict=True))
        chosen = list(own.edges).index(self.size)
        diagram = _diagram(self.graph, kept, own, effects, chosen, plot.figure)
        views: list[View] = [diagram, Table("The circuit beside its controls", scores.tables["controls"], _PROOF)]
        searched = "On the validation pairs, which ranked the edges too. The fewest that reach the target were kept."
        views += [*_areas(scores), Table("The sizes that were tried", scores.tables["search"], searched)]
        for name, table in (("edges", edges), ("nodes", nodes)):
            shown = table.dropna(subset="measured").rename(columns={"effect": "estimate"})
            caption = (
                f"The top {len(shown)}, each patched alone from the corrupt run on the held-out pairs: the share of "
                "the gap that is lost."
            )
            title = f"Estimate against truth: {name}"
            views.append(figures.scatter(title, shown, x="estimate", y="measured", label="component", caption=caption))
        listed = edges.head(max(_EDGES_LISTED, min(self.size, _EDGES_DRAWN)))
        circuit = cast(CircuitScores, scores).circuit
        listed = listed.assign(**{"in the circuit": listed.component.isin(circuit.edges)})
        about = f"The {len(listed)} with the largest estimates. {_ESTIMATES}"
        return [*views, Table("Edges", listed, about), Table("Nodes", nodes, _ESTIMATES)]

    def head_effects(self, scores: Result) -> pd.DataFrame:
        return scores.tables["nodes"]


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedView(_CircuitView):
    kept: Tensor
    """The numbers of the edges on a path to the logits; the strongest first, if they have scores."""

    def finding(self, scores: Result) -> str:
        measured = f"This circuit of {_size(scores.summary)}, has {_faithfulness(_controls(scores))}."
        return " ".join([measured, _beside_controls(scores.effects), *_areas_sentence(scores.summary)])

    def views(self, scores: Result) -> list[View]:
        graph = self.graph
        proof = _controls(scores)
        return [
            figures.bars("Faithfulness", proof, x="kind", y="faithfulness"),
            Table("The circuit beside its controls", proof, _PROOF),
            _diagram(graph, [self.kept], proof[:1], {}, 0, None),
            Table("Edges", pd.DataFrame({"component": [graph.names[n] for n in self.kept[:_EDGES_DRAWN].tolist()]})),
            *_areas(scores),
        ]


def _areas(scores: Result) -> list[View]:
    if "areas" not in scores.tables:
        return []
    points = scores.tables["areas"]
    points = points.assign(ranking=points.ranking.map({"absolute": "absolute (CMD)", "signed": "signed (CPR)"}))
    if scores.summary["areas_as_in_mib"]:
        caption = f"The MIB benchmark's two areas. {_AREAS}"
    else:
        caption = f"Over this model's own {scores.summary['graph_edges']:,} edges, which are not MIB's. {_AREAS}"
    return [
        figures.lines("CMD and CPR", points, x="fraction", y="faithfulness", by="ranking", log_x=True, caption=caption)
    ]


def _controls(scores: Result) -> pd.DataFrame:
    return scores.to_frame().rename(columns={"component": "kind", "effect": "faithfulness"})


def _size(summary: Mapping[str, Any]) -> str:
    return f"{summary['edges']:,} of {summary['graph_edges']:,} edges, through {counted(len(summary['heads']), 'head')}"


def _faithfulness(proof: pd.DataFrame) -> str:
    own = proof.iloc[0]
    text = f"a faithfulness of {with_interval(own.faithfulness, own.low, own.high)}"
    return f"{text} and an accuracy of {percent(own.accuracy)}" if "accuracy" in own else text


def _against_target(faithfulness: Effects, target: float) -> str:
    least = target - ROUNDING
    shown = verdicts.judge(faithfulness)
    if shown.above(least)[0]:
        return "So it reaches the target there too."
    if shown.below(least)[0]:
        return "So it falls short of the target there."
    needed = verdicts.examples_needed(faithfulness, lambda shown: shown.apart_from(least))
    return f"Whether it reaches the target there is unclear{would_settle(needed, 'held-out pairs')}."


def _beside_controls(effects: Effects) -> str:
    """The rows are the circuit, a random one, and the complement."""
    random = number(round(effects.mean[1], 3))
    rest = number(round(effects.mean[2], 3))
    text = f"A random circuit of that size has {random}, and the model without the circuit {rest}."
    lead = effects.take([0]).less(effects.take([1]))
    if verdicts.judge(lead).above()[0] or is_one_example(effects):
        return text
    needed = verdicts.examples_needed(lead, verdicts.Shown.above)
    return f"{text} The circuit is not shown to beat the random one{would_settle(needed, 'pairs')}."


def _areas_sentence(summary: Mapping[str, Any]) -> list[str]:
    if "cmd" not in summary:
        return []
    whose = "" if "target" in summary else "With all edges ranked by the file's scores, "
    graph = "" if summary["areas_as_in_mib"] else ", over other edges than MIB's"
    return [f"{whose}CMD is {number(summary['cmd'], 2)} and CPR is {number(summary['cpr'], 3)}{graph}."]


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
    )
    if effects:
        caption += (
            " Widths and colours are estimates: thick is strong, blue helps, and orange works against the answer."
        )
    return Diagram("The circuit", layers, links, steps, chosen, curve, caption)
