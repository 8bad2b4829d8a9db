"""Neurons at each position, each set to zero: all are estimated, and the top ones measured."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from analyses.explain.question import Question
from analyses.explain.units import Units, component, copied, rows_shown, unit_table
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.errors import InputError
from interp.measure.at_positions import AtPositions, Found, screen_at_positions
from interp.measure.decomposition import Readout
from interp.models.sites import Component, neuron_count, sites, why_none

_MOST_NEURONS = 8_000_000
"""Neurons times positions that are estimated. Memory grows with it, so a longer prompt has some positions left out."""
_ESTIMATES_KEPT = 1000
_PROMOTED = 5


def screen_neurons(evaluator: Evaluator, question: Question, tokens: pd.DataFrame | None, count: int) -> Units:
    """`tokens` are the effects of hiding each piece of the prompt, which decide what a long one has left out."""
    config = evaluator.config
    layers = sites(config, "neurons")
    if not layers:
        raise InputError(why_none(config, "neurons"))
    most = max(1, _MOST_NEURONS // sum(neuron_count(config, site) for site in layers))
    kept = {side: _leading_positions(question, side, tokens, most) for side in {site.on_source for site in layers}}
    left_out = sum(len(question.positions(side)) - len(own) for side, own in kept.items())
    candidates = AtPositions([BoundEdit((Component(site),), Zero(), kept[site.on_source]) for site in layers], config)
    found = screen_at_positions(evaluator.backend, evaluator.batch, candidates, evaluator.metric, count, "Neurons")

    table = unit_table(question, candidates, found, _listed(candidates, found))
    activations = _activations(evaluator, table)
    table["activation"] = [float(activations[index][position]) for index, position in table.position.items()]
    measured = table[table.exact]
    along = {index: activations[index] for index in measured.index[: rows_shown(question)]}
    return Units(table, along, len(candidates), left_out, _promoted(evaluator, measured.component.unique()))


def _listed(candidates: AtPositions, found: Found) -> list[int]:
    """The measured, the largest estimates, and the largest of each layer at each position."""
    sizes = found.estimates.abs()
    numbers = [*found.measured, *sizes.topk(min(_ESTIMATES_KEPT, len(sizes))).indices.tolist()]
    for start, (positions, width) in zip(candidates.starts, candidates.shapes, strict=False):
        largest = sizes[start : start + positions * width].view(positions, width).argmax(1)
        numbers += (start + width * torch.arange(positions) + largest).tolist()
    return list(dict.fromkeys(numbers))


def _leading_positions(question: Question, on_source: bool, tokens: pd.DataFrame | None, most: int) -> tuple[int, ...]:
    """Those that predict the answer, and then those whose tokens it needs most. Of equals, the later."""
    need = np.zeros(len(question.labels(on_source)))
    if tokens is not None and on_source == (question.batch.source is not None):
        for piece in tokens.itertuples():
            need[piece.position : piece.stop] = abs(piece.effect)
    if not on_source:
        need[question.answer_position :] = np.inf
    ranked = sorted(question.positions(on_source), key=lambda place: (need[place], place), reverse=True)
    return tuple(sorted(ranked[:most]))


def _activations(evaluator: Evaluator, rows: pd.DataFrame) -> dict[int, np.ndarray]:
    parts = {index: component(name) for index, name in rows.component.items()}
    layers = {part.site for part in parts.values()}
    seen = evaluator.backend.activations(evaluator.backend.feed(evaluator.batch), layers)
    return {index: copied(seen[part.site][0, :, part.neuron]) for index, part in parts.items()}


def _promoted(evaluator: Evaluator, names: Sequence[str]) -> pd.DataFrame | None:
    """For an activation of 1. None if the model's logits are no plain sum of what its layers write."""
    try:
        readout = Readout.of(evaluator.backend.model)
    except InputError:
        return None
    parts = [part for part in map(component, names) if readout.reads(part.site)]
    if not parts:
        return None
    logits = readout.promoted(torch.cat([readout.written(part.site, [part.neuron or 0]) for part in parts])).cpu()
    count = min(_PROMOTED, logits.shape[1] // 2)
    ends = torch.cat([logits.topk(count).indices, logits.topk(count, largest=False).indices], 1)
    rows = [
        (str(part), answer_labels(evaluator, [token])[0], float(own[token]))
        for part, tokens, own in zip(parts, ends.tolist(), logits, strict=True)
        for token in tokens
    ]
    return pd.DataFrame(rows, columns=["component", "token", "logit"])
