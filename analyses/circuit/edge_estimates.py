"""The estimated effects of a model's edges and nodes, with the largest of them measured beside."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor

from analyses.circuit.edge_ranking import EdgeRanking, blocks_of
from analyses.common.evaluator import Evaluator
from interp.edits.edit import BoundEdit
from interp.edits.operations import Resample
from interp.measure.edges import EdgePatcher, Estimates, estimate_edges
from interp.measure.metrics import KL, LOGIT_DIFF, LOGPROB
from interp.measure.sweep import sweep
from interp.models.graph import Graph
from interp.models.sites import parse
from interp.results import intervals
from interp.results.effects import Effects
from interp.results.rows import by_size

_MEASURED_NODES = 10


def with_gradient(evaluator: Evaluator) -> Evaluator:
    """An accuracy has no gradient, and that of KL is zero on the clean prompt."""
    if not evaluator.metric.is_share_right and evaluator.metric is not KL:
        return evaluator
    evaluator.batch.check_answered("this analysis")
    return replace(evaluator, metric=LOGPROB if evaluator.batch.wrong is None else LOGIT_DIFF)


@dataclass(frozen=True, eq=False)
class Estimated:
    edges: pd.DataFrame
    """In the order of the graph."""
    nodes: pd.DataFrame
    """The largest first. Their index is their number in the graph."""
    gaps: Effects
    ranking: EdgeRanking


def estimate(evaluator: Evaluator, graph: Graph, stops: Sequence[float]) -> Estimated:
    blocks = blocks_of(evaluator)
    estimates = estimate_edges(evaluator.backend, graph, evaluator.batch, evaluator.metric, stops, blocks)
    evaluator.check_gap(estimates.clean, estimates.corrupt)
    edges = _shares(evaluator, graph.names, estimates.edges, estimates)
    nodes = _shares(evaluator, graph.senders, estimates.senders, estimates)
    gaps = Effects.of(estimates.clean - estimates.corrupt, numbers=evaluator.numbers)
    return Estimated(edges, by_size(nodes), gaps, EdgeRanking(blocks, estimates.by_block.numpy()))


def with_top_measured(
    evaluator: Evaluator, graph: Graph, edges: pd.DataFrame, nodes: pd.DataFrame, count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The top `count` edges, and the top nodes, are each patched alone from the corrupt run."""
    backend = evaluator.backend
    batch = evaluator.batch
    metrics = [evaluator.metric]

    top_edges = edges.head(count)
    masks = [graph.full & ~graph.mask(torch.tensor([number])) for number in top_edges.index]
    edges_patched = EdgePatcher(backend, graph, batch, metrics).measure(masks, "Patching the top edges")[0]

    top_nodes = nodes[~nodes.component.str.endswith("embed")].head(_MEASURED_NODES)
    corrupt = batch.corrupted()
    trials = [[BoundEdit((part,), Resample(corrupt))] for part in parse(top_nodes.component, evaluator.config)]
    runs = sweep(backend, batch, trials, metrics, corrupt=corrupt)

    def measured(top: pd.DataFrame, patched: Tensor) -> pd.DataFrame:
        clean = runs.clean[0]
        shares = evaluator.effects(list(top.component), clean - patched, gaps=clean - runs.corrupt[0]).table
        names = {"effect": "measured", "low": "measured_low", "high": "measured_high"}
        return shares[list(names)].rename(columns=names).set_axis(top.index)

    edges = edges.join(measured(top_edges, edges_patched))
    nodes = nodes.join(measured(top_nodes, runs.edited[0]))
    return edges, nodes


def _shares(evaluator: Evaluator, names: Sequence[str], sums: Tensor, estimates: Estimates) -> pd.DataFrame:
    gaps = (estimates.clean - estimates.corrupt).numpy()
    shares = intervals.Means.of_sums(sums.numpy(), gaps, evaluator.numbers)
    low, high = shares.bounds()
    return pd.DataFrame({"component": names, "effect": shares.mean + 0.0, "low": low, "high": high, "exact": False})
