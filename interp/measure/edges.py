"""Edges over many examples, a chunk at a time, so that memory does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from zlib import crc32

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.engine.edge_routes import Routes, in_order
from interp.backends.engine.edges import EdgeRun
from interp.backends.engine.suffixes import Suffixes
from interp.data.batch import Batch
from interp.data.repeats import copies, example_numbers, fingerprint
from interp.errors import InputError
from interp.measure.journal import open_page
from interp.measure.metrics import KL, Metric
from interp.measure.reader import Reader, finite, needs_two_runs
from interp.models.graph import Graph, Mask
from interp.progress import progress_bar

CHUNK_FLOATS = 60_000_000
"""Of a chunk's inputs to readers and outputs of senders."""
_KEPT_FLOATS = 100_000_000
_LOGITS = 6_000_000
"""Several sets of edges are unembedded in one product, up to this many logits."""


@dataclass(frozen=True, eq=False)
class Estimates:
    """Running sums over examples of x, x² and x times the example's gap, where x estimates a drop in the metric.

    The last two count a repeated example as `Means.of_sums` needs.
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

        def total(logits: Tensor, clean: Tensor) -> Tensor:
            if not (value := reader.scores(logits, clean).sum()).requires_grad:
                raise InputError(f"{metric.name} has no gradient, so it cannot rank edges")
            return value

        scores, clean_logits = run.attribution(total, stops)
        scores = scores.double().cpu().unflatten(2, (-1, len(rows))).sum(2)  # a wrong answer's run is a row of its own
        clean, corrupt = (finite(reader.scores(x, clean_logits))[0] for x in (clean_logits, run.corrupt_logits))
        sums = [
            torch.stack([x.sum(1), x.square() @ counts[rows], x @ (counts[rows] * (clean - corrupt))])
            for x in (scores[graph.full], scores.sum(0))
        ]
        return [*sums, clean, corrupt]

    with progress_bar("Estimating edges", int((~done).sum())) as advance:
        chunks = _chunks(backend, graph, batch, [metric], done, len(graph.readers) + len(graph.senders))
        for rows, (edges, senders, *ends) in in_chunks(backend, chunks, work):
            found.edges.add_(edges)
            found.senders.add_(senders)
            found.clean[rows], found.corrupt[rows] = ends
            done[rows] = True
            page.keep()
            advance(len(rows))
    if not found.edges.isfinite().all():
        raise InputError(f"the gradient of {metric.name} is not finite")
    return found


@dataclass(frozen=True, eq=False)
class EdgePatcher:
    """Measures sets of edges on some pairs. Between calls it keeps the corrupt runs, as many as fit."""

    backend: Backend
    graph: Graph
    batch: Batch
    metrics: Sequence[Metric]
    _kept: dict[tuple[int, ...], tuple[Reader, EdgeRun]] = field(default_factory=dict)

    @torch.no_grad()
    def measure(self, masks: Sequence[Mask], title: str) -> Float[Tensor, "metric mask example"]:
        """The metrics when only each mask's edges carry the clean prompt, and all others the corrupt one."""
        graph, batch, metrics = self.graph, self.batch, self.metrics
        values = torch.zeros(len(metrics), len(masks), len(batch), dtype=torch.float64)
        done = torch.zeros(len(batch), dtype=torch.bool)
        routes = [Routes(graph, mask) for mask in masks]
        order = in_order(routes)

        def description() -> object:
            return fingerprint(batch), [metric.name for metric in metrics], [crc32(m.numpy().tobytes()) for m in masks]

        def work(backend: Backend, rows: Tensor) -> Tensor:
            reader, run = self._run(backend, rows)
            full = [Routes(graph, graph.full)] * (KL in metrics)  # no other metric reads the clean logits
            hidden, found = run.hidden([*full, *(routes[number] for number in order)]), []
            clean = run.logits(next(hidden)) if full else None
            each = reader.feed.scored.numel() * graph.config.outputs
            while some := list(islice(hidden, max(1, int(backend.memory_budget * _LOGITS // each)))):
                found += [reader.scores(x, x if clean is None else clean) for x in run.logits(torch.stack(some))]
            return finite(torch.stack(found, 1))[:, torch.tensor(order).argsort()]

        page = open_page({"values": values, "done": done}, description)
        width = len(graph.senders) + 2 * max(
            port.readers.stop - port.readers.start for s in graph.stages for port in s.ports
        )
        with progress_bar(title, int((~done).sum())) as advance:
            for rows, scores in in_chunks(
                self.backend, _chunks(self.backend, graph, batch, metrics, done, width), work
            ):
                values[:, :, rows], done[rows] = scores, True
                page.keep()
                advance(len(rows))
        return values

    def _run(self, backend: Backend, rows: Tensor) -> tuple[Reader, EdgeRun]:
        if short_of_memory := backend.memory_budget < self.backend.memory_budget:
            self._kept.clear()
        if (key := tuple(rows.tolist())) in self._kept:
            return self._kept[key]
        reader, run = _edge_run(backend, self.graph, self.batch, rows, self.metrics)
        floats = run.floats + sum(other.floats for _, other in self._kept.values())
        if not short_of_memory and floats <= backend.memory_budget * _KEPT_FLOATS:
            self._kept[key] = reader, run
        return reader, run


def _chunks(
    backend: Backend, graph: Graph, batch: Batch, metrics: Sequence[Metric], done: Tensor, streams: int
) -> list[Tensor]:
    """`streams` is how many tensors as wide as the residual stream are held for each token that is computed."""
    c, feed = graph.config, batch.feed(graph.config)
    computed = Suffixes.of(c, feed, feed.tokens != batch.corrupted().feed(c).tokens).mask
    share = float((computed.sum(1) / feed.mask(False).sum(1)).max())
    per_token = (share * streams + 2 * c.n_layers) * c.d_model * (1 + needs_two_runs(batch, metrics))
    chunks = batch.chunks(c, int(backend.memory_budget * min(CHUNK_FLOATS // per_token, 4096)))
    return [rows[~done[rows]] for rows in chunks if not done[rows].all()]


def _edge_run(
    backend: Backend, graph: Graph, batch: Batch, rows: Tensor, metrics: Sequence[Metric]
) -> tuple[Reader, EdgeRun]:
    assert backend.weights is not None
    chunk, two_runs = batch[rows], needs_two_runs(batch, metrics)
    clean, corrupt = (Reader(backend, side, metrics, two_runs, rows) for side in (chunk, chunk.corrupted()))
    return clean, EdgeRun(backend.weights, graph, clean.feed, corrupt.feed, clean.columns)
