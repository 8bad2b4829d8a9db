"""What neurons or SAE features respond to, and which tokens they write towards."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import answer_labels
from interp.data.batch import Batch
from interp.edits.positions import Indices, slots
from interp.errors import InputError
from interp.measure.decomposition import Readout
from interp.measure.recording import finite_activations, outcomes
from interp.models.feed import Feed
from interp.models.sites import Site
from interp.models.text import labels_of
from interp.models.tokens import unpadded
from interp.report.left_out import evidence

SHOWN = 100
_EXAMPLES = 5
_TOKENS = 10
_CONTEXT = 12
_HELD_FLOATS = 32_000_000
_COLUMNS = ["component", "activation", "token", "text", "row", "position", "activations"]


@dataclass(frozen=True, eq=False)
class Units:
    """Some neurons or features of one site."""

    site: Site
    names: Sequence[str]
    read: Callable[[Tensor], Float[Tensor, "row position unit"]]
    """From the site's activation."""
    written: Callable[[Readout], Float[Tensor, "unit model"]]
    """What an activation of 1 adds to the residual stream."""


Seen = tuple[Tensor, Feed, Units, Float[Tensor, "row position unit"]]
"""Some examples' row numbers and feed, and a group's activations on them."""


@evidence("the top examples and promoted tokens", {})
def unit_tables(
    evaluator: Evaluator,
    groups: Sequence[Units],
    order: Sequence[str],
    positions: Indices,
    seen: Sequence[Seen] | None = None,
) -> dict[str, pd.DataFrame]:
    """`top-examples` and `promoted`, with the units in this order. `seen` spares it a pass over the examples."""
    batch = evaluator.batch
    floats = len(order) * (batch.inputs.numel() + batch.answers.numel())
    if seen is None and floats <= _HELD_FLOATS:
        seen = list(_run(evaluator, batch, groups))
    tables = {
        "top-examples": _top_examples(evaluator, groups, positions, seen),
        "promoted": _promoted(evaluator, groups),
    }
    places = {name: place for place, name in enumerate(order)}
    return {
        name: frame.sort_values("component", key=lambda names: names.map(places), kind="stable", ignore_index=True)
        for name, frame in tables.items()
        if len(frame)
    }


def _run(evaluator: Evaluator, batch: Batch, groups: Sequence[Units]) -> Iterator[Seen]:
    for rows, feed, outcome in outcomes(evaluator.backend, batch, {group.site for group in groups}):
        for group in groups:
            yield rows, feed, group, group.read(outcome.activations[group.site])


def _counted(
    batch: Batch, seen: Iterable[Seen], positions: Indices
) -> Iterator[tuple[Tensor, Units, Float[Tensor, "row position unit"]]]:
    """A BOS, and a token that is at none of the positions, has zero."""
    for rows, feed, group, values in seen:
        counted = slots(feed, group.site.on_source, positions) >= 0
        if (bos := batch.codec.special("bos")) is not None:
            counted[:, 0] &= feed.side(group.site.on_source)[:, 0] != bos
        yield rows, group, finite_activations(values.masked_fill(~counted[:, :, None], 0).float().cpu())


def _top_examples(
    evaluator: Evaluator, groups: Sequence[Units], positions: Indices, every: Sequence[Seen] | None
) -> pd.DataFrame:
    """Among the edited tokens, those where the activation is furthest from zero; one to an example.

    `activations` is JSON: each token of the text, with the unit's activation there.
    """
    batch = evaluator.batch
    config = evaluator.config
    codec = evaluator.batch.codec
    peaks = {group: torch.zeros(len(batch), len(group.names)) for group in groups}
    places = {group: torch.zeros(peaks[group].shape, dtype=torch.int32) for group in groups}
    for rows, group, values in _counted(batch, every or _run(evaluator, batch, groups), positions):
        at = values.abs().argmax(1)
        peaks[group][rows] = values.gather(1, at[:, None])[:, 0]
        places[group][rows] = at.int()

    whole = batch.feed(config)
    row_numbers = batch.described.row_numbers.tolist()
    sees_all = not config.pads_freely
    found: list[list[object]] = []
    wanted = dict[tuple[int, Units], list[tuple[int, int, slice, list[str]]]]()
    for group in groups:
        for unit, name in enumerate(group.names):
            values = peaks[group][:, unit]
            seen = set[tuple[int, ...]]()
            for row in values.abs().argsort(descending=True, stable=True).tolist():
                if len(seen) == _EXAMPLES or not values[row]:
                    break
                tokens = unpadded(whole.side(group.site.on_source)[row])
                place = int(places[group][row, unit])
                # In a decoder, examples that begin alike have one activation there.
                key = (*unpadded(batch.inputs[row]), *tokens) if sees_all else tuple(tokens[: place + 1])
                if key not in seen:
                    seen.add(key)
                    window = slice(max(0, place - _CONTEXT), place + 1 + _CONTEXT * sees_all)
                    ellipsis = "\u2026" if place > _CONTEXT else ""
                    text = ellipsis + codec.show(tokens[window])
                    labels = labels_of(codec, tokens)[window]
                    wanted.setdefault((row, group), []).append((len(found), unit, window, labels))
                    found.append(
                        [name, float(values[row]), labels[place - window.start], text, row_numbers[row], place]
                    )

    if not wanted:
        return pd.DataFrame(columns=_COLUMNS)
    if every:
        shown = torch.arange(len(batch))
        of_shown: Iterable[Seen] = every
    else:
        shown = torch.tensor(sorted({row for row, _ in wanted}))
        of_shown = _run(evaluator, batch[shown], groups)
    for rows, group, values in _counted(batch, of_shown, None):
        for row, own in zip(shown[rows].tolist(), values, strict=True):
            for number, unit, window, labels in wanted.get((row, group), ()):
                rounded = (float(f"{value:.4g}") for value in own[window, unit].tolist())
                found[number].append(json.dumps(list(zip(labels, rounded, strict=False)), ensure_ascii=False))
    return pd.DataFrame(found, columns=_COLUMNS)


def _promoted(evaluator: Evaluator, groups: Sequence[Units]) -> pd.DataFrame:
    """The tokens whose logits a unit raises most, and then those that it lowers most."""
    try:
        readout = Readout.of(evaluator.backend.model)
    except InputError:  # its logits are no plain sum of what its layers write; the view says so
        return pd.DataFrame()
    found = []
    if writers := [group for group in groups if readout.reads(group.site)]:
        logits = readout.promoted(torch.cat([group.written(readout) for group in writers])).cpu()
        names = [name for group in writers for name in group.names]
        count = min(_TOKENS, logits.shape[1] // 2)
        ends = torch.cat([logits.topk(count).indices, logits.topk(count, largest=False).indices], 1)
        for name, tokens, values in zip(names, ends.tolist(), logits.gather(1, ends).tolist(), strict=True):
            labels = [answer_labels(evaluator, [token])[0] for token in tokens]
            found += [(name, *pair) for pair in zip(labels, values, strict=True)]
    return pd.DataFrame(found, columns=["component", "token", "logit"])
