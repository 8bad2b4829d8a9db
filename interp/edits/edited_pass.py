"""Edits laid out on one forward pass."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.lineup import Lineup, Slots, matched
from interp.edits.operations import fitted
from interp.edits.positions import Indices, Position, bounds, from_end, from_start, names_in, prompt_ends, slots
from interp.edits.source_run import SourceRun
from interp.edits.writes import WHOLE, Index, Numbers, PrefixIds, Write, index_of
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Component, Site
from interp.models.tokens import lengths, widened


@dataclass(frozen=True, eq=False)
class Pass:
    """A forward pass that is to be edited. It works out once what many edits have in common."""

    config: Config
    feed: Feed
    sources: Mapping[Batch, SourceRun] = field(default_factory=dict)
    persistent: Sequence[Write] = ()
    """Made already. After them, the pass differs even from a source run on its own tokens."""
    _slots: dict[tuple[bool, Indices], Tensor] = field(default_factory=dict)
    _lined_up: dict[Lineup, Slots] = field(default_factory=dict)

    def writes(self, edits: Iterable[BoundEdit]) -> list[Write]:
        return [self._write(edit, *place) for edit in edits for place in self._indices(edit).items()]

    def _indices(self, edit: BoundEdit) -> dict[Site, Sequence[Index]]:
        parts: dict[Site, list[Component]] = {}
        for part in edit.components:
            parts.setdefault(part.site, []).append(part)
        found: dict[Site, Sequence[Index]] = {}
        for site, own in parts.items():
            indices = [index_of(part) for part in own]
            if WHOLE in indices or edit.operation.joins_heads:
                found[site] = [WHOLE]
            elif site.kind == "neurons" and len(own) > 1 and edit.operation.elementwise:
                found[site] = [torch.tensor([part.neuron for part in own], device=self.feed.tokens.device)]
            else:
                found[site] = indices
        return found

    def slots(self, on_source: bool, indices: Indices) -> Int[Tensor, "row position"]:
        if (on_source, indices) not in self._slots:
            self._slots[on_source, indices] = slots(self.feed, on_source, indices)
        return self._slots[on_source, indices]

    def lined_up(self, lineup: Lineup) -> Slots:
        if lineup not in self._lined_up:
            self._lined_up[lineup] = lineup.slots(self.feed)
        return self._lined_up[lineup]

    @cached_property
    def alignments(self) -> dict[Batch, "_Alignment"]:
        # A cycle would keep each chunk's source runs in memory until Python next collects garbage.
        return {batch: _Alignment(weakref.proxy(self), run) for batch, run in self.sources.items()}

    @cached_property
    def _example_marks(self) -> Tensor:
        return self.feed.numbered()[:, None].expand_as(self.feed.tokens)

    @cached_property
    def _row_marks(self) -> Tensor:
        return torch.arange(len(self.feed.tokens), device=self.feed.tokens.device)[:, None].expand_as(self.feed.tokens)

    def _write(self, edit: BoundEdit, site: Site, edited: Sequence[Index]) -> Write:
        operation, where = edit.operation, self.slots(site.on_source, edit.positions) >= 0
        if (edit.spares_bos or (edit.means and edit.means.bos)) and not site.on_source:
            where[:, 0] = False
        prefix_ids: PrefixIds = (self._example_marks,) if operation.per_example else ()
        changes = where
        if (source := operation.source_batch) is not None:
            alignment = self.alignments[source]
            lines_up = edit.source_openings is not None and (edit.positions is None or site.kind == "pattern")
            if lines_up or alignment.shifts(site, edit.positions):
                prefix_ids = (self._row_marks,)
            else:
                changes, prefix_ids = where & alignment.differs(site), prefix_ids or (alignment.tokens,)
        for side, indices in ((site.on_source, edit.positions), (site.keys_on_source, operation.key_positions)):
            prefix_ids += (self.slots(side, indices),) if names_in(indices) else ()

        def compute(x: Tensor, index: Index, row: Tensor, position: Tensor) -> Tensor:
            new = operation.apply(x, _Tokens(self, edit, site, index, row, position, x.shape[-1]))
            return self.visible(site, new, row, position)

        return Write(site, edited, where, changes, compute, prefix_ids, operation.selective)

    def visible(self, site: Site, values: Tensor, row: Numbers, position: Numbers) -> Tensor:
        """No edit of a pattern may show a query padding or the future."""
        if site.kind != "pattern":
            return values
        keys = self.slots(site.keys_on_source, None)[row]
        hides_later = self.config.causal and not site.keys_on_source
        return values * ((keys >= 0) & (keys <= position[:, None]) if hides_later else keys >= 0)


@dataclass(frozen=True, eq=False)
class _Alignment:
    """Which token of a source run stands for each token of the edited pass."""

    edited: Pass
    run: SourceRun
    _bounds: dict[tuple[bool, Indices], tuple[Tensor, Tensor]] = field(default_factory=dict)
    _matched: dict[tuple[bool, int], Tensor] = field(default_factory=dict)

    def matched(self, side: bool, opening: int) -> Int[Tensor, "row position"]:
        if (side, opening) not in self._matched:
            self._matched[side, opening] = matched(self.edited.feed, self.run.feed, side, opening)
        return self._matched[side, opening]

    def shifts(self, site: Site, indices: Indices) -> bool:
        """Whether a position stands at another place in the source run."""
        if indices is None or len(from_start(indices)) == len(indices):
            return False
        if names_in(indices):
            return not torch.equal(*self._both_bounds(site.on_source, indices))
        return not self._same_ends[site.on_source]

    def values(self, site: Site, index: Index, edit: BoundEdit, row: Numbers, position: Numbers) -> Tensor:
        """Prompts and spans are matched from their ends. A source row that lacks a token gives its nearest."""
        side, indices = site.on_source, edit.positions
        if indices is None and edit.source_openings is not None:
            opening = edit.source_openings[side]
            theirs = self.matched(side, opening)[row, position]
            after_opening = (prompt_ends(self.run.feed, side)[row] - 1).clamp(min=1, max=opening)
            position = torch.where(theirs < 0, after_opening, theirs)
        elif indices is not None and (names_in(indices) or self.shifts(site, indices)):
            slot = self.edited.slots(side, indices)[row, position]
            own, theirs = (each[row, slot] for each in self._both_bounds(side, indices))
            position = (position + theirs[:, 1] - own[:, 1]).maximum(theirs[:, 0])
        position = position.minimum(self._last[side][row]).clamp(min=0)
        recorded = self.run.activations[site][:, :, index]
        return recorded[row if self.run.rows is None else self.run.rows[row], position]

    def differs(self, site: Site) -> Bool[Tensor, "row _"]:
        """Where the two runs can differ: nowhere in a causal prefix that they share, unless it was edited."""
        if site == Site("resid_pre", 0):  # no token has read another yet
            return self._unlike(False)
        in_source, in_output = self._differences
        return in_source if site.on_source else in_output

    def _both_bounds(self, side: bool, indices: tuple[Position, ...]) -> tuple[Tensor, Tensor]:
        if (side, indices) not in self._bounds:
            self._bounds[side, indices] = bounds(self.edited.feed, side, indices), bounds(self.run.feed, side, indices)
        return self._bounds[side, indices]

    @cached_property
    def tokens(self) -> Int[Tensor, "row position"]:
        return widened(self.run.feed.tokens, self.edited.feed.tokens.shape[1])

    @cached_property
    def _last(self) -> list[Tensor]:
        return [lengths(self.run.feed.side(side)) - 1 for side in (False, True)]

    @cached_property
    def _same_ends(self) -> list[bool]:
        feeds = self.edited.feed, self.run.feed
        return [torch.equal(*(prompt_ends(feed, side) for feed in feeds)) for side in (False, True)]

    def _unlike(self, on_source: bool) -> Bool[Tensor, "row position"]:
        """The tokens that are other ones in the source run, or were edited."""
        feed = self.edited.feed
        found = widened(self.run.feed.side(on_source), feed.side(on_source).shape[1]) != feed.side(on_source)
        for write in self.edited.persistent:
            if feed.source is None or write.site.on_source == on_source:
                found |= write.changes
        return found

    @cached_property
    def _differences(self) -> tuple[Tensor, Tensor]:
        def anywhere(on_source: bool) -> Tensor:
            own, other = feed.side(on_source), self.run.feed.side(on_source)
            return (self._unlike(on_source).any(1) | (lengths(own) != lengths(other)))[:, None]

        feed = self.edited.feed
        in_input = anywhere(True)
        if not self.edited.config.causal:
            return in_input, in_input | anywhere(False)
        so_far = self._unlike(False).cummax(1).values
        return in_input, so_far if feed.source is None else so_far | in_input


@dataclass(frozen=True, eq=False)
class _Tokens:
    """The `Tokens` that an operation is handed. Each answer is worked out only if it is asked for."""

    edited: Pass
    edit: BoundEdit
    site: Site
    index: Index
    row: Numbers
    position: Numbers
    features: int

    @property
    def component(self) -> Component:
        """The whole site stands for several neurons that are edited in one call."""
        if isinstance(self.index, int):
            return Component(self.site, self.index)
        return Component(self.site, neuron=self.index.start if isinstance(self.index, slice) else None)

    @property
    def example(self) -> Numbers:
        return self.edited.feed.numbered()[self.row]

    def in_source(self) -> Tensor:
        source = self.edit.operation.source_batch
        assert source is not None
        alignment = self.edited.alignments[source]
        values = alignment.values(self.site, self.index, self.edit, self.row, self.position)
        by_start = self.edited.visible(self.site, fitted(values, self.features), self.row, self.position)
        if self.site.kind != "pattern" or self.edit.source_openings is None:
            return by_start
        return self._on_matched_keys(values, by_start, alignment, self.edit.source_openings[self.site.keys_on_source])

    def _on_matched_keys(self, pattern: Tensor, by_start: Tensor, alignment: _Alignment, opening: int) -> Tensor:
        """A source's pattern over each token's own keys, in the rows whose prompts differ in length."""
        side = self.site.keys_on_source
        keys = alignment.matched(side, opening)[self.row]
        there = (keys >= 0) & (keys < pattern.shape[1])
        moved = pattern.gather(1, keys.masked_fill(~there, 0)) * there
        moved = self.edited.visible(self.site, moved, self.row, self.position)
        lined_up = (keys != torch.arange(keys.shape[1], device=keys.device)).any(1)
        if self.edit.positions is not None and self._hides_later_keys:
            lined_up &= self._is_at(from_end(self.edit.positions))
        return torch.where(lined_up[:, None], _summing_to(moved, pattern.sum(1, keepdim=True)), by_start)

    def mean(self) -> Tensor:
        means = self.edit.means
        assert means is not None
        table = means.tables[self.site][:, self.index]
        place = self.row, self.position
        if self.edit.positions is None:
            slots = self.edited.lined_up(means.lineups[self.site.on_source])
            by_start = table.index_select(0, slots.start[place])
            by_end = table.index_select(0, slots.end[place])
            values = by_end.lerp(by_start, slots.start_weight[place][:, None].to(table.dtype))
        else:
            slot = self.edited.slots(self.site.on_source, self.edit.positions)[place]
            values = table.index_select(0, slot.clamp(min=0))
        if self.site.kind == "pattern":
            return self._on_own_keys(values, means.lineups[self.site.keys_on_source])
        return values

    def _on_own_keys(self, mean: Float[Tensor, "token slot"], lineup: Lineup) -> Float[Tensor, "token key"]:
        """A mean pattern over each token's own keys. Attention to keys that its row lacks is shared among the rest."""
        mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
        slots = self.edited.lined_up(lineup)
        weight = slots.start_weight[self.row].to(mean.dtype)
        if self._hides_later_keys and (absolute := from_start(self.edit.positions)):
            # Such a query sees only what stands before it, so its keys are counted from the start as it is.
            weight = weight.masked_fill(self._is_at(absolute)[:, None], 1)
        pattern = mean.gather(1, slots.end[self.row]).lerp(mean.gather(1, slots.start[self.row]), weight)
        if self.edit.positions is None:
            pattern = self.edited.visible(self.site, pattern, self.row, self.position)
        return _summing_to(pattern, lineup.total(mean))

    @property
    def _hides_later_keys(self) -> bool:
        return self.edited.config.causal and not self.site.keys_on_source

    def _is_at(self, chosen: Sequence[int]) -> Bool[Tensor, " token"]:
        """Whether each token is edited as one of these among the edit's positions."""
        slot = self.edited.slots(self.site.on_source, self.edit.positions)[self.row, self.position]
        flags = torch.tensor([index in chosen for index in self.edit.positions or ()], device=slot.device)
        return flags[slot]

    def keys(self) -> Bool[Tensor, "token key"]:
        return self.edited.slots(self.site.keys_on_source, self.edit.operation.key_positions)[self.row] >= 0


def _summing_to(pattern: Float[Tensor, "token key"], total: Float[Tensor, "token 1"]) -> Tensor:
    kept = pattern.sum(1, keepdim=True)
    return pattern * (total / kept.masked_fill(kept == 0, 1))
