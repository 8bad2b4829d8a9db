"""Running a model yourself, with edits in place."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from interp.backends.backend import Backend, choose_backend
from interp.backends.hooks import check_editable
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.edits.checks import check_operation
from interp.edits.edit import BoundEdit, Edit, edit_list
from interp.edits.operations import Mean
from interp.edits.positions import prompt_ends
from interp.edits.writes import Pass, SourceRun, apply_writes
from interp.errors import InputError, shown
from interp.measure.bind import bind
from interp.measure.recording import source_run, source_sites
from interp.models.adoption import as_model, redirected
from interp.models.calls import followed
from interp.models.describe import describe, sample_weight
from interp.models.feed import Feed
from interp.models.hooks import OWN_FEED, attached
from interp.models.lens import Model
from interp.models.sites import Site


@contextmanager
def edited(model: Model, *edits: Edit | Iterable[Edit], data: Batch | None = None) -> Iterator[Model]:
    """Make some edits in every call of the model inside a `with` block, generation included.

    Args:
        model: The model to edit.
        edits: Each an `Edit`; they are made in order. Negative positions count back from the end of each row's prompt,
            so `"last"` is never a generated token.
        data: The examples that named positions, and a `Mean` with no reference, refer to. With it, with a source run,
            or with a vector for each example, row `n` of each call is example `n`.

    Returns:
        A context manager.
    """
    with editing(model, [edit for given in edits for edit in edit_list(given)], False, data):
        yield model


@contextmanager
def editing(given: Model, edits: Sequence[Edit], moving_end: bool, data: Batch | None = None) -> Iterator[None]:
    """With `moving_end`, negative positions count back from the newest token, while generating too."""
    model = as_model(given)
    data = None if data is None else for_model(data, model)
    backend = _backend(model, edits, data)
    config, bound = backend.config, bind(backend, data, edits)
    known = None if data is None else data.feed(config, backend.device)
    sources = {source: source_run(backend, source, read) for source, read in source_sites(bound).items()}
    at_site: dict[Site, list[BoundEdit]] = {}
    for edit in bound:
        for site in dict.fromkeys(part.site for part in edit.components):
            at_site.setdefault(site, []).append(edit.only(part for part in edit.components if part.site == site))
    tokens = torch.zeros(1, min(2, config.n_ctx), dtype=torch.long, device=backend.device)
    check_editable(model, config, Feed(tokens, tokens, tokens[:, 0], tokens if config.has_encoder else None), at_site)

    def visit(site: Site, value: Tensor) -> Tensor:
        feed, positions = calls.layout(site.on_source, value.shape[0], value.shape[1], value.device)
        if OWN_FEED.get() is None:
            for edit in at_site[site]:
                check_operation(edit, config, len(value))
            if known is not None and any(edit.names for edit in at_site[site]):
                feed = _with_spans(feed, known)
        if site.kind == "pattern":
            feed = _with_keys(site, feed, positions, value.shape[3])
        read = {source: _for_examples(sources[source], feed) for source in source_sites(at_site[site])}
        return apply_writes(Pass(config, feed, read).writes(at_site[site]), site, value, positions)

    with followed(model, config, moving_end) as calls, attached(model, at_site, visit), redirected(given, model):
        yield


def _with_spans(feed: Feed, known: Feed) -> Feed:
    """A span of other prompts would be other tokens."""
    own, theirs = (prompt_ends(each, known.source is not None) for each in (feed, known))
    if not torch.equal(own, theirs):
        raise InputError(
            f"inside edited(..., data=), the model must be run on those {len(theirs)} prompts, in order and tokenised "
            f"alike; they have {shown(theirs.tolist())} tokens, but these have {shown(own.tolist())}"
        )
    return replace(feed, spans=known.spans, span_rows=known.span_rows)


def _backend(model: Model, edits: Sequence[Edit], data: Batch | None) -> Backend:
    """For the means and source runs, if there are any."""
    operations = [edit.operation for edit in edits]
    batches: list[Batch | None] = [op.reference if isinstance(op, Mean) else op.source_batch for op in operations]
    if given := [batch for batch in (*batches, data) if batch is not None]:
        return choose_backend(model, for_model(max(given, key=lambda batch: batch.prompts.shape[1]), model))
    return Backend(describe(model), sample_weight(model).device, model)


def _for_examples(run: SourceRun, feed: Feed) -> SourceRun:
    examples = feed.numbered()
    if int(examples.max()) >= len(run.feed.tokens):
        raise InputError(f"the edit's source has {len(run.feed.tokens)} examples, but more are being run")
    return run.for_rows(examples)


def _with_keys(site: Site, feed: Feed, queries: Tensor, keys: int) -> Feed:
    """A pattern's keys must stand at their own positions."""
    if site.stack == "cross" and (feed.source is None or feed.source.shape[1] != keys):
        return replace(feed, source=feed.tokens.new_zeros(len(feed.tokens), keys))
    width = feed.side(site.keys_on_source).shape[1]
    columns = torch.arange(width - queries.shape[1], width, device=queries.device)
    if keys != width or (site.stack != "cross" and ((queries >= 0) & (queries != columns)).any()):
        raise InputError(
            "an attention pattern cannot be edited in rows that are padded on the left, or past a sliding window's "
            "cache; run one prompt at a time, without a KV cache"
        )
    return feed
