"""Activations of many examples, a chunk at a time."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.replayable import RunOutput
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.edited_pass import Pass
from interp.edits.source_run import SourceRun
from interp.errors import InputError
from interp.models.feed import Feed
from interp.models.sites import Site


def outcomes(
    backend: Backend, batch: Batch, record: Collection[Site], edits: Sequence[BoundEdit] = (), logits: bool = False
) -> Iterator[tuple[Tensor, Feed, RunOutput]]:
    """For each chunk: its row numbers, what was fed, and the outcome with the edits made."""
    work = partial(outcome_of, batch, record, edits, logits)
    return ((rows, *found) for rows, found in in_chunks(backend, chunks_for(backend, batch, record), work))


def chunks_for(backend: Backend, batch: Batch, record: Collection[Site]) -> Iterator[Tensor]:
    return backend.holding(record).chunks(batch, patterns=any(site.kind == "pattern" for site in record))


@torch.no_grad()
def outcome_of(
    batch: Batch, record: Collection[Site], edits: Sequence[BoundEdit], logits: bool, backend: Backend, rows: Tensor
) -> tuple[Feed, RunOutput]:
    feed = replace(backend.feed(batch[rows]), examples=rows.to(backend.device))
    sources = {source: source_run(backend, source[rows], read) for source, read in source_sites(edits).items()}
    writes = Pass(backend.config, feed, sources).writes(edits)
    columns = None if logits else feed.scored[:, :0]
    return feed, backend.run(feed, persistent=writes, record=record, columns=columns).outcome


def recorded(
    backend: Backend, batch: Batch, record: Collection[Site], edits: Sequence[BoundEdit] = ()
) -> dict[Site, Tensor]:
    """Each site's activations on all the examples at once, on the model's device. Padding is zero."""
    whole = batch.feed(backend.config)
    found: dict[Site, Tensor] = {}
    for rows, feed, outcome in outcomes(backend, batch, record, edits):
        for site in record:
            value = zero_at_padding(outcome.activations[site], feed.mask(site.on_source))
            features = whole.side(site.keys_on_source).shape[1] if site.kind == "pattern" else value.shape[-1]
            if site not in found:
                found[site] = value.new_zeros(*whole.side(site.on_source).shape, *value.shape[2:-1], features)
            found[site][rows, : value.shape[1], ..., : value.shape[-1]] = value
    return found


def zero_at_padding(values: Tensor, real: Tensor) -> Tensor:
    return values.masked_fill(~real.view(*real.shape, *[1] * (values.ndim - 2)), 0)


def finite_activations(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("on some example the activations are not finite; in half precision, load the model in float32")
    return values


def source_sites(edits: Iterable[BoundEdit]) -> Mapping[Batch, set[Site]]:
    """The source runs that these edits read, and at which sites."""
    found: dict[Batch, set[Site]] = {}
    for edit in edits:
        if (source := edit.operation.source_batch) is not None:
            found.setdefault(source, set()).update(part.site for part in edit.components)
    return found


def source_run(backend: Backend, source: Batch, record: Collection[Site]) -> SourceRun:
    return SourceRun(backend.feed(source), recorded(backend, source, record))
