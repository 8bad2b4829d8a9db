"""Edges over many examples, a chunk at a time, so that memory does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from zlib import crc32

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.engine.edges import EdgeRun
from interp.data.batch import Batch
from interp.data.repeats import copies, example_numbers, fingerprint
from interp.errors import InputError
from interp.measure.journal import open_page
from interp.measure.metrics import Metric
from interp.measure.reader import Reader, finite, needs_two_runs
from interp.models.graph import Graph, Mask
from interp.progress import progress_bar

CHUNK_FLOATS = 100_000_000
"""Of a chunk's inputs to readers and outputs of senders, were no prefix shared."""


@dataclass(frozen=True, eq=False)
class Estimates:
    """Running sums over examples of x, x² and x times the example's gap, where x estimates a drop in the metric.

    The last two count a repeated example as `ratio_interval_from_sums` needs.
    """

    edges: Float[Tensor, "3 edge"]
    senders: Float[Tensor, "3 sender"]
    clean: Float[Tensor, " example"]
    corrupt: Float[Tensor, " example"]


def estimate_edges(backend: Backend, graph: Graph, batch: Batch, metric: Metric, stops: Sequence[float]) -> Estimates:
    """Gradients are averaged over `stops` on the way from the corrupt embeddings (0) to the clean ones (1)."""
    zeros, done = partial(torch.zeros, dtype=torch.float64), torch.zeros(len(batch), dtype=torch.bool)
    found = Estimates(zeros(3, len(graph)), zeros(3, len(graph.senders)), zeros(len(batch)), zeros(len(batch)))
    page = open_page({**vars(found), "done": done}, lambda: (fingerprint(batch), metric.name, stops))
    counts = torch.from_numpy(copies(example_numbers(batch))).double()

    def work(backend: Backend, rows: Tensor) -> list[Tensor]:
        reader, run = _edge_run(backend, graph, batch, rows, [metric])

        def total(logits: Tensor) -> Tensor:
            if not (value := reader.scores(logits, run.clean_logits).sum()).requires_grad:
                raise InputError(f"{metric.name} has no gradient, so it cannot rank edges")
            return value

        scores = torch.stack([run.attribution(total, stop) for stop in stops]).mean(0).double().cpu()
        scores = scores.unflatten(2, (-1, len(rows))).sum(2)  # a wrong answer's run is a row of its own
        ends = (run.clean_logits, run.logits(graph.full & False))
        clean, corrupt = (finite(reader.scores(logits, run.clean_logits))[0] for logits in ends)
        sums = [
            torch.stack([x.sum(1), x.square() @ counts[rows], x @ (counts[rows] * (clean - corrupt))])
            for x in (scores[graph.full], scores.sum(0))
        ]
        return [*sums, clean, corrupt]

    with progress_bar("Estimating edges", int((~done).sum())) as advance:
        for rows, (edges, senders, *ends) in in_chunks(backend, _chunks(backend, graph, batch, [metric], done), work):
            found.edges.add_(edges)
            found.senders.add_(senders)
            found.clean[rows], found.corrupt[rows] = ends
            done[rows] = True
            page.keep()
            advance(len(rows))
    if not found.edges.isfinite().all():
        raise InputError(f"the gradient of {metric.name} is not finite")
    return found


def measure_masks(
    backend: Backend, graph: Graph, batch: Batch, masks: Sequence[Mask], metrics: Sequence[Metric], title: str
) -> Float[Tensor, "metric mask example"]:
    """The metrics when only each mask's edges carry the clean prompt, and all others the corrupt one."""
    values = torch.zeros(len(metrics), len(masks), len(batch), dtype=torch.float64)
    done = torch.zeros(len(batch), dtype=torch.bool)

    def description() -> object:
        return fingerprint(batch), [metric.name for metric in metrics], [crc32(m.numpy().tobytes()) for m in masks]

    def work(backend: Backend, rows: Tensor) -> Tensor:
        reader, run = _edge_run(backend, graph, batch, rows, metrics)
        return finite(torch.stack([reader.scores(run.logits(mask), run.clean_logits) for mask in masks], 1))

    page = open_page({"values": values, "done": done}, description)
    with progress_bar(title, int((~done).sum())) as advance:
        for rows, scores in in_chunks(backend, _chunks(backend, graph, batch, metrics, done), work):
            values[:, :, rows], done[rows] = scores, True
            page.keep()
            advance(len(rows))
    return values


def _chunks(backend: Backend, graph: Graph, batch: Batch, metrics: Sequence[Metric], done: Tensor) -> list[Tensor]:
    per_token = (len(graph.readers) + len(graph.senders)) * graph.config.d_model * (1 + needs_two_runs(batch, metrics))
    chunks = batch.chunks(graph.config, int(backend.memory_budget * min(CHUNK_FLOATS // per_token, 4096)))
    return [rows[~done[rows]] for rows in chunks if not done[rows].all()]


def _edge_run(
    backend: Backend, graph: Graph, batch: Batch, rows: Tensor, metrics: Sequence[Metric]
) -> tuple[Reader, EdgeRun]:
    assert backend.weights is not None
    chunk, two_runs = batch[rows], needs_two_runs(batch, metrics)
    clean, corrupt = (Reader(backend, side, metrics, two_runs, rows) for side in (chunk, chunk.corrupted()))
    return clean, EdgeRun(backend.weights, graph, clean.feed, corrupt.feed, clean.columns)
