"""The forward pass. Training, our own architectures and the replay of edits all run these functions."""

from collections.abc import Container

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.config import Config
from interp.data import PAD, Feed, at_positions
from interp.engine import positions
from interp.engine.activations import ACTIVATIONS
from interp.engine.attention import attend
from interp.engine.distinct import Distinct
from interp.engine.layout import Callback, Grid, Layout, Memory
from interp.engine.weights import Weights, attention_name, block_name, final_norm_name, norm_name
from interp.sites import Site, Stack, output_stack


def attention(
    w: Weights, site: Site, x: Tensor, asking: Tensor, cells: Layout, out: Layout, memory: Memory | None = None
) -> Tensor:
    z = out.known(site)
    z = out.at(site, attend(w, site, x, asking, cells, out, memory) if z is None else z)
    return out.at(site.at("attn_out"), w.linear(attention_name(site) + ".out", z.flatten(-2)))


def mlp(w: Weights, site: Site, x: Tensor, cells: Layout) -> Tensor:
    name, activation = block_name(site) + ".mlp", ACTIVATIONS[w.config.act_fn]
    x = w.norm(norm_name(site), x)
    neurons = w.linear(f"{name}.in", x)
    neurons = activation(w.linear(f"{name}.gate", x)) * neurons if w.config.gated_mlp else activation(neurons)
    return cells.at(site, w.linear(f"{name}.out", cells.at(site.at("neurons"), neurons)))


def block(w: Weights, site: Site, x: Tensor, cells: Layout, out: Layout, memory: Memory | None) -> Tensor:
    """One layer, from its `resid_pre` on the tokens of `cells` to its `resid_post` on those of `out`."""
    c = w.config
    x = cells.at(site, x)
    before = cells.narrow(x, out)
    x = before + attention(w, site.at("z"), x, before, cells, out)
    if c.d_mlp and not c.parallel_attn_mlp:
        x = out.at(site.at("resid_mid"), x)
    if memory is not None:
        x = x + attention(w, Site("z", site.layer, "cross"), x, x, out, out, memory)
    if c.d_mlp:
        x = x + mlp(w, site.at("mlp_out"), before if c.parallel_attn_mlp else x, out)
    return out.at(site.at("resid_post"), x)


def embed(w: Weights, stack: Stack, tokens: Int[Tensor, "row position"], start: int = 0) -> Tensor:
    x = functional.embedding(tokens.clamp(min=0), w.tensors["embed.W_E"])
    table = positions.added(w, stack, start + tokens.shape[1])
    return x if table is None else x + (table[start:] if start else table)


def decoder_input(w: Weights, tokens: Int[Tensor, "row position"], memory: Memory | None, start: int = 0) -> Tensor:
    """The output stack's embeddings from `start` on, the first with the source's summary if the model takes one."""
    x = embed(w, output_stack(w.config), tokens, start)
    if memory is None or start or not w.config.summary:
        return x
    encoded, padding = memory[0], memory[1].padding
    real = torch.ones_like(encoded[:, :, :1]) if padding is None else ~padding[:, :, None]
    return torch.cat([x[:, :1] + (encoded * real).sum(1, keepdim=True) / real.sum(1, keepdim=True), x[:, 1:]], 1)


def encode(w: Weights, x: Tensor, cells: Layout, first_layer: int = 0) -> Memory:
    for layer in range(first_layer, w.config.n_encoder_layers):
        x = block(w, Site("resid_pre", layer, "enc"), x, cells, cells, None)
    return w.norm(final_norm_name("enc"), x), cells


def decode(w: Weights, x: Tensor, cells: Layout, memory: Memory | None, first_layer: int = 0) -> Tensor:
    """The output stack, to the normalised residual stream of the tokens of `cells.onward(last=True)`."""
    c = w.config
    for layer in range(first_layer, c.n_layers):
        out = cells.onward(layer == c.n_layers - 1)
        x, cells = block(w, Site("resid_pre", layer, output_stack(c)), x, cells, out, memory), out
    return w.final_norm(x)


def hidden(
    w: Weights,
    feed: Feed,
    callback: Callback | None = None,
    watched: Container[Site] | None = None,
    *,
    read_only: bool = False,
) -> Float[Tensor, "row answer model"]:
    """What the unembedding reads at the scored positions. A callback sees all positions of the sites it watches.

    If it is `read_only`, rows may share their work, and what it sees at padding means nothing.
    """

    def padding(tokens: Tensor) -> Tensor | None:
        return tokens == PAD if (tokens[:, -1] == PAD).any() else None

    c, memory = w.config, None
    if feed.source is not None:
        memory = encode(w, embed(w, "enc", feed.source), Grid(padding(feed.source), callback, watched))
    first = 0 if callback else int(feed.scored.min())
    grid = Grid(None if c.causal else padding(feed.tokens), callback, watched, first)
    if (read_only or not callback) and (cells := Distinct.of(c, feed.tokens, grid)):
        x = decode(w, _embed_at(w, feed.tokens, cells.places), cells, None)
    else:
        x = decode(w, decoder_input(w, feed.tokens, memory), grid, memory)
    return x if x.shape[1] == feed.scored.shape[1] == 1 else at_positions(x, feed.scored - first)


def _embed_at(w: Weights, tokens: Int[Tensor, "row position"], places: Int[Tensor, " cell"]) -> Tensor:
    x = functional.embedding(tokens.flatten()[places].clamp(min=0), w.tensors["embed.W_E"])
    table = positions.added(w, "", tokens.shape[1])
    return x if table is None else x + functional.embedding(places % tokens.shape[1], table)


def pooling(config: Config, logits: Float[Tensor, "*edit row position class"], tokens: Tensor) -> Tensor:
    """The weight of each position in a classifier's verdict."""
    real = (tokens != PAD).expand(logits.shape[:-1])
    if config.pooling == "mean":
        return real.to(logits.dtype) / real.sum(-1, keepdim=True)
    margin = (logits[..., -1] - logits[..., :-1].logsumexp(-1)).masked_fill(~real, torch.inf)
    return functional.one_hot(margin.argmin(-1), real.shape[-1]).to(logits.dtype)


def unembed(
    w: Weights, x: Float[Tensor, "*edit row answer model"], feed: Feed, columns: Int[Tensor, "row column"] | None = None
) -> Tensor:
    """Logits `[..., row, answer, token]`, of all tokens or of each row's `columns`."""
    if columns is not None and w.config.architecture != "classifier":
        logits, bias = x @ w.tensors["unembed.weight"][columns].mT, w.tensors.get("unembed.bias")
        return logits if bias is None else logits + bias[columns][:, None]
    logits = w.linear("unembed", x)
    if w.config.architecture == "classifier":
        logits = pooling(w.config, logits, feed.tokens)[..., None, :] @ logits
    return logits if columns is None else only_columns(logits, columns)


def only_columns(logits: Tensor, columns: Int[Tensor, "row column"]) -> Tensor:
    return logits.gather(-1, columns[:, None].expand(*logits.shape[:-1], -1))
