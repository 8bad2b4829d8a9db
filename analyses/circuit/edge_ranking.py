"""The order of a model's edges, by their estimates or by learnt masks, and what it would be on resampled pairs."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from analyses.circuit.faithfulness import descending
from analyses.common.evaluator import Evaluator
from interp.measure.edge_masks import learn_scores
from interp.models.graph import Graph

BLOCKS = 25
_SIZES_TRAINED = (0.1, 1.0)
"""As shares of the size at which the estimates alone reach the target."""
_LASTING = 0.5
"""The share of a resample's change to the moves that counts, since later steps would undo part of it.

With a half, resampled circuits of GPT-2 overlap the one found about as much as those trained on fresh pairs do.
"""


def blocks_of(evaluator: Evaluator) -> Int[Tensor, " example"]:
    """Pairs are resampled and trained on in blocks, so that what is kept for each edge does not grow with their number.

    Copies of a pair are in one block.
    """
    numbers = evaluator.numbers
    shuffled = np.random.default_rng(evaluator.seed).permutation(numbers.max() + 1)
    return torch.from_numpy(shuffled[numbers] % BLOCKS)


def sizes_to_train(size: int) -> tuple[float, float]:
    """`size` is about how many of the top edges, by their estimates, reach the target."""
    least, most = (max(1.0, share * size) for share in _SIZES_TRAINED)
    return least, most


@dataclass(frozen=True, eq=False)
class EdgeRanking:
    blocks: Int[Tensor, " example"]
    estimates: Float[np.ndarray, "block edge"]
    """Each block's part of the estimates."""
    moves: Float[np.ndarray, "block edge"] | None = None
    """With masks, how far each block moved the scores."""

    def scores(self, counts: Float[np.ndarray, " block"] | None = None) -> Float[np.ndarray, " edge"]:
        """Never negative. `counts` says how often a resample has each block."""
        counts = np.ones(len(self.estimates)) if counts is None else counts
        sizes = np.abs(counts @ self.estimates)
        if self.moves is None:
            return sizes
        return np.exp(_less_log_rank(sizes) + (1 + _LASTING * (counts - 1)) @ self.moves)

    def order(self, counts: Float[np.ndarray, " block"] | None = None) -> Int[Tensor, " edge"]:
        return descending(self.scores(counts))

    def with_masks(self, evaluator: Evaluator, graph: Graph, sizes: tuple[float, float], steps: int) -> "EdgeRanking":
        start = torch.from_numpy(_less_log_rank(self.scores())).float()
        moves = learn_scores(
            evaluator.backend,
            graph,
            evaluator.batch,
            self.blocks,
            start,
            sizes=sizes,
            steps=steps,
            seed=evaluator.seed,
        )
        return replace(self, moves=moves.double().numpy())


def _less_log_rank(sizes: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(sizes))
    ranks[descending(sizes).numpy()] = np.arange(len(sizes)) + 1
    return -np.log(ranks)
