"""What an edit of each neuron or SAE feature alone would do, to first order: attribution, from one backward pass."""

from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.data.batch import Batch
from interp.data.repeats import fingerprint
from interp.edits.edit import BoundEdit
from interp.edits.sae import SAE, tokens_at_once
from interp.edits.writes import Pass, Write, apply_writes
from interp.errors import InputError, option
from interp.measure.journal import open_page
from interp.measure.metrics import Metric
from interp.measure.reader import Reader, finite, needs_two_runs
from interp.measure.recording import source_run, source_sites
from interp.progress import progress_bar

_BACKWARD = 4
"""A backward pass keeps about this many times the activations that a sweep does."""

_Change = Callable[[Write, Tensor, Tensor], Tensor]
"""From the edit at one site, and the activation and gradient there: each unit's change in the metric."""


def estimate_neurons(backend: Backend, batch: Batch, edit: BoundEdit, metric: Metric) -> Float[Tensor, "layer neuron"]:
    """The mean change in the metric, as the gradient times what the edit does to the neuron, summed over tokens.

    The edit's components are whole layers of neurons.
    """

    def change(write: Write, x: Tensor, gradient: Tensor) -> Tensor:
        return ((apply_writes([write], write.site, x) - x).float() * gradient).sum((0, 1))

    return _mean_changes(backend, batch, edit, metric, change, backend.config.d_mlp, "neurons")


def estimate_features(
    backend: Backend, batch: Batch, sae: SAE, edit: BoundEdit, metric: Metric
) -> Float[Tensor, " feature"]:
    """The same for the removal of each feature, at the tokens that `edit` reaches."""

    def change(write: Write, x: Tensor, gradient: Tensor) -> Tensor:
        total, size = x.new_zeros(len(sae), dtype=torch.float32), tokens_at_once(sae)
        own = (each[:, :, write.indices[0]][write.where].flatten(1).float() for each in (x, gradient))
        for part, slope in zip(*(each.split(size) for each in own), strict=True):
            active, scale, _ = sae.parts(part)
            total -= (active * (slope * scale @ sae.weight("W_dec", part).T)).sum(0)
        return total

    return _mean_changes(backend, batch, edit, metric, change, len(sae), "features")[0]


@torch.no_grad()
def _mean_changes(
    backend: Backend, batch: Batch, edit: BoundEdit, metric: Metric, change: _Change, width: int, units: str
) -> Float[Tensor, "site unit"]:
    """Only the sum over examples is kept, so memory does not grow with their number."""
    at, two_runs = list(dict.fromkeys(part.site for part in edit.components)), needs_two_runs(batch, [metric])
    sums, done = torch.zeros(len(at), width, dtype=torch.float64), torch.zeros(len(batch), dtype=torch.bool)

    def description() -> object:
        batches = [fingerprint(each) for each in (batch, *source_sites([edit]))]
        means = [f"{edit.means.tables[site].double().norm():.5g}" for site in at] if edit.means else []
        spans = [batch.described.span(name).tolist() for name in edit.names]
        return batches, at, edit.operation.fingerprint, edit.positions, means, spans, metric.name

    def work(backend: Backend, rows: Tensor) -> Tensor:
        reader = Reader(backend, batch[rows], [metric], two_runs, rows)

        def total(logits: Tensor, _: object) -> Tensor:
            scores = reader.scores(logits, logits.detach())
            finite(scores.detach())
            if not scores.requires_grad:
                raise InputError(
                    f"{metric.name} has no gradient, so it cannot rank {units}; rank them with "
                    f"{option('metric', 'logprob')}, and then measure the top ones by name"
                )
            return scores.sum()

        sources = {
            source: source_run(backend, reader.rows_of(source[rows]), read)
            for source, read in source_sites([edit]).items()
        }
        writes = Pass(backend.config, reader.feed, sources).writes([edit])
        found = backend.gradients(reader.feed, at, reader.columns, total)
        return torch.stack([change(write, *found.pop(write.site)) for write in writes]).cpu()

    page = open_page({"sums": sums, "done": done}, description)
    smaller = replace(backend, memory_budget=backend.memory_budget / _BACKWARD / (1 + two_runs))
    chunks = [rows[~done[rows]] for rows in smaller.chunks(batch) if not done[rows].all()]
    with progress_bar(f"Estimating {units}", int((~done).sum())) as advance:
        for rows, more in in_chunks(backend, chunks, work):
            sums.add_(more)
            done[rows] = True
            page.keep()
            advance(len(rows))
    if not sums.isfinite().all():
        raise InputError(f"the gradient of {metric.name} is not finite; in half precision, load the model in float32")
    return sums / len(batch)
