"""One forward pass whose activations are kept. It computes no common opening again, and no layer that nobody reads."""

from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.opening import AfterOpening, Opening
from interp.backends.engine.remembered import Remembered
from interp.backends.engine.weights import Weights
from interp.edits.writes import Activations, Write, apply_writes
from interp.models.feed import Feed
from interp.models.sites import Kind, Site, sites

_OF_OPENINGS: tuple[Kind, ...] = ("resid_pre", "q", "k", "v", "z")
"""All that a replay and a report read. An analysis's first pass keeps them, so that its later ones need not."""


@dataclass(eq=False)
class Kept:
    """Of some rows. It is filled as the pass runs."""

    rows: slice
    whole: Collection[Site]
    """Those that are read often, and so are joined to the opening at once."""
    sites: Collection[Site]
    found: dict[Site, Tensor] = field(default_factory=dict)
    opening: Activations | None = None

    def activations(self) -> Activations:
        if self.opening is None:
            return self.found
        joined = AfterOpening(self.opening, self.found)
        return ChainMap({site: joined[site] for site in self.whole}, joined)  # type: ignore[arg-type]


class RecordedPass:
    def __init__(
        self,
        weights: Weights,
        feed: Feed,
        writes: Sequence[Write],
        openings: Sequence[Opening],
        remembered: Remembered | None,
    ) -> None:
        """Generation has nothing `remembered`, and needs only the keys and values of an opening."""
        self._w = weights
        self._feed = feed
        self._writes = writes
        self._openings = openings
        self._remembered = remembered
        self._kept: list[Kept] = []

    def keep(self, rows: slice, record: Collection[Site], cached: Collection[Site] = ()) -> Kept:
        self._kept.append(Kept(rows, record, {*record, *cached}))
        return self._kept[-1]

    def run(self, logits: bool) -> Float[Tensor, "row answer model"]:
        """What the unembedding reads. Without `logits` it is arbitrary."""
        watched = self._watched()
        stop = None
        if watched and not logits and self._feed.source is None:
            stop = 1 + max(site.layer for site in watched)
        # In a pass that watches nothing, watching for the report's sake would rule out shortcuts.
        noted = self._to_note(stop) if watched else {}
        watched = self._watched()
        opening, start = self._opening()
        positions = torch.arange(start, self._feed.tokens.shape[1], device=self._feed.tokens.device) if start else None

        def visit(site: Site, value: Tensor) -> Tensor:
            value = apply_writes(self._writes, site, value, positions)
            for kept in self._kept:
                if site in kept.sites:
                    own = value[kept.rows]
                    kept.found[site] = own.contiguous() if len(own) == len(value) else own.clone()
            return value

        callback = visit if watched else None
        hidden = forward.hidden(
            self._w, self._feed, callback, watched, read_only=not self._writes, opening=opening, stop=stop
        )
        for kept in self._kept:
            kept.opening = opening
        if self._remembered is not None:
            for row, kept in noted.items():
                self._remembered.note(self._feed[row : row + 1], kept.activations())
        return hidden

    def _watched(self) -> set[Site]:
        return {*(site for kept in self._kept for site in kept.sites), *(write.site for write in self._writes)}

    def _to_note(self, stop: int | None) -> dict[int, Kept]:
        if self._remembered is None or self._writes:
            return {}
        config = self._w.config
        wanted = {site for site in (*sites(config, "q"), *sites(config, "k")) if stop is None or site.layer < stop}
        rows = self._remembered.missing(self._feed, wanted)
        return {row: self.keep(slice(row, row + 1), (), wanted) for row in rows}

    def _opening(self) -> tuple[Activations | None, int]:
        """The activations of the tokens that can be skipped, and their number."""
        recorded = {site for kept in self._kept for site in kept.sites}
        if not self._openings or any(site.kind == "pattern" for site in recorded):
            return None, 0
        before_scored = self._feed.tokens[:, : int(self._feed.scored.min())]
        lengths = [opening.length_in(before_scored, self._writes) for opening in self._openings]
        if not max(lengths):
            return None, 0
        kinds: tuple[Kind, ...] = ("k", "v") if self._remembered is None else _OF_OPENINGS
        wanted = recorded | {site for kind in kinds for site in sites(self._w.config, kind)}
        return self._openings[lengths.index(max(lengths))].activations(wanted, max(lengths)), max(lengths)
