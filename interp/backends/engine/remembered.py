"""The queries and keys of a few examples, noted as an analysis runs them, so that their attention takes no pass."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pad_sequence

from interp.edits.writes import Activations
from interp.models.feed import Feed
from interp.models.sites import Site
from interp.models.tokens import PAD

_Tokens = tuple[tuple[int, ...], ...]
"""Of one row, without padding: those that the output stack reads, and those that an encoder does."""


@dataclass(frozen=True, eq=False)
class Remembered:
    _rows: dict[_Tokens, Activations] = field(default_factory=dict)

    def want(self, feed: Feed) -> None:
        for tokens in _tokens(feed):
            self._rows.setdefault(tokens, {})

    def missing(self, feed: Feed, at: Collection[Site]) -> list[int]:
        """The rows of this feed that are wanted, and have not yet been noted at all these sites."""
        waiting = {tokens for tokens, found in self._rows.items() if not all(site in found for site in at)}
        if not waiting:
            return []
        return list({tokens: row for row, tokens in enumerate(_tokens(feed)) if tokens in waiting}.values())

    def note(self, row: Feed, activations: Activations) -> None:
        """Of a feed with one row, in the unedited model."""
        self._rows[_tokens(row)[0]] = activations

    def recalled(self, feed: Feed, wanted: Collection[Site]) -> Activations | None:
        """Laid out as this feed is, if all its rows have been noted at these sites."""
        if len(feed.tokens) > len(self._rows):
            return None
        rows = [self._rows.get(tokens, {}) for tokens in _tokens(feed)]
        if not all(site in row for row in rows for site in wanted):
            return None

        def stacked(site: Site) -> torch.Tensor:
            width = feed.side(site.on_source).shape[1]
            return pad_sequence([row[site][0, :width] for row in rows], batch_first=True)

        return {site: stacked(site) for site in wanted}


def _tokens(feed: Feed) -> list[_Tokens]:
    sides = [side.tolist() for side in (feed.tokens, feed.source) if side is not None]
    return [tuple(tuple(token for token in side if token != PAD) for side in row) for row in zip(*sides, strict=True)]
