"""The tokens that all of an analysis's prompts begin with, such as a system prompt. They are run only once."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.layout import after_opening
from interp.backends.engine.weights import Weights
from interp.data.batch import Batch
from interp.edits.writes import Activations, Write
from interp.models.feed import Feed
from interp.models.sites import Site
from interp.models.tokens import lengths

_SHORTEST = 48
"""Tokens. A shorter opening is computed again with each chunk, which costs little more than fetching it."""


@dataclass(frozen=True, eq=False)
class Opening:
    """Its activations depend on nothing but the weights and its tokens, so no chunk's result depends on another's."""

    weights: Weights
    tokens: Int[Tensor, " position"]
    _kept: dict[Site, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, weights: Weights, prompts: Int[Tensor, "row position"], device: torch.device) -> "Opening | None":
        """None if it is too short to matter. A prompt's last token is scored, and so is no part of it."""
        if not weights.config.pads_freely or prompts.shape[1] <= _SHORTEST:
            return None
        prompts = prompts[:, : int(lengths(prompts).min()) - 1]
        length = int((prompts == prompts[0]).all(0).cumprod(0).sum())
        return cls(weights, prompts[0, :length].to(device)) if length >= _SHORTEST else None

    def length_in(self, tokens: Int[Tensor, "row position"], writes: Sequence[Write] = ()) -> int:
        """How many of its tokens begin all these rows, unedited; or 0, if they are too few to matter."""
        width = min(len(self.tokens), tokens.shape[1])
        alike = tokens[:, :width] == self.tokens[:width]
        for write in writes:
            alike &= ~write.where[:, :width]
        length = int(alike.all(0).cumprod(0).sum())
        return length if length >= _SHORTEST else 0

    @torch.no_grad()
    def activations(self, wanted: Collection[Site], length: int) -> dict[Site, Tensor]:
        """Of the first tokens, as `[1, position, ...]`. Only a site that has not been asked for before takes a pass."""

        def keep(site: Site, value: Tensor) -> Tensor:
            self._kept[site] = value.contiguous()
            return value

        if missing := {*wanted} - self._kept.keys():
            count = self.tokens.new_full((1,), len(self.tokens))
            feed = Feed(self.tokens[None], count[None] - 1, count)
            forward.hidden(self.weights, feed, keep, missing, stop=1 + max(site.layer for site in missing))
        return {site: self._kept[site][:, :length] for site in wanted}


def openings_of(weights: Weights, batch: Batch, device: torch.device) -> list[Opening]:
    """That of the clean prompts; and that of the corrupt ones, if they have a system prompt of their own."""
    clean = Opening.of(weights, batch.prompts, device)
    found = [] if clean is None else [clean]
    if batch.corrupt is None or len(batch) == 1:
        return found
    corrupt = Opening.of(weights, batch.corrupt, device)
    if corrupt is None:
        return found
    in_common = 0 if clean is None else clean.length_in(corrupt.tokens[None])
    return [*found, corrupt] if len(corrupt.tokens) >= in_common + _SHORTEST else found


@dataclass(frozen=True, eq=False)
class AfterOpening(Mapping[Site, Tensor]):
    """Activations of whole rows, which are held without a copy of the opening in each."""

    opening: Activations
    rest: Activations

    def __getitem__(self, site: Site) -> Tensor:
        return after_opening(self.opening[site], self.rest[site])

    def __contains__(self, site: object) -> bool:
        return site in self.rest

    def __iter__(self) -> Iterator[Site]:
        return iter(self.rest)

    def __len__(self) -> int:
        return len(self.rest)
