"""Edges over many examples, a chunk at a time, so that memory does not grow with their number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data import Batch
from interp.edges.graph import Graph, Mask
from interp.edges.run import EdgeRun
from interp.errors import InputError
from interp.executor import Executor
from interp.metrics import Metric
from interp.progress import progress_bar
from interp.reader import Reader, finite, needs_two_runs

CHUNK_FLOATS = 100_000_000
"""Of a chunk's inputs to readers and outputs of senders, were no prefix shared."""


@dataclass(frozen=True, eq=False)
class Estimates:
    """Running sums over examples of x, x² and x times the example's gap, where x estimates a drop in the metric."""

    edges: Float[Tensor, "3 edge"]
    senders: Float[Tensor, "3 sender"]
    clean: Float[Tensor, " example"]
    corrupt: Float[Tensor, " example"]


def estimate_edges(executor: Executor, graph: Graph, batch: Batch, metric: Metric, stops: Sequence[float]) -> Estimates:
    """Gradients are averaged over `stops` on the way from the corrupt embeddings (0) to the clean ones (1)."""
    zeros = partial(torch.zeros, dtype=torch.float64)
    found = Estimates(zeros(3, len(graph)), zeros(3, len(graph.senders)), zeros(len(batch)), zeros(len(batch)))
    with progress_bar("Estimating edges", len(batch)) as advance:
        for rows, reader, run in _runs(executor, graph, batch, [metric]):

            def total(logits: Tensor, reader: Reader = reader, run: EdgeRun = run) -> Tensor:
                if not (value := reader.scores(logits, run.clean_logits).sum()).requires_grad:
                    raise InputError(f"{metric.name} has no gradient, so it cannot rank edges")
                return value

            scores = torch.stack([run.attribution(total, stop) for stop in stops]).mean(0).double().cpu()
            scores = scores.unflatten(2, (-1, len(rows))).sum(2)  # a wrong answer's run is a row of its own
            for values, logits in ((found.clean, run.clean_logits), (found.corrupt, run.logits(graph.full & False))):
                values[rows] = finite(reader.scores(logits, run.clean_logits))[0]
            gaps = (found.clean - found.corrupt)[rows]
            for sums, x in ((found.edges, scores[graph.full]), (found.senders, scores.sum(0))):
                sums += torch.stack([x.sum(1), x.square().sum(1), x @ gaps])
            advance(len(rows))
    if not found.edges.isfinite().all():
        raise InputError(f"the gradient of {metric.name} is not finite")
    return found


def measure_masks(
    executor: Executor, graph: Graph, batch: Batch, masks: Sequence[Mask], metrics: Sequence[Metric], title: str
) -> Float[Tensor, "metric mask example"]:
    """The metrics when only each mask's edges carry the clean prompt, and all others the corrupt one."""
    values = torch.zeros(len(metrics), len(masks), len(batch), dtype=torch.float64)
    with progress_bar(title, len(batch) * len(masks)) as advance:
        for rows, reader, run in _runs(executor, graph, batch, metrics):
            scores = [reader.scores(run.logits(mask), run.clean_logits) for mask in masks]
            values[:, :, rows] = finite(torch.stack(scores, 1))
            advance(len(rows) * len(masks))
    return values


def _runs(
    executor: Executor, graph: Graph, batch: Batch, metrics: Sequence[Metric]
) -> Iterator[tuple[Tensor, Reader, EdgeRun]]:
    assert executor.weights is not None
    corrupt, two_runs, c = batch.corrupted(), needs_two_runs(batch, metrics), executor.config
    per_token = (len(graph.readers) + len(graph.senders)) * c.d_model * (1 + two_runs)
    for rows in batch.chunks(c, int(executor.room * min(CHUNK_FLOATS // per_token, 4096))):
        clean, other = (Reader(executor, side[rows], metrics, two_runs) for side in (batch, corrupt))
        yield rows, clean, EdgeRun(executor.weights, graph, clean.feed, other.feed, clean.columns)
