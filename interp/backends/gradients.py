"""One forward and one backward pass, for the gradient at some sites."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.weights import Weights
from interp.backends.hooks import check_layout
from interp.errors import InputError
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.hooks import attached, has_user_hooks, scored_logits
from interp.models.lens import Model
from interp.models.sites import Component, Site

Gradients = dict[Site, tuple[Tensor, Tensor]]
"""Each site's activation and gradient, both `[row, position, ...]`."""


@torch.enable_grad()
def gradients(
    runner: Weights | Model,
    config: Config,
    feed: Feed,
    at: Collection[Site],
    columns: Tensor | None,
    value: Callable[[Tensor], Tensor],
) -> Gradients:
    """On the engine if given its weights, or else on hooks. No parameter's `grad` is touched."""
    seen: dict[Site, Tensor] = {}

    def visit(site: Site, activation: Tensor) -> Tensor:
        check_layout(feed, site, activation)
        seen[site] = activation.clone().requires_grad_()  # a copy, so that a hook hands it on
        return seen[site]

    if isinstance(runner, Weights):
        plain = Weights(config, runner.tensors)  # the prepacked kernel has no gradient
        logits = forward.unembed(plain, forward.hidden(plain, feed, visit, at), feed, columns)
    else:
        with attached(runner, at, visit):
            logits = scored_logits(runner, config, feed, narrow=not has_user_hooks(runner), gradients=True)
        logits = logits if logits.dtype == torch.float64 else logits.float()
        logits = logits if columns is None else forward.only_columns(logits, columns)
    if silent := {*at} - seen.keys():
        raise InputError(f"this model never calls its hook for {min(str(Component(site)) for site in silent)}")
    found = torch.autograd.grad(value(logits), list(seen.values()))
    return {site: (seen[site].detach(), gradient) for site, gradient in zip(seen, found, strict=True)}
