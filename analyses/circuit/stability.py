"""How much of a circuit is chance: the edges and the size that resamples of the validation pairs would give."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from analyses.circuit.edge_ranking import EdgeRanking
from analyses.circuit.faithfulness import ROUNDING
from analyses.circuit.size_search import SizeSearch, first_crossing
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.intervals import ALPHA

RESAMPLES = 100
STABLE = 0.9
"""The least share of the resamples that must choose a stable edge."""
FEWEST_PAIRS = 10
"""Resamples of fewer are too much alike to show anything."""
_RANKINGS_MEASURED = 6
_STRICTNESS = 50
"""The gap must be shown at a level this many times stricter than usual, since every edge's verdict rests on it."""


@dataclass(frozen=True, eq=False)
class Stability:
    chosen: Float[np.ndarray, " edge"]
    """The share of the resamples whose circuit has each edge."""
    edges_low: int
    edges_high: int
    """The 95% interval of the circuit's size."""
    judged: bool
    """False if the pairs are too few, or show no gap between clean and corrupt prompts. Then no edge is stable."""

    @property
    def stable(self) -> Bool[np.ndarray, " edge"]:
        return (self.chosen >= STABLE) & self.judged


def resample(ranking: EdgeRanking, search: SizeSearch, gaps: Effects) -> Stability:
    """`gaps` are those of the metric that ranked the edges."""
    graph = search.chooser.graph
    blocks = len(ranking.estimates)
    rng = np.random.default_rng(search.chooser.evaluator.seed)
    counts = rng.multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES).astype(float)
    sizes = _sizes(ranking, search, counts)

    times_chosen = np.zeros(len(graph))
    for own, size in zip(counts, sizes, strict=True):
        top = graph.mask(ranking.order(own)[:size])
        times_chosen[graph.numbers(graph.connected(top)).numpy()] += 1

    low = min(search.size, int(np.quantile(sizes, ALPHA / 2, method="lower")))
    high = max(search.size, int(np.quantile(sizes, 1 - ALPHA / 2, method="higher")))
    edges_low, edges_high = (len(graph.connected_top(search.ranked, size)) for size in (low, high))
    has_gap = verdicts.judge(gaps, _STRICTNESS).apart_from()[0]
    judged = bool(has_gap and gaps.distinct_examples >= FEWEST_PAIRS)
    return Stability(times_chosen / RESAMPLES, edges_low, edges_high, judged)


def _sizes(
    ranking: EdgeRanking, search: SizeSearch, counts: Float[np.ndarray, "resample block"]
) -> Int[np.ndarray, " size"]:
    """Where each resample's curve first reaches the target. Larger sizes are measured until nearly all of them do."""
    edges = len(search.ranked)
    of_pairs = counts[:, ranking.blocks.numpy()]
    shifts = np.resize(_shifts(ranking, search, counts[:_RANKINGS_MEASURED]), len(counts))
    while True:
        order = search.sizes.argsort()
        sizes = search.sizes[order]
        excess = search.levels(of_pairs)[:, order] + shifts[:, None] - (search.target - ROUNDING)
        if sizes[-1] == edges or (excess.max(1) < 0).mean() < ALPHA / 2:
            return np.array([first_crossing(sizes, own) for own in excess])
        search = search.with_sizes([min(2 * int(sizes[-1]), edges)])


def _shifts(ranking: EdgeRanking, search: SizeSearch, counts: np.ndarray) -> Float[np.ndarray, " resample"]:
    """How far another ranking moves the curve, measured at the chosen size for a few of the resamples.

    A resample of learnt scores is not trained to work as a circuit, so its curve would say nothing of the size.
    """
    if search.learnt:
        return np.zeros(1)
    chooser = search.chooser
    masks = [chooser.graph.mask(ranking.order(own)[: search.size]) for own in counts]
    measured = chooser.measure(masks, ["circuit"] * len(masks), "Resampling")
    (levels,) = search.levels_of(measured, np.ones((1, len(ranking.blocks))))
    return levels - levels.mean()
