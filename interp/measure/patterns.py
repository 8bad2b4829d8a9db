"""Attention patterns of examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import Backend, Patterns
from interp.backends.chunking import in_chunks
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.measure.answer_logits import answer_logprobs
from interp.measure.recording import finite_activations
from interp.models.feed import Feed
from interp.models.sites import Component, Site, components
from interp.models.tokens import joined

_WEIGHTS_AT_ONCE = 2_000_000
_SOURCE_TOKENS = 48
"""How many of a source's tokens are tried, to choose the head that shows an alignment."""


@dataclass(frozen=True, eq=False)
class HeadPatterns:
    """Of some heads of one layer, on some examples."""

    rows: Int[Tensor, " row"]
    feed: Feed
    heads: Sequence[Component]
    queries: slice
    values: Float[Tensor, "row query head key"]

    def by_head(self) -> Iterator[tuple[Component, Float[Tensor, "row query key"]]]:
        return zip(self.heads, self.values.unbind(2), strict=True)


def patterns(
    backend: Backend, batch: Batch, heads: Sequence[Component], *, in_blocks: bool = False
) -> Iterator[HeadPatterns]:
    """A layer and a chunk of examples at a time; `in_blocks`, only as many of the queries as take little memory."""
    layers: dict[Site, list[Component]] = {}
    for head in dict.fromkeys(heads):
        layers.setdefault(head.site, []).append(head)

    @torch.no_grad()
    def run(backend: Backend, rows: Tensor) -> tuple[Feed, Patterns]:
        feed = backend.feed(batch[rows])
        return feed, backend.patterns(feed, layers)

    for rows, (feed, of_heads) in in_chunks(backend, backend.chunks(batch), run):
        for site, own in layers.items():
            width = count = feed.side(site.on_source).shape[1]
            if in_blocks:
                each = len(own) * feed.side(site.keys_on_source).numel()
                count = max(1, int(backend.memory_budget * _WEIGHTS_AT_ONCE) // each)
            for start in range(0, width, count):
                queries = slice(start, start + count)
                values = of_heads(site, [head.head or 0 for head in own], queries)
                yield HeadPatterns(rows, feed, own, queries, finite_activations(values).float())


def axis_tokens(backend: Backend, batch: Batch, site: Site) -> tuple[Tensor, Tensor]:
    """The tokens that label a site's queries and keys. A cross-attention query is labelled by the token it predicts."""
    fed = batch.feed(backend.config).tokens
    if site.stack == "cross":
        return joined(batch.prompts[:, 1:], batch.answers), batch.inputs
    return (batch.inputs, batch.inputs) if site.stack == "enc" else (fed, fed)


def aligning_head(backend: Backend, batch: Batch, heads: Sequence[Component]) -> Component:
    """Of some cross-attention heads, the one that best attends to the source tokens on which each output depends.

    Dependence is what an output's log-probability loses when that token's values are zeroed in all cross-attention.
    A sharp pattern alone is no sign: some heads rest one token away from the word that is being translated.
    """
    values = tuple(part for part in components(backend.config, "v") if part.site.stack == "cross")

    logprobs = partial(answer_logprobs, backend, batch)
    whole = logprobs([])
    tried = range(min(batch.inputs.shape[1], _SOURCE_TOKENS))
    lost = torch.stack([whole - logprobs([BoundEdit(values, Zero(), (place,))]) for place in tried], 2).clamp(min=0)
    lost = lost / (lost.sum(2, keepdim=True) + 1)
    agreement = dict.fromkeys(heads, 0.0)
    for found in patterns(backend, batch, heads):
        for head, whole_pattern in found.by_head():
            pattern = whole_pattern[:, :, : len(tried)].take_along_dim(found.feed.scored[:, :, None], 1).cpu()
            agreement[head] += float((pattern * lost[found.rows, : pattern.shape[1], : pattern.shape[2]]).sum())
    return max(heads, key=agreement.__getitem__)
