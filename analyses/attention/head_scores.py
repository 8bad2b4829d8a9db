"""What a head attends to, as numbers: each score is a mean over the queries to which it applies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.data.batch import Batch
from interp.edits.positions import Indices, Position, slots
from interp.measure.patterns import HeadPatterns
from interp.models.config import Config
from interp.models.tokens import PAD

MEANINGS = {
    "previous": "attention to the token just before",
    "duplicate": "attention to other copies of the query's token",
    "induction": "attention to the tokens that follow other copies of the query's token",
    "diagonal": "attention to the query's own position",
    "entropy": "entropy of attention, in nats",
}
_OVER_CHANCE = 1.5

Sums = Float[Tensor, "2 head row"]
"""A score's total over the queries to which it applies, and their number."""


@dataclass(frozen=True)
class Spans:
    """Positions that attention is scored to, each by itself, and those that it is scored from."""

    keys: Mapping[str, Position]
    """By the name of the score."""
    queries: Indices


def head_scores(
    some: HeadPatterns, causal: bool, classes: Mapping[str, Sequence[int]], spans: Spans
) -> dict[str, Sums]:
    site, feed, pattern = some.heads[0].site, some.feed, some.values
    queries = feed.side(site.stack == "enc")[:, some.queries]
    keys = feed.side(site.stack in ("enc", "cross"))
    query_positions = some.queries.start + torch.arange(queries.shape[1], device=keys.device)
    key_positions = torch.arange(keys.shape[1], device=keys.device)
    behind = query_positions[:, None] - key_positions

    visible = (queries != PAD)[:, :, None] & (keys != PAD)[:, None]
    if causal and site.stack in ("", "dec"):
        visible = visible & (behind >= 0)
    copies = visible & (queries[:, :, None] == keys[:, None])
    if site.stack == "cross":  # the keys are another text, in which no token is the query or stands before it
        previous = torch.zeros_like(visible)
    else:
        previous = visible & (behind == 1)
        copies = copies & (behind != 0)
    targets: dict[str, Bool[Tensor, "row query key"]] = {
        "previous": previous,
        "duplicate": copies,
        "induction": visible & torch.nn.functional.pad(copies, (1, -1)),
        "diagonal": visible & (behind == 0),
    }
    for name, tokens in classes.items():
        in_class = torch.isin(keys, torch.tensor(list(tokens), device=keys.device))
        targets[name] = visible & in_class[:, None]
    for name, position in spans.keys.items():
        is_query = slots(feed, site.on_source, spans.queries)[:, some.queries] >= 0
        is_key = slots(feed, site.keys_on_source, (position,)) >= 0
        targets[name] = visible & is_query[:, :, None] & is_key[:, None]

    scores = {}
    for name, target in targets.items():
        attention = (pattern @ target[..., None].to(pattern.dtype))[..., 0]
        scores[name] = _summed(attention, target.any(2))
    scores["entropy"] = _summed(torch.special.entr(pattern).sum(3), visible.any(2))
    return scores


def _summed(values: Float[Tensor, "row query head"], counted: Bool[Tensor, "row query"]) -> Sums:
    totals = (values * counted[:, :, None]).sum(1)
    return torch.stack([totals, counted.sum(1, keepdim=True).expand_as(totals)]).mT.cpu()


def repeats_tokens(batch: Batch, config: Config, with_answers: bool) -> bool:
    """Whether these inputs can show induction: a decoder reads a token again, and not by the chance of few tokens.

    Answers that the model wrote itself are no part of the input.
    """
    if config.has_encoder or not config.causal:
        return False
    tokens = batch.feed(config).tokens if with_answers else batch.prompts
    tokens = tokens.sort(1).values
    sizes = (tokens != PAD).sum(1).double()
    repeats = ((tokens[:, 1:] == tokens[:, :-1]) & (tokens[:, 1:] != PAD)).sum(1).double()
    by_chance = sizes - config.d_vocab * (1 - (1 - 1 / config.d_vocab) ** sizes)
    return bool((repeats > 0).double().mean() >= 0.5 and repeats.sum() > _OVER_CHANCE * by_chance.sum())
