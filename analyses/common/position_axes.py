"""The positions of a result by position."""

from collections.abc import Iterable, Mapping

import pandas as pd

from analyses.common.evaluator import Evaluator
from interp.edits.positions import Indices, Position, located, position_label, present, prompt_ends
from interp.models.sites import Component

Axes = Mapping[bool, pd.DataFrame]
"""For the source (True) and the output, and by position: its `index`, how many `examples` have it, and its `token` in
one `row`, the first that has the most of them."""


def position_axes(evaluator: Evaluator, parts: Iterable[Component], chosen: Indices) -> Axes:
    """By default every position, with prompts of several lengths lined up at their ends."""
    return {side: _axis(evaluator, side, chosen) for side in {part.site.on_source for part in parts}}


def cells(
    parts: Iterable[Component], axes: Axes, chosen: Indices
) -> tuple[list[tuple[Component, Position]], pd.DataFrame]:
    """Each component at each of its positions, and their labels."""
    found = [(part, index) for part in parts for index in axes[part.site.on_source]["index"]]
    named = [(str(part), position_label(index, chosen)) for part, index in found]
    return found, pd.DataFrame(named, columns=["component", "position"])


def _axis(evaluator: Evaluator, on_source: bool, chosen: Indices) -> pd.DataFrame:
    feed = evaluator.batch.feed(evaluator.config)
    tokens = feed.side(on_source)
    ends = prompt_ends(feed, on_source)
    one_length = len(ends.unique()) == 1 and not evaluator.batch.unequal_pairs.any()
    indices = chosen or tuple(range(tokens.shape[1]) if one_length else range(-int(ends.max()), 0))
    places, slot = located(feed, on_source, indices)
    has = present(feed, [on_source], indices)
    row = int(has.sum(1).argmax())
    own = [places[row, slot == number].tolist() for number in range(len(indices))]
    texts = evaluator.batch.labels(tokens[row])
    labels = ["".join(texts[at] for at in each if at >= 0) for each in own]
    number = int(evaluator.batch.described.row_numbers[row])
    axis = pd.DataFrame(
        {"token": labels, "examples": has.sum(0), "row": number, "index": pd.Series(indices, dtype=object)}
    )
    axis.index = pd.Index([position_label(index, indices) for index in indices])
    return axis[axis.examples > 0]
