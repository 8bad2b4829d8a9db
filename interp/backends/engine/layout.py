"""What varies between uses of the forward pass: which tokens are computed, and what happens at each site."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backends.engine.kv_cache import KVCache
from interp.models.sites import Kind, Site

Callback = Callable[[Site, Tensor], Tensor]
Heads = Float[Tensor, "row position head feature"]

Inputs = list[tuple[list[int], Tensor]]
"""Groups of readers, each with its residual stream: `[token, model]` if the group shares one input, or
`[reader, token, model]` if it holds every reader and each has its own."""


@dataclass(frozen=True, eq=False)
class HeadInputs:
    """One residual stream as each head sees it, like TransformerLens's `use_split_qkv_input`."""

    cached: dict[Kind, Float[Tensor, "token head feature"]]
    """Those of q, k and v that are projected from this stream, in that order. A head in no group keeps these values."""
    groups: Inputs
    """Heads are numbered through `cached`: first the query heads, then the key heads, then the value heads."""


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The positions of a row's queries and keys, where they are not in order."""

    queries: Int[Tensor, "row query"]
    keys: Int[Tensor, "row key"]
    hidden: Bool[Tensor, "row query key"]
    """What a query must not see, whatever their positions."""


class Layout(Protocol):
    """How the tokens of a forward pass are arranged, and what happens to their activations.

    Only attention needs `[row, position, ...]`. Everything else treats each token separately, so a layout may pack
    the tokens that it needs into a flat list.
    """

    @property
    def start(self) -> int:
        """The position of the first query."""

    @property
    def padding(self) -> Bool[Tensor, "row key"] | None:
        """The keys that attention must ignore."""

    @property
    def earlier(self) -> KVCache | None:
        """In a step of generation, which has one token a row: where each stands, and the keys and values before it."""

    @property
    def arrangement(self) -> Arrangement | None:
        """Of what `as_queries` and `as_keys` give, if that is not by position."""

    def at(self, site: Site, value: Tensor) -> Tensor:
        """The hook point: takes a site's activation, and returns the one that the forward pass continues with."""

    def watches(self, site: Site) -> bool:
        """Whether `at` must be called for this site, which rules out a fused kernel that never computes it."""

    def known(self, site: Site) -> Tensor | None:
        """A cached activation to use instead of computing it. Asked for `z`, `attn_out`, `mlp_out` and `ple_out`."""

    def read(self, site: Site, stream: Tensor) -> Tensor:
        """The residual stream as an MLP (at `mlp_out`) or a final norm (at the last `resid_post`) sees it."""

    def head_inputs(self, site: Site, stream: Tensor) -> list[HeadInputs]:
        """Separate inputs for the heads at `z`, or an empty list if they all read `stream`.

        Cross-attention has two entries: the decoder's stream for queries, and the encoder's for keys and values.
        """

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        """Keys or values as `[row, position, ...]` over all positions, including any that come from a cached run."""

    def cached_keys(self, site: Site) -> Tensor:
        """`as_keys` of a layer that this pass has skipped, for a later one that shares its keys and values."""

    def taken(self, rows: Tensor) -> Tensor:
        """From `[row, position, ...]` to this layout."""

    def embedded(self, embed: Callable[[Tensor], Tensor], tokens: Int[Tensor, "row position"]) -> Tensor:
        """An embedding of this layout's tokens that enters in the middle of the pass."""

    def as_queries(self, value: Tensor) -> Tensor:
        """An activation as `[row, position, ...]`, over the positions from `start` on."""

    def from_queries(self, rows: Tensor) -> Tensor:
        """The inverse of `as_queries`."""

    def onward(self, last: bool) -> "Layout":
        """The layout of a block's output. The last block computes only the tokens whose logits are needed."""

    def narrow(self, value: Tensor, to: Any) -> Tensor:
        """An activation in this layout, rearranged for the layout `to` that `onward` returned."""


class SharedStream:
    """The base of layouts in which every component reads the same residual stream. Only edge patching differs."""

    earlier: KVCache | None = None

    @property
    def arrangement(self) -> Arrangement | None:
        return None

    def read(self, site: Site, stream: Tensor) -> Tensor:
        return stream

    def head_inputs(self, site: Site, stream: Tensor) -> list[HeadInputs]:
        return []

    def taken(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def embedded(self, embed: Callable[[Tensor], Tensor], tokens: Int[Tensor, "row position"]) -> Tensor:
        return embed(self.taken(tokens))

    def cached_keys(self, site: Site) -> Tensor:
        raise NotImplementedError("a pass with this layout skips no layer")


@dataclass(frozen=True, eq=False)
class Grid(SharedStream):
    """The plain layout: activations are `[row, position, ...]`."""

    padding: Bool[Tensor, "row key"] | None = None
    callback: Callback | None = None
    watched: Container[Site] | None = None
    """The sites at which the callback is called; None for all."""
    first_scored: int = 0
    """The last block skips the positions before this one."""
    start: int = 0
    opening: Mapping[Site, Tensor] | None = None
    """If the pass begins after some tokens that all rows share: their keys and values, `[1, position, ...]`."""

    def at(self, site: Site, value: Tensor) -> Tensor:
        return self.callback(site, value) if self.callback and self.watches(site) else value

    def watches(self, site: Site) -> bool:
        return self.callback is not None and (self.watched is None or site in self.watched)

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        if self.opening is None:
            return value
        return after_opening(self.opening[site], value)

    def taken(self, rows: Tensor) -> Tensor:
        return rows[:, self.start :]

    def as_queries(self, value: Tensor) -> Tensor:
        return value

    def from_queries(self, rows: Tensor) -> Tensor:
        return rows

    def onward(self, last: bool) -> Self:
        return replace(self, start=self.first_scored) if last and self.first_scored else self

    def narrow(self, value: Tensor, to: "Grid") -> Tensor:
        return value if to is self else value[:, to.start - self.start :]


@dataclass(frozen=True, eq=False)
class Carried:
    """What a layer of Gemma 4 reads besides the residual stream."""

    tokens: Int[Tensor, "row position"] | None = None
    """For per-layer embeddings."""
    keys: dict[Site, Tensor] = field(default_factory=dict)
    """Filled with the keys and values that later layers share, as `as_keys` gives them."""


Memory = tuple[Tensor, Layout]
"""An encoder's output, after its final norm, and the layout of that output."""


def after_opening(opening: Float[Tensor, "1 shared *feature"], rest: Float[Tensor, "row own *feature"]) -> Tensor:
    return torch.cat([opening.expand(len(rest), *opening.shape[1:]), rest], 1)


def picked(value: Tensor, index: Tensor) -> Tensor:
    """`value[index]`, through `index_select`, which is faster in both the forward and the backward pass."""
    return value.index_select(0, index.flatten()).unflatten(0, index.shape)
