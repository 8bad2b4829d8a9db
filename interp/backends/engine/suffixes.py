"""A layout of each row's tokens from some point on. The keys and values of those before come from another run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.backends.engine.layout import SharedStream, picked
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class Suffixes(SharedStream):
    """Activations are `[token, ...]`, row after row. Unlike `Cells`, it can be differentiated row by row."""

    mask: Bool[Tensor, "row position"]
    keys: Mapping[Site, Tensor] = field(default_factory=dict)
    """The other run's keys and values, as `[row, position, ...]`."""

    padding = None  # rows that could see their padding are never batched with longer ones

    @staticmethod
    def of(config: Config, feed: Feed, changes: Bool[Tensor, "row position"]) -> "Suffixes":
        """In a causal decoder, nothing differs before a row's first change. What is scored is always computed."""
        if not config.pads_freely:
            return Suffixes(torch.ones_like(changes))
        return Suffixes(changes.scatter(1, feed.scored, True).cummax(1).values & feed.mask(False))

    @cached_property
    def start(self) -> int:
        return int((self._places % self.mask.shape[1]).min())

    @cached_property
    def row(self) -> Int[Tensor, " token"]:
        return self._places // self.mask.shape[1]

    @cached_property
    def position(self) -> Int[Tensor, " token"]:
        return self._places % self.mask.shape[1]

    def taken(self, rows: Tensor) -> Tensor:
        """From `[row, position, ...]` to this layout."""
        return rows[self.row, self.position]

    def as_rows(self, value: Tensor) -> Tensor:
        """The inverse of `taken`, with zeros for the other tokens."""
        rows = value.new_zeros(self.mask.numel(), *value.shape[1:])
        return rows.index_copy(0, self._places, value).unflatten(0, self.mask.shape)

    def scored(self, value: Tensor, feed: Feed) -> Tensor:
        return picked(value, self._slots.gather(1, feed.scored))

    def at(self, site: Site, value: Tensor) -> Tensor:
        return value

    def watches(self, site: Site) -> bool:
        return False

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        if len(value) == self.mask.numel():
            return value.unflatten(0, self.mask.shape)
        return self.keys[site].flatten(0, 1).index_copy(0, self._places, value).unflatten(0, self.mask.shape)

    def cached_keys(self, site: Site) -> Tensor:
        return self.keys[site]

    def as_queries(self, value: Tensor) -> Tensor:
        return picked(value, self._slots[:, self.start :])

    def from_queries(self, rows: Tensor) -> Tensor:
        return picked(rows.flatten(0, 1), self.row * rows.shape[1] + self.position - self.start)

    def onward(self, last: bool) -> Self:
        return self

    def narrow(self, value: Tensor, to: Self) -> Tensor:
        return value

    @cached_property
    def _places(self) -> Int[Tensor, " token"]:
        return self.mask.flatten().nonzero()[:, 0]

    @cached_property
    def _slots(self) -> Int[Tensor, "row position"]:
        """Where each token is. What stands in for one that is not computed is never read."""
        return (self.mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(self.mask)
