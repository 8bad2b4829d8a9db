"""Which senders' changes reach each reader: `Masked` for edge patching, `Differentiated` for edge attribution.

A sender's change is its output in this run minus its output in the corrupt run.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.engine.layout import Inputs
from interp.models.graph import Graph, Mask, Port, Stage

Changes = Float[Tensor, "sender row position model"]


class Wiring(Protocol):
    def skips(self, stage: Stage) -> bool:
        """Whether the stage need not be computed, because its changes are already known or are never read."""

    def read(self, port: Port, stream: Tensor) -> Inputs:
        """The corrupt run's `stream` plus the changes that reach each reader. A reader that none reach is left out."""

    def write(self, stage: Stage, changes: Changes) -> None:
        """Record the changes of a stage's senders."""


class Store:
    """The senders' changes. The encoder and the decoder have separate buffers, since their lengths differ."""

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
    """Only the edges in `mask` carry their sender's change.

    Stages before the first cut edge are the same as in the clean run, so they are copied from `clean` if it is given.
    """

    def __init__(self, graph: Graph, mask: Mask, clean: Callable[[], Store] | None) -> None:
        self.store, self._mask, self._clean = Store(graph), graph.connected(mask), clean
        cut = (graph.full & ~mask).any(1).nonzero()[:1, 0].tolist()
        self._intact = cut[0] if cut else len(graph.readers)

    def skips(self, stage: Stage) -> bool:
        if stage.site.kind != "resid_pre" and not self._mask[stage.readers].any():
            return True  # no kept edge leaves it either, so its changes are never read
        if self._clean and stage.ports and stage.readers.stop <= self._intact:
            self.store[stage.senders] = self._clean()[stage.senders]
            return True
        return False

    def read(self, port: Port, stream: Tensor) -> Inputs:
        # Readers that keep the same edges form a group, and share one input.
        groups, group_of = self._mask[port.readers, port.senders].unique(dim=0, return_inverse=True)
        if not (used := groups.any(0)).any():
            return []
        changes = self.store[port.senders].flatten(1)
        changes = changes if used.all() else changes[used.to(changes.device)]
        arriving = torch.addmm(stream.flatten(), groups[:, used].to(changes), changes).unflatten(1, stream.shape)
        return [((group_of == n).nonzero()[:, 0].tolist(), x) for n, x in enumerate(arriving) if groups[n].any()]

    def write(self, stage: Stage, changes: Changes) -> None:
        self.store[stage.senders] = changes


class Differentiated:
    """Every edge is kept, and each reader gets its own copy of the stream, so that it has its own gradient.

    The backward pass fills `scores[reader, sender, row]` with that gradient times the sender's change in the clean run.
    """

    def __init__(self, graph: Graph, clean: Store) -> None:
        self._clean, self._totals = clean, dict[int, Tensor]()
        sample = clean[slice(0, 1)]
        self.scores = sample.new_zeros(*graph.full.shape, sample.shape[1])

    def skips(self, stage: Stage) -> bool:
        return False

    def read(self, port: Port, stream: Tensor) -> Inputs:
        def score(gradient: Tensor) -> None:
            changes = self._clean[port.senders].flatten(2).transpose(0, 1)
            by_row = gradient.flatten(2).transpose(0, 1) @ changes.mT
            self.scores[port.readers, port.senders] = by_row.permute(1, 2, 0)

        readers = list(range(port.readers.stop - port.readers.start))
        copies = (stream + self._totals[port.senders.stop]).expand(len(readers), *stream.shape)
        copies.register_hook(score)
        return [(readers, copies)]

    def write(self, stage: Stage, changes: Changes) -> None:
        before = 0 if stage.site.kind == "resid_pre" else self._totals[stage.senders.start]
        self._totals[stage.senders.stop] = before + changes.sum(0)
