"""Edges over many examples, a chunk at a time, so that memory does not grow with their number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.engine.edge_routes import Routes, in_order
from interp.backends.engine.edge_run import EdgeRun
from interp.backends.engine.suffixes import Suffixes
from interp.backends.on_engine import Engine
from interp.data.batch import Batch
from interp.data.repeats import copies, example_numbers
from interp.errors import InputError
from interp.measure.chunked import fill_table, sum_chunks
from interp.measure.metrics import KL, Metric
from interp.measure.reader import Reader, finite, needs_two_runs
from interp.models.graph import Graph, Mask

CHUNK_FLOATS = 60_000_000
"""Of a chunk's inputs to readers and outputs of senders."""
KEPT_FLOATS = 100_000_000
_LOGITS = 6_000_000
"""Several sets of edges are unembedded in one product, up to this many logits."""
_SETS = 16
"""And up to this many sets, since none of them can be saved before that."""


@dataclass(frozen=True, eq=False)
class Estimates:
    """Running sums over examples of x, x² and x times the example's gap, where x estimates a drop in the metric.

    The last two count a repeated example as `Means.of_sums` needs.
    """

    edges: Float[Tensor, "3 edge"]
    senders: Float[Tensor, "3 sender"]
    by_block: Float[Tensor, "block edge"]
    """The sum of x over each block of examples."""
    clean: Float[Tensor, " example"]
    corrupt: Float[Tensor, " example"]


def estimate_edges(
    backend: Backend,
    graph: Graph,
    batch: Batch,
    metric: Metric,
    stops: Sequence[float],
    blocks: Int[Tensor, " example"] | None = None,
) -> Estimates:
    """Gradients are averaged over `stops` on the way from the corrupt embeddings (0) to the clean ones (1).

    `blocks` numbers the examples that are resampled together. By default they are all one block.
    """
    membership = torch.ones(len(batch), 1) if blocks is None else torch.nn.functional.one_hot(blocks)
    counts = torch.from_numpy(copies(example_numbers(batch))).double()

    def work(backend: Backend, rows: Tensor) -> dict[str, Tensor]:
        reader, run = edge_run(backend, graph, batch, rows, [metric])

        def total(logits: Tensor, clean: Tensor) -> Tensor:
            if not (value := reader.scores(logits, clean).sum()).requires_grad:
                raise InputError(f"{metric.name} has no gradient, so it cannot rank edges")
            return value

        scores, clean_logits = run.attribution(total, stops)
        scores = scores.double().cpu().unflatten(2, (-1, len(rows))).sum(2)  # a wrong answer's run is a row of its own
        clean, corrupt = (finite(reader.scores(x, clean_logits))[0] for x in (clean_logits, run.corrupt_logits))

        def sums(x: Tensor) -> Tensor:
            return torch.stack([x.sum(1), x.square() @ counts[rows], x @ (counts[rows] * (clean - corrupt))])

        zeros = torch.zeros(len(batch), dtype=torch.float64)
        of_edges = scores[graph.full]
        return {
            "edges": sums(of_edges),
            "by_block": membership[rows].double().T @ of_edges.T,
            "senders": sums(scores.sum(0)),
            "clean": zeros.index_copy(0, rows, clean),
            "corrupt": zeros.index_copy(0, rows, corrupt),
        }

    chunks = edge_chunks(backend, graph, batch, [metric], len(graph.readers) + len(graph.senders))
    found = Estimates(**sum_chunks(backend, work, chunks, "Estimating edges"))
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
        ports = [port for stage in self.graph.stages for port in stage.ports]
        streams = len(self.graph.senders) + 2 * max(port.readers.stop - port.readers.start for port in ports)
        chunks = edge_chunks(self.backend, self.graph, self.batch, self.metrics, streams)
        shape = (len(self.metrics), len(masks), len(self.batch))
        routes = [Routes(self.graph, mask) for mask in masks]
        return fill_table(self.backend, partial(self._measure_rows, routes), chunks, shape, title)

    def _measure_rows(
        self, routes: Sequence[Routes], backend: Backend, rows: Tensor, wanted: Sequence[int]
    ) -> Iterator[tuple[int, Tensor]]:
        reader, run = self._run(backend, rows)
        order = [wanted[place] for place in in_order([routes[number] for number in wanted])]
        clean = run.logits(run.clean_hidden) if KL in self.metrics else None  # no other metric reads them
        hidden = run.hidden(routes[number] for number in order)
        logits_each = reader.feed.scored.numel() * self.graph.config.outputs
        at_once = min(_SETS, max(1, int(backend.memory_budget * _LOGITS // logits_each)))
        numbers = iter(order)
        while some := list(islice(hidden, at_once)):
            for logits in run.logits(torch.stack(some)):
                yield next(numbers), reader.scores(logits, logits if clean is None else clean)

    def _run(self, backend: Backend, rows: Tensor) -> tuple[Reader, EdgeRun]:
        if short_of_memory := backend.memory_budget < self.backend.memory_budget:
            self._kept.clear()
        if (key := tuple(rows.tolist())) in self._kept:
            return self._kept[key]
        reader, run = edge_run(backend, self.graph, self.batch, rows, self.metrics)
        floats = run.floats + sum(other.floats for _, other in self._kept.values())
        if not short_of_memory and floats <= backend.memory_budget * KEPT_FLOATS:
            self._kept[key] = reader, run
        return reader, run


def edge_chunks(backend: Backend, graph: Graph, batch: Batch, metrics: Sequence[Metric], streams: int) -> list[Tensor]:
    """`streams` is how many tensors as wide as the residual stream are held for each token that is computed."""
    c = graph.config
    feed = batch.feed(graph.config)
    computed = Suffixes.of(c, feed, feed.tokens != batch.corrupted().feed(c).tokens).mask
    share = float((computed.sum(1) / feed.mask(False).sum(1)).max())
    per_token = (share * streams + 2 * c.n_layers) * c.d_model * (1 + needs_two_runs(batch, metrics))
    if KL in metrics:  # several copies of the logits, in float64
        per_token += 8 * c.outputs * feed.scored.shape[1] / feed.tokens.shape[1]
    return list(batch.chunks(c, int(backend.memory_budget * min(CHUNK_FLOATS / per_token, 4096))))


def edge_run(
    backend: Backend, graph: Graph, batch: Batch, rows: Tensor, metrics: Sequence[Metric]
) -> tuple[Reader, EdgeRun]:
    assert isinstance(backend, Engine)
    chunk = batch[rows]
    two_runs = needs_two_runs(batch, metrics)
    clean, corrupt = (Reader(backend, side, metrics, two_runs, rows) for side in (chunk, chunk.corrupted()))
    return clean, EdgeRun(backend.weights, graph, clean.feed, corrupt.feed, clean.columns)
