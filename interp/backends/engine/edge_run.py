"""Edge patching and edge attribution, as a layout of the engine's forward pass.

The residual stream that flows through the blocks is always the corrupt run's. Each sender records its change, which is
its output minus its output in the corrupt run. Each reader's input is the corrupt stream plus the changes that reach
it along the graph's edges.

Where layers scale the stream, changes are divided by the product of the scales so far, so that they can still be added.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.engine import forward
from interp.backends.engine.edge_routes import Routes
from interp.backends.engine.edge_shares import Weighted
from interp.backends.engine.edge_wiring import Differentiated, Masked, PostNorm, Wiring
from interp.backends.engine.layout import Grid, HeadInputs, Inputs
from interp.backends.engine.suffixes import Suffixes
from interp.backends.engine.weights import Weights
from interp.models.feed import Feed
from interp.models.graph import Graph, Port, Stage
from interp.models.sites import Kind, Site, sites
from interp.models.weight_names import stream_scale

_CACHED: tuple[Kind, ...] = ("q", "k", "v", "z", "attn_out", "mlp_out")


class EdgeRun:
    """A batch of clean and corrupt prompts, to be run with any set of edges."""

    def __init__(self, weights: Weights, graph: Graph, clean: Feed, corrupt: Feed, columns: Tensor | None) -> None:
        c, self._w, self._graph, self._clean, self._columns = weights.config, weights, graph, clean, columns
        self._output = Suffixes.of(c, clean, clean.tokens != corrupt.tokens)
        self._source = self._output if clean.source is None else Suffixes(clean.mask(True))
        self._corrupt_tokens = corrupt.tokens
        self._corrupt: dict[Site, Tensor] = {}
        self._keys: dict[Site, Tensor] = {}
        self._norms: dict[Site, PostNorm] = {}

        def keep(site: Site, value: Tensor) -> Tensor:
            self._corrupt[site] = (self._source if site.on_source else self._output).taken(value)
            if site.kind in ("k", "v"):
                self._keys[site] = value.contiguous()
            return value

        watched = {_encoder_output(graph), *graph.stage_at, *(site for kind in _CACHED for site in sites(c, kind))}
        hidden = forward.hidden(weights, corrupt, keep, watched, read_only=True)
        self._corrupt_hidden = hidden.contiguous()

    @property
    def floats(self) -> int:
        """How many it holds."""
        return sum(value.numel() for held in (self._corrupt, self._keys) for value in held.values())

    @property
    def corrupt_logits(self) -> Tensor:
        return self.logits(self._corrupt_hidden)

    @cached_property
    def clean_hidden(self) -> Tensor:
        return next(self.hidden([Routes(self._graph, self._graph.full)]))

    def weighted_logits(self, shares: Float[Tensor, "reader sender"]) -> Tensor:
        """When each edge carries a share of its sender's change. They have a gradient if the shares do."""
        wiring = Weighted(self._graph, shares.to(self._corrupt_hidden), self._post_norm)
        return self.logits(self._run(wiring))

    def hidden(self, every: Iterable[Routes]) -> Iterator[Tensor]:
        """What the unembedding reads on the clean prompts, for each set of edges, with all others patched."""
        wiring = Masked(self._graph, self._post_norm)
        for routes in every:
            wiring.use(routes)
            yield self._run(wiring)

    def logits(self, hidden: Tensor) -> Tensor:
        return forward.unembed(self._w, hidden, self._clean, self._columns)

    def attribution(
        self, value: Callable[[Tensor, Tensor], Tensor], stops: Sequence[float]
    ) -> tuple[Float[Tensor, "reader sender row"], Tensor]:
        """Each sender's change from corrupt to clean, times the gradient at each reader's input; and the clean logits.

        The gradient is of `value(logits, clean logits)`. It is averaged over `stops` on the way from the corrupt
        embeddings (0) to the clean ones (1).
        """
        full = Masked(self._graph, self._post_norm)
        full.use(Routes(self._graph, self._graph.full))
        clean, scores = self.logits(self._run(full)), []
        for along in stops:
            wiring = Differentiated(self._graph, full.store, self._post_norm, self._rows, len(self._clean.tokens))
            with torch.enable_grad():
                leaf = torch.full((), along, device=self._clean.tokens.device, requires_grad=True)
                torch.autograd.grad(value(self.logits(self._run(wiring, leaf)), clean), leaf, allow_unused=True)
            scores.append(wiring.scores)
        return torch.stack(scores).mean(0), clean

    def _rows(self, port: Port) -> Tensor:
        on_source = port.senders.start == 0  # the encoder's senders come first
        return (self._source if on_source else self._output).row

    def _post_norm(self, stage: Stage) -> PostNorm | None:
        w, site = self._w, stage.site
        if site.kind == "z" and w.config.extras.post_norms and site not in self._norms:
            summed = forward.summed_heads(w, site, self._corrupt[site])
            output = _unscaled(w, site, self._corrupt[site.at("attn_out")])
            self._norms[site] = PostNorm(lambda x: _unscaled(w, site, w.post_norm(site, x)), summed, output)
        return self._norms.get(site)

    def _run(self, wiring: Wiring, along: Tensor | float = 1.0) -> Tensor:
        w, feed, memory, by_row = self._w, self._clean, None, None
        layout = partial(_Edges, w=w, graph=self._graph, wiring=wiring, corrupt=self._corrupt, along=along)
        layout = partial(layout, corrupt_tokens=self._corrupt_tokens)
        if feed.source is not None:
            encoder = layout(self._source.mask, self._keys)
            memory = forward.encode(w, encoder.taken(forward.embed(w, "enc", feed.source)), encoder)
            by_row = memory[0].unflatten(0, feed.source.shape), Grid()
        output = layout(self._output.mask, self._keys)
        x = output.taken(forward.decoder_input(w, feed.tokens, by_row))
        x = forward.decode(w, x, output, memory, tokens=feed.tokens)
        return output.scored(x, feed)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Edges(Suffixes):
    """The layout of one pass. `wiring` decides what reaches each reader."""

    w: Weights
    graph: Graph
    wiring: Wiring
    corrupt: dict[Site, Tensor]
    """The corrupt run's activations, in this layout."""
    corrupt_tokens: Tensor
    along: Tensor | float
    """The fraction of the token embeddings' change that is applied."""
    computed: dict[Site, list[int]] = field(default_factory=dict)

    def known(self, site: Site) -> Tensor | None:
        recorded_at_z = site.kind == "attn_out"
        return self.corrupt[site] if recorded_at_z or not self._senders(site) else None

    def at(self, site: Site, value: Tensor) -> Tensor:
        """At a sender, record its change and continue with its corrupt output."""
        stage = self.graph.stage_at.get(site)
        if stage is None or site.kind == "resid_post":
            return value
        if senders := self._senders(site):
            change = value - self.corrupt[site]
            change = change if stage.ports else self.along * change  # with no inputs, it is a plain embedding
            if site.kind == "z":  # they are taken before the norm that follows them, in a model that scales its stream
                self.wiring.write(stage, forward.head_outputs(self.w, site, change, senders))
            else:
                self.wiring.write(stage, _unscaled(self.w, site, change)[None])
        return self.corrupt[site]

    def embedded(self, embed: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        corrupt = embed(self.taken(self.corrupt_tokens))
        return corrupt + self.along * (embed(self.taken(tokens)) - corrupt)

    def read(self, site: Site, stream: Tensor) -> Tensor:
        # Cross-attention goes through `head_inputs`. That leaves one reader of the encoder's final norm: the summary
        # in the decoder's embedding, if the model has one.
        stage = self.graph.stage_at[Site("resid_pre", 0, "dec") if site == _encoder_output(self.graph) else site]
        inputs = self._inputs(site, stage.ports[0], stream) if stage.ports else []
        return inputs[0][1].view_as(stream) if inputs else stream

    def head_inputs(self, site: Site, stream: Tensor) -> list[HeadInputs]:
        streams = [stream, self.corrupt[_encoder_output(self.graph)]] if site.stack == "cross" else [stream]
        return [
            HeadInputs({kind: self.corrupt[site.at(kind)] for kind in port.kinds}, self._inputs(site, port, x))
            for port, x in zip(self.graph.stage_at[site].ports, streams, strict=True)
        ]

    def _inputs(self, site: Site, port: Port, stream: Tensor) -> Inputs:
        if not self.w.config.extras.scales_stream:
            return self.wiring.read(port, stream)
        scale = _scale_so_far(self.w, site)
        return [(readers, x * scale) for readers, x in self.wiring.read(port, stream / scale)]

    def _senders(self, site: Site) -> list[int]:
        if site not in self.computed:
            self.computed[site] = self.wiring.senders(self.graph.stage_at[site])
        return self.computed[site]


def _scale_so_far(w: Weights, site: Site) -> Tensor | float:
    return stream_scale(w.tensors, range(site.layer + (site.kind == "resid_post")))


def _unscaled(w: Weights, site: Site, written: Tensor) -> Tensor:
    return written / _scale_so_far(w, site) if w.config.extras.scales_stream else written


def _encoder_output(graph: Graph) -> Site:
    return Site("resid_post", graph.config.n_encoder_layers - 1, "enc")
