"""How a model knows where a token stands: tables, rotations, and what attention may look at."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backends.engine.weights import Weights
from interp.models.sites import Site, Stack
from interp.models.weight_names import ROTARY, attention_name, position_name

SCHEMES = ("standard", "rotary", "sinusoidal", "alibi", "none")


def _frequencies(width: int, like: Tensor) -> Tensor:
    return 10000.0 ** -(torch.arange(0, width, 2, device=like.device, dtype=like.dtype) / width)


def added(w: Weights, stack: Stack, length: int) -> Float[Tensor, "position model"] | None:
    """What is added to the token embeddings, if anything."""
    scheme, like = w.config.positional_embedding_type, w.like
    if scheme == "standard":
        table = w.tensors[position_name(stack)]
        return table if length == len(table) else table[:length]
    if scheme == "sinusoidal":
        angles = torch.arange(length, device=like.device)[:, None] * _frequencies(w.config.d_model, like)
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    return None


def rotated(
    w: Weights, site: Site, x: Float[Tensor, "row position head d"], start: int | Int[Tensor, "row position"]
) -> Tensor:
    """Queries or keys turned by the rotary embedding. They stand from `start` on or, if it is a tensor, each there."""
    frequencies = w.tensors.get(f"{attention_name(site)}.{ROTARY}", w.tensors.get(ROTARY))
    frequencies = _frequencies(w.config.d_head, x) if frequencies is None else frequencies
    places = start if isinstance(start, Tensor) else start + torch.arange(x.shape[1], device=x.device)
    angles = places[..., None, None] * frequencies
    cos, sin, half = angles.cos(), angles.sin(), len(frequencies)
    if scales := w.config.extras.rotary_scales:
        cos, sin = scales[site.layer] * cos, scales[site.layer] * sin
    turned, kept = x[..., : 2 * half], x[..., 2 * half :]
    if w.config.rotary_adjacent_pairs:
        a, b = turned[..., 0::2], turned[..., 1::2]
        return torch.cat([torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2), kept], -1)
    a, b = turned[..., :half], turned[..., half:]
    if not x.requires_grad:  # in two passes over the activation, not seven
        result = x * torch.cat([cos, cos, cos.new_ones(*cos.shape[:-1], kept.shape[-1])], -1)
        result[..., :half].addcmul_(b, sin, value=-1)
        result[..., half : 2 * half].addcmul_(a, sin)
        return result
    return torch.cat([a * cos - b * sin, b * cos + a * sin, kept], -1)


def _window(w: Weights, site: Site, keys: int) -> int | None:
    c = w.config
    if c.extras.windows and keys > (c.extras.windows[site.layer] or keys):
        return c.extras.windows[site.layer]
    return None if site.stack == "cross" else c.window_size


def hides_only_later_keys(w: Weights, site: Site, keys: int) -> bool:
    """Whether `score_bias` is the plain causal mask, padding aside."""
    causal = w.config.causal and site.stack in ("", "dec")
    return causal and not _window(w, site, keys) and w.config.positional_embedding_type != "alibi"


def score_bias(
    w: Weights,
    site: Site,
    queries: range | Int[Tensor, "row query"],
    keys: int | Int[Tensor, "row key"],
    padding: Bool[Tensor, "row key"] | None,
) -> Float[Tensor, "*broadcast query key"] | None:
    """What is added to attention scores: minus infinity where a key is hidden, and ALiBi's slopes.

    `queries` are their positions, in all rows alike or in each. `keys` is their number, or their positions.
    """
    c, like = w.config, w.like
    has_later_keys = isinstance(queries, Tensor) or isinstance(keys, Tensor) or queries.start < keys - 1
    causal = c.causal and site.stack in ("", "dec") and has_later_keys
    window = _window(w, site, c.n_ctx if isinstance(keys, Tensor) else keys)
    alibi = c.positional_embedding_type == "alibi" and site.stack != "cross"
    if not (causal or window or alibi or padding is not None):
        return None
    if isinstance(queries, range):
        places = torch.arange(queries.start, queries.stop, device=like.device)
    else:
        places = queries[:, None]  # with an axis for the heads
    key_places = keys[:, None, None] if isinstance(keys, Tensor) else torch.arange(keys, device=like.device)
    behind = places[..., None] - key_places
    bias = like.new_zeros(behind.shape)
    if alibi:  # steeper than the paper's slopes, since our tasks' sequences are short: 2, 1, 1/2, ...
        bias = -(2.0 ** (1 - torch.arange(c.n_heads, device=like.device)))[:, None, None] * behind.abs()
    if causal:
        bias = bias.masked_fill(behind < 0, -torch.inf)
    if window:
        bias = bias.masked_fill(behind.abs() >= window, -torch.inf)
    if padding is not None:  # finite, so that a padded query whose every key is hidden gives no NaN
        bias = bias + padding[:, None, None, :] * (torch.finfo(like.dtype).min / 2)
    return bias
