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
from interp.backends.engine.replay import EngineRun
from interp.backends.engine.weights import Weights
from interp.edits.writes import Write, apply_writes
from interp.models.feed import Feed
from interp.models.sites import Site, sites

Logits = Float[Tensor, "row token"]


@dataclass(frozen=True, eq=False)
class _Newest(Grid):
    """One token of each row."""

    earlier: KVCache | None = None


@dataclass(frozen=True, eq=False)
class _Source(Grid):
    """An encoder's output, of which only the keys and values for cross-attention are left."""

    projected: Mapping[Site, Tensor] = field(default_factory=dict)

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return self.projected[site]


class CachedDecoder:
    """Rows may differ in length. They are padded on the right, so every token stands at its own position."""

    def __init__(self, weights: Weights) -> None:
        self._w = weights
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
        """Unedited prompts share the work on a common opening. So if only their last tokens are edited, the prompts
        are run unedited, and those tokens again."""
        self._rows = len(feed.tokens)
        if writes and self._w.config.pads_freely and not _reach_earlier_tokens(writes, feed):
            self._fill(feed, (), columns=feed.scored[:, :0])
            return self._after_newest(feed, writes)
        return self._fill(feed, writes, columns=None)

    def _fill(self, feed: Feed, writes: Sequence[Write], columns: Tensor | None) -> Logits:
        w = self._w
        wanted = [site for site in (*sites(w.config, "k"), *sites(w.config, "v")) if site.stack != "enc"]
        outcome = EngineRun(w, feed, writes, wanted, columns, False, 1.0).outcome
        for site in wanted:
            value = outcome.activations[site]
            if site.stack == "cross":
                self._source[site] = value
            else:
                self._cache.fill(site, positioned(w, site, value, 0) if site.kind == "k" else value)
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
        return forward.unembed(w, forward.decode(w, x, layout, memory), feed)[:, 0]


def _reach_earlier_tokens(writes: Sequence[Write], feed: Feed) -> bool:
    edited = torch.stack([write.where for write in writes]).any(0)
    return bool(edited.scatter(1, feed.scored, False).any())
