"""Attention, from the residual stream to each head's `z`. Where there are several paths, they differ only in speed."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.backends.engine import kernels, position_schemes
from interp.backends.engine.layout import Carried, HeadInputs, Heads, Layout, Memory
from interp.backends.engine.nonlinearities import soft_capped
from interp.backends.engine.weights import Weights
from interp.devices import sent
from interp.models.config import PLAIN, Config
from interp.models.precision import contracted, widened
from interp.models.sites import Site, keys_of
from interp.models.weight_names import attention_name, final_norm_name, norm_name

_FEW_KEYS = 48
"""With up to this many keys, plain matrix products are faster on a CPU than torch's fused attention."""
_FOLDED_KEYS = 32
"""With up to this many keys over all heads, `_folded` handles a row's heads in one product. When gradients are needed,
that is the only case in which it is faster."""
_BLOCK = 256
"""Queries."""


def attend(
    w: Weights,
    site: Site,
    x: Tensor,
    query_x: Tensor,
    layout: Layout,
    out: Layout,
    memory: Memory | None,
    carried: Carried,
) -> Tensor:
    """Each head's `z` for the tokens of `out`.

    `x` is the residual stream of the tokens of `layout`, and `query_x` that of the tokens of `out`. Keys and values
    come from `x`, or in cross-attention from `memory`.
    """
    if (shared := keys_of(w.config, site)).layer != site.layer:
        return _with_shared_keys(w, site, shared, x, layout, out, carried)
    if streams := layout.head_inputs(site, x):
        q, k, v = (heads for inputs in streams for heads in _project_by_head(w, site, inputs))
    elif memory is None and 2 * query_x.numel() <= x.numel() and _needs_no_keys(w.config, site, layout):
        return _without_keys(w, site, x, query_x, layout, out)
    else:
        q, k, v = _project(w, site, x, query_x, layout, out, memory)
    keys = layout if memory is None else memory[1]
    q = out.as_queries(out.at(site.at("q"), q))
    k = keys.as_keys(site.at("k"), keys.at(site.at("k"), k))
    v = keys.as_keys(site.at("v"), keys.at(site.at("v"), v))
    if site.layer in w.config.extras.keys_from:
        carried.keys.update({site.at("k"): k, site.at("v"): v})
    return mixed_values(w, site, q, k, v, out, keys.padding)


def _with_shared_keys(
    w: Weights, site: Site, shared: Site, x: Tensor, layout: Layout, out: Layout, carried: Carried
) -> Tensor:
    """For a layer that has only queries of its own."""
    if streams := layout.head_inputs(site, x):
        (q,) = _project_by_head(w, site, streams[0])
    else:
        q = w.linear(attention_name(site) + ".qkv", w.pre_norm(site, layout.narrow(x, out)))
        q = q.unflatten(-1, (w.config.n_heads, -1))
    for skipped in {shared, shared.at("v")} - carried.keys.keys():
        carried.keys[skipped] = layout.cached_keys(skipped)
    q = out.as_queries(out.at(site.at("q"), q))
    return mixed_values(w, site, q, carried.keys[shared], carried.keys[shared.at("v")], out, layout.padding)


def _project(
    w: Weights, site: Site, x: Tensor, query_x: Tensor, layout: Layout, out: Layout, memory: Memory | None
) -> tuple[Heads, Heads, Heads]:
    """Queries, keys and values when all heads read the same input."""
    c, name = w.config.attention(site.layer), attention_name(site) + ".qkv"
    x, width = w.pre_norm(site, x), c.n_heads * c.d_head
    if memory is None and x.numel() <= query_x.numel():
        q, kv = w.linear(name, x).split([width, 2 * c.kv_heads * c.d_head], -1)
        q = layout.narrow(q, out)
    else:
        q = w.linear(name, layout.narrow(x, out), stop=width)
        kv = w.linear(name, x if memory is None else memory[0], start=width)
    k, v = kv.unflatten(-1, (2, c.kv_heads * c.d_head)).unbind(-2)
    q, k = _across_heads(w, site.at("q"), q), _across_heads(w, site.at("k"), k)
    shared = (c.kv_heads, c.d_head)
    return q.unflatten(-1, (c.n_heads, c.d_head)), k.unflatten(-1, shared), v.unflatten(-1, shared)


def _across_heads(w: Weights, site: Site, x: Tensor) -> Tensor:
    """A norm that spans all heads comes before the sites `q` and `k`, so that an edit of one head moves no other."""
    spans = w.config.extras.qk_norm == "all" and site.kind != "v"
    return w.rms_norm(f"{attention_name(site)}.{site.kind}_norm", x) if spans else x


def _project_by_head(w: Weights, site: Site, inputs: HeadInputs) -> Iterator[Tensor]:
    """The same when heads have separate inputs. Gives one tensor for each entry of `inputs.cached`."""
    c, from_encoder = w.config, "q" not in inputs.cached
    name, first, offset = attention_name(site) + ".qkv", 0, c.n_heads * from_encoder
    groups = [
        (group, w.norm(final_norm_name("enc"), x) if from_encoder else w.pre_norm(site, x))
        for group, x in inputs.groups
    ]
    for kind, cached in inputs.cached.items():
        count, heads = cached.shape[1], cached
        d_head = cached.shape[2]
        rows = (offset + first) * d_head, (offset + first + count) * d_head
        ((weight, bias),), spans = w.rows(name, *rows), c.extras.qk_norm == "all" and kind != "v"
        weight, bias = (
            weight.unflatten(0, (count, -1)),
            w.like.new_zeros(count, 1) if bias is None else bias.view(count, -1),
        )
        for group, x in groups:
            own = [head - first for head in group if 0 <= head - first < count]
            if x.ndim == 3 and spans:  # each head's input goes through the whole projection, for the norm's scale
                every = _across_heads(w, site.at(kind), w.linear(name, x[first : first + count], *rows))
                heads = every.unflatten(2, (count, -1)).diagonal(dim1=0, dim2=2).mT
            elif x.ndim == 3:
                heads = contracted("htm,hdm->thd", x[first : first + count], weight) + bias
            elif own:
                heads = heads.clone() if heads is cached else heads
                if spans or len(own) > count // 2:
                    every = _across_heads(w, site.at(kind), w.linear(name, x, *rows))
                    chosen = sent(own, x.device)
                    heads[:, chosen] = every.view_as(heads)[:, chosen]
                else:
                    for head in own:
                        heads[:, head] = kernels.linear(x, weight[head], None) + bias[head]
        first += count
        yield heads


def mixed_values(w: Weights, site: Site, q: Heads, k: Heads, v: Heads, out: Layout, padding: Tensor | None) -> Tensor:
    """`z` from queries, keys and values. They are the bare projections, and layouts cache them as such."""
    c, cross, cache, scale = w.config, site.stack == "cross", out.earlier, _scale(w.config)
    watched = out.watches(site.at("pattern"))
    fused = (not cross or c.cross_attention == "dot") and not (c.extras.score_cap or c.extras.sinks or watched)
    keys, v = keys_of(c, site), positioned(w, site.at("v"), v, 0)
    if (arranged := out.arrangement) is not None:
        q, k = positioned(w, site.at("q"), q, arranged.queries), positioned(w, keys, k, arranged.keys)
        bias = position_schemes.score_bias(w, site, arranged.queries, arranged.keys, padding)
        assert bias is not None
        bias.masked_fill_(arranged.hidden[:, None], -torch.inf)
    elif cache is None or cross:
        q, k = positioned(w, site.at("q"), q, out.start), positioned(w, keys, k, 0)
        if fused and padding is None and _is_mostly_triangle(w, site, out.start, k.shape[1]):
            return out.from_queries(_causal(q, k, v, out.start, scale))
        bias = position_schemes.score_bias(w, site, range(out.start, out.start + q.shape[1]), k.shape[1], padding)
    else:
        q, k = positioned(w, site.at("q"), q, cache.newest), positioned(w, keys, k, cache.newest)
        k, v = cache.extended(keys, k), cache.extended(keys.at("v"), v)
        bias = position_schemes.score_bias(w, site, cache.newest, k.shape[1], padding)
    few = c.n_ctx * c.kv_heads <= _FOLDED_KEYS if q.requires_grad else k.shape[1] <= _FEW_KEYS
    if fused and few and q.device.type == "cpu" and (bias is None or bias.ndim == 2):
        return out.from_queries(_folded(q, k, v, bias, scale))
    if fused and cache is not None and (bias is None or bias.shape[-3:-1] == (1, 1)):
        return _one_query(q, k, v, bias, scale)
    q, k, v = _by_head(q, k, v)
    if fused:
        bias = bias[None] if bias is not None and bias.ndim == 3 else bias
        z = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    elif watched:
        pattern = out.at(site.at("pattern"), out.from_queries(_pattern(w, site, q, k, bias).transpose(1, 2)))
        z = out.as_queries(pattern).transpose(1, 2) @ v
    else:
        z = _in_blocks(w, site, q, k, v, bias)
    return out.from_queries(z.transpose(1, 2))


def head_patterns(
    w: Weights, site: Site, q: Heads, k: Heads, heads: Sequence[int], start: int, padding: Tensor | None
) -> Float[Tensor, "row query chosen key"]:
    """The patterns of these heads alone, from a layer's keys and its queries from position `start` on."""
    c = w.config
    q = positioned(w, site.at("q"), torch.stack([q[:, :, head] for head in heads], 2), start)
    k = torch.stack([k[:, :, head * k.shape[2] // c.n_heads] for head in heads], 2)
    k = positioned(w, keys_of(c, site), k, 0)
    bias = position_schemes.score_bias(w, site, range(start, start + q.shape[1]), k.shape[1], padding)
    if bias is not None and bias.ndim > 2 and bias.shape[-3] > 1:
        bias = torch.stack([bias[..., head, :, :] for head in heads], -3)
    return _pattern(w, site, q.transpose(1, 2), k.transpose(1, 2), bias, heads).transpose(1, 2)


def _by_head(q: Heads, k: Heads, v: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """As `[row, head, position, feature]`, with keys and values for every query head."""
    if k.shape[2] != q.shape[2]:
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _pattern(
    w: Weights, site: Site, q: Tensor, k: Tensor, bias: Tensor | None, heads: Sequence[int] | None = None
) -> Float[Tensor, "row head query key"]:
    """`heads` says which these are, unless they are all."""
    c = w.config
    kind = c.cross_attention if site.stack == "cross" else "dot"
    scores = q @ k.mT * _scale(c) if kind == "dot" else q.new_zeros(*q.shape[:-1], k.shape[2])
    scores = soft_capped(scores, c.extras.score_cap)
    if c.extras.sinks:
        sinks = w.tensors[f"{attention_name(site)}.sinks"]
        sinks = sinks if heads is None else torch.stack([sinks[head] for head in heads])
        scores = scores if bias is None else scores + bias
        return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return torch.zeros_like(scores) if kind == "dummy" else (scores + (0 if bias is None else bias)).softmax(-1)


def _in_blocks(w: Weights, site: Site, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Attention that torch has no fused kernel for. It takes some queries at a time, so that no pattern is whole."""
    blocks = []
    for start in range(0, max(1, q.shape[2]), _BLOCK):
        own = bias if bias is None or bias.shape[-2] == 1 else bias[..., start : start + _BLOCK, :]
        blocks.append(_pattern(w, site, q[:, :, start : start + _BLOCK], k, own) @ v)
    return torch.cat(blocks, 2)


def _is_mostly_triangle(w: Weights, site: Site, start: int, keys: int) -> bool:
    """Whether `_causal` applies, and skips more scores than it adds."""
    return keys > max(_FEW_KEYS, 2 * start) and position_schemes.hides_only_later_keys(w, site, keys)


def _causal(q: Heads, k: Heads, v: Heads, start: int, scale: float) -> Heads:
    """With no mask in memory, and no score computed for a later key. The kernel needs a query at every position."""
    if start:
        q = functional.pad(q, (0, 0, 0, 0, start, 0))
    z = functional.scaled_dot_product_attention(*_by_head(q, k, v), is_causal=True, scale=scale)
    return z.transpose(1, 2)[:, start:]


def positioned(w: Weights, site: Site, x: Heads, start: int | Int[Tensor, "row position"]) -> Heads:
    """Queries, keys or values after each head's own norm and rotation. See `rotated` for `start`."""
    if site.kind == "v":
        return w.rms_norm(f"{attention_name(site)}.v_norm", x) if w.config.extras.value_norm else x
    if w.config.extras.qk_norm == "head":
        x = w.rms_norm(f"{attention_name(site)}.{site.kind}_norm", x)
    if w.config.positional_embedding_type == "rotary" and site.stack != "cross":
        x = position_schemes.rotated(w, site, x, start)
    return x


def _one_query(q: Heads, k: Heads, v: Heads, bias: Tensor | None, scale: float) -> Heads:
    """Heads that share their keys are taken as several queries of one head, so that the keys need not be copied."""
    grouped = q[:, 0].unflatten(1, (k.shape[2], -1))
    z = functional.scaled_dot_product_attention(grouped, k.transpose(1, 2), v.transpose(1, 2), bias, scale=scale)
    return z.flatten(1, 2)[:, None]


def _scale(config: Config) -> float:
    return 1 / (config.attn_scale or config.d_head**0.5)


def _folded(q: Heads, k: Heads, v: Heads, bias: Float[Tensor, "query key"] | None, scale: float) -> Heads:
    """Attention with heads folded into the position axis, which makes fewer and larger matrix products.

    On short sequences, a CPU's overhead for each product outweighs the arithmetic. Heads that share their keys are
    folded together. With very few keys all heads are, and a mask stops each from attending to the others' keys.
    """
    (rows, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    groups = 1 if keys * kv_heads <= _FOLDED_KEYS else kv_heads
    q, k, v = (t.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1) for t in (q, k, v))
    own = torch.eye(kv_heads // groups, dtype=q.dtype).repeat_interleave(heads // kv_heads, 0).log()
    bias = (q.new_zeros(queries, keys) if bias is None else bias)[:, None, :, None] + own[:, None]
    z = _weighted(q, k, v, bias.reshape(q.shape[1], -1), scale)
    return z.unflatten(0, (rows, groups)).unflatten(2, (queries, -1)).transpose(1, 2).flatten(2, 3)


def _weighted(q: Tensor, k: Tensor, v: Tensor, bias: Float[Tensor, "query key"] | None, scale: float) -> Tensor:
    """Attention on `[batch, token, feature]`. torch's fused kernel is faster only for many keys or a single query."""
    if k.shape[1] <= _FEW_KEYS and q.shape[1] > 1:
        return torch.bmm(torch.baddbmm(q.new_zeros(()) if bias is None else bias, q, k.mT, alpha=scale).softmax(-1), v)
    q, k, v = (t.unsqueeze(1) for t in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale).squeeze(1)


def _needs_no_keys(c: Config, site: Site, layout: Layout) -> bool:
    """Whether `_without_keys` applies. With several heads it is slower, since each needs a `d_model`-wide query."""
    plain = c.pads_freely and c.n_heads == 1 and c.positional_embedding_type not in ("rotary", "alibi")
    unwatched = not any(layout.watches(site.at(kind)) for kind in ("k", "v", "pattern"))
    return plain and c.extras == PLAIN and unwatched and layout.arrangement is None


def _without_keys(w: Weights, site: Site, x: Tensor, query_x: Tensor, layout: Layout, out: Layout) -> Tensor:
    """One head's attention without computing keys or values, which is faster when few tokens have a query.

    Scores are `(q W_K^T) x^T`, and `z` is `(pattern x) W_V + b_V`. The key bias shifts all of a query's scores
    equally, so the softmax ignores it. The value bias can be added last because each row of the pattern sums to one.
    """
    name, norm = attention_name(site) + ".qkv", norm_name(site)
    to_queries, to_keys, to_values = widened(torch.cat([weight for weight, _ in w.rows(name)])).chunk(3)
    of_queries, _, of_values = w.tensors[f"{name}.bias"].chunk(3) if f"{name}.bias" in w.tensors else [None] * 3
    q = out.at(site.at("q"), functional.linear(w.norm(norm, query_x), to_queries, of_queries).unsqueeze(-2))
    q, stream = out.as_queries(q.squeeze(-2) @ to_keys), w.norm(norm, layout.as_keys(site.at("resid_pre"), x))
    bias = position_schemes.score_bias(w, site, range(out.start, out.start + q.shape[1]), stream.shape[1], None)
    gathered = out.from_queries(_weighted(q, stream, stream, bias, _scale(w.config)))
    return functional.linear(gathered, to_values, of_values).unsqueeze(-2)
