"""What a head attends to, as numbers: each score is a mean over the queries to which it applies."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.data.batch import Batch
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.sites import Site
from interp.models.tokens import PAD

MEANINGS = {
    "previous": "attention to the token just before",
    "duplicate": "attention to other copies of the query's token",
    "induction": "attention to the tokens that follow other copies of the query's token",
    "diagonal": "attention to the query's own position",
    "entropy": "entropy of attention, in nats",
}
_OVER_CHANCE = 1.5


def head_scores(
    site: Site,
    pattern: Float[Tensor, "row query head key"],
    feed: Feed,
    causal: bool,
    classes: Mapping[str, Sequence[int]],
) -> dict[str, Float[Tensor, "head row"]]:
    """NaN where an example has no query to which a score applies."""
    queries, keys = feed.side(site.stack == "enc"), feed.side(site.stack in ("enc", "cross"))
    behind = torch.arange(queries.shape[1], device=keys.device)[:, None] - torch.arange(
        keys.shape[1], device=keys.device
    )
    cross = site.stack == "cross"
    seen = (queries != PAD)[:, :, None] & (keys != PAD)[:, None]
    if causal and site.stack in ("", "dec"):
        seen = seen & (behind >= 0)
    copies = (queries[:, :, None] == keys[:, None]) & seen & ((behind != 0) | cross)
    targets: dict[str, Bool[Tensor, "row query key"]] = {
        "previous": seen & (behind == 1) & (not cross),
        "duplicate": copies,
        "induction": seen & torch.nn.functional.pad(copies, (1, -1)),
        "diagonal": seen & (behind == 0),
    }
    for name, tokens in classes.items():
        targets[name] = seen & torch.isin(keys, torch.tensor(list(tokens), device=keys.device))[:, None]

    def mean_over(values: Float[Tensor, "row query head"], counted: Bool[Tensor, "row query"]) -> Tensor:
        return ((values * counted[:, :, None]).sum(1) / counted.sum(1, keepdim=True)).T.cpu()

    scores = {
        name: mean_over((pattern @ mask[..., None].to(pattern.dtype))[..., 0], mask.any(2))
        for name, mask in targets.items()
    }
    return scores | {"entropy": mean_over(torch.special.entr(pattern).sum(3), seen.any(2))}


def repeats_tokens(batch: Batch, config: Config, with_answers: bool) -> bool:
    """Whether these inputs can show induction: a decoder reads a token again, and not by the chance of few tokens.

    Answers that the model wrote itself are no part of the input.
    """
    if config.has_encoder or not config.causal:
        return False
    tokens = (batch.feed(config).tokens if with_answers else batch.prompts).sort(1).values
    sizes = (tokens != PAD).sum(1).double()
    repeats = ((tokens[:, 1:] == tokens[:, :-1]) & (tokens[:, 1:] != PAD)).sum(1).double()
    by_chance = sizes - config.d_vocab * (1 - (1 - 1 / config.d_vocab) ** sizes)
    return bool((repeats > 0).double().mean() >= 0.5 and repeats.sum() > _OVER_CHANCE * by_chance.sum())
