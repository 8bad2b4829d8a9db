"""A mixture of experts: the router's weights, and each expert run on the tokens that are sent to it."""

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.engine import kernels
from interp.backends.engine.layout import Layout
from interp.backends.engine.nonlinearities import ACTIVATIONS
from interp.backends.engine.weights import Weights
from interp.models.config import Routing
from interp.models.sites import Site, experts_of
from interp.models.weight_names import block_name


def mixture(w: Weights, site: Site, x: Tensor, router_x: Tensor, layout: Layout) -> Tensor:
    """The sum of the experts' weighted outputs. They read `x`, and the router `router_x`; both are normalised."""
    name = block_name(site) + ".mlp"
    weights = layout.at(site.at("router"), _routed(w, name, router_x)).flatten(0, -2)
    tokens = x.flatten(0, -2)
    expert, token = weights.T.nonzero().unbind(1)
    counts = torch.bincount(expert, minlength=weights.shape[1]).tolist()
    shares = weights[token, expert, None].split(counts)

    total = torch.zeros_like(tokens)
    for number, (own, sent) in enumerate(zip(experts_of(site, len(counts)), token.split(counts), strict=True)):
        summed = torch.zeros_like(tokens) if layout.watches(own) else total
        if len(sent):
            summed.index_add_(0, sent, _expert(w, name, number, tokens.index_select(0, sent)) * shares[number])
        if summed is not total:
            total = total + layout.at(own, summed.view_as(x)).flatten(0, -2)
    return layout.at(site.at("expert"), total.view_as(x))


def _routing(w: Weights) -> Routing:
    assert w.config.extras.routing is not None
    return w.config.extras.routing


def _routed(w: Weights, name: str, x: Tensor) -> Float[Tensor, "*token expert"]:
    """Each expert's weight, which is zero unless it is chosen."""
    routing = _routing(w)
    logits = kernels.linear(x, w.tensors[f"{name}.W_router"], w.tensors.get(f"{name}.b_router"))
    top, chosen = logits.topk(routing.active)
    shares = top.softmax(-1) if routing.renormalised else logits.softmax(-1).gather(-1, chosen)
    weights = torch.zeros_like(logits).scatter(-1, chosen, shares)
    gains = w.tensors.get(f"{name}.gains")
    return weights if gains is None else weights * gains


def _expert(w: Weights, name: str, number: int, x: Float[Tensor, "token model"]) -> Tensor:
    def linear(part: str, x: Tensor) -> Tensor:
        bias = w.tensors.get(f"{name}.b_experts_{part}")
        return kernels.linear(x, w.tensors[f"{name}.W_experts_{part}"][number], None if bias is None else bias[number])

    both = linear("in", x)
    if (clamped := _routing(w).clamped_swiglu) is None:
        gate, value = both.chunk(2, 1)
        return linear("out", ACTIVATIONS[w.config.act_fn](gate) * value)
    slope, limit = clamped
    gate = both[:, 0::2].clamp(max=limit)
    value = both[:, 1::2].clamp(-limit, limit)
    return linear("out", gate * (slope * gate).sigmoid() * (value + 1))
