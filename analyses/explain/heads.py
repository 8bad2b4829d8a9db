"""Heads at each position, each replaced by its mean: all are estimated, and the top ones measured."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.explain.means import head_means
from analyses.explain.question import Question
from analyses.explain.units import POSITIONS_DRAWN, Units, component, copied, rows_shown, unit_table
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit, Means
from interp.edits.operations import Mean
from interp.errors import InputError
from interp.measure.at_positions import AtPositions, screen_at_positions
from interp.measure.decomposition import Readout
from interp.models.sites import Component, Site, components, sites, why_none
from interp.results.rows import by_size

_HEADS_DRAWN = 14
_PATTERN_FLOATS = 50_000_000


def screen_heads(evaluator: Evaluator, question: Question, reference: Batch, count: int) -> Units:
    """Those that write most to the answer are measured too, since others may step in for them and so hide them from
    any estimate."""
    if not sites(evaluator.config, "z"):
        raise InputError(why_none(evaluator.config, "z"))
    means = head_means(evaluator.backend, reference, skip_first=bool(question.first_position))
    edits = [_to_mean(evaluator, question, site, mean) for site, mean in means.items()]
    candidates = AtPositions(edits, evaluator.config)
    direct = _direct_effects(evaluator)
    writers = sorted(direct, key=lambda part: -abs(direct[part]))[: max(1, count // 10)]
    also = [candidates.number(part, question.answer_position) for part in writers]
    found = screen_at_positions(evaluator.backend, evaluator.batch, candidates, evaluator.metric, count, "Heads", also)

    table = unit_table(question, candidates, found, range(len(candidates)))
    if direct:
        written = table.component.map({str(part): logit for part, logit in direct.items()})
        table["direct"] = written.where(table.position == question.answer_position)
    shown = pd.concat([table[table.exact], at_strongest_position(table), strongest_heads(table)])
    shown = shown[~shown.index.duplicated()].head(rows_shown(question))
    attention = _attention(evaluator, shown)
    return Units(table.join(_looks(question, table, attention)), attention, len(candidates))


def at_strongest_position(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each head."""
    return by_size(table).drop_duplicates("component")


def strongest_heads(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the few heads that are drawn by position, at the positions where their effects are largest."""
    ranked = by_size(table)
    ranked = ranked[ranked.component.isin(ranked.component.unique()[:_HEADS_DRAWN])]
    return ranked[ranked.position.isin(ranked.position.unique()[:POSITIONS_DRAWN])]


def _to_mean(evaluator: Evaluator, question: Question, site: Site, mean: Tensor) -> BoundEdit:
    """All a layer's heads, at every position that is edited."""
    positions = question.positions(site.on_source)
    means = Means({site: mean.expand(len(positions), *mean.shape)}, {}, False, "over all tokens", 0, positions)
    parts = tuple(part for part in components(evaluator.config, "z") if part.site == site)
    return BoundEdit(parts, Mean(), positions, means)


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
    answer = batch.answers[:, 0].to(feed.tokens.device)
    wrong = None if batch.wrong is None else batch.wrong[:, 0].to(feed.tokens.device)
    logits = readout.direction(seen, feed, answer, wrong).of_writers(seen)[:, 0].tolist()
    return {part: logit for part, logit in zip(readout.writers, logits, strict=True) if part.head is not None}


def _attention(evaluator: Evaluator, rows: pd.DataFrame) -> dict[int, np.ndarray]:
    """A few layers' patterns are held at a time."""
    feed = evaluator.backend.feed(evaluator.batch)
    parts = {index: component(name) for index, name in rows.component.items()}
    layers = list(dict.fromkeys(part.site.at("pattern") for part in parts.values()))
    length = max(feed.side(side).shape[1] for side in (False, True))
    step = max(1, _PATTERN_FLOATS // (evaluator.config.n_heads * length**2))
    found = {}
    for start in range(0, len(layers), step):
        held = layers[start : start + step]
        patterns = evaluator.backend.activations(feed, held)
        for index, part in parts.items():
            site = part.site.at("pattern")
            if site in held:
                found[index] = copied(patterns[site][0, rows.position[index], part.head])
    return {index: found[index] for index in parts}


def _looks(question: Question, table: pd.DataFrame, attention: Mapping[int, np.ndarray]) -> pd.DataFrame:
    """The token that each head attends to most, apart from one on which attention rests."""
    rows = {}
    for index, pattern in attention.items():
        key = question.first_position + int(pattern[question.first_position :].argmax())
        keys = question.labels(component(table.component[index]).site.keys_on_source)
        rows[index] = (keys[key], key, float(pattern[key]))
    return pd.DataFrame.from_dict(rows, orient="index", columns=["looks_at", "key_position", "attention"])
