"""What reaches each reader: the changes of the kept edges, or all of them with a gradient for each."""

from collections.abc import Callable
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from interp.edges.graph import Graph, Mask, Port, Stage

Changes = Float[Tensor, "sender row position model"]
Inputs = list[tuple[list[int], Tensor]]
"""Readers of a port with their input: one for them all, or one each. A reader that is left out sees no change."""


class Wiring(Protocol):
    def skips(self, stage: Stage) -> bool:
        """Whether the stage need not be computed."""

    def read(self, port: Port, stream: Tensor) -> Inputs: ...

    def write(self, stage: Stage, changes: Changes) -> None: ...


class Store:
    """The senders' changes, a buffer for each stream."""

    def __init__(self, graph: Graph) -> None:
        starts = [stage.senders.start for stage in graph.stages if stage.site.kind == "resid_pre"]
        self._spans = [range(a, b) for a, b in zip(starts, [*starts[1:], len(graph.senders)], strict=True)]
        self._buffers: dict[range, Changes] = {}

    def __getitem__(self, senders: slice) -> Changes:
        span = self._span(senders)
        return self._buffers[span][senders.start - span.start : senders.stop - span.start]

    def __setitem__(self, senders: slice, changes: Changes) -> None:
        if (span := self._span(senders)) not in self._buffers:
            self._buffers[span] = changes.new_empty(len(span), *changes.shape[1:])
        self[senders].copy_(changes)

    def _span(self, senders: slice) -> range:
        return next(span for span in self._spans if senders.start in span)


class Masked:
    """Only kept edges carry a change. Stages before the first cut edge are as in the clean run, if that is at hand."""

    def __init__(self, graph: Graph, mask: Mask, clean: Callable[[], Store] | None) -> None:
        self.store, self._mask, self._clean = Store(graph), graph.connected(mask), clean
        cut = (graph.full & ~mask).any(1).nonzero()[:1, 0].tolist()
        self._intact = cut[0] if cut else len(graph.readers)

    def skips(self, stage: Stage) -> bool:
        if stage.site.kind != "resid_pre" and not self._mask[stage.readers].any():
            return True  # and no kept edge leaves it, so its place in the store is never read
        if self._clean and stage.ports and stage.readers.stop <= self._intact:
            self.store[stage.senders] = self._clean()[stage.senders]
            return True
        return False

    def read(self, port: Port, stream: Tensor) -> Inputs:
        kinds, kind_of = self._mask[port.readers, port.senders].unique(dim=0, return_inverse=True)
        if not (used := kinds.any(0)).any():
            return []
        changes = self.store[port.senders].flatten(1)
        changes = changes if used.all() else changes[used.to(changes.device)]
        arriving = torch.addmm(stream.flatten(), kinds[:, used].to(changes), changes).unflatten(1, stream.shape)
        return [((kind_of == n).nonzero()[:, 0].tolist(), x) for n, x in enumerate(arriving) if kinds[n].any()]

    def write(self, stage: Stage, changes: Changes) -> None:
        self.store[stage.senders] = changes


class Differentiated:
    """The plain forward pass, with a copy of the stream for each reader so that each has its own gradient."""

    def __init__(self, graph: Graph, clean: Store) -> None:
        self._clean, self._totals = clean, dict[int, Tensor]()
        sample = clean[slice(0, 1)]
        self.scores = sample.new_zeros(*graph.full.shape, sample.shape[1])

    def skips(self, stage: Stage) -> bool:
        return False

    def read(self, port: Port, stream: Tensor) -> Inputs:
        def score(gradient: Tensor) -> None:
            changes = self._clean[port.senders].flatten(2).transpose(0, 1)
            self.scores[port.readers, port.senders] = (gradient.flatten(2).transpose(0, 1) @ changes.mT).permute(
                1, 2, 0
            )

        readers = list(range(port.readers.stop - port.readers.start))
        copies = (stream + self._totals[port.senders.stop]).expand(len(readers), *stream.shape)
        copies.register_hook(score)
        return [(readers, copies)]

    def write(self, stage: Stage, changes: Changes) -> None:
        before = 0 if stage.site.kind == "resid_pre" else self._totals[stage.senders.start]
        self._totals[stage.senders.stop] = before + changes.sum(0)
