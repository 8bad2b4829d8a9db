"""Which experts each token is sent to, and what share of the tokens each expert gets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.routing.view import ROUTING, RoutingView
from interp.data.texts import Prompts, as_batch
from interp.edits.checks import check_positions
from interp.edits.positions import Indices, as_indices, slots
from interp.errors import InputError
from interp.measure.recording import finite_activations, outcomes
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import Site, components, sites, why_none
from interp.report.scores import Scores
from interp.results.effects import Effects

_MOST_LISTED = 100_000
"""Tokens times layers in the table of tokens, which has a row for each of their experts."""

Sent = Float[np.ndarray, "entry 5"]
"""An example, a position, a layer, an expert and its weight."""


@options.exact_and_documented
def routing(
    model: AnyModel,
    data: Prompts,
    *,
    positions: Annotated[options.Positions, "The tokens to count. By default, all that are read but a BOS."] = None,
    bos: bool = True,
    seed: options.Seed = 0,
    executor: options.Executor = "auto",
) -> Scores:
    """Show which experts of a mixture each token is sent to.

    Args:
        data: Examples, a text, or a list of texts.
        bos: Whether a text gets the model's BOS token.

    Returns:
        `Scores` with a row for each expert. The effect is the share of an example's tokens that are sent to it.
        `tables["routing"]` has a row for each token and each of its experts, with the `weight`.
    """
    model = open_model(model)
    routers = sites(model.config, "router")
    if not routers:
        raise InputError(why_none(model.config, "router"))
    batch = as_batch(data, model, bos=bos)
    evaluator = Evaluator.of(model, batch, "kl", executor, seed)  # none is measured, and this one needs no answer
    places = as_indices(positions)
    counted = _counted(evaluator, places)
    listed = max(1, int(((counted.sum(1).cumsum(0) * len(routers)) <= _MOST_LISTED).sum()))
    counts, sent = _measure(evaluator, routers, counted, listed)

    effects = _shares(evaluator, counts, counted.sum(1))
    summary = evaluator.summary(counts.new_zeros(1), positions=places, tokens=int(counted.sum()))
    summary |= {"metric": None, "baseline": None, "examples_listed": listed}
    warnings = [*evaluator.batch.warnings, *model.warnings]
    if listed < len(batch):
        warnings.append(f"The shares are of all {len(batch):,} examples, and the tokens are of the first {listed:,}.")
    view = RoutingView(label="share of tokens", extremes_title="Examples that use {} most and least")
    return Scores(
        "Routing", effects.means(), effects, view, summary, warnings, {ROUTING: _token_table(evaluator, sent)}
    )


def _counted(evaluator: Evaluator, places: Indices) -> Bool[Tensor, "example position"]:
    feed = evaluator.batch.feed(evaluator.config)
    check_positions(feed, {False}, places)
    counted = slots(feed, False, places) >= 0
    if places is None and evaluator.batch.begins_with_bos and counted.shape[1] > 1:
        counted[:, 0] = False  # it is routed alike in every example
    return counted


def _measure(
    evaluator: Evaluator, routers: Sequence[Site], counted: Bool[Tensor, "example position"], listed: int
) -> tuple[Float[Tensor, "expert example"], Sent]:
    """How many of each example's tokens each expert gets, and where those of the first `listed` examples go."""
    counts = torch.zeros(len(components(evaluator.config, "expert")), len(counted))
    sent = []
    for rows, feed, outcome in outcomes(evaluator.backend, evaluator.batch, routers):
        own = counted[rows, : feed.tokens.shape[1], None]
        by_layer = [finite_activations(outcome.activations[site].cpu().masked_fill(~own, 0)) for site in routers]
        counts[:, rows] = torch.cat([weights.count_nonzero(1) for weights in by_layer], 1).T.float()
        for site, weights in zip(routers, by_layer, strict=True):
            row, position, expert = (weights * (rows < listed)[:, None, None]).nonzero().T
            layer = torch.full_like(row, site.layer)
            columns = [rows[row], position, layer, expert, weights[row, position, expert]]
            sent.append(torch.stack([column.double() for column in columns], 1))
    return counts, torch.cat(sent).numpy()


def _shares(evaluator: Evaluator, counts: Float[Tensor, "expert example"], tokens: Tensor) -> Effects:
    """An expert that no token of the sample is sent to may get some of other examples, so its interval has a width."""
    names = list(map(str, components(evaluator.config, "expert")))
    effects = evaluator.effects(names, counts / tokens.clamp(min=1), counted=tokens[None] > 0)
    if tokens.max() == 1:
        return replace(effects, of_share=True)
    one_token = 1 / float(tokens[tokens > 0].min())
    return replace(effects, terms=[replace(effects.terms[0], jump=one_token)])


def _token_table(evaluator: Evaluator, sent: Sent) -> pd.DataFrame:
    """In order of example, position and layer, and then the heaviest expert first."""
    example, position, layer, expert, weight = sent.T
    in_order = sent[np.lexsort((-weight, layer, position, example))]
    example, position, layer, expert = in_order[:, :4].astype(int).T
    batch = evaluator.batch
    tokens = batch.feed(evaluator.config).tokens
    labels = {number: batch.labels(tokens[number]) for number in np.unique(example).tolist()}
    return pd.DataFrame(
        {
            "row": np.asarray(batch.described.row_numbers)[example],
            "position": position,
            "token": [labels[number][place] for number, place in zip(example, position, strict=True)],
            "layer": layer,
            "component": [f"L{number}E{own}" for number, own in zip(layer, expert, strict=True)],
            "weight": in_order[:, 4],
        }
    )
