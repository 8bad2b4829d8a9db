"""Heads and neurons at each position: all are estimated, and the top ones measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from analyses.explain.question import Question
from interp.edits.edit import BoundEdit, Means
from interp.edits.operations import Mean, Zero
from interp.errors import InputError
from interp.measure.at_positions import AtPositions, Found, screen_at_positions
from interp.measure.decomposition import Readout
from interp.measure.recording import finite_activations
from interp.models.sites import Component, Site, components, neuron_count, parse_name, sites, why_none
from interp.results.rows import by_size, measured_first

POSITIONS_DRAWN = 32

_HEADS_DRAWN = 14
_MOST_NEURONS = 8_000_000
"""Neurons times positions that are estimated. Memory grows with it, so a longer prompt has some positions left out."""
_ESTIMATES_KEPT = 1000
_VALUES_SHOWN = 400_000
"""Rows of shaded text times their tokens: about 2 MB of a page."""
_PATTERN_FLOATS = 50_000_000
_PROMOTED = 5


@dataclass(frozen=True, eq=False)
class Units:
    table: pd.DataFrame
    """`component`, `effect`, `position`, `exact`, `estimate` and the `token` there. The measured come first."""
    along: Mapping[int, Float[np.ndarray, " position"]]
    """For some rows of the table, by index: a head's attention from that position, or a neuron's activation at each."""
    estimated: int
    """How many were estimated."""
    positions_left_out: int = 0
    promoted: pd.DataFrame | None = None
    """`component`, `token` and `logit`: the tokens that each measured neuron raises and lowers most."""


def heads(evaluator: Evaluator, question: Question, means: Mapping[Site, Tensor], count: int) -> Units:
    """Each is replaced by its mean. Those that write most to the answer are measured too, since others may step in for
    them and so hide them from any estimate."""
    edits = []
    for site, mean in means.items():
        positions = question.positions(site.on_source)
        table = Means({site: mean.expand(len(positions), *mean.shape)}, {}, False, "over all tokens", 0, positions)
        parts = tuple(part for part in components(evaluator.config, "z") if part.site == site)
        edits.append(BoundEdit(parts, Mean(), positions, table))
    candidates = AtPositions(edits, evaluator.config)
    direct = _direct_effects(evaluator)
    writers = sorted(direct, key=lambda part: -abs(direct[part]))[: max(1, count // 10)]
    also = [candidates.number(part, question.answer_position) for part in writers]
    found = screen_at_positions(evaluator.backend, evaluator.batch, candidates, evaluator.metric, count, "Heads", also)
    table = _table(question, candidates, found, range(len(candidates)))
    if direct:
        written = table.component.map({str(part): logit for part, logit in direct.items()})
        table["direct"] = written.where(table.position == question.answer_position)
    shown = pd.concat([table[table.exact], by_size(table).drop_duplicates("component"), strongest_heads(table)])
    attention = _attention(evaluator, shown[~shown.index.duplicated()].head(_rows_shown(question)))
    return Units(table.join(_looks(question, table, attention)), attention, len(candidates))


def neurons(evaluator: Evaluator, question: Question, tokens: pd.DataFrame | None, count: int) -> Units:
    """Each is set to zero. The table has the largest estimates, and the largest of each layer at each position."""
    config = evaluator.config
    layers = sites(config, "neurons")
    if not layers:
        raise InputError(why_none(config, "neurons"))
    most = max(1, _MOST_NEURONS // sum(neuron_count(config, site) for site in layers))
    kept = {side: _leading_positions(question, side, tokens, most) for side in {site.on_source for site in layers}}
    candidates = AtPositions([BoundEdit((Component(site),), Zero(), kept[site.on_source]) for site in layers], config)
    found = screen_at_positions(evaluator.backend, evaluator.batch, candidates, evaluator.metric, count, "Neurons")

    sizes = found.estimates.abs()
    numbers = sizes.topk(min(_ESTIMATES_KEPT, len(sizes))).indices.tolist()
    for start, (positions, width) in zip(candidates.starts, candidates.shapes, strict=False):
        largest = sizes[start : start + positions * width].view(positions, width).argmax(1)
        numbers += (start + width * torch.arange(positions) + largest).tolist()
    table = _table(question, candidates, found, dict.fromkeys([*found.measured, *numbers]))
    measured = table[table.exact]
    left_out = sum(len(question.positions(side)) - len(own) for side, own in kept.items())
    along = _activations(evaluator, table)
    table["activation"] = pd.Series({index: float(own[table.position[index]]) for index, own in along.items()})
    along = {index: along[index] for index in measured.index[: _rows_shown(question)]}
    return Units(table, along, len(candidates), left_out, _promoted(evaluator, measured.component.unique()))


def strongest_heads(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the few heads that are drawn by position, at the positions where their effects are largest."""
    ranked = by_size(table)
    ranked = ranked[ranked.component.isin(ranked.component.unique()[:_HEADS_DRAWN])]
    return ranked[ranked.position.isin(ranked.position.unique()[:POSITIONS_DRAWN])]


def component(name: str) -> Component:
    part = parse_name(name)
    assert part is not None
    return part


def _direct_effects(evaluator: Evaluator) -> dict[Component, float]:
    """What each head writes to the logit of the answer's first token, less the wrong one's or else the mean logit.

    None of them if the model's logits are no plain sum of what its layers write at one position.
    """
    batch = evaluator.batch
    try:
        readout = Readout.of(evaluator.backend.model)
    except InputError:
        return {}
    begin_alike = batch.wrong is not None and batch.wrong[0, 0] == batch.answers[0, 0]
    if begin_alike or evaluator.config.architecture == "classifier":
        return {}
    feed = evaluator.backend.feed(replace(batch, answers=batch.answers[:, :1]))
    read = {readout.stream[-1], *readout.neuron_sites, *(part.site for part in readout.writers)}
    seen = evaluator.backend.activations(feed, read)
    answer, wrong = (None if ids is None else ids[:, 0].to(feed.tokens.device) for ids in (batch.answers, batch.wrong))
    assert answer is not None
    logits = readout.direction(seen, feed, answer, wrong).of_writers(seen)[:, 0].tolist()
    return {part: logit for part, logit in zip(readout.writers, logits, strict=True) if part.head is not None}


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


def _table(question: Question, candidates: AtPositions, found: Found, numbers: Iterable[int]) -> pd.DataFrame:
    estimates = found.estimates.numpy()
    rows = []
    for number in numbers:
        part, position = candidates.place(number)
        estimate = float(estimates[number]) + 0.0
        token = question.labels(part.site.on_source)[position]
        rows.append(
            (str(part), found.measured.get(number, estimate), position, number in found.measured, estimate, token)
        )
    table = pd.DataFrame(rows, columns=["component", "effect", "position", "exact", "estimate", "token"])
    return measured_first(table).reset_index(drop=True)


def _rows_shown(question: Question) -> int:
    return max(1, _VALUES_SHOWN // max(len(question.inputs), len(question.fed)))


def _attention(evaluator: Evaluator, rows: pd.DataFrame) -> dict[int, np.ndarray]:
    """A few layers' patterns are held at a time."""
    feed = evaluator.backend.feed(evaluator.batch)
    parts = {index: component(name) for index, name in rows.component.items()}
    layers = list(dict.fromkeys(part.site.at("pattern") for part in parts.values()))
    length = max(feed.side(side).shape[1] for side in (False, True))
    step = max(1, _PATTERN_FLOATS // (evaluator.config.n_heads * length**2))
    found = {}
    for start in range(0, len(layers), step):
        patterns = evaluator.backend.activations(feed, layers[start : start + step])
        for index, part in parts.items():
            if part.site.at("pattern") in layers[start : start + step]:
                found[index] = _copied(patterns[part.site.at("pattern")][0, rows.position[index], part.head])
    return {index: found[index] for index in parts}


def _looks(question: Question, table: pd.DataFrame, attention: Mapping[int, np.ndarray]) -> pd.DataFrame:
    """The token that each head attends to most, apart from one on which attention rests."""
    rows = {}
    for index, pattern in attention.items():
        key = question.first_position + int(pattern[question.first_position :].argmax())
        keys = question.labels(component(table.component[index]).site.keys_on_source)
        rows[index] = (keys[key], float(pattern[key]))
    return pd.DataFrame.from_dict(rows, orient="index", columns=["looks_at", "attention"])


def _activations(evaluator: Evaluator, rows: pd.DataFrame) -> dict[int, np.ndarray]:
    parts = {index: component(name) for index, name in rows.component.items()}
    layers = {part.site for part in parts.values()}
    seen = evaluator.backend.activations(evaluator.backend.feed(evaluator.batch), layers)
    return {index: _copied(seen[part.site][0, :, part.neuron]) for index, part in parts.items()}


def _copied(values: Tensor) -> np.ndarray:
    """A view would keep the whole activation in memory."""
    return finite_activations(values).float().cpu().numpy().copy()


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
