"""The forward pass. Training, our own architectures and the replay of edits all run these functions."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from interp.config import Config
from interp.data import PAD, Feed, at_positions
from interp.engine import positions
from interp.engine.weights import Weights, attention_name, block_name, final_norm_name, norm_name
from interp.sites import Site, Stack, output_stack

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

Callback = Callable[[Site, Tensor], Tensor]


class Layout(Protocol):
    """Which tokens are being computed, and what happens at each site.

    Everything but attention treats tokens one by one, so it works on any arrangement of them. Attention needs rows.
    """

    @property
    def start(self) -> int:
        """The position of the first query."""

    @property
    def padding(self) -> Bool[Tensor, "row key"] | None: ...

    def at(self, site: Site, value: Tensor) -> Tensor:
        """The activation to go on with."""

    def watches(self, site: Site) -> bool:
        """Whether `at` wants to see this site, so that it cannot be fused away."""

    def known(self, site: Site) -> Tensor | None:
        """The activation, if it need not be computed."""

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        """As whole rows."""

    def as_queries(self, value: Tensor) -> Tensor:
        """As rows from `start` on."""

    def from_queries(self, rows: Tensor) -> Tensor: ...

    def scored(self) -> Self:
        """The tokens whose output matters in the last block."""

    def narrow(self, value: Tensor, to: Self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Grid:
    """The plain layout: every token of every row."""

    padding: Bool[Tensor, "row key"] | None = None
    callback: Callback | None = None
    watched: Container[Site] | None = None
    """The sites that the callback is for; None for all."""
    first_scored: int = 0
    start: int = 0

    def at(self, site: Site, value: Tensor) -> Tensor:
        return self.callback(site, value) if self.callback and self.watches(site) else value

    def watches(self, site: Site) -> bool:
        return self.callback is not None and (self.watched is None or site in self.watched)

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return value

    def as_queries(self, value: Tensor) -> Tensor:
        return value

    def from_queries(self, rows: Tensor) -> Tensor:
        return rows

    def scored(self) -> Self:
        return replace(self, start=self.first_scored) if self.first_scored else self

    def narrow(self, value: Tensor, to: "Grid") -> Tensor:
        return value if to is self else value[:, to.start :]


Memory = tuple[Tensor, Layout]
"""An encoder's output, and how it is laid out."""


def attend(w: Weights, site: Site, x: Tensor, cells: Layout, out: Layout, memory: Memory | None) -> Tensor:
    """Each head's `z` for the tokens of `out`, from the residual stream `x` of the tokens of `cells`."""
    c, name = w.config, attention_name(site) + ".qkv"
    x, width = w.norm(norm_name(site), x), c.n_heads * c.d_head
    read, keyed = memory or (x, cells)
    if memory is None and out is cells:
        q, kv = w.linear(name, x).split([width, 2 * c.kv_heads * c.d_head], -1)
    else:
        q, kv = w.linear(name, cells.narrow(x, out), stop=width), w.linear(name, read, start=width)
    k, v = kv.unflatten(-1, (2, c.kv_heads, c.d_head)).unbind(-3)
    q = out.as_queries(out.at(site.at("q"), q.unflatten(-1, (c.n_heads, c.d_head))))
    k = keyed.as_keys(site.at("k"), keyed.at(site.at("k"), k))
    v = keyed.as_keys(site.at("v"), keyed.at(site.at("v"), v))
    return mixed_values(w, site, q, k, v, out, keyed.padding)


def mixed_values(
    w: Weights, site: Site, q: Tensor, k: Tensor, v: Tensor, out: Layout, padding: Tensor | None
) -> Tensor:
    """Attention proper: `z` from queries, keys and values that are `[row, position, head, feature]`."""
    c, cross = w.config, site.stack == "cross"
    if c.positional_embedding_type == "rotary" and not cross:
        q, k = positions.rotated(w, q, out.start), positions.rotated(w, k, 0)
    if c.kv_heads != c.n_heads:
        k, v = (t.repeat_interleave(c.n_heads // c.kv_heads, 2) for t in (k, v))
    bias = positions.score_bias(w, site, range(out.start, out.start + q.shape[1]), k.shape[1], padding)
    q, k, v, scale = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), 1 / (c.attn_scale or c.d_head**0.5)
    kind = c.cross_attention if cross else "dot"
    if kind == "dot" and not out.watches(site.at("pattern")):
        bias = bias[None] if bias is not None and bias.ndim == 3 else bias
        z = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    else:
        scores = q @ k.mT * scale if kind == "dot" else q.new_zeros(*q.shape[:-1], k.shape[2])
        pattern = torch.zeros_like(scores) if kind == "dummy" else (scores + (0 if bias is None else bias)).softmax(-1)
        pattern = out.at(site.at("pattern"), out.from_queries(pattern.transpose(1, 2)))
        z = out.as_queries(pattern).transpose(1, 2) @ v
    return out.from_queries(z.transpose(1, 2))


def attention(w: Weights, site: Site, x: Tensor, cells: Layout, out: Layout, memory: Memory | None = None) -> Tensor:
    z = out.known(site)
    z = out.at(site, attend(w, site, x, cells, out, memory) if z is None else z)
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
    x = before + attention(w, site.at("z"), x, cells, out)
    if c.d_mlp and not c.parallel_attn_mlp:
        x = out.at(site.at("resid_mid"), x)
    if memory is not None:
        x = x + attention(w, Site("z", site.layer, "cross"), x, out, out, memory)
    if c.d_mlp:
        x = x + mlp(w, site.at("mlp_out"), before if c.parallel_attn_mlp else x, out)
    return out.at(site.at("resid_post"), x)


def embed(w: Weights, stack: Stack, tokens: Int[Tensor, "row position"], start: int = 0) -> Tensor:
    x = functional.embedding(tokens.clamp(min=0), w.tensors["embed.W_E"])
    table = positions.added(w, stack, start + tokens.shape[1])
    return x if table is None else x + table[start:]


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
    """The output stack, to the normalised residual stream of the tokens of `cells.scored()`."""
    c = w.config
    for layer in range(first_layer, c.n_layers):
        out = cells.scored() if layer == c.n_layers - 1 else cells
        x = block(w, Site("resid_pre", layer, output_stack(c)), x, cells, out, memory)
    return w.final_norm(x)


def hidden(
    w: Weights, feed: Feed, callback: Callback | None = None, watched: Container[Site] | None = None
) -> Float[Tensor, "row answer model"]:
    """What the unembedding reads at the scored positions. A callback sees all positions of the sites it watches."""

    def padding(tokens: Tensor) -> Tensor | None:
        return tokens == PAD if (tokens[:, -1] == PAD).any() else None

    c, memory = w.config, None
    if feed.source is not None:
        memory = encode(w, embed(w, "enc", feed.source), Grid(padding(feed.source), callback, watched))
    first = 0 if callback else int(feed.scored.min())
    grid = Grid(None if c.causal else padding(feed.tokens), callback, watched, first)
    return at_positions(decode(w, decoder_input(w, feed.tokens, memory), grid, memory), feed.scored - first)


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
