"""Edge patching and edge attribution, as a layout of the engine's forward pass.

The residual stream that flows through the blocks is always the corrupt run's. Each sender records its change, which is
its output minus its output in the corrupt run. Each reader's input is the corrupt stream plus the changes that reach
it along the graph's edges.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.edge_wiring import Differentiated, Masked, Store, Wiring
from interp.backends.engine.layout import Grid, HeadInputs
from interp.backends.engine.weights import Weights
from interp.models.feed import Feed
from interp.models.graph import Graph, Mask
from interp.models.sites import Kind, Site, sites
from interp.models.tokens import at_positions

_CACHED: tuple[Kind, ...] = ("q", "k", "v", "z", "attn_out", "mlp_out")


class EdgeRun:
    """A batch of clean and corrupt prompts, to be run with any set of edges."""

    def __init__(self, weights: Weights, graph: Graph, clean: Feed, corrupt: Feed, columns: Tensor | None) -> None:
        c, self._w, self._graph, self._clean, self._columns = weights.config, weights, graph, clean, columns
        self._corrupt: dict[Site, Tensor] = {}
        watched = {_encoder_output(graph), *graph.stage_at, *(site for kind in _CACHED for site in sites(c, kind))}
        forward.hidden(weights, corrupt, self._corrupt.setdefault, watched, read_only=True)
        self._start = 0
        if c.pads_freely:  # in a causal model nothing changes before the prompts differ, so that prefix is skipped
            differs = (clean.tokens != corrupt.tokens).any(0)
            self._start = min([int(clean.scored.min()), *differs.nonzero()[:1, 0].tolist()])

    def logits(self, mask: Mask) -> Tensor:
        """The logits on the clean prompts, with every edge outside `mask` patched from the corrupt run."""
        return self._run(self._w, Masked(self._graph, mask, lambda: self._clean_run[1]))

    @property
    def clean_logits(self) -> Tensor:
        return self._clean_run[0]

    def attribution(self, value: Callable[[Tensor], Tensor], along: float) -> Float[Tensor, "reader sender row"]:
        """Each sender's change from corrupt to clean, times the gradient of `value(logits)` at each reader's input.

        The gradient is taken with the embeddings interpolated between corrupt (`along` = 0) and clean (`along` = 1).
        """
        wiring = Differentiated(self._graph, self._clean_run[1])
        with torch.enable_grad():
            leaf = torch.full((), along, device=self._clean.tokens.device, requires_grad=True)
            plain = Weights(self._w.config, self._w.tensors)  # the prepacked kernel has no gradient
            torch.autograd.grad(value(self._run(plain, wiring, leaf)), leaf, allow_unused=True)
        return wiring.scores

    @cached_property
    def _clean_run(self) -> tuple[Tensor, Store]:
        wiring = Masked(self._graph, self._graph.full, None)
        return self._run(self._w, wiring), wiring.store

    def _run(self, w: Weights, wiring: Wiring, along: Tensor | float = 1.0) -> Tensor:
        feed, start = self._clean, self._start
        layout = _Edges(start=start, w=w, graph=self._graph, wiring=wiring, corrupt=self._corrupt, along=along)
        memory = None if feed.source is None else forward.encode(w, forward.embed(w, "enc", feed.source), layout)
        x = forward.decode(w, forward.decoder_input(w, feed.tokens[:, start:], memory, start), layout, memory)
        return forward.unembed(w, at_positions(x, feed.scored - start), feed, self._columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Edges(Grid):
    """The layout of one pass, over the positions from `start` on. `wiring` decides what reaches each reader."""

    w: Weights
    graph: Graph
    wiring: Wiring
    corrupt: dict[Site, Tensor]
    """The corrupt run's activations, at all positions."""
    along: Tensor | float
    """The fraction of the token embeddings' change that is applied."""
    skipped: set[Site] = field(default_factory=set)

    def known(self, site: Site) -> Tensor | None:
        if site.kind == "attn_out":  # the heads' changes were recorded at `z`
            return self._cached(site)
        if self.wiring.skips(self.graph.stage_at[site]):
            self.skipped.add(site)
            return self._cached(site)
        return None

    def at(self, site: Site, value: Tensor) -> Tensor:
        """At a sender, record its change and continue with its corrupt output."""
        stage = self.graph.stage_at.get(site)
        if stage is None or site.kind == "resid_post" or site in self.skipped:
            return value
        corrupt = self._cached(site)
        change = value - corrupt
        if not stage.ports:  # it has no inputs, so it is a plain embedding
            change = self.along * change
        self.wiring.write(stage, forward.head_outputs(self.w, site, change) if site.kind == "z" else change[None])
        return corrupt

    def read(self, site: Site, stream: Tensor) -> Tensor:
        # Cross-attention goes through `head_inputs`. That leaves one reader of the encoder's final norm: the summary
        # in the decoder's embedding, if the model has one.
        stage = self.graph.stage_at[Site("resid_pre", 0, "dec") if site == _encoder_output(self.graph) else site]
        inputs = self.wiring.read(stage.ports[0], stream) if stage.ports else []
        return inputs[0][1].view_as(stream) if inputs else stream

    def head_inputs(self, site: Site, stream: Tensor) -> list[HeadInputs]:
        streams = [stream, self._cached(_encoder_output(self.graph))] if site.stack == "cross" else [stream]
        return [
            HeadInputs({kind: self._cached(site.at(kind)) for kind in port.kinds}, self.wiring.read(port, x))
            for port, x in zip(self.graph.stage_at[site].ports, streams, strict=True)
        ]

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return torch.cat([self.corrupt[site][:, : self.start], value], 1)

    def _cached(self, site: Site) -> Tensor:
        return self.corrupt[site][:, self.start :] if self.start else self.corrupt[site]


def _encoder_output(graph: Graph) -> Site:
    return Site("resid_post", graph.config.n_encoder_layers - 1, "enc")
