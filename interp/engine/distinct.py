"""The layout of a causal decoder's whole run: tokens that must come out alike are computed once, and padding never."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from torch import Tensor

from interp.config import Config
from interp.data import PAD
from interp.engine.layout import Grid, picked
from interp.sites import Site

Numbers = NDArray[np.int64]

_GATHERING = 300
"""What sharing costs for each token and layer, in multiplications for each feature of the stream. A layer takes
about 12 for each feature squared, 3 of them for its queries, keys and values."""


def prefix_owners(marks: Numbers) -> Numbers:
    """For each `[row, position]`, one row that has the same marks up to there, and the same one for all that have."""
    order = np.lexsort(marks.T[::-1])
    differs = np.logical_or.accumulate(marks[order[1:]] != marks[order[:-1]], axis=1)
    first = np.zeros_like(marks)
    first[1:] = np.maximum.accumulate(differs * np.arange(1, len(marks))[:, None], axis=0)
    owners = np.empty_like(marks)
    owners[order] = order[first]
    return owners


@dataclass(frozen=True, eq=False)
class Distinct:
    """Activations are `[cell, ...]`, and a cell stands for all tokens of one kind.

    On entering the first block, tokens are of a kind if they are the same token at the same position. From its
    attention on, only if all before them is the same too. They leave the last block as a plain grid.
    """

    places: Int[Tensor, " cell"]
    """A token of each cell, in the flattened `[row, position]`."""
    slots: Int[Tensor, "row position"]
    """The cell of each token. For padding it is any cell, whose value there is never used."""
    grid: Grid
    """Its callback is shown the sites that it watches, as whole rows, and cannot change them."""
    later: "Distinct | None" = None

    start = 0
    padding = None

    @classmethod
    def of(cls, config: Config, tokens: Int[Tensor, "row position"], grid: Grid) -> "Distinct | None":
        """The first block's cells, or None if sharing would not repay the gathering of rows for attention."""
        if not config.pads_freely or config.n_layers == 1:
            return None

        def cells(places: Numbers, slots: Numbers, later: "Distinct | None" = None) -> "Distinct":
            moved = partial(torch.as_tensor, device=tokens.device)
            return cls(moved(places), moved(slots).view_as(tokens), grid, later)

        ids, positions = tokens.cpu().numpy(), np.arange(tokens.shape[1])
        by_token = _numbered(np.maximum(ids, 0) * len(positions) + positions)
        owners = (prefix_owners(ids) * len(positions) + positions).ravel()
        own = (owners == np.arange(ids.size)) & (ids != PAD).ravel()
        saved = 3 * (ids.size - len(by_token[0])) + 12 * (config.n_layers - 1) * (ids.size - own.sum())
        if saved * config.d_model < _GATHERING * config.n_layers * ids.size:
            return None
        return cells(*by_token, cells(np.flatnonzero(own), (own.cumsum() - 1)[owners]))

    def at(self, site: Site, value: Tensor) -> Tensor:
        if self.watches(site):
            self.grid.at(site, picked(value, self.slots))
        return value

    def watches(self, site: Site) -> bool:
        return self.grid.watches(site)

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return picked(value, self.slots)

    def as_queries(self, value: Tensor) -> Tensor:
        return picked(value, self.slots)

    def from_queries(self, rows: Tensor) -> Tensor:
        return picked(rows.flatten(0, 1), self.places)

    def onward(self, last: bool) -> "Distinct | Grid":
        return self.grid.onward(last) if last else self.later or self

    def narrow(self, value: Tensor, to: "Distinct | Grid") -> Tensor:
        if isinstance(to, Grid):
            return picked(value, self.slots[:, to.start :])
        return value if to is self else picked(value, self.slots.flatten()[to.places])


def _numbered(kinds: Numbers) -> tuple[Numbers, Numbers]:
    """One place of each kind, and for each place the number of its kind."""
    _, numbers = np.unique(kinds.ravel(), return_inverse=True)
    places = np.empty(numbers.max() + 1, dtype=np.int64)
    places[numbers] = np.arange(len(numbers))
    return places, numbers
