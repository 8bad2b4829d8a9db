"""A study's own measurements as `Effects`, so that the rules of `interp.results.verdicts` can judge them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interp.results import verdicts
from interp.results.effects import Effects, Term


def from_counts(hits: ArrayLike, examples: ArrayLike) -> Effects:
    """A share for each row, where only its counts were kept. The rows are not paired."""
    sizes = np.asarray(examples)[:, None]
    places = np.arange(sizes.max())
    values = np.where(places < sizes, places < np.asarray(hits)[:, None], np.nan)
    return Effects.of(values, of_share=True)


def from_totals(totals: ArrayLike, counts: ArrayLike, names: Sequence[object] | None = None) -> Effects:
    """A mean over tokens, from `totals[row, example]` and `counts[example]`. An example's tokens are not independent,
    so it is one observation. One with no token does not count.
    """
    sizes = np.asarray(counts, dtype=float)
    values = np.where(sizes > 0, np.atleast_2d(np.asarray(totals, dtype=float)), np.nan)
    return replace(Effects.of(values, names), terms=[Term(values, sizes)])


def stacked(parts: Sequence[Effects]) -> Effects:
    """The rows of several means over the same examples, as one family."""
    names = [name for part in parts for name in part.rows.component]
    return Effects.of(np.concatenate([_linearised(part) for part in parts]), names)


def _linearised(effects: Effects) -> NDArray[np.float64]:
    """Values whose plain mean has the same value and error as a sum of ratios of means does: the delta method."""
    values = np.zeros(effects.counted.shape)
    for term in effects.terms:
        denominator = effects.mean_of(term.denominator)[:, None]
        ratio = effects.mean_of(term.values)[:, None] / denominator
        values += ratio + (term.values - ratio * term.denominator) / denominator
    return values


def exceeds(first: Effects, second: Effects, looked_at: int | None = None) -> NDArray[np.bool_]:
    """Row by row, for two groups of examples that cannot be paired: one interval lies wholly above the other."""
    intervals = 2 * (looked_at or len(first.rows))
    return verdicts.judge(first, intervals).above(verdicts.judge(second, intervals).high)
