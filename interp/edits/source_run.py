"""The run that an operation takes activations from, and which of its tokens stands for each token that is edited."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.edits.edit import BoundEdit
from interp.edits.lineup import matched
from interp.edits.pass_positions import PassPositions
from interp.edits.positions import Indices, Position, bounds, from_start, names_in, prompt_ends
from interp.edits.writes import Activations, Index, Numbers, Write
from interp.models.feed import Feed
from interp.models.sites import Site
from interp.models.tokens import lengths, padded_to

_SIDES = (False, True)
"""The values of `on_source`: the decoder's rows, and the encoder's."""


@dataclass(frozen=True, eq=False)
class SourceRun:
    """The run that an operation takes activations from."""

    feed: Feed
    """With a row for each row that is edited."""
    activations: Activations
    rows: Int[Tensor, " row"] | None = None
    """Where in `activations` each row is, if not at its own number."""

    def for_rows(self, rows: Int[Tensor, " row"]) -> "SourceRun":
        return SourceRun(self.feed[rows], self.activations, rows)


@dataclass(frozen=True, eq=False)
class SourceMatch:
    """Which token of a source run stands for each token of the edited pass."""

    edited: PassPositions
    run: SourceRun
    persistent: Sequence[Write]
    """Made already in the edited pass, which therefore differs even from a source run on its own tokens."""
    _bounds: dict[tuple[bool, Indices], tuple[Tensor, Tensor]] = field(default_factory=dict)
    _matched: dict[tuple[bool, int], Tensor] = field(default_factory=dict)

    @cached_property
    def tokens(self) -> Int[Tensor, "row position"]:
        """The source run's, in rows as wide as the edited ones."""
        return padded_to(self.run.feed.tokens, self.edited.feed.tokens.shape[1])

    def matched(self, side: bool, opening: int) -> Int[Tensor, "row position"]:
        """For each token, its place in the source run, or -1 if that prompt is too short to have one."""
        if (side, opening) not in self._matched:
            self._matched[side, opening] = matched(self.edited.feed, self.run.feed, side, opening)
        return self._matched[side, opening]

    def shifts(self, site: Site, indices: Indices) -> bool:
        """Whether a position stands at another place in the source run."""
        if indices is None or len(from_start(indices)) == len(indices):
            return False
        if names_in(indices):
            return not torch.equal(*self._both_bounds(site.on_source, indices))
        return not self._same_prompt_ends[site.on_source]

    def values(self, site: Site, index: Index, edit: BoundEdit, row: Numbers, position: Numbers) -> Tensor:
        """Prompts and spans are matched from their ends. A source row that lacks a token gives its nearest."""
        side = site.on_source
        indices = edit.positions
        if indices is None and edit.source_openings is not None:
            position = self._in_whole_prompt(side, edit.source_openings[side], row, position)
        elif indices is not None and (names_in(indices) or self.shifts(site, indices)):
            position = self._in_span(side, indices, row, position)
        position = position.minimum(self._last_positions[side][row]).clamp(min=0)
        if self.run.rows is not None:
            row = self.run.rows[row]
        return self.run.activations[site][:, :, index][row, position]

    def differs(self, site: Site) -> Bool[Tensor, "row _"]:
        """Where the two runs can differ: nowhere in a causal prefix that they share, unless it was edited."""
        if site == Site("resid_pre", 0):  # no token has read another yet
            return self._changed_tokens(False)
        return self._differs_in_input if site.on_source else self._differs_in_output

    def _in_whole_prompt(self, side: bool, opening: int, row: Numbers, position: Numbers) -> Numbers:
        theirs = self.matched(side, opening)[row, position]
        last_of_prompt = prompt_ends(self.run.feed, side)[row] - 1
        after_opening = last_of_prompt.clamp(min=1, max=opening)
        return torch.where(theirs < 0, after_opening, theirs)

    def _in_span(self, side: bool, indices: tuple[Position, ...], row: Numbers, position: Numbers) -> Numbers:
        """A speaker's turns are matched from the last. The first token stands in for a turn that the source lacks."""
        slot = self.edited.slots(side, indices)[row, position]
        own, theirs = (ranges[row, slot].flip(1) for ranges in self._both_bounds(side, indices))
        back = (position[:, None] < own[:, :, 0]).sum(1).clamp(max=own.shape[1] - 1)
        their_last = ((theirs[:, :, 0] < theirs[:, :, 1]).sum(1) - 1).clamp(min=0)
        token = torch.arange(len(position), device=position.device)
        their_start, their_stop = theirs[token, back.minimum(their_last)].unbind(1)
        from_the_end = (position + their_stop - own[token, back, 1]).maximum(their_start)
        return torch.where(back > their_last, their_start, from_the_end)

    def _both_bounds(self, side: bool, indices: tuple[Position, ...]) -> tuple[Tensor, Tensor]:
        if (side, indices) not in self._bounds:
            own = bounds(self.edited.feed, side, indices)
            theirs = bounds(self.run.feed, side, indices)
            self._bounds[side, indices] = (own, theirs)
        return self._bounds[side, indices]

    @cached_property
    def _last_positions(self) -> dict[bool, Tensor]:
        return {side: lengths(self.run.feed.side(side)) - 1 for side in _SIDES}

    @cached_property
    def _same_prompt_ends(self) -> dict[bool, bool]:
        return {
            side: torch.equal(prompt_ends(self.edited.feed, side), prompt_ends(self.run.feed, side)) for side in _SIDES
        }

    def _changed_tokens(self, side: bool) -> Bool[Tensor, "row position"]:
        """Those that are other ones in the source run, or were edited."""
        feed = self.edited.feed
        own = feed.side(side)
        changed = padded_to(self.run.feed.side(side), own.shape[1]) != own
        for write in self.persistent:
            if feed.source is None or write.site.on_source == side:
                changed |= write.changes
        return changed

    def _changed_rows(self, side: bool) -> Bool[Tensor, "row 1"]:
        other_length = lengths(self.edited.feed.side(side)) != lengths(self.run.feed.side(side))
        return (self._changed_tokens(side).any(1) | other_length)[:, None]

    @cached_property
    def _differs_in_input(self) -> Bool[Tensor, "row 1"]:
        return self._changed_rows(True)

    @cached_property
    def _differs_in_output(self) -> Bool[Tensor, "row _"]:
        if not self.edited.config.causal:
            return self._differs_in_input | self._changed_rows(False)
        after_a_change = self._changed_tokens(False).cummax(1).values
        if self.edited.feed.source is None:
            return after_a_change
        return after_a_change | self._differs_in_input
