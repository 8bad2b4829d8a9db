"""Learn one score for each edge, such that the top edges keep the model's output at every size of circuit.

At each step a size is drawn. Each edge carries a share of its sender's change that rises with its score, and the shares
add up to that size. The loss is the KL divergence from the whole model.
"""

import math
from dataclasses import dataclass, field, fields
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.engine.edge_run import EdgeRun
from interp.data.batch import Batch
from interp.errors import InputError
from interp.measure.edges import KEPT_FLOATS, edge_chunks, edge_run
from interp.measure.journal import open_entry
from interp.measure.metrics import KL
from interp.measure.reader import Reader
from interp.models.graph import Graph
from interp.progress import progress_bar

RATE = 0.1
TEMPERATURE = 0.5
LAST_TEMPERATURE = 0.25
_DECAY = 0.99
"""Of the running mean of squared gradients."""
_BISECTIONS = 30

PerEdge = Float[Tensor, " edge"]


@dataclass(frozen=True, eq=False)
class _Training:
    """How far it has come."""

    moves: Float[Tensor, "block edge"]
    squares: PerEdge
    steps: Tensor
    first_loss: Tensor

    def state(self) -> dict[str, Tensor]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


@torch.no_grad()
def learn_scores(
    backend: Backend,
    graph: Graph,
    batch: Batch,
    blocks: Int[Tensor, " example"],
    start: PerEdge,
    *,
    sizes: tuple[float, float],
    steps: int,
    seed: int,
) -> Float[Tensor, "block edge"]:
    """How far each block of examples moved each score. The learnt scores are `start` plus the sum over the blocks.

    A step takes one block, and a size between `sizes` on a log scale. The optimiser is Adam without momentum, so that
    each move belongs to one block.
    """
    count = int(blocks.max()) + 1
    schedule = _schedule(count, sizes, steps, seed)
    objective = _Objective(backend, graph, batch, blocks)
    entry = open_entry(backend, "edge masks", batch, blocks, start, schedule)
    if entry.saved:
        training = _Training(**entry.saved)
        block, size = schedule[0]
        loss, _ = objective.gradient(block, shares_of(start, size, TEMPERATURE))
        entry.confirm({"loss": training.first_loss}, {"loss": loss})
    else:
        training = _Training(
            torch.zeros(count, len(graph)), torch.zeros(len(graph)), torch.tensor(0), torch.tensor(0.0)
        )

    with progress_bar("Learning masks", steps - int(training.steps)) as advance:
        for step in range(int(training.steps), steps):
            block, size = schedule[step]
            done = step / steps
            temperature = TEMPERATURE * (LAST_TEMPERATURE / TEMPERATURE) ** done
            shares = shares_of(start + training.moves.sum(0), size, temperature)
            loss, gradient = objective.gradient(block, shares)
            # The divergence falls about as 1 / size, so without this weight the smallest sizes would decide all.
            gradient = size * at_fixed_size(gradient, shares)
            training = _moved(training, block, gradient, RATE * min(1, 2 * (1 - done)), loss)
            entry.keep(training.state())
            advance(1)
    return training.moves


def shares_of(scores: PerEdge, size: float, temperature: float) -> PerEdge:
    """A sigmoid of the scores, shifted so that the shares add up to `size`."""
    scaled = scores / temperature
    low = float(scaled.min()) - 20
    high = float(scaled.max()) + 20
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if (scaled - middle).sigmoid().sum() > size:
            low = middle
        else:
            high = middle
    shares = (scaled - high).sigmoid()
    return shares.masked_fill(shares < 1e-10, 0)  # a CPU is many times slower on the subnormal numbers they lead to


def at_fixed_size(gradient: PerEdge, shares: PerEdge) -> PerEdge:
    """From the gradient in the shares to that in the scores over the temperature. What one gains, the others lose."""
    slopes = shares * (1 - shares)
    mean = gradient @ slopes / slopes.sum().clamp(min=1e-30)
    return slopes * (gradient - mean)


def _moved(training: _Training, block: int, gradient: PerEdge, rate: float, loss: Tensor) -> _Training:
    """New tensors, since the journal may still hold the old ones."""
    steps = int(training.steps) + 1
    squares = training.squares.lerp(gradient.square(), 1 - _DECAY)
    spread = (squares / (1 - _DECAY**steps)).sqrt()
    moves = training.moves.clone()
    moves[block] -= rate * gradient / (spread + 1e-12)
    return _Training(moves, squares, torch.tensor(steps), loss if steps == 1 else training.first_loss)


def _schedule(blocks: int, sizes: tuple[float, float], steps: int, seed: int) -> list[tuple[int, float]]:
    """Each step's block and size. Every round takes each block once, and sizes from the whole range."""
    rng = np.random.default_rng(seed)
    least, most = sizes
    schedule: list[tuple[int, float]] = []
    for _ in range(math.ceil(steps / blocks)):
        along = (rng.permutation(blocks) + rng.random(blocks)) / blocks
        drawn = least * (most / least) ** along
        schedule += zip(rng.permutation(blocks).tolist(), drawn.tolist(), strict=True)
    return schedule[:steps]


@dataclass(frozen=True, eq=False)
class _Objective:
    """The divergence on a block of examples. It keeps their unedited runs, as many as fit."""

    backend: Backend
    graph: Graph
    batch: Batch
    blocks: Int[Tensor, " example"]
    _kept: dict[tuple[int, ...], tuple[Reader, EdgeRun, Tensor]] = field(default_factory=dict)

    def gradient(self, block: int, shares: PerEdge) -> tuple[Tensor, PerEdge]:
        """The mean divergence, and its gradient in the shares."""
        graph = self.graph
        rows = (self.blocks == block).nonzero()[:, 0]
        streams = 2 * (len(graph.readers) + len(graph.senders))
        chunks = [rows[part] for part in edge_chunks(self.backend, graph, self.batch[rows], [KL], streams)]
        parts = [part for _, part in in_chunks(self.backend, chunks, partial(self._of_rows, shares))]
        loss = torch.stack([loss for loss, _ in parts]).sum() / len(rows)
        gradient = torch.stack([gradient for _, gradient in parts]).sum(0) / len(rows)
        if not gradient.isfinite().all():
            raise InputError("the gradient of kl is not finite; in half precision, load the model in float32")
        return loss, gradient

    def _of_rows(self, shares: PerEdge, backend: Backend, rows: Tensor) -> tuple[Tensor, PerEdge]:
        reader, run, clean = self._runs(backend, rows)
        matrix = torch.zeros(self.graph.full.shape).masked_scatter(self.graph.full, shares)
        matrix = matrix.to(backend.device).requires_grad_()
        with torch.enable_grad():
            loss = reader.scores(run.weighted_logits(matrix), clean).sum()
            (gradient,) = torch.autograd.grad(loss, matrix)
        return loss.detach().cpu(), gradient.cpu()[self.graph.full]

    def _runs(self, backend: Backend, rows: Tensor) -> tuple[Reader, EdgeRun, Tensor]:
        short_of_memory = backend.memory_budget < self.backend.memory_budget
        if short_of_memory:
            self._kept.clear()
        key = tuple(rows.tolist())
        if key in self._kept:
            return self._kept[key]
        reader, run = edge_run(backend, self.graph, self.batch, rows, [KL])
        runs = reader, run, run.logits(run.clean_hidden)
        floats = sum(each.floats + logits.numel() for _, each, logits in [runs, *self._kept.values()])
        if not short_of_memory and floats <= backend.memory_budget * KEPT_FLOATS:
            self._kept[key] = runs
        return runs
