"""What an edit of each neuron alone would do, to first order: attribution patching, from one backward pass."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.data.batch import Batch
from interp.data.repeats import fingerprint
from interp.edits.edit import BoundEdit
from interp.edits.writes import Pass, apply_writes
from interp.errors import InputError, option
from interp.measure.journal import open_page
from interp.measure.metrics import Metric
from interp.measure.reader import Reader, finite, needs_two_runs
from interp.measure.recording import source_run, source_sites
from interp.progress import progress_bar

_BACKWARD = 4
"""A backward pass keeps about this many times the activations that a sweep does."""


@torch.no_grad()
def estimate_neurons(backend: Backend, batch: Batch, edit: BoundEdit, metric: Metric) -> Float[Tensor, "layer neuron"]:
    """The mean change in the metric, as the gradient times what the edit does to the neuron, summed over tokens.

    The edit's components are whole layers of neurons. Only the sum over examples is kept, so memory does not grow
    with their number.
    """
    layers, two_runs = [part.site for part in edit.components], needs_two_runs(batch, [metric])
    sums = torch.zeros(len(layers), backend.config.d_mlp, dtype=torch.float64)
    done = torch.zeros(len(batch), dtype=torch.bool)

    def description() -> object:
        batches = [fingerprint(each) for each in (batch, *source_sites([edit]))]
        means = [f"{edit.means.tables[site].double().norm():.5g}" for site in layers] if edit.means else []
        spans = [batch.described.span(name).tolist() for name in edit.names]
        return batches, layers, type(edit.operation).__name__, edit.positions, means, spans, metric.name

    def work(backend: Backend, rows: Tensor) -> Tensor:
        reader = Reader(backend, batch[rows], [metric], two_runs, rows)

        def total(logits: Tensor, _: object) -> Tensor:
            scores = reader.scores(logits, logits.detach())
            finite(scores.detach())
            if not scores.requires_grad:
                raise InputError(
                    f"{metric.name} has no gradient, so it cannot rank neurons; rank them with "
                    f"{option('metric', 'logprob')}, and then measure the top ones by name"
                )
            return scores.sum()

        sources = {
            source: source_run(backend, reader.rows_of(source[rows]), read)
            for source, read in source_sites([edit]).items()
        }
        writes = Pass(backend.config, reader.feed, sources).writes([edit])
        found, changes = backend.gradients(reader.feed, layers, reader.columns, total), []
        for site in layers:
            x, gradient = found.pop(site)
            changes.append(((apply_writes(writes, site, x) - x).float() * gradient).sum((0, 1)))
        return torch.stack(changes).cpu()

    page = open_page({"sums": sums, "done": done}, description)
    smaller = replace(backend, memory_budget=backend.memory_budget / _BACKWARD / (1 + two_runs))
    chunks = [rows[~done[rows]] for rows in smaller.chunks(batch) if not done[rows].all()]
    with progress_bar("Estimating neurons", int((~done).sum())) as advance:
        for rows, more in in_chunks(backend, chunks, work):
            sums.add_(more)
            done[rows] = True
            page.keep()
            advance(len(rows))
    if not sums.isfinite().all():
        raise InputError(f"the gradient of {metric.name} is not finite; in half precision, load the model in float32")
    return sums / len(batch)
