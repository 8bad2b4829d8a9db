"""What embeddings and some chosen neurons contribute to the inputs of later ones, and to the answer's logit.

An edge takes every path through the residual stream and attention, with patterns and norms held, and none through a
neuron. So a target's input is exactly the sum of its edges, the biases, and what the other neurons contribute.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import CACHE_FLOATS
from interp.backends.engine.held import HeldRun, Source
from interp.backends.on_engine import Engine
from interp.data.batch import Batch
from interp.measure.reader import finite
from interp.models.sites import Site


@dataclass(frozen=True)
class Neuron:
    """One neuron at one position."""

    site: Site
    index: int
    position: int


@dataclass(frozen=True, eq=False)
class NeuronEdges:
    """The targets are the chosen neurons, in the order given, and then the answer. All is on the CPU."""

    inputs: Float[Tensor, " target"]
    from_embeddings: Float[Tensor, "target position"]
    """An encoder's positions come before its decoder's. A token's per-layer embeddings count with its first."""
    from_neurons: Float[Tensor, "target chosen"]
    from_biases: Float[Tensor, " target"]
    left_out: Float[Tensor, " target"]
    """From all the neurons that were not chosen, and from all experts."""
    activations: dict[Site, Float[Tensor, "position neuron"]]
    """Of every neuron of the layers that have a chosen one."""


@dataclass(frozen=True, eq=False)
class _Layer:
    """The chosen neurons of one MLP."""

    site: Site
    numbers: list[int]
    """Among all that are chosen."""
    positions: Int[Tensor, " chosen"]
    indices: Int[Tensor, " chosen"]


def neuron_edges(engine: Engine, example: Batch, chosen: Sequence[Neuron]) -> NeuronEdges:
    """One forward pass, and a batch of backward passes for each layer that has a chosen neuron."""
    feed = engine.feed(example)
    run = HeldRun(engine.weights, feed)
    layers = _by_layer(chosen, engine.device)
    config = engine.config
    tokens = sum(source.value.shape[1] for source in run.embeddings.values())
    per_target = tokens * (
        config.d_model * (len(run.mlps) + len(run.experts) + len(run.per_layer_embeddings) + 8)
        + config.n_heads * tokens
    )
    most = max(1, int(engine.memory_budget * CACHE_FLOATS) // per_target)

    rows: dict[int, Tensor] = {}
    for numbers, inputs in _targets(run, example.on(engine.device), layers, len(chosen), most):
        rows.update(zip(numbers, _contributions(run, layers, len(chosen), inputs), strict=True))
    table = finite(torch.stack([rows[number] for number in range(len(chosen) + 1)])).double()
    inputs, from_biases, from_mlps = table[:, :3].T
    from_neurons, from_embeddings = table[:, 3:].split([len(chosen), tokens], 1)
    left_out = from_mlps - from_neurons.sum(1)
    activations = {layer.site: run.neurons[layer.site].cpu() for layer in layers}
    return NeuronEdges(inputs, from_embeddings, from_neurons, from_biases, left_out, activations)


def _by_layer(chosen: Sequence[Neuron], device: torch.device) -> list[_Layer]:
    layers = []
    for site in dict.fromkeys(neuron.site for neuron in chosen):
        numbers = [number for number, neuron in enumerate(chosen) if neuron.site == site]
        positions = torch.tensor([chosen[number].position for number in numbers], device=device)
        indices = torch.tensor([chosen[number].index for number in numbers], device=device)
        layers.append(_Layer(site, numbers, positions, indices))
    return layers


def _targets(
    run: HeldRun, example: Batch, layers: list[_Layer], answer_number: int, most: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Targets that share a backward pass: their numbers, and their inputs."""
    for layer in layers:
        for start in range(0, len(layer.numbers), most):
            part = slice(start, start + most)
            yield layer.numbers[part], run.inputs(layer.site, layer.positions[part], layer.indices[part])
    yield [answer_number], _answer_logit(run, example)


def has_logit_difference(example: Batch) -> bool:
    """Whether the right and the wrong answer are read from the same logits."""
    return example.wrong is not None and example.answers.shape[1] == example.wrong.shape[1] == 1


@torch.enable_grad()
def _answer_logit(run: HeldRun, example: Batch) -> Float[Tensor, " 1"]:
    """Less the wrong answer's or else the mean logit, since what moves all logits alike changes no probability.

    Of an answer of several tokens, it is the sum over them.
    """
    logit = run.centred_logits(example.answers[0]).diagonal().sum(0, keepdim=True)
    if example.wrong is not None and has_logit_difference(example):
        return logit - run.centred_logits(example.wrong[0])[0]
    return logit


def _contributions(
    run: HeldRun, layers: list[_Layer], count: int, inputs: Float[Tensor, " target"]
) -> Float[Tensor, "target part"]:
    """Each input, and its parts from the biases, from all neurons, from each chosen one, and from each embedding."""
    mlps = [*run.mlps.values(), *run.experts]
    gradients = _gradients(inputs, [*run.biases, *mlps, *run.embeddings.values(), *run.per_layer_embeddings])
    zeros = torch.zeros_like(inputs)
    totals = {source: gradient.flatten(1) @ source.value.flatten() for source, gradient in gradients.items()}
    from_biases = sum((totals.get(source, zeros) for source in run.biases), zeros)
    from_mlps = sum((totals.get(source, zeros) for source in mlps), zeros)

    from_neurons = inputs.new_zeros(len(inputs), count)
    for layer in layers:
        if (gradient := gradients.get(run.mlps[layer.site])) is not None:
            writes = run.writes(layer.site, layer.positions, layer.indices)
            from_neurons[:, layer.numbers] = (gradient[:, 0, layer.positions] * writes).sum(2)

    def by_position(source: Source) -> Tensor:
        gradient = gradients.get(source, inputs.new_zeros(len(inputs), 1, 1, 1))
        return (gradient * source.value).sum(3)[:, 0]

    from_embeddings = [by_position(source) for source in run.embeddings.values()]
    from_embeddings[-1] += sum(map(by_position, run.per_layer_embeddings))
    wholes = torch.stack([inputs.detach(), from_biases, from_mlps], 1)
    return torch.cat([wholes, from_neurons, *from_embeddings], 1)


def _gradients(inputs: Float[Tensor, " target"], sources: list[Source]) -> dict[Source, Tensor]:
    """`[target, ...]` for each source that reaches the targets, from one batched backward pass."""

    def of_one(target: Tensor) -> dict[Source, Tensor]:
        tensors = [source.tensor for source in sources]
        found = torch.autograd.grad(inputs, tensors, target, retain_graph=True, allow_unused=True)
        return {source: gradient for source, gradient in zip(sources, found, strict=True) if gradient is not None}

    return torch.vmap(of_one)(torch.eye(len(inputs), dtype=inputs.dtype, device=inputs.device))
