"""Attention patterns of examples, and the panels that show them."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data import Batch, Feed, joined, unpadded
from interp.executor import Executor
from interp.report.views import Panel
from interp.report.words import visible
from interp.sites import Component, Site

Patterns = Mapping[Site, Float[Tensor, "row query head key"]]

PAGE_WEIGHTS = 6_000_000
"""How many attention weights one view may put on a page: about 16 MB."""


def patterns(executor: Executor, batch: Batch, heads: Sequence[Component]) -> Iterator[tuple[Tensor, Feed, Patterns]]:
    """Chunk by chunk: row numbers, what was fed, and the patterns of the heads' layers under their `z` sites."""
    wanted = {head.site.at("pattern") for head in heads}
    for rows in executor.chunks(batch, patterns=True):
        feed = executor.feed(batch[rows])
        recorded = executor.activations(feed, wanted)
        yield rows, feed, {site.at("z"): pattern.float() for site, pattern in recorded.items()}


def axis_tokens(executor: Executor, batch: Batch, site: Site) -> tuple[Tensor, Tensor]:
    """The tokens that label a site's queries and keys. A cross-attention query is labelled by the token it predicts."""
    fed = Feed.of(batch, executor.config).tokens
    if site.stack == "cross":
        return joined(batch.prompts[:, 1:], batch.answers), batch.inputs
    return (batch.inputs, batch.inputs) if site.stack == "enc" else (fed, fed)


def example_panels(
    executor: Executor, batch: Batch, groups: Mapping[str, Sequence[Component]], names: Sequence[str] | None = None
) -> list[Panel]:
    """A panel for each example and group. The heads of a group must be of one stack."""
    panels = []
    for row in range(len(batch)):
        one = batch[row]
        ((_, _, found),) = patterns(executor, one, [head for heads in groups.values() for head in heads])
        text = one.codec.show(unpadded(one.inputs[0])) if names is None else names[row]
        for group, heads in groups.items():
            queries, keys = (one.labels(tokens[0]) for tokens in axis_tokens(executor, one, heads[0].site))
            example = f"{row + 1}: {_shortened(text)}"
            panels.append(panel(executor, example, group, heads, queries, keys, {s: p[0] for s, p in found.items()}))
    return panels


def panel(
    executor: Executor,
    example: str,
    group: str,
    heads: Sequence[Component],
    queries: Sequence[str],
    keys: Sequence[str],
    found: Mapping[Site, Float[Tensor, "query head key"]],
) -> Panel:
    stack = heads[0].site.stack
    weights = torch.stack([found[head.site][:, head.head] for head in heads]).cpu().numpy()
    causal = executor.config.causal and stack in ("", "dec")
    return Panel(example, group, [str(head) for head in heads], queries, keys, weights, stack == "cross", causal)


def weights_per_head(batch: Batch) -> int:
    return max(batch.inputs.shape[1], batch.prompts.shape[1] + batch.answers.shape[1] - 1) ** 2


def _shortened(text: str) -> str:
    text = " ".join(map(visible, text.split(" ")))
    return text if len(text) <= 90 else f"{text[:40]} … {text[-45:]}"
