"""The answers to what an operation may ask about the tokens that it is handed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.devices import Uploads, sent
from interp.edits.edit import BoundEdit, Means
from interp.edits.lineup import Lineup
from interp.edits.operations import fitted
from interp.edits.pass_positions import PassPositions
from interp.edits.positions import from_end, from_start, names_in
from interp.edits.source_run import SourceMatch
from interp.edits.writes import Index, Numbers
from interp.models.sites import Component, Site


@dataclass(frozen=True, eq=False)
class EditedTokens:
    """The protocol `Tokens`, for one pass. Each answer is worked out only if it is asked for."""

    edited: PassPositions
    source: SourceMatch | None
    edit: BoundEdit
    site: Site
    index: Index
    row: Numbers
    position: Numbers
    features: int
    uploads: Uploads

    @property
    def component(self) -> Component:
        """The whole site stands for several neurons that are edited in one call."""
        if isinstance(self.index, int):
            return Component(self.site, self.index)
        if isinstance(self.index, slice):
            return Component(self.site, neuron=self.index.start)
        return Component(self.site)

    @property
    def example(self) -> Numbers:
        return self.edited.feed.numbered()[self.row]

    @property
    def has_sink(self) -> bool:
        return self.edited.config.extras.sinks

    def keys(self) -> Bool[Tensor, "token key"]:
        return self.edited.slots(self.site.keys_on_source, self.edit.operation.key_positions)[self.row] >= 0

    def on_device(self, constant: Tensor) -> Tensor:
        return self.uploads[constant]

    def in_source(self) -> Tensor:
        assert self.source is not None
        values = self.source.values(self.site, self.index, self.edit, self.row, self.position)
        by_start = self._masked(fitted(values, self.features))
        if self.site.kind != "pattern" or self.edit.source_openings is None:
            return by_start
        side = self.site.keys_on_source
        keys = self.source.matched(side, self.edit.source_openings[side])[self.row]
        return self._source_on_own_keys(values, by_start, keys)

    def mean(self) -> Tensor:
        means = self.edit.means
        assert means is not None
        table = means.tables[self.site][:, self.index]
        if means.positions is None:
            values = self._lined_up_mean(table, means.lineups[self.site.on_source])
        else:
            values = table.index_select(0, self._slot().clamp(min=0))
        if self.site.kind == "pattern":
            return self._mean_on_own_keys(values, means)
        return values

    def _source_on_own_keys(self, pattern: Tensor, by_start: Tensor, keys: Tensor) -> Tensor:
        """In the rows whose prompts differ in length, the source's pattern is moved to the matching `keys`."""
        has_match = (keys >= 0) & (keys < pattern.shape[1])
        moved = self._masked(pattern.gather(1, keys.masked_fill(~has_match, 0)) * has_match)
        is_moved = (keys != torch.arange(keys.shape[1], device=keys.device)).any(1)
        if self.edit.positions is not None and self.edited.hides_later_keys(self.site):
            is_moved &= self._is_at(from_end(self.edit.positions))
        moved = _summing_to(moved, pattern.sum(1, keepdim=True))
        return torch.where(is_moved[:, None], moved, by_start)

    def _lined_up_mean(self, table: Tensor, lineup: Lineup) -> Tensor:
        slots = self.edited.lined_up(lineup)
        by_start = table.index_select(0, slots.start[self.row, self.position])
        by_end = table.index_select(0, slots.end[self.row, self.position])
        weight = slots.start_weight[self.row, self.position]
        return by_end.lerp(by_start, weight[:, None].to(table.dtype))

    def _mean_on_own_keys(self, mean: Float[Tensor, "token slot"], means: Means) -> Float[Tensor, "token key"]:
        """A mean pattern over each token's own keys. Attention to keys that its row lacks is shared among the rest."""
        mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
        lineup = means.lineups[self.site.keys_on_source]
        slots = self.edited.lined_up(lineup)
        weight = slots.start_weight[self.row].to(mean.dtype)
        absolute = from_start(means.positions)
        if absolute and self.edited.hides_later_keys(self.site):
            # Such a query sees only what stands before it, so its keys are counted from the start as it is.
            weight = weight.masked_fill(self._is_at(absolute)[:, None], 1)
        by_start = mean.gather(1, slots.start[self.row])
        by_end = mean.gather(1, slots.end[self.row])
        pattern = by_end.lerp(by_start, weight)
        if means.positions is None or names_in(means.positions):  # a span's mean has keys that come later
            pattern = self._masked(pattern)
        return _summing_to(pattern, lineup.total(mean))

    def _masked(self, values: Tensor) -> Tensor:
        return self.edited.masked(self.site, values, self.row, self.position)

    def _slot(self) -> Numbers:
        """Which of the edit's positions names each token."""
        return self.edited.slots(self.site.on_source, self.edit.positions)[self.row, self.position]

    def _is_at(self, chosen: Sequence[int]) -> Bool[Tensor, " token"]:
        """Whether each token is edited as one of these among the edit's positions."""
        slot = self._slot()
        is_chosen = sent([index in chosen for index in self.edit.positions or ()], slot.device)
        return is_chosen[slot]


def _summing_to(pattern: Float[Tensor, "token key"], total: Float[Tensor, "token 1"]) -> Tensor:
    kept = pattern.sum(1, keepdim=True)
    return pattern * (total / kept.masked_fill(kept == 0, 1))
