"""A graph in the JSON that Neuronpedia and circuit-tracer's viewer read.

Their schema lets a node's type be any text, but the viewers know only a few. So a neuron has the type of a
transcoder's feature. Each node also has the `effect`, `input`, `bias` and `left_out` of our table, which they ignore.
"""

import hashlib
import math
import re
from typing import Any

import pandas as pd

from analyses.explain.graph.setting import ANSWER, Setting
from interp.files import json_bytes, versions
from interp.models.sites import parse_name

_SLUG_LENGTH = 40
_OWN_FIELDS = ("effect", "input", "bias", "left_out")


def to_json(nodes: pd.DataFrame, edges: pd.DataFrame, setting: Setting, probability: float) -> bytes:
    """`probability` is the answer's."""
    described = {node.node: _node(node, setting, probability) for node in nodes.itertuples()}
    ids = {name: node["node_id"] for name, node in described.items()}
    links = [
        {"source": ids[edge.source], "target": ids[edge.target], "weight": edge.weight} for edge in edges.itertuples()
    ]
    opening_state = {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": ids[ANSWER], "sg_pos": ""}
    return json_bytes(
        {"metadata": _metadata(setting), "qParams": opening_state, "nodes": list(described.values()), "links": links}
    )


def _metadata(setting: Setting) -> dict[str, Any]:
    words = "-".join(re.findall("[a-z0-9]+", setting.prompt.lower()))[:_SLUG_LENGTH].strip("-")
    digest = hashlib.sha256(repr(setting).encode()).hexdigest()[:8]
    return {
        "slug": f"{words or 'graph'}-{digest}",
        "scan": (setting.model or "custom").rpartition("/")[2],
        "prompt": setting.prompt,
        "prompt_tokens": setting.tokens,
        "schema_version": 1,
        "info": {
            "description": f"The features are MLP neurons. An effect is the drop in {setting.metric} without the node.",
            "generator": {"name": "Headwise", "version": versions()["headwise"]},
        },
    }


def _node(node: Any, setting: Setting, probability: float) -> dict[str, Any]:
    column = setting.column(node.component, node.position)
    if node.kind == "embedding":
        fields = _embedding(node, column, setting)
    elif node.kind == "neuron":
        fields = _neuron(node, column, setting)
    else:
        fields = _answer(node, column, setting, probability)
    measured = {name: value for name in _OWN_FIELDS if not math.isnan(value := getattr(node, name))}
    return {**fields, "ctx_idx": column, **measured}


def _embedding(node: Any, column: int, setting: Setting) -> dict[str, Any]:
    token = setting.token_ids[column]
    return {
        "node_id": f"E_{token}_{column}",
        "jsNodeId": f"E_{token}-{column}",
        "feature_type": "embedding",
        "feature": column,
        "layer": "E",
        "clerp": node.token,
    }


def _neuron(node: Any, column: int, setting: Setting) -> dict[str, Any]:
    part = parse_name(node.component)
    assert part is not None and part.neuron is not None
    layer, index = setting.row(node.component), part.neuron
    return {
        "node_id": f"{layer}_{index}_{column}",
        "jsNodeId": f"{layer}_{index}-{len(setting.tokens) - 1 - column}",
        "feature_type": "cross layer transcoder",
        "feature": (layer + index) * (layer + index + 1) // 2 + index,  # Cantor's pairing, in version 1 of the schema
        "layer": str(layer),
        "clerp": node.component,
        "activation": node.activation,
    }


def _answer(node: Any, column: int, setting: Setting, probability: float) -> dict[str, Any]:
    """The viewers read the probability from the label, after its first `(p=`."""
    token, layer = setting.answer_ids[0], setting.row(node.component) + 1
    label = f'"{node.token}"' if setting.wrong is None else f'"{node.token}" less "{setting.wrong}"'
    return {
        "node_id": f"{layer}_{token}_{column}",
        "jsNodeId": f"L_{token}-{column}",
        "feature_type": "logit",
        "feature": token,
        "layer": str(layer),
        "clerp": f"Output {label.replace('(p=', '(p =')} (p={probability:.3f})",
        "token_prob": probability,
        "is_target_logit": True,
    }
