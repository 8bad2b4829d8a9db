"""Attention patterns of examples."""

from collections.abc import Iterator, Mapping, Sequence

from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.measure.recording import finite_activations, outcomes
from interp.models.feed import Feed
from interp.models.sites import Component, Site
from interp.models.tokens import joined

Patterns = Mapping[Site, Float[Tensor, "row query head key"]]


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


def clearest_alignment(found: Mapping[str, Float[Tensor, "*row query key"]]) -> str:
    """Of cross-attention heads by name, the one that best covers the source: the most that each key gets, summed.

    That is low for a blurred head, and for one that rests on a single token.
    """
    return max(found, key=lambda head: float(found[head].amax(-2).sum()))
