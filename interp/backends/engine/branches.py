"""The layout of a replay whose edits come late in long prompts. They all read one set of cached keys and values.

Attention sees each row once: its cached tokens, and after them a branch for each edit, which holds the tokens that the
edit changes. A mask shows a query the cached tokens before its branch, and its own branch alone.
"""

from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backends.engine.cells import Cells
from interp.backends.engine.layout import Arrangement, picked
from interp.models.sites import Site


class Branches(Cells):
    """For a causal decoder. Branches are padded to one length, with tokens that no real query sees."""

    def arrange(self, other: "Cells | None") -> None:
        changed = self.dirty.transpose(0, 1)
        self._begins: Int[Tensor, "row edit"] = changed.byte().argmax(2)
        ends = torch.where(changed.any(2), self.width - changed.flip(2).byte().argmax(2), 0)
        self._longest, self._cached = torch.stack([(ends - self._begins).max(), self._begins.max()]).tolist()
        self._positions = self._begins[:, :, None] + torch.arange(self._longest, device=changed.device)
        slots = self.slots.transpose(0, 1).gather(2, self._positions.clamp(max=self.width - 1))
        self._branch_slots: Int[Tensor, "row token"] = slots.clamp(min=0).flatten(1)
        self._read = other if isinstance(other, Branches) else None

    @cached_property
    def arrangement(self) -> Arrangement:
        keys = self._key_layout
        rows, edits = self._begins.shape
        earlier = torch.arange(keys._cached, device=self.row.device)
        numbers = torch.arange(edits, device=self.row.device)
        replaced = earlier >= keys._begins[:, :, None]
        of_others = numbers[:, None] != numbers[:, None].expand(-1, keys._longest).flatten()
        hidden: Bool[Tensor, "row edit key"] = torch.cat([replaced, of_others.expand(rows, -1, -1)], 2)
        return Arrangement(
            queries=self._positions.flatten(1),
            keys=torch.cat([earlier.expand(rows, -1), keys._positions.flatten(1)], 1),
            hidden=hidden[:, :, None].expand(-1, -1, self._longest, -1).flatten(1, 2),
        )

    def at(self, site: Site, value: Tensor) -> Tensor:
        """Edits and records take a pattern's keys by position, so it is rearranged for them."""
        if site.kind != "pattern" or not self.watches(site):
            return super().at(site, value)
        places, visible = self._keys_by_position
        places = places[:, None].expand(-1, value.shape[1], -1)
        pattern: Float[Tensor, "cell head position"] = super().at(site, value.gather(2, places) * visible[:, None])
        return torch.zeros_like(value).scatter_add_(2, places, pattern)

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return torch.cat([self.plan.cached[site][:, : self._cached], picked(value, self._branch_slots)], 1)

    def as_queries(self, value: Tensor) -> Tensor:
        return picked(value, self._branch_slots)

    def from_queries(self, rows: Tensor) -> Tensor:
        return rows[self.row, self.edit * self._longest + self.position - self._begins[self.row, self.edit]]

    @property
    def _key_layout(self) -> "Branches":
        return self._read or self

    @cached_property
    def _keys_by_position(self) -> tuple[Int[Tensor, "cell position"], Bool[Tensor, "cell position"]]:
        """Where among its row's keys each cell finds each position, and whether it may look there."""
        keys = self._key_layout
        positions = torch.arange(self.width, device=self.row.device)
        begins = keys._begins[self.row, self.edit][:, None]
        in_branch = keys._cached + self.edit[:, None] * keys._longest + positions - begins
        visible = positions <= self.position[:, None]
        return torch.where(positions < begins, positions, in_branch) * visible, visible
