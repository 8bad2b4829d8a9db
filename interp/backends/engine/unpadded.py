"""Prompts of unequal length under edits, with no work spent on their padding."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.layout import SharedStream, picked
from interp.backends.engine.weights import Weights
from interp.backends.replayable import RunOutput
from interp.edits.writes import Write
from interp.models.feed import Feed
from interp.models.sites import Site


def run_unpadded(w: Weights, feed: Feed, writes: Sequence[Write], record: Collection[Site]) -> RunOutput:
    """One pass of a causal decoder with one scored token a row. Only keys and values can be recorded."""
    real = feed.mask(False)
    places = real.flatten().nonzero()[:, 0]
    slots = real.flatten().cumsum(0).view_as(real) - 1
    last = feed.scored[:, 0] + real.shape[1] * torch.arange(len(real), device=real.device)
    keys: dict[Site, Tensor] = {}
    layout = _Unpadded(places, slots, last, writes, {*record, *(write.site for write in writes)}, keys)
    x = forward.decode(w, forward.embed_at(w, feed.tokens, places), layout, None, tokens=feed.tokens)
    return RunOutput(forward.unembed(w, x[:, None], feed), {site: keys[site] for site in record})


@dataclass(frozen=True, eq=False)
class _Unpadded(SharedStream):
    """A layout whose activations are `[token, ...]`."""

    places: Int[Tensor, " token"]
    """As indices into the flattened `[row, position]`."""
    slots: Int[Tensor, "row position"]
    """For each position, its entry. One that is not computed points to an arbitrary entry."""
    last: Int[Tensor, " row"]
    """The places of the scored tokens."""
    writes: Sequence[Write]
    watched: Collection[Site]
    keys: dict[Site, Float[Tensor, "row position head feature"]]
    """Filled with the keys and values as the pass runs."""

    start = 0
    padding = None

    def at(self, site: Site, value: Tensor) -> Tensor:
        width = self.slots.shape[1]
        for write in self.writes:
            if write.site == site:
                edited = value.clone()
                write.apply(value, edited, self.places // width, self.places % width)
                value = edited
        return value

    def watches(self, site: Site) -> bool:
        return site in self.watched

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        self.keys[site] = picked(value, self.slots)
        return self.keys[site]

    def taken(self, rows: Tensor) -> Tensor:
        return self.from_queries(rows)

    def as_queries(self, value: Tensor) -> Tensor:
        return picked(value, self.slots)

    def from_queries(self, rows: Tensor) -> Tensor:
        return picked(rows.flatten(0, 1), self.places)

    def onward(self, last: bool) -> "_Unpadded":
        if not last:
            return self
        rows = torch.arange(len(self.slots), device=self.slots.device)
        return replace(self, places=self.last, slots=rows[:, None].expand_as(self.slots))

    def narrow(self, value: Tensor, to: "_Unpadded") -> Tensor:
        return value if to is self else picked(value, self.slots.flatten()[to.places])
