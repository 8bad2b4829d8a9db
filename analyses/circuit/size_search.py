"""The fewest top edges that reach a target, on the validation pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from analyses.circuit.faithfulness import ROUNDING, CircuitEvaluator, Measured, standard_sizes
from interp.results.intervals import Means

_SIZES_A_ROUND = 7
_COARSE_SIZES_A_ROUND = 5
_SMALL_STEP = 1.1
_MARGIN = 1.0
"""In standard errors."""


@dataclass(frozen=True, eq=False)
class SizeSearch:
    """The sizes that have been tried. A size counts top edges, whether or not they lie on a path to the logits."""

    chooser: CircuitEvaluator
    ranked: Int[Tensor, " edge"]
    target: float
    learnt: bool
    """Whether the ranking was trained on these pairs. Then KL must reach the target too, and both with a margin."""
    rounds: tuple[Measured, ...] = ()

    def coarse(self, sizes: Iterable[int] | None = None) -> "SizeSearch":
        """The sizes, by default the standard ones, are tried from the smallest up, until one reaches the target."""
        search = self
        untried = sorted(set(standard_sizes(self.chooser.graph) if sizes is None else sizes))
        while not search.rounds or not search.reaches().any():
            search = search.with_sizes(untried[:_COARSE_SIZES_A_ROUND])
            untried = untried[_COARSE_SIZES_A_ROUND:]
        return search

    def in_small_steps(self, least: float) -> "SizeSearch":
        """A learnt ranking's metric goes up and down near the target, so wide steps can pass over its best sizes."""
        edges = len(self.ranked)
        steps = int(np.log(edges / least) / np.log(_SMALL_STEP)) + 2
        return self.coarse(np.geomspace(least, edges, steps).round().astype(int).tolist())

    def finished(self) -> "SizeSearch":
        """Then ever closer sizes are tried below the first that reaches it."""
        search = self.coarse()
        while True:
            high = search.size
            low = int(search.sizes[search.sizes < high].max(initial=0))
            between = {int(size) for size in np.linspace(low, high, _SIZES_A_ROUND + 2)} - {low, high}
            if not between:
                return search
            search = search.with_sizes(sorted(between))

    def with_sizes(self, sizes: Sequence[int]) -> "SizeSearch":
        return replace(self, rounds=(*self.rounds, self.chooser.top_edges(self.ranked, sizes)))

    @property
    def size(self) -> int:
        return int(self.sizes[self.reaches()].min())

    @property
    def rough_size(self) -> int:
        """It need not be one that was tried."""
        order = self.sizes.argsort()
        return first_crossing(self.sizes[order], self._own_levels()[order] - (self.target - ROUNDING))

    @property
    def sizes(self) -> Int[np.ndarray, " size"]:
        """In the order in which they were tried."""
        return np.concatenate([each.table.top_edges for each in self.rounds])

    @property
    def table(self) -> pd.DataFrame:
        table = pd.concat([each.table for each in self.rounds])
        return table.drop(columns="kind").sort_values("top_edges", ignore_index=True)

    def reaches(self) -> np.ndarray:
        return (self._own_levels() >= self.target - ROUNDING) | (self.sizes == len(self.ranked))

    def _own_levels(self) -> Float[np.ndarray, " size"]:
        return self.levels(np.ones((1, len(self.chooser.clean))))[0]

    def levels(self, counts: Float[np.ndarray, "resample example"]) -> Float[np.ndarray, "resample size"]:
        """What must reach the target at each size, with each pair counted so many times."""
        return np.concatenate([self.levels_of(each, counts) for each in self.rounds], 1)

    def levels_of(self, measured: Measured, counts: np.ndarray) -> Float[np.ndarray, "resample circuit"]:
        levels = []
        for effects in (measured.effects, measured.of_kl) if self.learnt else (measured.effects,):
            (term,) = effects.terms
            with np.errstate(divide="ignore", invalid="ignore"):
                level = counts @ term.values.T / (counts @ term.denominator)[:, None]
            if self.learnt:
                errors = Means.of_ratios([(term.values, term.denominator)], effects.numbers).error
                level -= _MARGIN * np.nan_to_num(errors, posinf=0)
            levels.append(level)
        return np.nan_to_num(np.min(levels, axis=0), posinf=0, neginf=0)


def first_crossing(sizes: np.ndarray, excess: np.ndarray) -> int:
    """The size at which the excess over the target reaches zero. Between sizes, the curve is taken as straight."""
    reaching = np.flatnonzero(excess >= 0)
    if not len(reaching):
        return int(sizes[-1])
    first = reaching[0]
    if first == 0:
        return int(sizes[0])
    between = slice(first - 1, first + 1)
    return int(np.ceil(np.interp(0, excess[between], sizes[between])))
