"""The wiring for learning a circuit: each edge carries a share of its sender's change, which has a gradient."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.engine.edge_wiring import Changes, PostNorms, Store
from interp.backends.engine.layout import Inputs
from interp.models.graph import Graph, Port, Stage


class Weighted:
    """Autograd alone would copy all earlier changes for each port, in both passes.

    So the changes lie in one buffer, and their gradients add up in another. `_order` is a number that every write and
    read depends on, so that the backward pass hands on a sender's gradient only after all its readers have added to it.
    """

    def __init__(self, graph: Graph, shares: Float[Tensor, "reader sender"], post_norms: PostNorms) -> None:
        self._graph = graph
        self._shares = shares
        self._post_norms = post_norms
        self._changes = Store(graph)
        self._gradients = Store(graph)
        self._order = shares.new_zeros(())
        self._before_norms: dict[int, Changes] = {}

    def senders(self, stage: Stage) -> list[int]:
        return list(range(stage.senders.stop - stage.senders.start))

    def read(self, port: Port, stream: Tensor) -> Inputs:
        shares = self._shares[port.readers]
        if self._graph.config.extras.post_norms:
            arriving = self._through_norms(port, shares, stream)
        else:
            buffers = self._changes[port.senders], self._gradients[port.senders]
            arriving = _Read.apply(self._order, shares[:, port.senders], stream, buffers)
        return [(list(range(len(shares))), arriving)]

    def write(self, stage: Stage, changes: Changes) -> None:
        if self._graph.config.extras.post_norms:
            self._before_norms[stage.senders.start] = changes
            return
        self._changes.put(stage.senders, self.senders(stage), changes.detach())
        self._gradients.put(stage.senders, self.senders(stage), changes.new_zeros(()).expand_as(changes))
        self._order = _Write.apply(self._order, changes, [self._gradients[stage.senders]])

    def _through_norms(self, port: Port, shares: Tensor, stream: Tensor) -> Tensor:
        for stage in self._graph.stages:
            if port.senders.start <= stage.senders.start < port.senders.stop:
                summed = torch.tensordot(shares[:, stage.senders], self._before_norms[stage.senders.start], 1)
                norm = self._post_norms(stage)
                stream = stream + (norm(summed) if norm else summed)
        return stream


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Tensor, changes: Changes, buffers: list[Changes]) -> Tensor:
        (context.gradient,) = buffers
        return order.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], context.gradient.clone(), None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, order: Tensor, shares: Tensor, stream: Tensor, buffers: tuple[Changes, ...]) -> Tensor:
        context.save_for_backward(shares)
        context.changes, context.gradient = (buffer.flatten(1) for buffer in buffers)
        return torch.addmm(stream.flatten(), shares, context.changes).unflatten(1, stream.shape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (shares,) = context.saved_tensors
        gradient = gradients[0].flatten(1)
        context.gradient.addmm_(shares.T, gradient)
        return shares.new_zeros(()), gradient @ context.changes.T, None, None
