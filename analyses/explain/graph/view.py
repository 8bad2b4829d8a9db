"""How a graph is shown: its finding, its drawing, and the table of removals."""

import math
from typing import Any

import pandas as pd

from analyses.explain.graph.setting import Setting
from interp.report.views import NeuronGraph, Table, View
from interp.report.words import counted, number, visible

_OUTCOMES = {
    "probability": "the answer's probability",
    "logprob": "the answer's log-probability",
    "logit_diff": "the logit difference",
}
_LEAST_PROBABILITY = 0.001
_REMOVAL = (
    "Each row is measured. A random draw takes neurons outside the graph, at the supporting neurons' layers and "
    "positions, from the tenth that is most active there. What is kept is a share of the probability."
)
_BOS = "embed at 0"
_EMBEDDINGS = 20
"""Of a prompt with more tokens, only some embeddings are drawn."""
_STRONGEST = 8
_NEEDED = 4
_EDGES_OF_A_NODE = 12
"""The page holds so many of each node's inputs, and of its outputs."""


def finding(removal: pd.DataFrame) -> str:
    whole, without = removal.iloc[0], removal.iloc[1]
    if not without.neurons:
        return "Each neuron of the graph works against the answer."
    measure = _quoted_column(removal)
    outcome = _OUTCOMES[measure]
    change = f"takes {outcome} from {number(whole[measure], 3)} to {number(without[measure], 3)}"
    sentence = f"Removing the graph's {counted(without.neurons, 'supporting neuron')} {change}."
    random = removal[removal.removed == "random"]
    count = int(random.neurons.iloc[0])
    if not count:
        return f"{sentence} No other neuron is active at those layers and positions."
    low, middle, high = (number(value, 3) for value in random[measure].quantile([0, 0.5, 1]))
    return (
        f"{sentence} Removing {counted(count, 'random active neuron')} at the same layers and positions leaves "
        f"{middle} (the median of {len(random)} draws, which range from {low} to {high})."
    )


def _quoted_column(removal: pd.DataFrame) -> str:
    """A tiny probability, as a long answer's is, reads better as its logarithm."""
    if "logit_diff" in removal:
        return "logit_diff"
    return "probability" if removal.probability[0] >= _LEAST_PROBABILITY else "logprob"


def views(nodes: pd.DataFrame, edges: pd.DataFrame, removal: pd.DataFrame, setting: Setting) -> list[View]:
    if setting.begins_with_bos:  # attention rests there, so it reaches every neuron, as a bias does
        nodes = nodes[nodes.node != _BOS]
        edges = edges[edges.source != _BOS]
    return [_drawing(nodes, edges, setting), Table("The answer with neurons removed together", removal, _REMOVAL)]


def _drawing(nodes: pd.DataFrame, edges: pd.DataFrame, setting: Setting) -> NeuronGraph:
    hidden = _weak_embeddings(nodes, edges)
    edges = edges[~edges.source.isin(hidden)]
    as_input = edges.groupby("target").share.rank(method="first", ascending=False)
    as_output = edges.groupby("source").share.rank(method="first", ascending=False)
    strong = edges[(as_input <= _EDGES_OF_A_NODE) | (as_output <= _EDGES_OF_A_NODE)]
    placed = [_placed(node, setting) for node in nodes[~nodes.node.isin(hidden)].itertuples()]
    caption = (
        f"A neuron's size is its measured effect: the drop in {setting.metric} when it is set to "
        "zero at that position. An edge is what one node adds to another's input, through the residual stream and "
        "attention, with attention patterns and norms held fixed. Edges are not interventions, and do not show what "
        "decides where a head looks."
    )
    if setting.begins_with_bos:
        caption += " The BOS token is the same in every prompt, so its embedding is not drawn."
    if hidden:
        caption += f" Embeddings with weak edges are not drawn: {len(hidden):,} of them."
    return NeuronGraph("The graph", setting.tokens, pd.DataFrame(placed), strong.reset_index(drop=True), caption)


def _weak_embeddings(nodes: pd.DataFrame, edges: pd.DataFrame) -> list[str]:
    """Those without strong edges or a large effect, at positions that have no neuron."""
    embeddings = nodes[nodes.kind == "embedding"].set_index("node")
    if len(embeddings) <= _EMBEDDINGS:
        return []
    strength = edges[edges.source.isin(embeddings.index)].groupby("source").share.sum()
    leading = [*strength.nlargest(_STRONGEST).index, *embeddings.effect.dropna().abs().nlargest(_NEEDED).index]
    has_neuron = embeddings.position.isin(nodes.position[nodes.kind == "neuron"])
    return embeddings.index[~has_neuron & ~embeddings.index.isin(leading)].tolist()


def _placed(node: Any, setting: Setting) -> dict[str, Any]:
    layer, label = node.component.rpartition("N")[::2]
    if node.kind == "embedding":
        layer, label = "embed", ""
    elif node.kind == "answer":
        layer = "logits"
        label = (
            visible(node.token) if setting.wrong is None else f"{visible(node.token)} \u2212 {visible(setting.wrong)}"
        )
    return {
        "node": node.node,
        "kind": node.kind,
        "component": node.component,
        "label": label,
        "row": setting.row(node.component),
        "row_label": layer,
        "column": setting.column(node.component, node.position),
        "position": node.position,
        "effect": node.effect,
        "note": _note(node, setting),
    }


def _note(node: Any, setting: Setting) -> str:
    """What the page says of a selected node."""
    if node.kind == "embedding":
        name = f"The embedding at {node.position} ({visible(node.token)})."
        return name if math.isnan(node.effect) else f"{name} Hiding this token has effect {number(node.effect, 3)}."
    from_edges = node.input - node.bias - node.left_out
    parts = (
        f"{number(node.input, 3)}: {number(from_edges, 3)} from embeddings and the graph's neurons, "
        f"{number(node.left_out, 3)} from other neurons, and {number(node.bias, 3)} from biases."
    )
    if node.kind == "neuron":
        measured = f"effect {number(node.effect, 3)}, activation {number(node.activation, 3)}"
        return f"{node.node} ({visible(node.token)}): {measured}. Its input is {parts}"
    baseline = "the mean logit" if setting.wrong is None else "the wrong answer's"
    summed = f", summed over its {len(setting.answer)} tokens," if len(setting.answer) > 1 else ""
    return f"The answer's logit less {baseline}{summed} is {parts}"
