"""A forward pass in which every reader has an input of its own.

Everything is counted from the corrupt run. A sender's change is what it writes now less what it wrote there, and a
reader's input is the corrupt stream plus the changes that reach it. No change can arise in a causal prefix that the two
prompts share, so only the positions after it are computed.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.data import Feed, at_positions
from interp.edges.graph import Graph, Mask, Port, Stage
from interp.edges.wiring import Changes, Differentiated, Masked, Store, Wiring
from interp.engine import forward
from interp.engine.attention import mixed_values
from interp.engine.layout import Grid
from interp.engine.weights import Weights, attention_name, final_norm_name, norm_name
from interp.sites import Kind, Site, output_stack, sites

_RECORDED: tuple[Kind, ...] = ("resid_pre", "q", "k", "v", "z", "attn_out", "mlp_out", "resid_post")


class EdgeRun:
    def __init__(self, weights: Weights, graph: Graph, clean: Feed, corrupt: Feed, columns: Tensor | None) -> None:
        c, self._w, self._graph, self._clean, self._columns = weights.config, weights, graph, clean, columns
        self._base: dict[Site, Tensor] = {}
        watched = {site for kind in _RECORDED for site in sites(c, kind)}
        forward.hidden(weights, corrupt, self._base.setdefault, watched, read_only=True)
        self._start = 0
        if c.pads_freely:
            differs = (clean.tokens != corrupt.tokens).any(0)
            self._start = min([int(clean.scored.min()), *differs.nonzero()[:1, 0].tolist()])

    def logits(self, mask: Mask) -> Tensor:
        """With these edges carrying what the model now computes, and all others what the corrupt run had."""
        return self._run(self._w, Masked(self._graph, mask, lambda: self._whole[1]))

    @property
    def clean_logits(self) -> Tensor:
        return self._whole[0]

    def attribution(self, value: Callable[[Tensor], Tensor], along: float) -> Float[Tensor, "reader sender row"]:
        """Each sender's change from corrupt to clean, times the gradient of `value` at each reader's input.

        The gradient is taken with the embeddings `along` the way from the corrupt prompt's to the clean one's.
        """
        wiring = Differentiated(self._graph, self._whole[1])
        with torch.enable_grad():
            leaf = torch.full((), along, device=self._clean.tokens.device, requires_grad=True)
            plain = Weights(self._w.config, self._w.tensors)  # the prepacked kernel has no gradient
            torch.autograd.grad(value(self._run(plain, wiring, leaf)), leaf, allow_unused=True)
        return wiring.scores

    @cached_property
    def _whole(self) -> tuple[Tensor, Store]:
        wiring = Masked(self._graph, self._graph.full, None)
        return self._run(self._w, wiring), wiring.store

    def _run(self, w: Weights, wiring: Wiring, along: Tensor | float = 1.0) -> Tensor:
        for stage in self._graph.stages[:-1]:
            if wiring.skips(stage):
                continue
            if stage.site.kind == "z":
                wiring.write(stage, self._heads(w, stage, wiring))
            elif stage.site.kind == "mlp_out":
                wiring.write(stage, (self._mlp(w, stage, wiring) - self._was(stage.site))[None])
            else:
                wiring.write(stage, (self._embed(w, stage, wiring, along) - self._was(stage.site))[None])
        last = self._graph.stages[-1]
        x = at_positions(_single(wiring, last.ports[0], self._was(last.site)), self._clean.scored - self._start)
        return forward.unembed(w, w.final_norm(x), self._clean, self._columns)

    def _was(self, site: Site) -> Tensor:
        return self._base[site][:, self._start :]

    def _encoded(self) -> Tensor:
        return self._base[Site("resid_post", self._w.config.n_encoder_layers - 1, "enc")]

    def _embed(self, w: Weights, stage: Stage, wiring: Wiring, along: Tensor | float) -> Tensor:
        stack, was = stage.site.stack, self._was(stage.site)
        tokens = self._clean.side(stack == "enc")[:, self._start :]
        if not stage.ports:
            return was + along * (forward.embed(w, stack, tokens, self._start) - was)
        # Only a source is ever corrupted, so here the summary is all that can change.
        encoded = w.norm(final_norm_name("enc"), _single(wiring, stage.ports[0], self._encoded()))
        return forward.decoder_input(w, tokens, (encoded, Grid()))

    def _mlp(self, w: Weights, stage: Stage, wiring: Wiring) -> Tensor:
        site = stage.site
        stream = self._was(site.at("resid_pre"))
        if not w.config.parallel_attn_mlp:
            stream = self._was(site.at("resid_post")) - self._was(site)
        return forward.mlp(w, site, _single(wiring, stage.ports[0], stream), Grid())

    def _heads(self, w: Weights, stage: Stage, wiring: Wiring) -> Changes:
        c, site = w.config, stage.site
        own = Site("resid_pre", site.layer, output_stack(c) if site.stack == "cross" else site.stack)
        stream = self._was(own) + self._was(own.at("attn_out")) if site.stack == "cross" else self._was(own)
        found = self._projected(w, site, stage.ports[0], wiring, stream, norm_name(site))
        if site.stack == "cross":
            found |= self._projected(w, site, stage.ports[1], wiring, self._encoded(), final_norm_name("enc"))
        k, v = (torch.cat([self._base[site.at(kind)][:, : self._start], found[kind]], 1) for kind in ("k", "v"))
        change = mixed_values(w, site, found["q"], k, v, Grid(start=self._start), None) - self._was(site)
        out = w.tensors[f"{attention_name(site)}.out.weight"]
        return torch.einsum("rphd,mhd->hrpm", change, out.unflatten(1, (c.n_heads, c.d_head)))

    def _projected(
        self, w: Weights, site: Site, port: Port, wiring: Wiring, stream: Tensor, norm: str
    ) -> dict[Kind, Tensor]:
        c, name, was = w.config, f"{attention_name(site)}.qkv", [self._was(site.at(kind)) for kind in port.kinds]
        heads, first = torch.cat(was, 2), 0 if "q" in port.kinds else c.n_heads
        weight = w.tensors[f"{name}.weight"].unflatten(0, (-1, c.d_head))[first:]
        bias = w.tensors.get(f"{name}.bias", weight.new_zeros(len(w.tensors[f"{name}.weight"]))).view(-1, c.d_head)[
            first:
        ]
        for readers, x in wiring.read(port, stream):
            x = w.norm(norm, x)
            if x.ndim == 4:
                heads = torch.einsum("hrpm,hdm->rphd", x, weight[: len(x)]) + bias[: len(x)]
            elif len(readers) > len(heads[0, 0]) // 2:  # cheaper than copying their weights
                every = w.linear(name, x, first * c.d_head, (first + heads.shape[2]) * c.d_head)
                heads[:, :, readers] = every.view_as(heads)[:, :, readers]
            else:
                some = functional.linear(x, weight[readers].flatten(0, 1), bias[readers].flatten())
                heads[:, :, readers] = some.unflatten(2, (-1, c.d_head))
        return dict(zip(port.kinds, heads.split([part.shape[2] for part in was], 2), strict=True))


def _single(wiring: Wiring, port: Port, stream: Tensor) -> Tensor:
    """The input of a port that has one reader."""
    return next((x.view_as(stream) for _, x in wiring.read(port, stream)), stream)
