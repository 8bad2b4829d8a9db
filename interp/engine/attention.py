"""Attention, from the residual stream to each head's `z`. The ways of computing it differ in speed alone."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.config import Config
from interp.engine import positions
from interp.engine.layout import Layout, Memory
from interp.engine.weights import Weights, attention_name, norm_name
from interp.sites import Site

Heads = Float[Tensor, "row position head feature"]

_FEW_KEYS = 48
"""Up to here, plain products outrun torch's fused attention on a CPU."""
_FOLDED_KEYS = 32
"""Up to this many over all heads, a row's heads are one problem. With gradients nothing else gains."""


def attend(
    w: Weights, site: Site, x: Tensor, asking: Tensor, cells: Layout, out: Layout, memory: Memory | None
) -> Tensor:
    """Each head's `z` for the tokens of `out`. `asking` is their residual stream, and `x` that of `cells`."""
    c, name = w.config, attention_name(site) + ".qkv"
    if memory is None and 2 * asking.numel() <= x.numel() and _needs_no_keys(c, site, cells):
        return _without_keys(w, site, x, asking, cells, out)
    x, width = w.norm(norm_name(site), x), c.n_heads * c.d_head
    read, keyed = memory or (x, cells)
    if memory is None and x.numel() <= asking.numel():
        q, kv = w.linear(name, x).split([width, 2 * c.kv_heads * c.d_head], -1)
        q = cells.narrow(q, out)
    else:
        q, kv = w.linear(name, cells.narrow(x, out), stop=width), w.linear(name, read, start=width)
    k, v = kv.unflatten(-1, (2, c.kv_heads, c.d_head)).unbind(-3)
    q = out.as_queries(out.at(site.at("q"), q.unflatten(-1, (c.n_heads, c.d_head))))
    k = keyed.as_keys(site.at("k"), keyed.at(site.at("k"), k))
    v = keyed.as_keys(site.at("v"), keyed.at(site.at("v"), v))
    return mixed_values(w, site, q, k, v, out, keyed.padding)


def mixed_values(w: Weights, site: Site, q: Heads, k: Heads, v: Heads, out: Layout, padding: Tensor | None) -> Tensor:
    """Attention proper: `z` from queries, keys and values."""
    c, cross = w.config, site.stack == "cross"
    if c.positional_embedding_type == "rotary" and not cross:
        q, k = positions.rotated(w, q, out.start), positions.rotated(w, k, 0)
    bias = positions.score_bias(w, site, range(out.start, out.start + q.shape[1]), k.shape[1], padding)
    kind, scale = c.cross_attention if cross else "dot", _scale(c)
    fused = kind == "dot" and not out.watches(site.at("pattern"))
    few = c.n_ctx * c.kv_heads <= _FOLDED_KEYS if q.requires_grad else k.shape[1] <= _FEW_KEYS
    if fused and few and q.device.type == "cpu" and (bias is None or bias.ndim == 2):
        return out.from_queries(_folded(q, k, v, bias, scale))
    if c.kv_heads != c.n_heads:
        k, v = (t.repeat_interleave(c.n_heads // c.kv_heads, 2) for t in (k, v))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if fused:
        bias = bias[None] if bias is not None and bias.ndim == 3 else bias
        z = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    else:
        scores = q @ k.mT * scale if kind == "dot" else q.new_zeros(*q.shape[:-1], k.shape[2])
        pattern = torch.zeros_like(scores) if kind == "dummy" else (scores + (0 if bias is None else bias)).softmax(-1)
        pattern = out.at(site.at("pattern"), out.from_queries(pattern.transpose(1, 2)))
        z = out.as_queries(pattern).transpose(1, 2) @ v
    return out.from_queries(z.transpose(1, 2))


def _scale(config: Config) -> float:
    return 1 / (config.attn_scale or config.d_head**0.5)


def _folded(q: Heads, k: Heads, v: Heads, bias: Float[Tensor, "query key"] | None, scale: float) -> Heads:
    """A CPU spends more on each row and head than on a few keys, so it is given fewer, larger problems.

    Heads that share their keys are one problem. With very few keys all heads are, and a mask keeps them apart.
    """
    (rows, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    problems = 1 if keys * kv_heads <= _FOLDED_KEYS else kv_heads
    q, k, v = (t.unflatten(2, (problems, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1) for t in (q, k, v))
    own = torch.eye(kv_heads // problems, dtype=q.dtype).repeat_interleave(heads // kv_heads, 0).log()
    bias = (q.new_zeros(queries, keys) if bias is None else bias)[:, None, :, None] + own[:, None]
    z = _weighted(q, k, v, bias.reshape(q.shape[1], -1), scale)
    return z.unflatten(0, (rows, problems)).unflatten(2, (queries, -1)).transpose(1, 2).flatten(2, 3)


def _weighted(q: Tensor, k: Tensor, v: Tensor, bias: Float[Tensor, "query key"] | None, scale: float) -> Tensor:
    """Of `[problem, token, feature]`. torch's fused kernel is the quicker only for many keys, or a single query."""
    if k.shape[1] <= _FEW_KEYS and q.shape[1] > 1:
        return torch.bmm(torch.baddbmm(q.new_zeros(()) if bias is None else bias, q, k.mT, alpha=scale).softmax(-1), v)
    q, k, v = (t.unsqueeze(1) for t in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale).squeeze(1)


def _needs_no_keys(c: Config, site: Site, cells: Layout) -> bool:
    """Several heads would each need a query as wide as the stream, which costs more than it saves."""
    plain = c.pads_freely and c.n_heads == 1 and c.positional_embedding_type not in ("rotary", "alibi")
    return plain and not any(cells.watches(site.at(kind)) for kind in ("k", "v", "pattern"))


def _without_keys(w: Weights, site: Site, x: Tensor, asking: Tensor, cells: Layout, out: Layout) -> Tensor:
    """Each query is taken back through W_K to meet the stream itself, and only what it gathers goes through W_V.

    The keys' bias moves all of a query's scores alike, so it drops out. The values' is weighted by a total of one.
    """
    name, norm = attention_name(site) + ".qkv", norm_name(site)
    to_queries, to_keys, to_values = w.tensors[f"{name}.weight"].chunk(3)
    of_queries, _, of_values = w.tensors[f"{name}.bias"].chunk(3) if f"{name}.bias" in w.tensors else [None] * 3
    q = out.at(site.at("q"), functional.linear(w.norm(norm, asking), to_queries, of_queries).unsqueeze(-2))
    q, stream = out.as_queries(q.squeeze(-2) @ to_keys), w.norm(norm, cells.as_keys(site.at("resid_pre"), x))
    bias = positions.score_bias(w, site, range(out.start, out.start + q.shape[1]), stream.shape[1], None)
    gathered = out.from_queries(_weighted(q, stream, stream, bias, _scale(w.config)))
    return functional.linear(gathered, to_values, of_values).unsqueeze(-2)
