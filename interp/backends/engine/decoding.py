"""Generation on the engine: each step computes only the newest token, and finds the others in a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.layout import Grid, Memory
from interp.backends.engine.weights import Weights
from interp.edits.writes import Write, apply_writes
from interp.models.feed import Feed
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class _Newest(Grid):
    """The tokens from `start` on. The keys and values of those before are in `cache`, which grows."""

    cache: dict[Site, Tensor] = field(default_factory=dict)

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        if site not in self.cache:
            self.cache[site] = value
        elif value.shape[1]:
            self.cache[site] = torch.cat([self.cache[site], value], 1)
        return self.cache[site]


class CachedDecoder:
    """For rows of one length."""

    def __init__(self, weights: Weights) -> None:
        self._w, self._cache, self._cached = weights, dict[Site, Tensor](), 0

    def __call__(
        self, feed: Feed, writes: Sequence[Write], parents: Int[Tensor, " row"] | None
    ) -> Float[Tensor, "row token"]:
        """The logits after each row. `parents` are the rows of the last call that these continue."""
        w, start = self._w, self._cached
        if parents is not None:
            self._cache = {site: value[parents] for site, value in self._cache.items()}
        memory: Memory | None = None
        if feed.source is not None and parents is None:
            encoded, _ = forward.encode(w, forward.embed(w, "enc", feed.source), _layout(writes, 0, {}))
            memory = encoded, _layout(writes, 0, self._cache)
        elif feed.source is not None:  # the source's keys and values are all in the cache
            nothing = w.like.new_empty(len(feed.tokens), 0, w.config.d_model)
            memory = nothing, _layout((), 0, self._cache)
        x = forward.decoder_input(w, feed.tokens[:, start:], memory, start)
        self._cached = feed.tokens.shape[1]
        return forward.unembed(w, forward.decode(w, x, _layout(writes, start, self._cache), memory)[:, -1], feed)


def _layout(writes: Sequence[Write], start: int, cache: dict[Site, Tensor]) -> _Newest:
    def edited(site: Site, value: Tensor) -> Tensor:
        return apply_writes(writes, site, value, start + torch.arange(value.shape[1], device=value.device))

    return _Newest(callback=edited, watched={write.site for write in writes}, start=start, cache=cache)
