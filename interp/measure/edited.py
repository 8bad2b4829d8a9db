"""Running a model yourself, with edits in place."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from interp.arithmetic import exact
from interp.backends.backend import Backend
from interp.backends.choice import choose_backend
from interp.backends.hooked_run import check_editable
from interp.backends.on_hooks import Hooks
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.texts import Prompts, as_batch
from interp.edits.checks import check_operation
from interp.edits.edit import BoundEdit, Edit, edit_list
from interp.edits.edited_pass import Pass
from interp.edits.operations import Mean
from interp.edits.positions import prompt_ends
from interp.edits.source_run import SourceRun
from interp.edits.writes import apply_writes
from interp.errors import InputError, shown
from interp.measure.bind import bind
from interp.measure.recording import source_run, source_sites
from interp.models.adapters.calls import Calls, followed
from interp.models.adapters.compiled import running_eagerly
from interp.models.edit_target import Attach, edit_target
from interp.models.feed import GENERATED, SPEAKERS, Feed
from interp.models.hooks import OWN_FEED, PROBING
from interp.models.model import AnyModel, Model
from interp.models.sites import Site
from interp.models.turns import turn

Given = TypeVar("Given")
_OF_SPEAKER = re.compile(rf"({'|'.join(SPEAKERS)})(:\w+|[+-]\d+)?", re.IGNORECASE)


@contextmanager
def edited(model: Given, *edits: Edit | Iterable[Edit], data: Prompts | None = None) -> Iterator[Given]:
    """Make some edits in every call of the model inside a `with` block, generation included.

    Args:
        model: The model to edit. A Hugging Face model is itself edited, with torch hooks that are removed afterwards.
        edits: Each an `Edit`; they are made in order. Negative positions count back from the end of each row's prompt,
            so `"last"` is never a generated token.
        data: The examples that named columns, and a `Mean` with no reference, refer to. With it, with a source run, or
            with a vector for each example, prompt `n` of each call is example `n`, with all its beams or samples.

    Returns:
        A context manager.
    """
    with editing(model, [edit for given in edits for edit in edit_list(given)], False, data):
        yield model


@contextmanager
def editing(given: AnyModel, edits: Sequence[Edit], moving_end: bool, data: Prompts | None = None) -> Iterator[None]:
    """With `moving_end`, negative positions count back from the newest token, while generating too."""
    module = edit_target(given).module
    with turn(module):
        editor, attach = _prepared(module, edits, moving_end, data)
        with running_eagerly(), followed(module, editor.calls), attach(editor.visit):
            yield


@dataclass(frozen=True, eq=False)
class _Editor:
    """Makes the edits in whatever call of the model is under way."""

    calls: Calls
    at_site: dict[Site, list[BoundEdit]]
    sources: dict[Batch, SourceRun]
    known: Feed | None
    """The examples that the user has said the model will be run on."""
    as_examples: Callable[[Tensor], Feed]
    """The prompts of a call, in which turns can be found. The last are remembered."""

    @classmethod
    def of(cls, model: Model, edits: Sequence[Edit], moving_end: bool, data: Prompts | None) -> "_Editor":
        data = None if data is None else as_batch(data, model)
        backend = _backend(model, edits, data)
        bound = bind(backend, data, edits)
        known = None if data is None else data.feed(backend.config, backend.device)
        sources = {source: source_run(backend, source, read) for source, read in source_sites(bound).items()}
        at_site: dict[Site, list[BoundEdit]] = {}
        for edit in bound:
            for site in dict.fromkeys(part.site for part in edit.components):
                at_site.setdefault(site, []).append(edit.only(part for part in edit.components if part.site == site))

        @lru_cache(maxsize=1)
        def as_examples(prompts: Tensor) -> Feed:
            return Batch.unanswered(prompts, model.codec, model.config).feed(model.config, model.device)

        return cls(Calls(model, moving_end), at_site, sources, known, as_examples)

    def visit(self, site: Site, value: Tensor) -> Tensor:
        if PROBING.get():
            return value
        config = self.calls.model.config
        edits = self.at_site[site]
        feed, positions = self.calls.layout(site.on_source, value.shape[0], value.shape[1], value.device)
        real_keys = None
        if OWN_FEED.get() is None:
            for edit in edits:
                check_operation(edit, config, self.calls.examples(len(value)))
            feed = self._with_names(feed, [name for edit in edits for name in edit.names])
            real_keys = self.calls.real_keys(site)
        if site.kind != "pattern":
            return self._written(site, value, feed, positions)
        feed = _with_keys(site, feed, value.shape[3])
        if real_keys is None or real_keys.shape != (len(value), value.shape[3]):
            return self._written(site, value, feed, positions)
        # An edit takes each key to stand at its own position, so the padding is moved to the end and back.
        order = (~real_keys.to(value.device)).int().argsort(dim=1, stable=True)[:, None, None].expand_as(value)
        return value.scatter(3, order, self._written(site, value.gather(3, order), feed, positions))

    def _written(self, site: Site, value: Tensor, feed: Feed, positions: Tensor) -> Tensor:
        edits = self.at_site[site]
        read = {source: _for_examples(self.sources[source], feed) for source in source_sites(edits)}
        return apply_writes(Pass(self.calls.model.config, feed, read).writes(edits), site, value, positions)

    def _with_names(self, feed: Feed, names: list[str]) -> Feed:
        """With no examples to go by, a speaker's turns are read from the call's own tokens."""
        if names and self.known is not None:
            return _with_spans(feed, self.known, self.calls.examples(len(feed.tokens)))
        of_columns = [name for name in names if not _OF_SPEAKER.fullmatch(name) and name.lower() != GENERATED]
        if of_columns or not any(map(_OF_SPEAKER.fullmatch, names)) or self.calls.model.config.has_encoder:
            return feed
        if (prompts := self.calls.prompt_tokens()) is None:
            return feed
        own = self.as_examples(prompts)
        return replace(feed, spans=own.spans, span_rows=own.span_rows)


@exact
def _prepared(
    module: torch.nn.Module, edits: Sequence[Edit], moving_end: bool, data: Prompts | None
) -> tuple[_Editor, Attach]:
    """The user's hooks, and any enclosing edits, take part only in the runs that give means and sources."""
    target = edit_target(module)
    bare = target.bare()
    editor = _Editor.of(target.as_analysed() if _batches(edits) else bare, edits, moving_end, data)
    watched = editor.at_site.keys()
    _check_editable(bare, watched)
    return editor, target.attacher(bare, watched)


def _check_editable(model: Model, watched: Collection[Site]) -> None:
    tokens = torch.zeros(1, min(2, model.config.n_ctx), dtype=torch.long, device=model.device)
    source = tokens if model.config.has_encoder else None
    check_editable(model, Feed(tokens, tokens, tokens[:, 0], source), watched)


def _with_spans(feed: Feed, known: Feed, examples: int) -> Feed:
    """A span of other prompts would be other tokens."""
    own, theirs = (prompt_ends(each, known.source is not None) for each in (feed, known))
    own = own[:: len(own) // examples]
    if not torch.equal(own, theirs):
        raise InputError(
            f"inside edited(..., data=), the model must be run on those {len(theirs)} prompts, in order and tokenised "
            f"alike; they have {shown(theirs.tolist())} tokens, but these have {shown(own.tolist())}"
        )
    return replace(feed, spans=known.spans, span_rows=known[feed.numbered()].span_rows)


def _batches(edits: Sequence[Edit]) -> list[Batch | None]:
    """The examples that must be run first, for means and sources. None stands for the `data` of `edited`."""
    operations = [edit.operation for edit in edits]
    references = [operation.reference for operation in operations if isinstance(operation, Mean)]
    return [*references, *(operation.source_batch for operation in operations if operation.source_batch is not None)]


def _backend(model: Model, edits: Sequence[Edit], data: Batch | None) -> Backend:
    """For the means and source runs, if there are any."""
    if given := [batch for batch in (*_batches(edits), data) if batch is not None]:
        return choose_backend(model, for_model(max(given, key=lambda batch: batch.prompts.shape[1]), model))
    return Hooks(model, model.device)


def _for_examples(run: SourceRun, feed: Feed) -> SourceRun:
    examples = feed.numbered()
    if int(examples.max()) >= len(run.feed.tokens):
        raise InputError(f"the edit's source has {len(run.feed.tokens)} examples, but more are being run")
    return run.for_rows(examples)


def _with_keys(site: Site, feed: Feed, keys: int) -> Feed:
    """A pattern must have a key for each token so far."""
    if site.stack == "cross" and (feed.source is None or feed.source.shape[1] != keys):
        return replace(feed, source=feed.tokens.new_zeros(len(feed.tokens), keys))
    if keys != feed.side(site.keys_on_source).shape[1]:
        raise InputError(
            "an attention pattern cannot be edited with a static KV cache, or past a sliding window's; generate with "
            "use_cache=False, or with hw.generate"
        )
    return feed
