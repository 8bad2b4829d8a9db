"""Attention patterns of examples."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.measure.answer_logits import answer_logprobs
from interp.measure.recording import finite_activations, outcomes
from interp.models.feed import Feed
from interp.models.sites import Component, Site, components
from interp.models.tokens import joined

Patterns = Mapping[Site, Float[Tensor, "row query head key"]]
_SOURCE_TOKENS = 48
"""How many of a source's tokens are tried, to choose the head that shows an alignment."""


def patterns(backend: Backend, batch: Batch, heads: Sequence[Component]) -> Iterator[tuple[Tensor, Feed, Patterns]]:
    """Chunk by chunk: row numbers, what was fed, and the patterns of the heads' layers under their `z` sites."""
    wanted = {head.site.at("pattern") for head in heads}
    for rows, feed, outcome in outcomes(backend, batch, wanted | {head.site for head in heads}):
        for site in wanted:  # TransformerLens turns a pattern's NaN into zero, but not that of the heads' output
            finite_activations(outcome.activations[site.at("z")])
        yield rows, feed, {site.at("z"): finite_activations(outcome.activations[site]).float() for site in wanted}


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
    for rows, feed, found in patterns(backend, batch, heads):
        for head in heads:
            pattern = found[head.site][:, :, head.head, : len(tried)].take_along_dim(feed.scored[:, :, None], 1).cpu()
            agreement[head] += float((pattern * lost[rows, : pattern.shape[1], : pattern.shape[2]]).sum())
    return max(heads, key=agreement.__getitem__)
