"""How a circuit and its proof are shown."""

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from analyses.circuit import finding
from analyses.circuit.diagram import EDGES_DRAWN, diagram
from analyses.circuit.stability import RESAMPLES, STABLE
from interp.models.graph import Graph
from interp.report import figures
from interp.report.presenter import Presenter
from interp.report.views import Diagram, Table, View
from interp.results.effects import Effects
from interp.results.result import Result

_EDGES_LISTED = 200
_PROOF = (
    "Edges outside a circuit carry the corrupt run's activation. Faithfulness is 1 for the whole model and 0 for none "
    "of it. Random keeps as many edges, drawn at random; the complement keeps all but the circuit's. KL is the "
    "divergence from the whole model, in nats."
)
_OWN_EDGES = (
    f"Chosen is the share of {RESAMPLES} resamples of the validation pairs whose circuit has the edge, and a stable "
    f"edge needs {STABLE}. Removed is the faithfulness that the circuit loses without that edge alone, measured on "
    "held-out pairs, in the metric and in KL. An edge is needed if either loss is shown to be above zero, allowing for "
    "the number of edges. Edges that back each other up may each seem unneeded."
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
    of_kl: Effects
    """The faithfulness in KL of the circuit and its controls."""

    def finding(self, scores: Result) -> str:
        return finding.of_found(scores, self.of_kl)

    def views(self, scores: Result) -> list[View]:
        edges = scores.to_frame()
        nodes = scores.tables["nodes"]
        own = scores.tables["edges"]
        first = [name for name in ("component", "removed", "needed", "stable", "chosen") if name in own]
        searched = (
            "On the validation pairs, which ranked the edges too. Of so many top edges, those on a path to the logits "
            "count as edges. The fewest that reach the target were kept."
        )
        views: list[View] = [
            self._diagram(scores),
            Table("The circuit beside its controls", scores.tables["controls"], _PROOF),
            Table("The circuit's edges", own[first].join(own.drop(columns=first)).head(EDGES_DRAWN), _OWN_EDGES),
            *_areas(scores),
            Table("The sizes that were tried", scores.tables["search"], searched),
        ]
        for name, table in (("edges", edges), ("nodes", nodes)):
            shown = table.dropna(subset="measured").rename(columns={"effect": "estimate"})
            caption = (
                f"The top {len(shown)}, each patched alone from the corrupt run on the held-out pairs: the share of "
                "the gap that is lost."
            )
            title = f"Estimate against truth: {name}"
            views.append(figures.scatter(title, shown, x="estimate", y="measured", label="component", caption=caption))
        listed = edges.head(max(_EDGES_LISTED, min(scores.summary["top_edges"], EDGES_DRAWN)))
        listed = listed.assign(**{"in the circuit": listed.component.isin(own.component)})
        ranked_by = "highest learnt scores" if "score" in edges else "largest estimates"
        about = f"The {len(listed)} with the {ranked_by}. {_ESTIMATES}"
        return [*views, Table("Edges", listed, about), Table("Nodes", nodes, _ESTIMATES)]

    def _diagram(self, scores: Result) -> Diagram:
        curve = scores.tables["faithfulness"]
        size = scores.summary["top_edges"]
        sizes = curve[(curve.kind == "circuit") & ((curve.edges > 0) | (curve.top_edges == size))]
        sizes = sizes[(sizes.top_edges == size) | (sizes.edges != scores.summary["edges"])].drop_duplicates("edges")
        kept = [self.graph.connected_top(self.ranked, count) for count in sizes.top_edges]
        chosen = list(sizes.top_edges).index(size)
        own = scores.tables["edges"].set_axis(kept[chosen].tolist())
        known = {"effect": dict(zip(self.ranked.tolist(), scores.to_frame().effect.tolist(), strict=True))}
        known["stable"] = dict.fromkeys(range(len(self.graph)), False) | own.stable.to_dict()
        if "removed" in own:
            known["removed"] = own.removed.dropna().to_dict()
        plot = _curve(curve[curve.top_edges.isin(sizes.top_edges) & (curve.edges > 0)])
        return diagram(self.graph, kept, sizes, chosen=chosen, known=known, curve=plot)

    def head_effects(self, scores: Result) -> pd.DataFrame:
        return scores.tables["nodes"]


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedView(_CircuitView):
    kept: Tensor
    """The numbers of the edges on a path to the logits; the strongest first, if they have scores."""

    def finding(self, scores: Result) -> str:
        return finding.of_checked(scores, _controls(scores))

    def views(self, scores: Result) -> list[View]:
        graph = self.graph
        proof = _controls(scores)
        return [
            figures.bars("Faithfulness", proof, x="kind", y="faithfulness"),
            Table("The circuit beside its controls", proof, _PROOF),
            diagram(graph, [self.kept], proof[:1]),
            Table("Edges", pd.DataFrame({"component": [graph.names[n] for n in self.kept[:EDGES_DRAWN].tolist()]})),
            *_areas(scores),
        ]


def _curve(curve: pd.DataFrame) -> go.Figure:
    own = curve[curve.kind == "circuit"]
    in_kl = own.assign(kind="circuit, in KL", faithfulness=own.kl_faithfulness, low=own.kl_low, high=own.kl_high)
    lines = pd.concat([own, in_kl, curve[curve.kind != "circuit"]])
    return figures.lines("", lines, x="edges", y="faithfulness", by="kind", log_x=True).figure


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
