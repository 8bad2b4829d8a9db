"""Prefix sharing for a causal decoder: tokens with identical activations are computed once, and padding is skipped."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from torch import Tensor

from interp.backends.engine.layout import Grid, SharedStream, picked
from interp.models.config import Config
from interp.models.sites import Site
from interp.models.tokens import PAD

Numbers = NDArray[np.int64]

_GATHERING = 300
"""Gathering tokens into rows for attention costs as much as this many times `d_model` multiplications, for each token
and layer. The layer itself costs about 12 `d_model`², of which 3 `d_model`² are for queries, keys and values."""


def prefix_owners(keys: Numbers) -> Numbers:
    """For each `[row, position]`, a representative of the rows whose `keys` are equal up to and including there."""
    order = np.lexsort(keys.T[::-1])
    differs = np.logical_or.accumulate(keys[order[1:]] != keys[order[:-1]], axis=1)
    first = np.zeros_like(keys)
    first[1:] = np.maximum.accumulate(differs * np.arange(1, len(keys))[:, None], axis=0)
    owners = np.empty_like(keys)
    owners[order] = order[first]
    return owners


@dataclass(frozen=True, eq=False)
class Distinct(SharedStream):
    """A layout whose activations are `[distinct, ...]`, with one entry for each set of equivalent tokens.

    Before the first attention layer, tokens are equivalent if they have the same id and position. After it, their
    whole prefixes must be equal. If the last block skips early positions, its output is a plain `Grid`.
    """

    places: Int[Tensor, " distinct"]
    """For each entry, one of its tokens, as an index into the flattened `[row, position]`."""
    slots: Int[Tensor, "row position"]
    """For each token, its entry. Padding points to an arbitrary entry."""
    grid: Grid
    """Its callback sees activations as `[row, position, ...]`, and what it returns is ignored."""
    later: "Distinct | None" = None
    """The layout after the first attention layer, if this is the one before it."""

    padding = None

    @property
    def start(self) -> int:
        return self.grid.start

    @classmethod
    def of(cls, config: Config, tokens: Int[Tensor, "row position"], grid: Grid) -> "Distinct | None":
        """The layout of the first block's input, or None if sharing is impossible or would cost more than it saves.

        `tokens` are those from `grid.start` on.
        """
        if not config.pads_freely or config.n_layers == 1:
            return None

        def layout(places: Numbers, slots: Numbers, later: "Distinct | None" = None) -> "Distinct":
            moved = partial(torch.as_tensor, device=tokens.device)
            return cls(moved(places), moved(slots).view_as(tokens), grid, later)

        ids, positions = tokens.cpu().numpy(), np.arange(tokens.shape[1])
        by_token = _numbered(np.maximum(ids, 0) * len(positions) + positions)
        owners = (prefix_owners(ids) * len(positions) + positions).ravel()
        own = (owners == np.arange(ids.size)) & (ids != PAD).ravel()
        saved = 3 * (ids.size - len(by_token[0])) + 12 * (config.n_layers - 1) * (ids.size - own.sum())
        if saved * config.d_model < _GATHERING * config.n_layers * ids.size:
            return None
        return layout(*by_token, layout(np.flatnonzero(own), (own.cumsum() - 1)[owners]))

    def at(self, site: Site, value: Tensor) -> Tensor:
        if self.watches(site):
            self.grid.at(site, picked(value, self.slots))
        return value

    def watches(self, site: Site) -> bool:
        return self.grid.watches(site)

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return self.grid.as_keys(site, picked(value, self.slots))

    def taken(self, rows: Tensor) -> Tensor:
        return picked(self.grid.taken(rows).flatten(0, 1), self.places)

    def as_queries(self, value: Tensor) -> Tensor:
        return picked(value, self.slots)

    def from_queries(self, rows: Tensor) -> Tensor:
        return picked(rows.flatten(0, 1), self.places)

    def onward(self, last: bool) -> "Distinct | Grid":
        return self.grid.onward(last) if last and self.grid.first_scored else self.later or self

    def narrow(self, value: Tensor, to: "Distinct | Grid") -> Tensor:
        if isinstance(to, Grid):
            return picked(value, self.slots[:, to.start - self.start :])
        return value if to is self else picked(value, self.slots.flatten()[to.places])


def _numbered(values: Numbers) -> tuple[Numbers, Numbers]:
    """Number the distinct values. Returns one flat index of each, and the number of every element."""
    _, numbers = np.unique(values.ravel(), return_inverse=True)
    places = np.empty(numbers.max() + 1, dtype=np.int64)
    places[numbers] = np.arange(len(numbers))
    return places, numbers
