"""The forward pass: with `attention.py`, the only place that says how a block is wired.

Training, generation, the replay of edits and edge patching all run these functions, each with its own `Layout`.
"""

from collections.abc import Container, Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.backends.engine import kernels, position_schemes
from interp.backends.engine.attention import attend
from interp.backends.engine.distinct import Distinct
from interp.backends.engine.embeddings import token_embeddings
from interp.backends.engine.experts import mixture
from interp.backends.engine.layout import Callback, Carried, Grid, Layout, Memory, picked
from interp.backends.engine.nonlinearities import ACTIVATIONS, soft_capped
from interp.backends.engine.per_layer_embeddings import gated_embedding
from interp.backends.engine.weights import Weights
from interp.models.config import Config
from interp.models.feed import Feed
from interp.models.layers import Experts
from interp.models.precision import contracted, widened
from interp.models.sites import Site, Stack, output_stack
from interp.models.tokens import PAD, at_positions
from interp.models.weight_names import attention_name, block_name, final_norm_name, norm_name, stream_scale


def attention(
    w: Weights,
    site: Site,
    x: Tensor,
    query_x: Tensor,
    layout: Layout,
    out: Layout,
    memory: Memory | None,
    carried: Carried,
) -> Tensor:
    """What an attention layer adds to the residual stream. The arguments are those of `attend`."""
    z = out.known(site)
    z = out.at(site, attend(w, site, x, query_x, layout, out, memory, carried) if z is None else z)
    output_site = site.at("attn_out")
    if (output := out.known(output_site)) is None:
        output = w.post_norm(site, summed_heads(w, site, z))
    return out.at(output_site, output)


def summed_heads(w: Weights, site: Site, z: Tensor) -> Tensor:
    """Attention's output before any norm that follows it."""
    return w.linear(attention_name(site) + ".out", z.flatten(-2))


def head_outputs(
    w: Weights, site: Site, z: Float[Tensor, "token head d"], heads: list[int]
) -> Float[Tensor, "chosen token model"]:
    """`summed_heads`, split into these heads and without its bias.

    Edge patching takes `attn_out` to be the `post_norm` of their sum, so it must learn of any other step after W_O.
    """
    weight = w.tensors[f"{attention_name(site)}.out.weight"].unflatten(1, z.shape[1:])
    if len(heads) == z.shape[1]:
        return contracted("thd,mhd->htm", z, weight)
    return torch.stack([kernels.linear(z[:, head], weight[:, head], None) for head in heads])


def mlp(w: Weights, site: Site, x: Tensor, layout: Layout) -> Tensor:
    """What an MLP adds to the residual stream `x`."""
    if (output := layout.known(site)) is not None:
        return layout.at(site, output)
    x = layout.read(site, x)
    kind = w.config.layer(site.layer).mlp
    normalised = w.pre_norm(site, x)
    if not isinstance(kind, Experts):
        output = _dense(w, site, normalised, layout)
    elif kind.shared is None:
        output = mixture(w, site, normalised, normalised, layout)
    else:  # in Gemma 4, the dense MLP, the experts and the router have norms of their own
        name = norm_name(site)
        shared = _dense(w, site, normalised, layout)
        routed = mixture(w, site, w.rms_norm(f"{name}_experts", x), w.rms_norm(f"{name}_router", x), layout)
        output = w.rms_norm(f"{name}_shared_post", shared) + w.rms_norm(f"{name}_experts_post", routed)
    return layout.at(site, w.post_norm(site, output))


def _dense(w: Weights, site: Site, x: Tensor, layout: Layout) -> Tensor:
    name, activation = block_name(site) + ".mlp", ACTIVATIONS[w.config.act_fn]
    neurons = w.linear(f"{name}.in", x)
    neurons = activation(w.linear(f"{name}.gate", x)) * neurons if w.config.gated_mlp else activation(neurons)
    return w.linear(f"{name}.out", layout.at(site.at("neurons"), neurons))


def block(
    w: Weights, site: Site, x: Tensor, layout: Layout, out: Layout, memory: Memory | None, carried: Carried
) -> Tensor:
    """One layer, from `resid_pre` for the tokens of `layout` to `resid_post` for the tokens of `out`."""
    c = w.config
    x = layout.at(site, x)
    before = layout.narrow(x, out)
    x = before + attention(w, site.at("z"), x, before, layout, out, None, carried)
    if c.d_mlp and not c.parallel_attn_mlp:
        x = out.at(site.at("resid_mid"), x)
    if memory is not None:
        x = x + attention(w, Site("z", site.layer, "cross"), x, x, out, out, memory, carried)
    if c.d_mlp:
        x = x + mlp(w, site.at("mlp_out"), before if c.parallel_attn_mlp else x, out)
    if c.extras.ple_width:
        assert carried.tokens is not None
        x = x + gated_embedding(w, site.at("ple_out"), x, carried.tokens, out)
    if c.extras.scales_stream:
        x = x * stream_scale(w.tensors, range(site.layer, site.layer + 1))
    return out.at(site.at("resid_post"), x)


def embed(w: Weights, stack: Stack, tokens: Int[Tensor, "row position"]) -> Tensor:
    """Token and position embeddings."""
    x = token_embeddings(w, tokens)
    table = position_schemes.added(w, stack, tokens.shape[1])
    return x if table is None else x + table


def decoder_input(w: Weights, tokens: Int[Tensor, "row position"], memory: Memory | None) -> Tensor:
    """The output stack's embeddings. With `config.summary`, the encoder's mean output is added at position 0."""
    x = embed(w, output_stack(w.config), tokens)
    if memory is None or not w.config.summary:
        return x
    encoded, padding = memory[0], memory[1].padding
    real = torch.ones_like(encoded[:, :, :1]) if padding is None else ~padding[:, :, None]
    return torch.cat([x[:, :1] + (encoded * real).sum(1, keepdim=True) / real.sum(1, keepdim=True), x[:, 1:]], 1)


def encode(w: Weights, x: Tensor, layout: Layout, first_layer: int = 0) -> Memory:
    """Run the encoder from `resid_pre` of `first_layer` through its final norm."""
    depth = w.config.n_encoder_layers
    for layer in range(first_layer, depth):
        x = block(w, Site("resid_pre", layer, "enc"), x, layout, layout, None, Carried())
    return w.norm(final_norm_name("enc"), layout.read(Site("resid_post", depth - 1, "enc"), x)), layout


def decode(
    w: Weights,
    x: Tensor,
    layout: Layout,
    memory: Memory | None,
    first_layer: int = 0,
    stop: int | None = None,
    tokens: Int[Tensor, "row position"] | None = None,
) -> Tensor:
    """Run the output stack from `resid_pre` of `first_layer` through its final norm, or up to the layer `stop`.

    At the end of the stack, the result holds the tokens of `layout.onward(last=True)`. `tokens` are the whole rows,
    which a model with per-layer embeddings reads again.
    """
    depth, stack = w.config.n_layers, output_stack(w.config)
    carried = Carried(tokens)
    for layer in range(first_layer, depth if stop is None else stop):
        out = layout.onward(layer == depth - 1)
        x, layout = block(w, Site("resid_pre", layer, stack), x, layout, out, memory, carried), out
    return w.final_norm(layout.read(Site("resid_post", depth - 1, stack), x)) if stop is None else x


def hidden(
    w: Weights,
    feed: Feed,
    callback: Callback | None = None,
    watched: Container[Site] | None = None,
    *,
    read_only: bool = False,
    opening: Mapping[Site, Tensor] | None = None,
    stop: int | None = None,
) -> Float[Tensor, "row answer model"]:
    """Run the model up to the unembedding, and return the normalised residual stream at the scored positions.

    `callback` is called at the `watched` sites, with every position. Pass `read_only` if it changes nothing: rows
    with a common prefix can then share work, and the activations that it sees at padding are arbitrary.

    `opening` has the keys and values of some tokens that begin every row. They are then not computed, nor shown to the
    callback. With `stop`, the pass ends before that layer, and is of use to the callback alone.
    """

    def padding(tokens: Tensor) -> Tensor | None:
        return tokens == PAD if (tokens[:, -1] == PAD).any() else None

    c, memory = w.config, None
    if feed.source is not None:
        memory = encode(w, embed(w, "enc", feed.source), Grid(padding(feed.source), callback, watched))
    start = next(iter(opening.values())).shape[1] if opening else 0
    first = 0 if callback else int(feed.scored.min())
    grid = Grid(None if c.causal else padding(feed.tokens), callback, watched, first, start, opening or None)
    if (read_only or not callback) and (distinct := Distinct.of(c, feed.tokens[:, start:], grid)):
        x = decode(w, embed_at(w, feed.tokens, distinct.places, start), distinct, None, stop=stop, tokens=feed.tokens)
        if not first:
            return picked(x, (distinct.later or distinct).slots.gather(1, feed.scored - start))
    else:
        x = decode(w, decoder_input(w, feed.tokens, memory)[:, start:], grid, memory, stop=stop, tokens=feed.tokens)
    return x if x.shape[1] == feed.scored.shape[1] == 1 else at_positions(x, feed.scored - (first or start))


def embed_at(w: Weights, tokens: Int[Tensor, "row position"], places: Int[Tensor, "*token"], start: int = 0) -> Tensor:
    """The output stack's `embed` for only some tokens, given as indices into the flattened `tokens[:, start:]`."""
    x = token_embeddings(w, tokens[:, start:].flatten()[places])
    table = position_schemes.added(w, output_stack(w.config), tokens.shape[1])
    return x if table is None else x + functional.embedding(start + places % (tokens.shape[1] - start), table)


def pooling(config: Config, logits: Float[Tensor, "*edit row position class"], tokens: Tensor) -> Tensor:
    """The weight of each position in a classifier's pooled logits."""
    real = (tokens != PAD).expand(logits.shape[:-1])
    if config.pooling == "mean":
        return real.to(logits.dtype) / real.sum(-1, keepdim=True)
    margin = (logits[..., -1] - logits[..., :-1].logsumexp(-1)).masked_fill(~real, torch.inf)
    return functional.one_hot(margin.argmin(-1), real.shape[-1]).to(logits.dtype)


def unembed(
    w: Weights, x: Float[Tensor, "*edit row answer model"], feed: Feed, columns: Int[Tensor, "row column"] | None = None
) -> Tensor:
    """Logits `[..., row, answer, token]`, for the whole vocabulary or only the token ids in each row's `columns`."""
    return soft_capped(uncapped_logits(w, x, feed, columns), w.config.extras.logit_cap)


def uncapped_logits(w: Weights, x: Tensor, feed: Feed, columns: Tensor | None = None) -> Tensor:
    if columns is not None and w.config.architecture != "classifier":
        logits, bias = x @ widened(w.tensors["unembed.weight"][columns]).mT, w.tensors.get("unembed.bias")
        return logits if bias is None else logits + bias[columns][:, None]
    logits = w.linear("unembed", x)
    if w.config.architecture == "classifier":
        logits = pooling(w.config, logits, feed.tokens)[..., None, :] @ logits
    return logits if columns is None else only_columns(logits, columns)


def only_columns(logits: Tensor, columns: Int[Tensor, "row column"]) -> Tensor:
    return logits.gather(-1, columns[:, None].expand(*logits.shape[:-1], -1))
