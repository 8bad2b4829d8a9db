"""One prompt's graph as a plotly figure, laid out as `scripts/neuron_graph.js` lays it out."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.report.figures import COLOURS, escaped, plotly_figure, ticks
from interp.report.views import NeuronGraph
from interp.report.words import number, visible

_SUPPORTS, _OPPOSES = COLOURS[:2]
_INPUTS_DRAWN = 2
_INPUTS_OF_ANSWER = 8
_LINE_WIDTHS = (0.6, 1.5, 3, 5)
_SLOT_PIXELS = 34


def to_plotly(view: NeuronGraph) -> go.Figure:
    """Each node is drawn with its strongest inputs."""
    nodes, middles = _placed(view.nodes)
    traces = [*_edge_traces(_strongest(view), nodes.set_index("node")), *_node_traces(nodes)]
    row_labels = nodes.drop_duplicates("y").sort_values("y").row_label.tolist()
    largest = number(nodes.effect[nodes.kind == "neuron"].abs().max(), 2)
    figure = plotly_figure(traces, "token and position", "layer", 130 + 40 * len(row_labels))
    figure.layout.xaxis.title.text += f"<br><sub>A neuron's area is its effect; the largest is {largest}.</sub>"
    positions = nodes.groupby("column").position.first()
    labels = [escaped(f"{visible(view.tokens[column])} at {positions[column]}") for column in middles.index]
    figure.update_xaxes(tickvals=middles.tolist(), ticktext=labels, showgrid=False, zeroline=False)
    figure.update_yaxes(ticks(row_labels), zeroline=False)
    figure.layout.width = max(760, int(300 + _SLOT_PIXELS * (nodes.x.max() + 1)))
    return figure


def _placed(nodes: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """With `x` and `y`; and the middle of each column, which is as wide as its fullest row."""
    cells = nodes.groupby(["column", "row"])
    widths = cells.size().groupby("column").max()
    middles = widths.cumsum() - widths / 2
    offsets = cells.cumcount() - (cells.node.transform("size") - 1) / 2
    return nodes.assign(x=nodes.column.map(middles) + offsets, y=nodes.row.rank(method="dense") - 1), middles


def _strongest(view: NeuronGraph) -> pd.DataFrame:
    """No neuron is left without an output."""
    edges = view.edges.sort_values("share", ascending=False)
    kinds = view.nodes.set_index("node").kind
    allowed = np.where(edges.target.map(kinds) == "answer", _INPUTS_OF_ANSWER, _INPUTS_DRAWN)
    is_main_output = (edges.groupby("source").cumcount() == 0) & (edges.source.map(kinds) == "neuron")
    return edges[(edges.groupby("target").cumcount() < allowed) | is_main_output]


def _edge_traces(edges: pd.DataFrame, places: pd.DataFrame) -> list[go.Scatter]:
    """A trace has one width, so the edges are in a few classes by their share of their target's input."""
    classes = (np.sqrt(edges.share.clip(0, 0.999)) * len(_LINE_WIDTHS)).astype(int)
    traces: list[go.Scatter] = []
    for (lowers, size), own in edges.groupby([edges.weight < 0, classes]):
        name = "lowers its target's input" if lowers else "raises its target's input"
        ends = [places.loc[own[end], ["x", "y"]].to_numpy(float) for end in ("source", "target")]
        points = np.stack([*ends, np.full_like(ends[0], np.nan)], axis=1).reshape(-1, 2)
        line = {"color": _OPPOSES if lowers else _SUPPORTS, "width": _LINE_WIDTHS[size]}
        legend = {"name": name, "legendgroup": name, "showlegend": all(trace.name != name for trace in traces)}
        style = {"mode": "lines", "line": line, "opacity": 0.4, "hoverinfo": "skip"}
        traces.append(go.Scatter(x=points[:, 0], y=points[:, 1], **style, **legend))
    return traces


def _node_traces(nodes: pd.DataFrame) -> list[go.Scatter]:
    neurons = nodes[nodes.kind == "neuron"]
    sizes = (20 * np.sqrt(neurons.effect.abs() / neurons.effect.abs().max())).fillna(0).clip(lower=6)
    supports = neurons.effect >= 0
    square = {"color": "#7b8696", "symbol": "square", "size": 8}
    groups = {
        "supports the answer": (neurons[supports], {"color": _SUPPORTS, "size": sizes[supports].tolist()}),
        "works against it": (neurons[~supports], {"color": _OPPOSES, "size": sizes[~supports].tolist()}),
        "embedding, or the answer": (nodes[nodes.kind != "neuron"], square),
    }
    return [
        go.Scatter(
            x=rows.x.to_numpy(float),
            y=rows.y.to_numpy(float),
            name=name,
            mode="markers+text",
            marker=marker | {"opacity": 1},
            text=list(map(escaped, rows.label)),
            textposition="top center",
            textfont={"size": 10},
            hovertext=list(map(escaped, rows.note)),
            hoverinfo="text",
            cliponaxis=False,
        )
        for name, (rows, marker) in groups.items()
        if len(rows)
    ]
