"""The packed layout of a replay: only the tokens that some edit can change, for many edits at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.backends.engine.layout import SharedStream, picked
from interp.edits.writes import Activations, Write
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class Plan:
    """What the layouts of one replay have in common."""

    cached: Activations
    """Of the run without these edits."""
    persistent: Sequence[Write]
    """Already part of the cached run, and to be made again wherever it is recomputed."""
    edits: Sequence[Sequence[Write]]
    frozen: bool
    """Whether every head keeps its cached output."""
    record: frozenset[Site]
    recorded: dict[Site, Tensor] = field(default_factory=dict)
    """`[edit, row, position, ...]`, for the edits that have begun by each site."""

    @cached_property
    def writes(self) -> Mapping[Site, list[tuple[int | None, Write]]]:
        """In the order in which they are made, each with the number of its edit, or None if it is persistent."""
        found = defaultdict(list)
        for edit, pending in [(None, self.persistent), *enumerate(self.edits)]:
            for write in pending:
                found[write.site].append((edit, write))
        return dict(found)


class Cells(SharedStream):
    """A cell is one token of one row under one edit. Activations are `[cell, ...]`, in order of edit.

    A token that is no cell keeps its cached activation. Rows that begin alike share the cells of their `owner`.
    Attention sees each pair of an edit and a row in which anything changes as a row of its own.
    """

    padding = None  # rows that could see their padding are never batched with longer ones

    def __init__(
        self,
        plan: Plan,
        dirty: Bool[Tensor, "edit row position"],
        owner: Int[Tensor, "row position"],
        first: tuple[int, int],
        outputs: Bool[Tensor, "row position"] | None = None,
        other: "Cells | None" = None,
    ) -> None:
        """`other` is a layout that meets this one in attention, and so has the same rows there."""
        self.plan, self.dirty, self.owner, self.first, self.outputs = plan, dirty, owner, first, outputs
        _, rows, self.width = dirty.shape
        own = dirty & (owner == torch.arange(rows, device=dirty.device)[:, None])
        self.edit, self.row, self.position = own.nonzero().unbind(1)
        number = own.flatten().cumsum(0).view_as(own) - 1
        self.slots = number.gather(1, owner.expand_as(own)).masked_fill(~dirty, -1)
        """The cell that holds each `[edit, row, position]`, or -1."""
        self._bounds = [0, *own.flatten(1).sum(1).cumsum(0).tolist()]
        self.start = int(self.position.min()) if len(self.edit) else 0
        self.arrange(other)

    def arrange(self, other: "Cells | None") -> None:
        """Work out the rows that attention sees."""
        rows = self.dirty.shape[1]
        self.pairs: Int[Tensor, "2 pair"] = other.pairs if other else self.dirty.any(2).nonzero().T.contiguous()
        self._pair_slots = self.slots[self.pairs[0], self.pairs[1]]
        self._pair = torch.searchsorted(self.pairs[0] * rows + self.pairs[1], self.edit * rows + self.row)
        self._gapless = len(self.edit) == self._pair_slots[:, self.start :].numel()

    def cached(self, site: Site) -> Tensor:
        return self.plan.cached[site].flatten(0, 1).index_select(0, self.row * self.width + self.position)

    def at(self, site: Site, value: Tensor) -> Tensor:
        plan = self.plan
        if plan.frozen and site.kind == "z" and self._records_inputs(site):
            value = self.cached(site)
        for edit, write in plan.writes.get(site, ()):
            span = slice(None) if edit is None else slice(*self._bounds[edit : edit + 2])
            write.apply(value[span], value[span], self.row[span], self.position[span])
        if site in plan.record:
            plan.recorded[site] = self.spread(value, self.slots, plan.cached[site].flatten(0, 1), self._places)
        return value

    def watches(self, site: Site) -> bool:
        return site in self.plan.record or site in self.plan.writes

    def known(self, site: Site) -> Tensor | None:
        if site.kind != "z":
            return None
        unchanged = site.order <= self.first or (self.plan.frozen and not self._records_inputs(site))
        return self.cached(site) if unchanged else None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        if self._gapless and not self.start:
            return value.unflatten(0, (-1, self.width))
        every = torch.cat([value, self.plan.cached[site].flatten(0, 1)])
        if value.ndim == 2:
            return picked(every, self._keys)
        heads = torch.arange(value.shape[1], device=value.device)[:, None]  # each head's keys together, for attention
        return picked(every.flatten(0, 1), self._keys[:, None] * len(heads) + heads).transpose(1, 2)

    def cached_keys(self, site: Site) -> Tensor:
        return self.as_keys(site, self.cached(site))

    def taken(self, rows: Tensor) -> Tensor:
        return rows[self.row, self.position]

    def as_queries(self, value: Tensor) -> Tensor:
        if self._gapless:
            return value.unflatten(0, (-1, self.width - self.start))
        slots = self._pair_slots[:, self.start :]  # what stands in for a token that is no cell is never read
        return picked(value, slots.clamp(min=0))

    def from_queries(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1) if self._gapless else rows[self._pair, self.position - self.start]

    def onward(self, last: bool) -> Self:
        if not last or self.outputs is None or not (self.dirty & ~self.outputs).any():
            return self
        return type(self)(self.plan, self.dirty & self.outputs, self.owner, self.first, other=self)

    def narrow(self, value: Tensor, to: "Cells") -> Tensor:
        return value if to is self else value[self.slots[to.edit, to.row, to.position]]

    @staticmethod
    def spread(value: Tensor, slots: Tensor, cached: Tensor, places: Tensor) -> Tensor:
        """`value[slot]` where there is a slot, else `cached[place]`."""
        return picked(torch.cat([value, cached]), torch.where(slots >= 0, slots, len(value) + places))

    @cached_property
    def _keys(self) -> Int[Tensor, "pair position"]:
        """Among the cells followed by the cached tokens."""
        return torch.where(self._pair_slots >= 0, self._pair_slots, len(self.row) + self._places[self.pairs[1]])

    @cached_property
    def _places(self) -> Int[Tensor, "row position"]:
        return torch.arange(self.owner.numel(), device=self.owner.device).view_as(self.owner)

    def _records_inputs(self, site: Site) -> bool:
        return any(site.at(kind) in self.plan.record for kind in ("q", "k", "v"))
