"""Generation on the engine: each step computes only the newest token, and finds the others in a KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.attention import positioned
from interp.backends.engine.kv_cache import KVCache
from interp.backends.engine.layout import Grid, Memory
from interp.backends.engine.opening import Opening
from interp.backends.engine.replay import EngineRun
from interp.backends.engine.unpadded import run_unpadded
from interp.backends.engine.weights import Weights
from interp.backends.replayable import RunOutput
from interp.edits.writes import Write, apply_writes
from interp.models.feed import Feed
from interp.models.sites import Site, sites
from interp.models.tokens import at_positions

Logits = Float[Tensor, "row token"]


@dataclass(frozen=True, eq=False)
class _Newest(Grid):
    """One token of each row."""

    earlier: KVCache | None = None

    def taken(self, rows: Tensor) -> Tensor:
        assert self.earlier is not None
        return at_positions(rows, self.earlier.newest)


@dataclass(frozen=True, eq=False)
class _Source(Grid):
    """An encoder's output, of which only the keys and values for cross-attention are left."""

    projected: Mapping[Site, Tensor] = field(default_factory=dict)

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return self.projected[site]


class CachedDecoder:
    """Rows may differ in length. They are padded on the right, so every token stands at its own position."""

    def __init__(self, weights: Weights, openings: Sequence[Opening] = ()) -> None:
        self._w = weights
        self._openings = openings
        self._cache = KVCache()
        self._source: dict[Site, Tensor] = {}
        self._rows = 0

    def __call__(self, feed: Feed, writes: Sequence[Write], parents: Int[Tensor, " row"] | None) -> Logits:
        """The logits after each row. `parents` are the rows of the last call that these continue."""
        if parents is None:
            return self._after_prompts(feed, writes)
        if not torch.equal(parents, torch.arange(self._rows, device=parents.device)):
            self._cache.keep_rows(parents)
            self._source = {site: value[parents] for site, value in self._source.items()}
            self._rows = len(parents)
        return self._after_newest(feed, writes)

    def _after_prompts(self, feed: Feed, writes: Sequence[Write]) -> Logits:
        """Prompts share the work on a common opening, as far as it is not edited."""
        w = self._w
        self._rows = len(feed.tokens)
        wanted = [site for site in (*sites(w.config, "k"), *sites(w.config, "v")) if site.stack != "enc"]
        if writes and w.config.pads_freely:
            edited = torch.stack([write.where for write in writes]).any(0).scatter(1, feed.scored, False)
            if not edited.any():  # only the last tokens are, so they alone are run with the edits
                self._fill(self._run(feed, (), wanted, columns=feed.scored[:, :0]))
                return self._after_newest(feed, writes)
            if edited[:, :2].any():  # there is nothing to share
                return self._fill(run_unpadded(w, feed, writes, wanted))
        return self._fill(self._run(feed, writes, wanted, columns=None))

    def _run(self, feed: Feed, writes: Sequence[Write], record: Sequence[Site], columns: Tensor | None) -> RunOutput:
        return EngineRun(self._w, feed, writes, record, columns, False, 1.0, openings=self._openings).outcome

    def _fill(self, outcome: RunOutput) -> Logits:
        for site, value in outcome.activations.items():
            if site.stack == "cross":
                self._source[site] = value
            else:
                self._cache.fill(site, positioned(self._w, site, value, 0))
        return outcome.logits[:, 0]

    def _after_newest(self, feed: Feed, writes: Sequence[Write]) -> Logits:
        w = self._w
        rows, width = feed.tokens.shape
        self._cache.move_to(feed.scored, width)

        def edited(site: Site, value: Tensor) -> Tensor:
            return apply_writes(writes, site, value, feed.scored)

        layout = _Newest(callback=edited, watched={write.site for write in writes}, earlier=self._cache)
        memory: Memory | None = None
        if feed.source is not None:
            memory = w.like.new_empty(rows, 0, w.config.d_model), _Source(projected=self._source)
        row_starts = width * torch.arange(rows, device=feed.tokens.device)[:, None]
        x = forward.embed_at(w, feed.tokens, row_starts + feed.scored)
        return forward.unembed(w, forward.decode(w, x, layout, memory, tokens=feed.tokens), feed)[:, 0]
