"""Which senders' changes reach each reader: `Masked` for edge patching, `Differentiated` for edge attribution.

A sender's change is its output in this run minus its output in the corrupt run. Where a norm follows attention, a
head's output is taken before it: each reader gets that norm of its own mixture of changed and corrupt heads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.engine.edge_routes import Route, Routes
from interp.backends.engine.layout import Inputs
from interp.devices import sent
from interp.models.graph import Graph, Port, Stage

Changes = Float[Tensor, "sender token model"]


@dataclass(frozen=True, eq=False)
class PostNorm:
    """The norm after one layer's heads."""

    function: Callable[[Tensor], Tensor]
    corrupt_input: Tensor
    corrupt_output: Tensor

    def __call__(self, change: Tensor) -> Tensor:
        """From a change in the heads' sum to the change in the stream."""
        return self.function(self.corrupt_input + change) - self.corrupt_output

    def linearised(self, change: Tensor, further: Changes) -> Changes:
        """What each further change would do to the stream, to first order."""
        point = (self.corrupt_input + change).expand_as(further).contiguous().requires_grad_()
        probe = torch.zeros_like(further, requires_grad=True)
        (pulled_back,) = torch.autograd.grad(self.function(point), point, probe, create_graph=True)
        return torch.autograd.grad(pulled_back, probe, further)[0]


PostNorms = Callable[[Stage], PostNorm | None]


class Wiring(Protocol):
    def senders(self, stage: Stage) -> list[int]:
        """Those of the stage whose changes must be computed. The others' are known already, or are zero."""

    def read(self, port: Port, stream: Tensor) -> Inputs:
        """The corrupt run's `stream` plus the changes that reach each reader. A reader that none reach is left out."""

    def write(self, stage: Stage, changes: Changes) -> None:
        """Record the changes of those senders."""


class Store:
    """The senders' changes. The encoder and the decoder have separate buffers, since their lengths differ."""

    def __init__(self, graph: Graph) -> None:
        starts = [stage.senders.start for stage in graph.stages if stage.site.kind == "resid_pre"]
        self._spans = [range(a, b) for a, b in zip(starts, [*starts[1:], len(graph.senders)], strict=True)]
        self._buffers: dict[range, Changes] = {}

    def __getitem__(self, senders: slice) -> Changes:
        span = self._span(senders)
        return self._buffers[span][senders.start - span.start : senders.stop - span.start]

    def put(self, senders: slice, chosen: list[int], changes: Changes) -> None:
        if (span := self._span(senders)) not in self._buffers:
            self._buffers[span] = changes.new_empty(len(span), *changes.shape[1:])
        is_all = len(chosen) == senders.stop - senders.start
        self[senders][slice(None) if is_all else sent(chosen, changes.device)] = changes

    def _span(self, senders: slice) -> range:
        return next(span for span in self._spans if senders.start in span)


class Masked:
    """Only some edges carry their sender's change.

    It takes one set of edges after another, and keeps the changes of the stages before the first edge that differs.
    """

    def __init__(self, graph: Graph, post_norms: PostNorms) -> None:
        self.store, self._graph, self._post_norms = Store(graph), graph, post_norms
        self._ending_at = {stage.senders.stop: stage for stage in graph.stages[:-1]}
        self._totals: dict[int, Tensor] = {}
        self._last: Routes | None = None

    def use(self, routes: Routes) -> None:
        first = routes.first_unlike(self._last)
        again = [s for s in self._graph.stages if self._last is None or self._is_needed(s, first)]
        self._routes = self._last = routes
        self._again = {stage.site for stage in again}
        known = again[0].senders.start if again else len(self._graph.senders)
        self._totals = {stop: total for stop, total in self._totals.items() if stop <= known}

    def _is_needed(self, stage: Stage, first_changed: int) -> bool:
        """Keys and values that later layers share are not kept from one pass to the next."""
        shares_keys = stage.site.kind == "z" and stage.site.layer in self._graph.config.extras.keys_from
        return shares_keys or (bool(stage.ports) and stage.readers.stop > first_changed)

    def senders(self, stage: Stage) -> list[int]:
        return self._routes.live_in(stage) if stage.site in self._again else []

    def read(self, port: Port, stream: Tensor) -> Inputs:
        if (route := self._routes.to(port)) is None:
            return []
        if self._graph.config.extras.post_norms:
            return list(zip(route.groups, self._through_norms(port, route, stream), strict=True))
        stream = stream + self._total(port.senders.stop) if route.from_total else stream
        changes = self.store[port.senders].flatten(1)
        changes = changes if len(route.senders) == len(changes) else changes[sent(route.senders, changes.device)]
        weights = sent(route.weights, changes.device).to(changes.dtype)
        arriving = torch.addmm(stream.flatten(), weights, changes).unflatten(1, stream.shape)
        return list(zip(route.groups, arriving, strict=True))

    def write(self, stage: Stage, changes: Changes) -> None:
        self.store.put(stage.senders, self.senders(stage), changes)

    def _total(self, stop: int) -> Tensor | float:
        """Of all the changes to a stream, up to this sender."""
        if stop not in self._totals:
            stage = self._ending_at[stop]
            before = 0.0 if stage.site.kind == "resid_pre" else self._total(stage.senders.start)
            own, live = self.store[stage.senders], self._routes.live_in(stage)
            if len(live) < len(own):
                own = own[sent(torch.tensor(live, dtype=torch.long), own.device)]
            self._totals[stop] = before + own.sum(0)
        return self._totals[stop]

    def _through_norms(self, port: Port, route: Route, stream: Tensor) -> Tensor:
        arriving, used = stream.expand(len(route.groups), *stream.shape), route.senders + port.senders.start
        for stage in self._graph.stages:
            if (own := (used >= stage.senders.start) & (used < stage.senders.stop)).any():
                changes = self.store[stage.senders][sent(used[own] - stage.senders.start, stream.device)]
                weights = sent(route.weights[:, own], changes.device).to(changes.dtype)
                summed = torch.tensordot(weights, changes, 1)
                arriving = arriving + (norm(summed) if (norm := self._post_norms(stage)) else summed)
        return arriving


class Differentiated:
    """Every edge is kept, and each reader gets its own copy of the stream, so that it has its own gradient.

    The backward pass fills `scores[reader, sender, row]` with that gradient times the sender's change in the clean run.
    """

    def __init__(
        self,
        graph: Graph,
        clean: Store,
        post_norms: PostNorms,
        rows: Callable[[Port], Int[Tensor, " token"]],
        count: int,
    ) -> None:
        """`rows` gives the row of each token that a port reads, and `count` is how many rows there are."""
        self._clean, self._post_norms, self._rows, self._totals = clean, post_norms, rows, dict[int, Tensor]()
        self._in_stream = Store(graph) if graph.config.extras.post_norms else clean
        self.scores = clean[slice(0, 1)].new_zeros(*graph.full.shape, count)

    def senders(self, stage: Stage) -> list[int]:
        return list(range(stage.senders.stop - stage.senders.start))

    def read(self, port: Port, stream: Tensor) -> Inputs:
        def score(gradient: Tensor) -> None:
            by_token = gradient.transpose(0, 1) @ self._in_stream[port.senders].permute(1, 2, 0)
            self.scores[port.readers, port.senders].index_add_(2, self._rows(port), by_token.permute(1, 2, 0))

        readers = list(range(port.readers.stop - port.readers.start))
        copies = (stream + self._totals[port.senders.stop]).expand(len(readers), *stream.shape)
        copies.register_hook(score)
        return [(readers, copies)]

    def write(self, stage: Stage, changes: Changes) -> None:
        before, summed = 0 if stage.site.kind == "resid_pre" else self._totals[stage.senders.start], changes.sum(0)
        norm, clean = self._post_norms(stage), self._clean[stage.senders]
        self._totals[stage.senders.stop] = before + (norm(summed) if norm else summed)
        if self._in_stream is not self._clean:
            self._in_stream.put(
                stage.senders, self.senders(stage), norm.linearised(summed.detach(), clean) if norm else clean
            )
