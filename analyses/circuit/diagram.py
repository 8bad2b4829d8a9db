"""A circuit's diagram, at each size that was measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from interp.models.graph import Graph
from interp.report.views import Diagram

EDGES_DRAWN = 1000
_CAPTION = (
    "Layers run upwards, from the embeddings to the logits. A node's edges leave it together, and each branches off "
    "below the node that it enters. Select a head to see its inputs and outputs. Edges on no path from an embedding "
    "to the logits change nothing, and are neither drawn nor counted."
)


def diagram(
    graph: Graph,
    kept: Sequence[Tensor],
    sizes: pd.DataFrame,
    *,
    chosen: int = 0,
    known: Mapping[str, Mapping[int, Any]] | None = None,
    curve: go.Figure | None = None,
) -> Diagram:
    """`kept` has the edges at each of the `sizes`. `known` has edges' `effect`, `removed` and `stable`, by number."""
    owners = [graph.senders[int(column.int().argmax())] for column in graph.inputs.T[:-1]] + ["logits"]
    known = {"effect": {}, "removed": {}, "stable": {}, **(known or {})}

    def link(edge: int) -> dict[str, Any]:
        reader, sender = graph.edges[edge].tolist()
        ends = {"from": graph.senders[sender], "to": owners[reader], "name": graph.names[edge]}
        return ends | {name: values.get(edge) for name, values in known.items()}

    def step(row: Any, numbers: Tensor) -> dict[str, Any]:
        readers, senders = graph.edges[numbers].T.tolist()
        return {
            "size": len(numbers),
            "count": len(numbers),
            "faithfulness": row.faithfulness,
            "kl_faithfulness": row.kl_faithfulness if pd.notna(row.kl_faithfulness) else None,
            "links": numbers[:EDGES_DRAWN].tolist(),
            "inputs": dict(Counter(owners[reader] for reader in readers)),
            "outputs": dict(Counter(graph.senders[sender] for sender in senders)),
        }

    steps = [step(row, numbers) for row, numbers in zip(sizes.itertuples(), kept, strict=True)]
    links = {edge: link(edge) for edge in dict.fromkeys(edge for step in steps for edge in step["links"])}
    layers = [graph.senders[stage.senders] or ["logits"] for stage in graph.stages]
    return Diagram("The circuit", layers, links, steps, chosen, curve, _CAPTION)
