"""Which examples an attention knockout changes."""

from dataclasses import dataclass

from jaxtyping import Bool
from torch import Tensor

from interp.edits.positions import Indices, slots
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class Cut:
    touched: Bool[Tensor, " row"]
    """The examples in which some query loses a key that it could see."""
    blinded: Bool[Tensor, " row"]
    """Those in which one loses them all."""

    @classmethod
    def of(cls, config: Config, feed: Feed, site: Site, queries: Indices, keys: Indices) -> "Cut":
        def seen(among: Tensor) -> Tensor:
            """For each query, whether it can see one of these keys."""
            if config.causal and not site.keys_on_source:
                return among.cummax(1).values
            return among.any(1, keepdim=True)

        is_query = slots(feed, site.on_source, queries) >= 0
        cut = slots(feed, site.keys_on_source, keys) >= 0
        kept = feed.mask(site.keys_on_source) & ~cut
        return cls(touched=(is_query & seen(cut)).any(1), blinded=(is_query & ~seen(kept)).any(1))
