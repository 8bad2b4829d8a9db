"""Edits laid out on one forward pass: which tokens each touches, and which rows it treats alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.batch import Batch
from interp.devices import Uploads, sent
from interp.edits.edit import BoundEdit
from interp.edits.edited_tokens import EditedTokens
from interp.edits.operations import Operation
from interp.edits.pass_positions import PassPositions
from interp.edits.positions import names_in
from interp.edits.source_run import SourceMatch, SourceRun
from interp.edits.writes import WHOLE, Index, Numbers, PrefixIds, Write, index_of
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Component, Site


@dataclass(frozen=True, eq=False)
class Pass:
    """A forward pass that is to be edited. It works out once what many edits have in common."""

    config: Config
    feed: Feed
    sources: Mapping[Batch, SourceRun] = field(default_factory=dict)
    persistent: Sequence[Write] = ()
    """Made already. After them, the pass differs even from a source run on its own tokens."""

    def writes(self, edits: Iterable[BoundEdit]) -> list[Write]:
        """One for each site of each edit."""
        return [self._write(edit, site, parts) for edit in edits for site, parts in _by_site(edit.components).items()]

    def writes_of_each(self, trials: Sequence[Sequence[BoundEdit]]) -> list[list[Write]]:
        self._uploads.add(tensor for trial in trials for edit in trial for tensor in edit.operation.constants)
        return [self.writes(trial) for trial in trials]

    def _write(self, edit: BoundEdit, site: Site, parts: list[Component]) -> Write:
        operation = edit.operation
        positions = self._positions
        uploads = self._uploads
        source = None if operation.source_batch is None else self._matches[operation.source_batch]
        where = self._where(edit, site)

        changes = where
        prefix_ids: PrefixIds = (self._example_numbers,) if operation.per_example else ()
        if source is not None and _reads_other_places(edit, site, source):
            prefix_ids = (self._row_numbers,)
        elif source is not None:
            changes = where & source.differs(site)
            prefix_ids = prefix_ids or (source.tokens,)
        prefix_ids += self._named_slots(edit, site)

        def compute(x: Tensor, index: Index, row: Numbers, position: Numbers) -> Tensor:
            tokens = EditedTokens(positions, source, edit, site, index, row, position, x.shape[-1], uploads)
            return positions.masked(site, operation.apply(x, tokens), row, position)

        indices = self._indices(operation, site, parts)
        return Write(site, indices, where, changes, compute, prefix_ids, operation.selective)

    def _where(self, edit: BoundEdit, site: Site) -> Bool[Tensor, "row position"]:
        where = self._positions.slots(site.on_source, edit.positions) >= 0
        spares_bos = edit.spares_bos or (edit.means is not None and edit.means.bos)
        if spares_bos and not site.on_source:
            where[:, 0] = False
        return where

    def _indices(self, operation: Operation, site: Site, parts: list[Component]) -> Sequence[Index]:
        indices = [index_of(part) for part in parts]
        if WHOLE in indices or operation.joins_heads:
            return [WHOLE]
        if site.kind == "neurons" and len(parts) > 1 and operation.elementwise:
            return [sent([part.neuron for part in parts], self.feed.tokens.device)]
        return indices

    def _named_slots(self, edit: BoundEdit, site: Site) -> PrefixIds:
        """A name may mean other tokens in two rows that begin alike."""
        queries = (site.on_source, edit.positions)
        keys = (site.keys_on_source, edit.operation.key_positions)
        return tuple(self._positions.slots(side, indices) for side, indices in (queries, keys) if names_in(indices))

    @cached_property
    def _positions(self) -> PassPositions:
        return PassPositions(self.config, self.feed)

    @cached_property
    def _uploads(self) -> Uploads:
        return Uploads(self.feed.tokens.device)

    @cached_property
    def _matches(self) -> dict[Batch, SourceMatch]:
        return {batch: SourceMatch(self._positions, run, self.persistent) for batch, run in self.sources.items()}

    @cached_property
    def _example_numbers(self) -> Int[Tensor, "row position"]:
        return self.feed.numbered()[:, None].expand_as(self.feed.tokens)

    @cached_property
    def _row_numbers(self) -> Int[Tensor, "row position"]:
        tokens = self.feed.tokens
        return torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)


def _by_site(components: Iterable[Component]) -> dict[Site, list[Component]]:
    parts: dict[Site, list[Component]] = {}
    for part in components:
        parts.setdefault(part.site, []).append(part)
    return parts


def _reads_other_places(edit: BoundEdit, site: Site, source: SourceMatch) -> bool:
    """Whether a token may take its value from another place in the source run. Then no two rows are edited alike."""
    has_other_lengths = edit.source_openings is not None
    if has_other_lengths and (edit.positions is None or site.kind == "pattern"):
        return True
    return source.shifts(site, edit.positions)
